//! What replicas know of each other: who is alive, and what they ask of a task's owner.

use std::time::Duration;

use futures::future::try_join_all;
use jiff::{SignedDuration, Timestamp};

use super::{results, transaction::Transaction};
use crate::{
    a2a::Task,
    store::{
        Result,
        engine::{
            database::{Database, Lock},
            values::{Param, integer, json, text, time},
        },
    },
};

/// A replica that commits nothing for this long is taken for dead.
pub const LEASE: Duration = Duration::from_secs(10);
/// A lease is kept this long after it has run out, for its owner to learn the fate of its last commit.
const LEASE_MEMORY: SignedDuration = SignedDuration::from_hours(7 * 24);
/// The owner of a task that waits for another runtime to go on with it.
pub const HANDED_OVER: &str = "";

/// Few enough that replicas share them out.
const ORPHANS_AT_ONCE_MAX: usize = 32;

pub(super) const IS_ORPHAN: &str = "owner IS NOT NULL AND owner != ?1 AND owner NOT IN (SELECT owner FROM leases WHERE until_us BETWEEN ?2 AND ?3)";

/// What another replica asks of a task's owner. The later includes the earlier.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Signal {
    Watch = 1,
    Cancel = 2,
}

/// The lock is free only once the transaction of a broken connection is over.
pub async fn last_commit(db: &Database, owner: &str) -> Result<Option<u64>> {
    db.begin_write(Lock::Exclusive).await?;
    let row = db
        .row("SELECT commits FROM leases WHERE owner = ?1", &[text(owner)])
        .await?;
    db.roll_back().await;
    row.map(|row| Ok(row.integer(0)? as u64)).transpose()
}

/// The ids of some tasks whose runtime is gone, or has handed them over.
pub async fn orphans(db: &Database, owner: &str) -> Result<Vec<String>> {
    let select = format!("SELECT id FROM tasks WHERE {IS_ORPHAN} ORDER BY owner LIMIT {ORPHANS_AT_ONCE_MAX}");
    let rows = db.rows(&select, &lease_test(owner, db.now().await?)).await?;
    rows.iter().map(|row| row.text(0).map(String::from)).collect()
}

/// Takes over those of the tasks that are still orphans, and gives their ids.
pub async fn adopt(tx: &Transaction<'_>, ids: &[String]) -> Result<Vec<String>> {
    let now = tx.now().await?;
    tx.defer(
        "DELETE FROM leases WHERE until_us < ?1",
        [time(now - LEASE_MEMORY)],
    )?;
    // When the database comes back, every lease has run out, and the others need time to renew theirs.
    let may_take_for_dead = !tx.is_shared() || tx.replica().connected_for >= LEASE;
    let update = format!(
        "UPDATE tasks SET owner = ?1, progress = NULL, crashes = crashes + CASE WHEN owner = '{HANDED_OVER}' THEN 0 ELSE 1 END
            WHERE id = ?4 AND {IS_ORPHAN} AND (owner = '{HANDED_OVER}' OR {may_take_for_dead})"
    );
    let take = async |id: &String| {
        let params: Vec<_> = lease_test(tx.owner(), now)
            .into_iter()
            .chain([text(id)])
            .collect();
        Ok((tx.execute(&update, &params).await? == 1).then(|| id.clone()))
    };
    try_join_all(ids.iter().map(take))
        .await
        .map(|taken| taken.into_iter().flatten().collect())
}

pub fn hand_over(tx: &Transaction, id: &str) -> Result<()> {
    tx.defer(
        "UPDATE tasks SET owner = ?3, progress = NULL WHERE id = ?1 AND owner = ?2",
        [text(id), text(tx.owner()), text(HANDED_OVER)],
    )
}

/// Whether another replica is alive.
pub async fn has_peers(tx: &Transaction<'_>) -> Result<bool> {
    let select = "SELECT owner FROM leases WHERE owner != ?1 AND until_us BETWEEN ?2 AND ?3 LIMIT 1";
    Ok(tx
        .row(select, &lease_test(tx.owner(), tx.now().await?))
        .await?
        .is_some())
}

/// A lease that ends later than any could was taken before the clock stepped back.
pub(super) fn lease_test(owner: &str, now: Timestamp) -> [Param<'_>; 3] {
    [text(owner), time(now), time(now + 2 * LEASE)]
}

pub async fn signal(tx: &Transaction<'_>, id: &str, signal: Signal) -> Result<()> {
    let update =
        "UPDATE tasks SET signal = ?2 WHERE id = ?1 AND owner IS NOT NULL AND coalesce(signal, 0) < ?2";
    tx.execute(update, &[text(id), integer(signal as i64)])
        .await
        .map(drop)
}

pub async fn signals(db: &Database, owner: &str) -> Result<Vec<(String, Signal)>> {
    let rows = db
        .rows(
            "SELECT id, signal FROM tasks WHERE owner = ?1 AND signal IS NOT NULL",
            &[text(owner)],
        )
        .await?;
    let signal = |code| {
        if code == Signal::Cancel as i64 {
            Signal::Cancel
        } else {
            Signal::Watch
        }
    };
    rows.iter()
        .map(|row| Ok((row.text(0)?.into(), signal(row.integer(1)?))))
        .collect()
}

pub fn show(tx: &Transaction<'_>, progress: &Task) -> Result<()> {
    let update = "UPDATE tasks SET progress = ?3 WHERE id = ?1 AND owner = ?2";
    tx.defer(update, [text(&progress.id), text(tx.owner()), json(progress)])
}

/// A task as a replica that does not own it sees it.
pub struct TaskProgress {
    /// Differs whenever `task` would.
    pub version: (i64, i64),
    /// `None` if the version is the one that was known.
    pub task: Option<Task>,
    /// Whether it is running, and its owner has not been asked to show it.
    pub is_unwatched: bool,
}

pub async fn progress(db: &Database, id: &str, known: (i64, i64)) -> Result<Option<TaskProgress>> {
    let select = "SELECT changed_us, shown,
                         CASE WHEN changed_us != ?2 OR shown != ?3 THEN coalesce(progress, task) END,
                         CASE WHEN signal IS NULL THEN owner END
                  FROM (SELECT *, CAST(coalesce(octet_length(progress), 0) AS BIGINT) AS shown FROM tasks) AS it
                  WHERE id = ?1";
    let Some(row) = db
        .row(select, &[text(id), integer(known.0), integer(known.1)])
        .await?
    else {
        return Ok(None);
    };
    let mut task = row.maybe_json(2)?;
    if let Some(task) = &mut task {
        results::restore_progress(db, task).await?;
    }
    Ok(Some(TaskProgress {
        version: (row.integer(0)?, row.integer(1)?),
        task,
        is_unwatched: row.maybe_text(3).is_some(),
    }))
}
