//! Notes what a store holds when it is opened, by which the controller knows a restored backup.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp, civil::Date};

use super::{Result, failed, tasks, transaction::Transaction};
use crate::{
    accounting::{Attribution, Call, DailySpend, Spend},
    bundle::Opening,
};

/// Returns the opening's time. A replica that connects again shares an opening that is newer than the
/// `known` one, so that a restore has a single starting point.
pub(super) async fn note(tx: &Transaction<'_>, known: Option<Timestamp>) -> Result<Timestamp> {
    let previous = tx.books().opened_at()?;
    if known.is_some_and(|known| previous > known) {
        return Ok(previous);
    }
    let is_behind = tx.books().was_opened_by_first_format()?;
    if is_behind {
        fill_in_daily_rows(tx).await?;
        tasks::count_again(tx).await?;
    }
    let unbooked = "SELECT call FROM tasks JOIN calls ON task_id = id
                    WHERE owner IS NOT NULL AND number >= coalesce(booked_calls, 0)";
    let running: Vec<Call> = tx.documents(unbooked, &[]).await?;
    let mut books = tx.books();
    let mut totals = books.totals()?.clone();
    totals.recent_tasks.clear();
    running.iter().filter(|call| !call.is_free()).for_each(|call| totals.record_call(call));
    let at = tx.now.max(previous + SignedDuration::from_micros(1));
    books.opening = Some(Opening { at, previous, totals, charged: books.charges()?.own });
    Ok(at)
}

/// What the rollups have and the daily rows lack goes under no labels.
async fn fill_in_daily_rows(tx: &Transaction<'_>) -> Result<()> {
    let mut sums = BTreeMap::<(Date, String), [Spend; 2]>::new();
    for row in tx.rows("SELECT day, model, spend FROM rollups", &[]).await? {
        let key = (row.text(0)?.parse().map_err(failed)?, row.text(1)?.into());
        sums.entry(key).or_default()[0].add(&row.json(2)?);
    }
    for entry in tx.documents::<DailySpend>("SELECT entry FROM daily", &[]).await? {
        sums.entry((entry.day, entry.model)).or_default()[1].add(&entry.spend);
    }
    for ((day, model), [all, filed]) in sums {
        if all.progress() > filed.progress() {
            tx.books().daily.insert((day, model, Attribution::default()), all.beyond(&filed));
        }
    }
    Ok(())
}
