//! Compiles an Agent into its Agent Card.

use kube::ResourceExt;

use super::{service_url, unless_empty};
use crate::{
    a2a::{
        self,
        card::{
            AgentCard, Capabilities, Extension, Interface, JSON_RPC, SchemeDetails, Scopes,
            SecurityRequirement, SecurityScheme, Skill,
        },
        extensions,
    },
    api::{Agent, ModelConfigSpec},
    bundle::{Audience, Cards, ImageCard},
};

/// `image` is the card of its container, if that has been read.
pub fn cards(agent: &Agent, model: &ModelConfigSpec, image: Option<&ImageCard>) -> Cards {
    let settings = agent.spec.card.clone().unwrap_or_default();
    let public = settings
        .url
        .as_ref()
        .map(|url| card(agent, model, image, url, settings.grpc_address.as_deref()));
    let path = settings
        .url
        .and_then(|url| url::Url::parse(&url).ok())
        .map(|url| url.path().trim_end_matches('/').to_owned());
    let inside = service_url(agent);
    Cards {
        inside: card(agent, model, image, &inside, inside.strip_prefix("http://")),
        public,
        path_prefix: path.unwrap_or_default(),
    }
}

/// The card of an agent on this machine. It lists gRPC only if the Agent asks for an address, as Google's ADK
/// refuses a card with one.
pub fn card_at(agent: &Agent, model: &ModelConfigSpec, image: Option<&ImageCard>, url: &str) -> AgentCard {
    let wants_grpc = agent
        .spec
        .card
        .as_ref()
        .is_some_and(|card| card.grpc_address.is_some());
    card(
        agent,
        model,
        image,
        url,
        if wants_grpc {
            url.strip_prefix("http://")
        } else {
            None
        },
    )
}

fn card(
    agent: &Agent,
    model: &ModelConfigSpec,
    image: Option<&ImageCard>,
    url: &str,
    grpc_address: Option<&str>,
) -> AgentCard {
    let settings = agent.spec.card.clone().unwrap_or_default();
    let mut output_modes = vec![a2a::TEXT];
    if agent.spec.output_schema.is_some() {
        output_modes.insert(0, a2a::JSON);
    }
    let mut card = AgentCard {
        name: agent.name_any(),
        description: agent.spec.description.to_string(),
        version: settings.version.as_deref().unwrap_or("1.0.0").into(),
        documentation_url: settings.documentation_url.map(|url| url.0),
        icon_url: settings.icon_url.map(|url| url.0),
        supported_interfaces: vec![
            interface(url, JSON_RPC, a2a::VERSION),
            interface(url, "HTTP+JSON", a2a::VERSION),
        ],
        capabilities: capabilities(agent),
        default_input_modes: strings(&[vec![a2a::TEXT, a2a::JSON], model.media_types()].concat()),
        default_output_modes: strings(&output_modes),
        skills: skills(agent),
        ..AgentCard::default()
    };
    if agent.spec.container.is_some() {
        let image = image.cloned().unwrap_or_default();
        let or_text = |modes| unless_empty(modes).unwrap_or_else(|| strings(&[a2a::TEXT]));
        card.default_input_modes = or_text(image.default_input_modes);
        card.default_output_modes = or_text(image.default_output_modes);
        if agent.spec.skills.is_empty() && !image.skills.is_empty() {
            card.skills = image.skills;
        }
    }
    card.supported_interfaces
        .extend(grpc_address.map(|address| interface(address, "GRPC", a2a::VERSION)));
    for (name, scheme) in security_schemes(agent) {
        card.security_requirements.push(SecurityRequirement {
            schemes: [(name.clone(), Scopes::default())].into(),
        });
        card.security_schemes.insert(name, scheme);
    }
    if settings.v03.unwrap_or(true) {
        add_v03_fields(&mut card, url);
    }
    card
}

fn strings(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

fn interface(url: &str, binding: &str, version: &str) -> Interface {
    Interface {
        url: url.into(),
        protocol_binding: binding.into(),
        protocol_version: version.into(),
    }
}

fn capabilities(agent: &Agent) -> Capabilities {
    let extension = |uri: &str, description: &str| Extension {
        uri: uri.into(),
        description: description.into(),
        required: false,
        params: (uri == extensions::BUDGET && !agent.is_ephemeral())
            .then(|| (extensions::DEDUPLICATES.into(), true))
            .into_iter()
            .collect(),
    };
    Capabilities {
        streaming: true,
        push_notifications: agent.spec.push_notifications.is_some(),
        extensions: vec![
            extension(
                extensions::USAGE,
                "The status update that ends a turn carries the task's own token usage.",
            ),
            extension(
                extensions::BUDGET,
                "A request may carry a budget, and each ending says what the task and its delegations incurred.",
            ),
            extension(extensions::HITL, "A task may pause for an approval or an answer."),
        ],
    }
}

fn security_schemes(agent: &Agent) -> Vec<(String, SecurityScheme)> {
    let access = agent.access();
    if access.anonymous {
        return Vec::new();
    }
    let audience = Audience::Call.of(agent.namespace_name(), &agent.name_any());
    let bearer = SchemeDetails {
        description: Some(format!(
            "A Kubernetes ServiceAccount token for the audience {audience}."
        )),
        scheme: Some("bearer".into()),
        bearer_format: Some("JWT".into()),
        open_id_connect_url: None,
    };
    let own = SecurityScheme {
        http_auth_security_scheme: Some(bearer),
        ..Default::default()
    };
    let mut schemes = vec![("serviceAccount".to_owned(), own)];
    for (index, rule) in access.oidc.iter().enumerate() {
        let issuer = rule.issuer.trim_end_matches('/');
        let details = SchemeDetails {
            description: Some(format!("A token for the audience {}.", rule.audience)),
            open_id_connect_url: Some(format!("{issuer}/.well-known/openid-configuration")),
            ..Default::default()
        };
        let scheme = SecurityScheme {
            open_id_connect_security_scheme: Some(details),
            ..Default::default()
        };
        schemes.push((format!("oidc{index}"), scheme));
    }
    schemes
}

fn add_v03_fields(card: &mut AgentCard, url: &str) {
    card.supported_interfaces.push(interface(url, JSON_RPC, "0.3"));
    card.url = Some(url.into());
    card.protocol_version = Some("0.3.0".into());
    card.preferred_transport = Some(JSON_RPC.into());
    for requirement in &card.security_requirements {
        card.security.push(
            requirement
                .schemes
                .keys()
                .map(|name| (name.clone(), Vec::new()))
                .collect(),
        );
    }
    for scheme in card.security_schemes.values_mut() {
        let (kind, details) = match (
            &scheme.http_auth_security_scheme,
            &scheme.open_id_connect_security_scheme,
        ) {
            (Some(details), _) => ("http", details),
            (_, Some(details)) => ("openIdConnect", details),
            (None, None) => continue,
        };
        scheme.v03_details = details.clone();
        scheme.v03_type = Some(kind.into());
    }
}

/// A2A requires at least one skill, and at least one tag on each.
fn skills(agent: &Agent) -> Vec<Skill> {
    if agent.spec.skills.is_empty() {
        let name = agent.name_any();
        let description = agent.spec.description.to_string();
        return vec![Skill {
            id: name.clone(),
            name: name.clone(),
            description,
            tags: vec![name],
            examples: Vec::new(),
        }];
    }
    let skills = agent.spec.skills.iter().map(|skill| Skill {
        id: skill.id.to_string(),
        name: skill.name.to_string(),
        description: skill.description.to_string(),
        tags: if skill.tags.is_empty() {
            vec![skill.id.to_string()]
        } else {
            strings(&skill.tags)
        },
        examples: strings(&skill.examples),
    });
    skills.collect()
}
