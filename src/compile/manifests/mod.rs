//! Reads manifests as `kubectl apply` and the API server would.

pub(super) mod documents;
pub(super) mod validate;

use std::{cell::OnceCell, collections::BTreeMap, fmt, sync::LazyLock};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::{
    documents::{Outline, Position},
    validate::{Rules, nearest},
};
use super::{Broken, Catalog, Fragments, drop_nulls};
use crate::{
    accounting::{Pricing, TeamBudget},
    api::{
        API_VERSION, Agent, AnyBudget, Budget, ClusterBudget, ClusterModelConfig, GROUP, Labels, ModelConfig,
        ModelConfigSpec, PriceCorrection, Spender, ToolContainer, ToolServer,
    },
    bundle::ImageCard,
};

const KINDS: [&str; 7] = [
    "Agent",
    "Budget",
    "ClusterBudget",
    "ClusterModelConfig",
    "ModelConfig",
    "PriceCorrection",
    "ToolServer",
];

pub(super) static AGENT_RULES: LazyLock<Rules> = LazyLock::new(Rules::of::<Agent>);
static BUDGET_RULES: LazyLock<Rules> = LazyLock::new(Rules::of::<Budget>);
static CLUSTER_BUDGET_RULES: LazyLock<Rules> = LazyLock::new(Rules::of::<ClusterBudget>);
static SHARED_MODEL_RULES: LazyLock<Rules> = LazyLock::new(Rules::of::<ClusterModelConfig>);
static PRICE_CORRECTION_RULES: LazyLock<Rules> = LazyLock::new(Rules::of::<PriceCorrection>);
static MODEL_CONFIG_RULES: LazyLock<Rules> = LazyLock::new(Rules::of::<ModelConfig>);
static TOOL_SERVER_RULES: LazyLock<Rules> = LazyLock::new(Rules::of::<ToolServer>);

pub(super) fn rules_of(kind: &str) -> Option<&'static Rules> {
    let rules = [
        &AGENT_RULES,
        &BUDGET_RULES,
        &CLUSTER_BUDGET_RULES,
        &SHARED_MODEL_RULES,
        &MODEL_CONFIG_RULES,
        &PRICE_CORRECTION_RULES,
        &TOOL_SERVER_RULES,
    ];
    Some(rules[KINDS.iter().position(|known| *known == kind)?])
}

#[derive(Clone, Debug, PartialEq)]
pub struct ManifestError {
    /// The file and, where known, the line and the object.
    pub place: String,
    pub field: String,
    pub message: String,
}

impl fmt::Display for ManifestError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.field.as_str() {
            "" => write!(formatter, "{}: {}", self.place, self.message),
            field => write!(formatter, "{}: {field}: {}", self.place, self.message),
        }
    }
}

struct File {
    name: String,
    text: String,
    outline: OnceCell<Outline>,
}

#[derive(Clone)]
struct Place {
    /// A position in `files`.
    file: usize,
    position: Position,
    object: String,
}

/// A namespace and a name.
type Key = (String, String);

/// The objects of some files that Cardinal has a use for, and all that is wrong with them.
#[derive(Default)]
pub struct Manifests {
    /// In file order.
    pub agents: Vec<Agent>,
    pub budgets: Vec<Budget>,
    /// In file order.
    pub shared_models: Vec<ClusterModelConfig>,
    /// These are only checked: what they select is not in the files.
    cluster_budgets: Vec<ClusterBudget>,
    corrections: Vec<PriceCorrection>,
    pub errors: Vec<ManifestError>,
    pub warnings: Vec<ManifestError>,
    models: BTreeMap<Key, ModelConfigSpec>,
    tool_servers: BTreeMap<Key, ToolServer>,
    /// Positions in `agents`.
    agent_positions: BTreeMap<Key, usize>,
    secrets: BTreeMap<Key, Secret>,
    namespaces: BTreeMap<String, Labels>,
    config_maps: BTreeMap<Key, Fragments>,
    files: Vec<File>,
    places: BTreeMap<(String, Key), Place>,
}

impl Manifests {
    /// Adds a file's YAML or JSON documents. Those without a namespace get `namespace`.
    pub fn read(&mut self, name: String, text: String, namespace: &str) {
        let objects = documents::read_objects(&text, serde_saphyr::DuplicateKeyPolicy::Error);
        let file = self.files.len();
        self.files.push(File {
            name: name.clone(),
            text,
            outline: OnceCell::new(),
        });
        match objects {
            Ok(objects) => objects.into_iter().for_each(|(position, object)| {
                self.add(
                    Place {
                        file,
                        object: format!("document {}", position[0] + 1),
                        position,
                    },
                    object,
                    namespace,
                )
            }),
            Err(message) => self.errors.push(ManifestError {
                place: name,
                field: String::new(),
                message,
            }),
        }
    }

    /// Objects named `main` in the namespace `team`. An Agent gets the fields that it must have.
    #[cfg(test)]
    pub fn of_specs(specs: impl IntoIterator<Item = (&'static str, Value)>) -> Self {
        let mut manifests = Self::default();
        for (kind, mut spec) in specs {
            if let ("Agent", Some(fields)) = (kind, spec.as_object_mut()) {
                for field in ["description", "systemMessage", "modelConfig"] {
                    fields.entry(field).or_insert("main".into());
                }
            }
            let object = serde_json::json!({"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": "main"}, "spec": spec});
            manifests.read(kind.into(), object.to_string(), "team");
        }
        assert_eq!(manifests.errors, []);
        manifests
    }

    /// Whether the files have nothing of Cardinal's.
    pub fn is_empty(&self) -> bool {
        self.agents.is_empty()
            && self.budgets.is_empty()
            && self.cluster_budgets.is_empty()
            && self.corrections.is_empty()
            && self.shared_models.is_empty()
            && self.models.is_empty()
            && self.tool_servers.is_empty()
    }

    pub fn locate(&self, agent: &Agent, Broken { field, message, .. }: Broken) -> ManifestError {
        let key = (
            agent.namespace_name().into(),
            agent.metadata.name.clone().unwrap_or_default(),
        );
        let key = match agent.stands_in_for() {
            Some(name) => ("ClusterModelConfig".into(), (String::new(), name.into())),
            None => ("Agent".into(), key),
        };
        let place = self.places.get(&key).map(|place| self.describe(place, &field));
        ManifestError {
            place: place.unwrap_or_default(),
            field,
            message,
        }
    }

    /// What the chart's admission policy would say of the ModelConfigs.
    pub fn refuse_own_models(&mut self) {
        for key in self.models.keys().cloned().collect::<Vec<_>>() {
            if let Some(place) = self.places.get(&("ModelConfig".into(), key)).cloned() {
                self.refuse(
                    &place,
                    "",
                    "only shared models are allowed; remove it, and name cluster/NAME in its Agents",
                );
            }
        }
    }

    /// The ToolServers that have a container.
    pub fn hosted_tools(&self) -> impl Iterator<Item = (&ToolServer, &ToolContainer)> {
        self.tool_servers
            .values()
            .filter_map(|server| Some((server, server.spec.container.as_deref()?)))
    }

    /// A Secret's keys and values, or `None` if the files do not hold it.
    pub fn secret(&self, namespace: &str, name: &str) -> Option<BTreeMap<String, Vec<u8>>> {
        let secret = self.secrets.get(&(namespace.into(), name.into()))?.clone();
        let encoded = secret
            .data
            .into_iter()
            .flatten()
            .map(|(key, value)| (key, value.0));
        let plain = secret
            .string_data
            .into_iter()
            .flatten()
            .map(|(key, value)| (key, value.into_bytes()));
        Some(encoded.chain(plain).collect())
    }

    fn add(&mut self, mut place: Place, mut object: Value, namespace: &str) {
        let text = |field: &str| object.get(field).and_then(Value::as_str).map(String::from);
        let (Some(api_version), Some(kind)) = (text("apiVersion"), text("kind")) else {
            return self.refuse(
                &place,
                "",
                "not a Kubernetes object: it needs apiVersion and kind",
            );
        };
        let is_core = api_version == "v1" && ["Secret", "ConfigMap", "Namespace"].contains(&&*kind);
        let group = api_version.split('/').next().unwrap_or_default();
        let is_slip = KINDS.contains(&&*kind) && (nearest(group, [GROUP]).is_some() || !group.contains('.'));
        if !is_core && group != GROUP && !is_slip {
            return;
        }

        let stray_keys = rules_of(&kind)
            .map(|rules| rules.stray_keys(&object))
            .unwrap_or_default();
        // Nulls in a JSON Schema mean something, and the API server keeps them.
        let schema = object
            .pointer_mut("/spec/outputSchema")
            .map(Value::take)
            .filter(|schema| !schema.is_null());
        drop_nulls(&mut object);
        schema
            .into_iter()
            .for_each(|schema| object["spec"]["outputSchema"] = schema);
        let Some(name) = object["metadata"]["name"].as_str().map(String::from) else {
            return self.refuse(&place, "metadata.name", "a name is required, as a string");
        };
        place.object = format!("{kind} {name}");
        if kind == "Namespace" && is_core {
            let mut labels: Labels =
                serde_json::from_value(object["metadata"]["labels"].take()).unwrap_or_default();
            labels.insert("kubernetes.io/metadata.name".into(), name.clone());
            self.namespaces.entry(name).or_default().extend(labels);
            return;
        }
        if kind == "ClusterModelConfig" {
            object["metadata"]["namespace"] = "".into();
        } else if object["metadata"]
            .get("namespace")
            .is_none_or(|given| given == "")
        {
            object["metadata"]["namespace"] = namespace.into();
        }
        let key = (
            object["metadata"]["namespace"]
                .as_str()
                .unwrap_or_default()
                .to_owned(),
            name,
        );
        if let Some(first) = self.places.insert((kind.clone(), key.clone()), place.clone()) {
            return self.refuse(
                &place,
                "",
                format!("defined twice; the first is {}", self.describe(&first, "")),
            );
        }
        if !stray_keys.is_empty() {
            return stray_keys
                .into_iter()
                .for_each(|stray| self.refuse(&place, &stray.field, stray.message));
        }
        if kind == "ConfigMap" && is_core {
            match serde_json::from_value::<ConfigMap>(object) {
                Ok(map) => drop(self.config_maps.insert(key, map.data.unwrap_or_default())),
                Err(_) => self.refuse(&place, "data", "must hold strings"),
            }
            return;
        }
        if is_core {
            // The parser's own message would quote the value.
            match serde_json::from_value(object) {
                Ok(secret) => drop(self.secrets.insert(key, secret)),
                Err(_) => self.refuse(
                    &place,
                    "",
                    "data must hold base64 strings, and stringData strings",
                ),
            }
            return;
        }
        if api_version != API_VERSION {
            return self.refuse(&place, "apiVersion", format!("must be {API_VERSION}"));
        }
        match kind.as_str() {
            "Agent" => {
                let agent = self.checked::<Agent>(&place, &AGENT_RULES, object);
                if let Some(name) = agent.as_ref().map(Agent::workload_name)
                    && let Some(first) = self.places.insert(
                        ("Deployment".into(), (key.0.clone(), name.clone())),
                        place.clone(),
                    )
                {
                    let why = format!(
                        "Deployment \"{name}\" would also be that of {}",
                        self.describe(&first, "")
                    );
                    self.refuse(&place, "spec.deployment.name", why);
                }
                self.agent_positions
                    .extend(agent.as_ref().map(|_| (key, self.agents.len())));
                self.agents.extend(agent);
            }
            "ModelConfig" => {
                let model = self.checked::<ModelConfig>(&place, &MODEL_CONFIG_RULES, object);
                self.check_scale(
                    &place,
                    model.as_ref().and_then(|model| model.spec.pricing.as_ref()),
                );
                self.models.extend(model.map(|model| (key, model.spec)));
            }
            "ClusterModelConfig" => {
                let shared = self.checked::<ClusterModelConfig>(&place, &SHARED_MODEL_RULES, object);
                self.check_scale(
                    &place,
                    shared
                        .as_ref()
                        .and_then(|shared| shared.spec.model.pricing.as_ref()),
                );
                self.shared_models.extend(shared);
            }
            "ToolServer" => {
                let server = self.checked::<ToolServer>(&place, &TOOL_SERVER_RULES, object);
                for Broken { field, message, .. } in server.iter().flat_map(super::tool_server_faults) {
                    self.refuse(&place, &field, message);
                }
                self.tool_servers.extend(server.map(|server| (key, server)));
            }
            "Budget" => {
                let budget = self.checked::<Budget>(&place, &BUDGET_RULES, object);
                self.budgets.extend(budget);
            }
            "ClusterBudget" => {
                let budget = self.checked::<ClusterBudget>(&place, &CLUSTER_BUDGET_RULES, object);
                self.cluster_budgets.extend(budget);
            }
            "PriceCorrection" => {
                let correction = self.checked::<PriceCorrection>(&place, &PRICE_CORRECTION_RULES, object);
                self.check_scale(
                    &place,
                    correction.as_ref().map(|correction| &correction.spec.pricing),
                );
                self.corrections.extend(correction);
            }
            "UsageRecord" | "ClusterUsageRecord" => {}
            _ => {
                let hint = nearest(&kind, KINDS)
                    .map(|kind| format!("; did you mean {kind}?"))
                    .unwrap_or_default();
                self.refuse(
                    &place,
                    "kind",
                    format!("must be one of {}{hint}", KINDS.join(", ")),
                )
            }
        }
    }

    fn check_scale(&mut self, place: &Place, pricing: Option<&Pricing>) {
        if pricing.is_some_and(Pricing::looks_per_token) {
            let message = "a price is below 0.001, as if it were for one token; prices are for a million";
            self.warnings.push(self.problem(place, "spec.pricing", message));
        }
    }

    fn checked<K: DeserializeOwned>(&mut self, place: &Place, rules: &Rules, mut object: Value) -> Option<K> {
        object.as_object_mut()?.remove("status");
        let violations = rules.check(&object);
        for violation in &violations {
            self.refuse(place, &violation.field, &violation.message);
        }
        if !violations.is_empty() {
            return None;
        }
        serde_path_to_error::deserialize(object)
            .map_err(|error| self.refuse(place, &error.path().to_string(), error.inner().to_string()))
            .ok()
    }

    fn refuse(&mut self, place: &Place, field: &str, message: impl Into<String>) {
        self.errors.push(self.problem(place, field, message));
    }

    fn problem(&self, place: &Place, field: &str, message: impl Into<String>) -> ManifestError {
        ManifestError {
            place: self.describe(place, field),
            field: field.into(),
            message: message.into(),
        }
    }

    fn describe(
        &self,
        Place {
            file,
            position,
            object,
        }: &Place,
        field: &str,
    ) -> String {
        let File { name, text, outline } = &self.files[*file];
        let line = outline.get_or_init(|| Outline::of(text)).line(position, field);
        format!(
            "{name}{}: {object}",
            line.map(|line| format!(":{line}")).unwrap_or_default()
        )
    }
}

impl Catalog for Manifests {
    fn fragments(&self, namespace: &str, name: &str) -> Option<&Fragments> {
        self.config_maps.get(&(namespace.into(), name.into()))
    }

    fn budgets_of(&self, agent: &Agent) -> Vec<TeamBudget> {
        let spender = Spender {
            namespace: agent.namespace_name(),
            namespace_labels: &Labels::new(),
            labels: kube::ResourceExt::labels(agent),
        };
        self.budgets
            .iter()
            .filter(|budget| budget.selects(spender))
            .map(AnyBudget::for_agents)
            .collect()
    }

    fn image_card(&self) -> Option<ImageCard> {
        None
    }

    fn model(&self, namespace: &str, name: &str) -> Option<Result<ModelConfigSpec, String>> {
        self.models.get(&(namespace.into(), name.into())).cloned().map(Ok)
    }

    fn shared_model(&self, name: &str) -> Option<Result<ClusterModelConfig, String>> {
        let mut models = self.shared_models.iter();
        models
            .find(|model| model.metadata.name.as_deref() == Some(name))
            .cloned()
            .map(Ok)
    }

    fn namespace_labels(&self, namespace: &str) -> Option<Labels> {
        self.namespaces.get(namespace).cloned()
    }

    fn tool_server(&self, namespace: &str, name: &str) -> Option<Result<ToolServer, String>> {
        self.tool_servers
            .get(&(namespace.into(), name.into()))
            .cloned()
            .map(Ok)
    }

    fn agent(&self, namespace: &str, name: &str) -> Option<Agent> {
        self.agent_positions
            .get(&(namespace.into(), name.into()))
            .map(|position| self.agents[*position].clone())
    }
}
