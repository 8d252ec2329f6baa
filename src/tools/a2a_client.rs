//! A client of A2A 1.0 and 0.3 over JSON-RPC.

use std::time::Duration;

use reqwest::header::CONTENT_TYPE;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    a2a::{
        self, ErrorKind, Event, ListResponse, SendRequest, Task, Version, extensions, jsonrpc::Response, v03,
    },
    http::{self, Events},
};

const REPLY_BYTES_MAX: usize = 32 << 20;
/// After this much silence, a stream that can be taken up again is taken for broken.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const SILENCE_MAX: Duration = Duration::from_secs(86_400);
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// What became of a request that failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    /// It was not acted on, and may be sent again.
    #[error("{0}")]
    NotNow(String),
    #[error("{0}")]
    Refused(String),
    /// It may or may not have been acted on.
    #[error("{0}")]
    Broken(String),
    /// The same, but the agent itself says that it met a fault.
    #[error("{0}")]
    Faulted(String),
}

pub type Result<T> = std::result::Result<T, CallError>;

pub struct A2aClient {
    pub http: reqwest::Client,
    pub url: String,
    pub token: Option<String>,
    pub version: Version,
    /// As its card asks.
    pub tenant: Option<String>,
}

pub struct EventStream(Events);

impl EventStream {
    /// For a stream whose task is known. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        tokio::time::timeout(IDLE_TIMEOUT, self.first())
            .await
            .unwrap_or_else(|_| Err(silent()))
    }

    /// The same with no limit on silence.
    pub async fn first(&mut self) -> Result<Option<Event>> {
        let data = self
            .0
            .next()
            .await
            .map_err(|error| CallError::Broken(error.to_string()))?;
        data.map(|data| event(200, data.as_bytes())).transpose()
    }

    /// Reads the end of the body, so that the connection can be used again.
    pub async fn finish(mut self) {
        self.0.finish().await;
    }
}

impl A2aClient {
    pub async fn stream(&self, request: &SendRequest) -> Result<EventStream> {
        self.open("SendStreamingMessage", request, request.trace_parent.as_deref())
            .await
    }

    pub async fn subscribe(&self, task_id: &str) -> Result<EventStream> {
        let params = json!({"id": task_id});
        tokio::time::timeout(IDLE_TIMEOUT, self.open("SubscribeToTask", &params, None))
            .await
            .unwrap_or_else(|_| Err(silent()))
    }

    pub async fn send(&self, request: &SendRequest) -> Result<Event> {
        // An agent that answers with a message does all of its work first. The task's own time limit ends the wait.
        let (status, body) = read(
            self.post("SendMessage", request, request.trace_parent.as_deref())
                .await?,
        )
        .await?;
        event(status, &body)
    }

    pub async fn get(&self, task_id: &str) -> Result<Task> {
        self.task("GetTask", &json!({"id": task_id, "historyLength": 0}))
            .await
    }

    pub async fn whole_task(&self, task_id: &str) -> Result<Task> {
        self.task("GetTask", &json!({"id": task_id})).await
    }

    pub async fn list(&self, params: &Value) -> Result<ListResponse> {
        let (status, body) = self.exchange("ListTasks", params).await?;
        result(status, &body)
    }

    pub async fn cancel(&self, task_id: &str) -> Result<Task> {
        self.task("CancelTask", &json!({"id": task_id})).await
    }

    /// Whether the URL leads to no JSON-RPC endpoint at all.
    pub(super) async fn is_missing(&self) -> bool {
        let asked = self
            .exchange("GetTask", &json!({"id": uuid::Uuid::nil().to_string()}))
            .await;
        let has_error =
            |body: &[u8]| serde_json::from_slice::<Response<Value>>(body).is_ok_and(|it| it.error.is_some());
        matches!(asked, Ok((404 | 405 | 501, body)) if !has_error(&body))
    }

    /// The id of the task that a message started, among the newest of its conversation.
    pub async fn find(&self, context_id: &str, message_id: &str) -> Result<Option<String>> {
        let mut tasks = self
            .list(&json!({"contextId": context_id, "pageSize": 100}))
            .await?
            .tasks
            .into_iter();
        Ok(tasks
            .find(|task| {
                task.history
                    .iter()
                    .any(|message| message.message_id == message_id)
            })
            .map(|task| task.id))
    }

    async fn open(&self, method: &str, params: &impl Serialize, trace: Option<&str>) -> Result<EventStream> {
        let response = self.post(method, params, trace).await?;
        let media_type = response.headers().get(CONTENT_TYPE);
        if !media_type.is_some_and(|name| name.as_bytes().starts_with(b"text/event-stream")) {
            let (status, body) = read(response).await?;
            result::<Value>(status, &body)?;
            return Err(CallError::Broken("the agent did not answer with a stream".into()));
        }
        Ok(EventStream(Events::new(response, SILENCE_MAX, REPLY_BYTES_MAX)))
    }

    async fn task(&self, method: &str, params: &Value) -> Result<Task> {
        let (status, body) = self.exchange(method, params).await?;
        if let Ok(task) = result::<Task>(status, &body)
            && self.version == Version::Current
            && !task.id.is_empty()
        {
            return Ok(task);
        }
        upgraded(v03::event_up(result(status, &body)?)["task"].take())
    }

    async fn exchange(&self, method: &str, params: &impl Serialize) -> Result<(u16, Vec<u8>)> {
        let exchange = async { read(self.post(method, params, None).await?).await };
        tokio::time::timeout(REPLY_TIMEOUT, exchange)
            .await
            .unwrap_or_else(|_| Err(silent()))
    }

    async fn post(
        &self,
        method: &str,
        params: &impl Serialize,
        trace: Option<&str>,
    ) -> Result<reqwest::Response> {
        let request = self.http.post(&self.url);
        let activated = extensions::DECLARED.join(", ");
        let (mut request, method, mut params) = match self.version {
            Version::Current => (
                request
                    .header(a2a::VERSION_HEADER, a2a::VERSION)
                    .header(a2a::EXTENSIONS_HEADER, activated),
                method,
                json!(params),
            ),
            Version::V03 => {
                let method = v03::method_down(method)
                    .ok_or_else(|| CallError::Refused(format!("A2A 0.3 has no {method}")))?;
                (
                    request.header(v03::EXTENSIONS_HEADER, activated),
                    method,
                    v03::params_down(json!(params)),
                )
            }
        };
        if let Some(tenant) = &self.tenant
            && self.version == Version::Current
        {
            params["tenant"] = tenant.as_str().into();
        }
        if let Some(parent) = trace {
            request = request.header(a2a::TRACE_HEADER, parent);
        }
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let sent = request
            .json(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
            .send();
        sent.await.map_err(|error| {
            let why = format!("cannot reach the agent: {}", http::root_cause(&error));
            if error.is_connect() {
                CallError::NotNow(why)
            } else {
                CallError::Broken(why)
            }
        })
    }
}

fn silent() -> CallError {
    CallError::Broken("the agent does not answer".into())
}

async fn read(response: reqwest::Response) -> Result<(u16, Vec<u8>)> {
    let status = response.status().as_u16();
    let body = http::whole_body(response, REPLY_BYTES_MAX, http::PARSED).await;
    Ok((
        status,
        body.map_err(|error| CallError::Broken(error.to_string()))?,
    ))
}

/// Some servers answer a request of 1.0 in the shapes of 0.3, or in a mix of the two.
fn event(status: u16, bytes: &[u8]) -> Result<Event> {
    result(status, bytes).or_else(|_| upgraded(v03::event_up(result(status, bytes)?)))
}

fn upgraded<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_json::from_value(value).map_err(|error| CallError::Broken(format!("the reply is not A2A: {error}")))
}

fn result<T: DeserializeOwned>(status: u16, bytes: &[u8]) -> Result<T> {
    match serde_json::from_slice::<Response<T>>(bytes) {
        Ok(Response {
            result: Some(result),
            error: None,
        }) => Ok(result),
        // A proxy's 503 says nothing of what the agent did, but the agent's own does.
        Ok(Response {
            error: Some(error), ..
        }) if matches!(status, 429 | 503) => Err(CallError::NotNow(error.to_string())),
        Ok(Response {
            error: Some(error), ..
        }) if error.code == ErrorKind::Internal.codes().jsonrpc => Err(CallError::Faulted(error.to_string())),
        Ok(Response {
            error: Some(error), ..
        }) => Err(CallError::Refused(error.to_string())),
        _ if status == 429 => Err(CallError::NotNow("the agent answered HTTP 429".into())),
        _ if (300..500).contains(&status) => Err(CallError::Refused(format!(
            "HTTP {status}; check the credentials, and that the URL is the agent's JSON-RPC endpoint"
        ))),
        _ => Err(CallError::Broken(format!(
            "the reply, with HTTP {status}, is not A2A"
        ))),
    }
}
