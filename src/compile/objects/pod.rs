//! An agent's pod. It meets the restricted Pod Security level.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{
    api::core::v1::{
        Capabilities, ConfigMapVolumeSource, Container, ContainerPort, EmptyDirVolumeSource, EnvVar,
        HTTPGetAction, KeyToPath, LimitRangeItem, LocalObjectReference, PersistentVolumeClaimVolumeSource,
        PodSecurityContext, PodSpec, Probe, ProjectedVolumeSource, SeccompProfile, SecretVolumeSource,
        SecurityContext, ServiceAccountTokenProjection, Volume, VolumeMount, VolumeProjection,
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use serde_json::json;

use super::{bundle_name, claim_name};
use crate::{
    api::{Agent, CaBundle, LabelValue, ModelConfigSpec, ObjectName, Workload, stand_in_name},
    bundle::{Audience, Bundle, PORT, POSTGRES_FLAG, model_audience, paths},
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

pub(super) fn spec(
    agent: &Agent,
    workload: &Workload,
    bundle: &Bundle,
    installation: &Installation,
    readiness_path: &str,
    limit_ranges: &[LimitRangeItem],
) -> PodSpec {
    let drain_seconds = agent.drain_timeout().0.as_secs();
    let mut args = vec!["serve".into(), format!("--drain-seconds={drain_seconds}")];
    args.extend(
        agent
            .postgres()
            .map(|postgres| format!("{POSTGRES_FLAG}={}", json!(postgres))),
    );
    let port = ContainerPort {
        name: Some(PORT_NAME.into()),
        container_port: PORT.into(),
        protocol: Some("TCP".into()),
        ..Default::default()
    };
    let (volumes, mounts) = volumes(agent, bundle)
        .into_iter()
        .chain(workload.ca_bundle.as_ref().map(authorities))
        .unzip();
    let container = Container {
        name: "agent".into(),
        image: Some(workload.image.as_deref().unwrap_or(&installation.image).into()),
        image_pull_policy: Some(installation.image_pull_policy.clone()),
        args: Some(args),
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
        resources: Some(super::resources::requirements(workload, limit_ranges)),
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
        termination_grace_period_seconds: Some((drain_seconds + EXIT_SECONDS) as i64),
        image_pull_secrets: unless_empty(pull_secrets(workload, installation)),
        node_selector: unless_empty(label_values(&workload.node_selector)),
        tolerations: unless_empty(workload.tolerations.clone()),
        affinity: workload.affinity.clone(),
        priority_class_name: workload.priority_class_name.as_ref().map(ToString::to_string),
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

fn container_security() -> SecurityContext {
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

fn volumes(agent: &Agent, bundle: &Bundle) -> Vec<(Volume, VolumeMount)> {
    let mut volumes = Vec::new();
    if let Some(data) = data_volume(agent) {
        let mount = VolumeMount {
            name: data.name.clone(),
            mount_path: paths::DATA_DIR.into(),
            ..Default::default()
        };
        volumes.push((data, mount));
    }
    let source = ConfigMapVolumeSource {
        name: bundle_name(agent),
        ..Default::default()
    };
    volumes.push(read_only(
        Volume {
            config_map: Some(source),
            ..volume("bundle")
        },
        paths::BUNDLE_DIR,
    ));
    for (index, secret) in secret_names(agent, bundle).into_iter().enumerate() {
        // Optional, so that the pod starts and can report what is missing.
        let source = SecretVolumeSource {
            secret_name: Some(secret.to_string()),
            optional: Some(true),
            ..Default::default()
        };
        let secret_volume = Volume {
            secret: Some(source),
            ..volume(&format!("secret-{index}"))
        };
        volumes.push(read_only(
            secret_volume,
            &format!("{}/{secret}", paths::SECRETS_DIR),
        ));
    }
    if let Some(sources) = unless_empty(tokens(bundle)) {
        let source = ProjectedVolumeSource {
            sources: Some(sources),
            default_mode: None,
        };
        volumes.push(read_only(
            Volume {
                projected: Some(source),
                ..volume("tokens")
            },
            paths::TOKENS_DIR,
        ));
    }
    volumes
}

fn volume(name: &str) -> Volume {
    Volume {
        name: name.into(),
        ..Default::default()
    }
}

fn read_only(volume: Volume, path: &str) -> (Volume, VolumeMount) {
    let mount = VolumeMount {
        name: volume.name.clone(),
        mount_path: path.into(),
        read_only: Some(true),
        ..Default::default()
    };
    (volume, mount)
}

fn data_volume(agent: &Agent) -> Option<Volume> {
    if agent.has_claim() {
        let source = PersistentVolumeClaimVolumeSource {
            claim_name: claim_name(agent),
            read_only: None,
        };
        Some(Volume {
            persistent_volume_claim: Some(source),
            ..volume("data")
        })
    } else if agent.is_ephemeral() {
        Some(Volume {
            empty_dir: Some(EmptyDirVolumeSource::default()),
            ..volume("data")
        })
    } else {
        None
    }
}

fn secret_names<'a>(agent: &'a Agent, bundle: &'a Bundle) -> BTreeSet<&'a ObjectName> {
    let mut names: BTreeSet<_> = bundle.secret_refs().map(|secret| &secret.name).collect();
    names.extend(&bundle.standby_secrets);
    if let Some(postgres) = agent.postgres() {
        names.insert(&postgres.url_secret_ref.name);
        names.extend(postgres.ca_secret_ref.iter().map(|secret| &secret.name));
    }
    names
}

/// A token for each Agent of the cluster that this one delegates to, and for each shared model.
fn tokens(bundle: &Bundle) -> Vec<VolumeProjection> {
    let mut audiences = BTreeMap::new();
    for delegate in &bundle.delegates {
        if let (Some(file), Some(namespace)) = (delegate.token_file(), &delegate.namespace) {
            audiences.insert(file, Audience::Call.of(namespace, &delegate.name));
        }
    }
    for name in bundle.models().filter_map(ModelConfigSpec::shared_model) {
        audiences.insert(stand_in_name(name), model_audience(name));
    }
    let projection = |(path, audience)| VolumeProjection {
        service_account_token: Some(ServiceAccountTokenProjection {
            path,
            audience: Some(audience),
            expiration_seconds: Some(3600),
        }),
        ..Default::default()
    };
    audiences.into_iter().map(projection).collect()
}
