//! The requests that make, change and delete an object.

use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions},
};
use serde::Deserialize;
use serde_json::json;

use crate::compile::{MANAGER, ObjectKind, OwnedObject};

pub(in crate::controller) struct Objects(Api<DynamicObject>);

impl Objects {
    pub fn of(client: &Client, namespace: &str, kind: ObjectKind) -> Self {
        Self(Api::namespaced_with(client.clone(), namespace, &kind.resource()))
    }

    pub async fn get(&self, name: &str) -> kube::Result<Option<DynamicObject>> {
        self.0.get_opt(name).await
    }

    /// Unlike an apply, this fails if the name is taken, and costs the API server a third less.
    pub async fn create(&self, owned: &OwnedObject) -> kube::Result<DynamicObject> {
        let object = DynamicObject::deserialize(&owned.object).map_err(kube::Error::SerdeError)?;
        self.0
            .create(
                &PostParams {
                    field_manager: Some(MANAGER.into()),
                    dry_run: false,
                },
                &object,
            )
            .await
    }

    pub async fn change(&self, live: &DynamicObject, owned: &OwnedObject) -> kube::Result<DynamicObject> {
        self.count_creation_as_applied(&owned.name).await?;
        let mut object = owned.object.clone();
        // Force applies only to the very object whose ownership was checked.
        object["metadata"]["uid"] = json!(live.uid());
        self.0
            .patch(
                &owned.name,
                &PatchParams::apply(MANAGER).force(),
                &Patch::Apply(object),
            )
            .await
    }

    /// An apply removes only the fields that an apply has set, and an object is made by a create. So its entry in
    /// `managedFields` is relabelled before its first change, as kubectl does when it moves to server-side apply.
    async fn count_creation_as_applied(&self, name: &str) -> kube::Result<()> {
        let metadata = self.0.get_metadata(name).await?;
        let entries = metadata.managed_fields();
        let ours = |operation| {
            entries.iter().position(|it| {
                it.manager.as_deref() == Some(MANAGER) && it.operation.as_deref() == Some(operation)
            })
        };
        let (Some(created), None) = (ours("Update"), ours("Apply")) else {
            return Ok(());
        };
        let path = format!("/metadata/managedFields/{created}");
        let steps = json!([
            {"op": "test", "path": path, "value": entries[created]},
            {"op": "replace", "path": format!("{path}/operation"), "value": "Apply"},
        ]);
        let patch = Patch::<()>::Json(serde_json::from_value(steps).map_err(kube::Error::SerdeError)?);
        self.0
            .patch_metadata(name, &PatchParams::default(), &patch)
            .await
            .map(drop)
    }

    /// Deletes this very object, and no namesake that has taken its place.
    pub async fn delete(&self, live: &DynamicObject) -> kube::Result<()> {
        if live.metadata.deletion_timestamp.is_some() {
            return Ok(());
        }
        let only_this = Preconditions {
            uid: live.uid(),
            resource_version: None,
        };
        match self
            .0
            .delete(
                &live.name_any(),
                &DeleteParams::background().preconditions(only_this),
            )
            .await
        {
            Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}
