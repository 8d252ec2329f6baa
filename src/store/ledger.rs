//! The `calls` table, and what it does to the books.

use jiff::civil::Date;

use super::{
    Ending, Result, Sequel,
    database::{Database, integer, json, text},
    failed,
    transaction::Transaction,
};
use crate::{
    accounting::{Call, Plan, Reservation, Shortfall},
    bundle::CallerSpend,
};

pub(super) async fn reserve(
    tx: &Transaction<'_>,
    task_id: &str,
    plan: &Plan,
) -> Result<std::result::Result<Reservation, Shortfall>> {
    let reservation = Plan { now: tx.now, ..plan.clone() }.reserve(tx.books().charges()?);
    if let Ok(Reservation { call, .. }) = &reservation {
        let insert = "INSERT INTO calls (task_id, number, is_open, call) VALUES (?1, ?2, 1, ?3)";
        tx.execute(insert, &[text(task_id), integer(call.number), json(call)]).await?;
    }
    Ok(reservation)
}

/// Does nothing to a call that is settled already.
pub(super) async fn settle(tx: &Transaction<'_>, task_id: &str, call: &Call) -> Result<()> {
    let update = "UPDATE calls SET is_open = 0, call = ?3 WHERE task_id = ?1 AND number = ?2 AND is_open = 1";
    if tx.execute(update, &[text(task_id), integer(call.number), json(call)]).await? == 1 {
        tx.books().charges()?.settle(call);
    }
    Ok(())
}

pub(super) async fn calls(db: &Database, task_id: &str) -> Result<Vec<Call>> {
    db.documents("SELECT call FROM calls WHERE task_id = ?1 ORDER BY number", &[text(task_id)]).await
}

pub(super) async fn book(tx: &Transaction<'_>, Ending { stored, calls, sequel }: &Ending) -> Result<()> {
    // Each earlier call was settled before the next was reserved.
    if let Some(last) = calls.last() {
        settle(tx, &stored.task.id, last).await?;
    }
    let mut books = tx.books();
    calls.iter().filter(|call| !call.is_free()).try_for_each(|call| books.record(&stored.caller, call))?;
    if let Sequel::Over { summary, .. } = sequel {
        books.totals()?.record_task(summary.clone());
    }
    Ok(())
}

/// Both days are included.
pub(super) async fn by_caller(db: &Database, from: Date, to: Date) -> Result<Vec<CallerSpend>> {
    let select = "SELECT day, model, caller, spend FROM rollups WHERE day >= ?1 AND day <= ?2";
    let rows = db.rows(select, &[text(&from.to_string()), text(&to.to_string())]).await?;
    let entries = rows.iter().map(|row| {
        let (day, model, caller) = (row.text(0)?.parse().map_err(failed)?, row.text(1)?, row.text(2)?);
        Ok(CallerSpend { day, model: model.into(), caller: caller.into(), spend: row.json(3)? })
    });
    entries.collect()
}
