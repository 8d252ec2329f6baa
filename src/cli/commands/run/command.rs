//! A container's command and environment, as the kubelet would make them.

use std::{collections::BTreeMap, sync::LazyLock};

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::{EnvFromSource, EnvVar};
use regex::{Captures, Regex};

use crate::api::Container;

const REMEDY: &str = "add it to them, or give a Secret's key by --secret NAME/KEY=VARIABLE";

type Variables = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Command {
    pub program: String,
    pub args: Vec<String>,
    pub variables: Variables,
}

/// Each gives the keys and values of an object, if it is there.
pub struct Sources<'a> {
    pub secret: &'a dyn Fn(&str) -> Option<Variables>,
    pub config_map: &'a dyn Fn(&str) -> Option<Variables>,
}

impl Command {
    /// `env` stands in for the container's own.
    pub fn of(container: &Container, env: &[EnvVar], sources: &Sources) -> anyhow::Result<Self> {
        let mut variables = Variables::new();
        for source in &container.env_from {
            let prefix = source.prefix.as_deref().unwrap_or_default();
            variables.extend(
                sources
                    .all(source)?
                    .into_iter()
                    .map(|(name, value)| (format!("{prefix}{name}"), value)),
            );
        }
        for variable in env {
            let value = match &variable.value_from {
                None => Some(expand(variable.value.as_deref().unwrap_or_default(), &variables)),
                Some(_) => sources.one(variable)?,
            };
            variables.extend(value.map(|value| (variable.name.clone(), value)));
        }
        let mut words = container
            .command
            .iter()
            .chain(&container.args)
            .map(|word| expand(word, &variables));
        let program = words.next().filter(|_| !container.command.is_empty());
        let program =
            program.context("it has no container.command, and its image's own is not known here")?;
        Ok(Self {
            program,
            args: words.collect(),
            variables,
        })
    }
}

impl Sources<'_> {
    fn all(&self, source: &EnvFromSource) -> anyhow::Result<Variables> {
        let (kind, name, is_optional, found) = match (&source.secret_ref, &source.config_map_ref) {
            (Some(it), _) => ("Secret", &it.name, it.optional, (self.secret)(&it.name)),
            (_, Some(it)) => ("ConfigMap", &it.name, it.optional, (self.config_map)(&it.name)),
            _ => return Ok(Variables::new()),
        };
        found
            .or((is_optional == Some(true)).then(Variables::new))
            .with_context(|| format!("{kind} {name} is not among the files; {REMEDY}"))
    }

    fn one(&self, variable: &EnvVar) -> anyhow::Result<Option<String>> {
        let from = variable.value_from.clone().unwrap_or_default();
        let (kind, name, key, is_optional, found) = match (&from.secret_key_ref, &from.config_map_key_ref) {
            (Some(it), _) => ("Secret", &it.name, &it.key, it.optional, (self.secret)(&it.name)),
            (_, Some(it)) => (
                "ConfigMap",
                &it.name,
                &it.key,
                it.optional,
                (self.config_map)(&it.name),
            ),
            // There is no pod to take a field from.
            _ => return Ok(None),
        };
        match found.and_then(|mut keys| keys.remove(key)) {
            None if is_optional != Some(true) => {
                bail!("key {key} of {kind} {name} is not among the files; {REMEDY}")
            }
            value => Ok(value),
        }
    }
}

/// `$(NAME)` is a known variable's value, and `$$` is `$`.
fn expand(text: &str, variables: &Variables) -> String {
    static REFERENCE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\$\$|\$\(([^)]*)\)").expect("the tests use it"));
    let value = |found: &Captures| match found.get(1) {
        Some(name) => variables
            .get(name.as_str())
            .cloned()
            .unwrap_or_else(|| found[0].into()),
        None => "$".into(),
    };
    REFERENCE.replace_all(text, value).into()
}

#[test]
fn references_are_expanded_as_in_a_pod() {
    let variables = Variables::from([("PORT".into(), "$(PORT)80".into())]);
    assert_eq!(
        expand("$(PORT) $$(PORT) $(HOST) $PORT $(", &variables),
        "$(PORT)80 $(PORT) $(HOST) $PORT $("
    );
}
