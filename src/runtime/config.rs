//! What the runtime serves at one moment.

use std::{path::Path, sync::Arc};

use crate::{
    accounting::{Charge, OUTPUT_TOKENS_MIN},
    api::ModelConfigSpec,
    bundle::{Bundle, Problem, ProblemKind},
    conversation::estimate_text,
    http::Secrets,
    model::{Model, Prefix},
    proxy,
    telemetry::traces::Exporter,
    tools::{ToolSet, Toolbox},
};

/// What a chat template adds around the prompt and before the reply.
const TEMPLATE_TOKENS: u64 = 24;
const SHORT_QUESTION_TOKENS: u64 = 32;

#[derive(Clone)]
pub struct Config {
    pub bundle: Bundle,
    pub fingerprint: String,
    /// The last model that loaded, which may be an earlier bundle's.
    pub model: Option<Arc<Model>>,
    fallbacks: Vec<Arc<Model>>,
    /// The system message, with the output schema if there is one.
    pub(super) prompt: String,
    pub(super) output: Option<Arc<jsonschema::Validator>>,
    pub tools: Arc<Toolbox>,
    pub problem: Option<Problem>,
    pub(super) exporter: Option<Arc<Exporter>>,
    prompt_size: Prefix,
}

impl Config {
    /// If the model cannot be loaded, the previous one stays in use. The rest of the bundle always
    /// applies, so that `suspend`, `access`, budgets and tool lists never wait for a Secret.
    pub fn load(
        mut bundle: Bundle,
        fingerprint: String,
        secrets: &Secrets,
        tokens_dir: Option<&Path>,
        previous: Option<&Self>,
    ) -> Self {
        let build = |spec: &_| Model::new(Clone::clone(spec), secrets, tokens_dir).map(Arc::new);
        let fallback = || {
            previous
                .and_then(|old| old.model.clone())
                .or_else(|| build(bundle.standby_model.as_ref()?).ok())
        };
        let (mut model, mut problem) = match build(&bundle.model) {
            Ok(model) => (Some(model), None),
            Err(problem) => (fallback(), Some(problem)),
        };
        let has_kept_own_key = bundle.model.shared_model().is_some()
            && model.as_ref().is_some_and(|it| it.spec.shared_model().is_none());
        // The bundle leaves the Budgets to a proxy, which these calls do not pass.
        match previous.filter(|_| has_kept_own_key) {
            Some(old) => {
                bundle.team_budgets = old.bundle.team_budgets.clone();
                bundle.attribution = old.bundle.attribution.clone();
            }
            None if has_kept_own_key => model = None,
            None => {}
        }
        let tools = Arc::new(Toolbox::load(
            &bundle,
            secrets,
            tokens_dir,
            previous.map(|old| &*old.tools),
        ));
        let fallbacks = bundle
            .fallback_models
            .iter()
            .filter_map(|spec| {
                build(spec)
                    .map_err(|missing| problem = problem.take().or(Some(missing)))
                    .ok()
            })
            .collect();
        let output = bundle
            .output_schema
            .as_ref()
            .and_then(|schema| jsonschema::validator_for(schema).ok())
            .map(Arc::new);
        let mut prompt = bundle.system_message.clone();
        if let Some(schema) = &bundle.output_schema {
            // Not every provider can be held to a schema, least of all beside tools.
            prompt +=
                &format!("\n\nYour final answer must be only JSON that fits this JSON Schema:\n{schema}");
            if output.is_none() {
                model = None;
                problem = Some(ProblemKind::BundleInvalid.because("spec.outputSchema is not a JSON Schema"));
            }
        }
        let format = bundle
            .output_schema
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default();
        let prompt_size = Prefix {
            estimated_tokens: TEMPLATE_TOKENS + estimate_text(&prompt) + estimate_text(&format),
            tokens_max: TEMPLATE_TOKENS + (prompt.len() + format.len()) as u64,
        };
        let exporter = Exporter::load(&bundle, previous.and_then(|old| old.exporter.as_ref()))
            .unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot export traces");
                None
            });
        Self {
            bundle,
            fingerprint,
            model,
            fallbacks,
            prompt,
            output,
            tools,
            problem,
            exporter,
            prompt_size,
        }
    }

    /// The model that is tried first, or that would be if it had loaded.
    pub(super) fn first_model(&self) -> &ModelConfigSpec {
        self.model
            .as_ref()
            .map_or(&self.bundle.model, |model| &model.spec)
    }

    /// In the order in which they are tried.
    pub(super) fn models(&self) -> impl Iterator<Item = &Arc<Model>> {
        self.model.iter().chain(&self.fallbacks)
    }

    /// The most input that any of its models takes.
    pub(super) fn window_tokens(&self) -> u64 {
        self.models()
            .map(|model| model.input_tokens_max())
            .max()
            .unwrap_or(0)
    }

    /// Fails while a new store could refill the day's and month's caps.
    pub(super) fn check_carryover(&self, store_id: &str) -> Result<(), &'static str> {
        let is_for_another = self
            .bundle
            .carryover
            .as_ref()
            .is_some_and(|it| it.store_id != store_id);
        if is_for_another && self.bundle.budget.has_period_cap() {
            return Err(
                "the agent's store is new, and the controller has not yet told it what this day and month have spent",
            );
        }
        Ok(())
    }

    pub fn problem(&self) -> Option<Problem> {
        self.problem.clone().or_else(|| self.tools.problem())
    }

    pub(super) fn prefix(&self, model: &Model, tool_set: &ToolSet) -> Prefix {
        let mut prefix = self.prompt_size;
        if !tool_set.definitions.is_empty() {
            prefix.estimated_tokens += tool_set.estimated_tokens + model.tool_prompt_tokens();
            prefix.tokens_max += tool_set.tokens_max + model.tool_prompt_tokens();
        }
        prefix
    }

    pub(super) fn smallest_call(&self) -> Charge {
        let Some(model) = &self.model else {
            return Charge::default();
        };
        if self.bundle.sharing.is_some() || self.bundle.container.is_some() {
            return proxy::smallest_call(&model.spec);
        }
        let prefix = self.prefix(model, &self.tools.current_tool_set());
        let input_tokens = model.counter.prefix_tokens_max(prefix) + SHORT_QUESTION_TOKENS;
        Charge::at_most(input_tokens, OUTPUT_TOKENS_MIN, model.spec.cap_pricing())
    }
}
