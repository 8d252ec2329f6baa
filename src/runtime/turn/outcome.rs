//! Decides how a turn ends, and how that is said.

use crate::{
    a2a::{
        Message, Part, Task, TaskState, TaskStatus,
        extensions::{self, Reason},
        hitl,
    },
    accounting::{Call, Outcome},
    memory::NoRoom,
    model::{FailureKind, Response, Stop},
    runtime::{now, stream::Halt},
    store::StoreError,
};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum TurnOutcome {
    Over {
        outcome: Outcome,
        why: Option<(Reason, String)>,
    },
    /// `note` says why the caller is asked again, if it is.
    Paused {
        request: Box<hitl::Request>,
        note: Option<String>,
    },
    /// A container has paused the task, with words of its own.
    Asks,
    /// It is still working, and another runtime goes on with it.
    HandedOver,
}

/// Why a turn cannot go on to the model's own answer.
pub(super) enum Abort {
    Ends(TurnOutcome),
    /// Its first commit failed, so nothing was stored or spent.
    Refused(StoreError),
}

impl From<TurnOutcome> for Abort {
    fn from(outcome: TurnOutcome) -> Self {
        Self::Ends(outcome)
    }
}

impl From<Halt> for Abort {
    fn from(halt: Halt) -> Self {
        Self::Ends(TurnOutcome::halted(halt))
    }
}

impl TurnOutcome {
    pub fn new(outcome: Outcome, reason: Reason, message: impl Into<String>) -> Self {
        Self::Over {
            outcome,
            why: Some((reason, message.into())),
        }
    }

    pub fn failed(reason: Reason, message: impl Into<String>) -> Self {
        Self::new(Outcome::Failed, reason, message)
    }

    pub fn out_of_memory() -> Self {
        Self::failed(Reason::MemoryLimit, format!("the task cannot go on, as {NoRoom}"))
    }

    pub fn halted(halt: Halt) -> Self {
        match halt {
            Halt::Cancel => Self::Over {
                outcome: Outcome::Canceled,
                why: None,
            },
            Halt::Suspend => Self::new(Outcome::Canceled, Reason::Suspended, "the agent was suspended"),
            Halt::HandOver => Self::HandedOver,
            Halt::Shutdown => Self::failed(Reason::Interrupted, "the agent stopped before the task was done"),
        }
    }

    /// The outcome of a turn whose last call gave `response` and no tool to run. `lowered_by` names
    /// the budget that lowered the call's output limit.
    pub fn of(response: Response, call: &Call, lowered_by: Option<&str>) -> Self {
        match response {
            Ok(Stop::Finished) => Self::Over {
                outcome: Outcome::Completed,
                why: None,
            },
            Ok(Stop::OutputLimit) => {
                let spend = &call.spent.spend;
                let limit = match spend.tokens.generated() {
                    tokens if tokens > 0 && spend.unreported_calls == 0 => format!(" (max_tokens={tokens})"),
                    _ => String::new(),
                };
                let message = format!("model output limit reached{limit}: the answer is incomplete");
                match lowered_by {
                    Some(budget) => Self::failed(
                        Reason::BudgetExceeded,
                        format!("{message}; {budget} lowered the limit"),
                    ),
                    None => Self::failed(Reason::OutputLimit, message),
                }
            }
            Ok(Stop::ContextWindow) => Self::failed(
                Reason::ContextWindow,
                "model context window is full: the answer is incomplete",
            ),
            Ok(Stop::Refused) => Self::failed(
                Reason::ModelRefused,
                "the model refused, or a content filter stopped it",
            ),
            Ok(Stop::ToolUse) => Self::failed(
                Reason::ProviderError,
                "the model stopped to call a tool, and named none",
            ),
            Ok(Stop::Other(reason)) => Self::failed(
                Reason::ProviderError,
                format!("the model stopped with reason \"{reason:.64}\": the answer is incomplete"),
            ),
            Err(failure) if failure.kind == FailureKind::ContextOverflow => {
                Self::failed(Reason::ContextWindow, failure.message)
            }
            Err(failure) if failure.kind == FailureKind::Filtered => {
                Self::failed(Reason::ModelRefused, failure.message)
            }
            Err(failure) => Self::failed(Reason::ProviderError, failure.message),
        }
    }

    pub fn reason(&self) -> Option<Reason> {
        match self {
            Self::Over { why, .. } => why.as_ref().map(|(reason, _)| *reason),
            Self::Paused { .. } | Self::Asks | Self::HandedOver => None,
        }
    }

    pub fn status(&self, task: &Task) -> TaskStatus {
        let (state, message) = match self {
            Self::Paused { request, note } => {
                let text = note
                    .iter()
                    .fold(request.text(), |text, note| format!("{text}\n({note})"));
                let mut message = task.message(Vec::new());
                hitl::attach(&mut message, text.clone(), request);
                message.metadata[extensions::HITL]["hint"] = text.into();
                (TaskState::InputRequired, Some(message))
            }
            Self::Asks => (TaskState::InputRequired, None),
            Self::HandedOver => (TaskState::Working, None),
            Self::Over { outcome, why } => (
                state_of(*outcome),
                why.as_ref().map(|(_, text)| error_message(task, text)),
            ),
        };
        TaskStatus {
            state,
            message,
            timestamp: now(),
        }
    }
}

fn error_message(task: &Task, text: &str) -> Message {
    let mut part = Part::text(text);
    part.metadata
        .insert(extensions::IS_ERROR_MESSAGE.into(), true.into());
    task.message(vec![part])
}

fn state_of(outcome: Outcome) -> TaskState {
    match outcome {
        Outcome::Completed => TaskState::Completed,
        Outcome::Failed => TaskState::Failed,
        Outcome::Canceled => TaskState::Canceled,
        Outcome::Rejected => TaskState::Rejected,
    }
}
