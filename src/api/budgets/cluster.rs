use kube::{CustomResource, api::ObjectMeta};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AnyBudget, BudgetLimits, BudgetStatus, Selector, Spender};
use crate::accounting::BudgetKind;

/// Which namespaces are capped, and at what.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "cardinal.dev",
    version = "v1alpha1",
    kind = "ClusterBudget",
    status = "BudgetStatus",
    doc = "One daily or monthly cap over all Agents of the namespaces that it selects.",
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
pub struct ClusterBudgetSpec {
    /// The namespaces whose Agents to cap, by their labels. `{}` is every namespace.
    pub namespace_selector: Selector,
    #[serde(flatten)]
    pub limits: BudgetLimits,
}

impl AnyBudget for ClusterBudget {
    fn budget_kind(&self) -> BudgetKind {
        BudgetKind::ClusterBudget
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
        self.spec.namespace_selector.matches(spender.namespace_labels)
    }
}
