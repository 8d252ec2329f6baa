use kube::ResourceExt;
use serde_json::{Value, json};

use super::{drop_nulls, service_url, unless_empty};
use crate::{
    a2a::{self, extensions},
    api::Agent,
    bundle::Audience,
};

/// The agent's A2A 1.0 Agent Card.
pub fn card(agent: &Agent) -> Value {
    let settings = agent.spec.card.clone().unwrap_or_default();
    let url = settings.url.map_or_else(|| service_url(agent), |url| url.0);
    let declared = [
        (extensions::USAGE, "The status update that ends a turn carries the task's own token usage."),
        (
            extensions::BUDGET,
            "A request may carry a budget, and each ending says what the task and its delegations incurred.",
        ),
        (extensions::HITL, "A task may pause for an approval or an answer."),
    ];
    let declared =
        declared.map(|(uri, description)| json!({"uri": uri, "description": description, "required": false}));
    let mut card = json!({
        "name": agent.name_any(),
        "description": agent.spec.description,
        "version": settings.version.as_deref().unwrap_or("1.0.0"),
        "documentationUrl": settings.documentation_url,
        "iconUrl": settings.icon_url,
        "supportedInterfaces": [{"url": url, "protocolBinding": "JSONRPC", "protocolVersion": a2a::VERSION}],
        "capabilities": {
            "streaming": true,
            "pushNotifications": false,
            "extensions": declared,
        },
        "defaultInputModes": [a2a::TEXT],
        "defaultOutputModes": [a2a::TEXT],
        "skills": skills(agent),
    });
    if !agent.spec.access.as_ref().is_some_and(|access| access.anonymous) {
        let audience = Audience::Call.of(agent.namespace_name(), &agent.name_any());
        card["securitySchemes"] = json!({"serviceAccount": {"httpAuthSecurityScheme": {
            "scheme": "bearer",
            "bearerFormat": "JWT",
            "description": format!("A Kubernetes ServiceAccount token for the audience {audience}."),
        }}});
        card["securityRequirements"] = json!([{"schemes": {"serviceAccount": {"list": []}}}]);
    }
    drop_nulls(&mut card);
    card
}

/// A2A requires at least one skill, and at least one tag on each.
fn skills(agent: &Agent) -> Value {
    if agent.spec.skills.is_empty() {
        let name = agent.name_any();
        return json!([{"id": name, "name": name, "description": agent.spec.description, "tags": [name]}]);
    }
    let skills = agent.spec.skills.iter().map(|skill| {
        json!({
            "id": skill.id,
            "name": skill.name,
            "description": skill.description,
            "tags": if skill.tags.is_empty() { json!([skill.id]) } else { json!(skill.tags) },
            "examples": unless_empty(&skill.examples),
        })
    });
    skills.collect()
}
