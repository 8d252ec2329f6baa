//! Finds out whether an image answers on its pod's address. Not every network enforces a NetworkPolicy.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use tokio::{net::TcpStream, time::timeout};

use super::{observation::Observation, requeue::Requeue};
use crate::{
    bundle::{FRONT_PORT, MODEL_PROXY_PORT},
    controller::conditions::Warning,
};

const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
const INTERVAL: Duration = Duration::from_secs(300);
/// A policy may take a moment to come into force.
const INTERVAL_IF_EXPOSED: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(in crate::controller) struct Exposure {
    /// The address that was tried, and whether its pod had a problem then, so that it may not have been listening.
    target: Option<(SocketAddr, bool)>,
    is_exposed: bool,
    due: Option<Instant>,
}

impl Exposure {
    /// `port` is the image's, if it has one. The newest pod stands for all.
    pub async fn check(
        &mut self,
        port: Option<u16>,
        observed: &Observation,
        requeue: &mut Requeue,
    ) -> Option<Warning> {
        let port = port.filter(|port| !(FRONT_PORT..=MODEL_PROXY_PORT).contains(port))?;
        let pod = observed
            .staying_pods()
            .filter(|pod| pod.is_ready)
            .max_by_key(|pod| pod.created_at)?;
        let address = SocketAddr::new(pod.address?.ip(), port);
        let target = Some((
            address,
            observed.report(pod).is_none_or(|report| report.problem.is_some()),
        ));
        if self.target != target || self.due.is_none_or(|due| due <= Instant::now()) {
            let is_exposed = matches!(
                timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await,
                Ok(Ok(_))
            );
            let due = Some(Instant::now() + if is_exposed { INTERVAL_IF_EXPOSED } else { INTERVAL });
            *self = Self {
                target,
                is_exposed,
                due,
            };
        }
        requeue.within(self.due?.saturating_duration_since(Instant::now()));
        self.is_exposed.then(|| Warning {
            reason: "PortOpen".into(),
            message: format!(
                "the image answers on port {port} of its pod, so it can be called around Cardinal with no token; \
                 have it listen on $HOST, which is 127.0.0.1, or use a network that enforces NetworkPolicies"
            ),
        })
    }
}
