//! Arguments and printing, a file a command.

mod card;
mod chat;
mod cluster;
mod compile;
mod connect;
mod controller;
mod files;
mod process;
mod progress;
mod prompt;
mod run;
mod serve;
mod table;
mod transcript;
mod usage;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs AI agents on Kubernetes and keeps their books.
#[derive(Parser)]
#[command(name = "cardinal", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Talk to an agent, and see what the answer cost
    Chat(chat::Args),
    /// Report what agents have spent
    Usage(usage::Args),
    /// Serve the Agents in some manifests on this machine, with no cluster
    Run(run::Args),
    /// Check manifests, and print the objects that the controller would apply
    Compile(compile::Args),
    /// Print the Agent Card of each Agent in some manifests
    Card(card::Args),
    /// Run the controller; the chart's pod does this
    Controller(controller::Args),
    /// Serve one agent from a mounted bundle; an agent's pod does this
    Serve(serve::Args),
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Chat(args) => process::block_on(chat::run(args)),
        Command::Usage(args) => process::block_on(usage::run(args)),
        Command::Run(args) => process::block_on(run::run(args)),
        Command::Compile(args) => compile::run(args),
        Command::Card(args) => card::run(args),
        Command::Controller(args) => process::block_on(controller::run(args)),
        Command::Serve(args) => process::block_on(serve::run(args)),
    };
    let reader_has_left = |error: &anyhow::Error| {
        error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
    };
    match outcome {
        Err(error) if !reader_has_left(&error) => {
            eprintln!("error: {}", printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Text from a model or a file must not drive the terminal.
fn printable(text: &str) -> String {
    text.replace('\r', "")
        .replace(|letter: char| letter.is_control() && !matches!(letter, '\n' | '\t'), "\u{fffd}")
}
