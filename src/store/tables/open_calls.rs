//! The calls that belong to no task. Each is on record from before it is sent until it is booked.

use std::time::Duration;

use futures::future::try_join_all;

use uuid::{Builder, Uuid};

use super::{
    ledger,
    replicas::{IS_ORPHAN, LEASE, lease_test},
    transaction::Transaction,
};
use crate::{
    accounting::{Call, Charge, Outcome, RecentTask, Reservation, ReservationRequest, Shortfall},
    bundle::UNATTRIBUTED,
    store::{
        LoneCall, Result,
        engine::{
            database::Database,
            values::{json, text},
        },
    },
};

const ORPHANS_AT_ONCE_MAX: usize = 500;
/// Stands for the owner of a call that has been booked as unreported.
const GIVEN_UP: &str = "given-up";
const GIVEN_UP_KEPT: Duration = Duration::from_hours(24);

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

/// It does nothing the second time.
pub async fn close(tx: &Transaction<'_>, caller: &str, call: &Call, summary: &RecentTask) -> Result<()> {
    let delete = async |condition: &str| {
        let delete = format!("DELETE FROM open_calls WHERE id = ?1 AND owner {condition} '{GIVEN_UP}'");
        tx.execute(&delete, &[text(&summary.id)])
            .await
            .map(|rows| rows == 1)
    };
    if delete("!=").await? {
        book(tx, caller, call, summary.clone());
    } else if delete("=").await? {
        // Its owner was only away. It has been charged and counted, and the bill lacks its tokens.
        let mut late = Call {
            charged: Some(Charge::default()),
            ..call.clone()
        };
        late.spent.spend.unreported_calls = 0;
        ledger::book(tx, caller, &[late]);
    }
    Ok(())
}

fn book(tx: &Transaction, caller: &str, call: &Call, summary: RecentTask) {
    tx.postings().settle(call);
    // A shared model counts each call as a task. An agent has tasks of its own.
    if caller != UNATTRIBUTED {
        tx.postings().end_task(summary);
    }
    ledger::book(tx, caller, std::slice::from_ref(call));
}

pub async fn has_orphans(db: &Database, owner: &str) -> Result<bool> {
    let select = format!("SELECT id FROM open_calls WHERE owner != '{GIVEN_UP}' AND {IS_ORPHAN} LIMIT 1");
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
    let select = format!(
        "SELECT id, caller, call FROM open_calls WHERE owner != '{GIVEN_UP}' AND {IS_ORPHAN} LIMIT {ORPHANS_AT_ONCE_MAX}"
    );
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
        let update =
            format!("UPDATE open_calls SET owner = '{GIVEN_UP}' WHERE id = ?1 AND owner != '{GIVEN_UP}'");
        if tx.execute(&update, &[text(&summary.id)]).await? == 1 {
            book(tx, row.text(1)?, &call, summary);
        }
        Result::Ok(())
    }))
    .await?;
    // An id begins with the time of its call.
    let oldest: Uuid =
        Builder::from_unix_timestamp_millis((now - GIVEN_UP_KEPT).as_millisecond() as u64, &[0; 10])
            .into_uuid();
    tx.execute(
        &format!("DELETE FROM open_calls WHERE owner = '{GIVEN_UP}' AND id < ?1"),
        &[text(&oldest.to_string())],
    )
    .await?;
    Ok(rows.len())
}

pub async fn count(db: &Database) -> Result<u64> {
    Ok(db
        .only_row(
            "SELECT count(*) FROM open_calls WHERE owner != ?1",
            &[text(GIVEN_UP)],
        )
        .await?
        .integer(0)? as u64)
}
