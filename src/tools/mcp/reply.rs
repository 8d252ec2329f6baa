//! Cuts an MCP server's reply down to what the agent uses, before anything parses it whole.

use std::{borrow::Cow, collections::HashSet, sync::LazyLock};

use regex::Regex;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::{
    conversation::{IMAGE_TYPES, text_in_file, truncate},
    http::Credentials,
};

/// What the model is told of a server's tools. It is more than any window takes.
pub(super) const DEFINITIONS_BYTES_MAX: usize = 2 << 20;
/// Of a message that is neither a result nor a list of tools.
const OTHER_BYTES_MAX: usize = 256 << 10;
const ITEMS_MAX: usize = 100_000;
/// Of the tools on one page that the agent does not use.
const OTHER_TOOLS_MAX: usize = 2000;
const OTHER_NAME_BYTES_MAX: usize = 128;
/// Of one result. The bytes are those of Base64.
const IMAGES_MAX: usize = 8;
const IMAGE_BYTES_MAX: usize = 4 << 20;

#[derive(PartialEq)]
pub(super) struct Condenser {
    pub credentials: Credentials,
    pub result_bytes: usize,
    /// Empty keeps them all.
    pub tool_names: Vec<String>,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    result: Option<Outcome<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Outcome<'a> {
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    structured_content: Option<&'a RawValue>,
    is_error: Option<bool>,
    result_type: Option<Cow<'a, str>>,
    tools: Option<&'a RawValue>,
    next_cursor: Option<Cow<'a, str>>,
}

/// A block of a result, or a tool of a list.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Item<'a> {
    #[serde(rename = "type", borrow)]
    kind: Option<Cow<'a, str>>,
    text: Option<Cow<'a, str>>,
    uri: Option<Cow<'a, str>>,
    name: Option<Cow<'a, str>>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
    #[serde(rename = "mimeType")]
    media_type: Option<String>,
    #[serde(borrow)]
    resource: Option<Resource<'a>>,
}

#[derive(Deserialize)]
struct Resource<'a> {
    text: Option<String>,
    #[serde(borrow)]
    blob: Option<&'a RawValue>,
    #[serde(rename = "mimeType")]
    media_type: Option<String>,
}

#[derive(Default)]
struct Images {
    blocks: Vec<Value>,
    bytes: usize,
}

impl Images {
    /// Gives the words that stand for it in the text.
    fn add(&mut self, media_type: &str, data: &RawValue) -> String {
        if self.blocks.len() == IMAGES_MAX || self.bytes + data.get().len() > IMAGE_BYTES_MAX {
            return "[an image is left out, as a result's images are too many or too large]".into();
        }
        self.bytes += data.get().len();
        let data: String = serde_json::from_str(data.get()).unwrap_or_default();
        self.blocks
            .push(json!({"type": "image", "mimeType": media_type, "data": data}));
        format!("[an image of type {media_type}]")
    }
}

fn words_of(block: Item, images: &mut Images) -> String {
    let (text, encoded, media_type) = match block.resource {
        Some(resource) => (resource.text, resource.blob, resource.media_type),
        None => (block.text.map(Cow::into_owned), block.data, block.media_type),
    };
    let media_type = media_type.unwrap_or_default();
    let decoded = || {
        text_in_file(
            &media_type,
            &serde_json::from_str::<Cow<str>>(encoded?.get()).ok()?,
        )
    };
    match (text.or_else(decoded), encoded, block.kind.as_deref()) {
        (Some(text), ..) => text,
        (_, Some(data), _) if IMAGE_TYPES.contains(&&*media_type) => images.add(&media_type, data),
        (.., Some("resource_link")) => format!("[resource: {}]", json!(block.uri)),
        (.., kind) => format!("[{} content left out]", kind.unwrap_or("unknown")),
    }
}

/// Whether structured content says nothing that the text does not. Most servers send the same in both, each
/// in its own layout, and the Python SDK wraps a plain value as `result`.
fn repeats(text: &str, data: &str) -> bool {
    static WORD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\[bfnrt]|-?\w+").expect("it is a valid pattern"));
    fn packed(json: &str) -> impl Iterator<Item = u8> {
        json.bytes().filter(|byte| !byte.is_ascii_whitespace())
    }
    /// One side may escape what the other does not.
    fn unescaped(json: &str) -> Cow<'_, str> {
        let parsed = json
            .contains(r"\u")
            .then(|| serde_json::from_str::<Value>(json).ok())
            .flatten();
        parsed.map_or(json.into(), |value| value.to_string().into())
    }
    if packed(text).eq(packed(data)) {
        return true;
    }
    // An escape is six bytes.
    if data.len() > 6 * text.len() + 16 {
        return false;
    }
    let (text, data) = (unescaped(text), unescaped(data));
    let is_word = |word: &&str| !word.starts_with('\\') && *word != "result";
    let words: HashSet<&str> = WORD.find_iter(&text).map(|found| found.as_str()).collect();
    WORD.find_iter(&data)
        .map(|found| found.as_str())
        .filter(is_word)
        .all(|word| words.contains(word))
}

impl Condenser {
    /// The same JSON-RPC message, small enough to parse, or why there is none.
    pub fn condense<'a>(&self, message: &'a str) -> Result<Cow<'a, str>, String> {
        let envelope = serde_json::from_str(message).ok();
        let (id, result) = match envelope {
            Some(Envelope {
                id: Some(id),
                result: Some(outcome),
            }) if id.get().len() <= OTHER_BYTES_MAX => {
                match (outcome.tools, outcome.content.or(outcome.structured_content)) {
                    (Some(tools), _) => (id, self.tools(tools, &outcome)?),
                    (None, Some(_)) => (id, self.result(&outcome)?),
                    (None, None) => return unchanged(message),
                }
            }
            _ => return unchanged(message),
        };
        Ok(format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#).into())
    }

    /// One text, and then the images that a model can take. Other content is named and left out.
    fn result(&self, outcome: &Outcome) -> Result<Value, String> {
        let mut text = String::new();
        let mut images = Images::default();
        let blocks = outcome.content.map(items).transpose()?.unwrap_or_default();
        for (index, block) in blocks.iter().enumerate() {
            let words = words_of(serde_json::from_str(block.get()).unwrap_or_default(), &mut images);
            if index == 0 {
                text = words
            } else {
                text.extend(["\n", &words])
            }
        }
        match outcome.structured_content.map(RawValue::get) {
            None if blocks.is_empty() => text = "[no output]".into(),
            Some(data) if blocks.is_empty() => text = data.into(),
            Some(data) if text.len() < self.result_bytes && !repeats(&text, data) => {
                text.extend(["\n", data])
            }
            _ => {}
        }
        let is_error = outcome.is_error == Some(true);
        let text = if is_error {
            self.credentials.redact_error(text)
        } else {
            self.credentials.redact(text)
        };
        let block = json!({"type": "text", "text": truncate(&text, self.result_bytes, u64::MAX)});
        let mut result = json!({"isError": is_error});
        result["content"] = [block].into_iter().chain(images.blocks).collect();
        Ok(with_type(result, outcome))
    }

    fn tools(&self, listed: &RawValue, outcome: &Outcome) -> Result<Value, String> {
        let is_wanted = |tool: &&RawValue| {
            let name = || serde_json::from_str::<Item>(tool.get()).ok()?.name;
            self.tool_names.is_empty()
                || name().is_some_and(|name| self.tool_names.iter().any(|wanted| *wanted == name))
        };
        let (kept, others): (Vec<&RawValue>, Vec<_>) = items(listed)?.into_iter().partition(is_wanted);
        if kept.iter().map(|tool| tool.get().len()).sum::<usize>() > DEFINITIONS_BYTES_MAX {
            return Err(too_many_tools());
        }
        // rmcp would refuse the whole list for one odd tool, or for a field that is not used here.
        let essentials = |tool: &&RawValue| {
            let mut tool: Value = serde_json::from_str(tool.get()).ok()?;
            let schema = tool
                .get_mut("inputSchema")
                .map(Value::take)
                .filter(Value::is_object);
            let mut essentials =
                json!({"name": tool["name"].as_str()?, "description": tool["description"].as_str()});
            essentials["inputSchema"] = schema.unwrap_or(json!({}));
            Some(essentials)
        };
        // The others' names are for the ToolServer's status.
        let name_alone = |tool: &&RawValue| {
            let name = serde_json::from_str::<Item>(tool.get())
                .ok()?
                .name
                .filter(|name| name.len() <= OTHER_NAME_BYTES_MAX)?;
            Some(json!({"name": name, "inputSchema": {}}))
        };
        let tools = kept
            .iter()
            .filter_map(essentials)
            .chain(others.iter().take(OTHER_TOOLS_MAX).filter_map(name_alone))
            .collect();
        let mut page = with_type(json!({"nextCursor": outcome.next_cursor}), outcome);
        page["tools"] = tools;
        Ok(page)
    }
}

pub(super) fn too_many_tools() -> String {
    format!(
        "its tools' definitions have more than {} MiB; pick some with toolNames",
        DEFINITIONS_BYTES_MAX >> 20
    )
}

fn with_type(mut result: Value, outcome: &Outcome) -> Value {
    if let Some(kind) = &outcome.result_type {
        result["resultType"] = json!(kind);
    }
    result
}

fn items(list: &RawValue) -> Result<Vec<&RawValue>, String> {
    struct Bounded;
    impl<'de> serde::de::Visitor<'de> for Bounded {
        type Value = Vec<&'de RawValue>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            write!(formatter, "a list of at most {ITEMS_MAX} items")
        }

        fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
            let mut items = Vec::new();
            while let Some(item) = list.next_element()? {
                items.push(item);
                if items.len() > ITEMS_MAX {
                    return Err(serde::de::Error::invalid_length(items.len(), &self));
                }
            }
            Ok(items)
        }
    }
    serde::Deserializer::deserialize_seq(list, Bounded).map_err(|error| format!("{:.200}", error.to_string()))
}

fn unchanged(message: &str) -> Result<Cow<'_, str>, String> {
    if message.len() > OTHER_BYTES_MAX {
        return Err(format!(
            "it is no result, and has more than {OTHER_BYTES_MAX} bytes"
        ));
    }
    Ok(message.into())
}

#[test]
fn structured_content_is_a_repeat_only_if_the_text_has_all_of_it() {
    assert!(
        repeats("{\n  \"a\": 1\n}", r#"{"a":1}"#)
            && repeats("Größe\n12", r#"{"result":"Gr\u00f6\u00dfe\n12"}"#)
    );
    assert!(
        !repeats("1 row found", r#"{"result":["田中"]}"#)
            && !repeats(r#"{"a": 1, "more": 2}"#, r#"{"a":-1}"#)
    );
}
