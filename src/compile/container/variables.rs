//! The environment in which an image finds its port and its model.

use k8s_openapi::api::core::v1::EnvVar;

use crate::api::{AgentContainer, Container, McpTransport, ModelConfigSpec, Provider};

pub const PYTHON_HOOK: &str = include_str!("sitecustomize.py");
pub const PYTHON_HOOK_FILE: &str = "sitecustomize.py";
/// SDKs refuse to start without a key. The proxy ignores it.
const NO_KEY: &str = "cardinal-holds-the-key";

/// For an Agent's image. `hook_dir` has `PYTHON_HOOK_FILE`, if the container asks for it.
pub fn agent_variables(
    spec: &AgentContainer,
    model: &ModelConfigSpec,
    proxy_url: &str,
    hook_dir: &str,
) -> Vec<EnvVar> {
    let ours = model_variables(model, proxy_url)
        .into_iter()
        .map(|(name, value)| plain(name, &value));
    let mut variables = latest_of_each(ours.chain(listening_variables(&spec.container)));
    if spec.instrument.is_some() {
        let own = variables
            .extract_if(.., |it| it.name == "PYTHONPATH")
            .last()
            .and_then(|it| it.value);
        variables.push(plain(
            "PYTHONPATH",
            &own.iter()
                .fold(hook_dir.into(), |path, own| format!("{path}:{own}")),
        ));
    }
    variables
}

/// To a stdio server, `HOST` and `PORT` may be those of its database.
pub fn tool_variables(container: &Container, transport: McpTransport) -> Vec<EnvVar> {
    match transport {
        McpTransport::Http => listening_variables(container),
        McpTransport::Stdio => latest_of_each(container.env.iter().cloned()),
    }
}

/// Where a server is to listen, and then the container's own variables.
fn listening_variables(container: &Container) -> Vec<EnvVar> {
    let ours = [
        plain("PORT", &container.port().to_string()),
        plain("HOST", "127.0.0.1"),
    ];
    latest_of_each(ours.into_iter().chain(container.env.iter().cloned()))
}

/// Only those of the model's own provider, as some frameworks choose one by the keys that they find.
fn model_variables(model: &ModelConfigSpec, url: &str) -> Vec<(&'static str, String)> {
    let all = |names: &[&'static str], value: &str| {
        names
            .iter()
            .map(|name| (*name, value.to_owned()))
            .collect::<Vec<_>>()
    };
    let openai = || {
        [
            all(&["OPENAI_BASE_URL", "OPENAI_API_BASE"], &format!("{url}/v1")),
            all(&["OPENAI_API_KEY"], NO_KEY),
        ]
        .concat()
    };
    let gemini = || {
        [
            all(&["GOOGLE_GEMINI_BASE_URL"], url),
            all(&["GOOGLE_API_KEY", "GEMINI_API_KEY"], NO_KEY),
        ]
        .concat()
    };
    let own = match model.provider {
        Provider::OpenAI => vec![openai()],
        Provider::AzureOpenAI => vec![
            openai(),
            all(&["AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE"], url),
            all(&["AZURE_OPENAI_API_KEY", "AZURE_API_KEY"], NO_KEY),
        ],
        Provider::Anthropic => vec![
            all(&["ANTHROPIC_BASE_URL"], url),
            all(&["ANTHROPIC_API_KEY"], NO_KEY),
        ],
        Provider::Gemini => vec![gemini()],
        Provider::VertexAI if model.is_claude() => vec![all(&["ANTHROPIC_VERTEX_BASE_URL"], url)],
        Provider::VertexAI => vec![gemini(), all(&["GOOGLE_VERTEX_BASE_URL"], url)],
        Provider::Bedrock => vec![
            all(
                &["AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "ANTHROPIC_BEDROCK_BASE_URL"],
                url,
            ),
            all(&["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], NO_KEY),
            all(
                &["AWS_REGION", "AWS_DEFAULT_REGION"],
                model.bedrock.as_ref().map_or("", |it| &it.region),
            ),
        ],
        Provider::Ollama => vec![all(&["OLLAMA_HOST", "OLLAMA_API_BASE"], url)],
    };
    [own.concat(), all(&["CARDINAL_MODEL_URL"], url)].concat()
}

fn plain(name: &str, value: &str) -> EnvVar {
    EnvVar {
        name: name.into(),
        value: Some(value.into()),
        value_from: None,
    }
}

/// A server-side apply refuses a name that comes twice.
fn latest_of_each(variables: impl Iterator<Item = EnvVar>) -> Vec<EnvVar> {
    let mut latest: Vec<EnvVar> = Vec::new();
    for variable in variables {
        latest.retain(|earlier| earlier.name != variable.name);
        latest.push(variable);
    }
    latest
}
