//! The agent in an Agent's container, whose card is read in the background.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::ImageEndpoint;
use crate::{
    bundle::{ImageCard, Problem, ProblemKind},
    http::retry::backoff,
    tools::{
        a2a_client::A2aClient,
        brief,
        remote_card::{NO_JSON_RPC, RemoteCard, fetch_beside},
    },
};

const CARD_INTERVAL: Duration = Duration::from_secs(30);
/// How long a task waits for an image that has a known problem to be looked at again.
const SECOND_LOOK: Duration = Duration::from_secs(2);

#[derive(Default, PartialEq)]
struct State {
    /// Kept while the image is away.
    card: Option<(RemoteCard, ImageCard)>,
    problem: Option<Problem>,
}

pub struct Contact {
    pub client: A2aClient,
    pub can_stream: bool,
}

pub struct ImageAgent {
    endpoint: Arc<ImageEndpoint>,
    state: watch::Sender<State>,
    recheck: Arc<Notify>,
    _reader: AbortOnDropHandle<()>,
}

impl ImageAgent {
    /// `on_change` is called when its card or its problem has changed.
    pub fn start(endpoint: ImageEndpoint, on_change: impl Fn() + Send + 'static) -> Self {
        let endpoint = Arc::new(endpoint);
        let state = watch::Sender::new(State {
            card: None,
            problem: Some(starting()),
        });
        let recheck = Arc::new(Notify::new());
        let reader = tokio::spawn(follow(
            endpoint.clone(),
            state.clone(),
            recheck.clone(),
            on_change,
        ));
        Self {
            endpoint,
            state,
            recheck,
            _reader: AbortOnDropHandle::new(reader),
        }
    }

    pub fn card(&self) -> Option<ImageCard> {
        self.state.borrow().card.as_ref().map(|(_, card)| card.clone())
    }

    pub fn has_answered(&self) -> bool {
        self.state.borrow().card.is_some()
    }

    pub fn problem(&self) -> Option<Problem> {
        self.state.borrow().problem.clone()
    }

    /// Waits until `deadline` for an image that is starting, and only briefly for one with a known problem.
    pub async fn contact(&self, deadline: Instant) -> Result<Contact, Problem> {
        let mut state = self.state.subscribe();
        if self.problem().is_some() {
            self.recheck.notify_one();
            let _ = timeout(SECOND_LOOK, state.wait_for(|it| it.problem.is_none())).await;
            let is_settled = |it: &State| {
                it.problem
                    .as_ref()
                    .is_none_or(|problem| problem.kind != ProblemKind::Connecting)
            };
            let _ = timeout_at(deadline, state.wait_for(is_settled)).await;
        }
        match &*state.borrow() {
            State {
                card: Some((says, _)),
                problem: None,
            } => Ok(Contact {
                client: client(&self.endpoint, says),
                can_stream: !says.cannot_stream,
            }),
            State { problem, .. } => Err(problem.clone().unwrap_or_else(starting)),
        }
    }

    pub async fn is_listening(&self) -> bool {
        self.endpoint.check_listening(Instant::now()).await.is_ok()
    }

    /// For when it has refused a connection.
    pub fn note_absence(&self) {
        self.state
            .send_modify(|state| state.problem = state.problem.take().or(Some(starting())));
        self.recheck.notify_one();
    }
}

fn starting() -> Problem {
    ProblemKind::Connecting.because("waiting for the image to answer")
}

fn client(endpoint: &ImageEndpoint, says: &RemoteCard) -> A2aClient {
    let named = says.endpoint.clone().filter(|_| endpoint.url().path() == "/");
    A2aClient {
        http: endpoint.http(),
        url: named.unwrap_or_else(|| endpoint.url().to_string()),
        token: None,
        version: says.version,
        tenant: says.tenant.clone(),
    }
}

async fn follow(
    endpoint: Arc<ImageEndpoint>,
    state: watch::Sender<State>,
    recheck: Arc<Notify>,
    on_change: impl Fn(),
) {
    let mut closed_since = None;
    let mut failures = 0;
    loop {
        let was_serving = state.borrow().problem.is_none();
        let found = match endpoint
            .check_listening(*closed_since.get_or_insert_with(Instant::now))
            .await
        {
            Ok(()) => {
                closed_since = None;
                read_card(&endpoint, was_serving)
                    .await
                    .map_err(|error| not_a2a(&endpoint, &error))
            }
            Err(problem) => Err(problem),
        };
        let new = match found {
            Ok(card) => State {
                card: Some(card),
                problem: None,
            },
            // An image that is busy with a task may be slow to give its card.
            Err(problem) if was_serving && problem.kind == ProblemKind::ImageNotA2A => State {
                card: state.borrow().card.clone(),
                problem: None,
            },
            Err(problem) => State {
                card: state.borrow().card.clone(),
                problem: Some(problem),
            },
        };
        let (wait, has_failed) = match new.problem {
            None => (CARD_INTERVAL, false),
            Some(_) => (
                backoff(failures / 10, Duration::from_millis(100), Duration::from_secs(1)),
                true,
            ),
        };
        failures = if has_failed { failures + 1 } else { 0 };
        if *state.borrow() != new {
            state.send_replace(new);
            on_change();
        }
        let _ = timeout(wait, recheck.notified()).await;
    }
}

async fn read_card(endpoint: &ImageEndpoint, was_serving: bool) -> anyhow::Result<(RemoteCard, ImageCard)> {
    let (http, root) = (endpoint.http(), endpoint.url().join("/")?);
    let mut card = fetch_beside(&http, endpoint.url()).await?;
    if card.is_none() && root != *endpoint.url() {
        card = fetch_beside(&http, &root).await?;
    }
    let card = card.context("it has no card at /.well-known/agent-card.json")?;
    let says = RemoteCard::read(&card, &root).context(NO_JSON_RPC)?;
    let client = client(endpoint, &says);
    ensure!(
        was_serving || !client.is_missing().await,
        "nothing takes JSON-RPC at {}",
        client.url
    );
    Ok((says, card.into()))
}

fn not_a2a(endpoint: &ImageEndpoint, error: &anyhow::Error) -> Problem {
    ProblemKind::ImageNotA2A.because(format!(
        "the image does not speak A2A at {}; check spec.container's port and path: {}",
        endpoint.url(),
        brief(error.to_string())
    ))
}
