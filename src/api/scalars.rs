//! Field types that carry their own validation.

use std::{borrow::Cow, fmt, ops::Deref};

use jiff::{SignedDuration, civil::Date};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;

use crate::accounting::Amount;

pub(super) fn rule(rule: &str, message: &str) -> Value {
    serde_json::json!([{"rule": rule, "message": message}])
}

/// The rule that no two items of a list share a value of `field`.
pub(super) fn unique(field: &str) -> Value {
    rule(
        &format!("self.all(a, self.exists_one(b, a.{field} == b.{field}))"),
        &format!("each item needs its own {field}"),
    )
}

/// Declares a string that the schema constrains.
macro_rules! text {
    ($name:ident, $schema:tt) => {
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(pub String);

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                let mut schema = json_schema!($schema);
                schema.insert("type".into(), "string".into());
                schema
            }
        }
    };
}

/// A UTC day. Kustomize rewrites one that is not quoted as its midnight.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Day(pub Date);

impl<'de> Deserialize<'de> for Day {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.trim_end_matches("T00:00:00Z")
            .parse()
            .map(Self)
            .map_err(D::Error::custom)
    }
}

impl JsonSchema for Day {
    fn schema_name() -> Cow<'static, str> {
        "Day".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let in_any_year =
            "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
        let pattern =
            format!("^20([0-9]{{2}}-({in_any_year})|([02468][048]|[13579][26])-02-29)(T00:00:00Z)?$");
        json_schema!({"type": "string", "example": "2027-01-15", "maxLength": 20, "pattern": pattern})
    }
}

pub(super) const SERVICE_NAME: &str = "^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$";

text!(ObjectName, {"example": "my-name", "maxLength": 253, "pattern": r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"});
text!(ModelName, {"example": "cluster/my-name", "maxLength": 253, "pattern": r"^(cluster/)?[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"});
text!(NamespaceName, {"maxLength": 63, "pattern": "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"});
text!(ServiceName, {"example": "my-name", "maxLength": 63, "pattern": SERVICE_NAME});
text!(SchemaName, {"example": "my_agent", "maxLength": 63, "pattern": "^[a-z_][-_a-z0-9]*$"});
text!(SecretKey, {"maxLength": 253, "pattern": r"^\.?[-_a-zA-Z0-9][-._a-zA-Z0-9]*$"});
text!(HeaderName, {"maxLength": 128, "pattern": "^[-_A-Za-z0-9]+$"});
text!(HeaderValue, {"maxLength": 4096, "pattern": "^[ -~]*$"});
text!(LabelValue, {"maxLength": 63, "pattern": "^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$"});
text!(ImageName, {"example": "registry.example.com/reviewer:3", "maxLength": 512, "pattern": "^[!-~]+$"});
text!(UrlPath, {"example": "/mcp", "maxLength": 1024, "pattern": "^/[-/._~%A-Za-z0-9]*$"});
text!(ToolName, {"minLength": 1, "maxLength": 128});
text!(ShortString, {"minLength": 1, "maxLength": 256});
text!(LongString, {"minLength": 1, "maxLength": 4096});
text!(HttpUrl, {
    "maxLength": 2048,
    "x-kubernetes-validations": rule(
        "self.matches('^https?://[^/?#@ ]+([/?][^# ]*)?$') && isURL(self)",
        "must be an http or https URL with no credentials or fragment",
    ),
});

/// A whole number from `MIN` to `MAX`, quoted or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct BoundedInt<const MIN: u64, const MAX: u64>(pub u64);

impl<'de, const MIN: u64, const MAX: u64> Deserialize<'de> for BoundedInt<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = Amount::deserialize(deserializer)?.to_whole();
        let in_range = number.filter(|number| (MIN..=MAX).contains(number));
        in_range
            .map(Self)
            .ok_or_else(|| D::Error::custom(Self::expectation()))
    }
}

impl<const MIN: u64, const MAX: u64> BoundedInt<MIN, MAX> {
    fn expectation() -> String {
        format!("must be a whole number from {MIN} to {MAX}")
    }
}

impl<const MIN: u64, const MAX: u64> JsonSchema for BoundedInt<MIN, MAX> {
    fn schema_name() -> Cow<'static, str> {
        format!("Whole{MIN}To{MAX}").into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let in_range = format!("int(self) >= {MIN} && int(self) <= {MAX}");
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "example": MIN.max(1),
            "maxLength": 18,
            "pattern": "^[0-9]+$",
            "x-kubernetes-validations": rule(&in_range, &Self::expectation()),
        })
    }
}

/// A length of time above zero, such as `90s` or `1h30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Duration(pub std::time::Duration);

impl Duration {
    pub const fn seconds(seconds: u64) -> Self {
        Self(std::time::Duration::from_secs(seconds))
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let signed = SignedDuration::try_from(self.0).map_err(|_| fmt::Error)?;
        formatter.write_str(&format!("{signed:#}").replace(' ', ""))
    }
}

impl Serialize for Duration {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Duration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let span = jiff::Span::deserialize(deserializer)?;
        let duration = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours());
        Ok(Self(duration.map_err(D::Error::custom)?.unsigned_abs()))
    }
}

impl JsonSchema for Duration {
    fn schema_name() -> Cow<'static, str> {
        "Duration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let valid = "self.matches('^([0-9]{1,4}d)?([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?([0-9]{1,5}ms)?$') && self.matches('[1-9]')";
        json_schema!({
            "type": "string",
            "example": "30s",
            "maxLength": 32,
            "x-kubernetes-validations": rule(valid, "must be a duration above zero, such as 90s, 15m, 1h30m or 30d"),
        })
    }
}

/// A Kubernetes quantity, such as `500m`, `0.5` or `1Gi`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Quantity(pub String);

impl Quantity {
    pub fn amount(&self) -> Amount {
        let (number, suffix) = self
            .0
            .split_at(self.0.find(char::is_alphabetic).unwrap_or(self.0.len()));
        let number = number.parse::<Amount>().unwrap_or_default();
        let base = if suffix.ends_with('i') { 1024u64 } else { 1000 };
        match suffix.chars().next() {
            None => number,
            Some('m') => number.fraction(1, 1000),
            Some(prefix) => number.fraction(
                base.pow("KMGT".find(prefix.to_ascii_uppercase()).unwrap_or(0) as u32 + 1),
                1,
            ),
        }
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(Self(text)),
            number => Amount::deserialize(number)
                .map(|plain| Self(plain.to_string()))
                .map_err(D::Error::custom),
        }
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = Amount::json_schema(generator);
        schema.insert("example".into(), "1Gi".into());
        schema.insert(
            "pattern".into(),
            r"^[0-9]{1,15}(\.[0-9]{1,3})?(m|k|[MGT]|[KMGT]i)?$".into(),
        );
        schema
    }
}
