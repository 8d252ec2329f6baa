//! One MCP server on standard input and output, shared by many clients, and started again when it ends.

mod message;
mod session;

use std::{io, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use self::{
    message::{Message, Outcome},
    session::Session,
};
use crate::{
    bundle::{Problem, ProblemKind},
    http::retry::Restarts,
    tools::PATIENCE,
};

/// A server may download its packages first, so it is waited for beyond this.
const GREETING_PATIENCE: Duration = Duration::from_secs(30);

/// A running server's output and input. Dropping them stops it.
pub struct Pipes {
    pub output: Box<dyn AsyncRead + Send + Unpin>,
    pub input: Box<dyn AsyncWrite + Send + Unpin>,
}

pub enum StdioReply {
    Json(String),
    /// For a notification.
    Accepted,
    Malformed,
    /// The server ended with the request in hand.
    Lost,
}

struct Running {
    session: Arc<Session>,
    /// What it answered to `initialize`.
    greeting: Outcome,
}

type State = Result<Arc<Running>, Problem>;

pub struct StdioServer {
    state: watch::Receiver<State>,
    _keeper: AbortOnDropHandle<()>,
}

impl StdioServer {
    pub fn start<F: Future<Output = io::Result<Pipes>> + Send>(
        launch: impl Fn() -> F + Send + 'static,
    ) -> Arc<Self> {
        let (sender, state) = watch::channel(Err(
            ProblemKind::Connecting.because("waiting for the image's server to start")
        ));
        let keeper = tokio::spawn(async move {
            let mut restarts = Restarts::default();
            loop {
                let started = Instant::now();
                let launched = launch();
                match launched.await {
                    Ok(pipes) => run(pipes, &sender).await,
                    // The image's container has not started yet, or the pod's status says why it does not.
                    Err(error) => {
                        tracing::debug!(%error, "cannot start the tool server");
                        sleep(Duration::from_millis(100)).await;
                        continue;
                    }
                }

                sleep(restarts.pause_after(started.elapsed())).await;
            }
        });
        Arc::new(Self {
            state,
            _keeper: AbortOnDropHandle::new(keeper),
        })
    }

    pub fn problem(&self) -> Option<Problem> {
        self.state.borrow().as_ref().err().cloned()
    }

    /// Answers one JSON-RPC message of any client. Dropping this cancels it.
    pub async fn answer(&self, body: &[u8]) -> StdioReply {
        let Ok(message) = serde_json::from_slice::<Message>(body) else {
            return StdioReply::Malformed;
        };
        let (Some(id), Some(method)) = (message.id, &message.method) else {
            return StdioReply::Accepted;
        };
        let mut state = self.state.clone();
        let _ = timeout(PATIENCE, state.wait_for(Result::is_ok)).await;
        let state = state.borrow().clone();
        let outcome = match (&**method, state) {
            ("server/discover", _) => Outcome::unknown_method(),
            (_, Err(problem)) => Outcome::not_run(&problem.message),
            ("initialize", Ok(running)) => running.greeting.clone(),
            (_, Ok(running)) => match running.session.request(method, message.params).await {
                Some(outcome) => outcome,
                None => return StdioReply::Lost,
            },
        };
        StdioReply::Json(outcome.reply_to(id))
    }
}

/// The JSON-RPC error for a request that did not reach its server.
pub fn refusal_of(request: &[u8], why: &str) -> Option<String> {
    let id = serde_json::from_slice::<Message>(request).ok()?.id?;
    Some(Outcome::not_run(why).reply_to(id))
}

/// Returns when the server has ended.
async fn run(pipes: Pipes, state: &watch::Sender<State>) {
    let (session, conversation) = Session::open(pipes);
    let not_mcp = |why: &str| {
        let message =
            format!("the image's command {why}; check spec.container's command, or set transport to HTTP");
        drop(state.send_replace(Err(ProblemKind::ImageNotMCP.because(message))));
    };
    let greet = async {
        let mut greeting = std::pin::pin!(session.initialize());
        let greeting = match timeout(GREETING_PATIENCE, &mut greeting).await {
            Ok(greeting) => greeting,
            Err(_) => {
                not_mcp("does not answer MCP on its standard input");
                greeting.await
            }
        };
        match greeting {
            Some(greeting @ Outcome::Result(_)) => drop(state.send_replace(Ok(Arc::new(Running {
                session: session.clone(),
                greeting,
            })))),
            Some(Outcome::Error(error)) => not_mcp(&format!("refuses MCP's initialize with {error:.200}")),
            None => {}
        }
        std::future::pending().await
    };
    let how = tokio::select! {
        how = conversation => how,
        never = greet => never,
    };
    tracing::warn!(how, "the tool server has ended, and is started again");
    let message =
        format!("the image's server {how}, and is started again; see `kubectl logs -c image` of its pod");
    drop(state.send_replace(Err(ProblemKind::ImageCrashing.because(message))));
}
