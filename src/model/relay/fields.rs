//! A JSON object whose fields can be changed, while the others keep the caller's bytes.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{DeserializeOwned, MapAccess, Visitor},
};
use serde_json::value::{RawValue, to_raw_value};

use super::{Result, Unmeterable, fold, twice};

/// Far more than any API has.
pub(super) const FIELDS_MAX: usize = 256;

/// By their folded names, each with its name as written.
#[derive(Clone, Default)]
pub(super) struct Fields<'a>(BTreeMap<String, (String, Cow<'a, RawValue>)>);

impl<'a> Fields<'a> {
    pub fn parse(json: &'a str) -> Result<Self> {
        let mut fields = Self::default();
        for (name, value) in serde_json::from_str::<Entries>(json)?.0 {
            if let Some((name, _)) = fields.0.insert(fold(&name)?, (name, Cow::Borrowed(value))) {
                return twice(&name);
            }
        }
        Ok(fields)
    }

    /// `None` for a null too.
    pub fn raw(&self, name: &str) -> Option<&str> {
        let (_, value) = self.0.get(&fold(name).ok()?)?;
        Some(value.get()).filter(|json| *json != "null")
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let value = self.raw(name).map(serde_json::from_str).transpose();
        value.map_err(|_| Unmeterable(format!("\"{name}\" must be {expected}")))
    }

    /// It is empty if there is no such field.
    pub fn object(&self, name: &str) -> Result<Fields<'_>> {
        self.raw(name).map_or(Ok(Fields::default()), Fields::parse)
    }

    /// It replaces the field in any spelling.
    pub fn set(&mut self, name: &str, value: impl Serialize) {
        let value = to_raw_value(&value).expect("it has only string keys");
        self.0
            .insert(fold(name).unwrap_or_default(), (name.into(), Cow::Owned(value)));
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(&fold(name).unwrap_or_default());
    }

    /// Changes an object inside this one, which it makes if need be.
    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut Fields) -> Result<()>) -> Result<()> {
        let mut inner = self.object(name)?;
        change(&mut inner)?;
        let value = to_raw_value(&inner)?;
        self.set(name, value);
        Ok(())
    }

    /// Takes out those whose folded names are not wanted, and gives each one's folded name, name and JSON.
    pub fn keep(&mut self, is_wanted: impl Fn(&str) -> bool) -> Vec<(String, String, Cow<'a, RawValue>)> {
        let others = self.0.extract_if(.., |folded, _| !is_wanted(folded));
        others
            .map(|(folded, (name, value))| (folded, name, value))
            .collect()
    }

    pub fn to_json(&self) -> Vec<u8> {
        let bytes = self
            .0
            .values()
            .map(|(name, value)| name.len() + value.get().len() + 4);
        let mut json = Vec::with_capacity(bytes.sum::<usize>() + 2);
        serde_json::to_writer(&mut json, self).expect("it has only string keys");
        json
    }
}

impl Serialize for Fields<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.values().map(|(name, value)| (name, value)))
    }
}

/// A map would hide a name that comes twice.
#[derive(Default)]
struct Entries<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Entries<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Entries<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "an object of at most {FIELDS_MAX} fields")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
            if self.0.len() > FIELDS_MAX {
                return Err(serde::de::Error::invalid_length(self.0.len(), &self));
            }
        }
        Ok(self)
    }
}
