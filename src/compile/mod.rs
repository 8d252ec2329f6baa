//! Resources to card, bundle and Kubernetes objects. Nothing here does I/O.

mod base_url;
mod bundle;
mod card;
mod container;
mod defaults;
mod import;
mod manifests;
mod objects;
mod price_tables;
mod prompt;
mod references;
mod sharing;
mod signing;
#[cfg(test)]
mod tests;
mod workload;

use std::collections::BTreeMap;

pub use bundle::{Compiled, bundle, keep_standby};
pub use card::card_at;
pub use container::{
    PYTHON_HOOK, PYTHON_HOOK_FILE, agent_variables, hosted_tools, tool_server_faults, tool_variables,
    tools_stand_in,
};
pub use defaults::AgentDefaults;
pub use import::{ImportSettings, Imported, Weight, import};
pub use manifests::{
    ManifestError, Manifests,
    documents::{Outline, read_objects},
    validate::json_schema,
};
pub use objects::{
    FINGERPRINT_ANNOTATION, IMAGE_ANNOTATION, ObjectKind, OwnedObject, Transition, bundle_name, claim_name,
    owned_objects, selector, serving_port, tool_server_objects,
};
pub use price_tables::{PriceQuery, Quote, quote};
pub use prompt::{Fragments, has_idle_include};
pub use references::{Broken, Catalog, Mending};
pub use sharing::{base_url_at, outage};
pub use signing::CardKey;

use crate::{
    accounting::Pricing,
    api::Agent,
    bundle::{PORT, Telemetry, service_account_subject},
};

pub const AGENT_LABEL: &str = "cardinal.dev/agent";
pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
pub const MANAGER: &str = "cardinal";
/// Before the name of an Agent's claim, and of its ConfigMap.
const OWN_PREFIX: &str = "cardinal-";

/// What an installation of the chart decides for all of its agents.
#[derive(Clone, Debug, Default)]
pub struct Installation {
    pub image: String,
    pub image_pull_policy: String,
    /// As OpenShift does, which refuses a pod that names its own.
    pub cluster_assigns_users: bool,
    pub image_pull_secrets: Vec<String>,
    pub controller_namespace: String,
    pub controller_service_account: String,
    /// By model name, for ModelConfigs that have no prices of their own.
    pub prices: BTreeMap<String, Pricing>,
    pub card_key: Option<CardKey>,
    pub agent_defaults: AgentDefaults,
    pub telemetry: Telemetry,
    /// For checking manifests as the chart's admission policy would.
    pub has_shared_models_only: bool,
    /// Where the chart's NetworkPolicies say who may reach agents.
    pub policed_namespaces: Vec<String>,
}

impl Installation {
    pub fn controller_subject(&self) -> String {
        service_account_subject(&self.controller_namespace, &self.controller_service_account)
    }
}

pub fn service_url(agent: &Agent) -> String {
    format!(
        "http://{}.{}.svc:{PORT}",
        agent.workload_name(),
        agent.namespace_name()
    )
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

/// `None` for an empty list or map, which the API server would not keep.
fn unless_empty<C>(collection: C) -> Option<C>
where
    for<'a> &'a C: IntoIterator,
{
    let is_empty = (&collection).into_iter().next().is_none();
    (!is_empty).then_some(collection)
}
