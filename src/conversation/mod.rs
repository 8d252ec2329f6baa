//! What a model is shown, in no provider's shape.

mod arguments;
mod bound;
mod estimate;
pub mod pdf;
mod replay;
mod window;

use std::sync::Arc;

pub use arguments::parse_arguments;
use base64::{Engine, prelude::BASE64_STANDARD};
pub use bound::{FileTokens, InputBound, bound_file, bound_input};
pub use estimate::{Measured, estimate_input, estimate_text, truncate};
pub use replay::{Block, Fields, Piece, PieceKind, Replay, blocks};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
pub use window::{DROPPED_RESULT, Fitted, fit};

/// Those that every provider takes.
pub const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "camelCase")]
pub enum Message {
    User {
        text: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        files: Vec<File>,
    },
    Assistant {
        text: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        calls: Vec<ToolCall>,
        #[serde(skip_serializing_if = "Option::is_none")]
        measured: Option<Measured>,
        #[serde(skip_serializing_if = "Option::is_none")]
        replay: Option<Replay>,
    },
    Tool(ToolResult),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
    /// As JSON, if they have a number that `arguments` can hold only as a string.
    #[serde(default, rename = "exactArguments", skip_serializing_if = "Option::is_none")]
    pub exact_arguments: Option<String>,
}

impl ToolCall {
    pub fn arguments_text(&self) -> String {
        self.exact_arguments
            .clone()
            .unwrap_or_else(|| serde_json::to_string(&self.arguments).unwrap_or_default())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolResult {
    pub call_id: String,
    pub name: String,
    /// Shared by the conversation, the task's history and their readers.
    pub text: Arc<str>,
    pub is_error: bool,
    /// The model sees them until the task ends.
    #[serde(default, skip_serializing_if = "<[File]>::is_empty")]
    pub images: Arc<[File]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct File {
    pub name: String,
    pub media_type: String,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    Base64(String),
    Url(String),
}

/// The text of a file in Base64, if its type is one of text.
pub fn text_in_file(media_type: &str, base64: &str) -> Option<String> {
    let essence = media_type.split(';').next()?.trim();
    let is_text = essence.starts_with("text/")
        || ["json", "xml", "yaml", "csv", "toml", "sql"]
            .iter()
            .any(|name| essence.ends_with(name));
    if !is_text {
        return None;
    }
    Some(String::from_utf8_lossy(&BASE64_STANDARD.decode(base64).ok()?).into_owned())
}

impl File {
    pub fn is_image(&self) -> bool {
        self.media_type.starts_with("image/")
    }

    /// Its URL, or a `data:` URL that holds it.
    pub fn url(&self) -> String {
        match &self.source {
            Source::Url(url) => url.clone(),
            Source::Base64(data) => format!("data:{};base64,{data}", self.media_type),
        }
    }
}

/// A tool, as a model is told of it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ToolDefinition {
    pub name: String,
    pub description: String,
    pub parameters: Value,
}

impl Message {
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::Assistant {
            text: text.into(),
            calls: Vec::new(),
            measured: None,
            replay: None,
        }
    }

    pub fn files(&self) -> &[File] {
        match self {
            Self::User { files, .. } => files,
            Self::Tool(result) => &result.images,
            Self::Assistant { .. } => &[],
        }
    }

    /// Of its text and files.
    pub fn bytes(&self) -> usize {
        let of_file = |File {
                           source: Source::Base64(data) | Source::Url(data),
                           ..
                       }: &File| data.len();
        match self {
            Self::User { text, files } => text.len() + files.iter().map(of_file).sum::<usize>(),
            Self::Assistant { text, .. } => text.len(),
            Self::Tool(result) => result.text.len() + result.images.iter().map(of_file).sum::<usize>(),
        }
    }
}

/// What an ended task leaves for the next one, valid for every provider.
///
/// An unanswered question is left out: chat templates demand that roles alternate, and a question
/// that the provider refused would otherwise fail every later turn too.
pub fn close(mut messages: Vec<Message>) -> Vec<Message> {
    for message in &mut messages {
        if let Message::Tool(result) = message {
            result.images = Arc::default();
        }
    }
    match messages.last() {
        Some(Message::User { .. }) => messages.clear(),
        Some(Message::Tool(_)) => messages.push(Message::assistant("[The task stopped here.]")),
        Some(Message::Assistant { .. }) | None => {}
    }
    messages
}
