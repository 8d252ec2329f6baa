//! What the runtime is given, and what it reports back.

mod container;
mod identity;
mod report;
mod sharing;
mod tools;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    sync::Arc,
};

use aws_lc_rs::digest::{SHA256, digest};
pub use container::*;
pub use identity::{
    Audience, SERVICE_ACCOUNT_PREFIX, default_schema, model_audience, service_account_spender,
    service_account_subject, tools_audience,
};
use jiff::Timestamp;
pub use report::{
    CallerSpend, Demand, Discovery, Disk, Opening, Problem, ProblemKind, Report, Statement, ToolListing,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::a2a::card::AgentCard;
use crate::accounting::{Attribution, Grant, PeriodCharges, TeamBudget};
use crate::api::{
    Access, AgentBudget, Duration, ModelConfigSpec, ObjectName, PushNotifications, SecretKeyRef,
};
pub use sharing::*;
pub use tools::{Delegate, HostedTools, McpServer, Remote, TOOLS_TOKEN_HEADER};

pub const PORT: u16 = 8080;

/// For the controller and Prometheus alone. The controller uses it for a pod whose annotation says `true`.
pub const fn control_port(port: u16) -> u16 {
    port + 1
}

pub const CONTROL_PORT_ANNOTATION: &str = "mesh.cardinal.dev/use-control-port";
pub const POSTGRES_FLAG: &str = "--postgres";
pub const CALLERS_PATH: &str = "/usage/callers";
pub const TASK_CALLER_PATH: &str = "/usage/caller";
pub const READY_PATH: &str = "/readyz";
pub const GRANT_PATH: &str = "/grant";
pub const CLEARANCE_PATH: &str = "/clearance";
pub const HALT_PATH: &str = "/halt";
pub const REPORT_PATH: &str = "/report";

/// Where a pod finds things.
pub mod paths {
    pub const BUNDLE_DIR: &str = "/etc/cardinal/bundle";
    pub const BUNDLE_FILE: &str = "bundle.json";
    /// Holds a folder for each Secret, with a file for each key.
    pub const SECRETS_DIR: &str = "/etc/cardinal/secrets";
    /// Holds a token for each Agent that this one delegates to, each hosted ToolServer and each shared model.
    pub const TOKENS_DIR: &str = "/etc/cardinal/tokens";
    pub const DATA_DIR: &str = "/var/lib/cardinal";
    /// Holds `cardinal-stdio` and its socket, in both of a ToolServer's containers.
    pub const STDIO_DIR: &str = "/.cardinal";
    pub const STDIO_SOCKET: &str = "/.cardinal/stdio.sock";
}

/// Everything that an agent's runtime needs, except the values of Secrets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Bundle {
    pub namespace: String,
    pub name: String,
    pub cards: Cards,
    pub system_message: String,
    pub output_schema: Option<Value>,
    pub model: ModelConfigSpec,
    pub fallback_models: Vec<ModelConfigSpec>,
    /// The last model that loaded, while `model` names Secrets that no pod has found yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standby_model: Option<ModelConfigSpec>,
    /// The standby model's Secrets. They stay mounted after it has gone, as dropping them would
    /// replace the pod a second time.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub standby_secrets: BTreeSet<ObjectName>,
    pub servers: Vec<McpServer>,
    pub delegates: Vec<Delegate>,
    pub ask_user: bool,
    pub tool_result_bytes: u64,
    pub budget: AgentBudget,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "handover")]
    pub carryover: Option<Carryover>,
    /// The Budgets that select the agent.
    pub team_budgets: Arc<[TeamBudget]>,
    pub attribution: Arc<Attribution>,
    pub capacity: Capacity,
    pub telemetry: Telemetry,
    pub push_notifications: Option<PushNotifications>,
    pub retention: Option<Duration>,
    pub access: Access,
    /// The token subject that may administer the agent.
    pub admin: String,
    /// The token subject that may read its totals.
    pub controller: String,
    pub suspend: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sharing: Option<Sharing>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<ContainerSettings>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cards {
    /// For callers that come by the Service.
    pub inside: AgentCard,
    pub public: Option<AgentCard>,
    /// The path of the public URL, which a gateway may or may not strip.
    pub path_prefix: String,
}

/// Keeps a new store from refilling the day's and month's budgets: a runtime on any other store
/// than this one spends nothing until the controller has told it what was spent before.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Carryover {
    pub store_id: String,
    /// What the agent's other stores were charged.
    pub elsewhere: PeriodCharges,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Telemetry {
    /// Whether `/metrics` is served with no token.
    pub has_open_metrics: bool,
    pub tracing: Option<Tracing>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tracing {
    /// The base URL of an OTLP receiver over HTTP.
    pub endpoint: String,
    /// The share of new traces that are exported.
    pub sample_ratio: f64,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
}

/// What one pod takes on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Capacity {
    pub running_tasks: u64,
    pub memory_bytes: u64,
    /// Whether the Agent sets no memory limit, so that `memory_bytes` is only a default.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_memory_unset: bool,
    /// Whether another pod takes over when this one stops.
    pub has_successor: bool,
    /// Whether the store ends with the pod, so that no task can be handed over.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_ephemeral: bool,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            running_tasks: 10_000,
            memory_bytes: 2 << 30,
            is_memory_unset: true,
            has_successor: false,
            is_ephemeral: false,
        }
    }
}

impl Capacity {
    /// The cgroup's limit may come from a LimitRange, or be that of the spec before an edit.
    pub fn memory_limit(&self, cgroup_limit: Option<u64>) -> u64 {
        match cgroup_limit {
            Some(enforced) if self.is_memory_unset => enforced,
            Some(enforced) => enforced.min(self.memory_bytes),
            None => self.memory_bytes,
        }
    }
}

/// A store's new share of a Budget, as the controller sends it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GrantRequest {
    pub store_id: String,
    pub budget: String,
    pub grant: Grant,
}

/// The controller's word on whether a store is a restored backup, whose tasks may have gone further than it knows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Clearance {
    /// The latest opening of the store that it has judged.
    pub opened_at: Timestamp,
    /// The latest opening at which the store was, or may have been, a backup.
    pub restored_at: Option<Timestamp>,
}

impl Clearance {
    /// For a runtime that no controller watches.
    pub const UNWATCHED: Self = Self {
        opened_at: Timestamp::MAX,
        restored_at: None,
    };
}

impl Bundle {
    /// Its model, and then the fallbacks.
    pub fn models(&self) -> impl Iterator<Item = &ModelConfigSpec> {
        [&self.model].into_iter().chain(&self.fallback_models)
    }

    pub fn limits_cost(&self) -> bool {
        self.budget.limits_cost() || self.team_budgets.iter().any(|budget| budget.currency.is_some())
    }

    pub fn secret_refs(&self) -> impl Iterator<Item = &SecretKeyRef> {
        let remotes = self
            .servers
            .iter()
            .map(|it| &it.remote)
            .chain(self.delegates.iter().map(|it| &it.remote));
        self.models()
            .flat_map(ModelConfigSpec::secret_refs)
            .chain(remotes.flat_map(Remote::secret_refs))
    }

    /// The bytes that a pod mounts. The same bundle always gives the same bytes.
    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

/// A short fingerprint of some bytes, safe in a label or a header.
pub fn fingerprint(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref()[..12]
        .iter()
        .fold(String::new(), |mut hex, byte| {
            let _ = write!(hex, "{byte:02x}");
            hex
        })
}

/// The same seed gives the same id, in the one form that LangGraph takes.
pub fn derived_uuid(seed: &[u8]) -> String {
    let digest = digest(&SHA256, seed);
    let bytes = digest.as_ref().first_chunk().expect("a digest has 32 bytes");
    uuid::Builder::from_random_bytes(*bytes).into_uuid().to_string()
}
