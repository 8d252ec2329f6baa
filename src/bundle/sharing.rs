//! What a shared model's proxy is given, and how it marks its replies.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    accounting::TeamBudget,
    api::{Labels, NamespaceLimits, ShortString},
};

pub const DIRECTORY_PATH: &str = "/directory";

/// On a request: `NAMESPACE/NAME`, the task's id, and the call's number in it.
pub const AGENT_HEADER: &str = "x-cardinal-agent";
pub const TASK_HEADER: &str = "x-cardinal-task";
pub const CALL_HEADER: &str = "x-cardinal-call";
/// On every reply: the shared model whose ledger has the call.
pub const BOOKED_HEADER: &str = "x-cardinal-booked";
/// The output limit that the call was sent with, and the budget that lowered it.
pub const MAX_TOKENS_HEADER: &str = "x-cardinal-max-tokens";
pub const LOWERED_BY_HEADER: &str = "x-cardinal-lowered-by";
/// On an error that is the proxy's own, and not the provider's.
pub const REFUSAL_HEADER: &str = "x-cardinal-refusal";

/// In a bundle, it makes the pod a shared model's proxy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sharing {
    /// The ClusterModelConfig's.
    pub name: String,
    pub per_namespace: NamespaceLimits,
    pub allowed_fields: Vec<ShortString>,
}

/// Who may call a shared model, and under which Budgets. It can outgrow a ConfigMap, so the controller sends it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Directory {
    /// By their ids.
    pub budgets: BTreeMap<String, TeamBudget>,
    pub namespaces: BTreeMap<String, Tenant>,
}

/// A namespace that may call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tenant {
    /// An older token is an earlier namespace's.
    pub created_at: Timestamp,
    /// The ids of those over its ServiceAccounts that are no Agent's.
    pub budgets: Vec<String>,
    /// By their ServiceAccounts' names.
    pub agents: BTreeMap<String, Vec<TenantAgent>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TenantAgent {
    pub name: String,
    pub labels: Labels,
    pub budgets: Vec<String>,
}

impl Directory {
    pub fn fingerprint(&self) -> String {
        super::fingerprint(&serde_json::to_vec(self).unwrap_or_default())
    }
}
