//! Work of real size: a model that reads listings like those of `kubectl get pods -o json`, round after round.

use fastrand::Rng;
use serde_json::json;

use super::provider::{Provider, Reply};

/// Compact JSON of at most this size, which names `key`.
pub fn listing(key: &str, bytes: usize) -> String {
    let mut text = format!(r#"{{"kind":"List","key":"{key}","items":["#);
    for number in 0.. {
        let pod = format!(
            r#"{{"metadata":{{"name":"web-{number}","labels":{{"app":"web","tier":"front"}}}},"spec":{{"containers":[{{"name":"web","ports":[{{"containerPort":80}}],"resources":{{"limits":{{"cpu":"1"}}}}}}]}},"status":{{"phase":"Running","conditions":[{{"type":"Ready","status":"True"}}]}}}},"#
        );
        if text.len() + pod.len() + 4 > bytes {
            break;
        }
        text += &pod;
    }
    text + "{}]}"
}

/// The same with names, ids, addresses and times that differ as real ones do, so that it compresses no better.
pub fn varied_listing(key: &str, bytes: usize) -> String {
    let mut rng = Rng::with_seed(
        key.bytes()
            .fold(0, |seed: u64, byte| seed.wrapping_mul(131) + u64::from(byte)),
    );
    let mut text = format!(r#"{{"kind":"List","key":"{key}","items":["#);
    loop {
        let app = rng
            .choice([
                "web", "checkout", "search", "billing", "gateway", "worker", "cache",
            ])
            .unwrap();
        let time = jiff::Timestamp::from_second(1_790_000_000 + rng.i64(0..9_000_000)).unwrap();
        let pod = json!({
            "metadata": {
                "name": format!("{app}-{:09x}-{:05x}", rng.u64(..1 << 36), rng.u32(..1 << 20)),
                "namespace": rng.choice(["shop", "payments", "platform"]),
                "uid": uuid::Uuid::from_u128(rng.u128(..)).to_string(),
                "creationTimestamp": time,
                "labels": {"app": app, "version": format!("v{}.{}", rng.u8(..4), rng.u8(..30))},
            },
            "spec": {
                "nodeName": format!("node-{}", rng.u8(..40)),
                "containers": [{"name": app, "image": format!("registry.example.com/{app}:{}", rng.u16(..900)),
                    "resources": {"requests": {"cpu": format!("{}m", 50 * rng.u16(1..20)), "memory": format!("{}Mi", 64 * rng.u16(1..16))}}}],
            },
            "status": {
                "phase": rng.choice(["Running", "Running", "Running", "Pending"]),
                "podIP": format!("10.244.{}.{}", rng.u8(..40), rng.u8(..)),
                "containerStatuses": [{"name": app, "ready": rng.u8(..9) > 0, "restartCount": rng.u8(..5)}],
            },
        })
        .to_string();
        if text.len() + pod.len() + 5 > bytes {
            return text + "{}]}";
        }
        text = text + &pod + ",";
    }
}

/// Calls `tool`, which is `list` or `pods`, in each round, and then answers. The ModelConfig needs `tagRequests`.
pub fn read_listings(provider: &Provider, tool: &'static str, rounds: usize, calls: usize, bytes: usize) {
    provider.under_load_with_headers(move |headers, body| {
        let round: usize = headers["x-cardinal-call"].to_str().unwrap().parse().unwrap();
        let call = |number| (tool, json!({"key": format!("{round}-{number}"), "bytes": bytes}));
        let reply = if round < rounds {
            Reply::calls(&(0..calls).map(call).collect::<Vec<_>>())
        } else {
            Reply::answer()
        };
        reply.billing(body.len() as u64 / 4, 10)
    });
}
