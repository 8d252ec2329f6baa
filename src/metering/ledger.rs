//! One process's view of a store's books.

use std::sync::Arc;

use jiff::Timestamp;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::{changes::Changes, queue::Queues};
use crate::{
    accounting::Totals,
    bundle::GrantRequest,
    store::{self, Store},
};

pub struct Ledger {
    store: Arc<Store>,
    queues: Queues,
    changes: Changes,
    report_streams: TaskTracker,
}

impl Ledger {
    pub fn new(store: Arc<Store>) -> Self {
        let changes = Changes::default();
        Self {
            store,
            queues: Queues::new(changes.clone()),
            changes,
            report_streams: TaskTracker::new(),
        }
    }

    pub fn changes(&self) -> &Changes {
        &self.changes
    }

    pub async fn totals(&self) -> store::Result<Totals> {
        Ok(self.store.statement(None).await?.totals.as_of(Timestamp::now()))
    }

    /// Returns whether the grant is for this store.
    pub async fn accept_grant(&self, request: GrantRequest) -> store::Result<bool> {
        let is_ours = self.store.accept(request).await?;
        self.changes.announce();
        Ok(is_ours)
    }

    /// For a process that is stopping. With no controller to give the next one new grants, the store keeps them.
    pub async fn surrender_grants(&self) {
        if !self.report_streams.is_empty() {
            let _ = self.store.leave().await;
        }
    }

    pub(super) fn store(&self) -> &Store {
        &self.store
    }

    pub(super) fn queues(&self) -> &Queues {
        &self.queues
    }

    /// Counts a stream of reports as open, until it is dropped.
    pub(super) fn track_report_stream(&self) -> TaskTrackerToken {
        self.report_streams.token()
    }
}
