//! The settings that an installation gives to Agents which leave them out.

use std::{borrow::Cow, str::FromStr};

use serde_json::{Map, Value, json};

use super::{
    drop_nulls,
    manifests::{
        AGENT_RULES,
        validate::{Rules, json_schema},
    },
};
use crate::api::{API_VERSION, Agent, Resources};

/// Each is an object whose fields are defaults one by one.
const SECTIONS: [&str; 3] = ["/deployment", "/budget/perTask", "/storage"];
/// What makes sense for one Agent only.
const EXCLUDED: [&str; 9] = [
    "deployment.name",
    "deployment.replicas",
    "deployment.image",
    "deployment.serviceAccountName",
    "budget.perDay",
    "budget.perMonth",
    "storage.ephemeral",
    "storage.postgres.schema",
    "storage.postgres.adoptVolume",
];
const STORES: [&str; 3] = ["volume", "postgres", "ephemeral"];

/// Part of an Agent's spec.
#[derive(Clone, Debug, Default)]
pub struct AgentDefaults(Value);

impl FromStr for AgentDefaults {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        let mut defaults: Value = serde_json::from_str(json).map_err(|error| error.to_string())?;
        drop_nulls(&mut defaults);
        let mut violations = Rules::of_schema(Self::json_schema()).check(&defaults);
        if violations.is_empty() {
            let mut spec = defaults.clone();
            ["description", "systemMessage", "modelConfig"]
                .iter()
                .for_each(|field| spec[field] = "a".into());
            let sample =
                json!({"apiVersion": API_VERSION, "kind": "Agent", "metadata": {"name": "a"}, "spec": spec});
            violations = AGENT_RULES.check(&sample);
        }
        violations.first().map_or(Ok(Self(defaults)), |it| {
            Err(format!("{}: {}", it.field, it.message))
        })
    }
}

impl AgentDefaults {
    pub fn json_schema() -> Value {
        let mut all = json_schema::<Agent>()["properties"]["spec"]["properties"].take();
        let mut schema = json!({"type": "object", "additionalProperties": false});
        for name in SECTIONS.iter().filter_map(|section| section.split('/').nth(1)) {
            schema["properties"][name] = all[name].take();
        }
        for field in EXCLUDED {
            let (parent, name) = field.rsplit_once('.').unwrap_or_default();
            let parent = parent
                .split('.')
                .fold(&mut schema, |node, name| &mut node["properties"][name]);
            parent["properties"]
                .as_object_mut()
                .map(|fields| fields.remove(name));
        }
        schema
    }

    /// An Agent that `has_claim` stays on it, so that a new default hides nobody's tasks. The defaults are
    /// for teams, and so not for a pod that holds the platform's key.
    pub fn apply<'a>(&self, agent: &'a Agent, has_claim: bool) -> Cow<'a, Agent> {
        if self.0.as_object().is_none_or(Map::is_empty) || agent.stands_in_for().is_some() {
            return Cow::Borrowed(agent);
        }
        let mut spec = json!(agent.spec);
        let keeps_store = has_claim || STORES.iter().any(|store| spec["storage"].get(store).is_some());
        let has_teams_image = agent.spec.container.is_some() || agent.hosted_tools().is_some();
        for section in SECTIONS {
            for (field, value) in self
                .0
                .pointer(section)
                .and_then(Value::as_object)
                .into_iter()
                .flatten()
            {
                let place = section
                    .split('/')
                    .skip(1)
                    .fold(&mut spec, |node, name| &mut node[name]);
                match place.get_mut(field) {
                    // They may give a cloud role that is meant for the model.
                    _ if has_teams_image && field.starts_with("serviceAccount") => {}
                    Some(own) if section == "/deployment" => merge(field, own, value),
                    None if !(keeps_store && STORES.contains(&&**field)) => place[field] = value.clone(),
                    _ => {}
                }
            }
        }
        serde_json::from_value(spec).map_or(Cow::Borrowed(agent), |spec| {
            Cow::Owned(Agent {
                spec,
                ..agent.clone()
            })
        })
    }
}

/// Adds the entries of a default that the Agent's own setting has no key or name for.
fn merge(field: &str, own: &mut Value, default: &Value) {
    match (field, &mut *own, default) {
        ("resources", ..) => {
            let read = |value: &Value| serde_json::from_value::<Resources>(value.clone()).unwrap_or_default();
            *own = json!(read(own).or(&read(default)));
        }
        (
            "labels" | "annotations" | "serviceAccountAnnotations" | "nodeSelector",
            Value::Object(own),
            Value::Object(default),
        ) => {
            for (key, value) in default {
                own.entry(key).or_insert_with(|| value.clone());
            }
        }
        ("env" | "imagePullSecrets", Value::Array(own), Value::Array(default)) => {
            let is_new = |entry: &&Value| own.iter().all(|known| known["name"] != entry["name"]);
            let new: Vec<_> = default.iter().filter(is_new).cloned().collect();
            own.splice(..0, new);
        }
        _ => {}
    }
}

#[test]
fn an_agents_own_setting_keeps_the_defaults_other_keys() {
    let defaults = json!({"deployment": {"env": [{"name": "HTTPS_PROXY", "value": "p"}, {"name": "A", "value": "1"}], "resources": {"requests": {"cpu": "1"}}, "labels": {"a": "1"}}});
    let own = json!({"env": [{"name": "A", "value": "2"}], "resources": {"limits": {"cpu": "2"}}, "labels": {"b": "2"}});
    let spec = json!({"description": "d", "systemMessage": "s", "modelConfig": "m", "deployment": own});
    let agent = Agent::new("a", serde_json::from_value(spec).unwrap());
    let merged = json!(AgentDefaults(defaults).apply(&agent, false).spec.deployment);
    assert_eq!(
        merged["env"],
        json!([{"name": "HTTPS_PROXY", "value": "p"}, {"name": "A", "value": "2"}])
    );
    assert_eq!(
        merged["resources"],
        json!({"requests": {"cpu": "1"}, "limits": {"cpu": "2"}})
    );
    assert_eq!(merged["labels"], json!({"a": "1", "b": "2"}));
}
