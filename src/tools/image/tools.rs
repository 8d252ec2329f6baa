//! The MCP server in a ToolServer's container: whether it answers, and with which tools.

use std::sync::Arc;

use tokio::time::Instant;

use super::{ImageEndpoint, StdioServer};
use crate::{
    api::Duration,
    bundle::{HostedTools, McpServer, Problem, ProblemKind, Remote, ToolListing},
    http::Secrets,
    tools::{Changes, Server},
};

/// It calls no tool.
const RESULT_BYTES: usize = 64 << 10;

pub struct ImageTools {
    endpoint: Arc<ImageEndpoint>,
    /// Set if the endpoint is the bridge to this.
    stdio: Option<Arc<StdioServer>>,
    server: Option<Arc<Server>>,
    has_new_settings: bool,
    closed_since: Option<Instant>,
    /// Its tools are kept while it is away.
    listing: ToolListing,
}

impl ImageTools {
    pub fn new(endpoint: Arc<ImageEndpoint>, stdio: Option<Arc<StdioServer>>) -> Self {
        Self {
            endpoint,
            stdio,
            server: None,
            has_new_settings: false,
            closed_since: None,
            listing: ToolListing::default(),
        }
    }

    /// For when the bundle or a Secret has changed.
    pub fn reload(&mut self) {
        self.has_new_settings = true;
    }

    pub fn recheck(&self) {
        self.server.iter().for_each(|server| server.recheck());
    }

    pub async fn look(&mut self, bundle: &HostedTools, secrets: &Secrets<'_>) -> &ToolListing {
        match self.list(bundle, secrets).await {
            Ok(listing) => self.listing = listing,
            Err(problem) => self.listing.problem = Some(problem),
        }
        &self.listing
    }

    async fn list(&mut self, bundle: &HostedTools, secrets: &Secrets<'_>) -> Result<ToolListing, Problem> {
        if let Err(problem) = self.check_running().await {
            // A new connection has no memory of the refusals.
            self.server = None;
            return Err(problem);
        }
        let server = match &self.server {
            Some(server) if !self.has_new_settings => server.clone(),
            old => Server::start(
                &self.spec(bundle),
                RESULT_BYTES,
                secrets,
                None,
                old.as_ref(),
                &Changes::default(),
            )?,
        };
        (self.server, self.has_new_settings) = (Some(server.clone()), false);
        if let Some(why) = server.trouble() {
            let remedy = match self.stdio {
                Some(_) => "on its standard input; check spec.container's command".into(),
                None => format!(
                    "at {}; check spec.container's port and path, and the headers",
                    self.endpoint.url()
                ),
            };
            return Err(ProblemKind::ImageNotMCP.because(format!("the image lists no tools {remedy}: {why}")));
        }
        server.problem().map_or_else(|| Ok(server.listing(1)), Err)
    }

    async fn check_running(&mut self) -> Result<(), Problem> {
        if let Some(stdio) = &self.stdio {
            return stdio.problem().map_or(Ok(()), Err);
        }
        if self
            .server
            .as_ref()
            .is_none_or(|server| server.trouble().is_some())
        {
            self.endpoint
                .check_listening(*self.closed_since.get_or_insert_with(Instant::now))
                .await?;
            self.closed_since = None;
        }
        Ok(())
    }

    fn spec(&self, bundle: &HostedTools) -> McpServer {
        McpServer {
            name: bundle.name.clone(),
            remote: Remote {
                url: self.endpoint.url().to_string(),
                headers: bundle.headers.clone(),
                ca_secret_ref: None,
            },
            timeout: Duration::seconds(60),
            tool_names: Vec::new(),
            require_approval: Vec::new(),
            is_hosted: false,
            generation: None,
        }
    }
}
