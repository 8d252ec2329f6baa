//! Which of a provider's endpoints a caller's path means. The path is never passed on, so it cannot lead elsewhere.

use crate::{
    api::{ModelConfigSpec, Provider},
    http::Framing,
    model::{
        Adapter,
        providers::{anthropic, bedrock, gemini, ollama, openai, openai_chat, openai_responses},
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    Chat,
    Responses,
    Messages,
    Gemini,
    Converse,
    Ollama,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Generate,
    Embed,
    /// It is free.
    Count,
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub(super) format: Format,
    pub(super) purpose: Purpose,
    pub(super) url: String,
    pub(super) framing: Framing,
    /// `None` if the request's body says.
    pub(super) streams: Option<bool>,
}

/// How a path ends, what is spoken there, and whether the reply is a stream.
type Route = (&'static str, Format, Purpose, Option<bool>);

fn routes(spec: &ModelConfigSpec) -> &'static [Route] {
    use Format::*;
    use Purpose::*;
    const WHOLE: Option<bool> = Some(false);
    // These paths take whatever the model does, so they are open only for models whose format is known.
    let embeds = spec.model.contains("embed");
    match spec.provider {
        Provider::OpenAI | Provider::AzureOpenAI => &[
            ("/chat/completions", Chat, Generate, None),
            ("/responses", Responses, Generate, None),
            ("/embeddings", Chat, Embed, WHOLE),
            ("/responses/input_tokens", Responses, Count, WHOLE),
            ("/tokenize", Chat, Count, WHOLE),
        ],
        Provider::Anthropic => &[
            ("/v1/messages", Messages, Generate, None),
            ("/v1/messages/count_tokens", Messages, Count, WHOLE),
        ],
        Provider::VertexAI if spec.is_claude() => &[
            ("/count-tokens:rawPredict", Messages, Count, WHOLE),
            (":rawPredict", Messages, Generate, None),
            (":streamRawPredict", Messages, Generate, None),
        ],
        Provider::Gemini | Provider::VertexAI if embeds => &[
            (":embedContent", Gemini, Embed, WHOLE),
            (":batchEmbedContents", Gemini, Embed, WHOLE),
            (":predict", Gemini, Embed, WHOLE),
            (":countTokens", Gemini, Count, WHOLE),
        ],
        Provider::Gemini | Provider::VertexAI => &[
            (":generateContent", Gemini, Generate, WHOLE),
            (":streamGenerateContent", Gemini, Generate, Some(true)),
            (":countTokens", Gemini, Count, WHOLE),
        ],
        Provider::Bedrock if embeds => &[("/invoke", Converse, Embed, WHOLE)],
        Provider::Bedrock => {
            const ALL: [Route; 5] = [
                ("/converse", Converse, Generate, WHOLE),
                ("/converse-stream", Converse, Generate, Some(true)),
                ("/count-tokens", Converse, Count, WHOLE),
                ("/invoke", Messages, Generate, WHOLE),
                ("/invoke-with-response-stream", Messages, Generate, Some(true)),
            ];
            if spec.is_claude() { &ALL } else { &ALL[..3] }
        }
        Provider::Ollama => &[
            ("/api/chat", Ollama, Generate, None),
            ("/api/generate", Ollama, Generate, None),
            ("/api/embed", Ollama, Embed, WHOLE),
        ],
    }
}

impl Endpoint {
    /// An error lists the paths that are served.
    pub fn find(spec: &ModelConfigSpec, path: &str, query: &str) -> Result<Self, String> {
        let routes = routes(spec);
        let Some(route) = routes.iter().find(|(end, ..)| path.ends_with(end)) else {
            let ends: Vec<_> = routes.iter().map(|(end, ..)| *end).collect();
            return Err(format!(
                "Cardinal's proxy meters only POST to paths that end in {}",
                ends.join(", ")
            ));
        };
        let mut endpoint = Self::at(spec, *route);
        let has = |pair: &str| query.split('&').any(|given| given == pair);
        match endpoint.format {
            Format::Gemini if has("alt=sse") && endpoint.streams == Some(true) => {
                endpoint.add_query("alt=sse")
            }
            // The events then come as one list.
            Format::Gemini => endpoint.streams = Some(false),
            Format::Messages if has("beta=true") => endpoint.add_query("beta=true"),
            _ => {}
        }
        Ok(endpoint)
    }

    pub fn purpose(&self) -> Purpose {
        self.purpose
    }

    /// Where the same input can be counted.
    pub(super) fn counting(&self, spec: &ModelConfigSpec) -> Option<Self> {
        let counts = |route: &&Route| route.1 == self.format && route.2 == Purpose::Count;
        let can_count =
            self.purpose == Purpose::Generate && !(self.format == Format::Chat && spec.is_openai());
        let route = routes(spec).iter().find(counts).filter(|_| can_count)?;
        Some(Self::at(spec, *route))
    }

    pub(super) fn adapter(&self) -> &'static dyn Adapter {
        match self.format {
            Format::Chat => &openai_chat::OpenAiChat,
            Format::Responses => &openai_responses::OpenAiResponses,
            Format::Messages => &anthropic::Anthropic,
            Format::Gemini => &gemini::Gemini,
            Format::Converse => &bedrock::Bedrock,
            Format::Ollama => &ollama::Ollama,
        }
    }

    fn at(spec: &ModelConfigSpec, (end, format, purpose, streams): Route) -> Self {
        let url = match (spec.provider, format, purpose) {
            (_, Format::Chat, Purpose::Count) => openai_chat::counting_url(spec),
            (Provider::OpenAI | Provider::AzureOpenAI, ..) => openai::url(spec, end),
            (Provider::Bedrock, _, Purpose::Count) => bedrock::counting_url(spec),
            (Provider::Bedrock, ..) => bedrock::model_url(spec, &spec.model, &end[1..]),
            (_, Format::Messages, Purpose::Count) => anthropic::counting_url(spec),
            (_, Format::Messages, _) => anthropic::messages_url(spec, end),
            (Provider::Ollama, ..) => ollama::url(spec, end),
            _ => gemini::model_url(spec, end),
        };
        let framing = match spec.provider {
            Provider::Bedrock => Framing::Aws,
            Provider::Ollama => Framing::Lines,
            _ => Framing::ServerSent,
        };
        Self {
            format,
            purpose,
            url,
            framing,
            streams,
        }
    }

    fn add_query(&mut self, pair: &str) {
        self.url.push(if self.url.contains('?') { '&' } else { '?' });
        self.url.push_str(pair);
    }
}
