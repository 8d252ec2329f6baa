use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Agent, AgentSpec, AgentStatus, Duration, Ephemeral, Header, HttpUrl, LongString, NamespaceName,
    ObjectName, SecretKeyRef, ServiceName, Storage, ToolContainer, ToolName, Workload, scalars::rule,
};

/// No Agent's name has a dot.
const STAND_IN_PREFIX: &str = "tools.";

/// Where an MCP server is, or the image that is run for it.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "cardinal.dev",
    version = "v1alpha1",
    kind = "ToolServer",
    namespaced,
    status = "ToolServerStatus",
    shortname = "cts",
    category = "cardinal",
    doc = "An MCP server that Agents in the same namespace can use.",
    validation = Rule::new("!has(self.spec.container) || self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,55}[a-z0-9])?$')")
        .message("with a container, metadata.name must suit a Service: at most 57 lowercase letters, digits and '-'"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Tools", type_ = "integer", json_path = ".status.toolCount"),
    printcolumn(name = "URL", type_ = "string", json_path = ".spec.url"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Image", type_ = "string", json_path = ".spec.container.image", priority = 1),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message", priority = 1)
)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.url) != has(self.container)", "message": "set exactly one of url and container"},
    {
        "rule": "has(self.url) ? !has(self.deployment) : !has(self.caSecretRef)",
        "message": "deployment is for a container, and caSecretRef for a url",
    },
    {
        "rule": "!has(self.deployment) || !has(self.deployment.replicas) || self.deployment.replicas <= 1",
        "message": "deployment.replicas may be 0 or 1, as a session lives in one process",
    },
]))]
#[serde(rename_all = "camelCase")]
pub struct ToolServerSpec {
    /// The server's endpoint, for streamable HTTP or legacy SSE.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<HttpUrl>,
    /// An image to run, in place of `url`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<Box<ToolContainer>>,
    /// How the container's pod runs, as an Agent's. Its `name`, which is also its ServiceAccount's, defaults to `tools-NAME`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<Box<Workload>>,
    /// HTTP headers for every request.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub headers: Vec<Header>,
    /// A PEM bundle of private certificate authorities, in a Secret of this namespace. It replaces
    /// the public ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_secret_ref: Option<SecretKeyRef>,
    /// The longest that one tool call may take, such as `1m`.
    #[serde(default = "default_timeout")]
    pub timeout: Duration,
}

/// Whether the server answers, and with which tools.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ToolServerStatus {
    /// The generation that the conditions describe; -1 until the controller has seen the ToolServer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Ready`, with `Reconciling` or `Stalled` while it is false. A `url` is judged by the Agents that use it, and
    /// with none its reason is `Unused`. `ImageExposed` says that a container can be reached around Cardinal.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The names of its first 256 tools, as it last listed them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<String>,
    /// How many tools it has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_count: Option<u64>,
}

pub fn tools_stand_in_name(tool_server: &str) -> String {
    format!("{STAND_IN_PREFIX}{tool_server}")
}

/// The ToolServer's name, if this is a stand-in's.
pub fn hosted_tools_of(agent: &str) -> Option<&str> {
    agent.strip_prefix(STAND_IN_PREFIX)
}

impl ToolServer {
    /// The Agent whose objects its container's are made and judged as. No such object exists.
    pub fn stand_in(&self) -> Agent {
        let name = self.name_any();
        let mut workload = self.spec.deployment.as_deref().cloned().unwrap_or_default();
        workload
            .name
            .get_or_insert_with(|| ServiceName(format!("tools-{name}")));
        let storage = Storage {
            ephemeral: Some(Ephemeral {}),
            ..Storage::default()
        };
        let mut metadata = self.metadata.clone();
        metadata.name = Some(tools_stand_in_name(&name));
        Agent {
            metadata,
            spec: AgentSpec {
                storage: Some(storage),
                ..AgentSpec::of_stand_in(workload)
            },
            status: self.status.as_ref().map(|status| AgentStatus {
                conditions: status.conditions.clone(),
                ..AgentStatus::default()
            }),
        }
    }
}

fn default_timeout() -> Duration {
    Duration::seconds(60)
}

/// A source of tools: an MCP server or another agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rule("has(self.server) != has(self.agent)", "set exactly one of server and agent")))]
pub struct ToolRef {
    /// The tools of a ToolServer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<ServerRef>,
    /// An agent to delegate to, as one tool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<AgentRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServerRef {
    /// The ToolServer's name, in this namespace.
    pub name: ObjectName,
    /// The only tools that the model may call. Left out, it may call all that the server has.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 128))]
    pub tool_names: Vec<ToolName>,
    /// Tools that run only when a person approves the call.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128))]
    pub require_approval: Vec<ToolName>,
    /// This agent's own HTTP headers. They replace the ToolServer's of the same name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub headers: Vec<Header>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rule(
    "has(self.url) ? !has(self.__namespace__) : !has(self.headers) && !has(self.caSecretRef)",
    "namespace is for an Agent in the cluster, and headers and caSecretRef are for one with a url",
)))]
#[serde(rename_all = "camelCase")]
pub struct AgentRef {
    /// The Agent's name, and the name of the tool. With `url`, it only names the tool.
    pub name: ObjectName,
    /// The Agent's namespace. Defaults to this one. Its `access` must admit this agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<NamespaceName>,
    /// The JSON-RPC endpoint of any A2A 1.0 or 0.3 agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<HttpUrl>,
    /// What the model is told about the agent. Defaults to the agent's own description.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<LongString>,
    /// HTTP headers for `url`, such as `Authorization` from a Secret.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub headers: Vec<Header>,
    /// A PEM bundle of private certificate authorities for `url`, in a Secret of this namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_secret_ref: Option<SecretKeyRef>,
}
