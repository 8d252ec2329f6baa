//! Makes the cluster's objects match the compiled ones, touching only what is the Agent's.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::apps::v1::Deployment;
use kube::{ResourceExt, api::DynamicObject};
use serde_json::json;

use super::{drift::satisfies, writes::Objects};
use crate::{
    api::{Agent, ReadyReason},
    compile::{AGENT_LABEL, MANAGED_BY_LABEL, MANAGER, ObjectKind, OwnedObject},
    controller::{conditions::Health, context::Context, excerpt, key::Key},
};

/// Others' objects are not watched, so an obstacle is looked at again after this long.
const OBSTACLE_RETRY: Duration = Duration::from_secs(5);
const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// What earlier passes learned, so that no request is repeated for nothing.
#[derive(Default)]
pub(in crate::controller) struct Applied {
    writes: HashMap<ObjectKind, LastWrite>,
    conflict: Option<Obstacle>,
    refusal: Option<Obstacle>,
    was_surveyed: bool,
}

/// What was applied, and what the API server made of it. A webhook may have changed it on the way.
struct LastWrite {
    fingerprint: String,
    resource_version: Option<String>,
    spec: String,
}

impl LastWrite {
    fn of(owned: &OwnedObject, written: &DynamicObject) -> Self {
        Self {
            fingerprint: owned.fingerprint.clone(),
            resource_version: written.resource_version(),
            spec: spec_fingerprint(written),
        }
    }

    /// Whether the same write again would change nothing.
    fn stands(&self, owned: &OwnedObject, live: &DynamicObject) -> bool {
        let has_same_spec = || {
            live.data["spec"].is_object()
                && self.spec == spec_fingerprint(live)
                && satisfies(&json!(live.metadata), &owned.object["metadata"])
        };
        self.fingerprint == owned.fingerprint
            && (self.resource_version == live.resource_version() || has_same_spec())
    }
}

fn spec_fingerprint(object: &DynamicObject) -> String {
    crate::bundle::fingerprint(object.data["spec"].to_string().as_bytes())
}

struct Obstacle {
    fingerprints: Vec<String>,
    health: Health,
    met_at: Instant,
}

impl Obstacle {
    fn new(owned_objects: &[OwnedObject], health: Health) -> Self {
        Self {
            fingerprints: owned_objects
                .iter()
                .map(|owned| owned.fingerprint.clone())
                .collect(),
            health,
            met_at: Instant::now(),
        }
    }

    fn still_stands(&self, owned_objects: &[OwnedObject]) -> Option<Health> {
        let is_same = self
            .fingerprints
            .iter()
            .eq(owned_objects.iter().map(|owned| &owned.fingerprint));
        (is_same && self.met_at.elapsed() < OBSTACLE_RETRY).then(|| self.health.clone())
    }
}

#[derive(Default)]
pub(in crate::controller) struct Outcome {
    pub obstacle: Option<Health>,
    /// Whether the Service is known to be the Agent's own.
    pub has_service: bool,
    /// The Deployment, as new as it is known.
    pub deployment: Option<Deployment>,
    /// Whether it has just been made.
    pub is_new: bool,
    /// A name that seemed free is taken.
    pub must_look_again: bool,
}

impl Outcome {
    /// How soon to try again.
    pub fn retry_after(&self) -> Option<Duration> {
        self.obstacle.as_ref().map(|_| {
            if self.must_look_again {
                LOOK_AGAIN
            } else {
                OBSTACLE_RETRY
            }
        })
    }
}

pub(in crate::controller) struct Applier<'a> {
    context: &'a Context,
    agent: &'a Agent,
    applied: &'a mut Applied,
}

impl<'a> Applier<'a> {
    pub fn new(context: &'a Context, agent: &'a Agent, applied: &'a mut Applied) -> Self {
        Self {
            context,
            agent,
            applied,
        }
    }

    /// What exists under the objects' names, or why they may not be applied.
    pub async fn survey(
        &mut self,
        owned_objects: &[OwnedObject],
    ) -> Result<Vec<Option<DynamicObject>>, Health> {
        if let Some(health) = self
            .applied
            .conflict
            .as_ref()
            .and_then(|known| known.still_stands(owned_objects))
        {
            return Err(health);
        }
        let is_new_agent = !std::mem::replace(&mut self.applied.was_surveyed, true) && self.agent.is_new();
        let look = async {
            // One at a time, as each request that waits takes a connection.
            let mut found = Vec::new();
            for owned in owned_objects {
                found.push(
                    self.live(owned, is_new_agent)
                        .await
                        .map_err(|error| failure(owned, &error))?,
                );
            }
            match owned_objects
                .iter()
                .zip(&found)
                .find_map(|(owned, live)| self.conflict(owned, live.as_ref()?))
            {
                Some(conflict) => Err(conflict),
                None => Ok(found),
            }
        };
        let survey = look.await;
        self.applied.conflict = survey
            .as_ref()
            .err()
            .map(|health| Obstacle::new(owned_objects, health.clone()));
        survey
    }

    /// If these are `all` of the Agent's objects, its other objects are pruned.
    pub async fn apply_all(
        &mut self,
        owned_objects: &[OwnedObject],
        found: Vec<Option<DynamicObject>>,
        all: bool,
    ) -> Outcome {
        let known = self
            .applied
            .refusal
            .as_ref()
            .and_then(|known| known.still_stands(owned_objects));
        let mut outcome = Outcome {
            obstacle: known,
            ..Outcome::default()
        };
        if outcome.obstacle.is_some() {
            return outcome;
        }
        for (owned, live) in owned_objects.iter().zip(found) {
            let is_new = live.is_none();
            match self.apply(owned, live).await {
                Ok(object) if owned.kind == ObjectKind::Deployment => {
                    outcome.deployment = object.try_parse().ok();
                    outcome.is_new = is_new;
                }
                Ok(_) => outcome.has_service |= owned.kind == ObjectKind::Service,
                Err(kube::Error::Api(status)) if status.is_already_exists() => {
                    let obstacle = Some(changing(owned));
                    return Outcome {
                        obstacle,
                        must_look_again: true,
                        ..outcome
                    };
                }
                Err(error) => {
                    outcome.obstacle.get_or_insert(failure(owned, &error));
                    // A serving pod must not be replaced by one that lacks its volume or account.
                    if is_new && owned.kind != ObjectKind::Service {
                        break;
                    }
                }
            }
        }
        if all
            && outcome.obstacle.is_none()
            && let Err(error) = self.prune(owned_objects).await
        {
            let why = excerpt(&error.to_string(), 500);
            outcome.obstacle = Some(Health::reconciling(
                ReadyReason::ApplyRefused,
                format!("an old object cannot be deleted: {why}"),
            ));
        }
        self.applied.refusal = outcome
            .obstacle
            .clone()
            .map(|health| Obstacle::new(owned_objects, health));
        outcome
    }

    /// Applies the ConfigMap alone, if it exists and is the Agent's.
    pub async fn update_bundle(&mut self, owned: &OwnedObject) {
        let live = self
            .context
            .watches
            .owned_objects(owned.kind)
            .object(&Key::of(self.agent), &owned.name);
        if let Some(live) = live.filter(|live| self.owns(live))
            && let Err(error) = self.apply(owned, Some(live)).await
        {
            tracing::warn!(namespace = self.agent.namespace_name(), agent = self.agent.name_any(), %error, "cannot update the bundle");
        }
    }

    /// The cache holds only labelled objects, so a miss is checked with the API server. A new Agent spares
    /// most of those requests: what comes before its Deployment is harmless alone, and creating it is the check.
    async fn live(&self, owned: &OwnedObject, is_new_agent: bool) -> kube::Result<Option<DynamicObject>> {
        match self
            .context
            .watches
            .owned_objects(owned.kind)
            .object(&Key::of(self.agent), &owned.name)
        {
            Some(cached) => Ok(Some(cached)),
            None if is_new_agent && owned.kind < ObjectKind::Deployment => Ok(None),
            None => Ok(self.objects(owned.kind).get(&owned.name).await?),
        }
    }

    fn conflict(&self, owned: &OwnedObject, live: &DynamicObject) -> Option<Health> {
        let has_label = |key, value: &str| live.labels().get(key).is_some_and(|found| found == value);
        let is_labelled =
            has_label(MANAGED_BY_LABEL, MANAGER) && has_label(AGENT_LABEL, &self.agent.name_any());
        // A restore, as by Velero, drops the owner.
        let is_restored = live.owner_references().is_empty()
            && live
                .annotations()
                .contains_key(crate::compile::FINGERPRINT_ANNOTATION);
        if self.owns(live) || (is_labelled && (is_restored || owned.kind == ObjectKind::Claim)) {
            return None;
        }
        let (object, kind) = (describe(owned), self.agent.reference().kind.unwrap_or_default());
        Some(
            if is_labelled && live.owner_references().iter().any(|owner| owner.kind == kind) {
                Health::reconciling(
                    ReadyReason::Progressing,
                    format!("waiting for a deleted {kind}'s {object} to go"),
                )
            } else {
                let remedy = match owned.kind {
                    ObjectKind::ConfigMap | ObjectKind::Claim | ObjectKind::NetworkPolicy => {
                        format!("rename the {kind}")
                    }
                    _ => "set spec.deployment.name".into(),
                };
                Health::stalled(
                    ReadyReason::NameConflict,
                    format!(
                        "{object} exists and is not this {kind}'s; {remedy}, or delete that object if it is unused"
                    ),
                )
            },
        )
    }

    async fn apply(
        &mut self,
        owned: &OwnedObject,
        live: Option<DynamicObject>,
    ) -> kube::Result<DynamicObject> {
        let objects = self.objects(owned.kind);
        let written = if let Some(live) = live {
            let is_our_last_write = self
                .applied
                .writes
                .get(&owned.kind)
                .is_some_and(|last| last.stands(owned, &live));
            // A claim cannot shrink or change its class, so one that the Agent says nothing of stays as it was made.
            let is_settled = owned.kind == ObjectKind::Claim
                && self
                    .agent
                    .spec
                    .storage
                    .as_ref()
                    .is_none_or(|storage| storage.volume.is_none());
            if is_our_last_write || is_settled || satisfies(&typed_json(&live, owned), &owned.object) {
                return Ok(live);
            }
            objects.change(&live, owned).await?
        } else {
            objects.create(owned).await?
        };
        self.applied
            .writes
            .insert(owned.kind, LastWrite::of(owned, &written));
        Ok(written)
    }

    /// Claims have no owner, and so are never pruned.
    async fn prune(&self, owned_objects: &[OwnedObject]) -> kube::Result<()> {
        for kind in ObjectKind::ALL {
            let is_stray = |name: &str| {
                let is_wanted = owned_objects
                    .iter()
                    .any(|owned| owned.kind == kind && owned.name == name);
                // The user may have named the generated account as their own.
                !is_wanted
                    && (kind != ObjectKind::ServiceAccount || name != self.agent.service_account_name())
            };
            for live in self
                .context
                .watches
                .owned_objects(kind)
                .objects(&Key::of(self.agent), is_stray)
            {
                if self.owns(&live) {
                    self.objects(kind).delete(&live).await?;
                }
            }
        }
        Ok(())
    }

    fn owns(&self, live: &DynamicObject) -> bool {
        live.owner_references()
            .iter()
            .any(|owner| Some(&owner.uid) == self.agent.metadata.uid.as_ref())
    }

    fn objects(&self, kind: ObjectKind) -> Objects {
        Objects::of(&self.context.client, self.agent.namespace_name(), kind)
    }
}

/// The items of a list come without their kind.
fn typed_json(live: &DynamicObject, owned: &OwnedObject) -> serde_json::Value {
    let mut value = json!(live);
    for field in ["apiVersion", "kind"] {
        value[field] = owned.object[field].clone();
    }
    value
}

fn describe(owned: &OwnedObject) -> String {
    format!("{} \"{}\"", owned.kind.resource().kind, owned.name)
}

/// The object changed between the look and the write.
fn changing(owned: &OwnedObject) -> Health {
    Health::reconciling(
        ReadyReason::Progressing,
        format!("{} is changing", describe(owned)),
    )
}

fn failure(owned: &OwnedObject, error: &kube::Error) -> Health {
    let object = describe(owned);
    let status = match error {
        kube::Error::Api(status) if status.is_conflict() || status.is_not_found() => return changing(owned),
        kube::Error::Api(status) => status,
        other => {
            return Health::reconciling(
                ReadyReason::ApplyRefused,
                format!("{object} cannot be applied: {}", excerpt(&other.to_string(), 500)),
            );
        }
    };
    let remedy = match owned.kind {
        ObjectKind::Claim => {
            "check spec.storage.volume: a claim keeps its class, and grows only if that class and any quota allow"
        }
        _ => "check the spec, and any quota or admission policy",
    };
    let message = format!(
        "the API server refused {object}; {remedy}: {}",
        excerpt(&status.message, 500)
    );
    // A quota may free up and a webhook come back; an invalid object never mends.
    if matches!(status.code, 400 | 413 | 422) {
        Health::stalled(ReadyReason::ApplyRefused, message)
    } else {
        Health::reconciling(ReadyReason::ApplyRefused, message)
    }
}
