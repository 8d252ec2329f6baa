//! Locks, checks and migrates a store's folder.

use std::{
    fs::{self, File, TryLockError},
    path::Path,
};

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use rusqlite::Connection;

use super::Micros;
use crate::accounting::Totals;

const DATABASE_FILE: &str = "cardinal.db";
/// "CRDL", in the database's header.
const APPLICATION_ID: i32 = 0x4352_444c;
/// Migration N takes the schema from version N to N + 1.
const MIGRATIONS: [&str; 1] = [include_str!("schema-1.sql")];

/// What to do when another process holds the store.
#[derive(Clone, Copy)]
pub enum WhenLocked {
    Wait,
    Fail,
}

/// Even with `Recreate`, an evicted pod and its replacement can share a volume for a while.
pub(super) fn lock(dir: &Path, when_locked: WhenLocked) -> anyhow::Result<File> {
    fs::create_dir_all(dir)?;
    let file = File::options().create(true).append(true).open(dir.join("lock"))?;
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

/// The connection, and the store's id.
pub(super) fn connect(dir: &Path) -> anyhow::Result<(Connection, String)> {
    let mut connection = Connection::open(dir.join(DATABASE_FILE))?;
    // Exclusive locking needs no shared memory, which network volumes lack.
    connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
    let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    let version = pragma("user_version")? as usize;
    let is_blank = pragma("schema_version")? == 0
        || connection.query_one("SELECT count(*) = 0 FROM sqlite_schema", [], |row| row.get(0))?;
    ensure!(
        is_blank || pragma("application_id")? == APPLICATION_ID,
        "{DATABASE_FILE} is not a Cardinal store"
    );
    ensure!(
        version <= MIGRATIONS.len(),
        "its format is version {version} and this release reads up to {}; run a newer release",
        MIGRATIONS.len()
    );

    connection
        .execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY")?;
    connection.set_prepared_statement_cache_capacity(64);
    if version < MIGRATIONS.len() {
        let transaction = connection.transaction()?;
        MIGRATIONS[version..].iter().try_for_each(|migration| transaction.execute_batch(migration))?;
        if is_blank {
            let row = (uuid::Uuid::now_v7().to_string(), serde_json::to_string(&Totals::default())?);
            transaction.execute("INSERT INTO store (id, totals) VALUES (?1, ?2)", row)?;
            transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        }
        transaction.pragma_update(None, "user_version", MIGRATIONS.len() as i32)?;
        transaction.commit()?;
    }
    let id = connection.query_one("SELECT id FROM store", [], |row| row.get(0))?;
    Ok((connection, id))
}

pub(super) fn note_opening(connection: &Connection) -> anyhow::Result<(Timestamp, Timestamp)> {
    let select = "SELECT opened_us, max(opened_us + 1, ?1) FROM store";
    let (Micros(previous), Micros(now)) =
        connection.query_one(select, [Micros(Timestamp::now())], |row| Ok((row.get(0)?, row.get(1)?)))?;
    // A store on a full disk must still open, so that it can be read.
    if let Err(error) = connection.execute("UPDATE store SET opened_us = ?1", [Micros(now)]) {
        tracing::warn!(%error, "cannot write to the store");
    }
    Ok((previous, now))
}
