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

pub fn service_account_subject(namespace: &str, name: &str) -> String {
    format!("system:serviceaccount:{namespace}:{name}")
}

/// Neither name can hold an underscore, so no two agents share a schema.
pub fn default_schema(namespace: &str, agent: &str) -> String {
    match format!("cardinal_{namespace}_{agent}") {
        name if name.len() <= 63 => name,
        long => format!("{long:.38}_{}", super::fingerprint(long.as_bytes())),
    }
}
