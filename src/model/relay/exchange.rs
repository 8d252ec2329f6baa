//! One exchange with a provider on a caller's behalf, and what it did to the bill.

use std::{borrow::Cow, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::{Bytes, BytesMut};
use reqwest::{
    Method, StatusCode,
    header::{CONTENT_TYPE, HeaderMap},
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    documents,
    endpoint::{Endpoint, Format},
    request::CallerRequest,
};
use crate::{
    accounting::{Bill, Extent, Reported},
    bundle::{LOWERED_BY_HEADER, MAX_TOKENS_HEADER, REFUSAL_HEADER},
    http::{self, Frames, Framing, Weigh},
    memory::SMALL_BYTES,
    model::{
        Decoder, Failure, Model, Origin, Reply, Stop,
        attempt::{ERROR_BYTES_MAX, tag},
        hang_up::{self, Generation},
        surrogates::Surrogates,
    },
};

/// A batch of embeddings may come near it.
const DOCUMENT_BYTES_MAX: usize = 64 << 20;
/// The last event of Responses repeats the instructions, the tools and all the output beside the usage.
const FRAME_BYTES_MAX: usize = 16 << 20;
/// Only its usage is parsed.
const SKIMMED: Weigh = Weigh {
    from_bytes: SMALL_BYTES,
    weight: |_| 0,
};
/// Others could choose another account, tier or model.
const REQUEST_HEADERS: [&str; 2] = ["anthropic-version", "anthropic-beta"];
/// Others tell of the platform's account.
const REPLY_HEADERS: [&str; 11] = [
    "content-type",
    "retry-after",
    "retry-after-ms",
    "x-should-retry",
    "request-id",
    "x-request-id",
    "x-amzn-requestid",
    "x-amzn-errortype",
    "x-amzn-bedrock-input-token-count",
    "x-amzn-bedrock-output-token-count",
    "x-litellm-call-id",
];

pub struct Head {
    pub status: StatusCode,
    pub headers: HeaderMap,
}

pub enum Answer {
    /// Its body has lost the platform's credentials.
    Refusal(Head, Bytes, Failure),
    Document(Head, Bytes),
    /// `Exchange::next` gives the body.
    Stream(Head),
}

pub struct Exchange {
    model: Arc<Model>,
    endpoint: Endpoint,
    streams: bool,
    hides_usage: bool,
    /// Whether the decoder sees all that the model writes.
    is_in_sight: bool,
    generation: Generation,
    reply: Reply,
    stream: Option<(Frames, Box<dyn Decoder>)>,
    surrogates: Surrogates,
    /// Of a document.
    reported: Reported,
}

impl Exchange {
    pub fn new(model: &Arc<Model>, request: &CallerRequest) -> Self {
        let endpoint = request.endpoint().clone();
        Self {
            model: model.clone(),
            streams: request.streams(),
            hides_usage: request.has_unasked_usage(),
            is_in_sight: request.choices() == 1 && !endpoint.url.contains("/api/generate"),
            endpoint,
            generation: Generation::NotBegun,
            reply: Reply::default(),
            stream: None,
            surrogates: Surrogates::default(),
            reported: Reported::default(),
        }
    }

    /// `headers` are the caller's. If this future is dropped, `bill` still tells the truth.
    pub async fn send(
        &mut self,
        body: Vec<u8>,
        headers: &HeaderMap,
        origin: Origin<'_>,
    ) -> Result<Answer, Failure> {
        let model = self.model.clone();
        let answer = self.try_send(body, headers, origin).await;
        answer.map_err(|failure| failure.fit_to_show(&model.credentials))
    }

    /// Adds the whole events that have arrived to `passed`. False is the stream's orderly end. Safe to cancel.
    pub async fn next(&mut self, passed: &mut BytesMut) -> Result<bool, Failure> {
        let Some((frames, _)) = &mut self.stream else {
            return Ok(false);
        };
        let arrived = frames.next().await.map_err(|error| {
            self.model.pool.close_idle_connections();
            Failure::from(error).fit_to_show(&self.model.credentials)
        })?;
        let Some(arrived) = arrived else {
            self.generation.stop();
            return Ok(false);
        };

        for frame in &arrived {
            passed.extend_from_slice(&self.read(frame));
        }
        self.reply.forget_content();
        Ok(true)
    }

    /// Whether the model has stopped writing, so that the stream is about to end.
    pub fn has_stopped(&self) -> bool {
        self.reply.closed || (self.is_in_sight && self.reply.stop.is_some())
    }

    /// Why the model stopped, once the reply has been read. A stream that does not say may be cut.
    pub fn stop(&self) -> Stop {
        let unsaid = || {
            if self.stream.is_some() {
                Stop::Other("none".into())
            } else {
                Stop::Finished
            }
        };
        self.reply.stop.clone().unwrap_or_else(unsaid)
    }

    /// `most` is what was reserved.
    pub fn bill(&self, most: Extent) -> Bill {
        let reported = match &self.stream {
            Some((_, decoder)) => decoder.usage(),
            None => self.reported.clone(),
        };
        let generation = match self.generation {
            Generation::Begun(_) | Generation::Stopped(_) if !self.is_in_sight => Generation::Unseen,
            known => known,
        };
        hang_up::bill(&self.model, generation, &self.reply, reported, most)
    }

    async fn try_send(
        &mut self,
        body: Vec<u8>,
        headers: &HeaderMap,
        origin: Origin<'_>,
    ) -> Result<Answer, Failure> {
        let model = self.model.clone();
        let url = self
            .endpoint
            .url
            .parse()
            .map_err(|_| Failure::permanent("the model's baseUrl is not valid"))?;
        let mut post = reqwest::Request::new(Method::POST, url);
        *post.body_mut() = Some(body.into());
        *post.headers_mut() = callers_headers(headers);
        if model.spec.tag_requests {
            tag(&mut post, origin);
        }
        let client = model.authorise(&mut post).await?;
        self.generation = Generation::begin();
        // A reply that is not streamed comes only when all of it is written.
        let patience = if self.streams {
            model.spec.idle_timeout
        } else {
            model.spec.timeout
        };
        let response = self
            .generation
            .await_response(&model, client.execute(post), patience)
            .await?;

        let status = response.status();
        let mut head = Head {
            status,
            headers: listed(response.headers(), &REPLY_HEADERS),
        };
        if model.spec.shared_model().is_some() {
            head.headers.extend(listed(
                response.headers(),
                &[REFUSAL_HEADER, LOWERED_BY_HEADER, MAX_TOKENS_HEADER],
            ));
        }
        if !status.is_success() {
            let begun = self.generation.refuse(status);
            let body =
                String::from_utf8_lossy(&http::body_start(response, ERROR_BYTES_MAX).await).into_owned();
            let failure = Failure::refused(status, &head.headers, &body);
            self.generation.reconsider(begun, &failure);
            return Ok(Answer::Refusal(
                head,
                model.credentials.redact_error(body).into(),
                failure.fit_to_show(&model.credentials),
            ));
        }
        let media_type = head
            .headers
            .get(CONTENT_TYPE)
            .map_or(&[][..], |value| value.as_bytes());
        if self.streams
            && (self.endpoint.framing == Framing::Lines || !media_type.starts_with(b"application/json"))
        {
            let decoder = self.endpoint.adapter().decoder(response.headers());
            let frames = Frames::new(
                response,
                self.endpoint.framing,
                model.spec.idle_timeout.0,
                FRAME_BYTES_MAX,
            );
            self.stream = Some((frames, decoder));
            return Ok(Answer::Stream(head));
        }
        self.generation = Generation::Unseen;
        let mut document = http::whole_body(response, DOCUMENT_BYTES_MAX, SKIMMED).await?;
        self.reported = documents::usage(&self.endpoint, &head.headers, &document, &mut self.reply);
        if self.reported.tokens.total_tokens == 0 && document.len() <= ERROR_BYTES_MAX {
            // Some servers send their errors with status 200.
            document = model
                .credentials
                .redact(String::from_utf8_lossy(&document).into())
                .into();
        }
        Ok(Answer::Document(head, document.into()))
    }

    /// Notes an event, and gives what the caller gets of it. One that cannot be understood is the caller's to judge.
    fn read<'a>(&mut self, frame: &'a [u8]) -> Cow<'a, [u8]> {
        let framing = self.endpoint.framing;
        let (Some((_, decoder)), Some(mut data)) = (&mut self.stream, framing.data_of(frame)) else {
            return frame.into();
        };
        if framing == Framing::Aws && self.endpoint.format == Format::Messages {
            data = unwrap_chunk(&data).into();
        }
        let had_stopped = self.reply.stop.is_some();
        match decoder.event(&self.surrogates.mend(&data), &mut self.reply) {
            Err(failure) if failure.is_from_provider => {
                self.generation.fail(
                    &failure,
                    self.reply.bytes == 0 && decoder.usage().tokens.total_tokens == 0,
                );
                if framing != Framing::Aws {
                    let text = String::from_utf8_lossy(frame).into_owned();
                    return self.model.credentials.redact_error(text).into_bytes().into();
                }
            }
            Err(_) => self.reply.bytes += data.len(),
            Ok(()) if self.hides_usage && had_stopped && is_only_usage(&data) => return Cow::default(),
            Ok(()) => {}
        }
        frame.into()
    }
}

pub(super) fn callers_headers(headers: &HeaderMap) -> HeaderMap {
    listed(headers, &REQUEST_HEADERS)
}

fn listed(headers: &HeaderMap, names: &[&str]) -> HeaderMap {
    let kept = headers.iter().filter(|(name, _)| names.contains(&name.as_str()));
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// A client that did not ask for it would fail on its lack of a choice.
fn is_only_usage(data: &str) -> bool {
    #[derive(Deserialize)]
    struct Chunk {
        choices: Option<Vec<IgnoredAny>>,
        usage: Option<IgnoredAny>,
    }
    serde_json::from_str(data)
        .is_ok_and(|Chunk { choices, usage }| usage.is_some() && choices.is_none_or(|all| all.is_empty()))
}

/// Bedrock wraps each of Claude's own events. Any other event is an exception.
fn unwrap_chunk(data: &str) -> String {
    let event: Value = serde_json::from_str(data).unwrap_or_default();
    match event["chunk"]["bytes"]
        .as_str()
        .and_then(|bytes| BASE64_STANDARD.decode(bytes).ok())
    {
        Some(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        None => serde_json::json!({"error": event}).to_string(),
    }
}
