//! Compiles an Agent into its bundle.

use std::{collections::BTreeSet, sync::Arc};

use kube::ResourceExt;

use super::{
    Broken, Catalog, Installation, Mending,
    card::cards,
    container,
    objects::{self, memory_limit},
    prompt,
    references::Resolver,
    sharing, workload,
};
use crate::{
    accounting::{Attribution, Sku, TeamBudget},
    api::{Agent, ModelConfigSpec, ReadyReason},
    bundle::{Bundle, Capacity, ContainerSettings, service_account_subject},
};

const TOOL_RESULT_BYTES: u64 = 64 << 10;
/// Each call is stored with them.
const LABELS_MAX: usize = 64;

pub struct Compiled {
    /// `None` if the Agent has never had a model and a prompt.
    pub bundle: Option<Bundle>,
    pub broken: Vec<Broken>,
}

/// Where a reference is broken, the agent keeps what it had in its `last` bundle. So it goes on
/// serving, and other edits, `suspend` above all, still reach it.
pub fn bundle(
    agent: &Agent,
    catalog: &impl Catalog,
    installation: &Installation,
    last: Option<&Bundle>,
) -> Compiled {
    let mut resolver = Resolver {
        agent,
        catalog,
        installation,
        last,
        broken: Vec::new(),
    };
    let shared_model = agent.stands_in_for();
    // A shared model's proxy is sent its callers' Budgets, and has none of its own.
    let mut team_budgets = if shared_model.is_some() {
        Vec::new()
    } else {
        catalog.budgets_of(agent)
    };
    team_budgets.sort_by(|a, b| (&a.name, &a.id).cmp(&(&b.name, &b.id)));
    let priced = |model| with_charts_prices(model, installation, &team_budgets);
    let model = resolver
        .model(&agent.spec.model_config, "spec.modelConfig".into())
        .or_else(|| {
            Some(last?.model.clone())
                .filter(|model| agent.spec.container.is_none() || !model.uses_workload_identity())
        })
        .map(priced);
    let fallbacks = agent.spec.fallback_model_configs.iter().enumerate();
    let fallback_models: Vec<_> = fallbacks
        .filter_map(|(index, name)| resolver.model(name, format!("spec.fallbackModelConfigs[{index}]")))
        .map(priced)
        .collect();
    model
        .iter()
        .chain(&fallback_models)
        .for_each(|model| resolver.check_tiers(model));
    let mut servers = Vec::new();
    let mut delegates = Vec::new();
    for (index, tool) in agent.spec.tools.iter().enumerate() {
        servers.extend(
            tool.server
                .as_ref()
                .and_then(|server| resolver.server(index, server)),
        );
        delegates.extend(
            tool.agent
                .as_ref()
                .map(|delegate| resolver.delegate(index, delegate)),
        );
    }
    let budget = agent
        .spec
        .budget
        .clone()
        .filter(|_| shared_model.is_none())
        .unwrap_or_default();
    if let Some(model) = model.as_ref()
        && budget.limits_cost()
    {
        resolver.check_prices(model, &fallback_models);
    }
    if let Some(model) = &model {
        team_budgets
            .iter()
            .for_each(|budget| resolver.check_currency(model, budget));
    }
    if model
        .iter()
        .chain(&fallback_models)
        .all(|model| model.shared_model().is_some())
    {
        team_budgets.clear();
    }
    let attribution = Arc::new(Attribution {
        labels: Sku::other_labels(agent.labels())
            .take(LABELS_MAX)
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect(),
        budgets: team_budgets.iter().map(|budget| budget.id.clone()).collect(),
    });
    let defaults = Capacity::default();
    let capacity = Capacity {
        running_tasks: agent
            .spec
            .max_running_tasks
            .map_or(defaults.running_tasks, |tasks| tasks.0),
        memory_bytes: memory_limit(agent).unwrap_or(defaults.memory_bytes),
        is_memory_unset: memory_limit(agent).is_none(),
        has_successor: !objects::must_stop_first(
            agent,
            agent.spec.container.as_ref().map(|it| &it.container),
        ) && agent.replicas() > 0,
        is_ephemeral: agent.is_ephemeral(),
    };
    let output_schema = agent.spec.output_schema.clone().map(serde_json::Value::Object);
    if let Some(error) = output_schema
        .as_ref()
        .and_then(|schema| jsonschema::validator_for(schema).err())
    {
        resolver.note(
            ReadyReason::OutputSchemaInvalid,
            "spec.outputSchema".into(),
            format!("spec.outputSchema is not a JSON Schema; correct it: {error}"),
            Mending::Correction,
        );
    }
    let faults = agent.spec.deployment.iter().flat_map(workload::faults);
    resolver
        .broken
        .extend(container::invalid("spec.deployment", faults));
    if let (Some(spec), Some(model)) = (&agent.spec.container, &model) {
        let faults = container::screen(&spec.container, &container::guarded_secrets(agent, model)).faults;
        resolver
            .broken
            .extend(container::invalid("spec.container", faults));
    }
    let container = agent.spec.container.as_ref().map(|spec| ContainerSettings {
        concurrent_tasks: spec.concurrent_tasks.map(|tasks| tasks.0),
        allowed_fields: spec.allowed_fields.clone(),
        card: catalog
            .image_card()
            .or_else(|| last?.container.as_ref()?.card.clone()),
    });
    let image_card = container.as_ref().and_then(|settings| settings.card.as_ref());
    let system_message = prompt::system_message(agent, catalog)
        .map_err(|broken| resolver.broken.push(broken))
        .ok()
        .or_else(|| Some(last?.system_message.clone()));
    let mut bundle = model.zip(system_message).map(|(model, system_message)| Bundle {
        namespace: agent.namespace_name().into(),
        name: agent.name_any(),
        cards: cards(agent, &model, image_card),
        output_schema,
        fallback_models,
        push_notifications: agent.spec.push_notifications.clone(),
        system_message,
        telemetry: installation.telemetry.clone(),
        model,
        standby_model: None,
        standby_secrets: BTreeSet::new(),
        servers,
        delegates,
        ask_user: agent.spec.ask_user,
        tool_result_bytes: agent
            .spec
            .max_tool_result_bytes
            .map_or(TOOL_RESULT_BYTES, |bytes| bytes.0),
        budget,
        carryover: None,
        team_budgets: team_budgets.into(),
        attribution,
        capacity,
        retention: agent.spec.storage.as_ref().and_then(|storage| storage.retention),
        access: agent.access(),
        admin: service_account_subject(agent.namespace_name(), &agent.service_account_name()),
        controller: installation.controller_subject(),
        suspend: agent.spec.suspend,
        container: container.clone(),
        sharing: shared_model.and_then(|name| Some(sharing::settings(&catalog.shared_model(name)?.ok()?))),
    });
    if let (Some(bundle), Some(key)) = (&mut bundle, &installation.card_key) {
        key.sign(&mut bundle.cards, last.map(|last| &last.cards));
    }
    Compiled {
        bundle,
        broken: resolver.broken,
    }
}

/// They stand in for prices that the model lacks. Under a Budget that caps cost, they are also the least that it is charged.
fn with_charts_prices(
    mut model: ModelConfigSpec,
    installation: &Installation,
    budgets: &[TeamBudget],
) -> ModelConfigSpec {
    let charts = installation.prices.get(&model.model.0);
    model.pricing = model.pricing.or_else(|| charts.cloned());
    if let Some(binding) = model.binding.as_mut().filter(|binding| binding.proxied.is_none()) {
        let floor = charts.filter(|_| budgets.iter().any(|budget| budget.currency.is_some()));
        binding.raised_pricing = floor
            .zip(model.pricing.as_ref())
            .and_then(|(floor, own)| own.raised_to(floor));
    }
    model
}

/// Naming another Secret replaces the pod. If the name is wrong, the new pod needs the last good
/// model to go on serving. `has_loaded` says whether a pod has found all of `last`'s Secrets.
pub fn keep_standby(bundle: &mut Bundle, last: &Bundle, has_loaded: bool) {
    let secrets = |model: &ModelConfigSpec| {
        model
            .secret_refs()
            .map(|secret| secret.name.clone())
            .collect::<BTreeSet<_>>()
    };
    let standby = last.standby_model.as_ref().filter(|_| !has_loaded);
    let wanted = secrets(&bundle.model);
    if wanted == secrets(&last.model) {
        bundle.standby_model = standby.cloned();
        bundle.standby_secrets.clone_from(&last.standby_secrets);
    } else {
        let good = standby.unwrap_or(&last.model);
        bundle.standby_secrets = &secrets(good) - &wanted;
        bundle.standby_model = Some(good.clone());
    }
}
