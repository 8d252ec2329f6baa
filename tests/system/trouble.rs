//! What an agent shows of its work while that goes on.

use serde_json::json;

use crate::support::{
    agent,
    client::{Client, message},
    eventually,
    mcp::Mcp,
    process::{CARDINAL, Laptop, Pod, execute, stdout},
    provider::{Api, Gate, Provider, Reply},
};

#[tokio::test]
async fn a_loop_shows_its_spend_and_each_tools_outcome_before_it_ends() {
    let server = Mcp::start(&["echo", "fail", "crash"]).await;
    let model = json!({"pricing": {"inputPerMillion": 3, "outputPerMillion": 15}});
    let spec = json!({"tools": [{"server": {"name": "tools"}}]});
    let agent = Laptop::with(Api::OpenAI, model, spec, &[server.resource("tools", json!({}))]).await;
    agent.send("Hi").await;
    let gate = Gate::new();
    agent
        .provider
        .script(["echo", "fail", "crash"].map(|tool| Reply::calls(&[(tool, json!({"secret": "hunter2"}))])));
    agent.provider.script([Reply::held(&gate)]);
    let mut stream = agent.open("SendStreamingMessage", message("Loop")).await;
    let id = stream.next().await.unwrap()["task"]["id"].take();
    while stream.next().await.unwrap()["artifactUpdate"].is_null() {}

    let usage = agent.usage().await;
    let running = &usage["running"];
    assert_eq!(
        [&running["tasks"], &running["totalTokens"], &usage["totalTokens"]],
        [1, 330, 440]
    );
    assert_eq!(running["cost"]["amount"], "0.00135");
    let listing = stdout(&execute(CARDINAL, &["tasks", &agent.url, "--state", "working"], "").await);
    assert!(
        listing.contains(" 330 ") && listing.contains("0.00135 USD"),
        "{listing}"
    );
    let shown = stdout(&execute(CARDINAL, &["tasks", "show", &agent.url, id.as_str().unwrap()], "").await);
    assert!(
        shown.contains("Caller:        local") && shown.contains("330 tokens, 0.00135 USD so far"),
        "{shown}"
    );

    let (metrics, log) = (
        agent.get("/metrics").await.text().await.unwrap(),
        agent.process.log(),
    );
    let has_sample = |name: &str, end: &str| {
        metrics
            .lines()
            .any(|line| line.starts_with(name) && line.contains(end))
    };
    assert!(has_sample("cardinal_store_running_tokens", "} 330"), "{metrics}");
    for (tool, outcome) in [("echo", "ok"), ("fail", "error"), ("crash", "unknown")] {
        assert!(
            has_sample(
                "cardinal_tool_calls_total",
                &format!(r#"tool="{tool}",outcome="{outcome}"}} 1"#)
            ),
            "{metrics}"
        );
        assert!(has_sample(
            "cardinal_tool_call_duration_seconds_count",
            &format!(r#"tool="{tool}"}} 1"#)
        ));
        assert!(
            log.contains(&format!(
                r#"tool="{tool}" source="tools" outcome="{outcome}" duration_ms="#
            )),
            "{log}"
        );
    }
    assert!(!log.contains("hunter2"));

    gate.cancel();
    stream.rest().await;
    assert!(
        agent.usage().await["running"].is_null()
            && agent.task(&id).await["metadata"]["cardinal.dev/running"].is_null()
    );
}

#[tokio::test]
async fn refused_callers_and_the_administrators_reads_are_logged_and_a_flood_hides_no_read() {
    let provider = Provider::start().await;
    let pod = Pod::prepare(&[provider.model(Api::OpenAI, json!({})), agent("helper", json!({}))]).await;
    let (process, admin) = pod.serve().await;
    let calling = |account| admin.with_token(pod.issuer.token(account, "cardinal.dev/default/helper"));
    let task = calling("default:ann").send("Hi").await;
    let id = task["id"].as_str().unwrap();
    calling("default:ann").task(&task["id"]).await;
    assert_eq!(calling("other:bob").status_of_send().await, 403);
    assert_eq!(
        calling("default:eve")
            .get(&format!("/usage/caller?task={id}"))
            .await
            .status(),
        404
    );
    let stranger = Client::new(&admin.url);
    futures::future::join_all((0..500).map(|_| stranger.status_of_send())).await;
    admin.task(&task["id"]).await;

    let log = eventually("the log", async || {
        Some(process.log()).filter(|log| log.contains("read by"))
    })
    .await;
    let lines = |words| {
        log.lines()
            .filter(|line| line.contains(words))
            .collect::<Vec<_>>()
    };
    let (refusals, reads) = (lines("a caller was refused"), lines("read by the administrator"));
    assert!(refusals[0].contains("system:serviceaccount:other:bob") && refusals.len() < 500);
    assert!(
        reads.len() == 1 && reads[0].contains(id) && reads[0].contains("GetTask"),
        "{reads:?}"
    );
}
