//! What a runtime does unasked: winding up after a crash, expiring old tasks, and watching its tools.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use jiff::Timestamp;

use super::{Runtime, turn::Turn};
use crate::{
    a2a::Error,
    bundle::{Opening, ProblemKind},
};

/// Few enough that tasks which share the commit hardly wait.
const EXPIRED_AT_ONCE_MAX: usize = 200;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

impl Runtime {
    /// Fails the tasks that a crash cut off, with what they spent. Those that have children to cancel
    /// first do so in the background.
    pub(super) async fn recover(self: &Arc<Self>) -> Result<(), Error> {
        let (mut totals, charged) = self.store.books().await?;
        totals.recent_tasks.clear();
        let mut quick = Vec::new();
        for orphan in self.store.adopt_orphans().await? {
            let turn = Turn::of_orphan(self, orphan)?;
            let unbooked = turn.calls.iter().skip(turn.work.booked_calls).filter(|call| !call.is_free());
            unbooked.for_each(|call| totals.record_call(call));
            let has_children = turn.work.round.iter().any(|step| step.child.is_some());
            let running = self.turns.spawn(turn.run());
            quick.extend((!has_children).then_some(running));
        }
        let (previous, at) = self.store.openings();
        self.opening.get_or_init(|| Opening { at, previous, totals, charged });
        futures::future::join_all(quick).await;
        Ok(())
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
