//! Brings the cluster to what an Agent compiles to. Nothing that goes wrong here may keep the status, and so the
//! usage, from being written.

use std::{borrow::Cow, sync::Mutex, time::Duration};

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Container};
use kube::{ResourceExt, runtime::reflector::Store};

use super::{
    rollout::{Candidate, Decision, Rollout},
    volume,
};
use crate::{
    api::Agent,
    bundle::{Bundle, fingerprint},
    compile::{self, Transition},
    controller::{
        conditions::Health,
        context::Context,
        key::Key,
        lock,
        workload::{
            apply::{Applied, Applier, Outcome},
            health,
            observation::Observation,
            refresh::Refresher,
            requeue::Requeue,
        },
    },
};

const HALT_RETRY: Duration = Duration::from_secs(2);

/// How far the cluster has got.
#[derive(Default)]
pub(super) struct Deployed {
    /// Why the objects could not all be applied.
    pub obstacle: Option<Health>,
    /// Why the claim cannot be bound.
    pub storage_trouble: Option<Health>,
    pub claim_is_pending: bool,
    /// As new as it is known.
    pub deployment: Option<Deployment>,
    /// Whether the Deployment has just been made.
    pub is_new: bool,
    /// False while the Service's name may be someone else's.
    pub has_service: bool,
    pub bundle_fingerprint: String,
    /// The Agent whose failure with a new image keeps it from this one.
    pub halted_by: Option<Key>,
}

/// What the rollout of an image changes about the Agent's objects.
pub(super) struct Desired {
    transition: Transition,
    halted_by: Option<Key>,
}

pub(super) fn desired(
    context: &Context,
    agent: &Agent,
    observed: &Observation,
    rollout: &Mutex<Rollout>,
) -> Desired {
    let mut transition = Transition {
        is_leaving_volume: observed.pods().any(|pod| pod.has_claim),
        limit_ranges: context.watches.limit_ranges(agent),
        grown_size: context.watches.claim(agent).as_ref().and_then(volume::grown_size),
        ..Transition::default()
    };
    let has_own_image = agent
        .spec
        .deployment
        .as_ref()
        .is_some_and(|workload| workload.image.is_some());
    let is_current = served_image(agent) == Some(&context.installation.image);
    let deployment = if has_own_image || is_current {
        None
    } else {
        context.watches.deployment(agent)
    };
    let Some(deployment) = deployment else {
        return Desired {
            transition,
            halted_by: None,
        };
    };
    let is_up = deployment
        .status
        .as_ref()
        .is_some_and(|status| status.available_replicas.is_some())
        && observed.pods().all(|pod| pod.trouble.is_none())
        && !observed.is_unreachable();
    let halted_by = match lock(rollout).decide(candidate(&Key::of(agent), agent, Some(&deployment)), is_up) {
        Decision::Advance => {
            return Desired {
                transition,
                halted_by: None,
            };
        }
        Decision::Hold => None,
        Decision::Halt(failed) => Some(failed),
    };
    transition.image = image_of(&deployment).map(String::from);
    // Another probe would replace every held agent's pod at once.
    transition.readiness_path =
        container(&deployment).and_then(|it| it.readiness_probe.as_ref()?.http_get.as_ref()?.path.clone());
    Desired {
        transition,
        halted_by,
    }
}

pub(super) fn candidate<'a>(
    key: &'a Key,
    agent: &'a Agent,
    deployment: Option<&'a Deployment>,
) -> Candidate<'a> {
    Candidate {
        key,
        deployed: deployment.and_then(image_of),
        served: served_image(agent),
        has_replicas: agent.replicas() > 0,
    }
}

pub(super) fn image_of(deployment: &Deployment) -> Option<&str> {
    let asked_for = deployment.annotations().get(compile::IMAGE_ANNOTATION);
    asked_for
        .or(container(deployment)?.image.as_ref())
        .map(String::as_str)
}

fn container(deployment: &Deployment) -> Option<&Container> {
    deployment
        .spec
        .as_ref()?
        .template
        .spec
        .as_ref()?
        .containers
        .first()
}

fn served_image(agent: &Agent) -> Option<&str> {
    agent.status.as_ref()?.image.as_deref()
}

#[derive(Default)]
pub(super) struct Deployer {
    applied: Applied,
    refresher: Refresher,
}

impl Deployer {
    /// `last` is the bundle in the ConfigMap.
    pub async fn deploy(
        &mut self,
        context: &Context,
        agent: &Agent,
        observed: &Observation,
        (bundle, last): (&Bundle, Option<&Bundle>),
        Desired {
            transition,
            halted_by,
        }: Desired,
        requeue: &mut Requeue,
    ) -> Deployed {
        let claim = context.watches.claim(agent);
        let classes = context.watches.storage_classes.as_ref().map(Store::state);
        let storage_trouble = health::storage(agent, claim.as_ref(), classes.as_deref());
        // A claim's class cannot be changed, so a misspelt one must not get that far.
        let awaits_class = claim.is_none() && storage_trouble.is_some() && agent.storage_class().is_some();

        let mut bundle = Cow::Borrowed(bundle);
        let mut objects = compile::owned_objects(agent, &bundle, &context.installation, &transition);
        let mut applier = Applier::new(context, agent, &mut self.applied);
        let outcome = match applier.survey(&objects).await {
            Ok(found) => {
                if awaits_class {
                    objects.truncate(1);
                }
                applier.apply_all(&objects, found, !awaits_class).await
            }
            Err(obstacle) => {
                // A new pod could end up with a stranger's ServiceAccount or volume. The running one is still
                // kept current, so that `suspend` works, but under the names that it already has.
                if let Some(last) = last {
                    bundle.to_mut().admin.clone_from(&last.admin);
                    bundle.to_mut().cards.clone_from(&last.cards);
                    objects = compile::owned_objects(agent, &bundle, &context.installation, &transition);
                    applier.update_bundle(&objects[0]).await;
                }
                Outcome {
                    obstacle: Some(obstacle),
                    ..Outcome::default()
                }
            }
        };
        outcome.retry_after().inspect(|wait| requeue.within(*wait));
        let bundle_fingerprint = fingerprint(bundle.to_json().as_bytes());
        self.refresher
            .refresh(
                &context.client,
                agent.namespace_name(),
                observed,
                &bundle_fingerprint,
                requeue,
            )
            .await;
        if agent.spec.suspend {
            halt_draining_pods(context, agent, observed, requeue).await;
        }
        Deployed {
            is_new: outcome.is_new && outcome.obstacle.is_none(),
            obstacle: outcome.obstacle,
            storage_trouble,
            claim_is_pending: agent.has_claim() && !claim.as_ref().is_some_and(health::is_bound),
            deployment: outcome.deployment,
            has_service: outcome.has_service,
            bundle_fingerprint,
            halted_by,
        }
    }
}

/// The kubelet does not refresh a draining pod's mounts, so `suspend` is taken to it directly.
async fn halt_draining_pods(context: &Context, agent: &Agent, observed: &Observation, requeue: &mut Requeue) {
    for pod in observed.pods() {
        if pod.is_leaving
            && pod.is_running
            && let Some(address) = pod.address
            && context.scraper.halt(&Key::of(agent), address).await.is_err()
        {
            requeue.within(HALT_RETRY);
        }
    }
}
