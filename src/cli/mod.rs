//! The `cardinal` program: it parses the arguments, and runs one command.

mod commands;
mod files;
mod installation;
mod kube;
mod process;
mod ui;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::{
    commands::{card, chat, compile, controller, import, prices, run, serve, tasks, usage},
    kube::cluster::ClusterArgs,
    ui::printable,
};

/// Runs AI agents on Kubernetes and keeps their books.
#[derive(Parser)]
#[command(name = "cardinal", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Talk to an agent, and see what the answer cost
    Chat(chat::Args),
    /// List, show and cancel tasks, and draw their delegations
    Tasks(tasks::Args),
    /// Report what agents have spent
    Usage(usage::Args),
    /// Print models' prices from a genai-prices or LiteLLM table
    Prices(prices::Args),
    /// Serve the Agents in some manifests on this machine, with no cluster
    Run(run::Args),
    /// Check manifests, and print the objects that the controller would apply
    Compile(compile::Args),
    /// Print the Agent Card of each Agent in some manifests
    Card(card::Args),
    /// Print kagent's v1alpha2 manifests as Cardinal's
    Import(import::Args),
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
    /// Run the controller; the chart's pod does this
    Controller(controller::Args),
    /// Serve one agent from a mounted bundle; an agent's pod does this
    Serve(serve::agent::Args),
    /// Stand in front of a ToolServer's container; its pod does this
    ServeTools(serve::tools::Args),
}

fn parse() -> Cli {
    let is_plugin = std::env::args_os()
        .next()
        .is_some_and(|path| path.as_encoded_bytes().ends_with(b"kubectl-cardinal"));
    let command = Cli::command().bin_name(if is_plugin { "kubectl cardinal" } else { "cardinal" });
    Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

fn print_completion(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "cardinal", &mut script);
    Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
}

pub fn main() -> ExitCode {
    let Cli { command, cluster } = parse();
    let outcome = match command {
        Command::Chat(args) => process::block_on(chat::run(args, &cluster)),
        Command::Tasks(args) => process::block_on(tasks::run(args, &cluster)),
        Command::Usage(args) => process::block_on(usage::run(args, &cluster)),
        Command::Prices(args) => prices::run(args),
        Command::Run(args) => process::block_on(run::run(args, &cluster)),
        Command::Compile(args) => compile::run(args, &cluster),
        Command::Card(args) => card::run(args, &cluster),
        Command::Import(args) => import::run(args, &cluster),
        Command::Completion { shell } => print_completion(shell),
        Command::Controller(args) => process::block_on(controller::run(args, &cluster)),
        Command::Serve(args) => process::block_on(serve::agent::run(args)),
        Command::ServeTools(args) => process::block_on(serve::tools::run(args)),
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
