//! One turn: from a message to an ending, with every call on record before it is sent.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::{sync::oneshot, time::sleep};

use super::{
    Caller, Config, Runtime, Subscription,
    ending::{self, Verdict},
    live::{Halt, Live},
};
use crate::{
    a2a::{self, Error, Message, Task, TaskState, TaskStatus, extensions::Reason},
    accounting::{Call, Outcome},
    conversation,
    http::retry::backoff,
    model::{Attempt, Model, Request, Response, Retry},
    store::{StoreError, StoredTask},
};

const USAGE_WAIT: Duration = Duration::from_secs(1);
/// A provider that asks for a longer wait than this fails the task instead.
const RETRY_WAIT_MAX: Duration = Duration::from_secs(60);

type Accepted = oneshot::Sender<Result<Subscription, Error>>;

pub(super) async fn run(runtime: Arc<Runtime>, caller: Caller, message: Message, accepted: Accepted) {
    let is_new_conversation = message.context_id.is_empty();
    let live = Live::new(new_task(&caller, message));
    // Listed before the configuration is read, so that a suspension either finds it or is found.
    runtime.running().insert(live.started.task.id.clone(), live.clone());
    let mut turn = Turn { config: runtime.config(), runtime, live, calls: Vec::new() };
    let mut accepted = Some(accepted);
    match turn.converse(is_new_conversation, &mut accepted).await {
        Ok(verdict) => turn.end(verdict).await,
        Err(error) => reply(&mut accepted, Err(error.into())),
    }
}

/// The caller may have left, which changes nothing.
fn reply(accepted: &mut Option<Accepted>, outcome: Result<Subscription, Error>) {
    if let Some(accepted) = accepted.take() {
        let _ = accepted.send(outcome);
    }
}

fn new_task(caller: &Caller, mut message: Message) -> StoredTask {
    let new_id = || uuid::Uuid::now_v7().to_string();
    message.task_id = new_id();
    if message.context_id.is_empty() {
        message.context_id = new_id();
    }
    let task = Task {
        id: message.task_id.clone(),
        context_id: message.context_id.clone(),
        status: TaskStatus { state: TaskState::Working, message: None, timestamp: now() },
        history: vec![message],
        ..Task::default()
    };
    StoredTask { caller: caller.name().into(), task }
}

/// To the microsecond, which is what stores and most clients keep.
fn now() -> Timestamp {
    let exact = Timestamp::now();
    Timestamp::from_microsecond(exact.as_microsecond()).unwrap_or(exact)
}

struct Turn {
    runtime: Arc<Runtime>,
    config: Arc<Config>,
    live: Arc<Live>,
    calls: Vec<Call>,
}

impl Turn {
    /// An error means that the task was never stored.
    async fn converse(
        &mut self,
        is_new_conversation: bool,
        accepted: &mut Option<Accepted>,
    ) -> Result<Verdict, StoreError> {
        let (config, live) = (self.config.clone(), self.live.clone());
        let model = match usable_model(&config) {
            Ok(model) => model,
            Err(rejection) => return self.start(None, accepted).await.map(|()| rejection),
        };
        let StoredTask { caller, task } = &live.started;
        let mut messages = Vec::new();
        if !is_new_conversation {
            messages = self.runtime.store.conversation(caller, &task.context_id).await?;
        }
        messages.push(conversation::Message::User { text: a2a::text_of(&task.history[0].parts, "\n") });
        let request = Request {
            system: &config.bundle.system_message,
            messages: &messages,
            max_tokens: model.spec.max_tokens.0,
        };

        let mut retries = Retries::new(model.spec.max_retries.0);
        loop {
            let attempt = model.attempt(&request);
            let reserved_tokens = attempt.estimated_input_tokens() + request.max_tokens;
            let mut call = Call::open(self.calls.len() as u32, &model.spec.model, reserved_tokens, now());
            if self.calls.is_empty() {
                self.start(Some(call.clone()), accepted).await?;
            } else if !self.record(&call).await {
                return Ok(Verdict::interrupted());
            }

            let response = self.call(model, attempt, &mut call).await;
            self.calls.push(call.clone());
            let response = match response {
                Ok(response) => response,
                Err(halt) => return Ok(Verdict::halted(halt)),
            };
            // Text that a client has seen cannot be taken back.
            let failure = response.as_ref().err().filter(|_| !live.has_answer());
            let Some(wait) = failure.and_then(|failure| retries.wait(failure.retry)) else {
                return Ok(Verdict::of(response, &call));
            };
            if !self.record(&call).await {
                return Ok(Verdict::of(response, &call));
            }
            tokio::select! {
                halt = live.halted() => return Ok(Verdict::halted(halt)),
                () = sleep(wait) => {}
            }
        }
    }

    async fn start(&self, call: Option<Call>, accepted: &mut Option<Accepted>) -> Result<(), StoreError> {
        self.runtime.store.start(self.live.started.clone(), call).await?;
        reply(accepted, Ok(self.live.subscribe()));
        Ok(())
    }

    async fn record(&self, call: &Call) -> bool {
        let task = &self.live.started.task.id;
        let recorded = self.runtime.store.put_call(task, call.clone()).await;
        recorded.inspect_err(|error| tracing::error!(task, %error, "cannot record a call")).is_ok()
    }

    /// Makes the call and settles it, however it ends.
    async fn call(&self, model: &Model, mut attempt: Attempt<'_>, call: &mut Call) -> Result<Response, Halt> {
        let response = tokio::select! {
            biased;
            halt = self.live.halted() => Err(halt),
            response = attempt.run(|text| self.live.append(text)) => Ok(response),
        };
        match &response {
            Err(_) => attempt.await_usage(USAGE_WAIT).await,
            Ok(Err(failure)) => {
                tracing::warn!(
                    task = self.live.started.task.id,
                    error = failure.message,
                    "a model call failed"
                );
            }
            Ok(Ok(_)) => {}
        }
        call.settle(attempt.bill(), model.spec.pricing.as_ref());
        response
    }

    /// No client sees the ending before it is durable, so a failing store is waited for.
    async fn end(&mut self, verdict: Verdict) {
        let calls = std::mem::take(&mut self.calls);
        let ending =
            self.live.with_answer(|answer| verdict.end(self.live.started.clone(), answer, calls, now()));
        for failures in 0.. {
            match self.runtime.store.end(ending.clone()).await {
                Ok(()) => break,
                Err(error @ StoreError::Failed(_)) => {
                    tracing::error!(task = ending.summary.id, %error, "cannot store the ending yet");
                    sleep(backoff(failures, Duration::from_millis(100), Duration::from_secs(10))).await;
                }
                Err(error) => {
                    return tracing::error!(task = ending.summary.id, %error, "cannot store the ending");
                }
            }
        }
        ending::log(&ending);
        self.live.end(ending.stored.task);
        self.runtime.announce_change();
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.runtime.running().remove(&self.live.started.task.id);
        self.live.abandon();
    }
}

fn usable_model(config: &Config) -> Result<&Model, Verdict> {
    if config.bundle.suspend {
        return Err(Verdict::new(Outcome::Rejected, Reason::Suspended, "the agent is suspended"));
    }
    config.model.as_deref().ok_or_else(|| {
        let message = "the agent cannot use its model yet; its Ready condition says why";
        Verdict::new(Outcome::Rejected, Reason::NotConfigured, message)
    })
}

struct Retries {
    allowed: u64,
    used: u32,
    was_reworded: bool,
}

impl Retries {
    fn new(allowed: u64) -> Self {
        Self { allowed, used: 0, was_reworded: false }
    }

    /// How long to wait before the next attempt, if there is to be one.
    fn wait(&mut self, retry: Retry) -> Option<Duration> {
        let wait = match retry {
            Retry::Never => return None,
            Retry::Reworded => {
                return (!std::mem::replace(&mut self.was_reworded, true)).then_some(Duration::ZERO);
            }
            Retry::After(wait) => wait,
            Retry::WithBackoff => backoff(self.used, Duration::from_millis(500), Duration::from_secs(8)),
        };
        self.used += 1;
        (u64::from(self.used) <= self.allowed && wait <= RETRY_WAIT_MAX).then_some(wait)
    }
}
