//! One message to the image, followed to its ending. It is never sent twice.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::passage::{Overflow, Passage};
use crate::{
    a2a::{Event, SendRequest, TaskState},
    bundle::{Problem, ProblemKind},
    http::retry::backoff,
    tools::{
        BILL_WAIT,
        a2a_client::{A2aClient, CallError},
        image::{Contact, ImageAgent},
    },
};

/// How long a task waits for an image that is starting, or that the kubelet is about to start again.
const START_WAIT: Duration = Duration::from_secs(45);
const POLL_INTERVAL_MIN: Duration = Duration::from_millis(10);
const POLL_INTERVAL_MAX: Duration = Duration::from_millis(500);
/// How many polls an image may leave a task in the pause that has been answered.
const STALE_POLLS_MAX: u32 = 9;
/// In a row, while the image still listens.
const FAILED_POLLS_MAX: u32 = 20;

/// Why the image gave no ending.
pub(super) enum Breakdown {
    /// It has crashed, or cannot be spoken to.
    Lost(String),
    /// It answered with an error.
    Refused(String),
    TooLarge(String),
}

impl From<Overflow> for Breakdown {
    fn from(overflow: Overflow) -> Self {
        Self::TooLarge(overflow.to_string())
    }
}

pub(super) struct Exchange<'a> {
    agent: &'a ImageAgent,
    passage: Passage<'a>,
}

impl<'a> Exchange<'a> {
    pub fn new(agent: &'a ImageAgent, passage: Passage<'a>) -> Self {
        Self { agent, passage }
    }

    pub fn passage(&self) -> &Passage<'a> {
        &self.passage
    }

    pub fn into_passage(self) -> Passage<'a> {
        self.passage
    }

    /// Returns once the image has ended or paused the task.
    pub async fn run(&mut self, mut request: SendRequest) -> Result<(), Breakdown> {
        let is_reply = self.passage.address(&mut request.message);
        let deadline = Instant::now() + START_WAIT;
        loop {
            let contact = self.agent.contact(deadline).await;
            let Contact { client, can_stream } =
                contact.map_err(|problem| Breakdown::Lost(absence(&problem)))?;
            // A new task can be canceled only once its id is known.
            request.configuration.return_immediately = !can_stream && !is_reply;
            let sent = if can_stream {
                self.stream(&client, &request, is_reply).await?
            } else {
                self.send(&client, &request).await?
            };
            return match sent {
                Ok(()) if self.passage.state().is_ending() => Ok(()),
                Err(CallError::NotNow(_)) if Instant::now() < deadline && !self.passage.has_heard() => {
                    self.agent.note_absence();
                    sleep(POLL_INTERVAL_MAX).await;
                    continue;
                }
                sent => self.poll(&client, sent.err(), is_reply).await,
            };
        }
    }

    /// An image that ignores it is stopped by the refusal of its model calls.
    pub async fn cancel(&self) {
        let Some(id) = self.passage.unfinished_task() else {
            return;
        };
        let cancel = async {
            let contact = self.agent.contact(Instant::now()).await.ok()?;
            contact.client.cancel(id).await.ok()
        };
        if self.agent.problem().is_none() {
            let _ = timeout(BILL_WAIT, cancel).await;
        }
    }

    async fn send(
        &mut self,
        client: &A2aClient,
        request: &SendRequest,
    ) -> Result<Result<(), CallError>, Overflow> {
        match client.send(request).await {
            Ok(event) => self.passage.pass(event).map(Ok),
            Err(error) => Ok(Err(error)),
        }
    }

    async fn stream(
        &mut self,
        client: &A2aClient,
        request: &SendRequest,
        is_reply: bool,
    ) -> Result<Result<(), CallError>, Overflow> {
        let mut events = match client.stream(request).await {
            Ok(events) => events,
            Err(error) => return Ok(Err(error)),
        };
        while !self.passage.state().is_ending() {
            match events.first().await {
                // A stream may open with the very pause that is being answered.
                Ok(Some(Event::Task(task)))
                    if is_reply && !self.passage.has_heard() && is_pause(task.status.state) => {}
                Ok(Some(event)) => self.passage.pass(event)?,
                Ok(None) => return Ok(Ok(())),
                Err(error) => return Ok(Err(error)),
            }
        }
        tokio::spawn(events.finish());
        Ok(Ok(()))
    }

    /// Follows the task by its id. `error` is what ended the first connection, if anything did.
    async fn poll(
        &mut self,
        client: &A2aClient,
        error: Option<CallError>,
        is_reply: bool,
    ) -> Result<(), Breakdown> {
        let refusal = match &error {
            Some(CallError::Refused(why) | CallError::Faulted(why)) => Some(why.clone()),
            _ => None,
        };
        let Some(id) = self.passage.unfinished_task().map(String::from) else {
            let why = error.map_or("it ended its stream with no task".into(), |error| {
                error.to_string()
            });
            return Err(match refusal {
                Some(why) => Breakdown::Refused(why),
                None => self.lost(&why).await,
            });
        };
        let mut failures = 0;
        for polls in 0.. {
            let task = match (client.whole_task(&id).await, &refusal) {
                (Ok(task), _) => task,
                (Err(_), Some(why)) if self.passage.has_heard() => {
                    return Err(Breakdown::Refused(why.clone()));
                }
                // It may only be busy.
                (Err(CallError::NotNow(_) | CallError::Broken(_)), _)
                    if failures < FAILED_POLLS_MAX && self.agent.is_listening().await =>
                {
                    failures += 1;
                    sleep(POLL_INTERVAL_MAX).await;
                    continue;
                }
                (Err(error), _) => return Err(self.lost(&error.to_string()).await),
            };
            failures = 0;
            let is_stale = is_reply
                && refusal.is_none()
                && !self.passage.has_heard()
                && is_pause(task.status.state)
                && polls < STALE_POLLS_MAX;
            if !is_stale {
                self.passage.pass(Event::Task(task))?;
            }
            if self.passage.state().is_ending() {
                break;
            }
            if let Some(why) = refusal {
                return Err(Breakdown::Refused(why));
            }
            sleep(backoff(polls, POLL_INTERVAL_MIN, POLL_INTERVAL_MAX)).await;
        }
        Ok(())
    }

    async fn lost(&self, why: &str) -> Breakdown {
        if !self.agent.is_listening().await {
            self.agent.note_absence();
        }
        Breakdown::Lost(format!(
            "the image stopped, or lost the task, before it was done: {why:.300}"
        ))
    }
}

fn absence(problem: &Problem) -> String {
    match problem.kind {
        ProblemKind::Connecting => format!(
            "the image did not listen within {} s; check in its log that it runs, and that it listens on $PORT or on spec.container.port",
            START_WAIT.as_secs()
        ),
        _ => format!("the image cannot take the task: {problem}"),
    }
}

fn is_pause(state: TaskState) -> bool {
    state.is_ending() && !state.is_terminal()
}
