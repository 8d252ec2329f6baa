//! Spend by day and model, under the labels and Budgets that applied when it was spent.

use std::collections::BTreeMap;

use jiff::{Timestamp, civil::Date};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Reopening, Spend};

/// Whose spend a call is.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Attribution {
    /// The Agent's labels. Those under `sku.cardinal.dev/` are not its own: they name the provider, the ModelConfig, its model
    /// and the size of the calls' input.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// The ids of the Budgets that were charged.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub budgets: Vec<String>,
}

impl Attribution {
    pub fn is_charged_to(&self, budget_id: &str) -> bool {
        self.budgets.iter().any(|id| id == budget_id)
    }

    pub fn is_empty(&self) -> bool {
        self.labels.is_empty() && self.budgets.is_empty()
    }
}

/// A store's running total for one day, model and attribution.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DailySpend {
    pub day: Date,
    pub model: String,
    pub attribution: Attribution,
    pub spend: Spend,
    /// The opening of the store during which the row last changed, and what it held before that.
    pub opened_at: Timestamp,
    pub at_opening: Spend,
    #[serde(default)]
    pub revision_at_opening: u64,
    /// The store's revision at the row's last change.
    pub revision: u64,
}

impl DailySpend {
    pub fn reopening(&self) -> Reopening {
        Reopening {
            at: self.opened_at,
            revision: Some(self.revision_at_opening),
        }
    }
}
