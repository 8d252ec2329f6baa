//! The adapters that Ollama and llama.cpp speak, against those servers and a real model.

use std::{
    process::{Command, Stdio},
    time::Duration,
};

use serde_json::{Value, json};

use crate::support::{
    REASON, USAGE,
    client::{Client, answer, follow_up, state},
    cluster::{NODE, state_dir},
    eventually, free_port,
    process::{Laptop, Process, tool},
    provider::Api,
    proxy,
};

/// Compares with the numbers that a proxy heard from the server.
async fn converse(server: &str, api: Api) {
    for (max_tokens, question) in [
        (300, "Answer in one sentence: what is the capital of France?"),
        (16, "Write a long story about a ship."),
    ] {
        let (url, heard) = proxy::watching("127.0.0.1", server, Duration::from_secs(150)).await;
        let model = json!({"baseUrl": api.spec(&url)["baseUrl"], "model": "smol", "temperature": 0, "maxTokens": max_tokens});
        let agent = Laptop::start(api, model).await;
        let task = agent.send(question).await;
        let heard = String::from_utf8_lossy(&heard.lock().unwrap()).into_owned();
        let last = |names: &str| {
            let count = regex::Regex::new(&format!(r#""(?:{names})":(\d+)"#)).unwrap();
            count
                .captures_iter(&heard)
                .last()
                .map_or(0, |found| found[1].parse::<u64>().unwrap())
        };
        let input = last("prompt_tokens|input_tokens|prompt_eval_count") + last("cache_read_input_tokens");
        let usage = &task["metadata"][USAGE];
        assert!(
            input > 0 && usage["inputTokens"] == input,
            "{server} {api:?}: {task}"
        );
        assert_eq!(
            usage["outputTokens"],
            last("completion_tokens|output_tokens|eval_count")
        );
        if max_tokens == 16 {
            assert_eq!(
                task["metadata"][REASON], "OutputLimit",
                "{server} {api:?}: {task}"
            );
            let next = agent.send_with(follow_up(&task, "Go on.")).await;
            assert!(
                next["metadata"][USAGE]["inputTokens"].as_u64() > Some(input + 16),
                "{server} {api:?}: {next}"
            );
        } else {
            assert!(
                state(&task) == "COMPLETED" && answer(&task).contains("Paris"),
                "{server} {api:?}: {task}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs the throwaway cluster's Ollama; `make test` runs it"]
async fn ollama_answers_and_is_cut_on_all_four_of_its_apis() {
    for api in [Api::Ollama, Api::OpenAI, Api::Responses, Api::Anthropic] {
        converse(&format!("http://{NODE}:11434"), api).await;
    }
}

#[tokio::test]
#[ignore = "needs llama.cpp, and the model as Ollama converted it; `make test` runs it"]
async fn llama_cpp_answers_and_is_cut_on_all_three_of_its_apis() {
    let blobs = std::fs::read_dir(format!("{}/.ollama/models/blobs", state_dir()))
        .unwrap()
        .flatten();
    let is_gguf = |path: &std::path::PathBuf| {
        let mut magic = [0; 4];
        std::io::Read::read_exact(&mut std::fs::File::open(path).unwrap(), &mut magic).is_ok()
            && &magic == b"GGUF"
    };
    let weights = blobs.map(|blob| blob.path()).find(is_gguf).unwrap();
    let port = free_port().to_string();
    let mut command = Command::new(tool("llama/bin/llama-server"));
    command.args([
        "--offline",
        "--no-ui",
        "--threads",
        "1",
        "--chat-template",
        "chatml",
        "--port",
        &port,
        "--model",
    ]);
    let _server = Process::adopt(
        command
            .arg(weights)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    let server = Client::new(&format!("http://127.0.0.1:{port}"));
    eventually("llama.cpp to load", async || {
        let health = server
            .http
            .get(format!("{}/health", server.url))
            .send()
            .await
            .ok()?;
        health.error_for_status().ok()?.json::<Value>().await.ok()
    })
    .await;
    for api in [Api::OpenAI, Api::Responses, Api::Anthropic] {
        converse(&server.url, api).await;
    }
}
