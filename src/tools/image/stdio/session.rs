//! One run of a server. Every client's requests get ids of this session's, so that no reply goes to another.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use rmcp::model::ProtocolVersion;
use serde_json::{json, value::RawValue};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    sync::{mpsc, oneshot},
};

use super::{
    Pipes,
    message::{self, Message, Outcome},
};
use crate::tools::brief;

const LINE_BYTES_MAX: u64 = 32 << 20;
const LINES_QUEUED_MAX: usize = 1024;
/// `cardinal-stdio` sends it last, with how the server ended.
const EXITED: &str = "cardinal/exited";

/// `None` once the server has ended.
type Waiting = Option<HashMap<u64, oneshot::Sender<Outcome>>>;

pub(super) struct Session {
    lines: mpsc::Sender<String>,
    next_id: AtomicU64,
    waiting: Mutex<Waiting>,
}

impl Session {
    /// The future carries the messages, and says how the server ended.
    pub fn open(Pipes { output, mut input }: Pipes) -> (Arc<Self>, impl Future<Output = String>) {
        let (lines, mut queue) = mpsc::channel::<String>(LINES_QUEUED_MAX);
        let session = Arc::new(Self {
            lines,
            next_id: AtomicU64::new(1),
            waiting: Mutex::new(Some(HashMap::new())),
        });
        let write = async move {
            while let Some(line) = queue.recv().await {
                // The reader finds out why.
                let _ = input.write_all(line.as_bytes()).await;
            }
            std::future::pending().await
        };
        (session.clone(), async move {
            let how = tokio::select! {
                how = session.read(output) => how,
                never = write => never,
            };
            *session.waiting() = None;
            how
        })
    }

    pub async fn initialize(&self) -> Option<Outcome> {
        let client = json!({"name": "cardinal", "version": env!("CARGO_PKG_VERSION")});
        let params = json!({"protocolVersion": ProtocolVersion::LATEST_WITH_INITIALIZE, "capabilities": {}, "clientInfo": client});
        let greeting = self
            .request(
                "initialize",
                Some(&serde_json::value::to_raw_value(&params).ok()?),
            )
            .await;
        self.tell(&message::request(None, "notifications/initialized", None));
        greeting
    }

    /// `None` if the server ends first.
    pub async fn request(&self, method: &str, params: Option<&RawValue>) -> Option<Outcome> {
        struct CancelOnDrop<'a>(&'a Session, u64);
        impl Drop for CancelOnDrop<'_> {
            fn drop(&mut self) {
                if self.0.take_waiting(self.1).is_some() {
                    let params = json!({"requestId": self.1}).to_string();
                    self.0
                        .tell(&message::request(None, "notifications/cancelled", Some(&params)));
                }
            }
        }
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, reply) = oneshot::channel();
        self.waiting().as_mut()?.insert(id, sender);
        let _cancel = CancelOnDrop(self, id);
        let line = message::line(&message::request(Some(id), method, params.map(RawValue::get)));
        self.lines.send(line).await.ok()?;
        reply.await.ok()
    }

    async fn read(&self, output: impl AsyncRead + Unpin) -> String {
        let mut output = BufReader::new(output);
        loop {
            let mut line = Vec::new();
            match (&mut output)
                .take(LINE_BYTES_MAX)
                .read_until(b'\n', &mut line)
                .await
            {
                Ok(0) | Err(_) => return "has ended".into(),
                Ok(bytes) if bytes as u64 == LINE_BYTES_MAX => {
                    return format!("wrote a line of more than {} MiB", LINE_BYTES_MAX >> 20);
                }
                Ok(_) => {}
            }
            // Many servers print a banner.
            let Ok(message) = serde_json::from_slice::<Message>(&line) else {
                continue;
            };
            match (message.method.as_deref(), message.id) {
                (Some(EXITED), _) => {
                    return brief(
                        message
                            .params
                            .and_then(|how| serde_json::from_str(how.get()).ok())
                            .unwrap_or_default(),
                    );
                }
                (Some("ping"), Some(id)) => self.tell(&Outcome::Result("{}".into()).reply_to(id)),
                (Some(_), Some(id)) => self.tell(&Outcome::unknown_method().reply_to(id)),
                (None, Some(id))
                    if let Some(waiting) = id.get().parse().ok().and_then(|id| self.take_waiting(id)) =>
                {
                    drop(waiting.send(message.outcome()))
                }
                _ => {}
            }
        }
    }

    /// It is dropped if the server has stopped reading.
    fn tell(&self, message: &str) {
        let _ = self.lines.try_send(message::line(message));
    }

    fn take_waiting(&self, id: u64) -> Option<oneshot::Sender<Outcome>> {
        self.waiting().as_mut()?.remove(&id)
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
