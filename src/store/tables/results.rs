//! The `results` table. A large tool result is stored there once, compressed. In checkpoints, the task's history and its
//! transcript a marker stands for it, so those are small however much the tools returned.

use std::{collections::HashMap, sync::Arc};

use super::checkpoints::tolerate;
use crate::{
    a2a::{
        Data, Part, Role, Task,
        extensions::{FUNCTION_RESPONSE, PART_TYPE},
    },
    conversation::{Message, ToolResult},
    memory::{MEMORY, Need},
    store::{
        Result, StoreError,
        engine::{
            database::Database,
            values::{Param, Row, UNWEIGHED_BYTES, json, short_of_memory, text},
        },
        failed,
    },
};

const INLINE_BYTES_MAX: usize = 1024;

/// Stores hold these very words.
const MARKER: &str = "[this result is stored apart from its task]";

/// It takes tools' JSON to about a seventh. Higher levels take longer and save little.
const COMPRESSION_LEVEL: i32 = 6;

/// Some of a task's large results, by their calls' ids.
#[derive(Clone, Debug, Default)]
pub struct LargeResults(HashMap<String, ToolResult>);

impl LargeResults {
    pub fn among(results: impl Iterator<Item = ToolResult>) -> Self {
        let large = results.filter(|result| is_large(&result.text));
        Self(large.map(|result| (result.call_id.clone(), result)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn call_ids(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub fn leave_out_of(&self, task: &mut Task) {
        for data in result_parts(task) {
            let call_id = match &*data {
                Data::ToolResult(result) => &result.call_id,
                Data::Json(value) => value["id"].as_str().unwrap_or_default(),
            };
            if let Some(result) = self.0.get(call_id) {
                *data = Data::ToolResult(head(result));
            }
        }
    }

    /// Puts a call's result in place of its marker.
    pub fn restore(&self, call_id: &str, text: &mut Arc<str>) {
        if **text == *MARKER
            && let Some(whole) = self.0.get(call_id)
        {
            *text = whole.text.clone();
        }
    }

    pub(super) fn restore_messages(&self, messages: &mut [Message]) {
        for result in results_in(messages) {
            self.restore(&result.call_id, &mut result.text);
        }
    }

    pub(super) fn restore_task(&self, task: &mut Task) {
        for data in result_parts(task) {
            if let Some(result) = marked_call(data).and_then(|id| self.0.get(id)) {
                *data = Data::ToolResult(result.clone());
            }
        }
    }

    /// From the columns `head` and `body`.
    pub(super) fn add_row(&mut self, row: &Row) -> Result<usize> {
        let unreadable = |error: std::io::Error| StoreError::Unreadable(error.to_string());
        let decoder = zstd::Decoder::with_buffer(row.blob(1)?).map_err(unreadable)?;
        let text = std::io::read_to_string(decoder).map_err(unreadable)?;
        let bytes = text.len();
        let result = ToolResult {
            text: text.into(),
            ..row.json(0)?
        };
        self.0.insert(result.call_id.clone(), result);
        Ok(bytes)
    }
}

/// Puts the marker in place of a result's text, if that is large.
pub fn abridge(text: &mut Arc<str>) {
    if is_large(text) {
        *text = MARKER.into();
    }
}

pub fn abridge_messages(messages: &mut [Message]) {
    results_in(messages).for_each(|result| abridge(&mut result.text));
}

/// The same for a running task, some of whose results may not be stored yet.
pub fn abridge_progress(task: &mut Task) {
    for data in result_parts(task) {
        if let Data::ToolResult(result) = data
            && is_large(&result.text)
        {
            *result = head(result);
        }
    }
}

pub fn put(db: &Database, task_id: &str, results: &LargeResults) -> Result<()> {
    for result in results.0.values() {
        let body = zstd::bulk::compress(result.text.as_bytes(), COMPRESSION_LEVEL).map_err(failed)?;
        let head = ToolResult {
            is_error: result.is_error,
            ..head(result)
        };
        db.defer(
            "INSERT INTO results (task_id, head, body) VALUES (?1, ?2, ?3)",
            [text(task_id), json(&head), Param::Bytes(body)],
        )?;
    }
    Ok(())
}

/// Those that can be read. A task that failed for a damaged one must still be readable.
pub async fn read(db: &Database, task_id: &str, damage: &mut Option<String>) -> Result<LargeResults> {
    let mut results = LargeResults::default();
    let mut bytes = 0;
    db.for_each_row(
        "SELECT head, body FROM results WHERE task_id = ?1",
        &[text(task_id)],
        |row| {
            bytes += tolerate(results.add_row(&row), damage)?.unwrap_or(0);
            check_memory(bytes).map(|()| true)
        },
    )
    .await?;
    Ok(results)
}

/// For a reader that holds this much already.
pub fn check_memory(bytes: usize) -> Result<()> {
    if bytes > UNWEIGHED_BYTES && !MEMORY.has_room(Need::Reading, 0) {
        return Err(short_of_memory());
    }
    Ok(())
}

/// Gives a task's history its results back.
pub async fn restore_task(db: &Database, task: &mut Task) -> Result<()> {
    if result_parts(task).any(|data| marked_call(data).is_some()) {
        read(db, &task.id, &mut None).await?.restore_task(task);
    }
    Ok(())
}

/// The same for a running task, whose history then ends before the first result that is not stored yet.
pub async fn restore_progress(db: &Database, task: &mut Task) -> Result<()> {
    restore_task(db, task).await?;
    let is_missing = |part: &Part| part.data.as_ref().and_then(marked_call).is_some();
    if !task.status.state.is_ending()
        && let Some(first) = task
            .history
            .iter()
            .position(|message| message.parts.iter().any(is_missing))
    {
        task.history.truncate(first);
    }
    Ok(())
}

/// The results whose text is the marker.
pub fn marked(messages: &mut [Message]) -> impl Iterator<Item = &mut ToolResult> {
    results_in(messages).filter(|result| *result.text == *MARKER)
}

fn is_large(text: &str) -> bool {
    text.len() > INLINE_BYTES_MAX
}

fn head(result: &ToolResult) -> ToolResult {
    ToolResult {
        call_id: result.call_id.clone(),
        name: result.name.clone(),
        text: MARKER.into(),
        is_error: false,
        images: Arc::default(),
    }
}

fn marked_call(data: &Data) -> Option<&str> {
    let Data::Json(value) = data else { return None };
    (value["response"]["result"] == MARKER).then(|| value["id"].as_str().unwrap_or_default())
}

fn results_in(messages: &mut [Message]) -> impl Iterator<Item = &mut ToolResult> {
    messages.iter_mut().filter_map(|message| match message {
        Message::Tool(result) => Some(result),
        _ => None,
    })
}

fn result_parts(task: &mut Task) -> impl Iterator<Item = &mut Data> {
    let own = task
        .history
        .iter_mut()
        .filter(|message| message.role == Role::Agent);
    own.flat_map(|message| &mut message.parts)
        .filter(|part| {
            part.metadata
                .get(PART_TYPE)
                .is_some_and(|kind| kind == FUNCTION_RESPONSE)
        })
        .filter_map(|part| part.data.as_mut())
}
