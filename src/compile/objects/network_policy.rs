//! Closes every port of a pod but Cardinal's, so that its image cannot be called around it.

use k8s_openapi::{
    api::networking::v1::{NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPort, NetworkPolicySpec},
    apimachinery::pkg::util::intstr::IntOrString,
};

use super::{bundle_name, named, pod_selector};
use crate::{
    api::Agent,
    bundle::{FRONT_PORT, control_port},
    compile::Installation,
};

pub(super) fn of(agent: &Agent, installation: &Installation) -> NetworkPolicy {
    let port = |number: u16| NetworkPolicyPort {
        port: Some(IntOrString::Int(number.into())),
        protocol: Some("TCP".into()),
        end_port: None,
    };
    let open = NetworkPolicyIngressRule {
        ports: Some(vec![port(FRONT_PORT), port(control_port(FRONT_PORT))]),
        from: None,
    };
    // Policies add up, so this one would let in whom the chart's keep out.
    let is_policed = installation
        .policed_namespaces
        .iter()
        .any(|name| name == agent.namespace_name());
    // A pod from before the Agent had a container serves on other ports.
    let mut pods = pod_selector(agent);
    pods.match_labels
        .get_or_insert_default()
        .insert(super::CONTAINER_LABEL.into(), "true".into());
    NetworkPolicy {
        metadata: named(bundle_name(agent)),
        spec: Some(NetworkPolicySpec {
            pod_selector: Some(pods),
            policy_types: Some(vec!["Ingress".into()]),
            ingress: (!is_policed).then(|| vec![open]),
            egress: None,
        }),
    }
}
