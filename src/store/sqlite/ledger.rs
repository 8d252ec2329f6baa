//! The `calls` and `rollups` tables, and the totals.

use rusqlite::{Connection, OptionalExtension};

use super::{Json, Micros};
use crate::{
    accounting::{Call, ModelSpend, Spend, Totals, utc_day},
    store::{Ending, Result},
};

pub(super) fn put_call(db: &Connection, task_id: &str, call: &Call) -> Result<()> {
    let ModelSpend { model, spend } = &call.spent;
    db.prepare_cached(
        "INSERT OR REPLACE INTO calls (task_id, number, opened_us, charged_tokens, model, spend)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
    )?
    .execute((
        task_id,
        call.number,
        Micros(call.opened_at),
        call.charged_tokens as i64,
        model,
        Json(spend),
    ))?;
    Ok(())
}

pub(super) fn calls(db: &Connection, task_id: &str) -> Result<Vec<Call>> {
    let mut select = db.prepare_cached(
        "SELECT number, opened_us, charged_tokens, model, spend FROM calls WHERE task_id = ?1 ORDER BY number",
    )?;
    let calls = select.query_map([task_id], |row| {
        Ok(Call {
            number: row.get(0)?,
            opened_at: row.get::<_, Micros>(1)?.0,
            charged_tokens: row.get::<_, i64>(2)? as u64,
            spent: ModelSpend { model: row.get(3)?, spend: row.get::<_, Json<Spend>>(4)?.0 },
        })
    })?;
    Ok(calls.collect::<rusqlite::Result<_>>()?)
}

pub(super) fn totals(db: &Connection) -> Result<Totals> {
    Ok(db.prepare_cached("SELECT totals FROM store")?.query_row([], |row| row.get::<_, Json<Totals>>(0))?.0)
}

pub(super) fn book(db: &Connection, Ending { stored, calls, summary, .. }: Ending) -> Result<()> {
    let mut totals = totals(db)?;
    for call in &calls {
        put_call(db, &stored.task.id, call)?;
        if !call.spent.spend.is_empty() {
            roll_up(db, &stored.caller, call)?;
            totals.record_call(call);
        }
    }
    totals.record_task(summary);
    db.prepare_cached("UPDATE store SET totals = ?1")?.execute([Json(&totals)])?;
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
    db.prepare_cached(
        "INSERT INTO rollups (day, model, caller, charged_tokens, spend) VALUES (?1, ?2, ?3, ?4, ?5)
         ON CONFLICT DO UPDATE SET charged_tokens = charged_tokens + ?4, spend = ?5",
    )?
    .execute((&day, model, caller, call.charged_tokens as i64, Json(&spend)))?;
    Ok(())
}
