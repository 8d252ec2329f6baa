//! Likely token counts, without the model's tokenizer. They decide what fits the context window.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{File, Message, Source};

/// Role markers and separators.
pub(super) const MESSAGE_TOKENS: u64 = 8;

/// English has a little over four.
const BYTES_PER_TOKEN_MAX: u64 = 6;

const FILE_TOKENS: u64 = 3000;
pub(super) const TOOL_CALL_TOKENS: u64 = 24;

/// The size of a request and its reply, as the provider counted it and as we had estimated it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    pub model: String,
    pub reported: u64,
    pub estimated: u64,
}

/// Prices text as a small vocabulary would, and larger ones spend less. A short word is a token,
/// and so is each digit, punctuation mark and byte of a non-ASCII character. Letters that follow a
/// digit in the same word are taken for a hash or base64, where each is a token.
pub fn estimate_text(text: &str) -> u64 {
    let mut quarters = 0u64;
    let mut previous = 0u8;
    let mut run = 0u32;
    let mut is_noise = false;
    for byte in text.bytes() {
        let continues = if byte == b' ' {
            previous == b' '
        } else {
            previous.is_ascii_alphabetic()
        };
        run = if continues { run.saturating_add(1) } else { 1 };
        quarters += match byte {
            b'a'..=b'z' if !is_noise && run > 1 => u64::from(run > 4),
            b'A'..=b'Z' if !is_noise && previous.is_ascii_uppercase() => 2,
            b'0'..=b'9' if previous == b' ' => 8,
            b' ' if run != 2 => u64::from(run > 2),
            _ => 4,
        };
        if byte.is_ascii_uppercase() {
            run = 1;
        }
        is_noise = byte.is_ascii_digit() || (is_noise && byte.is_ascii_alphabetic());
        previous = byte;
    }
    quarters.div_ceil(4)
}

/// Only a guess: what a file costs depends on its pixels and pages, and on the model.
fn estimate_file(file: &File) -> u64 {
    match &file.source {
        Source::Base64(data) if !file.is_image() => FILE_TOKENS + (data.len() as u64 / 16).min(100_000),
        _ => FILE_TOKENS,
    }
}

impl Message {
    /// Fewer tokens than real text of its length has. It does not read the text.
    pub fn least_tokens(&self) -> u64 {
        let bytes = match self {
            Self::User { text, .. } | Self::Assistant { text, .. } => text.len(),
            Self::Tool(result) => result.text.len(),
        };
        MESSAGE_TOKENS / 2 + bytes as u64 / BYTES_PER_TOKEN_MAX
    }

    pub fn estimate(&self) -> u64 {
        MESSAGE_TOKENS
            + match self {
                Self::User { text, files } => {
                    estimate_text(text) + files.iter().map(estimate_file).sum::<u64>()
                }
                Self::Tool(result) => {
                    estimate_text(&result.text)
                        + TOOL_CALL_TOKENS
                        + result.images.iter().map(estimate_file).sum::<u64>()
                }
                Self::Assistant { text, calls, .. } => {
                    let calls = calls.iter().map(|call| {
                        let arguments = serde_json::to_string(&call.arguments).unwrap_or_default();
                        TOOL_CALL_TOKENS + estimate_text(&call.name) + estimate_text(&arguments)
                    });
                    estimate_text(text) + calls.sum::<u64>()
                }
            }
    }
}

/// The latest count that `model` reported, and how many of the messages it covers.
pub(super) fn last_measured<'a>(model: &str, messages: &'a [Message]) -> Option<(usize, &'a Measured)> {
    messages
        .iter()
        .enumerate()
        .rev()
        .find_map(|(index, message)| match message {
            Message::Assistant {
                measured: Some(measured),
                ..
            } if measured.model == model => Some((index + 1, measured)),
            _ => None,
        })
}

/// A request's input: the last count that `model` reported, plus an estimate of what is new.
/// `sizes` are the messages' estimates, and `fixed_tokens` that of the prompt and the tools.
pub fn estimate_input(model: &str, fixed_tokens: u64, messages: &[Message], sizes: &[u64]) -> u64 {
    let Some((length, measured)) = last_measured(model, messages) else {
        return fixed_tokens + sizes.iter().sum::<u64>();
    };
    // The part that was measured may since have been trimmed, or have a longer prompt.
    let old = fixed_tokens + sizes[..length].iter().sum::<u64>();
    let old = old
        .checked_sub(measured.estimated)
        .map_or(old.min(measured.reported), |growth| measured.reported + growth);
    old + sizes[length..].iter().sum::<u64>()
}

/// Cuts text to both limits, and says so at its end.
pub fn truncate(text: &str, bytes_max: usize, tokens_max: u64) -> Cow<'_, str> {
    let mut end = text.floor_char_boundary(bytes_max);
    // No text has more tokens than bytes.
    while end as u64 > tokens_max && estimate_text(&text[..end]) > tokens_max {
        end = text.floor_char_boundary(end * 3 / 4);
    }
    if end == text.len() {
        return text.into();
    }
    // Text that was cut before keeps its true length.
    let earlier = text
        .rsplit_once("\n[truncated: the first ")
        .and_then(|(_, rest)| rest.strip_suffix(" bytes]")?.rsplit(' ').next()?.parse().ok());
    format!(
        "{}\n[truncated: the first {end} of {} bytes]",
        &text[..end],
        earlier.unwrap_or(text.len())
    )
    .into()
}
