//! Stores a turn's ending, before anyone sees it.

use std::{sync::Arc, time::Duration};

use super::{context::TurnContext, journal::Journal, model::RunningCall, outcome::TurnOutcome};
use crate::{
    a2a::{
        Error, ErrorKind, Task, TaskState,
        extensions::{self, Reason},
    },
    accounting::{Call, RecentTask, Spend, Usage},
    conversation,
    metering::Meter,
    store::{EndState, Ending, LargeResults, LateCalls, StoredTask, Transcript, persist},
};

/// Returns whether this ending is the one that was stored. The calls with the numbers `late_calls` are left for `book_late`.
pub(super) async fn end(
    context: &TurnContext,
    journal: &mut Journal,
    meter: &Meter,
    outcome: &TurnOutcome,
    late_calls: &[u32],
) -> bool {
    let services = context.services();
    let stream = context.stream();
    let calls = meter.close(late_calls);
    let usage = usage(journal, meter);
    let incurred = meter.incurred(&journal.current_limits());
    let mut task = stream.snapshot();
    task.status = outcome.status(&task);
    task.status.message = task.status.message.or(journal.state_mut().last_words.take());
    task.metadata = extensions::ending_metadata(&usage, &incurred, outcome.reason());
    let unattributed = journal.state().unattributed;
    if !unattributed.is_empty() {
        task.metadata
            .insert(extensions::UNATTRIBUTED_CALLS.into(), unattributed.calls.into());
    }
    let degraded = &journal.state().degraded;
    if !degraded.is_empty() {
        let degraded = serde_json::json!(degraded);
        tracing::warn!(task = task.id, %degraded, "the model did not have all of its history or tools");
        task.metadata.insert(extensions::DEGRADED.into(), degraded);
    }
    log(&task, stream.caller(), &usage.spend, outcome);

    // What is stored has markers in place of large results.
    let large = LargeResults::among(journal.results());
    let whole = (!large.is_empty()).then(|| task.clone());
    large.leave_out_of(&mut task);
    let end_state = match outcome {
        TurnOutcome::Paused { .. } | TurnOutcome::Asks | TurnOutcome::HandedOver => {
            let shown_messages = journal.history().own().len();
            let state = journal.state_mut();
            state.running_ms += context.elapsed().as_millis() as u64;
            state.booked_calls = meter.call_count();
            state.shown_messages = shown_messages;
            EndState::Paused(journal.checkpoint())
        }
        TurnOutcome::Over { outcome: state, .. } => {
            let summary = RecentTask {
                id: task.id.clone(),
                state: *state,
                total_tokens: usage.spend.tokens.total_tokens,
                unreported_calls: unreported_calls(&usage.spend),
                reason: outcome.reason().map(|reason| format!("{reason:?}")),
                provider_status: journal
                    .state()
                    .provider_status
                    .filter(|_| outcome.reason() == Some(Reason::ProviderError)),
                ended_at: task.status.timestamp,
            };
            over(journal, outcome, summary)
        }
    };
    let stored = StoredTask {
        caller: stream.caller().into(),
        task,
    };
    let ending = Arc::new(Ending {
        stored,
        calls,
        has_open_call: !late_calls.is_empty(),
        end_state,
    });

    if !persist(context.task_id(), || services.store.end(ending.clone())).await {
        // Another replica may have taken this one for dead, and gone on with the task.
        if let Ok(Some(stored)) = services.store.task(context.task_id(), None).await
            && stored.task.status.state.is_terminal()
        {
            stream.end(stored.task);
        } else {
            stream.fail(moved(context.task_id()));
        }
        return false;
    }
    let task = Arc::unwrap_or_clone(ending).stored.task;
    services.metrics.count_turn(context.elapsed(), outcome.reason());
    context.trace().end(
        context.config(),
        &task.id,
        task.status.state,
        outcome,
        &incurred.spend,
    );
    stream.end(whole.unwrap_or(task));
    services.ledger.changes().announce();
    true
}

/// Stores how far the turn has got, and leaves the task for another runtime. Its children go on.
pub(super) async fn hand_over(context: &TurnContext, mut journal: Journal, meter: &Meter) {
    let services = context.services();
    let id = context.task_id();
    // If this fails, the task goes on from the checkpoint before, as after a crash.
    let _ = meter.flush(&mut journal).await;
    persist(id, || services.store.hand_over(id)).await;
    tracing::info!(task = id, "handed over");
    context.trace().end(
        context.config(),
        id,
        TaskState::Working,
        &TurnOutcome::HandedOver,
        &meter.incurred(&journal.current_limits()).spend,
    );
    context.stream().fail(moved(id));
    services.ledger.changes().announce();
}

fn moved(task_id: &str) -> Error {
    ErrorKind::Unavailable.because(format!(
        "task {task_id} goes on in another pod; subscribe to it, or send the same message again"
    ))
}

/// The task has ended, and the provider is still writing. Its exact bill comes at the end of the stream.
pub(super) async fn read_to_end(
    context: &TurnContext,
    mut journal: Journal,
    meter: &Meter,
    outcome: &TurnOutcome,
    mut call: RunningCall,
) {
    let services = context.services();
    drop(journal.history_mut().take_own());
    let response = services
        .running
        .unless_out_of_time(call.read(journal.memory(), Duration::MAX, |_| {}))
        .await;
    let settled = call.settle(context, meter, response.as_ref());
    book_late(context, &journal, meter, outcome, vec![settled]).await;
}

/// Books the calls that `end` left running.
pub(super) async fn book_late(
    context: &TurnContext,
    journal: &Journal,
    meter: &Meter,
    outcome: &TurnOutcome,
    calls: Vec<Call>,
) {
    let services = context.services();
    let late = Arc::new(LateCalls {
        task_id: context.task_id().into(),
        caller: context.stream().caller().into(),
        calls,
        metadata: extensions::ending_metadata(
            &usage(journal, meter),
            &meter.incurred(&journal.current_limits()),
            outcome.reason(),
        ),
    });
    persist(context.task_id(), || services.store.end_calls(late.clone())).await;
    services.ledger.changes().announce();
}

/// Calls that may have been the task's make its tokens unknown.
fn usage(journal: &Journal, meter: &Meter) -> Usage {
    let mut usage = meter.usage();
    usage.spend.unreported_calls += journal.state().unattributed.calls;
    usage
}

fn over(journal: &mut Journal, outcome: &TurnOutcome, summary: RecentTask) -> EndState {
    let results = journal.unsaved_results();
    // What a model refused would make it refuse the rest of the conversation too.
    let transcript = if journal.damage().is_some() || outcome.reason() == Some(Reason::ModelRefused) {
        Transcript::default()
    } else {
        Transcript::of(conversation::close(journal.history_mut().take_own()))
    };
    EndState::Over {
        transcript,
        results,
        has_checkpoint: journal.has_checkpoint(),
        summary,
    }
}

fn unreported_calls(spend: &Spend) -> Option<u64> {
    Some(spend.unreported_calls).filter(|calls| *calls > 0)
}

fn log(task: &Task, caller: &str, spend: &Spend, outcome: &TurnOutcome) {
    tracing::info!(
        task = task.id,
        caller,
        state = task.status.state.word(),
        total_tokens = spend.tokens.total_tokens,
        unreported_calls = unreported_calls(spend),
        reason = outcome.reason().map(tracing::field::debug),
        "turn ended"
    );
}
