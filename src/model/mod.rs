//! Calls to models. A provider's file knows its wire format and nothing else; sending, timeouts
//! and limits are shared.

mod anthropic;
mod attempt;
mod counts;
mod failure;
mod openai_chat;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use attempt::{Attempt, Response};
pub use failure::{Failure, Retry};

use crate::{
    accounting::Reported,
    api::{ModelConfigSpec, Provider},
    bundle::{Problem, ProblemKind},
    conversation::{Message, ToolDefinition},
    http::{Credentials, Secrets},
};

const TOOL_CALLS_MAX: usize = 128;

/// A tool call as the model wrote it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RawCall {
    pub id: String,
    pub name: String,
    pub arguments: String,
}

pub struct Request<'a> {
    pub system: &'a str,
    pub tools: &'a [ToolDefinition],
    pub messages: &'a [Message],
    pub max_tokens: u64,
}

/// Why a model stopped writing.
#[derive(Clone, Debug, PartialEq)]
pub enum Stop {
    Finished,
    ToolUse,
    OutputLimit,
    ContextWindow,
    Refused,
    /// A reason that is not known to mean a whole answer.
    Other(String),
}

trait Adapter: Send + Sync {
    fn url(&self, spec: &ModelConfigSpec) -> String;

    /// The headers that the API demands, and the one for the key.
    fn headers(&self, key: Option<&str>) -> Vec<(&'static str, String)>;

    fn body(&self, spec: &ModelConfigSpec, request: &Request) -> Vec<u8>;

    fn decoder(&self) -> Box<dyn Decoder>;

    /// The most that the provider adds to the prompt to explain tools.
    fn tool_prompt_tokens(&self) -> u64;

    /// Whether a refusal has taught the adapter to word the request another way.
    fn learn(&self, _refusal: &str) -> bool {
        false
    }
}

/// Reads one response's events.
trait Decoder: Send {
    fn event(&mut self, data: &str, reply: &mut Reply) -> Result<(), Failure>;

    fn usage(&self) -> Reported;

    /// Whether a body that ends here, in good order but without its closing event, is whole.
    fn may_end(&self) -> bool {
        false
    }
}

/// What a response has said so far.
#[derive(Debug, Default)]
struct Reply {
    /// Text that has not been handed on yet.
    fresh_text: String,
    /// Each call, and the position by which the stream refers to it.
    calls: Vec<(Option<u64>, RawCall)>,
    /// How much has been written, as text and as calls.
    bytes: usize,
    model: Option<String>,
    stop: Option<Stop>,
    closed: bool,
}

impl Reply {
    fn write(&mut self, text: Option<String>) {
        self.bytes += text.as_ref().map_or(0, String::len);
        self.fresh_text.extend(text);
    }

    /// Adds a piece of a tool call. Some servers give every call the same position, or none, so a
    /// new id starts a new call too.
    fn write_call(&mut self, position: Option<u64>, piece: RawCall) -> Result<(), Failure> {
        self.bytes += piece.id.len() + piece.name.len() + piece.arguments.len();
        let count = self.calls.len();
        let open = self.calls.iter_mut().rev().find(|(known, _)| *known == position).map(|(_, call)| call);
        match open.filter(|call| piece.id.is_empty() || call.id == piece.id) {
            Some(call)
                if piece.name.is_empty()
                    || call.arguments.is_empty()
                    || !piece.id.is_empty()
                    || position.is_some() =>
            {
                call.arguments += &piece.arguments;
                if call.name.is_empty() {
                    call.name = piece.name;
                }
            }
            _ if count >= TOOL_CALLS_MAX => {
                return Err(Failure::lasting(format!(
                    "the model made more than {TOOL_CALLS_MAX} tool calls at once"
                )));
            }
            _ => self.calls.push((position, piece)),
        }
        Ok(())
    }

    /// Some gateways send several reasons. Any that says that the answer is not whole stands.
    fn stopped(&mut self, stop: Stop) {
        self.stop.take_if(|known| matches!(known, Stop::Finished | Stop::ToolUse));
        self.stop.get_or_insert(stop);
    }
}

/// A ModelConfig, ready to be called.
pub struct Model {
    pub spec: ModelConfigSpec,
    adapter: Box<dyn Adapter>,
    client: reqwest::Client,
    url: reqwest::Url,
    credentials: Credentials,
    /// The input that is known to fit, once the provider has refused more.
    learned_room: AtomicU64,
}

impl Model {
    pub fn new(spec: ModelConfigSpec, secrets: &Secrets) -> Result<Self, Problem> {
        let adapter: Box<dyn Adapter> = match spec.provider {
            Provider::OpenAI => Box::new(openai_chat::OpenAiChat::new(&spec)),
            Provider::Anthropic => Box::new(anthropic::Anthropic),
        };
        let mut credentials = Credentials::default();
        let key =
            spec.api_key_secret_ref.as_ref().map(|key| credentials.secret_text(key, secrets)).transpose()?;
        credentials.set("content-type", "application/json")?;
        for (name, value) in adapter.headers(key.as_deref()) {
            credentials.set(name, &value)?;
        }
        credentials.add(&spec.headers, spec.ca_secret_ref.as_ref(), secrets)?;

        let url = adapter.url(&spec).parse::<reqwest::Url>();
        let url = url.map_err(|error| ProblemKind::BundleInvalid.because(format!("baseUrl: {error}")))?;
        let client = credentials.client(url.as_str())?;
        Ok(Self { spec, adapter, client, url, credentials, learned_room: u64::MAX.into() })
    }

    /// The most input to send. The output gets its limit, or a quarter of the window if that is less.
    pub fn input_room(&self) -> u64 {
        let configured =
            self.spec.context_window.map(|window| window.0 - self.spec.max_tokens.0.min(window.0 / 4));
        configured.unwrap_or(u64::MAX).min(self.learned_room.load(Relaxed))
    }

    pub fn learn_input_room(&self, room: u64) {
        self.learned_room.fetch_min(room, Relaxed);
    }

    /// The output limit for an input of this size, as some servers refuse a pair that does not fit.
    pub fn output_room(&self, input_tokens: u64) -> u64 {
        let left =
            self.spec.context_window.map(|window| window.0.saturating_sub(input_tokens).max(window.0 / 4));
        left.unwrap_or(u64::MAX).min(self.spec.max_tokens.0)
    }

    pub fn tool_prompt_tokens(&self) -> u64 {
        self.adapter.tool_prompt_tokens()
    }

    /// One try at a call. Nothing is sent until it is polled.
    pub fn attempt(&self, request: &Request) -> Attempt<'_> {
        Attempt::new(self, self.adapter.body(&self.spec, request))
    }
}

/// The configured base URL, or `default`, with `path` put before any query.
fn endpoint(spec: &ModelConfigSpec, default: &str, path: &str) -> String {
    let base = spec.base_url.as_deref().unwrap_or(default);
    let (base, query) = base.split_at(base.find('?').unwrap_or(base.len()));
    format!("{}{path}{query}", base.trim_end_matches('/'))
}
