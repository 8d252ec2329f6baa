use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use futures::stream;
use serde_json::Value;

use super::{Server, jsonrpc, responses};
use crate::{
    a2a::{self, Error},
    bundle::{HALT_PATH, REPORT_PATH, fingerprint},
};

/// Under load, reports are spaced by this much. On a quiet agent one goes out at once.
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

pub fn router(server: Arc<Server>) -> Router {
    Router::new()
        .route("/", post(jsonrpc::handle))
        .route(a2a::CARD_PATH, get(card))
        .route("/usage", get(usage))
        .route(REPORT_PATH, get(reports))
        .route(HALT_PATH, post(halt))
        .route("/healthz", get(|| async { "ok" }))
        .with_state(server)
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        responses::failure(&Value::Null, &self)
    }
}

async fn card(State(server): State<Arc<Server>>, headers: HeaderMap) -> Response {
    let card = responses::encode(&server.runtime.config().bundle.card);
    let tag = format!("\"{}\"", fingerprint(&card));
    let known = headers.get(header::IF_NONE_MATCH).and_then(|tags| tags.to_str().ok());
    let body = if known.is_some_and(|tags| tags.contains(&tag)) {
        StatusCode::NOT_MODIFIED.into_response()
    } else {
        responses::json(card)
    };
    ([(header::ETAG, tag), (header::CACHE_CONTROL, "max-age=60".into())], body).into_response()
}

async fn usage(State(server): State<Arc<Server>>, headers: HeaderMap) -> Result<Response, Error> {
    server.gate.bookkeeper(&headers, &server.runtime.config().bundle).await?;
    Ok(responses::json(responses::encode(&server.runtime.report().await?.totals)))
}

/// The kubelet no longer refreshes a draining pod's bundle, so `suspend` reaches it this way.
async fn halt(State(server): State<Arc<Server>>, headers: HeaderMap) -> Result<(), Error> {
    server.gate.bookkeeper(&headers, &server.runtime.config().bundle).await?;
    server.runtime.suspend_running();
    Ok(())
}

/// Sends the report now, on each change, and a last time when the runtime has stopped.
async fn reports(State(server): State<Arc<Server>>, headers: HeaderMap) -> Result<Response, Error> {
    server.gate.bookkeeper(&headers, &server.runtime.config().bundle).await?;
    let state = (server.runtime.clone(), server.runtime.changes(), None::<bool>);
    let reports = stream::unfold(state, |(runtime, mut changes, had_stopped)| async move {
        match had_stopped {
            Some(true) => return None,
            Some(false) => {
                let mut stopping = changes.clone();
                let _ = tokio::time::timeout(REPORT_INTERVAL, stopping.wait_for(|stopped| *stopped)).await;
                changes.changed().await.ok()?;
            }
            None => {}
        }
        let has_stopped = *changes.borrow_and_update();
        let mut event = Vec::new();
        responses::append_event(&mut event, &runtime.report().await.ok()?);
        Some((event, (runtime, changes, Some(has_stopped))))
    });
    Ok(responses::event_stream(reports))
}
