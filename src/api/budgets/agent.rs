use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    accounting::{Amount, Cap, PeriodCaps, PeriodCharges},
    api::{BoundedInt, Duration},
};

type TokenCount = BoundedInt<0, 999_999_999_999_999>;

/// Limits on what an agent spends. The tightest of these and the caller's own budget applies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AgentBudget {
    /// Limits on each task.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("minProperties" = 1))]
    pub per_task: Option<TaskLimits>,
    /// Limits on the agent's own calls in a UTC day.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("minProperties" = 1))]
    pub per_day: Option<Limits>,
    /// Limits on the agent's own calls in a UTC month.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("minProperties" = 1))]
    pub per_month: Option<Limits>,
}

/// Limits on tokens and cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Limits {
    /// The most tokens, input and output together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<TokenCount>,
    /// The most cost, in the currency of the ModelConfig's `pricing`, which it requires.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<Amount>,
}

/// Limits on a task. Tokens and cost cover its whole life and all that it delegates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TaskLimits {
    #[serde(flatten)]
    pub spend: Limits,
    /// The most model calls of the task's own. Defaults to 50.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_calls: Option<BoundedInt<1, 10_000>>,
    /// The longest that the task may run, not counting pauses. Defaults to `15m`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
}

impl Limits {
    fn cap(self) -> Cap {
        Cap {
            tokens: self.tokens.map(|tokens| tokens.0),
            cost: self.cost,
        }
    }
}

impl AgentBudget {
    pub fn task_cap(&self) -> Cap {
        self.per_task.unwrap_or_default().spend.cap()
    }

    pub fn model_calls(&self) -> u64 {
        self.per_task
            .and_then(|limits| limits.model_calls)
            .map_or(50, |calls| calls.0)
    }

    pub fn timeout(&self) -> Duration {
        self.per_task
            .and_then(|limits| limits.timeout)
            .unwrap_or(Duration::seconds(15 * 60))
    }

    pub fn period_caps(&self, elsewhere: PeriodCharges) -> PeriodCaps {
        PeriodCaps {
            per_day: self.per_day.unwrap_or_default().cap(),
            per_month: self.per_month.unwrap_or_default().cap(),
            elsewhere,
        }
    }

    pub fn has_period_cap(&self) -> bool {
        self.period_caps(PeriodCharges::default()) != PeriodCaps::default()
    }

    pub fn limits_cost(&self) -> bool {
        let per_task = self.per_task.map(|limits| limits.spend);
        [per_task, self.per_day, self.per_month]
            .iter()
            .flatten()
            .any(|limits| limits.cost.is_some())
    }
}

/// What is left of the agent's budgets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BudgetLeft {
    /// What is left of the current UTC day.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per_day: Option<Remainder>,
    /// What is left of the current UTC month.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per_month: Option<Remainder>,
}

/// What is left of a period, after its ended calls. Unreported calls count by their estimate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Remainder {
    /// The tokens left, if they are limited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_left: Option<u64>,
    /// The cost left, if it is limited.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub cost_left: Option<Amount>,
}
