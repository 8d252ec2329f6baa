//! The loop, in this process, with a store in a folder and a model that follows a script.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use axum::{Json, Router, http::StatusCode, response::IntoResponse};
use serde_json::{Value, from_value, json};
use tempfile::TempDir;

use crate::{
    a2a::{
        Task, TaskState,
        extensions::{REASON, USAGE},
    },
    compile::{self, Manifests},
    http::Secrets,
    runtime::{Caller, Config, Runtime},
    store::{Store, WhenLocked},
};

/// A delta and a finish reason. With no reason, it is a refusal.
type Reply = (Value, Option<&'static str>);

fn says(text: &str) -> Reply {
    (json!({"content": text}), Some("stop"))
}

fn calls(tool: &str, arguments: Value) -> Reply {
    let function = json!({"name": tool, "arguments": arguments.to_string()});
    (
        json!({"tool_calls": [{"index": 0, "id": "1", "function": function}]}),
        Some("tool_calls"),
    )
}

struct Agent {
    runtime: Arc<Runtime>,
    requests: Arc<Mutex<Vec<Value>>>,
    _dir: TempDir,
}

impl Agent {
    /// Each reply is billed 100 tokens in and 10 out.
    async fn start(budget: Value, script: impl Into<VecDeque<Reply>>) -> Self {
        let script = Arc::new(Mutex::new(script.into()));
        let requests = Arc::<Mutex<Vec<Value>>>::default();
        let received = requests.clone();
        let respond = async move |Json(request): Json<Value>| {
            received.lock().unwrap().push(request);
            let (delta, Some(reason)) = script.lock().unwrap().pop_front().unwrap() else {
                return (StatusCode::SERVICE_UNAVAILABLE, [("retry-after-ms", "1")]).into_response();
            };
            let usage = json!({"prompt_tokens": 100, "completion_tokens": 10});
            let chunk = json!({"choices": [{"delta": delta, "finish_reason": reason}], "usage": usage});
            (
                [("content-type", "text/event-stream")],
                format!("data: {chunk}\n\ndata: [DONE]\n\n"),
            )
                .into_response()
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/v1", listener.local_addr().unwrap());
        let router = Router::new().route("/v1/chat/completions", axum::routing::post(respond));
        tokio::spawn(axum::serve(listener, router).into_future());

        let manifests = Manifests::of_specs([
            (
                "ModelConfig",
                json!({"provider": "OpenAI", "model": "m", "baseUrl": url}),
            ),
            ("Agent", json!({"askUser": true, "budget": budget})),
        ]);
        let bundle = compile::bundle(&manifests.agents[0], &manifests, &Default::default(), None)
            .bundle
            .unwrap();
        let config = Config::load(
            bundle,
            String::new(),
            &Secrets {
                namespace: "team",
                read: &|_| None,
            },
            None,
            None,
        );
        let dir = TempDir::new().unwrap();
        let runtime =
            Runtime::start(Store::sqlite(dir.path(), WhenLocked::Fail).unwrap(), config, None).await;
        Self {
            runtime,
            requests,
            _dir: dir,
        }
    }

    async fn send(&self, text: &str, task_id: &str) -> Task {
        let message =
            json!({"messageId": text, "taskId": task_id, "role": "ROLE_USER", "parts": [{"text": text}]});
        let request = from_value(json!({"message": message})).unwrap();
        let mut subscription = self
            .runtime
            .tasks()
            .send(Caller::Anonymous, request, false)
            .await
            .unwrap();
        subscription.ending().await.unwrap()
    }

    /// The roles of the messages in each request so far.
    fn roles(&self) -> Vec<String> {
        let roles = |request: &Value| {
            let messages = request["messages"].as_array().unwrap();
            messages
                .iter()
                .map(|message| &message["role"].as_str().unwrap()[..1])
                .collect()
        };
        self.requests.lock().unwrap().iter().map(roles).collect()
    }

    async fn booked_tokens(&self) -> u64 {
        self.runtime
            .ledger()
            .totals()
            .await
            .unwrap()
            .usage
            .spend
            .tokens
            .total_tokens
    }
}

#[tokio::test]
async fn the_model_is_told_each_rounds_results_until_it_answers() {
    let agent = Agent::start(
        Value::Null,
        [calls("missing", json!({})), (Value::Null, None), says("Done")],
    )
    .await;
    let task = agent.send("Hi", "").await;
    assert_eq!(
        (task.status.state, &task.metadata[USAGE]["totalTokens"]),
        (TaskState::Completed, &json!(220))
    );
    assert_eq!(agent.roles(), ["su", "suat", "suat"]);
    assert_eq!(agent.booked_tokens().await, 220);
}

#[tokio::test]
async fn a_pause_books_its_calls_once_and_goes_on_with_the_answer() {
    let question = calls("ask_user", json!({"questions": [{"question": "Which?"}]}));
    let agent = Agent::start(Value::Null, [question, says("Done")]).await;
    let paused = agent.send("Hi", "").await;
    assert_eq!(
        (paused.status.state, agent.booked_tokens().await),
        (TaskState::InputRequired, 110)
    );
    let task = agent.send("That one", &paused.id).await;
    assert_eq!(
        (task.status.state, agent.booked_tokens().await),
        (TaskState::Completed, 220)
    );
    assert!(agent.requests.lock().unwrap()[1].to_string().contains("That one"));
}

#[tokio::test]
async fn a_cut_answer_and_a_spent_budget_each_fail_with_their_reason() {
    let cut = (json!({"content": "Once"}), Some("length"));
    let agent = Agent::start(
        json!({"perTask": {"modelCalls": 1}}),
        [cut, calls("missing", json!({}))],
    )
    .await;
    for (question, reason) in [("First", "OutputLimit"), ("Second", "BudgetExceeded")] {
        let task = agent.send(question, "").await;
        assert_eq!(
            (task.status.state, &task.metadata[REASON]),
            (TaskState::Failed, &json!(reason))
        );
    }
    assert_eq!(agent.roles().len(), 2);
}
