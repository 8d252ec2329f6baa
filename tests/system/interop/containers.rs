//! Six frameworks as an Agent's container, unchanged, under `cardinal run --exec`.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::future::join_all;
use regex::Regex;
use serde_json::{Value, json};

use super::in_repository;
use crate::support::{
    BUDGET, USAGE,
    client::{message, verdict},
    image::own_image,
    process::{Laptop, tool},
    provider::{Api, Reply, Step, call, text},
};

const TASKS: u64 = 10;
/// This task's model never stops calling the tool.
const ENDLESS: u64 = 99;
const LIMIT: u64 = 4000;

/// The provider's own: the calls and tokens of each task, by the number in its question.
type Bill = Arc<Mutex<BTreeMap<u64, (u64, u64)>>>;

fn number(pattern: &str, body: &str) -> Option<u64> {
    Regex::new(pattern).unwrap().captures(body)?[1].parse().ok()
}

/// Task N calls the tool once or twice, and then answers.
fn respond(api: Api, bill: &Bill, body: &str) -> Reply {
    let task = number(r"task-(\d+)", body).unwrap();
    let mut bill = bill.lock().unwrap();
    let (calls, tokens) = bill.entry(task).or_default();
    assert!(
        *calls == 0 || task == ENDLESS || body.contains(&format!("FOUND {task}-{calls}")),
        "the tool did not run: {body}"
    );
    *calls += 1;
    let output_max = number(r#""max_?\w*[tT]okens": ?(\d+)"#, body).unwrap();
    let billed = (
        body.len() as u64 / 5 + task,
        output_max.min(if task == ENDLESS { 600 } else { 10 + task }),
    );
    *tokens += billed.0 + billed.1;
    let arguments =
        (task == ENDLESS || *calls <= 1 + task % 2).then(|| json!({"key": format!("{task}-{calls}")}));
    let words = format!("Done {task}.");
    if api == Api::Bedrock || body.contains(r#""stream":true"#) {
        let (step, stop) = arguments.map_or((text(&words), "stop"), |arguments| {
            (call(0, "lookup", arguments), "tool_calls")
        });
        let block_end =
            (api == Api::Bedrock).then(|| Step::Event(json!({"contentBlockStop": {"contentBlockIndex": 0}})));
        let steps = [step]
            .into_iter()
            .chain(block_end)
            .chain([Step::Stop(stop), Step::Close]);
        return Reply::of(Vec::from_iter(steps)).billing(billed.0, billed.1);
    }
    Reply::Document(
        document(api, &format!("call_{task}_{calls}"), arguments, &words, billed),
        billed.0 + billed.1,
    )
}

/// A reply that is not streamed: a call with these arguments, or else the words.
fn document(api: Api, id: &str, arguments: Option<Value>, words: &str, (input, output): (u64, u64)) -> Value {
    let is_call = arguments.is_some();
    match api {
        Api::Gemini => {
            let part = arguments.map_or(
                json!({"text": words}),
                |args| json!({"functionCall": {"name": "lookup", "args": args}}),
            );
            let usage = json!({"promptTokenCount": input, "candidatesTokenCount": output, "totalTokenCount": input + output});
            json!({"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}], "usageMetadata": usage})
        }
        Api::Anthropic => {
            let block = arguments.map_or(
                json!({"type": "text", "text": words}),
                |args| json!({"type": "tool_use", "id": id, "name": "lookup", "input": args}),
            );
            let (stop, usage) = (
                if is_call { "tool_use" } else { "end_turn" },
                json!({"input_tokens": input, "output_tokens": output}),
            );
            json!({"id": id, "type": "message", "role": "assistant", "model": "m", "content": [block], "stop_reason": stop, "usage": usage})
        }
        Api::Responses => {
            let content = json!([{"type": "output_text", "text": words, "annotations": []}]);
            let said = json!({"type": "message", "id": id, "role": "assistant", "status": "completed", "content": content});
            let item = arguments.map_or(said, |args| json!({"type": "function_call", "id": id, "call_id": id, "name": "lookup", "arguments": args.to_string()}));
            let usage =
                json!({"input_tokens": input, "output_tokens": output, "total_tokens": input + output});
            json!({"id": id, "object": "response", "model": "m", "status": "completed", "output": [item], "usage": usage})
        }
        _ => {
            let calls = arguments.map(|args| json!([{"id": id, "type": "function", "function": {"name": "lookup", "arguments": args.to_string()}}]));
            let message =
                json!({"role": "assistant", "content": (!is_call).then_some(words), "tool_calls": calls});
            let choice = json!({"index": 0, "message": message, "finish_reason": if is_call { "tool_calls" } else { "stop" }});
            let usage =
                json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output});
            json!({"id": id, "object": "chat.completion", "created": 1, "model": "m", "choices": [choice], "usage": usage})
        }
    }
}

async fn is_metered_and_capped(framework: &str, folder: &str, api: Api) {
    assert!(
        std::env::var("CARDINAL_LOOPBACK_ONLY").is_ok(),
        "frameworks call home; use `make interop`"
    );
    let quiet = [
        "CREWAI_DISABLE_TELEMETRY",
        "OPENAI_AGENTS_DISABLE_TRACING",
        "PYTHONDONTWRITEBYTECODE",
    ]
    .map(|name| json!({"name": name, "value": "true"}));
    let command = [
        tool(&format!("{folder}/bin/python")),
        in_repository(&format!("tests/servers/frameworks/on_{framework}.py")),
    ];
    let spec = own_image(json!({"command": command, "instrument": "Python", "env": quiet}));
    let (mut agent, bill) = (Laptop::with(api, json!({}), spec, &[]).await, Bill::default());
    let books = bill.clone();
    agent
        .provider
        .under_load(move |body| respond(api, &books, str::from_utf8(body).unwrap()));
    let billed = |task: u64| bill.lock().unwrap()[&task];

    let tasks =
        join_all((0..TASKS).map(async |task| agent.send(&format!("This is task-{task}.")).await)).await;
    for (number, task) in (0..).zip(&tasks) {
        assert_eq!(
            verdict(task),
            ("COMPLETED", ""),
            "{task}\n{}",
            agent.process.log()
        );
        assert!(
            task["artifacts"].to_string().contains(&format!("Done {number}.")),
            "{task}"
        );
        assert_eq!(
            json!([2 + number % 2, task["metadata"][USAGE]["totalTokens"]]),
            json!(billed(number)),
            "{task}"
        );
    }

    let mut params = message(&format!("This is task-{ENDLESS}."));
    params["metadata"] = json!({BUDGET: {"budget": {"tokens": {"limit": LIMIT}}}});
    let task = agent.send_with(params).await;
    assert_eq!(verdict(&task), ("FAILED", "BudgetExceeded"), "{task}");
    // Time for any more tries.
    tokio::time::sleep(Duration::from_secs(3)).await;
    let ((calls, tokens), refused) = (
        billed(ENDLESS),
        agent
            .process
            .log()
            .matches("a model call of the image was refused")
            .count(),
    );
    println!("{framework}: {calls} calls and {tokens} of {LIMIT} tokens, and {refused} refused");
    assert!(
        calls > 1 && tokens <= LIMIT && (1..=3).contains(&refused),
        "{}",
        agent.process.log()
    );
    assert_eq!(task["metadata"][USAGE]["totalTokens"], tokens);
    assert_eq!(agent.usage().await["totalTokens"], agent.provider.billed_tokens());
    agent.process.stop().await;
}

#[tokio::test]
#[ignore = "needs real partners; `make interop` runs it"]
async fn adk() {
    is_metered_and_capped("adk", "adk", Api::Gemini).await;
}

#[tokio::test]
#[ignore = "needs real partners; `make interop` runs it"]
async fn langgraph() {
    is_metered_and_capped("langgraph", "langchain", Api::Anthropic).await;
}

#[tokio::test]
#[ignore = "needs real partners; `make interop` runs it"]
async fn crewai() {
    is_metered_and_capped("crewai", "crewai", Api::OpenAI).await;
}

#[tokio::test]
#[ignore = "needs real partners; `make interop` runs it"]
async fn strands() {
    is_metered_and_capped("strands", "strands", Api::Bedrock).await;
}

#[tokio::test]
#[ignore = "needs real partners; `make interop` runs it"]
async fn openai_agents() {
    is_metered_and_capped("openai_agents", "openai-agents", Api::Responses).await;
}

#[tokio::test]
#[ignore = "needs real partners; `make interop` runs it"]
async fn pydantic_ai() {
    is_metered_and_capped("pydantic_ai", "examples", Api::OpenAI).await;
}
