//! Everything that the controller watches, and which Agents each change concerns.

mod cache;
mod delegation_graph;
mod feeds;
mod fragments;
mod packed;
mod pods;
mod scope;

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, LimitRange, LimitRangeItem, Namespace, PersistentVolumeClaim, Pod},
    storage::v1::StorageClass,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    core::{DeserializeGuard, PartialObjectMeta},
    runtime::{
        reflector::{self, ObjectRef, Store},
        watcher::{self, Event},
    },
};

use tokio::sync::{Notify, watch};

use self::{
    cache::Cache,
    delegation_graph::DelegationGraph,
    feeds::{Feeds, affected, keys},
    fragments::FragmentCache,
    packed::Packed,
};
use super::key::{GuardedAgent, GuardedBudget, GuardedClusterBudget, GuardedModel, Key, Trigger, stand_in};
use crate::{
    api::{Agent, AnyBudget, Labels, ModelConfig, PriceCorrection, Spender, ToolServer, stand_in_name},
    bundle::{Bundle, fingerprint, paths},
    compile::{self, AGENT_LABEL, MANAGED_BY_LABEL, MANAGER, ObjectKind},
};
pub(super) use pods::PodFacts;
pub use scope::{Scope, is_being_deleted};

pub(super) struct Watches {
    pub agents: Store<GuardedAgent>,
    pub models: Store<DeserializeGuard<ModelConfig>>,
    pub tool_servers: Store<DeserializeGuard<ToolServer>>,
    pub budgets: Store<GuardedBudget>,
    /// This and the next three stay empty under a Role.
    pub cluster_budgets: Store<GuardedClusterBudget>,
    pub shared_models: Store<GuardedModel>,
    namespaces: Store<PartialObjectMeta<Namespace>>,
    corrections: Store<DeserializeGuard<PriceCorrection>>,
    corrections_changed: Arc<Notify>,
    /// A Role cannot grant the reading of these.
    pub storage_classes: Option<Store<StorageClass>>,
    limit_ranges: Store<LimitRange>,
    pub fragments: Arc<FragmentCache>,
    pub pods: Arc<Cache<PodFacts>>,
    owned_objects: BTreeMap<ObjectKind, Arc<Cache<Packed>>>,
    unsynced: watch::Receiver<usize>,
    edits: watch::Sender<u64>,
    scope: Scope,
    own_namespace: String,
}

impl Watches {
    /// The future keeps the caches current.
    pub fn new(
        client: &Client,
        scope: &Scope,
        own_namespace: &str,
        trigger: &Trigger,
    ) -> (Self, impl Future<Output = ()> + use<>) {
        let mut feeds = Feeds::new(trigger);
        let everything = || watcher::Config {
            field_selector: scope.fields(),
            ..watcher::Config::default()
        };
        // Memory must not grow with the rest of the cluster.
        let ours = || everything().labels(&format!("{MANAGED_BY_LABEL}={MANAGER},{AGENT_LABEL}"));

        let (agents, mut writer) = reflector::store::<GuardedAgent>();
        let known = agents.clone();
        let mut graph = DelegationGraph::default();
        let edits = feeds.edits();
        feeds.add(scope.api(client), everything(), move |event| {
            // A relist may have dropped Agents, whose notes must go too.
            let mut concerned = if matches!(event, Event::InitDone) {
                keys(&known, |_| true)
            } else {
                Vec::new()
            };
            let has_new_spec = match &event {
                Event::Apply(agent) => known
                    .get(&ObjectRef::from_obj(agent))
                    .is_none_or(|old| old.meta().generation != agent.meta().generation),
                _ => true,
            };
            let has_new_labels = matches!(&event, Event::Apply(agent) if known.get(&ObjectRef::from_obj(agent)).is_some_and(|old| old.meta().labels != agent.meta().labels));
 writer.apply_watcher_event(&event);
            graph.update(&event);
 if has_new_spec || has_new_labels { edits.send_modify(|count| *count += 1); }
            concerned.extend(affected(&event, &known, |agent| {
                if has_new_spec {
                    graph.with_ancestors(Key::of(agent))
                } else {
                    vec![Key::of(agent)]
                }
            }));
            concerned
        });

        let models = feeds.reflect(scope.api(client), everything(), &agents, |agent, model: &Key| {
            agent.namespace_name() == model.namespace && agent.model_names().any(|name| name.0 == model.name)
        });
        let tool_servers = feeds.reflect_tool_servers(scope.api(client), everything(), &agents);
        let limit_ranges = feeds.reflect(
            scope.api(client),
            watcher::Config {
                field_selector: scope.fields(),
                ..Default::default()
            },
            &agents,
            |agent, range| agent.namespace_name() == range.namespace,
        );
        let storage_classes = scope.is_cluster_wide().then(|| {
            feeds.reflect(
                Api::all(client.clone()),
                watcher::Config::default(),
                &agents,
                |_, _| true,
            )
        });
        let budgets = feeds.reflect_budgets(scope.api(client), everything(), &agents);

        let mut cluster_budgets = reflector::store().0;
        let mut namespaces = reflector::store().0;
        let mut shared_models = reflector::store().0;
        let (corrections, mut writer) = reflector::store();
        let corrections_changed = Arc::new(Notify::new());
        if scope.is_cluster_wide() {
            let config = watcher::Config::default;
            cluster_budgets = feeds.reflect_budgets(Api::all(client.clone()), config(), &agents);
            namespaces = feeds.reflect(Api::all(client.clone()), config(), &agents, |agent, namespace| {
                agent.namespace_name() == namespace.name
            });
            shared_models = feeds.reflect_shared_models(Api::all(client.clone()), own_namespace, &agents);
            let changed = corrections_changed.clone();
            feeds.add(Api::all(client.clone()), config(), move |event| {
                writer.apply_watcher_event(&event);
                changed.notify_one();
                Vec::new()
            });
        }

        let fragments = Arc::new(FragmentCache::default());
        let cache = fragments.clone();
        let others = everything().labels(&format!("!{AGENT_LABEL}"));
        feeds.add(
            scope.api::<PartialObjectMeta<ConfigMap>>(client),
            others,
            move |event| match &event {
                Event::Apply(map) | Event::Delete(map) => cache.forget(Some(&Key::of(map))),
                Event::InitDone => cache.forget(None),
                Event::Init | Event::InitApply(_) => Vec::new(),
            },
        );

        let pods = Cache::new();
        let cache = pods.clone();
        feeds.add(scope.api::<Pod>(client), ours(), move |event| {
            cache.update(event, PodFacts::of)
        });

        let owned_objects = BTreeMap::from(ObjectKind::ALL.map(|kind| (kind, Cache::new())));
        for (kind, cache) in owned_objects.clone() {
            let api = scope.dynamic_api(client, &kind.resource());
            feeds.add(api, ours(), move |event| cache.update(event, Packed::of));
        }
        let watches = Self {
            agents,
            models,
            tool_servers,
            budgets,
            cluster_budgets,
            namespaces,
            corrections,
            corrections_changed,
            storage_classes,
            limit_ranges,
            fragments,
            pods,
            owned_objects,
            unsynced: feeds.unsynced(),
            edits: feeds.edits(),
            scope: scope.clone(),
            own_namespace: own_namespace.into(),
            shared_models,
        };
        (watches, feeds.run())
    }

    pub fn owned_objects(&self, kind: ObjectKind) -> &Cache<Packed> {
        &self.owned_objects[&kind]
    }

    /// The bounds that the Agent's namespace sets for containers and pods, in a fixed order.
    pub fn limit_ranges(&self, agent: &Agent) -> Vec<LimitRangeItem> {
        let mut ranges = self
            .limit_ranges
            .state_filter(|range| range.metadata.namespace == agent.metadata.namespace);
        ranges.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
        let items = ranges
            .iter()
            .filter_map(|range| range.spec.as_ref())
            .flat_map(|spec| &spec.limits);
        items
            .filter(|item| item.type_ == "Container" || item.type_ == "Pod")
            .cloned()
            .collect()
    }

    pub fn deployment(&self, agent: &Agent) -> Option<Deployment> {
        self.owned_objects(ObjectKind::Deployment)
            .object(&Key::of(agent), &agent.workload_name())
    }

    pub fn claim(&self, agent: &Agent) -> Option<PersistentVolumeClaim> {
        self.owned_objects(ObjectKind::Claim)
            .object(&Key::of(agent), &compile::claim_name(agent))
    }

    /// The bundle in an Agent's ConfigMap, and its fingerprint.
    pub fn bundle(&self, agent: &Agent) -> Option<(Bundle, String)> {
        let map: ConfigMap = self
            .owned_objects(ObjectKind::ConfigMap)
            .object(&Key::of(agent), &compile::bundle_name(agent))?;
        let json = map.data.as_ref()?.get(paths::BUNDLE_FILE)?;
        Some((serde_json::from_str(json).ok()?, fingerprint(json.as_bytes())))
    }

    /// `None` if the namespace is gone, or cannot be read.
    pub fn namespace_labels(&self, namespace: &str) -> Option<Labels> {
        self.namespaces
            .get(&ObjectRef::new(namespace))
            .map(|found| found.labels().clone())
    }

    pub fn is_terminating(&self, namespace: &str) -> bool {
        self.namespaces
            .get(&ObjectRef::new(namespace))
            .is_some_and(|found| found.metadata.deletion_timestamp.is_some())
    }

    /// The namespace's Budgets, and the ClusterBudgets that select it or have an account with it.
    pub fn each_budget(&self, namespace: &str, mut visit: impl FnMut(&dyn AnyBudget)) {
        let own = self
            .budgets
            .state_filter(|budget| budget.meta().namespace.as_deref() == Some(namespace));
        own.iter()
            .flat_map(|budget| &budget.0)
            .for_each(|budget| visit(budget));
        let cluster_budgets = self.cluster_budgets.state();
        if cluster_budgets.is_empty() {
            return;
        }
        let labels = self.namespace_labels(namespace);
        let prefix = format!("{namespace}/");
        for budget in cluster_budgets.iter().flat_map(|budget| &budget.0) {
            let mut accounts = budget.status.iter().flat_map(|status| &status.accounts);
            // A namespace that is gone has no labels to go by, and its records may still change.
            if labels
                .as_ref()
                .is_none_or(|labels| budget.spec.namespace_selector.matches(labels))
                || accounts.any(|account| account.agent.starts_with(&prefix))
            {
                visit(budget);
            }
        }
    }

    /// Those that the Agent's store may have an account with. A shared model's may have one with any.
    pub fn each_budget_of(&self, agent: &Key, mut visit: impl FnMut(&dyn AnyBudget)) {
        if agent.shared_model().is_none() {
            return self.each_budget(&agent.namespace, visit);
        }
        self.budgets
            .state()
            .iter()
            .flat_map(|budget| &budget.0)
            .for_each(|budget| visit(budget));
        self.cluster_budgets
            .state()
            .iter()
            .flat_map(|budget| &budget.0)
            .for_each(|budget| visit(budget));
    }

    /// Those whose Budgets this controller sees, and that are not being deleted with them.
    pub fn living_namespaces(&self) -> Vec<Arc<PartialObjectMeta<Namespace>>> {
        self.namespaces.state_filter(|it| {
            it.metadata.deletion_timestamp.is_none() && self.scope.includes(&it.name_any())
        })
    }

    pub fn stand_in_key(&self, shared_model: &str) -> Key {
        Key {
            namespace: self.own_namespace.clone(),
            name: stand_in_name(shared_model),
        }
    }

    pub fn stand_in_keys(&self) -> Vec<Key> {
        self.shared_models
            .state()
            .iter()
            .map(|model| self.stand_in_key(&model.name_any()))
            .collect()
    }

    pub fn stand_in(&self, model: &GuardedModel) -> GuardedAgent {
        stand_in(model, &self.own_namespace)
    }

    /// Counts the changes to what agents and shared models are compiled from.
    pub fn edits(&self) -> watch::Receiver<u64> {
        self.edits.subscribe()
    }

    pub fn selects(&self, budget: &dyn AnyBudget, agent: &Agent) -> bool {
        let namespace = self.namespaces.get(&ObjectRef::new(agent.namespace_name()));
        budget.selects(Spender {
            namespace: agent.namespace_name(),
            namespace_labels: namespace
                .as_ref()
                .map_or(&Labels::new(), |namespace| namespace.labels()),
            labels: agent.labels(),
        })
    }

    pub fn corrections(&self) -> Vec<PriceCorrection> {
        self.corrections
            .state()
            .iter()
            .flat_map(|correction| &correction.0)
            .cloned()
            .collect()
    }

    /// For one waiter. It may also resolve when only a status has changed.
    pub async fn corrections_changed(&self) {
        self.corrections_changed.notified().await
    }

    /// Deciding from a half-filled cache would report objects as missing.
    pub async fn synced(&self) {
        let _ = self.unsynced.clone().wait_for(|count| *count == 0).await;
    }
}
