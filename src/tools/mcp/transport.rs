//! rmcp's HTTP client, except that replies are condensed before it parses them, and no call is sent twice.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use futures::{StreamExt, TryStream, TryStreamExt};
use reqwest::{
    RequestBuilder, StatusCode,
    header::{ACCEPT, CONTENT_TYPE, HeaderName, HeaderValue},
};
use rmcp::{
    model::{ClientJsonRpcMessage, ClientRequest, JsonRpcMessage, RequestId},
    transport::{
        common::{client_side_sse::BoxedSseResponse, http_header::HEADER_SESSION_ID},
        streamable_http_client::{
            StreamableHttpClient, StreamableHttpError, StreamableHttpPostResponse,
            StreamableHttpResponseLimits,
        },
    },
};
use serde_json::{Value, json};
use tokio::{sync::Mutex, time::Instant};

use super::reply::Condenser;
use crate::{
    bundle::TOOLS_TOKEN_HEADER,
    http::{self, EventError, Pool},
    memory::SMALL_BYTES,
};

/// In a call's `_meta`: JSON text that is sent in place of its arguments, as rmcp's types would round a number.
pub(super) const EXACT_ARGUMENTS: &str = "cardinal.dev/exactArguments";
const REPLY_BYTES_MAX: usize = 16 << 20;
/// Of the replies that rmcp reads itself, as to `initialize`.
const GREETING_BYTES_MAX: usize = 256 << 10;
/// The ToolServer's own timeout comes first.
const SILENCE_MAX: Duration = Duration::from_secs(86_400);
const PING_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) type Result<T> = std::result::Result<T, StreamableHttpError<reqwest::Error>>;
type Headers = HashMap<HeaderName, HeaderValue>;
type Sse = <BoxedSseResponse as TryStream>::Ok;

#[derive(Clone)]
pub(super) struct Transport {
    pool: Arc<Pool>,
    condenser: Arc<Condenser>,
    /// For a server that Cardinal stands in front of.
    token_file: Option<PathBuf>,
    /// When the latest ping that found the session alive ended.
    confirmed_at: Arc<Mutex<Instant>>,
}

impl Transport {
    pub fn new(pool: Pool, condenser: Arc<Condenser>, token_file: Option<PathBuf>) -> Self {
        Self {
            token_file,
            pool: Arc::new(pool),
            condenser,
            confirmed_at: Arc::new(Mutex::new(Instant::now())),
        }
    }

    /// The kubelet renews the token, so it is read each time.
    fn with_token(&self, mut headers: Headers) -> Headers {
        let token = self.token_file.as_ref().and_then(|file| std::fs::read(file).ok());
        if let Some(Ok(mut token)) = token.map(|token| HeaderValue::from_bytes(token.trim_ascii())) {
            token.set_sensitive(true);
            headers.insert(HeaderName::from_static(TOOLS_TOKEN_HEADER), token);
        }
        headers
    }

    pub fn request(&self, method: reqwest::Method, url: reqwest::Url) -> RequestBuilder {
        self.pool
            .client()
            .request(method, url)
            .headers(self.with_token(Headers::new()).into_iter().collect())
    }

    pub fn events(
        &self,
        response: reqwest::Response,
    ) -> impl futures::Stream<Item = std::result::Result<sse_stream::Sse, EventError>> + Send + use<> {
        http::server_sent(response, SILENCE_MAX, REPLY_BYTES_MAX, self.weigh())
    }

    pub fn condenser(&self) -> &Condenser {
        &self.condenser
    }

    pub async fn send(&self, post: RequestBuilder) -> reqwest::Result<reqwest::Response> {
        let sent = post.send().await.map_err(reqwest::Error::without_url);
        if sent.as_ref().is_err_and(|error| !error.is_connect()) {
            self.pool.close_idle_connections();
        }
        sent
    }

    /// A 404 to a call does not say whether the tool ran, so an expired session must be found before it is
    /// sent. Calls that come during a ping share it.
    async fn check_session(&self, post: RequestBuilder) -> Result<()> {
        let asked_at = Instant::now();
        let mut confirmed_at = self.confirmed_at.lock().await;
        if *confirmed_at > asked_at {
            return Ok(());
        }
        let ping = json!({"jsonrpc": "2.0", "id": uuid::Uuid::now_v7().to_string(), "method": "ping"});
        if let Ok(response) = self.send(post.json(&ping).timeout(PING_TIMEOUT)).await {
            let is_missing = says_no_session(response.status());
            let body = http::body_start(response, GREETING_BYTES_MAX).await;
            // Some servers answer a method that they lack with 404 too.
            if is_missing && !String::from_utf8_lossy(&body).contains("-32601") {
                return Err(StreamableHttpError::SessionExpired);
            }
        }
        *confirmed_at = Instant::now();
        Ok(())
    }

    /// The task has set room aside for a result that is kept whole. A reply's text is unescaped, and copied once.
    fn weigh(&self) -> http::Weigh {
        http::Weigh {
            from_bytes: self.condenser.result_bytes + SMALL_BYTES,
            weight: |message| 2 * message.len(),
        }
    }

    /// `lead` begins the error that takes the place of a reply which cannot be used.
    async fn read(
        &self,
        response: reqwest::Response,
        id: RequestId,
        lead: &'static str,
    ) -> Result<StreamableHttpPostResponse> {
        let refusal = move |why: String| {
            json!({"jsonrpc": "2.0", "id": id, "error": {"code": -32603, "message": format!("{lead}: {why}")}}).to_string()
        };
        let status = response.status();
        if is_event_stream(&response) {
            let condenser = self.condenser.clone();
            let events = self.events(response).filter_map(move |event| {
                let condensed = match event {
                    Ok(event) => Some(condense_event(&condenser, for_rmcp(event))),
                    // rmcp takes the stream up again if it can.
                    Err(EventError::Broken(_) | EventError::Silent(_)) => None,
                    Err(why) => Some(Err(why.to_string())),
                };
                std::future::ready(
                    condensed.map(|event| Ok(event.unwrap_or_else(|why| Sse::default().data(refusal(why))))),
                )
            });
            return Ok(StreamableHttpPostResponse::Sse(events.boxed(), None));
        }
        let message = match http::whole_body(response, REPLY_BYTES_MAX, self.weigh()).await {
            Ok(body) => self
                .condenser
                .condense(&String::from_utf8_lossy(&body))
                .map(String::from),
            Err(broken @ EventError::Broken(_)) => {
                return Err(StreamableHttpError::UnexpectedServerResponse(
                    broken.to_string().into(),
                ));
            }
            Err(why) => Err(why.to_string()),
        };
        match serde_json::from_str(&message.unwrap_or_else(refusal)) {
            // Such a body may bear no id, or another.
            _ if status == StatusCode::NOT_FOUND => Err(unexpected(status)),
            Ok(message @ JsonRpcMessage::Error(_)) => Ok(StreamableHttpPostResponse::Json(message, None)),
            Ok(message) if status.is_success() => Ok(StreamableHttpPostResponse::Json(message, None)),
            _ => Err(unexpected(status)),
        }
    }
}

impl StreamableHttpClient for Transport {
    type Error = reqwest::Error;

    async fn post_message(
        &self,
        uri: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse> {
        let headers = self.with_token(headers);
        let (id, is_call) = match &message {
            JsonRpcMessage::Request(it) if matches!(it.request, ClientRequest::CallToolRequest(_)) => {
                (it.id.clone(), true)
            }
            JsonRpcMessage::Request(it) if matches!(it.request, ClientRequest::ListToolsRequest(_)) => {
                (it.id.clone(), false)
            }
            _ => {
                let mut limits = StreamableHttpResponseLimits::default();
                limits.max_sse_event_size = GREETING_BYTES_MAX;
                limits.max_json_response_size = GREETING_BYTES_MAX;
                return self
                    .pool
                    .client()
                    .post_message_with_response_limits(uri, message, session, token, headers, limits)
                    .await;
            }
        };
        let post = || {
            let post = self
                .pool
                .client()
                .post(&*uri)
                .header(ACCEPT, "text/event-stream, application/json");
            let post = session
                .iter()
                .fold(post, |post, id| post.header(HEADER_SESSION_ID, &**id));
            post.headers(headers.clone().into_iter().collect())
        };
        if is_call && session.is_some() {
            self.check_session(post()).await?;
        }
        let response = self
            .send(
                post()
                    .header(CONTENT_TYPE, "application/json")
                    .body(encode(&message)),
            )
            .await?;
        match response.status() {
            status if says_no_session(status) && session.is_some() && !is_call => {
                Err(StreamableHttpError::SessionExpired)
            }
            StatusCode::ACCEPTED | StatusCode::NO_CONTENT => Ok(StreamableHttpPostResponse::Accepted),
            _ if is_call => {
                self.read(response, id, "the tool ran, and its result was dropped")
                    .await
            }
            status if !status.is_success() => Err(unexpected(status)),
            _ => self.read(response, id, "its list of tools is refused").await,
        }
    }

    async fn delete_session(
        &self,
        uri: Arc<str>,
        session: Arc<str>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<()> {
        self.pool
            .client()
            .delete_session(uri, session, token, self.with_token(headers))
            .await
    }

    /// It carries notifications, and the results of calls whose own stream broke.
    async fn get_stream(
        &self,
        uri: Arc<str>,
        session: Option<Arc<str>>,
        last_event_id: Option<String>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<BoxedSseResponse> {
        let events = self
            .pool
            .client()
            .get_stream_with_max_sse_event_size(
                uri,
                session,
                last_event_id,
                token,
                self.with_token(headers),
                REPLY_BYTES_MAX,
            )
            .await?;
        let condenser = self.condenser.clone();
        Ok(events
            .map_ok(move |event| condense_event(&condenser, event).unwrap_or_default())
            .boxed())
    }
}

pub(super) fn is_event_stream(response: &reqwest::Response) -> bool {
    let media_type = response.headers().get(CONTENT_TYPE);
    response.status().is_success()
        && media_type.is_some_and(|name| name.as_bytes().starts_with(b"text/event-stream"))
}

/// The specification says 404. Servers on the TypeScript SDK's examples, and the older Python SDK, say 400.
fn says_no_session(status: StatusCode) -> bool {
    matches!(status, StatusCode::NOT_FOUND | StatusCode::BAD_REQUEST)
}

pub(super) fn encode(message: &ClientJsonRpcMessage) -> String {
    let mut message = json!(message);
    let meta = message
        .pointer_mut("/params/_meta")
        .and_then(Value::as_object_mut);
    let Some(Value::String(exact)) = meta.and_then(|meta| meta.remove(EXACT_ARGUMENTS)) else {
        return message.to_string();
    };
    let place = json!(uuid::Uuid::now_v7().to_string());
    message["params"]["arguments"] = place.clone();
    message.to_string().replacen(&place.to_string(), &exact, 1)
}

pub(super) fn unexpected(status: StatusCode) -> StreamableHttpError<reqwest::Error> {
    StreamableHttpError::UnexpectedServerResponse(format!("HTTP {status}, and no MCP result").into())
}

fn condense_event(condenser: &Condenser, mut event: Sse) -> std::result::Result<Sse, String> {
    if let Some(data) = event.data.take() {
        event.data = Some(condenser.condense(&data)?.into_owned());
    }
    Ok(event)
}

/// rmcp is on an older version of the same crate.
fn for_rmcp(
    sse_stream::Sse {
        event,
        data,
        id,
        retry,
    }: sse_stream::Sse,
) -> Sse {
    let mut theirs = Sse::default();
    (theirs.event, theirs.data, theirs.id, theirs.retry) = (event, data, id, retry);
    theirs
}
