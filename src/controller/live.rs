//! The objects that make up agents, as the cluster has them. They are kept as text, which takes a
//! seventh of the memory.

use std::sync::Arc;

use kube::{ResourceExt, api::DynamicObject};

use super::{Key, cache::Cache};

pub(super) struct Packed {
    name: String,
    json: Box<str>,
}

impl Packed {
    pub fn of(object: DynamicObject) -> Self {
        Self {
            name: object.name_any(),
            json: serde_json::to_string(&object).unwrap_or_default().as_str().into(),
        }
    }

    fn unpack(&self) -> Option<Arc<DynamicObject>> {
        serde_json::from_str(&self.json).ok()
    }
}

impl Cache<Packed> {
    pub fn object(&self, agent: &Key, name: &str) -> Option<Arc<DynamicObject>> {
        self.get(agent, name)?.unpack()
    }

    /// Those of the Agent's that have a wanted name.
    pub fn objects(&self, agent: &Key, is_wanted: impl Fn(&str) -> bool) -> Vec<Arc<DynamicObject>> {
        self.of(agent).iter().filter(|it| is_wanted(&it.name)).filter_map(|it| it.unpack()).collect()
    }
}
