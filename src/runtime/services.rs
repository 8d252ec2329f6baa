//! What all of a runtime's tasks share.

use std::sync::Arc;

use tokio::sync::watch;

use super::{
    clearance::Clearances, config::Config, container::Container, metrics::TurnMetrics, running::RunningTurns,
};
use crate::{
    a2a::{Error, ErrorKind},
    memory::{MEMORY, Need},
    metering::Ledger,
    store::Store,
    tools::image::ImageEndpoint,
};

pub(super) struct Services {
    pub store: Arc<Store>,
    pub ledger: Arc<Ledger>,
    pub running: RunningTurns,
    pub metrics: TurnMetrics,
    pub clearances: Clearances,
    /// Set if the tasks go to an image, and not to the built-in loop.
    pub container: Option<Arc<Container>>,
    config: watch::Sender<Arc<Config>>,
}

impl Services {
    pub fn new(store: Store, config: Config, image: Option<ImageEndpoint>) -> Self {
        let store = Arc::new(store);
        let ledger = Arc::new(Ledger::new(store.clone()));
        Self {
            container: image.map(|image| Arc::new(Container::start(image, store.clone(), ledger.clone()))),
            ledger,
            store,
            running: RunningTurns::default(),
            metrics: TurnMetrics::default(),
            clearances: Clearances::default(),
            config: watch::Sender::new(Arc::new(config)),
        }
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    pub fn set_config(&self, config: Config) {
        self.config.send_replace(Arc::new(config));
    }

    pub fn config_changes(&self) -> watch::Receiver<Arc<Config>> {
        self.config.subscribe()
    }

    /// Books the unattributed calls that a dead process had open. A store that fails is in the reports.
    pub async fn close_orphaned_calls(&self) {
        while let Ok(1..) = self.store.close_orphaned_calls().await {
            self.ledger.changes().announce();
        }
    }

    /// `own` is how many of the running turns are the asker's.
    pub fn check_capacity(&self, own: usize) -> Result<(), Error> {
        let running = self.running.count() - own;
        let why = if running as u64 >= self.config().bundle.capacity.running_tasks {
            "which is spec.maxRunningTasks"
        } else if !MEMORY.has_room(Need::NewWork, 0) {
            "and the agent's memory limit allows no more"
        } else {
            return Ok(());
        };
        Err(ErrorKind::Unavailable.because(format!("{running} tasks are running, {why}; try again")))
    }
}
