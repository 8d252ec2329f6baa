//! A team's own image, which runs beside Cardinal's.

use k8s_openapi::api::core::v1::{
    ConfigMapVolumeSource, EmptyDirVolumeSource, EnvFromSource, EnvVar, PersistentVolumeClaimVolumeSource,
    SecretVolumeSource, VolumeMount,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Resources;
use crate::api::{
    BoundedInt, ImageName, ShortString, UrlPath,
    scalars::{rule, unique},
};

const DEFAULT_PORT: u16 = 8080;

/// What an Agent's and a ToolServer's containers have in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Container {
    /// The image to run.
    pub image: ImageName,
    /// When nodes pull it. Defaults as in a pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_pull_policy: Option<PullPolicy>,
    /// Replaces the image's entrypoint. `cardinal run --exec` runs it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 256))]
    pub command: Vec<String>,
    /// The command's arguments. `$(PORT)` and other variables are expanded, as in a pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub args: Vec<String>,
    /// Environment variables, as in a pod. They replace those that Cardinal sets.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub env: Vec<EnvVar>,
    /// ConfigMaps and Secrets whose every key is a variable, as in a pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub env_from: Vec<EnvFromSource>,
    /// The port that the image listens on, which it is told in `PORT`. Defaults to 8080.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<BoundedInt<1, 65_535>>,
    /// The path of its endpoint. Defaults to what an agent's card says, and to `/mcp` for tools.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<UrlPath>,
    /// The container's resources. There are none by default, but for a LimitRange's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    /// The user that the image runs as. Defaults to the pod's, with `HOME` at `/tmp`. The restricted Pod Security
    /// level refuses 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_as_user: Option<BoundedInt<0, 2_147_483_647>>,
    /// Volumes that only this container can mount.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), extend("x-kubernetes-validations" = unique("name")))]
    pub volumes: Vec<ContainerVolume>,
    /// Where those are mounted, as in a pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub volume_mounts: Vec<VolumeMount>,
}

impl Container {
    pub fn has_claim(&self) -> bool {
        self.volumes
            .iter()
            .any(|volume| volume.persistent_volume_claim.is_some())
    }

    pub fn port(&self) -> u16 {
        self.port.map_or(DEFAULT_PORT, |port| port.0 as u16)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

/// A volume, as in a pod. Other kinds could reach the node, or mint tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rule(
    "[has(self.configMap), has(self.secret), has(self.emptyDir), has(self.persistentVolumeClaim)].exists_one(it, it)",
    "set exactly one of configMap, secret, emptyDir and persistentVolumeClaim",
)))]
#[serde(rename_all = "camelCase")]
pub struct ContainerVolume {
    /// What `volumeMounts` calls it.
    #[schemars(length(max = 57), pattern("^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub name: String,
    /// A ConfigMap's keys, as files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config_map: Option<ConfigMapVolumeSource>,
    /// A Secret's keys, as files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<SecretVolumeSource>,
    /// A folder that ends with the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub empty_dir: Option<EmptyDirVolumeSource>,
    /// A claim that exists already.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub persistent_volume_claim: Option<PersistentVolumeClaimVolumeSource>,
}

/// An image that serves A2A 1.0 or 0.3 over JSON-RPC. It finds its model by the SDKs' own variables, and never has the key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AgentContainer {
    #[serde(flatten)]
    pub container: Container,
    /// Makes a Python image tell which task each model call is for, with no change to it. It sets `PYTHONPATH`, so
    /// repeat the image's own in `env`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instrument: Option<Language>,
    /// How many tasks the image is given at once; the others wait. Set it to 1 for an image that does not pass the
    /// trace id on to its model calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrent_tasks: Option<BoundedInt<1, 100_000>>,
    /// Top-level fields of a model request to pass on, beside the known ones. List only those that cannot raise a
    /// call's cost.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub allowed_fields: Vec<ShortString>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Language {
    Python,
}

/// An MCP server's image. Only the Agents that name the ToolServer can call it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rule(
    "self.transport != 'Stdio' || (has(self.command) && !has(self.port) && !has(self.path))",
    "transport Stdio needs a command, and takes no port or path; for a server that listens, set transport to HTTP",
)))]
#[serde(rename_all = "camelCase")]
pub struct ToolContainer {
    #[serde(flatten)]
    pub container: Container,
    /// How the server is spoken to. `HTTP` covers streamable HTTP and legacy SSE.
    #[serde(default)]
    pub transport: McpTransport,
}

impl ToolContainer {
    pub fn path(&self) -> &str {
        self.container.path.as_deref().unwrap_or("/mcp")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum McpTransport {
    #[default]
    Stdio,
    #[serde(rename = "HTTP")]
    Http,
}
