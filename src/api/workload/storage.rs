use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::{Duration, ObjectName, Quantity, SchemaName, SecretKeyRef, scalars::rule};

/// Where an agent keeps its tasks and its ledger.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rule(
    "has(self.ephemeral) ? !has(self.volume) && !has(self.postgres) : !has(self.volume) || !has(self.postgres) || (has(self.postgres.adoptVolume) && self.postgres.adoptVolume)",
    "set only one of volume, postgres and ephemeral",
)))]
pub struct Storage {
    /// SQLite on a volume claim named `cardinal-NAME`. The claim outlives the Agent, and an Agent
    /// of the same name adopts it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<Volume>,
    /// A schema of the agent's own in a PostgreSQL database. It allows several replicas, and updates
    /// with no gap.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub postgres: Option<Postgres>,
    /// SQLite in the pod. Tasks and conversations are lost with the pod; status keeps the totals
    /// that it had scraped. Write it as `ephemeral: {}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ephemeral: Option<Ephemeral>,
    /// How long a task is kept after it has ended, such as `720h`. Its turn then leaves its
    /// conversation too. Totals do not change. Without it, tasks are kept for ever.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retention: Option<Duration>,
}

/// The agent's volume claim.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    /// The size to claim. Defaults to `1Gi`. If the StorageClass allows, the claim doubles when it is 80% full.
    /// It never shrinks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<Quantity>,
    /// The size that the claim does not grow beyond by itself. By default only a quota limits it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_size: Option<Quantity>,
    /// The StorageClass to claim from. Defaults to the cluster's default. It cannot change once the
    /// claim exists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_class_name: Option<ObjectName>,
}

/// How an agent reaches its database.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Postgres {
    /// A Secret's key that holds a `postgresql://` URL.
    pub url_secret_ref: SecretKeyRef,
    /// A Secret's key that holds the server's certificate authorities, as PEM. With it, TLS is
    /// required and the certificate is checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_secret_ref: Option<SecretKeyRef>,
    /// The schema, which the URL's role must own or be able to create. Defaults to
    /// `cardinal_NAMESPACE_NAME`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<SchemaName>,
    /// Moves the tasks and books on the agent's volume into the schema, which must have no tasks yet.
    /// Remove it afterwards, as it allows only one replica.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adopt_volume: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ephemeral {}
