//! Tells whoever waits that the books, or what is reported with them, may have changed.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::sync::watch;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Phase {
    #[default]
    Running,
    /// Nothing will change again.
    Stopped,
}

#[derive(Clone, Default)]
pub struct Changes {
    phase: watch::Sender<Phase>,
    is_owed: Arc<AtomicBool>,
}

impl Changes {
    pub fn announce(&self) {
        self.is_owed.store(false, Relaxed);
        self.phase.send_modify(|_| {});
    }

    /// For a change that is often undone at once, as a task's start is by its ending.
    pub fn announce_later(&self) {
        self.is_owed.store(true, Relaxed);
    }

    pub fn announce_if_owed(&self) {
        if self.is_owed.load(Relaxed) {
            self.announce();
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<Phase> {
        self.phase.subscribe()
    }

    pub fn stop(&self) {
        self.phase.send_replace(Phase::Stopped);
    }

    pub fn has_stopped(&self) -> bool {
        *self.phase.borrow() == Phase::Stopped
    }
}
