//! Reconciles one ToolServer. One with a container is run, and its pod says how it is. One with a URL is judged
//! by the Agents that use it, as the controller has no Secrets and must not call where a tenant points it.

mod hosted;
mod news;
mod remote;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::controller::Action,
};
pub(super) use news::ToolNews;
use serde_json::json;

use self::hosted::Host;
use super::{
    conditions::{self, ConditionType, Conditions, Health, Warning},
    context::Context,
    key::{GuardedToolServer, Key},
    lock,
    metrics::Kind,
    workload::requeue::Requeue,
};
use crate::{
    api::{Agent, ReadyReason, ToolServer, ToolServerStatus},
    bundle::ToolListing,
    compile::MANAGER,
};

/// What is known of a ToolServer.
struct Findings {
    health: Health,
    /// `None` leaves the tools in status as they are.
    listing: Option<ToolListing>,
    exposure: Option<Warning>,
}

impl From<Health> for Findings {
    fn from(health: Health) -> Self {
        Self {
            health,
            listing: None,
            exposure: None,
        }
    }
}

pub(super) struct ToolServerReconciler {
    context: Arc<Context>,
    /// With the ToolServer's UID. Losing one costs nothing but time.
    hosts: Mutex<HashMap<Key, (Option<String>, Host)>>,
}

impl ToolServerReconciler {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            hosts: Mutex::default(),
        }
    }

    pub async fn reconcile(&self, guarded: &GuardedToolServer) -> kube::Result<Action> {
        let (started, mut requeue) = (Instant::now(), Requeue::default());
        let outcome = match &guarded.0 {
            _ if guarded.meta().deletion_timestamp.is_some() => Ok(()),
            Ok(server) => match self.examine(server, &mut requeue).await {
                Some(findings) => self.publish(server, findings).await,
                None => Ok(()),
            },
            Err(invalid) => {
                let status = ToolServerStatus {
                    observed_generation: guarded.meta().generation,
                    conditions: conditions::of_unreadable(guarded.meta(), &invalid.error),
                    ..ToolServerStatus::default()
                };
                self.write(guarded, &status).await
            }
        };
        self.context
            .metrics
            .count_reconcile(Kind::ToolServer, started, outcome.as_ref().err());
        outcome.map(|()| requeue.into_action())
    }

    pub fn forget(&self, server: Key) {
        lock(&self.hosts).remove(&server);
        self.context.scraper.forget(&server.into_tools_stand_in());
    }

    /// `None` while its pods or its Agents' have not been heard from, as by a controller that has just started.
    async fn examine(&self, server: &ToolServer, requeue: &mut Requeue) -> Option<Findings> {
        let (context, key) = (&*self.context, Key::of(server));
        let is_user = |agent: &Agent| agent.names_tool_server(&key.namespace, &key.name);
        let users = context
            .watches
            .agents
            .state_filter(|agent| agent.0.as_ref().is_ok_and(is_user));
        let users: Vec<&Agent> = users.iter().flat_map(|agent| &agent.0).collect();
        let known = lock(&self.hosts)
            .remove(&key)
            .filter(|(uid, _)| *uid == server.metadata.uid);
        let mut host = known.map(|(_, host)| host).unwrap_or_default();
        let findings = match &server.spec.container {
            Some(spec) => host.run(context, server, spec, &users, requeue).await,
            None => {
                host.clear(context, server, requeue).await;
                remote::examine(context, server, &users)
            }
        };
        lock(&self.hosts).insert(key, (server.uid(), host));
        let is_described = server
            .status
            .as_ref()
            .is_some_and(|status| status.observed_generation == server.metadata.generation);
        findings.or_else(|| {
            (!is_described).then(|| {
                Health::reconciling(ReadyReason::Progressing, "waiting for a pod to list its tools").into()
            })
        })
    }

    async fn publish(&self, server: &ToolServer, findings: Findings) -> kube::Result<()> {
        let old = server.status.clone().unwrap_or_default();
        let new = status(&findings, &old, server.metadata.generation, Timestamp::now());
        if new == old {
            return Ok(());
        }
        self.write(server, &new).await?;
        let reason = findings.health.reason.to_string();
        if ConditionType::Ready
            .find(&old.conditions)
            .map_or(!findings.health.is_routine(), |ready| ready.reason != reason)
        {
            self.context
                .events
                .announce_health(&server.object_ref(&()), &findings.health)
                .await;
        }
        Ok(())
    }

    async fn write(&self, server: &impl Resource, status: &ToolServerStatus) -> kube::Result<()> {
        let Key { namespace, name } = Key::of(server);
        let metadata = json!({"resourceVersion": server.resource_version()});
        let object = json!({"apiVersion": ToolServer::api_version(&()), "kind": ToolServer::kind(&()), "metadata": metadata, "status": status});
        let servers = Api::<GuardedToolServer>::namespaced(self.context.client.clone(), &namespace);
        servers
            .patch_status(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(object))
            .await
            .map(drop)
    }
}

pub(super) fn retry(server: &Key, error: &kube::Error) -> Action {
    if !matches!(error, kube::Error::Api(status) if status.is_conflict()) {
        tracing::warn!(namespace = server.namespace, tool_server = server.name, %error, "cannot reconcile");
    }
    Action::requeue(Duration::from_secs(5))
}

fn status(
    findings: &Findings,
    old: &ToolServerStatus,
    generation: Option<i64>,
    now: Timestamp,
) -> ToolServerStatus {
    let mut conditions = Conditions::new(&findings.health, &old.conditions, generation, now);
    findings
        .exposure
        .iter()
        .for_each(|warning| conditions.warn(ConditionType::ImageExposed, warning));
    let (tools, tool_count) = match &findings.listing {
        // A tenant's pod has written it.
        Some(listing) => (
            ToolListing::first_names(&listing.tools, 1),
            Some(listing.tool_count.min(i32::MAX as u64)),
        ),
        None if old.observed_generation == generation => (old.tools.clone(), old.tool_count),
        None => (Vec::new(), None),
    };
    ToolServerStatus {
        observed_generation: generation,
        conditions: conditions.into_list(),
        tools,
        tool_count,
    }
}
