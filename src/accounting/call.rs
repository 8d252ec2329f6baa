use jiff::Timestamp;

use super::{Cost, CostSource, ModelSpend, Pricing, Spend, Tokens};

/// What a provider has said about one call's usage.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reported {
    pub model: Option<String>,
    pub tokens: Tokens,
    pub cost: Option<Cost>,
    /// False for the running counts that some providers send before the end.
    pub is_final: bool,
}

/// Whether a call is on the provider's bill.
#[derive(Clone, Debug, PartialEq)]
pub enum Bill {
    /// The request never arrived, or was refused.
    Free,
    Due(Reported),
}

/// A row of the ledger.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    /// The call's position in its task, from 0.
    pub number: u32,
    pub opened_at: Timestamp,
    /// What budgets are charged: the reservation, until the provider's final usage replaces it.
    pub charged_tokens: u64,
    pub spent: ModelSpend,
}

impl Call {
    /// The row as it is stored before the request is sent. It reads as unreported, which is
    /// exactly what the call is if the process dies before settling it.
    pub fn open(number: u32, model: &str, reserved_tokens: u64, now: Timestamp) -> Self {
        let spend = Spend { unreported_calls: 1, ..Spend::default() };
        Self {
            number,
            opened_at: now,
            charged_tokens: reserved_tokens,
            spent: ModelSpend { model: model.into(), spend },
        }
    }

    pub fn settle(&mut self, bill: Bill, pricing: Option<&Pricing>) {
        let Bill::Due(Reported { model, tokens, cost, is_final }) = bill else {
            self.charged_tokens = 0;
            self.spent.spend = Spend::default();
            return;
        };
        // Pricing no tokens would show an unknown cost as zero.
        let has_tokens = tokens.total_tokens > 0;
        let mut cost = cost.or_else(|| pricing.filter(|_| has_tokens).map(|prices| prices.cost(&tokens)));
        if is_final {
            self.charged_tokens = tokens.total_tokens;
        } else {
            self.charged_tokens = self.charged_tokens.max(tokens.total_tokens);
            cost.iter_mut().for_each(|cost| cost.source = CostSource::Estimate);
        }
        if let Some(model) = model {
            self.spent.model = model;
        }
        self.spent.spend =
            Spend { tokens, unreported_calls: u64::from(!is_final), cost, other_costs: Vec::new() };
    }
}
