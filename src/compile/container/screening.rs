//! Keeps the key and the ledger out of an image's container.

use k8s_openapi::api::core::v1::EnvVar;

use crate::{
    api::{Container, ContainerVolume, SecretKeyRef},
    bundle::{FRONT_PORT, MODEL_PROXY_PORT},
    compile::{OWN_PREFIX, workload::resource_faults},
};

pub struct Screened {
    /// Without what is refused, as the pod is made even while the spec has faults.
    pub container: Container,
    /// Each field under `spec.container`, and why.
    pub faults: Vec<(String, String)>,
}

pub fn screen(given: &Container, guarded: &[&SecretKeyRef]) -> Screened {
    let mut container = given.clone();
    let mut faults = Vec::new();
    let bundle = |name: &str| {
        name.starts_with(OWN_PREFIX).then(|| {
            format!(
                "ConfigMaps named {OWN_PREFIX}… hold agents' settings, such as a model's headers; use another"
            )
        })
    };
    // With no key, the whole Secret is meant.
    let leak = |secret: &str, key: Option<&str>| {
        let found = guarded
            .iter()
            .find(|it| *it.name == *secret && key.is_none_or(|key| *it.key == *key))?;
        Some(format!(
            "key \"{}\" of Secret \"{secret}\" is for Cardinal's container alone; remove this, as the image gets its model without it",
            found.key
        ))
    };
    refuse(&mut container.env, "env", &mut faults, |variable: &EnvVar| {
        let source = variable.value_from.as_ref()?;
        if let Some(reference) = &source.config_map_key_ref {
            return bundle(&reference.name);
        }
        let reference = source.secret_key_ref.as_ref()?;
        leak(&reference.name, Some(&reference.key))
    });
    refuse(
        &mut container.env_from,
        "envFrom",
        &mut faults,
        |source| match &source.config_map_ref {
            Some(reference) => bundle(&reference.name),
            None => leak(&source.secret_ref.as_ref()?.name, None),
        },
    );
    refuse(
        &mut container.volumes,
        "volumes",
        &mut faults,
        |volume: &ContainerVolume| {
            if let Some(claim) = &volume.persistent_volume_claim {
                return claim
                    .claim_name
                    .starts_with(OWN_PREFIX)
                    .then(|| format!("claims named {OWN_PREFIX}… hold agents' ledgers; use another"));
            }
            if let Some(source) = &volume.config_map {
                return bundle(&source.name);
            }
            let source = volume.secret.as_ref()?;
            let secret = source.secret_name.as_deref()?;
            match source.items.as_deref().unwrap_or_default() {
                [] => leak(secret, None),
                items => items.iter().find_map(|item| leak(secret, Some(&item.key))),
            }
        },
    );
    let has = |volumes: &[ContainerVolume], name: &str| volumes.iter().any(|volume| volume.name == name);
    refuse(
        &mut container.volume_mounts,
        "volumeMounts",
        &mut faults,
        |mount| {
            (!has(&given.volumes, &mount.name)).then(|| format!("volumes has no \"{:.100}\"", mount.name))
        },
    );
    container
        .volume_mounts
        .retain(|mount| has(&container.volumes, &mount.name));
    if (FRONT_PORT..=MODEL_PROXY_PORT).contains(&container.port()) {
        faults.push((
            "port".into(),
            format!("{FRONT_PORT} to {MODEL_PROXY_PORT} are Cardinal's"),
        ));
        container.port = None;
    }
    faults.extend(container.resources.iter().flat_map(resource_faults));
    Screened { container, faults }
}

/// Takes out the items that `why` has a reason against.
fn refuse<T>(
    items: &mut Vec<T>,
    field: &str,
    faults: &mut Vec<(String, String)>,
    why: impl Fn(&T) -> Option<String>,
) {
    let mut positions = 0..;
    items.retain(|item| {
        let position = positions.next().unwrap_or_default();
        let fault = why(item).map(|why| (format!("{field}[{position}]"), why));
        let is_fine = fault.is_none();
        faults.extend(fault);
        is_fine
    });
}

#[test]
fn nothing_that_names_the_key_or_a_ledger_is_left() {
    use serde_json::{from_value, json};

    let from_secret = |key| json!({"name": key, "valueFrom": {"secretKeyRef": {"name": "keys", "key": key}}});
    let only = |key| json!({"secretName": "keys", "items": [{"key": key, "path": "file"}]});
    let mounts = ["whole", "model", "search", "ledger", "secret-0"]
        .map(|name| json!({"name": name, "mountPath": name}));
    let given = json!({
        "image": "a",
        "env": [from_secret("model"), from_secret("search")],
        "envFrom": [{"secretRef": {"name": "other"}}, {"secretRef": {"name": "keys"}}, {"configMapRef": {"name": "cardinal-a"}}],
        "volumes": [
            {"name": "whole", "secret": {"secretName": "keys", "items": []}},
            {"name": "model", "secret": only("model")},
            {"name": "search", "secret": only("search")},
            {"name": "ledger", "persistentVolumeClaim": {"claimName": "cardinal-neighbour"}},
        ],
        "volumeMounts": mounts,
    });
    let key = from_value(json!({"name": "keys", "key": "model"})).unwrap();
    let Screened { container, faults } = screen(&from_value(given).unwrap(), &[&key]);
    let fields: Vec<_> = faults.iter().map(|(field, _)| field).collect();
    assert_eq!(
        fields,
        [
            "env[0]",
            "envFrom[1]",
            "envFrom[2]",
            "volumes[0]",
            "volumes[1]",
            "volumes[3]",
            "volumeMounts[4]"
        ]
    );
    let kept = json!({
        "image": "a",
        "env": [from_secret("search")],
        "envFrom": [{"secretRef": {"name": "other"}}],
        "volumes": [{"name": "search", "secret": only("search")}],
        "volumeMounts": [mounts[2]],
    });
    assert_eq!(json!(container), kept);
}
