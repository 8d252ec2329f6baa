//! Why a call gave no answer, and whether another try could.

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use regex::Regex;
use reqwest::{StatusCode, header::HeaderMap};
use serde_json::Value;

use crate::{
    bundle::REFUSAL_HEADER,
    http::{Credentials, EventError, retry},
};

const MESSAGE_CHARS_MAX: usize = 600;
const WORDS_BYTES_MAX: usize = 4096;

/// Words in an error that mean that waiting will not help.
const QUOTA_EXHAUSTED: [&str; 9] = [
    "API_KEY_INVALID",
    "credit balance is too low",
    "PerDay",
    "insufficient_quota",
    "credit_balance_exhausted",
    "spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "enforced_spend_limit_reached",
    "budget_exceeded",
];

const CONTEXT_OVERFLOW: [&str; 13] = [
    "prompt too long",
    "maximum prompt length",
    "length of all messages is too long",
    "context length is only",
    "`max_new_tokens` must be <=",
    "exceeds the maximum number of tokens allowed",
    "Input is too long",
    "exceeds the context length",
    "context_length_exceeded",
    "prompt is too long",
    "exceed context limit",
    "maximum context length",
    "exceeds the available context size",
];

/// A rejection that matches both is about the input's size, whatever its words.
static INPUT: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        "input.?(token|length)|prompt.?(token|length)|context.?(length|size|limit)|exceeds.{0,20}context|in the messages|too many tokens|request too large|total.{0,12}tokens",
    )
});
static EXCESS: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        "exceed|too (long|large|many|high|big)|at most|less than|greater than the|above|maximum|range|[0-9] > |<=|\\[1, ?[0-9]+\\]",
    )
});
static OUTPUT_LIMIT: LazyLock<Regex> =
    LazyLock::new(|| pattern("max(imum)?.?(completion|output|new)?.?tokens|num_predict"));

fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?i){text}")).expect("it is a valid pattern")
}

const FILTERED: [&str; 4] = [
    "\"content_filter\"",
    "content_policy_violation",
    "ContentPolicyViolationError",
    "flagged_input",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    Never,
    WithBackoff,
    After(Duration),
}

/// A call that gave no answer to judge.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub message: String,
    pub retry: Retry,
    pub kind: FailureKind,
    /// The HTTP status of a refusal.
    pub status: Option<u16>,
    /// Whether the provider said in its stream that it had stopped.
    pub(super) is_from_provider: bool,
    /// The start of the provider's own error, unless it was about the account.
    words: Option<Box<str>>,
    /// Whether the provider said that the request itself is at fault.
    is_rejection: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailureKind {
    ContextOverflow,
    /// The output limit is above the model's own.
    OutputLimitTooHigh,
    /// The model wrote a tool call that the provider could not read.
    Garbled,
    /// A content filter refused the prompt.
    Filtered,
    /// The provider kept the call waiting.
    Silent,
    /// A shared model refused the call for a Budget.
    BudgetExceeded,
    /// A shared model has too many calls of the namespace's for now.
    Throttled,
    Other,
}

impl Failure {
    pub(super) fn transient(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            retry: Retry::WithBackoff,
            kind: FailureKind::Other,
            status: None,
            is_from_provider: false,
            words: None,
            is_rejection: false,
        }
    }

    pub(super) fn garbled(reason: &str) -> Self {
        Self {
            kind: FailureKind::Garbled,
            ..Self::transient(format!(
                "the model stopped with reason \"{reason}\": the answer is incomplete"
            ))
        }
    }

    pub(super) fn provider_words(&self) -> Option<&str> {
        self.words.as_deref()
    }

    pub fn is_rejection(&self) -> bool {
        self.is_rejection
    }

    pub(super) fn silent(message: impl Into<String>) -> Self {
        Self {
            kind: FailureKind::Silent,
            ..Self::transient(message)
        }
    }

    pub(super) fn too_slow() -> Self {
        Self::silent("the provider wrote nothing in half of the time that the task had left")
    }

    pub(super) fn permanent(message: impl Into<String>) -> Self {
        Self {
            retry: Retry::Never,
            ..Self::transient(message)
        }
    }

    pub(super) fn malformed(error: serde_json::Error) -> Self {
        Self::permanent(format!("the provider sent a malformed event: {error}"))
    }

    pub(super) fn refused(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let parsed = serde_json::from_str::<Value>(body).unwrap_or_default();
        // Vertex AI wraps its error in a list.
        let parsed = parsed.get(0).unwrap_or(&parsed);
        let detail = message_in(&parsed["error"])
            .or(message_in(parsed))
            .unwrap_or(body.trim());
        let retry = match retry::requested_wait(headers, SystemTime::now())
            .or_else(|| googles_wait(&parsed["error"]))
        {
            _ if !retry::is_retryable(status, headers) => Retry::Never,
            Some(wait) => Retry::After(wait),
            None => Retry::WithBackoff,
        };
        let kind = match headers.get(REFUSAL_HEADER).map(|reason| reason.as_bytes()) {
            Some(b"BudgetExceeded") => Some(FailureKind::BudgetExceeded),
            Some(b"Throttled") => Some(FailureKind::Throttled),
            _ => None,
        };
        if let Some(kind) = kind {
            return Self {
                kind,
                retry,
                status: Some(status.as_u16()),
                ..Self::transient(detail)
            };
        }
        // OpenRouter passes the upstream provider's error on as text.
        let upstream = parsed["error"]["metadata"]["raw"]
            .as_str()
            .map(|raw| format!(": {raw}"))
            .unwrap_or_default();
        let message = format!(
            "the provider answered HTTP {}: {detail}{upstream}",
            status.as_u16()
        );
        let is_rejection = matches!(status.as_u16(), 400 | 413 | 422);
        Self {
            status: Some(status.as_u16()),
            ..Self::classified(
                message.trim_end_matches([':', ' ']).into(),
                retry,
                body,
                is_rejection,
            )
        }
    }

    /// An error object inside a response that began well.
    pub(super) fn in_stream(error: &Value) -> Self {
        let whole = error.to_string();
        let is_our_fault = error["type"] == "invalid_request_error"
            || error["type"] == "validationException"
            || error["code"]
                .as_u64()
                .is_some_and(|code| (400..500).contains(&code) && code != 429);
        let message = format!(
            "the provider's stream reported an error: {}",
            message_in(error).unwrap_or(&whole)
        );
        let retry = if is_our_fault {
            Retry::Never
        } else {
            Retry::WithBackoff
        };
        Self {
            is_from_provider: true,
            ..Self::classified(message, retry, &whole, is_our_fault)
        }
    }

    fn classified(message: String, retry: Retry, whole: &str, is_rejection: bool) -> Self {
        let mentions = |words: &[&str]| words.iter().any(|word| whole.contains(word));
        let is_about_account = mentions(&QUOTA_EXHAUSTED);
        let is_rejection = is_rejection && !is_about_account;
        let exceeds =
            |subject: &Regex| is_rejection && subject.is_match(&message) && EXCESS.is_match(&message);
        let kind = if mentions(&CONTEXT_OVERFLOW) || exceeds(&INPUT) {
            FailureKind::ContextOverflow
        } else if mentions(&FILTERED) {
            FailureKind::Filtered
        } else if mentions(&["tool_use_failed", "output_parse_failed"]) {
            FailureKind::Garbled
        } else if exceeds(&OUTPUT_LIMIT) {
            FailureKind::OutputLimitTooHigh
        } else {
            FailureKind::Other
        };
        let retry = match kind {
            FailureKind::Garbled => Retry::WithBackoff,
            FailureKind::Other if !is_about_account => retry,
            _ => Retry::Never,
        };
        let words = (!is_about_account).then(|| whole[..whole.floor_char_boundary(WORDS_BYTES_MAX)].into());
        Self {
            message,
            retry,
            kind,
            status: None,
            is_from_provider: false,
            words,
            is_rejection,
        }
    }

    pub(super) fn fit_to_show(mut self, credentials: &Credentials) -> Self {
        self.message = credentials.redact_error(self.message);
        self.message = self.message.chars().take(MESSAGE_CHARS_MAX).collect();
        self
    }
}

impl From<EventError> for Failure {
    fn from(error: EventError) -> Self {
        let message = format!("the provider's stream failed: {error}");
        match error {
            EventError::TooLarge(_) | EventError::NoRoom(_) => Self::permanent(message),
            EventError::Broken(_) => Self::transient(message),
            EventError::Silent(_) => Self::silent(message),
        }
    }
}

fn message_in(error: &Value) -> Option<&str> {
    error.as_str().or(error["message"].as_str())
}

fn googles_wait(error: &Value) -> Option<Duration> {
    let delay = error["details"]
        .as_array()?
        .iter()
        .find_map(|detail| detail["retryDelay"].as_str())?;
    Duration::try_from_secs_f64(delay.strip_suffix('s')?.parse().ok()?).ok()
}
