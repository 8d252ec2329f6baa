//! Parameters and rows, which hold text, integers and bytes.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    memory::{MEMORY, Need, json_weight},
    store::{Result, StoreError, failed, from_stored_json},
};

/// Less than this is read however short memory is, so that endings can always be stored.
pub const UNWEIGHED_BYTES: usize = 128 << 10;

pub fn short_of_memory() -> StoreError {
    failed("the agent has too little memory left to read this; try again, or raise its memory limit")
}

/// A statement's parameter. PostgreSQL needs to know the type of a null.
pub enum Param<'a> {
    Integer(Option<i64>),
    Text(Option<Cow<'a, str>>),
    Bytes(Vec<u8>),
}

impl Param<'_> {
    pub fn into_owned(self) -> Param<'static> {
        match self {
            Self::Integer(number) => Param::Integer(number),
            Self::Text(text) => Param::Text(text.map(|text| text.into_owned().into())),
            Self::Bytes(bytes) => Param::Bytes(bytes),
        }
    }
}

pub fn text(text: &str) -> Param<'_> {
    Param::Text(Some(text.into()))
}

pub fn maybe_text(text: Option<&str>) -> Param<'_> {
    Param::Text(text.map(Cow::from))
}

pub fn json(value: &(impl Serialize + ?Sized)) -> Param<'static> {
    Param::Text(Some(
        serde_json::to_string(value)
            .expect("stored values have only string keys")
            .into(),
    ))
}

pub fn integer(number: impl TryInto<i64>) -> Param<'static> {
    Param::Integer(Some(number.try_into().unwrap_or(i64::MAX)))
}

/// Microseconds since 1970.
pub fn time(time: impl Into<Option<Timestamp>>) -> Param<'static> {
    Param::Integer(time.into().map(|time| time.as_microsecond()))
}

#[derive(Clone, Debug)]
pub enum Cell {
    Null,
    Integer(i64),
    Text(String),
    Bytes(Vec<u8>),
}

pub struct Row(pub Vec<Cell>);

impl Row {
    pub fn maybe_text(&self, column: usize) -> Option<&str> {
        if let Some(Cell::Text(text)) = self.0.get(column) {
            Some(text)
        } else {
            None
        }
    }

    pub fn text(&self, column: usize) -> Result<&str> {
        self.maybe_text(column)
            .ok_or_else(|| failed("a stored value is not text"))
    }

    pub fn blob(&self, column: usize) -> Result<&[u8]> {
        match self.0.get(column) {
            Some(Cell::Bytes(bytes)) => Ok(bytes),
            _ => Err(failed("a stored value is not bytes")),
        }
    }

    pub fn integer(&self, column: usize) -> Result<i64> {
        match self.0.get(column) {
            Some(Cell::Integer(number)) => Ok(*number),
            _ => Err(failed("a stored value is not an integer")),
        }
    }

    pub fn time(&self, column: usize) -> Result<Timestamp> {
        Timestamp::from_microsecond(self.integer(column)?).map_err(failed)
    }

    pub fn json<T: DeserializeOwned>(&self, column: usize) -> Result<T> {
        let text = self.text(column)?;
        if text.len() >= UNWEIGHED_BYTES && !MEMORY.has_room(Need::Reading, json_weight(text.as_bytes())) {
            return Err(short_of_memory());
        }
        from_stored_json(text).map_err(|error| StoreError::Unreadable(error.to_string()))
    }

    /// `None` for a null.
    pub fn maybe_json<T: DeserializeOwned>(&self, column: usize) -> Result<Option<T>> {
        self.maybe_text(column).map(|_| self.json(column)).transpose()
    }

    pub fn bytes(&self) -> usize {
        let bytes = |cell: &Cell| match cell {
            Cell::Text(text) => text.len(),
            Cell::Bytes(bytes) => bytes.len(),
            Cell::Null | Cell::Integer(_) => 0,
        };
        self.0.iter().map(bytes).sum()
    }
}
