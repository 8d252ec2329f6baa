//! What an agent's claim, Deployment and pods say of its health, and what to do about it.

use std::sync::Arc;

use k8s_openapi::api::{
    apps::v1::{Deployment, DeploymentStatus},
    core::v1::PersistentVolumeClaim,
    storage::v1::StorageClass,
};
use kube::ResourceExt;

use super::observation::Observation;
use crate::{
    api::{Agent, ReadyReason},
    bundle::{Problem, ProblemKind},
    compile::claim_name,
    controller::{
        conditions::{ConditionType, Health, Phase},
        excerpt,
        scrape::Reading,
        watch::PodFacts,
    },
};

const DEFAULT_CLASS_ANNOTATION: &str = "storageclass.kubernetes.io/is-default-class";

pub(in crate::controller) fn is_bound(claim: &PersistentVolumeClaim) -> bool {
    claim
        .status
        .as_ref()
        .is_some_and(|status| status.phase.as_deref() == Some("Bound"))
}

/// Why the agent's claim cannot be bound, as far as StorageClasses tell if they may be read.
pub(in crate::controller) fn storage(
    agent: &Agent,
    claim: Option<&PersistentVolumeClaim>,
    classes: Option<&[Arc<StorageClass>]>,
) -> Option<Health> {
    let name = claim_name(agent);
    if !agent.has_claim() {
        return None;
    }
    if claim.is_some_and(|claim| claim.metadata.deletion_timestamp.is_some()) {
        let message = format!("claim {name} is being deleted; it and its tasks go when the agent's pod does");
        return Some(Health::stalled(ReadyReason::ClaimDeleted, message));
    }
    if claim.is_some_and(is_bound) {
        return None;
    }
    let classes = classes?;

    let is_default = |class: &Arc<StorageClass>| {
        class
            .annotations()
            .get(DEFAULT_CLASS_ANNOTATION)
            .is_some_and(|flag| flag == "true")
    };
    let message = match claim
        .and_then(|claim| claim.spec.as_ref()?.storage_class_name.as_deref())
        .or(agent.storage_class())
    {
        Some(class) if classes.iter().all(|known| known.name_any() != class) => {
            format!(
                "StorageClass \"{class}\" does not exist; create it, or change spec.storage.volume.storageClassName"
            )
        }
        None if !classes.iter().any(is_default) => {
            "the cluster has no default StorageClass; mark one as the default, \
            set spec.storage.volume.storageClassName, or set spec.storage.ephemeral"
                .into()
        }
        _ => return None,
    };
    Some(Health::reconciling(ReadyReason::StorageClassNotFound, message))
}

/// The pods of an agent whose objects are all applied.
pub(in crate::controller) struct PodHealth<'a> {
    agent: &'a Agent,
    deployment: &'a Deployment,
    claim_is_pending: bool,
    /// The pods that are not leaving, and what was last heard from each.
    pods: Vec<(&'a PodFacts, Option<&'a Reading>)>,
    bundle_fingerprint: &'a str,
}

impl<'a> PodHealth<'a> {
    pub fn new(
        agent: &'a Agent,
        observed: &'a Observation,
        deployment: &'a Deployment,
        claim_is_pending: bool,
        bundle_fingerprint: &'a str,
    ) -> Self {
        let pods = observed
            .staying_pods()
            .map(|pod| (pod, observed.reading(pod)))
            .collect();
        Self {
            agent,
            deployment,
            claim_is_pending,
            pods,
            bundle_fingerprint,
        }
    }

    /// Whether there are pods, and every one runs the Deployment's template and has read its store.
    pub fn are_all_up(&self) -> bool {
        let is_up = |reading: &Option<&Reading>| {
            matches!(reading, Some(Reading::Report(report)) if report.statement.is_some()
                && report.problem.as_ref().is_none_or(|problem| problem.kind != ProblemKind::BundleInvalid))
        };
        !self.pods.is_empty()
            && self.status().is_some_and(|status| self.has_all_pods(&status))
            && self.pods.iter().all(|(_, reading)| is_up(reading))
    }

    fn status(&self) -> Option<DeploymentStatus> {
        let status = self.deployment.status.clone().unwrap_or_default();
        (status.observed_generation == self.deployment.metadata.generation).then_some(status)
    }

    fn has_all_pods(&self, status: &DeploymentStatus) -> bool {
        let counts = [
            status.replicas,
            status.updated_replicas,
            status.available_replicas,
            Some(self.pods.len() as i32),
        ];
        counts
            .into_iter()
            .all(|count| count.unwrap_or(0) == self.agent.replicas() as i32)
    }

    pub fn health(&self) -> Health {
        let health = self.of_all_pods();
        // An agent that was ready stays so while some of its replicas are being replaced.
        let was_ready = self
            .agent
            .status
            .as_ref()
            .and_then(|status| ConditionType::Ready.find_true(&status.conditions))
            .is_some_and(|ready| ready.observed_generation == self.agent.metadata.generation);
        let is_served = self
            .pods
            .iter()
            .any(|(pod, reading)| self.not_serving(pod, *reading).is_none());
        match health.reason {
            ReadyReason::Progressing if was_ready && is_served && self.agent.replicas() > 1 => self.serving(),
            _ => health,
        }
    }

    fn of_all_pods(&self) -> Health {
        let Some(status) = self.status() else {
            return self.progressing();
        };
        if self.agent.replicas() == 0 {
            return Health::reconciling(
                ReadyReason::ScaledToZero,
                "spec.deployment.replicas is 0; set it to 1 to serve again",
            );
        }
        if !self.has_all_pods(&status) {
            return self.unfinished(&status);
        }
        self.pods
            .iter()
            .find_map(|(pod, reading)| self.not_serving(pod, *reading))
            .unwrap_or_else(|| self.serving())
    }

    fn serving(&self) -> Health {
        let (reason, message) = match (self.agent.stands_in_for(), self.agent.spec.suspend) {
            (Some(_), true) => (
                ReadyReason::Suspended,
                "the model refuses new calls until spec.suspend is removed",
            ),
            (Some(_), false) => (ReadyReason::Serving, "the model is serving"),
            (None, _) if self.agent.hosted_tools().is_some() => {
                (ReadyReason::Serving, "the server lists its tools")
            }
            (None, true) => (
                ReadyReason::Suspended,
                "the agent is up, and rejects new tasks until spec.suspend is removed",
            ),
            (None, false) => (ReadyReason::Serving, "the agent is serving"),
        };
        Health::ready(reason, message)
    }

    fn unfinished(&self, status: &DeploymentStatus) -> Health {
        let conditions = || status.conditions.iter().flatten();
        let refused = conditions()
            .find(|it| it.type_ == "ReplicaFailure" && it.status == "True")
            .map(|it| {
                // The text before the colon holds a pod name that changes on every try.
                let why = it.message.as_deref().unwrap_or_default();
                let why = excerpt(why.split_once(": ").map_or(why, |(_, why)| why), 500);
                Health::reconciling(
                    ReadyReason::PodRefused,
                    format!(
                        "the API server refused the pod; check spec.deployment, any container, quotas and policies: {why}"
                    ),
                )
            });

        let trouble = refused.or_else(|| {
            self.pods
                .iter()
                .find_map(|(pod, reading)| pod.trouble.clone().or_else(|| why_unready(pod, *reading)))
        });
        let mut health = trouble.unwrap_or_else(|| self.progressing());
        if conditions().any(|it| it.reason.as_deref() == Some("ProgressDeadlineExceeded")) {
            health.phase = Phase::Stalled;
            if health.is_routine() {
                health.reason = ReadyReason::ProgressDeadlineExceeded;
            }
        }
        health
    }

    fn progressing(&self) -> Health {
        let namespace = self.agent.namespace_name();
        let message = if self.claim_is_pending {
            let claim = claim_name(self.agent);
            format!("waiting for a volume; if it lasts, see `kubectl describe pvc -n {namespace} {claim}`")
        } else {
            let name = self.agent.name_any();
            // Only the pod's events tell of a volume that cannot be mounted.
            let is_unstarted = self.pods.iter().any(|(pod, _)| pod.has_image && !pod.is_running);
            let hint = if is_unstarted {
                "check that what spec.container.volumes names exists, and "
            } else {
                ""
            };
            format!(
                "waiting for the pod; if it lasts, {hint}see `kubectl describe pod -n {namespace} -l cardinal.dev/agent={name}`"
            )
        };
        Health::reconciling(ReadyReason::Progressing, message)
    }

    fn not_serving(&self, pod: &PodFacts, reading: Option<&Reading>) -> Option<Health> {
        match reading {
            Some(Reading::Report(report)) if pod.is_ready => match &report.problem {
                Some(problem) => Some(health_of(pod, problem)),
                None if report.bundle != self.bundle_fingerprint => Some(Health::reconciling(
                    ReadyReason::Reloading,
                    "waiting for the pod to load the new settings",
                )),
                None => None,
            },
            Some(Reading::Unreachable(why)) if pod.is_ready => Some(Health::reconciling(
                ReadyReason::Unreachable,
                format!(
                    "the controller cannot read pod {}; let it reach port {} in any NetworkPolicy: {why}",
                    pod.name,
                    pod.address.map_or(0, |address| address.port())
                ),
            )),
            _ => Some(why_unready(pod, reading).unwrap_or_else(|| self.progressing())),
        }
    }
}

/// An image that is starting again after a crash is not merely starting.
fn health_of(pod: &PodFacts, problem: &Problem) -> Health {
    let crash = pod
        .last_crash
        .clone()
        .filter(|_| problem.kind == ProblemKind::Connecting);
    crash.unwrap_or_else(|| Health::reconciling(problem.kind.reason(), excerpt(&problem.message, 700)))
}

/// What a running pod says that it lacks.
fn why_unready(pod: &PodFacts, reading: Option<&Reading>) -> Option<Health> {
    match reading? {
        Reading::Keyless(why) => {
            let name = &pod.name;
            let remedy = "let it reach the API server in any NetworkPolicy";
            Some(Health::reconciling(
                ReadyReason::ApiServerUnreachable,
                format!("pod {name} cannot fetch the keys that tokens are checked with; {remedy}: {why}"),
            ))
        }
        Reading::Report(report) => {
            let lacks_image =
                pod.has_image && report.discovery.as_ref().is_none_or(|it| it.image_card.is_none());
            let problem = report
                .problem
                .as_ref()
                .filter(|_| report.statement.is_none() || lacks_image)?;
            Some(health_of(pod, problem))
        }
        _ => None,
    }
}
