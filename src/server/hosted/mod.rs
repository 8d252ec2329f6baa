//! Stands in front of a ToolServer's container: it admits the Agents that name it, and tells the controller how it is.

mod bridge;
mod forward;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::get,
};
pub use bridge::serve_stdio;
use futures::stream;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Authenticator, Listeners, Mounts, access_log,
    listen::{Site, serve_sites},
    mounts::POLL_INTERVAL,
    responses,
};
use crate::{
    a2a::{Error, ErrorKind},
    api::tools_stand_in_name,
    bundle::{
        Audience, DRAINED_PATH, Discovery, HostedTools, READY_PATH, REPORT_PATH, Report, TOOLS_TOKEN_HEADER,
        tools_audience,
    },
    http::Secrets,
    memory::{MEMORY, cgroup_limit},
    tools::image::{ImageEndpoint, ImageTools, StdioServer},
};

pub struct ToolsFront {
    authenticator: Authenticator,
    mounts: Mounts,
    endpoint: Arc<ImageEndpoint>,
    stdio: Option<Arc<StdioServer>>,
    bundle: watch::Sender<Arc<HostedTools>>,
    /// `None` until the image has been looked at.
    report: watch::Sender<Option<Report>>,
    /// A pod that has not listed its tools must not replace one that has.
    has_listed: AtomicBool,
    has_failed_call: AtomicBool,
    calls: TaskTracker,
    drained: CancellationToken,
}

impl ToolsFront {
    /// With `stdio`, the endpoint is that of its bridge.
    pub fn new(
        authenticator: Authenticator,
        mounts: Mounts,
        endpoint: ImageEndpoint,
        stdio: Option<Arc<StdioServer>>,
    ) -> anyhow::Result<Arc<Self>> {
        MEMORY.set_limit(cgroup_limit().unwrap_or(u64::MAX));
        Ok(Arc::new(Self {
            bundle: watch::Sender::new(Arc::new(mounts.bundle()?.0)),
            authenticator,
            mounts,
            endpoint: Arc::new(endpoint),
            stdio,
            report: watch::Sender::default(),
            has_listed: AtomicBool::default(),
            has_failed_call: AtomicBool::default(),
            calls: TaskTracker::new(),
            drained: CancellationToken::new(),
        }))
    }

    /// As an agent's server does.
    pub async fn serve(
        self: &Arc<Self>,
        listeners: Listeners,
        leaving: impl Future<Output = ()>,
        stop: impl Future<Output = ()>,
    ) {
        let control = || Router::new().route(REPORT_PATH, get(reports));
        let main = control()
            .route(READY_PATH, get(readiness))
            .route("/healthz", get(|| async { "ok" }))
            .route("/metrics", get(|| async { "" }))
            .route(
                DRAINED_PATH,
                get(async |State(front): State<Arc<Self>>| front.drained.cancelled().await),
            )
            .fallback(call);
        let sites = listeners
            .control
            .map(|listener| (listener, control()))
            .into_iter()
            .chain([(listeners.main, main)]);
        let sites = sites.map(|(listener, router)| Site::new(listener, router.with_state(self.clone())));
        tokio::select! {
            () = serve_sites(sites.collect(), leaving, stop) => {}
            () = self.follow() => {}
        }
    }

    /// Waits for the calls that are running, until `deadline`.
    pub async fn drain(&self, deadline: impl Future<Output = ()>) {
        self.calls.close();
        tokio::select! {
            () = self.calls.wait() => {}
            () = deadline => {}
        }
        self.drained.cancel();
    }

    /// Follows the pod's files and the image. Never returns.
    async fn follow(&self) {
        let mut tools = ImageTools::new(self.endpoint.clone(), self.stdio.clone());
        let (mut loaded, mut fingerprint) = (Vec::new(), String::new());
        loop {
            let stamps = self
                .mounts
                .stamps(self.bundle().headers.iter().flat_map(|header| &header.secret_ref));
            if stamps != loaded
                && let Ok((bundle, new)) = self.mounts.bundle()
            {
                (loaded, fingerprint) = (stamps, new);
                self.bundle.send_replace(Arc::new(bundle));
                tools.reload();
            }
            if self.has_failed_call.swap(false, Ordering::Relaxed) {
                tools.recheck();
            }
            let bundle = self.bundle();
            let secrets = Secrets {
                namespace: &bundle.namespace,
                read: &|name| self.mounts.secret(name),
            };
            let listing = tools.look(&bundle, &secrets).await;
            self.has_listed
                .fetch_or(listing.problem.is_none(), Ordering::Relaxed);
            let report = Some(Report {
                bundle: fingerprint.clone(),
                problem: listing.problem.clone(),
                discovery: Some(Arc::new(Discovery {
                    image_card: None,
                    tool_servers: vec![listing.clone()],
                })),
                ..Report::default()
            });
            self.report
                .send_if_modified(|old| std::mem::replace(old, report) != *old);
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn bundle(&self) -> Arc<HostedTools> {
        self.bundle.borrow().clone()
    }

    async fn admit(
        &self,
        headers: &HeaderMap,
        header: &str,
        audience: String,
        is_admitted: impl Fn(&String) -> bool,
    ) -> Result<(), Error> {
        let subject = self.authenticator.subject(headers, header, audience).await;
        let checked = subject.and_then(|subject| match is_admitted(&subject) {
            true => Ok(()),
            false => Err(ErrorKind::PermissionDenied.because(format!(
                "a ToolServer admits only the Agents that name it, and not {subject}"
            ))),
        });
        checked.inspect_err(access_log::refusal)
    }
}

/// In plain text, as an MCP client would look for its request's id in JSON.
struct Refusal(Error);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(error) = self;
        let status = match error.kind {
            ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
            ErrorKind::PermissionDenied => StatusCode::FORBIDDEN,
            ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        (status, error.message).into_response()
    }
}

async fn call(State(front): State<Arc<ToolsFront>>, request: Request) -> Result<Response, Refusal> {
    let bundle = front.bundle();
    let audience = tools_audience(&bundle.namespace, &bundle.name);
    let admitted = front.admit(request.headers(), TOOLS_TOKEN_HEADER, audience, |subject| {
        bundle.callers.contains(subject)
    });
    admitted.await.map_err(Refusal)?;
    // A GET is a stream that stays open for good.
    let running = (request.method() != "GET").then(|| front.calls.token());
    let response = forward::forward(&front.endpoint, request, running)
        .await
        .map_err(Refusal)?;
    front
        .has_failed_call
        .fetch_or(response.status().is_server_error(), Ordering::Relaxed);
    Ok(response)
}

async fn readiness(State(front): State<Arc<ToolsFront>>) -> Response {
    let keys = front.authenticator.check_keys().await;
    responses::readiness(keys, front.has_listed.load(Ordering::Relaxed))
}

async fn reports(State(front): State<Arc<ToolsFront>>, headers: HeaderMap) -> Result<Response, Refusal> {
    let bundle = front.bundle();
    let audience = Audience::Report.of(&bundle.namespace, &tools_stand_in_name(&bundle.name));
    front
        .admit(&headers, "authorization", audience, |subject| {
            *subject == bundle.controller
        })
        .await
        .map_err(Refusal)?;
    let mut reports = front.report.subscribe();
    reports.mark_changed();
    Ok(responses::event_stream(stream::unfold(
        reports,
        |mut reports| async move {
            reports.changed().await.ok()?;
            let event = responses::event(&*reports.wait_for(Option::is_some).await.ok()?);
            Some((event, reports))
        },
    )))
}
