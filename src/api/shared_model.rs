//! A model that many namespaces use, and none has the key to.

use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Agent, AgentSpec, AgentStatus, BoundedInt, LabelValue, LongString, ModelConfigSpec, ModelName, Selector,
    ServiceName, ShortString, Storage, Workload, providers::provider_rules,
};

/// Before a ClusterModelConfig's name, where an Agent or the bill names it.
pub const SHARED_PREFIX: &str = "cluster/";
/// On a shared model's pods.
pub const SHARED_MODEL_LABEL: &str = "cardinal.dev/shared-model";
/// No Agent's name has a dot.
const STAND_IN_PREFIX: &str = "model.";

/// A ModelConfig's fields, with who may use the model and how its proxy runs. Its Secrets are in Cardinal's own namespace.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "cardinal.dev",
    version = "v1alpha1",
    kind = "ClusterModelConfig",
    status = "AgentStatus",
    shortname = "ccmc",
    scale(
        spec_replicas_path = ".spec.deployment.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    doc = "A model that many namespaces use through a metering proxy, which alone has the key. Its status is as an Agent's, with a task for each call.",
    validation = Rule::new("self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,55}[a-z0-9])?$')")
        .message("metadata.name must suit a Service: at most 57 lowercase letters, digits and '-'"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Model", type_ = "string", json_path = ".spec.model"),
    printcolumn(name = "Calls", type_ = "integer", json_path = ".status.summary.tasks"),
    printcolumn(name = "Tokens", type_ = "integer", json_path = ".status.usage.totalTokens"),
    printcolumn(name = "Cost", type_ = "string", json_path = ".status.summary.cost"),
    printcolumn(name = "Unreported", type_ = "integer", json_path = ".status.usage.unreportedCalls"),
    printcolumn(name = "Degraded", type_ = "string", json_path = ".status.conditions[?(@.type==\"Degraded\")].reason"),
    printcolumn(name = "URL", type_ = "string", json_path = ".status.url"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message", priority = 1)
)]
#[schemars(extend("x-kubernetes-validations" = rules()))]
#[serde(rename_all = "camelCase")]
pub struct ClusterModelConfigSpec {
    #[serde(flatten)]
    pub model: ModelConfigSpec,
    /// The namespaces that may use the model, by their labels. `{}` is every namespace.
    pub namespace_selector: Selector,
    /// What one namespace may ask of each replica. More gets HTTP 429.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("minProperties" = 1))]
    pub per_namespace: Option<NamespaceLimits>,
    /// Top-level fields of a request to pass on, beside the known ones. List only those that cannot raise a call's cost,
    /// or read what the provider stores.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub allowed_fields: Vec<ShortString>,
    /// Where the ledger is kept: an Agent's `volume` or `postgres`. Defaults to a volume of 1Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<Storage>,
    /// How the proxy's pods run, as an Agent's. Its `name` defaults to `model-NAME`, and on PostgreSQL its `drainTimeout`
    /// to the model's `timeout`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = {}))]
    pub deployment: Option<Workload>,
    /// The emergency stop: true refuses new calls.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspend: bool,
}

fn rules() -> Value {
    let own = [
        json!({
            "rule": "!has(self.storage) || !(has(self.storage.ephemeral) || has(self.storage.retention))",
            "message": "a shared model keeps the bill and no tasks, so it takes no storage.ephemeral or storage.retention"
        }),
        super::agent::replicas_rule(),
    ];
    provider_rules()
        .as_array()
        .into_iter()
        .flatten()
        .cloned()
        .chain(own)
        .collect()
}

/// Keeps one namespace from taking the provider's whole quota.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NamespaceLimits {
    /// The most calls at once. Defaults to 200.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrent_calls: Option<BoundedInt<1, 100_000>>,
    /// The most calls in a minute. Defaults to 3000.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calls_per_minute: Option<BoundedInt<1, 100_000_000>>,
    /// The most tokens in a minute, input and output together. By default there is no such limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_minute: Option<BoundedInt<1, 999_999_999_999>>,
}

impl NamespaceLimits {
    /// For a proxy that has one caller.
    pub const NONE: Self = Self {
        concurrent_calls: Some(BoundedInt(100_000)),
        calls_per_minute: Some(BoundedInt(100_000_000)),
        tokens_per_minute: None,
    };

    pub fn concurrent_calls(self) -> u64 {
        self.concurrent_calls.map_or(200, |calls| calls.0)
    }

    pub fn calls_per_minute(self) -> u64 {
        self.calls_per_minute.map_or(3000, |calls| calls.0)
    }
}

pub fn stand_in_name(shared_model: &str) -> String {
    format!("{STAND_IN_PREFIX}{shared_model}")
}

/// The ClusterModelConfig's name, if this is a stand-in's.
pub fn stands_in_for(agent: &str) -> Option<&str> {
    agent.strip_prefix(STAND_IN_PREFIX)
}

impl ClusterModelConfig {
    /// The Agent that it is deployed, scraped and judged as, in Cardinal's own namespace. No such object exists.
    pub fn stand_in(&self, namespace: &str) -> Agent {
        let name = self.name_any();
        let storage = self.spec.storage.clone();
        let mut workload = self.spec.deployment.clone().unwrap_or_default();
        workload
            .name
            .get_or_insert_with(|| ServiceName(format!("model-{name}")));
        workload
            .labels
            .insert(SHARED_MODEL_LABEL.into(), LabelValue(name.clone()));
        // A call cannot be handed over, and with a successor nobody waits for the drain.
        let has_successor = storage
            .as_ref()
            .and_then(|it| it.postgres.as_ref())
            .is_some_and(|it| !it.adopt_volume);
        if has_successor {
            workload.drain_timeout.get_or_insert(self.spec.model.timeout);
        }
        let spec = AgentSpec {
            description: LongString("A shared model.".into()),
            model_config: ModelName(format!("{SHARED_PREFIX}{name}")),
            storage,
            suspend: self.spec.suspend,
            ..AgentSpec::of_stand_in(workload)
        };
        let mut metadata = self.metadata.clone();
        metadata.name = Some(stand_in_name(&name));
        metadata.namespace = Some(namespace.into());
        Agent {
            metadata,
            spec,
            status: self.status.clone(),
        }
    }
}
