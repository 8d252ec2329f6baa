//! Watches resources, applies what they compile to, scrapes pods and writes status.

mod agent;
mod budget;
mod conditions;
mod context;
mod events;
mod key;
mod leader;
mod metrics;
mod open_shares;
mod scrape;
mod sharing;
mod tools;
mod usage;
mod watch;
mod workload;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

pub use agent::{release_all, release_namespace};
use futures::{StreamExt, channel::mpsc::UnboundedReceiver, stream};
use kube::{
    Client, Resource,
    core::DeserializeGuard,
    runtime::{
        Config, Controller,
        controller::{Action, Error::ObjectNotFound},
        reflector::{ObjectRef, Store},
    },
};
pub use leader::Election;
pub use scrape::mint_token;
pub use watch::{Scope, is_being_deleted};

use self::{
    agent::AgentReconciler,
    budget::BudgetReconciler,
    context::Context,
    events::Events,
    key::{Key, Trigger},
    metrics::ControllerMetrics,
    scrape::Scraper,
    tools::ToolServerReconciler,
    usage::{Records, Sweeper},
    watch::Watches,
};
use crate::{api::AnyBudget, compile::Installation, telemetry::metrics::Registry};

const RECONCILES_AT_ONCE: u16 = 16;
const EDITS_INTERVAL: Duration = Duration::from_millis(50);
/// Between two writes of a status in which only usage has changed. Each reaches etcd and every watcher.
const USAGE_WRITE_INTERVAL: Duration = Duration::from_secs(4);

#[derive(Clone, Debug)]
pub struct Settings {
    pub scope: Scope,
    /// How many agents may be trying a new image at once. `None` is all.
    pub rollout_at_once: Option<usize>,
    /// How many months of usage records are kept before the current one. `None` is all.
    pub usage_months: Option<u16>,
}

/// Runs until dropped. Once it has read the cluster, it gives `on_synced` the leader's metrics.
pub async fn run(
    client: Client,
    installation: Installation,
    settings: Settings,
    on_synced: impl FnOnce(Registry),
) -> anyhow::Result<()> {
    let (trigger, requests) = Trigger::new();
    let (watches, feeds) = Watches::new(
        &client,
        &settings.scope,
        &installation.controller_namespace,
        &trigger,
    );
    let watches = Arc::new(watches);
    let scraper = Scraper::new(client.clone(), installation.clone(), trigger.clone())?;
    let mut registry = Registry::default();
    let context = Arc::new(Context {
        metrics: ControllerMetrics::register(&mut registry, &watches, scraper.counters()),
        records: Records::new(
            client.clone(),
            settings.scope.clone(),
            settings.usage_months,
            watches.clone(),
            trigger.clone(),
        ),
        open_shares: Default::default(),
        directories: Default::default(),
        events: Events::new(client.clone()),
        client,
        installation,
        trigger,
        watches,
        scraper,
    });
    let reconciling = async {
        context.watches.synced().await;
        let sweeper = Sweeper {
            client: &context.client,
            scope: &settings.scope,
            records: &context.records,
            watches: &context.watches,
        };
        sweeper.load_corrections().await;
        let agents = Arc::new(AgentReconciler::new(context.clone(), settings.rollout_at_once));
        let budgets = Arc::new(BudgetReconciler::new(context.clone()));
        on_synced(registry);
        tracing::info!("reconciling");

        // Every trigger comes through a channel, the objects' own included.
        let agent_loop = Controller::for_stream(stream::pending(), context.watches.agents.clone())
            .reconcile_on(requests.agents)
            .with_config(Config::default().concurrency(RECONCILES_AT_ONCE))
            .run(
                async |agent, agents: Arc<AgentReconciler>| agents.reconcile(&agent).await,
                |agent, error, agents| agents.retry(&agent, error),
                agents.clone(),
            )
            .for_each(async |outcome| {
                if let Err(ObjectNotFound(gone)) = outcome {
                    agents.forget(&key_of(*gone));
                }
            });
        let model_loop = Controller::for_stream(stream::pending(), context.watches.shared_models.clone())
            .reconcile_on(requests.models)
            .run(
                async |model, agents: Arc<AgentReconciler>| agents.reconcile_shared_model(&model).await,
                |model, error, agents| agents.retry_shared_model(&model, error),
                agents.clone(),
            )
            .for_each(async |outcome| {
                if let Err(ObjectNotFound(gone)) = outcome {
                    agents.forget(&context.watches.stand_in_key(&gone.name));
                }
            });
        tokio::select! {
            () = agent_loop => {}
            () = model_loop => {}
            () = tool_server_loop(&context, requests.tool_servers) => {}
            () = follow_edits(&context) => {}
            () = budget_loop(&budgets, &context.watches.budgets, requests.budgets) => {}
            () = budget_loop(&budgets, &context.watches.cluster_budgets, requests.cluster_budgets) => {}
            () = sweeper.run() => {}
        }
    };
    tokio::select! {
        () = feeds => {}
        () = reconciling => {}
    }
    anyhow::bail!("the controller's watches have ended")
}

/// Any namespace, Agent or Budget may be in a shared model's directory.
async fn follow_edits(context: &Context) {
    let mut edits = context.watches.edits();
    loop {
        context
            .watches
            .stand_in_keys()
            .iter()
            .for_each(|model| context.trigger.agent(model));
        tokio::time::sleep(EDITS_INTERVAL).await;
        if edits.changed().await.is_err() {
            return;
        }
    }
}

async fn tool_server_loop(
    context: &Arc<Context>,
    requests: UnboundedReceiver<ObjectRef<key::GuardedToolServer>>,
) {
    let reconciler = Arc::new(ToolServerReconciler::new(context.clone()));
    Controller::for_stream(stream::pending(), context.watches.tool_servers.clone())
        .reconcile_on(requests)
        .with_config(Config::default().concurrency(RECONCILES_AT_ONCE))
        .run(
            async |server, reconciler: Arc<ToolServerReconciler>| reconciler.reconcile(&server).await,
            |server, error, _| tools::retry(&Key::of(&*server), error),
            reconciler.clone(),
        )
        .for_each(async |outcome| {
            if let Err(ObjectNotFound(gone)) = outcome {
                reconciler.forget(key_of(*gone));
            }
        })
        .await
}

async fn budget_loop<B>(
    reconciler: &Arc<BudgetReconciler>,
    budgets: &Store<DeserializeGuard<B>>,
    requests: UnboundedReceiver<ObjectRef<DeserializeGuard<B>>>,
) where
    B: AnyBudget
        + Resource<DynamicType = ()>
        + Clone
        + std::fmt::Debug
        + serde::de::DeserializeOwned
        + Send
        + 'static,
{
    Controller::for_stream(stream::pending(), budgets.clone())
        .reconcile_on(requests)
        .with_config(Config::default().concurrency(RECONCILES_AT_ONCE))
        .run(
            async |guarded, reconciler: Arc<BudgetReconciler>| match &guarded.0 {
                Ok(budget) => reconciler.reconcile(budget).await,
                Err(_) => Ok(Action::await_change()),
            },
            |guarded, error, _| budget::retry(&Key::of(&*guarded), error),
            reconciler.clone(),
        )
        .for_each(async |outcome| {
            if let Err(ObjectNotFound(gone)) = outcome {
                reconciler.forget(&key_of(*gone));
            }
        })
        .await
}

fn key_of<K: Resource>(object: ObjectRef<K>) -> Key {
    Key {
        namespace: object.namespace.unwrap_or_default(),
        name: object.name,
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fits text from elsewhere into a condition or an event, on one line.
fn excerpt(text: &str, bytes_max: usize) -> String {
    text[..text.floor_char_boundary(bytes_max)]
        .trim()
        .replace(char::is_control, " ")
}
