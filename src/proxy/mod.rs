//! A shared model: it takes a vendor's own API from many namespaces, and holds each call to its caller's Budgets.

mod call;
mod delivery;
mod fairness;
mod journal;
mod refusal;
mod spenders;
mod upload;

use std::{sync::Arc, time::Duration};

use axum::{extract::Request, http::Method, response::Response};
pub use refusal::{Refusal, RefusalKind};
pub use spenders::Client;
use tokio::sync::oneshot;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{call::ProxiedCall, fairness::Fairness, spenders::Spenders};
use crate::{
    accounting::{Charge, OUTPUT_TOKENS_MIN},
    api::ModelConfigSpec,
    bundle::{AGENT_HEADER, Directory, Sharing},
    metering::Ledger,
    model::{
        Model,
        relay::{Endpoint, TEMPLATE_TOKENS},
    },
    store::{self, LEASE, Store},
};

const UPKEEP_INTERVAL: Duration = LEASE.checked_div(5).unwrap();
const SHORT_REQUEST_BYTES: u64 = 128;

pub struct Proxy {
    store: Arc<Store>,
    ledger: Arc<Ledger>,
    spenders: Spenders,
    fairness: Arc<Fairness>,
    calls: TaskTracker,
    /// Fires when a drain's time is up.
    out_of_time: CancellationToken,
}

impl Proxy {
    pub fn start(store: Arc<Store>, ledger: Arc<Ledger>) -> Arc<Self> {
        let proxy = Arc::new(Self {
            store,
            ledger,
            spenders: Spenders::default(),
            fairness: Arc::default(),
            calls: TaskTracker::new(),
            out_of_time: CancellationToken::new(),
        });
        let weak = Arc::downgrade(&proxy);
        tokio::spawn(async move {
            while let Some(proxy) = weak.upgrade().filter(|proxy| !proxy.out_of_time.is_cancelled()) {
                // A store that fails is in the reports.
                let _ = proxy.keep_up().await;
                drop(proxy);
                tokio::time::sleep(UPKEEP_INTERVAL).await;
            }
        });
        proxy
    }

    /// Once a call is sent, it runs to its end whether or not the client stays.
    pub async fn serve(
        &self,
        model: Arc<Model>,
        sharing: &Sharing,
        client: Client,
        request: Request,
    ) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let admit = || {
            let agent = head
                .headers
                .get(AGENT_HEADER)
                .and_then(|value| value.to_str().ok());
            let spender = self.spenders.find(&client, agent, &sharing.name)?;
            let path = if head.method == Method::POST {
                head.uri.path()
            } else {
                ""
            };
            let endpoint = Endpoint::find(&model.spec, path, head.uri.query().unwrap_or_default())
                .map_err(|why| RefusalKind::UnknownEndpoint.because(why))?;
            let slot = self.fairness.admit(&spender.namespace, sharing.per_namespace)?;
            Ok((spender, endpoint, slot))
        };
        let (spender, endpoint, mut slot) = match admit() {
            Ok(admitted) => admitted,
            Err(refusal) => return Err(upload::discard(body, refusal).await),
        };
        let body = upload::read(body, &mut slot).await?;
        if self.calls.is_closed() {
            return Err(
                RefusalKind::Unavailable.because("this pod of the shared model is stopping; try again")
            );
        }
        let (reply, replied) = oneshot::channel();
        let call = ProxiedCall {
            store: self.store.clone(),
            ledger: self.ledger.clone(),
            out_of_time: self.out_of_time.clone(),
            allowed_fields: sharing.allowed_fields.clone(),
            headers: head.headers,
            model,
            spender,
        };
        self.calls.spawn(call.run(endpoint, body, slot, reply));
        replied.await.unwrap_or_else(|_| {
            Err(RefusalKind::Unavailable.because("the shared model met a fault; its log has the details"))
        })
    }

    /// It applies at once, also if it cannot be stored.
    pub async fn accept(&self, directory: Directory) -> store::Result<()> {
        let directory = Arc::new(directory);
        self.spenders.set_directory(directory.clone());
        self.fairness.forget_idle();
        self.store.put_directory(directory.clone()).await?;
        self.spenders.mark_stored(&directory);
        self.ledger.changes().announce();
        Ok(())
    }

    /// Whether it knows who may call.
    pub fn is_ready(&self) -> bool {
        self.spenders.has_directory()
    }

    /// The ids of the Budgets that it holds calls to, and the fingerprint of the directory once that is stored.
    pub fn in_force(&self) -> (Vec<String>, Option<String>) {
        self.spenders.in_force()
    }

    /// Refuses new calls, lets the others run until `deadline` resolves, and then cuts them.
    pub async fn drain(&self, deadline: impl Future<Output = ()>) {
        self.calls.close();
        tokio::select! {
            () = self.calls.wait() => {}
            () = deadline => {}
        }
        self.out_of_time.cancel();
    }

    /// Resolves when a drain has begun, and every call is booked.
    pub async fn ended(&self) {
        self.calls.wait().await;
    }

    async fn keep_up(&self) -> store::Result<()> {
        if !self.is_ready()
            && let Some(directory) = self.store.directory().await?
        {
            self.spenders.restore(directory);
            self.ledger.changes().announce();
        }
        if self.store.is_shared() {
            self.store.renew_lease().await?;
        }
        while self.store.close_orphaned_calls().await? > 0 {
            self.ledger.changes().announce();
        }
        Ok(())
    }
}

/// What the least of calls would reserve.
pub fn smallest_call(model: &ModelConfigSpec) -> Charge {
    Charge::at_most(
        TEMPLATE_TOKENS + SHORT_REQUEST_BYTES,
        OUTPUT_TOKENS_MIN,
        model.cap_pricing(),
    )
}
