//! A client of A2A 1.0 over JSON-RPC.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use reqwest::header::CONTENT_TYPE;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::{
    a2a::{self, Event, SendRequest, Task, jsonrpc::Response},
    http::{self, Events},
};

const REPLY_BYTES_MAX: usize = 32 << 20;
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

pub struct A2aClient {
    pub http: reqwest::Client,
    pub url: String,
    pub token: Option<String>,
}

pub struct EventStream(Events);

impl EventStream {
    /// Safe to cancel.
    pub async fn next(&mut self) -> anyhow::Result<Option<Event>> {
        self.0.next().await?.map(|data| result(data.as_bytes())).transpose()
    }
}

impl A2aClient {
    pub async fn stream(&self, request: &SendRequest) -> anyhow::Result<EventStream> {
        let response = self.post("SendStreamingMessage", request).await?;
        let media_type = response.headers().get(CONTENT_TYPE);
        if !media_type.is_some_and(|name| name.as_bytes().starts_with(b"text/event-stream")) {
            read::<Event>(response).await?;
            bail!("the agent did not answer with a stream");
        }
        Ok(EventStream(Events::new(response, IDLE_TIMEOUT, REPLY_BYTES_MAX)))
    }

    pub async fn cancel(&self, task_id: &str) -> anyhow::Result<Task> {
        read(self.post("CancelTask", &json!({"id": task_id})).await?).await
    }

    async fn post(&self, method: &str, params: &impl Serialize) -> anyhow::Result<reqwest::Response> {
        let mut request = self.http.post(&self.url).header(a2a::VERSION_HEADER, a2a::VERSION);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let sent =
            request.json(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})).send();
        sent.await.map_err(|error| anyhow!("cannot reach the agent: {}", http::root_cause(&error)))
    }
}

async fn read<T: DeserializeOwned>(response: reqwest::Response) -> anyhow::Result<T> {
    let status = response.status();
    let outcome = result(&http::body_start(response, REPLY_BYTES_MAX).await);
    if status.is_success() { outcome } else { outcome.with_context(|| format!("HTTP {status}")) }
}

fn result<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<T> {
    let response: Response<T> = serde_json::from_slice(bytes).context("the reply is not A2A")?;
    match response.error {
        Some(error) => Err(error.into()),
        None => response.result.context("the reply has no result"),
    }
}
