//! An agent's tools, with their references resolved.

use serde::{Deserialize, Serialize};

use crate::api::{Duration, Header, SecretKeyRef, tools_stand_in_name};

/// Bears an Agent's token to a hosted ToolServer, which leaves `Authorization` to the server itself.
pub const TOOLS_TOKEN_HEADER: &str = "x-cardinal-token";

/// A server, and the credentials for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Remote {
    pub url: String,
    /// Of two with one name, the later counts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub headers: Vec<Header>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_secret_ref: Option<SecretKeyRef>,
}

impl Remote {
    pub fn secret_refs(&self) -> impl Iterator<Item = &SecretKeyRef> {
        self.headers
            .iter()
            .filter_map(|header| header.secret_ref.as_ref())
            .chain(&self.ca_secret_ref)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct McpServer {
    pub name: String,
    pub remote: Remote,
    pub timeout: Duration,
    /// Empty allows them all.
    pub tool_names: Vec<String>,
    pub require_approval: Vec<String>,
    /// Whether Cardinal runs it, and so wants a token.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_hosted: bool,
    /// The ToolServer's, so that its status is not taken from an agent that has an earlier spec.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<i64>,
}

impl McpServer {
    /// Where the pod's token for it is, under `paths::TOKENS_DIR`.
    pub fn token_file(&self) -> Option<String> {
        self.is_hosted.then(|| tools_stand_in_name(&self.name))
    }
}

/// All that Cardinal needs to stand in front of a ToolServer's container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostedTools {
    pub namespace: String,
    pub name: String,
    /// The token subjects of the Agents that name it.
    pub callers: std::collections::BTreeSet<String>,
    /// The token subject that may read its reports.
    pub controller: String,
    /// The ToolServer's own, for listing its tools.
    pub headers: Vec<Header>,
}

impl HostedTools {
    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Delegate {
    pub name: String,
    /// `None` leaves it to the agent's card.
    pub description: Option<String>,
    pub remote: Remote,
    /// For an Agent in the cluster, its namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

impl Delegate {
    /// Where the pod's token for an Agent in the cluster is, under `paths::TOKENS_DIR`.
    pub fn token_file(&self) -> Option<String> {
        self.namespace
            .as_ref()
            .map(|namespace| format!("{namespace}/{}", self.name))
    }
}
