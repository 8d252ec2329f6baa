//! A shared model's proxy, as its callers meet it.

mod agents;
mod callers;
mod caps;
mod sdks;

use serde_json::Value;

use crate::support::{client::Client, shared_model::post};

const CHAT: &str = "/v1/chat/completions";

/// The status and the body.
async fn ask(caller: &Client, request: Value) -> (u16, String) {
    let response = post(caller, CHAT, &request).send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}
