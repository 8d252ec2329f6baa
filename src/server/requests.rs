//! What the HTTP bindings read from a request in the same way.

use std::time::Duration;

use axum::{
    body::Body,
    http::{HeaderMap, HeaderValue, request::Parts},
    response::Response,
};
use bytes::{Bytes, BytesMut};
use futures::TryStreamExt;

use crate::{
    a2a::{self, Error, ErrorKind, Version, extensions, v03},
    memory::{MEMORY, Need, SMALL_BYTES, json_weight},
};

pub const BYTES_MAX: usize = 8 << 20;
/// How often a task holds its message at the most: as text, stored, live, and for the model.
const COPIES: usize = 8;
const READ_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn read_body(body: Body) -> Result<Bytes, Error> {
    read_weighed(body, json_weight).await
}

/// `weigh` says what the body takes once it is parsed.
pub async fn read_weighed(body: Body, weigh: fn(&[u8]) -> usize) -> Result<Bytes, Error> {
    let too_large = || ErrorKind::TooLarge.because(format!("a request may have at most {BYTES_MAX} bytes"));
    let broken = || ErrorKind::InvalidRequest.because("the request's body did not arrive in time");
    let read = async {
        let mut chunks = body.into_data_stream();
        let mut bytes = BytesMut::new();
        let mut refusal = None;
        let mut length = 0;
        // A client that is still sending would not hear the refusal, so the rest is read and dropped.
        while let Some(chunk) = chunks.try_next().await.map_err(|_| broken())? {
            length += chunk.len();
            if length > BYTES_MAX {
                return Err(too_large());
            }
            refusal = refusal.or_else(|| check_room(length).err());
            if refusal.is_some() {
                bytes = BytesMut::new()
            } else {
                bytes.extend_from_slice(&chunk)
            }
        }
        refusal.map_or(Ok(bytes.freeze()), Err)
    };
    let bytes = tokio::time::timeout(READ_TIMEOUT, read)
        .await
        .map_err(|_| broken())??;
    if bytes.len() >= SMALL_BYTES {
        check_room(weigh(&bytes))?;
    }
    Ok(bytes)
}

fn check_room(weight: usize) -> Result<(), Error> {
    match weight.saturating_mul(COPIES) {
        needed if weight < SMALL_BYTES || MEMORY.has_room(Need::NewWork, needed) => Ok(()),
        needed if MEMORY.could_fit(Need::NewWork, needed + needed / 8) => Err(ErrorKind::Unavailable
            .because("the agent has too little memory left for this request; try again")),
        _ => Err(ErrorKind::TooLarge
            .because("the request is too large, or has too many values, for the agent's memory limit")),
    }
}

pub fn host(headers: &HeaderMap) -> &str {
    let host = headers
        .get("host")
        .and_then(|host| host.to_str().ok())
        .unwrap_or_default();
    host.rsplit_once(':')
        .filter(|(_, port)| !port.ends_with(']'))
        .map_or(host, |(name, _)| name)
}

pub fn version(head: &Parts) -> Result<Version, Error> {
    let in_header = head
        .headers
        .get(a2a::VERSION_HEADER)
        .map(|value| String::from_utf8_lossy(value.as_bytes()));
    let mut query = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let in_query = || {
        query
            .find(|(name, _)| name.eq_ignore_ascii_case(a2a::VERSION_HEADER))
            .map(|(_, version)| version)
    };
    Version::of(in_header.or_else(in_query).as_deref())
}

/// For the bindings that have no 0.3.
pub fn require_current_version(head: &Parts) -> Result<(), Error> {
    match version(head)? {
        Version::Current => Ok(()),
        Version::V03 => Err(a2a::needs_version_header("A2A 0.3 is served only over JSON-RPC")),
    }
}

/// Echoes the extensions that were activated, under the header that asked for them.
pub fn echo_extensions(request: &HeaderMap, mut response: Response) -> Response {
    for name in [a2a::EXTENSIONS_HEADER, v03::EXTENSIONS_HEADER] {
        let activated = extensions::activated(
            request
                .get_all(name)
                .iter()
                .filter_map(|value| value.to_str().ok()),
        );
        if !activated.is_empty()
            && let Ok(list) = HeaderValue::try_from(activated.join(", "))
        {
            response.headers_mut().insert(name, list);
        }
    }
    response
}

/// JSON is read under any media type, as `curl -d` names a wrong one. A body that is not JSON, and
/// does not claim to be, is refused for its type.
pub fn blame_media_type(head: &Parts, error: Error) -> Error {
    let media_type = head
        .headers
        .get("content-type")
        .and_then(|name| name.to_str().ok());
    match media_type.filter(|name| error.kind == ErrorKind::Parse && !name.contains("json")) {
        Some(name) => ErrorKind::ContentTypeNotSupported
            .because(format!("send JSON, and not {name:.100}: {}", error.message)),
        None => error,
    }
}
