use serde_json::Value;

/// Whether `live` has everything that `desired` states. The API server's defaults and other
/// managers' fields do not count. A false "no" costs one apply that changes nothing.
pub(super) fn satisfies(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (Value::Object(live), Value::Object(desired)) => desired.iter().all(|(field, desired)| {
            live.get(field).is_some_and(|live| match field.as_str() {
                // An extra key changes what these select.
                "selector" | "nodeSelector" => live == desired,
                "image" => {
                    live == desired
                        || live
                            .as_str()
                            .and_then(|pinned| pinned.split_once('@'))
                            .is_some_and(|(tagged, _digest)| desired == tagged)
                }
                _ => satisfies(live, desired),
            })
        }),
        (Value::Array(live), Value::Array(desired)) => {
            live.len() == desired.len()
                && live
                    .iter()
                    .zip(desired)
                    .all(|(live, desired)| satisfies(live, desired))
        }
        _ => live == desired,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::satisfies;

    #[test]
    fn defaults_are_not_drift_but_edits_are() {
        let desired = json!({"ports": [{"port": 8080}], "selector": {"a": "b"}});
        assert!(satisfies(
            &json!({"ports": [{"port": 8080, "protocol": "TCP"}], "selector": {"a": "b"}, "ip": 1}),
            &desired
        ));
        assert!(!satisfies(
            &json!({"ports": [{"port": 80}], "selector": {"a": "b"}}),
            &desired
        ));
        assert!(!satisfies(
            &json!({"ports": [], "selector": {"a": "b"}}),
            &desired
        ));
        assert!(!satisfies(
            &json!({"ports": [{"port": 8080}], "selector": {"a": "b", "c": "d"}}),
            &desired
        ));
    }
}
