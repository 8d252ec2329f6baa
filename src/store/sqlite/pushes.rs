//! The `pushes` table: each task's notification targets, and when each is due.

use jiff::Timestamp;
use rusqlite::Connection;

use super::{Json, Micros};
use crate::{
    a2a::{PushConfig, TaskState},
    store::{DuePush, PUSH_TARGETS_MAX, PushTarget, Result, StoreError},
};

/// A target that comes after its task is over is due at once, as it would hear nothing otherwise.
/// Replacing one counts as an ending, so that a delivery still under way cannot mark it as told.
pub(super) fn put(db: &Connection, target: &PushTarget) -> Result<()> {
    let PushConfig { task_id, id, .. } = &target.config;
    let others: i64 = db
        .prepare_cached("SELECT count(*) FROM pushes WHERE task_id = ?1 AND id != ?2")?
        .query_row((task_id, id), |row| row.get(0))?;
    if others as usize >= PUSH_TARGETS_MAX {
        return Err(StoreError::TooManyPushTargets);
    }
    db.prepare_cached(
        "INSERT INTO pushes (task_id, id, target, endings, attempts, due_us)
         SELECT id, ?2, ?3, 0, 0, iif(state IN (?4, ?5), NULL, 0) FROM tasks WHERE id = ?1
         ON CONFLICT DO UPDATE SET target = ?3, endings = endings + 1, attempts = 0, due_us = coalesce(excluded.due_us, due_us)",
    )?
    .execute((
        task_id,
        id,
        Json(target),
        TaskState::Working.as_str(),
        TaskState::InputRequired.as_str(),
    ))?;
    Ok(())
}

pub(super) fn make_due(db: &Connection, task_id: &str) -> Result<()> {
    db.prepare_cached(
        "UPDATE pushes SET endings = endings + 1, attempts = 0, due_us = 0 WHERE task_id = ?1",
    )?
    .execute([task_id])?;
    Ok(())
}

pub(super) fn list(db: &Connection, task_id: &str) -> Result<Vec<PushConfig>> {
    let mut select = db.prepare_cached("SELECT target FROM pushes WHERE task_id = ?1 ORDER BY id")?;
    Ok(select
        .query_map([task_id], |row| Ok(row.get::<_, Json<PushTarget>>(0)?.0.config))?
        .collect::<rusqlite::Result<_>>()?)
}

pub(super) fn delete(db: &Connection, task_id: &str, id: &str) -> Result<()> {
    db.prepare_cached("DELETE FROM pushes WHERE task_id = ?1 AND id = ?2")?.execute((task_id, id))?;
    Ok(())
}

pub(super) fn take_due(
    db: &Connection,
    now: Timestamp,
    until: Timestamp,
    limit: usize,
) -> Result<Vec<DuePush>> {
    let mut update = db.prepare_cached(
        "UPDATE pushes SET due_us = ?2 WHERE rowid IN (SELECT rowid FROM pushes WHERE due_us <= ?1 ORDER BY due_us LIMIT ?3)
         RETURNING target, endings, attempts",
    )?;
    let due = update.query_map((Micros(now), Micros(until), limit as i64), |row| {
        Ok(DuePush {
            target: row.get::<_, Json<PushTarget>>(0)?.0,
            endings: row.get(1)?,
            attempts: row.get(2)?,
        })
    })?;
    Ok(due.collect::<rusqlite::Result<_>>()?)
}

/// A later ending keeps the target due.
pub(super) fn finish(
    db: &Connection,
    DuePush { target, endings, .. }: &DuePush,
    retry_at: Option<Timestamp>,
) -> Result<()> {
    db.prepare_cached("UPDATE pushes SET attempts = attempts + 1, due_us = ?4 WHERE task_id = ?1 AND id = ?2 AND endings = ?3")?
        .execute((&target.config.task_id, &target.config.id, endings, retry_at.map(Micros)))?;
    Ok(())
}
