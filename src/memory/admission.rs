//! Who may use how much of the memory limit. New work is refused when memory is short. Work that was
//! admitted waits for room instead, and one waiter at a time may overdraw, so that something always ends.

use std::{
    pin::pin,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::{Mutex, MutexGuard},
    time::{Instant, sleep},
};

/// The allocator does not announce what it frees.
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// When every guard has waited this long, none is going to free anything.
const DEADLOCK_WAIT: Duration = Duration::from_secs(1);

/// A task that waits for a reply counts as active, so replies that wait for each other are not found that way.
const TRANSFER_PATIENCE: Duration = Duration::from_secs(30);

/// What an overdraft may fill when all else waits, and so nothing needs the room above its tier.
const LAST_RESORT_PERCENT: usize = 80;

/// What is refused when memory is short. Its value is the percentage of the limit that it may fill.
#[derive(Clone, Copy)]
pub enum Need {
    NewWork = 45,
    Reading = 55,
    Connection = 80,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("it needs more memory than the agent's limit leaves; raise spec.deployment.resources.limits.memory")]
pub struct NoRoom;

pub struct Admission {
    allocated: fn() -> usize,
    limit: AtomicUsize,
    /// What guards have been promised, and the part of it whose guards are waiting for more.
    promised: AtomicUsize,
    parked: AtomicUsize,
    /// How many guards are not waiting.
    active: AtomicUsize,
    is_pressed: AtomicBool,
    tasks: Tier,
    transfers: Tier,
}

/// A kind of work that waits, with the percentages of the limit that it may fill.
struct Tier {
    shared_percent: usize,
    overdrawn_percent: usize,
    /// How long the overdraft's holder waits, though others are active.
    patience: Duration,
    /// Held by the waiter that is first, which alone polls.
    queue: Mutex<()>,
    overdraft: Mutex<()>,
}

impl Tier {
    const fn new(shared_percent: usize, overdrawn_percent: usize, patience: Duration) -> Self {
        Self {
            shared_percent,
            overdrawn_percent,
            patience,
            queue: Mutex::const_new(()),
            overdraft: Mutex::const_new(()),
        }
    }
}

impl Admission {
    pub const fn new(allocated: fn() -> usize) -> Self {
        Self {
            allocated,
            limit: AtomicUsize::new(usize::MAX),
            promised: AtomicUsize::new(0),
            parked: AtomicUsize::new(0),
            active: AtomicUsize::new(0),
            is_pressed: AtomicBool::new(false),
            tasks: Tier::new(55, 65, Duration::MAX),
            transfers: Tier::new(65, 90, TRANSFER_PATIENCE),
        }
    }

    pub fn set_limit(&self, bytes: u64) {
        self.limit.store(bytes.try_into().unwrap_or(usize::MAX), Relaxed);
    }

    pub fn has_room(&self, need: Need, bytes: usize) -> bool {
        self.could_fit(need, bytes.saturating_add(self.in_use()))
    }

    /// Whether there would be room if nothing else ran.
    pub fn could_fit(&self, need: Need, bytes: usize) -> bool {
        bytes <= self.share(need as usize)
    }

    /// The most that one task's messages may take, so that it can still be sent and read back.
    pub fn task_bytes_max(&self) -> usize {
        self.share(25)
    }

    /// For a running task, with `bytes` promised at once: admitting it is the caller's decision.
    pub fn task(&'static self, bytes: usize) -> MemoryGuard {
        MemoryGuard::new(self, &self.tasks, bytes)
    }

    /// For one reply that is being read or sent. Tasks cannot use up its room.
    pub fn transfer(&'static self) -> MemoryGuard {
        MemoryGuard::new(self, &self.transfers, 0)
    }

    fn share(&self, percent: usize) -> usize {
        self.limit.load(Relaxed) / 100 * percent
    }

    fn in_use(&self) -> usize {
        let allocated = (self.allocated)();
        let was_pressed = self.is_pressed.load(Relaxed);
        let is_pressed = allocated > self.share(if was_pressed { 6 } else { 12 });
        if is_pressed != was_pressed {
            self.is_pressed.store(is_pressed, Relaxed);
            super::purge_at_once(is_pressed);
        }
        allocated + self.promised.load(Relaxed)
    }
}

/// Room that is kept for what its holder has yet to allocate.
pub struct MemoryGuard {
    admission: &'static Admission,
    tier: &'static Tier,
    promised: usize,
    overdraft: Option<MutexGuard<'static, ()>>,
}

impl MemoryGuard {
    fn new(admission: &'static Admission, tier: &'static Tier, promised: usize) -> Self {
        admission.active.fetch_add(1, Relaxed);
        admission.promised.fetch_add(promised, Relaxed);
        Self {
            admission,
            tier,
            promised,
            overdraft: None,
        }
    }

    /// Waits until `bytes` in all are promised. It fails only if waiting cannot help. Safe to cancel.
    pub async fn hold(&mut self, bytes: usize) -> Result<(), NoRoom> {
        let more = bytes.saturating_sub(self.promised);
        if more > 0 && self.fits_shared(more) {
            self.overdraft = None;
        } else if more > 0 {
            if bytes > self.admission.share(self.tier.overdrawn_percent) {
                return Err(NoRoom);
            }
            Box::pin(self.wait_for(more)).await?;
        }
        self.promise(bytes);
        Ok(())
    }

    /// Gives back what is promised beyond `bytes`.
    pub fn lower_to(&mut self, bytes: usize) {
        self.promise(bytes.min(self.promised));
    }

    /// For a holder that allocates nothing more, and is about to free what it has.
    pub fn finish(&mut self) {
        self.promise(0);
        self.overdraft = None;
    }

    /// For a holder that waits for something else, and frees nothing meanwhile.
    pub fn park(&mut self) -> impl Drop + use<> {
        self.finish();
        Parked::new(self.admission, 0)
    }

    /// Keeps this much from others, whether or not there is room.
    pub fn promise(&mut self, bytes: usize) {
        self.admission.promised.fetch_add(bytes, Relaxed);
        self.admission
            .promised
            .fetch_sub(std::mem::replace(&mut self.promised, bytes), Relaxed);
    }

    fn fits_shared(&self, more: usize) -> bool {
        self.admission.in_use().saturating_add(more) <= self.admission.share(self.tier.shared_percent)
    }

    /// What the other waiters were promised lies unused until they go on.
    fn fits_overdrawn(&self, more: usize) -> bool {
        let unused = self.admission.parked.load(Relaxed) - self.promised;
        let percent = match self.admission.active.load(Relaxed) {
            0 => self.tier.overdrawn_percent.max(LAST_RESORT_PERCENT),
            _ => self.tier.overdrawn_percent,
        };
        self.admission.in_use().saturating_sub(unused) + more <= self.admission.share(percent)
    }

    async fn wait_for(&mut self, more: usize) -> Result<(), NoRoom> {
        let _parked = Parked::new(self.admission, self.promised);
        if self.overdraft.is_none() {
            let _first = self.tier.queue.lock().await;
            let mut overdraft = pin!(self.tier.overdraft.lock());
            while self.overdraft.is_none() {
                if self.fits_shared(more) {
                    return Ok(());
                }
                tokio::select! {
                    guard = &mut overdraft => self.overdraft = Some(guard),
                    () = sleep(POLL_INTERVAL) => {}
                }
            }
        }
        let first_since = Instant::now();
        let mut last_hope = first_since;
        while !self.fits_overdrawn(more) {
            if first_since.elapsed() > self.tier.patience {
                return Err(NoRoom);
            }
            if self.admission.active.load(Relaxed) > 0 {
                last_hope = Instant::now();
            } else if last_hope.elapsed() > DEADLOCK_WAIT {
                return Err(NoRoom);
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}

impl Drop for MemoryGuard {
    fn drop(&mut self) {
        self.promise(0);
        self.admission.active.fetch_sub(1, Relaxed);
    }
}

/// Counts a guard as waiting.
struct Parked(&'static Admission, usize);

impl Parked {
    fn new(admission: &'static Admission, promised: usize) -> Self {
        admission.active.fetch_sub(1, Relaxed);
        admission.parked.fetch_add(promised, Relaxed);
        Self(admission, promised)
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        self.0.active.fetch_add(1, Relaxed);
        self.0.parked.fetch_sub(self.1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn tasks_that_want_many_times_the_limit_all_end_and_one_that_cannot_fit_is_told() {
        static ALLOCATED: AtomicUsize = AtomicUsize::new(0);
        static MEMORY: Admission = Admission::new(|| ALLOCATED.load(Relaxed));
        MEMORY.set_limit(100_000);
        let task = async |rounds: usize| {
            let mut guard = MEMORY.task(0);
            for _ in 0..rounds {
                guard.hold(400).await?;
                sleep(Duration::from_millis(7)).await;
                assert!(ALLOCATED.fetch_add(400, Relaxed) + 400 <= 80_000);
                guard.lower_to(0);
            }
            ALLOCATED.fetch_sub(400 * rounds, Relaxed);
            Ok::<_, NoRoom>(())
        };
        assert!(
            join_all((0..100).map(|_| task(20)))
                .await
                .iter()
                .all(Result::is_ok)
        );
        assert!(task(250).await.is_err());
    }
}
