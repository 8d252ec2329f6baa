//! The command line, from start to exit.

use std::time::Instant;

use serde_json::json;

use crate::{
    measure::{ms_since, row, table},
    support::{
        agent,
        process::{CARDINAL, Laptop, execute, stdout},
        provider::Api,
    },
    versus::Kagent,
};

pub async fn time(name: &str, args: &[&str], input: &str) {
    let mut samples = Vec::new();
    for _ in 0..5 {
        let started = Instant::now();
        assert!(!stdout(&execute(CARDINAL, args, input).await).is_empty());
        samples.push(ms_since(started));
    }
    row(name, &samples);
}

pub async fn run() {
    table(&["Command", "ms"]);
    let laptop = Laptop::plain().await;
    for (count, size) in [(1, "1 Agent"), (1000, "1,000 Agents")] {
        let prompt = "Look before you touch.\n".repeat(100);
        let spec = json!({"systemMessage": prompt});
        let agents = (0..count).map(|number| agent(&format!("agent-{number}"), spec.clone()));
        let objects: Vec<_> = agents
            .chain([laptop.provider.model(Api::OpenAI, json!({}))])
            .collect();
        let manifests = serde_saphyr::to_string_multiple(&objects).unwrap();
        for command in ["compile", "card"] {
            time(
                &format!("`cardinal {command}`, {size}"),
                &[command, "-f", "-"],
                &manifests,
            )
            .await;
        }
        let theirs: Vec<_> = (0..count)
            .map(|number| Kagent::agent(&format!("agent-{number}"), &prompt))
            .collect();
        time(
            &format!("`cardinal import`, {size}"),
            &["import", "-f", "-"],
            &serde_saphyr::to_string_multiple(&theirs).unwrap(),
        )
        .await;
    }
    let entry = json!({"litellm_provider": "openai", "input_cost_per_token": 2.5e-6, "output_cost_per_token": 1e-5, "source": "x".repeat(600)});
    let prices =
        serde_json::Map::from_iter((0..4000).map(|number| (format!("model-{number}"), entry.clone())));
    time(
        "`cardinal prices`, a table of 4,000 models",
        &["prices", "-f", "-", "model-7"],
        &json!(prices).to_string(),
    )
    .await;
    time(
        "`cardinal chat` with `cardinal run`",
        &["chat", &laptop.url, "Hi"],
        "",
    )
    .await;
}
