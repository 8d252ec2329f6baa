//! Nothing is lost, and nothing is counted twice.

use serde_json::json;

use crate::support::{
    REASON, USAGE, agent,
    client::{answer, last_update, state},
    eventually,
    process::{Laptop, Pod, Process, RUN},
    provider::{Api, Gate, Provider, Reply},
};

#[tokio::test]
async fn a_task_cut_off_by_a_crash_fails_once_with_its_call_on_the_books() {
    let mut agent = Laptop::plain().await;
    let whole = agent.send("Hi").await;
    agent.provider.script([Reply::refusal(503, json!("busy")), Reply::held(&Gate::new())]);
    let (id, _stream) = agent.begin().await;
    for _ in 0..2 {
        agent.restart().await;
        let task = agent.task(&id).await;
        assert_eq!((state(&task), &task["metadata"][REASON]), ("FAILED", &json!("Interrupted")));
        assert_eq!(task["metadata"][USAGE]["unreportedCalls"], 1);
        assert_eq!(agent.task(&whole["id"]).await, whole);
        let usage = agent.usage().await;
        assert_eq!(
            [&usage["totalTokens"], &usage["unreportedCalls"], &usage["tasks"]["failed"]],
            [110, 1, 1]
        );
    }
}

#[tokio::test]
async fn a_replacement_waits_for_the_draining_pod_to_let_go_of_the_store() {
    let (provider, gate) = (Provider::start().await, Gate::new());
    let pod = Pod::prepare(&[provider.model(Api::OpenAI, json!({})), agent("helper", json!({}))]).await;
    let (old, client) = pod.serve().await;
    provider.script([Reply::held(&gate)]);
    let (id, stream) = client.begin().await;

    old.terminate();
    let mut new = pod.spawn("60");
    eventually("both to wait", async || {
        (old.log().contains("draining") && new.log().contains("waiting")).then_some(())
    })
    .await;
    assert_eq!(client.status_of_send().await, 503);
    gate.cancel();
    assert_eq!(state(last_update(&stream.rest().await)), "COMPLETED");
    let client = pod.admin(&mut new).await;
    assert_eq!(state(&client.task(&id).await), "COMPLETED");
    assert_eq!(client.usage().await["totalTokens"], provider.billed_tokens());
}

#[tokio::test]
async fn a_task_that_outlasts_the_drain_fails_with_its_text_and_is_in_the_last_report() {
    let provider = Provider::start().await;
    let pod = Pod::prepare(&[provider.model(Api::Anthropic, json!({})), agent("helper", json!({}))]).await;
    let mut process = pod.spawn("0");
    let client = pod.admin(&mut process).await;
    provider.script([Reply::held(&Gate::new())]);
    let (id, stream) = client.begin().await;
    let reports = client.get("/report").await;

    process.terminate();
    assert_eq!(last_update(&stream.rest().await)["metadata"][REASON], "Interrupted");
    let reports = reports.text().await.unwrap();
    assert!(reports.trim().lines().last().unwrap().contains(r#""totalTokens":101"#), "{reports}");
    let (_process, client) = pod.serve().await;
    assert_eq!(answer(&client.task(&id).await), "Hello, ");
}

async fn refusal_to_start(agent: &Laptop) -> String {
    let mut second = Process::spawn(agent.dir.path(), &RUN);
    assert!(!eventually("it to exit", async || second.child.try_wait().unwrap()).await.success());
    second.log()
}

#[tokio::test]
async fn a_store_that_is_in_use_or_too_new_is_refused_untouched() {
    let mut agent = Laptop::plain().await;
    agent.send("Hi").await;
    assert!(refusal_to_start(&agent).await.contains("another process is using it"));

    agent.database().pragma_update(None, "user_version", 999).unwrap();
    let file = agent.dir.path().join("data/default/helper/cardinal.db");
    let before = std::fs::read(&file).unwrap();
    assert!(refusal_to_start(&agent).await.contains("version 999"));
    assert!(std::fs::read(&file).unwrap() == before);
}
