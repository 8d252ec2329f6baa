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
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::dialects::Speaker;
pub use super::dialects::{APIS, Api, EVERY_API};

/// Holds a reply until it is opened.
pub type Gate = CancellationToken;

#[derive(Clone)]
pub enum Step {
    Text(String),
    /// A tool call: its position, name and arguments.
    Call(usize, String, String),
    /// Thinking with this signature.
    Think(&'static str),
    /// The API's own form of an error inside a stream.
    Error,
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
    /// A reply that is not streamed, and the tokens that it is billed as.
    Document(Value, u64),
    /// A stream of exactly these bytes.
    Raw(Vec<u8>),
    /// A document with this media type and text, as at a wrong `baseUrl`.
    Page(&'static str, &'static str),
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
        Self::of(
            calls
                .chain([Step::Stop("tool_calls"), Step::Close])
                .collect::<Vec<_>>(),
        )
    }

    pub fn billing(mut self, input: u64, output: u64) -> Self {
        if let Self::Stream { billed, .. } = &mut self {
            *billed = (input, output);
        }
        self
    }

    /// Bills 100 tokens in and 10 out.
    pub fn of(steps: impl Into<Vec<Step>>) -> Self {
        Self::Stream {
            steps: steps.into(),
            billed: (100, 10),
            reports: true,
        }
    }

    pub fn answer() -> Self {
        Self::of([text("Hello, "), text("world."), Step::Stop("stop"), Step::Close])
    }

    /// The answer, held after its first chunk.
    pub fn held(gate: &Gate) -> Self {
        Self::of([
            text("Hello, "),
            Step::Wait(gate.clone()),
            text("world."),
            Step::Stop("stop"),
            Step::Close,
        ])
    }

    pub fn refusal(status: u16, error: Value) -> Self {
        Self::Refusal {
            status,
            headers: vec![("retry-after-ms", "1")],
            body: json!({"error": error}),
        }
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
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Value,
    pub text: String,
}

type Responder = Box<dyn Fn(&HeaderMap, &Bytes) -> Reply + Send>;

struct Books {
    script: VecDeque<Reply>,
    otherwise: Responder,
    requests: Vec<(Uri, HeaderMap, Bytes)>,
    trickles: bool,
    keeps_requests: bool,
    billed_tokens: u64,
    count: Option<u64>,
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
        let (listener, url) = super::listen(address).await;
        let otherwise = Box::new(|_: &HeaderMap, _: &Bytes| Reply::answer());
        let books = Books {
            script: VecDeque::new(),
            otherwise,
            requests: Vec::new(),
            trickles: false,
            keeps_requests: true,
            billed_tokens: 0,
            count: None,
        };
        let books = Arc::new(Mutex::new(books));
        let router = Router::new()
            .fallback(respond)
            .layer(DefaultBodyLimit::disable())
            .with_state(books.clone());
        let listener = listener.tap_io(|socket| socket.set_nodelay(true).unwrap());
        let server = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, router).into_future()));
        Self {
            url,
            books,
            _server: server,
        }
    }

    /// The ModelConfig `model`, pointed at this provider.
    pub fn model(&self, api: Api, extra: Value) -> Value {
        super::resource("ModelConfig", "model", api.spec(&self.url), extra)
    }

    /// From now on, each byte of a stream is a chunk of its own.
    pub fn trickle(&self) {
        self.books.lock().unwrap().trickles = true;
    }

    /// The next replies. After them, each request gets `Reply::answer`.
    pub fn script(&self, replies: impl IntoIterator<Item = Reply>) {
        self.books.lock().unwrap().script.extend(replies);
    }

    /// From now on it counts any input as this many tokens, at Anthropic's path.
    pub fn count_as(&self, tokens: u64) {
        self.books.lock().unwrap().count = Some(tokens);
    }

    pub fn clear_script(&self) {
        self.books.lock().unwrap().script.clear();
    }

    /// Answers every unscripted request with `responder`.
    pub fn answer_with(&self, responder: impl Fn(&Bytes) -> Reply + Send + 'static) {
        self.books.lock().unwrap().otherwise = Box::new(move |_, body| responder(body));
    }

    /// The same, remembering only the bill.
    pub fn under_load(&self, responder: impl Fn(&Bytes) -> Reply + Send + 'static) {
        self.under_load_with_headers(move |_, body| responder(body));
    }

    pub fn under_load_with_headers(&self, responder: impl Fn(&HeaderMap, &Bytes) -> Reply + Send + 'static) {
        let mut books = self.books.lock().unwrap();
        (books.otherwise, books.keeps_requests) = (Box::new(responder), false);
    }

    pub fn requests(&self) -> Vec<Request> {
        let parse = |(uri, headers, body): &(Uri, HeaderMap, Bytes)| Request {
            uri: uri.clone(),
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
    let mut books = books.lock().unwrap();
    if let Some(tokens) = books.count.filter(|_| uri.path().ends_with("/count_tokens")) {
        return axum::Json(json!({"input_tokens": tokens})).into_response();
    }
    let Some(api) = Api::serving(uri.path()) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let reply = books
        .script
        .pop_front()
        .unwrap_or_else(|| (books.otherwise)(&headers, &body));
    if books.keeps_requests {
        books.requests.push((uri, headers, body.clone()));
        if APIS.contains(&api)
            && let Err(why) = super::strict::check(&serde_json::from_slice(&body).unwrap())
        {
            return (StatusCode::BAD_REQUEST, why).into_response();
        }
    }
    match reply {
        Reply::Refusal {
            status,
            headers,
            body,
        } => {
            let headers = axum::response::AppendHeaders(headers);
            (StatusCode::from_u16(status).unwrap(), headers, axum::Json(body)).into_response()
        }
        Reply::Document(document, tokens) => {
            books.billed_tokens += tokens;
            axum::Json(document).into_response()
        }
        Reply::Page(media_type, text) => ([("content-type", media_type)], text).into_response(),
        Reply::Raw(bytes) => ([("content-type", api.media_type())], bytes).into_response(),
        Reply::Stream {
            steps,
            billed,
            reports,
        } => {
            books.billed_tokens += billed.0 + billed.1;
            let (speaker, trickles) = (Speaker::new(api, reports.then_some(billed)), books.trickles);
            let opening = stream::iter([Ok(speaker.opening())]);
            let events = stream::iter(steps).then(move |step| async move { play(&speaker, step).await });
            let chunks = opening.chain(events).map_ok(move |bytes| {
                let chunks = if trickles {
                    bytes.into_iter().map(|byte| vec![byte]).collect()
                } else {
                    vec![bytes]
                };
                stream::iter(chunks).map(io::Result::Ok)
            });
            (
                [("content-type", api.media_type())],
                Body::from_stream(chunks.try_flatten()),
            )
                .into_response()
        }
    }
}

impl Api {
    /// The bytes of a stream with these steps.
    pub fn spoken(self, steps: &[Step]) -> Vec<u8> {
        let speaker = Speaker::new(self, Some((100, 10)));
        speaker
            .opening()
            .into_iter()
            .chain(steps.iter().flat_map(|step| speaker.say(step.clone())))
            .collect()
    }
}

async fn play(speaker: &Speaker, step: Step) -> io::Result<Vec<u8>> {
    match step {
        Step::Wait(gate) => gate.cancelled().await,
        Step::Sleep(time) => tokio::time::sleep(time).await,
        Step::Break => {
            // Lets what came before reach the socket.
            tokio::time::sleep(Duration::from_millis(20)).await;
            return Err(io::Error::other("scripted break"));
        }
        step => return Ok(speaker.say(step)),
    }
    Ok(Vec::new())
}
