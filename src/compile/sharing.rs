//! A shared model, as its proxy is told of it and as an agent is.

use kube::ResourceExt;

use super::{Installation, service_url};
use crate::{
    api::{
        Bedrock, ClusterModelConfig, HttpUrl, ModelBinding, ModelConfigSpec, Provider, Proxied, ReadyReason,
        SHARED_PREFIX, VertexAi,
    },
    bundle::Sharing,
};

pub(super) fn settings(shared: &ClusterModelConfig) -> Sharing {
    Sharing {
        name: shared.name_any(),
        per_namespace: shared.spec.per_namespace.unwrap_or_default(),
        allowed_fields: shared.spec.allowed_fields.clone(),
    }
}

/// Tenants can read it, so it has nothing that leads to the provider or names a Secret.
pub(super) fn through_proxy(shared: &ClusterModelConfig, installation: &Installation) -> ModelConfigSpec {
    let model = &shared.spec.model;
    let url = service_url(&shared.stand_in(&installation.controller_namespace));
    ModelConfigSpec {
        base_url: Some(base_url_at(model, &url)),
        api_key_secret_ref: None,
        ca_secret_ref: None,
        headers: Vec::new(),
        bedrock: model.bedrock.as_ref().map(|bedrock| Bedrock {
            region: bedrock.region.clone(),
            access_key_id_secret_ref: None,
            secret_access_key_secret_ref: None,
            session_token_secret_ref: None,
        }),
        vertex_ai: model.vertex_ai.clone().map(|vertex| VertexAi {
            credentials_secret_ref: None,
            ..vertex
        }),
        // Several Agents may run as one ServiceAccount.
        tag_requests: true,
        // The proxy goes on after a hang-up.
        read_to_end: Some(true),
        binding: Some(ModelBinding {
            name: format!("{SHARED_PREFIX}{}", shared.name_any()),
            raised_pricing: None,
            proxied: Some(Proxied {
                is_openai: model.is_openai(),
            }),
        }),
        ..model.clone()
    }
}

/// The `baseUrl` for a proxy at this address.
pub fn base_url_at(model: &ModelConfigSpec, url: &str) -> HttpUrl {
    HttpUrl(format!(
        "{url}{}",
        if model.provider == Provider::OpenAI {
            "/v1"
        } else {
            ""
        }
    ))
}

/// Why the model does not serve, if its status says so. A rollout or a reload of one that has served is no outage,
/// nor is the trouble of one pod beside a ready one.
pub fn outage(shared: &ClusterModelConfig) -> Option<String> {
    let status = shared.status.as_ref()?;
    let Some(ready) = status
        .conditions
        .iter()
        .find(|condition| condition.type_ == "Ready")
    else {
        return Some(ReadyReason::Progressing.to_string());
    };
    let is_for = |reasons: &[ReadyReason]| reasons.iter().any(|it| it.to_string() == ready.reason);
    let is_one_pods = is_for(&[
        ReadyReason::ImagePullFailed,
        ReadyReason::Unschedulable,
        ReadyReason::PodRefused,
        ReadyReason::ContainerFailed,
        ReadyReason::PodCrashing,
        ReadyReason::ProgressDeadlineExceeded,
    ]);
    let serves = is_for(&[ReadyReason::Serving])
        || (is_for(&[ReadyReason::Progressing, ReadyReason::Reloading]) && status.image.is_some())
        || (is_one_pods && status.ready_replicas > Some(0));
    (!serves).then(|| ready.reason.clone())
}
