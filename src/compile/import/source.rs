//! A kagent object, from which fields are taken.

use serde_json::Value;

use super::text;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weight {
    /// Nothing that the agent does changes.
    Note,
    /// Behaviour or safety changes, which the user may accept.
    Loss,
    /// The result would not work.
    Fault,
}

#[derive(Clone, Debug)]
pub struct Remark {
    pub weight: Weight,
    pub field: String,
    pub text: String,
}

/// Fields that are left behind with no effect on what an agent does. All others are losses.
const HARMLESS: [(&str, &str); 16] = [
    ("spec.deployment.initContainer", "Cardinal adds its own adapter"),
    ("spec.description", "a ToolServer has none"),
    ("spec.terminateOnClose", "sessions are always ended"),
    (
        "spec.allowedNamespaces",
        "references stay in the namespace, and spec.access says who may call",
    ),
    ("spec.provider", "the card names no organisation"),
    ("spec.declarative.runtime", "there is one runtime"),
    ("spec.declarative.stream", "models are always streamed"),
    (
        "spec.declarative.deployment.imageRegistry",
        "the chart names the image",
    ),
    ("spec.declarative.deployment.imagePullPolicy", "the chart sets it"),
    (
        "spec.declarative.deployment.deploymentAnnotations",
        "deployment.annotations goes on the pods too",
    ),
    (
        "spec.declarative.deployment.serviceAccountConfig.labels",
        "the ServiceAccount takes none",
    ),
    (
        "spec.declarative.a2aConfig.skills.inputModes",
        "the card lists what the model takes",
    ),
    (
        "spec.declarative.a2aConfig.skills.outputModes",
        "the card lists what the agent gives",
    ),
    ("spec.bedrock.connectTimeout", "it is always 10 s"),
    ("spec.bedrock.cacheTTL", "it has no effect without promptCaching"),
    ("spec.tls.disableSystemCAs", "caSecretRef always replaces them"),
];

pub(super) struct Source {
    /// Empty if neither the object nor the user has named one.
    pub namespace: String,
    pub name: String,
    rest: Value,
    pub remarks: Vec<Remark>,
}

impl Remark {
    /// The field with no positions in it, as users name it.
    pub fn general_field(&self) -> String {
        self.field
            .split('[')
            .map(|part| part.rsplit(']').next().unwrap_or(part))
            .collect()
    }
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.iter().all(is_blank),
        Value::Object(fields) => fields.values().all(is_blank),
        _ => false,
    }
}

fn pointer(field: &str) -> String {
    format!("/{}", field.replace(['.', '['], "/").replace(']', ""))
}

impl Source {
    pub fn of(object: &Value, namespace: &str) -> Self {
        let name = text(&object["metadata"]["name"]).into();
        let rest = serde_json::json!({"spec": object["spec"]});
        Self {
            namespace: namespace.into(),
            name,
            rest,
            remarks: Vec::new(),
        }
    }

    pub fn peek(&self, field: &str) -> &Value {
        self.rest.pointer(&pointer(field)).unwrap_or(&Value::Null)
    }

    /// Null if it is missing or blank.
    pub fn take(&mut self, field: &str) -> Value {
        self.rest
            .pointer_mut(&pointer(field))
            .map(Value::take)
            .filter(|value| {
                !is_blank(value)
                    || value
                        .as_object()
                        .is_some_and(|fields| fields.values().any(Value::is_string))
            })
            .unwrap_or_default()
    }

    pub fn take_text(&mut self, field: &str) -> Option<String> {
        match self.take(field) {
            Value::Null => None,
            Value::String(text) => Some(text),
            other => Some(other.to_string()),
        }
    }

    /// The fields of a list's items.
    pub fn items(&self, field: &str) -> Vec<String> {
        (0..self.peek(field).as_array().map_or(0, Vec::len))
            .map(|index| format!("{field}[{index}]"))
            .collect()
    }

    pub fn remark(&mut self, weight: Weight, field: &str, text: impl Into<String>) {
        self.remarks.push(Remark {
            weight,
            field: field.into(),
            text: text.into(),
        });
    }

    pub fn lose(&mut self, field: &str, text: impl Into<String>) {
        self.take(field);
        self.remark(Weight::Loss, field, text);
    }

    /// With a remark on every field that was not taken.
    pub fn finish(mut self) -> Vec<Remark> {
        let spec = self.rest["spec"].take();
        self.name_leftovers("spec".into(), &spec);
        self.remarks
    }

    fn name_leftovers(&mut self, field: String, value: &Value) {
        let mut remark = Remark {
            weight: Weight::Loss,
            field,
            text: "Cardinal has no such setting".into(),
        };
        let general = remark.general_field();
        let was_opened = |fields: &serde_json::Map<_, _>| {
            ["spec", "spec.declarative.context"].contains(&&*general)
                || fields.values().any(Value::is_null)
                || HARMLESS
                    .iter()
                    .any(|(known, _)| known.starts_with(&format!("{general}.")))
                || general.matches('.').count() == 1 && general != "spec.skills" && general != "spec.sandbox"
        };
        match (value, HARMLESS.iter().find(|(known, _)| *known == general)) {
            (Value::Null | Value::Bool(false), _) => {}
            // An empty object may switch a feature on.
            (Value::Object(_), None) if general.ends_with(".memory") || general.ends_with(".compaction") => {
                self.remarks.push(remark)
            }
            (_, Some((_, why))) if !is_blank(value) => {
                remark.weight = Weight::Note;
                remark.text = format!("left out, as {why}");
                self.remarks.push(remark);
            }
            (Value::Object(fields), None) if was_opened(fields) => fields
                .iter()
                .for_each(|(name, inner)| self.name_leftovers(format!("{}.{name}", remark.field), inner)),
            (Value::Array(items), None)
                if items
                    .iter()
                    .all(|item| item.is_null() || item.as_object().is_some_and(was_opened)) =>
            {
                items
                    .iter()
                    .enumerate()
                    .for_each(|(index, item)| self.name_leftovers(format!("{}[{index}]", remark.field), item))
            }
            _ => self.remarks.extend((!is_blank(value)).then_some(remark)),
        }
    }
}
