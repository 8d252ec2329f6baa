//! The tasks that the image has been given.

use std::{collections::HashMap, sync::Arc};

use tokio::sync::{Mutex, watch};

use super::task_calls::TaskCalls;

/// By the tasks' ids.
type Seats = watch::Sender<HashMap<String, Arc<TaskCalls>>>;

#[derive(Default)]
pub struct Roster {
    seats: Seats,
    /// Held by the task that is next in line.
    next: Mutex<()>,
}

/// Keeps a task on the roster, until it is dropped.
pub struct Seat {
    seats: Seats,
    task_id: String,
}

impl Roster {
    /// Waits, in the order of arrival, until the image has fewer tasks than `limit` says.
    pub async fn join(&self, calls: &Arc<TaskCalls>, limit: impl Fn() -> Option<u64>) -> Seat {
        let _next = self.next.lock().await;
        let mut seats = self.seats.subscribe();
        let _ = seats
            .wait_for(|seats| limit().is_none_or(|limit| (seats.len() as u64) < limit))
            .await;
        let task_id = calls.task_id().to_owned();
        self.seats
            .send_modify(|seats| drop(seats.insert(task_id.clone(), calls.clone())));
        Seat {
            seats: self.seats.clone(),
            task_id,
        }
    }

    /// Has those who wait read their limit again.
    pub fn wake(&self) {
        self.seats.send_modify(|_| {});
    }

    pub(super) fn get(&self, task_id: &str) -> Option<Arc<TaskCalls>> {
        self.seats.borrow().get(task_id).cloned()
    }

    pub(super) fn only(&self) -> Option<Arc<TaskCalls>> {
        let seats = self.seats.borrow();
        seats.values().next().filter(|_| seats.len() == 1).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<TaskCalls>> {
        self.seats.borrow().values().cloned().collect()
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.seats.send_modify(|seats| drop(seats.remove(&self.task_id)));
    }
}
