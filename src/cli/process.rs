//! What every long-running command needs from the operating system.

use std::net::SocketAddr;

use anyhow::Context;
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{Signal, SignalKind, signal},
};
use tracing::Level;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt,
    prelude::*,
    registry,
};

const BACKLOG: u32 = 4096;

/// One thread does all the work: it is the cheapest per task, and stays small on a large node.
pub fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(command);
    // A read of standard input or a wait for a file lock would never end.
    runtime.shutdown_background();
    outcome
}

#[derive(clap::Args)]
pub struct Logging {
    /// The least severe level to log: error, warn, info or debug
    #[arg(long, env = "CARDINAL_LOG_LEVEL", default_value = "info")]
    log_level: Level,
}

impl Logging {
    pub fn start_for_machines(&self) {
        registry()
            .with(self.filter())
            .with(
                fmt::layer()
                    .with_writer(std::io::stderr)
                    .json()
                    .flatten_event(true),
            )
            .init();
    }

    pub fn start_for_people(&self) {
        registry()
            .with(self.filter())
            .with(fmt::layer().with_writer(std::io::stderr).with_target(false))
            .init();
    }

    /// rmcp logs what servers say, credentials that they quote included. kube opens a span for every pass.
    fn filter(&self) -> Targets {
        let targets = Targets::new().with_default(self.log_level);
        targets
            .with_target("rmcp", LevelFilter::OFF)
            .with_target("kube", self.log_level.min(Level::WARN))
    }
}

/// SIGTERM and Ctrl-C.
pub struct StopSignals(Vec<Signal>);

impl StopSignals {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self(vec![
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]))
    }

    /// For a process whose children would outlast its terminal.
    pub fn add_hangup(&mut self) -> std::io::Result<()> {
        signal(SignalKind::hangup()).map(|hangup| self.0.push(hangup))
    }

    pub async fn next(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}

pub fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().with_context(|| format!("cannot listen on {address}"))
}
