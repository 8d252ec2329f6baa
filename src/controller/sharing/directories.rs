//! Who may call each shared model, and under which Budgets.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use kube::ResourceExt;

use crate::{
    accounting::Sku,
    api::{Agent, ClusterModelConfig, Labels, Spender, timestamp},
    bundle::{Directory, Tenant, TenantAgent},
    controller::{lock, watch::Watches},
};

/// An Agent's labels are in each of its rows, which must not fill its record.
const LABEL_BYTES_MAX: usize = 1024;

/// Some thousand Agents of one namespace. The others spend as plain workloads, so that no team makes it too large to send.
const NAMESPACE_BYTES_MAX: usize = 256 << 10;

pub struct Compiled {
    pub directory: Directory,
    pub fingerprint: String,
}

/// By the model's name, as of a count of edits.
#[derive(Default)]
pub struct Directories(Mutex<(u64, HashMap<String, Arc<Compiled>>)>);

impl Directories {
    pub fn of(&self, watches: &Watches, model: &ClusterModelConfig) -> Arc<Compiled> {
        let edits = *watches.edits().borrow();
        let (known_edits, known) = &mut *lock(&self.0);
        if std::mem::replace(known_edits, edits) != edits {
            known.clear();
        }
        let compiled = known.entry(model.name_any()).or_insert_with(|| {
            let directory = compile(watches, model);
            Arc::new(Compiled {
                fingerprint: directory.fingerprint(),
                directory,
            })
        });
        compiled.clone()
    }
}

fn compile(watches: &Watches, model: &ClusterModelConfig) -> Directory {
    let all_agents = watches.agents.state();
    let mut by_namespace = HashMap::<&str, BTreeMap<String, &Agent>>::new();
    for agent in all_agents.iter().flat_map(|agent| &agent.0) {
        by_namespace
            .entry(agent.namespace_name())
            .or_default()
            .insert(agent.name_any(), agent);
    }
    let mut directory = Directory::default();
    for namespace in watches.living_namespaces() {
        if !model.spec.namespace_selector.matches(namespace.labels()) {
            continue;
        }
        let name = namespace.name_any();
        let mut budgets_over = |labels: &Labels| {
            let spender = Spender {
                namespace: &name,
                namespace_labels: namespace.labels(),
                labels,
            };
            let mut ids = Vec::new();
            watches.each_budget(&name, |budget| {
                if budget.selects(spender) {
                    directory
                        .budgets
                        .entry(budget.id().into())
                        .or_insert_with(|| budget.for_agents());
                    ids.push(budget.id().to_owned());
                }
            });
            ids.sort();
            ids
        };
        let mut tenant = Tenant {
            created_at: namespace
                .creation_timestamp()
                .as_ref()
                .map(timestamp)
                .unwrap_or_default(),
            budgets: budgets_over(&Labels::new()),
            agents: BTreeMap::new(),
        };
        let mut bytes = 0;
        for (name, agent) in by_namespace.remove(name.as_str()).unwrap_or_default() {
            let entry = TenantAgent {
                name,
                labels: billed_labels(agent),
                budgets: budgets_over(agent.labels()),
            };
            bytes += serde_json::to_vec(&entry).map_or(0, |json| json.len());
            if bytes > NAMESPACE_BYTES_MAX {
                break;
            }
            tenant
                .agents
                .entry(agent.service_account_name())
                .or_default()
                .push(entry);
        }
        directory.namespaces.insert(name, tenant);
    }
    directory
}

/// The shortest are kept first.
fn billed_labels(agent: &Agent) -> Labels {
    let mut labels: Vec<_> = Sku::other_labels(agent.labels()).collect();
    labels.sort_by_key(|(key, value)| key.len() + value.len());
    let mut bytes = 0;
    let kept = labels.into_iter().take_while(|(key, value)| {
        bytes += key.len() + value.len();
        bytes <= LABEL_BYTES_MAX
    });
    kept.map(|(key, value)| (key.clone(), value.clone())).collect()
}
