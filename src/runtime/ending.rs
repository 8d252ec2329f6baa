//! Decides how a task ends, and what its last write holds.

use jiff::Timestamp;

use super::live::{Halt, answer_artifact};
use crate::{
    a2a::{
        self, Message, Part, Role, TaskState, TaskStatus,
        extensions::{self, Reason},
    },
    accounting::{Call, Outcome, RecentTask, Usage},
    conversation,
    model::{Response, Stop},
    store::{Ending, StoredTask},
};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Verdict {
    outcome: Outcome,
    why: Option<(Reason, String)>,
}

impl Verdict {
    pub fn new(outcome: Outcome, reason: Reason, message: impl Into<String>) -> Self {
        Self { outcome, why: Some((reason, message.into())) }
    }

    pub fn interrupted() -> Self {
        Self::new(Outcome::Failed, Reason::Interrupted, "the agent stopped before the task was done")
    }

    pub fn halted(halt: Halt) -> Self {
        match halt {
            Halt::Cancel => Self { outcome: Outcome::Canceled, why: None },
            Halt::Suspend => Self::new(Outcome::Canceled, Reason::Suspended, "the agent was suspended"),
            Halt::Shutdown => Self::interrupted(),
        }
    }

    /// The verdict on a turn whose last call gave `response`.
    pub fn of(response: Response, call: &Call) -> Self {
        let failed = |reason, message: &str| Self::new(Outcome::Failed, reason, message);
        match response {
            Ok(Stop::Finished) => Self { outcome: Outcome::Completed, why: None },
            Ok(Stop::OutputLimit) => {
                let spend = &call.spent.spend;
                let limit = match spend.tokens.generated() {
                    tokens if tokens > 0 && spend.unreported_calls == 0 => format!(" (max_tokens={tokens})"),
                    _ => String::new(),
                };
                failed(
                    Reason::OutputLimit,
                    &format!("model output limit reached{limit}: the answer is incomplete"),
                )
            }
            Ok(Stop::ContextWindow) => {
                failed(Reason::ContextWindow, "model context window is full: the answer is incomplete")
            }
            Ok(Stop::Refused) => {
                failed(Reason::ModelRefused, "the model refused, or a content filter stopped it")
            }
            Ok(Stop::Other(reason)) => failed(
                Reason::ProviderError,
                &format!("the model stopped with reason \"{reason:.64}\": the answer is incomplete"),
            ),
            Err(failure) if failure.is_context_overflow => failed(Reason::ContextWindow, &failure.message),
            Err(failure) => failed(Reason::ProviderError, &failure.message),
        }
    }

    pub fn end(self, mut stored: StoredTask, answer: &str, calls: Vec<Call>, now: Timestamp) -> Ending {
        let task = &mut stored.task;
        let mut usage = Usage::default();
        calls.iter().filter(|call| !call.spent.spend.is_empty()).for_each(|call| usage.record(&call.spent));
        let reason = self.why.as_ref().map(|(reason, _)| *reason);

        let message = self.why.map(|(_, text)| {
            let mut part = Part::text(text);
            part.metadata.insert(extensions::IS_ERROR_MESSAGE.into(), true.into());
            Message {
                message_id: format!("{}-status", task.id),
                context_id: task.context_id.clone(),
                task_id: task.id.clone(),
                role: Role::Agent,
                parts: vec![part],
                ..Message::default()
            }
        });
        let state = match self.outcome {
            Outcome::Completed => TaskState::Completed,
            Outcome::Failed => TaskState::Failed,
            Outcome::Canceled => TaskState::Canceled,
            Outcome::Rejected => TaskState::Rejected,
        };
        task.status = TaskStatus { state, message, timestamp: now };
        task.artifacts.extend((!answer.is_empty()).then(|| answer_artifact(answer)));
        task.metadata = extensions::ending_metadata(&usage, reason);

        // What a model refused would make it refuse the rest of the conversation too.
        let transcript = match task.history.first().filter(|_| reason != Some(Reason::ModelRefused)) {
            Some(question) => conversation::exchange(&a2a::text_of(&question.parts, "\n"), answer),
            None => Vec::new(),
        };
        let summary = RecentTask {
            id: task.id.clone(),
            state: self.outcome,
            total_tokens: usage.spend.tokens.total_tokens,
            unreported_calls: Some(usage.spend.unreported_calls).filter(|calls| *calls > 0),
            ended_at: now,
        };
        Ending { stored, transcript, calls, summary }
    }
}

pub(super) fn log(Ending { stored, summary, .. }: &Ending) {
    tracing::info!(
        task = summary.id,
        caller = stored.caller,
        state = ?summary.state,
        tokens = summary.total_tokens,
        unreported_calls = summary.unreported_calls,
        reason = stored.task.metadata.get(extensions::REASON).and_then(|reason| reason.as_str()),
        "task ended"
    );
}
