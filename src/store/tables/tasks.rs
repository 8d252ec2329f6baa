//! The `tasks` table.

use jiff::Timestamp;

use super::{
    conversations::{self, Transcript},
    results,
    transaction::Transaction,
};
use crate::{
    a2a::{Metadata, Task, TaskState, extensions},
    accounting::Spend,
    store::{
        Result, StoreError, StoredTask,
        engine::{
            database::Database,
            values::{Param, Row, integer, json, maybe_text, text, time},
        },
    },
};

const IS_EXPIRED: &str = "changed_us < ?1 AND transcript IS NOT NULL AND owner IS NULL
    AND NOT EXISTS (SELECT 1 FROM pushes WHERE task_id = tasks.id AND due_us IS NOT NULL)";

/// The checks are in the statement, as other operations' statements may come between two.
pub async fn insert(tx: &Transaction<'_>, stored: &StoredTask, request: Option<&str>) -> Result<()> {
    let StoredTask {
        caller,
        task:
            task @ Task {
                id,
                context_id,
                status,
                ..
            },
    } = stored;
    let insert = format!(
        "INSERT INTO tasks (id, context_id, caller, state, changed_us, owner, request, task, crashes)
         SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, 0 WHERE NOT {} ON CONFLICT DO NOTHING",
        conversations::IS_FOREIGN
    );
    let row = [
        text(id),
        text(context_id),
        text(caller),
        text(status.state.as_str()),
        time(status.timestamp),
        text(tx.owner()),
        maybe_text(request),
        json(task),
    ];
    if tx.execute(&insert, &row).await? == 1 {
        return Ok(());
    }
    conversations::check_caller(tx, caller, context_id).await?;
    // With no such task, it has just been rejected, and the request may be made again.
    let first = requested(tx, request.unwrap_or_default()).await?;
    Err(first.map_or_else(
        || crate::store::failed("the same request is being refused"),
        StoreError::Repeated,
    ))
}

pub async fn requested(db: &Database, key: &str) -> Result<Option<String>> {
    let row = db
        .row("SELECT id FROM tasks WHERE request = ?1", &[text(key)])
        .await?;
    row.map(|row| row.text(0).map(String::from)).transpose()
}

pub async fn check_owner(db: &Database, id: &str, owner: &str) -> Result<()> {
    let row = db
        .row(
            "SELECT id FROM tasks WHERE id = ?1 AND owner = ?2",
            &[text(id), text(owner)],
        )
        .await?;
    row.map(drop).ok_or(StoreError::NotOwner)
}

pub async fn resume(tx: &Transaction<'_>, task: &Task, paused_at: Timestamp, spent: &Spend) -> Result<()> {
    let update = "UPDATE tasks SET state = ?3, changed_us = ?4, owner = ?2, task = ?5, spent = ?8, crashes = coalesce(crashes, 0),
                      booked_calls = (SELECT count(*) FROM calls WHERE task_id = ?1)
                  WHERE id = ?1 AND state = ?6 AND changed_us = ?7";
    let row = [
        text(&task.id),
        text(tx.owner()),
        text(task.status.state.as_str()),
        time(task.status.timestamp),
        json(task),
        text(TaskState::InputRequired.as_str()),
        time(paused_at),
        json(spent),
    ];
    (tx.execute(update, &row).await? == 1)
        .then_some(())
        .ok_or(StoreError::NotOwner)
}

/// Only a task that is over has a transcript.
pub async fn release(
    tx: &Transaction<'_>,
    stored: &StoredTask,
    transcript: Option<&Transcript>,
    has_open_call: bool,
) -> Result<()> {
    let StoredTask { caller, task } = stored;
    // A rejected task spent nothing, so the same request may try again.
    let request = if task.status.state == TaskState::Rejected {
        ", request = NULL"
    } else {
        ""
    };
    let update = format!(
        "UPDATE tasks SET state = ?3, changed_us = ?4, transcript = ?5, task = ?6, owner = ?7, said_tokens = ?8,
            result_tokens = ?9, signal = NULL, progress = NULL, spent = NULL{request}
            WHERE id = ?1 AND owner = ?2 AND transcript IS NULL"
    );
    let row = [
        text(&task.id),
        text(tx.owner()),
        text(task.status.state.as_str()),
        time(task.status.timestamp),
        transcript.map_or(Param::Text(None), |transcript| json(&transcript.messages)),
        json(task),
        maybe_text(has_open_call.then_some(tx.owner())),
        integer(transcript.map_or(0, |transcript| transcript.said_tokens)),
        integer(transcript.map_or(0, |transcript| transcript.result_tokens)),
    ];
    if tx.execute(&update, &row).await? != 1 {
        return Err(StoreError::NotOwner);
    }
    if transcript.is_some() {
        tx.postings().tally(caller, task.status.state.as_str(), 1);
    }
    Ok(())
}

/// Lets go of a task that ended before its last call did, and gives it the metadata with that call.
pub async fn release_ended(tx: &Transaction<'_>, id: &str, metadata: &Metadata) -> Result<()> {
    let select = "SELECT task FROM tasks WHERE id = ?1 AND owner = ?2";
    let mut task: Task = tx
        .documents(select, &[text(id), text(tx.owner())])
        .await?
        .pop()
        .ok_or(StoreError::NotOwner)?;
    task.metadata.extend(metadata.clone());
    tx.defer(
        "UPDATE tasks SET owner = NULL, task = ?2 WHERE id = ?1",
        [text(id), json(&task)],
    )
}

pub async fn has_expired(db: &Database, before: Timestamp) -> Result<bool> {
    Ok(db
        .row(
            &format!("SELECT id FROM tasks WHERE {IS_EXPIRED} LIMIT 1"),
            &[time(before)],
        )
        .await?
        .is_some())
}

pub async fn expire(tx: &Transaction<'_>, before: Timestamp, limit: usize) -> Result<usize> {
    let select =
        format!("SELECT id, caller, state FROM tasks WHERE {IS_EXPIRED} ORDER BY changed_us LIMIT ?2");
    let rows = tx.rows(&select, &[time(before), integer(limit)]).await?;
    for row in &rows {
        tx.postings().tally(row.text(1)?, row.text(2)?, -1);
        for delete in [
            "DELETE FROM tasks WHERE id = ?1",
            "DELETE FROM calls WHERE task_id = ?1",
            "DELETE FROM pushes WHERE task_id = ?1",
            "DELETE FROM results WHERE task_id = ?1",
        ] {
            tx.defer(delete, [text(row.text(0)?)])?;
        }
    }
    Ok(rows.len())
}

pub async fn get(db: &Database, id: &str, history_length: Option<usize>) -> Result<Option<StoredTask>> {
    let Some(row) = db
        .row("SELECT caller, task, spent FROM tasks WHERE id = ?1", &[text(id)])
        .await?
    else {
        return Ok(None);
    };
    let mut task = row.json::<Task>(1)?.with_history(history_length);
    show_spent(&mut task, &row, 2);
    results::restore_task(db, &mut task).await?;
    Ok(Some(StoredTask {
        caller: row.text(0)?.into(),
        task,
    }))
}

/// Shows in a working task's metadata what it has spent so far. The column is `spent`.
pub fn show_spent(task: &mut Task, row: &Row, column: usize) {
    if let Ok(Some(spent)) = row.maybe_json(column) {
        extensions::show_running(task, &spent);
    }
}

pub async fn caller(db: &Database, id: &str) -> Result<Option<String>> {
    let row = db
        .row("SELECT caller FROM tasks WHERE id = ?1", &[text(id)])
        .await?;
    row.map(|row| row.text(0).map(String::from)).transpose()
}
