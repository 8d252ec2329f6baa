//! Caps, and what counts against them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Amount, Pricing, tokens::add_count};

/// What counts against a budget. Unlike reported usage, it includes estimates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Charge {
    /// The tokens charged.
    pub tokens: u64,
    /// The cost charged.
    #[schemars(with = "String")]
    pub cost: Amount,
}

impl Charge {
    pub fn is_zero(&self) -> bool {
        *self == Self::default()
    }

    /// The most that a call of this size can be charged.
    pub fn at_most(input_tokens: u64, output_tokens: u64, pricing: Option<&Pricing>) -> Self {
        let cost = pricing.map(|pricing| pricing.ceiling(input_tokens, output_tokens));
        Self {
            tokens: input_tokens.saturating_add(output_tokens),
            cost: cost.unwrap_or_default(),
        }
    }

    pub fn plus(mut self, other: Self) -> Self {
        add_count(&mut self.tokens, other.tokens);
        Self {
            cost: self.cost.plus(other.cost),
            ..self
        }
    }

    pub fn min(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.min(other.tokens),
            cost: self.cost.min(other.cost),
        }
    }

    /// Stops at zero.
    pub fn minus(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.saturating_sub(other.tokens),
            cost: self.cost.minus(other.cost),
        }
    }
}

/// A limit on tokens, cost, both or neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cap {
    pub tokens: Option<u64>,
    pub cost: Option<Amount>,
}

impl Cap {
    pub fn less(self, used: Charge) -> Self {
        Self {
            tokens: self.tokens.map(|cap| cap.saturating_sub(used.tokens)),
            cost: self.cost.map(|cap| cap.minus(used.cost)),
        }
    }

    /// The cap on a whole task, of which `used` is gone and this much remains.
    pub fn after(self, used: Charge) -> Self {
        Self {
            tokens: self.tokens.map(|left| left.saturating_add(used.tokens)),
            cost: self.cost.map(|left| left.plus(used.cost)),
        }
    }

    /// One of so many equal parts.
    pub fn part(self, parts: u64) -> Self {
        Self {
            tokens: self.tokens.map(|tokens| tokens / parts),
            cost: self.cost.map(|cost| cost.fraction(1, parts)),
        }
    }

    pub fn tighter(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.into_iter().chain(other.tokens).min(),
            cost: self.cost.into_iter().chain(other.cost).min(),
        }
    }

    pub fn covers(self, charge: Charge) -> bool {
        self.tokens.is_none_or(|cap| charge.tokens <= cap) && self.cost.is_none_or(|cap| charge.cost <= cap)
    }

    /// What using all of it would be charged.
    pub fn whole(self) -> Charge {
        Charge {
            tokens: self.tokens.unwrap_or_default(),
            cost: self.cost.unwrap_or_default(),
        }
    }

    /// What each of some parallel children is granted out of this remainder. The parent keeps its
    /// next input, and a quarter of the rest for their results and its own answer.
    pub fn grant(self, next_input: Charge, children: u64) -> Self {
        let spare = self.less(next_input);
        let parts = 4 * children.max(1);
        let tokens = spare
            .tokens
            .map(|tokens| (u128::from(tokens) * 3 / u128::from(parts)) as u64);
        Self {
            tokens,
            cost: spare.cost.map(|cost| cost.fraction(3, parts)),
        }
    }
}
