//! How a pod runs, what it stores on, and the image of a team's that runs in it.

mod container;
mod storage;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Affinity, Toleration};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{container::*, storage::*};
use super::{
    BoundedInt, Duration, LabelValue, ObjectName, Quantity, SecretKey, ServiceName, ShortString,
    scalars::{rule, unique},
};

/// How an agent's pod runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    /// The name of the Deployment, Service and ServiceAccount. Defaults to the Agent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<ServiceName>,
    /// How many pods serve. Defaults to 1; 0 stops them, and more need `storage.postgres`. Leave it out
    /// of Git if an autoscaler sets it. It takes no quotes, as `/scale` reads it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<u64>", range(max = 1000), extend("default" = 1))]
    pub replicas: Option<BoundedInt<0, 1000>>,
    /// The Cardinal image to run. Defaults to the controller's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<ShortString>,
    /// Secrets for pulling the image. Defaults to the names that the chart was given.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), extend("x-kubernetes-validations" = unique("name")))]
    pub image_pull_secrets: Vec<SecretRef>,
    /// The resources of Cardinal's container. What is left out defaults to requests of 10m CPU and 32Mi, and a limit of 512Mi,
    /// as far as the namespace's LimitRanges allow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    /// Certificate authorities that the agent trusts beside the public ones: for a proxy that inspects TLS, an OIDC
    /// issuer, or any server that has no `caSecretRef`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<CaBundle>,
    /// Environment variables for Cardinal's container, such as `HTTPS_PROXY` and `NO_PROXY`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), extend("x-kubernetes-validations" = unique("name")))]
    pub env: Vec<EnvVar>,
    /// Labels for the Deployment and its pods. The Agent's own labels are not passed on.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, LabelValue>,
    /// Annotations for the Deployment and its pods.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    /// An existing ServiceAccount to run as, in place of one made for the agent. Whoever may mint
    /// its tokens administers the agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_account_name: Option<ObjectName>,
    /// Annotations for the ServiceAccount that is made for the agent, such as a cloud's role.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub service_account_annotations: BTreeMap<String, String>,
    /// The user, group and volume group of the pod. Defaults to 65532, or on OpenShift to what that assigns.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_as_user: Option<BoundedInt<1, 2_147_483_647>>,
    /// Labels that the pod's node must have.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, LabelValue>,
    /// Taints that the pod tolerates.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// The pod's affinity, as in a pod's spec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Affinity>,
    /// The pod's PriorityClass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<ObjectName>,
    /// The pod's RuntimeClass, such as a sandbox for a `container`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime_class_name: Option<ObjectName>,
    /// How long a stopping pod lets running calls and tools finish before it hands their tasks over. Defaults to `25s`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drain_timeout: Option<Duration>,
    /// How long a rollout may make no progress before the Agent is Stalled. Defaults to `5m`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress_deadline: Option<Duration>,
}

/// PEM certificates in a ConfigMap or a Secret of the same namespace. The pod waits until that exists.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rule("has(self.configMap) != has(self.secret)", "set exactly one of configMap and secret")))]
#[serde(rename_all = "camelCase")]
pub struct CaBundle {
    /// The ConfigMap's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config_map: Option<ObjectName>,
    /// The Secret's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<ObjectName>,
    /// The key in its data.
    pub key: SecretKey,
}

/// A Secret in the same namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretRef {
    /// The Secret's name.
    pub name: ObjectName,
}

/// A container's compute resources.
#[derive(Default, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    /// What the scheduler sets aside, such as `cpu: 100m`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, Quantity>,
    /// The most that the container may use, such as `memory: 1Gi`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub limits: BTreeMap<String, Quantity>,
}

impl Resources {
    /// Fills in what is left out, key by key. A default gives way where it would put a request above its limit.
    pub fn or(&self, defaults: &Self) -> Self {
        let mut merged = self.clone();
        for (name, request) in &defaults.requests {
            let lower = self
                .limits
                .get(name)
                .filter(|limit| limit.amount() < request.amount());
            merged
                .requests
                .entry(name.clone())
                .or_insert(lower.unwrap_or(request).clone());
        }
        for (name, limit) in &defaults.limits {
            let higher = self
                .requests
                .get(name)
                .filter(|request| request.amount() > limit.amount());
            merged
                .limits
                .entry(name.clone())
                .or_insert(higher.unwrap_or(limit).clone());
        }
        merged
    }
}

/// An environment variable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EnvVar {
    /// The variable's name.
    #[schemars(length(max = 128), pattern("^[A-Za-z_][A-Za-z0-9_]*$"))]
    pub name: String,
    /// The variable's value.
    pub value: String,
}
