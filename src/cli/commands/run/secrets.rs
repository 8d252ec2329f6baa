//! Secrets from the files, and from `--secret`.

use anyhow::{Context, anyhow};

use crate::{compile::Manifests, http::SecretKeys};

struct Flag {
    secret: String,
    key: String,
    variable: String,
    value: String,
}

pub struct LocalSecrets<'a> {
    manifests: &'a Manifests,
    flags: Vec<Flag>,
}

impl<'a> LocalSecrets<'a> {
    pub fn new(manifests: &'a Manifests, flags: &[String]) -> anyhow::Result<Self> {
        Ok(Self {
            manifests,
            flags: flags
                .iter()
                .map(|flag| parse(flag))
                .collect::<anyhow::Result<_>>()?,
        })
    }

    pub fn read(&self, namespace: &str, secret: &str) -> Option<SecretKeys> {
        let given = self
            .flags
            .iter()
            .filter(|flag| flag.secret == secret)
            .map(|flag| (flag.key.clone(), flag.value.clone().into_bytes()));
        let keys: SecretKeys = self
            .manifests
            .secret(namespace, secret)
            .into_iter()
            .flatten()
            .chain(given)
            .collect();
        (!keys.is_empty()).then_some(keys)
    }

    /// Those of this process that hold a Secret's value.
    pub fn variables(&self) -> Vec<String> {
        self.flags.iter().map(|flag| flag.variable.clone()).collect()
    }
}

/// The flag names a variable, as a value would show in the process list and the shell's history.
/// Errors do not quote it, in case it is the value after all.
fn parse(flag: &str) -> anyhow::Result<Flag> {
    let parts = flag
        .split_once('=')
        .and_then(|(reference, variable)| Some((reference.split_once('/')?, variable)));
    let ((name, key), variable) = parts.context("--secret takes NAME/KEY=VARIABLE")?;
    let value = std::env::var(variable).map_err(|_| {
        anyhow!("--secret {name}/{key}: what follows = must name an environment variable that is set")
    })?;
    Ok(Flag {
        secret: name.into(),
        key: key.into(),
        variable: variable.into(),
        value,
    })
}
