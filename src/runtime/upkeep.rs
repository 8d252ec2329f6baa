//! What a runtime does unasked: winding up after a crash, expiring old tasks, and watching its tools.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use jiff::Timestamp;

use super::{Runtime, turn::Turn};
use crate::{a2a::Error, bundle::ProblemKind};

/// Few enough that tasks which share the commit hardly wait.
const EXPIRED_AT_ONCE_MAX: usize = 200;
const RECOVERY_WAIT: Duration = Duration::from_secs(2);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

impl Runtime {
    /// Fails some of the tasks that a crash cut off, with what they spent, and says whether there were
    /// any. Their endings may have to wait for children or for the store.
    pub(super) async fn recover(self: &Arc<Self>) -> Result<bool, Error> {
        let (orphans, mut quick) = (self.store.adopt_orphans().await?, Vec::new());
        let found_any = !orphans.is_empty();
        for orphan in orphans {
            match Turn::of_orphan(self, orphan) {
                Ok(turn) => {
                    let has_children = turn.work.round.iter().any(|step| step.child.is_some());
                    let running = self.turns.spawn(turn.run());
                    quick.extend((!has_children).then_some(running));
                }
                Err(error) => tracing::error!(%error, "cannot wind up a task"),
            }
        }
        let _ = tokio::time::timeout(RECOVERY_WAIT, futures::future::join_all(quick)).await;
        Ok(found_any)
    }

    /// What a failing store leaves undone is tried again in the background.
    pub(super) async fn recover_all(self: &Arc<Self>) {
        let mut outcome = Ok(true);
        while outcome == Ok(true) {
            outcome = self.recover().await;
        }
        let weak = Arc::downgrade(self);
        tokio::spawn(async move {
            while outcome != Ok(false) {
                tokio::time::sleep(RECOVERY_WAIT).await;
                let Some(runtime) = weak.upgrade() else { return };
                outcome = runtime.recover().await;
            }
        });
    }

    pub(super) async fn expire_tasks(weak: Weak<Self>) {
        while let Some(runtime) = weak.upgrade() {
            let (mut edits, retention) = (runtime.config.subscribe(), runtime.config().bundle.retention);
            if let Some(before) = retention.and_then(|age| Timestamp::now().checked_sub(age.0).ok()) {
                match runtime.store.expire(before, EXPIRED_AT_ONCE_MAX).await {
                    Ok(EXPIRED_AT_ONCE_MAX) => continue,
                    Ok(_) => {}
                    Err(error) => tracing::warn!(%error, "cannot expire old tasks"),
                }
            }
            drop(runtime);
            tokio::select! {
                _ = edits.changed() => {}
                () = tokio::time::sleep(EXPIRY_INTERVAL), if retention.is_some() => {}
            }
        }
    }

    pub(super) fn watch_tools(self: &Arc<Self>) {
        let (weak, mut changes, mut logged) = (Arc::downgrade(self), self.config().tools.changes(), None);
        tokio::spawn(async move {
            while changes.changed().await.is_ok()
                && let Some(runtime) = weak.upgrade()
            {
                let config = runtime.config();
                let problem = config.tools.problem().filter(|it| it.kind != ProblemKind::Connecting);
                if let Some(problem) = problem.as_ref().filter(|_| problem != logged) {
                    tracing::warn!(
                        agent = config.bundle.name,
                        problem = problem.message,
                        "a tool is missing"
                    );
                }
                logged = problem;
                runtime.announce_change();
            }
        });
    }
}
