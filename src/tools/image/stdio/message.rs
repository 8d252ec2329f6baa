//! JSON-RPC as lines. Parameters and results pass as they were written, so no number is rounded.

use serde::Deserialize;
use serde_json::{json, value::RawValue};

#[derive(Deserialize)]
pub(super) struct Message<'a> {
    #[serde(borrow)]
    pub id: Option<&'a RawValue>,
    pub method: Option<String>,
    pub params: Option<&'a RawValue>,
    result: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
}

impl Message<'_> {
    pub fn outcome(&self) -> Outcome {
        match self.error {
            Some(error) => Outcome::Error(error.get().into()),
            None => Outcome::Result(self.result.map_or("{}", RawValue::get).into()),
        }
    }
}

/// Each holds JSON.
#[derive(Clone)]
pub(super) enum Outcome {
    Result(String),
    Error(String),
}

impl Outcome {
    pub fn unknown_method() -> Self {
        Self::Error(json!({"code": -32601, "message": "Method not found"}).to_string())
    }

    pub fn not_run(why: &str) -> Self {
        Self::Error(json!({"code": -32603, "message": format!("nothing was run: {why}")}).to_string())
    }

    pub fn reply_to(&self, id: &RawValue) -> String {
        match self {
            Self::Result(result) => format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#),
            Self::Error(error) => format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#),
        }
    }
}

/// With no `id`, it is a notification.
pub(super) fn request(id: Option<u64>, method: &str, params: Option<&str>) -> String {
    let id = id.map(|id| format!(r#""id":{id},"#)).unwrap_or_default();
    let params = params
        .map(|params| format!(r#","params":{params}"#))
        .unwrap_or_default();
    format!(r#"{{"jsonrpc":"2.0",{id}"method":{}{params}}}"#, json!(method))
}

/// JSON has line breaks only between its tokens.
pub(super) fn line(message: &str) -> String {
    message.replace(['\n', '\r'], " ") + "\n"
}

#[test]
fn a_request_is_one_line_and_keeps_its_numbers() {
    let params = "{\r\n\"n\": 12345678901234567890123, \"s\": \"a\\nb\"\n}";
    let written = line(&request(Some(7), "tools/\ncall", Some(params)));
    assert_eq!(
        written,
        "{\"jsonrpc\":\"2.0\",\"id\":7,\"method\":\"tools/\\ncall\",\"params\":{  \"n\": 12345678901234567890123, \"s\": \"a\\nb\" }}\n"
    );
}
