//! How large an input is before it is sent: by the provider's own count, or by what earlier calls have shown.

use std::{
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use reqwest::{Method, StatusCode, header::HeaderMap};
use serde_json::Value;

use super::{Model, Request, prompt::Prompt, usage_fields::count};
use crate::{api::ModelConfigSpec, conversation::FileTokens, http};

const COUNT_TIMEOUT: Duration = Duration::from_secs(30);
const REPLY_BYTES_MAX: usize = 16 << 10;
/// For a model whose `contextWindow` is not set.
const WINDOW_TOKENS_MAX: u64 = 1 << 20;

/// The size of the part of every call's input that is not the conversation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prefix {
    pub estimated_tokens: u64,
    pub tokens_max: u64,
}

#[derive(Default)]
pub struct Counter {
    /// The smallest input that the provider has reported with this prefix.
    smallest: Mutex<Option<(Prefix, u64)>>,
    has_no_endpoint: AtomicBool,
}

impl Counter {
    /// A prefix is no larger than a whole input that began with it.
    pub fn prefix_tokens_max(&self, prefix: Prefix) -> u64 {
        let smallest = *self.smallest.lock().unwrap_or_else(PoisonError::into_inner);
        smallest
            .filter(|(known, _)| *known == prefix)
            .map_or(prefix.tokens_max, |(_, tokens)| tokens)
    }

    pub fn note_input(&self, prefix: Prefix, input_tokens: u64) {
        let tokens = self.prefix_tokens_max(prefix).min(input_tokens);
        *self.smallest.lock().unwrap_or_else(PoisonError::into_inner) = Some((prefix, tokens));
    }

    pub fn may_ask(&self) -> bool {
        !self.has_no_endpoint.load(Relaxed)
    }
}

/// The provider's count with a margin, as some call theirs an estimate. `None` if it gives none. Counting is free.
pub async fn count_input(model: &Model, request: &Request<'_>) -> Option<u64> {
    let Model { spec, counter, .. } = model;
    let adapter = model.adapter(request.dialect);
    let Some((url, body)) = adapter.counting(&Prompt::new(adapter, spec, request)) else {
        counter.has_no_endpoint.store(true, Relaxed);
        return None;
    };
    let json = serde_json::to_vec(&body).ok()?;
    drop(body);
    ask_for_count(model, &url, HeaderMap::new(), json).await
}

pub(super) async fn ask_for_count(
    model: &Model,
    url: &str,
    headers: HeaderMap,
    body: Vec<u8>,
) -> Option<u64> {
    let counter = &model.counter;
    let mut request = reqwest::Request::new(Method::POST, url.parse().ok()?);
    *request.headers_mut() = headers;
    *request.body_mut() = Some(body.into());
    *request.timeout_mut() = Some(COUNT_TIMEOUT);
    let response = model
        .authorise(&mut request)
        .await
        .ok()?
        .execute(request)
        .await
        .ok()?;
    if matches!(
        response.status(),
        StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED
    ) {
        counter.has_no_endpoint.store(true, Relaxed);
    }
    let body = http::body_start(response.error_for_status().ok()?, REPLY_BYTES_MAX).await;
    // vLLM lists every token after their number, so only the start of the reply is read.
    let text = String::from_utf8_lossy(&body);
    let head = text
        .split_once(",\"tokens\":")
        .map(|(head, _)| format!("{head}}}"));
    let reply: Value = serde_json::from_str(head.as_deref().unwrap_or(&text)).ok()?;
    let tokens = ["input_tokens", "inputTokens", "totalTokens", "count"]
        .iter()
        .find_map(|name| count(&reply[name]))?;
    (tokens > 0).then_some(tokens + tokens / 50 + 32)
}

/// The named fields of a request's body.
pub(super) fn fields_of(body: &[u8], names: &[&str]) -> Option<Value> {
    let mut body: Value = serde_json::from_slice(body).ok()?;
    body.as_object_mut()?.retain(|name, _| names.contains(&&**name));
    Some(body)
}

/// The highest figures in the vendors' documents. An unknown model gets those of OpenAI's largest images.
pub fn file_tokens(spec: &ModelConfigSpec) -> FileTokens {
    let window = spec.context_window.map_or(WINDOW_TOKENS_MAX, |window| window.0);
    if spec.model.contains("4o-mini") {
        return FileTokens {
            image: 50_000,
            goes_by_pixels: false,
            page: 50_000,
            window,
        };
    }
    let image = if spec.is_claude() || spec.model.contains("gemini") {
        5000
    } else {
        36_000
    };
    FileTokens {
        image,
        goes_by_pixels: true,
        page: 5000,
        window,
    }
}
