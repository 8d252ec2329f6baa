//! Passes a request to the image, and its response back.

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{
    a2a::Error,
    bundle::TOOLS_TOKEN_HEADER,
    server::{requests, responses},
    tools::image::{ImageEndpoint, refusal_of},
};

/// They belong to one connection, or to Cardinal.
const NOT_PASSED: [&str; 9] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "te",
    "transfer-encoding",
    "upgrade",
    TOOLS_TOKEN_HEADER,
];

/// `running` is held until the response has ended.
pub(super) async fn forward(
    endpoint: &ImageEndpoint,
    request: Request,
    running: Option<TaskTrackerToken>,
) -> Result<Response, Error> {
    let (head, body) = request.into_parts();
    // It is only passed on. Read whole, it can follow a redirect such as from `/mcp` to `/mcp/`.
    let body = requests::read_weighed(body, |_| 0).await?;
    let mut url = endpoint.url().clone();
    url.set_path(head.uri.path());
    url.set_query(head.uri.query());
    let request = endpoint
        .http()
        .request(head.method, url)
        .headers(passed(head.headers))
        .body(body.clone());
    Ok(match request.send().await {
        Ok(response) => {
            let (status, headers) = (response.status(), passed(response.headers().clone()));
            let chunks = response.bytes_stream().inspect(move |_| _ = &running);
            (status, headers, Body::from_stream(chunks)).into_response()
        }
        Err(error)
            if error.is_connect()
                && let Some(refusal) = refusal_of(&body, "the ToolServer's image is not listening") =>
        {
            (StatusCode::SERVICE_UNAVAILABLE, responses::json(refusal)).into_response()
        }
        Err(_) => (StatusCode::BAD_GATEWAY, "the ToolServer's image did not answer").into_response(),
    })
}

fn passed(mut headers: HeaderMap) -> HeaderMap {
    for name in NOT_PASSED {
        headers.remove(name);
    }
    headers
}
