use std::path::PathBuf;

use tokio_util::sync::CancellationToken;

use super::pod::PodArgs;
use crate::{
    api::Postgres,
    bundle::{Clearance, FRONT_PORT, PORT, default_schema, paths},
    cli::process::StopSignals,
    runtime::Runtime,
    server::{self, Listeners, Server},
    store::{PostgresSettings, Store, WhenLocked},
};

#[derive(clap::Args)]
pub struct Args {
    /// The folder of the store
    #[arg(long, value_name = "DIR", default_value = paths::DATA_DIR)]
    data: PathBuf,
    /// Use PostgreSQL instead: the Agent's `storage.postgres`, as JSON
    #[arg(long, value_name = "JSON", value_parser = |json: &str| serde_json::from_str::<Postgres>(json))]
    postgres: Option<Postgres>,
    #[command(flatten)]
    pod: PodArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let pod = args.pod;
    pod.start_logging();
    let mut signals = StopSignals::listen()?;
    let (authenticator, mounts, image) = (pod.authenticator()?, pod.mounts(), pod.image()?);
    // An image may call its model as it starts.
    let model_proxy = image.as_ref().map(|_| pod.listen_on_loopback()).transpose()?;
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
    let port = if image.is_some() { FRONT_PORT } else { PORT };
    let runtime = Runtime::start(store, mounts.load(None)?, image).await;
    if !pod.is_in_pod() {
        runtime.clear(Clearance::UNWATCHED);
    }
    let listeners = Listeners {
        model_proxy,
        ..pod.listen(port)?
    };
    let leaving = CancellationToken::new();
    let stop = async {
        signals.next().await;
        let has_successor = runtime.config().bundle.capacity.has_successor;
        runtime
            .drain(pod.prepare_drain(has_successor.then_some(&leaving)).await)
            .await;
    };
    tokio::select! {
        () = server::serve(Server::new(&runtime, authenticator), listeners, leaving.cancelled(), stop) => Ok(()),
        () = mounts.follow(&runtime) => Ok(()),
        error = runtime.failure() => Err(error),
    }
}
