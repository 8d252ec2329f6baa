//! Runs an MCP server in its own image, and joins its standard input and output to a socket that Cardinal's
//! container reads. It is linked statically, as that image may have any libc or none.
//!
//!     cardinal-stdio install DIR
//!     cardinal-stdio serve SOCKET COMMAND...

use std::{
    ffi::OsString,
    fs, io,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::{Command, ExitCode, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, wait};
use tokio::{
    io::{AsyncWriteExt, copy},
    net::{UnixListener, UnixStream, unix::pipe},
    signal::unix::{self, SignalKind, signal},
    time::timeout,
};

/// Between SIGTERM and SIGKILL.
const EXIT_WAIT: Duration = Duration::from_secs(2);
/// For what a server wrote just before it ended. A process that it left may hold the pipe open.
const LAST_OUTPUT_WAIT: Duration = Duration::from_millis(200);

fn main() -> ExitCode {
    let args: Vec<OsString> = std::env::args_os().skip(1).collect();
    let outcome = match &args[..] {
        [verb, dir] if verb == "install" => install(Path::new(dir)),
        [verb, socket, program, args @ ..] if verb == "serve" => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.and_then(|runtime| runtime.block_on(serve(Path::new(socket), program, args)))
        }
        _ => Err(io::Error::other(
            "usage: cardinal-stdio install DIR | serve SOCKET COMMAND...",
        )),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn install(dir: &Path) -> io::Result<()> {
    fs::copy(std::env::current_exe()?, dir.join("cardinal-stdio")).map(drop)
}

/// Each connection gets a new server, which ends with it.
async fn serve(socket: &Path, program: &OsString, args: &[OsString]) -> io::Result<()> {
    let (mut terminate, mut exits) = (signal(SignalKind::terminate())?, signal(SignalKind::child())?);
    let _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    // The two containers may run as different users.
    fs::set_permissions(socket, fs::Permissions::from_mode(0o666))?;
    loop {
        let (mut connection, _) = tokio::select! {
            _ = terminate.recv() => return Ok(()),
            accepted = listener.accept() => accepted?,
        };
        let (server, pipes) = start(program, args)
            .map_err(|error| io::Error::other(format!("cannot run {}: {error}", program.display())))?;
        let (how, is_terminated) = tokio::select! {
            _ = terminate.recv() => (None, true),
            how = join(&mut connection, pipes, exit_of(server, &mut exits)) => (how, false),
        };
        let _ = kill_process_group(server, Signal::TERM);
        let how = match how {
            Some(how) => Some(how),
            None => timeout(EXIT_WAIT, exit_of(server, &mut exits)).await.ok(),
        };
        let _ = kill_process_group(server, Signal::KILL);
        if is_terminated {
            return Ok(());
        }
        let how = how.unwrap_or("closed its output".into());
        let notice = format!("\n{{\"method\":\"cardinal/exited\",\"params\":\"{how}\"}}\n");
        let _ = timeout(EXIT_WAIT, connection.write_all(notice.as_bytes())).await;
    }
}

fn start(program: &OsString, args: &[OsString]) -> io::Result<(Pid, (pipe::Sender, pipe::Receiver))> {
    let ((its_input, input), (output, its_output)) = (io::pipe()?, io::pipe()?);
    let child = Command::new(program)
        .args(args)
        .stdin(its_input)
        .stdout(its_output)
        .stderr(Stdio::inherit())
        .process_group(0)
        .spawn()?;
    Ok((
        Pid::from_child(&child),
        (
            pipe::Sender::from_owned_fd(input.into())?,
            pipe::Receiver::from_owned_fd(output.into())?,
        ),
    ))
}

/// Copies both ways until a side ends. It gives how the server ended, if that is known.
async fn join(
    connection: &mut UnixStream,
    (mut input, mut output): (pipe::Sender, pipe::Receiver),
    exit: impl Future<Output = String>,
) -> Option<String> {
    let (mut requests, mut replies) = connection.split();
    let (mut answering, mut exit) = (
        std::pin::pin!(copy(&mut output, &mut replies)),
        std::pin::pin!(exit),
    );
    tokio::select! {
        how = &mut exit => {
            let _ = timeout(LAST_OUTPUT_WAIT, answering).await;
            return Some(how);
        }
        _ = &mut answering => {}
        _ = copy(&mut requests, &mut input) => {}
    }
    // The end of its input asks a server to exit.
    drop(input);
    timeout(LAST_OUTPUT_WAIT, exit).await.ok()
}

/// Also reaps the orphans, as this is the container's first process.
async fn exit_of(server: Pid, exits: &mut unix::Signal) -> String {
    loop {
        while let Ok(Some((process, status))) = wait(WaitOptions::NOHANG) {
            match status.terminating_signal() {
                _ if process != server => {}
                Some(signal) => return format!("was killed by signal {signal}"),
                None => return format!("exited with code {}", status.exit_status().unwrap_or_default()),
            }
        }
        exits.recv().await;
    }
}
