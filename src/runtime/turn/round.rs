//! The tool calls of one model reply, and how far each has got. They are stored, so they must stay readable by
//! later releases.

use std::{
    ops::{Index, IndexMut},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    a2a::{
        TaskStatus,
        hitl::{self, Nested, Question, Request, Response},
    },
    accounting::{Cap, Incurred},
    conversation::{File, ToolCall, ToolResult},
    tools::{Target, ask},
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct ToolRound {
    steps: Vec<ToolStep>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ToolStep {
    pub call: ToolCall,
    /// `None` for a tool that was not on offer.
    pub target: Option<Target>,
    pub stage: Stage,
    pub child: Option<ChildTask>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "stage", rename_all = "camelCase")]
pub(super) enum Stage {
    New,
    NeedsApproval {
        id: String,
    },
    Approved {
        by: String,
    },
    Asking {
        id: String,
        questions: Vec<Question>,
    },
    /// On record before the tool starts. A step that is found in this stage is never run again.
    Running,
    ChildAsking,
    ChildAnswered {
        response: Response,
        by: String,
    },
    Done {
        text: Arc<str>,
        is_error: bool,
        #[serde(default, skip_serializing_if = "<[File]>::is_empty")]
        images: Arc<[File]>,
    },
}

/// The task that a delegation became.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ChildTask {
    pub context_id: String,
    pub message_id: String,
    pub task_id: Option<String>,
    /// What its current turn was given, until that turn is accounted for.
    pub grant: Option<Cap>,
    pub currency: Option<String>,
    pub incurred: Incurred,
    /// Its status when it last paused, and what it asked.
    pub pause: Option<TaskStatus>,
    pub request: Option<Request>,
    /// Whether it asked in plain text, and so wants its answer that way.
    pub asks_in_text: bool,
}

impl Stage {
    pub fn error(text: impl AsRef<str>) -> Self {
        Self::Done {
            text: json!({"error": text.as_ref()}).to_string().into(),
            is_error: true,
            images: Arc::default(),
        }
    }
}

impl ToolStep {
    pub fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done { .. })
    }

    pub fn result(&self) -> Option<ToolResult> {
        let Stage::Done {
            text,
            is_error,
            images,
        } = &self.stage
        else {
            return None;
        };
        Some(ToolResult {
            call_id: self.call.id.clone(),
            name: self.call.name.clone(),
            text: text.clone(),
            is_error: *is_error,
            images: images.clone(),
        })
    }

    fn on_wire(&self, id: &str) -> hitl::Tool {
        let ToolCall {
            id: call_id,
            name,
            arguments,
            ..
        } = self.call.clone();
        hitl::Tool {
            id: id.into(),
            call_id,
            name,
            args: arguments,
        }
    }

    fn question(&self) -> Option<Request> {
        match (&self.stage, &self.child, &self.target) {
            (Stage::Asking { id, questions }, ..) => Some(Request::Questions {
                id: id.clone(),
                questions: questions.clone(),
                nested: None,
            }),
            (Stage::ChildAsking, Some(child), Some(Target::Agent { name, .. })) => {
                let task_id = child.task_id.clone()?;
                let context_id = child.context_id.clone();
                let nested = Nested {
                    subagent_name: name.clone(),
                    task_id,
                    context_id,
                    tools: Vec::new(),
                };
                Some(
                    child
                        .request
                        .as_ref()?
                        .through(self.on_wire(&child.message_id), nested),
                )
            }
            _ => None,
        }
    }
}

impl Index<usize> for ToolRound {
    type Output = ToolStep;

    fn index(&self, index: usize) -> &ToolStep {
        &self.steps[index]
    }
}

impl IndexMut<usize> for ToolRound {
    fn index_mut(&mut self, index: usize) -> &mut ToolStep {
        &mut self.steps[index]
    }
}

impl ToolRound {
    pub fn steps(&self) -> &[ToolStep] {
        &self.steps
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    pub fn push(&mut self, step: ToolStep) {
        self.steps.push(step);
    }

    /// Those that it has so far.
    pub fn results(&self) -> impl Iterator<Item = ToolResult> {
        self.steps.iter().filter_map(ToolStep::result)
    }

    /// The texts of those, with their calls' ids.
    pub fn texts_mut(&mut self) -> impl Iterator<Item = (&str, &mut Arc<str>)> {
        self.steps.iter_mut().filter_map(|step| match &mut step.stage {
            Stage::Done { text, .. } => Some((step.call.id.as_str(), text)),
            _ => None,
        })
    }

    pub fn children(&self) -> impl Iterator<Item = &ChildTask> {
        self.steps.iter().filter_map(|step| step.child.as_ref())
    }

    /// What to put to the caller next: the task's own approvals together, and then each question and
    /// each child in turn.
    pub fn request(&self) -> Option<Request> {
        let waiting = |step: &ToolStep| match &step.stage {
            Stage::NeedsApproval { id } => Some(step.on_wire(id)),
            _ => None,
        };
        let tools: Vec<_> = self.steps.iter().filter_map(waiting).collect();
        if tools.is_empty() {
            self.steps.iter().find_map(ToolStep::question)
        } else {
            Some(Request::Approval { tools, nested: None })
        }
    }

    /// Takes a response that answers `request()`. Returns the positions of the steps that it moved.
    pub fn answer(&mut self, response: Response, by: &str) -> Vec<usize> {
        let mut moved = Vec::new();
        for (index, step) in self.steps.iter_mut().enumerate() {
            if let (Stage::NeedsApproval { id }, Response::Approvals { approvals }) = (&step.stage, &response)
            {
                let decision = approvals.iter().find(|approval| approval.id == *id);
                step.stage = match decision.map(|it| (it.approved, it.rejection_reason.as_deref())) {
                    Some((true, _)) => Stage::Approved { by: by.into() },
                    Some((false, Some(reason))) => {
                        Stage::error(format!("the user rejected this call: {reason:.4000}"))
                    }
                    _ => Stage::error("the user rejected this call"),
                };
                moved.push(index);
            }
        }
        if moved.is_empty()
            && let Some(index) = self.steps.iter().position(|step| step.question().is_some())
        {
            let step = &mut self.steps[index];
            step.stage = match (&step.stage, response) {
                (Stage::Asking { questions, .. }, Response::Answers { answers, .. }) => Stage::Done {
                    text: ask::result(questions, &answers).into(),
                    is_error: false,
                    images: Arc::default(),
                },
                (_, response) => Stage::ChildAnswered {
                    response,
                    by: by.into(),
                },
            };
            moved.push(index);
        }
        moved
    }
}
