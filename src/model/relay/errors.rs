//! An error in the provider's own shape, so that its SDK shows the reason.

use reqwest::{
    StatusCode,
    header::{CONTENT_TYPE, HeaderMap, HeaderValue},
};
use serde_json::json;

use super::exchange::Head;
use crate::api::{ModelConfigSpec, Provider};

pub fn error_reply(spec: &ModelConfigSpec, status: StatusCode, message: &str) -> (Head, String) {
    let [openai, anthropic, google, aws] = match status.as_u16() {
        401 => [
            "invalid_api_key",
            "authentication_error",
            "UNAUTHENTICATED",
            "UnrecognizedClientException",
        ],
        402 => [
            "insufficient_quota",
            "billing_error",
            "RESOURCE_EXHAUSTED",
            "ServiceQuotaExceededException",
        ],
        403 => [
            "permission_denied",
            "permission_error",
            "PERMISSION_DENIED",
            "AccessDeniedException",
        ],
        404 => [
            "unknown_url",
            "not_found_error",
            "NOT_FOUND",
            "ResourceNotFoundException",
        ],
        413 => [
            "request_too_large",
            "request_too_large",
            "INVALID_ARGUMENT",
            "ValidationException",
        ],
        429 => [
            "rate_limit_exceeded",
            "rate_limit_error",
            "RESOURCE_EXHAUSTED",
            "ThrottlingException",
        ],
        500.. => [
            "server_error",
            "api_error",
            "UNAVAILABLE",
            "ServiceUnavailableException",
        ],
        _ => [
            "invalid_request_error",
            "invalid_request_error",
            "INVALID_ARGUMENT",
            "ValidationException",
        ],
    };
    let mut headers = HeaderMap::new();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    let body = match spec.provider {
        Provider::OpenAI | Provider::AzureOpenAI => {
            json!({"error": {"message": message, "type": openai, "param": null, "code": openai}})
        }
        Provider::Anthropic | Provider::VertexAI if spec.is_claude() => {
            json!({"type": "error", "error": {"type": anthropic, "message": message}})
        }
        Provider::Bedrock => {
            headers.insert("x-amzn-errortype", HeaderValue::from_static(aws));
            json!({"message": message})
        }
        Provider::Ollama => json!({"error": message}),
        _ => json!({"error": {"code": status.as_u16(), "message": message, "status": google}}),
    };
    (Head { status, headers }, body.to_string())
}
