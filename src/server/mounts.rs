//! Loads the bundle and its Secrets from a pod's files, and follows changes to both.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::Context;

use crate::{
    api::SecretKeyRef,
    bundle::{Bundle, Problem, ProblemKind, fingerprint},
    http::{SecretKeys, Secrets},
    memory::{MEMORY, cgroup_limit},
    runtime::{Config, Runtime},
    store::PostgresSecrets,
};

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The bundle and Secrets as the kubelet mounts them.
pub struct Mounts {
    pub bundle_file: PathBuf,
    pub secrets_dir: PathBuf,
    pub tokens_dir: PathBuf,
}

impl Mounts {
    pub fn load(&self, previous: Option<&Config>) -> anyhow::Result<Config> {
        let (bundle, fingerprint) = self.bundle::<Bundle>()?;
        MEMORY.set_limit(bundle.capacity.memory_limit(cgroup_limit()));
        let secrets = Secrets {
            namespace: &bundle.namespace.clone(),
            read: &|name| self.secret(name),
        };
        Ok(Config::load(
            bundle,
            fingerprint,
            &secrets,
            Some(&self.tokens_dir),
            previous,
        ))
    }

    /// With its fingerprint.
    pub(super) fn bundle<B: serde::de::DeserializeOwned>(&self) -> anyhow::Result<(B, String)> {
        let read = || {
            let bytes = fs::read(&self.bundle_file)?;
            anyhow::Ok((serde_json::from_slice(&bytes)?, fingerprint(&bytes)))
        };
        read().with_context(|| format!("cannot load {}", self.bundle_file.display()))
    }

    pub(super) fn secret(&self, name: &str) -> Option<SecretKeys> {
        read_secret(&self.secrets_dir.join(name))
    }

    /// Reads a database's URL and certificate authorities, each time that it is called.
    pub fn postgres_secrets(
        &self,
        namespace: String,
        url: SecretKeyRef,
        authorities: Option<SecretKeyRef>,
    ) -> impl Fn() -> Result<PostgresSecrets, Problem> + use<> {
        let dir = self.secrets_dir.clone();
        move || {
            let secrets = Secrets {
                namespace: &namespace,
                read: &|name| read_secret(&dir.join(name)),
            };
            let authorities = authorities
                .as_ref()
                .map(|reference| secrets.value(reference))
                .transpose()?;
            Ok(PostgresSecrets {
                url: secrets.value(&url)?,
                authorities,
            })
        }
    }

    /// Reloads the runtime whenever a file changes. Never returns.
    pub async fn follow(&self, runtime: &Runtime) {
        // Starting with no stamps reloads once, which covers a change made during start-up.
        let mut loaded = Vec::new();
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let current = runtime.config();
            let stamps = self.stamps(current.bundle.secret_refs());
            if stamps == loaded {
                continue;
            }
            loaded = stamps;
            let config = self.load(Some(&current)).unwrap_or_else(|error| {
                let mut kept = Config::clone(&current);
                kept.problem = Some(ProblemKind::BundleInvalid.because(format!("{error:#}")));
                kept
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
    pub(super) fn stamps<'a>(
        &self,
        secrets: impl Iterator<Item = &'a SecretKeyRef>,
    ) -> Vec<Option<(SystemTime, u64)>> {
        let secrets = secrets.flat_map(|SecretKeyRef { name, key }| {
            let dir = self.secrets_dir.join(&name.0);
            [dir.join(&key.0), dir]
        });
        let stamp = |path: PathBuf| {
            fs::metadata(path)
                .and_then(|file| Ok((file.modified()?, file.len())))
                .ok()
        };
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
