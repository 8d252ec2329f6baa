use std::{borrow::Cow, fmt, str::FromStr};

use rust_decimal::{Decimal, prelude::ToPrimitive};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;

/// A decimal that is never negative. It is read quoted or not, and always written quoted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount(Decimal);

impl Amount {
    /// `units` × 10^-`scale`.
    pub fn scaled(units: u64, scale: u32) -> Self {
        Self(Decimal::from_i128_with_scale(units.into(), scale))
    }

    pub fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    /// Stops at zero.
    pub fn minus(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0).max(Decimal::ZERO))
    }

    /// Rounded down to few enough digits to survive as a JSON number.
    pub fn fraction(self, numerator: u64, denominator: u64) -> Self {
        let exact = self
            .0
            .saturating_mul(numerator.into())
            .checked_div(denominator.into());
        Self(exact.unwrap_or_default().trunc_with_scale(9))
    }

    /// Rounded down.
    pub fn percent_of(self, whole: Self) -> u64 {
        self.0
            .saturating_mul(100.into())
            .checked_div(whole.0)
            .map_or(u64::MAX, |share| Self(share).floor())
    }

    /// For a price by the token. It is rounded, as tables hold binary fractions.
    pub fn per_million(self) -> Self {
        Self(self.0.saturating_mul(1_000_000.into())).rounded()
    }

    /// To as many places as any price has.
    pub fn rounded(self) -> Self {
        Self(self.0.round_dp(10))
    }

    pub fn floor(self) -> u64 {
        self.0.floor().to_u64().unwrap_or(u64::MAX)
    }

    pub fn to_whole(self) -> Option<u64> {
        self.0.to_u64().filter(|_| self.0.is_integer())
    }

    /// For wire formats that demand a JSON number. Exact up to 15 significant digits.
    pub fn to_f64(self) -> f64 {
        let nearest = self.to_string().parse().ok();
        nearest.or(self.0.to_f64()).unwrap_or_default()
    }

    /// How many tokens this buys at a price per million.
    pub(super) fn tokens_at(self, price: Self) -> u64 {
        let tokens = self.0.saturating_mul(1_000_000.into()).checked_div(price.0);
        tokens
            .and_then(|tokens| tokens.floor().to_u64())
            .unwrap_or(u64::MAX)
    }

    /// What tokens cost at this price per million.
    pub(super) fn for_tokens(self, tokens: u64) -> Self {
        Self(self.0.saturating_mul(Self::scaled(tokens, 6).0))
    }
}

impl std::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Self::plus)
    }
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Decimal::from_str(text)
            .or_else(|_| Decimal::from_scientific(text))
            .ok()
            .filter(|amount| *amount >= Decimal::ZERO)
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a decimal of zero or more"))
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.normalize().fmt(formatter)
    }
}

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        }
        .map_err(D::Error::custom)
    }
}

impl JsonSchema for Amount {
    fn schema_name() -> Cow<'static, str> {
        "Amount".into()
    }

    /// `int-or-string` refuses 0.5, so the field has no type, and each wrong type is ruled out.
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-preserve-unknown-fields": true,
            "example": "0.5",
            "minimum": 0,
            "maximum": 999_999_999_999_u64,
            "pattern": r"^([0-9]{1,12}(\.[0-9]{1,15})?|\.[0-9]{1,15})$",
            "minProperties": 1, "maxProperties": 0,
            "minItems": 1, "maxItems": 0,
            "not": {"enum": [true, false]},
        })
    }
}

/// An ISO 4217 code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Currency([u8; 3]);

impl Currency {
    /// Providers that report a cost report dollars.
    pub const USD: Self = Self(*b"USD");

    pub fn of(code: &str) -> Option<Self> {
        code.as_bytes().try_into().ok().map(Self)
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }

    /// Whether amounts may be added. Those stored without a currency were in whichever was in use.
    pub fn agree(one: Option<Self>, other: Option<Self>) -> bool {
        one.zip(other).is_none_or(|(one, other)| one == other)
    }
}

impl Serialize for Currency {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for Currency {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::of(&String::deserialize(deserializer)?)
            .ok_or_else(|| D::Error::custom("a currency has three letters"))
    }
}

// Ordered from strongest to weakest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CostSource {
    Provider,
    PricingTable,
    Estimate,
}

/// An amount of money, and how far it can be trusted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    /// The amount, as a decimal.
    #[schemars(with = "String")]
    pub amount: Amount,
    /// The ISO 4217 code of the currency.
    pub currency: String,
    /// The weakest source in the sum: `provider` (billed), `pricing_table` (tokens times the
    /// ModelConfig's prices) or `estimate` (some part is unknown).
    pub source: CostSource,
}

impl fmt::Display for Cost {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.source == CostSource::Estimate {
            "~"
        } else {
            ""
        };
        write!(formatter, "{mark}{} {}", self.amount, self.currency)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_decimal_reads_the_same_quoted_or_not() {
        for (written, expected) in [
            (json!("0.30"), "0.3"),
            (json!(0.30), "0.3"),
            (json!(3), "3"),
            (json!(".5"), "0.5"),
            (json!(1e-7), "0.0000001"),
        ] {
            assert_eq!(from_value::<Amount>(written).unwrap().to_string(), expected);
        }
        for wrong in [json!(-1), json!("1,5"), json!(true), json!([1]), json!(1e300)] {
            assert!(from_value::<Amount>(wrong.clone()).is_err(), "{wrong}");
        }
    }
}
