//! What a task remembers between steps, besides its messages and calls. It is stored, so it must
//! stay readable by later releases.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::round::ToolRound;
use crate::{
    a2a::{
        Message,
        extensions::{Degraded, DelegationSummary},
    },
    accounting::{Cap, Incurred},
    metering::Unattributed,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct TurnState {
    /// The tool calls of the model's last reply, until they all have results.
    pub round: ToolRound,
    /// The children of earlier rounds.
    pub delegated: Incurred,
    /// The caller's budget, as a cap on the task's whole life.
    pub allowance: Cap,
    pub deadline: Option<Timestamp>,
    /// Time spent running in earlier turns.
    pub running_ms: u64,
    pub depth: u64,
    pub on_behalf_of: Option<String>,
    /// The `traceparent` of the latest turn.
    pub trace: Option<String>,
    /// The least that the next call's input will be.
    pub next_input_tokens: u64,
    /// How many of the task's calls are booked. After a rollback, nothing else keeps them from being booked again.
    pub booked_calls: usize,
    /// How many of its messages the stored Task shows.
    pub shown_messages: usize,
    #[serde(skip_serializing_if = "Degraded::is_empty")]
    pub degraded: Degraded,
    /// What its children became, by their calls' ids.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub delegations: BTreeMap<String, DelegationSummary>,
    /// What a container calls the task, while that is paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_task: Option<ImageTask>,
    #[serde(skip_serializing_if = "Unattributed::is_empty")]
    pub unattributed: Unattributed,
    /// The status message with which a container paused or completed the task.
    #[serde(skip)]
    pub last_words: Option<Message>,
    /// The HTTP status with which the provider refused the last call.
    #[serde(skip)]
    pub provider_status: Option<u16>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ImageTask {
    pub id: String,
    pub context_id: String,
}

impl TurnState {
    /// Whether the request set anything that the stored Task does not hold.
    pub fn has_terms(&self) -> bool {
        self.allowance != Cap::default()
            || self.deadline.is_some()
            || self.depth > 0
            || self.on_behalf_of.is_some()
            || self.trace.is_some()
    }

    /// What all of the task's children have incurred.
    pub fn children(&self) -> Incurred {
        let mut sum = self.delegated.clone();
        self.round.children().for_each(|child| sum.add(&child.incurred));
        sum
    }
}
