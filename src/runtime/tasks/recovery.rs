//! Goes on with the tasks that another runtime handed over, or that a crash cut off.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::FutureExt;
use jiff::Timestamp;
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::{
    a2a::{Metadata, extensions::Reason},
    memory::{MEMORY, Need, NoRoom},
    runtime::{
        services::Services,
        stream::Halt,
        turn::{Turn, start},
    },
    store::{self, Conversation, LateCalls, Results, Saved, Signal, StoreError},
};

/// A task that was running at so many may be their cause.
const CRASHES_MAX: u32 = 3;

const SURVEY_INTERVAL: Duration = Duration::from_secs(1);

/// How long a process that starts keeps callers waiting for the tasks that it resumes.
const START_WAIT: Duration = Duration::from_secs(2);

/// How often a task is read on an idle agent before it is taken to be too large.
const READINGS_MAX: u32 = 3;

/// Adopts tasks for as long as there may be any. On a volume it returns once the last process's are under way.
pub(super) async fn start(services: &Arc<Services>) {
    let (caught_up, waiting) = oneshot::channel::<()>();
    tokio::spawn(adopt_all(Arc::downgrade(services), caught_up));
    if !services.store.is_shared() {
        let _ = timeout(START_WAIT, waiting).await;
    }
}

async fn adopt_all(weak: Weak<Services>, caught_up: oneshot::Sender<()>) {
    let mut caught_up = Some(caught_up);
    // An earlier process may have had a container, also if this one has none.
    if let Some(services) = weak.upgrade().filter(|services| !services.store.is_shared()) {
        services.close_orphaned_calls().await;
    }
    while let Some(services) = weak.upgrade().filter(|services| !services.running.is_draining()) {
        // It goes before new work, which stops at less.
        if MEMORY.has_room(Need::Reading, 0) {
            let (done, adopted) = oneshot::channel();
            let adopter = services.clone();
            services
                .running
                .spawn(async move { drop(done.send(adopt_some(&adopter).await)) });
            match adopted.await {
                Ok(Ok(0)) if !services.store.is_shared() => return,
                Ok(Ok(1..)) => continue,
                _ => {}
            }
        }
        drop((services, caught_up.take()));
        sleep(SURVEY_INTERVAL).await;
    }
}

/// Returns how many. They are read one by one, so that each finds the memory that the others left.
async fn adopt_some(services: &Arc<Services>) -> store::Result<usize> {
    // A turn that lost its task while cut off must end first, or it could write to the task again.
    let adoption = services
        .store
        .adopt_orphans(|id| services.running.get(id).is_none())
        .await?;
    for id in &adoption.task_ids {
        if panics(resume(services, id, adoption.opened_at)).await {
            services.running.spawn(wind_up(services.clone(), id.clone()));
        }
    }
    if !adoption.task_ids.is_empty() {
        services.ledger.changes().announce();
        // On a volume nothing else looks for a cancel that came while a task had no turn.
        for (id, signal) in services.store.signals().await? {
            if let Some(stream) = services.running.get(&id)
                && signal == Signal::Cancel
            {
                stream.halt(Halt::Cancel);
            }
        }
    }
    Ok(adoption.task_ids.len())
}

async fn resume(services: &Arc<Services>, id: &str, opened_at: Timestamp) {
    let Some((saved, earlier)) = load(services, id).await else {
        return;
    };
    if saved.stored.task.status.state.is_terminal() {
        return end_open_calls(services, saved).await;
    }
    let doom = match (saved.crashes, &earlier) {
        // What an image has done for a task cannot be taken up again.
        (crashes, _) if crashes.is_none() || services.container.is_some() => Some((
            Reason::Interrupted,
            "the agent stopped before the task was done".into(),
        )),
        (Some(CRASHES_MAX..), _) => Some((
            Reason::Interrupted,
            format!("the task was running at {CRASHES_MAX} crashes of its pod"),
        )),
        (_, None) => Some((Reason::MemoryLimit, format!("the task cannot go on, as {NoRoom}"))),
        _ => None,
    };
    match start::resumption(services, saved, earlier.unwrap_or_default(), opened_at) {
        Ok(mut turn) => {
            match doom {
                Some((reason, why)) => turn.doom(reason, &why),
                None => tracing::info!(task = id, "resumed"),
            }
            services.running.spawn(supervise(services.clone(), turn));
        }
        Err(error) => tracing::error!(task = id, %error, "cannot resume a task"),
    }
}

/// Waits for the store, or for memory. A task that can never fit comes without its results and its conversation.
async fn load(services: &Services, id: &str) -> Option<(Saved, Option<Conversation>)> {
    let mut idle_readings = 0;
    while !services.running.is_draining() {
        let whole = async {
            let Some(mut saved) = services.store.orphan(id, Results::Whole).await? else {
                return Ok(None);
            };
            let window = services.config().window_tokens();
            let earlier = match services
                .store
                .conversation(&saved.stored.caller, &saved.stored.task.context_id, window)
                .await
            {
                Err(error @ StoreError::Failed(_)) => return Err(error),
                earlier => earlier
                    .inspect_err(|error| saved.damage = Some(error.to_string()))
                    .unwrap_or_default(),
            };
            Ok(Some((saved, Some(earlier))))
        };
        match whole.await {
            Ok(loaded) => return loaded,
            Err(error) => tracing::warn!(task = id, %error, "cannot resume a task yet"),
        }
        if services.running.count() == 0
            && let Ok(bare) = services.store.orphan(id, Results::Markers).await
        {
            idle_readings += 1;
            if idle_readings == READINGS_MAX {
                return bare.map(|saved| (saved, None));
            }
        }
        sleep(SURVEY_INTERVAL).await;
    }
    let _ = services.store.hand_over(id).await;
    None
}

/// Runs a turn. A panic fails its task, and no other.
pub(super) async fn supervise(services: Arc<Services>, turn: Turn) {
    let id = turn.stream().task_id().to_owned();
    if panics(turn.run()).await {
        Box::pin(wind_up(services, id)).await;
    }
}

/// Fails a task that has caused a panic, with what it spent.
async fn wind_up(services: Arc<Services>, id: String) {
    // If its checkpoint makes this panic too, the task is ended without it.
    for is_last_try in [false, true] {
        let Some((mut saved, _)) = load(&services, &id).await else {
            return;
        };
        if saved.stored.task.status.state.is_terminal() {
            return end_open_calls(&services, saved).await;
        }
        if is_last_try {
            saved.messages.clear();
            saved.damage = Some("it causes a fault".into());
            saved.work = saved.work.map(|_| "{}".into());
        }
        let ending = async {
            if let Ok(mut turn) = start::resumption(&services, saved, Conversation::default(), Timestamp::MAX)
            {
                turn.doom(
                    Reason::Interrupted,
                    "the agent met a fault in this task; its log has the details",
                );
                turn.run().await;
            }
        };
        if !panics(ending).await {
            return;
        }
    }
}

/// The task had ended, and some of its calls were still being read. They are charged their reservations.
async fn end_open_calls(
    services: &Services,
    Saved {
        stored, mut calls, ..
    }: Saved,
) {
    calls.retain(|call| call.charged.is_none());
    for call in &mut calls {
        call.charged = Some(call.reserved);
    }
    let late = Arc::new(LateCalls {
        task_id: stored.task.id,
        caller: stored.caller,
        calls,
        metadata: Metadata::new(),
    });
    store::persist(&late.task_id, || services.store.end_calls(late.clone())).await;
    services.ledger.changes().announce();
}

async fn panics(work: impl Future<Output = ()>) -> bool {
    AssertUnwindSafe(work).catch_unwind().await.is_err()
}
