/// What a token is for. Each audience names one agent, so a token that an agent receives is useless
/// at any other, and at the API server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    Call,
    Admin,
    Report,
}

impl Audience {
    pub fn of(self, namespace: &str, agent: &str) -> String {
        let suffix = match self {
            Self::Call => "",
            Self::Admin => "/admin",
            Self::Report => "/report",
        };
        format!("cardinal.dev/{namespace}/{agent}{suffix}")
    }
}

/// That of a shared model's callers.
pub fn model_audience(shared_model: &str) -> String {
    format!("models.cardinal.dev/{shared_model}")
}

/// That of a hosted ToolServer's callers.
pub fn tools_audience(namespace: &str, tool_server: &str) -> String {
    format!("tools.cardinal.dev/{namespace}/{tool_server}")
}

/// In the bill, before the name of a ServiceAccount that is no Agent's.
pub const SERVICE_ACCOUNT_PREFIX: &str = "serviceaccount.";

/// It must fit in a label's value.
pub fn service_account_spender(account: &str) -> String {
    match format!("{SERVICE_ACCOUNT_PREFIX}{account}") {
        name if name.len() <= 63 => name,
        long => format!(
            "{}-{:.8}",
            format!("{long:.54}").trim_end_matches(['.', '-']),
            super::fingerprint(long.as_bytes())
        ),
    }
}

pub fn service_account_subject(namespace: &str, name: &str) -> String {
    format!("system:serviceaccount:{namespace}:{name}")
}

/// Neither name can hold an underscore, so no two agents share a schema.
pub fn default_schema(namespace: &str, agent: &str) -> String {
    match format!("cardinal_{namespace}_{agent}").replace('.', "_") {
        name if name.len() <= 63 => name,
        long => format!("{long:.38}_{}", super::fingerprint(long.as_bytes())),
    }
}
