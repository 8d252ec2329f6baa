use std::{collections::BTreeMap, sync::Arc};

use jiff::{Timestamp, civil::Date};
use serde::{Deserialize, Serialize};

use super::ImageCard;
use crate::{
    accounting::{BudgetAccounts, Charge, DailySpend, PeriodCharges, Reopening, Spend, Totals},
    api::ReadyReason,
};

/// A pod's whole state. It holds totals and never increments, so a repeated or missed report cannot
/// miscount. A controller reads those of the releases before and after its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// The fingerprint of the bundle being served.
    pub bundle: String,
    pub problem: Option<Problem>,
    /// `None` while the store cannot be read.
    #[serde(flatten)]
    pub statement: Option<Statement>,
    /// What the least of model calls would reserve. A budget with less left is spent.
    pub smallest_call: Charge,
    /// The ids of the Budgets that it holds its calls to.
    #[serde(default)]
    pub budgets: Vec<String>,
    /// What the calls that wait for a larger share of a Budget would reserve.
    #[serde(default)]
    pub demand: Option<Demand>,
    /// A shared model's callers are under different Budgets, so it gives the same for each, by its id.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub demands: BTreeMap<String, Demand>,
    /// The fingerprint of a shared model's `Directory`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub directory: Option<String>,
    /// Whether a resumed task waits for a `Clearance`.
    #[serde(default)]
    pub awaits_clearance: bool,
    /// Left out if it is that of the stream's last report, as it may be large.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub discovery: Option<Arc<Discovery>>,
    /// Whether an image has lately made a model call for which no task could be found.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_unattributed_calls: bool,
    /// Whether the pod has stopped, so that this is its last word.
    #[serde(default)]
    pub is_final: bool,
}

/// What a pod has found out about its image and its ToolServers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Discovery {
    pub image_card: Option<ImageCard>,
    pub tool_servers: Vec<ToolListing>,
}

/// A ToolServer, as one pod sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ToolListing {
    pub name: String,
    pub generation: Option<i64>,
    pub problem: Option<Problem>,
    /// The first of them.
    pub tools: Vec<String>,
    pub tool_count: u64,
}

impl ToolListing {
    const NAMES_MAX: usize = 256;
    /// In all of a report's listings.
    const NAMES_BYTES_MAX: usize = 64 << 10;

    /// As many as there is room for in one of so many `listings`.
    pub fn first_names(names: impl IntoIterator<Item = impl Into<String>>, listings: usize) -> Vec<String> {
        let mut bytes = 0;
        let fits = |name: &String| {
            bytes += serde_json::json!(name).to_string().len();
            bytes <= Self::NAMES_BYTES_MAX / listings.max(1)
        };
        names
            .into_iter()
            .map(Into::into)
            .take(Self::NAMES_MAX)
            .take_while(fits)
            .collect()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    /// The call that is first in line.
    pub next: Charge,
    pub all: Charge,
}

impl Demand {
    /// With that of another queue.
    pub fn plus(self, other: Self) -> Self {
        Self {
            next: std::cmp::max_by_key(self.next, other.next, |next| next.tokens),
            all: self.all.plus(other.all),
        }
    }
}

/// A store's books at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Statement {
    pub store_id: String,
    pub opening: Opening,
    pub totals: Totals,
    pub charged: PeriodCharges,
    /// Rises with every change, also across a restore.
    #[serde(default)]
    pub revision: u64,
    #[serde(default, rename = "tabs")]
    pub budget_accounts: BudgetAccounts,
    /// The first of the rows that have changed since the reader last heard.
    #[serde(default)]
    pub daily: Vec<DailySpend>,
    #[serde(default)]
    pub has_more_daily: bool,
    /// Their running calls are not in the totals yet. Each running call of a shared model counts as one.
    #[serde(default)]
    pub working_tasks: u64,
    /// `None` on PostgreSQL.
    #[serde(default)]
    pub disk: Option<Disk>,
}

/// The room that a SQLite store takes, and has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    pub store_bytes: u64,
    /// On the file system, and inside the store's file.
    pub free_bytes: u64,
    /// Of the file system, which may hold far more than the claim.
    pub capacity_bytes: u64,
}

/// The store as the latest process to open it found it, by which a restored backup is known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    pub at: Timestamp,
    /// The opening before this one, as the store remembers it.
    pub previous: Timestamp,
    #[serde(default)]
    pub revision: Option<u64>,
    pub totals: Totals,
    pub charged: PeriodCharges,
    /// What each Budget had been charged, by its id.
    #[serde(default, rename = "tabs")]
    pub budget_accounts: BTreeMap<String, PeriodCharges>,
}

impl Opening {
    pub fn reopening(&self) -> Reopening {
        Reopening {
            at: self.at,
            revision: self.revision,
        }
    }
}

/// What one caller's tasks spent on one model in one day.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallerSpend {
    pub day: Date,
    pub model: String,
    pub caller: String,
    pub spend: Spend,
}

impl Report {
    /// Whether a refresh of the pod's mounts might mend its problem.
    pub fn lacks_a_file(&self) -> bool {
        self.problem
            .as_ref()
            .is_some_and(|problem| problem.kind.is_in_a_file())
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
    StoreUnavailable,
    /// A tool server or agent has not answered yet.
    Connecting,
    ToolServerUnavailable,
    ToolNotFound,
    AgentUnavailable,
    ImageCrashing,
    ImageNotListening,
    ImageNotA2A,
    ImageNotMCP,
}

impl ProblemKind {
    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem {
            kind: self,
            message: message.into(),
        }
    }

    pub fn is_in_a_file(self) -> bool {
        matches!(
            self,
            Self::SecretNotFound | Self::SecretKeyNotFound | Self::SecretInvalid | Self::BundleInvalid
        )
    }

    /// The reason of the condition that shows the problem.
    pub fn reason(self) -> ReadyReason {
        match self {
            Self::SecretNotFound => ReadyReason::SecretNotFound,
            Self::SecretKeyNotFound => ReadyReason::SecretKeyNotFound,
            Self::SecretInvalid => ReadyReason::SecretInvalid,
            Self::BundleInvalid => ReadyReason::BundleInvalid,
            Self::StoreUnavailable => ReadyReason::StoreUnavailable,
            Self::Connecting => ReadyReason::Progressing,
            Self::ToolServerUnavailable => ReadyReason::ToolServerUnavailable,
            Self::ToolNotFound => ReadyReason::ToolNotFound,
            Self::AgentUnavailable => ReadyReason::AgentUnavailable,
            Self::ImageCrashing => ReadyReason::ImageCrashing,
            Self::ImageNotListening => ReadyReason::ImageNotListening,
            Self::ImageNotA2A => ReadyReason::ImageNotA2A,
            Self::ImageNotMCP => ReadyReason::ImageNotMCP,
        }
    }
}
