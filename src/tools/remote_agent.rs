//! Another agent, as a tool.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use reqwest::Url;
use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Changes, PATIENCE, Target,
    a2a_client::A2aClient,
    brief,
    remote_card::{NO_JSON_RPC, RemoteCard, fetch, fetch_beside},
};
use crate::{
    a2a::CARD_PATH,
    bundle::{Delegate, Problem, ProblemKind},
    conversation::ToolDefinition,
    http::{Credentials, Peer, Pool, Secrets, retry::backoff},
};

const CARD_INTERVAL: Duration = Duration::from_secs(60);

/// What an agent's card says, as far as it is known.
#[derive(Clone, Default, PartialEq)]
struct Card {
    says: RemoteCard,
    problem: Option<Problem>,
}

pub struct Agent {
    pub spec: Delegate,
    pub(super) credentials: Credentials,
    pool: Pool,
    token_file: Option<PathBuf>,
    card: watch::Receiver<Card>,
    started: Instant,
    _reader: Option<AbortOnDropHandle<()>>,
}

impl Agent {
    pub(super) fn start(
        spec: &Delegate,
        secrets: &Secrets,
        tokens_dir: Option<&Path>,
        old: Option<&Arc<Self>>,
        changes: &Changes,
    ) -> Result<Arc<Self>, Problem> {
        let credentials = Credentials::of(&spec.remote, secrets)?;
        if let Some(old) = old.filter(|old| old.spec == *spec && old.credentials == credentials) {
            return Ok(old.clone());
        }
        let peer = if spec.namespace.is_some() {
            Peer::CardinalAgent
        } else {
            Peer::OtherAgent
        };
        let pool = Pool::new(credentials.clone(), &spec.remote.url, peer)?;
        let (sender, card) = watch::channel(old.map(|old| old.card.borrow().clone()).unwrap_or_default());
        // The bundle already says all that the card of an Agent in the cluster would.
        let reader = spec.namespace.is_none().then(|| {
            sender.send_modify(|card| {
                card.problem = Some(
                    ProblemKind::Connecting.because(format!("reading the card of agent \"{}\"", spec.name)),
                )
            });
            AbortOnDropHandle::new(tokio::spawn(follow_card(
                pool.client(),
                spec.clone(),
                sender,
                changes.clone(),
            )))
        });
        let token_file = tokens_dir
            .zip(spec.token_file())
            .map(|(dir, file)| dir.join(file));
        Ok(Arc::new(Self {
            spec: spec.clone(),
            credentials,
            pool,
            token_file,
            card,
            started: Instant::now(),
            _reader: reader,
        }))
    }

    pub fn target(&self) -> Target {
        Target::Agent {
            name: self.spec.name.clone(),
            address: self
                .spec
                .token_file()
                .unwrap_or_else(|| self.spec.remote.url.clone()),
        }
    }

    pub(super) fn definition(&self) -> ToolDefinition {
        let name = self.spec.name.clone();
        let request = json!({"type": "string", "description": "What to ask of the agent."});
        let description = self
            .spec
            .description
            .clone()
            .or_else(|| self.card.borrow().says.description.clone());
        ToolDefinition {
            description: description.unwrap_or_else(|| format!("The agent {name}.")),
            name,
            parameters: json!({"type": "object", "properties": {"request": request}, "required": ["request"]}),
        }
    }

    pub(super) fn problem(&self) -> Option<Problem> {
        self.card.borrow().problem.clone()
    }

    /// Waits briefly for the card of an agent that has only just been added.
    pub(super) async fn first_contact(&self) {
        let is_settled = |card: &Card| {
            card.problem
                .as_ref()
                .is_none_or(|problem| problem.kind != ProblemKind::Connecting)
        };
        if !is_settled(&self.card.borrow()) {
            let _ = timeout_at(self.started + PATIENCE, self.card.clone().wait_for(is_settled)).await;
        }
    }

    pub(super) fn can_stream(&self) -> bool {
        !self.card.borrow().says.cannot_stream
    }

    /// Whether a message whose fate is unknown may be sent again.
    pub(super) fn takes_messages_once(&self) -> bool {
        self.spec.namespace.is_some() || self.card.borrow().says.takes_messages_once
    }

    pub(super) fn close_idle_connections(&self) {
        if self.spec.namespace.is_some() {
            self.pool.close_idle_connections();
        }
    }

    /// The kubelet renews the token's file, so it is read for each request.
    pub(super) fn client(&self) -> A2aClient {
        let token = self
            .token_file
            .as_ref()
            .and_then(|file| std::fs::read_to_string(file).ok());
        let card = &self.card.borrow().says;
        A2aClient {
            http: self.pool.client(),
            url: card
                .endpoint
                .clone()
                .unwrap_or_else(|| self.spec.remote.url.clone()),
            token,
            version: card.version,
            tenant: card.tenant.clone(),
        }
    }
}

async fn follow_card(http: reqwest::Client, spec: Delegate, known: watch::Sender<Card>, changes: Changes) {
    let mut failures = 0;
    loop {
        let card = read_card(&http, &spec.remote.url).await.unwrap_or_else(|error| {
            let message = format!(
                "agent \"{}\" is unavailable; check that it runs, and its url and headers: {}",
                spec.name,
                brief(error.to_string())
            );
            Card {
                problem: Some(ProblemKind::AgentUnavailable.because(message)),
                ..known.borrow().clone()
            }
        });
        let wait = card.problem.as_ref().map_or(CARD_INTERVAL, |_| {
            backoff(failures, Duration::from_millis(250), Duration::from_secs(5))
        });
        failures = if card.problem.is_some() { failures + 1 } else { 0 };
        if known.send_replace(card.clone()) != card {
            changes.send_modify(|count| *count += 1);
        }
        tokio::time::sleep(wait).await;
    }
}

async fn read_card(http: &reqwest::Client, url: &str) -> anyhow::Result<Card> {
    let configured = Url::parse(url)?;
    if let Some(card) = fetch_beside(http, &configured).await? {
        let says = RemoteCard::read(&card, &configured).context(NO_JSON_RPC)?;
        return Ok(Card { says, problem: None });
    }
    // The URL may be an endpoint whose card is at the host's root, or nowhere.
    let root = configured.join("/")?;
    let at_root = fetch(http, root.join(CARD_PATH)?).await.ok().flatten();
    let is_this_agents = |says: &RemoteCard| {
        says.endpoint.as_deref().map(|it| it.trim_end_matches('/'))
            == Some(configured.as_str().trim_end_matches('/'))
    };
    let says = at_root
        .and_then(|card| RemoteCard::read(&card, &root))
        .filter(is_this_agents);
    Ok(Card {
        says: says.unwrap_or_default(),
        problem: None,
    })
}
