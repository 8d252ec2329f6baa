//! The objects that make up agents, as the cluster has them. They are kept as text, which takes a
//! seventh of the memory.

use std::sync::Arc;

use kube::api::DynamicObject;

use super::{Key, cache::Cache};

pub(super) struct Packed(Box<str>);

impl Packed {
    pub fn of(object: DynamicObject) -> Self {
        Self(serde_json::to_string(&object).unwrap_or_default().as_str().into())
    }

    fn unpack(&self) -> Option<Arc<DynamicObject>> {
        serde_json::from_str(&self.0).ok()
    }
}

impl Cache<Packed> {
    pub fn object(&self, agent: &Key, name: &str) -> Option<Arc<DynamicObject>> {
        self.get(agent, name)?.unpack()
    }

    pub fn objects(&self, agent: &Key, is_wanted: impl Fn(&str) -> bool) -> Vec<Arc<DynamicObject>> {
        self.named(agent, is_wanted).iter().filter_map(|it| it.unpack()).collect()
    }
}
