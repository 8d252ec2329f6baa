//! Runs watches, and turns their events into requests to reconcile.

use std::fmt::Debug;

use futures::{FutureExt, StreamExt, future::BoxFuture};
use kube::{
    Api, Resource, ResourceExt,
    core::DeserializeGuard,
    runtime::{
        WatchStreamExt,
        reflector::{self, ObjectRef, Store},
        watcher::{self, Event, watcher},
    },
};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::{
    api::{Agent, AnyBudget, SHARED_PREFIX, stand_in_name},
    compile,
    controller::{
        conditions::ConditionType,
        key::{GuardedAgent, GuardedModel, GuardedToolServer, Key, Trigger},
    },
};

pub(super) struct Feeds {
    trigger: Trigger,
    unsynced: watch::Sender<usize>,
    /// Counts the changes to what agents and shared models are compiled from.
    edits: watch::Sender<u64>,
    running: Vec<BoxFuture<'static, ()>>,
}

impl Feeds {
    pub fn new(trigger: &Trigger) -> Self {
        Self {
            trigger: trigger.clone(),
            unsynced: watch::Sender::new(0),
            edits: watch::Sender::new(0),
            running: Vec::new(),
        }
    }

    /// How many watches have yet to list their objects.
    pub fn unsynced(&self) -> watch::Receiver<usize> {
        self.unsynced.subscribe()
    }

    pub fn edits(&self) -> watch::Sender<u64> {
        self.edits.clone()
    }

    pub async fn run(self) {
        futures::future::select_all(self.running).await;
    }

    /// Keeps every object of a kind. A change to one concerns the Agents that `uses` says use it.
    pub fn reflect<K>(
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
        let edits = self.edits();
        self.add(api, config, move |event| {
            writer.apply_watcher_event(&event);
            edits.send_modify(|count| *count += 1);
            affected(&event, &agents, |object| {
                let key = Key::of(object);
                keys(&agents, |agent| uses(agent, &key))
            })
        });
        store
    }

    /// Only a Budget's spec, and whether it is spent, concern the Agents. The rest of its status changes far more often.
    pub fn reflect_budgets<B>(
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
        let edits = self.edits();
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
            edits.send_modify(|count| *count += 1);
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

    /// Only a ToolServer's spec concerns the Agents that name it.
    pub fn reflect_tool_servers(
        &mut self,
        api: Api<GuardedToolServer>,
        config: watcher::Config,
        agents: &Store<GuardedAgent>,
    ) -> Store<GuardedToolServer> {
        let (store, mut writer) = reflector::store::<GuardedToolServer>();
        let (known, agents) = (store.clone(), agents.clone());
        self.add(api, config, move |event| {
            let gist = |server: &GuardedToolServer| (server.uid(), server.meta().generation);
            let is_old = matches!(&event, Event::Apply(server) if known.get(&ObjectRef::from_obj(server)).is_some_and(|old| gist(&old) == gist(server)));
            let mut servers = known.state_filter(|_| matches!(event, Event::InitDone));
            writer.apply_watcher_event(&event);
            servers.extend(known.state_filter(|_| matches!(event, Event::InitDone)));
            let mut concerned = affected(&event, &agents, |server| {
                let key = Key::of(server);
                let mut users = keys(&agents, |agent| !is_old && agent.names_tool_server(&key.namespace, &key.name));
                users.push(key.into_tools_stand_in());
                users
            });
            concerned.extend(servers.iter().map(|server| Key::of(&**server).into_tools_stand_in()));
            concerned
        });
        store
    }

    /// Only a shared model's spec, and whether it serves, concern the Agents that use it.
    pub fn reflect_shared_models(
        &mut self,
        api: Api<GuardedModel>,
        own_namespace: &str,
        agents: &Store<GuardedAgent>,
    ) -> Store<GuardedModel> {
        let (store, mut writer) = reflector::store::<GuardedModel>();
        let known = store.clone();
        let agents = agents.clone();
        let edits = self.edits();
        let namespace = own_namespace.to_owned();
        self.add(api, watcher::Config::default(), move |event| {
        let gist = |model: &GuardedModel| {
            (model.uid(), model.meta().generation, model.0.as_ref().ok().and_then(compile::outage))
        };
        let is_old = matches!(&event, Event::Apply(model) if known.get(&ObjectRef::from_obj(model)).is_some_and(|old| gist(&old) == gist(model)));
        writer.apply_watcher_event(&event);
        if !is_old {
            edits.send_modify(|count| *count += 1);
        }
        affected(&event, &agents, |model| {
            let name = format!("{SHARED_PREFIX}{}", model.name_any());
            let mut concerned = vec![Key { namespace: namespace.clone(), name: stand_in_name(&model.name_any()) }];
            if !is_old {
                concerned.extend(keys(&agents, |agent| agent.model_names().any(|used| used.0 == name)));
            }
            concerned
        })
    });
        store
    }

    pub fn add<K>(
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
pub(super) fn affected<K>(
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

pub(super) fn keys(agents: &Store<GuardedAgent>, wanted: impl Fn(&Agent) -> bool) -> Vec<Key> {
    agents
        .state_filter(|agent| agent.0.as_ref().is_ok_and(&wanted))
        .iter()
        .map(|agent| Key::of(&**agent))
        .collect()
}
