//! The ways in which a request can be worded otherwise, and which of them a refusal asks for.

use std::sync::LazyLock;

use regex::Regex;

use super::{Failure, Request, Retry};
use crate::api::{ModelConfigSpec, Provider};

/// A departure from the way in which a provider's requests are worded at first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quirk {
    /// OpenAI's newer models take tools only there.
    ResponsesApi,
    /// Chat Completions has two names for the output limit.
    OtherLimitName,
    NoStreamOptions,
    /// The schema is in the prompt too, and the answer is checked either way.
    NoOutputFormat,
    /// Mistral takes ids of nine letters or digits.
    ShortCallIds,
    NoCacheMarkers,
    NoReasoningSentBack,
    /// DeepSeek wants the field beside every tool call, also one that another model made.
    ReasoningBesideEveryCall,
    NoToolImages,
}

/// How servers say that they do not know a field.
const UNKNOWN: &str =
    "unsupported|not supported|extra|not permitted|not allowed|unknown|unrecognized|unexpected";

/// In the order in which they are tried, each with the patterns that a refusal must all match.
static SIGNS: LazyLock<Vec<(Quirk, Vec<Regex>)>> = LazyLock::new(|| {
    let signs: [(Quirk, &[&str]); 9] = [
        (
            Quirk::ResponsesApi,
            &["v1/responses|responses api|unsupported_api_for_model|chatcompletion operation does not"],
        ),
        (Quirk::NoStreamOptions, &["stream_options|include_usage"]),
        (Quirk::OtherLimitName, &["max_(completion_)?tokens", UNKNOWN]),
        (Quirk::ShortCallIds, &["tool.call.id", "length (of )?9|9 char"]),
        (Quirk::NoCacheMarkers, &["cache_control|cache.?point|caching"]),
        (
            Quirk::NoReasoningSentBack,
            &[
                "reasoning_content|reasoning_details|thinking_blocks|[.'\"]reasoning\\b",
                UNKNOWN,
            ],
        ),
        (
            Quirk::ReasoningBesideEveryCall,
            &["reasoning_content", "missing|passed back|required"],
        ),
        (Quirk::NoToolImages, &[]),
        (
            Quirk::NoOutputFormat,
            &["schema|json mode|(\\b|_|text)format|output.?config|structured|grammar|mime.?type"],
        ),
    ];
    let compile = |pattern: &&str| Regex::new(&format!("(?i){pattern}")).expect("it is a valid pattern");
    signs
        .into_iter()
        .map(|(quirk, patterns)| (quirk, patterns.iter().map(compile).collect()))
        .collect()
});

impl Quirk {
    /// Whether it would change this request.
    fn applies(self, spec: &ModelConfigSpec, request: &Request) -> bool {
        let is_chat = matches!(spec.provider, Provider::OpenAI | Provider::AzureOpenAI)
            && !request.dialect.uses_responses(spec);
        match self {
            // That API has no stop sequences.
            Self::ResponsesApi => is_chat && spec.api_format.is_none() && spec.stop_sequences.is_empty(),
            Self::OtherLimitName | Self::NoStreamOptions | Self::ShortCallIds => is_chat,
            Self::NoReasoningSentBack | Self::ReasoningBesideEveryCall => is_chat && !spec.is_openai(),
            Self::NoOutputFormat => request.output_schema.is_some(),
            Self::NoCacheMarkers => spec.asks_for_caching(),
            Self::NoToolImages => request.has_tool_images(),
        }
    }
}

/// A set of quirks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Dialect(u16);

impl Dialect {
    pub fn has(self, quirk: Quirk) -> bool {
        self.0 & (1 << quirk as u16) != 0
    }

    pub(super) fn with(self, quirk: Quirk) -> Self {
        Self(self.0 | (1 << quirk as u16))
    }

    pub(super) fn without(self, quirk: Quirk) -> Self {
        Self(self.0 & !(1 << quirk as u16))
    }

    pub(super) fn uses_responses(self, spec: &ModelConfigSpec) -> bool {
        self.has(Quirk::ResponsesApi) || spec.api_format == Some(crate::api::ApiFormat::Responses)
    }

    /// Those that hold for every conversation. An image may have been refused for a fault of its own.
    pub(super) fn lasting_quirks(self) -> impl Iterator<Item = Quirk> {
        let all = (self != Self::default()).then(|| SIGNS.iter().map(|(quirk, _)| *quirk));
        all.into_iter()
            .flatten()
            .filter(move |quirk| self.has(*quirk) && *quirk != Quirk::NoToolImages)
    }
}

/// The first quirk that the refusal points to, and that has not been tried.
pub(super) fn asked_for(
    failure: &Failure,
    spec: &ModelConfigSpec,
    request: &Request,
    tried: Dialect,
) -> Option<Quirk> {
    signed(failure, tried, |quirk| quirk.applies(spec, request))
}

/// The same, among the quirks that would change the request.
pub(super) fn signed(failure: &Failure, tried: Dialect, applies: impl Fn(Quirk) -> bool) -> Option<Quirk> {
    let words = failure.provider_words()?;
    let fits = |(quirk, patterns): &&(Quirk, Vec<Regex>)| {
        // Ollama and llama.cpp refuse an image with 500, OpenRouter with 404, and Bedrock a cache point with 403.
        let is_refusal = match quirk {
            Quirk::NoToolImages => failure.is_rejection() || words.contains("image"),
            Quirk::NoCacheMarkers | Quirk::ResponsesApi => failure.retry == Retry::Never,
            _ => failure.is_rejection(),
        };
        is_refusal
            && !tried.has(*quirk)
            && applies(*quirk)
            && patterns.iter().all(|pattern| pattern.is_match(words))
    };
    SIGNS.iter().find(fits).map(|(quirk, _)| *quirk)
}
