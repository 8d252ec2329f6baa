//! A request's structure and texts. It borrows what it can, and keeps every field that comes twice.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

use super::{fields::FIELDS_MAX, fold, twice, vocabulary};

/// Below the top, these hold the caller's own JSON, which the provider does not interpret.
const OPAQUE: &str = "input args arguments response json parameters inputschema parametersjsonschema schema jsonschema \
                      responseschema responsejsonschema inputexamples outputschema partmetadata parsed parsedarguments";
/// The same at any level.
const OPAQUE_ANYWHERE: &str = "metadata clientmetadata requestmetadata labels logitbias format toolchoice chattemplatekwargs structuredoutputs";

pub(super) enum Node<'a> {
    Text(Cow<'a, str>),
    List(Vec<Node<'a>>),
    /// By their folded names, in order. It has no nulls and nothing opaque.
    Object(Vec<(String, Node<'a>)>),
    Null,
    Other,
}

impl<'a> Node<'a> {
    pub fn parse(json: &'a str) -> serde_json::Result<Self> {
        serde_json::Deserializer::from_str(json).deserialize_map(NodeVisitor { is_top: true })
    }

    pub fn get(&self, folded: &str) -> &Self {
        let field = self.fields().iter().find(|(name, _)| name == folded);
        field.map_or(&Self::Null, |(_, node)| node)
    }

    pub fn fields(&self) -> &[(String, Self)] {
        if let Self::Object(fields) = self {
            fields
        } else {
            &[]
        }
    }

    /// One thing that stands in a list's place counts as its item.
    pub fn items(&self) -> &[Self] {
        match self {
            Self::List(items) => items,
            Self::Null => &[],
            one => std::slice::from_ref(one),
        }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self {
            Some(text)
        } else {
            None
        }
    }
}

impl<'de> Deserialize<'de> for Node<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor { is_top: false })
    }
}

struct NodeVisitor {
    is_top: bool,
}

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(Node::Text(text.into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Node::Text(text.to_owned().into()))
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Node::Null)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self::Value, E> {
        Ok(Node::Other)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self::Value, E> {
        Ok(Node::Other)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self::Value, E> {
        Ok(Node::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self::Value, E> {
        Ok(Node::Other)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            // A list of tokens may have a million numbers.
            if !matches!(item, Node::Other | Node::Null) {
                items.push(item);
            }
        }
        Ok(Node::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut fields = Vec::new();
        while let Some(name) = map.next_key::<Node>()? {
            let name = fold(name.text().unwrap_or_default()).map_err(A::Error::custom)?;
            let is_opaque =
                vocabulary::has(OPAQUE_ANYWHERE, &name) || (!self.is_top && vocabulary::has(OPAQUE, &name));
            let node = match is_opaque {
                true => map.next_value::<IgnoredAny>().map(|_| Node::Null)?,
                false => map.next_value()?,
            };
            fields.push((name, node));
            if fields.len() > FIELDS_MAX {
                return Err(A::Error::custom(format!(
                    "an object has over {FIELDS_MAX} fields"
                )));
            }
        }
        fields.sort_by(|a, b| a.0.cmp(&b.0));
        if let Some(pair) = fields.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return twice(&pair[0].0).map_err(A::Error::custom);
        }
        fields.retain(|(_, node)| !matches!(node, Node::Null));
        Ok(Node::Object(fields))
    }
}
