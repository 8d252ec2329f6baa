//! A caller's request: how large it can be billed as, and what is sent in its place.

use reqwest::header::HeaderMap;
use serde_json::{json, value::RawValue};

use super::{
    Result, Unmeterable,
    content::Content,
    endpoint::{Endpoint, Format, Purpose},
    exchange::callers_headers,
    fields::Fields,
    fold, out_of_sight, vocabulary,
};
use crate::{
    api::{ModelConfigSpec, Provider, ShortString},
    model::{
        Dialect, Failure, Model, Quirk, dialect,
        input_count::ask_for_count,
        providers::{claude, openai_chat},
    },
};

/// The most that a chat template adds, with a system prompt of its own.
pub const TEMPLATE_TOKENS: u64 = 256;
const CHOICES_MAX: u64 = 128;
const WHOLE_NUMBER: &str = "a whole number";

pub struct CallerRequest<'a> {
    spec: &'a ModelConfigSpec,
    endpoint: Endpoint,
    /// With the configured model.
    fields: Fields<'a>,
    input_tokens: u64,
    content: Content,
    /// For each choice.
    asked_tokens: Option<u64>,
    choices: u64,
    streams: bool,
    asks_for_usage: bool,
}

impl<'a> CallerRequest<'a> {
    /// `allowed` are the fields that the platform passes on, beside the known ones.
    pub fn read(
        spec: &'a ModelConfigSpec,
        allowed: &[ShortString],
        endpoint: Endpoint,
        json: &'a str,
        content: Content,
    ) -> Result<Self> {
        let Endpoint { format, purpose, .. } = endpoint;
        let mut fields = Fields::parse(json)?;
        check_names(&mut fields, vocabulary::top_level(format, purpose), allowed)?;
        if format == Format::Converse {
            let mut own = fields.object("additionalModelRequestFields")?;
            check_names(&mut own.object("inferenceConfig")?, "topk", &[])?;
            check_names(&mut own, vocabulary::MODEL_FIELDS, allowed)?;
        }

        let mut input_tokens = json.len().saturating_sub(content.file_bytes) as u64 + content.file_tokens;
        if purpose == Purpose::Generate {
            input_tokens += TEMPLATE_TOKENS + content.defined_tool_tokens;
            input_tokens += u64::from(content.has_tools) * endpoint.adapter().tool_prompt_tokens();
        }
        let stream = fields.get("stream", "true or false")?;
        if format == Format::Responses
            && stream == Some(true)
            && fields.raw("top_logprobs").is_some_and(|it| it != "0")
        {
            // They are all repeated in the event that has the usage, which would be too large to read.
            return out_of_sight("\"top_logprobs\" in a stream of Responses");
        }
        let asks_for_usage = fields.object("stream_options")?.raw("include_usage") == Some("true");
        let (asked_tokens, choices) = asked_output(&fields, format)?;
        put_model(&mut fields, spec, &endpoint)?;
        Ok(Self {
            spec,
            streams: endpoint.streams.or(stream).unwrap_or(format == Format::Ollama),
            endpoint,
            fields,
            input_tokens,
            content,
            asked_tokens,
            choices,
            asks_for_usage,
        })
    }

    pub fn purpose(&self) -> Purpose {
        self.endpoint.purpose
    }

    /// The most that the input can be. No token is shorter than a byte.
    pub fn input_tokens(&self) -> u64 {
        self.input_tokens
    }

    pub fn has_files(&self) -> bool {
        self.content.file_tokens > 0
    }

    /// How many answers it asks for.
    pub fn choices(&self) -> u64 {
        self.choices
    }

    /// For each choice.
    pub fn max_tokens(&self) -> u64 {
        match self.endpoint.purpose {
            Purpose::Generate => self.asked_tokens.unwrap_or(u64::MAX).min(self.spec.max_tokens.0),
            Purpose::Embed | Purpose::Count => 0,
        }
    }

    /// What is sent, with this output limit for each choice.
    pub fn body(&self, max_tokens: u64, dialect: Dialect) -> Result<Vec<u8>> {
        let mut fields = self.fields.clone();
        if self.endpoint.format == Format::Ollama
            && let Some(window) = self.spec.context_window
        {
            set_inside(&mut fields, "options", "num_ctx", window.0)?;
        }
        if self.endpoint.purpose == Purpose::Generate {
            self.put_limit(&mut fields, max_tokens, dialect)?;
            // In a spelling that the provider is sure to read.
            if self.endpoint.streams.is_none() && fields.raw("stream").is_some() {
                fields.set("stream", self.streams);
            }
            if self.endpoint.format == Format::Responses || fields.raw("store").is_some() {
                fields.set("store", false);
            }
        }
        Ok(fields.to_json())
    }

    /// Another wording, if the provider refused a field that the caller did not write. It is not remembered, or one
    /// team's request could change every team's.
    pub fn reworded(&self, failure: &Failure, tried: Dialect) -> Option<Dialect> {
        let is_ours = |quirk| {
            quirk == Quirk::OtherLimitName || (quirk == Quirk::NoStreamOptions && !self.spec.is_openai())
        };
        let is_chat = self.endpoint.format == Format::Chat && self.endpoint.purpose == Purpose::Generate;
        let applies = |quirk| is_chat && is_ours(quirk);
        dialect::signed(failure, tried, applies).map(|quirk| tried.with(quirk))
    }

    /// The provider's own count of the input, if it gives one.
    pub async fn count(&self, model: &Model, headers: &HeaderMap) -> Option<u64> {
        let Endpoint { format, url, .. } = self.endpoint.counting(self.spec)?;
        let names = match format {
            Format::Converse => vocabulary::CONVERSE_INPUT,
            _ => vocabulary::top_level(format, Purpose::Count),
        };
        let mut fields = self.fields.clone();
        let uncounted = fields.keep(|name| vocabulary::has(names, name));
        let uncounted_bytes: usize = uncounted.iter().map(|(.., value)| value.get().len()).sum();
        let mut body = Fields::default();
        match (format, self.spec.provider) {
            (Format::Converse, _) => set_inside(&mut body, "input", "converse", fields).ok()?,
            (Format::Gemini, Provider::Gemini) => {
                fields.set("model", googles_name(self.spec));
                body.set("generateContentRequest", fields);
            }
            (Format::Gemini, _) => body = fields,
            _ => {
                fields.set("model", &self.spec.model);
                body = fields;
            }
        }
        let counted = ask_for_count(model, &url, callers_headers(headers), body.to_json()).await?;
        // A URL may give something else the next time, and a tokenizer knows nothing of files.
        let files = if format == Format::Chat {
            self.content.file_tokens
        } else {
            self.content.fetched_tokens
        };
        Some(counted + uncounted_bytes as u64 + files)
    }

    pub fn can_be_counted(&self) -> bool {
        self.endpoint.counting(self.spec).is_some()
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub(super) fn streams(&self) -> bool {
        self.streams
    }

    /// Whether the stream will have a chunk of usage that the caller does not expect.
    pub(super) fn has_unasked_usage(&self) -> bool {
        self.endpoint.format == Format::Chat && !self.asks_for_usage
    }

    fn put_limit(&self, fields: &mut Fields, limit: u64, dialect: Dialect) -> Result<()> {
        let is_lowered = self.asked_tokens.is_none_or(|asked| limit < asked);
        match self.endpoint.format {
            Format::Chat => {
                for name in ["max_tokens", "max_completion_tokens", "stream_options"] {
                    fields.remove(name);
                }
                fields.set(openai_chat::limit_name(self.spec, dialect), limit);
                if self.streams && !dialect.has(Quirk::NoStreamOptions) {
                    // Nothing of the caller's may get the options refused, and so left out.
                    let mut options = json!({"include_usage": true});
                    if self.spec.is_openai()
                        && self.fields.object("stream_options")?.raw("include_obfuscation") == Some("false")
                    {
                        options["include_obfuscation"] = false.into();
                    }
                    fields.set("stream_options", options);
                }
            }
            Format::Responses => fields.set("max_output_tokens", limit),
            Format::Messages => {
                fields.set("max_tokens", limit);
                if is_lowered {
                    fit_thinking(fields, limit)?;
                }
            }
            Format::Gemini => set_inside(fields, "generationConfig", "maxOutputTokens", limit)?,
            Format::Converse => {
                set_inside(fields, "inferenceConfig", "maxTokens", limit)?;
                if is_lowered && fields.raw("additionalModelRequestFields").is_some() {
                    fields.edit("additionalModelRequestFields", |own| fit_thinking(own, limit))?;
                }
            }
            Format::Ollama => set_inside(fields, "options", "num_predict", limit)?,
        }
        Ok(())
    }
}

/// Drops the unknown fields that ask for nothing, and refuses the others.
fn check_names(fields: &mut Fields, known: &str, allowed: &[ShortString]) -> Result<()> {
    let is_allowed = |name: &str| {
        allowed
            .iter()
            .any(|it| fold(it).is_ok_and(|folded| folded == name))
    };
    for (folded, name, value) in fields.keep(|name| vocabulary::has(known, name) || is_allowed(name)) {
        if !["null", "false", "[]", "{}", "\"\""].contains(&value.get()) {
            return vocabulary::refuse(&name, &folded);
        }
    }
    Ok(())
}

/// The output limit, if there is one, and the number of choices.
fn asked_output(fields: &Fields, format: Format) -> Result<(Option<u64>, u64)> {
    let number = |fields: &Fields, name| fields.get::<i64>(name, WHOLE_NUMBER);
    let (limit, choices) = match format {
        Format::Chat => (
            number(fields, "max_completion_tokens")?.or(number(fields, "max_tokens")?),
            number(fields, "n")?,
        ),
        Format::Responses => (number(fields, "max_output_tokens")?, None),
        Format::Messages => (number(fields, "max_tokens")?, None),
        Format::Gemini => {
            let config = fields.object("generationConfig")?;
            (
                number(&config, "maxOutputTokens")?,
                number(&config, "candidateCount")?,
            )
        }
        Format::Converse => (number(&fields.object("inferenceConfig")?, "maxTokens")?, None),
        Format::Ollama => (number(&fields.object("options")?, "num_predict")?, None),
    };
    let choices = choices.unwrap_or(1);
    if !(1..=CHOICES_MAX as i64).contains(&choices) {
        return Err(Unmeterable(format!(
            "a request may ask for 1 to {CHOICES_MAX} choices"
        )));
    }
    // Claude takes 0 to warm its cache. To other servers it means no limit, as a negative number does.
    let least = if format == Format::Messages { 0 } else { 1 };
    let limit = limit.filter(|limit| *limit >= least);
    Ok((limit.map(|limit| limit as u64), choices as u64))
}

fn put_model(fields: &mut Fields, spec: &ModelConfigSpec, endpoint: &Endpoint) -> Result<()> {
    let rename = |fields: &mut Fields| {
        if fields.raw("model").is_some() {
            match spec.provider {
                Provider::Gemini => fields.set("model", googles_name(spec)),
                _ => fields.remove("model"),
            }
        }
    };
    match (spec.provider, endpoint.format) {
        (_, Format::Gemini) => {
            rename(fields);
            if fields.raw("generateContentRequest").is_some() {
                fields.edit("generateContentRequest", |inner| {
                    rename(inner);
                    Ok(())
                })?;
            }
            if let Some(batch) = fields.get::<Vec<Box<RawValue>>>("requests", "a list")? {
                let requests = batch.iter().map(|request| Fields::parse(request.get()));
                let mut requests = requests.collect::<Result<Vec<_>>>()?;
                requests.iter_mut().for_each(rename);
                fields.set("requests", requests);
            }
        }
        // The URL names it.
        (Provider::Bedrock, _) => fields.remove("model"),
        (Provider::VertexAI, _) if endpoint.purpose == Purpose::Generate => fields.remove("model"),
        _ => fields.set("model", &spec.model),
    }
    Ok(())
}

fn googles_name(spec: &ModelConfigSpec) -> String {
    format!("models/{}", spec.model.trim_start_matches("models/"))
}

fn set_inside(fields: &mut Fields, object: &str, name: &str, value: impl serde::Serialize) -> Result<()> {
    fields.edit(object, |inner| {
        inner.set(name, value);
        Ok(())
    })
}

/// Claude refuses a budget for thinking that is not below the output limit.
fn fit_thinking(fields: &mut Fields, limit: u64) -> Result<()> {
    let Some(asked) = fields.object("thinking")?.get("budget_tokens", WHOLE_NUMBER)? else {
        return Ok(());
    };
    match claude::thinking_budget(asked, limit) {
        Some(budget) => set_inside(fields, "thinking", "budget_tokens", budget)?,
        None => fields.set("thinking", json!({"type": "disabled"})),
    }
    Ok(())
}
