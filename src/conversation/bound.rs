//! The most tokens that an input can be, in any language and on any vocabulary. Budgets reserve this,
//! as an estimate that is too low would let a call pass its cap.

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE},
};

use super::{
    File, Fitted, Message, Source,
    estimate::{MESSAGE_TOKENS, TOOL_CALL_TOKENS, last_measured},
    pdf,
};

/// Models differ in what they add to an image's patches, and the smallest patch has 16 × 16 pixels.
const IMAGE_BASE_TOKENS: u64 = 3000;
const PIXELS_PER_TOKEN_MIN: u64 = 256;
/// An image's size is near its start.
const IMAGE_HEAD_CHARS: usize = 1 << 20;

/// The most that a model bills for files.
#[derive(Clone, Copy)]
pub struct FileTokens {
    pub image: u64,
    /// Whether a small image costs less.
    pub goes_by_pixels: bool,
    /// The picture of a page, without its text.
    pub page: u64,
    /// All that the model takes, which is the only bound on a file that cannot be looked into.
    pub window: u64,
}

#[derive(Clone, Copy)]
pub struct InputBound {
    pub tokens: u64,
    /// The part of it that the provider has not counted yet.
    pub uncounted_tokens: u64,
    pub has_uncounted_files: bool,
}

/// The last count that `model` reported, plus a token for every new byte. `messages` are those of `fitted`, and
/// `fixed_tokens` bounds the prompt and the tools.
pub fn bound_input(
    model: &str,
    fixed_tokens: u64,
    messages: &[Message],
    fitted: &Fitted,
    files: FileTokens,
) -> InputBound {
    let bound = |counted: u64, fixed: u64, messages: &[Message]| {
        let of_files: u64 = messages
            .iter()
            .flat_map(Message::files)
            .map(|file| bound_held_file(file, files))
            .sum();
        let uncounted_tokens =
            fixed + messages.iter().map(bound_text).sum::<u64>() + of_files.min(files.window);
        InputBound {
            tokens: counted + uncounted_tokens,
            uncounted_tokens,
            has_uncounted_files: of_files > 0,
        }
    };
    let Some((length, measured)) = last_measured(model, messages) else {
        return bound(0, fixed_tokens, messages);
    };
    let new = &messages[length..];
    let old_estimate = fitted.estimated_tokens - new.iter().map(Message::estimate).sum::<u64>();
    if old_estimate == measured.estimated {
        return bound(measured.reported, framing_tokens(&messages[length - 1]), new);
    }
    // What was measured has been trimmed since, or has another prompt.
    let whole = bound(0, fixed_tokens, messages);
    let at_most_as_before = bound(measured.reported, fixed_tokens, new);
    if old_estimate < measured.estimated && at_most_as_before.tokens < whole.tokens {
        at_most_as_before
    } else {
        whole
    }
}

fn framing_tokens(message: &Message) -> u64 {
    let calls = match message {
        Message::User { .. } => 0,
        Message::Assistant { calls, .. } => calls.len() as u64,
        Message::Tool(_) => 1,
    };
    MESSAGE_TOKENS + calls * TOOL_CALL_TOKENS
}

/// For the messages that carry a tool's images.
const IMAGE_NOTE_BYTES: usize = 128;

fn bound_text(message: &Message) -> u64 {
    let bytes = match message {
        Message::User { text, .. } => text.len(),
        Message::Tool(result) => {
            result.call_id.len()
                + result.name.len()
                + result.text.len()
                + IMAGE_NOTE_BYTES * result.images.len()
        }
        Message::Assistant {
            text, calls, replay, ..
        } => text.len() + serde_json::to_vec(&(calls, replay)).map_or(0, |json| json.len()),
    };
    framing_tokens(message) + bytes as u64
}

fn bound_held_file(file: &File, costs: FileTokens) -> u64 {
    match &file.source {
        Source::Base64(data) => bound_file(&file.media_type, Some(data), costs),
        Source::Url(_) => bound_file(&file.media_type, None, costs),
    }
}

/// `base64` is `None` for a file that cannot be looked into.
pub fn bound_file(media_type: &str, base64: Option<&str>, costs: FileTokens) -> u64 {
    let decoded = |chars_max: usize| {
        let data = base64?.as_bytes();
        let data = &data[..data.len().min(chars_max)];
        // Google's SDK writes the latter.
        BASE64_STANDARD
            .decode(data)
            .or_else(|_| BASE64_URL_SAFE.decode(data))
            .ok()
    };
    if media_type.starts_with("image/") {
        let size = decoded(IMAGE_HEAD_CHARS).and_then(|head| imagesize::blob_size(&head).ok());
        let pixels = size
            .filter(|_| costs.goes_by_pixels)
            .map(|size| size.width.saturating_mul(size.height) as u64);
        return pixels.map_or(costs.image, |pixels| {
            costs.image.min(IMAGE_BASE_TOKENS + pixels / PIXELS_PER_TOKEN_MIN)
        });
    }
    let is_pdf = media_type == "application/pdf";
    match is_pdf.then(|| pdf::measure(&decoded(usize::MAX)?)).flatten() {
        Some(size) => size
            .pages
            .saturating_mul(costs.page)
            .saturating_add(size.text_bytes)
            .min(costs.window),
        None => costs.window,
    }
}
