use std::{pin::pin, sync::Arc, time::Duration};

use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use tokio::net::TcpListener;

use super::{Server, routes};

/// Also how long an unused connection stays open, so it exceeds clients' and proxies' own limits.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(120);
const LAST_RESPONSES_WAIT: Duration = Duration::from_secs(1);

/// Serves until `stop` resolves, and then lets the last responses go out.
pub async fn serve(server: Server, listener: TcpListener, stop: impl Future<Output = ()>) {
    let service = TowerToHyperService::new(routes::router(Arc::new(server)));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_READ_TIMEOUT);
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
                tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(socket), service.clone())));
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
