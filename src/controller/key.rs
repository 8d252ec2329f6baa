//! Names an object, and asks for it to be reconciled.

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use kube::{api::ObjectMeta, core::DeserializeGuard, runtime::reflector::ObjectRef};

use crate::{
    accounting::BudgetKind,
    api::{
        Agent, AnyBudget, Budget, ClusterBudget, ClusterModelConfig, ToolServer, hosted_tools_of,
        stand_in_name, stands_in_for, tools_stand_in_name,
    },
};

/// One malformed object must not hide the others.
pub(super) type GuardedAgent = DeserializeGuard<Agent>;
pub(super) type GuardedBudget = DeserializeGuard<Budget>;
pub(super) type GuardedClusterBudget = DeserializeGuard<ClusterBudget>;
pub(super) type GuardedToolServer = DeserializeGuard<ToolServer>;
pub(super) type GuardedModel = DeserializeGuard<ClusterModelConfig>;

/// Names an Agent, a Budget, or the stand-in of a shared model or a ToolServer. A ClusterBudget's namespace is empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn of(object: &impl kube::Resource) -> Self {
        Self::of_metadata(object.meta())
    }

    /// The ClusterModelConfig's name, if this is its stand-in's key.
    pub fn shared_model(&self) -> Option<&str> {
        stands_in_for(&self.name)
    }

    /// The ToolServer's name, if this is its stand-in's key.
    pub fn hosted_tools(&self) -> Option<&str> {
        hosted_tools_of(&self.name)
    }

    /// That of the stand-in of the ToolServer that this names.
    pub fn into_tools_stand_in(self) -> Self {
        Self {
            name: tools_stand_in_name(&self.name),
            ..self
        }
    }

    pub fn of_metadata(meta: &ObjectMeta) -> Self {
        Self {
            namespace: meta.namespace.clone().unwrap_or_default(),
            name: meta.name.clone().unwrap_or_default(),
        }
    }
}

/// `namespace` is Cardinal's own.
pub(super) fn stand_in(model: &GuardedModel, namespace: &str) -> GuardedAgent {
    let stand_in = model.0.as_ref().map(|model| model.stand_in(namespace));
    DeserializeGuard(stand_in.map_err(|invalid| {
        let mut invalid = invalid.clone();
        invalid.metadata.namespace = Some(namespace.into());
        invalid.metadata.name = invalid.metadata.name.as_deref().map(stand_in_name);
        invalid
    }))
}

/// The queues of objects to reconcile.
#[derive(Clone)]
pub(super) struct Trigger {
    agents: UnboundedSender<ObjectRef<GuardedAgent>>,
    models: UnboundedSender<ObjectRef<GuardedModel>>,
    tool_servers: UnboundedSender<ObjectRef<GuardedToolServer>>,
    budgets: UnboundedSender<ObjectRef<GuardedBudget>>,
    cluster_budgets: UnboundedSender<ObjectRef<GuardedClusterBudget>>,
}

/// Their other ends.
pub(super) struct Requests {
    pub agents: UnboundedReceiver<ObjectRef<GuardedAgent>>,
    pub models: UnboundedReceiver<ObjectRef<GuardedModel>>,
    pub tool_servers: UnboundedReceiver<ObjectRef<GuardedToolServer>>,
    pub budgets: UnboundedReceiver<ObjectRef<GuardedBudget>>,
    pub cluster_budgets: UnboundedReceiver<ObjectRef<GuardedClusterBudget>>,
}

impl Trigger {
    pub fn new() -> (Self, Requests) {
        let tool_servers = unbounded();
        let (agents, models, budgets, cluster_budgets) = (unbounded(), unbounded(), unbounded(), unbounded());
        (
            Self {
                agents: agents.0,
                models: models.0,
                tool_servers: tool_servers.0,
                budgets: budgets.0,
                cluster_budgets: cluster_budgets.0,
            },
            Requests {
                agents: agents.1,
                models: models.1,
                tool_servers: tool_servers.1,
                budgets: budgets.1,
                cluster_budgets: cluster_budgets.1,
            },
        )
    }

    pub fn agent(&self, agent: &Key) {
        match agent.shared_model() {
            Some(name) => _ = self.models.unbounded_send(ObjectRef::new(name)),
            None if let Some(name) = agent.hosted_tools() => {
                _ = self
                    .tool_servers
                    .unbounded_send(ObjectRef::new(name).within(&agent.namespace))
            }
            None => {
                _ = self
                    .agents
                    .unbounded_send(ObjectRef::new(&agent.name).within(&agent.namespace))
            }
        }
    }

    pub fn budget(&self, budget: &dyn AnyBudget) {
        let Key { namespace, name } = Key::of_metadata(budget.metadata());
        match budget.budget_kind() {
            BudgetKind::Budget => {
                _ = self
                    .budgets
                    .unbounded_send(ObjectRef::new(&name).within(&namespace))
            }
            BudgetKind::ClusterBudget => _ = self.cluster_budgets.unbounded_send(ObjectRef::new(&name)),
        }
    }
}
