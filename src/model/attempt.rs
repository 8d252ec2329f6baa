//! One HTTP exchange with a provider, and what it did to the bill.

use std::time::Duration;

use reqwest::header::CONTENT_TYPE;
use tokio::time::timeout;

use super::{Decoder, Failure, Model, RawCall, Reply, Retry, Stop};
use crate::{
    accounting::Bill,
    http::{self, Events},
};

const EVENT_BYTES_MAX: usize = 4 << 20;
const ANSWER_BYTES_MAX: usize = 16 << 20;
const ERROR_BYTES_MAX: usize = 64 << 10;
const MODEL_NAME_BYTES_MAX: usize = 256;

/// How an attempt ended.
pub type Response = Result<Stop, Failure>;

pub struct Attempt<'a> {
    model: &'a Model,
    body: Vec<u8>,
    decoder: Box<dyn Decoder>,
    reply: Reply,
    events: Option<Events>,
    may_be_billed: bool,
}

impl<'a> Attempt<'a> {
    pub(super) fn new(model: &'a Model, body: Vec<u8>) -> Self {
        let decoder = model.adapter.decoder();
        Self { model, body, decoder, reply: Reply::default(), events: None, may_be_billed: false }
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
        judge(outcome, self.reply.stop.clone())
            .map_err(|failure| failure.fit_to_show(&self.model.credentials))
    }

    /// After `run` was dropped: if the model had already stopped, its usage is about to arrive.
    pub async fn await_usage(&mut self, patience: Duration) {
        if self.reply.stop.is_some() {
            let _ = timeout(patience, self.read(|_| {})).await;
        }
    }

    pub fn finish(self) -> (Bill, Vec<RawCall>) {
        let mut reported = self.decoder.usage();
        reported.model = self.reply.model.filter(|name| name.len() <= MODEL_NAME_BYTES_MAX);
        let bill = if self.may_be_billed { Bill::Due(reported) } else { Bill::Free };
        (bill, self.reply.calls.into_iter().map(|(_, call)| call).collect())
    }

    async fn send(&mut self) -> Result<(), Failure> {
        let Model { client, url, spec, adapter, .. } = self.model;
        let request = client.post(url.clone()).body(std::mem::take(&mut self.body));
        self.may_be_billed = true;
        let response = match timeout(spec.idle_timeout.0, request.send()).await {
            Ok(Ok(response)) => response,
            Ok(Err(error)) => {
                self.may_be_billed = !error.is_connect();
                let host = url.authority();
                return Err(Failure::passing(format!("no answer from {host}: {}", http::root_cause(&error))));
            }
            Err(_) => {
                return Err(Failure::passing(format!("the provider said nothing for {}", spec.idle_timeout)));
            }
        };

        let status = response.status();
        if !status.is_success() {
            // A gateway that gave up waiting does not know what the model behind it did.
            self.may_be_billed = matches!(status.as_u16(), 504 | 524);
            let headers = response.headers().clone();
            let body = timeout(spec.idle_timeout.0, http::body_start(response, ERROR_BYTES_MAX)).await;
            let body = String::from_utf8_lossy(&body.unwrap_or_default()).into_owned();
            let mut failure = Failure::refused(status, &headers, &body);
            if status == reqwest::StatusCode::NOT_FOUND {
                failure.message.insert_str(
                    0,
                    &format!("check the ModelConfig's model and baseUrl: at {}, ", url.path()),
                );
            }
            if status.is_client_error() && adapter.learn(&body) {
                failure.retry = Retry::Reworded;
            }
            return Err(failure);
        }
        let media_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        if let Some(wrong) = media_type.filter(|name| name.contains("json") || name.contains("html")) {
            return Err(Failure::lasting(format!(
                "the provider answered with {wrong}, not a stream; check baseUrl"
            )));
        }
        self.events = Some(Events::new(response, spec.idle_timeout.0, EVENT_BYTES_MAX));
        Ok(())
    }

    async fn read(&mut self, mut on_text: impl FnMut(&str)) -> Result<(), Failure> {
        let Some(events) = &mut self.events else { return Ok(()) };
        while !self.reply.closed {
            let Some(data) = events.next().await? else {
                return if self.decoder.may_end() {
                    Ok(())
                } else {
                    Err(Failure::passing("the provider's stream ended before the answer did"))
                };
            };
            let decoded = self.decoder.event(&data, &mut self.reply);
            if self.reply.bytes > ANSWER_BYTES_MAX {
                return Err(Failure::lasting(format!("the answer is longer than {ANSWER_BYTES_MAX} bytes")));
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

/// An answer is whole only if the model said so and the stream closed. A model's own word that it
/// is not whole stands even if the stream broke afterwards.
fn judge(outcome: Result<(), Failure>, stop: Option<Stop>) -> Response {
    match (outcome, stop) {
        (_, Some(stop @ (Stop::OutputLimit | Stop::ContextWindow | Stop::Refused)))
        | (Ok(()), Some(stop)) => Ok(stop),
        (Err(failure), _) => Err(failure),
        (Ok(()), None) => Err(Failure::passing("the provider's stream ended without a finish reason")),
    }
}
