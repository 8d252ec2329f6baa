use std::path::PathBuf;

use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;

use super::pod::PodArgs;
use crate::{
    bundle::{FRONT_PORT, paths},
    cli::process::StopSignals,
    server::{ToolsFront, serve_stdio},
    tools::image::{ImageEndpoint, Pipes, StdioServer},
};

#[derive(clap::Args)]
pub struct Args {
    /// The socket of `cardinal-stdio`, which is used if there is no --image-url
    #[arg(long, value_name = "FILE", default_value = paths::STDIO_SOCKET)]
    stdio_socket: PathBuf,
    #[command(flatten)]
    pod: PodArgs,
}

pub async fn run(Args { stdio_socket, pod }: Args) -> anyhow::Result<()> {
    pod.start_logging();
    let mut signals = StopSignals::listen()?;
    let (endpoint, stdio) = match pod.image()? {
        Some(endpoint) => (endpoint, None),
        None => {
            let listener = pod.listen_on_loopback()?;
            let url = format!("http://{}/mcp", listener.local_addr()?).parse()?;
            let server = StdioServer::start(move || connect(stdio_socket.clone()));
            tokio::spawn(serve_stdio(server.clone(), listener));
            (ImageEndpoint::new(url, false)?, Some(server))
        }
    };
    let front = ToolsFront::new(pod.authenticator()?, pod.mounts(), endpoint, stdio)?;
    let leaving = CancellationToken::new();
    let stop = async {
        signals.next().await;
        front.drain(pod.prepare_drain(Some(&leaving)).await).await;
    };
    front
        .serve(pod.listen(FRONT_PORT)?, leaving.cancelled(), stop)
        .await;
    Ok(())
}

async fn connect(socket: PathBuf) -> std::io::Result<Pipes> {
    let (output, input) = UnixStream::connect(socket).await?.into_split();
    Ok(Pipes {
        output: Box::new(output),
        input: Box::new(input),
    })
}
