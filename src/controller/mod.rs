//! Watches resources, applies what they compile to, scrapes pods and writes status.

mod allowance;
mod apply;
mod books;
mod budgets;
mod cache;
mod connector;
mod converge;
mod departure;
mod drift;
mod entries;
mod fragments;
mod health;
mod leader;
mod lineage;
mod live;
mod metrics;
mod pods;
mod publish;
mod reconcile;
mod records;
mod refresh;
mod resolve;
mod scope;
mod scrape;
mod staging;
mod status;
mod watches;
mod writes;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

pub use connector::mint_token;
pub use departure::release_all;
use futures::{StreamExt, channel::mpsc};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Client,
    core::DeserializeGuard,
    runtime::{
        Config, Controller,
        controller::Error::ObjectNotFound,
        events::{Event, EventType, Recorder},
        reflector::ObjectRef,
    },
};
pub use leader::Election;
pub use scope::Scope;

use self::{budgets::GuardedBudget, reconcile::Notes, scrape::Scraper, staging::Staging, watches::Watches};
use crate::{
    api::Agent,
    compile::{Installation, MANAGER},
};

/// How long a new controller gives pods to be heard from, before Budgets count them as absent.
const STARTING_TIME: Duration = Duration::from_secs(5);
const RECONCILES_AT_ONCE: u16 = 16;

/// One malformed Agent must not hide the others.
type GuardedAgent = DeserializeGuard<Agent>;

#[derive(Clone, Debug)]
pub struct Settings {
    pub scope: Scope,
    /// How many agents may be trying a new image at once. `None` is all.
    pub rollout_at_once: Option<usize>,
    /// How many months of usage records are kept before the current one. `None` is all.
    pub usage_months: Option<u16>,
}

/// Names an Agent or a Budget.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Key {
    namespace: String,
    name: String,
}

impl Key {
    fn of(object: &impl kube::Resource) -> Self {
        let meta = object.meta();
        Self {
            namespace: meta.namespace.clone().unwrap_or_default(),
            name: meta.name.clone().unwrap_or_default(),
        }
    }
}

/// Asks for objects to be reconciled.
#[derive(Clone)]
struct Trigger {
    agents: mpsc::UnboundedSender<ObjectRef<GuardedAgent>>,
    budgets: mpsc::UnboundedSender<ObjectRef<GuardedBudget>>,
}

impl Trigger {
    fn pull(&self, agent: &Key) {
        let _ = self.agents.unbounded_send(ObjectRef::new(&agent.name).within(&agent.namespace));
    }

    fn pull_budget(&self, budget: &GuardedBudget) {
        let _ = self.budgets.unbounded_send(ObjectRef::from_obj(budget));
    }
}

struct Context {
    client: Client,
    installation: Installation,
    settings: Settings,
    started_at: Mutex<Instant>,
    /// When an Agent last got a new Deployment.
    last_birth: Mutex<Instant>,
    trigger: Trigger,
    watches: Watches,
    scraper: Scraper,
    staging: Staging,
    events: Recorder,
    notes: Mutex<HashMap<Key, Notes>>,
    budget_notes: Mutex<HashMap<Key, budgets::Notes>>,
    /// By namespace, how often spend went on record that a Budget selects and was not charged.
    uncharged: Mutex<HashMap<String, u64>>,
}

/// Gives the leader's metrics.
pub type Metrics = Box<dyn Fn() -> String + Send + Sync>;

/// Runs until dropped. Calls `on_synced` once it has read the cluster.
pub async fn run(
    client: Client,
    installation: Installation,
    settings: Settings,
    on_synced: impl FnOnce(Metrics),
) -> anyhow::Result<()> {
    let ((agents, agent_requests), (budgets, budget_requests)) = (mpsc::unbounded(), mpsc::unbounded());
    let trigger = Trigger { agents, budgets };
    let (watches, feeds) = Watches::new(&client, &settings.scope, &trigger);
    let context = Arc::new(Context {
        scraper: Scraper::new(client.clone(), installation.clone(), trigger.clone())?,
        events: Recorder::new(client.clone(), MANAGER.into()),
        client,
        installation,
        settings,
        started_at: Mutex::new(Instant::now()),
        last_birth: Mutex::new(Instant::now()),
        trigger,
        watches,
        staging: Staging::default(),
        notes: Mutex::default(),
        budget_notes: Mutex::default(),
        uncharged: Mutex::default(),
    });
    let reconciling = async {
        context.watches.synced().await;
        *lock(&context.started_at) = Instant::now();
        Staging::resume(&context);
        let shown = context.clone();
        on_synced(Box::new(move || metrics::exposition(&shown.watches)));
        tracing::info!("reconciling");
        let config = Config::default().concurrency(RECONCILES_AT_ONCE);
        let key = |gone: ObjectRef<_>| Key { namespace: gone.namespace.unwrap_or_default(), name: gone.name };
        // Every trigger comes through a channel, the objects' own included.
        let agents = Controller::for_stream(futures::stream::pending(), context.watches.agents.clone())
            .reconcile_on(agent_requests)
            .with_config(config.clone())
            .run(reconcile::reconcile, reconcile::retry, context.clone())
            .for_each(|outcome| async {
                if let Err(ObjectNotFound(gone)) = outcome {
                    context.forget(&key(*gone));
                }
            });
        let budgets = Controller::for_stream(futures::stream::pending(), context.watches.budgets.clone())
            .reconcile_on(budget_requests)
            .with_config(config)
            .run(budgets::reconcile, budgets::retry, context.clone())
            .for_each(|outcome| async {
                if let Err(ObjectNotFound(gone)) = outcome {
                    lock(&context.budget_notes).remove(&key(*gone));
                }
            });
        tokio::select! {
            () = agents => {}
            () = budgets => {}
            () = records::expire(&context) => {}
        }
    };
    tokio::select! {
        () = feeds => {}
        () = reconciling => {}
    }
    anyhow::bail!("the controller's watches have ended")
}

impl Context {
    fn forget(&self, agent: &Key) {
        lock(&self.notes).remove(agent);
        self.scraper.forget(agent);
        Staging::note(self, agent, None);
        self.revisit_budgets(&agent.namespace);
    }

    fn revisit_budgets(&self, namespace: &str) {
        self.watches.budgets_in(namespace).iter().for_each(|budget| self.trigger.pull_budget(budget));
    }

    fn is_starting(&self) -> bool {
        lock(&self.started_at).elapsed() < STARTING_TIME
    }

    fn uncharged_spend(&self, namespace: &str) -> u64 {
        lock(&self.uncharged).get(namespace).copied().unwrap_or(0)
    }

    fn note_uncharged_spend(&self, namespace: &str) {
        *lock(&self.uncharged).entry(namespace.into()).or_default() += 1;
        self.revisit_budgets(namespace);
    }

    async fn announce(&self, object: &ObjectReference, type_: EventType, reason: &str, message: &str) {
        let ObjectReference { namespace, kind, name, .. } = object;
        tracing::info!(namespace, kind, name, reason, detail = message, "changed");
        let note = Some(excerpt(message, 1000));
        let event = Event { type_, reason: reason.into(), note, action: "Reconcile".into(), secondary: None };
        if let Err(error) = self.events.publish(&event, object).await {
            tracing::warn!(%error, "cannot publish an event");
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fits text from elsewhere into a condition or an event, on one line.
fn excerpt(text: &str, bytes_max: usize) -> String {
    text[..text.floor_char_boundary(bytes_max)].trim().replace(char::is_control, " ")
}
