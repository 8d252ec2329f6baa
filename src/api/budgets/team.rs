use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, api::ObjectMeta};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Limits;
use crate::{
    accounting::{Amount, BudgetKind, CapPeriod, Period, PeriodCharges, TeamBudget, Unit},
    api::{LabelValue, ShortString, scalars::rule},
};

/// Which Agents are capped, and at what.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "cardinal.dev",
    version = "v1alpha1",
    kind = "Budget",
    namespaced,
    status = "BudgetStatus",
    category = "cardinal",
    doc = "One daily or monthly cap over the Agents that it selects.",
    printcolumn(name = "Status", type_ = "string", json_path = ".status.summary.state"),
    printcolumn(name = "Agents", type_ = "integer", json_path = ".status.summary.agents"),
    printcolumn(name = "Cap", type_ = "string", json_path = ".status.summary.cap"),
    printcolumn(name = "Used", type_ = "string", json_path = ".status.summary.used"),
    printcolumn(name = "Resets", type_ = "string", json_path = ".status.summary.resets"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message",
        priority = 1
    )
)]
#[schemars(extend("x-kubernetes-validations" = BudgetLimits::rule()))]
#[serde(rename_all = "camelCase")]
pub struct BudgetSpec {
    /// The Agents of this namespace to cap, by their labels. Without it, all of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<Selector>,
    #[serde(flatten)]
    pub limits: BudgetLimits,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BudgetLimits {
    /// The cap on all their calls in a UTC day.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("minProperties" = 1))]
    pub per_day: Option<Limits>,
    /// The cap on all their calls in a UTC month.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("minProperties" = 1))]
    pub per_month: Option<Limits>,
    /// The ISO 4217 code that `cost` is in. An Agent with no prices in it cannot spend.
    #[serde(default = "crate::accounting::us_dollars")]
    #[schemars(pattern(r"^[A-Z]{3}$"), extend("example" = "USD"))]
    pub currency: String,
}

impl BudgetLimits {
    pub(super) fn rule() -> serde_json::Value {
        rule(
            "has(self.perDay) || has(self.perMonth)",
            "set perDay or perMonth, with tokens or cost",
        )
    }

    pub fn caps(&self) -> Vec<(Period, Unit, Amount)> {
        let mut caps = Vec::new();
        for (period, limits) in [(Period::PerDay, self.per_day), (Period::PerMonth, self.per_month)] {
            let Limits { tokens, cost } = limits.unwrap_or_default();
            caps.extend(tokens.map(|tokens| (period, Unit::Tokens, Amount::scaled(tokens.0, 0))));
            caps.extend(cost.map(|cost| (period, Unit::Cost, cost)));
        }
        caps
    }

    /// Set if it caps cost.
    pub fn capped_currency(&self) -> Option<&str> {
        let mut periods = self.per_day.iter().chain(&self.per_month);
        periods
            .any(|limits| limits.cost.is_some())
            .then_some(&self.currency)
    }
}

pub type Labels = BTreeMap<String, String>;

/// An Agent as it is, or as it was when it spent.
#[derive(Clone, Copy)]
pub struct Spender<'a> {
    pub namespace: &'a str,
    pub namespace_labels: &'a Labels,
    pub labels: &'a Labels,
}

/// A Budget or a ClusterBudget. They differ only in what they select.
pub trait AnyBudget: Sync {
    fn budget_kind(&self) -> BudgetKind;
    fn metadata(&self) -> &ObjectMeta;
    fn limits(&self) -> &BudgetLimits;
    fn status(&self) -> Option<&BudgetStatus>;
    fn selects(&self, spender: Spender) -> bool;

    /// What stores and records know it by. One that is made again has another.
    fn id(&self) -> &str {
        let metadata = self.metadata();
        metadata
            .uid
            .as_deref()
            .or(metadata.name.as_deref())
            .unwrap_or_default()
    }

    fn for_agents(&self) -> TeamBudget {
        TeamBudget {
            id: self.id().into(),
            kind: self.budget_kind(),
            name: self.metadata().name.clone().unwrap_or_default(),
            currency: self.limits().capped_currency().map(String::from),
            caps: self.limits().caps(),
        }
    }
}

impl AnyBudget for Budget {
    fn budget_kind(&self) -> BudgetKind {
        BudgetKind::Budget
    }

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn limits(&self) -> &BudgetLimits {
        &self.spec.limits
    }

    fn status(&self) -> Option<&BudgetStatus> {
        self.status.as_ref()
    }

    fn selects(&self, spender: Spender) -> bool {
        self.metadata.namespace.as_deref() == Some(spender.namespace)
            && self
                .spec
                .selector
                .as_ref()
                .is_none_or(|selector| selector.matches(spender.labels))
    }
}

/// A label selector, as elsewhere in Kubernetes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Selector {
    /// Labels that it must have, with these values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub match_labels: BTreeMap<String, LabelValue>,
    /// Requirements that its labels must all meet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub match_expressions: Vec<Requirement>,
}

/// A requirement on one label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rule(
    "(self.operator == 'In' || self.operator == 'NotIn') == (has(self.values) && size(self.values) > 0)",
    "In and NotIn need values, and the other operators take none",
)))]
pub struct Requirement {
    /// The label's key.
    pub key: ShortString,
    /// `In`, `NotIn`, `Exists` or `DoesNotExist`.
    pub operator: Operator,
    /// The values for `In` and `NotIn`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub values: Vec<LabelValue>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        let meets = |Requirement {
                         key,
                         operator,
                         values,
                     }: &Requirement| {
            let value = labels.get(&key.0);
            let is_listed = values.iter().any(|listed| Some(&listed.0) == value);
            match operator {
                Operator::In => is_listed,
                Operator::NotIn => !is_listed,
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        };
        self.match_labels
            .iter()
            .all(|(key, value)| labels.get(key) == Some(&value.0))
            && self.match_expressions.iter().all(meets)
    }
}

/// How much of the cap is used, and who may spend the rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BudgetStatus {
    /// The generation that the conditions describe; -1 until the controller has seen the Budget.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The UID of the Budget that the accounts are of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// `Ready` is true when every selected Agent is held to the cap and can spend. `SelectsNothing`,
    /// `BudgetExhausted` and `PricesRaised` leave it true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The values that `kubectl get budgets` prints, for the cap that is fullest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<BudgetSummary>,
    /// Each cap, in its current period.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub caps: Vec<CapStatus>,
    /// What Agents with matching labels spent before the Budget applied to them.
    #[serde(default, skip_serializing_if = "PeriodCharges::is_empty")]
    pub carried: PeriodCharges,
    /// What was charged in stores that are gone, or lost to a restored backup.
    #[serde(default, skip_serializing_if = "PeriodCharges::is_empty")]
    pub retired: PeriodCharges,
    /// What PriceCorrections add to all of those charges.
    #[serde(default, skip_serializing_if = "PeriodCharges::is_empty")]
    pub debited: PeriodCharges,
    /// What PriceCorrections take off them.
    #[serde(default, skip_serializing_if = "PeriodCharges::is_empty")]
    pub credited: PeriodCharges,
    /// What each store has been charged and granted. The controller's own record.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub accounts: Vec<Account>,
}

/// A Budget at a glance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BudgetSummary {
    /// `Exhausted`, or the reason of the `Ready` condition.
    pub state: String,
    /// How many Agents it selects.
    pub agents: u64,
    /// The cap, with its unit and period.
    pub cap: String,
    /// What is used, and its share of the cap.
    pub used: String,
    /// When the period ends.
    pub resets: String,
}

/// One cap in its current period. Amounts are decimals, of tokens or of the Budget's currency.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CapStatus {
    #[serde(flatten)]
    pub cap_period: CapPeriod,
    /// The cap.
    #[schemars(with = "String")]
    pub cap: Amount,
    /// What ended calls were charged. One that never reported its usage counts by its estimate.
    #[schemars(with = "String")]
    pub used: Amount,
    /// What was granted to agents that cannot be reached, and so cannot be granted again.
    #[schemars(with = "String")]
    pub unconfirmed: Amount,
    /// Whether too little is left for any call.
    pub exhausted: bool,
}

/// One store's account with the Budget.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Account {
    /// The Agent's name. A ClusterBudget has it as `namespace/name`.
    pub agent: String,
    /// The store's id.
    pub store: String,
    /// What it has been charged.
    #[serde(default, skip_serializing_if = "PeriodCharges::is_empty")]
    pub charged: PeriodCharges,
    /// The store's revision when that last changed.
    pub revision: u64,
    /// Whether the store has ended with its pod.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_ended: bool,
    /// The version of its latest grant.
    pub version: u64,
    /// That grant.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "stakes")]
    pub allocations: Vec<Allocation>,
}

/// A store's share of one cap.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Allocation {
    #[serde(flatten)]
    pub cap_period: CapPeriod,
    /// The most that the latest grant lets it spend in all.
    #[schemars(with = "String")]
    pub limit: Amount,
    /// The most that it may come to have spent, under any grant that could be in force.
    #[schemars(with = "String")]
    pub out: Amount,
    /// Whether it has been told that there is no more.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_last: bool,
}
