use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, anyhow, bail};
use futures::future::join_all;
use kube::ResourceExt;
use tokio_util::sync::CancellationToken;

use super::{
    files::{Files, resolve},
    process::{Logging, StopSignals, listen},
};
use crate::{
    api::{Access, Agent, HttpUrl, ModelConfigSpec},
    bundle::{ProblemKind, fingerprint},
    compile::{self, Manifests},
    runtime::{Config, Runtime},
    server::{self, Gate, SecretKeys, Server},
    store::sqlite::{Sqlite, WhenLocked},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    /// The first Agent's port on 127.0.0.1; the others follow in file order. 0 picks free ports
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Where tasks and totals are kept
    #[arg(long, value_name = "DIR", default_value = ".cardinal")]
    data: PathBuf,
    /// Take a Secret's key from an environment variable; may be repeated
    #[arg(long = "secret", value_name = "NAME/KEY=VARIABLE")]
    secrets: Vec<String>,
    #[command(flatten)]
    logging: Logging,
}

/// A Secret's name, one of its keys, and the value.
type SecretFlag = (String, String, Vec<u8>);

pub async fn run(args: Args) -> anyhow::Result<()> {
    args.logging.start_for_people();
    let mut signals = StopSignals::listen()?;
    let manifests = args.files.read()?;
    let flags = args.secrets.iter().map(|flag| secret_flag(flag)).collect::<anyhow::Result<Vec<_>>>()?;

    let mut agents = Vec::new();
    for (index, (agent, model)) in resolve(&manifests)?.into_iter().enumerate() {
        let port = if args.port == 0 { Ok(0) } else { u16::try_from(usize::from(args.port) + index) };
        let listener =
            listen(SocketAddr::from((Ipv4Addr::LOCALHOST, port.context("--port leaves too few ports")?)))?;
        let url = format!("http://{}", listener.local_addr()?);
        let config = local_config(agent, model, &url, &manifests, &flags)?;
        let store =
            Sqlite::open(&args.data.join(agent.namespace_name()).join(agent.name_any()), WhenLocked::Fail)?;
        agents.push((agent.name_any(), url, Runtime::start(Box::new(store), config).await?, listener));
    }

    let (draining, impatient) = (CancellationToken::new(), CancellationToken::new());
    let servers = agents.into_iter().map(|(name, url, runtime, listener)| {
        println!("{name} is at {url}");
        let server = Server { runtime: runtime.clone(), gate: Gate::Loopback };
        let (draining, impatient) = (&draining, &impatient);
        server::serve(server, listener, async move {
            draining.cancelled().await;
            runtime.drain(impatient.cancelled()).await;
        })
    });
    let stop = async {
        signals.next().await;
        eprintln!("finishing running tasks; press Ctrl-C again to interrupt them");
        draining.cancel();
        signals.next().await;
        impatient.cancel();
        std::future::pending::<()>().await;
    };
    tokio::select! {
        _ = join_all(servers) => Ok(()),
        () = stop => Ok(()),
    }
}

/// What a pod would serve, but with a card that tells the truth here: this URL, and no token.
fn local_config(
    agent: &Agent,
    model: &ModelConfigSpec,
    url: &str,
    manifests: &Manifests,
    flags: &[SecretFlag],
) -> anyhow::Result<Config> {
    let mut agent = agent.clone();
    agent.spec.card.get_or_insert_default().url = Some(HttpUrl(url.into()));
    agent.spec.access = Some(Access { anonymous: true, ..Access::default() });
    let bundle = compile::bundle(&agent, model, String::new());
    let secret = |name: &str| {
        let given =
            flags.iter().filter(|flag| flag.0 == name).map(|(_, key, value)| (key.clone(), value.clone()));
        let keys: SecretKeys =
            manifests.secret(agent.namespace_name(), name).into_iter().flatten().chain(given).collect();
        (!keys.is_empty()).then_some(keys)
    };
    let fingerprint = fingerprint(bundle.to_json().as_bytes());
    let config = server::load(bundle, fingerprint, secret, None);
    match &config.problem {
        None => Ok(config),
        Some(problem)
            if matches!(problem.kind, ProblemKind::SecretNotFound | ProblemKind::SecretKeyNotFound) =>
        {
            bail!(
                "Agent {}: {problem}. Put it in the files, or pass --secret NAME/KEY=VARIABLE",
                agent.name_any()
            )
        }
        Some(problem) => bail!("Agent {}: {problem}", agent.name_any()),
    }
}

/// The flag names a variable, as a value would show in the process list and the shell's history.
/// Errors do not quote it, in case it is the value after all.
fn secret_flag(flag: &str) -> anyhow::Result<SecretFlag> {
    let parts =
        flag.split_once('=').and_then(|(reference, variable)| Some((reference.split_once('/')?, variable)));
    let ((name, key), variable) = parts.context("--secret takes NAME/KEY=VARIABLE")?;
    let value = std::env::var(variable).map_err(|_| {
        anyhow!("--secret {name}/{key}: what follows = must name an environment variable that is set")
    })?;
    Ok((name.into(), key.into(), value.into_bytes()))
}
