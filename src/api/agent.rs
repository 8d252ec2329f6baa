use k8s_openapi::api::core::v1::ObjectReference;
use kube::{CustomResource, Resource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Access, AgentBudget, AgentContainer, AgentStatus, BoundedInt, ClusterModelConfig, Duration, HttpUrl,
    LongString, ModelName, NamespaceName, ObjectName, Postgres, PushNotifications, ShortString, Storage,
    ToolRef, ToolServer, Workload, hosted_tools_of,
    scalars::{SERVICE_NAME, unique},
    stands_in_for,
};

/// What the agent does, who may call it and how it runs.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "cardinal.dev",
    version = "v1alpha1",
    kind = "Agent",
    namespaced,
    status = "AgentStatus",
    shortname = "cag",
    category = "cardinal",
    scale(spec_replicas_path = ".spec.deployment.replicas", status_replicas_path = ".status.replicas", label_selector_path = ".status.selector"),
    doc = "An AI agent, served over A2A, whose status holds what it has spent.",
    validation = Rule::new(format!("self.metadata.name.matches('{SERVICE_NAME}')")).message(
        "metadata.name must suit a Service: at most 63 lowercase letters, digits and '-', starting with a letter"
    ),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Model", type_ = "string", json_path = ".status.summary.model"),
    printcolumn(name = "Tasks", type_ = "integer", json_path = ".status.summary.tasks"),
    printcolumn(name = "Running", type_ = "string", json_path = ".status.summary.running"),
    printcolumn(name = "Tokens", type_ = "integer", json_path = ".status.usage.totalTokens"),
    printcolumn(name = "Cost", type_ = "string", json_path = ".status.summary.cost"),
    printcolumn(name = "Unreported", type_ = "integer", json_path = ".status.usage.unreportedCalls"),
    printcolumn(name = "Degraded", type_ = "string", json_path = ".status.conditions[?(@.type==\"Degraded\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "URL", type_ = "string", json_path = ".status.url", priority = 1),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message", priority = 1)
)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "!(has(self.storage) && has(self.storage.ephemeral) && has(self.budget) && (has(self.budget.perDay) || has(self.budget.perMonth)))",
        "message": "budget.perDay and budget.perMonth need storage that outlives the pod, which ephemeral does not",
    },
    {
        "rule": "has(self.systemMessage) != has(self.container)",
        "message": "set exactly one of systemMessage and container",
    },
    {
        "rule": "!has(self.container) || !(has(self.tools) || has(self.promptSources) || has(self.outputSchema) || has(self.fallbackModelConfigs) || has(self.maxToolResultBytes) || (has(self.askUser) && self.askUser))",
        "message": "a container runs its own loop, so it takes no tools, promptSources, outputSchema, fallbackModelConfigs, maxToolResultBytes or askUser",
    },
    replicas_rule(),
]))]
#[serde(rename_all = "camelCase")]
pub struct AgentSpec {
    /// What the agent does. It goes on the public Agent Card.
    pub description: LongString,
    /// The instructions that the model gets before every conversation.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 200_000))]
    pub system_message: Option<String>,
    /// An image of your own that serves A2A, in place of `systemMessage` and `tools`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<Box<AgentContainer>>,
    /// ConfigMaps of this namespace from which `systemMessage` takes fragments, by
    /// `{{include "ALIAS/KEY"}}`. Without any, the message is plain text.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub prompt_sources: Vec<PromptSource>,
    /// The name of the ModelConfig to use, in this namespace, or `cluster/NAME` for a ClusterModelConfig.
    pub model_config: ModelName,
    /// ModelConfigs to try in turn when a call has failed, retries included, before writing any text.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 4))]
    pub fallback_model_configs: Vec<ModelName>,
    /// A JSON Schema that the answer must fit. A task then ends with a data part, or fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
    pub output_schema: Option<serde_json::Map<String, serde_json::Value>>,
    /// Lets callers ask to be notified when a task ends or pauses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub push_notifications: Option<PushNotifications>,
    /// The skills on the Agent Card. Defaults to a container's own, or to one skill made from the name and description.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(
        length(max = 64),
        extend("x-kubernetes-validations" = unique("id"))
    )]
    pub skills: Vec<Skill>,
    /// The MCP servers and agents that the model may call.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub tools: Vec<ToolRef>,
    /// Gives the model the tool `ask_user`, which pauses the task until the caller answers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ask_user: bool,
    /// The most bytes of a tool's result that the model gets; a marker shows the cut. Defaults to
    /// 65536.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tool_result_bytes: Option<BoundedInt<256, 4_194_304>>,
    /// The most tasks that one pod runs at once; more get HTTP 503. Defaults to 10000. The pod's memory
    /// limit may allow fewer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_running_tasks: Option<BoundedInt<1, 100_000>>,
    /// Limits on spending. Without it, a task may make 50 model calls in 15 minutes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<AgentBudget>,
    /// What else the Agent Card says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub card: Option<Card>,
    /// Who may call the agent. It replaces the default, which is every ServiceAccount of this
    /// namespace, so an empty one admits only the administrator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub access: Option<Access>,
    /// Where tasks and the ledger are kept. Defaults to a volume of 1Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<Storage>,
    /// How the agent's pod runs. Changing it replaces the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = {}))]
    pub deployment: Option<Workload>,
    /// The emergency stop: true cancels running tasks and rejects new ones. Tasks and totals stay
    /// readable.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspend: bool,
}

pub(super) fn replicas_rule() -> serde_json::Value {
    serde_json::json!({
        "rule": "!has(self.deployment) || !has(self.deployment.replicas) || self.deployment.replicas <= 1 || (has(self.storage) && has(self.storage.postgres) && !(has(self.storage.postgres.adoptVolume) && self.storage.postgres.adoptVolume))",
        "message": "spec.deployment.replicas above 1 needs storage.postgres, without adoptVolume"
    })
}

impl AgentSpec {
    /// For what is deployed as an Agent is, and runs no tasks.
    pub(super) fn of_stand_in(deployment: Workload) -> Self {
        Self {
            description: LongString(String::new()),
            system_message: None,
            container: None,
            prompt_sources: Vec::new(),
            model_config: ModelName(String::new()),
            fallback_model_configs: Vec::new(),
            output_schema: None,
            push_notifications: None,
            skills: Vec::new(),
            tools: Vec::new(),
            ask_user: false,
            max_tool_result_bytes: None,
            max_running_tasks: None,
            budget: None,
            card: None,
            access: Some(Access::default()),
            storage: None,
            deployment: Some(deployment),
            suspend: false,
        }
    }
}

impl Agent {
    /// The ClusterModelConfig's name, if this is its stand-in.
    pub fn stands_in_for(&self) -> Option<&str> {
        stands_in_for(self.metadata.name.as_deref()?)
    }

    /// The ToolServer's name, if this is its stand-in.
    pub fn hosted_tools(&self) -> Option<&str> {
        hosted_tools_of(self.metadata.name.as_deref()?)
    }

    /// The object that people see: the Agent, or what it stands in for.
    pub fn reference(&self) -> ObjectReference {
        let own = self.object_ref(&());
        if let Some(name) = self.hosted_tools() {
            return ObjectReference {
                kind: Some(ToolServer::kind(&()).into()),
                name: Some(name.into()),
                ..own
            };
        }
        match self.stands_in_for() {
            Some(name) => ObjectReference {
                kind: Some(ClusterModelConfig::kind(&()).into()),
                name: Some(name.into()),
                namespace: None,
                ..own
            },
            None => own,
        }
    }

    /// Its model's name, and then its fallbacks'.
    pub fn model_names(&self) -> impl Iterator<Item = &ModelName> {
        [&self.spec.model_config]
            .into_iter()
            .chain(&self.spec.fallback_model_configs)
    }

    /// Whether it has never named any but shared models. A team cannot write the status.
    pub fn has_shared_models_only(&self) -> bool {
        let status = self.status.as_ref();
        self.stands_in_for().is_none()
            && self
                .model_names()
                .all(|name| name.starts_with(super::SHARED_PREFIX))
            && status.is_none_or(|status| status.shared_models_only || status.conditions.is_empty())
    }

    pub fn storage_class(&self) -> Option<&str> {
        self.spec
            .storage
            .as_ref()?
            .volume
            .as_ref()?
            .storage_class_name
            .as_deref()
    }

    /// The stores that its status knows of.
    pub fn stores(&self) -> &[super::StoreTotals] {
        self.status.as_ref().map_or(&[], |status| &status.stores)
    }

    pub fn namespace_name(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or("default")
    }

    /// The name of the Deployment and the Service.
    pub fn workload_name(&self) -> String {
        let chosen = self
            .spec
            .deployment
            .as_ref()
            .and_then(|workload| workload.name.as_ref());
        chosen.map_or_else(|| self.name_any(), ToString::to_string)
    }

    pub fn service_account_name(&self) -> String {
        let chosen = self
            .spec
            .deployment
            .as_ref()
            .and_then(|workload| workload.service_account_name.as_ref());
        chosen.map_or_else(|| self.workload_name(), ToString::to_string)
    }

    pub fn access(&self) -> Access {
        let own_namespace = || Access {
            namespaces: vec![NamespaceName(self.namespace_name().into())],
            ..Access::default()
        };
        self.spec.access.clone().unwrap_or_else(own_namespace)
    }

    /// The namespace and name of each Agent in the cluster that this one delegates to.
    pub fn delegates(&self) -> impl Iterator<Item = (&str, &str)> {
        let references = self
            .spec
            .tools
            .iter()
            .filter_map(|tool| tool.agent.as_ref())
            .filter(|it| it.url.is_none());
        references.map(|it| {
            (
                it.namespace.as_deref().unwrap_or(self.namespace_name()),
                &*it.name,
            )
        })
    }

    /// The names of the ToolServers that it uses.
    pub fn tool_servers(&self) -> impl Iterator<Item = &str> {
        self.spec
            .tools
            .iter()
            .filter_map(|tool| Some(&*tool.server.as_ref()?.name))
    }

    pub fn names_tool_server(&self, namespace: &str, name: &str) -> bool {
        self.namespace_name() == namespace && self.tool_servers().any(|used| used == name)
    }

    /// Whether no controller has reported on it yet.
    pub fn is_new(&self) -> bool {
        self.status
            .as_ref()
            .is_none_or(|status| status.conditions.is_empty())
    }

    pub fn replicas(&self) -> u64 {
        self.spec
            .deployment
            .as_ref()
            .and_then(|workload| workload.replicas)
            .map_or(1, |replicas| replicas.0)
    }

    pub fn drain_timeout(&self) -> Duration {
        self.spec
            .deployment
            .as_ref()
            .and_then(|workload| workload.drain_timeout)
            .unwrap_or(Duration::seconds(25))
    }

    pub fn postgres(&self) -> Option<&Postgres> {
        self.spec.storage.as_ref()?.postgres.as_ref()
    }

    /// Whether its pod mounts a volume claim.
    pub fn has_claim(&self) -> bool {
        !self.is_ephemeral() && self.postgres().is_none_or(|postgres| postgres.adopt_volume)
    }

    pub fn is_ephemeral(&self) -> bool {
        self.spec
            .storage
            .as_ref()
            .is_some_and(|storage| storage.ephemeral.is_some())
    }
}

/// A ConfigMap whose keys are fragments of prompts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PromptSource {
    /// The ConfigMap's name.
    pub config_map: ObjectName,
    /// What `include` calls it. Defaults to its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<ShortString>,
}

/// Something that the agent can do, as its card lists it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Skill {
    /// An identifier, unique in this agent.
    #[schemars(length(min = 1, max = 64))]
    pub id: String,
    /// A name for people.
    pub name: ShortString,
    /// What the skill does.
    pub description: LongString,
    /// Keywords for finding the skill. Defaults to its id.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub tags: Vec<ShortString>,
    /// Requests that the skill can handle.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub examples: Vec<LongString>,
}

/// Fields of the Agent Card.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Card {
    /// The URL at which callers outside the cluster reach the agent; it may have a path. Callers that
    /// come by the Service are given the Service's URL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<HttpUrl>,
    /// The `host:port` at which callers outside the cluster reach gRPC, which cannot share a path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grpc_address: Option<ShortString>,
    /// Whether the card also has A2A 0.3's fields. Defaults to true. Turn it off for a validator that
    /// refuses unknown fields.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub v03: Option<bool>,
    /// The agent's version, as a string. Defaults to `1.0.0`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<ShortString>,
    /// Where the agent's documentation is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub documentation_url: Option<HttpUrl>,
    /// Where the agent's icon is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub icon_url: Option<HttpUrl>,
}
