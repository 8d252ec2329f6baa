mod child;
mod command;
mod containers;
mod secrets;

use std::{
    io::Write,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use futures::future::{join_all, select_all};
use kube::ResourceExt;
use tokio_util::sync::CancellationToken;

use self::{containers::Containers, secrets::LocalSecrets};
use crate::{
    api::{Access, Agent, SHARED_PREFIX, stand_in_name, tools_stand_in_name},
    bundle::{Bundle, Cards, Clearance, ImageCard, ProblemKind, Telemetry, fingerprint},
    cli::{
        files::{Files, bundles},
        installation::TracingArgs,
        kube::cluster::ClusterArgs,
        process::{Logging, StopSignals, listen},
        ui::printable,
    },
    compile::{self, Installation},
    http::Secrets,
    memory::{MEMORY, cgroup_limit},
    runtime::{Config, Container, Runtime},
    server::{self, Authenticator, Listeners, Server},
    store::{Store, WhenLocked},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    /// The first Agent's port on 127.0.0.1; the others follow in file order, and then the ClusterModelConfigs. 0 picks free ports
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Where tasks and totals are kept
    #[arg(long, value_name = "DIR", default_value = ".cardinal")]
    data: PathBuf,
    /// Take a Secret's key from an environment variable; may be repeated
    #[arg(long = "secret", value_name = "NAME/KEY=VARIABLE")]
    secrets: Vec<String>,
    /// Run the command of each container on this machine, with your rights
    #[arg(long)]
    exec: bool,
    #[command(flatten)]
    tracing: TracingArgs,
    #[command(flatten)]
    logging: Logging,
}

/// By namespace and name.
type Urls = std::collections::BTreeMap<(String, String), String>;

pub async fn run(args: Args, cluster: &ClusterArgs) -> anyhow::Result<()> {
    args.logging.start_for_people();
    let mut signals = StopSignals::listen()?;
    if args.exec {
        signals.add_hangup()?;
    }
    MEMORY.set_limit(cgroup_limit().unwrap_or(u64::MAX));
    let telemetry = Telemetry {
        has_open_metrics: false,
        tracing: args.tracing.tracing(),
    };
    // Their Secrets are looked for, and their stores kept, beside the Agents'.
    let installation = Installation {
        telemetry,
        controller_namespace: cluster.files_namespace().into(),
        ..Installation::default()
    };
    let manifests = args.files.read(cluster, &installation)?;
    ensure!(
        !manifests.agents.is_empty(),
        "the files hold no Agent or ClusterModelConfig"
    );
    let secrets = LocalSecrets::new(&manifests, &args.secrets)?;
    let bundles = bundles(&manifests, &installation, true)?;
    let mut listeners = Vec::new();
    let mut urls = Urls::new();
    for (index, bundle) in bundles.iter().enumerate() {
        let port = if args.port == 0 {
            Ok(0)
        } else {
            u16::try_from(usize::from(args.port) + index)
        };
        let listener = listen(SocketAddr::from((
            Ipv4Addr::LOCALHOST,
            port.context("--port leaves too few ports")?,
        )))?;
        urls.insert(
            (bundle.namespace.clone(), bundle.name.clone()),
            format!("http://{}", listener.local_addr()?),
        );
        listeners.push(listener);
    }
    let mut containers = Containers::new(args.exec, &manifests, &secrets);
    for (server, spec) in manifests.hosted_tools() {
        let (namespace, name) = (server.namespace().unwrap_or_default(), server.name_any());
        if manifests
            .agents
            .iter()
            .any(|agent| agent.names_tool_server(&namespace, &name))
        {
            let url = containers
                .start_tools(&namespace, &name, spec)
                .with_context(|| format!("ToolServer {name}"))?;
            urls.insert((namespace, tools_stand_in_name(&name)), url);
        }
    }
    let mut agents = Vec::new();
    for ((agent, bundle), listener) in manifests.agents.iter().zip(bundles).zip(listeners) {
        let config = load(localise(agent, bundle, &urls), &secrets)?;
        let dir = args.data.join(agent.namespace_name()).join(agent.name_any());
        let store = Store::sqlite(&dir, WhenLocked::Fail)?;
        let url = format!("http://{}", listener.local_addr()?);
        let started = agent
            .spec
            .container
            .as_ref()
            .map(|spec| containers.start_agent(spec, &config.bundle, &dir));
        let (image, model_proxy) = started
            .transpose()
            .with_context(|| format!("Agent {}", agent.name_any()))?
            .unzip();
        let listener = Listeners {
            model_proxy,
            ..listener.into()
        };
        let runtime = Runtime::start(store, config, image).await;
        if runtime.container().is_some() {
            tokio::spawn(follow_image(runtime.clone(), agent.clone(), url.clone()));
        }
        runtime.clear(Clearance::UNWATCHED);
        if let Some(proxy) = runtime.proxy() {
            proxy.accept(Default::default()).await?;
        }
        agents.push((
            agent
                .stands_in_for()
                .map_or(agent.name_any(), |name| format!("{SHARED_PREFIX}{name}")),
            url,
            runtime,
            listener,
        ));
    }

    let runtimes: Vec<_> = agents.iter().map(|(_, _, runtime, _)| runtime.clone()).collect();
    let draining = CancellationToken::new();
    let impatient = CancellationToken::new();
    let servers = agents.into_iter().map(|(name, url, runtime, listener)| {
        println!("{name} is at {url}");
        let server = Server::new(&runtime, Authenticator::Loopback);
        let draining = &draining;
        let impatient = &impatient;
        server::serve(server, listener, std::future::pending(), async move {
            draining.cancelled().await;
            runtime.drain(impatient.cancelled()).await;
        })
    });
    let stop = async {
        signals.next().await;
        // The terminal may be gone.
        let _ = writeln!(
            std::io::stderr(),
            "finishing running calls and tools; press Ctrl-C again to cut them. Unfinished tasks go on at the next start"
        );
        draining.cancel();
        signals.next().await;
        impatient.cancel();
        std::future::pending::<()>().await;
    };
    tokio::select! {
           _ = join_all(servers) => Ok(()),
           () = stop => Ok(()),
    (error, ..) = select_all(runtimes.iter().map(|runtime| Box::pin(runtime.failure()))) => Err(error),
       }
}

/// What a pod would serve, but at this machine's URLs and with a card that asks for no token.
fn localise(agent: &Agent, mut bundle: Bundle, urls: &Urls) -> Bundle {
    let url_of = |namespace: &str, name: &str| {
        urls.get(&(namespace.into(), name.into()))
            .cloned()
            .unwrap_or_default()
    };
    bundle.cards = local_cards(agent, &bundle, None, &url_of(&bundle.namespace, &bundle.name));
    for server in bundle.servers.iter_mut().filter(|server| server.is_hosted) {
        server.remote.url = url_of(&bundle.namespace, &tools_stand_in_name(&server.name));
    }
    for budget in std::mem::take(&mut bundle.team_budgets).iter() {
        eprintln!(
            "warning: Budget {} does not cap {} here, as it needs the controller",
            budget.name, bundle.name
        );
    }
    for model in [&mut bundle.model].into_iter().chain(&mut bundle.fallback_models) {
        if let Some(proxy) = model.shared_model().map(stand_in_name) {
            let url = urls
                .iter()
                .find(|((_, name), _)| *name == proxy)
                .map(|(_, url)| url.as_str());
            model.base_url = Some(compile::base_url_at(model, url.unwrap_or_default()));
        }
    }
    // The folder outlasts the process.
    bundle.capacity.is_ephemeral = false;
    for delegate in &mut bundle.delegates {
        if let Some(namespace) = &delegate.namespace {
            delegate.remote.url = url_of(namespace, &delegate.name);
        }
    }
    bundle
}

fn local_cards(agent: &Agent, bundle: &Bundle, image: Option<&ImageCard>, url: &str) -> Cards {
    let mut agent = agent.clone();
    agent.spec.access = Some(Access {
        anonymous: true,
        ..Access::default()
    });
    Cards {
        inside: compile::card_at(&agent, &bundle.model, image, url),
        public: None,
        path_prefix: String::new(),
    }
}

/// Does the controller's part: it puts the image's skills in the card, and says what is wrong with it.
async fn follow_image(runtime: Arc<Runtime>, agent: Agent, url: String) {
    let Some(image) = runtime.container().map(Container::agent) else {
        return;
    };
    let mut changes = runtime.ledger().changes().subscribe();
    let (mut card, mut problem) = (None, None);
    loop {
        if std::mem::replace(&mut card, image.card()) != card {
            let mut config = Config::clone(&runtime.config());
            config.bundle.cards = local_cards(&agent, &config.bundle, card.as_ref(), &url);
            runtime.reconfigure(config);
        }
        if std::mem::replace(&mut problem, image.problem()) != problem
            && let Some(problem) = problem
                .as_ref()
                .filter(|problem| problem.kind != ProblemKind::Connecting)
        {
            tracing::warn!("Agent {}: {}", agent.name_any(), printable(&problem.message));
        }
        if changes.changed().await.is_err() {
            return;
        }
    }
}

fn load(bundle: Bundle, secrets: &LocalSecrets) -> anyhow::Result<Config> {
    let namespace = bundle.namespace.clone();
    let name = match &bundle.sharing {
        Some(sharing) => format!("ClusterModelConfig {}", sharing.name),
        None => format!("Agent {}", bundle.name),
    };
    let read = |secret: &str| secrets.read(&namespace, secret);
    let fingerprint = fingerprint(bundle.to_json().as_bytes());
    let config = Config::load(
        bundle,
        fingerprint,
        &Secrets {
            namespace: &namespace,
            read: &read,
        },
        None,
        None,
    );
    match config.problem().filter(|problem| problem.kind.is_in_a_file()) {
        Some(problem) => {
            bail!("{name}: {problem}. Secrets come from the files, or from --secret NAME/KEY=VARIABLE")
        }
        None => Ok(config),
    }
}
