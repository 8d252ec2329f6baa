//! A team's own image, as the second container of a pod.

use k8s_openapi::{
    api::core::v1::{
        ConfigMapVolumeSource, Container, EnvVar, HTTPGetAction, KeyToPath, Lifecycle, LifecycleHandler,
        PodSpec, SecurityContext, Volume, VolumeMount,
    },
    apimachinery::pkg::util::intstr::IntOrString,
};

use super::{
    bundle_name,
    front::stdio_volume,
    pod::{container_security, read_only, volume},
    resources,
};
use crate::{
    api::{self, Agent, AgentContainer, McpTransport, ModelConfigSpec, ToolContainer},
    bundle::{DRAINED_PATH, FRONT_PORT, IMAGE_CONTAINER, MODEL_PROXY_PORT, paths},
    compile::{
        PYTHON_HOOK_FILE, agent_variables,
        container::{guarded_secrets, screen},
        tool_variables, unless_empty,
    },
};

/// Before the names of the image's volumes, so that its mounts can name none of Cardinal's.
const VOLUME_PREFIX: &str = "image-";
const HOOK_DIR: &str = "/.cardinal/python";
const STDIO_PROGRAM: &str = "cardinal-stdio";

pub(super) fn add_agent(pod: &mut PodSpec, agent: &Agent, spec: &AgentContainer, model: &ModelConfigSpec) {
    let spec = AgentContainer {
        container: screen(&spec.container, &guarded_secrets(agent, model)).container,
        ..spec.clone()
    };
    let variables = agent_variables(
        &spec,
        model,
        &format!("http://127.0.0.1:{MODEL_PROXY_PORT}"),
        HOOK_DIR,
    );
    let mut container = image(pod, &spec.container, variables);
    if spec.instrument.is_some() {
        let hook = KeyToPath {
            key: PYTHON_HOOK_FILE.into(),
            path: PYTHON_HOOK_FILE.into(),
            mode: None,
        };
        let source = ConfigMapVolumeSource {
            name: bundle_name(agent),
            items: Some(vec![hook]),
            ..Default::default()
        };
        let (hook, mount) = read_only(
            Volume {
                config_map: Some(source),
                ..volume("hook")
            },
            HOOK_DIR,
        );
        pod.volumes.get_or_insert_default().push(hook);
        container.volume_mounts.get_or_insert_default().push(mount);
    }
    pod.containers.push(container);
}

pub(super) fn add_tools(pod: &mut PodSpec, spec: &ToolContainer) {
    let screened = screen(&spec.container, &[]).container;
    let mut container = image(pod, &screened, tool_variables(&screened, spec.transport));
    if spec.transport == McpTransport::Stdio {
        // Standard input cannot cross containers, so a program of ours goes in beside the server.
        let (_, mount) = stdio_volume();
        let front = &pod.containers[0];
        pod.init_containers = Some(vec![Container {
            name: "install".into(),
            image: front.image.clone(),
            image_pull_policy: front.image_pull_policy.clone(),
            command: Some(
                [STDIO_PROGRAM, "install", paths::STDIO_DIR]
                    .map(String::from)
                    .into(),
            ),
            resources: front.resources.clone(),
            security_context: front.security_context.clone(),
            termination_message_policy: front.termination_message_policy.clone(),
            volume_mounts: Some(vec![mount.clone()]),
            ..Default::default()
        }]);
        let supervisor = [
            format!("{}/{STDIO_PROGRAM}", paths::STDIO_DIR),
            "serve".into(),
            paths::STDIO_SOCKET.into(),
        ];
        container.command = Some([&supervisor[..], &screened.command].concat());
        container.volume_mounts.get_or_insert_default().push(mount);
    }
    pod.containers.push(container);
}

/// Also adds its volumes to the pod.
fn image(pod: &mut PodSpec, spec: &api::Container, mut variables: Vec<EnvVar>) -> Container {
    pod.volumes
        .get_or_insert_default()
        .extend(spec.volumes.iter().cloned().map(|given| Volume {
            config_map: given.config_map,
            secret: given.secret,
            empty_dir: given.empty_dir,
            persistent_volume_claim: given.persistent_volume_claim,
            ..volume(&format!("{VOLUME_PREFIX}{}", given.name))
        }));
    let mounts = spec.volume_mounts.iter().map(|mount| VolumeMount {
        name: format!("{VOLUME_PREFIX}{}", mount.name),
        ..mount.clone()
    });
    // The image does not know the pod's user, whose home would be the root folder.
    if spec.run_as_user.is_none() && variables.iter().all(|variable| variable.name != "HOME") {
        variables.insert(
            0,
            EnvVar {
                name: "HOME".into(),
                value: Some("/tmp".into()),
                value_from: None,
            },
        );
    }
    let drained = HTTPGetAction {
        path: Some(DRAINED_PATH.into()),
        port: IntOrString::Int(FRONT_PORT.into()),
        ..Default::default()
    };
    Container {
        name: IMAGE_CONTAINER.into(),
        image: Some(spec.image.to_string()),
        image_pull_policy: spec.image_pull_policy.map(|policy| format!("{policy:?}")),
        command: unless_empty(spec.command.clone()),
        args: unless_empty(spec.args.clone()),
        env: Some(variables),
        env_from: unless_empty(spec.env_from.clone()),
        resources: spec.resources.clone().map(resources::as_written),
        volume_mounts: unless_empty(mounts.collect()),
        lifecycle: Some(Lifecycle {
            pre_stop: Some(LifecycleHandler {
                http_get: Some(drained),
                ..Default::default()
            }),
            ..Default::default()
        }),
        security_context: Some(SecurityContext {
            read_only_root_filesystem: None,
            run_as_user: spec.run_as_user.map(|user| user.0 as i64),
            run_as_non_root: spec.run_as_user.map(|user| user.0 != 0),
            ..container_security()
        }),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..Default::default()
    }
}
