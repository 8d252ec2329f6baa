//! Looks through a request for what costs more than its bytes: files and tools. It refuses what has no bound.

use super::{
    Result,
    endpoint::{Endpoint, Format},
    out_of_sight, stored,
    tree::Node,
    vocabulary,
};
use crate::{
    api::ModelConfigSpec,
    conversation::{FileTokens, bound_file},
    model::{file_tokens, usage_fields::is_priced_apart},
};

/// The most that a provider adds to the prompt for a tool that it has defined itself.
const DEFINED_TOOL_TOKENS: u64 = 5000;
/// Looking into one may take tens of milliseconds. The others count as a full window.
const DOCUMENTS_MEASURED_MAX: usize = 4;
/// Some milliseconds of parsing at worst.
const GLANCE_BYTES_MAX: usize = 1 << 20;
/// The caller runs these.
const DEFINED_TOOLS: [&str; 6] = [
    "bash_",
    "text_editor_",
    "computer",
    "memory_",
    "local_shell",
    "apply_patch",
];
const IMAGE: &str = "image/";
const PDF: &str = "application/pdf";

#[derive(Clone, Copy, Default)]
pub struct Content {
    /// The most that the files are billed as, and those of them that the provider fetches.
    pub(super) file_tokens: u64,
    pub(super) fetched_tokens: u64,
    /// What they take of the request.
    pub(super) file_bytes: usize,
    pub(super) has_tools: bool,
    pub(super) defined_tool_tokens: u64,
    documents: usize,
}

impl Content {
    /// It may take long.
    pub fn of(spec: &ModelConfigSpec, endpoint: &Endpoint, json: &str) -> Result<Self> {
        inspect(spec, endpoint.format, json, DOCUMENTS_MEASURED_MAX)
    }

    /// `None` if the request is large, or has a document to look into.
    pub fn at_a_glance(spec: &ModelConfigSpec, endpoint: &Endpoint, json: &str) -> Result<Option<Self>> {
        let content = (json.len() <= GLANCE_BYTES_MAX).then(|| inspect(spec, endpoint.format, json, 0));
        Ok(content.transpose()?.filter(|content| content.documents == 0))
    }
}

fn inspect(spec: &ModelConfigSpec, format: Format, json: &str, documents_measured: usize) -> Result<Content> {
    let (request, costs) = (Node::parse(json)?, file_tokens(spec));
    let mut inspector = Inspector {
        spec,
        format,
        costs,
        documents_measured,
        content: Content::default(),
    };
    inspector.visit(&request)?;
    if format == Format::Responses {
        request.get("input").items().iter().try_for_each(check_item)?;
    }
    let mut content = inspector.content;
    content.file_tokens = content.file_tokens.min(costs.window);
    content.fetched_tokens = content.fetched_tokens.min(costs.window);
    Ok(content)
}

fn check_item(item: &Node) -> Result<()> {
    let has = |name| item.get(name).text().is_some();
    match item.get("type").text() {
        Some("item_reference") => stored("an item_reference"),
        None if has("id") && !has("role") => stored("an item_reference"),
        Some("compaction_trigger") => out_of_sight("compaction"),
        _ => Ok(()),
    }
}

struct Inspector<'a> {
    spec: &'a ModelConfigSpec,
    format: Format,
    costs: FileTokens,
    documents_measured: usize,
    content: Content,
}

impl Inspector<'_> {
    fn visit(&mut self, node: &Node) -> Result<()> {
        if let Node::List(items) = node {
            return items.iter().try_for_each(|item| self.visit(item));
        }
        for (name, value) in node.fields() {
            self.check(name, value)?;
            self.add_files(node, name, value)?;
            self.visit(value)?;
        }
        Ok(())
    }

    fn check(&mut self, name: &str, value: &Node) -> Result<()> {
        let word = value.text().or(value.get("type").text());
        match name {
            "fileid" => stored("\"file_id\""),
            "cachedcontent" => stored("\"cachedContent\""),
            "s3location" | "gcsuri" => stored("a file in a bucket"),
            "audio" if value.get("id").text().is_some() => stored("an earlier reply's audio"),
            "inputaudio" => out_of_sight("audio"),
            "routingconfig" | "modelselectionconfig" => out_of_sight("a choice of models"),
            "servicetier" | "speed" | "inferencegeo" | "latency"
                if is_priced_apart(word) && word != Some("standard_only") =>
            {
                out_of_sight(&format!("the tier \"{:.32}\"", word.unwrap_or_default()))
            }
            "reasoning" if is_priced_apart(value.get("mode").text()) => out_of_sight("that reasoning mode"),
            "ttl" if !matches!(word, Some("5m" | "30m")) && !self.has_long_cache_price() => {
                out_of_sight("a long cache lifetime while its pricing has no longCacheWritePerMillion")
            }
            "modalities" | "responsemodalities" => {
                let is_text = |item: &Node| item.text().is_some_and(|text| text.eq_ignore_ascii_case("text"));
                match value.items().iter().all(is_text) {
                    true => Ok(()),
                    false => out_of_sight("output other than text"),
                }
            }
            "edits" => {
                let only_clears =
                    |edit: &Node| edit.get("type").text().is_some_and(|it| it.starts_with("clear_"));
                match value.items().iter().all(only_clears) {
                    true => Ok(()),
                    false => out_of_sight("compaction"),
                }
            }
            "functions" => {
                self.content.has_tools = true;
                Ok(())
            }
            "tools" | "tool" => value.items().iter().try_for_each(|tool| self.add_tool(tool)),
            _ => Ok(()),
        }
    }

    fn has_long_cache_price(&self) -> bool {
        let mut pricing = self.spec.pricing.iter();
        self.spec.caches_for_an_hour() || pricing.all(|it| it.prices.long_cache_write_per_million.is_some())
    }

    fn add_tool(&mut self, tool: &Node) -> Result<()> {
        self.content.has_tools = true;
        let mut names = tool.fields().iter().map(|(name, _)| name.as_str());
        let hosted = match (self.format, tool.get("type").text()) {
            (Format::Gemini, _) => names.find(|name| *name != "functiondeclarations"),
            (Format::Converse, _) => names.find(|name| !vocabulary::has("toolspec cachepoint", name)),
            // Gateways read a provider's own tool from a field beside `function`.
            (Format::Chat, None | Some("function" | "custom")) => {
                names.find(|name| !vocabulary::has("type function custom cachecontrol strict", name))
            }
            (_, None | Some("function" | "custom" | "namespace")) => None,
            (_, Some(kind)) if DEFINED_TOOLS.iter().any(|start| kind.starts_with(start)) => {
                self.content.defined_tool_tokens += DEFINED_TOOL_TOKENS;
                None
            }
            (_, kind) => kind,
        };
        hosted.map_or(Ok(()), |name| {
            out_of_sight(&format!("the hosted tool \"{name:.64}\""))
        })
    }

    /// `value` is the field `name` of `parent`.
    fn add_files(&mut self, parent: &Node, name: &str, value: &Node) -> Result<()> {
        let text = |name| value.get(name).text();
        let media_type = text("mediatype").or(text("mimetype")).unwrap_or_default();
        let url = value.text().or(text("url"));
        match name {
            "imageurl" => self.add_url(IMAGE, url)?,
            "fileurl" | "videourl" | "audiourl" | "documenturl" => self.add_url("", url)?,
            "filedata" => match value.text() {
                Some(data) if !data.contains(':') => self.add(PDF, Some(data)),
                Some(url) => self.add_url("", Some(url))?,
                None => self.add_url(media_type, text("fileuri"))?,
            },
            "inlinedata" => self.add(media_type, text("data")),
            "source" if text("type") == Some("base64") => self.add(media_type, text("data")),
            "source" if text("type") == Some("url") => {
                let is_image = parent.get("type").text() == Some("image");
                self.add_url(if is_image { IMAGE } else { "" }, url)?;
            }
            "image" | "document" | "video" | "audio" => {
                if let Some(data) = value.get("source").get("bytes").text() {
                    let media_type = match name {
                        "image" => IMAGE,
                        "document" if matches!(text("format"), Some("txt" | "md" | "csv" | "html")) => {
                            "text/"
                        }
                        "document" => PDF,
                        _ => "",
                    };
                    self.add(media_type, Some(data));
                }
            }
            "images" => value
                .items()
                .iter()
                .for_each(|image| self.add(IMAGE, image.text())),
            _ => {}
        }
        Ok(())
    }

    /// The provider fetches a URL with the platform's rights, so it must be one that anyone can read.
    fn add_url(&mut self, media_type: &str, url: Option<&str>) -> Result<()> {
        let url = url.unwrap_or_default();
        if let Some((media_type, data)) = url
            .strip_prefix("data:")
            .and_then(|rest| rest.split_once(";base64,"))
        {
            self.add(media_type, Some(data));
            return Ok(());
        }
        let is_public = url::Url::parse(url).is_ok_and(|url| {
            let host = url.host_str().unwrap_or_default().trim_end_matches('.');
            let is_googles = host.ends_with(".googleapis.com") || host.ends_with(".cloud.google.com");
            matches!(url.scheme(), "http" | "https") && !(self.format == Format::Gemini && is_googles)
        });
        if !is_public {
            return stored("a file that is neither in the request nor at a public URL");
        }
        self.content.fetched_tokens += bound_file(media_type, None, self.costs);
        self.add(media_type, None);
        Ok(())
    }

    fn add(&mut self, media_type: &str, base64: Option<&str>) {
        // Its bytes bound it already.
        if media_type.starts_with("text/") && base64.is_some() {
            return;
        }
        self.content.file_bytes += base64.map_or(0, str::len);
        self.content.documents += usize::from(media_type == PDF);
        let may_look = media_type != PDF || self.content.documents <= self.documents_measured;
        if self.content.file_tokens < self.costs.window {
            self.content.file_tokens += bound_file(media_type, base64.filter(|_| may_look), self.costs);
        }
    }
}
