//! Serves a stdio server as streamable HTTP, on loopback.

use std::{future::pending, sync::Arc};

use axum::{
    Router,
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use tokio::net::TcpListener;

use super::Refusal;
use crate::{
    server::{
        auth::check_not_a_web_page,
        listen::{Site, serve_sites},
        requests, responses,
    },
    tools::image::{StdioReply, StdioServer},
};

/// Never returns.
pub async fn serve_stdio(server: Arc<StdioServer>, listener: TcpListener) {
    let router = Router::new().route("/mcp", post(answer)).with_state(server);
    serve_sites(vec![Site::new(listener, router)], pending(), pending()).await
}

async fn answer(
    State(server): State<Arc<StdioServer>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Refusal> {
    check_not_a_web_page(&headers).map_err(Refusal)?;
    let body = requests::read_weighed(body, |_| 0).await.map_err(Refusal)?;
    Ok(match server.answer(&body).await {
        StdioReply::Json(reply) => responses::json(reply),
        StdioReply::Accepted => StatusCode::ACCEPTED.into_response(),
        StdioReply::Malformed => (StatusCode::BAD_REQUEST, "send one JSON-RPC message").into_response(),
        StdioReply::Lost => (StatusCode::BAD_GATEWAY, "the server ended before it answered").into_response(),
    })
}
