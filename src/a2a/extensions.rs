//! Extensions' names, and what an ending carries in its metadata. `docs/usage.md` is the specification.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Metadata, Task, TaskState, budget::incurred_payload};
use crate::accounting::{Incurred, Spend, Usage};

pub const USAGE: &str = "https://kagent.dev/extensions/usage/v1";
pub const BUDGET: &str = "https://a2a-protocol.org/extensions/budget/v1";
pub const HITL: &str = "https://kagent.dev/extensions/hitl/v1";
/// In the `params` of the card's budget extension: a message that is sent again is answered with its first task.
pub const DEDUPLICATES: &str = "cardinal.dev/deduplicatesMessages";
pub const DECLARED: [&str; 3] = [USAGE, BUDGET, HITL];
/// In a request: how many delegations lie above it.
pub const DEPTH: &str = "cardinal.dev/depth";
/// In a request: who the delegating agent says is behind it. It is logged, and never trusted.
pub const ON_BEHALF_OF: &str = "cardinal.dev/onBehalfOf";
/// On a data part: one of the next two.
pub const PART_TYPE: &str = "kagent.dev/a2a/part-type";
pub const FUNCTION_CALL: &str = "function_call";
pub const FUNCTION_RESPONSE: &str = "function_response";
/// On the data part with a child's result: a `DelegationSummary`.
pub const DELEGATION: &str = "cardinal.dev/delegation";
pub const REASON: &str = "cardinal.dev/reason";
/// On an ending: a `Degraded`.
pub const DEGRADED: &str = "cardinal.dev/degraded";
/// On an ending: how many model calls may have been the task's, and are booked apart from it.
pub const UNATTRIBUTED_CALLS: &str = "cardinal.dev/unattributedCalls";
/// On a working task: a `Spend`, of its own calls that have ended.
pub const RUNNING: &str = "cardinal.dev/running";

/// Makes clients built on Google's ADK render a part as an error.
pub const IS_ERROR_MESSAGE: &str = "adk_is_error_message";

/// Why a task did not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Reason {
    OutputLimit,
    BudgetExceeded,
    DepthExceeded,
    ContextWindow,
    ModelRefused,
    InvalidOutput,
    ProviderError,
    Interrupted,
    Suspended,
    NotConfigured,
    MemoryLimit,
    /// A container said that the task failed, or refused it.
    ImageError,
}

impl Reason {
    pub const ALL: [Self; 12] = [
        Self::OutputLimit,
        Self::BudgetExceeded,
        Self::DepthExceeded,
        Self::ContextWindow,
        Self::ModelRefused,
        Self::InvalidOutput,
        Self::ProviderError,
        Self::Interrupted,
        Self::Suspended,
        Self::NotConfigured,
        Self::MemoryLimit,
        Self::ImageError,
    ];
}

/// What the model did not have, in any of a task's calls.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Degraded {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub trimmed_history: bool,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub unavailable_tool_servers: BTreeSet<String>,
}

impl Degraded {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// Which task a tool call became, and what that and all below it spent.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DelegationSummary {
    pub agent: String,
    /// Set for an Agent in the cluster.
    pub namespace: Option<String>,
    pub task_id: Option<String>,
    pub incurred: Spend,
}

/// The declared extensions among those that `A2A-Extensions` headers ask for.
pub fn activated<'a>(headers: impl Iterator<Item = &'a str>) -> Vec<&'static str> {
    let requested: Vec<&str> = headers
        .flat_map(|header| header.split(','))
        .map(str::trim)
        .collect();
    DECLARED
        .into_iter()
        .filter(|uri| requested.contains(uri))
        .collect()
}

pub fn ending_metadata(usage: &Usage, incurred: &Incurred, reason: Option<Reason>) -> Metadata {
    let mut metadata = Metadata::new();
    metadata.insert(USAGE.into(), usage_payload(usage));
    metadata.insert(BUDGET.into(), incurred_payload(incurred));
    if let Some(reason) = reason {
        metadata.insert(REASON.into(), json!(reason));
    }
    metadata
}

pub fn show_running(task: &mut Task, spent: &Spend) {
    if task.status.state == TaskState::Working && !spent.is_empty() {
        task.metadata.insert(RUNNING.into(), json!(spent));
    }
}

fn usage_payload(usage: &Usage) -> Value {
    let models = usage.models.iter().map(|row| {
        let mut payload = counts(&row.spend);
        payload["model"] = row.model.as_str().into();
        payload
    });
    let mut payload = counts(&usage.spend);
    payload["models"] = models.collect();
    payload
}

fn counts(spend: &Spend) -> Value {
    let tokens = &spend.tokens;
    let mut payload = json!({
        "inputTokens": tokens.input_tokens,
        "outputTokens": tokens.output_tokens,
        "reasoningTokens": tokens.reasoning_tokens,
        "cachedInputTokens": tokens.cached_input_tokens,
        "totalTokens": tokens.total_tokens,
    });
    if spend.unreported_calls > 0 {
        payload["unreportedCalls"] = spend.unreported_calls.into();
    }
    payload
}
