//! Watches resources, applies what they compile to, scrapes pods and writes status.

mod allowance;
mod apply;
mod books;
mod cache;
mod converge;
mod drift;
mod health;
mod leader;
mod pods;
mod publish;
mod reconcile;
mod refresh;
mod resolve;
mod scrape;
mod status;
mod watches;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use futures::StreamExt;
use kube::{
    Client,
    core::DeserializeGuard,
    runtime::{Config, Controller, events::Recorder, reflector::ObjectRef},
};
pub use leader::Election;
pub use scrape::mint_token;

use self::{reconcile::Notes, scrape::Scraper, watches::Watches};
use crate::{
    api::Agent,
    compile::{Installation, MANAGER},
};

const RECONCILES_AT_ONCE: u16 = 32;

/// One malformed Agent must not hide the others.
type GuardedAgent = DeserializeGuard<Agent>;

/// Names an Agent.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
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

/// Asks for an Agent to be reconciled.
#[derive(Clone)]
struct Trigger(futures::channel::mpsc::UnboundedSender<ObjectRef<GuardedAgent>>);

impl Trigger {
    fn pull(&self, agent: &Key) {
        let _ = self.0.unbounded_send(ObjectRef::new(&agent.name).within(&agent.namespace));
    }
}

struct Context {
    client: Client,
    installation: Installation,
    watches: Watches,
    scraper: Scraper,
    events: Recorder,
    notes: Mutex<HashMap<Key, Notes>>,
}

/// Runs until dropped. Calls `on_synced` once it has read the cluster.
pub async fn run(client: Client, installation: Installation, on_synced: impl FnOnce()) -> anyhow::Result<()> {
    let (sender, requests) = futures::channel::mpsc::unbounded();
    let trigger = Trigger(sender);
    let (watches, feeds) = Watches::new(&client, &trigger);
    let context = Arc::new(Context {
        scraper: Scraper::new(client.clone(), installation.clone(), trigger)?,
        events: Recorder::new(client.clone(), MANAGER.into()),
        client,
        installation,
        watches,
        notes: Mutex::default(),
    });
    let reconciling = async {
        context.watches.synced().await;
        on_synced();
        tracing::info!("reconciling");
        // Every trigger comes through the one channel, the Agents' own included.
        Controller::for_stream(futures::stream::pending(), context.watches.agents.clone())
            .reconcile_on(requests)
            .with_config(Config::default().concurrency(RECONCILES_AT_ONCE))
            .run(reconcile::reconcile, reconcile::retry, context.clone())
            .for_each(|outcome| async {
                if let Err(kube::runtime::controller::Error::ObjectNotFound(gone)) = outcome {
                    context.forget(&Key { namespace: gone.namespace.unwrap_or_default(), name: gone.name });
                }
            })
            .await;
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
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fits text from elsewhere into a condition or an event, on one line.
fn excerpt(text: &str, bytes_max: usize) -> String {
    text[..text.floor_char_boundary(bytes_max)].trim().replace(char::is_control, " ")
}
