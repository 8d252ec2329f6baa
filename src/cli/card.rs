use std::io::{BufWriter, Write};

use anyhow::ensure;
use kube::ResourceExt;

use super::files::Files;
use crate::compile;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    /// Print only this Agent's card
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut agents = args.files.read()?.agents;
    if let Some(name) = args.agent {
        agents.retain(|agent| agent.name_any() == name);
        ensure!(!agents.is_empty(), "the files hold no Agent \"{name}\"");
    }
    let mut output = BufWriter::new(std::io::stdout().lock());
    for agent in &agents {
        writeln!(output, "{:#}", compile::card(agent))?;
    }
    Ok(output.flush()?)
}
