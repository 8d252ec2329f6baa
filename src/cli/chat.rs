use std::io::{IsTerminal, Write};

use anyhow::{Context, bail};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{
    connect::{ClusterArgs, Connection},
    printable,
    process::StopSignals,
};
use crate::{
    a2a::{self, Event, Message, Metadata, Part, Role, SendRequest, StatusUpdate, TaskState, extensions},
    accounting::{Cost, Spend},
};

#[derive(clap::Args)]
pub struct Args {
    /// An Agent's name, or a URL. With a URL, any token comes from CARDINAL_TOKEN
    agent: String,
    /// What to say. Without it, a terminal gets a conversation, and piped input is one message
    text: Vec<String>,
    /// Go on with an earlier conversation, by its contextId
    #[arg(long, value_name = "ID")]
    conversation: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let is_interactive = args.text.is_empty() && std::io::stdin().is_terminal();
    let text = match args.text.is_empty() && !is_interactive {
        true => std::io::read_to_string(std::io::stdin()).context("cannot read standard input")?,
        false => args.text.join(" "),
    };
    let connection = Connection::open(&args.agent, args.cluster).await?;
    let mut chat = Chat {
        connection,
        context_id: args.conversation.unwrap_or_default(),
        signals: StopSignals::listen()?,
    };
    if !is_interactive {
        return chat.say(text).await;
    }

    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    loop {
        eprint!("> ");
        let line = tokio::select! {
            () = chat.signals.next() => None,
            line = lines.next_line() => line?,
        };
        let Some(line) = line else { break };
        if !line.trim().is_empty()
            && let Err(error) = chat.say(line).await
        {
            eprintln!("error: {}", printable(&format!("{error:#}")));
        }
    }
    eprintln!();
    Ok(())
}

struct Chat {
    connection: Connection,
    context_id: String,
    signals: StopSignals,
}

impl Chat {
    /// The answer goes to standard output and all else to standard error. Fails unless the task
    /// completes.
    async fn say(&mut self, text: String) -> anyhow::Result<()> {
        let message = Message {
            message_id: uuid::Uuid::now_v7().to_string(),
            context_id: self.context_id.clone(),
            role: Role::User,
            parts: vec![Part::text(text)],
            ..Message::default()
        };
        let request = SendRequest { message, ..SendRequest::default() };
        let opening = async { self.connection.client().await?.stream(&request).await };
        let mut events = tokio::select! {
            () = self.signals.next() => bail!("interrupted"),
            events = opening => events?,
        };
        let (mut task_id, mut is_mid_line) = (None, false);
        let ending = loop {
            let event = tokio::select! {
                // Leaving alone would not stop the task, or its spending.
                () = self.signals.next() => match task_id.take() {
                    Some(id) => break self.cancel(id).await?,
                    None => bail!("interrupted"),
                },
                event = events.next() => event?.context("the stream ended before the task did")?,
            };
            match event {
                Event::Task(task) => {
                    self.context_id.clone_from(&task.context_id);
                    if task.status.state.is_terminal() {
                        break task.status_update();
                    }
                    task_id = Some(task.id);
                }
                Event::ArtifactUpdate(update) => show(&update.artifact.parts, &mut is_mid_line)?,
                Event::StatusUpdate(update) if update.status.state.is_terminal() => break update,
                Event::StatusUpdate(_) | Event::Message(_) => {}
            }
        };
        if is_mid_line {
            println!();
        }
        eprintln!("{}", printable(&receipt(&ending)));
        match (ending.status.state, &ending.status.message) {
            (TaskState::Completed, _) => Ok(()),
            (_, Some(message)) => bail!("{}", a2a::text_of(&message.parts, " ")),
            (state, None) => bail!("the task was {}", state.word()),
        }
    }

    async fn cancel(&mut self, task_id: String) -> anyhow::Result<StatusUpdate> {
        let cancel = async { self.connection.client().await?.cancel(&task_id).await };
        tokio::select! {
            () = self.signals.next() => bail!("interrupted; task {task_id} may still be running"),
            task = cancel => Ok(task?.status_update()),
        }
    }
}

fn show(parts: &[Part], is_mid_line: &mut bool) -> std::io::Result<()> {
    let text = a2a::text_of(parts, "");
    *is_mid_line = text.chars().last().map_or(*is_mid_line, |last| last != '\n');
    let mut output = std::io::stdout();
    output.write_all(if output.is_terminal() { printable(&text) } else { text }.as_bytes())?;
    output.flush()
}

/// Such as `[completed: 52 tokens (31 in, 21 out), 0.000408 USD; conversation 0194…]`.
fn receipt(ending: &StatusUpdate) -> String {
    let spent = spent(&ending.metadata).unwrap_or_else(|| "usage unknown".into());
    format!("[{}: {spent}; conversation {}]", ending.status.state.word(), ending.context_id)
}

fn spent(metadata: &Metadata) -> Option<String> {
    let Spend { tokens, unreported_calls, .. } = Spend::deserialize(metadata.get(extensions::USAGE)?).ok()?;
    let mut text =
        format!("{} tokens ({} in, {} out", tokens.total_tokens, tokens.input_tokens, tokens.output_tokens);
    if tokens.reasoning_tokens > 0 {
        text += &format!(", {} reasoning", tokens.reasoning_tokens);
    }
    text.push(')');
    if unreported_calls > 0 {
        text += &format!(
            " and {unreported_calls} unreported call{}",
            if unreported_calls == 1 { "" } else { "s" }
        );
    }
    if let Some(cost) = metadata
        .get(extensions::BUDGET)
        .and_then(|budget| Cost::deserialize(&budget["incurred"]["cost"]).ok())
    {
        text += &format!(", {cost}");
    }
    Some(text)
}
