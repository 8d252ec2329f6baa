//! rmcp's HTTP client, except that a tool's result is weighed against the free memory before it is parsed.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, TryStream};
use reqwest::{
    StatusCode,
    header::{ACCEPT, CONTENT_TYPE, HeaderName, HeaderValue},
};
use rmcp::{
    model::{ClientJsonRpcMessage, ClientRequest, JsonRpcMessage, RequestId},
    transport::{
        common::{client_side_sse::BoxedSseResponse, http_header::HEADER_SESSION_ID},
        streamable_http_client::{StreamableHttpClient, StreamableHttpError, StreamableHttpPostResponse},
    },
};
use serde_json::json;

use crate::http::{self, EventError};

const REPLY_BYTES_MAX: usize = 16 << 20;
/// The ToolServer's own timeout comes first.
const SILENCE_MAX: Duration = Duration::from_secs(86_400);

type Result<T> = std::result::Result<T, StreamableHttpError<reqwest::Error>>;
type Headers = HashMap<HeaderName, HeaderValue>;
type Sse = <BoxedSseResponse as TryStream>::Ok;

#[derive(Clone)]
pub(super) struct Transport(pub reqwest::Client);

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
        let id = match &message {
            JsonRpcMessage::Request(it) if matches!(it.request, ClientRequest::CallToolRequest(_)) => {
                it.id.clone()
            }
            _ => return self.0.post_message(uri, message, session, token, headers).await,
        };
        let request = self.0.post(&*uri).header(ACCEPT, "text/event-stream, application/json");
        let request = session.iter().fold(request, |request, id| request.header(HEADER_SESSION_ID, &**id));
        let response = request.headers(headers.into_iter().collect()).json(&message).send().await?;
        match response.status() {
            StatusCode::NOT_FOUND if session.is_some() => Err(StreamableHttpError::SessionExpired),
            StatusCode::ACCEPTED | StatusCode::NO_CONTENT => Ok(StreamableHttpPostResponse::Accepted),
            _ => read_result(response, id).await,
        }
    }

    async fn delete_session(
        &self,
        uri: Arc<str>,
        session: Arc<str>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<()> {
        self.0.delete_session(uri, session, token, headers).await
    }

    async fn get_stream(
        &self,
        uri: Arc<str>,
        session: Option<Arc<str>>,
        last_event_id: Option<String>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<BoxedSseResponse> {
        self.0
            .get_stream_with_max_sse_event_size(uri, session, last_event_id, token, headers, REPLY_BYTES_MAX)
            .await
    }
}

async fn read_result(response: reqwest::Response, id: RequestId) -> Result<StreamableHttpPostResponse> {
    let refusal = move |why: EventError| {
        let message = format!("the tool ran, and its result was dropped: {why}");
        json!({"jsonrpc": "2.0", "id": id, "error": {"code": -32603, "message": message}}).to_string()
    };
    let (status, media_type) = (response.status(), response.headers().get(CONTENT_TYPE));
    if status.is_success() && media_type.is_some_and(|name| name.as_bytes().starts_with(b"text/event-stream"))
    {
        let events = http::server_sent(response, SILENCE_MAX, REPLY_BYTES_MAX).filter_map(move |event| {
            std::future::ready(match event {
                Ok(event) => Some(Ok(for_rmcp(event))),
                // rmcp takes the stream up again if it can.
                Err(EventError::Broken(_) | EventError::Silent(_)) => None,
                Err(why) => Some(Ok(for_rmcp(sse_stream::Sse::default().data(refusal(why))))),
            })
        });
        return Ok(StreamableHttpPostResponse::Sse(events.boxed(), None));
    }
    let body = match http::whole_body(response, REPLY_BYTES_MAX).await {
        Ok(body) => body,
        Err(broken @ EventError::Broken(_)) => {
            return Err(StreamableHttpError::UnexpectedServerResponse(broken.to_string().into()));
        }
        Err(why) => refusal(why).into_bytes(),
    };
    match serde_json::from_slice(&body) {
        Ok(message @ JsonRpcMessage::Error(_)) => Ok(StreamableHttpPostResponse::Json(message, None)),
        Ok(message) if status.is_success() => Ok(StreamableHttpPostResponse::Json(message, None)),
        _ => Err(StreamableHttpError::UnexpectedServerResponse(
            format!("HTTP {status}, and no MCP result").into(),
        )),
    }
}

/// rmcp is on an older version of the same crate.
fn for_rmcp(sse_stream::Sse { event, data, id, retry }: sse_stream::Sse) -> Sse {
    let mut theirs = Sse::default();
    (theirs.event, theirs.data, theirs.id, theirs.retry) = (event, data, id, retry);
    theirs
}
