//! What one model is about to be sent, before its output limit is known.

use std::sync::Arc;

use crate::{
    conversation::{self, Fitted, InputBound, Message},
    model::{self, Dialect, Model, Origin, Prefix, Request, Search},
    runtime::{config::Config, turn::journal::History},
    tools::ToolSet,
};

/// How often a request holds the conversation, while it is being encoded.
const REQUEST_COPIES: usize = 4;

pub(super) struct ModelInput<'a> {
    config: &'a Config,
    model: &'a Arc<Model>,
    tools: &'a ToolSet,
    prefix: Prefix,
    fitted: Fitted,
    dialect: Dialect,
}

impl<'a> ModelInput<'a> {
    /// Trims the history to what the search allows.
    pub fn fit(
        config: &'a Config,
        model: &'a Arc<Model>,
        tools: &'a ToolSet,
        history: &History,
        search: &Search,
    ) -> Self {
        let prefix = config.prefix(model, tools);
        let fitted = conversation::fit(
            &model.spec.model,
            prefix.estimated_tokens,
            history.all(),
            search.input_tokens_max(),
        );
        Self {
            config,
            model,
            tools,
            prefix,
            fitted,
            dialect: search.dialect(),
        }
    }

    pub fn is_trimmed(&self) -> bool {
        self.fitted.trimmed.is_some()
    }

    pub fn model(&self) -> &'a Arc<Model> {
        self.model
    }

    /// By the estimate alone.
    pub fn estimated_tokens(&self) -> u64 {
        self.fitted.estimated_tokens
    }

    /// By the provider's last count, and the estimate for what is new.
    pub fn expected_tokens(&self) -> u64 {
        self.fitted.input_tokens
    }

    pub fn bound(&self, history: &History) -> InputBound {
        let Model { spec, counter, .. } = &**self.model;
        let fixed = counter.prefix_tokens_max(self.prefix);
        conversation::bound_input(
            &spec.model,
            fixed,
            self.messages(history),
            &self.fitted,
            model::file_tokens(spec),
        )
    }

    pub fn note_count(&self, input_tokens: u64) {
        self.model.counter.note_input(self.prefix, input_tokens);
    }

    pub fn memory_bytes(&self, history: &History) -> usize {
        let bytes: usize = self.messages(history).iter().map(Message::bytes).sum();
        REQUEST_COPIES * (bytes + self.prefix.tokens_max as usize)
    }

    pub fn request<'b>(&'b self, history: &'b History, max_tokens: u64) -> Request<'b> {
        Request {
            system: &self.config.prompt,
            tools: &self.tools.definitions,
            messages: self.messages(history),
            output_schema: self.config.bundle.output_schema.as_ref(),
            input_tokens: 0,
            max_tokens,
            dialect: self.dialect,
            origin: Origin::default(),
        }
    }

    fn messages<'b>(&'b self, history: &'b History) -> &'b [Message] {
        self.fitted.trimmed.as_deref().unwrap_or(history.all())
    }
}
