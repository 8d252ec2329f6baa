use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{CallerRequest, Content, Endpoint, Result};
use crate::{api::ModelConfigSpec, model::Dialect};

/// A provider, a path, and where that API has its output limit.
type Api = (&'static str, &'static str, &'static str);
const CHAT: Api = ("OpenAI", "/v1/chat/completions", "/max_tokens");
const RESPONSES: Api = ("OpenAI", "/v1/responses", "/max_output_tokens");
const MESSAGES: Api = ("Anthropic", "/v1/messages", "/max_tokens");
const GEMINI: Api = (
    "Gemini",
    "/v1beta/models/m:generateContent",
    "/generationConfig/maxOutputTokens",
);
const CONVERSE: Api = ("Bedrock", "/model/m/converse", "/inferenceConfig/maxTokens");
const OLLAMA: Api = ("Ollama", "/api/chat", "/options/num_predict");
const APIS: [Api; 6] = [CHAT, RESPONSES, MESSAGES, GEMINI, CONVERSE, OLLAMA];

/// The most that the input can be, and what is sent with this output limit.
fn relay((provider, path, _): Api, body: &str, limit: u64) -> Result<(u64, Value)> {
    let spec = json!({"provider": provider, "model": "configured", "baseUrl": "http://model", "bedrock": {"region": "r"}});
    let spec: ModelConfigSpec = serde_json::from_value(spec).unwrap();
    let endpoint = Endpoint::find(&spec, path, "").unwrap();
    let content = Content::of(&spec, &endpoint, body)?;
    let request = CallerRequest::read(&spec, &[], endpoint, body, content)?;
    let sent = request.body(limit, Dialect::default())?;
    Ok((request.input_tokens(), serde_json::from_slice(&sent).unwrap()))
}

#[test]
fn what_spends_out_of_sight_or_reads_what_is_stored_is_refused() {
    const UNSEEN: &str = "could not be held to a budget";
    const STORED: &str = "may be another team's";
    for (api, body, why) in [
        (CHAT, r#"{"max_tokens": 1, "max_tokens": 9}"#, "twice"),
        (CHAT, r#"{"max_tokens": 1, "MAX_TOKENS": 9}"#, "twice"),
        (CHAT, r#"{"max_tokenſ": 9}"#, "not ASCII"),
        (CHAT, r#"{"n": 129}"#, "1 to 128 choices"),
        (CHAT, r#"{"n": "9"}"#, "a whole number"),
        (CHAT, r#"{"models": ["a", "b"]}"#, UNSEEN),
        (CHAT, r#"{"service_tier": "priority"}"#, UNSEEN),
        (CHAT, r#"{"modalities": ["audio"]}"#, UNSEEN),
        (
            CHAT,
            r#"{"messages": [{"content": [{"file": {"file_id": "f"}}]}]}"#,
            STORED,
        ),
        (CHAT, "[]", "not valid"),
        (RESPONSES, r#"{"background": true}"#, UNSEEN),
        (
            RESPONSES,
            r#"{"tools": [{"type": "web_search"}]}"#,
            "the hosted tool \"web_search\"",
        ),
        (RESPONSES, r#"{"previous_response_id": "r"}"#, STORED),
        (RESPONSES, r#"{"conversation": "c"}"#, STORED),
        (RESPONSES, r#"{"input": [{"id": "msg_1"}]}"#, STORED),
        (
            MESSAGES,
            r#"{"tools": [{"type": "code_execution_20250825"}]}"#,
            UNSEEN,
        ),
        (MESSAGES, r#"{"mcp_servers": [{}]}"#, UNSEEN),
        (GEMINI, r#"{"cached_content": "c"}"#, STORED),
        (GEMINI, r#"{"tools": [{"googleSearch": {}}]}"#, UNSEEN),
        (
            GEMINI,
            r#"{"contents": [{"parts": [{"fileData": {"fileUri": "gs://b/f"}}]}]}"#,
            STORED,
        ),
        (
            GEMINI,
            r#"{"generationConfig": {"candidateCount": 1, "candidate_count": 8}}"#,
            "twice",
        ),
        (
            CONVERSE,
            r#"{"additionalModelRequestFields": {"max_tokens": 99999}}"#,
            "allowedFields",
        ),
        (
            CONVERSE,
            r#"{"messages": [{"content": [{"image": {"source": {"s3Location": {}}}}]}]}"#,
            STORED,
        ),
    ] {
        let refusal = relay(api, body, 100).expect_err(body).to_string();
        assert!(refusal.contains(why), "{body}: {refusal}");
    }
}

#[test]
fn a_tools_own_schema_and_arguments_may_use_any_name() {
    let own = json!({"file_id": "f", "tools": [{"type": "web_search"}], "größe": 1, "a_b": 1, "aB": 2});
    let call = json!({"type": "tool_use", "input": own});
    let body = json!({"tools": [{"name": "t", "input_schema": own}], "messages": [{"content": [call]}]});
    assert_eq!(
        relay(MESSAGES, &body.to_string(), 100).unwrap().1["messages"],
        body["messages"]
    );
}

#[test]
fn no_spelling_or_option_of_the_callers_keeps_the_usage_away() {
    let sent = relay(
        CHAT,
        r#"{"_stream": true, "stream_options": {"include_obfuscation": "x"}}"#,
        100,
    )
    .unwrap()
    .1;
    assert!(
        sent["stream"] == true && sent["stream_options"] == json!({"include_usage": true}),
        "{sent}"
    );
    assert_eq!(
        relay(OLLAMA, r#"{"_stream": false, "template": ""}"#, 100)
            .unwrap()
            .1["stream"],
        false
    );
}

#[test]
fn thinking_is_fitted_under_a_lowered_limit() {
    let body = r#"{"max_tokens": 9000, "thinking": {"type": "enabled", "budget_tokens": 8000}}"#;
    let thinking = |limit| relay(MESSAGES, body, limit).unwrap().1["thinking"].take();
    assert_eq!(thinking(9000)["budget_tokens"], 8000);
    assert!((1024..4000).contains(&thinking(4000)["budget_tokens"].as_u64().unwrap()));
    assert_eq!(thinking(500), json!({"type": "disabled"}));
}

fn any_request() -> impl Strategy<Value = Value> {
    let names = "model messages max_tokens maxTokens max_completion_tokens max_output_tokens n stream stream_options store \
                 generationConfig generation_config maxOutputTokens inferenceConfig options num_predict tools thinking";
    let name = prop::sample::select(names.split(' ').map(String::from).collect::<Vec<_>>());
    let object =
        move |value| prop::collection::btree_map(name.clone(), value, 0..3).prop_map(|fields| json!(fields));
    let plain = prop_oneof![
        any::<i16>().prop_map(Value::from),
        any::<bool>().prop_map(Value::from),
        ".{0,40}".prop_map(Value::from),
        Just(Value::Null)
    ];
    object(prop_oneof![plain.clone(), object(plain.boxed())].boxed())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(16), failure_persistence: None, ..Default::default() })]

    #[test]
    fn whatever_is_sent_has_our_limit_and_model_and_no_other(api in prop::sample::select(&APIS[..]), body in any_request(), limit in 40_000..50_000u64) {
        let body = body.to_string();
        if let Ok((input_tokens, sent)) = relay(api, &body, limit) {
            prop_assert!(input_tokens >= body.len() as u64);
            prop_assert_eq!(sent.pointer(api.2), Some(&json!(limit)));
            prop_assert!(sent["model"].as_str().is_none_or(|name| name.ends_with("configured")));
            for other in ["maxTokens", "max_completion_tokens", "generation_config"] {
                prop_assert!(sent.get(other).is_none(), "{}", sent);
            }
        }
    }
}
