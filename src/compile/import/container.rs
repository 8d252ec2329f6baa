//! The image of a bring-your-own Agent, or of an MCPServer.

use serde_json::{Value, json};

use super::{Source, Weight, deployment::take_security, section, text};

pub(super) const OF_AGENT: &str = "spec.byo.deployment";
pub(super) const OF_SERVER: &str = "spec.deployment";
pub(super) const MCP_SERVER_PORT: u64 = 3000;
const KAGENT_URL: &str = "http://kagent-controller.kagent:8083";
/// Cardinal sets these. The image's own would take its calls, or the key, around the books.
const MODEL_VARIABLES: [&str; 13] = [
    "OPENAI_API_KEY",
    "OPENAI_BASE_URL",
    "OPENAI_API_BASE",
    "AZURE_OPENAI_API_KEY",
    "AZURE_OPENAI_ENDPOINT",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_BASE_URL",
    "GOOGLE_API_KEY",
    "GEMINI_API_KEY",
    "GOOGLE_GEMINI_BASE_URL",
    "OLLAMA_HOST",
    "OLLAMA_API_BASE",
    "CARDINAL_MODEL_URL",
];
const VOLUME_KINDS: [&str; 4] = ["configMap", "secret", "emptyDir", "persistentVolumeClaim"];

/// With the name of the Secret that had its model's key.
pub(super) fn of_agent(source: &mut Source) -> (Value, Option<String>) {
    let names_kagent = |part| {
        source
            .peek(&format!("{OF_AGENT}.{part}"))
            .to_string()
            .to_lowercase()
            .contains("kagent")
    };
    let (weight, verdict) = match ["image", "cmd", "args"].into_iter().any(names_kagent) {
        true => (Weight::Loss, "it seems to be built on kagent's libraries, and so"),
        false => (Weight::Note, "if it is built on kagent's libraries, it"),
    };
    let why = format!(
        "{verdict} depends on kagent's controller, where it keeps its sessions; keep that running at KAGENT_URL, or serve the agent with its framework's own A2A support"
    );
    source.remark(weight, &format!("{OF_AGENT}.image"), why);
    source.remark(Weight::Note, OF_AGENT, "to meter tasks that run at once, set container.instrument to Python, or container.concurrentTasks to 1");
    let kagents = [("KAGENT_NAME", &*source.name), ("KAGENT_URL", KAGENT_URL)];
    let mut variables = Vec::from(kagents.map(|(name, value)| json!({"name": name, "value": value})));
    variables.push(
        json!({"name": "KAGENT_NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}),
    );
    let mut key = None;
    for field in source.items(&format!("{OF_AGENT}.env")) {
        let variable = source.take(&field);
        if MODEL_VARIABLES.contains(&text(&variable["name"])) {
            key = key.or(variable["valueFrom"]["secretKeyRef"]["name"]
                .as_str()
                .map(String::from));
            let name = text(&variable["name"]);
            let (weight, why) = match name.ends_with("_KEY") {
                true => (Weight::Note, "Cardinal holds the key"),
                false => (
                    Weight::Loss,
                    "model calls go to the ModelConfig; put the URL in its baseUrl",
                ),
            };
            source.remark(weight, &field, format!("{name} is left out, as {why}"));
        } else {
            variables.retain(|earlier| earlier["name"] != variable["name"]);
            variables.push(variable);
        }
    }
    // What is left of the list must not be read as the pod's.
    source.take(&format!("{OF_AGENT}.env"));
    let mut container = common(source, OF_AGENT);
    container["env"] = variables.into();
    container["envFrom"] = source.take(&format!("{OF_AGENT}.envFrom"));
    (container, key)
}

pub(super) fn of_server(source: &mut Source) -> Value {
    let field = |name: &str| format!("{OF_SERVER}.{name}");
    let mut container = common(source, OF_SERVER);
    if container["image"].is_null() {
        // As kagent chooses.
        container["image"] = match text(&container["command"][0]) {
            "npx" => "node:24-alpine".into(),
            "uvx" => "astral/uv:debian".into(),
            _ => Value::Null,
        };
        if let Some(image) = container["image"].as_str() {
            source.remark(
                Weight::Note,
                &field("image"),
                format!("it names no image, and gets {image}"),
            );
        }
    }
    let variables = source.take(&field("env"));
    container["env"] = section(
        variables
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, value)| json!({"name": name, "value": value}))
            .collect(),
    );
    let secrets = source.take(&field("secretRefs"));
    container["envFrom"] = section(
        secrets
            .as_array()
            .into_iter()
            .flatten()
            .map(|secret| json!({"secretRef": secret}))
            .collect(),
    );
    let [port, target_port] =
        [field("port"), "spec.httpTransport.targetPort".into()].map(|field| source.take(&field).as_u64());
    if source.take("spec.transportType") == "http" {
        container["transport"] = "HTTP".into();
        container["port"] = target_port.or(port).unwrap_or(MCP_SERVER_PORT).into();
        container["path"] = source.take("spec.httpTransport.path");
    }
    container
}

fn common(source: &mut Source, base: &str) -> Value {
    let field = |name: &str| format!("{base}.{name}");
    let mut volumes = Vec::new();
    for field in source.items(&field("volumes")) {
        let volume = source.peek(&field).clone();
        if VOLUME_KINDS.iter().any(|kind| volume[kind].is_object()) {
            source.take(&field);
            volumes.push(volume);
        } else {
            source.lose(
                &field,
                format!("a volume must be one of {}", VOLUME_KINDS.join(", ")),
            );
        }
    }
    let mut mounts = source
        .take(&field("volumeMounts"))
        .as_array()
        .cloned()
        .unwrap_or_default();
    mounts.retain(|mount| volumes.iter().any(|volume| volume["name"] == mount["name"]));
    let user = take_security(source, base);
    if user.is_null() {
        source.remark(
            Weight::Note,
            base,
            "the image now runs as user 65532; set container.runAsUser if it needs its own",
        );
    }
    json!({
        "image": source.take(&field("image")),
        "imagePullPolicy": source.take(&field("imagePullPolicy")),
        "command": source.take_text(&field("cmd")).map(|command| [command]),
        "args": source.take(&field("args")),
        "resources": section(json!({"requests": source.take(&field("resources.requests")), "limits": source.take(&field("resources.limits"))})),
        "runAsUser": user,
        "volumes": section(volumes.into()),
        "volumeMounts": section(mounts.into()),
    })
}
