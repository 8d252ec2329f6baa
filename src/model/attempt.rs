//! One HTTP exchange with a provider, and what it did to the bill.

use std::time::Duration;

use reqwest::{StatusCode, header::CONTENT_TYPE};
use serde_json::json;
use tokio::time::timeout;

use super::{
    Decoder, Failure, Model, Origin, RawCall, Reply, Request, Retry, Stop,
    prompt::{self, Prompt},
};
use crate::{
    accounting::{Bill, Reported},
    conversation::{PieceKind, Replay},
    http::{self, EventError, Events, Framing, UNWEIGHED_BYTES},
    memory::Need,
};

const EVENT_BYTES_MAX: usize = 4 << 20;
const REPLY_BYTES_MAX: usize = 16 << 20;
/// How often an answer is held while its ending is stored.
const STORING_COPIES: usize = 8;
const ERROR_BYTES_MAX: usize = 64 << 10;
const MODEL_NAME_BYTES_MAX: usize = 256;

/// How an attempt ended.
pub type Response = Result<Stop, Failure>;

pub struct Finished {
    pub bill: Bill,
    pub calls: Vec<RawCall>,
    pub replay: Option<Replay>,
}

pub struct Attempt<'a> {
    model: &'a Model,
    request: &'a Request<'a>,
    reply: Reply,
    stream: Option<(Events, Box<dyn Decoder>)>,
    may_be_billed: bool,
}

impl<'a> Attempt<'a> {
    pub(super) fn new(model: &'a Model, request: &'a Request<'a>) -> Self {
        Self { model, request, reply: Reply::default(), stream: None, may_be_billed: false }
    }

    /// Sends the request and reads the response to its end. If this future is dropped, `finish` still
    /// tells the truth.
    pub async fn run(&mut self, on_text: impl FnMut(&str)) -> Response {
        let limit = self.model.spec.timeout;
        let read = timeout(limit.0, async {
            self.send().await?;
            self.read(on_text).await
        });
        let outcome = read.await.unwrap_or_else(|_| {
            Err(Failure::lasting(format!("the call took longer than the ModelConfig's timeout of {limit}")))
        });
        let response = judge(outcome, self.reply.stop.clone(), self.has_used_its_limit());
        let response = match (response, self.reply.unsupported) {
            (Ok(Stop::Finished | Stop::ToolUse), Some(kind)) => Err(Failure::lasting(format!(
                "the model's reply holds {kind}, which an agent cannot pass on"
            ))),
            (response, _) => response,
        };
        response.map_err(|failure| failure.fit_to_show(&self.model.credentials))
    }

    /// After `run` was dropped: if the model had already stopped, its usage is about to arrive.
    pub async fn await_usage(&mut self, patience: Duration) {
        if self.reply.stop.is_some() {
            let _ = timeout(patience, self.read(|_| {})).await;
        }
    }

    pub fn finish(self) -> Finished {
        let mut reported = self.usage();
        if self.model.spec.caches_for_an_hour() {
            reported.long_cache_write_tokens.get_or_insert(reported.tokens.cache_write_tokens);
        }
        let Reply { model, calls, pieces, stop, .. } = self.reply;
        reported.model = model.filter(|name| name.len() <= MODEL_NAME_BYTES_MAX);
        // Thinking that was broken off has no signature.
        let has_replay = stop.is_some()
            && pieces.iter().any(|(_, piece)| piece.kind == PieceKind::Opaque || !piece.fields.is_empty());
        let replay = has_replay.then(|| Replay {
            binding: prompt::binding(&*self.model.adapter, &self.model.spec, self.request),
            pieces: pieces.into_iter().map(|(_, piece)| piece).collect(),
        });
        let bill = if self.may_be_billed { Bill::Due(reported) } else { Bill::Free };
        Finished { bill, calls: calls.into_iter().map(|(_, call)| call).collect(), replay }
    }

    fn has_used_its_limit(&self) -> bool {
        let (tokens, limit) = (self.usage().tokens, self.request.max_tokens);
        match self.model.adapter.may_reason_past_limit() {
            true => tokens.generated() == limit || tokens.output_tokens >= limit,
            false => tokens.generated() >= limit,
        }
    }

    fn usage(&self) -> Reported {
        self.stream.as_ref().map(|(_, decoder)| decoder.usage()).unwrap_or_default()
    }

    async fn build(&mut self, client: &reqwest::Client) -> Result<reqwest::Request, Failure> {
        let Model { url, spec, adapter, identity, .. } = self.model;
        let mut request =
            client.post(url.clone()).body(adapter.body(&Prompt::new(&**adapter, spec, self.request)));
        if spec.tag_requests {
            let Origin { namespace, agent, task_id, call_number } = self.request.origin;
            let agent = format!("{namespace}/{agent}");
            let for_litellm =
                json!({"cardinal_agent": agent, "cardinal_task": task_id, "cardinal_call": call_number});
            request = request.header("x-litellm-spend-logs-metadata", for_litellm.to_string());
            request = request
                .header("x-cardinal-agent", agent)
                .header("x-cardinal-task", task_id)
                .header("x-cardinal-call", call_number);
        }
        let mut request = request.build().map_err(|error| Failure::lasting(error.to_string()))?;
        if let Some(identity) = identity {
            let authorised = identity.authorise(&mut request).await;
            authorised.map_err(|error| {
                Failure::passing(format!("cannot get credentials for {:?}: {error:#}", spec.provider))
            })?;
        }
        Ok(request)
    }

    async fn send(&mut self) -> Result<(), Failure> {
        let Model { pool, url, spec, adapter, credentials, .. } = self.model;
        let client = pool.client(url, credentials).map_err(|problem| Failure::passing(problem.message))?;
        let request = self.build(&client).await?;
        self.may_be_billed = true;
        let response = match timeout(spec.idle_timeout.0, client.execute(request)).await {
            Ok(Ok(response)) => response,
            Ok(Err(error)) => {
                self.may_be_billed = !error.is_connect();
                if self.may_be_billed {
                    pool.close_idle_connections();
                }
                return Err(Failure::passing(format!(
                    "no answer from {}: {}",
                    url.authority(),
                    http::root_cause(&error)
                )));
            }
            Err(_) => {
                pool.close_idle_connections();
                return Err(Failure::passing(format!("the provider said nothing for {}", spec.idle_timeout)));
            }
        };
        if !response.status().is_success() {
            // A gateway that gave up waiting does not know what the model behind it did.
            self.may_be_billed = matches!(response.status().as_u16(), 504 | 524);
            return Err(self.refusal(response).await);
        }
        let media_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let is_wrong = |name: &&str| {
            name.contains("html") || (name.contains("json") && adapter.framing() != Framing::Lines)
        };
        if let Some(wrong) = media_type.filter(is_wrong) {
            return Err(Failure::lasting(format!(
                "the provider answered with {wrong}, not a stream; check baseUrl"
            )));
        }
        let decoder = adapter.decoder(response.headers());
        self.stream = Some((
            Events::framed(response, adapter.framing(), spec.idle_timeout.0, EVENT_BYTES_MAX),
            decoder,
        ));
        Ok(())
    }

    async fn refusal(&mut self, response: reqwest::Response) -> Failure {
        let (status, headers) = (response.status(), response.headers().clone());
        let body = timeout(self.model.spec.idle_timeout.0, http::body_start(response, ERROR_BYTES_MAX)).await;
        let body = String::from_utf8_lossy(&body.unwrap_or_default()).into_owned();
        let mut failure = Failure::refused(status, &headers, &body);
        if status == StatusCode::NOT_FOUND {
            failure.message.insert_str(
                0,
                &format!("check the ModelConfig's model and baseUrl: at {}, ", self.model.url.path()),
            );
        }
        if status.is_client_error() && self.model.adapter.learn(&body) {
            failure.retry = Retry::Reworded;
        }
        failure
    }

    async fn read(&mut self, mut on_text: impl FnMut(&str)) -> Result<(), Failure> {
        let Some((events, decoder)) = &mut self.stream else { return Ok(()) };
        while !self.reply.closed {
            let event = events.next().await;
            if matches!(event, Err(EventError::Broken(_) | EventError::Silent(_))) {
                self.model.pool.close_idle_connections();
            }
            let Some(data) = event? else {
                return decoder
                    .may_end()
                    .then_some(())
                    .ok_or_else(|| Failure::passing("the provider's stream ended before the answer did"));
            };
            let decoded = decoder.event(&data, &mut self.reply);
            self.reply.check_size(REPLY_BYTES_MAX)?;
            if self.reply.bytes > UNWEIGHED_BYTES
                && !Need::RunningWork.has_room(STORING_COPIES * self.reply.bytes)
            {
                return Err(EventError::NoRoom.into());
            }
            if !self.reply.fresh_text.is_empty() {
                on_text(&self.reply.fresh_text);
                self.reply.fresh_text.clear();
            }
            decoded?;
        }
        events.finish().await;
        Ok(())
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
        (Ok(()), None) => Err(Failure::passing("the provider's stream ended without a finish reason")),
    }
}
