//! Calls to models. A provider's file knows its wire format and nothing else; sending, timeouts
//! and limits are shared.

mod attempt;
mod credentials;
mod dialect;
mod failure;
mod hang_up;
mod input_count;
mod prompt;
mod providers;
pub mod relay;
mod reply;
mod search;
mod surrogates;
mod thinking;
mod usage_fields;
mod window;

use std::path::Path;

use reqwest::header::HeaderMap;
use serde_json::Value;

pub use self::{
    attempt::{Attempt, Response},
    dialect::Dialect,
    failure::{Failure, FailureKind, Retry},
    input_count::{Prefix, count_input, file_tokens},
    reply::RawCall,
    search::{Change, Search},
    window::Size,
};
use self::{
    credentials::Identity, dialect::Quirk, input_count::Counter, prompt::Prompt, reply::Reply,
    search::Learned,
};
use crate::{
    accounting::Reported,
    api::ModelConfigSpec,
    bundle::{Problem, ProblemKind},
    conversation::{Message, ToolDefinition},
    http::{Credentials, Framing, Peer, Pool, Secrets},
};

pub struct Request<'a> {
    pub system: &'a str,
    pub tools: &'a [ToolDefinition],
    pub messages: &'a [Message],
    pub output_schema: Option<&'a Value>,
    /// The most that the input can be.
    pub input_tokens: u64,
    pub max_tokens: u64,
    pub dialect: Dialect,
    pub origin: Origin<'a>,
}

impl<'a> Request<'a> {
    /// The schema, if the API's own way of demanding one is to be used.
    fn output_format(&self) -> Option<&'a Value> {
        if self.dialect.has(Quirk::NoOutputFormat) {
            None
        } else {
            self.output_schema
        }
    }

    /// The same, for servers on which a format keeps the model from calling tools.
    fn output_format_without_tools(&self) -> Option<&'a Value> {
        if self.tools.is_empty() {
            self.output_format()
        } else {
            None
        }
    }

    fn has_tool_images(&self) -> bool {
        self.messages
            .iter()
            .any(|message| matches!(message, Message::Tool(result) if !result.images.is_empty()))
    }
}

/// Which row of which ledger a call is.
#[derive(Clone, Copy, Default)]
pub struct Origin<'a> {
    pub namespace: &'a str,
    pub agent: &'a str,
    pub task_id: &'a str,
    pub call_number: u32,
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
    fn headers(&self, spec: &ModelConfigSpec, key: Option<&str>) -> Vec<(&'static str, String)>;

    fn body(&self, prompt: &Prompt) -> Vec<u8>;

    /// The URL and the body that have the provider count this input, if it can.
    fn counting(&self, _prompt: &Prompt) -> Option<(String, Value)> {
        None
    }

    fn framing(&self) -> Framing {
        Framing::ServerSent
    }

    fn decoder(&self, response: &HeaderMap) -> Box<dyn Decoder>;

    /// The most that the provider adds to the prompt to explain tools.
    fn tool_prompt_tokens(&self) -> u64;

    /// Whether the model's thinking is valid only after the very messages that led to it.
    fn binds_thinking(&self, _spec: &ModelConfigSpec) -> bool {
        false
    }

    /// Whether some servers, as xAI's, leave reasoning outside the output limit.
    fn may_reason_past_limit(&self) -> bool {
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

/// A ModelConfig, ready to be called.
pub struct Model {
    pub spec: ModelConfigSpec,
    pool: Pool,
    url: reqwest::Url,
    credentials: Credentials,
    identity: Option<Identity>,
    learned: Learned,
    pub counter: Counter,
    goes_on_after_hang_up: bool,
}

impl Model {
    /// `tokens_dir` has the token for a shared model, unless that asks for none.
    pub fn new(spec: ModelConfigSpec, secrets: &Secrets, tokens_dir: Option<&Path>) -> Result<Self, Problem> {
        let adapter = providers::adapter_for(&spec, Dialect::default());
        let mut credentials = Credentials::default();
        let key = spec
            .api_key_secret_ref
            .as_ref()
            .map(|key| credentials.secret_text(key, secrets))
            .transpose()?;
        credentials.set("content-type", "application/json")?;
        for (name, value) in adapter.headers(&spec, key.as_deref()) {
            credentials.set(name, &value)?;
        }
        credentials.add(&spec.headers, spec.ca_secret_ref.as_ref(), secrets)?;
        credentials.conceal_url(spec.base_url.as_deref().unwrap_or_default());
        let identity = match spec.shared_model() {
            Some(name) => tokens_dir.map(|dir| Identity::of_pod(dir, name)).transpose()?,
            None => Identity::of(&spec, &mut credentials, secrets)?,
        };

        let url = adapter.url(&spec).parse::<reqwest::Url>();
        let url = url.map_err(|error| ProblemKind::BundleInvalid.because(format!("baseUrl: {error}")))?;
        let pool = Pool::new(credentials.clone(), url.as_str(), Peer::Model)?;
        Ok(Self {
            learned: Learned::new(&spec),
            counter: Counter::default(),
            goes_on_after_hang_up: hang_up::goes_on(&spec, &url),
            spec,
            pool,
            url,
            credentials,
            identity,
        })
    }

    pub fn tool_prompt_tokens(&self) -> u64 {
        self.adapter(Dialect::default()).tool_prompt_tokens()
    }

    pub fn input_tokens_max(&self) -> u64 {
        self.learned.input_tokens_max()
    }

    fn adapter(&self, dialect: Dialect) -> &'static dyn Adapter {
        providers::adapter_for(&self.spec, dialect)
    }

    fn url(&self, dialect: Dialect) -> reqwest::Url {
        let moved = dialect
            .has(Quirk::ResponsesApi)
            .then(|| self.adapter(dialect).url(&self.spec));
        moved
            .and_then(|url| url.parse().ok())
            .unwrap_or_else(|| self.url.clone())
    }

    /// Signs the request where a key is not enough, and gives the client to send it with.
    async fn authorise(&self, request: &mut reqwest::Request) -> Result<reqwest::Client, Failure> {
        if let Some(identity) = &self.identity {
            identity.authorise(request).await.map_err(|error| {
                Failure::transient(format!(
                    "cannot get credentials for {:?}: {error:#}",
                    self.spec.provider
                ))
            })?;
        }
        Ok(self.pool.client())
    }
}

/// The configured base URL, or `default`, with `path` put before any query.
fn endpoint(spec: &ModelConfigSpec, default: &str, path: &str) -> String {
    let base = spec.base_url.as_deref().unwrap_or(default);
    let Some((base, query)) = base.split_once('?') else {
        return format!("{}{path}", base.trim_end_matches('/'));
    };
    format!(
        "{}{path}{}{query}",
        base.trim_end_matches('/'),
        if path.contains('?') { '&' } else { '?' }
    )
}

fn bearer(key: Option<&str>) -> Option<(&'static str, String)> {
    key.map(|key| ("authorization", format!("Bearer {key}")))
}

fn path_segment(name: &str) -> String {
    url::form_urlencoded::byte_serialize(name.as_bytes())
        .collect::<String>()
        .replace('+', "%20")
}
