//! The turns that this process is running.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::stream::{Halt, TaskStream};
use crate::a2a::{Error, ErrorKind};

type Streams = Mutex<HashMap<String, Arc<TaskStream>>>;

#[derive(Default)]
pub(super) struct RunningTurns {
    /// By their tasks' ids.
    streams: Arc<Streams>,
    tracker: TaskTracker,
    /// Fires when a drain begins that tasks outlive.
    handing_over: CancellationToken,
    /// Fires when a drain's time is up.
    out_of_time: CancellationToken,
}

/// Lists a turn as running, until it is dropped.
pub(super) struct Registration {
    streams: Arc<Streams>,
    stream: Arc<TaskStream>,
}

impl RunningTurns {
    /// Fails if the task has a turn already.
    pub fn register(&self, stream: &Arc<TaskStream>) -> Result<Registration, Error> {
        let mut streams = lock(&self.streams);
        if streams.contains_key(stream.task_id()) {
            return Err(ErrorKind::UnsupportedOperation.because("the task is working, and takes no message"));
        }
        streams.insert(stream.task_id().into(), stream.clone());
        Ok(Registration {
            streams: self.streams.clone(),
            stream: stream.clone(),
        })
    }

    pub fn get(&self, task_id: &str) -> Option<Arc<TaskStream>> {
        lock(&self.streams).get(task_id).cloned()
    }

    pub fn count(&self) -> usize {
        lock(&self.streams).len()
    }

    pub fn halt_all(&self, halt: Halt) {
        lock(&self.streams).values().for_each(|stream| stream.halt(halt));
    }

    /// A drain waits for it.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(work);
    }

    pub fn is_idle(&self) -> bool {
        self.tracker.is_empty()
    }

    pub fn is_draining(&self) -> bool {
        self.tracker.is_closed()
    }

    pub fn is_handing_over(&self) -> bool {
        self.handing_over.is_cancelled()
    }

    pub async fn handing_over(&self) {
        self.handing_over.cancelled().await;
    }

    /// Waits for the turns until `deadline` resolves, and then halts the rest.
    pub async fn drain(&self, deadline: impl Future<Output = ()>, halt: Halt) {
        self.tracker.close();
        if halt == Halt::HandOver {
            self.handing_over.cancel();
        }
        tokio::select! {
            () = self.tracker.wait() => {}
            () = deadline => {}
        }
        self.halt_all(halt);
        self.out_of_time.cancel();
    }

    /// Resolves when a drain has begun, and every turn has ended.
    pub async fn ended(&self) {
        self.tracker.wait().await;
    }

    /// `None` if a drain's time is up first.
    pub async fn unless_out_of_time<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.out_of_time.run_until_cancelled(work).await
    }
}

impl Registration {
    pub fn stream(&self) -> &Arc<TaskStream> {
        &self.stream
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.streams).remove(self.stream.task_id());
        self.stream.abandon();
    }
}

fn lock(streams: &Streams) -> MutexGuard<'_, HashMap<String, Arc<TaskStream>>> {
    streams.lock().unwrap_or_else(PoisonError::into_inner)
}
