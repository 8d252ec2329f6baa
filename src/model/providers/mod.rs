//! A file for each wire format. None of them sends anything, or knows of budgets.

pub(super) mod anthropic;
pub(super) mod bedrock;
pub(super) mod claude;
pub(super) mod gemini;
pub(super) mod ollama;
pub(super) mod openai;
pub(super) mod openai_chat;
mod openai_chat_stream;
pub(super) mod openai_responses;
#[cfg(test)]
mod tests;

use super::{Adapter, Dialect};
use crate::api::{ModelConfigSpec, Provider};

pub(super) fn adapter_for(spec: &ModelConfigSpec, dialect: Dialect) -> &'static dyn Adapter {
    match spec.provider {
        Provider::OpenAI | Provider::AzureOpenAI if dialect.uses_responses(spec) => {
            &openai_responses::OpenAiResponses
        }
        Provider::OpenAI | Provider::AzureOpenAI => &openai_chat::OpenAiChat,
        Provider::Anthropic => &anthropic::Anthropic,
        Provider::VertexAI if spec.is_claude() => &anthropic::Anthropic,
        Provider::Gemini | Provider::VertexAI => &gemini::Gemini,
        Provider::Bedrock => &bedrock::Bedrock,
        Provider::Ollama => &ollama::Ollama,
    }
}
