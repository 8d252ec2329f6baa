//! Who may call, and what passes between a caller and the provider.

use serde_json::json;

use super::{CHAT, ask};
use crate::support::{
    issuer::Issuer,
    process::KEY,
    provider::{Api, Gate, Reply},
    shared_model::{SharedModel, chat, post},
};

#[tokio::test]
async fn only_a_selected_namespaces_own_token_gets_through() {
    let model = SharedModel::start(Api::OpenAI, json!({})).await;
    let issuer = &model.pod.issuer;
    let with = |name: &str, seconds: i64| {
        let mut claims = Issuer::claims("free:app", "models.cardinal.dev/shared");
        claims[name] = (jiff::Timestamp::now().as_second() + seconds).into();
        issuer.sign(&claims)
    };
    for (token, status, why) in [
        (String::new(), 401, "no ServiceAccount token"),
        (KEY.trim().into(), 401, "models.cardinal.dev/shared"),
        (
            issuer.token("free:app", "models.cardinal.dev/another"),
            401,
            "models.cardinal.dev/shared",
        ),
        (with("exp", -3600), 401, "expired"),
        (with("iat", -3600), 401, "older than namespace free"),
        (
            issuer.token("stranger:app", "models.cardinal.dev/shared"),
            403,
            "does not select namespace stranger",
        ),
    ] {
        let answer = ask(&model.controller.with_token(token), chat(json!({}))).await;
        assert!(answer.0 == status && answer.1.contains(why), "{answer:?}");
    }
    let caller = model.caller("free:app");
    for path in ["/directory", "/grant", "/halt", "/v1/files", "/v1/batches"] {
        let status = post(&caller, path, &json!({})).send().await.unwrap().status();
        assert!(status.is_client_error(), "{path}: {status}");
    }
    assert!(caller.get("/usage").await.status().is_client_error());
    assert!(model.provider.requests().is_empty());
    assert_eq!(ask(&caller, chat(json!({}))).await.0, 200);
}

#[tokio::test]
async fn the_provider_gets_the_platforms_key_and_model_and_the_caller_never_sees_the_key() {
    let model = SharedModel::start(Api::OpenAI, json!({"maxTokens": 500})).await;
    let (caller, key) = (model.caller("free:app"), KEY.trim());
    let request = chat(json!({"model": "costly", "max_tokens": 128_000, "store": true, "seed": 7}));
    let response = post(
        &caller,
        "/elsewhere/../v1/chat/completions?model=costly",
        &request,
    )
    .header("openai-project", "another")
    .header("cookie", "a=b")
    .send()
    .await
    .unwrap();
    assert_eq!(response.headers()["x-cardinal-max-tokens"], "500");
    // The caller did not ask for the usage.
    let stream = response.text().await.unwrap();
    assert!(
        stream.ends_with("[DONE]\n\n") && !stream.contains("usage"),
        "{stream}"
    );
    let sent = model.provider.last_request();
    let changed = json!({"model": "configured", "max_tokens": 500, "store": false, "seed": 7, "stream_options": {"include_usage": true}});
    assert_eq!((sent.uri.to_string(), sent.body), (CHAT.into(), chat(changed)));
    assert_eq!(sent.headers["authorization"], format!("Bearer {key}"));
    assert!(!sent.headers.contains_key("openai-project") && !sent.headers.contains_key("cookie"));

    for (given, passed) in [(400, 400), (401, 502), (429, 429), (500, 500)] {
        model
            .provider
            .script([Reply::refusal(given, json!({"message": format!("bad: {key}")}))]);
        let (status, body) = ask(&caller, chat(json!({}))).await;
        assert!(status == passed && !body.contains(key), "{status} {body}");
    }
    assert!(!model.process.log().contains(key));
    assert_eq!(model.usage().await["totalTokens"], 110);
}

#[tokio::test]
async fn what_cannot_be_metered_is_refused_with_the_reason_and_nothing_is_sent() {
    let model = SharedModel::start(Api::OpenAI, json!({"allowedFields": ["guided_regex"]})).await;
    let caller = model.caller("free:app");
    let long = json!([{"role": "user", "content": "x".repeat(33 << 20)}]);
    for (extra, status, why) in [
        (
            json!({"web_search_options": {"a": 1}}),
            400,
            "could not be held to a budget",
        ),
        (json!({"n_predict": 99_999}), 400, "spec.allowedFields"),
        (json!({"messages": long}), 413, "32 MiB"),
    ] {
        let answer = ask(&caller, chat(extra)).await;
        assert!(answer.0 == status && answer.1.contains(why), "{answer:?}");
    }
    assert!(model.provider.requests().is_empty());
    assert_eq!(ask(&caller, chat(json!({"guided_regex": "a+"}))).await.0, 200);
    assert_eq!(model.provider.last_request().body["guided_regex"], "a+");
}

#[tokio::test]
async fn one_namespace_at_its_limit_leaves_room_for_another() {
    let model = SharedModel::start(Api::OpenAI, json!({"perNamespace": {"concurrentCalls": 1}})).await;
    let (gate, request) = (Gate::new(), chat(json!({})));
    model.provider.script([Reply::held(&gate)]);
    let running = post(&model.caller("free:app"), CHAT, &request)
        .send()
        .await
        .unwrap();
    let refused = post(&model.caller("free:minted"), CHAT, &request)
        .send()
        .await
        .unwrap();
    assert!(refused.status() == 429 && refused.headers().contains_key("retry-after"));
    assert_eq!(ask(&model.caller("other:app"), request.clone()).await.0, 200);
    gate.cancel();
    running.text().await.unwrap();
    assert_eq!(model.usage().await["totalTokens"], 220);
}
