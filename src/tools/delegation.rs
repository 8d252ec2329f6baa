//! One message to another agent, followed to its ending. It is sent twice only to an agent that takes it once.
//! Otherwise a broken connection is taken up again by the task's id, or by finding the task in its conversation.

use std::{pin::pin, sync::Arc, time::Duration};

use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Agent,
    a2a_client::{self, CallError, EventStream},
    brief,
};
use crate::{
    a2a::{Artifact, ArtifactUpdate, Event, Message, Part, SendRequest, Task, TaskState, TaskStatus},
    http::retry::backoff,
};

/// How long an agent may be out of reach, as when its pod is replaced.
const ABSENCE_MAX: Duration = Duration::from_secs(45);
/// How long a canceled child's bill is waited for.
pub const BILL_WAIT: Duration = Duration::from_secs(3);
/// How long a message that may be on its way is looked for.
const ARRIVAL_WAIT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Text past this is dropped, as it is far more than a model is given.
const ANSWER_BYTES_MAX: usize = 8 << 20;

pub enum Delivery {
    Ended(Box<Task>),
    /// The agent did nothing with the message, and spent nothing on it.
    NotTaken(String),
    /// What became of the task is unknown.
    Lost(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Sent {
    No,
    Perhaps,
}

pub struct Delegation {
    pub agent: Arc<Agent>,
    pub context_id: String,
    /// The message that started the task.
    pub message_id: String,
    /// The status of the pause that is being answered, if one is.
    pub pause: Option<TaskStatus>,
    /// Set as soon as it is known.
    pub task_id: watch::Sender<Option<String>>,
}

impl Delegation {
    /// Once `stop` fires, the task is canceled and its bill awaited briefly.
    pub async fn run(&self, request: SendRequest, stop: &CancellationToken) -> Delivery {
        self.see_through(request, Sent::No, stop).await
    }

    /// The same for a message that another process may have sent.
    pub async fn resume(&self, request: SendRequest, stop: &CancellationToken) -> Delivery {
        self.see_through(request, Sent::Perhaps, stop).await
    }

    async fn see_through(&self, request: SendRequest, sent: Sent, stop: &CancellationToken) -> Delivery {
        let delivery = self.deliver(request, sent, stop).await;
        match &delivery {
            // Nobody here could sign in for it.
            Delivery::Ended(task) if task.status.state == TaskState::AuthRequired => {
                match self.cancel(BILL_WAIT).await {
                    Delivery::Ended(canceled) => Delivery::Ended(Box::new(Task {
                        status: task.status.clone(),
                        ..*canceled
                    })),
                    _ => delivery,
                }
            }
            _ => delivery,
        }
    }

    async fn deliver(&self, mut request: SendRequest, sent: Sent, stop: &CancellationToken) -> Delivery {
        self.agent.first_contact().await;
        request.configuration.return_immediately = !self.agent.can_stream();
        let mut following = pin!(self.follow(&request, sent, stop));
        tokio::select! {
            biased;
            delivery = &mut following => return delivery,
            () = stop.cancelled() => {}
        }
        let cancel = async {
            let _ = self.task_id.subscribe().wait_for(Option::is_some).await;
            self.cancel(BILL_WAIT).await
        };
        tokio::select! {
            delivery = following => delivery,
            delivery = timeout(BILL_WAIT, cancel) => delivery.unwrap_or_else(|_| unconfirmed()),
        }
    }

    /// Cancels the task, wherever it has got to.
    pub async fn cancel(&self, patience: Duration) -> Delivery {
        let attempt = async || {
            let id = self
                .find_id()
                .await?
                .ok_or_else(|| CallError::Refused("the agent has no such task".into()))?;
            let client = self.agent.client();
            match client.cancel(&id).await {
                Err(CallError::Refused(_)) => client.get(&id).await,
                outcome => outcome,
            }
        };
        let until_ended = async {
            for failures in 0.. {
                match attempt().await {
                    Ok(task) if task.status.state.is_terminal() => return self.ended(task),
                    Err(CallError::Refused(why)) => return self.lost(why),
                    _ => sleep(retry_wait(failures)).await,
                }
            }
            unconfirmed()
        };
        timeout(patience, until_ended)
            .await
            .unwrap_or_else(|_| unconfirmed())
    }

    async fn follow(&self, request: &SendRequest, sent: Sent, stop: &CancellationToken) -> Delivery {
        if sent == Sent::Perhaps && !self.may_send_again() {
            return self.rejoin("it did not arrive".into(), ARRIVAL_WAIT).await;
        }
        let started = Instant::now();
        let mut failures = 0;
        let mut may_have_arrived = sent == Sent::Perhaps;
        loop {
            if stop.is_cancelled() && may_have_arrived {
                return self.cancel(BILL_WAIT).await;
            }
            if stop.is_cancelled() {
                return Delivery::NotTaken("the task was stopped first".into());
            }
            match self.send(request).await {
                Ok(Some(task)) => return self.ended(task),
                Ok(None) | Err(CallError::Broken(_) | CallError::Faulted(_))
                    if self.may_send_again() && started.elapsed() < ABSENCE_MAX =>
                {
                    may_have_arrived = true;
                    self.agent.close_idle_connections();
                    let _ = timeout(retry_wait(failures), stop.cancelled()).await;
                    failures += 1;
                }
                Ok(None) | Err(CallError::Broken(_) | CallError::Faulted(_)) => {
                    return self.rejoin("it did not arrive".into(), ARRIVAL_WAIT).await;
                }
                Err(CallError::NotNow(_)) if started.elapsed() < ABSENCE_MAX => {
                    let _ = timeout(retry_wait(failures), stop.cancelled()).await;
                    failures += 1;
                }
                // The task may have been ended or answered by someone else.
                Err(CallError::Refused(why)) if self.pause.is_some() => {
                    return self.rejoin(why, Duration::ZERO).await;
                }
                Err(error) if may_have_arrived => return self.lost(error.to_string()),
                Err(error) => return Delivery::NotTaken(self.shown(error.to_string())),
            }
        }
    }

    pub fn may_send_again(&self) -> bool {
        self.agent.takes_messages_once() && self.task_id.borrow().is_none()
    }

    /// `None` means that the task was taken, and has not been seen to end.
    async fn send(&self, request: &SendRequest) -> a2a_client::Result<Option<Task>> {
        let client = self.agent.client();
        if request.configuration.return_immediately {
            let mut task = Task::default();
            self.absorb(&mut task, client.send(request).await?);
            return Ok(Some(task).filter(|task| task.status.state.is_terminal()));
        }
        self.read(client.stream(request).await?, true).await
    }

    async fn read(&self, mut events: EventStream, follows_send: bool) -> a2a_client::Result<Option<Task>> {
        let mut task = Task::default();
        let mut answer_bytes = 0;
        let mut has_begun = false;
        loop {
            let is_known = self.task_id.borrow().is_some();
            let next = if is_known {
                events.next().await
            } else {
                events.first().await
            };
            let mut event = match next {
                Ok(Some(event)) => event,
                Err(refusal @ CallError::Refused(_)) if !has_begun => return Err(refusal),
                Ok(None) | Err(_) => return Ok(None),
            };
            has_begun = true;
            // A stream may open with the very pause that is being answered.
            let may_be_old = follows_send && matches!(event, Event::Task(_));
            let size = |parts: &[Part]| {
                parts
                    .iter()
                    .map(|part| {
                        part.text
                            .as_ref()
                            .map_or_else(|| json!(part).to_string().len(), String::len)
                            + 1
                    })
                    .sum::<usize>()
            };
            if let Event::ArtifactUpdate(update) = &event {
                let replaced = task
                    .artifacts
                    .iter()
                    .find(|known| !update.append && known.artifact_id == update.artifact.artifact_id);
                answer_bytes = (answer_bytes + size(&update.artifact.parts))
                    .saturating_sub(replaced.map_or(0, |known| size(&known.parts)));
                if answer_bytes > ANSWER_BYTES_MAX && !task.artifacts.is_empty() {
                    event = Event::ArtifactUpdate(ArtifactUpdate {
                        artifact: Artifact::new("", vec![Part::text("[the rest is left out]")]),
                        ..Default::default()
                    });
                }
            }
            self.absorb(&mut task, event);
            let state = task.status.state;
            if state.is_terminal() || (state.is_ending() && !may_be_old) {
                events.finish().await;
                return Ok(Some(task));
            }
        }
    }

    fn absorb(&self, task: &mut Task, event: Event) {
        match event {
            // An agent may answer with a message and no task.
            Event::Message(message) if task.id.is_empty() => {
                task.status = TaskStatus {
                    state: TaskState::Completed,
                    ..TaskStatus::default()
                };
                task.artifacts = vec![Artifact {
                    parts: message.parts,
                    ..Artifact::default()
                }];
                task.metadata = message.metadata;
            }
            event => {
                // An answer may come while the task is working, before an ending with no message.
                let has_words = |message: &mut Message| {
                    message
                        .parts
                        .iter()
                        .any(|part| part.text.is_some() && !part.is_thought())
                };
                if matches!(event, Event::StatusUpdate(_))
                    && let Some(said) = task.status.message.take_if(has_words)
                {
                    task.history = vec![said];
                }
                task.apply(event);
            }
        }
        if !task.id.is_empty() && self.task_id.borrow().is_none() {
            self.task_id.send_replace(Some(task.id.clone()));
        }
    }

    /// Follows a task whose stream is gone, by a new stream if the agent gives one and else by polling.
    /// If it is still in the same pause after `patience`, it did not take the answer, for reason `why`.
    async fn rejoin(&self, why: String, patience: Duration) -> Delivery {
        let mut heard_at = Instant::now();
        let mut failures = 0;
        loop {
            let look = async {
                let Some(id) = self.find_id().await? else {
                    return Ok(None);
                };
                self.agent.client().get(&id).await.map(Some)
            };
            match look.await {
                Ok(Some(task)) if self.pause.as_ref() == Some(&task.status) => {
                    match heard_at.elapsed() >= patience {
                        true => return Delivery::NotTaken(self.shown(why)),
                        false => sleep(POLL_INTERVAL / 5).await,
                    }
                }
                Ok(Some(task)) if task.status.state.is_ending() => return self.ended(task),
                Ok(Some(task)) => {
                    if self.agent.can_stream()
                        && let Ok(events) = self.agent.client().subscribe(&task.id).await
                        && let Ok(Some(task)) = self.read(events, false).await
                    {
                        return self.ended(task);
                    }
                    heard_at = Instant::now();
                    failures = 0;
                    sleep(POLL_INTERVAL).await;
                }
                Ok(None) if heard_at.elapsed() > ARRIVAL_WAIT => {
                    return self.lost("the connection broke, and the agent has no such task".into());
                }
                Err(CallError::Refused(why)) => return self.lost(why),
                Err(error) if heard_at.elapsed() > ABSENCE_MAX => return self.lost(error.to_string()),
                Ok(None) | Err(_) => {
                    sleep(retry_wait(failures)).await;
                    failures += 1;
                }
            }
        }
    }

    async fn find_id(&self) -> a2a_client::Result<Option<String>> {
        if self.task_id.borrow().is_none() {
            self.task_id.send_replace(
                self.agent
                    .client()
                    .find(&self.context_id, &self.message_id)
                    .await?,
            );
        }
        Ok(self.task_id.borrow().clone())
    }

    /// What a child says goes to the model and the caller, and it may quote its credentials.
    fn ended(&self, task: Task) -> Delivery {
        let credentials = &self.agent.credentials;
        let redact = |text| match task.status.state {
            TaskState::Failed | TaskState::Rejected => credentials.redact_error(text),
            _ => credentials.redact(text),
        };
        let redacted = credentials
            .has_secrets()
            .then(|| serde_json::from_str(&redact(json!(task).to_string())));
        redacted.unwrap_or(Ok(task)).map_or_else(
            |_| self.lost("its reply cannot be read".into()),
            |task| Delivery::Ended(Box::new(task)),
        )
    }

    fn lost(&self, why: String) -> Delivery {
        Delivery::Lost(self.shown(why))
    }

    fn shown(&self, text: String) -> String {
        brief(self.agent.credentials.redact_error(text))
    }
}

fn unconfirmed() -> Delivery {
    Delivery::Lost("the agent did not confirm that it had stopped".into())
}

fn retry_wait(failures: u32) -> Duration {
    backoff(failures, Duration::from_millis(50), Duration::from_secs(2))
}
