//! The `calls` table, and what it does to the books.

use jiff::{Timestamp, civil::Date};

use super::{checkpoints::tolerate, transaction::Transaction};
use crate::{
    accounting::{Call, Charge, Reservation, ReservationRequest, Shortfall},
    bundle::CallerSpend,
    store::{
        Result, Settlement,
        engine::{
            database::Database,
            values::{Row, integer, json, text},
        },
        failed,
    },
};

/// The numbers of a task's calls that are not settled.
pub struct OpenCalls(Vec<u32>);

impl OpenCalls {
    /// They are looked up only if there are `calls` to settle.
    pub async fn read(db: &Database, task_id: &str, calls: &[Call]) -> Result<Self> {
        if calls.is_empty() {
            return Ok(Self(Vec::new()));
        }
        let rows = db
            .rows(
                "SELECT number FROM calls WHERE task_id = ?1 AND is_open = 1",
                &[text(task_id)],
            )
            .await?;
        rows.iter()
            .map(|row| Ok(row.integer(0)? as u32))
            .collect::<Result<_>>()
            .map(Self)
    }

    /// Turns each call's reservation into its charge, unless that is done already.
    pub fn settle(&self, tx: &Transaction, task_id: &str, calls: &[Call]) -> Result<()> {
        for call in calls.iter().filter(|call| self.0.contains(&call.number)) {
            let update = "UPDATE calls SET is_open = 0, call = ?3 WHERE task_id = ?1 AND number = ?2";
            tx.defer(update, [text(task_id), integer(call.number), json(call)])?;
            tx.postings().settle(call);
        }
        Ok(())
    }
}

pub async fn reserve(
    tx: &Transaction<'_>,
    task_id: &str,
    request: &ReservationRequest,
) -> Result<std::result::Result<Reservation, Shortfall>> {
    let reservation = tx.reserve(request).await?;
    if let Ok(Reservation { call, .. }) = &reservation {
        let insert = "INSERT INTO calls (task_id, number, is_open, call) VALUES (?1, ?2, 1, ?3)";
        tx.defer(insert, [text(task_id), integer(call.number), json(call)])?;
    }
    Ok(reservation)
}

/// Adds settled calls to the totals.
pub fn book(tx: &Transaction, caller: &str, calls: &[Call]) {
    for call in calls.iter().filter(|call| !call.is_free()) {
        tx.postings().book(caller, call);
    }
}

/// The same for a task that goes on. It notes how many are booked, so that recovery books only the rest.
pub fn book_so_far(tx: &Transaction, task_id: &str, caller: &str, settlement: &Settlement) -> Result<()> {
    let bookable = &settlement.calls[..settlement.bookable];
    let Some(last) = bookable.last() else {
        return Ok(());
    };
    book(tx, caller, bookable);
    tx.defer(
        "UPDATE tasks SET booked_calls = ?2, spent = ?3 WHERE id = ?1",
        [text(task_id), integer(last.number + 1), json(&settlement.spent)],
    )
}

/// A row that cannot be read is taken for an unreported call that began at `time`.
pub async fn calls(
    db: &Database,
    task_id: &str,
    time: Timestamp,
    damage: &mut Option<String>,
) -> Result<Vec<Call>> {
    let rows = db
        .rows(
            "SELECT call FROM calls WHERE task_id = ?1 ORDER BY number",
            &[text(task_id)],
        )
        .await?;
    let call = |(row, number): (&Row, u32)| {
        Ok(tolerate(row.json(0), damage)?
            .unwrap_or_else(|| Call::open(number, "(unknown)", Charge::default(), time)))
    };
    rows.iter().zip(0..).map(call).collect()
}

/// Both days are included.
pub async fn by_caller(db: &Database, from: Date, to: Date) -> Result<Vec<CallerSpend>> {
    let select = "SELECT day, model, caller, spend FROM rollups WHERE day >= ?1 AND day <= ?2";
    let rows = db
        .rows(select, &[text(&from.to_string()), text(&to.to_string())])
        .await?;
    let entries = rows.iter().map(|row| {
        let day = row.text(0)?.parse().map_err(failed)?;
        let model = row.text(1)?;
        let caller = row.text(2)?;
        Ok(CallerSpend {
            day,
            model: model.into(),
            caller: caller.into(),
            spend: row.json(3)?,
        })
    });
    entries.collect()
}
