//! Which namespaces a controller looks after.

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, Resource, api::DynamicObject, core::ApiResource};

#[derive(Clone, Debug)]
pub enum Scope {
    Namespace(String),
    ClusterExcept(Vec<String>),
}

impl Scope {
    /// Only then can the controller see what is in no namespace.
    pub(in crate::controller) fn is_cluster_wide(&self) -> bool {
        matches!(self, Self::ClusterExcept(_))
    }

    pub(in crate::controller) fn includes(&self, namespace: &str) -> bool {
        match self {
            Self::Namespace(own) => own == namespace,
            Self::ClusterExcept(ignored) => ignored.iter().all(|name| name != namespace),
        }
    }

    pub(in crate::controller) fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(
        &self,
        client: &Client,
    ) -> Api<K> {
        match self {
            Self::Namespace(name) => Api::namespaced(client.clone(), name),
            Self::ClusterExcept(_) => Api::all(client.clone()),
        }
    }

    pub(in crate::controller) fn dynamic_api(
        &self,
        client: &Client,
        kind: &ApiResource,
    ) -> Api<DynamicObject> {
        match self {
            Self::Namespace(name) => Api::namespaced_with(client.clone(), name, kind),
            Self::ClusterExcept(_) => Api::all_with(client.clone(), kind),
        }
    }

    /// The field selector that goes with those.
    pub(in crate::controller) fn fields(&self) -> Option<String> {
        let Self::ClusterExcept(ignored) = self else {
            return None;
        };
        let terms: Vec<_> = ignored
            .iter()
            .map(|name| format!("metadata.namespace!={name}"))
            .collect();
        (!terms.is_empty()).then(|| terms.join(","))
    }
}

/// A Role cannot read a Namespace, but nothing can be made in one that is being deleted.
pub async fn is_being_deleted(client: &Client, namespace: &str) -> bool {
    let probe = ConfigMap {
        metadata: ObjectMeta {
            generate_name: Some("cardinal-".into()),
            ..Default::default()
        },
        ..Default::default()
    };
    let dry_run = PostParams {
        dry_run: true,
        ..Default::default()
    };
    let outcome = Api::namespaced(client.clone(), namespace)
        .create(&dry_run, &probe)
        .await;
    matches!(outcome, Err(kube::Error::Api(status)) if status.message.contains("is being terminated"))
}
