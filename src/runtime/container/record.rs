//! What a task's model calls say about its answer, whatever its image says.

use crate::{
    accounting::Call,
    metering::Unattributed,
    model::{Stop, relay::Purpose},
    proxy::{Conclusion, Verdict},
};

/// Frameworks that do not give up by themselves would ask for ever.
const REFUSALS_MAX: u32 = 3;

/// Why an answer cannot be whole.
#[derive(Clone, Debug, PartialEq)]
pub enum Flaw {
    Cut {
        stop: Stop,
        call: Box<Call>,
        lowered_by: Option<String>,
    },
    BrokenOff,
    OverBudget(String),
}

#[derive(Clone, Default)]
pub struct Record {
    /// That of the last call. Only a whole answer to a later call of the task's own takes it away.
    pub flaw: Option<Flaw>,
    /// Whether that call was unattributed, and so may have been another task's.
    pub is_flaw_uncertain: bool,
    /// Set if the provider failed the last call, with its HTTP status if it gave one.
    pub provider_failure: Option<Option<u16>>,
    pub unattributed: Unattributed,
    refusals: u32,
    /// How many there have been.
    flaws: u64,
}

impl Record {
    pub(super) fn after(unattributed: Unattributed) -> Self {
        Self {
            unattributed,
            ..Self::default()
        }
    }

    pub(super) fn flaws(&self) -> u64 {
        self.flaws
    }

    /// `flaws_before` is how many there had been when the call began. It cannot have made up for a later one.
    pub(super) fn add_own(&mut self, conclusion: &Conclusion, flaws_before: u64) {
        match (&conclusion.verdict, conclusion.purpose) {
            (_, Purpose::Count) => return,
            (Verdict::Answered(_), Purpose::Generate)
                if flaws_before == self.flaws && !self.is_hopeless() =>
            {
                *self = Self {
                    flaws: self.flaws,
                    ..Self::after(self.unattributed)
                }
            }
            (Verdict::OverBudget(_), _) => self.refusals += 1,
            (Verdict::Failed(status), _) => self.provider_failure = Some(*status),
            _ => {}
        }
        if let Some(flaw) = flaw_of(conclusion) {
            (self.flaw, self.is_flaw_uncertain) = (Some(flaw), false);
            self.flaws += 1;
        }
    }

    pub(super) fn add_unattributed(&mut self, conclusion: &Conclusion) {
        if let Some(call) = &conclusion.call {
            self.unattributed.settle(call);
        }
        if let (None, Some(flaw)) = (&self.flaw, flaw_of(conclusion)) {
            (self.flaw, self.is_flaw_uncertain) = (Some(flaw), true);
            self.flaws += 1;
        }
    }

    pub(super) fn is_hopeless(&self) -> bool {
        self.refusals >= REFUSALS_MAX
    }
}

fn flaw_of(conclusion: &Conclusion) -> Option<Flaw> {
    match (&conclusion.verdict, &conclusion.call) {
        (Verdict::Answered(Stop::Finished | Stop::ToolUse), _) => None,
        (Verdict::Answered(stop), Some(call)) if conclusion.purpose == Purpose::Generate => Some(Flaw::Cut {
            stop: stop.clone(),
            call: Box::new(call.clone()),
            lowered_by: conclusion.lowered_by.clone(),
        }),
        (Verdict::BrokenOff, _) => Some(Flaw::BrokenOff),
        (Verdict::OverBudget(why), _) => Some(Flaw::OverBudget(why.clone())),
        _ => None,
    }
}
