//! A task's id is also the id of its trace inside the image, which is how a model call finds its way back to it.

use axum::http::HeaderMap;
use uuid::{Uuid, Version};

/// The first is from `sitecustomize.py`, and the last from AWS's SDKs.
const HEADERS: [&str; 3] = ["x-cardinal-traceparent", "traceparent", "x-amzn-trace-id"];

pub fn trace_parent(task_id: &str, is_sampled: bool) -> String {
    format!(
        "00-{}-{:016x}-0{}",
        task_id.replace('-', ""),
        fastrand::u64(1..),
        u8::from(is_sampled)
    )
}

/// Those of a call's trace ids that have the form of a task's id.
pub(super) fn task_ids(headers: &HeaderMap) -> Vec<String> {
    let values = HEADERS
        .iter()
        .filter_map(|name| headers.get(*name)?.to_str().ok());
    let ids = values
        .filter_map(trace_id)
        .filter(|id| id.get_version() == Some(Version::SortRand));
    ids.map(|id| id.to_string()).collect()
}

fn trace_id(header: &str) -> Option<Uuid> {
    let digits = match header
        .split(';')
        .find_map(|field| field.trim().strip_prefix("Root=1-"))
    {
        Some(root) => root.replace('-', ""),
        None => header.split('-').nth(1)?.into(),
    };
    Uuid::try_parse(&digits).ok()
}

#[test]
fn a_task_is_found_by_each_form_of_its_trace_id() {
    let task = Uuid::now_v7();
    let digits = task.simple().to_string();
    let found = |name, value: String| {
        task_ids(&HeaderMap::from_iter([(
            axum::http::HeaderName::from_static(name),
            value.parse().unwrap(),
        )]))
    };
    assert_eq!(
        found("traceparent", trace_parent(&task.to_string(), true)),
        [task.to_string()]
    );
    let amazons = format!("Self=1-2-3; Root=1-{}-{};Sampled=1", &digits[..8], &digits[8..]);
    assert_eq!(found("x-amzn-trace-id", amazons), [task.to_string()]);
    for other in [
        "",
        "00-",
        "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
        "Root=1-",
    ] {
        assert!(found("traceparent", other.into()).is_empty());
    }
}
