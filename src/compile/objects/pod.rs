//! An agent's pod. It meets the restricted Pod Security level.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{
        Capabilities, ConfigMapVolumeSource, Container, ContainerPort, EnvVar, HTTPGetAction, KeyToPath,
        LocalObjectReference, PodSecurityContext, PodSpec, Probe, SeccompProfile, SecretVolumeSource,
        SecurityContext, Volume, VolumeMount,
    },
    apimachinery::pkg::util::intstr::IntOrString,
};

use super::Transition;
use crate::{
    api::{Agent, CaBundle, LabelValue, Workload},
    bundle::{FRONT_CONTAINER, FRONT_PORT, IMAGE_CONTAINER, PORT, READY_PATH},
    compile::{Installation, unless_empty},
};

pub(super) const PORT_NAME: &str = "http";
const NON_ROOT_USER: u64 = 65532;
const CA_DIR: &str = "/etc/cardinal/authorities";
const CA_FILE: &str = "ca.crt";
/// In the image.
const PUBLIC_CA_DIR: &str = "/etc/ssl/certs";
/// Time after the drain to store the last endings and report them.
const EXIT_SECONDS: u64 = 5;

/// What Cardinal's container runs, and mounts.
pub(super) struct Front {
    pub args: Vec<String>,
    pub port: u16,
    pub volumes: Vec<(Volume, VolumeMount)>,
}

/// Where Cardinal listens in one of its pods.
pub fn serving_port(pod: &PodSpec) -> u16 {
    if pod
        .containers
        .iter()
        .any(|container| container.name == IMAGE_CONTAINER)
    {
        FRONT_PORT
    } else {
        PORT
    }
}

/// With Cardinal's container alone.
pub(super) fn spec(
    agent: &Agent,
    workload: &Workload,
    installation: &Installation,
    transition: &Transition,
    front: Front,
) -> PodSpec {
    let readiness_path = transition.readiness_path.as_deref().unwrap_or(READY_PATH);
    let port = ContainerPort {
        name: Some(PORT_NAME.into()),
        container_port: front.port.into(),
        protocol: Some("TCP".into()),
        ..Default::default()
    };
    let (volumes, mounts) = front
        .volumes
        .into_iter()
        .chain(workload.ca_bundle.as_ref().map(authorities))
        .unzip();
    let container = Container {
        name: FRONT_CONTAINER.into(),
        image: Some(workload.image.as_deref().unwrap_or(&installation.image).into()),
        image_pull_policy: Some(installation.image_pull_policy.clone()),
        args: Some(front.args),
        env: unless_empty(variables(workload)),
        ports: Some(vec![port]),
        readiness_probe: Some(Probe {
            period_seconds: Some(1),
            timeout_seconds: Some(5),
            failure_threshold: Some(5),
            ..probe(readiness_path)
        }),
        liveness_probe: Some(Probe {
            initial_delay_seconds: Some(60),
            period_seconds: Some(20),
            timeout_seconds: Some(10),
            ..probe("/healthz")
        }),
        resources: Some(super::resources::requirements(workload, &transition.limit_ranges)),
        security_context: Some(container_security()),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        volume_mounts: Some(mounts),
        ..Default::default()
    };
    PodSpec {
        service_account_name: Some(agent.service_account_name()),
        // The token fetches the keys that callers' tokens are checked with.
        automount_service_account_token: Some(true),
        enable_service_links: Some(false),
        termination_grace_period_seconds: Some((agent.drain_timeout().0.as_secs() + EXIT_SECONDS) as i64),
        image_pull_secrets: unless_empty(pull_secrets(workload, installation)),
        node_selector: unless_empty(label_values(&workload.node_selector)),
        tolerations: unless_empty(workload.tolerations.clone()),
        affinity: workload.affinity.clone(),
        priority_class_name: workload.priority_class_name.as_ref().map(ToString::to_string),
        runtime_class_name: workload.runtime_class_name.as_ref().map(ToString::to_string),
        security_context: Some(pod_security(workload, installation)),
        containers: vec![container],
        volumes: Some(volumes),
        ..Default::default()
    }
}

pub(super) fn label_values(labels: &BTreeMap<String, LabelValue>) -> BTreeMap<String, String> {
    labels
        .iter()
        .map(|(key, value)| (key.clone(), value.to_string()))
        .collect()
}

fn variables(workload: &Workload) -> Vec<EnvVar> {
    let mut variables: Vec<_> = workload
        .env
        .iter()
        .map(|it| (it.name.as_str(), it.value.clone()))
        .collect();
    if workload.ca_bundle.is_some() {
        variables.retain(|(name, _)| !name.starts_with("SSL_CERT_"));
        variables.push(("SSL_CERT_FILE", format!("{CA_DIR}/{CA_FILE}")));
        variables.push(("SSL_CERT_DIR", PUBLIC_CA_DIR.into()));
    }
    variables
        .into_iter()
        .map(|(name, value)| EnvVar {
            name: name.into(),
            value: Some(value),
            value_from: None,
        })
        .collect()
}

fn authorities(
    CaBundle {
        config_map,
        secret,
        key,
    }: &CaBundle,
) -> (Volume, VolumeMount) {
    let items = || {
        Some(vec![KeyToPath {
            key: key.to_string(),
            path: CA_FILE.into(),
            mode: None,
        }])
    };
    let source = Volume {
        config_map: config_map.as_ref().map(|name| ConfigMapVolumeSource {
            name: name.to_string(),
            items: items(),
            ..Default::default()
        }),
        secret: secret.as_ref().map(|name| SecretVolumeSource {
            secret_name: Some(name.to_string()),
            items: items(),
            ..Default::default()
        }),
        ..volume("authorities")
    };
    read_only(source, CA_DIR)
}

fn probe(path: &str) -> Probe {
    let request = HTTPGetAction {
        path: Some(path.into()),
        port: IntOrString::String(PORT_NAME.into()),
        ..Default::default()
    };
    Probe {
        http_get: Some(request),
        ..Default::default()
    }
}

fn pull_secrets(workload: &Workload, installation: &Installation) -> Vec<LocalObjectReference> {
    let names = match workload.image_pull_secrets.as_slice() {
        [] => installation.image_pull_secrets.clone(),
        own => own.iter().map(|secret| secret.name.to_string()).collect(),
    };
    names
        .into_iter()
        .map(|name| LocalObjectReference { name })
        .collect()
}

fn pod_security(workload: &Workload, installation: &Installation) -> PodSecurityContext {
    let default = (!installation.cluster_assigns_users).then_some(NON_ROOT_USER);
    let user = workload
        .run_as_user
        .map(|user| user.0)
        .or(default)
        .map(|user| user as i64);
    PodSecurityContext {
        run_as_non_root: Some(true),
        run_as_user: user,
        run_as_group: user,
        fs_group: user,
        fs_group_change_policy: Some("OnRootMismatch".into()),
        seccomp_profile: Some(SeccompProfile {
            type_: "RuntimeDefault".into(),
            localhost_profile: None,
        }),
        ..Default::default()
    }
}

pub(super) fn container_security() -> SecurityContext {
    SecurityContext {
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities {
            drop: Some(vec!["ALL".into()]),
            add: None,
        }),
        ..Default::default()
    }
}

pub(super) fn volume(name: &str) -> Volume {
    Volume {
        name: name.into(),
        ..Default::default()
    }
}

pub(super) fn read_only(volume: Volume, path: &str) -> (Volume, VolumeMount) {
    let mount = VolumeMount {
        name: volume.name.clone(),
        mount_path: path.into(),
        read_only: Some(true),
        ..Default::default()
    };
    (volume, mount)
}
