//! Makes the cluster's objects match an Agent's children, touching only what is the Agent's.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use kube::{
    Api, ResourceExt,
    api::{DeleteParams, DynamicObject, Patch, PatchParams, Preconditions},
};
use serde_json::json;

use super::{Context, Key, drift::satisfies, excerpt, health::Health};
use crate::{
    api::Agent,
    compile::{AGENT_LABEL, Child, ChildKind, MANAGED_BY_LABEL, MANAGER},
};

/// Others' objects are not watched, so an obstacle is looked at again after this long.
pub(super) const OBSTACLE_RETRY: Duration = Duration::from_secs(5);

/// What earlier passes learned, so that no request is repeated for nothing.
#[derive(Default)]
pub(super) struct Applied {
    /// The fingerprint applied, and the resource version that the API server answered with.
    versions: HashMap<ChildKind, (String, Option<String>)>,
    obstacle: Option<Obstacle>,
}

struct Obstacle {
    fingerprints: Vec<String>,
    health: Health,
    met_at: Instant,
}

pub(super) struct Outcome {
    pub obstacle: Option<Health>,
    /// The Deployment, as new as it is known.
    pub deployment: Option<Arc<DynamicObject>>,
}

pub(super) struct Applier<'a> {
    pub context: &'a Context,
    pub agent: &'a Agent,
    pub applied: &'a mut Applied,
}

impl Applier<'_> {
    pub async fn apply_all(&mut self, children: &[Child]) -> kube::Result<Outcome> {
        let fingerprints: Vec<String> = children.iter().map(|child| child.fingerprint.clone()).collect();
        if let Some(known) = &self.applied.obstacle
            && known.fingerprints == fingerprints
            && known.met_at.elapsed() < OBSTACLE_RETRY
        {
            return Ok(Outcome { obstacle: Some(known.health.clone()), deployment: None });
        }

        let lives = futures::future::try_join_all(children.iter().map(|child| self.live(child))).await?;
        let conflicts: Vec<_> =
            children.iter().zip(&lives).map(|(child, live)| self.conflict(child, live.as_deref()?)).collect();
        let has_conflict = conflicts.iter().any(Option::is_some);
        let mut outcome = Outcome { obstacle: conflicts.iter().flatten().next().cloned(), deployment: None };
        for ((child, live), conflict) in children.iter().zip(lives).zip(conflicts) {
            // A new pod could end up with a stranger's ServiceAccount or volume. What already runs
            // is still kept current, so that `suspend` works.
            let is_safe = child.kind == ChildKind::ConfigMap && live.is_some() && conflict.is_none();
            if has_conflict && !is_safe {
                continue;
            }
            match self.apply(child, live).await {
                Ok(object) if child.kind == ChildKind::Deployment => outcome.deployment = Some(object),
                Ok(_) => {}
                Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 413 | 422) => {
                    outcome.obstacle.get_or_insert(refusal(child, &status));
                }
                Err(error) => return Err(error),
            }
        }
        if outcome.obstacle.is_none() {
            self.prune(children).await?;
        }
        self.applied.obstacle =
            outcome.obstacle.clone().map(|health| Obstacle { fingerprints, health, met_at: Instant::now() });
        Ok(outcome)
    }

    /// The cache holds only labelled objects, so a miss is checked with the API server.
    async fn live(&self, child: &Child) -> kube::Result<Option<Arc<DynamicObject>>> {
        match self.context.watches.children(child.kind).get(&Key::of(self.agent), &child.name) {
            Some(cached) => Ok(Some(cached)),
            None => Ok(self.api(child.kind).get_opt(&child.name).await?.map(Arc::new)),
        }
    }

    fn conflict(&self, child: &Child, live: &DynamicObject) -> Option<Health> {
        let has_label = |key, value: &str| live.labels().get(key).is_some_and(|found| found == value);
        let is_labelled =
            has_label(MANAGED_BY_LABEL, MANAGER) && has_label(AGENT_LABEL, &self.agent.name_any());
        if self.owns(live) || (child.kind == ChildKind::Claim && is_labelled) {
            return None;
        }
        let object = format!("{} \"{}\"", child.kind.resource().kind, child.name);
        Some(if is_labelled && live.owner_references().iter().any(|owner| owner.kind == "Agent") {
            Health::reconciling("Progressing", format!("waiting for a deleted Agent's {object} to go"))
        } else {
            let remedy = match child.kind {
                ChildKind::ConfigMap | ChildKind::Claim => "rename the Agent",
                _ => "set spec.deployment.name",
            };
            Health::stalled(
                "NameConflict",
                format!("{object} exists and is not this Agent's; delete it, or {remedy}"),
            )
        })
    }

    async fn apply(
        &mut self,
        child: &Child,
        live: Option<Arc<DynamicObject>>,
    ) -> kube::Result<Arc<DynamicObject>> {
        let mut params = PatchParams::apply(MANAGER);
        let mut object = child.object.clone();
        if let Some(live) = live {
            let last = self.applied.versions.get(&child.kind);
            let is_our_last_write =
                last.is_some_and(|last| last.0 == child.fingerprint && last.1 == live.resource_version());
            if is_our_last_write || satisfies(&typed_json(&live, child), &child.object) {
                return Ok(live);
            }
            // Force applies only to the very object whose ownership was checked.
            object["metadata"]["uid"] = json!(live.uid());
            params = params.force();
        }
        let written = self.api(child.kind).patch(&child.name, &params, &Patch::Apply(&object)).await?;
        self.applied.versions.insert(child.kind, (child.fingerprint.clone(), written.resource_version()));
        Ok(Arc::new(written))
    }

    /// Claims have no owner, and so are never pruned.
    async fn prune(&self, children: &[Child]) -> kube::Result<()> {
        for kind in ChildKind::ALL {
            for live in self.context.watches.children(kind).of(&Key::of(self.agent)) {
                let name = live.name_any();
                let is_wanted = children.iter().any(|child| child.kind == kind && child.name == name);
                // The user may have named the generated account as their own.
                let is_in_use =
                    kind == ChildKind::ServiceAccount && name == self.agent.service_account_name();
                if is_wanted || is_in_use || !self.owns(&live) || live.metadata.deletion_timestamp.is_some() {
                    continue;
                }
                let only_this = Preconditions { uid: live.uid(), resource_version: None };
                match self.api(kind).delete(&name, &DeleteParams::background().preconditions(only_this)).await
                {
                    Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => {}
                    outcome => drop(outcome?),
                }
            }
        }
        Ok(())
    }

    fn owns(&self, live: &DynamicObject) -> bool {
        live.owner_references().iter().any(|owner| Some(&owner.uid) == self.agent.metadata.uid.as_ref())
    }

    fn api(&self, kind: ChildKind) -> Api<DynamicObject> {
        Api::namespaced_with(self.context.client.clone(), self.agent.namespace_name(), &kind.resource())
    }
}

/// The items of a list come without their kind.
fn typed_json(live: &DynamicObject, child: &Child) -> serde_json::Value {
    let mut value = json!(live);
    for field in ["apiVersion", "kind"] {
        value[field] = child.object[field].clone();
    }
    value
}

fn refusal(child: &Child, status: &kube::core::Status) -> Health {
    let remedy = match child.kind {
        ChildKind::Claim => {
            "a claim cannot shrink or change its class; check spec.storage.volume and any quota"
        }
        _ => "check the Agent's spec, and any quota or admission policy",
    };
    let kind = child.kind.resource().kind;
    let message = format!(
        "the API server refused {kind} \"{}\"; {remedy}: {}",
        child.name,
        excerpt(&status.message, 500)
    );
    // A quota may free up; an invalid object never mends.
    if status.is_forbidden() {
        Health::reconciling("ApplyRefused", message)
    } else {
        Health::stalled("ApplyRefused", message)
    }
}
