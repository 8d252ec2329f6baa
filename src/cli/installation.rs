//! The flags by which the chart's values reach the controller, and `compile`.

use crate::{
    bundle::{Telemetry, Tracing},
    compile::{AgentDefaults, CardKey, Installation},
};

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
    /// Settings for Agents that leave them out, as JSON: the chart's `agentDefaults`
    #[arg(long, value_name = "JSON")]
    agent_defaults: Option<AgentDefaults>,
    /// Serve /metrics with no token, from the controller and from agents
    #[arg(long)]
    open_metrics: bool,
    /// Leave the user and group ids of agents' pods to the cluster, as OpenShift demands
    #[arg(long)]
    cluster_assigns_users: bool,
    /// A namespace in which the chart's NetworkPolicies say who may reach agents; may be repeated
    #[arg(long = "policed-namespace", value_name = "NAME")]
    policed_namespaces: Vec<String>,
    #[command(flatten)]
    tracing: TracingArgs,
}

fn read_card_key(path: &str) -> anyhow::Result<CardKey> {
    CardKey::from_pem(&std::fs::read(path)?)
}

type Prices = std::collections::BTreeMap<String, crate::accounting::Pricing>;

impl From<InstallationArgs> for Installation {
    fn from(args: InstallationArgs) -> Self {
        Self {
            image: args.image,
            cluster_assigns_users: args.cluster_assigns_users,
            image_pull_policy: args.image_pull_policy,
            image_pull_secrets: args.image_pull_secrets,
            controller_namespace: args.controller_namespace,
            controller_service_account: args.controller_service_account,
            prices: args.prices,
            card_key: args.card_signing_key,
            agent_defaults: args.agent_defaults.unwrap_or_default(),
            has_shared_models_only: false,
            policed_namespaces: args.policed_namespaces,
            telemetry: Telemetry {
                has_open_metrics: args.open_metrics,
                tracing: args.tracing.tracing(),
            },
        }
    }
}

#[derive(clap::Args)]
pub struct TracingArgs {
    /// Where agents send traces: the base URL of an OTLP receiver over HTTP
    #[arg(long, value_name = "URL")]
    otlp_endpoint: Option<url::Url>,
    /// The share of new traces to send, from 0 to 1
    #[arg(long, value_name = "SHARE", default_value_t = 1.0)]
    trace_sample_ratio: f64,
    /// A header to send with traces; may be repeated
    #[arg(long = "otlp-header", value_name = "NAME=VALUE", value_parser = header, requires = "otlp_endpoint")]
    otlp_headers: Vec<(String, String)>,
}

impl TracingArgs {
    pub fn tracing(&self) -> Option<Tracing> {
        Some(Tracing {
            endpoint: self.otlp_endpoint.as_ref()?.to_string(),
            sample_ratio: self.trace_sample_ratio,
            headers: self.otlp_headers.iter().cloned().collect(),
        })
    }
}

fn header(text: &str) -> anyhow::Result<(String, String)> {
    let (name, value) = text
        .split_once('=')
        .ok_or_else(|| anyhow::anyhow!("write it as NAME=VALUE"))?;
    reqwest::header::HeaderName::try_from(name)?;
    reqwest::header::HeaderValue::try_from(value)?;
    Ok((name.into(), value.into()))
}
