//! What the API server would refuse in an agent's Deployment, and the CRD's rules cannot see.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Value, json};

use crate::api::{Resources, Workload};

const MEMORY_LIMIT_MIN: u64 = 32 << 20;

pub(super) static KEY: LazyLock<Regex> = LazyLock::new(|| {
    let key = r"^([a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?$";
    Regex::new(key).expect("the tests use it")
});

/// Each field at fault, under `spec.deployment`, and why.
pub(super) fn faults(workload: &Workload) -> Vec<(String, String)> {
    let mut faults = Vec::new();
    for (field, keys) in [
        ("labels", workload.labels.keys().collect::<Vec<_>>()),
        ("nodeSelector", workload.node_selector.keys().collect()),
        ("annotations", workload.annotations.keys().collect()),
        (
            "serviceAccountAnnotations",
            workload.service_account_annotations.keys().collect(),
        ),
    ] {
        let wrong = keys.into_iter().filter(|key| !KEY.is_match(key));
        faults.extend(wrong.map(|key| {
            (
                field.into(),
                format!("\"{key:.100}\" is not a key such as example.com/team"),
            )
        }));
    }
    if let Some(resources) = &workload.resources {
        faults.extend(resource_faults(resources));
        if resources
            .limits
            .get("memory")
            .is_some_and(|limit| limit.amount().floor() < MEMORY_LIMIT_MIN)
        {
            let why = "an agent needs at least 32Mi; note that m means thousandths";
            faults.push(("resources.limits.memory".into(), why.into()));
        }
    }
    let tolerations = [
        ("operator", &["", "Exists", "Equal", "Gt", "Lt"][..]),
        ("effect", &["", "NoSchedule", "PreferNoSchedule", "NoExecute"]),
    ];
    let affinity = [(
        "operator",
        &["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"][..],
    )];
    for (field, value, choices) in [
        ("tolerations", json!(workload.tolerations), &tolerations[..]),
        ("affinity", json!(workload.affinity), &affinity),
    ] {
        faults.extend(wrong_choice(&value, choices).map(|why| (field.into(), why)));
    }
    faults
}

pub(super) fn resource_faults(Resources { requests, limits }: &Resources) -> Vec<(String, String)> {
    let mut faults = Vec::new();
    for (name, limit) in limits {
        if requests
            .get(name)
            .is_some_and(|request| request.amount() > limit.amount())
        {
            faults.push((
                format!("resources.limits.{name}"),
                "it is below the request".into(),
            ));
        }
    }
    for name in limits.keys().chain(requests.keys()) {
        if !["cpu", "memory", "ephemeral-storage"].contains(&&**name)
            && !name.starts_with("hugepages-")
            && !name.contains('/')
        {
            faults.push((
                "resources".into(),
                format!("\"{name:.100}\" is not a resource such as cpu or memory"),
            ));
        }
    }
    faults
}

/// Of the first field, at any depth, that has one of these names and none of its values.
fn wrong_choice(value: &Value, choices: &[(&str, &[&str])]) -> Option<String> {
    let own = choices.iter().find_map(|(name, allowed)| {
        let given = value[name].as_str().filter(|given| !allowed.contains(given))?;
        Some(format!(
            "{name} \"{given:.100}\" is not one of {}",
            allowed.join(" ").trim()
        ))
    });
    let fields = value
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| *name != "matchLabels")
        .map(|(_, field)| field);
    own.or_else(|| {
        fields
            .chain(value.as_array().into_iter().flatten())
            .find_map(|inner| wrong_choice(inner, choices))
    })
}
