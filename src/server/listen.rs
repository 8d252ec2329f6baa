use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use axum::{Router, http::Request};

use futures::future::OptionFuture;
use hyper::{
    body::Incoming,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::{conn::auto, graceful::GracefulShutdown},
    service::TowerToHyperService,
};
use tokio::net::TcpListener;

use super::{Server, model_calls, responses::KEEP_ALIVE_INTERVAL, routes};
use crate::memory::{MEMORY, Need};

/// Also how long an unused connection stays open, so it exceeds clients' and proxies' own limits.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(120);
/// A client that takes no byte of its response for this long is dropped.
#[cfg(target_os = "linux")]
const STALLED_READER_TIMEOUT: Duration = Duration::from_secs(30);
/// Also the limit on a request's headers.
const BUFFER_BYTES_MAX: usize = 128 << 10;
const STREAMS_MAX: u32 = 1024;
const LAST_RESPONSES_WAIT: Duration = Duration::from_secs(1);

pub struct Listeners {
    pub main: TcpListener,
    pub control: Option<TcpListener>,
    /// For the image's model calls, on loopback.
    pub model_proxy: Option<TcpListener>,
}

impl From<TcpListener> for Listeners {
    fn from(main: TcpListener) -> Self {
        Self {
            main,
            control: None,
            model_proxy: None,
        }
    }
}

/// Changes a request before it is routed.
type Prepare = Arc<dyn Fn(&mut Request<Incoming>) + Send + Sync>;

/// A port, and what it serves.
pub(super) struct Site {
    listener: TcpListener,
    router: Router,
    prepare: Prepare,
}

impl Site {
    pub fn new(listener: TcpListener, router: Router) -> Self {
        Self {
            listener,
            router,
            prepare: Arc::new(routes::add_host),
        }
    }
}

/// Serves until `stop` resolves, and then lets the last responses go out. Once `leaving` resolves, each
/// connection closes after its response, so that clients move to another pod.
pub async fn serve(
    server: Server,
    listeners: Listeners,
    leaving: impl Future<Output = ()>,
    stop: impl Future<Output = ()>,
) {
    let runtime = server.runtime.clone();
    let server = Arc::new(server);
    let control = listeners
        .control
        .map(|listener| Site::new(listener, routes::control_router(server.clone())));
    let model_proxy = listeners
        .model_proxy
        .map(|listener| Site::new(listener, model_calls::image_router(server.clone())));
    let main = Site {
        listener: listeners.main,
        router: routes::router(server),
        prepare: Arc::new(move |request| routes::normalise(request, &runtime.config().bundle)),
    };
    serve_sites(
        control.into_iter().chain(model_proxy).chain([main]).collect(),
        leaving,
        stop,
    )
    .await
}

pub(super) async fn serve_sites(
    sites: Vec<Site>,
    leaving: impl Future<Output = ()>,
    stop: impl Future<Output = ()>,
) {
    let service = |Site {
                       listener,
                       router,
                       prepare,
                   }| {
        let router = TowerToHyperService::new(router);
        let service = service_fn(move |mut request| {
            prepare(&mut request);
            router.call(request)
        });
        (listener, service)
    };
    let sites: Vec<_> = sites.into_iter().map(service).collect();
    let accept = || {
        poll_fn(|context| {
            let mut polls = sites
                .iter()
                .map(|(listener, service)| listener.poll_accept(context).map(|accepted| (accepted, service)));
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        })
    };
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_READ_TIMEOUT)
        .max_buf_size(BUFFER_BYTES_MAX);
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEP_ALIVE_INTERVAL)
        .max_concurrent_streams(STREAMS_MAX);
    let mut connections = GracefulShutdown::new();
    let mut closing = None;
    let mut leaving = pin!(leaving);
    let mut stop = pin!(stop);
    loop {
        let (accepted, service) = tokio::select! {
            () = &mut stop => break,
            () = &mut leaving, if closing.is_none() => {
                http.http1().keep_alive(false);
                closing = Some(tokio::spawn(std::mem::take(&mut connections).shutdown()));
                continue;
            }
            accepted = accept() => accepted,
        };
        match accepted {
            Ok(_) if !MEMORY.has_room(Need::Connection, 0) => {}
            Ok((socket, _)) => {
                let _ = socket.set_nodelay(true);
                #[cfg(target_os = "linux")]
                let _ = socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(STALLED_READER_TIMEOUT));
                tokio::spawn(
                    connections.watch(
                        http.serve_connection(TokioIo::new(socket), service.clone())
                            .into_owned(),
                    ),
                );
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(sites);
    let closed = futures::future::join(connections.shutdown(), OptionFuture::from(closing));
    let _ = tokio::time::timeout(LAST_RESPONSES_WAIT, closed).await;
}
