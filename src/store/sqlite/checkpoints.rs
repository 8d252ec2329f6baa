//! The `work` and `work_messages` tables, which hold unfinished tasks' checkpoints.

use rusqlite::{Connection, OptionalExtension};

use super::{Json, ledger};
use crate::{
    conversation::Message,
    store::{Checkpoint, Result, Saved, StoredTask},
};

pub(super) fn put(db: &Connection, task_id: &str, Checkpoint { work, messages }: &Checkpoint) -> Result<()> {
    db.prepare_cached(
        "INSERT INTO work (task_id, work) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET work = ?2",
    )?
    .execute((task_id, work))?;
    if !messages.is_empty() {
        db.prepare_cached("INSERT INTO work_messages (task_id, messages) VALUES (?1, ?2)")?
            .execute((task_id, Json(messages)))?;
    }
    Ok(())
}

pub(super) fn delete(db: &Connection, task_id: &str) -> Result<()> {
    if db.prepare_cached("DELETE FROM work WHERE task_id = ?1")?.execute([task_id])? == 1 {
        db.prepare_cached("DELETE FROM work_messages WHERE task_id = ?1")?.execute([task_id])?;
    }
    Ok(())
}

pub(super) fn load(db: &Connection, stored: StoredTask) -> Result<Saved> {
    let id = &stored.task.id;
    let work = db
        .prepare_cached("SELECT work FROM work WHERE task_id = ?1")?
        .query_row([id], |row| row.get(0))
        .optional()?;
    let mut select =
        db.prepare_cached("SELECT messages FROM work_messages WHERE task_id = ?1 ORDER BY seq")?;
    let mut messages = Vec::new();
    for batch in select.query_map([id], |row| row.get::<_, Json<Vec<Message>>>(0))? {
        messages.extend(batch?.0);
    }
    Ok(Saved { work, messages, calls: ledger::calls(db, id)?, stored })
}
