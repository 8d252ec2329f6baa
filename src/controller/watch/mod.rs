//! Everything that the controller watches, and which Agents each change concerns.

mod cache;
mod delegation_graph;
mod fragments;
mod packed;
mod pods;

use std::{collections::BTreeMap, fmt::Debug, sync::Arc};

use futures::{FutureExt, StreamExt, future::BoxFuture};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Namespace, PersistentVolumeClaim, Pod},
    core::v1::{LimitRange, LimitRangeItem},
    storage::v1::StorageClass,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    core::{DeserializeGuard, PartialObjectMeta},
    runtime::{
        WatchStreamExt,
        reflector::{self, ObjectRef, Store},
        watcher::{self, Event, watcher},
    },
};
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};

use self::{cache::Cache, delegation_graph::DelegationGraph, fragments::FragmentCache, packed::Packed};
use super::{
    conditions::ConditionType,
    key::{GuardedAgent, GuardedBudget, GuardedClusterBudget, Key, Trigger},
    scope::Scope,
};
use crate::{
    api::{Agent, AnyBudget, Labels, ModelConfig, PriceCorrection, Spender, ToolServer},
    bundle::{Bundle, fingerprint, paths},
    compile::{self, AGENT_LABEL, MANAGED_BY_LABEL, MANAGER, ObjectKind},
};
pub(super) use pods::PodFacts;

pub(super) struct Watches {
    pub agents: Store<GuardedAgent>,
    pub models: Store<DeserializeGuard<ModelConfig>>,
    pub tool_servers: Store<DeserializeGuard<ToolServer>>,
    pub budgets: Store<GuardedBudget>,
    /// This and the next two stay empty under a Role.
    pub cluster_budgets: Store<GuardedClusterBudget>,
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
}

impl Watches {
    /// The future keeps the caches current.
    pub fn new(
        client: &Client,
        scope: &Scope,
        trigger: &Trigger,
    ) -> (Self, impl Future<Output = ()> + use<>) {
        let mut feeds = Feeds {
            trigger: trigger.clone(),
            unsynced: watch::Sender::new(0),
            running: Vec::new(),
        };
        let everything = || watcher::Config {
            field_selector: scope.fields(),
            ..watcher::Config::default()
        };
        // Memory must not grow with the rest of the cluster.
        let ours = || everything().labels(&format!("{MANAGED_BY_LABEL}={MANAGER},{AGENT_LABEL}"));

        let (agents, mut writer) = reflector::store::<GuardedAgent>();
        let known = agents.clone();
        let mut graph = DelegationGraph::default();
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
            writer.apply_watcher_event(&event);
            graph.update(&event);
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
            agent.namespace_name() == model.namespace
                && [&agent.spec.model_config]
                    .into_iter()
                    .chain(&agent.spec.fallback_model_configs)
                    .any(|name| name.0 == model.name)
        });
        let tool_servers = feeds.reflect(scope.api(client), everything(), &agents, |agent, server: &Key| {
            let mut references = agent.spec.tools.iter().filter_map(|tool| tool.server.as_ref());
            agent.namespace_name() == server.namespace
                && references.any(|reference| reference.name.0 == server.name)
        });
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
        let (corrections, mut writer) = reflector::store();
        let corrections_changed = Arc::new(Notify::new());
        if scope.is_cluster_wide() {
            let config = watcher::Config::default;
            cluster_budgets = feeds.reflect_budgets(Api::all(client.clone()), config(), &agents);
            namespaces = feeds.reflect(Api::all(client.clone()), config(), &agents, |agent, namespace| {
                agent.namespace_name() == namespace.name
            });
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
            unsynced: feeds.unsynced.subscribe(),
        };
        (watches, futures::future::select_all(feeds.running).map(drop))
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

struct Feeds {
    trigger: Trigger,
    unsynced: watch::Sender<usize>,
    running: Vec<BoxFuture<'static, ()>>,
}

impl Feeds {
    /// Keeps every object of a kind. A change to one concerns the Agents that `uses` says use it.
    fn reflect<K>(
        &mut self,
        api: Api<K>,
        config: watcher::Config,
        agents: &Store<GuardedAgent>,
        uses: fn(&Agent, &Key) -> bool,
    ) -> Store<K>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    {
        let ((store, mut writer), agents) = (reflector::store::<K>(), agents.clone());
        self.add(api, config, move |event| {
            writer.apply_watcher_event(&event);
            affected(&event, &agents, |object| {
                let key = Key::of(object);
                keys(&agents, |agent| uses(agent, &key))
            })
        });
        store
    }

    /// Only a Budget's spec, and whether it is spent, concern the Agents. The rest of its status changes far more often.
    fn reflect_budgets<B>(
        &mut self,
        api: Api<DeserializeGuard<B>>,
        config: watcher::Config,
        agents: &Store<GuardedAgent>,
    ) -> Store<DeserializeGuard<B>>
    where
        B: AnyBudget + Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let (store, mut writer) = reflector::store::<DeserializeGuard<B>>();
        let known = store.clone();
        let agents = agents.clone();
        let trigger = self.trigger.clone();
        self.add(api, config, move |event| {
            let spec = |budget: &DeserializeGuard<B>| {
                let status = budget.0.as_ref().ok().and_then(B::status);
                let exhaustion =
                    status.and_then(|status| ConditionType::BudgetExhausted.find_true(&status.conditions));
                (
                    budget.meta().uid.clone(),
                    budget.meta().generation,
                    exhaustion.map(|condition| condition.message.clone()),
                )
            };
            let is_old = matches!(&event, Event::Apply(budget)
                if known.get(&ObjectRef::from_obj(budget)).is_some_and(|old| spec(&old) == spec(budget)));
            writer.apply_watcher_event(&event);
            let revisit =
                |guarded: &DeserializeGuard<B>| guarded.0.iter().for_each(|budget| trigger.budget(budget));
            match &event {
                _ if is_old => return Vec::new(),
                Event::Apply(budget) | Event::Delete(budget) => revisit(budget),
                Event::InitDone => known.state().iter().for_each(|budget| revisit(budget)),
                Event::Init | Event::InitApply(_) => {}
            }
            affected(&event, &agents, |budget| {
                keys(&agents, |agent| {
                    budget
                        .meta()
                        .namespace
                        .as_ref()
                        .is_none_or(|own| own == agent.namespace_name())
                })
            })
        });
        store
    }

    fn add<K>(
        &mut self,
        api: Api<K>,
        config: watcher::Config,
        mut store: impl FnMut(Event<K>) -> Vec<Key> + Send + 'static,
    ) where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        self.unsynced.send_modify(|count| *count += 1);
        let trigger = self.trigger.clone();
        let mut unsynced = Some(self.unsynced.clone());
        let resource = api.resource_url().to_owned();
        let events = watcher(api, config).default_backoff().modify(|object| {
            object.meta_mut().managed_fields = None;
            // It is a second copy of the spec.
            if let Some(annotations) = &mut object.meta_mut().annotations {
                annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
            }
        });
        let feed = events.for_each(move |event| {
            match event {
                Ok(event) => {
                    let first_sync = unsynced.take_if(|_| matches!(event, Event::InitDone));
                    store(event).iter().for_each(|agent| trigger.agent(agent));
                    first_sync.inspect(|unsynced| unsynced.send_modify(|count| *count -= 1));
                }
                Err(error) => tracing::warn!(resource, %error, "a watch failed"),
            }
            std::future::ready(())
        });
        self.running.push(feed.boxed());
    }
}

/// A reflector shows a relist only when it is done, and then anything may have changed.
fn affected<K>(
    event: &Event<K>,
    agents: &Store<GuardedAgent>,
    users_of: impl FnOnce(&K) -> Vec<Key>,
) -> Vec<Key> {
    match event {
        Event::Apply(object) | Event::Delete(object) => users_of(object),
        Event::InitDone => agents.state().iter().map(|agent| Key::of(&**agent)).collect(),
        Event::Init | Event::InitApply(_) => Vec::new(),
    }
}

fn keys(agents: &Store<GuardedAgent>, wanted: impl Fn(&Agent) -> bool) -> Vec<Key> {
    agents
        .state_filter(|agent| agent.0.as_ref().is_ok_and(&wanted))
        .iter()
        .map(|agent| Key::of(&**agent))
        .collect()
}
