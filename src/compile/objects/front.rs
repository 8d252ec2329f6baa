//! What Cardinal's own container is given, in an agent's pod and in a ToolServer's.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{
    ConfigMapVolumeSource, EmptyDirVolumeSource, PersistentVolumeClaimVolumeSource, ProjectedVolumeSource,
    SecretVolumeSource, ServiceAccountTokenProjection, Volume, VolumeMount, VolumeProjection,
};
use serde_json::json;

use super::{
    bundle_name, claim_name,
    pod::{Front, read_only, volume},
};
use crate::{
    api::{Agent, McpTransport, ModelConfigSpec, ObjectName, ToolContainer, stand_in_name},
    bundle::{
        Audience, Bundle, FRONT_PORT, HostedTools, PORT, POSTGRES_FLAG, model_audience, paths, tools_audience,
    },
    compile::unless_empty,
};

pub(super) fn of_agent(agent: &Agent, bundle: &Bundle) -> Front {
    let mut front = Front {
        args: vec!["serve".into(), drain_flag(agent)],
        port: PORT,
        volumes: Vec::new(),
    };
    front.args.extend(
        agent
            .postgres()
            .map(|postgres| format!("{POSTGRES_FLAG}={}", json!(postgres))),
    );
    if let Some(spec) = &agent.spec.container {
        front.args.push(image_flag(
            spec.container.port(),
            spec.container.path.as_deref().unwrap_or("/"),
        ));
        front.port = FRONT_PORT;
    }
    front
        .volumes
        .extend(data_volume(agent).map(|data| writable(data, paths::DATA_DIR)));
    front
        .volumes
        .extend(bundle_and_secrets(agent, secret_names(agent, bundle)));
    if let Some(sources) = unless_empty(tokens(bundle)) {
        let source = ProjectedVolumeSource {
            sources: Some(sources),
            default_mode: None,
        };
        front.volumes.push(read_only(
            Volume {
                projected: Some(source),
                ..volume("tokens")
            },
            paths::TOKENS_DIR,
        ));
    }
    front
}

pub(super) fn of_tools(stand_in: &Agent, spec: &ToolContainer, bundle: &HostedTools) -> Front {
    let secrets = bundle
        .headers
        .iter()
        .filter_map(|header| Some(&header.secret_ref.as_ref()?.name));
    let mut front = Front {
        args: vec!["serve-tools".into(), drain_flag(stand_in)],
        port: FRONT_PORT,
        volumes: bundle_and_secrets(stand_in, secrets.collect()),
    };
    match spec.transport {
        McpTransport::Http => front.args.push(image_flag(spec.container.port(), spec.path())),
        McpTransport::Stdio => front.volumes.push(stdio_volume()),
    }
    front
}

pub(super) fn stdio_volume() -> (Volume, VolumeMount) {
    writable(
        Volume {
            empty_dir: Some(EmptyDirVolumeSource::default()),
            ..volume("stdio")
        },
        paths::STDIO_DIR,
    )
}

fn drain_flag(agent: &Agent) -> String {
    format!("--drain-seconds={}", agent.drain_timeout().0.as_secs())
}

/// It is not in the bundle, which a pod gets while its successor is starting.
fn image_flag(port: u16, path: &str) -> String {
    format!("--image-url=http://localhost:{port}{path}")
}

fn writable(volume: Volume, path: &str) -> (Volume, VolumeMount) {
    let mount = VolumeMount {
        name: volume.name.clone(),
        mount_path: path.into(),
        ..Default::default()
    };
    (volume, mount)
}

fn bundle_and_secrets(agent: &Agent, secrets: BTreeSet<&ObjectName>) -> Vec<(Volume, VolumeMount)> {
    let source = ConfigMapVolumeSource {
        name: bundle_name(agent),
        ..Default::default()
    };
    let mut volumes = vec![read_only(
        Volume {
            config_map: Some(source),
            ..volume("bundle")
        },
        paths::BUNDLE_DIR,
    )];
    for (index, secret) in secrets.into_iter().enumerate() {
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
    volumes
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

/// A token for each Agent of the cluster that this one delegates to, each hosted ToolServer and each shared model.
fn tokens(bundle: &Bundle) -> Vec<VolumeProjection> {
    let mut audiences = BTreeMap::new();
    for delegate in &bundle.delegates {
        if let (Some(file), Some(namespace)) = (delegate.token_file(), &delegate.namespace) {
            audiences.insert(file, Audience::Call.of(namespace, &delegate.name));
        }
    }
    for server in &bundle.servers {
        audiences.extend(
            server
                .token_file()
                .map(|file| (file, tools_audience(&bundle.namespace, &server.name))),
        );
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
