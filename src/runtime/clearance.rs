//! Keeps a resumed task from running tools until its store is known to be no restored backup. Such a task may have gone
//! further than the backup shows. Only the controller can tell, as it has seen the store's later totals.

use jiff::Timestamp;
use tokio::sync::watch;

use crate::{bundle::Clearance, metering::Changes};

#[derive(Default)]
pub(super) struct Clearances(watch::Sender<Option<Clearance>>);

impl Clearances {
    pub fn accept(&self, clearance: Clearance) {
        self.0.send_if_modified(|known| {
            let is_newer = known.is_none_or(|known| known.opened_at < clearance.opened_at);
            if is_newer {
                *known = Some(clearance);
            }
            is_newer
        });
    }

    pub fn is_awaited(&self) -> bool {
        self.0.receiver_count() > 0
    }

    /// Waits for one that covers the store's opening at this time. Gives the time of the latest restore.
    pub async fn last_restore(&self, opened_at: Timestamp, changes: &Changes) -> Option<Timestamp> {
        let covers = |known: &Option<Clearance>| known.is_some_and(|known| known.opened_at >= opened_at);
        if !covers(&self.0.borrow()) {
            let mut clearances = self.0.subscribe();
            changes.announce();
            let _ = clearances.wait_for(covers).await;
            changes.announce();
        }
        self.0.borrow().and_then(|clearance| clearance.restored_at)
    }
}
