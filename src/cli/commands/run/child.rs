//! A container's command as a process of this machine.

use std::{
    io,
    pin::Pin,
    process::Stdio,
    task::{Context, Poll},
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncRead, ReadBuf},
    process::ChildStdout,
    time::{Instant, sleep},
};

use super::command::Command;
use crate::{http::retry::Restarts, tools::image::Pipes};

#[derive(Clone)]
pub struct Launcher {
    pub command: Command,
    /// The variables of this process that it must not inherit.
    pub hidden: Vec<String>,
}

/// Dropping it ends the process and those that it started.
pub struct Child {
    process: tokio::process::Child,
    group: Option<Pid>,
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(group) = self.group {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl Launcher {
    /// Its output goes to standard error.
    pub fn start_server(&self) -> io::Result<Child> {
        self.start(Stdio::null(), io::stderr().into())
    }

    pub fn start_piped(&self) -> io::Result<Pipes> {
        let mut child = self.start(Stdio::piped(), Stdio::piped())?;
        let (input, output) = child
            .process
            .stdin
            .take()
            .zip(child.process.stdout.take())
            .ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Pipes {
            output: Box::new(Output {
                output,
                _child: child,
            }),
            input: Box::new(input),
        })
    }

    /// Starts it again whenever it ends. Never returns.
    pub async fn keep_running(self, name: String, first: Child) {
        let (mut child, mut restarts) = (Ok(first), Restarts::default());
        loop {
            let started = Instant::now();
            match child {
                Ok(mut child) => match child.process.wait().await {
                    Ok(status) => {
                        tracing::warn!("the command of {name} has ended ({status}), and is started again")
                    }
                    Err(error) => {
                        tracing::warn!("the command of {name} is lost, and is started again: {error}")
                    }
                },
                Err(error) => tracing::warn!("{name}: {error}"),
            }

            sleep(restarts.pause_after(started.elapsed())).await;
            child = self.start_server();
        }
    }

    fn start(&self, input: Stdio, output: Stdio) -> io::Result<Child> {
        let Command {
            program,
            args,
            variables,
        } = &self.command;
        let mut command = tokio::process::Command::new(program);
        for name in &self.hidden {
            command.env_remove(name);
        }
        // In a group of its own, it outlasts Ctrl-C until the tasks have ended.
        let process = command
            .args(args)
            .envs(variables)
            .stdin(input)
            .stdout(output)
            .process_group(0)
            .spawn();
        let process = process.map_err(|error| io::Error::other(format!("cannot run {program}: {error}")))?;
        Ok(Child {
            group: process.id().and_then(|id| Pid::from_raw(id as i32)),
            process,
        })
    }
}

/// The process ends when its output is dropped.
struct Output {
    output: ChildStdout,
    _child: Child,
}

impl AsyncRead for Output {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.output).poll_read(context, buffer)
    }
}
