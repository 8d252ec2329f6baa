//! What a provider bills for a call that ends without its usage.

use std::time::Duration;

use reqwest::{Response, StatusCode, Url};
use tokio::time::{Instant, timeout};

use super::{Failure, FailureKind, Model, Reply, Stop};
use crate::{
    accounting::{Bill, Extent, Reported},
    api::{self, ModelConfigSpec, Provider},
    http::root_cause,
};

/// Compatible servers that go on, by OpenRouter's list of who cancels a stream. OpenRouter routes to them too.
const HOSTS_THAT_GO_ON: [&str; 12] = [
    "googleapis.com",
    "api.aws",
    "groq.com",
    "mistral.ai",
    "perplexity.ai",
    "sambanova.ai",
    "ai21.com",
    "minimax.io",
    "aliyuncs.com",
    "huggingface.co",
    "nebius.com",
    "openrouter.ai",
];

/// How fast a model can write what it does not stream, such as its reasoning. It must first read its input.
const TOKENS_IN_FIRST_SECOND: f64 = 200.0;
const TOKENS_PER_SECOND: f64 = 500.0;
/// What may have been written, and not yet delivered.
const TOKENS_IN_TRANSIT: u64 = 100;

const MODEL_NAME_BYTES_MAX: usize = 256;

/// What is known of the provider's side of a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Generation {
    /// The request never arrived, or was refused.
    NotBegun,
    /// It may be generating still.
    Begun(Instant),
    Stopped(Duration),
    /// It ran to an end that was not streamed, and so may have used its whole limit.
    Unseen,
}

impl Generation {
    pub fn begin() -> Self {
        Self::Begun(Instant::now())
    }

    pub fn stop(&mut self) {
        if let Self::Begun(since) = *self {
            *self = Self::Stopped(since.elapsed());
        }
    }

    /// Whether hanging up now would only hide the bill, and not end it.
    pub fn would_go_on(self, model: &Model) -> bool {
        model.goes_on_after_hang_up && matches!(self, Self::Begun(_))
    }

    /// Waits for the head of the response to a request that has been sent.
    pub async fn await_response(
        &mut self,
        model: &Model,
        answer: impl Future<Output = reqwest::Result<Response>>,
        patience: api::Duration,
    ) -> Result<Response, Failure> {
        let error = match timeout(patience.0, answer).await {
            Ok(Ok(response)) => return Ok(response),
            Ok(Err(error)) => error,
            Err(_) => {
                model.pool.close_idle_connections();
                return Err(Failure::silent(format!(
                    "the provider said nothing for {patience}"
                )));
            }
        };
        if error.is_connect() {
            *self = Self::NotBegun;
        } else {
            self.stop();
            model.pool.close_idle_connections();
        }
        let origin = model.url.origin().ascii_serialization();
        Err(Failure::transient(format!(
            "no answer from {origin}: {}",
            root_cause(&error)
        )))
    }

    /// Notes a refusal's status, and gives what was known before.
    pub fn refuse(&mut self, status: StatusCode) -> Self {
        let before = *self;
        match status.as_u16() {
            // A gateway that gave up waiting does not know what the model behind it did.
            504 | 524 => self.stop(),
            _ => *self = Self::NotBegun,
        }
        before
    }

    /// Notes the refusal's body. The model wrote a garbled call, and the provider does not say how much that was.
    pub fn reconsider(&mut self, before: Self, failure: &Failure) {
        if failure.kind == FailureKind::Garbled {
            *self = before;
            self.stop();
        }
    }

    /// Notes the provider's error inside a stream. `is_untouched` says that no output or usage came before it.
    pub fn fail(&mut self, failure: &Failure, is_untouched: bool) {
        if is_untouched && failure.kind != FailureKind::Garbled {
            *self = Self::NotBegun;
        } else {
            self.stop();
        }
    }
}

/// What the provider reported, with the most that it can have billed. `most` is what the call was sent with.
pub(super) fn bill(
    model: &Model,
    generation: Generation,
    reply: &Reply,
    mut reported: Reported,
    most: Extent,
) -> Bill {
    let ran_for = match generation {
        Generation::NotBegun => return Bill::Free,
        Generation::Begun(since) => since.elapsed(),
        Generation::Stopped(after) => after,
        Generation::Unseen => Duration::ZERO,
    };
    let tokens = reported.tokens;
    if model.spec.caches_for_an_hour() {
        reported
            .long_cache_write_tokens
            .get_or_insert(tokens.cache_write_tokens);
    }
    reported.model = reply
        .model
        .clone()
        .filter(|name| name.len() <= MODEL_NAME_BYTES_MAX);
    // Servers that do not count the output send zero.
    reported.is_final &= tokens.generated() > 0 || reply.is_blank();
    let may_have_used_all = generation.would_go_on(model)
        || generation == Generation::Unseen
        || reply.stop == Some(Stop::OutputLimit);
    let output_tokens = match may_have_used_all {
        true => most.output_tokens,
        false => output_tokens_max(reply.bytes, ran_for).max(tokens.generated()),
    };
    reported.extent = Some(Extent {
        input_tokens: if tokens.input_tokens > 0 {
            tokens.input_tokens
        } else {
            most.input_tokens
        },
        output_tokens: output_tokens.min(most.output_tokens),
    });
    Bill::Due(reported)
}

/// Whether the provider goes on generating, and billing, after its client has hung up.
pub(super) fn goes_on(spec: &ModelConfigSpec, url: &Url) -> bool {
    let host = format!(".{}", url.host_str().unwrap_or_default());
    let is_listed = host.starts_with(".bedrock-")
        || HOSTS_THAT_GO_ON
            .iter()
            .any(|domain| host.ends_with(&format!(".{domain}")));
    let by_default = is_listed
        || matches!(
            spec.provider,
            Provider::Gemini | Provider::VertexAI | Provider::Bedrock
        );
    spec.read_to_end.unwrap_or(by_default)
}

/// The most output that a call which has stopped can have had. No token is shorter than a byte.
fn output_tokens_max(seen_bytes: usize, ran_for: Duration) -> u64 {
    let seconds = ran_for.as_secs_f64();
    let unseen = seconds.min(1.0) * TOKENS_IN_FIRST_SECOND + (seconds - 1.0).max(0.0) * TOKENS_PER_SECOND;
    let in_transit = if seen_bytes > 0 { TOKENS_IN_TRANSIT } else { 0 };
    seen_bytes as u64 + in_transit + unseen.ceil() as u64
}
