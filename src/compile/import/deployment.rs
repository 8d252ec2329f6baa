//! The pod of an Agent or an MCPServer.

use serde_json::{Value, json};

use super::{
    section,
    source::{Source, Weight},
    text,
};

/// Each names a file of certificate authorities.
const CA_VARIABLES: [&str; 4] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
];
const KAGENTS_VARIABLES: [&str; 9] = [
    "KAGENT_",
    "STS_",
    "OTEL_",
    "OPENAI_",
    "AZURE_OPENAI_",
    "ANTHROPIC_",
    "OLLAMA_",
    "GEMINI_",
    "GOOGLE_API_KEY",
];

/// `base` is the field that has the pod's settings.
pub(super) fn spec(source: &mut Source, base: &str, suffix: &str) -> Value {
    let field = |name: &str| format!("{base}.{name}");
    let mut deployment =
        json!({"serviceAccountAnnotations": source.take(&field("serviceAccountConfig.annotations"))});
    for name in [
        "imagePullSecrets",
        "labels",
        "annotations",
        "tolerations",
        "affinity",
        "nodeSelector",
        "serviceAccountName",
    ] {
        deployment[name] = source.take(&field(name));
    }
    deployment["resources"] = section(
        json!({"requests": source.take(&field("resources.requests")), "limits": source.take(&field("resources.limits"))}),
    );
    match source.take(&field("replicas")).as_u64() {
        Some(0) => deployment["replicas"] = 0.into(),
        Some(2..) => source.lose(
            &field("replicas"),
            "there will be one; for more, set storage.postgres and deployment.replicas",
        ),
        _ => {}
    }
    deployment["runAsUser"] = take_security(source, base);
    let mut variables = Vec::new();
    for variable in source.items(&field("env")) {
        if source.peek(&format!("{variable}.valueFrom")).is_null() {
            let [name, value] = ["name", "value"].map(|part| source.take_text(&format!("{variable}.{part}")));
            match name.filter(|name| !KAGENTS_VARIABLES.iter().any(|prefix| name.starts_with(prefix))) {
                Some(name) if CA_VARIABLES.contains(&&*name) => {
                    match value.and_then(|path| mounted_file(source, base, &path)) {
                        Some(bundle) => deployment["caBundle"] = bundle,
                        None if deployment["caBundle"].is_object() => {}
                        None => source.lose(
                            &variable,
                            "its file is in no mounted ConfigMap or Secret; set deployment.caBundle",
                        ),
                    }
                }
                Some(name) => variables.push(json!({"name": name, "value": value.unwrap_or_default()})),
                None => source.lose(
                    &variable,
                    "it is a setting of kagent's runtime, which Cardinal does not read",
                ),
            }
        } else {
            source.lose(&variable, "a variable can only have a plain value");
        }
    }
    deployment["env"] = section(variables.into());
    if !suffix.is_empty() {
        let stem = format!("{:.1$}", source.name, 63usize.saturating_sub(suffix.len()));
        deployment["name"] = (stem + suffix).into();
        if !deployment["serviceAccountAnnotations"].is_null() {
            let why = format!(
                "the ServiceAccount is now {}, which a cloud's role must trust",
                deployment["name"]
            );
            source.remark(Weight::Note, &field("serviceAccountConfig"), why);
        }
    }
    section(deployment)
}

/// The key of a ConfigMap or a Secret that is mounted as this file. The volume and its mount are then taken.
fn mounted_file(source: &mut Source, base: &str, path: &str) -> Option<Value> {
    let within = |mount: &Value| {
        Some(
            path.strip_prefix(text(&mount["mountPath"]).trim_end_matches('/'))?
                .trim_start_matches('/')
                .to_owned(),
        )
    };
    let mounts = source.items(&format!("{base}.volumeMounts"));
    let (mount_field, rest) = mounts
        .iter()
        .find_map(|field| Some((field, within(source.peek(field))?)))?;
    let mount = source.peek(mount_field);
    let file = if rest.is_empty() {
        mount["subPath"].as_str()?
    } else {
        &rest
    };
    let volumes = source.items(&format!("{base}.volumes"));
    let volume_field = volumes
        .iter()
        .find(|field| source.peek(field)["name"] == mount["name"])?;
    let volume = source.peek(volume_field);
    let (kind, name) = [("configMap", "name"), ("secret", "secretName")]
        .into_iter()
        .find(|(kind, _)| volume[kind].is_object())?;
    let item = volume[kind]["items"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|item| item["path"] == file);
    let bundle = json!({kind: volume[kind][name], "key": item.map_or(file, |item| text(&item["key"]))});
    source.take(mount_field);
    source.take(volume_field);
    Some(bundle)
}

/// Takes what every pod of Cardinal's has anyway, and gives the user.
pub(super) fn take_security(source: &mut Source, base: &str) -> Value {
    let always = [
        ("runAsNonRoot", json!(true)),
        ("readOnlyRootFilesystem", json!(true)),
        ("seccompProfile", json!({"type": "RuntimeDefault"})),
        ("fsGroupChangePolicy", json!("OnRootMismatch")),
        ("allowPrivilegeEscalation", json!(false)),
        ("privileged", json!(false)),
    ];
    let mut user = Value::Null;
    for context in ["podSecurityContext", "securityContext"] {
        let field = |name: &str| format!("{base}.{context}.{name}");
        for (name, value) in &always {
            if source.peek(&field(name)) == value {
                source.take(&field(name));
            }
        }
        source.take(&field("capabilities.drop"));
        if source.peek(&field("runAsUser")).as_u64() > Some(0) {
            user = source.take(&field("runAsUser"));
        }
        for group in ["runAsGroup", "fsGroup"].map(field) {
            let id = source.take(&group);
            if !id.is_null() && id != user {
                source.remark(Weight::Note, &group, "left out, as the group has the user's id");
            }
        }
    }
    user
}
