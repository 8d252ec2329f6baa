//! One HTTP exchange with a provider, and what it did to the bill.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use reqwest::{
    Method, StatusCode,
    header::{CONTENT_TYPE, HeaderMap, HeaderValue},
};
use serde_json::json;
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Adapter, Decoder, Failure, Model, Origin, RawCall, Reply, Request, Stop,
    hang_up::{self, Generation},
    prompt::{self, Prompt},
    surrogates::Surrogates,
};
use crate::{
    accounting::{Bill, Extent, Reported},
    bundle::{AGENT_HEADER, BOOKED_HEADER, CALL_HEADER, LOWERED_BY_HEADER, MAX_TOKENS_HEADER, TASK_HEADER},
    conversation::{PieceKind, Replay},
    http::{self, EventError, Events, Framing},
    memory::{MemoryGuard, SMALL_BYTES},
};

pub(super) const EVENT_BYTES_MAX: usize = 4 << 20;
const REPLY_BYTES_MAX: usize = 16 << 20;
/// How many more times an answer is held while its ending is stored: once in the Task, and then for both the Task and the
/// transcript as JSON, as SQLite's parameter and in its record. The kernel holds one more until the file is synced, and a
/// reader may have one. The allocator counts neither SQLite's nor the kernel's.
const STORING_COPIES: usize = 9;
/// A connection's buffer doubles when a read fills it, so a stream must stop well within one buffer.
const ROOM_CHECK_BYTES: usize = 4 << 10;
/// How long a stream that cannot be understood is given to end, which bounds its bill.
const END_WAIT: Duration = Duration::from_secs(1);
pub(super) const ERROR_BYTES_MAX: usize = 64 << 10;

/// How an attempt ended.
pub type Response = Result<Stop, Failure>;

enum Phase {
    Unsent(Box<reqwest::Request>),
    Sent(BoxFuture<'static, reqwest::Result<reqwest::Response>>),
    Streaming(Events, Box<dyn Decoder>),
    /// The provider gave no stream.
    Over,
}

/// One try at a call. Nothing is sent until it is run.
pub struct Attempt {
    model: Arc<Model>,
    adapter: &'static dyn Adapter,
    surrogates: Surrogates,
    input_tokens: u64,
    max_tokens: u64,
    phase: Phase,
    generation: Generation,
    reply: Reply,
    /// Of all its events.
    read_bytes: usize,
    /// Set if the response calls itself plain text, as some servers' streams do.
    odd_media_type: Option<String>,
    is_booked_elsewhere: bool,
    lowered_by: Option<String>,
}

impl Attempt {
    pub fn new(model: &Arc<Model>, request: &Request) -> Self {
        let spec = &model.spec;
        let adapter = model.adapter(request.dialect);
        let mut post = reqwest::Request::new(Method::POST, model.url(request.dialect));
        *post.body_mut() = Some(adapter.body(&Prompt::new(adapter, spec, request)).into());
        if spec.tag_requests {
            tag(&mut post, request.origin);
        }
        Self {
            model: model.clone(),
            adapter,
            surrogates: Surrogates::default(),
            input_tokens: request.input_tokens,
            max_tokens: request.max_tokens,
            phase: Phase::Unsent(Box::new(post)),
            generation: Generation::NotBegun,
            reply: Reply::default(),
            read_bytes: 0,
            odd_media_type: None,
            is_booked_elsewhere: false,
            lowered_by: None,
        }
    }

    /// Sends the request and reads the response to its end, giving up if nothing is written within `patience`.
    /// If this future is dropped, `bill` still tells the truth, and another `run` goes on with the same call.
    pub async fn run(
        &mut self,
        memory: &mut MemoryGuard,
        patience: Duration,
        on_text: impl FnMut(&str),
    ) -> Response {
        let limit = self.model.spec.timeout;
        let first_output_by = Instant::now() + patience.min(2 * limit.0);
        let read = timeout(limit.0, async {
            timeout_at(first_output_by, self.send())
                .await
                .map_err(|_| Failure::too_slow())??;
            self.read(memory, first_output_by, on_text).await
        });
        let outcome = read.await.unwrap_or_else(|_| {
            Err(Failure::permanent(format!(
                "the call took longer than the ModelConfig's timeout of {limit}"
            )))
        });
        let response = match judge(outcome, self.reply.stop.clone(), self.has_used_its_limit()) {
            Ok(Stop::Finished | Stop::ToolUse) if let Some(kind) = self.reply.unsupported => {
                Err(Failure::permanent(format!(
                    "the model's reply holds {kind}, which an agent cannot pass on"
                )))
            }
            Ok(Stop::Finished | Stop::ToolUse) if self.reply.is_blank() => Err(Failure::transient(
                "the model's reply is empty: it has no text and no tool call",
            )),
            Ok(Stop::Other(reason)) if reason.to_lowercase().starts_with("malformed") => {
                Err(Failure::garbled(&reason))
            }
            response => response,
        };
        response.map_err(|failure| failure.fit_to_show(&self.model.credentials))
    }

    /// Whether the model has stopped writing, so that its usage is about to arrive.
    pub fn has_stopped(&self) -> bool {
        self.reply.stop.is_some()
    }

    /// Whether hanging up now would only hide the bill, and not end it.
    pub fn would_go_on(&self) -> bool {
        self.generation.would_go_on(&self.model)
    }

    pub fn bill(&self) -> Bill {
        let most = Extent {
            input_tokens: self.input_tokens,
            output_tokens: self.max_tokens,
        };
        let reported = Reported {
            is_booked_elsewhere: self.is_booked_elsewhere,
            ..self.usage()
        };
        hang_up::bill(&self.model, self.generation, &self.reply, reported, most)
    }

    /// The budget for which a shared model lowered the output limit.
    pub fn lowered_by(&self) -> Option<&str> {
        self.lowered_by.as_deref()
    }

    /// Takes the reply's tool calls, and what must be sent back with it.
    pub fn take_reply(&mut self, request: &Request) -> (Vec<RawCall>, Option<Replay>) {
        let pieces = &self.reply.pieces;
        // Thinking that was broken off has no signature.
        let has_replay = self.has_stopped()
            && pieces
                .iter()
                .any(|(_, piece)| piece.kind == PieceKind::Opaque || !piece.fields.is_empty());
        let replay = has_replay.then(|| Replay {
            binding: prompt::binding(self.adapter, &self.model.spec, request),
            pieces: self.reply.pieces.drain(..).map(|(_, piece)| piece).collect(),
        });
        (
            self.reply
                .calls
                .iter_mut()
                .map(|(_, call)| std::mem::take(call))
                .collect(),
            replay,
        )
    }

    fn has_used_its_limit(&self) -> bool {
        let tokens = self.usage().tokens;
        let limit = self.max_tokens;
        match self.adapter.may_reason_past_limit() {
            true => tokens.generated() == limit || tokens.output_tokens >= limit,
            false => tokens.generated() >= limit,
        }
    }

    fn usage(&self) -> Reported {
        if let Phase::Streaming(_, decoder) = &self.phase {
            decoder.usage()
        } else {
            Reported::default()
        }
    }

    async fn send(&mut self) -> Result<(), Failure> {
        let model = self.model.clone();
        if let Phase::Unsent(request) = &mut self.phase {
            let client = model.authorise(request).await?;
            if let Phase::Unsent(request) = std::mem::replace(&mut self.phase, Phase::Over) {
                self.phase = Phase::Sent(client.execute(*request).boxed());
                self.generation = Generation::begin();
            }
        }
        let Phase::Sent(answer) = &mut self.phase else {
            return Ok(());
        };
        let spec = &model.spec;
        let adapter = self.adapter;
        let response = self
            .generation
            .await_response(&model, answer, spec.idle_timeout)
            .await;
        self.phase = Phase::Over;
        let response = response?;
        self.note_shared_model(response.headers());
        let media_type = response
            .headers()
            .get(CONTENT_TYPE)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default();
        let is_document = media_type.contains("json") && adapter.framing() != Framing::Lines;
        if !response.status().is_success() {
            return Err(self.refusal(response).await);
        }
        if is_document || media_type.contains("html") {
            return Err(self.misdirection(media_type.to_owned(), response).await);
        }
        self.odd_media_type = media_type
            .starts_with("text/plain")
            .then(|| media_type.to_owned());
        let decoder = adapter.decoder(response.headers());
        let events = Events::framed(response, adapter.framing(), spec.idle_timeout.0, EVENT_BYTES_MAX);
        self.phase = Phase::Streaming(events, decoder);
        Ok(())
    }

    fn note_shared_model(&mut self, headers: &HeaderMap) {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        self.is_booked_elsewhere = headers.contains_key(BOOKED_HEADER);
        self.lowered_by = text(LOWERED_BY_HEADER).map(|budget| format!("{budget:.300}"));
        if let Some(limit) = text(MAX_TOKENS_HEADER).and_then(|limit| limit.parse().ok()) {
            self.max_tokens = self.max_tokens.min(limit);
        }
    }

    async fn body_start(&mut self, response: reqwest::Response) -> String {
        let body = timeout(
            self.model.spec.idle_timeout.0,
            http::body_start(response, ERROR_BYTES_MAX),
        )
        .await;
        String::from_utf8_lossy(&body.unwrap_or_default()).into_owned()
    }

    async fn refusal(&mut self, response: reqwest::Response) -> Failure {
        let status = response.status();
        let headers = response.headers().clone();
        let begun = self.generation.refuse(status);
        let body = self.body_start(response).await;
        let mut failure = Failure::refused(status, &headers, &body);
        if status == StatusCode::NOT_FOUND {
            failure
                .message
                .insert_str(0, "check the ModelConfig's model and baseUrl: ");
        }
        self.generation.reconsider(begun, &failure);
        failure
    }

    /// A success that is no stream. Only a model's whole reply, from a server that does not stream, was billed.
    async fn misdirection(&mut self, media_type: String, response: reqwest::Response) -> Failure {
        let body = self.body_start(response).await;
        let is_reply = ["\"usage", "\"choices\"", "\"content\"", "\"output\""]
            .iter()
            .any(|field| body.contains(field));
        if is_reply && media_type.contains("json") {
            self.generation = Generation::Unseen;
        } else {
            self.generation = Generation::NotBegun;
        }
        let mut failure = not_a_stream(&media_type);
        if !is_reply && media_type.contains("json") {
            failure.message += &format!(". It said: {:.300}", body.trim());
        }
        failure
    }

    async fn read(
        &mut self,
        memory: &mut MemoryGuard,
        first_output_by: Instant,
        mut on_text: impl FnMut(&str),
    ) -> Result<(), Failure> {
        let Phase::Streaming(events, decoder) = &mut self.phase else {
            return Ok(());
        };
        while !self.reply.closed {
            let event = match self.reply.bytes {
                0 => timeout_at(first_output_by, events.next())
                    .await
                    .map_err(|_| Failure::too_slow())?,
                _ => events.next().await,
            };
            if matches!(event, Err(EventError::Broken(_) | EventError::Silent(_))) {
                self.model.pool.close_idle_connections();
            }
            // Once the model is writing, it may be something in between that broke.
            if matches!(event, Ok(None))
                || (matches!(event, Err(EventError::Broken(_))) && self.reply.bytes == 0)
            {
                self.generation.stop();
            }
            let Some(data) = event? else {
                if self.read_bytes == 0
                    && let Some(media_type) = &self.odd_media_type
                {
                    self.generation = Generation::NotBegun;
                    return Err(not_a_stream(media_type));
                }
                return decoder
                    .may_end()
                    .then_some(())
                    .ok_or_else(|| Failure::transient("the provider's stream ended before the answer did"));
            };
            if is_keep_alive(&data) {
                continue;
            }
            let data = self.surrogates.mend(&data);
            let decoded = decoder.event(&data, &mut self.reply);
            if let Err(failure) = &decoded
                && failure.is_from_provider
            {
                let is_untouched = self.reply.bytes == 0 && decoder.usage().tokens.total_tokens == 0;
                self.generation.fail(failure, is_untouched);
            } else if decoded.is_err()
                && self.model.goes_on_after_hang_up
                && events.ends_within(END_WAIT).await
            {
                self.generation.stop();
            }
            self.reply.check_size(REPLY_BYTES_MAX)?;
            if !self.reply.fresh_text.is_empty() {
                on_text(&self.reply.fresh_text);
                self.reply.fresh_text.clear();
            }
            decoded?;
            let before = self.read_bytes;
            self.read_bytes += data.len();
            if self.read_bytes / ROOM_CHECK_BYTES > before / ROOM_CHECK_BYTES {
                // The connection's buffer grows too, so room is checked even if the reply has not.
                memory.lower_to(0);
                let bytes = SMALL_BYTES + STORING_COPIES * self.reply.bytes;
                if let Err(no_room) = memory.hold(bytes).await {
                    // What has been written is stored all the same.
                    memory.promise(bytes);
                    return Err(EventError::from(no_room).into());
                }
            }
        }
        self.generation.stop();
        events.finish().await;
        Ok(())
    }
}

fn is_keep_alive(event: &str) -> bool {
    ["ping", "keep-alive", "keepalive", "heartbeat"]
        .iter()
        .any(|word| event.trim().eq_ignore_ascii_case(word))
}

fn not_a_stream(media_type: &str) -> Failure {
    Failure::permanent(format!(
        "the provider answered with {media_type}, not a stream; check baseUrl"
    ))
}

pub(super) fn tag(
    post: &mut reqwest::Request,
    Origin {
        namespace,
        agent,
        task_id,
        call_number,
    }: Origin,
) {
    let agent = format!("{namespace}/{agent}");
    let for_litellm =
        json!({"cardinal_agent": agent, "cardinal_task": task_id, "cardinal_call": call_number});
    for (name, value) in [
        ("x-litellm-spend-logs-metadata", for_litellm.to_string()),
        (AGENT_HEADER, agent),
        (TASK_HEADER, task_id.into()),
        (CALL_HEADER, call_number.to_string()),
    ] {
        if let Ok(value) = HeaderValue::try_from(value) {
            post.headers_mut().insert(name, value);
        }
    }
}

/// An answer is whole only if the model said so, the stream closed, and it did not use its whole
/// output limit: some servers call such a reply complete. A model's own word that it is not whole
/// stands even if the stream broke afterwards.
fn judge(outcome: Result<(), Failure>, stop: Option<Stop>, used_it_all: bool) -> Response {
    match (outcome, stop) {
        (Ok(()), Some(Stop::Finished | Stop::ToolUse)) if used_it_all => Ok(Stop::OutputLimit),
        (_, Some(stop @ (Stop::OutputLimit | Stop::ContextWindow | Stop::Refused)))
        | (Ok(()), Some(stop)) => Ok(stop),
        (Err(failure), _) => Err(failure),
        (Ok(()), None) => Err(Failure::transient(
            "the provider's stream ended without a finish reason",
        )),
    }
}
