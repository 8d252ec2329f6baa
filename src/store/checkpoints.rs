//! The `work` and `work_messages` tables, which hold unfinished tasks' checkpoints.

use futures::try_join;

use super::{
    Checkpoint, Result, Saved, StoredTask,
    database::{Database, json, text},
    ledger,
};
use crate::conversation::Message;

pub(super) async fn put(
    db: &Database,
    task_id: &str,
    Checkpoint { work, messages }: &Checkpoint,
) -> Result<()> {
    let upsert =
        "INSERT INTO work (task_id, work) VALUES (?1, ?2) ON CONFLICT (task_id) DO UPDATE SET work = ?2";
    db.execute(upsert, &[text(task_id), text(work)]).await?;
    if !messages.is_empty() {
        let insert = "INSERT INTO work_messages (task_id, messages) VALUES (?1, ?2)";
        db.execute(insert, &[text(task_id), json(messages)]).await?;
    }
    Ok(())
}

pub(super) async fn delete(db: &Database, task_id: &str) -> Result<()> {
    if db.execute("DELETE FROM work WHERE task_id = ?1", &[text(task_id)]).await? == 1 {
        db.execute("DELETE FROM work_messages WHERE task_id = ?1", &[text(task_id)]).await?;
    }
    Ok(())
}

/// What is read here is at least as new as `stored`. If it is newer, a claim on `stored` fails.
pub(super) async fn load(db: &Database, stored: StoredTask) -> Result<Saved> {
    let id = [text(&stored.task.id)];
    let (work, batches, calls) = try_join!(
        db.row("SELECT work FROM work WHERE task_id = ?1", &id),
        db.documents::<Vec<Message>>(
            "SELECT messages FROM work_messages WHERE task_id = ?1 ORDER BY seq",
            &id
        ),
        ledger::calls(db, &stored.task.id),
    )?;
    let work = work.and_then(|row| row.maybe_text(0).map(String::from));
    Ok(Saved { work, messages: batches.into_iter().flatten().collect(), calls, stored })
}
