use serde_json::{Value, json};

use crate::support::{
    BUDGET, USAGE,
    client::{answer, state},
    process::Laptop,
    provider::{Api, Provider, Reply, Step, text},
};

async fn with_spare(spec: Value) -> (Laptop, Provider) {
    let priced = |price: u32| json!({"maxRetries": 0, "pricing": {"inputPerMillion": price, "outputPerMillion": price}});
    let spare = Provider::start().await;
    let mut model = spare.model(Api::Bedrock, priced(100));
    model["metadata"]["name"] = "spare".into();
    let spec =
        crate::support::resource("", "", spec, json!({"fallbackModelConfigs": ["spare"]}))["spec"].take();
    (Laptop::with(Api::Anthropic, priced(1), spec, &[model]).await, spare)
}

#[tokio::test]
async fn a_fallback_answers_for_a_model_that_fails_and_each_keeps_its_own_tokens_and_price() {
    let (agent, spare) = with_spare(json!({})).await;
    agent.provider.script([Reply::of([Step::Error])]);
    let task = agent.send("Hi").await;
    assert_eq!((state(&task), answer(&task)), ("COMPLETED", "Hello, world."));
    let row = |model: &Value| json!([model["model"], model["totalTokens"]]);
    let rows: Value = task["metadata"][USAGE]["models"].as_array().unwrap().iter().map(row).collect();
    assert_eq!(rows, json!([["served", 101], ["us.anthropic.claude-x-v1:0", 110]]));
    assert_eq!(task["metadata"][BUDGET]["incurred"]["cost"]["amount"], 0.011101);

    // Text that a caller has seen cannot be taken back, and the next task starts with the first model.
    agent.provider.script([Reply::of([text("Half"), Step::Error])]);
    assert_eq!((state(&agent.send("Hi").await), spare.requests().len()), ("FAILED", 1));
}

#[tokio::test]
async fn a_cost_budget_holds_at_the_fallbacks_price() {
    let (agent, spare) = with_spare(json!({"budget": {"perTask": {"cost": "0.05"}}})).await;
    agent.provider.script([Reply::refusal(503, json!("down"))]);
    assert_eq!(state(&agent.send("Hi").await), "COMPLETED");
    assert_eq!(agent.provider.last_request().body["max_tokens"], 8192);
    assert!(spare.last_request().body["inferenceConfig"]["maxTokens"].as_u64().unwrap() < 500);
}
