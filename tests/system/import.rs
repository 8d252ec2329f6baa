//! `cardinal import`.

use serde_json::{Value, json};

use crate::support::{
    list,
    process::{CARDINAL, execute, stderr, stdout},
};

const SHOP: &str = include_str!("../data/kagent/shop.yaml");

fn theirs(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "kagent.dev/v1alpha2", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

async fn objects(command: &str, input: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(&stdout(&execute(CARDINAL, &[command, "-f", "-"], input).await)).unwrap()
}

fn named<'a>(objects: &'a [Value], name: &str) -> &'a Value {
    objects
        .iter()
        .find(|object| object["metadata"]["name"] == name)
        .unwrap_or_else(|| panic!("no {name}"))
}

#[tokio::test]
async fn every_kind_of_reference_is_carried_over_and_other_objects_pass_through() {
    let (given, imported) = (
        serde_saphyr::from_multiple::<Value>(SHOP).unwrap(),
        objects("import", SHOP).await,
    );
    for name in ["fragments", "maps"] {
        assert_eq!(named(&imported, name), named(&given, name));
    }
    let clerk = named(&imported, "clerk");
    assert_eq!(
        (&clerk["metadata"]["labels"], &clerk["metadata"]["uid"]),
        (&json!({"team": "shop"}), &Value::Null)
    );
    assert!(clerk["spec"]["askUser"] == true && !clerk.to_string().contains("last-applied"));
    assert_eq!(
        clerk["spec"]["tools"],
        json!([
            {"server": {"name": "stock", "toolNames": ["count", "order"], "requireApproval": ["order"]}},
            {"server": {"name": "mail", "toolNames": ["send"]}},
            {"server": {"name": "service-maps", "toolNames": ["route"]}},
            {"agent": {"name": "returns"}},
            {"agent": {"name": "legacy"}},
        ])
    );
    let mail = json!({
    "image": "astral/uv:debian", "command": ["uvx"], "args": ["mail-server"],
    "env": [{"name": "LEVEL", "value": "info"}], "envFrom": [{"secretRef": {"name": "mail"}}],
    });
    assert_eq!(
        named(&imported, "mail")["spec"],
        json!({"container": mail, "timeout": "30s"})
    );
    let legacy = &named(&imported, "legacy")["spec"];
    let variables: Vec<_> = legacy["container"]["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| &it["name"])
        .collect();
    assert_eq!(
        variables,
        ["KAGENT_NAME", "KAGENT_URL", "KAGENT_NAMESPACE", "REGION"]
    );
    assert_eq!(legacy["modelConfig"], "default-model-config");
    let built_on_kagent = execute(
        CARDINAL,
        &["import", "-f", "-"],
        &SHOP.replace("image: legacy", "image: kagent-langgraph"),
    )
    .await;
    assert!(
        !built_on_kagent.status.success()
            && stderr(&built_on_kagent).contains("depends on kagent's controller")
    );
    assert_eq!(
        named(&imported, "service-maps")["spec"]["url"],
        "http://maps.shop:80/mcp"
    );
    assert_eq!(
        named(&imported, "stock")["spec"]["headers"],
        json!([{"name": "Authorization", "secretRef": {"name": "keys", "key": "stock"}}, {"name": "X-Region", "value": "eu"}])
    );

    let children = objects("compile", &list(&imported)).await;
    let prompt = |name| {
        serde_json::from_str::<Value>(named(&children, name)["data"]["bundle.json"].as_str().unwrap())
            .unwrap()["systemMessage"]
            .take()
    };
    assert_eq!(
        prompt("cardinal-clerk"),
        "You are clerk.Be kind.  \n\tAlways.\nEnd."
    );
    assert_eq!(prompt("cardinal-returns"), "All of it.");
    assert!(
        children.iter().all(|child| child["metadata"]["name"] != "clerk"),
        "kagent's objects have that name"
    );

    let saved = format!("\u{feff}---\n{}", SHOP.replace('\n', "\r\n"));
    for variant in [saved, list(&given), list(&imported)] {
        assert_eq!(objects("import", &variant).await, imported);
    }
}

#[tokio::test]
async fn every_provider_is_carried_over() {
    let key = json!({"name": "keys", "key": "key"});
    for (provider, block, settings, expected) in [
        (
            "OpenAI",
            "openAI",
            json!({"maxCompletionTokens": 99, "apiFormat": "responses"}),
            json!({"maxTokens": 99, "apiFormat": "Responses", "apiKeySecretRef": key}),
        ),
        (
            "Anthropic",
            "anthropic",
            json!({"topP": "0.5"}),
            json!({"topP": "0.5", "apiKeySecretRef": key}),
        ),
        (
            "AzureOpenAI",
            "azureOpenAI",
            json!({"azureEndpoint": "https://a.example.com", "apiVersion": "2024-10-21", "azureDeployment": "d"}),
            json!({"model": "d", "baseUrl": "https://a.example.com", "azure": {"apiVersion": "2024-10-21"}, "apiKeySecretRef": key}),
        ),
        ("Gemini", "gemini", json!({}), json!({"apiKeySecretRef": key})),
        (
            "AnthropicVertexAI",
            "anthropicVertexAI",
            json!({"projectID": "shop-1", "location": "global"}),
            json!({"provider": "VertexAI", "vertexAI": {"project": "shop-1", "location": "global", "credentialsSecretRef": key}}),
        ),
        (
            "Bedrock",
            "bedrock",
            json!({"region": "us-east-1"}),
            json!({"promptCaching": false, "bedrock": {
                "region": "us-east-1",
                "accessKeyIdSecretRef": {"name": "keys", "key": "AWS_ACCESS_KEY_ID"},
                "secretAccessKeySecretRef": {"name": "keys", "key": "AWS_SECRET_ACCESS_KEY"},
            }}),
        ),
        (
            "Ollama",
            "ollama",
            json!({"host": "ollama:11434", "options": {"num_ctx": "8192"}}),
            json!({"baseUrl": "http://ollama:11434", "contextWindow": "8192"}),
        ),
    ] {
        let spec = json!({"provider": provider, "model": "claude", "apiKeySecret": "keys", "apiKeySecretKey": "key", block: settings});
        let imported = objects("import", &theirs("ModelConfig", "m", spec).to_string()).await;
        assert_eq!(
            imported,
            [crate::support::resource(
                "ModelConfig",
                "m",
                json!({"provider": provider, "model": "claude"}),
                expected
            )]
        );
    }
}

#[tokio::test]
async fn a_loss_is_named_and_is_an_error_until_it_is_accepted() {
    let declarative = json!({
        "systemMessage": "Hi", "memory": {}, "executeCodeBlocks": true, "aFieldOfTomorrow": 1,
        "deployment": {"replicas": 3, "volumes": [{"name": "a"}]},
        "tools": [{"type": "McpServer", "mcpServer": {"kind": "RemoteMCPServer", "name": "s", "allowedHeaders": ["X-User"]}}],
    });
    let input = serde_saphyr::to_string_multiple(&[
        theirs(
            "Agent",
            "a",
            json!({"declarative": declarative, "skills": {"refs": ["example.com/skill"]}}),
        ),
        theirs(
            "RemoteMCPServer",
            "s",
            json!({"url": "https://s", "protocol": "SSE", "tls": {"disableVerify": true}}),
        ),
        theirs(
            "ModelConfig",
            "m",
            json!({"model": "m", "apiKeyPassthrough": true, "openAI": {"seed": 7}}),
        ),
    ])
    .unwrap();
    let import =
        async |flags: &[&str]| execute(CARDINAL, &[&["import", "-f", "-"], flags].concat(), &input).await;
    let refused = import(&[]).await;
    assert!(refused.status.code() == Some(1) && refused.stdout.is_empty());
    let errors = stderr(&refused);
    for field in [
        "memory",
        "executeCodeBlocks",
        "aFieldOfTomorrow",
        "replicas",
        "volumes",
        "allowedHeaders",
        "skills",
        "disableVerify",
        "apiKeyPassthrough",
        "seed",
    ] {
        let line = input
            .lines()
            .position(|line| line.trim_start().starts_with(&format!("{field}:")))
            .unwrap()
            + 1;
        let names_it = |error: &str| {
            error.starts_with(&format!("error: standard input:{line}: ")) && error.contains(field)
        };
        assert!(errors.lines().any(names_it), "{field}:\n{errors}");
    }
    assert!(!import(&["--accept", "spec.declarative"]).await.status.success());
    let accepted = import(&["--accept", errors.trim().rsplit(' ').next().unwrap()]).await;
    assert!(stdout(&accepted).contains("kind: ToolServer") && stderr(&accepted).contains("accepted: "));

    let unknown = theirs("ModelConfig", "m", json!({"provider": "SAPAICore", "model": "m"})).to_string();
    assert!(
        !execute(CARDINAL, &["import", "-f", "-", "--accept", "all"], &unknown)
            .await
            .status
            .success()
    );
}

#[tokio::test]
async fn a_reference_that_kagent_refuses_gives_no_access_to_another_namespace() {
    let tools = json!([{"type": "Agent", "agent": {"name": "payroll", "namespace": "finance"}}]);
    let web = theirs(
        "Agent",
        "web",
        json!({"declarative": {"systemMessage": "Hi", "tools": tools}}),
    );
    for (from, is_open) in [
        (Value::Null, false),
        (json!("Selector"), false),
        (json!("All"), true),
    ] {
        let mut payroll = theirs(
            "Agent",
            "payroll",
            json!({"allowedNamespaces": {"from": from}, "declarative": {"systemMessage": "Hi"}}),
        );
        payroll["metadata"]["namespace"] = "finance".into();
        let output = execute(
            CARDINAL,
            &["import", "-n", "web", "-f", "-"],
            &list(&[web.clone(), payroll]),
        )
        .await;
        assert_eq!(
            output.status.success() && stdout(&output).contains("serviceAccounts"),
            is_open
        );
        assert!(stderr(&output).contains("Agent finance/payroll is"));
    }
}

#[tokio::test]
async fn a_charts_output_keeps_its_meaning_and_is_tied_to_no_namespace() {
    let other = "{apiVersion: v1, kind: Pod, metadata: {name: other, labels: {a: b, a: c}}, mode: 0400, text: \"\\ta\\nb\"}";
    let selector = "    deployment: {nodeSelector: {role: ''}}\n    stream: true";
    let input = format!(
        "{}---\n{other}",
        SHOP.replace(", namespace: shop", "")
            .replace("  namespace: shop\n", "")
            .replace("    stream: true", selector)
    );
    let printed = stdout(&execute(CARDINAL, &["import", "-f", "-"], &input).await);
    for text in [
        "mode: 256\n",
        "a: c\n",
        r#"text: "\ta\nb""#,
        "http://maps:80/mcp",
        "role: \"\"",
    ] {
        assert!(
            printed.contains(text) && !printed.contains("namespace:"),
            "{text}\n{printed}"
        );
    }
}

#[tokio::test]
async fn authorities_security_sampling_and_the_longer_timeout_are_carried_over_from_a_charts_folder() {
    let deployment = json!({
        "env": [{"name": "SSL_CERT_FILE", "value": "/certs/all.pem"}],
        "volumes": [{"name": "certs", "configMap": {"name": "company", "items": [{"key": "ca", "path": "all.pem"}]}}],
        "volumeMounts": [{"name": "certs", "mountPath": "/certs", "readOnly": true}],
        "securityContext": {"runAsUser": 1000, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
        "podSecurityContext": {"runAsNonRoot": true, "fsGroup": 1000},
    });
    let tools = json!([{"type": "McpServer", "mcpServer": {"kind": "RemoteMCPServer", "name": "kagent-tool-server"}}]);
    let declarative = json!({"systemMessage": "Help.", "deployment": deployment, "tools": tools});
    let vertex = json!({"projectID": "p", "location": "global", "topK": "40", "stopSequences": ["END"]});
    let given = [
        theirs("Agent", "clerk", json!({"declarative": declarative})),
        theirs(
            "ModelConfig",
            "model",
            json!({"provider": "GeminiVertexAI", "model": "m", "geminiVertexAI": vertex}),
        ),
        theirs(
            "RemoteMCPServer",
            "tools",
            json!({"url": "http://tools/mcp", "timeout": "30s", "sseReadTimeout": "5m0s"}),
        ),
    ];
    let dir = crate::support::process::scratch_dir();
    std::fs::write(dir.path().join("all.json"), list(&given)).unwrap();
    std::fs::write(dir.path().join("values.yaml"), "replicas: 2\n").unwrap();
    let output = execute(CARDINAL, &["import", "-f", dir.path().to_str().unwrap()], "").await;
    let imported: Vec<Value> = serde_saphyr::from_multiple(&stdout(&output)).unwrap();
    let expected = json!({"name": "clerk-cardinal", "caBundle": {"configMap": "company", "key": "ca"}, "runAsUser": 1000});
    assert_eq!(named(&imported, "clerk")["spec"]["deployment"], expected);
    let model = &named(&imported, "model")["spec"];
    assert_eq!(
        [
            &model["topK"],
            &model["stopSequences"][0],
            &named(&imported, "tools")["spec"]["timeout"]
        ],
        ["40", "END", "5m"]
    );
    for note in [
        "values.yaml holds no Kubernetes objects",
        "default-model-config is not among",
        "add a ToolServer kagent-tool-server",
    ] {
        assert!(stderr(&output).contains(note), "{}", stderr(&output));
    }
}

#[tokio::test]
async fn slips_are_named_in_the_users_own_terms() {
    let kagents = list(&[theirs(
        "Agent",
        "my.clerk",
        json!({"declarative": {"systemMessage": "Help."}}),
    )]);
    let ours = |spec| list(&[crate::support::agent("helper", spec)]);
    for (args, input, words) in [
        ("import -f -", kagents.clone(), "metadata.name: must be"),
        ("compile -f -", kagents, "`cardinal import`"),
        (
            "compile -f -",
            ours(json!({"budget": {"perDay": {"tokens": "1e+06"}}})),
            "write 1000000",
        ),
        (
            "compile -f -",
            ours(json!({"budget": {"perDay": {"tokens": "5M"}}})),
            "write 5000000",
        ),
        (
            "compile -f -",
            ours(json!({"storage": {"retention": "30d"}})),
            "ModelConfig \"model\" does not exist",
        ),
        (
            "usage --from 2026-12-01T00:00:00+09:00",
            String::new(),
            "write it as 2027-01-15",
        ),
    ] {
        let output = execute(CARDINAL, &args.split(' ').collect::<Vec<_>>(), &input).await;
        assert!(stderr(&output).contains(words), "{args}: {}", stderr(&output));
    }
}
