//! Keeps one namespace from taking the provider's whole quota, or the pod's whole memory.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::time::Instant;

use super::{Refusal, RefusalKind};
use crate::api::NamespaceLimits;

/// Of the requests and replies that a namespace has in memory at once.
const NAMESPACE_BYTES_MAX: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Fairness(Mutex<HashMap<String, Load>>);

/// One namespace's.
struct Load {
    calls: u64,
    bytes: usize,
    /// What it has used of its rates. Each drains at its limit.
    recent_calls: f64,
    recent_tokens: f64,
    drained_at: Instant,
    /// Held while one of its requests has a thread.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// A namespace's call, until it is dropped.
pub(super) struct Slot {
    fairness: Arc<Fairness>,
    namespace: String,
    bytes: usize,
    tokens: u64,
}

impl Fairness {
    pub fn admit(self: &Arc<Self>, namespace: &str, limits: NamespaceLimits) -> Result<Slot, Refusal> {
        let over = |field: &str, limit: u64| {
            RefusalKind::Throttled.because(format!(
                "namespace {namespace} is at the shared model's perNamespace.{field} of {limit}; try again"
            ))
        };
        self.with(namespace, |load| {
            let minutes = std::mem::replace(&mut load.drained_at, Instant::now())
                .elapsed()
                .as_secs_f64()
                / 60.0;
            let calls_per_minute = limits.calls_per_minute();
            let tokens_per_minute = limits.tokens_per_minute.map_or(u64::MAX, |tokens| tokens.0);
            for (field, recent, limit) in [
                ("callsPerMinute", &mut load.recent_calls, calls_per_minute),
                ("tokensPerMinute", &mut load.recent_tokens, tokens_per_minute),
            ]
            .map(|(field, recent, limit)| {
                *recent = (*recent - minutes * limit as f64).max(0.0);
                (field, *recent, limit)
            }) {
                let excess = recent + 1.0 - limit as f64;
                if excess > 0.0 {
                    return Err(over(field, limit)
                        .for_at_least(Duration::from_secs_f64(60.0 * excess / limit as f64)));
                }
            }
            if load.calls >= limits.concurrent_calls() {
                return Err(over("concurrentCalls", limits.concurrent_calls()));
            }
            load.calls += 1;
            load.recent_calls += 1.0;
            Ok(())
        })?;
        Ok(Slot {
            fairness: self.clone(),
            namespace: namespace.into(),
            bytes: 0,
            tokens: 0,
        })
    }

    pub fn forget_idle(&self) {
        let mut loads = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        loads.retain(|_, load| load.calls > 0 || load.drained_at.elapsed() < Duration::from_hours(1));
    }

    fn with<T>(&self, namespace: &str, change: impl FnOnce(&mut Load) -> T) -> T {
        let mut loads = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        change(loads.entry(namespace.into()).or_insert_with(|| Load {
            calls: 0,
            bytes: 0,
            recent_calls: 0.0,
            recent_tokens: 0.0,
            drained_at: Instant::now(),
            turn: Arc::default(),
        }))
    }
}

impl Slot {
    /// Says how much of its request or reply the call has in memory now. Less than before is never refused.
    pub fn hold_bytes(&mut self, bytes: usize) -> Result<(), Refusal> {
        let before = std::mem::replace(&mut self.bytes, bytes);
        let total = self.fairness.with(&self.namespace, |load| {
            load.bytes = load.bytes + bytes - before;
            load.bytes
        });
        if bytes > before && total > NAMESPACE_BYTES_MAX {
            return Err(RefusalKind::Throttled.because(format!(
                "namespace {} has {} MiB of requests and replies under way; try again",
                self.namespace,
                NAMESPACE_BYTES_MAX >> 20
            )));
        }
        Ok(())
    }

    /// Runs long work beside the thread that serves everyone, one piece of the namespace's at a time.
    pub async fn aside<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let _turn = self
            .fairness
            .with(&self.namespace, |load| load.turn.clone())
            .lock_owned()
            .await;
        tokio::task::spawn_blocking(work)
            .await
            .expect("the work does not panic")
    }

    /// Says what the call uses of the rate of tokens: first by a guess, and then by its charge.
    pub fn count_tokens(&mut self, tokens: u64) {
        let before = std::mem::replace(&mut self.tokens, tokens);
        self.fairness.with(&self.namespace, |load| {
            load.recent_tokens += tokens as f64 - before as f64
        });
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.fairness.with(&self.namespace, |load| {
            load.calls -= 1;
            load.bytes -= self.bytes;
        });
    }
}

#[tokio::test(start_paused = true)]
async fn each_limit_binds_one_namespace_and_lifts_with_time() {
    let fairness = Arc::new(Fairness::default());
    let limits = serde_json::json!({"concurrentCalls": 2, "callsPerMinute": 4, "tokensPerMinute": 600});
    let limits: NamespaceLimits = serde_json::from_value(limits).unwrap();
    let admit = |namespace| {
        fairness
            .admit(namespace, limits)
            .map_err(|refusal| refusal.message)
    };
    let refused_by = |field: &str| admit("a").err().is_some_and(|message| message.contains(field));

    let mut running = [admit("a").unwrap(), admit("a").unwrap()];
    assert!(refused_by("concurrentCalls") && admit("b").is_ok());
    running[0].hold_bytes(NAMESPACE_BYTES_MAX).unwrap();
    assert!(running[1].hold_bytes(1).is_err() && admit("b").unwrap().hold_bytes(1).is_ok());
    drop(running);
    assert!(admit("a").is_ok() && admit("a").is_ok() && refused_by("callsPerMinute"));

    tokio::time::advance(Duration::from_secs(60)).await;
    admit("a").unwrap().count_tokens(900);
    tokio::time::advance(Duration::from_secs(29)).await;
    assert!(refused_by("tokensPerMinute"));
    tokio::time::advance(Duration::from_secs(2)).await;
    assert!(admit("a").is_ok());
}
