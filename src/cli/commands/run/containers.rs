//! `--exec`: the manifests' containers, as processes.

use std::{net::Ipv4Addr, path::Path, sync::Mutex};

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::EnvVar;
use tokio::{net::TcpListener, task::JoinSet};

use super::{
    child::Launcher,
    command::{Command, Sources},
    secrets::LocalSecrets,
};
use crate::{
    api::{AgentContainer, BoundedInt, Container, McpTransport, ToolContainer},
    bundle::Bundle,
    cli::process::listen,
    compile::{self, Catalog, Manifests, PYTHON_HOOK, PYTHON_HOOK_FILE},
    server::serve_stdio,
    tools::image::{ImageEndpoint, StdioServer},
};

pub struct Containers<'a> {
    is_allowed: bool,
    manifests: &'a Manifests,
    secrets: &'a LocalSecrets<'a>,
    running: JoinSet<()>,
}

impl<'a> Containers<'a> {
    pub fn new(is_allowed: bool, manifests: &'a Manifests, secrets: &'a LocalSecrets<'a>) -> Self {
        Self {
            is_allowed,
            manifests,
            secrets,
            running: JoinSet::new(),
        }
    }

    /// Gives where the image serves, and the listener for its model calls. `dir` is the Agent's own.
    pub fn start_agent(
        &mut self,
        spec: &AgentContainer,
        bundle: &Bundle,
        dir: &Path,
    ) -> anyhow::Result<(ImageEndpoint, TcpListener)> {
        let spec = AgentContainer {
            container: on_free_port(&spec.container)?,
            ..spec.clone()
        };
        let model_proxy = listen((Ipv4Addr::LOCALHOST, 0).into())?;
        let hook_dir = std::path::absolute(dir.join("python"))?;
        if spec.instrument.is_some() {
            std::fs::create_dir_all(&hook_dir)?;
            std::fs::write(hook_dir.join(PYTHON_HOOK_FILE), PYTHON_HOOK)?;
        }
        let proxy_url = format!("http://{}", model_proxy.local_addr()?);
        let env = compile::agent_variables(&spec, &bundle.model, &proxy_url, &hook_dir.to_string_lossy());
        let launcher = self.launcher(&bundle.namespace, &spec.container, &env)?;
        let first = launcher.start_server()?;
        self.running
            .spawn(launcher.keep_running(format!("Agent {}", bundle.name), first));
        let url = format!(
            "http://localhost:{}{}",
            spec.container.port(),
            spec.container.path.as_deref().unwrap_or("/")
        );
        Ok((ImageEndpoint::new(url.parse()?, false)?, model_proxy))
    }

    /// Gives its URL.
    pub fn start_tools(
        &mut self,
        namespace: &str,
        name: &str,
        spec: &ToolContainer,
    ) -> anyhow::Result<String> {
        let container = on_free_port(&spec.container)?;
        let launcher = self.launcher(
            namespace,
            &container,
            &compile::tool_variables(&container, spec.transport),
        )?;
        if spec.transport == McpTransport::Http {
            let first = launcher.start_server()?;
            self.running
                .spawn(launcher.keep_running(format!("ToolServer {name}"), first));
            return Ok(format!("http://localhost:{}{}", container.port(), spec.path()));
        }
        let listener = listen((Ipv4Addr::LOCALHOST, 0).into())?;
        let url = format!("http://{}/mcp", listener.local_addr()?);
        let first = Mutex::new(Some(launcher.start_piped()?));
        let server = StdioServer::start(move || {
            let first = first.lock().ok().and_then(|mut first| first.take());
            std::future::ready(first.map_or_else(|| launcher.start_piped(), Ok))
        });
        self.running.spawn(serve_stdio(server, listener));
        Ok(url)
    }

    fn launcher(&self, namespace: &str, container: &Container, env: &[EnvVar]) -> anyhow::Result<Launcher> {
        ensure!(
            self.is_allowed,
            "it has a container; pass --exec to run its command on this machine, with your rights"
        );
        if !container.volume_mounts.is_empty() {
            eprintln!(
                "warning: the volumes of image {} are not mounted here",
                container.image
            );
        }
        let secret = |name: &str| {
            let keys = self.secrets.read(namespace, name)?.into_iter();
            Some(
                keys.map(|(key, value)| (key, String::from_utf8_lossy(&value).into()))
                    .collect(),
            )
        };
        let config_map = |name: &str| self.manifests.fragments(namespace, name).cloned();
        let command = Command::of(
            container,
            env,
            &Sources {
                secret: &secret,
                config_map: &config_map,
            },
        )?;
        Ok(Launcher {
            command,
            hidden: self.secrets.variables(),
        })
    }
}

/// An image that names its port may not read `PORT`, so it keeps that one.
fn on_free_port(container: &Container) -> anyhow::Result<Container> {
    let port = container.port.map_or(0, |port| port.0 as u16);
    let free = listen((Ipv4Addr::LOCALHOST, port).into())
        .context("remove container.port to get a free one in PORT")?;
    Ok(Container {
        port: Some(BoundedInt(free.local_addr()?.port().into())),
        ..container.clone()
    })
}
