use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Day, LongString, NamespaceName, ShortString, scalars::rule};
use crate::accounting::Pricing;

/// Which spend to price again, and at what.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "cardinal.dev",
    version = "v1alpha1",
    kind = "PriceCorrection",
    status = "PriceCorrectionStatus",
    doc = "Prices some days of one model's spend again, from its tokens. Deleting it undoes that.",
    printcolumn(
        name = "Status",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].reason"
    ),
    printcolumn(name = "Model", type_ = "string", json_path = ".spec.model"),
    printcolumn(name = "From", type_ = "string", json_path = ".spec.from"),
    printcolumn(name = "To", type_ = "string", json_path = ".spec.to"),
    printcolumn(name = "Original", type_ = "string", json_path = ".status.original"),
    printcolumn(name = "Corrected", type_ = "string", json_path = ".status.corrected"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
// The tilde sorts after the time that a day may have.
#[schemars(extend("x-kubernetes-validations" = rule("self.from <= self.to + '~'", "from must not be after to")))]
pub struct PriceCorrectionSpec {
    /// The model, as its ModelConfig or `cardinal usage --by model` names it. `cluster/NAME` is that shared model alone.
    pub model: ShortString,
    /// Only this namespace's spend. Without it, every namespace's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<NamespaceName>,
    /// The first UTC day, as `2027-01-15`.
    pub from: Day,
    /// The last UTC day, which is included.
    pub to: Day,
    /// What the model really cost on those days.
    pub pricing: Pricing,
    /// Why, for whoever reads the books later.
    pub reason: LongString,
}

/// What the correction has changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PriceCorrectionStatus {
    /// The generation that the conditions describe; -1 until the controller has seen the PriceCorrection.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Ready` is true once the controller has been through the usage records with this generation's prices. One that it
    /// could not write is logged, and tried again. The reason is `Applied`, or `SelectsNothing`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// What the spend cost before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub original: Option<String>,
    /// What it costs now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub corrected: Option<String>,
}
