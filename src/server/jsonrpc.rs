//! The JSON-RPC binding, of A2A 1.0 and 0.3.

use std::sync::Arc;

use axum::{body::Body, extract::State, http::request::Parts, response::Response};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Server,
    methods::Operation,
    requests,
    responses::{self, Envelope},
};
use crate::a2a::{self, Error, ErrorKind, Version, jsonrpc, v03};

pub async fn handle(State(server): State<Arc<Server>>, head: Parts, body: Body) -> Response {
    let mut id = Value::Null;
    let response = answer(&server, &head, body, &mut id).await.unwrap_or_else(|error| failure(&id, &error));
    requests::echo_extensions(&head.headers, response)
}

/// A2A's errors travel with status 200. Those that proxies and clients act on have their own.
pub fn failure(id: &Value, error: &Error) -> Response {
    let is_for_http = matches!(
        error.kind,
        ErrorKind::Unauthenticated
            | ErrorKind::PermissionDenied
            | ErrorKind::TooLarge
            | ErrorKind::Unavailable
    );
    responses::failure(if is_for_http { error.kind.codes().http } else { 200 }, &jsonrpc::failure(id, error))
}

/// Sets `id` as soon as it is known, for the error that may follow.
async fn answer(server: &Server, head: &Parts, body: Body, id: &mut Value) -> Result<Response, Error> {
    let caller = server.gate.caller(&head.headers, &server.runtime.config().bundle).await?;
    let body = requests::read_body(body).await?;
    let request = jsonrpc::Request::parse(&body).map_err(|error| requests::blame_media_type(head, error))?;
    id.clone_from(&request.id);
    let (method, params) = (request.method()?, request.params()?);
    let (operation, v03_method) = match requests::version(head)? {
        Version::Current => {
            (Operation::parse(method, &mut serde_json::Deserializer::from_str(params))?, None)
        }
        Version::V03 => {
            let method = v03::method_up(method).ok_or_else(|| unknown_in_v03(method))?;
            let params = serde_json::from_str(params)
                .map_err(|error| ErrorKind::InvalidParams.because(format!("invalid params: {error}")))?;
            (Operation::parse(method, v03::params_up(method, params))?, Some(method))
        }
    };
    let answer = server.methods.call(caller, operation.traced(&head.headers), v03_method.is_some()).await?;
    Ok(responses::answer(answer, JsonRpc { id: id.clone(), v03_method }).await)
}

fn unknown_in_v03(method: &str) -> Error {
    match v03::method_down(method).is_some() || method == "ListTasks" {
        true => a2a::needs_version_header(&format!("{method} is of A2A 1.0, and no version means 0.3")),
        false => ErrorKind::MethodNotFound.because(format!("A2A 0.3 has no method \"{method:.64}\"")),
    }
}

struct JsonRpc {
    id: Value,
    /// The 1.0 name of the method, if the caller speaks 0.3.
    v03_method: Option<&'static str>,
}

impl Envelope for JsonRpc {
    fn success(&self, buffer: &mut Vec<u8>, result: &impl Serialize) {
        match self.v03_method {
            None => responses::append_json(buffer, &jsonrpc::success(&self.id, result)),
            Some(method) => responses::append_json(
                buffer,
                &jsonrpc::success(&self.id, v03::result_down(method, json!(result))),
            ),
        }
    }

    fn event(&self, buffer: &mut Vec<u8>, event: &a2a::Event) {
        match self.v03_method.and_then(|_| v03::text_chunk_down(event)) {
            Some(chunk) => responses::append_json(buffer, &jsonrpc::success(&self.id, chunk)),
            None => self.success(buffer, event),
        }
    }

    fn failure(&self, error: &Error) -> Value {
        jsonrpc::failure(&self.id, error)
    }
}
