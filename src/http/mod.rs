//! The one outbound HTTP client: TLS, retries and event streams.

mod credentials;
mod events;
mod frames;
mod pool;
pub mod retry;

use std::time::Duration;

pub use credentials::{Credentials, SecretKeys, Secrets};
pub use events::{EventError, Events, Framing, PARSED, Weigh, server_sent, whole_body};
pub use frames::Frames;
pub use pool::{Peer, Pool};
use reqwest::{Certificate, Client, ClientBuilder, Response, Url, header::HeaderMap, redirect::Policy};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The certificate authorities that a client trusts.
#[derive(Clone, Copy)]
pub enum Trust<'a> {
    /// For plain HTTP. Loading the system's authorities costs time and memory.
    Nobody,
    System,
    Pem(&'a [u8]),
}

impl<'a> Trust<'a> {
    pub fn for_url(url: &str, private_authorities: Option<&'a [u8]>) -> Self {
        match private_authorities {
            Some(pem) => Self::Pem(pem),
            None if url.starts_with("http://") => Self::Nobody,
            None => Self::System,
        }
    }
}

/// A client for `url` that obeys `HTTPS_PROXY` and its relatives, unless `url` is a Service's or on
/// this machine.
pub fn client(url: &str, trust: Trust, headers: HeaderMap) -> anyhow::Result<Client> {
    Ok(builder_for(url, trust, headers)?.build()?)
}

fn builder_for(url: &str, trust: Trust, headers: HeaderMap) -> anyhow::Result<ClientBuilder> {
    let builder = builder(trust)?.default_headers(headers);
    let is_near = |host: &str| {
        matches!(host, "127.0.0.1" | "localhost")
            || host.ends_with(".svc")
            || host.ends_with(".svc.cluster.local")
    };
    Ok(if Url::parse(url)?.host_str().is_some_and(is_near) {
        builder.no_proxy()
    } else {
        builder
    })
}

/// A client for addresses inside the cluster or this machine, which no proxy could reach.
pub fn direct_client(trust: Trust) -> anyhow::Result<Client> {
    Ok(builder(trust)?.no_proxy().build()?)
}

fn builder(trust: Trust) -> anyhow::Result<ClientBuilder> {
    let builder = Client::builder()
        .user_agent(concat!("cardinal/", env!("CARGO_PKG_VERSION")))
        // A redirect would carry credentials to a host that nobody chose.
        .redirect(Policy::none())
        // Each attempt must be on the books, so none may be made behind the caller's back.
        .retry(reqwest::retry::never())
        .connect_timeout(CONNECT_TIMEOUT);
    Ok(match trust {
        Trust::Nobody => builder.tls_certs_only([]),
        Trust::System => builder,
        Trust::Pem(pem) => {
            let authorities = Certificate::from_pem_bundle(pem)?;
            anyhow::ensure!(!authorities.is_empty(), "it holds no PEM certificate");
            builder.tls_certs_only(authorities)
        }
    })
}

/// The start of a body, for error messages. What cannot be read is left out.
pub async fn body_start(mut response: Response, bytes_max: usize) -> Vec<u8> {
    let mut body = Vec::new();
    while body.len() < bytes_max
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend_from_slice(&chunk);
    }
    body.truncate(bytes_max);
    body
}

/// The innermost cause, which is the one that says what happened.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .last()
        .unwrap_or(error)
        .to_string()
}
