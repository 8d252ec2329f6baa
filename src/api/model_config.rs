use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    ApiFormat, Azure, Bedrock, BoundedInt, CacheLifetime, Duration, Effort, HeaderName, HeaderValue, HttpUrl,
    ObjectName, Provider, Reasoning, SHARED_PREFIX, SecretKey, ShortString, VertexAi,
    providers::provider_rules, scalars::rule,
};
use crate::{
    accounting::{Amount, Pricing, Sku},
    conversation::{File, IMAGE_TYPES, Source},
};

const PDF: &str = "application/pdf";

/// Which model to call, how to reach it and what it costs.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "cardinal.dev",
    version = "v1alpha1",
    kind = "ModelConfig",
    namespaced,
    shortname = "cmc",
    category = "cardinal",
    doc = "A model that Agents in the same namespace can use. What goes wrong with it shows on those Agents.",
    printcolumn(name = "Provider", type_ = "string", json_path = ".spec.provider"),
    printcolumn(name = "Model", type_ = "string", json_path = ".spec.model"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[schemars(extend("x-kubernetes-validations" = provider_rules()))]
#[serde(rename_all = "camelCase")]
pub struct ModelConfigSpec {
    /// Whose API to speak. `OpenAI` also covers vLLM, llama.cpp, OpenRouter and most gateways.
    /// `VertexAI` serves Claude if the model's name has `claude` in it, and otherwise Gemini.
    pub provider: Provider,
    /// The model's name, as the provider knows it. At Azure, the deployment's name.
    pub model: ShortString,
    /// Where the API is, as the vendor's own SDK takes it: OpenAI's ends in `/v1` and Anthropic's
    /// does not. Defaults to the vendor's public API.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_url: Option<HttpUrl>,
    /// The API key, in a Secret of this namespace. Leave it out for a server that needs none, or to use a
    /// cloud's workload identity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_key_secret_ref: Option<SecretKeyRef>,
    /// Which of OpenAI's two APIs to use. Defaults to `ChatCompletions`, until a model asks for `Responses`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_format: Option<ApiFormat>,
    /// Settings for AzureOpenAI, whose `baseUrl` is the resource's endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub azure: Option<Azure>,
    /// Settings for VertexAI.
    #[serde(rename = "vertexAI", skip_serializing_if = "Option::is_none")]
    pub vertex_ai: Option<VertexAi>,
    /// Settings for Bedrock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bedrock: Option<Bedrock>,
    /// How much the model thinks. Defaults to the provider's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<Reasoning>,
    /// How long Claude keeps a cached prompt. Defaults to `5m`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_lifetime: Option<CacheLifetime>,
    /// Sends the agent, task and call as `X-Cardinal-*` headers and as LiteLLM's spend metadata, so
    /// that a gateway's log can be matched with the ledger.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tag_requests: bool,
    /// The most tokens that one call may write, reasoning included. A task whose answer stops at
    /// this limit fails.
    #[serde(default = "default_max_tokens")]
    pub max_tokens: BoundedInt<1, 10_000_000>,
    /// The model's context window, in tokens. Old turns and tool results are left out to stay inside
    /// it. Without it, that happens once the provider refuses a request as too long. At Ollama it
    /// also sets the window.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context_window: Option<BoundedInt<512, 100_000_000>>,
    /// Whether to ask for prompt caching where it must be asked for, as at Anthropic. Defaults to
    /// true for Claude. Writing to the cache costs extra, so turn it off for agents whose prompts never
    /// repeat.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_caching: Option<bool>,
    /// The sampling temperature, from 0 to 2. Defaults to the provider's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("maximum" = 2, "pattern" = r"^([01](\.[0-9]{1,15})?|\.[0-9]{1,15}|2(\.0{1,15})?)$"))]
    pub temperature: Option<Amount>,
    /// The share of probability that is sampled from, from 0 to 1. Defaults to the provider's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("maximum" = 1, "pattern" = r"^(0|0?\.[0-9]{1,15}|1(\.0{1,15})?)$"))]
    pub top_p: Option<Amount>,
    /// How many of the likeliest tokens are sampled from. OpenAI's own models do not take it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k: Option<BoundedInt<1, 1_000_000>>,
    /// Texts at which the model stops. An answer that ends at one is whole.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub stop_sequences: Vec<ShortString>,
    /// Extra HTTP headers for every call.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub headers: Vec<Header>,
    /// A PEM bundle of private certificate authorities, in a Secret of this namespace. It replaces
    /// the public ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_secret_ref: Option<SecretKeyRef>,
    /// The longest that one call may take, such as `15m`.
    #[serde(default = "default_timeout")]
    pub timeout: Duration,
    /// The longest that the provider may stay silent during a call, such as `5m`.
    #[serde(default = "default_idle_timeout")]
    pub idle_timeout: Duration,
    /// How often a call is repeated after a passing fault. A call that has produced text is never
    /// repeated.
    #[serde(default = "default_max_retries")]
    pub max_retries: BoundedInt<0, 10>,
    /// Whether to read a canceled call's reply to its end, for its exact bill. Defaults to true for providers
    /// that go on generating after a hang-up. Set it for a gateway in front of one of those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_to_end: Option<bool>,
    /// Prices per million tokens. A cost that the provider reports takes precedence, unless it is zero or
    /// partial. With neither, no cost is shown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pricing: Option<Pricing>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(skip)]
    pub binding: Option<ModelBinding>,
}

/// What compiling an Agent adds to a ModelConfig's spec. No manifest can hold it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ModelBinding {
    /// As the Agent writes it.
    pub name: String,
    /// Set under a Budget that caps cost, if `pricing` undercuts the chart's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub raised_pricing: Option<Pricing>,
    /// Set if calls go through a shared model's proxy, which is then the `baseUrl`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxied: Option<Proxied>,
}

/// What an agent knows of the server behind a proxy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Proxied {
    pub is_openai: bool,
}

fn default_max_tokens() -> BoundedInt<1, 10_000_000> {
    BoundedInt(8192)
}

fn default_timeout() -> Duration {
    Duration::seconds(15 * 60)
}

fn default_idle_timeout() -> Duration {
    Duration::seconds(5 * 60)
}

fn default_max_retries() -> BoundedInt<0, 10> {
    BoundedInt(2)
}

impl ModelConfigSpec {
    pub fn raised_pricing(&self) -> Option<&Pricing> {
        self.binding.as_ref()?.raised_pricing.as_ref()
    }

    /// The ClusterModelConfig whose proxy its calls go through, if any.
    pub fn shared_model(&self) -> Option<&str> {
        let binding = self
            .binding
            .as_ref()
            .filter(|binding| binding.proxied.is_some())?;
        binding.name.strip_prefix(SHARED_PREFIX)
    }

    /// The prices by which caps count its calls.
    pub fn cap_pricing(&self) -> Option<&Pricing> {
        self.raised_pricing().or(self.pricing.as_ref())
    }

    pub fn sku(&self) -> Sku<'_> {
        Sku {
            provider: self.provider.name(),
            model_config: self.binding.as_ref().map_or("", |binding| &binding.name),
            model: &self.model,
            is_booked_elsewhere: self.shared_model().is_some(),
            ..Sku::default()
        }
    }

    pub fn is_claude(&self) -> bool {
        self.provider == Provider::Anthropic || self.model.contains("claude")
    }

    /// Whether it is OpenAI's own API, and no server that imitates it.
    pub fn is_openai(&self) -> bool {
        if let Some(proxied) = self.binding.as_ref().and_then(|binding| binding.proxied) {
            return proxied.is_openai;
        }
        let Some(base) = self.base_url.as_deref() else {
            return true;
        };
        let host = base
            .split('/')
            .nth(2)
            .unwrap_or_default()
            .trim_end_matches(":443");
        self.provider == Provider::AzureOpenAI
            || host.ends_with(".openai.com")
            || host.ends_with(".openai.azure.com")
    }

    /// Whether it signs in with the cloud identity of its pod.
    pub fn uses_workload_identity(&self) -> bool {
        let has_credentials = match (self.provider, &self.bedrock, &self.vertex_ai) {
            (Provider::AzureOpenAI, ..) => false,
            (_, Some(bedrock), _) => bedrock.access_key_id_secret_ref.is_some(),
            (.., Some(vertex)) => vertex.credentials_secret_ref.is_some(),
            _ => true,
        };
        !has_credentials && !self.has_key() && self.shared_model().is_none()
    }

    pub fn has_key(&self) -> bool {
        let is_key = |header: &Header| ["authorization", "api-key"].contains(&&*header.name.to_lowercase());
        self.api_key_secret_ref.is_some() || self.headers.iter().any(is_key)
    }

    pub fn effort(&self) -> Option<Effort> {
        self.reasoning.as_ref()?.effort
    }

    /// Most other models refuse a cache point. An application's inference profile does not say which model it is.
    pub fn asks_for_caching(&self) -> bool {
        self.prompt_caching
            .unwrap_or(self.is_claude() || self.model.contains(":application-inference-profile/"))
    }

    pub fn caches_for_an_hour(&self) -> bool {
        self.cache_lifetime == Some(CacheLifetime::OneHour)
    }

    /// The types of file that the API takes.
    pub fn media_types(&self) -> Vec<&'static str> {
        let others: &[&str] = match self.provider {
            Provider::Ollama => &[],
            Provider::Gemini | Provider::VertexAI if !self.is_claude() => {
                &[PDF, "audio/mpeg", "audio/wav", "video/mp4"]
            }
            _ => &[PDF],
        };
        [&IMAGE_TYPES, others].concat()
    }

    /// A URL is never fetched here. It is passed on where the API fetches it.
    pub fn takes(&self, file: &File) -> bool {
        let fetches = match self.provider {
            Provider::OpenAI | Provider::AzureOpenAI => {
                file.is_image() || self.api_format == Some(ApiFormat::Responses)
            }
            Provider::Anthropic | Provider::Gemini => true,
            Provider::VertexAI => !self.is_claude(),
            Provider::Bedrock | Provider::Ollama => false,
        };
        self.media_types().contains(&&*file.media_type)
            && (fetches || matches!(file.source, Source::Base64(_)))
    }

    /// `None` for none, as some APIs refuse an empty list.
    pub fn stop_sequences(&self) -> Option<&[ShortString]> {
        Some(&self.stop_sequences[..]).filter(|sequences| !sequences.is_empty())
    }

    pub fn secret_refs(&self) -> impl Iterator<Item = &SecretKeyRef> {
        let headers = self
            .headers
            .iter()
            .filter_map(|header| header.secret_ref.as_ref());
        let aws = self.bedrock.iter().flat_map(|it| {
            [
                &it.access_key_id_secret_ref,
                &it.secret_access_key_secret_ref,
                &it.session_token_secret_ref,
            ]
        });
        let google = self.vertex_ai.iter().map(|it| &it.credentials_secret_ref);
        [&self.api_key_secret_ref, &self.ca_secret_ref]
            .into_iter()
            .chain(aws)
            .chain(google)
            .flatten()
            .chain(headers)
    }
}

/// One key of a Secret in the same namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct SecretKeyRef {
    /// The Secret's name.
    pub name: ObjectName,
    /// The key in the Secret's data.
    pub key: SecretKey,
}

/// An HTTP header.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rule(
    "has(self.value) != has(self.secretRef)",
    "set exactly one of value and secretRef",
)))]
#[serde(rename_all = "camelCase")]
pub struct Header {
    /// The header's name.
    pub name: HeaderName,
    /// The header's value. Use `secretRef` for anything confidential.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<HeaderValue>,
    /// The header's value, in a Secret of this namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretKeyRef>,
}
