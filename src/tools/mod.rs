//! What a model can call: MCP tools, other agents, and the user.

pub mod a2a_client;
pub mod ask;
mod delegation;
pub mod image;
mod mcp;
mod remote_agent;
mod remote_card;
mod schema;
mod tool_set;

use std::{
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub use self::{
    delegation::{BILL_WAIT, Delegation, Delivery},
    mcp::{Server, ToolError, ToolOutput},
    remote_agent::Agent,
    tool_set::{ToolSet, legal_name},
};
use crate::{
    bundle::{Bundle, McpServer, Problem, ProblemKind, ToolListing},
    http::Secrets,
};

/// How long tasks wait for a new server's or agent's first answer, and calls for a lost server.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(3);

/// Counts the changes in what servers and agents say of themselves.
type Changes = watch::Sender<u64>;

/// What a tool's name stood for when the model called it. An approval is for one of these.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum Target {
    AskUser,
    /// `address` is a URL, or the namespace and name of an Agent in the cluster.
    Agent {
        name: String,
        address: String,
    },
    Mcp {
        server: String,
        url: String,
        tool: String,
    },
}

/// A target that may be called now.
pub enum Tool {
    AskUser,
    Agent(Arc<Agent>),
    Mcp {
        server: Arc<Server>,
        tool: String,
        needs_approval: bool,
    },
}

/// One bundle's tools.
pub struct Toolbox {
    servers: Vec<(McpServer, Arc<Server>)>,
    /// All of the bundle's entries. One whose Secret is missing still guards its tools.
    guards: Vec<McpServer>,
    agents: Vec<Arc<Agent>>,
    asks_user: bool,
    secret_problem: Option<Problem>,
    changes: Changes,
    tool_set: Mutex<Option<(u64, Arc<ToolSet>)>>,
}

impl Toolbox {
    /// Connects in the background. A connection whose settings have not changed is kept, and so is
    /// one to the same URL whose new Secret is missing.
    pub fn load(
        bundle: &Bundle,
        secrets: &Secrets,
        tokens_dir: Option<&Path>,
        previous: Option<&Self>,
    ) -> Self {
        let changes = previous.map(|old| old.changes.clone()).unwrap_or_default();
        let mut secret_problem = None;
        let mut note = |problem| secret_problem = secret_problem.take().or(Some(problem));

        let mut servers = Vec::new();
        for spec in &bundle.servers {
            let old = previous.iter().flat_map(|old| &old.servers).find(|(old, _)| {
                old.name == spec.name
                    && old.remote.url == spec.remote.url
                    && old.tool_names == spec.tool_names
            });
            let old = old.map(|(_, server)| server);
            let server = Server::start(
                spec,
                bundle.tool_result_bytes as usize,
                secrets,
                tokens_dir,
                old,
                &changes,
            )
            .map_err(&mut note)
            .ok()
            .or(old.cloned());
            servers.extend(server.map(|server| (spec.clone(), server)));
        }
        let mut agents = Vec::new();
        for spec in &bundle.delegates {
            let old = previous
                .iter()
                .flat_map(|old| &old.agents)
                .find(|old| old.spec.name == spec.name && old.spec.remote.url == spec.remote.url);
            agents.extend(
                Agent::start(spec, secrets, tokens_dir, old, &changes)
                    .map_err(&mut note)
                    .ok()
                    .or(old.cloned()),
            );
        }
        Self {
            servers,
            guards: bundle.servers.clone(),
            agents,
            asks_user: bundle.ask_user,
            secret_problem,
            changes,
            tool_set: Mutex::default(),
        }
    }

    /// Fires when `problem` may have changed, in this toolbox or one that succeeds it.
    pub fn changes(&self) -> watch::Receiver<u64> {
        self.changes.subscribe()
    }

    pub fn problem(&self) -> Option<Problem> {
        let missing_tool = |(spec, server): &(McpServer, Arc<Server>)| {
            let missing = spec
                .tool_names
                .iter()
                .chain(&spec.require_approval)
                .find(|name| !server.has_tool(name))?;
            let message = format!(
                "ToolServer \"{}\" has no tool \"{missing}\"; correct toolNames or requireApproval",
                spec.name
            );
            Some(ProblemKind::ToolNotFound.because(message))
        };
        let of_servers = self
            .servers
            .iter()
            .filter_map(|entry| entry.1.problem().or_else(|| missing_tool(entry)));
        let problems = self
            .secret_problem
            .clone()
            .into_iter()
            .chain(of_servers)
            .chain(self.agents.iter().filter_map(|agent| agent.problem()));
        problems.min_by_key(|problem| problem.kind == ProblemKind::Connecting)
    }

    /// Each ToolServer, as this pod sees it.
    pub fn listings(&self) -> Vec<ToolListing> {
        let by_name: std::collections::BTreeMap<_, _> =
            self.servers.iter().map(|entry| (&entry.0.name, entry)).collect();
        let listing = |(spec, server): &&(McpServer, Arc<Server>)| ToolListing {
            generation: spec.generation,
            ..server.listing(by_name.len())
        };
        // These could not be started.
        let lacking = self
            .guards
            .iter()
            .filter(|spec| !by_name.contains_key(&spec.name))
            .map(|spec| ToolListing {
                name: spec.name.clone(),
                generation: spec.generation,
                problem: self.secret_problem.clone(),
                ..ToolListing::default()
            });
        by_name.values().map(listing).chain(lacking).collect()
    }

    /// The tools to tell the model of. A server that has only just been added is waited for briefly.
    pub async fn tool_set(&self) -> Arc<ToolSet> {
        for (_, server) in &self.servers {
            server.first_contact().await;
        }
        for agent in &self.agents {
            agent.first_contact().await;
        }
        self.current_tool_set()
    }

    pub fn current_tool_set(&self) -> Arc<ToolSet> {
        let version = *self.changes.borrow();
        let mut cached = self.tool_set.lock().unwrap_or_else(PoisonError::into_inner);
        cached.take_if(|(known, _)| *known != version);
        cached
            .get_or_insert_with(|| (version, Arc::new(ToolSet::of(self))))
            .1
            .clone()
    }

    fn unavailable_servers(&self) -> Vec<String> {
        let is_up = |name: &String| {
            self.servers
                .iter()
                .any(|(spec, server)| spec.name == *name && server.problem().is_none())
        };
        self.guards
            .iter()
            .map(|spec| spec.name.clone())
            .filter(|name| !is_up(name))
            .collect()
    }

    /// `None` if the agent may no longer call this, or its name now leads elsewhere.
    pub fn find(&self, target: &Target) -> Option<Tool> {
        match target {
            Target::AskUser => self.asks_user.then_some(Tool::AskUser),
            Target::Agent { .. } => self
                .agents
                .iter()
                .find(|agent| agent.target() == *target)
                .cloned()
                .map(Tool::Agent),
            Target::Mcp {
                server: name,
                url,
                tool,
            } => {
                let is_this = |spec: &McpServer| spec.name == *name && spec.remote.url == *url;
                let (_, server) = self
                    .servers
                    .iter()
                    .find(|(spec, _)| is_this(spec) && allows(spec, tool))?;
                // If a guarded tool is missing, it may be there under a new name.
                let may_be_renamed = |spec: &McpServer| {
                    spec.tool_names.is_empty()
                        && spec.require_approval.iter().any(|name| !server.has_tool(name))
                };
                let needs_approval = self.guards.iter().any(|spec| {
                    is_this(spec) && (spec.require_approval.contains(tool) || may_be_renamed(spec))
                });
                Some(Tool::Mcp {
                    server: server.clone(),
                    tool: tool.clone(),
                    needs_approval,
                })
            }
        }
    }
}

fn allows(spec: &McpServer, tool: &String) -> bool {
    spec.tool_names.is_empty() || spec.tool_names.contains(tool)
}

/// Fits a server's words into a condition or a tool's result.
fn brief(text: String) -> String {
    text.chars().take(300).collect()
}
