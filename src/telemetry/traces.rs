//! Spans, sent as OTLP JSON over HTTP, and W3C's `traceparent`.

use std::{fmt, str::FromStr, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use crate::{
    bundle::{Bundle, Tracing},
    http::{self, Trust},
};

/// Spans past this many are dropped, so a slow collector holds nothing up.
const QUEUE_MAX: usize = 4096;
const BATCH_INTERVAL: Duration = Duration::from_millis(200);
const EXPORT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SpanContext {
    trace: u128,
    span: u64,
    pub is_sampled: bool,
}

impl SpanContext {
    pub fn root(sample_ratio: f64) -> Self {
        Self {
            trace: fastrand::u128(1..),
            span: fastrand::u64(1..),
            is_sampled: fastrand::f64() < sample_ratio,
        }
    }

    pub fn child(self) -> Self {
        Self { span: fastrand::u64(1..), ..self }
    }
}

impl FromStr for SpanContext {
    type Err = ();

    fn from_str(header: &str) -> Result<Self, ()> {
        let mut fields = header.split('-');
        let mut hex = |digits| {
            let field = fields
                .next()
                .filter(|it| it.len() == digits && it.bytes().all(|byte| byte.is_ascii_hexdigit()));
            u128::from_str_radix(field.ok_or(())?, 16).map_err(drop)
        };
        let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)?);
        (version != 0xff && trace != 0 && span != 0)
            .then_some(Self { trace, span, is_sampled: flags & 1 == 1 })
            .ok_or(())
    }
}

impl fmt::Display for SpanContext {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "00-{:032x}-{:016x}-{:02x}", self.trace, self.span, u8::from(self.is_sampled))
    }
}

/// With OTLP's numbers.
#[derive(Clone, Copy)]
pub enum Kind {
    Internal = 1,
    Server = 2,
    Client = 3,
}

pub struct Span {
    pub name: String,
    pub kind: Kind,
    pub context: SpanContext,
    pub parent: Option<SpanContext>,
    pub started: Timestamp,
    /// An object. Nulls are left out, and `error.type` marks the span as failed.
    pub attributes: Value,
}

enum Item {
    Span(Value),
    Flush(oneshot::Sender<()>),
}

pub struct Exporter {
    pub settings: Tracing,
    queue: mpsc::Sender<Item>,
}

impl Exporter {
    pub fn start(bundle: &Bundle, settings: &Tracing) -> anyhow::Result<Self> {
        let url = format!("{}/v1/traces", settings.endpoint.trim_end_matches('/'));
        let client = http::client(&url, Trust::for_url(&url, None), Default::default())?;
        let resource = json!({"service.name": bundle.name, "service.namespace": bundle.namespace, "k8s.namespace.name": bundle.namespace});
        let (queue, items) = mpsc::channel(QUEUE_MAX);
        tokio::spawn(export(client, url, attributes(&resource), items));
        Ok(Self { settings: settings.clone(), queue })
    }

    /// The span ends now.
    pub fn record(&self, Span { name, kind, context, parent, started, attributes: fields }: Span) {
        let span = json!({
            "traceId": format!("{:032x}", context.trace),
            "spanId": format!("{:016x}", context.span),
            "parentSpanId": parent.map(|parent| format!("{:016x}", parent.span)).unwrap_or_default(),
            "name": name,
            "kind": kind as u8,
            "startTimeUnixNano": started.as_nanosecond().to_string(),
            "endTimeUnixNano": Timestamp::now().as_nanosecond().to_string(),
            "status": {"code": if fields["error.type"].is_null() { 0 } else { 2 }},
            "attributes": attributes(&fields),
        });
        let _ = self.queue.try_send(Item::Span(span));
    }

    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let _ = self.queue.send(Item::Flush(done)).await;
        let _ = flushed.await;
    }
}

fn attributes(fields: &Value) -> Value {
    let attribute = |(key, value): (&String, &Value)| {
        let value = match value {
            Value::String(text) => json!({"stringValue": text}),
            Value::Number(number) if number.is_f64() => json!({"doubleValue": number}),
            Value::Number(number) => json!({"intValue": number.to_string()}),
            _ => return None,
        };
        Some(json!({"key": key, "value": value}))
    };
    fields.as_object().into_iter().flatten().filter_map(attribute).collect()
}

async fn export(client: reqwest::Client, url: String, resource: Value, mut items: mpsc::Receiver<Item>) {
    let (mut batch, mut is_failing) = (Vec::new(), false);
    while items.recv_many(&mut batch, QUEUE_MAX / 4).await > 0 {
        let (mut spans, mut waiting) = (Vec::new(), Vec::new());
        for item in batch.drain(..) {
            match item {
                Item::Span(span) => spans.push(span),
                Item::Flush(done) => waiting.push(done),
            }
        }
        if !spans.is_empty() {
            let scope = json!({"name": "cardinal", "version": env!("CARGO_PKG_VERSION")});
            let body = json!({"resourceSpans": [{"resource": {"attributes": resource}, "scopeSpans": [{"scope": scope, "spans": spans}]}]});
            let sent = client.post(&url).timeout(EXPORT_TIMEOUT).json(&body).send().await;
            let failure =
                sent.and_then(reqwest::Response::error_for_status).err().map(reqwest::Error::without_url);
            if let Some(error) = failure.as_ref().filter(|_| !is_failing) {
                tracing::warn!(error = http::root_cause(error), "cannot export traces");
            }
            is_failing = failure.is_some();
        }
        drop(waiting);
        if items.is_empty() {
            tokio::time::sleep(BATCH_INTERVAL).await;
        }
    }
}
