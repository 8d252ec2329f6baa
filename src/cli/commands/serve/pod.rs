//! The arguments that both have.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::Context;
use reqwest::Url;
use tokio::{net::TcpListener, time::Sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    bundle::{MODEL_PROXY_PORT, control_port, paths},
    cli::process::{Logging, listen},
    server::{Authenticator, KeySource, Keys, Listeners, Mounts},
    tools::image::ImageEndpoint,
};

/// How long a Service may go on sending requests to a pod that is stopping.
const ENDPOINT_DELAY: Duration = Duration::from_secs(3);
/// The kubelet asks at the same time as it sends SIGTERM whether the image may stop, and must get an answer.
const PRE_STOP_WAIT: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct PodArgs {
    /// The folder that holds bundle.json
    #[arg(long, value_name = "DIR", default_value = paths::BUNDLE_DIR)]
    bundle: PathBuf,
    /// The folder that holds a folder for each Secret
    #[arg(long, value_name = "DIR", default_value = paths::SECRETS_DIR)]
    secrets: PathBuf,
    /// The folder that holds the tokens for other Agents, ToolServers and shared models
    #[arg(long, value_name = "DIR", default_value = paths::TOKENS_DIR)]
    tokens: PathBuf,
    /// The address to serve on; by default the pod's port on every interface
    #[arg(long)]
    listen: Option<SocketAddr>,
    /// Where the pod's other container serves
    #[arg(long, value_name = "URL")]
    image_url: Option<Url>,
    /// The port on 127.0.0.1 for that container's model calls, or for the bridge to a stdio server
    #[arg(long, value_name = "PORT", default_value_t = MODEL_PROXY_PORT)]
    loopback_port: u16,
    /// How long running calls and tools may finish after SIGTERM
    #[arg(long, default_value_t = 25)]
    drain_seconds: u64,
    /// The API server that has the keys for callers' tokens; by default this pod's
    #[arg(long, value_name = "URL")]
    api_server: Option<String>,
    /// The folder that holds this pod's token and ca.crt
    #[arg(
        long,
        value_name = "DIR",
        default_value = "/var/run/secrets/kubernetes.io/serviceaccount"
    )]
    service_account: PathBuf,
    #[command(flatten)]
    logging: Logging,
}

impl PodArgs {
    pub fn start_logging(&self) {
        self.logging.start_for_machines();
    }

    pub fn is_in_pod(&self) -> bool {
        self.api_server.is_none()
    }

    /// It begins to fetch the keys at once.
    pub fn authenticator(&self) -> anyhow::Result<Authenticator> {
        let api_server = self.api_server.clone().map_or_else(in_cluster_api_server, Ok)?;
        let keys = Keys::new(KeySource::Cluster {
            api_server,
            service_account_dir: self.service_account.clone(),
        });
        let early = keys.clone();
        tokio::spawn(async move { early.refresh().await });
        Ok(Authenticator::of_cluster(keys))
    }

    pub fn mounts(&self) -> Mounts {
        Mounts {
            bundle_file: self.bundle.join(paths::BUNDLE_FILE),
            secrets_dir: self.secrets.clone(),
            tokens_dir: self.tokens.clone(),
        }
    }

    pub fn image(&self) -> anyhow::Result<Option<ImageEndpoint>> {
        Ok(self
            .image_url
            .clone()
            .map(|url| ImageEndpoint::new(url, self.is_in_pod()))
            .transpose()?)
    }

    pub fn listen(&self, port: u16) -> anyhow::Result<Listeners> {
        let on = |address: IpAddr, port| listen(SocketAddr::new(address, port));
        // The first serves both families, but needs a kernel with IPv6.
        let everywhere =
            |port| on(Ipv6Addr::UNSPECIFIED.into(), port).or_else(|_| on(Ipv4Addr::UNSPECIFIED.into(), port));
        let listeners = match self.listen {
            Some(address) => listen(address)?.into(),
            None => Listeners {
                control: Some(everywhere(control_port(port))?),
                ..everywhere(port)?.into()
            },
        };
        tracing::info!(address = %listeners.main.local_addr()?, "serving");
        Ok(listeners)
    }

    pub fn listen_on_loopback(&self) -> anyhow::Result<TcpListener> {
        listen((Ipv4Addr::LOCALHOST, self.loopback_port).into())
    }

    /// For after SIGTERM. It cancels `leaving`, if there is another pod for clients to move to, and gives the drain's deadline.
    pub async fn prepare_drain(&self, leaving: Option<&CancellationToken>) -> Sleep {
        let drain = Duration::from_secs(self.drain_seconds);
        let deadline = tokio::time::sleep(drain);
        if let Some(leaving) = leaving {
            leaving.cancel();
            tokio::time::sleep(ENDPOINT_DELAY.min(drain)).await;
        } else if self.image_url.is_some() {
            tokio::time::sleep(PRE_STOP_WAIT).await;
        }
        tracing::info!("draining");
        deadline
    }
}

fn in_cluster_api_server() -> anyhow::Result<String> {
    let config =
        kube::Config::incluster().context("not in a pod; pass --api-server, or use `cardinal run`")?;
    Ok(config.cluster_url.to_string().trim_end_matches('/').into())
}
