//! Turns kagent's `v1alpha2` objects into Cardinal's. Each field is taken out as it is carried over, so
//! whatever is left has been lost, and is named.

mod agent;
mod container;
mod deployment;
mod model;
mod source;
mod tools;

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use self::source::Source;
pub use self::source::{Remark, Weight};
use super::{drop_nulls, manifests::rules_of};
use crate::api::API_VERSION;

const GROUP: &str = "kagent.dev";
const VERSION: &str = "kagent.dev/v1alpha2";
/// What a cluster or a tool has noted about the kagent object itself.
const TRACKING_ANNOTATIONS: [&str; 3] = [
    "kubectl.kubernetes.io/last-applied-configuration",
    "argocd.argoproj.io/tracking-id",
    "meta.helm.sh/",
];

pub struct ImportSettings {
    /// Of the objects that name none. It may be empty.
    pub namespace: String,
    /// Added to the names of the Deployment, Service and ServiceAccount, as kagent's have the Agent's.
    pub suffix: String,
}

#[derive(Default)]
pub struct Imported {
    pub objects: Vec<Value>,
    /// Each with the position of the object that it is about.
    pub remarks: Vec<(usize, Remark)>,
}

/// The objects that were given, and what has come of them.
struct Inventory<'a> {
    settings: &'a ImportSettings,
    by_name: HashMap<(&'a str, &'a str, &'a str), &'a Value>,
    /// ToolServers for what kagent reaches without one, by namespace and name.
    extra_servers: BTreeMap<(String, String), Value>,
    /// The ServiceAccounts of other namespaces that delegate to each Agent.
    callers: BTreeMap<(String, String), Vec<Value>>,
}

impl<'a> Inventory<'a> {
    fn find(&self, kind: &str, namespace: &str, name: &str) -> Option<&'a Value> {
        self.by_name.get(&(kind, namespace, name)).copied()
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn namespace_of<'a>(object: &'a Value, settings: &'a ImportSettings) -> &'a str {
    object["metadata"]["namespace"]
        .as_str()
        .filter(|name| !name.is_empty())
        .unwrap_or(&settings.namespace)
}

pub fn import(objects: &[Value], settings: &ImportSettings) -> Imported {
    let is_known =
        |object: &&Value| object["apiVersion"] == "v1" || text(&object["apiVersion"]).starts_with(GROUP);
    let keys = objects.iter().filter(is_known).map(|it| {
        (
            text(&it["kind"]),
            namespace_of(it, settings),
            text(&it["metadata"]["name"]),
        )
    });
    let by_name = keys.zip(objects.iter().filter(is_known)).collect();
    let mut inventory = Inventory {
        settings,
        by_name,
        extra_servers: BTreeMap::new(),
        callers: BTreeMap::new(),
    };
    let mut imported = Imported::default();
    let mut converted = Vec::new();
    for (position, object) in objects.iter().enumerate() {
        let mut source = Source::of(object, namespace_of(object, settings));
        let new = convert(object, &mut source, &mut inventory);
        let remarks = if new.is_some() {
            source.finish()
        } else {
            source.remarks
        };
        imported
            .remarks
            .extend(remarks.into_iter().map(|remark| (position, remark)));
        converted.extend(new.is_some().then_some(position));
        imported.objects.push(new.unwrap_or_else(|| object.clone()));
    }
    for position in converted {
        let object = &mut imported.objects[position];
        let namespace = namespace_of(object, settings).to_owned();
        let name = text(&object["metadata"]["name"]).to_owned();
        if object["kind"] == "Agent"
            && let Some(accounts) = inventory.callers.remove(&(namespace.clone(), name))
        {
            object["spec"]["access"] = json!({"namespaces": [namespace], "serviceAccounts": accounts});
        }
        let violations = rules_of(text(&object["kind"]))
            .into_iter()
            .flat_map(|rules| rules.check(object));
        let violations: Vec<_> = violations.collect();
        let name = text(&object["metadata"]["name"]);
        let remark = |it: &super::manifests::validate::Violation| {
            // The workload's name is made from the object's.
            let is_name =
                ["", "metadata.name", "spec.deployment.name"].contains(&&*it.field) && !is_service_name(name);
            let (field, text) = match is_name {
                true => (
                    "metadata.name",
                    "must be at most 63 lowercase letters, digits and hyphens, and begin with a letter"
                        .into(),
                ),
                false => ("", format!("as imported, {}: {}", it.field, it.message)),
            };
            Remark {
                weight: Weight::Fault,
                field: field.into(),
                text,
            }
        };
        let mut remarks: Vec<_> = violations.iter().map(remark).collect();
        remarks.dedup_by(|a, b| a.text == b.text);
        let remarks = remarks.into_iter();
        imported.remarks.extend(remarks.map(|remark| (position, remark)));
    }
    imported.objects.extend(inventory.extra_servers.into_values());
    imported
}

fn is_service_name(name: &str) -> bool {
    name.len() <= 63
        && name.starts_with(|first: char| first.is_ascii_lowercase())
        && !name.ends_with('-')
        && name
            .chars()
            .all(|letter| letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '-')
}

/// `None` for an object that passes through.
fn convert(object: &Value, source: &mut Source, inventory: &mut Inventory) -> Option<Value> {
    let version = text(&object["apiVersion"]);
    let kind = text(&object["kind"]);
    let (kind, spec) = match kind {
        _ if version.split('/').next() != Some(GROUP) => return None,
        "Agent" | "ModelConfig" | "RemoteMCPServer" if version != VERSION => {
            source.remark(
                Weight::Fault,
                "apiVersion",
                format!("only {VERSION} can be imported; `kubectl get` gives that"),
            );
            return None;
        }
        "Agent" if object["spec"]["type"] == "BYO" => ("Agent", agent::own_image_spec(source, inventory)),
        "MCPServer" => ("ToolServer", tools::hosted_spec(source)),
        "Agent" => ("Agent", agent::spec(source, inventory)),
        "ModelConfig" => ("ModelConfig", model::spec(source, inventory)),
        "RemoteMCPServer" => ("ToolServer", tools::server_spec(source, inventory)),
        _ => {
            source.remark(
                Weight::Note,
                "kind",
                "Cardinal has no such kind, so it stays with kagent",
            );
            return None;
        }
    };
    let mut metadata = json!({});
    for field in ["name", "namespace", "labels", "annotations"] {
        metadata[field] = object["metadata"][field].clone();
    }
    if object["kind"] == "MCPServer" {
        metadata["name"] = tools::hosted_name(&source.namespace, &source.name, inventory).into();
    }
    if let Some(annotations) = metadata["annotations"].as_object_mut() {
        annotations.retain(|key, _| !TRACKING_ANNOTATIONS.iter().any(|prefix| key.starts_with(prefix)));
    }
    Some(resource(kind, metadata, spec))
}

fn resource(kind: &str, metadata: Value, spec: Value) -> Value {
    let mut object = json!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec});
    drop_nulls(&mut object);
    object
}

/// Null unless it says something.
fn section(mut value: Value) -> Value {
    drop_nulls(&mut value);
    let is_empty = match &value {
        Value::Object(fields) => fields.is_empty(),
        Value::Array(items) => items.is_empty(),
        _ => false,
    };
    if is_empty { Value::Null } else { value }
}
