use std::{
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Context, anyhow};
use axum::{Router, http::StatusCode, routing::get};
use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::process::{Logging, StopSignals, listen};
use crate::{
    compile::{CardKey, Installation},
    controller::{self, Election, Scope, Settings},
};

const PROBES_PORT: u16 = 8081;

// The defaults are the chart's.
#[derive(clap::Args)]
pub struct InstallationArgs {
    /// The image that agents run
    #[arg(long, default_value = concat!("localhost/cardinal:", env!("CARGO_PKG_VERSION")))]
    image: String,
    /// When nodes pull that image
    #[arg(long, default_value = "IfNotPresent", value_parser = ["Always", "IfNotPresent", "Never"])]
    image_pull_policy: String,
    /// A pull Secret that every agent's namespace has; may be repeated
    #[arg(long = "image-pull-secret", value_name = "NAME")]
    image_pull_secrets: Vec<String>,
    /// The controller's namespace
    #[arg(long, default_value = "cardinal-system")]
    controller_namespace: String,
    /// The controller's ServiceAccount, which may read agents' totals
    #[arg(long, default_value = "cardinal")]
    controller_service_account: String,
    /// Prices for ModelConfigs that have none, as JSON: a model's name to its `pricing`
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = |json: &str| serde_json::from_str::<Prices>(json))]
    prices: Prices,
    /// A P-256 or RSA private key, as PEM, to sign Agent Cards with
    #[arg(long, value_name = "FILE", value_parser = read_card_key)]
    card_signing_key: Option<CardKey>,
}

fn read_card_key(path: &str) -> anyhow::Result<CardKey> {
    CardKey::from_pem(&std::fs::read(path)?)
}

type Prices = std::collections::BTreeMap<String, crate::accounting::Pricing>;

impl From<InstallationArgs> for Installation {
    fn from(args: InstallationArgs) -> Self {
        Self {
            image: args.image,
            image_pull_policy: args.image_pull_policy,
            image_pull_secrets: args.image_pull_secrets,
            controller_namespace: args.controller_namespace,
            controller_service_account: args.controller_service_account,
            prices: args.prices,
            card_key: args.card_signing_key,
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    installation: InstallationArgs,
    /// The address on whose port 8081 to serve /healthz and /readyz
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    listen: IpAddr,
    /// Look after the controller's own namespace only, which takes no ClusterRole
    #[arg(long)]
    namespaced: bool,
    /// A namespace to leave to another controller; may be repeated
    #[arg(long = "ignore-namespace", value_name = "NAME", conflicts_with = "namespaced")]
    ignored_namespaces: Vec<String>,
    /// How many agents may be trying a new image at once; 0 is all
    #[arg(long, value_name = "COUNT", default_value_t = 3)]
    rollout_at_once: usize,
    /// How many months of usage records to keep before the current one; 0 is all
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    usage_months: u16,
    /// Stop this Deployment's controllers, take the finalizer off every Agent, and exit
    #[arg(long, value_name = "DEPLOYMENT")]
    uninstall: Option<String>,
    /// This replica's name in the leader election; random by default
    #[arg(long, env = "POD_NAME")]
    identity: Option<String>,
    #[command(flatten)]
    logging: Logging,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    args.logging.start_for_machines();
    let mut signals = StopSignals::listen()?;
    let client = kube::Client::try_default().await.context("cannot configure a Kubernetes client")?;
    let installation = Installation::from(args.installation);
    let namespace = installation.controller_namespace.clone();
    let settings = Settings {
        scope: if args.namespaced {
            Scope::Namespace(namespace.clone())
        } else {
            Scope::ClusterExcept(args.ignored_namespaces)
        },
        rollout_at_once: Some(args.rollout_at_once).filter(|count| *count > 0),
        usage_months: Some(args.usage_months).filter(|count| *count > 0),
    };
    let identity = args.identity.unwrap_or_else(|| uuid::Uuid::now_v7().to_string());
    let mut election = Election::new(client.clone(), &namespace, identity);
    if let Some(deployment) = args.uninstall {
        let stop = Patch::Merge(json!({"spec": {"replicas": 0}}));
        Api::<Deployment>::namespaced(client.clone(), &namespace)
            .patch(&deployment, &PatchParams::default(), &stop)
            .await?;
        election.win(|| ()).await;
        controller::release_all(&client, &settings.scope).await?;
        election.resign().await;
        return Ok(());
    }
    let is_ready = Arc::new(AtomicBool::new(false));
    let listener = listen(SocketAddr::new(args.listen, PROBES_PORT))?;
    tokio::spawn(axum::serve(listener, probes(is_ready.clone())).into_future());

    let lead = async {
        // A standby is ready, or a rollout could never replace the leader.
        election.win(|| is_ready.store(true, Relaxed)).await;
        tokio::select! {
            () = election.hold() => Err(anyhow!("lost the leader's Lease")),
            outcome = controller::run(client, installation, settings, || is_ready.store(true, Relaxed)) => outcome,
        }
    };
    let outcome = tokio::select! {
        () = signals.next() => Ok(()),
        outcome = lead => outcome,
    };
    election.resign().await;
    outcome
}

fn probes(is_ready: Arc<AtomicBool>) -> Router {
    let readiness =
        async move || if is_ready.load(Relaxed) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    Router::new().route("/healthz", get(async || "ok")).route("/readyz", get(readiness))
}
