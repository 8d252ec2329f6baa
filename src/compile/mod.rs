//! Resources to card, bundle and Kubernetes objects. Nothing here does I/O.

mod bundle;
mod card;
mod children;
mod defaults;
mod documents;
mod import;
mod manifests;
mod pod;
mod prompt;
mod references;
mod signing;
mod validate;
mod workload;

use std::collections::BTreeMap;

pub use bundle::{Compiled, bundle, keep_standby};
pub use card::card_at;
pub use children::{Child, ChildKind, Transition, bundle_name, children, claim_name, selector};
pub use defaults::AgentDefaults;
pub use documents::{Outline, objects};
pub use import::{ImportSettings, Imported, Weight, import};
pub use manifests::{ManifestError, Manifests};
pub use prompt::{Fragments, has_idle_include};
pub use references::{Broken, Catalog};
pub use signing::CardKey;
pub use validate::json_schema;

use crate::{
    accounting::Pricing,
    api::Agent,
    bundle::{PORT, Telemetry, service_account_subject},
};

pub const AGENT_LABEL: &str = "cardinal.dev/agent";
pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
pub const MANAGER: &str = "cardinal";

/// What an installation of the chart decides for all of its agents.
#[derive(Clone, Debug, Default)]
pub struct Installation {
    pub image: String,
    pub image_pull_policy: String,
    pub image_pull_secrets: Vec<String>,
    pub controller_namespace: String,
    pub controller_service_account: String,
    /// By model name, for ModelConfigs that have no prices of their own.
    pub prices: BTreeMap<String, Pricing>,
    pub card_key: Option<CardKey>,
    pub agent_defaults: AgentDefaults,
    pub telemetry: Telemetry,
}

impl Installation {
    pub fn controller_subject(&self) -> String {
        service_account_subject(&self.controller_namespace, &self.controller_service_account)
    }
}

pub fn service_url(agent: &Agent) -> String {
    format!("http://{}.{}.svc:{PORT}", agent.workload_name(), agent.namespace_name())
}

/// Removes the fields that are null, at any depth.
fn drop_nulls(value: &mut serde_json::Value) {
    match value {
        serde_json::Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        serde_json::Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Null for an empty list or map, which the API server would not keep.
fn unless_empty(collection: impl serde::Serialize) -> serde_json::Value {
    match serde_json::json!(collection) {
        serde_json::Value::Array(items) if items.is_empty() => serde_json::Value::Null,
        serde_json::Value::Object(fields) if fields.is_empty() => serde_json::Value::Null,
        other => other,
    }
}
