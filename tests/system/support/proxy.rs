//! Things that stand between two parties.

use std::{
    io::{Read, Write},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, copy_bidirectional},
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs},
};
use tokio_util::sync::CancellationToken;

/// Gives each connection to `relay`, with one to `url`. Returns the address that it listens on.
async fn listen<F>(
    address: &str,
    url: &str,
    relay: impl Fn(TcpStream, TcpStream) -> F + Send + 'static,
) -> String
where
    F: Future<Output = ()> + Send + 'static,
{
    let listener = TcpListener::bind((address, 0)).await.unwrap();
    let (address, target) = (
        listener.local_addr().unwrap(),
        url.trim_start_matches("http://").to_owned(),
    );
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            let far = TcpStream::connect(&target).await.unwrap();
            tokio::spawn(relay(near, far));
        }
    });
    address.to_string()
}

/// Drops a connection whose server is silent for `idle_limit`. Returns its URL, and all that servers
/// have said through it.
pub async fn watching(address: &str, url: &str, idle_limit: Duration) -> (String, Arc<Mutex<Vec<u8>>>) {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let record = heard.clone();
    let relay = move |near: TcpStream, far: TcpStream| {
        let record = record.clone();
        async move {
            let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
                (near.into_split(), far.into_split());
            let replies = async {
                let mut buffer = vec![0; 65536];
                while let Ok(Ok(length @ 1..)) = timeout(idle_limit, from_server.read(&mut buffer)).await {
                    record.lock().unwrap().extend_from_slice(&buffer[..length]);
                    let _ = to_client.write_all(&buffer[..length]).await;
                }
            };
            tokio::select! {
                _ = copy(&mut from_client, &mut to_server) => {}
                () = replies => {}
            }
        }
    };
    (format!("http://{}", listen(address, url, relay).await), heard)
}

/// A self-signed certificate for 127.0.0.1.
pub struct Certificate {
    pub pem: String,
    acceptor: TlsAcceptor,
}

impl Certificate {
    pub fn new() -> Self {
        let signed =
            rcgen::generate_simple_self_signed(["127.0.0.1".into(), super::cluster::NODE.into()]).unwrap();
        let key = signed.signing_key.serialize_der().try_into().unwrap();
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![signed.cert.der().clone()], key);
        Self {
            pem: signed.cert.pem(),
            acceptor: Arc::new(config.unwrap()).into(),
        }
    }
}

/// Ends TLS with whichever certificate is current. Returns its URL.
pub async fn tls(url: &str, certificate: Arc<Mutex<Certificate>>) -> String {
    tls_on("127.0.0.1", url, certificate).await
}

pub async fn tls_on(address: &str, url: &str, certificate: Arc<Mutex<Certificate>>) -> String {
    let relay = move |near: TcpStream, mut far: TcpStream| {
        let acceptor = certificate.lock().unwrap().acceptor.clone();
        async move {
            if let Ok(mut near) = acceptor.accept(near).await {
                let _ = copy_bidirectional(&mut near, &mut far).await;
            }
        }
    };
    format!("https://{}", listen(address, url, relay).await)
}

#[derive(Default)]
struct Route {
    target: String,
    swallows_replies: bool,
    connections: CancellationToken,
    forgettings: usize,
    /// A reply to break the connection at, and how many like it to let through first.
    fatal_reply: Option<(&'static [u8], usize)>,
}

impl Route {
    fn is_fatal(&mut self, reply: &[u8]) -> bool {
        let is_due = |(marker, spared): &mut (&[u8], usize)| {
            let is_like = reply.windows(marker.len()).any(|window| window == *marker);
            is_like && std::mem::replace(spared, spared.saturating_sub(1)) == 0
        };
        self.fatal_reply.take_if(is_due).is_some()
    }
}

/// A fixed address for a server that restarts, with connections that can be made to fail.
pub struct Relay {
    pub url: String,
    route: Arc<Mutex<Route>>,
}

impl Relay {
    pub async fn to(url: &str) -> Self {
        Self::on("127.0.0.1", url).await
    }

    pub async fn on(address: &str, url: &str) -> Self {
        let listener = TcpListener::bind((address, 0)).await.unwrap();
        let relay = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            route: Arc::default(),
        };
        relay.retarget(url);
        let route = relay.route.clone();
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let connections = route.lock().unwrap().connections.clone();
                tokio::spawn(connections.run_until_cancelled_owned(Self::carry(near, route.clone())));
            }
        });
        relay
    }

    async fn carry(mut near: TcpStream, route: Arc<Mutex<Route>>) -> std::io::Result<()> {
        let target = route.lock().unwrap().target.clone();
        let forgettings = route.lock().unwrap().forgettings;
        let mut far = TcpStream::connect(target).await?;
        near.set_nodelay(true).and(far.set_nodelay(true))?;
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (near.split(), far.split());
        let replies = async {
            let mut buffer = vec![0; 65536];
            while let length @ 1.. = from_server.read(&mut buffer).await? {
                let is_forgotten = route.lock().unwrap().forgettings != forgettings;
                if is_forgotten || route.lock().unwrap().is_fatal(&buffer[..length]) {
                    break;
                }
                if !route.lock().unwrap().swallows_replies {
                    to_client.write_all(&buffer[..length]).await?;
                }
            }
            Ok(())
        };
        tokio::select! {
            copied = copy(&mut from_client, &mut to_server) => copied.map(drop),
            outcome = replies => outcome,
        }
    }

    pub fn retarget(&self, url: &str) {
        self.route.lock().unwrap().target = url.trim_start_matches("http://").into();
    }

    pub fn swallow_replies(&self, swallows: bool) {
        self.route.lock().unwrap().swallows_replies = swallows;
    }

    pub fn address(&self) -> &str {
        self.url.trim_start_matches("http://")
    }

    pub fn cut_at_reply(&self, marker: &'static [u8], spared: usize) {
        self.route.lock().unwrap().fatal_reply = Some((marker, spared));
    }

    pub fn has_cut(&self) -> bool {
        self.route.lock().unwrap().fatal_reply.is_none()
    }

    /// Every open connection looks sound until it is next used, as behind a NAT gateway that has restarted.
    pub fn forget(&self) {
        self.route.lock().unwrap().forgettings += 1;
    }

    /// Drops every open connection.
    pub fn cut(&self) {
        std::mem::take(&mut self.route.lock().unwrap().connections).cancel();
    }
}

/// A network with a given round trip, which counts how often its client waits for the server.
pub struct Distance {
    pub address: String,
    round_trips: Arc<AtomicUsize>,
}

impl Distance {
    /// It runs on threads, as tokio's timers are only good to a millisecond.
    pub fn to(address: &str, round_trip: Duration) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let distance = Self {
            address: listener.local_addr().unwrap().to_string(),
            round_trips: Arc::default(),
        };
        let (target, round_trips) = (address.to_owned(), distance.round_trips.clone());
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let far = std::net::TcpStream::connect(&target).unwrap();
                near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
                let (from_client, to_server) = (near.try_clone().unwrap(), far.try_clone().unwrap());
                let was_answered = Arc::new(AtomicBool::new(true));
                let (answered, round_trips) = (was_answered.clone(), round_trips.clone());
                let count = move || {
                    round_trips.fetch_add(usize::from(was_answered.swap(false, SeqCst)), SeqCst);
                };
                delay(from_client, to_server, round_trip / 2, count, || {});
                delay(
                    far,
                    near,
                    round_trip / 2,
                    || {},
                    move || answered.store(true, SeqCst),
                );
            }
        });
        distance
    }

    pub fn round_trips(&self) -> usize {
        self.round_trips.load(SeqCst)
    }
}

fn delay(
    mut from: std::net::TcpStream,
    mut to: std::net::TcpStream,
    time: Duration,
    on_arrival: impl Fn() + Send + 'static,
    on_delivery: impl Fn() + Send + 'static,
) {
    let (sender, in_flight) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 65536];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            on_arrival();
            let _ = sender.send((Instant::now() + time, buffer[..length].to_vec()));
        }
    });
    std::thread::spawn(move || {
        for (due, bytes) in in_flight {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            on_delivery();
            let _ = to.write_all(&bytes);
        }
        let _ = to.shutdown(std::net::Shutdown::Both);
    });
}
