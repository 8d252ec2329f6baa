//! The store on SQLite, for one runtime at a time.

mod ledger;
mod open;
mod tasks;
mod writer;

use std::{path::Path, sync::Arc};

use anyhow::Context;
use async_trait::async_trait;
use jiff::Timestamp;
pub use open::WhenLocked;
use rusqlite::{
    ToSql,
    types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef},
};
use serde::{Serialize, de::DeserializeOwned};
use writer::Writer;

use super::{Cursor, Ending, Result, Store, StoredTask, TaskFilter};
use crate::{
    a2a::Task,
    accounting::{Call, Totals},
    conversation::Message,
};

pub struct Sqlite {
    id: String,
    owner: Arc<str>,
    writer: Writer,
}

impl Sqlite {
    /// Opens the store in `dir`, creating it if need be. It blocks.
    pub fn open(dir: &Path, when_locked: WhenLocked) -> anyhow::Result<Self> {
        let open = || {
            let lock = open::lock(dir, when_locked)?;
            let (connection, id) = open::connect(dir)?;
            let owner = uuid::Uuid::now_v7().to_string().into();
            anyhow::Ok(Self { id, owner, writer: Writer::spawn(connection, lock)? })
        };
        open().with_context(|| format!("cannot open the store in {}", dir.display()))
    }
}

#[async_trait]
impl Store for Sqlite {
    fn id(&self) -> &str {
        &self.id
    }

    async fn conversation(&self, caller: &str, context_id: &str) -> Result<Vec<Message>> {
        let (caller, context_id) = (caller.to_owned(), context_id.to_owned());
        self.writer.run(move |db| tasks::conversation(db, &caller, &context_id)).await
    }

    async fn start(&self, stored: StoredTask, call: Option<Call>) -> Result<()> {
        let owner = self.owner.clone();
        let start = move |db: &_| {
            tasks::insert(db, &owner, &stored)?;
            call.map_or(Ok(()), |call| ledger::put_call(db, &stored.task.id, &call))
        };
        self.writer.run(start).await
    }

    async fn put_call(&self, task_id: &str, call: Call) -> Result<()> {
        let (owner, task_id) = (self.owner.clone(), task_id.to_owned());
        let put = move |db: &_| {
            tasks::check_owner(db, &owner, &task_id)?;
            ledger::put_call(db, &task_id, &call)
        };
        self.writer.run(put).await
    }

    async fn end(&self, ending: Ending) -> Result<()> {
        let owner = self.owner.clone();
        let end = move |db: &_| {
            tasks::end(db, &owner, &ending)?;
            ledger::book(db, ending)
        };
        self.writer.run(end).await
    }

    /// The file lock proves that every other owner is gone.
    async fn adopt_orphans(&self) -> Result<Vec<(StoredTask, Vec<Call>)>> {
        let owner = self.owner.clone();
        let adopt = move |db: &_| {
            let with_calls =
                |stored: StoredTask| ledger::calls(db, &stored.task.id).map(|calls| (stored, calls));
            tasks::adopt(db, &owner)?.into_iter().map(with_calls).collect()
        };
        self.writer.run(adopt).await
    }

    async fn task(&self, id: &str) -> Result<Option<StoredTask>> {
        let id = id.to_owned();
        self.writer.run(move |db| tasks::get(db, &id)).await
    }

    async fn tasks(
        &self,
        filter: TaskFilter,
        cursor: Option<Cursor>,
        limit: usize,
    ) -> Result<(Vec<Task>, u64)> {
        self.writer.run(move |db| tasks::list(db, filter, cursor, limit)).await
    }

    async fn totals(&self) -> Result<Totals> {
        self.writer.run(ledger::totals).await
    }
}

/// A column that holds JSON.
struct Json<T>(T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        let text = serde_json::to_string(&self.0);
        text.map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?.into_sql(column)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

/// A column that holds microseconds since 1970.
struct Micros(Timestamp);

impl ToSql for Micros {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        self.0.as_microsecond().to_sql(column)
    }
}

impl FromSql for Micros {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        Timestamp::from_microsecond(value.as_i64()?).map(Self).map_err(FromSqlError::other)
    }
}
