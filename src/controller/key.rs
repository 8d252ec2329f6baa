//! Names an object, and asks for it to be reconciled.

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use kube::{api::ObjectMeta, core::DeserializeGuard, runtime::reflector::ObjectRef};

use crate::{
    accounting::BudgetKind,
    api::{Agent, AnyBudget, Budget, ClusterBudget},
};

/// One malformed object must not hide the others.
pub(super) type GuardedAgent = DeserializeGuard<Agent>;
pub(super) type GuardedBudget = DeserializeGuard<Budget>;
pub(super) type GuardedClusterBudget = DeserializeGuard<ClusterBudget>;

/// Names an Agent or a Budget. A ClusterBudget's namespace is empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn of(object: &impl kube::Resource) -> Self {
        Self::of_metadata(object.meta())
    }

    pub fn of_metadata(meta: &ObjectMeta) -> Self {
        Self {
            namespace: meta.namespace.clone().unwrap_or_default(),
            name: meta.name.clone().unwrap_or_default(),
        }
    }
}

/// The queues of objects to reconcile.
#[derive(Clone)]
pub(super) struct Trigger {
    agents: UnboundedSender<ObjectRef<GuardedAgent>>,
    budgets: UnboundedSender<ObjectRef<GuardedBudget>>,
    cluster_budgets: UnboundedSender<ObjectRef<GuardedClusterBudget>>,
}

/// Their other ends.
pub(super) struct Requests {
    pub agents: UnboundedReceiver<ObjectRef<GuardedAgent>>,
    pub budgets: UnboundedReceiver<ObjectRef<GuardedBudget>>,
    pub cluster_budgets: UnboundedReceiver<ObjectRef<GuardedClusterBudget>>,
}

impl Trigger {
    pub fn new() -> (Self, Requests) {
        let (agents, budgets, cluster_budgets) = (unbounded(), unbounded(), unbounded());
        (
            Self {
                agents: agents.0,
                budgets: budgets.0,
                cluster_budgets: cluster_budgets.0,
            },
            Requests {
                agents: agents.1,
                budgets: budgets.1,
                cluster_budgets: cluster_budgets.1,
            },
        )
    }

    pub fn agent(&self, agent: &Key) {
        let _ = self
            .agents
            .unbounded_send(ObjectRef::new(&agent.name).within(&agent.namespace));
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
