use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::BudgetLeft;
use crate::accounting::{PeriodCharges, Totals};

/// Whether the agent serves, and what it has spent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AgentStatus {
    /// The generation that the conditions describe; -1 until the controller has seen the Agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Ready` is true once the pod serves this generation. Until then, `Reconciling` (it may mend
    /// unaided) or `Stalled` (it needs you) is present. `Suspended` confirms the emergency stop.
    /// `BudgetExhausted` says that its own or its team's budget is spent, `Degraded` that recent tasks mostly
    /// fail, and `StorageLow` that its volume is 80% full. Those three leave `Ready` true, as do a container's
    /// `CallsUnattributed` and `ImageExposed`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The agent's address inside the cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// How many pods the agent has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<u64>,
    /// How many of them take requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_replicas: Option<u64>,
    /// The label selector of those pods, for autoscalers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<String>,
    /// The image that the pods last served with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Since when the agent may have spent what the controller could not read.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub stale_since: Option<jiff::Timestamp>,
    /// Set when an ephemeral store was lost before its last report: `usage` may lack, for good, calls made
    /// after this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub incomplete_since: Option<jiff::Timestamp>,
    /// What the agent's calls have spent, over its whole life. Only a PriceCorrection can lower it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Totals>,
    /// What is left of `spec.budget`'s day and month.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<BudgetLeft>,
    /// The values that `kubectl get agents` prints.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<Summary>,
    /// True while the Agent has never named any but shared models. Their ledgers have all its spend, so nothing that its
    /// own pods report enters the bill or a Budget.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared_models_only: bool,
    /// The highest totals seen from each store that the agent has had. They sum to `usage`, less any PriceCorrections.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stores: Vec<StoreTotals>,
}

/// An agent at a glance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    /// The configured model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// How many tasks have ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tasks: Option<u64>,
    /// The tasks that are working, and their tokens so far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running: Option<String>,
    /// The cost and its currency. `~` marks an estimate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<String>,
}

/// One store's totals.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoreTotals {
    /// The store's id, with `-lost` for what a restored backup lacks; or `retired` for the sum of
    /// stores that are gone for good.
    pub id: String,
    /// When the pod that was last read had opened the store.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub opened_at: Option<jiff::Timestamp>,
    /// The latest opening at which the store was, or may have been, a restored backup. A task from before then runs no
    /// more tools once it is resumed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub restored_at: Option<jiff::Timestamp>,
    /// Whether the store ends with its pod.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ephemeral: bool,
    /// What the store's calls have spent.
    pub usage: Totals,
    /// What the store's latest day and month were charged, estimates included.
    #[serde(default, skip_serializing_if = "PeriodCharges::is_empty")]
    pub charged: PeriodCharges,
    /// The store's revision when those figures were first read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<u64>,
    /// Whether the store has ended with its pod, and its last spend is accounted for.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_ended: bool,
    /// The revision of the store up to which its spend is in UsageRecords.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recorded: Option<u64>,
}
