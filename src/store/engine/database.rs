//! What the two databases have in common: statements with numbered parameters.

use jiff::Timestamp;
use serde::de::DeserializeOwned;

use super::{
    postgres::Postgres,
    sqlite::Sqlite,
    values::{Param, Row, UNWEIGHED_BYTES, short_of_memory},
};
use crate::{
    bundle::Disk,
    memory::{MEMORY, Need},
    store::{Result, failed},
};

/// In microseconds.
pub const POSTGRES_NOW: &str = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint";

pub enum Database {
    Sqlite(Sqlite),
    Postgres(Postgres),
}

/// How a transaction that writes stands to other replicas'.
#[derive(Clone, Copy, PartialEq)]
pub enum Lock {
    /// It runs beside theirs, changes only its own replica's rows, and finds the books unchanged throughout.
    Shared,
    Exclusive,
}

impl Database {
    /// Whether other processes use it too.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    /// `None` on PostgreSQL, whose disk is its administrator's to watch.
    pub fn disk(&self) -> Result<Option<Disk>> {
        match self {
            Self::Sqlite(db) => db.disk().map(Some),
            Self::Postgres(_) => Ok(None),
        }
    }

    pub fn has_room_for_new_task(&self) -> Result<bool> {
        match self {
            Self::Sqlite(db) => db.has_room_beyond_reserve(),
            Self::Postgres(_) => Ok(true),
        }
    }

    /// Returns how many rows it changed.
    pub async fn execute(&self, sql: &str, params: &[Param<'_>]) -> Result<u64> {
        match self {
            Self::Sqlite(db) => db.execute(sql, params),
            Self::Postgres(db) => db.execute(sql, params).await,
        }
    }

    /// For a statement whose outcome is not needed. On PostgreSQL it goes with the commit, and so takes no round trip.
    pub fn defer<'a>(&self, sql: &'static str, params: impl IntoIterator<Item = Param<'a>>) -> Result<()> {
        let params = params.into_iter();
        match self {
            Self::Sqlite(db) => drop(db.execute(sql, &params.collect::<Vec<_>>())?),
            Self::Postgres(db) => db.defer(sql, params.map(Param::into_owned).collect()),
        }
        Ok(())
    }

    /// Goes on while `take` says so.
    pub async fn for_each_row(
        &self,
        sql: &str,
        params: &[Param<'_>],
        mut take: impl FnMut(Row) -> Result<bool>,
    ) -> Result<()> {
        let mut outcome = Ok(true);
        let take = |row| {
            outcome = take(row);
            matches!(outcome, Ok(true))
        };
        match self {
            Self::Sqlite(db) => db.query(sql, params, take)?,
            Self::Postgres(db) => db.query(sql, params, take).await?,
        }
        outcome.map(drop)
    }

    /// Stops after the row that takes their text past `bytes_max`.
    pub async fn rows_within(&self, sql: &str, params: &[Param<'_>], bytes_max: usize) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        let mut bytes = 0;
        self.for_each_row(sql, params, |row| {
            bytes += row.bytes();
            rows.push(row);
            if bytes >= UNWEIGHED_BYTES && !MEMORY.has_room(Need::Reading, bytes) {
                return Err(short_of_memory());
            }
            Ok(bytes < bytes_max)
        })
        .await?;
        Ok(rows)
    }

    pub async fn rows(&self, sql: &str, params: &[Param<'_>]) -> Result<Vec<Row>> {
        self.rows_within(sql, params, usize::MAX).await
    }

    pub async fn row(&self, sql: &str, params: &[Param<'_>]) -> Result<Option<Row>> {
        Ok(self.rows(sql, params).await?.pop())
    }

    pub async fn only_row(&self, sql: &str, params: &[Param<'_>]) -> Result<Row> {
        self.row(sql, params)
            .await?
            .ok_or_else(|| failed("a row that every store has is missing"))
    }

    /// The first column of every row, as JSON.
    pub async fn documents<T: DeserializeOwned>(&self, sql: &str, params: &[Param<'_>]) -> Result<Vec<T>> {
        self.rows(sql, params)
            .await?
            .iter()
            .map(|row| row.json(0))
            .collect()
    }

    /// Runs statements that have no parameters.
    pub async fn script(&self, sql: &str) -> Result<()> {
        match self {
            Self::Sqlite(db) => db.script(sql),
            Self::Postgres(db) => db.script(sql).await,
        }
    }

    pub async fn begin(&self) -> Result<()> {
        match self {
            Self::Sqlite(db) => db.execute("BEGIN", &[]).map(drop),
            Self::Postgres(db) => db.begin("READ COMMITTED", "").await,
        }
    }

    /// All that is then read is of one moment. On SQLite it is anyway, as nothing else runs.
    pub async fn begin_read(&self) -> Result<()> {
        match self {
            Self::Sqlite(_) => Ok(()),
            Self::Postgres(db) => db.begin("REPEATABLE READ", "").await,
        }
    }

    /// The lock is a table's, which no other role can take, as any could an advisory lock.
    pub async fn begin_write(&self, lock: Lock) -> Result<()> {
        let locking = match lock {
            Lock::Shared => "LOCK meters IN ROW SHARE MODE",
            Lock::Exclusive => "LOCK meters IN EXCLUSIVE MODE",
        };
        match self {
            Self::Sqlite(_) => self.begin().await,
            Self::Postgres(db) => db.begin("READ COMMITTED", locking).await,
        }
    }

    pub async fn commit(&self) -> Result<()> {
        match self {
            Self::Sqlite(db) => db.commit(),
            Self::Postgres(db) => db.commit().await,
        }
    }

    pub async fn roll_back(&self) {
        let _ = match self {
            Self::Sqlite(db) => db.script("ROLLBACK"),
            Self::Postgres(db) => db.roll_back().await,
        };
    }

    /// Replicas go by the database's clock, as theirs differ.
    pub async fn now(&self) -> Result<Timestamp> {
        match self {
            Self::Sqlite(_) => Timestamp::from_microsecond(Timestamp::now().as_microsecond()).map_err(failed),
            Self::Postgres(_) => self
                .only_row(&format!("SELECT {POSTGRES_NOW}"), &[])
                .await?
                .time(0),
        }
    }
}
