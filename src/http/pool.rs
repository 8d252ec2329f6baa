//! The connections to one server.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use reqwest::{Client, ClientBuilder, StatusCode, redirect::Policy};

use super::Credentials;
use crate::bundle::Problem;

/// Below the 5 s after which uvicorn and Node.js close a connection. A call on one that has just been closed
/// cannot be told from a call that ran.
const TOOL_IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// Below gunicorn's 2 s. A new connection on loopback costs little.
const CONTAINER_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const REDIRECTS_MAX: usize = 3;

/// What is at the other end.
#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Model,
    ToolServer,
    /// It takes a message only once, so one that may be lost is sent again.
    CardinalAgent,
    /// No connection is used twice, as a message that was lost on a dead one could not be sent again.
    OtherAgent,
    /// A server in the same pod, at `localhost`.
    Container,
}

impl Peer {
    fn configure(self, builder: ClientBuilder) -> ClientBuilder {
        match self {
            Self::Model => builder,
            Self::ToolServer => builder
                .redirect(same_origin())
                .pool_idle_timeout(TOOL_IDLE_TIMEOUT),
            Self::CardinalAgent => builder.redirect(same_origin()),
            Self::OtherAgent => builder.redirect(same_origin()).pool_max_idle_per_host(0),
            Self::Container => builder
                .redirect(same_origin())
                .pool_idle_timeout(CONTAINER_IDLE_TIMEOUT)
                .resolve_to_addrs(
                    "localhost",
                    &[(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()],
                ),
        }
    }
}

/// Follows only what keeps the method, the body and the host, as from `/mcp` to `/mcp/`.
fn same_origin() -> Policy {
    Policy::custom(|attempt| {
        let keeps_method = matches!(
            attempt.status(),
            StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT
        );
        let keeps_origin = attempt
            .previous()
            .iter()
            .all(|url| url.origin() == attempt.url().origin());
        if keeps_method && keeps_origin && attempt.previous().len() <= REDIRECTS_MAX {
            attempt.follow()
        } else {
            attempt.stop()
        }
    })
}

pub struct Pool {
    credentials: Credentials,
    url: String,
    peer: Peer,
    client: Mutex<Client>,
}

impl Pool {
    pub fn new(credentials: Credentials, url: &str, peer: Peer) -> Result<Self, Problem> {
        let client = credentials.client(url, |builder| peer.configure(builder))?;
        Ok(Self {
            credentials,
            url: url.into(),
            peer,
            client: Mutex::new(client),
        })
    }

    pub fn client(&self) -> Client {
        self.client.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// What broke one connection may have broken the idle ones unseen, and each of those would cost a call.
    pub fn close_idle_connections(&self) {
        if let Ok(fresh) = self
            .credentials
            .client(&self.url, |builder| self.peer.configure(builder))
        {
            *self.client.lock().unwrap_or_else(PoisonError::into_inner) = fresh;
        }
    }
}
