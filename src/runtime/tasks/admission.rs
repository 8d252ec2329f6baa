//! Refuses what cannot be served, before anything is stored or spent.

use serde_json::Value;

use crate::{
    a2a::{
        self, Error, ErrorKind, Message, Part, Role, SendRequest, Task, TaskState, budget::Budget, extensions,
    },
    bundle::fingerprint,
    runtime::{caller::Caller, turn::start::Terms},
};

pub(super) const ID_BYTES_MAX: usize = 256;
/// A message comes back inside its task, which other clients' parsers must still read.
const NESTING_MAX: usize = 64;

/// A container takes and gives whatever its image does.
pub(super) fn check(request: &SendRequest, has_container: bool) -> Result<Terms, Error> {
    let SendRequest {
        message,
        configuration,
        metadata,
        trace_parent,
    } = request;
    let invalid = |problem: &str| Err(ErrorKind::InvalidParams.because(format!("invalid params: {problem}")));
    if message.message_id.is_empty() {
        return invalid("message.messageId is required");
    }
    if message.message_id.len().max(message.context_id.len()) > ID_BYTES_MAX {
        return invalid(&format!(
            "message.messageId and message.contextId may have at most {ID_BYTES_MAX} bytes"
        ));
    }
    if message.role != Role::User {
        return invalid("message.role must be ROLE_USER");
    }
    if has_container && message.parts.is_empty() && message.task_id.is_empty() {
        return invalid("message.parts holds nothing to answer");
    }
    for (index, part) in message.parts.iter().enumerate() {
        check_part(index, part)?;
    }
    let is_too_deep = |value: &Value| nesting(value) > NESTING_MAX;
    let mut annotations = message
        .parts
        .iter()
        .flat_map(|part| part.metadata.values())
        .chain(message.metadata.values());
    if annotations.any(is_too_deep)
        || message
            .parts
            .iter()
            .flat_map(|part| &part.data)
            .any(|data| is_too_deep(&data.value()))
    {
        return invalid(&format!(
            "a message's data and metadata may be nested at most {NESTING_MAX} deep"
        ));
    }
    let modes = &configuration.accepted_output_modes;
    let takes_text = |mode: &String| {
        ["text", "text/*", "*/*", "text/markdown", a2a::JSON].contains(&&**mode)
            || mode.starts_with(a2a::TEXT)
    };
    if !has_container && !modes.is_empty() && !modes.iter().any(takes_text) {
        return Err(ErrorKind::ContentTypeNotSupported.because("this agent answers only in text and JSON"));
    }
    // Some clients can set only the message's metadata, and a budget there must not be ignored.
    let budget = match Budget::read(metadata)? {
        None => Budget::read(&message.metadata)?,
        budget => budget,
    };
    let origin = metadata
        .get(extensions::ON_BEHALF_OF)
        .and_then(|name| name.as_str());
    let forwarded = has_container.then(|| {
        let mut forwarded = Box::<SendRequest>::default();
        forwarded.configuration.accepted_output_modes.clone_from(modes);
        forwarded.metadata.clone_from(metadata);
        forwarded
    });
    Ok(Terms {
        budget,
        forwarded,
        trace_parent: trace_parent.clone(),
        depth: metadata
            .get(extensions::DEPTH)
            .and_then(|depth| depth.as_f64())
            .unwrap_or(0.0) as u64,
        on_behalf_of: origin.map(|name| format!("{name:.ID_BYTES_MAX$}")),
    })
}

/// The same caller sending the same message is a retry. Clients reuse ids for other messages, so the
/// content counts too, and strangers who share the anonymous identity must not meet by a short id.
pub(super) fn request_key(caller: &Caller, message: &Message) -> Option<String> {
    let is_guessable = *caller == Caller::Anonymous && message.message_id.len() < 16;
    (!is_guessable).then(|| fingerprint(&serde_json::to_vec(&(caller.name(), message)).unwrap_or_default()))
}

fn nesting(value: &Value) -> usize {
    let items = value.as_array().into_iter().flatten();
    let fields = value.as_object().into_iter().flatten();
    items
        .chain(fields.map(|(_, field)| field))
        .map(|inner| nesting(inner) + 1)
        .max()
        .unwrap_or(0)
}

fn check_part(index: usize, part: &Part) -> Result<(), Error> {
    let kinds = [
        part.text.is_some(),
        part.raw.is_some(),
        part.url.is_some(),
        part.data.is_some(),
    ];
    if kinds.into_iter().filter(|is_set| *is_set).count() != 1 {
        let problem =
            format!("invalid params: message.parts[{index}] needs exactly one of text, raw, url and data");
        return Err(ErrorKind::InvalidParams.because(problem));
    }
    Ok(())
}

/// Only a paused task takes a message.
pub(super) fn check_continuation(task: &Task, message: &Message, has_container: bool) -> Result<(), Error> {
    if !message.context_id.is_empty() && message.context_id != task.context_id {
        return Err(ErrorKind::InvalidParams.because("invalid params: message.contextId is not the task's"));
    }
    match task.status.state {
        TaskState::InputRequired
            if !has_container && message.parts.iter().any(|part| part.text.is_none()) =>
        {
            Err(ErrorKind::ContentTypeNotSupported
                .because("the reply to a pause takes no file or data parts"))
        }
        TaskState::InputRequired => Ok(()),
        state => Err(ErrorKind::UnsupportedOperation.because(format!(
            "the task is {} and takes no message; send its contextId alone to go on",
            state.word()
        ))),
    }
}
