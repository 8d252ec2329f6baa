//! How much a model can take: as configured, or as its refusals have shown.

use std::sync::{
    LazyLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use regex::Regex;

use crate::api::ModelConfigSpec;

/// How OpenAI and vLLM, Anthropic, Gemini and llama.cpp state their window in a refusal.
static STATED_WINDOW: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?:context length is |tokens > |tokens allowed \(|context size \()([0-9]{3,9})")
        .expect("it is a valid pattern")
});

pub struct Window {
    max_tokens: u64,
    tokens: AtomicU64,
    /// A guess, for a provider that refuses without saying what would fit.
    guessed_room: AtomicU64,
    largest_fit: AtomicU64,
}

impl Window {
    pub(super) fn of(spec: &ModelConfigSpec) -> Self {
        let tokens = spec.context_window.map_or(u64::MAX, |window| window.0);
        Self {
            max_tokens: spec.max_tokens.0,
            tokens: tokens.into(),
            guessed_room: u64::MAX.into(),
            largest_fit: 0.into(),
        }
    }

    /// The most input to send. The output gets its limit, or a quarter of the window if that is less.
    pub fn input_room(&self) -> u64 {
        let window = self.tokens.load(Relaxed);
        let guessed = self.guessed_room.load(Relaxed).max(self.largest_fit.load(Relaxed));
        (window - self.max_tokens.min(window / 4)).min(guessed)
    }

    /// The output limit for an input of this size, as some servers refuse a pair that does not fit.
    pub fn output_room(&self, input_tokens: u64) -> u64 {
        let window = self.tokens.load(Relaxed);
        window.saturating_sub(input_tokens).max(window / 4).min(self.max_tokens)
    }

    /// The room to try next, after an input of `refused` tokens was too long.
    pub fn room_after_refusal(&self, refused: u64, message: &str) -> u64 {
        if let Some(stated) = STATED_WINDOW.captures(message).and_then(|found| found[1].parse().ok()) {
            self.tokens.fetch_min(stated, Relaxed);
        }
        Some(self.input_room()).filter(|room| *room < refused).unwrap_or(refused * 2 / 3)
    }

    /// `trimmed_to` is the room that it took, if the input fitted only after a refusal.
    pub fn note_fit(&self, input_tokens: u64, trimmed_to: Option<u64>) {
        self.largest_fit.fetch_max(input_tokens, Relaxed);
        self.guessed_room.fetch_min(trimmed_to.unwrap_or(u64::MAX), Relaxed);
    }
}
