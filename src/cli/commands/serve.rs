use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::Context;
use tokio_util::sync::CancellationToken;

use crate::{
    api::Postgres,
    bundle::{Clearance, PORT, default_schema, paths},
    cli::process::{Logging, StopSignals, listen},
    runtime::Runtime,
    server::{self, Authenticator, KeySource, Keys, Mounts, Server},
    store::{PostgresSettings, Store, WhenLocked},
};

/// How long a Service may go on sending requests to a pod that is stopping.
const ENDPOINT_DELAY: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds bundle.json
    #[arg(long, value_name = "DIR", default_value = paths::BUNDLE_DIR)]
    bundle: PathBuf,
    /// The folder that holds a folder for each Secret
    #[arg(long, value_name = "DIR", default_value = paths::SECRETS_DIR)]
    secrets: PathBuf,
    /// The folder that holds the tokens for other Agents
    #[arg(long, value_name = "DIR", default_value = paths::TOKENS_DIR)]
    tokens: PathBuf,
    /// The folder of the store
    #[arg(long, value_name = "DIR", default_value = paths::DATA_DIR)]
    data: PathBuf,
    /// Use PostgreSQL instead: the Agent's `storage.postgres`, as JSON
    #[arg(long, value_name = "JSON", value_parser = |json: &str| serde_json::from_str::<Postgres>(json))]
    postgres: Option<Postgres>,
    /// The address to serve on; by default port 8080 of every interface
    #[arg(long)]
    listen: Option<SocketAddr>,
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

pub async fn run(args: Args) -> anyhow::Result<()> {
    args.logging.start_for_machines();
    let mut signals = StopSignals::listen()?;
    let is_in_pod = args.api_server.is_none();
    let api_server = args.api_server.map_or_else(in_cluster_api_server, Ok)?;
    let keys = Keys::new(KeySource::Cluster {
        api_server,
        service_account_dir: args.service_account,
    });
    let early = keys.clone();
    tokio::spawn(async move { early.refresh().await });

    let mounts = Mounts {
        bundle_file: args.bundle.join(paths::BUNDLE_FILE),
        secrets_dir: args.secrets,
        tokens_dir: args.tokens,
    };
    let store = match args.postgres {
        Some(Postgres {
            url_secret_ref,
            ca_secret_ref,
            schema,
            adopt_volume,
        }) => {
            let bundle = mounts.load(None)?.bundle;
            Store::postgres(PostgresSettings {
                schema: schema.map_or_else(|| default_schema(&bundle.namespace, &bundle.name), |name| name.0),
                agent: format!("{}/{}", bundle.namespace, bundle.name),
                secrets: Box::new(mounts.postgres_secrets(bundle.namespace, url_secret_ref, ca_secret_ref)),
                adopted: adopt_volume.then_some(args.data),
            })?
        }
        None => tokio::select! {
            () = signals.next() => return Ok(()),
            store = tokio::task::spawn_blocking(move || Store::sqlite(&args.data, WhenLocked::Wait)) => store??,
        },
    };
    let runtime = Runtime::start(store, mounts.load(None)?).await;
    if !is_in_pod {
        runtime.clear(Clearance::UNWATCHED);
    }
    let on = |address: IpAddr, port| listen(SocketAddr::new(address, port));
    // The first serves both families, but needs a kernel with IPv6.
    let everywhere =
        |port| on(Ipv6Addr::UNSPECIFIED.into(), port).or_else(|_| on(Ipv4Addr::UNSPECIFIED.into(), port));
    let (listener, control_listener) = match args.listen {
        Some(address) => (listen(address)?, None),
        None => (everywhere(PORT)?, Some(everywhere(crate::bundle::CONTROL_PORT)?)),
    };
    tracing::info!(address = %listener.local_addr()?, "serving");

    let leaving = CancellationToken::new();
    let stop = async {
        signals.next().await;
        let deadline = tokio::time::sleep(Duration::from_secs(args.drain_seconds));
        if runtime.config().bundle.capacity.has_successor {
            leaving.cancel();
            tokio::time::sleep(ENDPOINT_DELAY.min(Duration::from_secs(args.drain_seconds))).await;
        }
        tracing::info!("draining");
        runtime.drain(deadline).await;
    };
    let server = Server::new(&runtime, Authenticator::of_cluster(keys));
    tokio::select! {
           () = server::serve(server, listener, control_listener, leaving.cancelled(), stop) => Ok(()),
        () = mounts.follow(&runtime) => Ok(()),
        error = runtime.failure() => Err(error),
    }
}

fn in_cluster_api_server() -> anyhow::Result<String> {
    let config =
        kube::Config::incluster().context("not in a pod; pass --api-server, or use `cardinal run`")?;
    Ok(config.cluster_url.to_string().trim_end_matches('/').into())
}
