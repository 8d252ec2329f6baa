//! Runs a ToolServer's container.

use super::Findings;
use crate::{
    api::{Agent, McpTransport, ReadyReason, ToolContainer, ToolServer},
    bundle::{fingerprint, service_account_subject},
    compile::{self, Transition},
    controller::{
        conditions::{ConditionType, Health},
        context::Context,
        key::Key,
        workload::{
            apply::{Applied, Applier, Outcome},
            exposure::Exposure,
            health::PodHealth,
            observation::Observation,
            refresh::Refresher,
            requeue::Requeue,
        },
    },
};

#[derive(Default)]
pub(super) struct Host {
    applied: Applied,
    refresher: Refresher,
    exposure: Exposure,
}

impl Host {
    /// `users` are the Agents that name it.
    pub async fn run(
        &mut self,
        context: &Context,
        server: &ToolServer,
        spec: &ToolContainer,
        users: &[&Agent],
        requeue: &mut Requeue,
    ) -> Option<Findings> {
        let stand_in = compile::tools_stand_in(server, &context.installation);
        let observed = Observation::of(context, &stand_in);
        let bundle = compile::hosted_tools(
            server,
            users.iter().flat_map(|user| subjects_of(context, user)),
            &context.installation,
        );
        let transition = Transition {
            limit_ranges: context.watches.limit_ranges(&stand_in),
            ..Transition::default()
        };
        let objects =
            compile::tool_server_objects(&stand_in, spec, &bundle, &context.installation, &transition);
        let mut applier = Applier::new(context, &stand_in, &mut self.applied);
        let outcome = match applier.survey(&objects).await {
            Ok(found) => applier.apply_all(&objects, found, true).await,
            Err(obstacle) => {
                // A running pod must still learn who may call it.
                applier.update_bundle(&objects[0]).await;
                Outcome {
                    obstacle: Some(obstacle),
                    ..Outcome::default()
                }
            }
        };
        outcome.retry_after().inspect(|wait| requeue.within(*wait));
        let bundle_fingerprint = fingerprint(bundle.to_json().as_bytes());
        self.refresher
            .refresh(
                &context.client,
                stand_in.namespace_name(),
                &observed,
                &bundle_fingerprint,
                requeue,
            )
            .await;
        context.scraper.release(&Key::of(&stand_in), &[]);
        let fault = compile::tool_server_faults(server).first().map(Health::of_broken);
        let of_pods = outcome.deployment.map(|deployment| {
            PodHealth::new(&stand_in, &observed, &deployment, false, &bundle_fingerprint).health()
        });
        let health = outcome.obstacle.or(fault).or(of_pods)?;
        if health.is_routine() && observed.is_connecting() {
            return None;
        }
        // Only its list of callers is behind, which is for the new caller's status to show.
        let was_ready = server
            .status
            .as_ref()
            .and_then(|status| ConditionType::Ready.find_true(&status.conditions));
        if health.reason == ReadyReason::Reloading
            && was_ready.is_some_and(|ready| ready.observed_generation == server.metadata.generation)
        {
            return None;
        }
        let listing = observed
            .discoveries()
            .flat_map(|discovery| &discovery.tool_servers)
            .find(|listing| listing.problem.is_none())
            .cloned();
        let port = (spec.transport == McpTransport::Http).then(|| spec.container.port());
        Some(Findings {
            health,
            listing,
            exposure: self.exposure.check(port, &observed, requeue).await,
        })
    }

    /// Deletes what was run for a ToolServer that now has a URL.
    pub async fn clear(&mut self, context: &Context, server: &ToolServer, requeue: &mut Requeue) {
        let stand_in = server.stand_in();
        context.scraper.forget(&Key::of(&stand_in));
        let outcome = Applier::new(context, &stand_in, &mut self.applied)
            .apply_all(&[], Vec::new(), true)
            .await;
        outcome.retry_after().inspect(|wait| requeue.within(*wait));
    }
}

/// Whom an Agent runs as. Its spec may name an account that is another's, or one that its pods do not have yet.
fn subjects_of(context: &Context, agent: &Agent) -> Vec<String> {
    let pods = context.watches.pods.of(&Key::of(agent));
    let running = pods
        .iter()
        .filter(|pod| pod.has_replica_set)
        .map(|pod| service_account_subject(agent.namespace_name(), &pod.service_account));
    running
        .chain(context.watches.bundle(agent).map(|(bundle, _)| bundle.admin))
        .collect()
}
