//! A shared model: it takes calls from many namespaces, and holds each to its caller's Budgets.

use std::{sync::Arc, time::Duration};

use axum::{extract::Request, response::Response};

use super::{
    LonePayer, Refusal, Relay, Terms,
    spenders::{Client, Spenders},
};
use crate::{
    bundle::{AGENT_HEADER, Directory, Sharing},
    metering::{Ledger, Meter},
    model::Model,
    store::{self, LEASE, Store},
};

const UPKEEP_INTERVAL: Duration = LEASE.checked_div(5).unwrap();

pub struct Proxy {
    store: Arc<Store>,
    ledger: Arc<Ledger>,
    spenders: Spenders,
    relay: Relay,
}

impl Proxy {
    pub fn start(store: Arc<Store>, ledger: Arc<Ledger>) -> Arc<Self> {
        let proxy = Arc::new(Self {
            store,
            ledger,
            spenders: Spenders::default(),
            relay: Relay::default(),
        });
        let weak = Arc::downgrade(&proxy);
        tokio::spawn(async move {
            while let Some(proxy) = weak.upgrade().filter(|proxy| !proxy.relay.is_out_of_time()) {
                // A store that fails is in the reports.
                let _ = proxy.keep_up().await;
                drop(proxy);
                tokio::time::sleep(UPKEEP_INTERVAL).await;
            }
        });
        proxy
    }

    pub async fn serve(
        &self,
        model: Arc<Model>,
        sharing: &Sharing,
        client: Client,
        request: Request,
    ) -> Result<Response, Refusal> {
        let agent = request
            .headers()
            .get(AGENT_HEADER)
            .and_then(|value| value.to_str().ok());
        let payer = self.spenders.find(&client, agent, &sharing.name).map(|spender| {
            let meter = Meter::under(self.ledger.clone(), &spender.limits.attribution.budgets);
            LonePayer::new(self.store.clone(), meter, spender)
        });
        let terms = Terms {
            model,
            allowed_fields: &sharing.allowed_fields,
            per_namespace: sharing.per_namespace,
        };
        self.relay.serve(terms, payer, request).await
    }

    pub fn relay(&self) -> &Relay {
        &self.relay
    }

    /// It applies at once, also if it cannot be stored.
    pub async fn accept(&self, directory: Directory) -> store::Result<()> {
        let directory = Arc::new(directory);
        self.spenders.set_directory(directory.clone());
        self.relay.forget_idle_namespaces();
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
