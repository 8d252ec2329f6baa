//! The store on SQLite, for one runtime at a time.

mod checkpoints;
mod ledger;
mod open;
mod pushes;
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

use super::{
    Claim, Cursor, DuePush, Ending, PushTarget, Result, Saved, Sequel, Step, Store, StoredTask, TaskFilter,
};
use crate::{
    a2a::{PushConfig, Task},
    accounting::{Meters, Reservation, Shortfall, Totals},
    conversation::Message,
};

pub struct Sqlite {
    id: String,
    openings: (Timestamp, Timestamp),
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
            let openings = open::note_opening(&connection)?;
            anyhow::Ok(Self { id, openings, owner, writer: Writer::spawn(connection, lock)? })
        };
        open().with_context(|| format!("cannot open the store in {}", dir.display()))
    }
}

#[async_trait]
impl Store for Sqlite {
    fn id(&self) -> &str {
        &self.id
    }

    fn openings(&self) -> (Timestamp, Timestamp) {
        self.openings
    }

    async fn expire(&self, before: Timestamp, limit: usize) -> Result<usize> {
        self.writer.run(move |db| tasks::expire(db, before, limit)).await
    }

    async fn conversation(&self, caller: &str, context_id: &str) -> Result<Vec<Message>> {
        let (caller, context_id) = (caller.to_owned(), context_id.to_owned());
        self.writer.run(move |db| tasks::conversation(db, &caller, &context_id)).await
    }

    async fn advance(&self, step: Step) -> Result<Option<std::result::Result<Reservation, Shortfall>>> {
        let (owner, Step { task_id, claim, push, checkpoint, settled, plan }) = (self.owner.clone(), step);
        let advance = move |db: &_| {
            match claim {
                Some(Claim::New(stored, request)) => tasks::insert(db, &owner, &stored, request.as_deref())?,
                Some(Claim::Paused(stored, paused_at)) => tasks::resume(db, &owner, &stored.task, paused_at)?,
                None => tasks::check_owner(db, &owner, &task_id)?,
            }
            push.map(|target| pushes::put(db, &target)).transpose()?;
            checkpoint.map(|checkpoint| checkpoints::put(db, &task_id, &checkpoint)).transpose()?;
            settled.map(|call| ledger::settle(db, &task_id, &call)).transpose()?;
            plan.map(|plan| ledger::reserve(db, &task_id, &plan)).transpose()
        };
        self.writer.run(advance).await
    }

    async fn end(&self, ending: Ending) -> Result<()> {
        let owner = self.owner.clone();
        let end = move |db: &_| {
            let task = &ending.stored.task;
            match &ending.sequel {
                Sequel::Paused(checkpoint) => tasks::release(db, &owner, task, None)
                    .and_then(|()| checkpoints::put(db, &task.id, checkpoint))?,
                Sequel::Over { transcript, .. } => tasks::release(db, &owner, task, Some(transcript))
                    .and_then(|()| checkpoints::delete(db, &task.id))?,
            }
            pushes::make_due(db, &task.id)?;
            ledger::book(db, ending)
        };
        self.writer.run(end).await
    }

    /// The file lock proves that every other owner is gone.
    async fn adopt_orphans(&self) -> Result<Vec<Saved>> {
        let owner = self.owner.clone();
        self.writer
            .run(move |db| {
                tasks::adopt(db, &owner)?.into_iter().map(|stored| checkpoints::load(db, stored)).collect()
            })
            .await
    }

    async fn requested(&self, key: &str) -> Result<Option<String>> {
        let key = key.to_owned();
        self.writer.run(move |db| tasks::requested(db, Some(&key))).await
    }

    async fn saved(&self, id: &str) -> Result<Option<Saved>> {
        let id = id.to_owned();
        self.writer
            .run(move |db| tasks::get(db, &id)?.map(|stored| checkpoints::load(db, stored)).transpose())
            .await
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

    async fn put_push(&self, target: PushTarget) -> Result<()> {
        self.writer.run(move |db| pushes::put(db, &target)).await
    }

    async fn pushes(&self, task_id: &str) -> Result<Vec<PushConfig>> {
        let task_id = task_id.to_owned();
        self.writer.run(move |db| pushes::list(db, &task_id)).await
    }

    async fn delete_push(&self, task_id: &str, id: &str) -> Result<()> {
        let (task_id, id) = (task_id.to_owned(), id.to_owned());
        self.writer.run(move |db| pushes::delete(db, &task_id, &id)).await
    }

    async fn take_due_pushes(&self, now: Timestamp, until: Timestamp, limit: usize) -> Result<Vec<DuePush>> {
        self.writer.run(move |db| pushes::take_due(db, now, until, limit)).await
    }

    async fn finish_push(&self, due: DuePush, retry_at: Option<Timestamp>) -> Result<()> {
        self.writer.run(move |db| pushes::finish(db, &due, retry_at)).await
    }

    async fn books(&self) -> Result<(Totals, Meters)> {
        self.writer.run(|db| Ok((ledger::totals(db)?, ledger::meters(db)?))).await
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
        super::from_stored_json(value.as_str()?).map(Self).map_err(FromSqlError::other)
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
