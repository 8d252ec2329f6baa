use std::ops::AddAssign;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Token counts in the one normal form that every provider's adapter produces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Tokens {
    /// Tokens sent to the model, including those read from or written to its cache.
    pub input_tokens: u64,
    /// Tokens that the model wrote, without its reasoning.
    pub output_tokens: u64,
    /// Tokens that the model spent on reasoning.
    pub reasoning_tokens: u64,
    /// The part of the input that was read from the provider's cache.
    pub cached_input_tokens: u64,
    /// The part of the input that was written to the provider's cache.
    pub cache_write_tokens: u64,
    /// Input, output and reasoning together.
    pub total_tokens: u64,
}

impl Tokens {
    /// `generated` includes `reasoning`, which is cut down to it if a provider overstates it.
    pub fn of(input: u64, generated: u64, reasoning: u64) -> Self {
        let reasoning_tokens = reasoning.min(generated);
        Self {
            input_tokens: input,
            output_tokens: generated - reasoning_tokens,
            reasoning_tokens,
            total_tokens: input + generated,
            ..Self::default()
        }
    }

    /// What an output limit and an output price apply to.
    pub fn generated(&self) -> u64 {
        self.output_tokens.saturating_add(self.reasoning_tokens)
    }
}

impl AddAssign for Tokens {
    fn add_assign(&mut self, other: Self) {
        add_count(&mut self.input_tokens, other.input_tokens);
        add_count(&mut self.output_tokens, other.output_tokens);
        add_count(&mut self.reasoning_tokens, other.reasoning_tokens);
        add_count(&mut self.cached_input_tokens, other.cached_input_tokens);
        add_count(&mut self.cache_write_tokens, other.cache_write_tokens);
        add_count(&mut self.total_tokens, other.total_tokens);
    }
}

/// Saturates where Kubernetes and SQL integers end.
pub(super) fn add_count(sum: &mut u64, count: u64) {
    *sum = sum.saturating_add(count).min(i64::MAX as u64);
}
