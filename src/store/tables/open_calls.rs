//! The calls that belong to no task. Each is on record from before it is sent until it is booked.

use futures::future::try_join_all;

use super::{
    ledger,
    replicas::{IS_ORPHAN, LEASE, lease_test},
    transaction::Transaction,
};
use crate::{
    accounting::{Call, Outcome, RecentTask, Reservation, ReservationRequest, Shortfall},
    store::{
        LoneCall, Result,
        engine::{
            database::Database,
            values::{json, text},
        },
    },
};

const ORPHANS_AT_ONCE_MAX: usize = 500;

pub async fn open(
    tx: &Transaction<'_>,
    lone: &LoneCall,
    request: &ReservationRequest,
) -> Result<std::result::Result<Reservation, Shortfall>> {
    let reservation = tx.reserve(request).await?;
    if let Ok(Reservation { call, .. }) = &reservation {
        let insert = "INSERT INTO open_calls (id, owner, caller, call) VALUES (?1, ?2, ?3, ?4)";
        tx.defer(
            insert,
            [text(&lone.id), text(tx.owner()), text(&lone.caller), json(call)],
        )?;
    }
    Ok(reservation)
}

/// It does nothing for a call that has been booked, as by a replica that took its owner for dead.
pub async fn close(tx: &Transaction<'_>, caller: &str, call: &Call, summary: &RecentTask) -> Result<()> {
    if tx
        .execute("DELETE FROM open_calls WHERE id = ?1", &[text(&summary.id)])
        .await?
        == 1
    {
        tx.postings().settle(call);
        tx.postings().end_task(summary.clone());
        ledger::book(tx, caller, std::slice::from_ref(call));
    }
    Ok(())
}

pub async fn has_orphans(db: &Database, owner: &str) -> Result<bool> {
    let select = format!("SELECT id FROM open_calls WHERE {IS_ORPHAN} LIMIT 1");
    Ok(db
        .row(&select, &lease_test(owner, db.now().await?))
        .await?
        .is_some())
}

/// Books some calls of processes that are gone as unreported, at their reservations. Returns how many.
pub async fn close_orphans(tx: &Transaction<'_>) -> Result<usize> {
    // When the database comes back, every lease has run out, and the others need time to renew theirs.
    if tx.is_shared() && tx.replica().connected_for < LEASE {
        return Ok(0);
    }
    let now = tx.now().await?;
    let select =
        format!("SELECT id, caller, call FROM open_calls WHERE {IS_ORPHAN} LIMIT {ORPHANS_AT_ONCE_MAX}");
    let rows = tx.rows(&select, &lease_test(tx.owner(), now)).await?;
    try_join_all(rows.iter().map(async |row| {
        let mut call: Call = row.json(2)?;
        call.charged = Some(call.reserved);
        let summary = RecentTask {
            id: row.text(0)?.into(),
            state: Outcome::Failed,
            total_tokens: 0,
            unreported_calls: Some(1),
            reason: Some("Interrupted".into()),
            provider_status: None,
            ended_at: now,
        };
        close(tx, row.text(1)?, &call, &summary).await
    }))
    .await?;
    Ok(rows.len())
}

pub async fn count(db: &Database) -> Result<u64> {
    Ok(db
        .only_row("SELECT count(*) FROM open_calls", &[])
        .await?
        .integer(0)? as u64)
}
