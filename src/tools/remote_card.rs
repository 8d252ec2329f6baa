//! What another agent's card says. A field of an odd shape costs only itself.

use std::time::Duration;

use anyhow::{anyhow, ensure};
use reqwest::{StatusCode, Url};
use serde_json::Value;

use crate::{
    a2a::{CARD_PATH, Version, card::JSON_RPC, extensions},
    http,
};

pub(super) const NO_JSON_RPC: &str = "its card offers neither A2A 1.0 nor 0.3 over JSON-RPC";
/// Before A2A 0.3.
const OLDER_CARD_PATH: &str = "/.well-known/agent.json";
const CARD_BYTES_MAX: usize = 1 << 20;
const CARD_TIMEOUT: Duration = Duration::from_secs(10);

const DESCRIPTION_CHARS_MAX: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct RemoteCard {
    pub description: Option<String>,
    /// `None` for the URL that is configured.
    pub endpoint: Option<String>,
    pub version: Version,
    pub tenant: Option<String>,
    pub cannot_stream: bool,
    /// Whether a message that is sent twice starts only one task, as at Cardinal.
    pub takes_messages_once: bool,
}

impl RemoteCard {
    /// `None` if it has no JSON-RPC interface in a version that is spoken here.
    pub fn read(card: &Value, configured: &Url) -> Option<Self> {
        let (interface, version) = interface(card)?;
        let mut declared = card["capabilities"]["extensions"]
            .as_array()
            .into_iter()
            .flatten();
        let streaming = &card["capabilities"]["streaming"];
        Some(Self {
            description: card["description"]
                .as_str()
                .map(|text| text.chars().take(DESCRIPTION_CHARS_MAX).collect()),
            endpoint: endpoint(interface["url"].as_str()?, configured).map(String::from),
            version,
            tenant: interface["tenant"]
                .as_str()
                .filter(|tenant| !tenant.is_empty())
                .map(String::from),
            cannot_stream: streaming != true && streaming != "true",
            takes_messages_once: declared
                .any(|it| it["uri"] == extensions::BUDGET && it["params"][extensions::DEDUPLICATES] == true),
        })
    }
}

/// The card at a well-known path under `base`.
pub(super) async fn fetch_beside(http: &reqwest::Client, base: &Url) -> anyhow::Result<Option<Value>> {
    for path in [CARD_PATH, OLDER_CARD_PATH] {
        let mut url = base.clone();
        url.set_path(&format!("{}{path}", base.path().trim_end_matches('/')));
        if let Some(card) = fetch(http, url).await? {
            return Ok(Some(card));
        }
    }
    Ok(None)
}

/// `None` if there is nothing at this URL.
pub(super) async fn fetch(http: &reqwest::Client, url: Url) -> anyhow::Result<Option<Value>> {
    let response = http
        .get(url)
        .timeout(CARD_TIMEOUT)
        .send()
        .await
        .map_err(|error| anyhow!(http::root_cause(&error)))?;
    if matches!(
        response.status(),
        StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED
    ) {
        return Ok(None);
    }
    ensure!(
        response.status().is_success(),
        "its card answers HTTP {}",
        response.status().as_u16()
    );
    let card = serde_json::from_slice(&http::body_start(response, CARD_BYTES_MAX).await);
    card.map(Some).map_err(|_| anyhow!("its card is not JSON"))
}

/// The JSON-RPC interface of the newest version. For 0.3, the card itself may be that.
fn interface(card: &Value) -> Option<(&Value, Version)> {
    let is_json_rpc = |binding: &Value| {
        binding
            .as_str()
            .is_some_and(|name| name.eq_ignore_ascii_case(JSON_RPC))
    };
    let listed = |field| {
        let all = card[field].as_array().into_iter().flatten();
        all.filter(move |it| {
            it["url"].is_string() && (is_json_rpc(&it["protocolBinding"]) || is_json_rpc(&it["transport"]))
        })
    };
    for version in [Version::Current, Version::V03] {
        let is_of_version = |it: &&Value| Version::of(it["protocolVersion"].as_str()).ok() == Some(version);
        if let Some(found) = listed("supportedInterfaces").find(is_of_version) {
            return Some((found, version));
        }
    }
    let is_preferred = card["preferredTransport"].is_null() || is_json_rpc(&card["preferredTransport"]);
    let found = if is_preferred {
        card
    } else {
        listed("additionalInterfaces").next()?
    };
    Some((found, Version::V03))
}

/// Credentials go to the configured host and no other. A server often names itself `localhost`, and then only its
/// path is of use. A public name's path, or one under a gateway's prefix, is not.
fn endpoint(named: &str, configured: &Url) -> Option<Url> {
    let named = configured.join(named).ok()?;
    if named.origin() == configured.origin() {
        return Some(named);
    }
    let mut moved = configured.clone();
    moved.set_path(named.path());
    let is_own_name = named.domain().is_none_or(|name| !name.contains('.'));
    (is_own_name && configured.path() == "/").then_some(moved)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_endpoint_stays_on_the_configured_host_and_odd_interfaces_are_passed_over() {
        let interfaces = json!([
            {"url": null, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"},
            {"url": "http://localhost:8000/a2a/x", "protocolBinding": "JSONRPC", "transport": "JSONRPC", "protocolVersion": "1.0", "tenant": "t"},
        ]);
        let read = |url: &str| {
            RemoteCard::read(
                &json!({"supportedInterfaces": interfaces, "capabilities": null}),
                &url.parse().unwrap(),
            )
            .unwrap()
        };
        let card = read("http://child.team:80");
        assert_eq!(
            (card.endpoint.as_deref(), card.tenant.as_deref()),
            (Some("http://child.team/a2a/x"), Some("t"))
        );
        assert_eq!(read("https://gateway/team/child").endpoint, None);
    }
}
