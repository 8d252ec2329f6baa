//! How each provider's API words a reply that is not streamed.

use serde_json::json;

use super::provider::{Api, Api::*, Reply};

impl Reply {
    /// "Hello, world." and a call of `weather`, for 100 tokens in and 10 out.
    pub fn whole(api: Api) -> Self {
        let (text, arguments) = ("Hello, world.", json!({"city": "Oslo"}));
        let document = match api {
            OpenAI | Azure => {
                let call = json!({"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments.to_string()}});
                let choice = json!({"index": 0, "finish_reason": "tool_calls", "message": {"role": "assistant", "content": text, "tool_calls": [call]}});
                json!({"id": "chatcmpl-1", "model": "served", "choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}})
            }
            Responses => {
                let message = json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]});
                let call = json!({"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": arguments.to_string()});
                json!({"model": "served", "status": "completed", "output": [message, call], "usage": {"input_tokens": 100, "output_tokens": 10}})
            }
            Anthropic | VertexClaude => {
                let content = json!([{"type": "text", "text": text}, {"type": "tool_use", "id": "call_1", "name": "weather", "input": arguments}]);
                json!({"model": "served", "role": "assistant", "content": content, "stop_reason": "tool_use", "usage": {"input_tokens": 100, "output_tokens": 10}})
            }
            Gemini | VertexGemini => {
                let parts = json!([{"text": text}, {"functionCall": {"name": "weather", "args": arguments}}]);
                let usage =
                    json!({"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110});
                json!({"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}], "modelVersion": "served", "usageMetadata": usage})
            }
            Bedrock => {
                let content = json!([{"text": text}, {"toolUse": {"toolUseId": "call_1", "name": "weather", "input": arguments}}]);
                let usage = json!({"inputTokens": 100, "outputTokens": 10, "totalTokens": 110});
                json!({"output": {"message": {"role": "assistant", "content": content}}, "stopReason": "tool_use", "usage": usage})
            }
            Ollama => {
                let message = json!({"role": "assistant", "content": text, "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]});
                json!({"model": "served", "message": message, "done": true, "prompt_eval_count": 100, "eval_count": 10})
            }
        };
        Self::Document(document, 110)
    }

    /// One vector, for 2 tokens. `None` if the API has no embeddings of its own.
    pub fn embedding(api: Api) -> Option<Self> {
        let vector = [0.25, -0.5];
        let document = match api {
            OpenAI | Azure => {
                json!({"model": "served", "data": [{"index": 0, "embedding": vector}], "usage": {"prompt_tokens": 2, "total_tokens": 2}})
            }
            Gemini => json!({"embeddings": [{"values": vector}], "usageMetadata": {"promptTokenCount": 2}}),
            VertexGemini => {
                json!({"predictions": [{"embeddings": {"values": vector, "statistics": {"token_count": 2}}}]})
            }
            Bedrock => json!({"embedding": vector, "inputTextTokenCount": 2}),
            Ollama => json!({"model": "served", "embeddings": [vector], "prompt_eval_count": 2}),
            Responses | Anthropic | VertexClaude => return None,
        };
        Some(Self::Document(document, 2))
    }
}
