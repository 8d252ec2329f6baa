use serde_json::{Value, json};

use super::{results, with_tools};
use crate::support::{
    REASON,
    client::{follow_up, state},
    mcp::Mcp,
    process::Laptop,
    provider::{Api, Reply, Step, call, text},
};

/// A model whose tokens are four bytes each, and that refuses more than 4,000 of them.
fn small_model(body: &[u8]) -> Reply {
    let tokens = body.len() as u64 / 4;
    if tokens > 4000 {
        return Reply::refusal(400, json!({"code": "context_length_exceeded"}));
    }
    let request: Value = serde_json::from_slice(body).unwrap();
    let last = request["messages"].as_array().unwrap().last().unwrap();
    let first =
        if last["content"] == "Fetch" { call(0, "huge", json!({})) } else { text(&"answer ".repeat(60)) };
    Reply::Stream {
        steps: vec![first, Step::Stop("stop"), Step::Close],
        billed: (tokens, 100),
        reports: true,
    }
}

#[tokio::test]
async fn a_huge_result_is_capped_with_a_marker() {
    let agent = with_tools(Api::OpenAI, &Mcp::start(&["huge"]).await, json!({})).await;
    agent.provider.script([Reply::calls(&[("huge", json!({}))])]);
    agent.send("Hi").await;
    assert!(results(&agent.provider)[0].ends_with("\n[truncated: the first 65536 of 2000000 bytes]"));
}

#[tokio::test]
async fn a_long_conversation_stays_inside_a_window_that_is_stated_or_found_out() {
    for (model, refusals_max) in [(json!({"contextWindow": 4000}), 0), (json!({}), 8)] {
        let server = Mcp::start(&["huge"]).await;
        let agent = Laptop::with(
            Api::OpenAI,
            model,
            json!({"tools": [{"server": {"name": "tools"}}]}),
            &[server.resource("tools", json!({}))],
        )
        .await;
        agent.provider.answer_with(|body| small_model(body));
        let first = agent.send("The first question").await;
        for turn in 0..60 {
            let task =
                agent.send_with(follow_up(&first, if turn % 20 == 10 { "Fetch" } else { "And then?" })).await;
            assert_eq!(state(&task), "COMPLETED", "{task}");
        }
        let requests = agent.provider.requests();
        assert!(requests.iter().filter(|request| request.text.len() > 16_003).count() <= refusals_max);
        let last = requests.last().unwrap();
        assert!(
            !last.text.contains("The first question") && last.body["messages"].as_array().unwrap().len() > 8
        );
        assert_eq!(agent.usage().await["totalTokens"], agent.provider.billed_tokens());

        let too_long = agent.send_with(follow_up(&first, &"word ".repeat(5000))).await;
        assert_eq!(too_long["metadata"][REASON], "ContextWindow");
        assert_eq!(state(&agent.send_with(follow_up(&first, "Shorter")).await), "COMPLETED");
    }
}
