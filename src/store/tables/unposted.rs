//! How replicas commit side by side. Each keeps its changes to the books in its own lease's row, until a transaction
//! with the exclusive lock posts them all.
//!
//! A call is reserved against the posted books. That is exact while the caps also have room for all that is unposted.
//! So a commit goes ahead only if what it sees unposted, with its own, is within a third of that room. Otherwise it is made again
//! with the exclusive lock. The other thirds cover the commits that it cannot see yet: one for the small ones of all replicas,
//! and one for a single larger one, as those take turns and have the server check the sums.

use jiff::{SignedDuration, Timestamp};

use super::postings::Postings;
use crate::{
    accounting::{Amount, Cap, Charges, Remedy, Reservation, ReservationRequest, Shortfall},
    store::{
        Result, StoreError,
        engine::{
            database::{Database, POSTGRES_NOW},
            values::{Row, integer, text, time},
        },
        failed,
    },
};

/// The row is written whole with each commit, so more than this is posted instead.
const BYTES_MAX: usize = 32 << 10;

/// Keeps the sum of every replica's rise within an SQL integer. A cap counts as at most half of it.
const RISE_MAX: u64 = 1 << 50;

/// Twice the most replicas, as in a rollout. Each has at most one commit under way.
const COMMITS_AT_ONCE_MAX: u64 = 2000;
const ROLLOUT_TIME: SignedDuration = SignedDuration::from_mins(10);

/// It fails if the sums are too high. The lock before it makes such commits take turns, for no longer than the server needs.
const CHECK: [&str; 2] = [
    "SELECT FROM meters FOR UPDATE",
    "SELECT CAST(CASE WHEN sum(unposted_tokens) <= ?1 AND sum(unposted_micros) <= ?2 THEN '0'
        ELSE 'a cap is near, so Cardinal makes this commit again' END AS integer) FROM leases",
];

/// The books as a transaction with the shared lock sees them.
pub struct SharedBooks {
    row: Row,
    /// The least that the caps left to any call which the transaction has reserved.
    room: Cap,
}

impl SharedBooks {
    /// Also gives the database's time.
    pub async fn read(db: &Database, owner: &str) -> Result<(Self, Timestamp)> {
        let select = format!(
            "SELECT id, meters, tabs, {POSTGRES_NOW}, it.*, opened_us FROM store, meters, (SELECT
                nullif(max(CASE WHEN owner = ?1 THEN unposted END), ''),
                coalesce(sum(CASE WHEN owner != ?1 THEN unposted_tokens END), 0)::bigint,
                coalesce(sum(CASE WHEN owner != ?1 THEN unposted_micros END), 0)::bigint,
                count(*) FILTER (WHERE unposted IS NULL)
            FROM leases) AS it"
        );
        let row = db.only_row(&select, &[text(owner)]).await?;
        let now = row.time(3)?;
        Ok((
            Self {
                row,
                room: Cap::default(),
            },
            now,
        ))
    }

    pub fn id(&self) -> Result<&str> {
        self.row.text(0)
    }

    /// The caller posts the hold. A cap's refusal, or its call to wait, takes the exact figures.
    pub fn reserve(
        &mut self,
        request: &ReservationRequest,
    ) -> Result<std::result::Result<Reservation, Shortfall>> {
        if !request.has_period_caps() {
            return Ok(request.reserve(&mut Charges::default()));
        }
        // An idle replica keeps no lease, so one of the release before is assumed for as long as a rollout may take.
        let has_replica_that_posts =
            self.row.integer(7)? > 0 && request.now < self.row.time(8)? + ROLLOUT_TIME;
        let mut charges = Charges {
            own: self.row.json(1)?,
            budget_accounts: self.row.json(2)?,
        };
        let answer = request.reserve(&mut charges);
        match &answer {
            Ok(reservation) if !has_replica_that_posts => {
                self.room = self.room.tighter(reservation.period_room)
            }
            Err(shortfall) if shortfall.remedy == Some(Remedy::Count) => {}
            _ => return Err(needs_exclusive_lock()),
        }
        Ok(answer)
    }

    /// Adds the transaction's changes to the replica's own.
    pub fn write(self, db: &Database, lease: &Lease, postings: Postings) -> Result<()> {
        let third = self.room.part(3);
        let is_small = third.part(COMMITS_AT_ONCE_MAX).covers(postings.rise());
        let mut own: Postings = self.row.maybe_json(4)?.unwrap_or_default();
        own.append(postings);
        let rise = own.rise();
        let tokens = rise.tokens.min(RISE_MAX);
        let micros = (micros(rise.cost) + u64::from(rise.cost > Amount::default())).min(RISE_MAX);
        let unposted = if own.is_empty() {
            String::new()
        } else {
            serde_json::to_string(&own).map_err(failed)?
        };
        let limit = |room: Option<u64>| room.map_or(u64::MAX, |room| room.min(RISE_MAX / 2));
        let tokens_max = limit(third.tokens);
        let micros_max = limit(third.cost.map(self::micros));
        // Most commits that the server would refuse are known here.
        if unposted.len() > BYTES_MAX
            || self.row.integer(5)? as u64 + tokens > tokens_max
            || self.row.integer(6)? as u64 + micros > micros_max
        {
            return Err(needs_exclusive_lock());
        }
        lease.write(db, &unposted, tokens, micros)?;
        if !is_small {
            db.defer(CHECK[0], [])?;
            db.defer(CHECK[1], [integer(tokens_max), integer(micros_max)])?;
        }
        Ok(())
    }
}

pub fn needs_exclusive_lock() -> StoreError {
    failed("the transaction needs the books to itself")
}

/// Millionths, rounded down.
fn micros(amount: Amount) -> u64 {
    amount
        .min(Amount::scaled(RISE_MAX, 6))
        .fraction(1_000_000, 1)
        .floor()
}

/// Until when a replica counts as alive, and the number of its commit.
pub struct Lease<'a> {
    pub owner: &'a str,
    pub until: Timestamp,
    pub commits: u64,
}

impl Lease<'_> {
    /// For a transaction that has posted all that `read` gave.
    pub fn write_as_posted(&self, db: &Database) -> Result<()> {
        db.defer(
            "UPDATE leases SET unposted = '', unposted_tokens = 0, unposted_micros = 0 WHERE unposted != ''",
            [],
        )?;
        self.write(db, "", 0, 0)
    }

    fn write(&self, db: &Database, unposted: &str, tokens: u64, micros: u64) -> Result<()> {
        db.defer(
            "INSERT INTO leases (owner, until_us, commits, unposted, unposted_tokens, unposted_micros)
                VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (owner) DO UPDATE
                SET until_us = ?2, commits = ?3, unposted = ?4, unposted_tokens = ?5, unposted_micros = ?6",
            [
                text(self.owner),
                time(self.until),
                integer(self.commits),
                text(unposted),
                integer(tokens),
                integer(micros),
            ],
        )
    }
}

/// Every replica's changes that the books lack.
pub async fn read(db: &Database) -> Result<Vec<Postings>> {
    if !db.is_shared() {
        return Ok(Vec::new());
    }
    db.documents("SELECT unposted FROM leases WHERE unposted != ''", &[])
        .await
}

/// The books' revision, if they lack anything.
pub async fn revision_if_behind(db: &Database) -> Result<Option<u64>> {
    let select = "SELECT revision FROM meters WHERE EXISTS (SELECT FROM leases WHERE unposted != '')";
    db.row(select, &[])
        .await?
        .map(|row| Ok(row.integer(0)? as u64))
        .transpose()
}
