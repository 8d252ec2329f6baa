//! How each provider's API words the steps of a scripted reply.

use aws_smithy_eventstream::frame::write_message_to;
use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
use serde_json::{Value, json};

use super::provider::Step;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    OpenAI,
    Responses,
    Azure,
    Anthropic,
    Gemini,
    VertexGemini,
    VertexClaude,
    Bedrock,
    Ollama,
}
use Api::*;

/// The two whose requests the scripted provider checks itself.
pub const APIS: [Api; 2] = [OpenAI, Anthropic];
pub const EVERY_API: [Api; 9] = [
    OpenAI,
    Responses,
    Azure,
    Anthropic,
    Gemini,
    VertexGemini,
    VertexClaude,
    Bedrock,
    Ollama,
];

impl Api {
    /// The clouds get a key, or they would look for an identity on this machine.
    pub fn spec(self, url: &str) -> Value {
        let (key, vertex) = (
            json!({"name": "key", "key": "value"}),
            json!({"project": "p", "location": "global"}),
        );
        let mut spec = match self {
            OpenAI => json!({"provider": "OpenAI", "baseUrl": format!("{url}/v1")}),
            Responses => {
                json!({"provider": "OpenAI", "apiFormat": "Responses", "baseUrl": format!("{url}/v1")})
            }
            Azure => json!({"provider": "AzureOpenAI", "apiKeySecretRef": key}),
            Anthropic | Gemini | Ollama => json!({"provider": format!("{self:?}")}),
            VertexGemini => json!({"provider": "VertexAI", "vertexAI": vertex, "apiKeySecretRef": key}),
            VertexClaude => {
                json!({"provider": "VertexAI", "model": "claude-x@1", "vertexAI": vertex, "apiKeySecretRef": key})
            }
            Bedrock => {
                let bedrock = json!({"region": "us-east-1", "accessKeyIdSecretRef": key, "secretAccessKeySecretRef": key});
                json!({"provider": "Bedrock", "model": "us.anthropic.claude-x-v1:0", "bedrock": bedrock})
            }
        };
        for (field, default) in [("model", "configured"), ("baseUrl", url)] {
            spec.as_object_mut()
                .unwrap()
                .entry(field)
                .or_insert(default.into());
        }
        spec
    }

    /// The wire format that is served at a path.
    pub fn serving(path: &str) -> Option<Self> {
        let endings = [
            ("/chat/completions", OpenAI),
            ("/responses", Responses),
            ("/v1/messages", Anthropic),
            (":streamRawPredict", Anthropic),
            (":streamGenerateContent", Gemini),
            ("/converse-stream", Bedrock),
            ("/api/chat", Ollama),
            ("/embeddings", OpenAI),
            (":rawPredict", Anthropic),
            (":generateContent", Gemini),
            (":batchEmbedContents", Gemini),
            (":predict", Gemini),
            ("/converse", Bedrock),
            ("/invoke", Bedrock),
            ("/api/embed", Ollama),
        ];
        endings
            .into_iter()
            .find(|(ending, _)| path.ends_with(ending))
            .map(|(_, api)| api)
    }

    pub fn media_type(self) -> &'static str {
        match self {
            Bedrock => "application/vnd.amazon.eventstream",
            Ollama => "application/x-ndjson",
            _ => "text/event-stream",
        }
    }
}

/// Input and output tokens, if the reply reports them.
type Usage = Option<(u64, u64)>;

#[derive(Clone, Copy)]
pub struct Speaker(Api, Usage);

impl Speaker {
    pub fn new(api: Api, usage: Usage) -> Self {
        Self(api, usage)
    }

    pub fn opening(self) -> Vec<u8> {
        let usage = self
            .1
            .map(|(input, _)| json!({"input_tokens": input, "output_tokens": 1}));
        self.frame(match self.0 {
            OpenAI => vec![chunk(json!({"role": "assistant", "content": ""}), None)],
            Responses => vec![json!({"type": "response.created", "response": {"model": "served"}})],
            Anthropic => vec![
                json!({"type": "message_start", "message": {"id": "msg_1", "role": "assistant", "model": "served", "content": [], "usage": usage}}),
                json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
            ],
            Bedrock => vec![json!({"messageStart": {"role": "assistant"}})],
            _ => vec![],
        })
    }

    pub fn say(self, step: Step) -> Vec<u8> {
        self.frame(match (step, self.0) {
            (Step::Close, OpenAI) => return b"data: [DONE]\n\n".into(),
            (Step::Event(event), _) => vec![event],
            (step, OpenAI) => chat(step, self.1),
            (step, Responses) => responses(step, self.1),
            (step, Anthropic) => messages(step, self.1),
            (step, Gemini) => gemini(step, self.1),
            (step, Bedrock) => converse(step, self.1),
            (step, _) => ollama(step, self.1),
        })
    }

    fn frame(self, events: Vec<Value>) -> Vec<u8> {
        let mut bytes = Vec::new();
        for event in events {
            match self.0 {
                Ollama => bytes.extend(format!("{event}\n").bytes()),
                Bedrock => {
                    let (kind, payload) = event.as_object().unwrap().iter().next().unwrap();
                    let class = if kind.ends_with("Exception") {
                        "exception"
                    } else {
                        "event"
                    };
                    let header = |name: String, value: &str| {
                        Header::new(name, HeaderValue::String(value.to_owned().into()))
                    };
                    let message = Message::new(payload.to_string())
                        .add_header(header(":message-type".into(), class))
                        .add_header(header(format!(":{class}-type"), kind));
                    write_message_to(&message, &mut bytes).unwrap();
                }
                _ => {
                    let name = event["type"]
                        .as_str()
                        .map(|name| format!("event: {name}\n"))
                        .unwrap_or_default();
                    bytes.extend(format!("{name}data: {event}\n\n").bytes());
                }
            }
        }
        bytes
    }
}

/// Arguments come in two pieces. Like some real servers, every reply uses the same call ids.
fn halves(arguments: &str) -> [&str; 2] {
    arguments
        .split_at(arguments.floor_char_boundary(arguments.len() / 2))
        .into()
}

/// An API's own words for `stop`, `tool_calls`, `length` and `content_filter`.
fn reword(reason: &'static str, words: [&'static str; 4]) -> &'static str {
    let known = ["stop", "tool_calls", "length", "content_filter"]
        .iter()
        .position(|word| *word == reason);
    known.map_or(reason, |index| words[index])
}

fn chunk(delta: Value, finish_reason: Option<&str>) -> Value {
    let choice = json!({"index": 0, "delta": delta, "finish_reason": finish_reason});
    json!({"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "served", "choices": [choice]})
}

fn chat(step: Step, usage: Usage) -> Vec<Value> {
    match step {
        Step::Text(text) => vec![chunk(json!({"content": text}), None)],
        Step::Think(signature) => {
            vec![chunk(
                json!({"reasoning_details": [{"type": "reasoning.encrypted", "index": 0, "data": signature}]}),
                None,
            )]
        }
        Step::Call(index, name, arguments) => {
            let start = json!({"index": index, "id": format!("call_{index}"), "type": "function", "function": {"name": name, "arguments": ""}});
            let rest =
                halves(&arguments).map(|piece| json!({"index": index, "function": {"arguments": piece}}));
            [start]
                .into_iter()
                .chain(rest)
                .map(|call| chunk(json!({"tool_calls": [call]}), None))
                .collect()
        }
        Step::Stop(reason) => {
            let counts = |(input, output)| json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output});
            let usage = usage.map(|usage| json!({"model": "served", "choices": [], "usage": counts(usage)}));
            [chunk(json!({}), Some(reason))]
                .into_iter()
                .chain(usage)
                .collect()
        }
        _ => vec![json!({"error": {"type": "server_error", "message": "Overloaded"}})],
    }
}

fn responses(step: Step, usage: Usage) -> Vec<Value> {
    let item = |stage: &str, index: usize, item: Value| json!({"type": format!("response.output_item.{stage}"), "output_index": index, "item": item});
    match step {
        Step::Text(text) => vec![
            json!({"type": "response.output_text.delta", "item_id": "msg_1", "output_index": 0, "content_index": 0, "delta": text}),
        ],
        Step::Think(signature) => vec![item(
            "done",
            99,
            json!({"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": signature}),
        )],
        Step::Call(index, name, arguments) => {
            let call = |arguments: &str| json!({"type": "function_call", "call_id": format!("call_{index}"), "name": name, "arguments": arguments});
            let piece = json!({"type": "response.function_call_arguments.delta", "output_index": index, "delta": arguments});
            vec![
                item("added", index, call("")),
                piece,
                item("done", index, call(&arguments)),
            ]
        }
        Step::Stop(reason) => {
            let reason = Some(reword(reason, ["", "", "max_output_tokens", "content_filter"]))
                .filter(|it| !it.is_empty());
            let status = if reason.is_some() {
                "incomplete"
            } else {
                "completed"
            };
            let usage = usage.map(|(input, output)| json!({"input_tokens": input, "output_tokens": output, "total_tokens": input + output}));
            let response = json!({"model": "served", "status": status, "incomplete_details": {"reason": reason}, "usage": usage});
            vec![json!({"type": format!("response.{status}"), "response": response})]
        }
        Step::Close => vec![],
        _ => vec![json!({"type": "error", "code": "server_error", "message": "Overloaded"})],
    }
}

fn messages(step: Step, usage: Usage) -> Vec<Value> {
    let start = |index: usize, block: Value| json!({"type": "content_block_start", "index": index, "content_block": block});
    let delta =
        |index: usize, delta: Value| json!({"type": "content_block_delta", "index": index, "delta": delta});
    match step {
        Step::Text(text) => vec![delta(0, json!({"type": "text_delta", "text": text}))],
        Step::Think(signature) => vec![
            start(99, json!({"type": "thinking", "thinking": "", "signature": ""})),
            delta(99, json!({"type": "thinking_delta", "thinking": "Hmm."})),
            delta(99, json!({"type": "signature_delta", "signature": signature})),
        ],
        Step::Call(index, name, arguments) => {
            let rest = halves(&arguments)
                .map(|piece| delta(index, json!({"type": "input_json_delta", "partial_json": piece})));
            let block = json!({"type": "tool_use", "id": format!("call_{index}"), "name": name, "input": {}});
            [start(index, block)].into_iter().chain(rest).collect()
        }
        Step::Stop(reason) => {
            let reason = reword(reason, ["end_turn", "tool_use", "max_tokens", "refusal"]);
            let usage = usage.map(|(_, output)| json!({"output_tokens": output}));
            vec![
                json!({"type": "content_block_stop", "index": 0}),
                json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}),
            ]
        }
        Step::Close => vec![json!({"type": "message_stop"})],
        _ => vec![json!({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})],
    }
}

fn gemini(step: Step, usage: Usage) -> Vec<Value> {
    let part = |part: Value| {
        vec![
            json!({"candidates": [{"content": {"role": "model", "parts": [part]}}], "modelVersion": "served"}),
        ]
    };
    match step {
        Step::Text(text) => part(json!({"text": text})),
        Step::Think(signature) => {
            part(json!({"text": "Hmm.", "thought": true, "thoughtSignature": signature}))
        }
        Step::Call(_, name, arguments) => {
            part(json!({"functionCall": {"name": name, "args": arguments.parse::<Value>().unwrap()}}))
        }
        Step::Stop(reason) => {
            let mut last = json!({"candidates": [{"finishReason": reword(reason, ["STOP", "STOP", "MAX_TOKENS", "SAFETY"])}]});
            if let Some((input, output)) = usage {
                last["usageMetadata"] = json!({"promptTokenCount": input, "candidatesTokenCount": output, "totalTokenCount": input + output});
            }
            vec![last]
        }
        Step::Close => vec![],
        _ => vec![json!({"error": {"code": 503, "status": "UNAVAILABLE", "message": "Overloaded"}})],
    }
}

fn converse(step: Step, usage: Usage) -> Vec<Value> {
    let delta = |index: usize, delta: Value| json!({"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}});
    match step {
        Step::Text(text) => vec![delta(0, json!({"text": text}))],
        Step::Think(signature) => [json!({"text": "Hmm."}), json!({"signature": signature})]
            .map(|it| delta(99, json!({"reasoningContent": it})))
            .into(),
        Step::Call(index, name, arguments) => {
            let start = json!({"contentBlockIndex": index, "start": {"toolUse": {"toolUseId": format!("call_{index}"), "name": name}}});
            let rest = halves(&arguments).map(|piece| delta(index, json!({"toolUse": {"input": piece}})));
            [json!({"contentBlockStart": start})]
                .into_iter()
                .chain(rest)
                .collect()
        }
        Step::Stop(reason) => {
            vec![
                json!({"messageStop": {"stopReason": reword(reason, ["end_turn", "tool_use", "max_tokens", "content_filtered"])}}),
            ]
        }
        Step::Close => {
            let usage = usage.map(|(input, output)| json!({"inputTokens": input, "outputTokens": output, "totalTokens": input + output}));
            vec![json!({"metadata": {"usage": usage}})]
        }
        _ => vec![json!({"serviceUnavailableException": {"message": "Overloaded"}})],
    }
}

fn ollama(step: Step, usage: Usage) -> Vec<Value> {
    let line = |message: Value| vec![json!({"model": "served", "message": message, "done": false})];
    match step {
        Step::Text(text) => line(json!({"role": "assistant", "content": text})),
        Step::Think(thought) => line(json!({"role": "assistant", "thinking": thought})),
        Step::Call(_, name, arguments) => line(
            json!({"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments.parse::<Value>().unwrap()}}]}),
        ),
        Step::Stop(reason) => {
            let (reason, (input, output)) = (
                reword(reason, ["stop", "stop", "length", "other"]),
                usage.unwrap_or_default(),
            );
            vec![
                json!({"model": "served", "message": {"role": "assistant", "content": ""}, "done": true, "done_reason": reason, "prompt_eval_count": input, "eval_count": output}),
            ]
        }
        Step::Close => vec![],
        _ => vec![json!({"error": "Overloaded"})],
    }
}
