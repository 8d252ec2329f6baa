//! A team's own image: what it is told, and what it is kept from.

mod screening;
mod variables;

pub(super) use screening::screen;
pub use variables::{PYTHON_HOOK, PYTHON_HOOK_FILE, agent_variables, tool_variables};

use super::{Broken, Installation, Mending, workload};
use crate::{
    api::{Agent, ModelConfigSpec, ReadyReason, SecretKeyRef, ToolServer, Workload},
    bundle::HostedTools,
};

/// The model's key and the ledger's address. Certificate authorities are no secret.
pub(super) fn guarded_secrets<'a>(agent: &'a Agent, model: &'a ModelConfigSpec) -> Vec<&'a SecretKeyRef> {
    let keys = model
        .secret_refs()
        .filter(|it| Some(*it) != model.ca_secret_ref.as_ref());
    keys.chain(agent.postgres().map(|postgres| &postgres.url_secret_ref))
        .collect()
}

/// It has the chart's defaults for a pod, and one replica at the most.
pub fn tools_stand_in(server: &ToolServer, installation: &Installation) -> Agent {
    let mut stand_in = server.stand_in();
    let replicas = server
        .spec
        .deployment
        .as_ref()
        .and_then(|workload| workload.replicas);
    let defaulted = installation
        .agent_defaults
        .apply(&stand_in, false)
        .spec
        .deployment
        .clone();
    stand_in.spec.deployment = defaulted.map(|workload| Workload { replicas, ..workload });
    stand_in
}

/// `callers` are token subjects.
pub fn hosted_tools(
    server: &ToolServer,
    callers: impl IntoIterator<Item = String>,
    installation: &Installation,
) -> HostedTools {
    HostedTools {
        namespace: server.metadata.namespace.clone().unwrap_or_default(),
        name: server.metadata.name.clone().unwrap_or_default(),
        callers: callers.into_iter().collect(),
        controller: installation.controller_subject(),
        headers: server.spec.headers.clone(),
    }
}

/// What is wrong with a ToolServer's container and deployment.
pub fn tool_server_faults(server: &ToolServer) -> Vec<Broken> {
    let of_container = server
        .spec
        .container
        .iter()
        .flat_map(|tools| screen(&tools.container, &[]).faults);
    let of_workload = server
        .spec
        .deployment
        .as_deref()
        .into_iter()
        .flat_map(workload::faults);
    invalid("spec.container", of_container)
        .chain(invalid("spec.deployment", of_workload))
        .collect()
}

/// Each fault is a field under `section`, and why.
pub(super) fn invalid(
    section: &str,
    faults: impl IntoIterator<Item = (String, String)>,
) -> impl Iterator<Item = Broken> {
    faults.into_iter().map(move |(field, why)| Broken {
        reason: ReadyReason::InvalidSpec,
        message: format!("{section}.{field} is not valid: {why}"),
        field: format!("{section}.{field}"),
        mending: Mending::Correction,
    })
}
