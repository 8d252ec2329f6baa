//! What the runtime is given, and what it reports back.

mod identity;
mod report;

use std::{collections::BTreeSet, fmt::Write};

use aws_lc_rs::digest::{SHA256, digest};
pub use identity::{Audience, service_account_subject};
pub use report::{Problem, ProblemKind, Report};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::{Access, ModelConfigSpec, ObjectName};

pub const PORT: u16 = 8080;
pub const REPORT_PATH: &str = "/report";

/// Where a pod finds things.
pub mod paths {
    pub const BUNDLE_DIR: &str = "/etc/cardinal/bundle";
    pub const BUNDLE_FILE: &str = "bundle.json";
    /// Holds a folder for each Secret, with a file for each key.
    pub const SECRETS_DIR: &str = "/etc/cardinal/secrets";
    pub const DATA_DIR: &str = "/var/lib/cardinal";
}

/// Everything that an agent's runtime needs, except the values of Secrets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Bundle {
    pub namespace: String,
    pub name: String,
    pub card: Value,
    pub system_message: String,
    pub model: ModelConfigSpec,
    /// The last model that loaded, while `model` names Secrets that no pod has found yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standby_model: Option<ModelConfigSpec>,
    /// The standby model's Secrets. They stay mounted after it has gone, as dropping them would
    /// replace the pod a second time.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub standby_secrets: BTreeSet<ObjectName>,
    pub access: Access,
    /// The token subject that may administer the agent.
    pub admin: String,
    /// The token subject that may read its totals.
    pub controller: String,
    pub suspend: bool,
}

impl Bundle {
    /// The bytes that a pod mounts. The same bundle always gives the same bytes.
    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

/// A short fingerprint of some bytes, safe in a label or a header.
pub fn fingerprint(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref()[..12].iter().fold(String::new(), |mut hex, byte| {
        let _ = write!(hex, "{byte:02x}");
        hex
    })
}
