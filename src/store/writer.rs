//! The one thread that touches the database. Operations that arrive during a commit share the next,
//! and on PostgreSQL their statements are pipelined.

use std::{
    cell::{RefCell, RefMut},
    ops::Deref,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use futures::{
    FutureExt,
    future::{LocalBoxFuture, join_all, try_join, try_join_all},
};
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    Result, StoreError, books::Books, database::Database, failed, opening, postgres::PostgresSettings,
    replicas,
};

const BATCH_MAX: usize = 512;
const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);

/// An operation makes its checks before it writes. So only `StoreError::Failed` leaves work half
/// done, and that rolls the transaction back.
pub(super) struct Transaction<'a> {
    db: &'a Database,
    books: RefCell<Books>,
    pub owner: &'a str,
    pub now: Timestamp,
    pub connected_for: Duration,
}

impl Transaction<'_> {
    pub fn books(&self) -> RefMut<'_, Books> {
        self.books.borrow_mut()
    }
}

impl Deref for Transaction<'_> {
    type Target = Database;

    fn deref(&self) -> &Database {
        self.db
    }
}

trait Read: Send {
    fn answer(self: Box<Self>, db: Result<&Database>) -> LocalBoxFuture<'_, ()>;
}

trait Write: Send {
    fn run<'a>(&'a mut self, tx: &'a Transaction<'a>) -> LocalBoxFuture<'a, Result<()>>;
    fn answer(self: Box<Self>, committed: Result<()>);
}

struct Operation<F, T> {
    work: F,
    outcome: Option<Result<T>>,
    reply: oneshot::Sender<Result<T>>,
}

impl<F: AsyncFn(&Database) -> Result<T> + Send + 'static, T: Send + 'static> Read for Operation<F, T> {
    fn answer(self: Box<Self>, db: Result<&Database>) -> LocalBoxFuture<'_, ()> {
        async move { drop(self.reply.send(async { (self.work)(db?).await }.await)) }.boxed_local()
    }
}

impl<F: AsyncFn(&Transaction) -> Result<T> + Send, T: Send> Write for Operation<F, T> {
    fn run<'a>(&'a mut self, tx: &'a Transaction<'a>) -> LocalBoxFuture<'a, Result<()>> {
        async move {
            match self.outcome.insert((self.work)(tx).await) {
                Err(failure @ StoreError::Failed(_)) => Err(failure.clone()),
                _ => Ok(()),
            }
        }
        .boxed_local()
    }

    fn answer(self: Box<Self>, committed: Result<()>) {
        drop(self.reply.send(committed.and(self.outcome.unwrap_or_else(|| Err(stopped())))));
    }
}

enum Job {
    Read(Box<dyn Read>),
    Write(Box<dyn Write>),
}

pub(super) enum Source {
    Open(Box<Database>),
    Postgres(PostgresSettings),
}

pub(super) struct Writer {
    queue: Option<mpsc::UnboundedSender<Job>>,
    /// Empty until the store has been opened.
    pub id: watch::Receiver<Arc<str>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Writer {
    pub fn spawn(source: Source, owner: Arc<str>) -> std::io::Result<Self> {
        let ((queue, jobs), (id_sender, id)) = (mpsc::unbounded_channel(), watch::channel("".into()));
        let (db, postgres) = match source {
            Source::Open(db) => (Some(*db), None),
            Source::Postgres(settings) => (None, Some(settings)),
        };
        let reactor =
            postgres.is_some().then(|| tokio::runtime::Builder::new_current_thread().enable_all().build());
        let reactor = reactor.transpose()?;
        let is_local = reactor.is_none();
        let worker = Worker {
            db,
            postgres,
            owner,
            id: id_sender,
            connected_at: Instant::now(),
            last_failure: None,
            needs_opening: true,
            opened_at: None,
            commits: 0,
            in_doubt: None,
        };
        let thread = thread::Builder::new().name("store".into()).spawn(move || match reactor {
            Some(reactor) => reactor.block_on(worker.run(jobs)),
            None => futures::executor::block_on(worker.run(jobs)),
        })?;
        // Only a file needs closing; a server that is away must not hold up the exit.
        Ok(Self { queue: Some(queue), id, thread: is_local.then_some(thread) })
    }

    /// Sees only what is committed.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl AsyncFn(&Database) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.submit(Job::Read(Box::new(Operation { work, outcome: None, reply })), answer).await
    }

    /// Runs `work` atomically, perhaps more than once, and returns when its fate is known.
    pub async fn write<T: Send + 'static>(
        &self,
        work: impl AsyncFn(&Transaction) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.submit(Job::Write(Box::new(Operation { work, outcome: None, reply })), answer).await
    }

    async fn submit<T>(&self, job: Job, answer: oneshot::Receiver<Result<T>>) -> Result<T> {
        self.queue.as_ref().map(|queue| queue.send(job));
        answer.await.unwrap_or_else(|_| Err(stopped()))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.queue = None;
        self.thread.take().map(thread::JoinHandle::join);
    }
}

fn stopped() -> StoreError {
    failed("the store's thread has stopped")
}

struct Worker {
    db: Option<Database>,
    postgres: Option<PostgresSettings>,
    owner: Arc<str>,
    id: watch::Sender<Arc<str>>,
    connected_at: Instant,
    last_failure: Option<(Instant, StoreError)>,
    needs_opening: bool,
    opened_at: Option<Timestamp>,
    /// The number of the latest attempt to commit.
    commits: u64,
    /// The operations of a commit whose connection broke before it was confirmed.
    in_doubt: Option<Vec<Box<dyn Write>>>,
}

impl Worker {
    async fn run(mut self, mut jobs: mpsc::UnboundedReceiver<Job>) {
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
            let (mut reads, mut writes) = (Vec::new(), Vec::new());
            for job in batch.drain(..) {
                match job {
                    Job::Read(read) => reads.push(read),
                    Job::Write(write) => writes.push(write),
                }
            }
            let connected = self.connect().await;
            if connected.is_ok() && self.needs_opening {
                // A store on a full disk must still be readable.
                let _ = self.transact(&mut []).await;
            }
            if !reads.is_empty() {
                self.read(reads, connected.clone()).await;
            }
            match connected {
                Ok(()) if writes.is_empty() => {}
                Ok(()) => self.write(writes).await,
                Err(error) => writes.into_iter().for_each(|write| write.answer(Err(error.clone()))),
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
        let Some(settings) = self.postgres.as_ref().filter(|_| self.db.is_none() || self.is_broken()) else {
            return Ok(());
        };
        self.db = None;
        if let Some((_, error)) =
            self.last_failure.as_ref().filter(|(at, _)| at.elapsed() < RECONNECT_INTERVAL)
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
        let (db, landed) =
            connect.await.inspect_err(|error| self.last_failure = Some((Instant::now(), error.clone())))?;
        let fate = landed.then_some(()).ok_or_else(|| failed("the connection to the database broke"));
        self.in_doubt.take().into_iter().flatten().for_each(|write| write.answer(fate.clone()));
        (self.db, self.connected_at, self.needs_opening) = (Some(db), Instant::now(), true);
        Ok(())
    }

    async fn read(&self, reads: Vec<Box<dyn Read>>, connected: Result<()>) {
        let begin = async {
            let db = connected.and(self.db())?;
            // On PostgreSQL it is the transaction that names the schema.
            if db.is_shared() {
                db.begin().await?;
            }
            Ok(db)
        };
        let db = begin.await;
        join_all(reads.into_iter().map(|read| read.answer(db.clone()))).await;
        if let Some(db) = db.ok().filter(|db| db.is_shared()) {
            db.roll_back().await;
        }
    }

    async fn write(&mut self, writes: Vec<Box<dyn Write>>) {
        let mut batches = vec![writes];
        while let Some(mut batch) = batches.pop() {
            match self.transact(&mut batch).await {
                Err(Lapse { is_in_doubt: true, .. }) => self.in_doubt = Some(batch),
                // One operation must not take the others down with it.
                Err(_) if batch.len() > 1 && !self.is_broken() => {
                    let second_half = batch.split_off(batch.len() / 2);
                    batches.extend([second_half, batch]);
                }
                fate => batch.into_iter().for_each(|write| write.answer(fate.clone().map_err(|it| it.error))),
            }
        }
    }

    async fn transact(&mut self, writes: &mut [Box<dyn Write>]) -> std::result::Result<(), Lapse> {
        let sure = |error| Lapse { error, is_in_doubt: false };
        if self.is_broken() {
            return Err(sure(failed("the connection to the database broke")));
        }
        self.commits += 1;
        let db = self.db().map_err(sure)?;
        let outcome = match self.prepare(db, writes).await {
            Ok(opened_at) => db
                .commit()
                .await
                .map(|()| opened_at)
                .map_err(|error| Lapse { error, is_in_doubt: self.is_broken() && !writes.is_empty() }),
            Err(error) => Err(sure(error)),
        };
        if outcome.is_err() {
            db.roll_back().await;
        }
        (self.opened_at, self.needs_opening) = (Some(outcome?), false);
        Ok(())
    }

    /// All of a transaction but its commit. Returns the time of the store's latest opening.
    async fn prepare(&self, db: &Database, writes: &mut [Box<dyn Write>]) -> Result<Timestamp> {
        db.begin().await?;
        let books = Books::lock(db).await?;
        let (id, mut opened_at) = (books.id()?, books.opened_at()?);
        if **self.id.borrow() != *id {
            self.id.send_replace(id.into());
        }
        let (now, connected_for) = (db.now().await?, self.connected_at.elapsed());
        let tx = Transaction { db, books: RefCell::new(books), owner: &self.owner, now, connected_for };
        if self.needs_opening {
            opened_at = opening::note(&tx, self.opened_at).await?;
        }
        try_join_all(writes.iter_mut().map(|write| write.run(&tx))).await?;
        let renew = replicas::renew_lease(db, &self.owner, now, self.commits);
        try_join(tx.books.into_inner().write(db, now), renew).await?;
        Ok(opened_at)
    }
}

#[derive(Clone)]
struct Lapse {
    error: StoreError,
    is_in_doubt: bool,
}
