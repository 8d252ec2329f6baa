//! Follows an Agent's references, and notes those that are broken.

use std::collections::BTreeSet;

use kube::ResourceExt;

use super::{Fragments, Installation, service_url, sharing};
use crate::{
    accounting::TeamBudget,
    api::{
        Agent, AgentRef, ClusterModelConfig, Labels, ModelBinding, ModelConfigSpec, ReadyReason,
        SHARED_PREFIX, ServerRef, ToolServer,
    },
    bundle::{Bundle, Delegate, ImageCard, McpServer, PORT, Remote},
};

const SHARED_KIND: &str = "ClusterModelConfig";

/// The objects that Agents refer to, from a cluster or from files. An error says why one that exists
/// cannot be read.
pub trait Catalog {
    fn model(&self, namespace: &str, name: &str) -> Option<Result<ModelConfigSpec, String>>;
    fn shared_model(&self, name: &str) -> Option<Result<ClusterModelConfig, String>>;
    /// `None` if they are not known.
    fn namespace_labels(&self, namespace: &str) -> Option<Labels>;
    fn tool_server(&self, namespace: &str, name: &str) -> Option<Result<ToolServer, String>>;
    fn agent(&self, namespace: &str, name: &str) -> Option<Agent>;
    fn fragments(&self, namespace: &str, config_map: &str) -> Option<&Fragments>;
    /// Those that select the Agent.
    fn budgets_of(&self, agent: &Agent) -> Vec<TeamBudget>;
    /// That of the container of the Agent that is being compiled, if a pod has read it.
    fn image_card(&self) -> Option<ImageCard>;
}

/// A reference that does not work.
#[derive(Clone, Debug, PartialEq)]
pub struct Broken {
    pub reason: ReadyReason,
    pub field: String,
    pub message: String,
    pub mending: Mending,
}

/// What would mend a broken reference.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mending {
    /// An object that may be on its way, as objects are applied in any order.
    AnotherObject,
    Correction,
}

pub(super) struct Resolver<'a, C> {
    pub agent: &'a Agent,
    pub catalog: &'a C,
    pub installation: &'a Installation,
    pub last: Option<&'a Bundle>,
    pub broken: Vec<Broken>,
}

impl<C: Catalog> Resolver<'_, C> {
    pub fn model(&mut self, name: &str, field: String) -> Option<ModelConfigSpec> {
        let reasons = [ReadyReason::ModelConfigNotFound, ReadyReason::ModelConfigInvalid];
        let (kind, bare_name, spec) = match name.strip_prefix(SHARED_PREFIX) {
            Some(bare_name) => {
                let found = self.catalog.shared_model(bare_name);
                let shared = self.require(found, SHARED_KIND, bare_name, field.clone(), reasons)?;
                if self.agent.stands_in_for().is_none() {
                    self.check_shared(&shared, field);
                    return Some(sharing::through_proxy(&shared, self.installation));
                }
                (SHARED_KIND, bare_name, shared.spec.model)
            }
            None => {
                if self.installation.has_shared_models_only {
                    let message = format!("only shared models are allowed; set {field} to cluster/NAME");
                    self.note(
                        ReadyReason::ModelAccessDenied,
                        field,
                        message,
                        Mending::Correction,
                    );
                    return None;
                }
                let found = self.catalog.model(self.agent.namespace_name(), name);
                (
                    "ModelConfig",
                    name,
                    self.require(found, "ModelConfig", name, field.clone(), reasons)?,
                )
            }
        };
        if let Some(meant) = super::base_url::meant(&spec) {
            let message = format!(
                "{kind} \"{bare_name}\" has a baseUrl with a path that Cardinal adds itself; set it to {meant}"
            );
            self.note(
                ReadyReason::ModelConfigInvalid,
                field,
                message,
                Mending::Correction,
            );
            return None;
        }
        if self.agent.spec.container.is_some() && spec.uses_workload_identity() {
            let message = format!(
                "{kind} \"{bare_name}\" signs in with the pod's cloud identity, which the container would have too; use a shared model, or a key"
            );
            self.note(
                ReadyReason::ModelConfigInvalid,
                field,
                message,
                Mending::Correction,
            );
            return None;
        }
        let binding = ModelBinding {
            name: name.into(),
            raised_pricing: None,
            proxied: None,
        };
        Some(ModelConfigSpec {
            binding: Some(binding),
            ..spec
        })
    }

    fn check_shared(&mut self, shared: &ClusterModelConfig, field: String) {
        let name = shared.name_any();
        let namespace = self.agent.namespace_name();
        let labels = self.catalog.namespace_labels(namespace);
        if labels.is_some_and(|labels| !shared.spec.namespace_selector.matches(&labels)) {
            let message = format!(
                "the namespaceSelector of {SHARED_KIND} \"{name}\" does not select namespace {namespace}; ask the platform team, or change {field}"
            );
            self.note(
                ReadyReason::ModelAccessDenied,
                field,
                message,
                Mending::AnotherObject,
            );
        } else if let Some(reason) = sharing::outage(shared)
            && self.agent.spec.fallback_model_configs.is_empty()
        {
            let message = format!(
                "{SHARED_KIND} \"{name}\" is not serving ({reason}); if it lasts, tell the platform team"
            );
            self.note(
                ReadyReason::ModelUnavailable,
                field,
                message,
                Mending::AnotherObject,
            );
        }
    }

    pub fn check_tiers(&mut self, model: &ModelConfigSpec) {
        let tiers = model.pricing.iter().flat_map(|pricing| &pricing.tiers);
        if tiers
            .clone()
            .map(|tier| tier.above_input_tokens)
            .collect::<BTreeSet<_>>()
            .len()
            < tiers.count()
        {
            let message = format!(
                "two price tiers of {} have the same aboveInputTokens; remove one",
                model.model
            );
            self.note(
                ReadyReason::ModelConfigInvalid,
                "spec.modelConfig".into(),
                message,
                Mending::Correction,
            );
        }
    }

    pub fn check_prices(&mut self, model: &ModelConfigSpec, fallbacks: &[ModelConfigSpec]) {
        let currency =
            |model: &ModelConfigSpec| model.pricing.as_ref().map(|pricing| pricing.currency.clone());
        let message = match (
            currency(model),
            fallbacks.iter().find(|other| currency(other) != currency(model)),
        ) {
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
            ReadyReason::PricingMissing,
            "spec.budget".into(),
            format!("the budget limits cost, so {message}"),
            Mending::AnotherObject,
        );
    }

    pub fn check_currency(&mut self, model: &ModelConfigSpec, budget: &TeamBudget) {
        if let Some(currency) = budget
            .currency
            .as_ref()
            .filter(|it| model.pricing.as_ref().is_none_or(|own| own.currency != **it))
        {
            let model = &self.agent.spec.model_config;
            let message = format!(
                "{budget} limits cost, so no task can run until ModelConfig \"{model}\" has pricing in {currency}"
            );
            self.note(
                ReadyReason::PricingMissing,
                "spec.modelConfig".into(),
                message,
                Mending::AnotherObject,
            );
        }
    }

    pub fn server(&mut self, index: usize, reference: &ServerRef) -> Option<McpServer> {
        let ServerRef {
            name,
            tool_names,
            require_approval,
            headers,
        } = reference;
        let field = format!("spec.tools[{index}].server");
        let names = |list: &[crate::api::ToolName]| list.iter().map(ToString::to_string).collect::<Vec<_>>();
        if let Some(stray) = require_approval
            .iter()
            .find(|tool| !tool_names.is_empty() && !tool_names.contains(tool))
        {
            let message =
                format!("requireApproval names \"{stray}\", which is not in toolNames; correct either");
            self.note(
                ReadyReason::ToolNotFound,
                format!("{field}.requireApproval"),
                message,
                Mending::Correction,
            );
        }
        let found = self.catalog.tool_server(self.agent.namespace_name(), name);
        let reasons = [ReadyReason::ToolServerNotFound, ReadyReason::ToolServerInvalid];
        let (tool_names, require_approval) = (names(tool_names), names(require_approval));
        let Some(server) = self.require(found, "ToolServer", name, format!("{field}.name"), reasons) else {
            let old = self.last?.servers.iter().find(|old| old.name == name.0)?;
            return Some(McpServer {
                tool_names,
                require_approval,
                ..old.clone()
            });
        };
        let url = match &server.spec.container {
            Some(tools) => format!("{}{}", service_url(&server.stand_in()), tools.path()),
            None => server.spec.url?.0,
        };
        Some(McpServer {
            name: name.to_string(),
            remote: Remote {
                url,
                headers: [server.spec.headers, headers.clone()].concat(),
                ca_secret_ref: server.spec.ca_secret_ref,
            },
            timeout: server.spec.timeout,
            is_hosted: server.spec.container.is_some(),
            generation: server.metadata.generation,
            tool_names,
            require_approval,
        })
    }

    pub fn delegate(&mut self, index: usize, reference: &AgentRef) -> Delegate {
        let AgentRef {
            name,
            url,
            headers,
            ca_secret_ref,
            ..
        } = reference.clone();
        let name = name.0;
        let description = reference.description.as_ref().map(ToString::to_string);
        if let Some(url) = url {
            return Delegate {
                name,
                description,
                remote: Remote {
                    url: url.0,
                    headers,
                    ca_secret_ref,
                },
                namespace: None,
            };
        }
        let namespace = reference
            .namespace
            .as_deref()
            .unwrap_or(self.agent.namespace_name());
        let field = format!("spec.tools[{index}].agent");
        let found = self.catalog.agent(namespace, &name).map(Ok);
        let child = self.require(
            found,
            "Agent",
            &format!("{namespace}/{name}"),
            format!("{field}.name"),
            [ReadyReason::AgentNotFound; 2],
        );
        let (url, own_description) = match &child {
            Some(child) => (service_url(child), child.spec.description.to_string()),
            None => {
                let mut old = self.last.iter().flat_map(|last| &last.delegates);
                let old = old.find(|old| old.name == name && old.namespace.as_deref() == Some(namespace));
                let known = old.map(|old| {
                    (
                        old.remote.url.clone(),
                        old.description.clone().unwrap_or_default(),
                    )
                });
                known.unwrap_or_else(|| {
                    (
                        format!("http://{name}.{namespace}.svc:{PORT}"),
                        format!("The agent {name}."),
                    )
                })
            }
        };
        if let Some(child) = &child {
            self.check_child(child, field);
        }
        let remote = Remote {
            url,
            headers: Vec::new(),
            ca_secret_ref: None,
        };
        Delegate {
            name,
            description: description.or(Some(own_description)),
            remote,
            namespace: Some(namespace.into()),
        }
    }

    fn check_child(&mut self, child: &Agent, field: String) {
        let namespace = self.agent.namespace_name();
        let account = self.agent.service_account_name();
        if let Some(path) = self.path_back(child, &mut BTreeSet::new()) {
            let message = format!(
                "these Agents delegate in a circle; remove one reference: {} -> {path}",
                self.agent.name_any()
            );
            self.note(ReadyReason::DelegationCycle, field, message, Mending::Correction);
        } else if !child.access().admits(namespace, &account) {
            let child = format!("{}/{}", child.namespace_name(), child.name_any());
            let message = format!(
                "Agent \"{child}\" does not admit this agent; add {{namespace: {namespace}, name: {account}}} to its spec.access.serviceAccounts"
            );
            self.note(
                ReadyReason::AgentAccessDenied,
                field,
                message,
                Mending::AnotherObject,
            );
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
            Some(format!(
                "{name} -> {}",
                self.path_back(&self.catalog.agent(namespace, child)?, visited)?
            ))
        })
    }

    fn require<T>(
        &mut self,
        found: Option<Result<T, String>>,
        kind: &str,
        name: &str,
        field: String,
        [missing, invalid]: [ReadyReason; 2],
    ) -> Option<T> {
        match found {
            Some(Ok(object)) => return Some(object),
            Some(Err(why)) => self.note(
                invalid,
                field,
                format!("{kind} \"{name}\" cannot be read; correct it: {why}"),
                Mending::Correction,
            ),
            None => {
                let place = if name.contains('/') || kind == SHARED_KIND {
                    String::new()
                } else {
                    format!(" in namespace {}", self.agent.namespace_name())
                };
                let message =
                    format!("{kind} \"{name}\" does not exist; create it{place}, or change {field}");
                self.note(missing, field, message, Mending::AnotherObject);
            }
        }
        None
    }

    pub fn note(&mut self, reason: ReadyReason, field: String, message: String, mending: Mending) {
        self.broken.push(Broken {
            reason,
            field,
            message,
            mending,
        });
    }
}
