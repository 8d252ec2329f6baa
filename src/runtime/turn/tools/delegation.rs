//! What a task tells its children, and what it makes of their endings.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::{
    a2a::{
        Message, Metadata, Part, Role, SendRequest, Task, TaskState,
        budget::{self, Budget},
        extensions,
        hitl::{self, Request},
    },
    bundle::{derived_uuid, fingerprint},
    conversation::{self, ToolCall},
    runtime::{
        stream::{ANSWER_ARTIFACT, RESULT_ARTIFACT},
        turn::{
            context::TurnContext,
            journal::{History, Journal},
            round::{ChildTask, Stage, ToolStep},
            state::TurnState,
        },
    },
    store::StoredTask,
    tools::{Agent, Delegation, Delivery, Tool, Toolbox},
};

pub(super) const WITHDRAWN: &str = "it is no longer among this agent's tools";

/// Where a child's turn has left the step.
pub(super) enum ChildOutcome {
    Ended {
        result: String,
        error: Option<String>,
    },
    Asks,
    /// It did not take its answer, for this reason.
    StillAsks(String),
}

/// Puts the grant on the step, and words the request or the answer that the step has for `agent`.
pub(super) fn brief(
    context: &TurnContext,
    journal: &mut Journal,
    index: usize,
    agent: Arc<Agent>,
    grant: &Budget,
) -> Result<(Arc<Delegation>, SendRequest), String> {
    let context_id = conversation_with(context, journal.history(), &agent);
    let state = journal.state_mut();
    let mut metadata = terms(context, state, grant);
    let mut message = Message {
        message_id: uuid::Uuid::now_v7().to_string(),
        role: Role::User,
        ..Message::default()
    };
    let ToolStep {
        call, stage, child, ..
    } = &mut state.round[index];
    let child = match (&*stage, child) {
        (Stage::ChildAnswered { response, by }, Some(child)) => {
            metadata[extensions::ON_BEHALF_OF] = by.as_str().into();
            message.task_id = child.task_id.clone().unwrap_or_default();
            match child.asks_in_text {
                true => message.parts.push(Part::text(response.text())),
                false => hitl::attach(&mut message, response.text(), response),
            }
            child
        }
        (_, child) => {
            message
                .parts
                .push(request_in(call).ok_or("`request` must say what to ask of the agent")?);

            child.insert(ChildTask {
                context_id,
                message_id: message.message_id.clone(),
                ..ChildTask::default()
            })
        }
    };
    child.grant = Some(grant.cap);
    child.currency = grant.currency.clone();
    message.context_id.clone_from(&child.context_id);
    Ok((
        Arc::new(delegation(child, agent)),
        SendRequest {
            message,
            metadata,
            ..SendRequest::default()
        },
    ))
}

/// The delegation of a step that is running, and its first message as `brief` worded it.
pub(super) fn recall(
    context: &TurnContext,
    state: &TurnState,
    index: usize,
    agent: Arc<Agent>,
    deadline: Option<Timestamp>,
) -> (Arc<Delegation>, SendRequest) {
    let step = &state.round[index];
    let child = step.child.clone().unwrap_or_default();
    let grant = Budget {
        cap: child.grant.unwrap_or_default(),
        currency: child.currency.clone(),
        deadline,
    };
    let message = Message {
        message_id: child.message_id.clone(),
        context_id: child.context_id.clone(),
        role: Role::User,
        parts: request_in(&step.call).into_iter().collect(),
        ..Message::default()
    };
    let request = SendRequest {
        message,
        metadata: terms(context, state, &grant),
        ..SendRequest::default()
    };
    (Arc::new(delegation(&child, agent)), request)
}

fn terms(context: &TurnContext, state: &TurnState, grant: &Budget) -> Metadata {
    let origin = state.on_behalf_of.as_deref().unwrap_or(context.stream().caller());
    Metadata::from_iter([
        (extensions::BUDGET.into(), grant.payload()),
        (extensions::DEPTH.into(), (state.depth + 1).into()),
        (extensions::ON_BEHALF_OF.into(), origin.into()),
    ])
}

fn request_in(call: &ToolCall) -> Option<Part> {
    let request = call.arguments.get("request").and_then(Value::as_str)?;
    (!request.trim().is_empty()).then(|| Part::text(request))
}

/// Books what the child incurred, and reads its ending.
pub(super) fn child_outcome(step: &mut ToolStep, delivery: Delivery) -> ChildOutcome {
    let name = &step.call.name;
    let child = step.child.get_or_insert_default();
    let failed = |error| ChildOutcome::Ended {
        result: String::new(),
        error: Some(error),
    };
    match delivery {
        Delivery::NotTaken(why) => {
            child.grant = None;
            match child.request {
                Some(_) => ChildOutcome::StillAsks(format!("{name} did not take the answer: {why}")),
                None => failed(format!("agent {name} did not take the request: {why}")),
            }
        }
        Delivery::Lost(why) => {
            account(child, None);
            failed(format!(
                "what agent {name} did is unknown, and it was not asked again: {why}"
            ))
        }
        Delivery::Ended(task) => {
            account(child, Some(&task));
            child.task_id = Some(task.id.clone());
            read_ending(child, name, &task)
        }
    }
}

/// `None` if the step has no child.
pub(super) async fn cancel(step: &ToolStep, tools: &Toolbox, patience: Duration) -> Option<Delivery> {
    let child = step.child.as_ref()?;
    Some(match tools.find(step.target.as_ref()?) {
        Some(Tool::Agent(agent)) => delegation(child, agent).cancel(patience).await,
        _ => Delivery::Lost(WITHDRAWN.into()),
    })
}

fn read_ending(child: &mut ChildTask, name: &str, task: &Task) -> ChildOutcome {
    let status_text = task
        .status
        .message
        .as_ref()
        .map(|message| words(&message.parts))
        .filter(|text| !text.is_empty());
    let has_result = task.artifacts.iter().any(|it| it.artifact_id == RESULT_ARTIFACT);
    let artifacts = task
        .artifacts
        .iter()
        .filter(|artifact| !has_result || artifact.artifact_id != ANSWER_ARTIFACT);
    let output = artifacts
        .map(|artifact| words(&artifact.parts))
        .filter(|text| !text.is_empty())
        .collect::<Vec<_>>()
        .join("\n\n");
    if task.status.state.is_terminal() {
        child.request = None;
    }
    match task.status.state {
        TaskState::InputRequired => {
            let request = task.status.message.as_ref().and_then(Request::read);
            let in_plain_text =
                || Request::in_plain_text(uuid::Uuid::now_v7().to_string(), status_text.unwrap_or(output));
            child.pause = Some(task.status.clone());
            child.asks_in_text = request.is_none();
            child.request = Some(request.unwrap_or_else(in_plain_text));
            ChildOutcome::Asks
        }
        TaskState::Completed => {
            let result = match status_text {
                Some(text) if output.is_empty() => text,
                Some(text) if !output.contains(text.trim()) => format!("{output}\n\n{text}"),
                _ if output.is_empty() => last_words(task),
                _ => output,
            };
            ChildOutcome::Ended { result, error: None }
        }
        TaskState::AuthRequired => ChildOutcome::Ended {
            result: output,
            error: Some(format!(
                "agent {name} asked for credentials, which this agent cannot give: {}",
                status_text.unwrap_or_default()
            )),
        },
        state => {
            let error = match status_text {
                Some(text) => text,
                None if output.is_empty() => format!("agent {name} ended as {}", state.word()),
                None => output.clone(),
            };
            ChildOutcome::Ended {
                result: output,
                error: Some(error),
            }
        }
    }
}

/// Some agents leave their answer only in the history.
fn last_words(task: &Task) -> String {
    let answer = task.history.last().filter(|message| message.role == Role::Agent);
    answer.map(|message| words(&message.parts)).unwrap_or_default()
}

fn delegation(child: &ChildTask, agent: Arc<Agent>) -> Delegation {
    Delegation {
        agent,
        context_id: child.context_id.clone(),
        message_id: child.message_id.clone(),
        pause: child.pause.clone(),
        task_id: watch::Sender::new(child.task_id.clone()),
    }
}

/// Accounts for the turn that was granted, from its ending if one was seen.
fn account(child: &mut ChildTask, ending: Option<&Task>) {
    let report = ending.and_then(|task| budget::read_report(&task.metadata));
    // A paused child has spent nothing since it was last accounted for.
    if child.grant.is_some() || report.is_some() {
        child.incurred = child.incurred.after_turn(
            child.grant.take().unwrap_or_default(),
            child.currency.as_deref(),
            report,
        );
    }
}

/// Each conversation has its own with each child, under an id that nobody else can guess. The caller is
/// part of it, as a `contextId` is anyone's again once its tasks have expired.
fn conversation_with(context: &TurnContext, history: &History, agent: &Agent) -> String {
    let StoredTask { caller, task } = context.stream().started();
    let mut seed = vec![
        json!(context.services().store.id()),
        json!(context.config().bundle.admin),
        json!(task.context_id),
        json!(agent.target()),
    ];
    let without_caller = fingerprint(json!(seed).to_string().as_bytes());
    seed.push(json!(caller));
    let hash = fingerprint(json!(seed).to_string().as_bytes());
    // A stored conversation keeps the id that it has, in either of its earlier forms.
    let is_in_use = |id: &&String| {
        let session = format!(r#""subagent_session_id":"{id}"}}"#);
        history.all().iter().any(|message| matches!(message, conversation::Message::Tool(result) if result.text.ends_with(&session)))
    };
    if let Some(id) = [&without_caller, &hash].into_iter().find(is_in_use) {
        return id.clone();
    }
    derived_uuid(json!(seed).to_string().as_bytes())
}

/// Text as it is, data as JSON, a file of text by its content, and other files by name. Thinking is left out.
fn words(parts: &[Part]) -> String {
    let word = |part: &Part| match part {
        Part { text: Some(text), .. } => text.clone(),
        Part { data: Some(data), .. } => data.value().to_string(),
        file => {
            let name = file
                .url
                .as_deref()
                .or(file.filename.as_deref())
                .unwrap_or("left out");
            let content = file
                .raw
                .as_deref()
                .and_then(|raw| conversation::text_in_file(file.media_type.as_deref()?, raw));
            match content {
                Some(text) => format!(
                    "[file: {}]\n{text}",
                    file.filename.as_deref().unwrap_or("unnamed")
                ),
                None => format!("[file: {name}]"),
            }
        }
    };
    let said = parts.iter().filter(|part| !part.is_thought()).map(word);
    said.filter(|text| !text.is_empty())
        .collect::<Vec<_>>()
        .join("\n")
}
