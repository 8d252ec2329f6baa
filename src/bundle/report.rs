use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::accounting::{Charge, Meters, Totals};

/// A pod's whole state. It holds totals and never increments, so a repeated or missed report cannot
/// miscount.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// The fingerprint of the bundle being served.
    pub bundle: String,
    pub problem: Option<Problem>,
    pub store_id: String,
    pub opening: Opening,
    pub totals: Totals,
    pub charged: Meters,
    /// What the least of model calls would reserve. A budget with less left is spent.
    pub smallest_call: Charge,
}

/// The store as this process found it. Less than was seen before means that it is a restored backup.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    pub at: Timestamp,
    /// The opening before this one, as the store remembers it.
    pub previous: Timestamp,
    /// With the calls of the tasks that were running.
    pub totals: Totals,
    pub charged: Meters,
}

impl Report {
    /// Whether a refresh of the pod's mounts might mend its problem.
    pub fn lacks_a_file(&self) -> bool {
        self.problem.as_ref().is_some_and(|problem| problem.kind.is_in_a_file())
    }
}

/// Why a runtime cannot use all of its bundle. It never holds a Secret's value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub kind: ProblemKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProblemKind {
    SecretNotFound,
    SecretKeyNotFound,
    SecretInvalid,
    BundleInvalid,
    /// A tool server or agent has not answered yet.
    Connecting,
    ToolServerUnavailable,
    ToolNotFound,
    AgentUnavailable,
}

impl ProblemKind {
    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem { kind: self, message: message.into() }
    }

    pub fn is_in_a_file(self) -> bool {
        matches!(
            self,
            Self::SecretNotFound | Self::SecretKeyNotFound | Self::SecretInvalid | Self::BundleInvalid
        )
    }

    /// The reason of the condition that shows the problem.
    pub fn reason(self) -> &'static str {
        match self {
            Self::SecretNotFound => "SecretNotFound",
            Self::SecretKeyNotFound => "SecretKeyNotFound",
            Self::SecretInvalid => "SecretInvalid",
            Self::BundleInvalid => "BundleInvalid",
            Self::Connecting => "Progressing",
            Self::ToolServerUnavailable => "ToolServerUnavailable",
            Self::ToolNotFound => "ToolNotFound",
            Self::AgentUnavailable => "AgentUnavailable",
        }
    }
}
