use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Amount, Attribution, Charge, Cost, CostSource, Currency, InputBand, ModelSpend, Pricing, Sku, Spend,
    Tokens,
};

/// What a provider has said about one call's usage.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reported {
    pub model: Option<String>,
    pub tokens: Tokens,
    /// The part of the cache writes that has the longer lifetime, and its own price.
    pub long_cache_write_tokens: Option<u64>,
    /// Marked as an estimate if it is only a part of the cost.
    pub cost: Option<Cost>,
    /// Whether a service tier, a region or a kind of input has other prices than the model's plain ones.
    pub is_priced_apart: bool,
    /// False for the running counts that some providers send before the end.
    pub is_final: bool,
    /// Set if the call is known to have stopped short of its reservation.
    pub extent: Option<Extent>,
    /// Whether a shared model has put the call on the bill.
    pub is_booked_elsewhere: bool,
}

/// The most that a call can have been billed, by what was seen of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extent {
    pub input_tokens: u64,
    pub output_tokens: u64,
}

impl Reported {
    /// No real call is without input: servers that do not count it send zero.
    pub fn of(tokens: Tokens, is_final: bool) -> Self {
        Self {
            tokens,
            is_final: is_final && tokens.input_tokens > 0,
            ..Self::default()
        }
    }
}

/// Whether a call is on the provider's bill.
#[derive(Clone, Debug, PartialEq)]
pub enum Bill {
    /// The request never arrived, or was refused.
    Free,
    Due(Reported),
}

/// A row of the ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Call {
    /// The call's position in its task, from 0.
    pub number: u32,
    pub opened_at: Timestamp,
    /// What its reservation and its charge are in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub currency: Option<Currency>,
    pub reserved: Charge,
    /// Set when the call is settled.
    pub charged: Option<Charge>,
    pub spent: ModelSpend,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub long_cache_write_tokens: Option<u64>,
    #[serde(default, skip_serializing_if = "Attribution::is_empty")]
    pub attribution: Arc<Attribution>,
}

impl Call {
    /// The row as it is stored before the request is sent. It reads as unreported, which is
    /// exactly what the call is if the process dies before settling it.
    pub fn open(number: u32, model: &str, reserved: Charge, now: Timestamp) -> Self {
        let spend = Spend {
            unreported_calls: 1,
            ..Spend::default()
        };
        Self {
            number,
            opened_at: now,
            currency: None,
            reserved,
            charged: None,
            spent: ModelSpend {
                model: model.into(),
                spend,
            },
            long_cache_write_tokens: None,
            attribution: Arc::default(),
        }
    }

    /// The reservation, until the call is settled.
    pub fn charge(&self) -> Charge {
        self.charged.unwrap_or(self.reserved)
    }

    pub fn is_free(&self) -> bool {
        self.spent.spend.is_empty()
    }

    /// Such a call counts for its task and its agent's own caps, but is in no daily row and under no Budget.
    pub fn is_booked_elsewhere(&self) -> bool {
        Sku::of(&self.attribution).is_booked_elsewhere
    }

    /// What it adds to its daily row: its spend, and what a later price or Budget needs to know.
    pub fn daily_spend(&self) -> Spend {
        let spend = &self.spent.spend;
        let currency = self.currency.unwrap_or(Currency::USD);
        let reported = Charge {
            tokens: spend.tokens.total_tokens,
            cost: spend.cost_in(currency.as_str()),
        };
        Spend {
            long_cache_write_tokens: self.long_cache_write_tokens.unwrap_or(0),
            surcharge: self.charge().minus(reported),
            ..spend.clone()
        }
    }

    /// `pricing` is that of the model that answered. Caps count the call by `raised`, if there are such prices.
    pub fn settle(&mut self, bill: Bill, pricing: Option<&Pricing>, raised: Option<&Pricing>) {
        let Bill::Due(Reported {
            model,
            tokens,
            long_cache_write_tokens,
            cost,
            is_priced_apart,
            is_final,
            extent,
            is_booked_elsewhere,
        }) = bill
        else {
            self.charged = Some(Charge::default());
            self.spent.spend = Spend::default();
            return;
        };
        // Pricing no tokens would show an unknown cost as zero.
        let mut priced = None;
        if let Some(prices) = pricing
            && tokens.total_tokens > 0
        {
            let cost = priced.insert(prices.cost(&tokens, long_cache_write_tokens.unwrap_or(0)));
            if is_priced_apart {
                cost.source = CostSource::Estimate;
            }
        }
        let mut cost = truer_cost(cost, priced.clone());
        let is_comparable = |cost: &&Cost| Currency::agree(self.currency, Currency::of(&cost.currency));
        let amount = cost
            .iter()
            .chain(&priced)
            .find(is_comparable)
            .map(|cost| cost.amount)
            .unwrap_or_default();
        let at_raised =
            raised.map(|prices| prices.cost(&tokens, long_cache_write_tokens.unwrap_or(0)).amount);
        let floor = match extent {
            _ if is_final => Charge::default(),
            Some(Extent {
                input_tokens,
                output_tokens,
            }) => Charge::at_most(input_tokens, output_tokens, raised.or(pricing)).min(self.reserved),
            None => self.reserved,
        };
        self.charged = Some(Charge {
            tokens: tokens.total_tokens.max(floor.tokens),
            cost: amount.max(floor.cost).max(at_raised.unwrap_or_default()),
        });

        if let Some(cost) = cost.as_mut()
            && !is_final
        {
            cost.source = CostSource::Estimate;
        }
        if let Some(model) = model {
            self.spent.model = model;
        }
        self.spent.spend = Spend {
            tokens,
            unreported_calls: u64::from(!is_final),
            cost,
            ..Spend::default()
        };
        self.long_cache_write_tokens = long_cache_write_tokens
            .map(|long| long.min(tokens.cache_write_tokens))
            .filter(|long| *long > 0);
        let sku = Sku {
            input: Some(InputBand::of(tokens.input_tokens, pricing)),
            is_priced_apart,
            is_booked_elsewhere,
            ..Sku::default()
        };
        self.attribution = Arc::new(sku.added_to(&self.attribution));
    }
}

/// What the provider reports beats the prices, unless it is zero or only a gateway's fee.
fn truer_cost(reported: Option<Cost>, priced: Option<Cost>) -> Option<Cost> {
    match (reported, priced) {
        (Some(fee), Some(priced))
            if fee.source == CostSource::Estimate || fee.amount == Amount::default() =>
        {
            let fee = if fee.currency == priced.currency {
                fee.amount
            } else {
                Amount::default()
            };
            Some(Cost {
                amount: priced.amount.plus(fee),
                ..priced
            })
        }
        (reported, priced) => reported.or(priced),
    }
}
