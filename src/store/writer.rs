//! Hands operations to the store's thread, and waits for their fate.

use std::{sync::Arc, thread};

use futures::{FutureExt, future::LocalBoxFuture};
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    PostgresSettings, Result, StoreError,
    engine::database::Database,
    tables::transaction::Transaction,
    worker::{Job, Purpose, Read, Worker, Write, stopped},
};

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

impl<F: AsyncFn(&Transaction) -> Result<T> + Send, T: Send> Write for (Purpose, Operation<F, T>) {
    fn purpose(&self) -> Purpose {
        self.0
    }

    fn run<'a>(&'a mut self, tx: &'a Transaction<'a>) -> LocalBoxFuture<'a, Result<()>> {
        async move {
            let (_, operation) = self;
            match operation.outcome.insert((operation.work)(tx).await) {
                Err(failure @ (StoreError::Failed(_) | StoreError::Unreadable(_))) => Err(failure.clone()),
                _ => Ok(()),
            }
        }
        .boxed_local()
    }

    fn answer(self: Box<Self>, committed: Result<()>) {
        let (_, Operation { outcome, reply, .. }) = *self;
        drop(reply.send(committed.and(outcome.unwrap_or_else(|| Err(stopped())))));
    }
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
        let reactor = postgres
            .is_some()
            .then(|| tokio::runtime::Builder::new_current_thread().enable_all().build());
        let reactor = reactor.transpose()?;
        let is_local = reactor.is_none();
        let worker = Worker::new(db, postgres, owner, id_sender);
        let thread = thread::Builder::new()
            .name("store".into())
            .spawn(move || match reactor {
                Some(reactor) => reactor.block_on(worker.run(jobs)),
                None => futures::executor::block_on(worker.run(jobs)),
            })?;
        // Only a file needs closing; a server that is away must not hold up the exit.
        Ok(Self {
            queue: Some(queue),
            id,
            thread: is_local.then_some(thread),
        })
    }

    /// Sees only what is committed.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl AsyncFn(&Database) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.submit(
            Job::Read(Box::new(Operation {
                work,
                outcome: None,
                reply,
            })),
            answer,
        )
        .await
    }

    /// Runs `work` atomically, perhaps more than once, and returns when its fate is known.
    pub async fn write<T: Send + 'static>(
        &self,
        purpose: Purpose,
        work: impl AsyncFn(&Transaction) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.submit(
            Job::Write(Box::new((
                purpose,
                Operation {
                    work,
                    outcome: None,
                    reply,
                },
            ))),
            answer,
        )
        .await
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
