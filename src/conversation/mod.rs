//! What a model is shown, in no provider's shape.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "camelCase")]
pub enum Message {
    User { text: String },
    Assistant { text: String },
}

impl Message {
    pub fn text(&self) -> &str {
        match self {
            Self::User { text } | Self::Assistant { text } => text,
        }
    }
}

/// What a turn leaves for the next one.
///
/// An unanswered question is left out: chat templates demand that roles alternate, and a
/// question that the provider refused would otherwise fail every later turn too.
pub fn exchange(question: &str, answer: &str) -> Vec<Message> {
    if answer.trim().is_empty() {
        return Vec::new();
    }
    vec![Message::User { text: question.into() }, Message::Assistant { text: answer.into() }]
}
