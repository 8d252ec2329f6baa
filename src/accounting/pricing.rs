use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Amount, Cost, CostSource, Currency, InputBand, Sku, Spend, Tokens};

/// What the model costs per million tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pricing {
    /// The ISO 4217 code of the prices' currency.
    #[serde(default = "us_dollars")]
    #[schemars(pattern(r"^[A-Z]{3}$"), extend("example" = "USD"))]
    pub currency: String,
    #[serde(flatten)]
    pub prices: Prices,
    /// Prices for long contexts. The highest tier that a call's input is above prices all of the call.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub tiers: Vec<Tier>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Prices {
    /// The price of a million input tokens: a decimal, quoted or not.
    pub input_per_million: Amount,
    /// The price of a million input tokens read from the cache. Defaults to the input price.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached_input_per_million: Option<Amount>,
    /// The price of a million input tokens written to the cache. Defaults to the input price.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_write_per_million: Option<Amount>,
    /// The same for the provider's longer cache lifetime: an hour for Claude, 12 hours at OpenAI.
    /// Defaults to the price of a cache write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub long_cache_write_per_million: Option<Amount>,
    /// The price of a million output or reasoning tokens: a decimal, quoted or not.
    pub output_per_million: Amount,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tier {
    /// The tier is for calls with more input tokens than this, cached ones included.
    #[schemars(extend("pattern" = "^[0-9]{1,12}$", "example" = 200_000))]
    pub above_input_tokens: Amount,
    #[serde(flatten)]
    pub prices: Prices,
}

pub fn us_dollars() -> String {
    "USD".into()
}

impl Prices {
    /// Input, cache reads, cache writes, long cache writes and output, with their defaults.
    fn in_full(&self) -> [Amount; 5] {
        let input = self.input_per_million;
        let write = self.cache_write_per_million.unwrap_or(input);
        [
            input,
            self.cached_input_per_million.unwrap_or(input),
            write,
            self.long_cache_write_per_million.unwrap_or(write),
            self.output_per_million,
        ]
    }

    /// The higher of each price.
    fn higher(&self, other: &Self) -> Self {
        let (ours, theirs) = (self.in_full(), other.in_full());
        let [input, read, write, long_write, output] =
            std::array::from_fn(|index| ours[index].max(theirs[index]));
        Self {
            input_per_million: input,
            cached_input_per_million: (read != input).then_some(read),
            cache_write_per_million: (write != input).then_some(write),
            long_cache_write_per_million: (long_write != write).then_some(long_write),
            output_per_million: output,
        }
    }

    fn amount(&self, tokens: &Tokens, long_cache_write_tokens: u64) -> Amount {
        let read = tokens.cached_input_tokens.min(tokens.input_tokens);
        let written = tokens.cache_write_tokens.min(tokens.input_tokens - read);
        let long = long_cache_write_tokens.min(written);
        let counts = [
            tokens.input_tokens - read - written,
            read,
            written - long,
            long,
            tokens.generated(),
        ];
        self.in_full()
            .into_iter()
            .zip(counts)
            .map(|(price, count)| price.for_tokens(count))
            .sum()
    }
}

impl Pricing {
    /// What a model with these prices, or with none, is charged in.
    pub fn currency_of(pricing: Option<&Self>) -> Currency {
        pricing
            .and_then(|pricing| Currency::of(&pricing.currency))
            .unwrap_or(Currency::USD)
    }

    /// Price lists such as LiteLLM's are by the token, and no model costs so little by the million.
    pub fn looks_per_token(&self) -> bool {
        let all = self.tiers.iter().map(|tier| &tier.prices).chain([&self.prices]);
        all.flat_map(|prices| [prices.input_per_million, prices.output_per_million])
            .any(|price| Amount::default() < price && price < Amount::scaled(1, 3))
    }

    pub fn cost(&self, tokens: &Tokens, long_cache_write_tokens: u64) -> Cost {
        Cost {
            amount: self
                .prices_for(tokens.input_tokens)
                .amount(tokens, long_cache_write_tokens),
            currency: self.currency.clone(),
            source: CostSource::PricingTable,
        }
    }

    /// What a row's calls cost at these prices. It is an estimate if the row does not say all that they go by.
    pub fn reprice(&self, spend: &Spend, sku: Sku) -> Cost {
        let band = sku.input.unwrap_or(InputBand::ANY);
        let prices = self.prices_for(band.above.saturating_add(1));
        let [.., write, long_write, _] = prices.in_full();
        let is_doubtful_without_sku = spend
            .cost
            .as_ref()
            .is_some_and(|cost| cost.source == CostSource::Estimate)
            || (spend.tokens.cache_write_tokens > 0 && write != long_write);
        let is_estimate = spend.unreported_calls > 0
            || sku.is_priced_apart
            || self.thresholds().any(|threshold| band.is_split_at(threshold))
            || (sku.input.is_none() && is_doubtful_without_sku);
        Cost {
            amount: prices.amount(&spend.tokens, spend.long_cache_write_tokens),
            currency: self.currency.clone(),
            source: if is_estimate {
                CostSource::Estimate
            } else {
                CostSource::PricingTable
            },
        }
    }

    /// The higher of each price in each tier, if any is below `floor`'s. Currencies are never converted.
    pub fn raised_to(&self, floor: &Self) -> Option<Self> {
        if self.currency != floor.currency {
            return None;
        }
        let thresholds: BTreeSet<u64> = self.thresholds().chain(floor.thresholds()).collect();
        let higher = |input_tokens| {
            self.prices_for(input_tokens)
                .higher(floor.prices_for(input_tokens))
        };
        let mut inputs = thresholds.iter().map(|threshold| threshold + 1).chain([0]);
        let undercuts = inputs.any(|input| higher(input).in_full() != self.prices_for(input).in_full());
        let tier = |threshold: &u64| Tier {
            above_input_tokens: Amount::scaled(*threshold, 0),
            prices: higher(threshold + 1),
        };
        undercuts.then(|| Self {
            currency: self.currency.clone(),
            prices: higher(0),
            tiers: thresholds.iter().map(tier).collect(),
        })
    }

    /// The input tokens above which each tier begins.
    pub fn thresholds(&self) -> impl Iterator<Item = u64> {
        self.tiers.iter().map(|tier| tier.above_input_tokens.floor())
    }

    /// The most that a call of at most this size can cost, whatever the cache does.
    pub fn ceiling(&self, input_tokens: u64, output_tokens: u64) -> Amount {
        let (input, output) = self.dearest(input_tokens);
        input
            .for_tokens(input_tokens)
            .plus(output.for_tokens(output_tokens))
    }

    /// How much output `amount` surely buys after this input.
    pub fn output_for(&self, amount: Amount, input_tokens: u64) -> u64 {
        amount
            .minus(self.ceiling(input_tokens, 0))
            .tokens_at(self.dearest(input_tokens).1)
    }

    /// The highest input and output prices that an input of at most this size can meet.
    fn dearest(&self, input_tokens: u64) -> (Amount, Amount) {
        let reachable = self
            .tiers_for(input_tokens)
            .map(|tier| &tier.prices)
            .chain([&self.prices]);
        reachable.fold(Default::default(), |(input, output): (Amount, Amount), prices| {
            let [inputs @ .., output_price] = prices.in_full();
            (
                inputs.into_iter().fold(input, Amount::max),
                output.max(output_price),
            )
        })
    }

    fn prices_for(&self, input_tokens: u64) -> &Prices {
        let highest = self
            .tiers_for(input_tokens)
            .max_by_key(|tier| tier.above_input_tokens);
        highest.map_or(&self.prices, |tier| &tier.prices)
    }

    fn tiers_for(&self, input_tokens: u64) -> impl Iterator<Item = &Tier> {
        self.tiers
            .iter()
            .filter(move |tier| Amount::scaled(input_tokens, 0) > tier.above_input_tokens)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::{Value, from_value, json};

    use super::*;

    fn cost(mut pricing: Value, long_cache_write_tokens: u64) -> String {
        pricing["inputPerMillion"] = 3.into();
        pricing["outputPerMillion"] = 15.into();
        let tokens = Tokens {
            cached_input_tokens: 600,
            cache_write_tokens: 100,
            ..Tokens::of(1000, 50, 20)
        };
        let pricing: Pricing = from_value(pricing).unwrap();
        let cost = pricing.cost(&tokens, long_cache_write_tokens);
        assert!(cost.amount <= pricing.ceiling(1000, 50));
        cost.to_string()
    }

    #[test]
    fn each_kind_of_token_has_its_price_and_a_missing_cache_price_is_the_input_price() {
        assert_eq!(cost(json!({}), 40), "0.00375 USD");
        let cached = json!({"cachedInputPerMillion": "0.30", "cacheWritePerMillion": 3.75, "longCacheWritePerMillion": 6});
        assert_eq!(
            [cost(cached.clone(), 0), cost(cached, 40)],
            ["0.002205 USD", "0.002295 USD"]
        );
    }

    fn any_pricing(thresholds: &'static [u64]) -> impl Strategy<Value = Pricing> {
        let price = || (0..2000u64).prop_map(|cents| Amount::scaled(cents, 2));
        let maybe = move || prop::option::of(price());
        let prices = move || {
            (price(), maybe(), maybe(), maybe(), price()).prop_map(
                |(input, read, write, long_write, output)| Prices {
                    input_per_million: input,
                    cached_input_per_million: read,
                    cache_write_per_million: write,
                    long_cache_write_per_million: long_write,
                    output_per_million: output,
                },
            )
        };
        let tiers = prop::collection::btree_map(prop::sample::select(thresholds), prices(), 0..3);
        (prices(), tiers).prop_map(|(prices, tiers)| Pricing {
            currency: "USD".into(),
            prices,
            tiers: tiers
                .into_iter()
                .map(|(above, prices)| Tier {
                    above_input_tokens: Amount::scaled(above, 0),
                    prices,
                })
                .collect(),
        })
    }

    /// With its long cache writes.
    fn any_call() -> impl Strategy<Value = (Tokens, u64)> {
        let input = prop_oneof![1..400_000u64, 199_999..200_002u64];
        (input, 0..4u64, 0..3u64, 0..5000u64).prop_map(|(input, cached, lifetime, output)| {
            let tokens = Tokens {
                cached_input_tokens: input * cached / 8,
                cache_write_tokens: input / 4,
                ..Tokens::of(input, output, 0)
            };
            (tokens, tokens.cache_write_tokens * lifetime / 2)
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(16), failure_persistence: None, ..Default::default() })]

        #[test]
        fn rows_are_repriced_to_the_sum_of_their_calls_or_marked(
            wrong in any_pricing(&[50_000, 200_000]),
            right in any_pricing(&[50_000, 128_000, 200_000, 272_000]),
            calls in prop::collection::vec(any_call(), 1..30),
        ) {
            let mut rows = std::collections::BTreeMap::<_, (Spend, Amount)>::new();
            for (tokens, long) in calls {
                let sku = Sku { input: Some(InputBand::of(tokens.input_tokens, Some(&wrong))), ..Sku::default() };
                let (spend, owed) = rows.entry(sku.added_to(&Default::default())).or_default();
                spend.add(&Spend { tokens, long_cache_write_tokens: long, ..Spend::default() });
                *owed = owed.plus(right.cost(&tokens, long).amount);
            }
            let is_unusual = |pricing: &Pricing| pricing.thresholds().any(|threshold| threshold == 50_000);
            for (attribution, (spend, owed)) in rows {
                let cost = right.reprice(&spend, Sku::of(&attribution));
                match cost.source {
                    CostSource::Estimate => prop_assert!(is_unusual(&right) && !is_unusual(&wrong)),
                    _ => prop_assert_eq!(cost.amount, owed),
                }
            }
        }

        #[test]
        fn raised_prices_charge_no_call_less_than_either(
            own in any_pricing(&[1000, 200_000]),
            floor in any_pricing(&[128_000, 200_000]),
            (tokens, long) in any_call(),
        ) {
            let amount = |pricing: &Pricing| pricing.cost(&tokens, long).amount;
            let raised = own.raised_to(&floor).unwrap_or(own.clone());
            prop_assert!(amount(&raised) >= amount(&own).max(amount(&floor)));
            prop_assert_eq!(raised.raised_to(&floor), None);
        }
    }

    #[test]
    fn the_highest_tier_that_the_input_is_above_prices_the_whole_call() {
        let tier = |above: u64, price: u64| json!({"aboveInputTokens": above, "inputPerMillion": price, "outputPerMillion": price});
        assert_eq!(
            cost(
                json!({"tiers": [tier(999, 20), tier(1000, 40), tier(500, 10)]}),
                0
            ),
            "0.021 USD"
        );
    }
}
