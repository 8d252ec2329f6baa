//! Everything that the controller watches, and which Agents each change concerns.

use std::{collections::BTreeMap, fmt::Debug, sync::Arc};

use futures::{FutureExt, StreamExt, future::BoxFuture};
use k8s_openapi::api::{core::v1::Pod, storage::v1::StorageClass};
use kube::{
    Api, Client, Resource,
    api::DynamicObject,
    core::DeserializeGuard,
    runtime::{
        WatchStreamExt,
        reflector::{self, Store},
        watcher::{self, Event, watcher},
    },
};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{GuardedAgent, Key, Trigger, cache::Cache, pods::PodFacts};
use crate::{
    api::ModelConfig,
    compile::{AGENT_LABEL, ChildKind, MANAGED_BY_LABEL, MANAGER},
};

pub(super) struct Watches {
    pub agents: Store<GuardedAgent>,
    pub models: Store<DeserializeGuard<ModelConfig>>,
    pub storage_classes: Store<StorageClass>,
    pub pods: Arc<Cache<PodFacts>>,
    children: BTreeMap<ChildKind, Arc<Cache<DynamicObject>>>,
    unsynced: watch::Receiver<usize>,
}

impl Watches {
    /// The future keeps the caches current.
    pub fn new(client: &Client, trigger: &Trigger) -> (Self, impl Future<Output = ()> + use<>) {
        let mut feeds =
            Feeds { trigger: trigger.clone(), unsynced: watch::Sender::new(0), running: Vec::new() };
        let everything = watcher::Config::default;
        // Memory must not grow with the rest of the cluster.
        let ours = || everything().labels(&format!("{MANAGED_BY_LABEL}={MANAGER},{AGENT_LABEL}"));

        let (agents, mut writer) = reflector::store::<GuardedAgent>();
        let known = agents.clone();
        feeds.add(Api::all(client.clone()), everything(), move |event| {
            // A relist may have dropped Agents, whose notes must go too.
            let mut concerned =
                if matches!(event, Event::InitDone) { keys(&known, |_| true) } else { Vec::new() };
            writer.apply_watcher_event(&event);
            concerned.extend(affected(&event, &known, |agent| vec![Key::of(agent)]));
            concerned
        });

        let (models, mut writer) = reflector::store::<DeserializeGuard<ModelConfig>>();
        let known = agents.clone();
        feeds.add(Api::all(client.clone()), everything(), move |event| {
            writer.apply_watcher_event(&event);
            affected(&event, &known, |model| {
                let Key { namespace, name } = Key::of(model);
                keys(&known, |agent| agent.namespace_name() == namespace && agent.spec.model_config.0 == name)
            })
        });

        let (storage_classes, mut writer) = reflector::store::<StorageClass>();
        let known = agents.clone();
        feeds.add(Api::all(client.clone()), everything(), move |event| {
            writer.apply_watcher_event(&event);
            affected(&event, &known, |_| keys(&known, |_| true))
        });

        let pods = Cache::new();
        let cache = pods.clone();
        feeds.add(Api::<Pod>::all(client.clone()), ours(), move |event| cache.update(event, PodFacts::of));

        let children = BTreeMap::from(ChildKind::ALL.map(|kind| (kind, Cache::new())));
        for (kind, cache) in children.clone() {
            let api = Api::<DynamicObject>::all_with(client.clone(), &kind.resource());
            feeds.add(api, ours(), move |event| cache.update(event, |object| object));
        }
        let watches =
            Self { agents, models, storage_classes, pods, children, unsynced: feeds.unsynced.subscribe() };
        (watches, futures::future::select_all(feeds.running).map(drop))
    }

    pub fn children(&self, kind: ChildKind) -> &Cache<DynamicObject> {
        &self.children[&kind]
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
    fn add<K>(
        &mut self,
        api: Api<K>,
        config: watcher::Config,
        mut store: impl FnMut(Event<K>) -> Vec<Key> + Send + 'static,
    ) where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        self.unsynced.send_modify(|count| *count += 1);
        let (trigger, mut unsynced) = (self.trigger.clone(), Some(self.unsynced.clone()));
        let resource = api.resource_url().to_owned();
        let events =
            watcher(api, config).default_backoff().modify(|object| object.meta_mut().managed_fields = None);
        let feed = events.for_each(move |event| {
            match event {
                Ok(event) => {
                    let first_sync = unsynced.take_if(|_| matches!(event, Event::InitDone));
                    store(event).iter().for_each(|agent| trigger.pull(agent));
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

fn keys(agents: &Store<GuardedAgent>, wanted: impl Fn(&crate::api::Agent) -> bool) -> Vec<Key> {
    agents
        .state_filter(|agent| agent.0.as_ref().is_ok_and(&wanted))
        .iter()
        .map(|agent| Key::of(&**agent))
        .collect()
}
