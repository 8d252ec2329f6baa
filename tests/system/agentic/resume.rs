//! A task goes on from its last checkpoint, after a crash or a drain.

use serde_json::{Value, json};

use super::{results, with_tools};
use crate::support::{
    BUDGET, USAGE,
    client::{answer, approve, last_update, message, state, status_text, streamed_text, verdict},
    eventually,
    mcp::Mcp,
    process::{CARDINAL, Laptop, execute, stdout},
    provider::{Api, Gate, Reply, Step, call, text},
    proxy::Relay,
};

async fn asked(agent: &Laptop, requests: usize) {
    eventually("the call", async || {
        (agent.provider.requests().len() >= requests).then_some(())
    })
    .await;
}

async fn start(agent: &Laptop, mut params: Value) -> Value {
    params["configuration"] = json!({"returnImmediately": true});
    agent.send_with(params).await["id"].take()
}

/// The names in the task's history, of calls and of results.
fn activity(task: &Value) -> Vec<&str> {
    let parts = task["history"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|message| message["parts"].as_array().unwrap());
    parts.filter_map(|part| part["data"]["name"].as_str()).collect()
}

#[tokio::test]
async fn a_cut_call_is_unreported_and_asked_again_and_its_text_is_seen_once() {
    let server = Mcp::start(&["echo"]).await;
    let (mut agent, gate) = (with_tools(Api::OpenAI, &server, json!({})).await, Gate::new());
    let first = Reply::of([
        text("Looking."),
        call(1, "echo", json!({})),
        Step::Stop("tool_calls"),
        Step::Close,
    ]);
    agent
        .provider
        .script([first, Reply::held(&Gate::new()), Reply::held(&gate)]);
    let id = start(&agent, message("Hi")).await;
    asked(&agent, 2).await;
    agent.restart().await;

    let mut stream = agent.open("SubscribeToTask", json!({"id": id})).await;
    let so_far = answer(&stream.next().await.unwrap()["task"]).to_owned();
    gate.cancel();
    let events = stream.rest().await;
    assert_eq!(so_far + &streamed_text(&events), "Looking.\n\nHello, world.");
    let usage = &last_update(&events)["metadata"][USAGE];
    assert_eq!([&usage["totalTokens"], &usage["unreportedCalls"]], [220, 1]);
    let task = agent.task(&id).await;
    assert_eq!(
        (state(&task), answer(&task), activity(&task)),
        ("COMPLETED", "Looking.\n\nHello, world.", vec!["echo"; 2])
    );
    let requests = agent.provider.requests();
    assert_eq!((&requests[1].body, server.ran().len()), (&requests[2].body, 1));
    assert_eq!(agent.usage().await["unreportedCalls"], 1);
}

#[tokio::test]
async fn a_round_keeps_its_finished_results_and_the_model_is_told_of_the_unknown_one() {
    let server = Mcp::start(&["list", "echo", "slow"]).await;
    let mut agent = with_tools(Api::OpenAI, &server, json!({})).await;
    let list = ("list", json!({"key": "pods", "bytes": 40_000}));
    agent
        .provider
        .script([Reply::calls(&[list, ("slow", json!({})), ("echo", json!({}))])]);
    let id = start(&agent, message("Hi")).await;
    eventually("two results", async || {
        (activity(&agent.task(&id).await).len() == 5).then_some(())
    })
    .await;
    // The store answers in order, so those results are in it after two more requests.
    for _ in 0..2 {
        agent.usage().await;
    }
    agent.restart().await;

    let task = agent.ended(&id).await;
    let told = results(&agent.provider);
    assert_eq!(told[0], crate::support::listings::listing("pods", 40_000));
    assert!(
        told[1].contains("what it did is unknown") && told[2] == "echo {}",
        "{}",
        told[1]
    );
    assert_eq!(
        (state(&task), activity(&task).len(), server.ran().len()),
        ("COMPLETED", 6, 3)
    );
    assert!(task.to_string().len() > 40_000 && task["metadata"][USAGE]["unreportedCalls"].is_null());
    assert!(agent.process.log().contains(r#"outcome="unknown""#));
}

#[tokio::test]
async fn an_answered_pause_goes_on_without_asking_or_running_again() {
    let server = Mcp::start(&["echo", "guarded"]).await;
    let mut agent = with_tools(Api::OpenAI, &server, json!({"requireApproval": ["guarded"]})).await;
    agent.provider.script([
        Reply::calls(&[("echo", json!({})), ("guarded", json!({}))]),
        Reply::held(&Gate::new()),
    ]);
    let paused = agent.send("Hi").await;
    let id = start(&agent, approve(&paused, true)).await;
    asked(&agent, 2).await;
    agent.restart().await;
    let task = agent.ended(&id).await;
    assert_eq!(
        (state(&task), activity(&task)),
        ("COMPLETED", vec!["echo", "guarded", "echo", "guarded"])
    );
    assert_eq!(server.ran(), ["echo", "guarded"]);
}

#[tokio::test]
async fn the_callers_budget_deadline_and_depth_survive_before_the_first_reply() {
    let child = Laptop::plain().await;
    let (mut agent, _relay) = super::parent_of(&child, json!({})).await;
    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(5);
    let terms = [
        json!({BUDGET: {"budget": {"tokens": {"limit": 3000}}}}),
        json!({BUDGET: {"budget": {"deadline": soon}}}),
        json!({"cardinal.dev/depth": 8}),
    ];
    let mut endings = Vec::new();
    for metadata in terms {
        let again = match endings.len() {
            2 => Reply::calls(&[("child", json!({"request": "Hi"}))]),
            _ => Reply::held(&Gate::new()),
        };
        agent.provider.clear_script();
        agent.provider.script([Reply::held(&Gate::new()), again]);
        let (mut params, before) = (message("Hi"), agent.provider.requests().len());
        params["metadata"] = metadata;
        let id = start(&agent, params).await;
        asked(&agent, before + 1).await;
        agent.restart().await;
        endings.push(agent.ended(&id).await);
    }
    // The cut call had reserved all of the budget.
    assert!(status_text(&endings[0]).starts_with("the caller's budget cannot cover"));
    assert_eq!(status_text(&endings[1]), "the caller's deadline has passed");
    assert!(results(&agent.provider)[0].contains("more than 8 levels deep"));
}

#[tokio::test]
async fn a_task_fails_at_its_third_crash_and_drains_do_not_count() {
    let mut agent = Laptop::with(
        Api::OpenAI,
        json!({}),
        json!({"budget": {"perTask": {"tokens": 1_000_000}}}),
        &[],
    )
    .await;
    agent.provider.answer_with(|_| Reply::held(&Gate::new()));
    let id = start(&agent, message("Hi")).await;
    for (calls, drains) in (1..).zip([false, true, true, true, false, false]) {
        asked(&agent, calls).await;
        assert_eq!(state(&agent.task(&id).await), "WORKING");
        if drains {
            agent.process.terminate();
            eventually("the drain", async || {
                agent.process.log().contains("again").then_some(())
            })
            .await;
            agent.process.stop().await;
        }
        agent.restart().await;
    }
    let task = agent.ended(&id).await;
    assert_eq!(
        (verdict(&task), &task["metadata"][USAGE]["unreportedCalls"]),
        (("FAILED", "Interrupted"), &json!(6))
    );
    assert!(status_text(&task).contains("3 crashes"));
    agent.restart().await;
    let usage = agent.usage().await;
    assert_eq!([&usage["unreportedCalls"], &usage["tasks"]["failed"]], [6, 1]);
}

#[tokio::test]
async fn a_drain_waits_only_for_the_running_tool_and_the_same_message_gets_the_answer() {
    let server = Mcp::start(&["slow"]).await;
    let mut agent = with_tools(Api::OpenAI, &server, json!({})).await;
    agent.provider.script([Reply::calls(&[("slow", json!({}))])]);
    let (params, client) = (message("Hi"), crate::support::client::Client::clone(&agent));
    let drain = async {
        server.until_it_has_run(1).await;
        agent.process.terminate();
        eventually("the drain", async || {
            agent.process.log().contains("again").then_some(())
        })
        .await;
        server.gate.cancel();
        eventually("it to exit", async || agent.process.child.try_wait().unwrap()).await;
    };
    let (refusal, ()) = tokio::join!(client.rpc("SendMessage", params.clone()), drain);
    assert!(
        refusal["error"]["message"]
            .as_str()
            .unwrap()
            .contains("goes on in another pod")
    );
    assert_eq!(agent.provider.requests().len(), 1);

    agent.restart().await;
    let task = agent.send_with(params).await;
    assert_eq!(
        (state(&task), results(&agent.provider)),
        ("COMPLETED", vec!["at last".into()])
    );
    assert_eq!(
        (server.ran().len(), &task["metadata"][USAGE]["totalTokens"]),
        (1, &json!(220))
    );
    assert_eq!(agent.usage().await["unreportedCalls"], 0);
}

#[tokio::test]
async fn a_task_whose_time_ran_out_while_no_pod_had_it_runs_nothing_more() {
    let mut agent = Laptop::plain().await;
    let clock = agent.clock().await;
    agent.provider.script([Reply::held(&Gate::new())]);
    let (id, _stream) = agent.begin().await;
    agent.process.kill();
    clock.set_offset(3600);
    let env = crate::support::clock::Clock::env(agent.dir.path());
    agent
        .restart_with(&env.each_ref().map(|(name, value)| (*name, &**value)))
        .await;
    assert_eq!(
        status_text(&agent.ended(&id).await),
        "budget.perTask.timeout has passed"
    );
    assert_eq!(agent.provider.requests().len(), 1);
}

#[tokio::test]
async fn chat_follows_its_task_to_the_next_process() {
    let server = Mcp::start(&["slow"]).await;
    let mut agent = with_tools(Api::OpenAI, &server, json!({})).await;
    let relay = Relay::to(&agent.url).await;
    agent.provider.script([Reply::of([
        text("Looking."),
        call(1, "slow", json!({})),
        Step::Stop("tool_calls"),
        Step::Close,
    ])]);
    let crash = async {
        server.until_it_has_run(1).await;
        agent.restart().await;
        relay.retarget(&agent.url);
    };
    let args = ["chat", &relay.url, "Hi"];
    let (output, ()) = tokio::join!(execute(CARDINAL, &args, ""), crash);
    assert_eq!(stdout(&output), "Looking.\nHello, world.\n");
}
