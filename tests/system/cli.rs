//! The command line.

use serde_json::{Value, json};

use crate::support::{
    agent, list,
    process::{CARDINAL, Laptop, execute, stderr, stdout},
    provider::{Api, Reply, Step, text},
    resource,
};

fn model(extra: Value) -> Value {
    resource(
        "ModelConfig",
        "model",
        json!({"provider": "OpenAI", "model": "m"}),
        extra,
    )
}

/// Objects that both `cardinal compile` and the API server must refuse, with the field at fault.
pub fn bad_objects() -> Vec<(Value, &'static str)> {
    let priced = |price: Value| model(json!({"pricing": {"inputPerMillion": price, "outputPerMillion": 1}}));
    let skill = json!({"id": "a", "name": "A", "description": "Does a."});
    let bad = |spec| agent("bad", spec);
    let pricing = json!({"inputPerMillion": 1, "outputPerMillion": 1});
    let correction = |days| {
        resource(
            "PriceCorrection",
            "bad",
            json!({"model": "m", "pricing": pricing, "reason": "Wrong."}),
            days,
        )
    };
    vec![
        (
            correction(json!({"from": "2027-01-03", "to": "2027-01-02"})),
            "spec",
        ),
        (
            correction(json!({"from": "2027-02-29", "to": "2027-03-01"})),
            "spec.from",
        ),
        (
            resource(
                "ClusterBudget",
                "bad",
                json!({"perDay": {"tokens": 1}}),
                json!({}),
            ),
            "spec.namespaceSelector",
        ),
        (
            resource(
                "ClusterBudget",
                "bad",
                json!({"namespaceSelector": {}}),
                json!({}),
            ),
            "spec",
        ),
        (model(json!({"binding": {"name": "other"}})), "spec.binding"),
        (model(json!({"provider": "Bedrock"})), "bedrock is required"),
        (
            model(json!({"provider": "Gemini", "apiFormat": "Responses"})),
            "apiFormat is only",
        ),
        (
            model(json!({"apiFormat": "Responses", "maxTokens": "8"})),
            "maxTokens of 16",
        ),
        (
            model(json!({"reasoning": {"budgetTokens": 2000}})),
            "reasoning.budgetTokens",
        ),
        (
            model(json!({"provider": "Anthropic", "reasoning": {"budgetTokens": "9000"}})),
            "below maxTokens",
        ),
        (model(json!({"cacheLifetime": "1h"})), "cacheLifetime is only"),
        (
            bad(json!({"pushNotifications": {"allowedUrls": []}})),
            "spec.pushNotifications.allowedUrls",
        ),
        (bad(json!({"modelConfig": null})), "spec.modelConfig"),
        (bad(json!({"modelConfig": "Not_A_Name"})), "spec.modelConfig"),
        (bad(json!({"systemMessage": ""})), "spec.systemMessage"),
        (bad(json!({"systemMesage": "typo"})), "spec.systemMesage"),
        (bad(json!({"suspend": "yes"})), "spec.suspend"),
        (bad(json!({"skills": [skill, skill]})), "spec.skills"),
        (
            bad(json!({"skills": [{"id": "a", "name": "A"}]})),
            "spec.skills[0].description",
        ),
        (
            bad(json!({"card": {"url": "agents.example.com"}})),
            "spec.card.url",
        ),
        (
            bad(json!({"access": {"anonymous": true, "namespaces": ["a"]}})),
            "spec.access",
        ),
        (
            bad(json!({"storage": {"volume": {}, "ephemeral": {}}})),
            "spec.storage",
        ),
        (
            bad(json!({"storage": {"volume": {"size": "1GB"}}})),
            "spec.storage.volume.size",
        ),
        (
            bad(json!({"deployment": {"replicas": 2}})),
            "spec.deployment.replicas",
        ),
        (
            bad(
                json!({"storage": {"ephemeral": {}, "postgres": {"urlSecretRef": {"name": "a", "key": "b"}}}}),
            ),
            "spec.storage",
        ),
        (resource("Budget", "bad", json!({}), json!({})), "perMonth"),
        (
            resource("Budget", "bad", json!({"perDay": {}}), json!({})),
            "spec.perDay",
        ),
        (
            resource(
                "Budget",
                "bad",
                json!({"perDay": {"tokens": 1}}),
                json!({"selector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}),
            ),
            "spec.selector.matchExpressions[0]",
        ),
        (
            bad(json!({"deployment": {"env": [{"name": "A", "value": "1"}, {"name": "A", "value": "2"}]}})),
            "spec.deployment.env",
        ),
        (bad(json!({"budget": {"perDay": {}}})), "spec.budget.perDay"),
        (
            bad(json!({"budget": {"perDay": {"tokens:5000": null}}})),
            "spec.budget.perDay",
        ),
        (
            bad(json!({"budget": {"perDay": {"tokens:5000": null, "cost": 5}}})),
            "tokens:5000",
        ),
        (
            bad(json!({"budget": {"perTask": {"cost": 2, "000": null}}})),
            "0.15 or 2000",
        ),
        (
            model(json!({"pricing": {"inputPerMillion": 0, "15": null, "outputPerMillion": 1}})),
            "0.15 or 2000",
        ),
        (
            bad(
                json!({"access": {"oidc": [{"issuer": "https://a", "audience": "b", "claims": {"a": "b", "group:sre": null}}]}}),
            ),
            "group:sre",
        ),
        (bad(json!({"tools": [{}]})), "spec.tools[0]"),
        (
            bad(json!({"tools": [{"server": {"name": "a", "toolNames": []}}]})),
            "spec.tools[0].server.toolNames",
        ),
        (
            bad(json!({"tools": [{"agent": {"name": "a", "namespace": "b", "url": "http://c"}}]})),
            "spec.tools[0].agent",
        ),
        (
            bad(json!({"budget": {"perTask": {"tokens": -1}}})),
            "spec.budget.perTask.tokens",
        ),
        (
            bad(json!({"budget": {"perDay": {"tokens": 1}}, "storage": {"ephemeral": {}}})),
            "budget.perDay",
        ),
        (
            resource("ToolServer", "a", json!({"url": "stdio"}), json!({})),
            "spec.url",
        ),
        (agent("1st.agent", json!({})), "metadata.name"),
        (model(json!({"provider": "openai"})), "spec.provider"),
        (model(json!({"maxTokens": 0})), "spec.maxTokens"),
        (model(json!({"maxTokens": "lots"})), "spec.maxTokens"),
        (model(json!({"maxTokens": 1.5})), "spec.maxTokens"),
        (model(json!({"temperature": 2.5})), "spec.temperature"),
        (model(json!({"temperature": "2.5"})), "spec.temperature"),
        (model(json!({"timeout": "0s"})), "spec.timeout"),
        (model(json!({"timeout": "soon"})), "spec.timeout"),
        (
            model(json!({"baseUrl": "https://user:password@example.com"})),
            "spec.baseUrl",
        ),
        (
            model(json!({"apiKeySecretRef": {"name": "a", "key": "../b"}})),
            "spec.apiKeySecretRef.key",
        ),
        (model(json!({"headers": [{"name": "X-A"}]})), "spec.headers[0]"),
        (
            model(json!({"headers": [{"name": "X-A", "value": "a\r\nX-B: b"}]})),
            "spec.headers[0].value",
        ),
        (priced(json!(-1)), "spec.pricing.inputPerMillion"),
        (priced(json!("1,5")), "spec.pricing.inputPerMillion"),
        (priced(json!(true)), "spec.pricing.inputPerMillion"),
        (priced(json!([1])), "spec.pricing.inputPerMillion"),
        (priced(json!({})), "spec.pricing.inputPerMillion"),
    ]
}

#[tokio::test]
async fn a_bad_manifest_is_refused_with_its_file_and_field() {
    // Only the first 50 errors are shown.
    for cases in bad_objects().chunks(40) {
        let dir = crate::support::process::scratch_dir();
        for (number, (object, _)) in cases.iter().enumerate() {
            let mut object = object.clone();
            object["metadata"]["namespace"] = format!("n{number}").into();
            std::fs::write(dir.path().join(format!("case-{number}.json")), object.to_string()).unwrap();
        }
        let output = execute(CARDINAL, &["compile", "-f", dir.path().to_str().unwrap()], "").await;
        assert!(!output.status.success() && output.stdout.is_empty());
        let errors = stderr(&output);
        for (number, (_, field)) in cases.iter().enumerate() {
            let names_both =
                |line: &str| line.contains(&format!("case-{number}.json")) && line.contains(field);
            assert!(
                errors.lines().any(names_both),
                "case {number}, {field}:\n{errors}"
            );
        }
    }
}

#[tokio::test]
async fn slips_of_yaml_are_refused_and_a_price_by_the_token_is_warned_of() {
    let compile = async |pricing: &str, budget: &str| {
        let head = "apiVersion: cardinal.dev/v1alpha1\nmetadata: {name: model}";
        let manifests = format!(
            "{head}\nkind: ModelConfig\nspec: {{provider: OpenAI, model: m, pricing: {{{pricing}, outputPerMillion: 1}}}}\n---\n\
             {head}\nkind: Agent\nspec: {{description: D, systemMessage: S, modelConfig: model, budget: {budget}}}"
        );
        let output = execute(CARDINAL, &["compile", "-f", "-"], &manifests).await;
        (output.status.success(), stderr(&output))
    };
    for (pricing, budget, is_taken, words) in [
        (
            "inputPerMillion: 1",
            "{perDay: {tokens:5000}}",
            false,
            "tokens: 5000",
        ),
        (
            "inputPerMillion: 1",
            "{perDay: {cost: 2,000}}",
            false,
            "a comma ends a value",
        ),
        ("inputPerMillion: 0,15", "null", false, "a comma ends a value"),
        (
            "inputPerMillion: 0.00000015",
            "{perDay: {tokens: 5, cost: null}}",
            true,
            "prices are for a million",
        ),
    ] {
        let (succeeded, said) = compile(pricing, budget).await;
        assert!(
            succeeded == is_taken && said.contains(words),
            "{pricing} {budget}: {said}"
        );
    }
}

#[tokio::test]
async fn files_that_cannot_be_used_say_why() {
    let helper = agent("helper", json!({}));
    for (input, words) in [
        (
            helper.to_string(),
            "spec.modelConfig: ModelConfig \"model\" does not exist",
        ),
        (list(&[helper.clone(), helper]), "defined twice"),
        (
            list(&[
                model(json!({})),
                agent("a", json!({"budget": {"perTask": {"cost": 1}}})),
            ]),
            "has pricing",
        ),
        (
            list(&[
                model(json!({})),
                agent("a", json!({"tools": [{"agent": {"name": "a"}}]})),
            ]),
            "a -> a",
        ),
        (model(json!({"timeout": 30})).to_string(), "such as \"30s\""),
        (
            include_str!("../../examples/terse.yaml").replace("modelConfig", "modelconfg"),
            ":21: Agent terse: spec.modelconfg: unknown field; did you mean modelConfig?",
        ),
        (
            list(&[
                model(json!({})),
                agent(
                    "a",
                    json!({"deployment": {"resources": {"limits": {"memory": "512m"}}}}),
                ),
            ]),
            "m means thousandths",
        ),
        (
            list(&[
                model(json!({})),
                agent(
                    "a",
                    json!({"systemMessage": "{{include \"a/b\"}}", "promptSources": [{"configMap": "a"}]}),
                ),
            ]),
            "ConfigMap \"a\" does not exist",
        ),
        (
            list(&[
                model(json!({})),
                agent(
                    "a",
                    json!({"deployment": {"resources": {"limits": {"memroy": "1Gi"}}}}),
                ),
            ]),
            "not a resource",
        ),
        (
            list(&[
                model(json!({})),
                agent(
                    "a",
                    json!({"deployment": {"tolerations": [{"operator": "Exist"}]}}),
                ),
            ]),
            "\"Exist\" is not one of",
        ),
        (
            list(&[
                model(json!({})),
                agent("a", json!({})),
                agent("b", json!({"deployment": {"name": "a"}})),
            ]),
            "would also be that of",
        ),
        (
            model(json!({}))
                .to_string()
                .replace("\"name\"", "\"lables\":{},\"name\""),
            "did you mean labels?",
        ),
        ("a: [1\nb: 2".into(), "line 2"),
        (
            list(&[model(json!({}))]).replace("cardinal.dev", "cardinal.io"),
            "must be cardinal.dev/v1alpha1",
        ),
        ("just words".into(), "needs apiVersion and kind"),
        (
            "{apiVersion: cardinal.dev/v1alpha1, kind: Agnet, metadata: {name: a}}".into(),
            "kind: must be",
        ),
        (
            "{apiVersion: cardinal.dev/v1alpha1, kind: Agent, metadata: a}".into(),
            "metadata.name",
        ),
        ("[".repeat(10_000), "standard input"),
        (String::new(), "no Agent"),
    ] {
        let output = execute(CARDINAL, &["compile", "-f", "-"], &input).await;
        assert_eq!(output.status.code(), Some(1));
        assert!(stderr(&output).contains(words), "{}", stderr(&output));
    }
}

#[tokio::test]
async fn a_manifest_as_people_save_it_compiles_like_a_clean_one() {
    let clean = include_str!("../../examples/helper.yaml");
    let compile = async |input: &str| stdout(&execute(CARDINAL, &["compile", "-f", "-"], input).await);
    let expected = compile(clean).await;
    let foreign = "{apiVersion: kagent.dev/v1alpha2, kind: Agent, metadata: {name: helper}}";
    for variant in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        format!("---\n---\n# nothing\n---\n{clean}---\n{foreign}\n---\n"),
        list(&serde_saphyr::from_multiple(clean).unwrap()),
        clean
            .replace("512", "\"512\"")
            .replace("\"3\"", "3.0")
            .replace("temperature: 0", "temperature: '0.0'"),
        format!("{clean}  skills:\n  suspend: false\nstatus: {{observedGeneration: 3}}\n"),
    ] {
        assert_eq!(compile(&variant).await, expected, "{variant}");
    }
}

#[tokio::test]
async fn chat_prints_the_answer_and_its_usage_and_fails_on_a_cut_one() {
    let agent = Laptop::start(
        Api::OpenAI,
        json!({"pricing": {"inputPerMillion": 3, "outputPerMillion": 15}}),
    )
    .await;
    let output = execute(CARDINAL, &["chat", &agent.url], "Hi\nthere").await;
    assert_eq!(stdout(&output), "Hello, world.\n");
    assert!(
        stderr(&output).starts_with("[completed: 110 tokens (100 in, 10 out), 0.00045 USD;"),
        "{}",
        stderr(&output)
    );
    assert_eq!(
        agent.provider.last_request().body["messages"][1]["content"],
        "Hi\nthere"
    );

    agent
        .provider
        .script([Reply::of([text("Once"), Step::Stop("length"), Step::Close])]);
    let output = execute(CARDINAL, &["chat", &agent.url, "Hi"], "").await;
    assert_eq!((output.status.code(), &*output.stdout), (Some(1), &b"Once\n"[..]));
    assert!(stderr(&output).contains("error: model output limit reached"));

    agent
        .provider
        .script([Reply::refusal(400, json!("\u{1b}[2Jgotcha"))]);
    assert!(!stderr(&execute(CARDINAL, &["chat", &agent.url, "Hi"], "").await).contains('\u{1b}'));
    assert!(!agent.process.log().contains('\u{1b}'));
}

#[tokio::test]
async fn what_prices_prints_is_a_model_config_s_pricing_and_the_chart_s_prices() {
    let entry = json!({"litellm_provider": "openai", "input_cost_per_token": 2.5e-6, "output_cost_per_token": 1e-5, "input_cost_per_request": 0.01});
    let table = format!("\u{feff}{}", json!({"m": entry}));
    let prices =
        async |args: &[&str]| execute(CARDINAL, &[&["prices", "-f", "-"], args].concat(), &table).await;
    let printed = prices(&["m"]).await;
    assert!(stderr(&printed).contains("input_cost_per_request is left out"));
    let pricing: Value = serde_saphyr::from_str(&stdout(&printed)).unwrap();
    let values: Value = serde_saphyr::from_str(&stdout(&prices(&["m", "-o", "values"]).await)).unwrap();
    assert_eq!(
        pricing["pricing"],
        json!({"currency": "USD", "inputPerMillion": "2.5", "outputPerMillion": "10"})
    );
    assert_eq!(values["prices"]["m"], pricing["pricing"]);

    let flag = format!("--prices={}", stdout(&prices(&["m", "-o", "json"]).await));
    let compile = async |extra: Value, flag: &str| {
        stdout(
            &execute(
                CARDINAL,
                &["compile", "-f", "-", flag],
                &list(&[model(extra), agent("a", json!({}))]),
            )
            .await,
        )
    };
    assert_eq!(
        compile(pricing, "--prices={}").await,
        compile(json!({}), &flag).await
    );
    assert!(stderr(&prices(&["m", "--on", "2026-01-01"]).await).contains("leave --on out"));
    let missing = prices(&["m", "other"]).await;
    assert!(missing.stdout.is_empty() && stderr(&missing).contains("the table has no model other"));
}
