//! What a call is bought as. Daily rows are split by it, so that they can be priced again.
//!
//! It is kept among an attribution's labels, which every release keeps rows apart by. So a rollback merges no rows.

use std::{collections::BTreeMap, fmt};

use super::{Attribution, Pricing};

const PREFIX: &str = "sku.cardinal.dev/";
const PROVIDER: &str = "sku.cardinal.dev/provider";
const MODEL_CONFIG: &str = "sku.cardinal.dev/model-config";
const MODEL: &str = "sku.cardinal.dev/model";
const INPUT_TOKENS: &str = "sku.cardinal.dev/input-tokens";
const PRICED_APART: &str = "sku.cardinal.dev/priced-apart";
const BOOKED_ELSEWHERE: &str = "sku.cardinal.dev/booked-elsewhere";
const SPENDER: &str = "sku.cardinal.dev/spender";

/// Where providers' tiers begin. Rows are split at each, as a price that is wrong may lack its tiers.
const USUAL_TIERS: [u64; 7] = [32_000, 100_000, 128_000, 200_000, 256_000, 272_000, 512_000];

/// A text is empty in rows that were written without it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sku<'a> {
    pub provider: &'a str,
    pub model_config: &'a str,
    /// As the ModelConfig names it.
    pub model: &'a str,
    pub input: Option<InputBand>,
    /// As `Reported` has it.
    pub is_priced_apart: bool,
    /// Likewise.
    pub is_booked_elsewhere: bool,
    /// In a shared model's store, whose call it is, as `NAMESPACE/NAME`.
    pub spender: &'a str,
}

/// Calls with more input tokens than `above`, and at most `up_to`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InputBand {
    pub above: u64,
    pub up_to: u64,
}

impl InputBand {
    pub const ANY: Self = Self {
        above: 0,
        up_to: u64::MAX,
    };

    pub fn of(input_tokens: u64, pricing: Option<&Pricing>) -> Self {
        let edges = pricing
            .into_iter()
            .flat_map(Pricing::thresholds)
            .chain(USUAL_TIERS);
        edges.fold(Self::ANY, |band, edge| match edge < input_tokens {
            true => Self {
                above: band.above.max(edge),
                ..band
            },
            false => Self {
                up_to: band.up_to.min(edge),
                ..band
            },
        })
    }

    /// Whether a tier that begins here has some of the calls, and not all.
    pub fn is_split_at(self, threshold: u64) -> bool {
        self.above < threshold && threshold < self.up_to
    }

    fn parse(text: &str) -> Option<Self> {
        let (above, up_to) = text.split_once('-')?;
        Some(Self {
            above: above.parse().ok()?,
            up_to: if up_to.is_empty() {
                u64::MAX
            } else {
                up_to.parse().ok()?
            },
        })
    }
}

impl fmt::Display for InputBand {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.up_to {
            u64::MAX => write!(formatter, "{}-", self.above),
            up_to => write!(formatter, "{}-{up_to}", self.above),
        }
    }
}

impl<'a> Sku<'a> {
    pub fn of(attribution: &'a Attribution) -> Self {
        let label = |key| attribution.labels.get(key).map_or("", String::as_str);
        Self {
            provider: label(PROVIDER),
            model_config: label(MODEL_CONFIG),
            model: label(MODEL),
            input: InputBand::parse(label(INPUT_TOKENS)),
            is_priced_apart: !label(PRICED_APART).is_empty(),
            is_booked_elsewhere: !label(BOOKED_ELSEWHERE).is_empty(),
            spender: label(SPENDER),
        }
    }

    /// The attribution, with what is known here.
    pub fn added_to(self, attribution: &Attribution) -> Attribution {
        let mut attribution = attribution.clone();
        let flag = |is_set: bool| if is_set { "true".into() } else { String::new() };
        let labels = [
            (PROVIDER, self.provider.into()),
            (MODEL_CONFIG, self.model_config.into()),
            (MODEL, self.model.into()),
            (
                INPUT_TOKENS,
                self.input.map(|band| band.to_string()).unwrap_or_default(),
            ),
            (PRICED_APART, flag(self.is_priced_apart)),
            (BOOKED_ELSEWHERE, flag(self.is_booked_elsewhere)),
            (SPENDER, self.spender.into()),
        ];
        let known = labels.into_iter().filter(|(_, value)| !value.is_empty());
        attribution
            .labels
            .extend(known.map(|(key, value)| (key.into(), value)));
        attribution
    }

    /// Takes the spender out, for a record that names it already.
    pub fn take_spender(attribution: &mut Attribution) -> Option<String> {
        attribution.labels.remove(SPENDER)
    }

    /// Those of the labels that are not a SKU's.
    pub fn other_labels(labels: &BTreeMap<String, String>) -> impl Iterator<Item = (&String, &String)> {
        labels.iter().filter(|(key, _)| !key.starts_with(PREFIX))
    }
}
