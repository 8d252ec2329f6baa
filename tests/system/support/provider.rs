//! A scripted model provider that keeps its own bill.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    OpenAI,
    Anthropic,
}

pub const APIS: [Api; 2] = [Api::OpenAI, Api::Anthropic];

/// Holds a reply until it is opened.
pub type Gate = CancellationToken;

#[derive(Clone)]
pub enum Step {
    Text(String),
    /// A tool call: its position, name and arguments.
    Call(usize, String, String),
    /// The stop reason, in OpenAI's words, and then the usage if the reply has any.
    Stop(&'static str),
    Close,
    Event(Value),
    Wait(Gate),
    Sleep(Duration),
    /// Drops the connection.
    Break,
}

#[derive(Clone)]
pub enum Reply {
    /// `billed` is input and output tokens; they are reported only if `reports`.
    Stream {
        steps: Vec<Step>,
        billed: (u64, u64),
        reports: bool,
    },
    Refusal {
        status: u16,
        headers: Vec<(&'static str, &'static str)>,
        body: Value,
    },
}

pub fn text(text: &str) -> Step {
    Step::Text(text.into())
}

pub fn call(position: usize, name: &str, arguments: Value) -> Step {
    Step::Call(position, name.into(), arguments.to_string())
}

impl Reply {
    pub fn calls(calls: &[(&str, Value)]) -> Self {
        let calls = calls
            .iter()
            .enumerate()
            .map(|(index, (name, arguments))| call(index + 1, name, arguments.clone()));
        Self::of(calls.chain([Step::Stop("tool_calls"), Step::Close]).collect::<Vec<_>>())
    }

    pub fn billing(mut self, input: u64, output: u64) -> Self {
        if let Self::Stream { billed, .. } = &mut self {
            *billed = (input, output);
        }
        self
    }

    /// Bills 100 tokens in and 10 out.
    pub fn of(steps: impl Into<Vec<Step>>) -> Self {
        Self::Stream { steps: steps.into(), billed: (100, 10), reports: true }
    }

    pub fn answer() -> Self {
        Self::of([text("Hello, "), text("world."), Step::Stop("stop"), Step::Close])
    }

    /// The answer, held after its first chunk.
    pub fn held(gate: &Gate) -> Self {
        Self::of([text("Hello, "), Step::Wait(gate.clone()), text("world."), Step::Stop("stop"), Step::Close])
    }

    pub fn refusal(status: u16, error: Value) -> Self {
        Self::Refusal { status, headers: vec![("retry-after-ms", "1")], body: json!({"error": error}) }
    }

    pub fn without_usage(mut self) -> Self {
        if let Self::Stream { reports, .. } = &mut self {
            *reports = false;
        }
        self
    }
}

#[derive(Clone)]
pub struct Request {
    pub headers: HeaderMap,
    pub body: Value,
    pub text: String,
}

type Responder = Box<dyn Fn(&Bytes) -> Reply + Send>;

struct Books {
    script: VecDeque<Reply>,
    otherwise: Responder,
    requests: Vec<(HeaderMap, Bytes)>,
    keeps_requests: bool,
    billed_tokens: u64,
}

pub struct Provider {
    pub url: String,
    books: Arc<Mutex<Books>>,
    _server: AbortOnDropHandle<io::Result<()>>,
}

impl Provider {
    pub async fn start() -> Self {
        Self::on("127.0.0.1").await
    }

    pub async fn on(address: &str) -> Self {
        let listener = TcpListener::bind((address, 0)).await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let otherwise = Box::new(|_: &Bytes| Reply::answer());
        let books = Books {
            script: VecDeque::new(),
            otherwise,
            requests: Vec::new(),
            keeps_requests: true,
            billed_tokens: 0,
        };
        let books = Arc::new(Mutex::new(books));
        let router =
            Router::new().fallback(respond).layer(DefaultBodyLimit::disable()).with_state(books.clone());
        let listener = listener.tap_io(|socket| socket.set_nodelay(true).unwrap());
        let server = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, router).into_future()));
        Self { url, books, _server: server }
    }

    /// The ModelConfig `model`, pointed at this provider.
    pub fn model(&self, api: Api, extra: Value) -> Value {
        let base_url = if api == Api::OpenAI { format!("{}/v1", self.url) } else { self.url.clone() };
        let spec = json!({"provider": format!("{api:?}"), "model": "configured", "baseUrl": base_url});
        super::resource("ModelConfig", "model", spec, extra)
    }

    /// The next replies. After them, each request gets `Reply::answer`.
    pub fn script(&self, replies: impl IntoIterator<Item = Reply>) {
        self.books.lock().unwrap().script.extend(replies);
    }

    /// Answers every unscripted request with `responder`.
    pub fn answer_with(&self, responder: impl Fn(&Bytes) -> Reply + Send + 'static) {
        self.books.lock().unwrap().otherwise = Box::new(responder);
    }

    /// The same, remembering only the bill.
    pub fn under_load(&self, responder: impl Fn(&Bytes) -> Reply + Send + 'static) {
        self.answer_with(responder);
        self.books.lock().unwrap().keeps_requests = false;
    }

    pub fn requests(&self) -> Vec<Request> {
        let parse = |(headers, body): &(HeaderMap, Bytes)| Request {
            headers: headers.clone(),
            body: serde_json::from_slice(body).unwrap(),
            text: str::from_utf8(body).unwrap().into(),
        };
        self.books.lock().unwrap().requests.iter().map(parse).collect()
    }

    pub fn last_request(&self) -> Request {
        self.requests().pop().unwrap()
    }

    pub fn billed_tokens(&self) -> u64 {
        self.books.lock().unwrap().billed_tokens
    }
}

async fn respond(
    State(books): State<Arc<Mutex<Books>>>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let api = match uri.path() {
        "/v1/chat/completions" => Api::OpenAI,
        "/v1/messages" => Api::Anthropic,
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    let mut books = books.lock().unwrap();
    let reply = books.script.pop_front().unwrap_or_else(|| (books.otherwise)(&body));
    if books.keeps_requests {
        books.requests.push((headers, body.clone()));
        if let Err(why) = super::strict::check(&serde_json::from_slice(&body).unwrap()) {
            return (StatusCode::BAD_REQUEST, why).into_response();
        }
    }
    match reply {
        Reply::Refusal { status, headers, body } => {
            let headers = axum::response::AppendHeaders(headers);
            (StatusCode::from_u16(status).unwrap(), headers, axum::Json(body)).into_response()
        }
        Reply::Stream { steps, billed, reports } => {
            books.billed_tokens += billed.0 + billed.1;
            let usage = reports.then_some(billed);
            let events = stream::iter(steps).then(move |step| play(api, step, usage));
            let body = Body::from_stream(stream::iter([Ok(opening(api, usage))]).chain(events));
            ([("content-type", "text/event-stream")], body).into_response()
        }
    }
}

fn event(data: Value) -> String {
    let name = data["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
    format!("{name}data: {data}\n\n")
}

fn chunk(delta: Value, finish_reason: Option<&str>) -> String {
    let choice = json!({"index": 0, "delta": delta, "finish_reason": finish_reason});
    event(
        json!({"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "served", "choices": [choice]}),
    )
}

fn opening(api: Api, usage: Option<(u64, u64)>) -> String {
    if api == Api::OpenAI {
        return chunk(json!({"role": "assistant", "content": ""}), None);
    }
    let usage = usage.map(|(input, _)| json!({"input_tokens": input, "output_tokens": 1}));
    event(
        json!({"type": "message_start", "message": {"id": "msg_1", "role": "assistant", "model": "served", "content": [], "usage": usage}}),
    ) + &event(
        json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
    )
}

/// The arguments come in two pieces. Like some real servers, every reply uses the same ids.
fn tool_call(api: Api, index: usize, name: &str, arguments: &str) -> String {
    let (id, pieces) = (
        format!("call_{index}"),
        <[&str; 2]>::from(arguments.split_at(arguments.floor_char_boundary(arguments.len() / 2))),
    );
    if api == Api::OpenAI {
        let start = json!({"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": ""}});
        let rest = pieces.map(|piece| json!({"index": index, "function": {"arguments": piece}}));
        return [start]
            .into_iter()
            .chain(rest)
            .map(|call| chunk(json!({"tool_calls": [call]}), None))
            .collect();
    }
    let start = json!({"type": "content_block_start", "index": index, "content_block": {"type": "tool_use", "id": id, "name": name, "input": {}}});
    let rest = pieces.map(|piece| json!({"type": "content_block_delta", "index": index, "delta": {"type": "input_json_delta", "partial_json": piece}}));
    [start].into_iter().chain(rest).map(event).collect()
}

async fn play(api: Api, step: Step, usage: Option<(u64, u64)>) -> io::Result<String> {
    Ok(match (step, api) {
        (Step::Text(text), Api::OpenAI) => chunk(json!({"content": text}), None),
        (Step::Text(text), Api::Anthropic) => event(
            json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}),
        ),
        (Step::Call(index, name, arguments), _) => tool_call(api, index, &name, &arguments),
        (Step::Stop(reason), Api::OpenAI) => {
            let counts = |(input, output)| json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output});
            let usage =
                usage.map(|usage| event(json!({"model": "served", "choices": [], "usage": counts(usage)})));
            chunk(json!({}), Some(reason)) + &usage.unwrap_or_default()
        }
        (Step::Stop(reason), Api::Anthropic) => {
            let reason = match reason {
                "stop" => "end_turn",
                "tool_calls" => "tool_use",
                "length" => "max_tokens",
                "content_filter" => "refusal",
                other => other,
            };
            let usage = usage.map(|(_, output)| json!({"output_tokens": output}));
            event(json!({"type": "content_block_stop", "index": 0}))
                + &event(json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}))
        }
        (Step::Close, Api::OpenAI) => "data: [DONE]\n\n".into(),
        (Step::Close, Api::Anthropic) => event(json!({"type": "message_stop"})),
        (Step::Event(data), _) => event(data),
        (Step::Wait(gate), _) => {
            gate.cancelled().await;
            String::new()
        }
        (Step::Sleep(time), _) => {
            tokio::time::sleep(time).await;
            String::new()
        }
        (Step::Break, _) => {
            // Lets what came before reach the socket.
            tokio::time::sleep(Duration::from_millis(20)).await;
            return Err(io::Error::other("scripted break"));
        }
    })
}
