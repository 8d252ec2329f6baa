//! The container's requests and limits.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{LimitRangeItem, ResourceRequirements},
    apimachinery::pkg::api::resource,
};

use crate::{
    api::{Agent, Quantity, Resources, Workload},
    compile::unless_empty,
};

const MEMORY_LIMIT_MIB: u64 = 512;

/// `None` if it is left to the namespace or to a default, and so is to be read from the cgroup.
pub fn memory_limit(agent: &Agent) -> Option<u64> {
    match agent
        .spec
        .deployment
        .as_ref()
        .and_then(|workload| workload.resources.as_ref())
    {
        Some(resources) => Some(resources.limits.get("memory")?.amount().floor()),
        None => Some(MEMORY_LIMIT_MIB << 20),
    }
}

pub(super) fn requirements(workload: &Workload, ranges: &[LimitRangeItem]) -> ResourceRequirements {
    let default = |name: &str, amount: &str| (name.to_owned(), within(ranges, name, Quantity(amount.into())));
    let mut defaults = Resources {
        requests: [default("cpu", "10m"), default("memory", "32Mi")].into(),
        limits: [default("memory", &format!("{MEMORY_LIMIT_MIB}Mi"))].into(),
    };
    // Who writes resources with no limit, in a namespace that gives one, means that one.
    if workload.resources.is_some()
        && ranges
            .iter()
            .any(|range| bound(&range.default, "memory").is_some())
    {
        defaults.limits.clear();
    }
    as_written(workload.resources.clone().unwrap_or_default().or(&defaults))
}

pub(super) fn as_written(Resources { requests, limits }: Resources) -> ResourceRequirements {
    let convert = |amounts: BTreeMap<String, Quantity>| {
        let amounts = amounts
            .into_iter()
            .map(|(name, amount)| (name, resource::Quantity(amount.0)));
        unless_empty(amounts.collect::<BTreeMap<_, _>>())
    };
    ResourceRequirements {
        requests: convert(requests),
        limits: convert(limits),
        claims: None,
    }
}

fn bound(amounts: &Option<BTreeMap<String, resource::Quantity>>, name: &str) -> Option<Quantity> {
    Some(Quantity(amounts.as_ref()?.get(name)?.0.clone()))
}

fn within(ranges: &[LimitRangeItem], name: &str, mut amount: Quantity) -> Quantity {
    for range in ranges {
        if let Some(least) = bound(&range.min, name)
            && least.amount() > amount.amount()
        {
            amount = least;
        }
        if let Some(most) = bound(&range.max, name)
            && most.amount() < amount.amount()
        {
            amount = most;
        }
    }
    amount
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn of(resources: Value, ranges: Value) -> Value {
        let workload = from_value(json!({"resources": resources})).unwrap();
        json!(requirements(&workload, &from_value::<Vec<_>>(ranges).unwrap()))
    }

    #[test]
    fn defaults_fill_in_by_key_and_give_way_to_the_agent_and_the_namespace() {
        assert_eq!(
            of(
                json!({"limits": {"cpu": "5m"}, "requests": {"memory": "1Gi"}}),
                json!([])
            ),
            json!({"limits": {"cpu": "5m", "memory": "1Gi"}, "requests": {"cpu": "5m", "memory": "1Gi"}})
        );
        let range = json!([{"type": "Container", "min": {"cpu": "100m", "memory": "64Mi"}, "max": {"memory": "256Mi"}}]);
        assert_eq!(
            of(Value::Null, range),
            json!({"limits": {"memory": "256Mi"}, "requests": {"cpu": "100m", "memory": "64Mi"}})
        );
    }
}
