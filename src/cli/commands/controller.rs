use std::{
    net::{IpAddr, SocketAddr},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::anyhow;
use axum::{
    Router,
    http::{StatusCode, header},
    response::IntoResponse,
    routing::get,
};
use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use prometheus_client::metrics::gauge::ConstGauge;
use serde_json::json;

use crate::{
    cli::{
        installation::InstallationArgs,
        kube::cluster::ClusterArgs,
        process::{Logging, StopSignals, listen},
    },
    compile::Installation,
    controller::{self, Election, Scope, Settings},
    memory,
    telemetry::metrics::{self, CONTENT_TYPE, Registry},
};

const PROBES_PORT: u16 = 8081;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    installation: InstallationArgs,
    /// The address on whose port 8081 to serve /healthz, /readyz and /metrics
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

pub async fn run(args: Args, cluster: &ClusterArgs) -> anyhow::Result<()> {
    args.logging.start_for_machines();
    tokio::spawn(memory::purge_every(std::time::Duration::from_secs(2)));
    let mut signals = StopSignals::listen()?;
    let client = cluster.connect().await?.client;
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
        controller::release_all(&client, &settings.scope, &namespace).await?;
        election.resign().await;
        return Ok(());
    }
    let kept_client = client.clone();
    let is_ready = Arc::new(AtomicBool::new(false));
    let listener = listen(SocketAddr::new(args.listen, PROBES_PORT))?;
    let metrics = Arc::new(OnceLock::new());
    let mut router = probes(is_ready.clone());
    if installation.telemetry.has_open_metrics {
        let metrics = metrics.clone();
        router = router.route("/metrics", get(async move || exposition(metrics.get())));
    }
    tokio::spawn(axum::serve(listener, router).into_future());
    let on_synced = |source| {
        metrics.get_or_init(|| source);
        is_ready.store(true, Relaxed);
    };

    let lead = async {
        // A standby is ready, or a rollout could never replace the leader.
        election.win(|| is_ready.store(true, Relaxed)).await;
        tokio::select! {
            () = election.hold() => Err(anyhow!("lost the leader's Lease")),
            outcome = controller::run(client, installation, settings, on_synced) => outcome,
        }
    };
    let outcome = tokio::select! {
        () = signals.next() => Ok(()),
        outcome = lead => outcome,
    };
    // Nothing could take the finalizer off afterwards, and the namespace would never go.
    if args.namespaced && controller::is_being_deleted(&kept_client, &namespace).await {
        controller::release_namespace(&kept_client, &namespace).await?;
    }
    election.resign().await;
    outcome
}

fn probes(is_ready: Arc<AtomicBool>) -> Router {
    let readiness = async move || {
        if is_ready.load(Relaxed) {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        }
    };
    Router::new()
        .route("/healthz", get(async || "ok"))
        .route("/readyz", get(readiness))
}

/// A standby says only that it is one, so that sums count each Agent once.
fn exposition(leaders: Option<&Registry>) -> impl IntoResponse + use<> {
    let mut own = Registry::default();
    own.register(
        "cardinal_controller_leader",
        "Whether this replica leads",
        ConstGauge::new(i64::from(leaders.is_some())),
    );
    (
        [(header::CONTENT_TYPE, CONTENT_TYPE)],
        metrics::encode([&own].into_iter().chain(leaders)),
    )
}
