//! The one thread that touches the database. Operations that arrive during a commit share the next.

use std::{fs::File, sync::mpsc, thread};

use rusqlite::Connection;
use tokio::sync::oneshot;

use crate::store::{Result, StoreError};

const BATCH_MAX: usize = 512;

/// Tells an operation's caller the result, once the commit's fate is known.
type Reply = Box<dyn FnOnce(&Result<()>) + Send>;
type Operation = Box<dyn FnOnce(&Connection) -> Reply + Send>;

pub(super) struct Writer {
    queue: Option<mpsc::Sender<Operation>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Writer {
    /// `lock` is held until the connection has closed.
    pub fn spawn(connection: Connection, lock: File) -> std::io::Result<Self> {
        let (queue, operations) = mpsc::channel::<Operation>();
        let thread = thread::Builder::new().name("sqlite".into()).spawn(move || {
            while let Ok(first) = operations.recv() {
                commit(&connection, std::iter::once(first).chain(operations.try_iter()).take(BATCH_MAX));
            }
            drop(connection);
            drop(lock);
        })?;
        Ok(Self { queue: Some(queue), thread: Some(thread) })
    }

    /// Runs `work` atomically. Reads wait for the commit too, so nobody sees what is not durable.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = oneshot::channel();
        let operation: Operation = Box::new(move |connection| {
            let result = atomically(connection, work);
            Box::new(move |committed| {
                drop(sender.send(result.and_then(|value| committed.clone().map(|()| value))))
            })
        });
        self.queue.as_ref().map(|queue| queue.send(operation));
        receiver.await.unwrap_or_else(|_| Err(StoreError::Failed("the store's thread has stopped".into())))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.queue = None;
        self.thread.take().map(thread::JoinHandle::join);
    }
}

fn commit(connection: &Connection, batch: impl Iterator<Item = Operation>) {
    let began = execute(connection, "BEGIN");
    let replies: Vec<Reply> = batch.map(|operation| operation(connection)).collect();
    let committed = began.and_then(|()| execute(connection, "COMMIT"));
    if committed.is_err() {
        let _ = execute(connection, "ROLLBACK");
    }
    replies.into_iter().for_each(|reply| reply(&committed));
}

fn atomically<T>(connection: &Connection, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
    // A full disk rolls the whole transaction back. What ran after that would commit by itself,
    // and yet be reported as failed.
    if connection.is_autocommit() {
        return Err(StoreError::Failed("the shared transaction was rolled back".into()));
    }
    execute(connection, "SAVEPOINT operation")?;
    let result = work(connection);
    if result.is_err() && execute(connection, "ROLLBACK TO operation").is_err() {
        let _ = execute(connection, "ROLLBACK");
        return result;
    }
    execute(connection, "RELEASE operation")?;
    result
}

fn execute(connection: &Connection, sql: &str) -> Result<()> {
    connection.prepare_cached(sql)?.execute([])?;
    Ok(())
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Failed(error.to_string())
    }
}
