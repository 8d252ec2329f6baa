//! SQLite, in a folder that one process holds at a time.

use std::{
    fs::{self, File, TryLockError},
    path::Path,
};

use anyhow::{Context, bail, ensure};
use futures::executor::block_on;
use rusqlite::{
    Connection, ErrorCode, ToSql, params_from_iter,
    types::{Assign, ValueRef},
};

use super::{
    damage::{self, Watermark},
    database::Database,
    format::{Format, REQUIRED},
    reserve::Reserve,
    values::{Cell, Param, Row},
};
use crate::{
    bundle::Disk,
    store::{Result, StoreError, failed},
};

pub const DATABASE_FILE: &str = "cardinal.db";
/// "CRDL", in the database's header.
const APPLICATION_ID: i32 = 0x4352_444c;

/// What to do when another process holds the store.
#[derive(Clone, Copy)]
pub enum WhenLocked {
    Wait,
    Fail,
}

pub struct Sqlite {
    pub connection: Connection,
    /// In the locked file, which is dropped after the connection has closed.
    pub lock: Watermark,
    reserve: Reserve,
    /// Whether a statement has failed as it would on a full disk, since room was last made.
    lacks_room: std::cell::Cell<bool>,
    /// Since the last commit.
    has_restarted_log: std::cell::Cell<bool>,
}

impl Sqlite {
    /// Opens the store in `dir`, creating or migrating it if need be. It blocks.
    pub fn open(dir: &Path, when_locked: WhenLocked) -> anyhow::Result<Database> {
        let lock = Watermark(lock(dir, when_locked)?);
        let path = dir.join(DATABASE_FILE);
        damage::check_log_has_database(&path)?;
        let is_short = damage::is_short(&path);
        let connection = Connection::open(path)?;
        // Exclusive locking needs no shared memory, which network volumes lack.
        connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
        if is_short {
            damage::check_pages(&connection)?;
        }
        connection.set_prepared_statement_cache_capacity(64);
        let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        let is_blank =
            connection.query_one("SELECT count(*) = 0 FROM sqlite_schema", [], |row| row.get(0))?;
        ensure!(
            is_blank || pragma("application_id")? == APPLICATION_ID,
            "{DATABASE_FILE} is not a Cardinal store"
        );
        // The first format has no table to say what it is.
        let required = pragma("user_version")? as usize;
        let has_table = connection.table_exists(None, "format")?;
        if lock.is_ahead_of(if has_table { revision(&connection)? } else { 0 }) {
            tracing::error!(
                "the store has lost its latest changes, so tasks may be missing: a backup was restored, or cardinal.db or its log was cut or deleted"
            );
        }
        let db = Database::Sqlite(Self {
            connection,
            lock,
            reserve: Reserve::open(dir)?,
            lacks_room: false.into(),
            has_restarted_log: false.into(),
        });
        let mut format = Format {
            applied: required,
            required,
        };
        format.check()?;
        block_on(async {
            if has_table {
                format = Format::read(&db).await?;
            }
            db.script("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY")
                .await?;
            if format.is_behind() {
                // On a full disk, the log's file may be all the room that there is.
                let _ = db.script("PRAGMA wal_checkpoint(RESTART)").await;
                db.begin().await?;
                format.migrate(&db).await?;
                db.script(&format!(
                    "PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {REQUIRED}"
                ))
                .await?;
                db.commit().await?;
            }
            Ok::<_, StoreError>(())
        })?;
        Ok(db)
    }

    pub fn execute(&self, sql: &str, params: &[Param]) -> Result<u64> {
        // A full disk rolls the transaction back, and what ran after that would commit by itself.
        if self.connection.is_autocommit() && sql != "BEGIN" {
            return Err(failed("the transaction was rolled back"));
        }
        let outcome = self
            .connection
            .prepare_cached(sql)?
            .execute(params_from_iter(params));
        // A spent quota is an I/O error.
        if let Err(error) = &outcome
            && matches!(
                error.sqlite_error_code(),
                Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure)
            )
        {
            self.lacks_room.set(true);
        }
        Ok(outcome? as u64)
    }

    /// After a transaction has failed. If the disk was full, it has the log's file used again, and the next time gives
    /// up some of the reserve too, down to this percentage. Returns whether another try may do.
    pub fn make_room(&self, kept_percent: u64) -> bool {
        if !self.lacks_room.take() || kept_percent == 100 {
            return false;
        }
        let is_first_try = !self.has_restarted_log.replace(true);
        let has_released = !is_first_try && self.reserve.release(kept_percent).unwrap_or(false);
        if has_released {
            tracing::warn!("the disk is full, so the store is using its reserve");
        }
        let _ = self.script("PRAGMA wal_checkpoint(RESTART)");
        is_first_try || has_released
    }

    pub fn has_room_beyond_reserve(&self) -> Result<bool> {
        self.reserve
            .refill(|| self.bytes_in("freelist_count").unwrap_or(0))
            .map_err(failed)
    }

    pub fn disk(&self) -> Result<Disk> {
        let space = self.reserve.space().map_err(failed)?;
        let unused = self.bytes_in("freelist_count")?;
        Ok(Disk {
            store_bytes: self.bytes_in("page_count")?.saturating_sub(unused),
            free_bytes: space.available_bytes + unused,
            capacity_bytes: space.capacity_bytes,
        })
    }

    /// Of the pages that this pragma counts.
    fn bytes_in(&self, pages: &str) -> Result<u64> {
        let pragma = |name| {
            self.connection
                .pragma_query_value(None, name, |row| row.get::<_, u32>(0))
        };
        Ok(u64::from(pragma(pages)?) * u64::from(pragma("page_size")?))
    }

    pub fn commit(&self) -> Result<()> {
        self.execute("COMMIT", &[])?;
        self.has_restarted_log.set(false);
        if let Ok(revision) = revision(&self.connection) {
            self.lock.set(revision);
        }
        Ok(())
    }

    /// Goes on while `take` says so.
    pub fn query(&self, sql: &str, params: &[Param], mut take: impl FnMut(Row) -> bool) -> Result<()> {
        let mut statement = self.connection.prepare_cached(sql)?;
        let mut rows = statement.query(params_from_iter(params))?;
        while let Some(row) = rows.next()?
            && take(row_of(row)?)
        {}
        Ok(())
    }

    pub fn script(&self, sql: &str) -> Result<()> {
        Ok(self.connection.execute_batch(sql)?)
    }
}

fn revision(connection: &Connection) -> rusqlite::Result<i64> {
    connection
        .prepare_cached("SELECT revision FROM meters")?
        .query_one([], |row| row.get(0))
}

pub fn row_of(row: &rusqlite::Row) -> Result<Row> {
    let cell = |column| match row.get_ref(column)? {
        ValueRef::Null => Ok(Cell::Null),
        ValueRef::Integer(number) => Ok(Cell::Integer(number)),
        ValueRef::Blob(bytes) => Ok(Cell::Bytes(bytes.into())),
        other => other.as_str().map(|text| Cell::Text(text.into())).map_err(failed),
    };
    (0..row.as_ref().column_count())
        .map(cell)
        .collect::<Result<_>>()
        .map(Row)
}

/// Even with `Recreate`, an evicted pod and its replacement can share a volume for a while.
fn lock(dir: &Path, when_locked: WhenLocked) -> anyhow::Result<File> {
    fs::create_dir_all(dir)?;
    let file = File::options()
        .create(true)
        .truncate(false)
        .read(true)
        .write(true)
        .open(dir.join("lock"))?;
    match (file.try_lock(), when_locked) {
        (Ok(()), _) => {}
        (Err(TryLockError::Error(error)), _) => return Err(error).context("cannot lock the store"),
        (Err(TryLockError::WouldBlock), WhenLocked::Fail) => bail!("another process is using it"),
        (Err(TryLockError::WouldBlock), WhenLocked::Wait) => {
            tracing::info!("waiting for the previous pod to release the store");
            file.lock()?;
        }
    }
    Ok(file)
}

impl ToSql for Param<'_> {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        match self {
            Self::Integer(number) => number.to_sql(column),
            Self::Text(text) => text.as_deref().to_sql(column),
            Self::Bytes(bytes) => bytes.to_sql(column),
        }
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        failed(error)
    }
}
