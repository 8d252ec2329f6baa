//! MCP's transport of 2024-11-05: messages are posted to an endpoint, and all replies come on one event stream.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use reqwest::{
    Method, Url,
    header::{ACCEPT, CONTENT_TYPE},
};
use rmcp::{
    RoleClient,
    model::{ClientJsonRpcMessage, RequestId, ServerJsonRpcMessage},
    transport::streamable_http_client::StreamableHttpError,
};
use serde::Deserialize;
use serde_json::json;
use sse_stream::Sse;
use tokio::{sync::Notify, time::timeout};

use super::{
    reply::Condenser,
    transport::{Result, Transport, encode, is_event_stream, unexpected},
};
use crate::http::EventError;

/// A streamable server may open a stream too, and name no endpoint on it.
const ENDPOINT_WAIT: Duration = Duration::from_secs(2);

pub(super) struct LegacyTransport {
    http: Transport,
    endpoint: Url,
    events: BoxStream<'static, std::result::Result<Sse, EventError>>,
    on_close: Arc<Notify>,
}

impl LegacyTransport {
    /// `None` if there is no such server at `url`.
    pub async fn open(http: &Transport, url: &str, on_close: &Arc<Notify>) -> Option<Self> {
        let url = Url::parse(url).ok()?;
        let open = async {
            let request = http
                .request(Method::GET, url.clone())
                .header(ACCEPT, "text/event-stream");
            let mut events = http
                .events(request.send().await.ok().filter(is_event_stream)?)
                .boxed();
            let named = loop {
                let event = events.next().await?.ok()?;
                if event.event.as_deref() == Some("endpoint") {
                    break url.join(event.data?.trim()).ok()?;
                }
            };
            // The credentials go to no other host, and a server behind a proxy may not know its own.
            let mut endpoint = url.clone();
            endpoint.set_path(named.path());
            endpoint.set_query(named.query());
            Some(Self {
                http: http.clone(),
                endpoint,
                events,
                on_close: on_close.clone(),
            })
        };
        timeout(ENDPOINT_WAIT, open).await.ok()?
    }
}

impl rmcp::transport::Transport<RoleClient> for LegacyTransport {
    type Error = StreamableHttpError<reqwest::Error>;

    fn send(&mut self, message: ClientJsonRpcMessage) -> impl Future<Output = Result<()>> + Send + 'static {
        let (http, endpoint) = (self.http.clone(), self.endpoint.clone());
        async move {
            let post = http
                .request(Method::POST, endpoint)
                .header(CONTENT_TYPE, "application/json");
            let status = http.send(post.body(encode(&message))).await?.status();
            if status.is_success() {
                Ok(())
            } else {
                Err(unexpected(status))
            }
        }
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        while let Some(Ok(event)) = self.events.next().await {
            if let Some(message) = event.data.and_then(|data| parse(self.http.condenser(), &data)) {
                return Some(message);
            }
        }
        self.on_close.notify_one();
        None
    }

    async fn close(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A reply that cannot be used becomes an error, so that its call does not wait.
fn parse(condenser: &Condenser, data: &str) -> Option<ServerJsonRpcMessage> {
    #[derive(Deserialize)]
    struct Reply {
        id: RequestId,
    }
    match condenser.condense(data) {
        Ok(message) => serde_json::from_str(&message).ok(),
        Err(why) => {
            let Reply { id } = serde_json::from_str(data).ok()?;
            let error = json!({"code": -32603, "message": format!("the server answered, and its reply was dropped: {why}")});
            serde_json::from_value(json!({"jsonrpc": "2.0", "id": id, "error": error})).ok()
        }
    }
}
