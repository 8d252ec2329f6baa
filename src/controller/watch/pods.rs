//! What the controller keeps of a pod.

use std::net::SocketAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodStatus};

use crate::{
    api::{ReadyReason, timestamp},
    bundle::{CONTROL_PORT_ANNOTATION, IMAGE_CONTAINER, control_port},
    compile::serving_port,
    controller::{conditions::Health, excerpt},
};

const DETAIL_BYTES_MAX: usize = 400;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodFacts {
    pub name: String,
    pub uid: String,
    pub service_account: String,
    pub address: Option<SocketAddr>,
    /// False for a pod that merely has an agent's labels, such as a copy made to debug it.
    pub has_replica_set: bool,
    /// Of Cardinal's container.
    pub is_running: bool,
    pub is_ready: bool,
    /// Being deleted, or evicted.
    pub is_leaving: bool,
    pub has_ephemeral_store: bool,
    pub has_claim: bool,
    pub created_at: Option<Timestamp>,
    /// Set if the pod cannot run.
    pub trouble: Option<Health>,
    /// Whether a team's own image runs in it.
    pub has_image: bool,
    /// Whether that image is the cause of `trouble`.
    pub is_image_at_fault: bool,
    /// How that image last ended, if it has been started again.
    pub last_crash: Option<Health>,
}

impl PodFacts {
    pub fn of(pod: Pod) -> Self {
        let status = pod.status.unwrap_or_default();
        let name = pod.metadata.name.unwrap_or_default();
        let spec = pod.spec.unwrap_or_default();
        let data = spec.volumes.iter().flatten().find(|volume| volume.name == "data");

        let has_ended = matches!(status.phase.as_deref(), Some("Failed" | "Succeeded"));
        // An ended pod's address may be another's by now.
        let ip = if has_ended {
            None
        } else {
            status.pod_ip.as_ref().and_then(|ip| ip.parse().ok())
        };
        let uses_control_port = pod.metadata.annotations.iter().any(|all| {
            all.get(CONTROL_PORT_ANNOTATION)
                .is_some_and(|value| value == "true")
        });
        let port = serving_port(&spec);
        let containers = || status.container_statuses.iter().flatten();
        let image = containers().find(|it| it.name == IMAGE_CONTAINER);
        let trouble = trouble(&name, &status);
        Self {
            has_image: image.is_some(),
            is_image_at_fault: trouble.is_some()
                && trouble == image.and_then(|it| container_trouble(&name, it)),
            last_crash: image
                .and_then(|it| Some(crash(&name, it, it.last_state.as_ref()?.terminated.as_ref()?))),
            uid: pod.metadata.uid.unwrap_or_default(),
            service_account: spec.service_account_name.clone().unwrap_or_default(),
            address: ip.map(|ip| {
                SocketAddr::new(
                    ip,
                    if uses_control_port {
                        control_port(port)
                    } else {
                        port
                    },
                )
            }),
            is_ready: status
                .conditions
                .iter()
                .flatten()
                .any(|it| it.type_ == "Ready" && it.status == "True"),
            has_replica_set: pod
                .metadata
                .owner_references
                .iter()
                .flatten()
                .any(|owner| owner.kind == "ReplicaSet"),
            is_running: containers()
                .filter(|it| it.name != IMAGE_CONTAINER)
                .any(|it| it.state.as_ref().is_some_and(|state| state.running.is_some())),
            is_leaving: pod.metadata.deletion_timestamp.is_some() || has_ended,
            has_ephemeral_store: data.is_some_and(|volume| volume.empty_dir.is_some()),
            has_claim: data.is_some_and(|volume| volume.persistent_volume_claim.is_some()),
            created_at: pod.metadata.creation_timestamp.as_ref().map(timestamp),
            trouble,
            name,
        }
    }
}

fn trouble(pod: &str, status: &PodStatus) -> Option<Health> {
    let mut conditions = status.conditions.iter().flatten();
    if let Some(unscheduled) = conditions.find(|it| it.type_ == "PodScheduled" && it.status == "False") {
        let why = detail(unscheduled.message.as_deref());
        // Every new claim is unbound for a moment; one that stays so is reported as the claim's.
        return (!why.contains("unbound immediate")).then(|| {
            let remedy = "free some capacity, or change spec.deployment's resources or scheduling";
            Health::reconciling(
                ReadyReason::Unschedulable,
                format!("pod {pod} fits no node; {remedy}. The scheduler says: {why}"),
            )
        });
    }
    let has_succeeded = |it: &&ContainerStatus| {
        it.state
            .as_ref()
            .and_then(|state| state.terminated.as_ref())
            .is_some_and(|exit| exit.exit_code == 0)
    };
    let first = status
        .init_container_statuses
        .iter()
        .flatten()
        .filter(|it| !has_succeeded(it));
    first
        .chain(status.container_statuses.iter().flatten())
        .find_map(|container| container_trouble(pod, container))
}

fn container_trouble(pod: &str, container: &ContainerStatus) -> Option<Health> {
    let state = container.state.as_ref()?;
    let is_image = container.name == IMAGE_CONTAINER;
    let waiting = state
        .waiting
        .as_ref()
        .and_then(|waiting| Some((waiting.reason.as_deref()?, &waiting.message)));
    let exit = match waiting {
        // The kubelet alternates between these, so their own messages would flap.
        Some(("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName", _)) => {
            let remedy = if is_image {
                "check spec.container.image, and spec.deployment.imagePullSecrets"
            } else {
                "check the image's name and its pull secrets, in spec.deployment or the chart's values"
            };
            return Some(Health::reconciling(
                ReadyReason::ImagePullFailed,
                format!("pod {pod} cannot pull {}; {remedy}", container.image),
            ));
        }
        Some(("CreateContainerConfigError" | "CreateContainerError" | "RunContainerError", message)) => {
            let why = detail(message.as_deref());
            return Some(Health::reconciling(
                ReadyReason::ContainerFailed,
                format!(
                    "pod {pod} cannot start; check {}: {why}",
                    if is_image {
                        "spec.container"
                    } else {
                        "spec.deployment"
                    }
                ),
            ));
        }
        Some(("CrashLoopBackOff", _)) => container.last_state.as_ref()?.terminated.as_ref()?,
        _ => state.terminated.as_ref()?,
    };
    Some(crash(pod, container, exit))
}

fn crash(pod: &str, container: &ContainerStatus, exit: &ContainerStateTerminated) -> Health {
    let (reason, who, section, flag) = match container.name == IMAGE_CONTAINER {
        true => (
            ReadyReason::ImageCrashing,
            "the image in pod",
            "container",
            " -c image",
        ),
        false => (ReadyReason::PodCrashing, "pod", "deployment", ""),
    };
    let message = match exit.reason.as_deref() {
        Some("OOMKilled") => {
            format!("{who} {pod} ran out of memory; raise spec.{section}.resources.limits.memory")
        }
        _ => {
            let last_words = detail(exit.message.as_deref().and_then(|log| log.lines().last()));
            format!(
                "{who} {pod} exited with code {}; see `kubectl logs --previous {pod}{flag}`. {last_words}",
                exit.exit_code
            )
        }
    };
    Health::reconciling(reason, message)
}

fn detail(text: Option<&str>) -> String {
    excerpt(text.unwrap_or_default(), DETAIL_BYTES_MAX)
}
