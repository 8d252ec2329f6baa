//! The `work` and `work_messages` tables, which hold unfinished tasks' checkpoints.

use futures::try_join;

use super::{ledger, results};
use crate::{
    a2a::{Task, TaskState, TaskStatus},
    conversation::Message,
    store::{
        Checkpoint, Result, Saved, StoreError, StoredTask,
        engine::{
            database::Database,
            values::{json, text},
        },
    },
};

/// What to read of a task's large results.
#[derive(Clone, Copy, PartialEq)]
pub enum Results {
    Whole,
    /// For a task that is only to be ended.
    Markers,
}

pub fn put(
    db: &Database,
    task_id: &str,
    Checkpoint {
        work,
        messages,
        results,
    }: &Checkpoint,
) -> Result<()> {
    let upsert =
        "INSERT INTO work (task_id, work) VALUES (?1, ?2) ON CONFLICT (task_id) DO UPDATE SET work = ?2";
    db.defer(upsert, [text(task_id), text(work)])?;
    if !messages.is_empty() {
        db.defer(
            "INSERT INTO work_messages (task_id, messages) VALUES (?1, ?2)",
            [text(task_id), json(messages)],
        )?;
    }
    results::put(db, task_id, results)
}

pub fn delete(db: &Database, task_id: &str) -> Result<()> {
    db.defer("DELETE FROM work WHERE task_id = ?1", [text(task_id)])?;
    db.defer("DELETE FROM work_messages WHERE task_id = ?1", [text(task_id)])
}

/// One checkpoint at a time, so that nothing is held twice.
async fn read_messages(db: &Database, task_id: &str, damage: &mut Option<String>) -> Result<Vec<Message>> {
    let select = "SELECT messages FROM work_messages WHERE task_id = ?1 ORDER BY seq";
    let mut messages = Vec::new();
    let mut bytes = 0;
    db.for_each_row(select, &[text(task_id)], |row| {
        bytes += row.bytes();
        results::check_memory(bytes)?;
        messages.extend(tolerate::<Vec<Message>>(row.json(0), damage)?.unwrap_or_default());
        Ok(true)
    })
    .await?;
    Ok(messages)
}

/// Notes a value that cannot be read, in place of failing on it.
pub fn tolerate<T>(outcome: Result<T>, damage: &mut Option<String>) -> Result<Option<T>> {
    match outcome {
        Err(StoreError::Unreadable(why)) => {
            *damage = Some(why);
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

pub async fn load(db: &Database, task_id: &str, wanted: Results) -> Result<Option<Saved>> {
    let id = [text(task_id)];
    let select = "SELECT caller, task, context_id, state, changed_us, coalesce(booked_calls, 0), crashes FROM tasks WHERE id = ?1";
    let Some(row) = db.row(select, &id).await? else {
        return Ok(None);
    };
    let mut damage = None;
    let mut damaged_call = None;
    let state: TaskState = serde_json::from_value(row.text(3)?.into()).unwrap_or_default();
    let status = TaskStatus {
        state,
        message: None,
        timestamp: row.time(4)?,
    };
    let bare = Task {
        id: task_id.into(),
        context_id: row.text(2)?.into(),
        status,
        ..Task::default()
    };
    let mut task = tolerate(row.json(1), &mut damage)?.unwrap_or(bare);
    let (work, mut messages, calls) = try_join!(
        db.row("SELECT work FROM work WHERE task_id = ?1", &id),
        read_messages(db, task_id, &mut damage),
        ledger::calls(db, task_id, task.status.timestamp, &mut damaged_call),
    )?;
    let results = match wanted {
        Results::Whole => results::read(db, task_id, &mut damage).await?,
        Results::Markers => Default::default(),
    };
    results.restore_task(&mut task);
    results.restore_messages(&mut messages);
    Ok(Some(Saved {
        stored: StoredTask {
            caller: row.text(0)?.into(),
            task,
        },
        work: work.and_then(|row| row.maybe_text(0).map(String::from)),
        messages,
        results,
        booked_calls: if state == TaskState::InputRequired {
            calls.len()
        } else {
            row.integer(5)? as usize
        },
        calls,
        crashes: row.integer(6).ok().map(|crashes| crashes as u32),
        damage: damage.or(damaged_call),
    }))
}
