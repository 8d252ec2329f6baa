//! A connection to an MCP server over HTTP, kept up in the background.

mod legacy;
mod reply;
mod transport;

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use rmcp::{
    ClientHandler, RoleClient, ServiceError,
    model::{
        CallToolRequestParams, CallToolResponse, ClientConfig, Implementation, PaginatedRequestParams,
        ProtocolVersion,
    },
    service::{
        ClientCacheConfig, ClientInitializeError, ClientLifecycleMode, NotificationContext, RunningService,
        serve_client_with_lifecycle,
    },
    transport::{
        DynamicTransportError, StreamableHttpClientTransport,
        common::client_side_sse::ExponentialBackoff,
        streamable_http_client::{StreamableHttpClientTransportConfig, StreamableHttpError},
    },
};
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use self::{
    legacy::LegacyTransport,
    reply::{Condenser, DEFINITIONS_BYTES_MAX, too_many_tools},
    transport::{EXACT_ARGUMENTS, Transport},
};
use super::{Changes, PATIENCE, brief};
use crate::{
    api,
    bundle::{McpServer, Problem, ProblemKind, ToolListing},
    conversation::{File, Source, ToolCall, ToolDefinition},
    http::{Credentials, Peer, Pool, Secrets, retry::backoff, root_cause},
};

/// Longer than the 10 s for which rmcp awaits an answer to its probe of the newer protocol.
const CONTACT_TIMEOUT: Duration = Duration::from_secs(15);
const RELIST_INTERVAL: Duration = Duration::from_secs(30);
const RELIST_INTERVAL_MIN: Duration = Duration::from_millis(250);
const TOOL_PAGES_MAX: usize = 100;
const CALLS_AT_ONCE_MAX: usize = 1024;

type Session = RunningService<RoleClient, Handler>;

#[derive(Default)]
struct State {
    session: Option<Arc<Session>>,
    /// Kept while the server is away, so that the model's prompt does not change.
    tools: Arc<Vec<ToolDefinition>>,
    trouble: Option<String>,
}

/// What the model is told in place of a result.
pub enum ToolError {
    Failed(String),
    /// The tool may have run.
    Unknown(String),
}

pub struct ToolOutput {
    pub text: String,
    pub images: Vec<File>,
}

pub struct Server {
    name: String,
    timeout: api::Duration,
    condenser: Arc<Condenser>,
    state: watch::Receiver<State>,
    recheck: Arc<Notify>,
    started: Instant,
    _keeper: AbortOnDropHandle<()>,
}

impl Server {
    /// `old` is the connection to the same URL under the previous bundle.
    pub(super) fn start(
        spec: &McpServer,
        result_bytes: usize,
        secrets: &Secrets,
        tokens_dir: Option<&Path>,
        old: Option<&Arc<Self>>,
        changes: &Changes,
    ) -> Result<Arc<Self>, Problem> {
        let credentials = Credentials::of(&spec.remote, secrets)?;
        let mut tool_names = spec.tool_names.clone();
        if !tool_names.is_empty() {
            tool_names.extend_from_slice(&spec.require_approval);
        }
        let condenser = Arc::new(Condenser {
            credentials,
            result_bytes,
            tool_names,
        });
        if let Some(old) = old.filter(|old| old.condenser == condenser && old.timeout == spec.timeout) {
            return Ok(old.clone());
        }
        let (state, receiver) = watch::channel(State {
            tools: old.map(|old| old.tools()).unwrap_or_default(),
            ..State::default()
        });
        let url = spec.remote.url.clone();
        let recheck = Arc::new(Notify::new());
        let keeper = Keeper {
            transport: Transport::new(
                Pool::new(condenser.credentials.clone(), &url, Peer::ToolServer)?,
                condenser.clone(),
                tokens_dir
                    .zip(spec.token_file())
                    .map(|(dir, file)| dir.join(file)),
            ),
            url,
            state,
            recheck: recheck.clone(),
            changes: changes.clone(),
        };
        Ok(Arc::new(Self {
            name: spec.name.clone(),
            timeout: spec.timeout,
            condenser,
            state: receiver,
            recheck,
            started: Instant::now(),
            _keeper: AbortOnDropHandle::new(tokio::spawn(keeper.run())),
        }))
    }

    pub(super) fn tools(&self) -> Arc<Vec<ToolDefinition>> {
        self.state.borrow().tools.clone()
    }

    pub(super) fn has_tool(&self, name: &str) -> bool {
        self.state.borrow().tools.iter().any(|tool| tool.name == name)
    }

    /// As one of so many `listings` in a report.
    pub(super) fn listing(&self, listings: usize) -> ToolListing {
        let tools = self.tools();
        ToolListing {
            name: self.name.clone(),
            generation: None,
            problem: self.problem(),
            tools: ToolListing::first_names(tools.iter().map(|tool| &tool.name), listings),
            tool_count: tools.len() as u64,
        }
    }

    /// Why it could not be listed.
    pub(super) fn trouble(&self) -> Option<String> {
        let why = self.state.borrow().trouble.clone()?;
        Some(brief(self.condenser.credentials.redact_error(why)))
    }

    pub(super) fn recheck(&self) {
        self.recheck.notify_one();
    }

    pub(super) fn problem(&self) -> Option<Problem> {
        let name = &self.name;
        match self.trouble() {
            Some(why) => Some(ProblemKind::ToolServerUnavailable.because(format!(
                "ToolServer \"{name}\" is unavailable; check that it runs, and its url and headers: {why}"
            ))),
            None => self
                .state
                .borrow()
                .session
                .is_none()
                .then(|| ProblemKind::Connecting.because(format!("connecting to ToolServer \"{name}\""))),
        }
    }

    pub(super) async fn first_contact(&self) {
        let is_settled = |state: &State| state.session.is_some() || state.trouble.is_some();
        if !is_settled(&self.state.borrow()) {
            let _ = timeout_at(self.started + PATIENCE, self.state.clone().wait_for(is_settled)).await;
        }
    }

    /// The result, or why there is none. A call is never sent twice. Dropping this cancels it.
    pub async fn call(&self, tool: String, call: ToolCall) -> Result<ToolOutput, ToolError> {
        let name = &self.name;
        let session = self.session().await.ok_or_else(|| {
            ToolError::Failed(format!(
                "the tool server {name} is unavailable, and the tool did not run"
            ))
        })?;
        let mut params = CallToolRequestParams::new(tool);
        params.arguments = Some(call.arguments);
        if let Some(exact) = call.exact_arguments {
            params.meta = serde_json::from_value(json!({EXACT_ARGUMENTS: exact})).ok();
        }
        let redact = |text| self.condenser.credentials.redact_error(text);
        let failed = |text| ToolError::Failed(redact(text));
        let unknown = "whether the tool ran is unknown, and it was not tried again";
        match timeout(self.timeout.0, session.call_tool_once(params)).await {
            Ok(Ok(CallToolResponse::Complete(result))) => output_of(json!(result)).map_err(failed),
            Ok(Ok(_)) => Err(failed(
                "the tool asked for input or a background task, which this agent cannot give".into(),
            )),
            Ok(Err(ServiceError::McpError(error))) => Err(failed(error.message.into())),
            Ok(Err(error)) => {
                self.recheck.notify_one();
                let broken = |effect| {
                    format!(
                        "the connection to the tool server {name} failed; {effect}: {}",
                        root_cause(&error)
                    )
                };
                if never_connected(&error) {
                    Err(failed(broken("the tool did not run")))
                } else {
                    Err(ToolError::Unknown(redact(broken(unknown))))
                }
            }
            Err(_) => Err(ToolError::Unknown(format!(
                "the tool gave no result within {}; {unknown}",
                self.timeout
            ))),
        }
    }

    async fn session(&self) -> Option<Arc<Session>> {
        let mut state = self.state.clone();
        if state.borrow().session.is_none() {
            self.recheck.notify_one();
        }
        timeout(PATIENCE, state.wait_for(|state| state.session.is_some()))
            .await
            .ok()?
            .ok()?
            .session
            .clone()
    }
}

fn never_connected(error: &ServiceError) -> bool {
    matches!(error, ServiceError::TransportSend(failure) if http_error(failure).is_some_and(reqwest::Error::is_connect))
}

/// rmcp's errors do not give it as their source.
fn http_error(failure: &DynamicTransportError) -> Option<&reqwest::Error> {
    if let StreamableHttpError::Client(cause) = failure.error.downcast_ref()? {
        Some(cause)
    } else {
        None
    }
}

/// The transport has made one text of it, which its images follow.
fn output_of(mut result: Value) -> Result<ToolOutput, String> {
    let text = match result.pointer_mut("/content/0/text").map(Value::take) {
        Some(Value::String(text)) => text,
        _ => "[no output]".into(),
    };
    if result["isError"] == true {
        return Err(text);
    }
    let image = |block: &mut Value| {
        let Value::String(data) = block.get_mut("data")?.take() else {
            return None;
        };
        Some(File {
            name: "image".into(),
            media_type: block["mimeType"].as_str()?.into(),
            source: Source::Base64(data),
        })
    };
    let images = result["content"]
        .as_array_mut()
        .into_iter()
        .flatten()
        .filter_map(image)
        .collect();
    Ok(ToolOutput { text, images })
}

struct Handler(Arc<Notify>);

impl ClientHandler for Handler {
    fn get_info(&self) -> ClientConfig {
        ClientConfig::new(
            Default::default(),
            Implementation::new("cardinal", env!("CARGO_PKG_VERSION")),
        )
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.0.notify_one();
    }
}

struct Keeper {
    transport: Transport,
    url: String,
    state: watch::Sender<State>,
    recheck: Arc<Notify>,
    changes: Changes,
}

impl Keeper {
    async fn run(self) {
        let mut failures = 0;
        loop {
            let contact = timeout(CONTACT_TIMEOUT, self.list_tools())
                .await
                .context("it does not answer")
                .flatten();
            let wait = match contact {
                Ok(_) => RELIST_INTERVAL,
                Err(_) => backoff(failures, RELIST_INTERVAL_MIN, Duration::from_secs(5)),
            };
            failures = if contact.is_ok() { 0 } else { failures + 1 };
            self.publish(contact);
            sleep(RELIST_INTERVAL_MIN).await;
            let _ = timeout(wait, self.recheck.notified()).await;
        }
    }

    fn publish(&self, contact: anyhow::Result<(Arc<Session>, Vec<ToolDefinition>)>) {
        let mut has_changed = false;
        self.state.send_modify(|state| {
            let new = match contact {
                Ok((session, tools)) => State {
                    session: Some(session),
                    tools: Arc::new(tools),
                    trouble: None,
                },
                // The first cause stands, as later ones differ only in ports and wording.
                Err(error) => State {
                    session: None,
                    tools: state.tools.clone(),
                    trouble: state.trouble.clone().or(Some(error.root_cause().to_string())),
                },
            };
            has_changed = new.tools != state.tools
                || new.trouble != state.trouble
                || new.session.is_some() != state.session.is_some();
            *state = new;
        });
        if has_changed {
            self.changes.send_modify(|count| *count += 1);
        }
    }

    async fn list_tools(&self) -> anyhow::Result<(Arc<Session>, Vec<ToolDefinition>)> {
        let known = self.state.borrow().session.clone();
        let session = match known.filter(|session| !session.is_transport_closed()) {
            Some(session) => session,
            None => Arc::new(self.connect().await?),
        };
        let mut listed = Vec::new();
        let mut bytes = 0;
        let mut cursor = None;
        for _ in 0..TOOL_PAGES_MAX {
            let page = session
                .list_tools(Some(PaginatedRequestParams::default().with_cursor(cursor)))
                .await?;
            bytes += serde_json::to_vec(&page.tools)?.len();
            anyhow::ensure!(bytes <= DEFINITIONS_BYTES_MAX, too_many_tools());
            listed.extend(page.tools);
            cursor = page.next_cursor;
            if cursor.is_none() {
                break;
            }
        }
        let define = |tool: rmcp::model::Tool| ToolDefinition {
            name: tool.name.into(),
            description: tool.description.unwrap_or_default().into(),
            parameters: Value::Object(Arc::unwrap_or_clone(tool.input_schema)),
        };
        let mut tools: Vec<_> = listed.into_iter().map(define).collect();
        tools.sort_by(|a, b| a.name.cmp(&b.name));
        Ok((session, tools))
    }

    async fn connect(&self) -> anyhow::Result<Session> {
        let probing = ClientLifecycleMode::Auto {
            preferred_versions: vec![ProtocolVersion::LATEST],
            legacy_version: Some(ProtocolVersion::LATEST_WITH_INITIALIZE),
        };
        if let Ok(session) = self.open(self.streamable(), probing).await {
            return Ok(session);
        }
        // Servers on the Go SDK answer the probe, and list only older versions.
        match self
            .open(self.streamable(), ClientLifecycleMode::Initialize)
            .await
        {
            Err(_)
                if let Some(legacy) =
                    LegacyTransport::open(&self.transport, &self.url, &self.recheck).await =>
            {
                self.open(legacy, ClientLifecycleMode::Initialize).await
            }
            outcome => outcome,
        }
    }

    fn streamable(&self) -> StreamableHttpClientTransport<Transport> {
        let mut config = StreamableHttpClientTransportConfig::with_uri(self.url.as_str())
            .max_concurrent_requests(CALLS_AT_ONCE_MAX);
        let mut reconnects = ExponentialBackoff::default();
        reconnects.max_times = Some(2);
        config.retry_config = Arc::new(reconnects);

        StreamableHttpClientTransport::with_client(self.transport.clone(), config)
    }

    async fn open(
        &self,
        transport: impl rmcp::transport::Transport<RoleClient> + 'static,
        lifecycle: ClientLifecycleMode,
    ) -> anyhow::Result<Session> {
        let session = serve_client_with_lifecycle(Handler(self.recheck.clone()), transport, lifecycle)
            .await
            .map_err(|error| match error {
                ClientInitializeError::TransportError { error, .. } => {
                    anyhow::anyhow!(
                        http_error(&error).map_or_else(|| root_cause(&error), |cause| root_cause(cause))
                    )
                }
                other => other.into(),
            })?;
        // The cache would serve a dead server's tools as if it had answered.
        session
            .set_response_cache_config(ClientCacheConfig::disabled())
            .await;
        Ok(session)
    }
}
