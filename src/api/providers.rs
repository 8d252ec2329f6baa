//! Settings that only some providers have, and what each provider can take.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{BoundedInt, NamespaceName, SecretKeyRef, ShortString, scalars::rule};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Provider {
    OpenAI,
    AzureOpenAI,
    Anthropic,
    Gemini,
    VertexAI,
    Bedrock,
    Ollama,
}

impl Provider {
    pub fn name(self) -> &'static str {
        match self {
            Self::OpenAI => "OpenAI",
            Self::AzureOpenAI => "AzureOpenAI",
            Self::Anthropic => "Anthropic",
            Self::Gemini => "Gemini",
            Self::VertexAI => "VertexAI",
            Self::Bedrock => "Bedrock",
            Self::Ollama => "Ollama",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ApiFormat {
    #[default]
    ChatCompletions,
    Responses,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CacheLifetime {
    #[serde(rename = "5m")]
    FiveMinutes,
    #[serde(rename = "1h")]
    OneHour,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rule("has(self.effort) != has(self.budgetTokens)", "set exactly one of effort and budgetTokens")))]
#[serde(rename_all = "camelCase")]
pub struct Reasoning {
    /// How hard to think; `none` turns thinking off. Each model takes only some levels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effort: Option<Effort>,
    /// How many tokens to think for, at Anthropic, Gemini, Vertex AI and Bedrock. Claude's least is
    /// 1024.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget_tokens: Option<BoundedInt<1, 10_000_000>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Azure {
    /// A dated API version, such as `2024-10-21`, in place of the v1 API.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_version: Option<ShortString>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VertexAi {
    /// The Google Cloud project's id.
    pub project: ShortString,
    /// A region such as `us-east5`, or `global`.
    pub location: NamespaceName,
    /// A service account's JSON key, in a Secret of this namespace. Without it or an API key, the
    /// pod's workload identity is used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials_secret_ref: Option<SecretKeyRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rule(
    "has(self.accessKeyIdSecretRef) == has(self.secretAccessKeySecretRef) && (has(self.accessKeyIdSecretRef) || !has(self.sessionTokenSecretRef))",
    "an access key needs both accessKeyIdSecretRef and secretAccessKeySecretRef",
)))]
#[serde(rename_all = "camelCase")]
pub struct Bedrock {
    /// The AWS region, such as `us-east-1`.
    pub region: NamespaceName,
    /// An access key's id. Without it or an API key, the pod's workload identity is used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub access_key_id_secret_ref: Option<SecretKeyRef>,
    /// The access key's secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_access_key_secret_ref: Option<SecretKeyRef>,
    /// The session token of a temporary access key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_token_secret_ref: Option<SecretKeyRef>,
}

/// A setting that a provider does not have is refused by name.
pub(super) fn provider_rules() -> serde_json::Value {
    let rules = [
        (
            "has(self.bedrock) == (self.provider == 'Bedrock')",
            "bedrock is required for the provider Bedrock, and is for no other",
        ),
        (
            "has(self.vertexAI) == (self.provider == 'VertexAI')",
            "vertexAI is required for the provider VertexAI, and is for no other",
        ),
        (
            "self.provider == 'AzureOpenAI' ? has(self.baseUrl) : !has(self.azure)",
            "AzureOpenAI needs baseUrl, and azure is for no other provider",
        ),
        (
            "!has(self.apiFormat) || self.provider in ['OpenAI', 'AzureOpenAI']",
            "apiFormat is only for OpenAI and AzureOpenAI",
        ),
        (
            "!has(self.apiFormat) || self.apiFormat != 'Responses' || !has(self.maxTokens) || int(self.maxTokens) >= 16",
            "the Responses API needs maxTokens of 16 or more",
        ),
        (
            "!has(self.apiFormat) || self.apiFormat != 'Responses' || !(has(self.topK) || has(self.stopSequences))",
            "the Responses API has no topK or stopSequences",
        ),
        (
            "!has(self.reasoning) || !has(self.reasoning.budgetTokens) || !(self.provider in ['OpenAI', 'AzureOpenAI', 'Ollama'])",
            "this provider takes reasoning.effort, and not reasoning.budgetTokens",
        ),
        (
            "!has(self.reasoning) || !has(self.reasoning.budgetTokens) || !has(self.maxTokens) || int(self.reasoning.budgetTokens) < int(self.maxTokens)",
            "reasoning.budgetTokens must be below maxTokens, which covers the answer too",
        ),
        (
            "self.provider != 'Bedrock' || self.model.contains('claude') || !has(self.reasoning) || !has(self.reasoning.effort) || self.reasoning.effort != 'none'",
            "at Bedrock, reasoning.effort none is only for Claude",
        ),
        (
            "!has(self.cacheLifetime) || (has(self.promptCaching) ? self.promptCaching : self.provider != 'Bedrock' || self.model.contains('claude'))",
            "cacheLifetime needs promptCaching, which at Bedrock is on by default only for Claude",
        ),
        (
            "!has(self.cacheLifetime) || self.provider in ['Anthropic', 'Bedrock'] || (self.provider in ['VertexAI', 'OpenAI'] && self.model.contains('claude'))",
            "cacheLifetime is only for Anthropic, Bedrock, and Claude at VertexAI or behind a gateway",
        ),
    ];
    rules
        .iter()
        .map(|(rule, message)| serde_json::json!({"rule": rule, "message": message}))
        .collect()
}
