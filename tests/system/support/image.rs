//! A scripted image: an A2A agent that makes its own model calls, behind `cardinal serve`.

use std::{
    convert::Infallible,
    ops::Deref,
    sync::{Arc, Mutex},
};

use axum::{
    Json, Router,
    body::Body,
    extract::State,
    http::HeaderMap,
    response::{IntoResponse, Response},
    routing::{get, post},
    serve::ListenerExt,
};
use futures::{StreamExt, channel::mpsc};
use serde_json::{Value, json};

use super::{
    agent,
    client::Client,
    free_port,
    process::{Pod, Process},
    provider::{Api, Provider},
    shared_model::chat,
};

/// The part of an Agent's spec that gives it this container.
pub fn own_image(mut container: Value) -> Value {
    container
        .as_object_mut()
        .unwrap()
        .entry("image")
        .or_insert("own".into());
    json!({"systemMessage": null, "container": container})
}

#[derive(Default)]
pub struct Books {
    /// Each message that it was sent.
    pub messages: Vec<Value>,
    pub cancels: usize,
    /// The HTTP status of each model call.
    pub statuses: Vec<u16>,
}

/// It does what the words of a message say, in turn, and then calls its task complete whatever happened. `call` makes a
/// model call, and `blind` one with no trace id. `fan` makes three at once, `say` adds a chunk, `echo` returns the message's files, `ask` pauses,
/// `fail` fails, `wait` waits for good, and `crash` drops the connection.
#[derive(Clone)]
pub struct Image {
    port: u16,
    proxy_port: u16,
    http: reqwest::Client,
    books: Arc<Mutex<Books>>,
}

impl Image {
    pub async fn start() -> Self {
        let (listener, _) = super::listen("127.0.0.1").await;
        let port = listener.local_addr().unwrap().port();
        let image = Self {
            port,
            proxy_port: free_port(),
            http: Client::new("").http,
            books: Arc::default(),
        };
        let card = json!({
            "name": "scripted",
            "capabilities": {"streaming": true},
            "skills": [{"id": "verse", "name": "Verse", "description": "Rhymes.", "tags": ["poetry"]}],
            "supportedInterfaces": [{"url": "http://elsewhere.invalid/", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}],
        });
        let router = Router::new()
            .route("/.well-known/agent-card.json", get(Json(card)))
            .route("/", post(respond));
        let listener = listener.tap_io(|socket| socket.set_nodelay(true).unwrap());
        tokio::spawn(axum::serve(listener, router.with_state(image.clone())).into_future());
        image
    }

    pub fn with<T>(&self, read: impl FnOnce(&mut Books) -> T) -> T {
        read(&mut self.books.lock().unwrap())
    }

    async fn call_model(&self, question: &str, trace: Option<&str>) {
        let body = chat(json!({"stream": true, "messages": [{"role": "user", "content": question}]}));
        let request = self
            .http
            .post(format!(
                "http://127.0.0.1:{}/v1/chat/completions",
                self.proxy_port
            ))
            .bearer_auth("none");
        let Ok(response) = trace
            .iter()
            .fold(request, |request, trace| request.header("traceparent", *trace))
            .json(&body)
            .send()
            .await
        else {
            return;
        };
        self.with(|books| books.statuses.push(response.status().as_u16()));
        let _ = response.bytes().await;
    }

    async fn work(self, message: Value, trace: String, emit: impl Fn(Value)) {
        let id = message
            .get("taskId")
            .filter(|id| *id != "")
            .unwrap_or(&message["messageId"]);
        let status = |state: &str, words: &str| {
            let said = json!({"messageId": state, "role": "ROLE_AGENT", "parts": [{"text": words}]});
            json!({"statusUpdate": {"taskId": id, "contextId": "c", "status": {"state": format!("TASK_STATE_{state}"), "message": said}}})
        };
        let artifact = |name: &str, parts: &[Value], append: bool| json!({"artifactUpdate": {"taskId": id, "contextId": "c", "append": append, "artifact": {"artifactId": name, "name": name, "parts": parts}}});
        emit(json!({"task": {"id": id, "contextId": "c", "status": {"state": "TASK_STATE_WORKING"}}}));
        let (question, mut has_said) = (message["parts"][0]["text"].as_str().unwrap(), false);
        for word in question.split(' ') {
            match word {
                "call" => self.call_model(question, Some(&trace)).await,
                "fan" => drop(
                    futures::future::join_all((0..3).map(|_| self.call_model(question, Some(&trace)))).await,
                ),
                "blind" => self.call_model(question, None).await,
                "say" => emit(artifact(
                    "words",
                    &[json!({"text": "la "})],
                    std::mem::replace(&mut has_said, true),
                )),
                "echo" => emit(artifact(
                    "files",
                    &message["parts"].as_array().unwrap()[1..],
                    false,
                )),
                "ask" => return emit(status("INPUT_REQUIRED", "Which one?")),
                "fail" => return emit(status("FAILED", "It went wrong.")),
                "wait" => std::future::pending().await,
                "crash" => return,
                _ => {}
            }
        }
        emit(status("COMPLETED", "Done."));
    }
}

async fn respond(State(image): State<Image>, headers: HeaderMap, body: String) -> Response {
    let mut request: Value = serde_json::from_str(&body).unwrap();
    if request["method"] != "SendStreamingMessage" {
        image.with(|books| books.cancels += usize::from(request["method"] == "CancelTask"));
        return Json(json!({"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32001, "message": "no such task"}})).into_response();
    }
    let (message, (sender, events)) = (request["params"]["message"].take(), mpsc::unbounded());
    image.with(|books| books.messages.push(message.clone()));
    let emit = move |event| {
        drop(sender.unbounded_send(format!(
            "data: {}\n\n",
            json!({"jsonrpc": "2.0", "id": request["id"], "result": event})
        )))
    };
    tokio::spawn(image.work(message, headers["traceparent"].to_str().unwrap().into(), emit));
    (
        [("content-type", "text/event-stream")],
        Body::from_stream(events.map(Ok::<_, Infallible>)),
    )
        .into_response()
}

/// The Agent `helper`, with the scripted image as its container.
pub struct Hosted {
    pub image: Image,
    pub provider: Provider,
    pub process: Process,
    pub pod: Pod,
    client: Client,
}

impl Hosted {
    /// `more` is for the rest of the Agent's spec.
    pub async fn start(mut container: Value, more: Value) -> Self {
        let (image, provider) = (Image::start().await, Provider::start().await);
        container
            .as_object_mut()
            .unwrap()
            .entry("port")
            .or_insert(image.port.into());
        let mut spec = own_image(container);
        spec.as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        let model = json!({"apiKeySecretRef": {"name": "key", "key": "value"}, "pricing": {"inputPerMillion": 3, "outputPerMillion": 15}});
        let pod = Pod::prepare(&[provider.model(Api::OpenAI, model), agent("helper", spec)]).await;
        let mut process = pod.spawn_with("60", &["--loopback-port", &image.proxy_port.to_string()]);
        Self {
            client: pod.admin(&mut process).await,
            image,
            provider,
            process,
            pod,
        }
    }

    pub async fn plain() -> Self {
        Self::start(json!({}), json!({})).await
    }

    /// Kills Cardinal's process, and starts another.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = self
            .pod
            .spawn_with("60", &["--loopback-port", &self.image.proxy_port.to_string()]);
        self.client = self.pod.admin(&mut self.process).await;
    }
}

impl Deref for Hosted {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// The first of a pod's reports that `holds`.
pub async fn report_that(reader: &Client, holds: impl Fn(&Value) -> bool) -> Value {
    let response = reader.get("/report").await.error_for_status().unwrap();
    let mut reports = cardinal::http::Events::new(response, std::time::Duration::from_secs(150), 1 << 20);
    let find = async {
        loop {
            let report = serde_json::from_str(&reports.next().await.unwrap().unwrap()).unwrap();
            if holds(&report) {
                return report;
            }
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(100), find)
        .await
        .expect("no such report came")
}
