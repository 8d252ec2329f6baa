//! An Agent: declarative, or with an image of its own.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Value, json};

use super::{Inventory, Source, Weight, container, deployment, section, text, tools};
use crate::compile::prompt::INCLUDE;

const DEFAULT_MODEL_CONFIG: &str = "default-model-config";
const MODEL_CONFIG: &str = "spec.declarative.modelConfig";
pub(super) fn spec(source: &mut Source, inventory: &mut Inventory) -> Value {
    source.take("spec.type");
    let description = source.take_text("spec.description");
    let (system_message, prompt_sources) = prompt(source, description.as_deref().unwrap_or_default());
    let deployment = deployment::spec(source, "spec.declarative.deployment", &inventory.settings.suffix);
    let account = deployment
        .get("serviceAccountName")
        .or(deployment.get("name"))
        .map_or(&*source.name, text)
        .to_owned();
    let tools: Vec<_> = source
        .items("spec.declarative.tools")
        .iter()
        .filter_map(|field| tools::reference(source, field, &account, inventory))
        .collect();
    let skills: Vec<_> = source
        .items("spec.declarative.a2aConfig.skills")
        .iter()
        .map(|field| skill(source, field))
        .collect();
    let model = source
        .take_text(MODEL_CONFIG)
        .unwrap_or(DEFAULT_MODEL_CONFIG.into());
    if inventory.find("ModelConfig", &source.namespace, &model).is_none() {
        let why = format!(
            "ModelConfig {model} is not among the files; add it to them with `kubectl get modelconfigs.kagent.dev {model} -o yaml`, or write a ModelConfig of that name"
        );
        source.remark(Weight::Note, MODEL_CONFIG, why);
    }

    json!({
        "description": description.unwrap_or_else(|| format!("The agent {}.", source.name)),
        "systemMessage": system_message,
        "promptSources": section(prompt_sources.into()),
        "modelConfig": model,
        "tools": section(tools.into()),
        "askUser": true,
        "skills": section(skills.into()),
        "card": card(source),
        "deployment": deployment,
    })
}

pub(super) fn own_image_spec(source: &mut Source, inventory: &Inventory) -> Value {
    source.take("spec.type");
    let (container, key) = container::of_agent(source);
    let has_key = |model: &Value| key.is_some() && model["spec"]["apiKeySecret"].as_str() == key.as_deref();
    let models = inventory.by_name.iter().filter(|((kind, namespace, _), model)| {
        *kind == "ModelConfig" && *namespace == source.namespace && has_key(model)
    });
    let model = models
        .map(|((.., name), _)| *name)
        .min()
        .unwrap_or(DEFAULT_MODEL_CONFIG);
    let (weight, advice) = match inventory.find("ModelConfig", &source.namespace, model) {
        Some(found) if has_key(found) => (Weight::Note, "it has the image's key"),
        Some(_) => (
            Weight::Loss,
            "no ModelConfig has the image's key, so check modelConfig",
        ),
        None => (
            Weight::Loss,
            "that is not among the files, so write one for the image's provider",
        ),
    };
    source.remark(
        weight,
        "spec.byo",
        format!("the image's model calls now go to ModelConfig {model}, whatever model they name; {advice}"),
    );
    json!({
        "description": source.take_text("spec.description").unwrap_or_else(|| format!("The agent {}.", source.name)),
        "modelConfig": model,
        "container": container,
        "card": card(source),
        "deployment": deployment::spec(source, container::OF_AGENT, &inventory.settings.suffix),
    })
}

fn card(source: &mut Source) -> Value {
    section(
        json!({"version": source.take_text("spec.version"), "iconUrl": source.take("spec.iconUrl"), "documentationUrl": source.take("spec.documentationUrl")}),
    )
}

fn prompt(source: &mut Source, description: &str) -> (Option<String>, Vec<Value>) {
    static ACTION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?s)(?:\s*\{\{-\s|\{\{)\s*(.*?)\s*(?:\s-\}\}\s*|\}\})").expect("the tests use it")
    });
    let field = "spec.declarative.systemMessage";
    let from = "spec.declarative.systemMessageFrom";
    let is_template = source.peek("spec.declarative.promptTemplate").is_object();
    let mut sources = Vec::new();
    for field in source.items("spec.declarative.promptTemplate.dataSources") {
        let [name, alias, ..] =
            ["name", "alias", "kind", "apiGroup"].map(|part| source.take(&format!("{field}.{part}")));
        sources.push(json!({"configMap": name, "alias": alias}));
    }
    let mut message = source.take_text(field);
    if message.is_none()
        && let Value::Object(reference) = source.take(from)
    {
        let [kind, name, key] = ["type", "name", "key"].map(|part| reference.get(part).map_or("", text));
        if kind != "ConfigMap" {
            source.remark(
                Weight::Fault,
                from,
                "a prompt cannot come from a Secret; move it to a ConfigMap",
            );
        } else if is_template {
            source.remark(
                Weight::Loss,
                from,
                "a fragment is plain text, so template actions in that ConfigMap are not run",
            );
        }
        sources.push(json!({"configMap": name, "alias": "prompt"}));
        return (Some(format!("{{{{include \"prompt/{key}\"}}}}")), sources);
    }
    if let Some(template) = message.as_mut()
        && is_template
    {
        let mut unknown = Vec::new();
        let expand = |action: &Captures| match &action[1] {
            ".AgentName" => source.name.clone(),
            ".AgentNamespace" if !source.namespace.is_empty() => source.namespace.clone(),
            ".Description" => description.into(),
            other => {
                unknown.extend((!INCLUDE.is_match(&action[0])).then(|| other.to_owned()));
                action[0].into()
            }
        };
        *template = ACTION.replace_all(template, expand).into_owned();
        for action in unknown {
            let why = match &*action {
                ".AgentNamespace" => "the namespace is unknown; pass -n".into(),
                _ => format!("only include is run, so {{{{{action:.60}}}}} would reach the model as it is"),
            };
            source.remark(Weight::Loss, field, why);
        }
    }
    (message, sources)
}

fn skill(source: &mut Source, field: &str) -> Value {
    let [id, name, description, tags, examples] =
        ["id", "name", "description", "tags", "examples"].map(|part| source.take(&format!("{field}.{part}")));
    let or_name = |value: Value| if value.is_null() { name.clone() } else { value };
    json!({"id": or_name(id), "name": name, "description": or_name(description), "tags": tags, "examples": examples})
}
