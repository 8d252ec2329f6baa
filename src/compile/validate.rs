//! Runs a CRD's own schema and CEL rules on a manifest, as the API server would.

use jsonschema::{ValidationError, error::ValidationErrorKind};
use kube::{CustomResourceExt, core::cel};
use serde_json::{Value, json};

use crate::api::{definition, each_child};

/// What is wrong with one field.
pub struct Violation {
    pub field: String,
    pub message: String,
}

pub struct Rules {
    source: Value,
    schema: jsonschema::Validator,
    cel: cel::CompiledSchema,
    evaluator: cel::Validator,
}

impl Rules {
    pub fn of<K: CustomResourceExt>() -> Self {
        let mut schema = definition::<K>()["spec"]["versions"][0]["schema"]["openAPIV3Schema"].take();
        // The API server ignores a status that is applied.
        schema["properties"]["status"] = json!({});
        let cel = cel::compile_schema(&schema);
        for field in ["apiVersion", "kind", "metadata"] {
            schema["properties"][field] = json!({});
        }
        to_json_schema(&mut schema);
        let (source, schema) =
            (schema.clone(), jsonschema::draft7::new(&schema).expect("the tests compile every CRD's schema"));
        Self { source, schema, cel, evaluator: cel::Validator::new() }
    }

    pub fn check(&self, object: &Value) -> Vec<Violation> {
        let violations: Vec<_> =
            self.schema.iter_errors(object).flat_map(|error| describe(error, &self.source)).collect();
        // CEL rules assume the right types.
        if !violations.is_empty() {
            return violations;
        }
        let broken = self.evaluator.validate_compiled(&self.cel, object, None).err();
        let broken = broken.into_iter().flat_map(cel::ValidationErrors::into_vec);
        broken.map(|error| Violation { field: error.field_path, message: error.message }).collect()
    }
}

/// Spells out what the API server takes as given.
fn to_json_schema(schema: &mut Value) {
    each_child(schema, to_json_schema);
    if schema.get("x-kubernetes-int-or-string").is_some() {
        schema["type"] = json!(["integer", "string"]);
    }
    if schema["type"] == "object"
        && ["additionalProperties", "x-kubernetes-preserve-unknown-fields"]
            .iter()
            .all(|open| schema.get(open).is_none())
    {
        schema["additionalProperties"] = false.into();
    }
}

fn describe(error: ValidationError, schema: &Value) -> Vec<Violation> {
    let mut path = String::new();
    for segment in error.instance_path().as_str().split('/').skip(1) {
        match segment.parse::<usize>() {
            Ok(index) => path += &format!("[{index}]"),
            Err(_) => path += &format!(".{}", segment.replace("~1", "/")),
        }
    }
    let at = |field: &str, message: String| Violation {
        field: format!("{path}.{field}").trim_matches('.').into(),
        message,
    };
    match error.kind() {
        ValidationErrorKind::AdditionalProperties { unexpected } => {
            unexpected.iter().map(|field| at(field, "unknown field".into())).collect()
        }
        ValidationErrorKind::Required { property } => {
            vec![at(property.as_str().unwrap_or_default(), "required field is missing".into())]
        }
        ValidationErrorKind::MinProperties { .. }
            if path.ends_with("perDay") || path.ends_with("perMonth") =>
        {
            vec![at("", "set tokens or cost".into())]
        }
        // These four otherwise appear only in the schema of a decimal, where they rule out other types.
        ValidationErrorKind::Not { .. }
        | ValidationErrorKind::MinProperties { .. }
        | ValidationErrorKind::MaxProperties { limit: 0 }
        | ValidationErrorKind::MaxItems { limit: 0 } => vec![at("", "must be a number".into())],
        _ => {
            let value = error.instance().to_string();
            let shown = if value.len() <= 80 { &value } else { "the value" };
            let node = error
                .schema_path()
                .as_str()
                .rsplit_once('/')
                .and_then(|(node, _keyword)| schema.pointer(node));
            let message = match (error.kind(), node.and_then(|node| node.get("example"))) {
                (ValidationErrorKind::Pattern { .. } | ValidationErrorKind::Type { .. }, Some(example)) => {
                    format!("{shown} is not of the right form, such as {example}")
                }
                _ => error.masked_with(shown).to_string(),
            };
            vec![at("", message)]
        }
    }
}
