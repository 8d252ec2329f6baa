//! Every call is on the bill and under its caps, whatever its caller does.

use futures::future::join_all;
use serde_json::{Value, json};

use super::{CHAT, ask};
use crate::support::{
    eventually,
    postgres::{database, storage},
    process::signal,
    provider::{Api, Gate, Reply, Step, text},
    shared_model::{SharedModel, chat, post},
};

/// What the Budget has been charged.
async fn charged(model: &SharedModel) -> u64 {
    model.usage().await;
    let report = model.report().await;
    report["tabs"]["team"]["meters"]["month"]["spent"]["tokens"]
        .as_u64()
        .unwrap_or_else(|| panic!("{report}"))
}

#[tokio::test]
async fn a_caller_that_hangs_up_or_declines_the_usage_is_billed_exactly() {
    let model = SharedModel::start(Api::OpenAI, json!({})).await;
    let (caller, gate) = (model.caller("capped:app"), Gate::new());
    model.grant(100_000).await;
    model.provider.script([Reply::held(&gate)]);
    drop(post(&caller, CHAT, &chat(json!({}))).send().await.unwrap());
    ask(&caller, chat(json!({"stream_options": {"include_usage": false}}))).await;
    assert_eq!(
        model.provider.last_request().body["stream_options"]["include_usage"],
        true
    );
    gate.cancel();
    let usage = model.usage().await;
    assert!(
        usage["totalTokens"] == 220 && usage["unreportedCalls"].as_u64().unwrap_or(0) == 0,
        "{usage}"
    );
    assert_eq!(charged(&model).await, 220);
}

#[tokio::test]
async fn many_callers_that_ask_for_all_they_can_get_nearly_the_cap_and_then_402() {
    const CAP: u64 = 60_000;
    let model = SharedModel::start(Api::OpenAI, json!({"maxTokens": 700})).await;
    model.grant(CAP).await;
    model.provider.answer_with(|body| {
        let request: Value = serde_json::from_slice(body).unwrap();
        Reply::answer().billing(
            20,
            request["max_tokens"].as_u64().unwrap() * request["n"].as_u64().unwrap(),
        )
    });
    let spend = async |number: u64| {
        let caller = model.caller(&format!("capped:minted-{number}"));
        loop {
            let (status, body) =
                ask(&caller, chat(json!({"n": 1 + number % 3, "max_tokens": 128_000}))).await;
            if status != 200 {
                assert!(
                    status == 402 && body.contains("insufficient_quota") && body.contains("team"),
                    "{status} {body}"
                );
                break;
            }
        }
    };
    join_all((0..20).map(spend)).await;
    let billed = model.provider.billed_tokens();
    assert!((CAP * 95 / 100..=CAP).contains(&billed), "{billed}");
    assert_eq!(charged(&model).await, billed);
    assert_eq!(ask(&model.caller("free:app"), chat(json!({"n": 1}))).await.0, 200);
}

#[tokio::test]
async fn a_call_that_is_cut_breaks_for_its_caller_and_is_charged_once_for_all_it_can_have_cost() {
    let mut model = SharedModel::start(Api::OpenAI, json!({"maxTokens": 1000})).await;
    model.grant(100_000).await;
    model.provider.script([
        Reply::of([text("Hello"), Step::Break]).billing(20, 5),
        Reply::held(&Gate::new()).billing(20, 1000),
    ]);
    let (caller, request) = (model.caller("capped:app"), chat(json!({})));
    assert!(
        post(&caller, CHAT, &request)
            .send()
            .await
            .unwrap()
            .text()
            .await
            .is_err()
    );
    let running = post(&caller, CHAT, &request).send().await.unwrap();
    model.restart().await;
    assert!(running.text().await.is_err());
    assert_eq!(model.usage().await["unreportedCalls"], 2);
    let before = charged(&model).await;
    assert!(before >= model.provider.billed_tokens(), "{before}");

    model.restart().await;
    assert_eq!(ask(&model.caller("capped:app"), request).await.0, 200);
    assert_eq!(model.usage().await["unreportedCalls"], 2);
    assert_eq!(charged(&model).await, before + 110);
}

#[tokio::test]
async fn a_pod_that_is_told_to_stop_finishes_its_calls() {
    let mut model = SharedModel::start(Api::OpenAI, json!({})).await;
    let gate = Gate::new();
    model.provider.script([Reply::held(&gate)]);
    let running = post(&model.caller("free:app"), CHAT, &chat(json!({})))
        .send()
        .await
        .unwrap();
    model.process.terminate();
    gate.cancel();
    assert!(running.text().await.unwrap().ends_with("[DONE]\n\n"));
    model.restart().await;
    assert_eq!(model.usage().await["totalTokens"], 110);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn a_replica_that_was_taken_for_dead_adds_its_calls_tokens_and_charges_nothing_twice() {
    let ((database, _server), gate) = (database().await, Gate::new());
    let model =
        SharedModel::with_database(Api::OpenAI, json!({"storage": storage()}), &database.url("team")).await;
    model.grant(100_000).await;
    let mut second = model.pod.spawn("60");
    let mut peer = model.controller.clone();
    peer.url = second.url().await;
    model.provider.script([Reply::held(&gate)]);
    let running = post(&model.caller("capped:app"), CHAT, &chat(json!({})))
        .send()
        .await
        .unwrap();

    signal(model.process.child.id(), "STOP");
    eventually("the call to be given up", async || {
        (peer.usage().await["unreportedCalls"] == 1).then_some(())
    })
    .await;
    signal(model.process.child.id(), "CONT");
    let reserved = charged(&model).await;
    gate.cancel();
    running.text().await.unwrap();
    eventually("its tokens", async || {
        (peer.usage().await["totalTokens"] == 110).then_some(())
    })
    .await;
    assert!(reserved > 110 && charged(&model).await == reserved);
}
