//! Turns a bundle and its Secrets into what the runtime serves, and follows changes to both.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;

use crate::{
    api::{ModelConfigSpec, SecretKeyRef},
    bundle::{Bundle, Problem, ProblemKind, fingerprint},
    model::{Model, SecretValues},
    runtime::{Config, Runtime},
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A Secret's keys and their values.
pub type SecretKeys = BTreeMap<String, Vec<u8>>;

/// If the model cannot be loaded, the previous one stays in use. The rest of the bundle always
/// applies, so that `suspend` and `access` never wait for a Secret.
pub fn load(
    bundle: Bundle,
    fingerprint: String,
    secret: impl Fn(&str) -> Option<SecretKeys>,
    previous: Option<Arc<Model>>,
) -> Config {
    let build = |spec: &ModelConfigSpec| {
        let values = secret_values(&bundle.namespace, spec.secret_refs(), &secret)?;
        Model::new(spec.clone(), &values).map(Arc::new)
    };
    let (model, problem) = match build(&bundle.model) {
        Ok(model) => (Some(model), None),
        Err(problem) => (previous.or_else(|| build(bundle.standby_model.as_ref()?).ok()), Some(problem)),
    };
    Config { bundle, fingerprint, model, problem }
}

fn secret_values<'a>(
    namespace: &str,
    references: impl Iterator<Item = &'a SecretKeyRef>,
    secret: impl Fn(&str) -> Option<SecretKeys>,
) -> Result<SecretValues, Problem> {
    let value = |reference: &SecretKeyRef| {
        let SecretKeyRef { name, key } = reference;
        let mut keys = secret(name).ok_or_else(|| {
            ProblemKind::SecretNotFound.because(format!(
                "Secret \"{name}\" is missing or empty; create it in namespace {namespace} with the key \"{key}\""
            ))
        })?;
        let value = keys.remove(&key.0).ok_or_else(|| {
            ProblemKind::SecretKeyNotFound.because(format!(
                "Secret \"{name}\" has no key \"{key}\"; add it, or name a key that the Secret has"
            ))
        })?;
        Ok((reference.clone(), value))
    };
    references.map(value).collect()
}

/// The bundle and Secrets as the kubelet mounts them.
pub struct Mounts {
    pub bundle_file: PathBuf,
    pub secrets_dir: PathBuf,
}

impl Mounts {
    pub fn load(&self, previous: Option<Arc<Model>>) -> anyhow::Result<Config> {
        let read = || {
            let bytes = fs::read(&self.bundle_file)?;
            anyhow::Ok((serde_json::from_slice(&bytes)?, fingerprint(&bytes)))
        };
        let (bundle, fingerprint) =
            read().with_context(|| format!("cannot load {}", self.bundle_file.display()))?;
        Ok(load(bundle, fingerprint, |name| read_secret(&self.secrets_dir.join(name)), previous))
    }

    /// Reloads the runtime whenever a file changes. Never returns.
    pub async fn follow(&self, runtime: &Runtime) {
        // Starting with no stamps reloads once, which covers a change made during start-up.
        let mut loaded = Vec::new();
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let current = runtime.config();
            let stamps = self.stamps(&current.bundle);
            if stamps == loaded {
                continue;
            }
            loaded = stamps;
            let config = self.load(current.model.clone()).unwrap_or_else(|error| Config {
                bundle: current.bundle.clone(),
                fingerprint: current.fingerprint.clone(),
                model: current.model.clone(),
                problem: Some(ProblemKind::BundleInvalid.because(format!("{error:#}"))),
            });
            match &config.problem {
                Some(problem) => tracing::warn!(bundle = config.fingerprint, %problem, "loaded in part"),
                None => tracing::info!(bundle = config.fingerprint, "loaded"),
            }
            runtime.reconfigure(config);
        }
    }

    /// The kubelet writes every version of a file anew, which gives it a new time. A Secret's
    /// folder has a stamp too, to tell a missing Secret from a missing key.
    fn stamps(&self, bundle: &Bundle) -> Vec<Option<(SystemTime, u64)>> {
        let secrets = bundle.model.secret_refs().flat_map(|SecretKeyRef { name, key }| {
            let dir = self.secrets_dir.join(&name.0);
            [dir.join(&key.0), dir]
        });
        let stamp =
            |path: PathBuf| fs::metadata(path).and_then(|file| Ok((file.modified()?, file.len()))).ok();
        secrets.chain([self.bundle_file.clone()]).map(stamp).collect()
    }
}

/// A Secret that does not exist is mounted as an empty folder.
fn read_secret(dir: &Path) -> Option<SecretKeys> {
    let files = fs::read_dir(dir).ok()?.flatten();
    let keys: SecretKeys = files
        .filter_map(|file| Some((file.file_name().into_string().ok()?, fs::read(file.path()).ok()?)))
        .collect();
    (!keys.is_empty()).then_some(keys)
}
