//! The writes of a turn. Each asks all that it must know at once and defers the rest, so on PostgreSQL its commit takes
//! two round trips.

use futures::try_join;

use super::{
    Acquisition, EndState, Ending, LateCalls, Result, Step, StoreError,
    tables::{
        checkpoints,
        ledger::{self, OpenCalls},
        pushes, results, tasks,
        transaction::Transaction,
    },
};
use crate::accounting::{Reservation, Shortfall};

pub(super) async fn advance(
    tx: &Transaction<'_>,
    step: &Step,
) -> Result<Option<std::result::Result<Reservation, Shortfall>>> {
    let Step {
        task_id,
        caller,
        acquisition,
        push,
        checkpoint,
        settlement,
        reservation_request,
    } = step;
    // A new task has no other targets.
    if let Some(target) = push
        && !matches!(acquisition, Some(Acquisition::New(..)))
    {
        pushes::check_room(tx, target).await?;
    }
    let ((), open) = try_join!(acquire(tx, step), OpenCalls::read(tx, task_id, &settlement.calls))?;
    if let Some(target) = push {
        pushes::put(tx, target)?;
    }
    if let Some(checkpoint) = checkpoint {
        checkpoints::put(tx, task_id, checkpoint)?;
    }
    open.settle(tx, task_id, &settlement.calls)?;
    ledger::book_so_far(tx, task_id, caller, settlement)?;
    match reservation_request {
        Some(request) => ledger::reserve(tx, task_id, request).await.map(Some),
        None => Ok(None),
    }
}

async fn acquire(tx: &Transaction<'_>, step: &Step) -> Result<()> {
    match &step.acquisition {
        Some(Acquisition::New(stored, request)) if tx.has_room_for_new_task()? => {
            tasks::insert(tx, stored, request.as_deref()).await
        }
        Some(Acquisition::New(_, request)) => {
            let first = tasks::requested(tx, request.as_deref().unwrap_or_default()).await?;
            Err(first.map_or(StoreError::Full, StoreError::Repeated))
        }
        Some(Acquisition::Paused(stored, paused_at)) => {
            tasks::resume(tx, &stored.task, *paused_at, &step.settlement.spent).await
        }
        None => tasks::check_owner(tx, &step.task_id, tx.owner()).await,
    }
}

pub(super) async fn end(tx: &Transaction<'_>, ending: &Ending) -> Result<()> {
    let Ending {
        stored,
        calls,
        has_open_call,
        end_state,
    } = ending;
    let id = &stored.task.id;
    let transcript = match end_state {
        EndState::Paused(_) => None,
        EndState::Over { transcript, .. } => Some(transcript),
    };
    let ((), open) = try_join!(
        tasks::release(tx, stored, transcript, *has_open_call),
        OpenCalls::read(tx, id, calls)
    )?;
    match end_state {
        EndState::Paused(checkpoint) => checkpoints::put(tx, id, checkpoint)?,
        EndState::Over {
            results,
            summary,
            has_checkpoint,
            ..
        } => {
            tx.postings().end_task(summary.clone());
            results::put(tx, id, results)?;
            if *has_checkpoint {
                checkpoints::delete(tx, id)?;
            }
        }
    }
    pushes::make_due(tx, id)?;
    ledger::book(tx, &stored.caller, calls);
    open.settle(tx, id, calls)
}

pub(super) async fn end_calls(tx: &Transaction<'_>, late: &LateCalls) -> Result<()> {
    let LateCalls {
        task_id,
        caller,
        calls,
        metadata,
    } = late;
    let ((), open) = try_join!(
        tasks::release_ended(tx, task_id, metadata),
        OpenCalls::read(tx, task_id, calls)
    )?;
    for call in calls {
        tx.postings().amend_task(task_id, &call.spent.spend);
    }
    ledger::book(tx, caller, calls);
    open.settle(tx, task_id, calls)
}
