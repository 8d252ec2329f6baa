use std::{pin::pin, sync::Arc, time::Duration};

use hyper::service::{Service, service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::{conn::auto, graceful::GracefulShutdown},
    service::TowerToHyperService,
};
use tokio::net::TcpListener;

use super::{Server, responses::KEEP_ALIVE_INTERVAL, routes};

/// Also how long an unused connection stays open, so it exceeds clients' and proxies' own limits.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(120);
const STREAMS_MAX: u32 = 1024;
const LAST_RESPONSES_WAIT: Duration = Duration::from_secs(1);

/// Serves until `stop` resolves, and then lets the last responses go out.
pub async fn serve(server: Server, listener: TcpListener, stop: impl Future<Output = ()>) {
    let runtime = server.runtime.clone();
    let router = TowerToHyperService::new(routes::router(Arc::new(server)));
    let service = service_fn(move |mut request| {
        routes::normalise(&mut request, &runtime.config().bundle);
        router.call(request)
    });
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_READ_TIMEOUT);
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEP_ALIVE_INTERVAL)
        .max_concurrent_streams(STREAMS_MAX);
    let connections = GracefulShutdown::new();
    let mut stop = pin!(stop);
    loop {
        let accepted = tokio::select! {
            () = &mut stop => break,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((socket, _)) => {
                let _ = socket.set_nodelay(true);
                tokio::spawn(
                    connections
                        .watch(http.serve_connection(TokioIo::new(socket), service.clone()).into_owned()),
                );
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    let _ = tokio::time::timeout(LAST_RESPONSES_WAIT, connections.shutdown()).await;
}
