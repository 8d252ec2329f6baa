//! The one thread that touches the database. Operations that arrive during a commit share the next,
//! and on PostgreSQL their statements are pipelined.

use std::{
    cell::Cell,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{
    future::{LocalBoxFuture, join_all, try_join_all},
    join, try_join,
};
use jiff::Timestamp;
use tokio::sync::{mpsc, watch};

use super::{
    PostgresSettings, Result, StoreError,
    engine::database::{Database, Lock},
    failed, opening,
    tables::{
        replicas,
        transaction::{Replica, Transaction},
    },
};

const BATCH_MAX: usize = 512;
const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);

pub(super) trait Read: Send {
    fn answer(self: Box<Self>, db: Result<&Database>) -> LocalBoxFuture<'_, ()>;
}

/// What a write is for, which decides its lock and its claim on a full disk's reserve.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    NewTask,
    Step,
    Ending,
    /// It reads the books, or changes tasks that are not the replica's own.
    Upkeep,
}

impl Purpose {
    /// How much of the reserve it must leave.
    fn kept_percent(self) -> u64 {
        match self {
            Self::NewTask => 100,
            Self::Step => 50,
            Self::Ending | Self::Upkeep => 0,
        }
    }
}

pub(super) trait Write: Send {
    fn purpose(&self) -> Purpose;

    fn run<'a>(&'a mut self, tx: &'a Transaction<'a>) -> LocalBoxFuture<'a, Result<()>>;
    fn answer(self: Box<Self>, committed: Result<()>);
}

pub(super) enum Job {
    Read(Box<dyn Read>),
    Write(Box<dyn Write>),
}

pub(super) fn stopped() -> StoreError {
    failed("the store's thread has stopped")
}

pub(super) struct Worker {
    db: Option<Database>,
    postgres: Option<PostgresSettings>,
    owner: Arc<str>,
    id: watch::Sender<Arc<str>>,
    connected_at: Instant,
    last_failure: Option<(Instant, StoreError)>,
    needs_opening: bool,
    has_left: Cell<bool>,
    opened_at: Option<Timestamp>,
    /// The number of the latest attempt to commit.
    commits: u64,
    /// The operations of a commit whose connection broke before it was confirmed.
    in_doubt: Option<Vec<Box<dyn Write>>>,
}

impl Worker {
    pub fn new(
        db: Option<Database>,
        postgres: Option<PostgresSettings>,
        owner: Arc<str>,
        id: watch::Sender<Arc<str>>,
    ) -> Self {
        Self {
            db,
            postgres,
            owner,
            id,
            connected_at: Instant::now(),
            last_failure: None,
            needs_opening: true,
            has_left: Cell::new(false),
            opened_at: None,
            commits: 0,
            in_doubt: None,
        }
    }

    pub async fn run(mut self, mut jobs: mpsc::UnboundedReceiver<Job>) {
        let mut batch = Vec::new();
        loop {
            let next = jobs.recv_many(&mut batch, BATCH_MAX);
            let count = match self.in_doubt {
                Some(_) => tokio::time::timeout(RECONNECT_INTERVAL, next).await.ok(),
                None => Some(next.await),
            };
            if count == Some(0) {
                return;
            }
            let mut reads = Vec::new();
            let mut writes = Vec::new();
            for job in batch.drain(..) {
                match job {
                    Job::Read(read) => reads.push(read),
                    Job::Write(write) => writes.push(write),
                }
            }
            let connected = self.connect().await;
            if connected.is_ok() && self.needs_opening {
                // A store on a full disk must still be readable.
                while self.transact(&mut []).await.is_err() && self.make_room(Purpose::Upkeep) {}
            }
            if !reads.is_empty() {
                self.read(reads, connected.clone()).await;
            }
            match connected {
                Ok(()) if writes.is_empty() => {}
                Ok(()) => self.write(writes).await,
                Err(error) => writes
                    .into_iter()
                    .for_each(|write| write.answer(Err(error.clone()))),
            }
        }
    }

    fn db(&self) -> Result<&Database> {
        self.db.as_ref().ok_or_else(stopped)
    }

    fn is_broken(&self) -> bool {
        matches!(&self.db, Some(Database::Postgres(db)) if db.is_broken())
    }

    async fn connect(&mut self) -> Result<()> {
        let Some(settings) = self
            .postgres
            .as_ref()
            .filter(|_| self.db.is_none() || self.is_broken())
        else {
            return Ok(());
        };
        self.db = None;
        if let Some((_, error)) = self
            .last_failure
            .as_ref()
            .filter(|(at, _)| at.elapsed() < RECONNECT_INTERVAL)
        {
            return Err(error.clone());
        }
        let connect = async {
            let db = settings.connect().await?;
            let landed = match self.in_doubt {
                Some(_) => replicas::last_commit(&db, &self.owner).await? == Some(self.commits),
                None => false,
            };
            Ok::<_, StoreError>((db, landed))
        };
        let (db, landed) = connect
            .await
            .inspect_err(|error| self.last_failure = Some((Instant::now(), error.clone())))?;
        let fate = landed
            .then_some(())
            .ok_or_else(|| failed("the connection to the database broke"));
        self.in_doubt
            .take()
            .into_iter()
            .flatten()
            .for_each(|write| write.answer(fate.clone()));
        self.db = Some(db);
        self.connected_at = Instant::now();
        self.needs_opening = true;
        Ok(())
    }

    async fn read(&self, reads: Vec<Box<dyn Read>>, connected: Result<()>) {
        let db = connected.and(self.db());
        let answers = join_all(reads.into_iter().map(|read| read.answer(db.clone())));
        match &db {
            // It is the transaction that names the schema, so if it fails the reads do too.
            Ok(db) if db.is_shared() => {
                let _ = join!(db.begin_read(), answers);
                db.roll_back().await;
            }
            _ => drop(answers.await),
        }
    }

    /// Whether a write that has failed is worth another try, as some of the disk's reserve was given up for it.
    fn make_room(&self, purpose: Purpose) -> bool {
        matches!(&self.db, Some(Database::Sqlite(db)) if db.make_room(purpose.kept_percent()))
    }

    async fn write(&mut self, writes: Vec<Box<dyn Write>>) {
        let mut batches = vec![writes];
        while let Some(mut batch) = batches.pop() {
            match self.transact(&mut batch).await {
                Err(Lapse {
                    is_in_doubt: true, ..
                }) => self.in_doubt = Some(batch),
                // One operation must not take the others down with it.
                Err(_) if batch.len() > 1 && !self.is_broken() => {
                    let second_half = batch.split_off(batch.len() / 2);
                    batches.extend([second_half, batch]);
                }
                Err(_) if self.make_room(batch[0].purpose()) => batches.push(batch),
                fate => batch
                    .into_iter()
                    .for_each(|write| write.answer(fate.clone().map_err(|it| it.error))),
            }
        }
    }

    async fn transact(&mut self, writes: &mut [Box<dyn Write>]) -> std::result::Result<(), Lapse> {
        let is_shared = self.postgres.is_some();
        if is_shared && self.needs_opening {
            // What a backup had not posted was spent before the opening.
            self.attempt(&mut [], Lock::Exclusive, Opens::No).await?;
        } else if is_shared && writes.iter().all(|write| write.purpose() != Purpose::Upkeep) {
            match self.attempt(writes, Lock::Shared, Opens::No).await {
                Err(Lapse {
                    is_in_doubt: false, ..
                }) if !self.is_broken() => {}
                fate => return fate,
            }
        }
        let opens = if self.needs_opening { Opens::Yes } else { Opens::No };
        self.attempt(writes, Lock::Exclusive, opens).await
    }

    async fn attempt(
        &mut self,
        writes: &mut [Box<dyn Write>],
        lock: Lock,
        opens: Opens,
    ) -> std::result::Result<(), Lapse> {
        let sure = |error| Lapse {
            error,
            is_in_doubt: false,
        };
        if self.is_broken() {
            return Err(sure(failed("the connection to the database broke")));
        }
        self.commits += 1;
        let db = self.db().map_err(sure)?;
        let outcome = match self.prepare(db, writes, lock, opens).await {
            Ok(opened_at) => db.commit().await.map(|()| opened_at).map_err(|error| Lapse {
                error,
                is_in_doubt: self.is_broken() && !writes.is_empty(),
            }),
            Err(error) => Err(sure(error)),
        };
        if outcome.is_err() {
            db.roll_back().await;
        }
        if let Some(opened_at) = outcome? {
            self.opened_at = Some(opened_at);
            self.needs_opening = false;
        }
        Ok(())
    }

    /// All of a transaction but its commit. With the exclusive lock on a store that is open, it returns the time of the
    /// latest opening.
    async fn prepare(
        &self,
        db: &Database,
        writes: &mut [Box<dyn Write>],
        lock: Lock,
        opens: Opens,
    ) -> Result<Option<Timestamp>> {
        let replica = Replica {
            owner: &self.owner,
            connected_for: self.connected_at.elapsed(),
            commits: self.commits,
            has_left: &self.has_left,
        };
        let tx = Transaction::new(db, replica, lock);
        let identify = async {
            let id = tx.store_id().await?;
            if **self.id.borrow() != id {
                self.id.send_replace(id.into());
            }
            Ok(())
        };
        let work = async {
            let opened_at = match opens {
                Opens::Yes => Some(opening::note(&tx, self.opened_at).await?),
                Opens::No => None,
            };
            try_join_all(writes.iter_mut().map(|write| write.run(&tx))).await?;
            Ok(opened_at)
        };
        let ((), (), mut opened_at) = try_join!(db.begin_write(lock), identify, work)?;
        if lock == Lock::Exclusive && !self.needs_opening {
            opened_at = Some(tx.books().await?.opened_at()?);
        }
        tx.close().await.map(|()| opened_at)
    }
}

/// Whether a transaction notes an opening of the store.
#[derive(Clone, Copy)]
enum Opens {
    Yes,
    No,
}

#[derive(Clone)]
struct Lapse {
    error: StoreError,
    is_in_doubt: bool,
}
