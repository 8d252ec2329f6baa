//! Moves a SQLite store into PostgreSQL, id and all.

use std::path::Path;

use futures::future::try_join_all;

use crate::store::{
    Result, WhenLocked,
    engine::{
        database::{Database, Lock},
        sqlite::{DATABASE_FILE, Sqlite, row_of},
        values::{Cell, Param, Row},
    },
    failed,
    tables::books::Books,
};

const TABLES: [&str; 12] = [
    "store",
    "meters",
    "tasks",
    "work",
    "work_messages",
    "results",
    "pushes",
    "calls",
    "open_calls",
    "rollups",
    "daily",
    "tallies",
];
const ROWS_AT_ONCE_MAX: usize = 500;
const BYTES_AT_ONCE_MAX: usize = 8 << 20;

/// The file is set aside afterwards, as its paused tasks and its caps must not be used twice.
pub(super) async fn adopt(db: &Database, dir: &Path) -> Result<()> {
    let file = dir.join(DATABASE_FILE);
    if !file.exists() {
        return Ok(());
    }
    let source = Sqlite::open(dir, WhenLocked::Fail)
        .map_err(|error| failed(format!("cannot open the volume's store: {error:#}")))?;
    let id = source
        .only_row("SELECT id FROM store", &[])
        .await?
        .text(0)?
        .to_owned();
    let Database::Sqlite(source) = source else {
        unreachable!("it was opened as SQLite")
    };

    db.begin_write(Lock::Exclusive).await?;
    let (mut books, _) = Books::read(db).await?;
    // With the same id, an earlier attempt got as far as its commit.
    if books.id()? != id {
        if books.totals()?.tasks.total() > 0 || db.row("SELECT id FROM tasks LIMIT 1", &[]).await?.is_some() {
            return Err(failed(
                "the volume's store cannot move into a schema that has tasks of its own; set another storage.postgres.schema, or remove adoptVolume",
            ));
        }
        for table in TABLES {
            copy(&source, db, table).await?;
        }
    }
    db.commit().await?;
    let Sqlite {
        connection,
        lock: _lock,
        ..
    } = source;
    connection.close().map_err(|(_, error)| error)?;
    std::fs::rename(&file, dir.join(format!("moved-{id}.db"))).map_err(failed)?;
    std::fs::File::open(dir)
        .and_then(|dir| dir.sync_all())
        .map_err(failed)?;
    tracing::info!(store = id, "moved the volume's store into the database");
    Ok(())
}

async fn copy(source: &Sqlite, db: &Database, table: &str) -> Result<()> {
    let mut columns = Vec::new();
    source.query(
        &format!("SELECT name, type FROM pragma_table_info('{table}')"),
        &[],
        |row| {
            columns.push((
                row.maybe_text(0).unwrap_or_default().to_owned(),
                row.maybe_text(1) == Some("TEXT"),
            ));
            true
        },
    )?;
    // PostgreSQL numbers the rows itself, in the order in which they come.
    let order = if columns.extract_if(.., |(name, _)| name == "seq").count() > 0 {
        "ORDER BY seq"
    } else {
        ""
    };
    let names = columns
        .iter()
        .map(|(name, _)| &**name)
        .collect::<Vec<_>>()
        .join(", ");
    let places = (1..=columns.len())
        .map(|number| format!("?{number}"))
        .collect::<Vec<_>>()
        .join(", ");
    let insert = format!("INSERT INTO {table} ({names}) VALUES ({places})");
    let put = async |Row(cells): Row| {
        let param = |(cell, (_, is_text)): (Cell, &(String, bool))| match cell {
            Cell::Text(text) => Param::Text(Some(text.into())),
            Cell::Bytes(bytes) => Param::Bytes(bytes),
            Cell::Integer(number) => Param::Integer(Some(number)),
            Cell::Null if *is_text => Param::Text(None),
            Cell::Null => Param::Integer(None),
        };
        db.execute(
            &insert,
            &cells.into_iter().zip(&columns).map(param).collect::<Vec<_>>(),
        )
        .await
    };

    db.script(&format!("DELETE FROM {table}")).await?;
    let mut select = source
        .connection
        .prepare(&format!("SELECT {names} FROM {table} {order}"))?;
    let mut rows = select.query([])?;
    // The first goes alone, as those that wait for the statement to be prepared could lose their order.
    let mut room = 1;
    loop {
        let mut batch = Vec::new();
        let mut bytes = 0;
        while batch.len() < room
            && bytes < BYTES_AT_ONCE_MAX
            && let Some(row) = rows.next()?
        {
            let row = row_of(row)?;
            bytes += row.bytes();
            batch.push(put(row));
        }
        if try_join_all(batch).await?.is_empty() {
            return Ok(());
        }
        room = ROWS_AT_ONCE_MAX;
    }
}
