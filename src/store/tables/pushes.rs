//! The `pushes` table: each task's notification targets, and when each is due.

use jiff::{SignedDuration, Timestamp};

use crate::{
    a2a::{PushConfig, TaskState},
    store::{
        DuePush, PUSH_TARGETS_MAX, PushTarget, Result, StoreError,
        engine::{
            database::Database,
            values::{integer, json, text, time},
        },
    },
};

/// No retry waits this long, so a later time was set by a clock that was ahead.
const WAIT_MAX: SignedDuration = SignedDuration::from_mins(30);
const OTHER_TARGETS: &str = "SELECT count(*) FROM pushes WHERE task_id = ?1 AND id != ?2";

pub async fn check_room(db: &Database, target: &PushTarget) -> Result<()> {
    let PushConfig { task_id, id, .. } = &target.config;
    let others = db
        .only_row(OTHER_TARGETS, &[text(task_id), text(id)])
        .await?
        .integer(0)?;
    (others < PUSH_TARGETS_MAX as i64)
        .then_some(())
        .ok_or(StoreError::TooManyPushTargets)
}

/// A target that comes after its task is over is due at once, as it would hear nothing otherwise.
/// Replacing one counts as an ending, so that a delivery still under way cannot mark it as told.
pub fn put(db: &Database, target: &PushTarget) -> Result<()> {
    let PushConfig { task_id, id, .. } = &target.config;
    let upsert = "INSERT INTO pushes (task_id, id, target, endings, attempts, due_us)
                  SELECT id, ?2, ?3, 0, 0, CASE WHEN state NOT IN (?4, ?5) THEN 0 END FROM tasks WHERE id = ?1
                  ON CONFLICT (task_id, id) DO UPDATE SET target = ?3, endings = pushes.endings + 1, attempts = 0,
                      due_us = coalesce(excluded.due_us, pushes.due_us)";
    let [working, paused] = [TaskState::Working, TaskState::InputRequired].map(|state| text(state.as_str()));
    db.defer(upsert, [text(task_id), text(id), json(target), working, paused])
}

pub fn make_due(db: &Database, task_id: &str) -> Result<()> {
    let update = "UPDATE pushes SET endings = endings + 1, attempts = 0, due_us = 0 WHERE task_id = ?1";
    db.defer(update, [text(task_id)])
}

pub async fn list(db: &Database, task_id: &str) -> Result<Vec<PushConfig>> {
    let select = "SELECT target FROM pushes WHERE task_id = ?1 ORDER BY id";
    Ok(db
        .documents::<PushTarget>(select, &[text(task_id)])
        .await?
        .into_iter()
        .map(|it| it.config)
        .collect())
}

pub async fn delete(db: &Database, task_id: &str, id: &str) -> Result<()> {
    db.execute(
        "DELETE FROM pushes WHERE task_id = ?1 AND id = ?2",
        &[text(task_id), text(id)],
    )
    .await
    .map(drop)
}

pub async fn has_due(db: &Database, now: Timestamp) -> Result<bool> {
    let select = "SELECT id FROM pushes WHERE due_us <= ?1 OR due_us > ?2 LIMIT 1";
    Ok(db
        .row(select, &[time(now), time(now + WAIT_MAX)])
        .await?
        .is_some())
}

pub async fn take_due(db: &Database, now: Timestamp, until: Timestamp, limit: usize) -> Result<Vec<DuePush>> {
    let update = "UPDATE pushes SET due_us = ?2
                  WHERE (task_id, id) IN (SELECT task_id, id FROM pushes WHERE due_us <= ?1 OR due_us > ?4 ORDER BY due_us LIMIT ?3)
                  RETURNING target, endings, attempts";
    let rows = db
        .rows(
            update,
            &[time(now), time(until), integer(limit), time(now + WAIT_MAX)],
        )
        .await?;
    let due = rows.iter().map(|row| {
        Ok(DuePush {
            target: row.json(0)?,
            endings: row.integer(1)? as u32,
            attempts: row.integer(2)? as u32,
        })
    });
    due.collect()
}

/// A later ending keeps the target due.
pub async fn finish(db: &Database, due: &DuePush, retry_at: Option<Timestamp>) -> Result<()> {
    let PushConfig { task_id, id, .. } = &due.target.config;
    let update = "UPDATE pushes SET attempts = attempts + 1, due_us = ?4 WHERE task_id = ?1 AND id = ?2 AND endings = ?3";
    db.execute(
        update,
        &[text(task_id), text(id), integer(due.endings), time(retry_at)],
    )
    .await
    .map(drop)
}
