//! The vendors' own SDKs, with the proxy and without it.

use serde_json::{Value, json};

use crate::support::{
    cluster::NODE,
    process::{execute, stdout, tool},
    provider::{Api, EVERY_API, Reply, Step, call, text},
    shared_model::SharedModel,
};

/// One result for each job.
async fn run(jobs: &[Value]) -> Vec<Value> {
    let output = execute(
        &tool("sdks/bin/python"),
        &["tests/clients/vendor_sdks.py"],
        &json!(jobs).to_string(),
    )
    .await;
    serde_json::from_str(&stdout(&output)).unwrap()
}

fn job(api: Api, mode: &str, url: &str, model: &SharedModel) -> Value {
    json!({"api": format!("{api:?}"), "mode": mode, "url": url, "key": model.caller("capped:app").token, "tools": true})
}

#[tokio::test]
#[ignore = "needs the vendors' SDKs; `make test` runs it"]
async fn each_vendors_sdk_gets_through_the_proxy_what_it_gets_without_it() {
    let (mut models, mut jobs) = (Vec::new(), Vec::new());
    for api in EVERY_API {
        let streamed = [
            text("Hello, world."),
            call(1, "weather", json!({"city": "Oslo"})),
            Step::Stop("tool_calls"),
            Step::Close,
        ];
        let replies = [
            ("whole", Some(Reply::whole(api))),
            ("stream", Some(Reply::of(streamed))),
            ("embed", Reply::embedding(api)),
        ];
        for (mode, reply) in replies
            .into_iter()
            .filter_map(|(mode, reply)| Some((mode, reply?)))
        {
            let spec = if mode == "embed" {
                json!({"model": "text-embedding"})
            } else {
                json!({})
            };
            let model = SharedModel::start(api, spec).await;
            model.grant(100_000).await;
            model.provider.script([reply.clone(), reply]);
            jobs.extend([&model.provider.url, &model.controller.url].map(|url| job(api, mode, url, &model)));
            models.push((api, mode, model));
        }
    }
    assert_eq!(models.len(), 24);
    for ((api, mode, model), results) in models.iter().zip(run(&jobs).await.chunks(2)) {
        let (what, got) = (format!("{api:?}, {mode}"), results[1].to_string());
        assert_eq!(results[0], results[1], "{what}");
        let expected = if *mode == "embed" {
            ["0.25", "-0.5"]
        } else {
            ["Hello, world.", "weather"]
        };
        assert!(expected.iter().all(|part| got.contains(part)), "{what}: {got}");
        let sent = model.provider.requests();
        for field in [
            "messages",
            "contents",
            "input",
            "tools",
            "toolConfig",
            "instances",
            "inputText",
        ] {
            assert_eq!(sent[0].body[field], sent[1].body[field], "{what}");
        }
        let usage = model.usage().await;
        assert_eq!(
            usage["totalTokens"],
            model.provider.billed_tokens() / 2,
            "{what}: {usage}"
        );
    }
}

#[tokio::test]
#[ignore = "needs the vendors' SDKs; `make test` runs it"]
async fn each_vendors_sdk_shows_why_a_spent_budget_refuses_it() {
    let (mut models, mut jobs) = (Vec::new(), Vec::new());
    for api in EVERY_API {
        let model = SharedModel::start(api, json!({})).await;
        model.grant(1).await;
        jobs.push(job(api, "stream", &model.controller.url, &model));
        models.push(model);
    }
    for (result, model) in run(&jobs).await.iter().zip(models) {
        let error = result["error"].as_str().unwrap_or_default();
        assert!(error.contains("Budget") && error.contains("team"), "{result}");
        assert!(
            model
                .provider
                .requests()
                .iter()
                .all(|it| it.uri.path().contains("count-tokens"))
        );
    }
}

#[tokio::test]
#[ignore = "needs the throwaway cluster's Ollama, and the vendors' SDKs; `make test` runs it"]
async fn the_real_model_answers_three_sdks_through_the_proxy_and_its_own_counts_are_booked() {
    let (mut models, mut jobs) = (Vec::new(), Vec::new());
    for api in [Api::Ollama, Api::OpenAI, Api::Anthropic] {
        for mode in ["whole", "stream"] {
            let url = api.spec(&format!("http://{NODE}:11434"))["baseUrl"].take();
            let model =
                SharedModel::start(api, json!({"baseUrl": url, "model": "smol", "maxTokens": 30})).await;
            model.grant(100_000).await;
            let mut job = job(api, mode, &model.controller.url, &model);
            job["tools"] = false.into();
            jobs.push(job);
            models.push(model);
        }
    }
    let output = regex::Regex::new(r#""(?:completion_tokens|output_tokens|eval_count)":(\d+)"#).unwrap();
    for (result, model) in run(&jobs).await.iter().zip(models) {
        let (got, usage) = (result.to_string(), model.usage().await);
        let counted = output.captures_iter(&got).last().map(|found| found[1].to_owned());
        assert!(
            got.contains("Paris") && usage["inputTokens"].as_u64() > Some(10),
            "{got} {usage}"
        );
        assert_eq!(counted, Some(usage["outputTokens"].to_string()), "{got}");
    }
}
