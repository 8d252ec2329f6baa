//! Calls to models. A provider's file knows its wire format and nothing else; sending, timeouts
//! and limits are shared.

mod anthropic;
mod attempt;
mod counts;
mod failure;
mod openai_chat;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use attempt::{Attempt, Response};
pub use failure::{Failure, Retry};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};

use crate::{
    accounting::Reported,
    api::{ModelConfigSpec, Provider, SecretKeyRef},
    bundle::{Problem, ProblemKind},
    conversation::Message,
    http::{self, Trust},
};

/// The values of the Secret keys that a bundle names.
pub type SecretValues = BTreeMap<SecretKeyRef, Vec<u8>>;

pub struct Request<'a> {
    pub system: &'a str,
    pub messages: &'a [Message],
    pub max_tokens: u64,
}

/// Why a model stopped writing.
#[derive(Clone, Debug, PartialEq)]
pub enum Stop {
    Finished,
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
    model: Option<String>,
    stop: Option<Stop>,
    closed: bool,
}

impl Reply {
    /// Some gateways send several reasons. Any that says that the answer is not whole stands.
    fn stopped(&mut self, stop: Stop) {
        self.stop.take_if(|known| *known == Stop::Finished);
        self.stop.get_or_insert(stop);
    }
}

/// A ModelConfig, ready to be called.
pub struct Model {
    pub spec: ModelConfigSpec,
    adapter: Box<dyn Adapter>,
    client: reqwest::Client,
    url: reqwest::Url,
    headers: HeaderMap,
    /// To be struck from whatever the provider says.
    secrets: Vec<String>,
}

impl Model {
    pub fn new(spec: ModelConfigSpec, values: &SecretValues) -> Result<Self, Problem> {
        let adapter: Box<dyn Adapter> = match spec.provider {
            Provider::OpenAI => Box::new(openai_chat::OpenAiChat::new(&spec)),
            Provider::Anthropic => Box::new(anthropic::Anthropic),
        };
        let mut secrets = Vec::new();
        let mut secret_text = |reference: &SecretKeyRef| {
            let text = header_text(reference, values)?;
            secrets.push(text.clone());
            Ok::<_, Problem>(text)
        };

        let key = spec.api_key_secret_ref.as_ref().map(&mut secret_text).transpose()?;
        let mut headers =
            HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        for (name, value) in adapter.headers(key.as_deref()) {
            insert_header(&mut headers, name, &value)?;
        }
        for header in &spec.headers {
            let secret = header.secret_ref.as_ref().map(&mut secret_text).transpose()?;
            let value = secret.as_deref().or(header.value.as_deref()).unwrap_or_default();
            insert_header(&mut headers, &header.name, value)?;
        }

        let url = adapter.url(&spec);
        let authorities = spec.ca_secret_ref.as_ref().and_then(|reference| values.get(reference));
        let client =
            http::client(Trust::for_url(&url, authorities.map(Vec::as_slice))).map_err(
                |error| match &spec.ca_secret_ref {
                    Some(reference) => invalid_secret(reference, &format!("PEM certificates ({error})")),
                    None => ProblemKind::BundleInvalid.because(format!("cannot set up TLS: {error:#}")),
                },
            )?;
        let url =
            url.parse().map_err(|error| ProblemKind::BundleInvalid.because(format!("baseUrl: {error}")))?;
        Ok(Self { spec, adapter, client, url, headers, secrets })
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

/// Keys are often saved with a newline, which no header can hold.
fn header_text(reference: &SecretKeyRef, values: &SecretValues) -> Result<String, Problem> {
    let bytes = values.get(reference).map_or(&[][..], |bytes| bytes.trim_ascii());
    let text = str::from_utf8(bytes).ok();
    let printable =
        text.filter(|text| !text.is_empty() && text.bytes().all(|byte| (b' '..=b'~').contains(&byte)));
    printable.map(String::from).ok_or_else(|| invalid_secret(reference, "one line of printable ASCII"))
}

fn invalid_secret(reference: &SecretKeyRef, expected: &str) -> Problem {
    let SecretKeyRef { name, key } = reference;
    ProblemKind::SecretInvalid.because(format!("key \"{key}\" of Secret \"{name}\" must hold {expected}"))
}

fn insert_header(headers: &mut HeaderMap, name: &str, value: &str) -> Result<(), Problem> {
    let (Ok(header), Ok(mut value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) else {
        return Err(ProblemKind::BundleInvalid.because(format!("header {name:?} is not valid")));
    };
    value.set_sensitive(true);
    headers.insert(header, value);
    Ok(())
}
