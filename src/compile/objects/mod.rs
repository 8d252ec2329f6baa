//! The Kubernetes objects that make up an agent.

mod container;
mod front;
mod network_policy;
mod pod;
mod resources;

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment},
        core::v1::{
            ConfigMap, PersistentVolumeClaim, PersistentVolumeClaimSpec, PodSpec, PodTemplateSpec, Service,
            ServiceAccount, ServicePort, ServiceSpec, VolumeResourceRequirements,
        },
        networking::v1::NetworkPolicy,
        policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec},
    },
    apimachinery::pkg::{
        api::resource::Quantity,
        apis::meta::v1::{LabelSelector, ObjectMeta, OwnerReference},
        util::intstr::IntOrString,
    },
};
use kube::{Resource, ResourceExt, core::ApiResource};
pub use pod::serving_port;
pub(super) use resources::memory_limit;
use serde::Serialize;
use serde_json::{Value, json};

use super::{AGENT_LABEL, Installation, MANAGED_BY_LABEL, MANAGER, OWN_PREFIX, unless_empty};
use crate::{
    api::{Agent, Container, Duration, ShortString, ToolContainer, Workload},
    bundle::{Bundle, HostedTools, PORT, fingerprint, paths},
};

/// Tells an object that lacks a field which was removed from one that never had it.
pub const FINGERPRINT_ANNOTATION: &str = "cardinal.dev/fingerprint";
/// On a Deployment: the image that was asked for, as a webhook may rewrite the container's.
pub const IMAGE_ANNOTATION: &str = "cardinal.dev/image";
/// On a pod that has a team's own image. The chart's NetworkPolicies go by it.
const CONTAINER_LABEL: &str = "cardinal.dev/container";
const PROGRESS_DEADLINE: Duration = Duration::seconds(300);

/// In the order in which they are applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ObjectKind {
    ConfigMap,
    ServiceAccount,
    Service,
    Claim,
    NetworkPolicy,
    Deployment,
    DisruptionBudget,
}

impl ObjectKind {
    pub const ALL: [Self; 7] = [
        Self::ConfigMap,
        Self::ServiceAccount,
        Self::Service,
        Self::Claim,
        Self::NetworkPolicy,
        Self::Deployment,
        Self::DisruptionBudget,
    ];

    pub fn resource(self) -> ApiResource {
        match self {
            Self::ConfigMap => ApiResource::erase::<ConfigMap>(&()),
            Self::ServiceAccount => ApiResource::erase::<ServiceAccount>(&()),
            Self::Claim => ApiResource::erase::<PersistentVolumeClaim>(&()),
            Self::NetworkPolicy => ApiResource::erase::<NetworkPolicy>(&()),
            Self::Deployment => ApiResource::erase::<Deployment>(&()),
            Self::Service => ApiResource::erase::<Service>(&()),
            Self::DisruptionBudget => ApiResource::erase::<PodDisruptionBudget>(&()),
        }
    }
}

#[derive(Clone, Debug)]
pub struct OwnedObject {
    pub kind: ObjectKind,
    pub name: String,
    pub fingerprint: String,
    /// As it is sent to the API server.
    pub object: Value,
}

pub fn claim_name(agent: &Agent) -> String {
    format!("{OWN_PREFIX}{}", agent.name_any())
}

pub fn bundle_name(agent: &Agent) -> String {
    format!("{OWN_PREFIX}{}", agent.name_any())
}

/// The labels on everything that belongs to the agent.
pub fn selector(agent: &Agent) -> BTreeMap<String, String> {
    BTreeMap::from([
        (MANAGED_BY_LABEL.into(), MANAGER.into()),
        (AGENT_LABEL.into(), agent.name_any()),
    ])
}

/// What the state of an agent's rollout, and of its namespace, changes about its objects.
#[derive(Default)]
pub struct Transition {
    /// An older image that it keeps for now.
    pub image: Option<String>,
    /// The readiness probe that goes with that image.
    pub readiness_path: Option<String>,
    /// Whether a pod is left that runs on a volume, and so must stop before the next starts.
    pub is_leaving_volume: bool,
    /// The size that its claim has grown to by itself.
    pub grown_size: Option<crate::api::Quantity>,
    /// Those for containers and pods.
    pub limit_ranges: Vec<k8s_openapi::api::core::v1::LimitRangeItem>,
}

/// What an Agent's objects and a ToolServer's differ in.
struct Contents<'a> {
    files: BTreeMap<String, String>,
    pod: PodSpec,
    container: Option<&'a Container>,
}

pub fn owned_objects(
    agent: &Agent,
    bundle: &Bundle,
    installation: &Installation,
    transition: &Transition,
) -> Vec<OwnedObject> {
    let mut workload = agent.spec.deployment.clone().unwrap_or_default();
    workload.image = workload
        .image
        .or_else(|| transition.image.clone().map(ShortString));
    let mut contents = Contents {
        files: [(paths::BUNDLE_FILE.into(), bundle.to_json())].into(),
        pod: pod::spec(
            agent,
            &workload,
            installation,
            transition,
            front::of_agent(agent, bundle),
        ),
        container: None,
    };
    if let Some(spec) = &agent.spec.container {
        container::add_agent(&mut contents.pod, agent, spec, &bundle.model);
        contents.files.extend(
            spec.instrument
                .map(|_| (super::PYTHON_HOOK_FILE.into(), super::PYTHON_HOOK.into())),
        );
        contents.container = Some(&spec.container);
    }
    assemble(agent, &workload, installation, transition, contents)
}

/// `stand_in` is the ToolServer's.
pub fn tool_server_objects(
    stand_in: &Agent,
    spec: &ToolContainer,
    bundle: &HostedTools,
    installation: &Installation,
    transition: &Transition,
) -> Vec<OwnedObject> {
    let workload = stand_in.spec.deployment.clone().unwrap_or_default();
    let mut contents = Contents {
        files: [(paths::BUNDLE_FILE.into(), bundle.to_json())].into(),
        pod: pod::spec(
            stand_in,
            &workload,
            installation,
            transition,
            front::of_tools(stand_in, spec, bundle),
        ),
        container: Some(&spec.container),
    };
    container::add_tools(&mut contents.pod, spec);
    assemble(stand_in, &workload, installation, transition, contents)
}

/// Whether a pod may have a volume that its successor could not mount beside it.
pub(super) fn must_stop_first(agent: &Agent, container: Option<&Container>) -> bool {
    agent.has_claim() || (agent.replicas() <= 1 && container.is_some_and(Container::has_claim))
}

fn assemble(
    agent: &Agent,
    workload: &Workload,
    installation: &Installation,
    transition: &Transition,
    mut contents: Contents,
) -> Vec<OwnedObject> {
    let config_map = ConfigMap {
        metadata: named(bundle_name(agent)),
        data: Some(std::mem::take(&mut contents.files)),
        ..Default::default()
    };
    let mut objects = vec![OwnedObject::of(agent, ObjectKind::ConfigMap, config_map)];
    if workload.service_account_name.is_none() {
        objects.push(OwnedObject::of(
            agent,
            ObjectKind::ServiceAccount,
            service_account(agent, workload),
        ));
    }
    objects.push(OwnedObject::of(agent, ObjectKind::Service, service(agent)));
    if agent.has_claim() {
        objects.push(OwnedObject::of(
            agent,
            ObjectKind::Claim,
            claim(agent, transition),
        ));
    }
    // It would let in whom the policies that guard an anonymous agent keep out.
    if contents.container.is_some() && !agent.access().anonymous {
        objects.push(OwnedObject::of(
            agent,
            ObjectKind::NetworkPolicy,
            network_policy::of(agent, installation),
        ));
    }
    let deployment = deployment(agent, workload, installation, transition, contents);
    objects.push(OwnedObject::of(agent, ObjectKind::Deployment, deployment));
    // On one replica it would block the draining of nodes.
    if agent.replicas() > 1 {
        objects.push(OwnedObject::of(
            agent,
            ObjectKind::DisruptionBudget,
            disruption_budget(agent),
        ));
    }
    objects
}

impl OwnedObject {
    fn of(agent: &Agent, kind: ObjectKind, mut object: impl Resource + Serialize) -> Self {
        object.meta_mut().namespace = Some(agent.namespace_name().into());
        object.labels_mut().extend(selector(agent));
        // The claim has no owner, so that the books outlive the Agent.
        if kind != ObjectKind::Claim {
            object.meta_mut().owner_references = owner(agent).map(|owner| vec![owner]);
        }
        let fingerprint = fingerprint(json!(object).to_string().as_bytes());
        object
            .annotations_mut()
            .insert(FINGERPRINT_ANNOTATION.into(), fingerprint.clone());
        Self {
            kind,
            name: object.name_any(),
            fingerprint,
            object: json!(object),
        }
    }
}

fn owner(agent: &Agent) -> Option<OwnerReference> {
    let reference = agent.reference();
    Some(OwnerReference {
        kind: reference.kind?,
        name: reference.name?,
        ..agent.controller_owner_ref(&())?
    })
}

fn named(name: String) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        ..Default::default()
    }
}

fn pod_selector(agent: &Agent) -> LabelSelector {
    LabelSelector {
        match_labels: Some(selector(agent)),
        match_expressions: None,
    }
}

fn service_account(agent: &Agent, workload: &Workload) -> ServiceAccount {
    let annotations = unless_empty(workload.service_account_annotations.clone());
    ServiceAccount {
        metadata: ObjectMeta {
            annotations,
            ..named(agent.workload_name())
        },
        ..Default::default()
    }
}

fn service(agent: &Agent) -> Service {
    // The port serves HTTP/1.1 and gRPC, so it names no protocol for a mesh to hold it to.
    let name = match (agent.stands_in_for(), agent.hosted_tools()) {
        (Some(_), _) => "api",
        (_, Some(_)) => "mcp",
        _ => "a2a",
    };
    let port = ServicePort {
        name: Some(name.into()),
        port: PORT.into(),
        target_port: Some(IntOrString::String(pod::PORT_NAME.into())),
        protocol: Some("TCP".into()),
        ..Default::default()
    };
    let spec = ServiceSpec {
        type_: Some("ClusterIP".into()),
        selector: Some(selector(agent)),
        ports: Some(vec![port]),
        ..Default::default()
    };
    Service {
        metadata: named(agent.workload_name()),
        spec: Some(spec),
        status: None,
    }
}

fn claim(agent: &Agent, transition: &Transition) -> PersistentVolumeClaim {
    let volume = agent
        .spec
        .storage
        .as_ref()
        .and_then(|storage| storage.volume.clone())
        .unwrap_or_default();
    let asked_for = volume.size.unwrap_or(crate::api::Quantity("1Gi".into()));
    let grown = transition
        .grown_size
        .clone()
        .filter(|grown| grown.amount() > asked_for.amount());
    let size = Quantity(grown.unwrap_or(asked_for).0);
    let spec = PersistentVolumeClaimSpec {
        access_modes: Some(vec!["ReadWriteOnce".into()]),
        storage_class_name: volume.storage_class_name.map(|name| name.0),
        resources: Some(VolumeResourceRequirements {
            requests: Some([("storage".into(), size)].into()),
            limits: None,
        }),
        ..Default::default()
    };
    PersistentVolumeClaim {
        metadata: named(claim_name(agent)),
        spec: Some(spec),
        status: None,
    }
}

fn deployment(
    agent: &Agent,
    workload: &Workload,
    installation: &Installation,
    transition: &Transition,
    contents: Contents,
) -> Deployment {
    let mut labels = pod::label_values(&workload.labels);
    labels.extend(selector(agent));
    labels.extend(
        contents
            .container
            .map(|_| (CONTAINER_LABEL.into(), "true".into())),
    );
    let metadata = ObjectMeta {
        labels: Some(labels),
        annotations: unless_empty(workload.annotations.clone()),
        ..Default::default()
    };
    let template = PodTemplateSpec {
        metadata: Some(metadata.clone()),
        spec: Some(contents.pod),
    };
    let deadline_seconds = workload
        .progress_deadline
        .unwrap_or(PROGRESS_DEADLINE)
        .0
        .as_secs();
    let spec = DeploymentSpec {
        replicas: Some(agent.replicas() as i32),
        revision_history_limit: Some(2),
        progress_deadline_seconds: Some(deadline_seconds.clamp(1, i32::MAX as u64) as i32),
        strategy: Some(strategy(
            must_stop_first(agent, contents.container) || transition.is_leaving_volume,
        )),
        selector: pod_selector(agent),
        template,
        ..Default::default()
    };
    let mut annotations = workload.annotations.clone();
    annotations.insert(
        IMAGE_ANNOTATION.into(),
        workload.image.as_deref().unwrap_or(&installation.image).into(),
    );
    Deployment {
        metadata: ObjectMeta {
            annotations: Some(annotations),
            name: Some(agent.workload_name()),
            ..metadata
        },
        spec: Some(spec),
        status: None,
    }
}

fn strategy(must_stop_first: bool) -> DeploymentStrategy {
    if must_stop_first {
        return DeploymentStrategy {
            type_: Some("Recreate".into()),
            rolling_update: None,
        };
    }
    // Left to default, these would block a later switch to Recreate.
    let steps = RollingUpdateDeployment {
        max_surge: Some(IntOrString::Int(1)),
        max_unavailable: Some(IntOrString::Int(0)),
    };
    DeploymentStrategy {
        type_: Some("RollingUpdate".into()),
        rolling_update: Some(steps),
    }
}

fn disruption_budget(agent: &Agent) -> PodDisruptionBudget {
    let spec = PodDisruptionBudgetSpec {
        max_unavailable: Some(IntOrString::Int(1)),
        min_available: None,
        unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
        selector: Some(pod_selector(agent)),
    };
    PodDisruptionBudget {
        metadata: named(agent.workload_name()),
        spec: Some(spec),
        status: None,
    }
}
