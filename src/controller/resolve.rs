//! Follows an Agent's references, and compiles its bundle.

use kube::runtime::reflector::ObjectRef;

use super::{excerpt, health::Health, reconcile::Pass};
use crate::{
    api::ModelConfigSpec,
    bundle::{Bundle, fingerprint, paths},
    compile::{self, ChildKind},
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
    /// Where a reference is broken, the agent keeps what it last had. So it goes on serving, and
    /// other edits, `suspend` above all, still reach it.
    pub fn resolve(&self) -> Resolved {
        let maps = self.context.watches.children(ChildKind::ConfigMap);
        let map = maps.get(self.key, &compile::bundle_name(self.agent));
        let last_json = map.as_ref().and_then(|map| map.data["data"][paths::BUNDLE_FILE].as_str());
        let last: Option<Bundle> = last_json.and_then(|json| serde_json::from_str(json).ok());

        let model = self.model();
        let usable = model.as_ref().ok().or(last.as_ref().map(|last| &last.model));
        let mut bundle = usable
            .map(|model| compile::bundle(self.agent, model, self.context.installation.controller_subject()));
        if let (Some(bundle), Some(last), Some(json)) = (&mut bundle, &last, last_json) {
            let served = fingerprint(json.as_bytes());
            let mut reports = self.staying_pods().filter_map(|pod| self.report(pod));
            let has_loaded = reports.any(|report| report.bundle == served && !report.lacks_a_file());
            compile::keep_standby(bundle, last, has_loaded);
        }
        Resolved { bundle, last, trouble: model.err() }
    }

    fn model(&self) -> Result<ModelConfigSpec, Health> {
        let (name, namespace) = (&self.agent.spec.model_config, &self.key.namespace);
        let found = self.context.watches.models.get(&ObjectRef::new(name).within(namespace));
        match found.as_deref().map(|found| &found.0) {
            Some(Ok(model)) => Ok(model.spec.clone()),
            Some(Err(invalid)) => Err(Health::stalled(
                "ModelConfigInvalid",
                format!(
                    "ModelConfig \"{name}\" cannot be read; correct it: {}",
                    excerpt(&invalid.error, 500)
                ),
            )),
            None => Err(Health::reconciling(
                "ModelConfigNotFound",
                format!(
                    "ModelConfig \"{name}\" does not exist; create it in namespace {namespace}, or change spec.modelConfig"
                ),
            )),
        }
    }
}
