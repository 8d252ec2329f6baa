//! Working beside other replicas. They meet only in the store: one leaves a signal on a task, and its
//! owner cancels it or shows how far it has got.

use std::{collections::HashMap, sync::Weak, time::Duration};

use tokio::time::{Instant, sleep};

use crate::{
    runtime::{services::Services, stream::Halt},
    store::{LEASE, Signal},
};

pub(super) const PULSE: Duration = Duration::from_millis(100);
const SURVEY_INTERVAL: Duration = LEASE.checked_div(5).unwrap();
/// Progress is written whole, so a long answer is shown less often.
const SHOWN_BYTES_PER_PULSE: usize = 32 << 10;
const PULSES_MAX: usize = 100;

/// When a watched task may next be shown, and how many events it had when it last was.
type Shown = HashMap<String, (Instant, usize)>;

/// Obeys signals, keeps the lease, and sees that what the replicas have changed is posted and reported.
pub(super) async fn heartbeat(weak: Weak<Services>) {
    let mut next_survey = Instant::now();
    let mut seen = None;
    let mut shown = Shown::new();
    while let Some(services) = weak.upgrade() {
        let is_working = !services.running.is_idle();
        if is_working {
            shown = obey_signals(&services, shown).await;
        }
        if Instant::now() >= next_survey {
            next_survey = Instant::now() + SURVEY_INTERVAL;
            // Under a Budget, a replica that stops must know whether others are left.
            if is_working || services.container.is_some() || !services.config().bundle.team_budgets.is_empty()
            {
                let _ = services.store.renew_lease().await;
            }
            if services.container.is_some() {
                services.close_orphaned_calls().await;
            }
            // What a replica stored just before it died is reported by the others.
            let _ = services.store.post(seen).await;
            let revision = services
                .store
                .posted_statement(None)
                .await
                .ok()
                .map(|it| it.revision);
            if std::mem::replace(&mut seen, revision) != revision {
                services.ledger.changes().announce();
            }
        }
        drop(services);
        sleep(PULSE).await;
    }
}

async fn obey_signals(services: &Services, before: Shown) -> Shown {
    let mut shown = Shown::new();
    let mut writes = Vec::new();
    for (id, signal) in services.store.signals().await.unwrap_or_default() {
        let Some(stream) = services.running.get(&id) else {
            continue;
        };
        if signal == Signal::Cancel {
            stream.halt(Halt::Cancel);
        }
        let (mut due, mut events) = before.get(&id).copied().unwrap_or((Instant::now(), 0));
        if Instant::now() >= due && stream.events() != events {
            let mut progress = stream.snapshot();
            // The question may be large, and every watcher has it.
            progress.history.remove(0);
            let pulses = (progress.encoded_bytes() / SHOWN_BYTES_PER_PULSE).min(PULSES_MAX);
            due = Instant::now() + PULSE * pulses as u32;
            events = stream.events();
            writes.push(services.store.show(progress));
        }
        shown.insert(id, (due, events));
    }
    futures::future::join_all(writes).await;
    shown
}
