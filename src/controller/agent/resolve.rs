//! Compiles an Agent's bundle from the controller's caches.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;
use kube::{
    Resource,
    core::DeserializeGuard,
    runtime::reflector::{ObjectRef, Store},
};

use crate::{
    accounting::TeamBudget,
    api::{Agent, ClusterModelConfig, Labels, ModelConfigSpec, ToolServer},
    bundle::{Bundle, Carryover, ImageCard},
    compile::{self, Catalog, Compiled, Fragments},
    controller::{
        conditions::Health,
        context::Context,
        usage::{caps, totals},
        watch::Watches,
        workload::observation::Observation,
    },
};

#[derive(Default)]
pub(super) struct Resolved {
    /// `None` if the Agent has never had a model.
    pub bundle: Option<Bundle>,
    /// The bundle in the ConfigMap.
    pub last: Option<Bundle>,
    /// The first reference that is broken.
    pub trouble: Option<Health>,
}

pub(super) async fn resolve(
    context: &Context,
    agent: &Agent,
    observed: &Observation,
) -> kube::Result<Resolved> {
    let watches = &context.watches;
    let catalog = Cached {
        watches,
        fragments: watches.fragments.of(&context.client, agent).await?,
        image_card: observed
            .discoveries()
            .find_map(|discovery| discovery.image_card.clone()),
    };
    let (last, last_fingerprint) = watches.bundle(agent).unzip();
    let Compiled { mut bundle, broken } =
        compile::bundle(agent, &catalog, &context.installation, last.as_ref());
    if let Some(bundle) = &mut bundle {
        if let (Some(last), Some(fingerprint)) = (&last, last_fingerprint) {
            let has_loaded = observed
                .reports()
                .any(|report| report.bundle == fingerprint && !report.lacks_a_file());
            compile::keep_standby(bundle, last, has_loaded);
        }
        if bundle.budget.has_period_cap() {
            bundle.carryover = carryover(agent, observed, last.as_ref(), Timestamp::now());
        }
    }
    Ok(Resolved {
        bundle,
        last,
        trouble: broken.first().map(Health::of_broken),
    })
}

fn carryover(
    agent: &Agent,
    observed: &Observation,
    last: Option<&Bundle>,
    now: Timestamp,
) -> Option<Carryover> {
    let (stores, _) = totals::project(agent.stores(), None, &observed.scraped().totals, None, now);
    // While the pod of an ephemeral store is being replaced, the next store is not known yet.
    let durable = observed.staying_pods().filter(|pod| !pod.has_ephemeral_store);
    let newest = durable
        .filter_map(|pod| {
            Some((
                pod.created_at,
                &observed.report(pod)?.statement.as_ref()?.store_id,
            ))
        })
        .max();
    let open_store = newest.map(|(_, id)| id.as_str());
    caps::carryover(
        &stores,
        open_store,
        last.and_then(|last| last.carryover.as_ref()),
        now,
    )
}

fn find<K, T>(
    store: &Store<DeserializeGuard<K>>,
    namespace: &str,
    name: &str,
    take: impl Fn(&K) -> T,
) -> Option<Result<T, String>>
where
    K: Resource<DynamicType = ()> + Clone,
{
    let found = store.get(&ObjectRef::new(name).within(namespace))?;
    Some(
        found
            .0
            .as_ref()
            .map(take)
            .map_err(|invalid| invalid.error.clone()),
    )
}

struct Cached<'a> {
    watches: &'a Watches,
    /// Those of the Agent that is being compiled.
    fragments: HashMap<String, Arc<Fragments>>,
    image_card: Option<ImageCard>,
}

impl Catalog for Cached<'_> {
    fn fragments(&self, _: &str, config_map: &str) -> Option<&Fragments> {
        self.fragments.get(config_map).map(Arc::as_ref)
    }

    fn budgets_of(&self, agent: &Agent) -> Vec<TeamBudget> {
        let mut budgets = Vec::new();
        self.watches.each_budget(agent.namespace_name(), |budget| {
            budgets.extend(self.watches.selects(budget, agent).then(|| budget.for_agents()))
        });
        budgets
    }

    fn model(&self, namespace: &str, name: &str) -> Option<Result<ModelConfigSpec, String>> {
        find(&self.watches.models, namespace, name, |model| model.spec.clone())
    }

    fn shared_model(&self, name: &str) -> Option<Result<ClusterModelConfig, String>> {
        let found = self.watches.shared_models.get(&ObjectRef::new(name))?;
        Some(found.0.clone().map_err(|invalid| invalid.error))
    }

    fn namespace_labels(&self, namespace: &str) -> Option<Labels> {
        self.watches.namespace_labels(namespace)
    }

    fn tool_server(&self, namespace: &str, name: &str) -> Option<Result<ToolServer, String>> {
        find(&self.watches.tool_servers, namespace, name, ToolServer::clone)
    }

    fn image_card(&self) -> Option<ImageCard> {
        self.image_card.clone()
    }

    fn agent(&self, namespace: &str, name: &str) -> Option<Agent> {
        find(&self.watches.agents, namespace, name, Agent::clone)?.ok()
    }
}
