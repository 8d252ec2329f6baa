//! Reaches an agent from outside the cluster: finds its pod, forwards a port and gets tokens.

use std::net::Ipv4Addr;

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt, api::ListParams, core::Selector};
use serde::de::DeserializeOwned;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::cluster::{Cluster, ClusterArgs, plain};
use crate::{
    a2a::CARD_PATH,
    api::Agent,
    bundle::{Audience, FRONT_CONTAINER, FRONT_PORT},
    cli::ui::printable,
    compile,
    controller::mint_token,
    http::{self, Trust},
    tools::a2a_client::A2aClient,
};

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
    _forwarder: AbortOnDropHandle<()>,
}

impl Connection {
    /// `target` is an Agent's name, or a URL such as `cardinal run` prints.
    pub async fn open(target: &str, args: &ClusterArgs, account: Option<&str>) -> anyhow::Result<Self> {
        let (connection, trouble) = Self::reach(target, args, account).await?;
        trouble.inspect(|why| eprintln!("warning: the Agent is not Ready: {}", printable(why)));
        Ok(connection)
    }

    /// The same, with why the Agent is not Ready in place of a warning.
    pub async fn reach(
        target: &str,
        args: &ClusterArgs,
        account: Option<&str>,
    ) -> anyhow::Result<(Self, Option<String>)> {
        if target.contains("://") {
            return Ok((
                Self {
                    url: target.trim_end_matches(CARD_PATH).into(),
                    identity: None,
                },
                None,
            ));
        }
        let cluster = args
            .connect()
            .await
            .context("to talk to `cardinal run`, pass its URL")?;
        let agent = cluster.agent(&cluster.namespace, target).await?;
        let connection = Self::to(&cluster, &agent, account).await?;
        Ok((connection, trouble(&agent).map(String::from)))
    }

    /// As `account`, which is `[NAMESPACE/]NAME`, or else as the agent's administrator.
    pub async fn to(cluster: &Cluster, agent: &Agent, account: Option<&str>) -> anyhow::Result<Self> {
        let client = cluster.client.clone();
        let namespace = agent.namespace_name();
        let own = agent.service_account_name();
        let (url, forwarder) = forward(Api::namespaced(client.clone(), namespace), agent).await?;
        let (audience, account) =
            account.map_or((Audience::Admin, &*own), |account| (Audience::Call, account));
        let audience = audience.of(namespace, &agent.name_any());
        let (namespace, account) = account.split_once('/').unwrap_or((namespace, account));
        let identity = Identity {
            client,
            namespace: namespace.into(),
            account: account.into(),
            audience,
            _forwarder: forwarder,
        };
        Ok(Self {
            url,
            identity: Some(identity),
        })
    }

    /// Whose identity is borrowed, if anyone's.
    pub fn borrowed_identity(&self) -> Option<String> {
        let Identity {
            namespace,
            account,
            audience,
            ..
        } = self.identity.as_ref()?;
        let role = if audience.ends_with("/admin") {
            ", the agent's administrator"
        } else {
            ""
        };
        Some(format!("ServiceAccount {namespace}/{account}{role}"))
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        let A2aClient { http, url, token, .. } = self.client().await?;
        let request = token
            .iter()
            .fold(http.get(url + path), |request, token| request.bearer_auth(token));
        let response = request.send().await.and_then(reqwest::Response::error_for_status);
        Ok(response.map_err(reqwest::Error::without_url)?.json().await?)
    }

    /// A client with a fresh token.
    pub async fn client(&self) -> anyhow::Result<A2aClient> {
        let url = self.url.clone();
        let Some(Identity {
            client,
            namespace,
            account,
            audience,
            ..
        }) = &self.identity
        else {
            let http = http::client(&url, Trust::for_url(&url, None), Default::default())?;
            return Ok(A2aClient {
                http,
                url,
                token: std::env::var("CARDINAL_TOKEN").ok(),
                version: Default::default(),
                tenant: None,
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
            tenant: None,
        })
    }
}

/// Returns a loopback URL that leads to the agent's pod for as long as the handle is kept.
async fn forward(pods: Api<Pod>, agent: &Agent) -> anyhow::Result<(String, AbortOnDropHandle<()>)> {
    // Found now for a clear error, and again for each connection, as the pod may be replaced.
    ready_pod(&pods, agent).await?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let url = format!("http://{}", listener.local_addr()?);
    let agent = agent.clone();
    let forwarder = tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let pods = pods.clone();
            let agent = agent.clone();
            tokio::spawn(async move {
                if let Err(error) = relay(&mut socket, &pods, &agent).await {
                    eprintln!(
                        "cannot forward a port to the agent: {}",
                        printable(&format!("{error:#}"))
                    );
                }
            });
        }
    });
    Ok((url, AbortOnDropHandle::new(forwarder)))
}

async fn relay(socket: &mut TcpStream, pods: &Api<Pod>, agent: &Agent) -> anyhow::Result<()> {
    let pod = ready_pod(pods, agent).await?;
    let port = compile::serving_port(&pod.spec.clone().unwrap_or_default());
    let mut forwarder = pods.portforward(&pod.name_any(), &[port]).await.map_err(plain)?;
    let mut tunnel = forwarder
        .take_stream(port)
        .context("the API server opened no stream")?;
    // A broken connection shows in the request that it carried.
    let _ = tokio::io::copy_bidirectional(socket, &mut tunnel).await;
    Ok(())
}

async fn ready_pod(pods: &Api<Pod>, agent: &Agent) -> anyhow::Result<Pod> {
    let selector: Selector = compile::selector(agent).into_iter().collect();
    let is_ready = |pod: &Pod| {
        let conditions = pod
            .status
            .iter()
            .flat_map(|status| status.conditions.iter().flatten());
        pod.metadata.deletion_timestamp.is_none() && { conditions }
            .any(|it| it.type_ == "Ready" && it.status == "True")
    };
    let found = pods
        .list(&ListParams::default().labels_from(&selector))
        .await
        .map_err(plain)?;
    // Cardinal's container has the tasks, also while a team's image beside it is down.
    let has_ready_front = |pod: &Pod| {
        let mut containers = pod
            .status
            .iter()
            .flat_map(|status| status.container_statuses.iter().flatten());
        pod.metadata.deletion_timestamp.is_none()
            && compile::serving_port(&pod.spec.clone().unwrap_or_default()) == FRONT_PORT
            && containers.any(|it| it.name == FRONT_CONTAINER && it.ready)
    };
    if let Some(pod) = found
        .iter()
        .find(|pod| is_ready(pod))
        .or(found.iter().find(|pod| has_ready_front(pod)))
    {
        return Ok(pod.clone());
    }
    bail!(
        "Agent \"{}\" has no ready pod: {}",
        agent.name_any(),
        trouble(agent).unwrap_or("try again soon")
    )
}

fn trouble(agent: &Agent) -> Option<&str> {
    let conditions = &agent.status.as_ref()?.conditions;
    Some(
        &conditions
            .iter()
            .find(|it| it.type_ == "Ready" && it.status != "True")?
            .message,
    )
}
