//! Resources to card, bundle and Kubernetes objects. Nothing here does I/O.

mod card;
mod children;
mod manifests;
mod pod;
mod validate;

use std::collections::BTreeSet;

pub use card::card;
pub use children::{Child, ChildKind, bundle_name, children, claim_name, selector};
use kube::ResourceExt;
pub use manifests::{ManifestError, Manifests};

use crate::{
    api::{Access, Agent, ModelConfigSpec, NamespaceName},
    bundle::{Bundle, PORT, service_account_subject},
};

pub const AGENT_LABEL: &str = "cardinal.dev/agent";
pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
pub const MANAGER: &str = "cardinal";

/// What an installation of the chart decides for all of its agents.
#[derive(Clone, Debug)]
pub struct Installation {
    pub image: String,
    pub image_pull_policy: String,
    pub image_pull_secrets: Vec<String>,
    pub controller_namespace: String,
    pub controller_service_account: String,
}

impl Installation {
    pub fn controller_subject(&self) -> String {
        service_account_subject(&self.controller_namespace, &self.controller_service_account)
    }
}

pub fn service_url(agent: &Agent) -> String {
    format!("http://{}.{}.svc:{PORT}", agent.workload_name(), agent.namespace_name())
}

/// `controller` is the token subject that may read the agent's totals.
pub fn bundle(agent: &Agent, model: &ModelConfigSpec, controller: String) -> Bundle {
    let namespace = agent.namespace_name();
    let own_namespace = || Access { namespaces: vec![NamespaceName(namespace.into())], ..Access::default() };
    Bundle {
        namespace: namespace.into(),
        name: agent.name_any(),
        card: card(agent),
        system_message: agent.spec.system_message.clone(),
        model: model.clone(),
        standby_model: None,
        standby_secrets: BTreeSet::new(),
        access: agent.spec.access.clone().unwrap_or_else(own_namespace),
        admin: service_account_subject(namespace, &agent.service_account_name()),
        controller,
        suspend: agent.spec.suspend,
    }
}

/// Naming another Secret replaces the pod. If the name is wrong, the new pod needs the last good
/// model to go on serving. `has_loaded` says whether a pod has found all of `last`'s Secrets.
pub fn keep_standby(bundle: &mut Bundle, last: &Bundle, has_loaded: bool) {
    let secrets = |model: &ModelConfigSpec| {
        model.secret_refs().map(|secret| secret.name.clone()).collect::<BTreeSet<_>>()
    };
    let standby = last.standby_model.as_ref().filter(|_| !has_loaded);
    let wanted = secrets(&bundle.model);
    if wanted == secrets(&last.model) {
        bundle.standby_model = standby.cloned();
        bundle.standby_secrets.clone_from(&last.standby_secrets);
    } else {
        let good = standby.unwrap_or(&last.model);
        bundle.standby_secrets = &secrets(good) - &wanted;
        bundle.standby_model = Some(good.clone());
    }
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
