//! The JSON-RPC 2.0 envelope.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json, value::RawValue};

use super::{Error, ErrorKind};

/// Every event of a stream repeats the id.
const ID_BYTES_MAX: usize = 256;

#[derive(Debug, Deserialize)]
pub struct Request<'a> {
    #[serde(default)]
    pub id: Value,
    #[serde(default)]
    jsonrpc: Value,
    #[serde(default)]
    method: Value,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
}

impl<'a> Request<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, Error> {
        let request: Self = serde_json::from_slice(body).map_err(|error| {
            let kind = if error.is_data() { ErrorKind::InvalidRequest } else { ErrorKind::Parse };
            kind.because(format!("the body is not a JSON-RPC request: {error}"))
        })?;
        // Serde would also read a struct from an array, which here is a batch.
        if body.trim_ascii_start().starts_with(b"[") {
            return Err(ErrorKind::InvalidRequest.because("batches are not supported"));
        }
        match &request.id {
            Value::Number(_) => Ok(request),
            Value::String(id) if id.len() <= ID_BYTES_MAX => Ok(request),
            _ => Err(ErrorKind::InvalidRequest
                .because(format!("`id` must be a number, or a string of at most {ID_BYTES_MAX} bytes"))),
        }
    }

    pub fn method(&self) -> Result<&str, Error> {
        if self.jsonrpc != "2.0" {
            return Err(ErrorKind::InvalidRequest.because("`jsonrpc` must be \"2.0\""));
        }
        self.method.as_str().ok_or_else(|| ErrorKind::InvalidRequest.because("`method` must be a string"))
    }

    pub fn params<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let text = self.params.map_or("{}", RawValue::get);
        if !text.starts_with('{') {
            return Err(ErrorKind::InvalidParams.because("`params` must be an object"));
        }
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text))
            .map_err(|error| ErrorKind::InvalidParams.because(format!("invalid params: {error}")))
    }
}

#[derive(Serialize)]
pub struct Success<'a, T> {
    jsonrpc: &'static str,
    id: &'a Value,
    result: T,
}

pub fn success<T: Serialize>(id: &Value, result: T) -> Success<'_, T> {
    Success { jsonrpc: "2.0", id, result }
}

pub fn failure(id: &Value, error: &Error) -> Value {
    let (code, reason) = error.kind.identity();
    let info = json!({
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": reason,
        "domain": "a2a-protocol.org",
    });
    json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": error.message, "data": [info]}})
}

/// A response, as a client reads it.
#[derive(Debug, Deserialize)]
pub struct Response<T> {
    pub result: Option<T>,
    pub error: Option<RemoteError>,
}

#[derive(Debug, Deserialize, thiserror::Error)]
#[error("{message} (code {code})")]
pub struct RemoteError {
    pub code: i32,
    pub message: String,
}
