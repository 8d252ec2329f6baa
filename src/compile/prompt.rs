//! Puts fragments from ConfigMaps into a system message.

use std::{collections::BTreeMap, sync::LazyLock};

use regex::Regex;

use super::{Broken, Catalog, Mending};
use crate::api::{Agent, ReadyReason};

/// So that the bundle fits in a ConfigMap.
const PROMPT_BYTES_MAX: usize = 600_000;

/// As in a Go template, a dash takes the whitespace on its side with it.
pub(super) static INCLUDE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?:\s*\{\{-\s|\{\{)\s*include\s+"([^"]*)"\s*(?:\s-\}\}\s*|\}\})"#)
        .expect("the tests use it")
});

/// A ConfigMap's data.
pub type Fragments = BTreeMap<String, String>;

/// Whether the prompt has an `include` that will reach the model as it is.
pub fn has_idle_include(agent: &Agent) -> bool {
    agent.spec.prompt_sources.is_empty()
        && INCLUDE.is_match(agent.spec.system_message.as_deref().unwrap_or_default())
}

pub(super) fn system_message(agent: &Agent, catalog: &impl Catalog) -> Result<String, Broken> {
    let template = agent.spec.system_message.as_deref().unwrap_or_default();
    let sources = &agent.spec.prompt_sources;
    if sources.is_empty() {
        return Ok(template.into());
    }
    let broken = |reason, message, mending| Broken {
        reason,
        field: "spec.systemMessage".into(),
        message,
        mending,
    };
    let mut prompt = String::new();
    let mut copied = 0;
    for include in INCLUDE.captures_iter(template) {
        let (alias, key) = include[1].split_once('/').unwrap_or((&include[1], ""));
        let source = sources
            .iter()
            .find(|source| source.alias.as_deref().unwrap_or(&source.config_map) == alias);
        let name = &source
            .ok_or_else(|| {
                let message = format!(
                    "\"{}\" is included, and spec.promptSources has no \"{alias}\"; add it",
                    &include[1]
                );
                broken(ReadyReason::PromptInvalid, message, Mending::Correction)
            })?
            .config_map;
        let fragments = catalog.fragments(agent.namespace_name(), name).ok_or_else(|| {
            let namespace = agent.namespace_name();
            broken(
                ReadyReason::PromptSourceNotFound,
                format!("ConfigMap \"{name}\" does not exist; create it in namespace {namespace}"),
                Mending::AnotherObject,
            )
        })?;
        let fragment = fragments.get(key).ok_or_else(|| {
            broken(
                ReadyReason::PromptKeyNotFound,
                format!("ConfigMap \"{name}\" has no key \"{key}\"; add it, or include another"),
                Mending::AnotherObject,
            )
        })?;
        let span = include.get_match().range();
        prompt.extend([&template[copied..span.start], fragment]);
        copied = span.end;
        if prompt.len() > PROMPT_BYTES_MAX {
            return Err(broken(
                ReadyReason::PromptInvalid,
                format!("with its fragments, the prompt is over {PROMPT_BYTES_MAX} bytes; shorten it"),
                Mending::Correction,
            ));
        }
    }
    Ok(prompt + &template[copied..])
}
