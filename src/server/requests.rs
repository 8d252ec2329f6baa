//! What the HTTP bindings read from a request in the same way.

use std::time::Duration;

use axum::{
    body::Body,
    http::{HeaderMap, HeaderValue, request::Parts},
    response::Response,
};
use bytes::Bytes;

use crate::a2a::{self, Error, ErrorKind, Version, extensions, v03};

pub const BYTES_MAX: usize = 8 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn read_body(body: Body) -> Result<Bytes, Error> {
    tokio::time::timeout(READ_TIMEOUT, axum::body::to_bytes(body, BYTES_MAX))
        .await
        .map_err(|_| ErrorKind::InvalidRequest.because("the request's body did not arrive in time"))?
        .map_err(|_| ErrorKind::TooLarge.because(format!("a request may have at most {BYTES_MAX} bytes")))
}

pub fn version(head: &Parts) -> Result<Version, Error> {
    let in_header =
        head.headers.get(a2a::VERSION_HEADER).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let mut query = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let in_query =
        || query.find(|(name, _)| name.eq_ignore_ascii_case(a2a::VERSION_HEADER)).map(|(_, version)| version);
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
        let activated =
            extensions::activated(request.get_all(name).iter().filter_map(|value| value.to_str().ok()));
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
    let media_type = head.headers.get("content-type").and_then(|name| name.to_str().ok());
    match media_type.filter(|name| error.kind == ErrorKind::Parse && !name.contains("json")) {
        Some(name) => ErrorKind::ContentTypeNotSupported
            .because(format!("send JSON, and not {name:.100}: {}", error.message)),
        None => error,
    }
}
