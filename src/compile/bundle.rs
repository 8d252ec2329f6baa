//! Resolves an Agent's references into its bundle.

use std::{collections::BTreeSet, sync::Arc};

use kube::ResourceExt;

use super::{Fragments, Installation, card::cards, pod, prompt, service_url, workload};
use crate::{
    accounting::{Attribution, TeamBudget},
    api::{Agent, AgentRef, Budget, ModelConfigSpec, ServerRef, ToolServerSpec},
    bundle::{Bundle, Capacity, Delegate, McpServer, PORT, Remote, service_account_subject},
};

const TOOL_RESULT_BYTES: u64 = 64 << 10;
/// Each call is stored with them.
const LABELS_MAX: usize = 64;

/// The objects that Agents refer to, from a cluster or from files. An error says why one that exists
/// cannot be read.
pub trait Catalog {
    fn model(&self, namespace: &str, name: &str) -> Option<Result<ModelConfigSpec, String>>;
    fn tool_server(&self, namespace: &str, name: &str) -> Option<Result<ToolServerSpec, String>>;
    fn agent(&self, namespace: &str, name: &str) -> Option<Agent>;
    fn fragments(&self, namespace: &str, config_map: &str) -> Option<&Fragments>;
    fn each_budget(&self, namespace: &str, visit: impl FnMut(&Budget));
}

/// A reference that does not work.
#[derive(Clone, Debug, PartialEq)]
pub struct Broken {
    pub reason: &'static str,
    pub field: String,
    pub message: String,
    /// Whether applying some other object could not mend it.
    pub is_lasting: bool,
}

pub struct Compiled {
    /// `None` if the Agent has never had a model and a prompt.
    pub bundle: Option<Bundle>,
    pub broken: Vec<Broken>,
}

/// Where a reference is broken, the agent keeps what it had in its `last` bundle. So it goes on
/// serving, and other edits, `suspend` above all, still reach it.
pub fn bundle(
    agent: &Agent,
    catalog: &impl Catalog,
    installation: &Installation,
    last: Option<&Bundle>,
) -> Compiled {
    let mut resolver = Resolver { agent, catalog, last, broken: Vec::new() };
    let priced = |mut model: ModelConfigSpec| {
        model.pricing = model.pricing.or_else(|| installation.prices.get(&model.model.0).cloned());
        model
    };
    let model = resolver
        .model(&agent.spec.model_config, "spec.modelConfig".into())
        .or_else(|| Some(last?.model.clone()))
        .map(priced);
    let fallbacks = agent.spec.fallback_model_configs.iter().enumerate();
    let fallback_models: Vec<_> = fallbacks
        .filter_map(|(index, name)| resolver.model(name, format!("spec.fallbackModelConfigs[{index}]")))
        .map(priced)
        .collect();
    model.iter().chain(&fallback_models).for_each(|model| resolver.check_tiers(model));
    let (mut servers, mut delegates) = (Vec::new(), Vec::new());
    for (index, tool) in agent.spec.tools.iter().enumerate() {
        servers.extend(tool.server.as_ref().and_then(|server| resolver.server(index, server)));
        delegates.extend(tool.agent.as_ref().map(|delegate| resolver.delegate(index, delegate)));
    }
    let budget = agent.spec.budget.clone().unwrap_or_default();
    if let Some(model) = model.as_ref().filter(|_| budget.limits_cost()) {
        resolver.check_prices(model, &fallback_models);
    }
    let mut team_budgets = Vec::new();
    catalog.each_budget(agent.namespace_name(), |budget| {
        let (id, name, currency) = (budget.id(), budget.name_any(), budget.currency().map(String::from));
        team_budgets.extend(budget.selects(agent.labels()).then_some(TeamBudget { id, name, currency }));
    });
    team_budgets.sort_by(|a, b| a.name.cmp(&b.name));
    if let Some(model) = &model {
        team_budgets.iter().for_each(|budget| resolver.check_currency(model, budget));
    }
    let attribution = Arc::new(Attribution {
        labels: agent.labels().clone().into_iter().take(LABELS_MAX).collect(),
        budgets: team_budgets.iter().map(|budget| budget.id.clone()).collect(),
    });
    let defaults = Capacity::default();
    let capacity = Capacity {
        running_tasks: agent.spec.max_running_tasks.map_or(defaults.running_tasks, |tasks| tasks.0),
        memory_bytes: pod::memory_limit(agent).unwrap_or(defaults.memory_bytes),
        has_successor: !agent.has_claim() && agent.replicas() > 0,
    };
    let output_schema = agent.spec.output_schema.clone().map(serde_json::Value::Object);
    if let Some(error) = output_schema.as_ref().and_then(|schema| jsonschema::validator_for(schema).err()) {
        resolver.note(
            "OutputSchemaInvalid",
            "spec.outputSchema".into(),
            format!("spec.outputSchema is not a JSON Schema; correct it: {error}"),
            true,
        );
    }
    for (field, why) in agent.spec.deployment.iter().flat_map(workload::faults) {
        let field = format!("spec.deployment.{field}");
        resolver.note("InvalidSpec", field.clone(), format!("{field} is not valid: {why}"), true);
    }
    let system_message = prompt::system_message(agent, catalog)
        .map_err(|broken| resolver.broken.push(broken))
        .ok()
        .or_else(|| Some(last?.system_message.clone()));
    let mut bundle = model.zip(system_message).map(|(model, system_message)| Bundle {
        namespace: agent.namespace_name().into(),
        name: agent.name_any(),
        cards: cards(agent, &model),
        output_schema,
        fallback_models,
        push_notifications: agent.spec.push_notifications.clone(),
        system_message,
        telemetry: installation.telemetry.clone(),
        model,
        standby_model: None,
        standby_secrets: BTreeSet::new(),
        servers,
        delegates,
        ask_user: agent.spec.ask_user,
        tool_result_bytes: agent.spec.max_tool_result_bytes.map_or(TOOL_RESULT_BYTES, |bytes| bytes.0),
        budget,
        handover: None,
        team_budgets: team_budgets.into(),
        attribution,
        capacity,
        retention: agent.spec.storage.as_ref().and_then(|storage| storage.retention),
        access: agent.access(),
        admin: service_account_subject(agent.namespace_name(), &agent.service_account_name()),
        controller: installation.controller_subject(),
        suspend: agent.spec.suspend,
    });
    if let (Some(bundle), Some(key)) = (&mut bundle, &installation.card_key) {
        key.sign(&mut bundle.cards, last.map(|last| &last.cards));
    }
    Compiled { bundle, broken: resolver.broken }
}

/// Naming another Secret replaces the pod. If the name is wrong, the new pod needs the last good
/// model to go on serving. `has_loaded` says whether a pod has found all of `last`'s Secrets.
pub fn keep_standby(bundle: &mut Bundle, last: &Bundle, has_loaded: bool) {
    let secrets = |model: &ModelConfigSpec| {
        model.secret_refs().map(|secret| secret.name.clone()).collect::<BTreeSet<_>>()
    };
    let standby = last.standby_model.as_ref().filter(|_| !has_loaded);
    let wanted = secrets(&bundle.model);
    if wanted == secrets(&last.model) {
        bundle.standby_model = standby.cloned();
        bundle.standby_secrets.clone_from(&last.standby_secrets);
    } else {
        let good = standby.unwrap_or(&last.model);
        bundle.standby_secrets = &secrets(good) - &wanted;
        bundle.standby_model = Some(good.clone());
    }
}

struct Resolver<'a, C> {
    agent: &'a Agent,
    catalog: &'a C,
    last: Option<&'a Bundle>,
    broken: Vec<Broken>,
}

impl<C: Catalog> Resolver<'_, C> {
    fn model(&mut self, name: &str, field: String) -> Option<ModelConfigSpec> {
        let found = self.catalog.model(self.agent.namespace_name(), name);
        self.require(found, "ModelConfig", name, field, ["ModelConfigNotFound", "ModelConfigInvalid"])
    }

    fn check_tiers(&mut self, model: &ModelConfigSpec) {
        let tiers = model.pricing.iter().flat_map(|pricing| &pricing.tiers);
        if tiers.clone().map(|tier| tier.above_input_tokens).collect::<BTreeSet<_>>().len() < tiers.count() {
            let message =
                format!("two price tiers of {} have the same aboveInputTokens; remove one", model.model);
            self.note("ModelConfigInvalid", "spec.modelConfig".into(), message, true);
        }
    }

    fn check_prices(&mut self, model: &ModelConfigSpec, fallbacks: &[ModelConfigSpec]) {
        let currency =
            |model: &ModelConfigSpec| model.pricing.as_ref().map(|pricing| pricing.currency.clone());
        let message =
            match (currency(model), fallbacks.iter().find(|other| currency(other) != currency(model))) {
                (None, _) => format!(
                    "no task can run until ModelConfig \"{}\" has pricing",
                    self.agent.spec.model_config
                ),
                (Some(currency), Some(other)) => format!(
                    "the fallback model {} cannot be used until it has pricing in {currency}",
                    other.model
                ),
                _ => return,
            };
        self.note(
            "PricingMissing",
            "spec.budget".into(),
            format!("the budget limits cost, so {message}"),
            false,
        );
    }

    fn check_currency(&mut self, model: &ModelConfigSpec, TeamBudget { name, currency, .. }: &TeamBudget) {
        if let Some(currency) =
            currency.as_ref().filter(|it| model.pricing.as_ref().is_none_or(|own| own.currency != **it))
        {
            let model = &self.agent.spec.model_config;
            let message = format!(
                "Budget \"{name}\" limits cost, so no task can run until ModelConfig \"{model}\" has pricing in {currency}"
            );
            self.note("PricingMissing", "spec.modelConfig".into(), message, false);
        }
    }

    fn server(&mut self, index: usize, reference: &ServerRef) -> Option<McpServer> {
        let ServerRef { name, tool_names, require_approval, headers } = reference;
        let field = format!("spec.tools[{index}].server");
        let names = |list: &[crate::api::ToolName]| list.iter().map(ToString::to_string).collect::<Vec<_>>();
        if let Some(stray) =
            require_approval.iter().find(|tool| !tool_names.is_empty() && !tool_names.contains(tool))
        {
            let message =
                format!("requireApproval names \"{stray}\", which is not in toolNames; correct either");
            self.note("ToolNotFound", format!("{field}.requireApproval"), message, true);
        }
        let found = self.catalog.tool_server(self.agent.namespace_name(), name);
        let (remote, timeout) = match self.require(
            found,
            "ToolServer",
            name,
            format!("{field}.name"),
            ["ToolServerNotFound", "ToolServerInvalid"],
        ) {
            Some(spec) => {
                let headers = [spec.headers, headers.clone()].concat();
                (Remote { url: spec.url.0, headers, ca_secret_ref: spec.ca_secret_ref }, spec.timeout)
            }
            None => self
                .last?
                .servers
                .iter()
                .find(|old| old.name == name.0)
                .map(|old| (old.remote.clone(), old.timeout))?,
        };
        Some(McpServer {
            name: name.to_string(),
            remote,
            timeout,
            tool_names: names(tool_names),
            require_approval: names(require_approval),
        })
    }

    fn delegate(&mut self, index: usize, reference: &AgentRef) -> Delegate {
        let AgentRef { name, url, headers, ca_secret_ref, .. } = reference.clone();
        let (name, description) = (name.0, reference.description.as_ref().map(ToString::to_string));
        if let Some(url) = url {
            return Delegate {
                name,
                description,
                remote: Remote { url: url.0, headers, ca_secret_ref },
                namespace: None,
            };
        }
        let namespace = reference.namespace.as_deref().unwrap_or(self.agent.namespace_name());
        let field = format!("spec.tools[{index}].agent");
        let found = self.catalog.agent(namespace, &name).map(Ok);
        let child = self.require(
            found,
            "Agent",
            &format!("{namespace}/{name}"),
            format!("{field}.name"),
            ["AgentNotFound"; 2],
        );
        let (url, own_description) = match &child {
            Some(child) => (service_url(child), child.spec.description.to_string()),
            None => {
                let mut old = self.last.iter().flat_map(|last| &last.delegates);
                let old = old.find(|old| old.name == name && old.namespace.as_deref() == Some(namespace));
                let known =
                    old.map(|old| (old.remote.url.clone(), old.description.clone().unwrap_or_default()));
                known.unwrap_or_else(|| {
                    (format!("http://{name}.{namespace}.svc:{PORT}"), format!("The agent {name}."))
                })
            }
        };
        if let Some(child) = &child {
            self.check_child(child, field);
        }
        let remote = Remote { url, headers: Vec::new(), ca_secret_ref: None };
        Delegate {
            name,
            description: description.or(Some(own_description)),
            remote,
            namespace: Some(namespace.into()),
        }
    }

    fn check_child(&mut self, child: &Agent, field: String) {
        let (namespace, account) = (self.agent.namespace_name(), self.agent.service_account_name());
        if let Some(path) = self.path_back(child, &mut BTreeSet::new()) {
            let message = format!(
                "these Agents delegate in a circle; remove one reference: {} -> {path}",
                self.agent.name_any()
            );
            self.note("DelegationCycle", field, message, true);
        } else if !child.access().admits(namespace, &account) {
            let child = format!("{}/{}", child.namespace_name(), child.name_any());
            let message = format!(
                "Agent \"{child}\" does not admit this agent; add {{namespace: {namespace}, name: {account}}} to its spec.access.serviceAccounts"
            );
            self.note("AgentAccessDenied", field, message, false);
        }
    }

    /// The chain of delegations by which `from` leads back to this Agent, if it does.
    fn path_back(&self, from: &Agent, visited: &mut BTreeSet<(String, String)>) -> Option<String> {
        let name = from.name_any();
        if from.namespace_name() == self.agent.namespace_name() && name == self.agent.name_any() {
            return Some(name);
        }
        from.delegates().find_map(|(namespace, child)| {
            visited.insert((namespace.into(), child.into())).then_some(())?;
            Some(format!("{name} -> {}", self.path_back(&self.catalog.agent(namespace, child)?, visited)?))
        })
    }

    fn require<T>(
        &mut self,
        found: Option<Result<T, String>>,
        kind: &str,
        name: &str,
        field: String,
        [missing, invalid]: [&'static str; 2],
    ) -> Option<T> {
        match found {
            Some(Ok(object)) => return Some(object),
            Some(Err(why)) => self.note(
                invalid,
                field,
                format!("{kind} \"{name}\" cannot be read; correct it: {why}"),
                true,
            ),
            None => {
                let place = if name.contains('/') {
                    String::new()
                } else {
                    format!(" in namespace {}", self.agent.namespace_name())
                };
                let message =
                    format!("{kind} \"{name}\" does not exist; create it{place}, or change {field}");
                self.note(missing, field, message, false);
            }
        }
        None
    }

    fn note(&mut self, reason: &'static str, field: String, message: String, is_lasting: bool) {
        self.broken.push(Broken { reason, field, message, is_lasting });
    }
}
