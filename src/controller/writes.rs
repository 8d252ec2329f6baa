//! The requests that make, change and delete a child.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions},
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::compile::{Child, ChildKind, MANAGER};

pub(super) struct Objects(Api<DynamicObject>);

impl Objects {
    pub fn of(client: &Client, namespace: &str, kind: ChildKind) -> Self {
        Self(Api::namespaced_with(client.clone(), namespace, &kind.resource()))
    }

    pub async fn get(&self, name: &str) -> kube::Result<Option<DynamicObject>> {
        self.0.get_opt(name).await
    }

    /// Unlike an apply, this fails if the name is taken, and costs the API server a third less.
    pub async fn create(&self, child: &Child) -> kube::Result<DynamicObject> {
        let object = DynamicObject::deserialize(&child.object).map_err(kube::Error::SerdeError)?;
        self.0.create(&PostParams { field_manager: Some(MANAGER.into()), dry_run: false }, &object).await
    }

    pub async fn change(&self, live: &DynamicObject, child: &Child) -> kube::Result<DynamicObject> {
        self.count_creation_as_applied(&child.name).await?;
        let mut object = child.object.clone();
        // Force applies only to the very object whose ownership was checked.
        object["metadata"]["uid"] = json!(live.uid());
        self.0.patch(&child.name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(object)).await
    }

    /// An apply removes only the fields that an apply has set. kubectl hands fields over in the same way.
    async fn count_creation_as_applied(&self, name: &str) -> kube::Result<()> {
        let metadata = self.0.get_metadata(name).await?;
        let Some(steps) = handover(metadata.managed_fields()) else { return Ok(()) };
        let patch = Patch::<()>::Json(serde_json::from_value(steps).map_err(kube::Error::SerdeError)?);
        self.0.patch_metadata(name, &PatchParams::default(), &patch).await.map(drop)
    }

    /// Deletes this very object, and no namesake that has taken its place.
    pub async fn delete(&self, live: &DynamicObject) -> kube::Result<()> {
        if live.metadata.deletion_timestamp.is_some() {
            return Ok(());
        }
        let only_this = Preconditions { uid: live.uid(), resource_version: None };
        match self.0.delete(&live.name_any(), &DeleteParams::background().preconditions(only_this)).await {
            Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}

/// The JSON patch that relabels our creation's entry, if there still is one.
fn handover(entries: &[ManagedFieldsEntry]) -> Option<Value> {
    let ours = |operation| {
        entries.iter().position(|it| {
            it.manager.as_deref() == Some(MANAGER) && it.operation.as_deref() == Some(operation)
        })
    };
    let (created, applied) = (ours("Update")?, ours("Apply"));
    let path = |position| format!("/metadata/managedFields/{position}");
    let (mut merged, mut steps) = (json!(entries[created]), Vec::new());
    merged["operation"] = "Apply".into();
    for position in applied.into_iter().chain([created]) {
        json_patch::merge(&mut merged["fieldsV1"], &json!(entries[position].fields_v1));
        steps.push(json!({"op": "test", "path": path(position), "value": entries[position]}));
    }
    steps.push(json!({"op": "replace", "path": path(created), "value": merged}));
    // A manager has one entry for all of its applies.
    steps.extend(applied.map(|position| json!({"op": "remove", "path": path(position)})));
    Some(steps.into())
}
