//! The operations of a store.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use anyhow::Context;
use jiff::{Timestamp, civil::Date};

use super::{
    Acquisition, Adoption, Conversation, Cursor, DuePush, Ending, LateCalls, LoneCall, Page,
    PostgresSettings, PushTarget, Result, Results, Saved, Signal, Step, StoreError, StoredTask, TaskFilter,
    TaskProgress, WhenLocked,
    engine::sqlite::Sqlite,
    tables::{
        books::Books, checkpoints, conversations, directory, ledger, listing, open_calls, pushes, replicas,
        results, statement, tasks, transaction::Transaction, unposted,
    },
    turns,
    worker::Purpose,
    writer::{Source, Writer},
};
use crate::{
    a2a::{PushConfig, Task},
    accounting::{Call, Charges, RecentTask, Reservation, ReservationRequest, Shortfall, utc_day},
    bundle::{CallerSpend, Directory, Disk, GrantRequest, Statement},
};

/// One runtime's handle on an agent's store. Each method is one transaction, durable when it
/// returns. The handle owns a task from its claim to its next ending, and may write to no others.
pub struct Store {
    owner: Arc<str>,
    is_shared: bool,
    writer: Writer,
}

impl Store {
    /// Opens the store in `dir`, creating it if need be. It blocks.
    pub fn sqlite(dir: &Path, when_locked: WhenLocked) -> anyhow::Result<Self> {
        let db = Sqlite::open(dir, when_locked).map(Box::new);
        Self::on(Source::Open(db.with_context(|| {
            format!("cannot open the store in {}", dir.display())
        })?))
    }

    /// It connects when it is first used, and again whenever it must.
    pub fn postgres(settings: PostgresSettings) -> anyhow::Result<Self> {
        Self::on(Source::Postgres(settings))
    }

    fn on(source: Source) -> anyhow::Result<Self> {
        let owner: Arc<str> = uuid::Uuid::now_v7().to_string().into();
        Ok(Self {
            is_shared: matches!(source, Source::Postgres(_)),
            writer: Writer::spawn(source, owner.clone())?,
            owner,
        })
    }

    /// Stays the same for the life of the data. It is empty until the store has been reached.
    pub fn id(&self) -> Arc<str> {
        self.writer.id.borrow().clone()
    }

    /// Whether other replicas may use it too.
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Answers the step's request to reserve, if it has one. The rest of the step is kept even on a shortfall.
    pub async fn advance(
        &self,
        step: Arc<Step>,
    ) -> Result<Option<std::result::Result<Reservation, Shortfall>>> {
        let purpose = match step.acquisition {
            Some(Acquisition::New(..)) => Purpose::NewTask,
            _ => Purpose::Step,
        };
        self.writer
            .write(purpose, async move |tx| turns::advance(tx, &step).await)
            .await
    }

    /// Ends a turn, adds its calls to the books, and makes its push targets due.
    pub async fn end(&self, ending: Arc<Ending>) -> Result<()> {
        self.writer
            .write(Purpose::Ending, async move |tx| turns::end(tx, &ending).await)
            .await
    }

    /// Books the calls that outlasted their task, whose metadata now has their usage.
    pub async fn end_calls(&self, late: Arc<LateCalls>) -> Result<()> {
        self.writer
            .write(Purpose::Ending, async move |tx| turns::end_calls(tx, &late).await)
            .await
    }

    /// Reserves a call that belongs to no task, and puts it on record.
    pub async fn open_call(
        &self,
        lone: Arc<LoneCall>,
        request: ReservationRequest,
    ) -> Result<std::result::Result<Reservation, Shortfall>> {
        self.writer
            .write(Purpose::NewTask, async move |tx| {
                open_calls::open(tx, &lone, &request).await
            })
            .await
    }

    /// Books it. `summary` has its id.
    pub async fn close_call(&self, lone: Arc<LoneCall>, call: Call, summary: RecentTask) -> Result<()> {
        self.writer
            .write(Purpose::Ending, async move |tx| {
                open_calls::close(tx, &lone.caller, &call, &summary).await
            })
            .await
    }

    /// Books some such calls of processes that are gone, and says how many.
    pub async fn close_orphaned_calls(&self) -> Result<usize> {
        let owner = self.owner.clone();
        if !self
            .writer
            .read(async move |db| open_calls::has_orphans(db, &owner).await)
            .await?
        {
            return Ok(0);
        }
        self.writer
            .write(Purpose::Upkeep, async |tx| open_calls::close_orphans(tx).await)
            .await
    }

    pub async fn directory(&self) -> Result<Option<Directory>> {
        self.writer.read(directory::get).await
    }

    pub async fn put_directory(&self, new: Arc<Directory>) -> Result<()> {
        self.writer
            .write(Purpose::Upkeep, async move |tx| directory::put(tx, &new))
            .await
    }

    /// Leaves a task for another runtime to go on with, if it is this handle's.
    pub async fn hand_over(&self, id: &str) -> Result<()> {
        let id = id.to_owned();
        self.writer
            .write(Purpose::Ending, async move |tx| replicas::hand_over(tx, &id))
            .await
    }

    /// Takes over some of the `wanted` tasks whose runtime is gone, or has handed them over.
    pub async fn adopt_orphans(&self, wanted: impl Fn(&str) -> bool) -> Result<Adoption> {
        let owner = self.owner.clone();
        let mut ids = self
            .writer
            .read(async move |db| replicas::orphans(db, &owner).await)
            .await?;
        ids.retain(|id| wanted(id));
        if ids.is_empty() {
            return Ok(Adoption::default());
        }
        let adopt = async move |tx: &Transaction| {
            let task_ids = replicas::adopt(tx, &ids).await?;
            let opened_at = tx.books().await?.latest_opened_at()?;
            Ok(Adoption { task_ids, opened_at })
        };
        self.writer.write(Purpose::Upkeep, adopt).await
    }

    /// `None` if the task is not this handle's.
    pub async fn orphan(&self, id: &str, results: Results) -> Result<Option<Saved>> {
        let id = id.to_owned();
        let owner = self.owner.clone();
        self.writer
            .read(async move |db| match tasks::check_owner(db, &id, &owner).await {
                Err(StoreError::NotOwner) => Ok(None),
                owned => owned.and(checkpoints::load(db, &id, results).await),
            })
            .await
    }

    /// Resolves if the store's thread has died.
    pub async fn stopped(&self) {
        let mut id = self.writer.id.clone();
        while id.changed().await.is_ok() {}
    }

    /// Deletes up to `limit` tasks that ended before this time and owe no notification, and says how
    /// many. The books stay.
    pub async fn expire(&self, before: Timestamp, limit: usize) -> Result<usize> {
        if !self
            .writer
            .read(async move |db| tasks::has_expired(db, before).await)
            .await?
        {
            return Ok(0);
        }
        self.writer
            .write(Purpose::Upkeep, async move |tx| {
                tasks::expire(tx, before, limit).await
            })
            .await
    }

    /// What the conversation's ended tasks have left, as far back as fills a window, or `ForeignConversation`.
    pub async fn conversation(
        &self,
        caller: &str,
        context_id: &str,
        window_tokens: u64,
    ) -> Result<Conversation> {
        let caller = caller.to_owned();
        let context_id = context_id.to_owned();
        self.writer
            .read(async move |db| conversations::read(db, &caller, &context_id, window_tokens).await)
            .await
    }

    /// Whose task it is.
    pub async fn caller(&self, id: &str) -> Result<Option<String>> {
        let id = id.to_owned();
        self.writer
            .read(async move |db| tasks::caller(db, &id).await)
            .await
    }

    /// With at most the latest `history_length` of its messages.
    pub async fn task(&self, id: &str, history_length: Option<usize>) -> Result<Option<StoredTask>> {
        let id = id.to_owned();
        self.writer
            .read(async move |db| tasks::get(db, &id, history_length).await)
            .await
    }

    /// The id of the task that was claimed with this request key.
    pub async fn requested(&self, key: &str) -> Result<Option<String>> {
        let key = key.to_owned();
        self.writer
            .read(async move |db| tasks::requested(db, &key).await)
            .await
    }

    pub async fn saved(&self, id: &str) -> Result<Option<Saved>> {
        let id = id.to_owned();
        self.writer
            .read(async move |db| checkpoints::load(db, &id, Results::Whole).await)
            .await
    }

    /// Up to `limit` tasks after `cursor`.
    pub async fn tasks(&self, filter: TaskFilter, cursor: Option<Cursor>, limit: usize) -> Result<Page> {
        self.writer
            .read(async move |db| listing::list(db, &filter, cursor.as_ref(), limit).await)
            .await
    }

    pub async fn charges(&self) -> Result<Charges> {
        self.writer
            .read(async |db| Ok(std::mem::take(Books::read(db).await?.0.charges()?)))
            .await
    }

    /// With `cursor`, the revision that the reader has of each store, it holds the next daily rows.
    pub async fn statement(&self, cursor: Option<BTreeMap<String, u64>>) -> Result<Statement> {
        self.post(None).await?;
        self.posted_statement(cursor).await
    }

    /// The same, without what replicas have yet to post.
    pub async fn posted_statement(&self, cursor: Option<BTreeMap<String, u64>>) -> Result<Statement> {
        let after = move |id: &str| cursor.as_ref().map(|cursor| cursor.get(id).copied().unwrap_or(0));
        self.writer
            .read(async move |db| statement::read(db, &after).await)
            .await
    }

    /// Posts every replica's changes to the books, and returns whether it did or had no need to. It stops them all for a
    /// moment, so it is left undone if another has posted since the revision that was `seen`.
    pub async fn post(&self, seen: Option<u64>) -> Result<bool> {
        if !self.is_shared {
            return Ok(true);
        }
        match self.writer.read(unposted::revision_if_behind).await? {
            None => Ok(true),
            Some(revision) if seen.is_some_and(|seen| seen != revision) => Ok(false),
            Some(_) => self.writer.write(Purpose::Upkeep, async |_| Ok(true)).await,
        }
    }

    /// `None` on PostgreSQL.
    pub async fn disk(&self) -> Result<Option<Disk>> {
        self.writer.read(async |db| db.disk()).await
    }

    pub async fn spend_by_caller(&self, from: Date, to: Date) -> Result<Vec<CallerSpend>> {
        self.post(None).await?;
        self.writer
            .read(async move |db| ledger::by_caller(db, from, to).await)
            .await
    }

    /// Returns whether the grant is for this store.
    pub async fn accept(&self, request: GrantRequest) -> Result<bool> {
        self.writer
            .write(Purpose::Upkeep, async move |tx| {
                let today = utc_day(tx.now().await?);
                let mut books = tx.books().await?;
                let is_ours = books.id()? == request.store_id;
                if is_ours {
                    books.charges()?.accept(&request.budget, &request.grant, today);
                }
                Ok(is_ours)
            })
            .await
    }

    /// Gives back the store's grants, unless another replica goes on with them.
    pub async fn leave(&self) -> Result<()> {
        self.writer
            .write(Purpose::Upkeep, async |tx| {
                tx.replica().has_left.set(true);
                if !replicas::has_peers(tx).await? {
                    tx.books().await?.charges()?.surrender();
                }
                Ok(())
            })
            .await
    }

    /// Every write does this too.
    pub async fn renew_lease(&self) -> Result<()> {
        self.writer.write(Purpose::Step, async |_| Ok(())).await
    }

    /// Asks something of the task's owner, for as long as its turn lasts.
    pub async fn signal(&self, id: &str, signal: Signal) -> Result<()> {
        let id = id.to_owned();
        self.writer
            .write(Purpose::Upkeep, async move |tx| {
                replicas::signal(tx, &id, signal).await
            })
            .await
    }

    /// What is asked of this runtime's tasks.
    pub async fn signals(&self) -> Result<Vec<(String, Signal)>> {
        let owner = self.owner.clone();
        self.writer
            .read(async move |db| replicas::signals(db, &owner).await)
            .await
    }

    /// Shows a running task to the replicas that watch it.
    pub async fn show(&self, mut progress: Task) -> Result<()> {
        results::abridge_progress(&mut progress);
        self.writer
            .write(Purpose::Step, async move |tx| replicas::show(tx, &progress))
            .await
    }

    pub async fn progress(&self, id: &str, known: (i64, i64)) -> Result<Option<TaskProgress>> {
        let id = id.to_owned();
        self.writer
            .read(async move |db| replicas::progress(db, &id, known).await)
            .await
    }

    pub async fn put_push(&self, target: PushTarget) -> Result<()> {
        self.writer
            .write(Purpose::Upkeep, async move |tx| {
                pushes::check_room(tx, &target).await?;
                pushes::put(tx, &target)
            })
            .await
    }

    pub async fn pushes(&self, task_id: &str) -> Result<Vec<PushConfig>> {
        let task_id = task_id.to_owned();
        self.writer
            .read(async move |db| pushes::list(db, &task_id).await)
            .await
    }

    pub async fn delete_push(&self, task_id: &str, id: &str) -> Result<()> {
        let task_id = task_id.to_owned();
        let id = id.to_owned();
        self.writer
            .write(Purpose::Upkeep, async move |tx| {
                pushes::delete(tx, &task_id, &id).await
            })
            .await
    }

    /// What is due at `now`. It is not due again before `until`, unless it is finished first.
    pub async fn take_due_pushes(
        &self,
        now: Timestamp,
        until: Timestamp,
        limit: usize,
    ) -> Result<Vec<DuePush>> {
        if !self
            .writer
            .read(async move |db| pushes::has_due(db, now).await)
            .await?
        {
            return Ok(Vec::new());
        }
        self.writer
            .write(Purpose::Upkeep, async move |tx| {
                pushes::take_due(tx, now, until, limit).await
            })
            .await
    }

    pub async fn finish_push(&self, due: DuePush, retry_at: Option<Timestamp>) -> Result<()> {
        self.writer
            .write(Purpose::Upkeep, async move |tx| {
                pushes::finish(tx, &due, retry_at).await
            })
            .await
    }
}
