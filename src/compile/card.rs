//! The Agent Card: A2A 1.0's fields, with 0.3's beside them.

use kube::ResourceExt;
use serde_json::{Value, json};

use super::{drop_nulls, service_url, unless_empty};
use crate::{
    a2a::{self, extensions},
    api::{Agent, ModelConfigSpec},
    bundle::{Audience, Cards},
};

pub fn cards(agent: &Agent, model: &ModelConfigSpec) -> Cards {
    let settings = agent.spec.card.clone().unwrap_or_default();
    let public = settings.url.as_ref().map(|url| card(agent, model, url, settings.grpc_address.as_deref()));
    let path = settings
        .url
        .and_then(|url| url::Url::parse(&url).ok())
        .map(|url| url.path().trim_end_matches('/').to_owned());
    Cards {
        inside: card_at(agent, model, &service_url(agent)),
        public,
        path_prefix: path.unwrap_or_default(),
    }
}

/// The card of an agent that serves every binding at `url` itself.
pub fn card_at(agent: &Agent, model: &ModelConfigSpec, url: &str) -> Value {
    card(agent, model, url, url.strip_prefix("http://"))
}

fn card(agent: &Agent, model: &ModelConfigSpec, url: &str, grpc_address: Option<&str>) -> Value {
    let settings = agent.spec.card.clone().unwrap_or_default();
    let has_v03 = settings.v03.unwrap_or(true);
    let interface = |url: &str, binding, version| json!({"url": url, "protocolBinding": binding, "protocolVersion": version});
    let mut interfaces =
        vec![interface(url, "JSONRPC", a2a::VERSION), interface(url, "HTTP+JSON", a2a::VERSION)];
    interfaces.extend(grpc_address.map(|address| interface(address, "GRPC", a2a::VERSION)));
    interfaces.extend(has_v03.then(|| interface(url, "JSONRPC", "0.3")));
    let declared = [
        (extensions::USAGE, "The status update that ends a turn carries the task's own token usage."),
        (
            extensions::BUDGET,
            "A request may carry a budget, and each ending says what the task and its delegations incurred.",
        ),
        (extensions::HITL, "A task may pause for an approval or an answer."),
    ];
    let input_modes = [vec![a2a::TEXT, a2a::JSON], model.media_types()].concat();
    let mut card = json!({
        "name": agent.name_any(),
        "description": agent.spec.description,
        "version": settings.version.as_deref().unwrap_or("1.0.0"),
        "documentationUrl": settings.documentation_url,
        "iconUrl": settings.icon_url,
        "supportedInterfaces": interfaces,
        "capabilities": {
            "streaming": true,
            "pushNotifications": agent.spec.push_notifications.is_some(),
            "extensions": declared.map(|(uri, description)| json!({"uri": uri, "description": description, "required": false})),
        },
        "defaultInputModes": input_modes,
        "defaultOutputModes": agent.spec.output_schema.iter().map(|_| a2a::JSON).chain([a2a::TEXT]).collect::<Value>(),
        "skills": skills(agent),
    });
    if has_v03 {
        (card["url"], card["protocolVersion"], card["preferredTransport"]) =
            (url.into(), "0.3.0".into(), "JSONRPC".into());
    }
    add_security(&mut card, agent, has_v03);
    drop_nulls(&mut card);
    card
}

/// Any one of the schemes will do.
fn add_security(card: &mut Value, agent: &Agent, has_v03: bool) {
    let access = agent.access();
    if access.anonymous {
        return;
    }
    let description = format!(
        "A Kubernetes ServiceAccount token for the audience {}.",
        Audience::Call.of(agent.namespace_name(), &agent.name_any())
    );
    let own = (
        "serviceAccount".to_owned(),
        "httpAuthSecurityScheme",
        "http",
        json!({"scheme": "bearer", "bearerFormat": "JWT", "description": description}),
    );
    let outside = access.oidc.iter().enumerate().map(|(index, rule)| {
        let url = format!("{}/.well-known/openid-configuration", rule.issuer.trim_end_matches('/'));
        let fields = json!({"openIdConnectUrl": url, "description": format!("A token for the audience {}.", rule.audience)});
        (format!("oidc{index}"), "openIdConnectSecurityScheme", "openIdConnect", fields)
    });
    let mut names = Vec::new();
    for (name, wrapper, v03_type, fields) in [own].into_iter().chain(outside) {
        let mut scheme = if has_v03 { fields.clone() } else { json!({}) };
        (scheme[wrapper], scheme["type"]) = (fields, has_v03.then_some(v03_type).into());
        card["securitySchemes"][&name] = scheme;
        names.push(name);
    }
    card["securityRequirements"] =
        names.iter().map(|name| json!({"schemes": {name: {"list": []}}})).collect();
    card["security"] = has_v03.then(|| names.iter().map(|name| json!({name: []})).collect::<Value>()).into();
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
