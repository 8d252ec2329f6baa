//! Reaches an agent from outside the cluster: finds its pod, forwards a port and gets tokens.

use std::{net::Ipv4Addr, path::PathBuf};

use anyhow::{Context, anyhow, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Config, ResourceExt,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
    core::Selector,
};
use tokio::net::{TcpListener, TcpStream};

use crate::{
    a2a::CARD_PATH,
    api::Agent,
    bundle::{Audience, PORT},
    compile,
    controller::mint_token,
    http::{self, Trust},
    tools::a2a_client::A2aClient,
};

#[derive(clap::Args)]
pub struct ClusterArgs {
    /// The Agent's namespace; by default the kubeconfig's
    #[arg(short, long)]
    namespace: Option<String>,
    /// The kubeconfig context to use
    #[arg(long)]
    context: Option<String>,
    /// The kubeconfig file to use
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Call as this ServiceAccount, instead of as the agent's administrator
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    service_account: Option<String>,
}

/// A way to an agent.
pub struct Connection {
    url: String,
    identity: Option<Identity>,
}

struct Identity {
    client: Client,
    namespace: String,
    account: String,
    audience: String,
}

impl Connection {
    /// `target` is an Agent's name, or a URL such as `cardinal run` prints.
    pub async fn open(target: &str, args: ClusterArgs) -> anyhow::Result<Self> {
        if target.contains("://") {
            return Ok(Self { url: target.trim_end_matches(CARD_PATH).into(), identity: None });
        }
        // As kubectl takes it: agent/NAME.
        let target = target.rsplit('/').next().unwrap_or(target);
        let client = args
            .client()
            .await
            .context("cannot use the kubeconfig; to talk to `cardinal run`, pass its URL")?;
        let namespace = args.namespace.unwrap_or_else(|| client.default_namespace().into());
        let agent =
            Api::<Agent>::namespaced(client.clone(), &namespace).get_opt(target).await.map_err(plain)?;
        let agent =
            agent.with_context(|| format!("there is no Agent \"{target}\" in namespace {namespace}"))?;
        let url = forward(Api::namespaced(client.clone(), &namespace), &agent).await?;

        let (audience, account) = match args.service_account {
            Some(account) => (Audience::Call, account),
            None => (Audience::Admin, agent.service_account_name()),
        };
        let audience = audience.of(&namespace, target);
        let (namespace, account) = account.split_once('/').unwrap_or((&namespace, &account));
        let identity = Identity { client, namespace: namespace.into(), account: account.into(), audience };
        Ok(Self { url, identity: Some(identity) })
    }

    /// A client with a fresh token.
    pub async fn client(&self) -> anyhow::Result<A2aClient> {
        let url = self.url.clone();
        let Some(Identity { client, namespace, account, audience }) = &self.identity else {
            let http = http::client(&url, Trust::for_url(&url, None), Default::default())?;
            return Ok(A2aClient {
                http,
                url,
                token: std::env::var("CARDINAL_TOKEN").ok(),
                version: Default::default(),
            });
        };
        let token = mint_token(client, namespace, account, audience.clone()).await;
        let token = token.map_err(|error| error.downcast().map_or_else(|other| other, plain));
        let token =
            token.with_context(|| format!("cannot get a token for ServiceAccount {namespace}/{account}"))?;
        Ok(A2aClient {
            http: http::direct_client(Trust::Nobody)?,
            url,
            token: Some(token),
            version: Default::default(),
        })
    }
}

impl ClusterArgs {
    async fn client(&self) -> anyhow::Result<Client> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let config = match (&self.kubeconfig, &self.context) {
            (Some(file), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?,
            (None, Some(_)) => Config::from_kubeconfig(&options).await?,
            (None, None) => Config::infer().await.map_err(|_| anyhow!("none was found"))?,
        };
        Ok(config.try_into()?)
    }
}

/// Returns a loopback URL that leads to the agent's pod for as long as this process lives.
async fn forward(pods: Api<Pod>, agent: &Agent) -> anyhow::Result<String> {
    // Found now for a clear error, and again for each connection, as the pod may be replaced.
    ready_pod(&pods, agent).await?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let url = format!("http://{}", listener.local_addr()?);
    let agent = agent.clone();
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let (pods, agent) = (pods.clone(), agent.clone());
            tokio::spawn(async move {
                if let Err(error) = relay(&mut socket, &pods, &agent).await {
                    eprintln!(
                        "cannot forward a port to the agent: {}",
                        super::printable(&format!("{error:#}"))
                    );
                }
            });
        }
    });
    Ok(url)
}

async fn relay(socket: &mut TcpStream, pods: &Api<Pod>, agent: &Agent) -> anyhow::Result<()> {
    let mut forwarder = pods.portforward(&ready_pod(pods, agent).await?, &[PORT]).await.map_err(plain)?;
    let mut tunnel = forwarder.take_stream(PORT).context("the API server opened no stream")?;
    // A broken connection shows in the request that it carried.
    let _ = tokio::io::copy_bidirectional(socket, &mut tunnel).await;
    Ok(())
}

async fn ready_pod(pods: &Api<Pod>, agent: &Agent) -> anyhow::Result<String> {
    let selector: Selector = compile::selector(agent).into_iter().collect();
    let is_ready = |pod: &Pod| {
        let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        pod.metadata.deletion_timestamp.is_none() && { conditions }
            .any(|it| it.type_ == "Ready" && it.status == "True")
    };
    let found = pods.list(&ListParams::default().labels_from(&selector)).await.map_err(plain)?;
    if let Some(pod) = found.into_iter().find(is_ready) {
        return Ok(pod.name_any());
    }
    let ready = agent
        .status
        .iter()
        .flat_map(|status| &status.conditions)
        .find(|it| it.type_ == "Ready" && it.status != "True");
    bail!(
        "Agent \"{}\" has no ready pod: {}",
        agent.name_any(),
        ready.map_or("try again soon", |it| &it.message)
    )
}

/// The API server's own sentence, without the structure around it.
fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!(status.message),
        other => anyhow!("cannot reach the cluster: {}", http::root_cause(&other)),
    }
}
