//! Compiles an Agent's bundle from the controller's caches.

use jiff::Timestamp;
use kube::{
    Resource,
    core::DeserializeGuard,
    runtime::reflector::{ObjectRef, Store},
};

use super::{allowance, books, excerpt, health::Health, reconcile::Pass, watches::Watches};
use crate::{
    api::{Agent, ModelConfigSpec, ToolServerSpec},
    bundle::{Bundle, fingerprint, paths},
    compile::{self, Broken, Catalog, ChildKind, Compiled},
};

pub(super) struct Resolved {
    /// `None` if the Agent has never had a model.
    pub bundle: Option<Bundle>,
    /// The bundle in the ConfigMap.
    pub last: Option<Bundle>,
    /// The first reference that is broken.
    pub trouble: Option<Health>,
}

impl Pass<'_> {
    pub fn resolve(&self) -> Resolved {
        let watches = &self.context.watches;
        let map = watches.children(ChildKind::ConfigMap).get(self.key, &compile::bundle_name(self.agent));
        let last_json = map.as_ref().and_then(|map| map.data["data"][paths::BUNDLE_FILE].as_str());
        let last: Option<Bundle> = last_json.and_then(|json| serde_json::from_str(json).ok());
        let Compiled { mut bundle, broken } =
            compile::bundle(self.agent, watches, &self.context.installation, last.as_ref());

        let reports = || self.staying_pods().filter_map(|pod| self.report(pod));
        if let (Some(bundle), Some(last), Some(json)) = (&mut bundle, &last, last_json) {
            let served = fingerprint(json.as_bytes());
            compile::keep_standby(
                bundle,
                last,
                reports().any(|report| report.bundle == served && !report.lacks_a_file()),
            );
        }
        if let Some(bundle) = bundle.as_mut().filter(|bundle| bundle.budget.has_period_cap()) {
            let known = self.agent.status.as_ref().map_or(&[][..], |status| &status.stores);
            let (stores, _) = books::project(known, None, &self.scraped.totals, None, Timestamp::now());
            // While the pod of an ephemeral store is being replaced, the next store is not known yet.
            let open =
                self.staying_pods().filter(|pod| !pod.has_ephemeral_store).find_map(|pod| self.report(pod));
            bundle.handover = allowance::handover(
                &stores,
                open.map(|report| &*report.store_id),
                last.as_ref().and_then(|last| last.handover.as_ref()),
            );
        }
        let trouble = broken.into_iter().next().map(|Broken { reason, message, is_lasting, .. }| {
            let message = excerpt(&message, 900);
            if is_lasting { Health::stalled(reason, message) } else { Health::reconciling(reason, message) }
        });
        Resolved { bundle, last, trouble }
    }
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
    Some(found.0.as_ref().map(take).map_err(|invalid| invalid.error.clone()))
}

impl Catalog for Watches {
    fn model(&self, namespace: &str, name: &str) -> Option<Result<ModelConfigSpec, String>> {
        find(&self.models, namespace, name, |model| model.spec.clone())
    }

    fn tool_server(&self, namespace: &str, name: &str) -> Option<Result<ToolServerSpec, String>> {
        find(&self.tool_servers, namespace, name, |server| server.spec.clone())
    }

    fn agent(&self, namespace: &str, name: &str) -> Option<Agent> {
        find(&self.agents, namespace, name, Agent::clone)?.ok()
    }
}
