//! Recovers from refusals: finds a wording and a size that the model takes, and remembers them.
//!
//! Each question searches on its own copy of what is known. Other conversations learn only what led to an answer.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{
    Failure, FailureKind, Model, Request,
    dialect::{self, Dialect, Quirk},
    window::{Size, Window},
};
use crate::api::ModelConfigSpec;

/// How often one question is asked again at a smaller size, and how often for a refusal in unknown words.
const SHRINKS_MAX: u32 = 14;
const BLIND_SHRINKS_MAX: u32 = 7;

#[derive(Clone, Copy)]
struct Known {
    dialect: Dialect,
    window: Window,
}

/// What one model has been found to take, since the process started.
pub(super) struct Learned(Mutex<Known>);

impl Learned {
    pub fn new(spec: &ModelConfigSpec) -> Self {
        Self(Mutex::new(Known {
            dialect: Dialect::default(),
            window: Window::of(spec),
        }))
    }

    pub fn input_tokens_max(&self) -> u64 {
        self.lock().window.input_tokens_max()
    }

    fn lock(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// How the next request will differ from one that was refused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Wording,
    Size,
}

pub struct Search<'a> {
    model: &'a Model,
    trial: Known,
    shrinks: u32,
    tried: Dialect,
    /// The latest quirk, with the refusal that it was to mend.
    latest: Option<(Quirk, String)>,
}

impl<'a> Search<'a> {
    pub fn new(model: &'a Model) -> Self {
        let trial = *model.learned.lock();
        Self {
            model,
            trial,
            shrinks: 0,
            tried: trial.dialect,
            latest: None,
        }
    }

    pub fn dialect(&self) -> Dialect {
        self.trial.dialect
    }

    pub fn input_tokens_max(&self) -> u64 {
        self.trial.window.input_tokens_max()
    }

    pub fn output_tokens_max(&self, input_tokens: u64) -> u64 {
        self.trial.window.output_tokens_max(input_tokens)
    }

    /// `None` if the refusal suggests nothing else to try. `input_tokens` is what the request was taken to have.
    pub fn note_refusal(
        &mut self,
        failure: &Failure,
        request: &Request,
        input_tokens: u64,
    ) -> Option<Change> {
        if let Some((quirk, before)) = self.latest.take()
            && before == failure.message
        {
            self.trial.dialect = self.trial.dialect.without(quirk);
        }
        let window = &mut self.trial.window;
        let refused = Size {
            input: input_tokens,
            output: request.max_tokens,
        };
        let is_smaller = match failure.kind {
            FailureKind::ContextOverflow => {
                window.shrink(refused, &failure.message);
                true
            }
            FailureKind::OutputLimitTooHigh => window.lower_output_limit(refused.output, &failure.message),
            FailureKind::Other => {
                if let Some(quirk) = dialect::asked_for(failure, &self.model.spec, request, self.tried) {
                    self.tried = self.tried.with(quirk);
                    self.latest = Some((quirk, failure.message.clone()));
                    self.trial.dialect = self.trial.dialect.with(quirk);
                    return Some(Change::Wording);
                }
                failure.is_rejection() && self.shrinks < BLIND_SHRINKS_MAX && window.try_smaller(refused)
            }
            FailureKind::Filtered
            | FailureKind::Silent
            | FailureKind::Garbled
            | FailureKind::BudgetExceeded
            | FailureKind::Throttled => false,
        };
        self.shrinks += u32::from(is_smaller);
        (is_smaller && self.shrinks <= SHRINKS_MAX).then_some(Change::Size)
    }

    /// `input_tokens` is the provider's count, and `planned` what the request was taken to need.
    pub fn note_answer(&self, input_tokens: u64, planned: Size) {
        let model = &*self.model.spec.model;
        let mut known = self.model.learned.lock();
        let before = *known;
        for quirk in self
            .trial
            .dialect
            .lasting_quirks()
            .filter(|quirk| !before.dialect.has(*quirk))
        {
            tracing::info!(model, ?quirk, "learned how the model wants its requests");
            known.dialect = known.dialect.with(quirk);
        }
        known.window.learn(&self.trial.window, input_tokens, planned);
        if known.window.output_limit() < before.window.output_limit() {
            tracing::info!(
                model,
                tokens = known.window.output_limit(),
                "learned the model's output limit"
            );
        }
        if known.window.tokens() < before.window.tokens() {
            tracing::info!(
                model,
                tokens = known.window.tokens(),
                "learned the model's context window"
            );
        }
    }
}
