//! What the API server would refuse in an agent's Deployment, and the CRD's rules cannot see.

use std::sync::LazyLock;

use regex::Regex;

use crate::api::Workload;

const MEMORY_LIMIT_MIN: u64 = 32 << 20;

/// Each field at fault, under `spec.deployment`, and why.
pub(super) fn faults(workload: &Workload) -> Vec<(String, String)> {
    static KEY: LazyLock<Regex> = LazyLock::new(|| {
        let key = r"^([a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?$";
        Regex::new(key).expect("the tests use it")
    });
    let mut faults = Vec::new();
    for (field, keys) in [
        ("labels", workload.labels.keys().collect::<Vec<_>>()),
        ("nodeSelector", workload.node_selector.keys().collect()),
        ("annotations", workload.annotations.keys().collect()),
        ("serviceAccountAnnotations", workload.service_account_annotations.keys().collect()),
    ] {
        let wrong = keys.into_iter().filter(|key| !KEY.is_match(key));
        faults.extend(
            wrong.map(|key| (field.into(), format!("\"{key:.100}\" is not a key such as example.com/team"))),
        );
    }
    for (name, limit) in workload.resources.iter().flat_map(|resources| &resources.limits) {
        let request = workload.resources.as_ref().and_then(|resources| resources.requests.get(name));
        let why = if request.is_some_and(|request| request.amount() > limit.amount()) {
            "it is below the request"
        } else if name == "memory" && limit.amount().floor() < MEMORY_LIMIT_MIN {
            "an agent needs at least 32Mi; note that m means thousandths"
        } else {
            continue;
        };
        faults.push((format!("resources.limits.{name}"), why.into()));
    }
    faults
}
