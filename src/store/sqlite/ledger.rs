//! The `calls` and `rollups` tables, the totals and the meters.

use rusqlite::{Connection, OptionalExtension};

use super::Json;
use crate::{
    accounting::{Call, Meters, Plan, Reservation, Shortfall, Spend, Totals, utc_day},
    store::{Ending, Result, Sequel},
};

pub(super) fn reserve(
    db: &Connection,
    task_id: &str,
    plan: &Plan,
) -> Result<std::result::Result<Reservation, Shortfall>> {
    let mut meters = meters(db)?;
    let reservation = plan.reserve(&mut meters);
    if let Ok(Reservation { call, .. }) = &reservation {
        db.prepare_cached("INSERT INTO calls (task_id, number, is_open, call) VALUES (?1, ?2, TRUE, ?3)")?
            .execute((task_id, call.number, Json(call)))?;
        put_meters(db, &meters)?;
    }
    Ok(reservation)
}

/// Does nothing to a call that is settled already.
pub(super) fn settle(db: &Connection, task_id: &str, call: &Call) -> Result<()> {
    let mut update = db.prepare_cached(
        "UPDATE calls SET is_open = FALSE, call = ?3 WHERE task_id = ?1 AND number = ?2 AND is_open",
    )?;
    if update.execute((task_id, call.number, Json(call)))? == 1 {
        let mut meters = meters(db)?;
        meters.settle(call);
        put_meters(db, &meters)?;
    }
    Ok(())
}

pub(super) fn calls(db: &Connection, task_id: &str) -> Result<Vec<Call>> {
    let mut select = db.prepare_cached("SELECT call FROM calls WHERE task_id = ?1 ORDER BY number")?;
    Ok(select
        .query_map([task_id], |row| Ok(row.get::<_, Json<Call>>(0)?.0))?
        .collect::<rusqlite::Result<_>>()?)
}

pub(super) fn totals(db: &Connection) -> Result<Totals> {
    Ok(db.prepare_cached("SELECT totals FROM store")?.query_row([], |row| row.get::<_, Json<Totals>>(0))?.0)
}

pub(super) fn meters(db: &Connection) -> Result<Meters> {
    Ok(db.prepare_cached("SELECT meters FROM meters")?.query_row([], |row| row.get::<_, Json<Meters>>(0))?.0)
}

pub(super) fn book(db: &Connection, Ending { stored, calls, sequel }: Ending) -> Result<()> {
    let mut totals = totals(db)?;
    for call in &calls {
        settle(db, &stored.task.id, call)?;
        if !call.is_free() {
            roll_up(db, &stored.caller, call)?;
            totals.record_call(call);
        }
    }
    if let Sequel::Over { summary, .. } = sequel {
        totals.record_task(summary);
    }
    db.prepare_cached("UPDATE store SET totals = ?1")?.execute([Json(&totals)])?;
    Ok(())
}

fn put_meters(db: &Connection, meters: &Meters) -> Result<()> {
    db.prepare_cached("UPDATE meters SET meters = ?1")?.execute([Json(meters)])?;
    Ok(())
}

fn roll_up(db: &Connection, caller: &str, call: &Call) -> Result<()> {
    let (day, model) = (utc_day(call.opened_at).to_string(), &call.spent.model);
    let Json::<Spend>(mut spend) = db
        .prepare_cached("SELECT spend FROM rollups WHERE day = ?1 AND model = ?2 AND caller = ?3")?
        .query_row((&day, model, caller), |row| row.get(0))
        .optional()?
        .unwrap_or(Json(Spend::default()));
    spend.add(&call.spent.spend);
    db.prepare_cached("INSERT OR REPLACE INTO rollups (day, model, caller, spend) VALUES (?1, ?2, ?3, ?4)")?
        .execute((&day, model, caller, Json(&spend)))?;
    Ok(())
}
