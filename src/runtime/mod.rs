//! One agent at work. `tasks` takes callers' requests, whichever binding they arrive by, and `turn` runs the loop of
//! model calls and tools.

mod caller;
mod clearance;
mod config;
mod container;
mod metrics;
mod running;
mod services;
mod stream;
mod tasks;
mod turn;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

pub use caller::Caller;
pub use config::Config;
pub use container::Container;
use futures::{FutureExt, Stream, future::OptionFuture};
use jiff::{Timestamp, civil::Date};
pub use stream::Subscription;
pub use tasks::TaskService;

use self::{services::Services, stream::Halt};
use crate::{
    a2a::{Error, ErrorKind},
    bundle::{CallerSpend, Clearance, Discovery, ProblemKind, Report},
    memory,
    metering::{self, Ledger, Phase, ReportCursor, Serving},
    proxy::{Proxy, Relay},
    store::{Store, StoreError},
    telemetry::{
        self,
        metrics::{Registry, Snapshot},
    },
    tools::image::ImageEndpoint,
};

/// How long halted tasks get for their last writes at shutdown.
const LAST_WRITES_WAIT: Duration = Duration::from_millis(3500);

const NEWS_INTERVAL: Duration = Duration::from_secs(1);

pub struct Runtime {
    services: Arc<Services>,
    tasks: TaskService,
    /// Set if it serves a shared model.
    proxy: Option<Arc<Proxy>>,
    /// Of its own store. A later bundle may describe the next pod's.
    is_ephemeral: bool,
}

impl Runtime {
    /// With an `image`, the tasks go to that.
    pub async fn start(store: Store, config: Config, image: Option<ImageEndpoint>) -> Arc<Self> {
        let services = Arc::new(Services::new(store, config, image));
        tokio::spawn(watch_tools(
            Arc::downgrade(&services),
            services.config().tools.changes(),
        ));
        tokio::spawn(announce_news(Arc::downgrade(&services)));
        Arc::new(Self {
            tasks: TaskService::start(services.clone()).await,
            proxy: services
                .config()
                .bundle
                .sharing
                .is_some()
                .then(|| Proxy::start(services.store.clone(), services.ledger.clone())),
            is_ephemeral: services.config().bundle.capacity.is_ephemeral,
            services,
        })
    }

    pub fn tasks(&self) -> &TaskService {
        &self.tasks
    }

    pub fn proxy(&self) -> Option<&Proxy> {
        self.proxy.as_deref()
    }

    pub fn container(&self) -> Option<&Container> {
        self.services.container.as_deref()
    }

    pub fn ledger(&self) -> &Ledger {
        &self.services.ledger
    }

    pub fn config(&self) -> Arc<Config> {
        self.services.config()
    }

    pub fn reconfigure(&self, config: Config) {
        let suspend = config.bundle.suspend;
        let concurrency = |config: &Config| config.bundle.container.as_ref()?.concurrent_tasks;
        let has_new_concurrency = concurrency(&config) != concurrency(&self.config());
        self.services.set_config(config);
        if let Some(container) = self.container() {
            container.forget_unattributed_calls(has_new_concurrency);
            container.roster().wake();
        }
        if suspend {
            self.suspend_running();
        }
        self.ledger().changes().announce();
    }

    pub fn suspend_running(&self) {
        self.services.running.halt_all(Halt::Suspend);
    }

    /// Lets resumed tasks run their tools, unless they are from a backup.
    pub fn clear(&self, clearance: Clearance) {
        self.services.clearances.accept(clearance);
    }

    /// Whether the store and the image have ever been reached. A pod that has not must not replace one that has. With no
    /// such pod, it is better that stored tasks can be read, and new ones are told why they fail.
    pub fn is_ready(&self) -> bool {
        let lacks_image = self
            .container()
            .is_some_and(|container| !container.agent().has_answered());
        !self.services.store.id().is_empty() && !(lacks_image && self.config().bundle.capacity.has_successor)
    }

    /// Resolves if the runtime cannot go on, so that the process must exit and be started again.
    pub async fn failure(&self) -> anyhow::Error {
        self.services.store.stopped().await;
        anyhow::anyhow!("the store's thread has stopped")
    }

    /// Refuses new tasks, and hands each running one over at its next checkpoint, or else when `deadline` resolves.
    /// With an ephemeral store or a container they go on until then, and the rest fail.
    pub async fn drain(&self, deadline: impl Future<Output = ()>) {
        let halt = if self.is_ephemeral
            || self.container().is_some()
            || self.config().bundle.capacity.is_ephemeral
        {
            Halt::Shutdown
        } else {
            Halt::HandOver
        };
        let deadline = deadline.shared();
        // Running tasks need the relay.
        self.services.running.drain(deadline.clone(), halt).await;
        let relay = self
            .proxy()
            .map(Proxy::relay)
            .or(self.container().map(Container::relay));
        OptionFuture::from(relay.map(|relay| relay.drain(deadline))).await;
        let last_writes = async {
            self.services.running.ended().await;
            OptionFuture::from(relay.map(Relay::ended)).await;
            let config = self.config();
            if !config.bundle.team_budgets.is_empty() || self.proxy.is_some() {
                self.ledger().surrender_grants().await;
            }
            if let Some(exporter) = &config.exporter {
                exporter.flush().await;
            }
        };
        let _ = tokio::time::timeout(LAST_WRITES_WAIT, last_writes).await;
        self.ledger().changes().stop();
    }

    /// Resolves when the tasks have ended in a drain, or after `patience` if none has begun by then.
    pub async fn drained(&self, patience: Duration) {
        let mut changes = self.ledger().changes().subscribe();
        let mut stopped =
            std::pin::pin!(async { drop(changes.wait_for(|phase| *phase == Phase::Stopped).await) });
        if tokio::time::timeout(patience, &mut stopped).await.is_err() && self.services.running.is_draining()
        {
            stopped.await;
        }
    }

    pub fn reports(&self, cursor: Option<ReportCursor>) -> impl Stream<Item = Report> + use<> {
        let services = self.services.clone();
        let proxy = self.proxy.clone();
        metering::reports(services.ledger.clone(), cursor, move || {
            let config = services.config();
            let (budgets, directory) = match &proxy {
                Some(proxy) => proxy.in_force(),
                None => (config.bundle.attribution.budgets.clone(), None),
            };
            let container = services.container.as_deref();
            Serving {
                bundle: config.fingerprint.clone(),
                problem: config.problem().or_else(|| container?.agent().problem()),
                discovery: Discovery {
                    image_card: container.and_then(|container| container.agent().card()),
                    tool_servers: config.tools.listings(),
                },
                has_unattributed_calls: container.is_some_and(Container::has_unattributed_calls),
                smallest_call: config.smallest_call(),
                budgets,
                directory,
                awaits_clearance: services.clearances.is_awaited(),
            }
        })
    }

    pub async fn spend_by_caller(&self, from: Date, to: Date) -> Result<Vec<CallerSpend>, Error> {
        Ok(self.services.store.spend_by_caller(from, to).await?)
    }

    /// The store's totals and this process's own work, as Prometheus reads them.
    pub async fn metrics(&self) -> String {
        let mut snapshot = Snapshot::default();
        if let Ok(statement) = self.services.store.statement(None).await {
            // An agent's store has its calls of a shared model too.
            let prefix = if self.proxy.is_some() {
                "cardinal_shared_model_store"
            } else {
                "cardinal_store"
            };
            snapshot.add_totals(prefix, &[("store", &statement.store_id)], &statement.totals);
            if let Some(disk) = statement.disk {
                snapshot.add_gauge(
                    "cardinal_store_bytes",
                    "What the tasks and books take on the disk.",
                    &[],
                    disk.store_bytes as f64,
                );
                snapshot.add_gauge(
                    "cardinal_store_free_bytes",
                    "What the store can still write.",
                    &[],
                    disk.free_bytes as f64,
                );
            }
        }
        let running = self.services.running.count() as f64;
        snapshot.add_gauge(
            "cardinal_running_tasks",
            "Tasks that this pod is running.",
            &[],
            running,
        );
        let help = "The memory that counts against this pod's limit.";
        snapshot.add_gauge("cardinal_allocated_bytes", help, &[], memory::allocated() as f64);

        let bundle = &self.config().bundle;
        let labels = [("agent_namespace", &bundle.namespace), ("agent", &bundle.name)];
        let mut registry = Registry::with_labels(
            labels
                .into_iter()
                .map(|(name, value)| (name.into(), value.clone().into())),
        );
        registry.register_collector(Box::new(snapshot));
        self.services.metrics.register(&mut registry);
        telemetry::metrics::encode([&registry])
    }
}

/// Reports tasks that have begun and not ended, and room that the disk has gained or lost.
async fn announce_news(services: Weak<Services>) {
    let mut announced_free_bytes = None;
    for tick in 0u64.. {
        tokio::time::sleep(NEWS_INTERVAL).await;
        let Some(services) = services.upgrade() else {
            return;
        };
        if tick % 5 == 0
            && !services.store.is_shared()
            && let Ok(Some(disk)) = services.store.disk().await
        {
            let announced = announced_free_bytes.get_or_insert(disk.free_bytes);
            if disk.free_bytes.abs_diff(*announced) > *announced / 10 {
                *announced = disk.free_bytes;
                services.ledger.changes().announce_later();
            }
        }
        if let Some(container) = &services.container {
            container.forget_unattributed_calls(false);
        }
        services.ledger.changes().announce_if_owed();
    }
}

/// Reports and logs each change in which tools can be used.
async fn watch_tools(services: Weak<Services>, mut changes: tokio::sync::watch::Receiver<u64>) {
    let mut logged = None;
    while changes.changed().await.is_ok()
        && let Some(services) = services.upgrade()
    {
        let config = services.config();
        let problem = config
            .tools
            .problem()
            .filter(|it| it.kind != ProblemKind::Connecting);
        if problem != logged
            && let Some(problem) = &problem
        {
            tracing::warn!(
                agent = config.bundle.name,
                problem = problem.message,
                "a tool is missing"
            );
        }
        logged = problem;
        services.ledger.changes().announce();
    }
}

/// To the microsecond, which is what stores and most clients keep.
fn now() -> Timestamp {
    let exact = Timestamp::now();
    Timestamp::from_microsecond(exact.as_microsecond()).unwrap_or(exact)
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::ForeignConversation => ErrorKind::TaskNotFound.because("conversation not found"),
            StoreError::NotOwner => {
                ErrorKind::UnsupportedOperation.because("the task has been answered already")
            }
            StoreError::Full => ErrorKind::Unavailable.because(error.to_string()),
            StoreError::TooManyPushTargets => ErrorKind::InvalidParams.because(error.to_string()),
            other => {
                tracing::warn!(error = %other, "a request was refused");
                ErrorKind::Unavailable.because(other.to_string())
            }
        }
    }
}
