//! Has an Agent's ToolServers reconciled when what they are judged by changes, and not for each report.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    api::Agent,
    bundle::{Bundle, Discovery},
    controller::{
        key::{Key, Trigger},
        workload::observation::Observation,
    },
};

#[derive(Default, PartialEq)]
pub(in crate::controller) struct ToolNews {
    servers: Vec<Key>,
    /// That of its applied bundle, and those of its pods.
    accounts: BTreeSet<String>,
    is_running: bool,
    has_reported: bool,
    discoveries: Vec<Arc<Discovery>>,
}

impl ToolNews {
    pub fn announce(
        &mut self,
        agent: &Agent,
        applied: Option<&Bundle>,
        observed: &Observation,
        trigger: &Trigger,
    ) {
        let key = |name: &str| {
            Key {
                namespace: agent.namespace_name().into(),
                name: name.into(),
            }
            .into_tools_stand_in()
        };
        let new = Self {
            servers: agent.tool_servers().map(key).collect(),
            accounts: observed
                .pods()
                .map(|pod| &pod.service_account)
                .chain(applied.map(|bundle| &bundle.admin))
                .cloned()
                .collect(),
            is_running: observed.staying_pods().any(|pod| pod.is_running),
            has_reported: observed.reports().next().is_some(),
            discoveries: observed.discoveries().cloned().collect(),
        };
        if *self != new {
            std::mem::replace(self, new).revisit(trigger);
            self.revisit(trigger);
        }
    }

    pub fn revisit(&self, trigger: &Trigger) {
        self.servers.iter().for_each(|server| trigger.agent(server));
    }
}
