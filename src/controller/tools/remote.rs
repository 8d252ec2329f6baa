//! Judges a ToolServer with a URL by what its Agents' pods report.

use kube::ResourceExt;

use super::Findings;
use crate::{
    api::{Agent, ReadyReason, ToolServer},
    bundle::{ProblemKind, ToolListing},
    controller::{conditions::Health, context::Context, excerpt, key::Key},
};

/// `None` while a running Agent has yet to try it.
pub(super) fn examine(context: &Context, server: &ToolServer, users: &[&Agent]) -> Option<Findings> {
    let mut users: Vec<Key> = users.iter().map(|agent| Key::of(*agent)).collect();
    users.retain(|agent| {
        context
            .watches
            .pods
            .of(agent)
            .iter()
            .any(|pod| pod.is_running && !pod.is_leaving)
    });
    // A pod on an earlier release's image says nothing of its ToolServers.
    users.retain(|agent| {
        let reports = context.scraper.pod_reports(agent);
        reports.is_empty() || reports.values().any(|pod| pod.report.discovery.is_some())
    });
    if users.is_empty() {
        return Some(Health::ready(ReadyReason::Unused, "no running Agent reports on it").into());
    }
    let mut listings = Vec::new();
    for agent in &users {
        let pods = context
            .scraper
            .pod_reports(agent)
            .into_values()
            .filter(|pod| pod.address.is_some());
        for discovery in pods.filter_map(|pod| pod.report.discovery.clone()) {
            let is_this = |listing: &&ToolListing| {
                listing.name == server.name_any() && listing.generation == server.metadata.generation
            };
            listings.extend(discovery.tool_servers.iter().find(is_this).cloned());
        }
    }
    judge(listings)
}

/// One Agent that reaches it is enough, as another's own headers or network may be at fault.
fn judge(listings: Vec<ToolListing>) -> Option<Findings> {
    let fullest = listings
        .iter()
        .filter(|listing| listing.problem.is_none())
        .max_by_key(|listing| (listing.tool_count, &listing.tools));
    if let Some(listing) = fullest {
        return Some(Findings {
            listing: Some(listing.clone()),
            ..Health::ready(ReadyReason::Serving, "the server lists its tools").into()
        });
    }
    let problems = listings
        .into_iter()
        .filter_map(|listing| listing.problem)
        .filter(|problem| problem.kind != ProblemKind::Connecting);
    let message = problems.map(|problem| problem.message).min()?;
    Some(Health::reconciling(ReadyReason::ToolServerUnavailable, excerpt(&message, 700)).into())
}
