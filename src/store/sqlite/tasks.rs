//! The `tasks` table.

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Row, ToSql, params_from_iter};

use super::{Json, Micros};
use crate::{
    a2a::{Task, TaskState},
    conversation::Message,
    store::{CONVERSATION_BYTES_MAX, Cursor, Result, StoreError, StoredTask, TaskFilter},
};

pub(super) fn insert(
    db: &Connection,
    owner: &str,
    StoredTask { caller, task }: &StoredTask,
    request: Option<&str>,
) -> Result<()> {
    check_conversation(db, caller, &task.context_id)?;
    if let Some(first) = requested(db, request)? {
        return Err(StoreError::Repeated(first));
    }
    let status = &task.status;
    db.prepare_cached(
        "INSERT INTO tasks (id, context_id, caller, state, changed_us, owner, request, task)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)",
    )?
    .execute((
        &task.id,
        &task.context_id,
        caller,
        status.state.as_str(),
        Micros(status.timestamp),
        owner,
        request,
        Json(task),
    ))?;
    Ok(())
}

pub(super) fn requested(db: &Connection, key: Option<&str>) -> Result<Option<String>> {
    Ok(db
        .prepare_cached("SELECT id FROM tasks WHERE request = ?1")?
        .query_row([key], |row| row.get(0))
        .optional()?)
}

pub(super) fn check_owner(db: &Connection, owner: &str, id: &str) -> Result<()> {
    let owned = db.prepare_cached("SELECT 1 FROM tasks WHERE id = ?1 AND owner = ?2")?.exists((id, owner))?;
    owned.then_some(()).ok_or(StoreError::NotOwner)
}

pub(super) fn resume(db: &Connection, owner: &str, task: &Task, paused_at: Timestamp) -> Result<()> {
    let (status, paused) = (&task.status, TaskState::InputRequired.as_str());
    let changed = db
        .prepare_cached(
            "UPDATE tasks SET state = ?3, changed_us = ?4, owner = ?2, task = ?5
             WHERE id = ?1 AND state = ?6 AND changed_us = ?7",
        )?
        .execute((
            &task.id,
            owner,
            status.state.as_str(),
            Micros(status.timestamp),
            Json(task),
            paused,
            Micros(paused_at),
        ))?;
    (changed == 1).then_some(()).ok_or(StoreError::NotOwner)
}

/// Only a task that is over has a transcript.
pub(super) fn release(
    db: &Connection,
    owner: &str,
    task: &Task,
    transcript: Option<&[Message]>,
) -> Result<()> {
    let status = &task.status;
    // A rejected task spent nothing, so the same request may try again.
    if status.state == TaskState::Rejected {
        db.prepare_cached("UPDATE tasks SET request = NULL WHERE id = ?1")?.execute([&task.id])?;
    }
    let changed = db
        .prepare_cached(
            "UPDATE tasks SET state = ?3, changed_us = ?4, owner = NULL, transcript = ?5, task = ?6
             WHERE id = ?1 AND owner = ?2",
        )?
        .execute((
            &task.id,
            owner,
            status.state.as_str(),
            Micros(status.timestamp),
            transcript.map(Json),
            Json(task),
        ))?;
    (changed == 1).then_some(()).ok_or(StoreError::NotOwner)
}

pub(super) fn expire(db: &Connection, before: Timestamp, limit: usize) -> Result<usize> {
    let mut delete = db.prepare_cached(
        "DELETE FROM tasks WHERE seq IN (
             SELECT seq FROM tasks WHERE changed_us < ?1 AND transcript IS NOT NULL
             AND NOT EXISTS (SELECT 1 FROM pushes WHERE task_id = tasks.id AND due_us IS NOT NULL) LIMIT ?2)
         RETURNING id",
    )?;
    let ids: Vec<String> = delete
        .query_map((Micros(before), limit as i64), |row| row.get(0))?
        .collect::<rusqlite::Result<_>>()?;
    for id in &ids {
        db.prepare_cached("DELETE FROM calls WHERE task_id = ?1")?.execute([id])?;
        db.prepare_cached("DELETE FROM pushes WHERE task_id = ?1")?.execute([id])?;
    }
    Ok(ids.len())
}

pub(super) fn adopt(db: &Connection, owner: &str) -> Result<Vec<StoredTask>> {
    let mut update = db.prepare(
        "UPDATE tasks SET owner = ?1 WHERE owner IS NOT NULL AND owner != ?1 RETURNING caller, task",
    )?;
    Ok(update.query_map([owner], stored_task)?.collect::<rusqlite::Result<_>>()?)
}

pub(super) fn get(db: &Connection, id: &str) -> Result<Option<StoredTask>> {
    Ok(db
        .prepare_cached("SELECT caller, task FROM tasks WHERE id = ?1")?
        .query_row([id], stored_task)
        .optional()?)
}

pub(super) fn conversation(db: &Connection, caller: &str, context_id: &str) -> Result<Vec<Message>> {
    check_conversation(db, caller, context_id)?;
    let mut select = db.prepare_cached(
        "SELECT transcript FROM tasks WHERE context_id = ?1 AND transcript IS NOT NULL ORDER BY seq DESC",
    )?;
    let (mut rows, mut turns, mut bytes) = (select.query([context_id])?, Vec::new(), 0);
    while bytes < CONVERSATION_BYTES_MAX
        && let Some(row) = rows.next()?
    {
        bytes += row.get_ref(0)?.as_bytes().map_or(0, <[u8]>::len);
        turns.push(row.get::<_, Json<Vec<Message>>>(0)?.0);
    }
    Ok(turns.into_iter().rev().flatten().collect())
}

pub(super) fn list(
    db: &Connection,
    filter: TaskFilter,
    cursor: Option<Cursor>,
    limit: usize,
) -> Result<(Vec<Task>, u64)> {
    let mut conditions = String::from("TRUE");
    let mut values: Vec<Box<dyn ToSql>> = Vec::new();
    let mut require = |condition: &str, value: Option<Box<dyn ToSql>>| {
        if let Some(value) = value {
            conditions += &format!(" AND {condition}");
            values.push(value);
        }
    };
    // The plus keeps the planner on the conversation's index, which is far more selective.
    let by_caller = if filter.context_id.is_some() { "+caller = ?" } else { "caller = ?" };
    require(by_caller, filter.caller.map(|caller| Box::new(caller) as _));
    require("context_id = ?", filter.context_id.map(|id| Box::new(id) as _));
    require("state = ?", filter.state.map(|state| Box::new(state.as_str()) as _));
    require("changed_us >= ?", filter.changed_since.map(|time| Box::new(Micros(time)) as _));

    let total: i64 = db
        .prepare_cached(&format!("SELECT count(*) FROM tasks WHERE {conditions}"))?
        .query_row(params_from_iter(&values), |row| row.get(0))?;
    if let Some((time, id)) = cursor {
        conditions += " AND (changed_us, id) < (?, ?)";
        values.extend([Box::new(Micros(time)) as Box<dyn ToSql>, Box::new(id)]);
    }
    values.push(Box::new(limit as i64));
    let mut select = db.prepare_cached(&format!(
        "SELECT task FROM tasks WHERE {conditions} ORDER BY changed_us DESC, id DESC LIMIT ?"
    ))?;
    let tasks = select.query_map(params_from_iter(&values), |row| Ok(row.get::<_, Json<Task>>(0)?.0))?;
    Ok((tasks.collect::<rusqlite::Result<_>>()?, total as u64))
}

/// A conversation belongs to whoever sent its first task.
fn check_conversation(db: &Connection, caller: &str, context_id: &str) -> Result<()> {
    let is_foreign: Option<bool> = db
        .prepare_cached("SELECT caller != ?1 FROM tasks WHERE context_id = ?2 LIMIT 1")?
        .query_row((caller, context_id), |row| row.get(0))
        .optional()?;
    if is_foreign == Some(true) { Err(StoreError::ForeignConversation) } else { Ok(()) }
}

fn stored_task(row: &Row) -> rusqlite::Result<StoredTask> {
    Ok(StoredTask { caller: row.get(0)?, task: row.get::<_, Json<Task>>(1)?.0 })
}
