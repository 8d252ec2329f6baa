//! Where a team's image should listen, and what to say while it does not.

use std::{collections::BTreeSet, time::Duration};

use reqwest::Url;
use tokio::{net::TcpStream, time::Instant};

use crate::{
    bundle::{FRONT_PORT, MODEL_PROXY_PORT, Problem, ProblemKind},
    http::{Credentials, Peer, Pool},
};

/// An image may open another port before its own.
const OTHER_PORT_PATIENCE: Duration = Duration::from_secs(5);
const START_PATIENCE: Duration = Duration::from_secs(60);
/// Cardinal's own, Istio's and Linkerd's.
const OTHERS_PORTS: [std::ops::RangeInclusive<u16>; 3] =
    [FRONT_PORT..=MODEL_PROXY_PORT, 15000..=15090, 4140..=4191];
/// In the kernel's table of sockets.
const LISTENING: &str = "0A";

pub struct ImageEndpoint {
    url: Url,
    pool: Pool,
    /// Whether every other port that is open here is the image's.
    is_in_pod: bool,
}

impl ImageEndpoint {
    pub fn new(url: Url, is_in_pod: bool) -> Result<Self, Problem> {
        Ok(Self {
            pool: Pool::new(Credentials::default(), url.as_str(), Peer::Container)?,
            url,
            is_in_pod,
        })
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    pub fn http(&self) -> reqwest::Client {
        self.pool.client()
    }

    /// `since` is when it was first found closed.
    pub async fn check_listening(&self, since: Instant) -> Result<(), Problem> {
        let port = self.url.port_or_known_default().unwrap_or_default();
        let loopback: [std::net::IpAddr; 2] = [
            std::net::Ipv4Addr::LOCALHOST.into(),
            std::net::Ipv6Addr::LOCALHOST.into(),
        ];
        if TcpStream::connect(&loopback.map(|address| std::net::SocketAddr::new(address, port))[..])
            .await
            .is_ok()
        {
            return Ok(());
        }
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
            .into_iter()
            .filter(|_| self.is_in_pod);
        let sockets: String = tables
            .filter_map(|path| std::fs::read_to_string(path).ok())
            .collect();
        Err(diagnose(port, &open_ports(&sockets), since.elapsed()))
    }
}

fn open_ports(sockets: &str) -> BTreeSet<u16> {
    let port = |line: &str| {
        let [_, local, _, LISTENING, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        u16::from_str_radix(local.rsplit(':').next()?, 16).ok()
    };
    let ports = sockets.lines().filter_map(port);
    ports
        .filter(|port| !OTHERS_PORTS.iter().any(|range| range.contains(port)))
        .collect()
}

fn diagnose(port: u16, open: &BTreeSet<u16>, waited: Duration) -> Problem {
    let others: Vec<_> = open.iter().take(8).map(ToString::to_string).collect();
    let why = if open.contains(&port) && waited >= OTHER_PORT_PATIENCE {
        format!("the image listens on port {port}, but not on loopback; have it listen on 127.0.0.1")
    } else if !open.is_empty() && waited >= OTHER_PORT_PATIENCE {
        format!(
            "the image listens on port {}, and not on {port}; set spec.container.port",
            others.join(" and ")
        )
    } else if waited >= START_PATIENCE {
        format!(
            "the image does not listen on port {port}; check spec.container's command and port, and its log"
        )
    } else {
        return ProblemKind::Connecting.because(format!("waiting for the image to listen on port {port}"));
    };
    ProblemKind::ImageNotListening.because(why)
}

#[test]
fn an_image_that_listens_elsewhere_is_told_from_one_that_is_starting() {
    let sockets = "sl local_address rem_address st\n0: 00000000:2328 00000000:0000 0A\n1: 0100007F:46A2 00000000:0000 0A\n2: 0100007F:9C40 0100007F:2328 01";
    let (open, none) = (open_ports(sockets), BTreeSet::new());
    assert!(
        diagnose(8080, &open, OTHER_PORT_PATIENCE)
            .message
            .contains("port 9000, and not on 8080")
    );
    assert_eq!(
        diagnose(8080, &open, Duration::ZERO).kind,
        ProblemKind::Connecting
    );
    assert_eq!(
        diagnose(8080, &none, OTHER_PORT_PATIENCE).kind,
        ProblemKind::Connecting
    );
    assert_eq!(
        diagnose(8080, &none, START_PATIENCE).kind,
        ProblemKind::ImageNotListening
    );
}
