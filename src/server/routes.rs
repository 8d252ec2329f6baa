use std::sync::Arc;

use axum::{
    Router,
    body::Body,
    extract::{Query, State},
    http::{HeaderMap, Request, StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use futures::StreamExt;
use jiff::civil::Date;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Server, access_log, grpc, jsonrpc, model_calls, requests, responses, rest};
use crate::{
    a2a::{self, Error, ErrorKind},
    bundle::{
        Audience, Bundle, CALLERS_PATH, CLEARANCE_PATH, DIRECTORY_PATH, DRAINED_PATH, GRANT_PATH, HALT_PATH,
        READY_PATH, REPORT_PATH, TASK_CALLER_PATH, fingerprint,
    },
    proxy::Proxy,
    telemetry::metrics,
};

/// Longer than a stopping pod waits for its Service before it drains.
const DRAIN_PATIENCE: std::time::Duration = std::time::Duration::from_secs(4);

/// What the controller and Prometheus use, and nothing of A2A. A mesh can leave this port out.
pub fn control_router(server: Arc<Server>) -> Router {
    control_routes().with_state(server)
}

fn control_routes() -> Router<Arc<Server>> {
    Router::new()
        .route(REPORT_PATH, get(reports))
        .route(GRANT_PATH, post(grant))
        .route(CLEARANCE_PATH, post(clear))
        .route(HALT_PATH, post(halt))
        .route(DIRECTORY_PATH, post(directory))
        .route("/metrics", get(metrics))
}

pub fn router(server: Arc<Server>) -> Router {
    let common = control_routes()
        .route("/usage", get(usage))
        .route(CALLERS_PATH, get(spend_by_caller))
        .route(READY_PATH, get(readiness))
        .route("/healthz", get(|| async { "ok" }));
    if server.runtime.proxy().is_some() {
        return common.fallback(model_calls::of_shared_model).with_state(server);
    }
    common
        .route("/", post(jsonrpc::handle))
        .route(a2a::CARD_PATH, get(card))
        .route(TASK_CALLER_PATH, get(caller_of_task))
        .route(DRAINED_PATH, get(drained))
        .route(grpc::PATH, post(grpc::handle))
        .fallback(rest::handle)
        .with_state(server)
}

/// HTTP/2 has no Host header.
pub fn add_host<B>(request: &mut Request<B>) {
    if let Some(host) = request
        .uri()
        .authority()
        .and_then(|authority| authority.as_str().parse().ok())
    {
        request.headers_mut().entry(header::HOST).or_insert(host);
    }
}

/// Also takes the public path off the front.
pub fn normalise<B>(request: &mut Request<B>, bundle: &Bundle) {
    add_host(request);
    let prefix = &bundle.cards.path_prefix;
    let full = request.uri().path_and_query().map_or("", |full| full.as_str());
    let rest = full
        .strip_prefix(prefix)
        .filter(|rest| !prefix.is_empty() && (rest.is_empty() || rest.starts_with(['/', '?'])));
    // The bare prefix is the JSON-RPC endpoint, which leaves `/usage` alone if that is the prefix.
    if let Some(uri) = rest
        .filter(|rest| !rest.is_empty() || request.method() == "POST")
        .and_then(|rest| format!("/{}", rest.trim_start_matches('/')).parse().ok())
    {
        *request.uri_mut() = uri;
    }
}

/// Whether a request came by the Service or the pod's address, and through no gateway.
fn is_direct(headers: &HeaderMap, bundle: &Bundle) -> bool {
    let host = requests::host(headers);
    let namespace = &bundle.namespace;
    let is_service = host
        .split_once('.')
        .is_none_or(|(_, rest)| rest == namespace || rest.starts_with(&format!("{namespace}.svc")));
    let is_forwarded = ["forwarded", "x-forwarded-host", "x-forwarded-for"]
        .iter()
        .any(|name| headers.contains_key(*name));
    !is_forwarded && (is_service || host.parse::<std::net::IpAddr>().is_ok())
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        jsonrpc::failure(&Value::Null, &self)
    }
}

async fn card(State(server): State<Arc<Server>>, headers: HeaderMap) -> Response {
    let bundle = &server.runtime.config().bundle;
    let card = responses::encode(
        bundle
            .cards
            .public
            .as_ref()
            .filter(|_| !is_direct(&headers, bundle))
            .unwrap_or(&bundle.cards.inside),
    );
    let tag = format!("\"{}\"", fingerprint(&card));
    let known = headers
        .get(header::IF_NONE_MATCH)
        .and_then(|tags| tags.to_str().ok());
    let body = if known.is_some_and(|tags| tags.contains(&tag)) {
        StatusCode::NOT_MODIFIED.into_response()
    } else {
        responses::json(card)
    };
    (
        [(header::ETAG, tag), (header::CACHE_CONTROL, "max-age=60".into())],
        body,
    )
        .into_response()
}

async fn usage(State(server): State<Arc<Server>>, headers: HeaderMap) -> Result<Response, Error> {
    server
        .authenticator
        .bookkeeper(&headers, &server.runtime.config().bundle)
        .await?;
    Ok(responses::json(responses::encode(
        &server.runtime.ledger().totals().await?,
    )))
}

async fn metrics(State(server): State<Arc<Server>>, headers: HeaderMap) -> Result<Response, Error> {
    let bundle = &server.runtime.config().bundle;
    // A gateway that publishes the agent must not publish its spend.
    if !(bundle.telemetry.has_open_metrics && is_direct(&headers, bundle)) {
        server.authenticator.bookkeeper(&headers, bundle).await?;
    }
    Ok((
        [(header::CONTENT_TYPE, metrics::CONTENT_TYPE)],
        server.runtime.metrics().await,
    )
        .into_response())
}

#[derive(Deserialize)]
struct Days {
    from: Date,
    to: Date,
}

async fn spend_by_caller(
    State(server): State<Arc<Server>>,
    headers: HeaderMap,
    Query(Days { from, to }): Query<Days>,
) -> Result<Response, Error> {
    server
        .authenticator
        .only(Audience::Admin, &headers, &server.runtime.config().bundle)
        .await?;
    access_log::administrators_read(&server.runtime.config().bundle.admin, CALLERS_PATH, "");
    Ok(responses::json(responses::encode(
        &server.runtime.spend_by_caller(from, to).await?,
    )))
}

#[derive(Deserialize)]
struct TaskQuery {
    task: String,
}

async fn caller_of_task(
    State(server): State<Arc<Server>>,
    headers: HeaderMap,
    Query(TaskQuery { task }): Query<TaskQuery>,
) -> Result<Response, Error> {
    let caller = server
        .authenticator
        .caller(&headers, &server.runtime.config().bundle)
        .await?;
    Ok(match server.runtime.tasks().caller_of(&caller, &task).await? {
        Some(name) => responses::json(responses::encode(&name)),
        None => StatusCode::NOT_FOUND.into_response(),
    })
}

async fn clear(State(server): State<Arc<Server>>, headers: HeaderMap, body: Body) -> Result<(), Error> {
    server
        .runtime
        .clear(controllers_request(&server, &headers, body).await?);
    Ok(())
}

async fn controllers_request<T: DeserializeOwned>(
    server: &Server,
    headers: &HeaderMap,
    body: Body,
) -> Result<T, Error> {
    server
        .authenticator
        .only(Audience::Report, headers, &server.runtime.config().bundle)
        .await?;
    serde_json::from_slice(&requests::read_body(body).await?)
        .map_err(|error| ErrorKind::Parse.because(error.to_string()))
}

async fn grant(State(server): State<Arc<Server>>, headers: HeaderMap, body: Body) -> Result<(), Error> {
    let request = controllers_request(&server, &headers, body).await?;
    if server.runtime.ledger().accept_grant(request).await? {
        Ok(())
    } else {
        Err(ErrorKind::Unavailable.because("the grant is for another store"))
    }
}

async fn directory(State(server): State<Arc<Server>>, headers: HeaderMap, body: Body) -> Result<(), Error> {
    let directory = controllers_request(&server, &headers, body).await?;
    let proxy = server.runtime.proxy();
    let proxy = proxy.ok_or_else(|| ErrorKind::UnsupportedOperation.because("this is no shared model"))?;
    Ok(proxy.accept(directory).await?)
}

async fn readiness(State(server): State<Arc<Server>>) -> Response {
    let keys = server.authenticator.check_keys().await;
    responses::readiness(
        keys,
        server.runtime.is_ready() && server.runtime.proxy().is_none_or(Proxy::is_ready),
    )
}

/// The kubelet asks before it stops the image, which it also does when only that container is restarted.
async fn drained(State(server): State<Arc<Server>>) {
    server.runtime.drained(DRAIN_PATIENCE).await
}

/// The kubelet no longer refreshes a draining pod's bundle, so `suspend` reaches it this way.
async fn halt(State(server): State<Arc<Server>>, headers: HeaderMap) -> Result<(), Error> {
    server
        .authenticator
        .bookkeeper(&headers, &server.runtime.config().bundle)
        .await?;
    server.runtime.suspend_running();
    Ok(())
}

#[derive(Deserialize)]
struct ReportQuery {
    /// A `ReportCursor`, as JSON.
    #[serde(rename = "heard")]
    cursor: Option<String>,
}

async fn reports(
    State(server): State<Arc<Server>>,
    headers: HeaderMap,
    Query(ReportQuery { cursor }): Query<ReportQuery>,
) -> Result<Response, Error> {
    server
        .authenticator
        .bookkeeper(&headers, &server.runtime.config().bundle)
        .await?;
    let reports = server
        .runtime
        .reports(cursor.and_then(|json| serde_json::from_str(&json).ok()));
    Ok(responses::event_stream(
        reports.map(|report| responses::event(&report)),
    ))
}
