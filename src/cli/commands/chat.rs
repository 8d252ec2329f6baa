use std::{io::IsTerminal, time::Duration};

use anyhow::{Context, bail};

use crate::{
    a2a::{
        self, Event, Message, Part, Role, SendRequest, StatusUpdate, Task, TaskState, budget::Budget,
        extensions, hitl,
    },
    accounting::{Amount, Cap},
    cli::{
        kube::{cluster::ClusterArgs, connect::Connection},
        process::StopSignals,
        ui::printable,
        ui::{
            answer::Answer,
            output::{self, Format},
            prompt::Prompt,
            transcript,
        },
    },
    tools::a2a_client::EventStream,
};

/// How long a task whose pod has gone is looked for.
const ABSENCE_MAX: Duration = Duration::from_secs(120);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// An Agent's name, or a URL. With a URL, any token comes from CARDINAL_TOKEN
    agent: String,
    /// What to say. Without it, a terminal gets a conversation, and piped input is one message
    text: Vec<String>,
    /// The conversation to speak in, by its contextId. An unknown id starts one
    #[arg(long, value_name = "ID")]
    conversation: Option<String>,
    /// Follow a task and show its answer, or answer its pause, from the terminal or standard input
    #[arg(long, value_name = "ID", conflicts_with_all = ["text", "conversation"])]
    task: Option<String>,
    /// Call as this ServiceAccount, instead of as the agent's administrator
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    service_account: Option<String>,
    /// The most that each answer may spend, delegations included: tokens, as 5000, or money, as 0.50USD.
    /// May be given for both
    #[arg(long, value_name = "AMOUNT", value_parser = parse_limit)]
    budget: Vec<Budget>,
    /// Print each ended task whole, in place of its answer
    #[arg(short, long, value_enum)]
    output: Option<Format>,
}

fn parse_limit(text: &str) -> Result<Budget, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let amount = number.trim().parse::<Amount>().ok();
    let (cap, currency) = match unit {
        "" | "tokens" => (
            amount.and_then(Amount::to_whole).map(|tokens| Cap {
                tokens: Some(tokens),
                cost: None,
            }),
            None,
        ),
        code => (
            amount.filter(|_| code.len() == 3).map(|cost| Cap {
                tokens: None,
                cost: Some(cost),
            }),
            Some(code.to_uppercase()),
        ),
    };
    Ok(Budget {
        cap: cap.ok_or("give whole tokens, as 5000, or money with its currency, as 0.50USD")?,
        currency,
        deadline: None,
    })
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> anyhow::Result<()> {
    let has_no_text = args.text.is_empty() && args.task.is_none();
    let is_interactive = has_no_text && std::io::stdin().is_terminal();
    let text = match has_no_text && !is_interactive {
        true => std::io::read_to_string(std::io::stdin()).context("cannot read standard input")?,
        false => args.text.join(" "),
    };
    let connection = Connection::open(&args.agent, cluster, args.service_account.as_deref()).await?;
    connection
        .borrowed_identity()
        .inspect(|identity| eprintln!("[calling as {}]", printable(identity)));
    let context_id = args.conversation.unwrap_or_default();
    let tighter = |a: Budget, b: Budget| Budget {
        cap: a.cap.tighter(b.cap),
        currency: a.currency.or(b.currency),
        deadline: None,
    };
    let budget = args.budget.into_iter().reduce(tighter);
    let mut chat = Chat {
        connection,
        agent: &args.agent,
        account: args.service_account.as_deref(),
        cluster,
        context_id,
        budget,
        output: args.output,
        signals: StopSignals::listen()?,
        prompt: Prompt::new()?,
    };
    if let Some(id) = args.task {
        let task = chat.connection.client().await?.get(&id).await?;
        let ending = match task.status.state {
            TaskState::InputRequired => task.status_update(),
            _ => chat.follow(None, Some(id)).await?,
        };
        return chat.see_through(ending).await;
    }
    if !is_interactive {
        return chat.say(text).await;
    }

    eprintln!("Ctrl-C cancels an answer, and Ctrl-D leaves.");
    while let Some(line) = chat.prompt.question().await? {
        if ["exit", "quit", "/exit", "/quit"].contains(&line.trim()) {
            break;
        }
        if !line.trim().is_empty()
            && let Err(error) = chat.say(line).await
        {
            eprintln!("error: {}", printable(&format!("{error:#}")));
        }
    }
    Ok(())
}

struct Chat<'a> {
    connection: Connection,
    agent: &'a str,
    account: Option<&'a str>,
    cluster: &'a ClusterArgs,
    context_id: String,
    budget: Option<Budget>,
    output: Option<Format>,
    signals: StopSignals,
    prompt: Prompt,
}

impl Chat<'_> {
    /// The answer goes to standard output and all else to standard error. Fails unless the task
    /// completes.
    async fn say(&mut self, text: String) -> anyhow::Result<()> {
        let ending = self
            .turn(Message {
                parts: vec![Part::text(text)],
                ..Message::default()
            })
            .await?;
        self.see_through(ending).await
    }

    /// Answers the task's pauses until it is over.
    async fn see_through(&mut self, mut ending: StatusUpdate) -> anyhow::Result<()> {
        self.context_id.clone_from(&ending.context_id);
        while ending.status.state == TaskState::InputRequired {
            let how = format!("task {0} is paused; answer it with --task {0}", ending.task_id);
            let asked = ending.status.message.unwrap_or_default();
            let response = self.prompt.respond(&asked).await?.context(how)?;
            let mut reply = Message {
                task_id: ending.task_id,
                ..Message::default()
            };
            hitl::attach(&mut reply, response.text(), &response);
            ending = self.turn(reply).await?;
        }
        if let Some(format) = self.output {
            let task = self
                .connection
                .client()
                .await?
                .whole_task(&ending.task_id)
                .await?;
            output::documents([&serde_json::json!(task)], format)?;
        }
        for line in transcript::warnings(&ending)
            .into_iter()
            .chain([transcript::receipt(&ending)])
        {
            eprintln!("{}", printable(&line));
        }
        match (ending.status.state, &ending.status.message) {
            (TaskState::Completed, _) => Ok(()),
            (_, Some(message)) => bail!("{}", a2a::text_of(&message.parts, " ")),
            (state, None) => bail!("the task is {}", state.word()),
        }
    }

    async fn turn(&mut self, message: Message) -> anyhow::Result<StatusUpdate> {
        let message = Message {
            message_id: uuid::Uuid::now_v7().to_string(),
            context_id: self.context_id.clone(),
            role: Role::User,
            ..message
        };
        // With the reply to a pause, the task's budget carries on.
        let budget = self.budget.iter().filter(|_| message.task_id.is_empty());
        let metadata = budget
            .map(|budget| (extensions::BUDGET.into(), budget.payload()))
            .collect();
        let request = SendRequest {
            message,
            metadata,
            ..SendRequest::default()
        };
        let opening = async { anyhow::Ok(self.connection.client().await?.stream(&request).await?) };
        let events = tokio::select! {
            () = self.signals.next() => bail!("interrupted"),
            events = opening => events?,
        };
        self.follow(Some(events), None).await
    }

    /// Shows a turn up to its ending, across changes of pod. With no `events`, it subscribes to the task.
    async fn follow(
        &mut self,
        mut events: Option<EventStream>,
        mut task_id: Option<String>,
    ) -> anyhow::Result<StatusUpdate> {
        let mut answer = Answer::default();
        // A reply's stream begins with what the task said before its pause, which has been shown.
        let mut is_first = events.is_some();
        loop {
            let next = async {
                if let Some(stream) = &mut events
                    && let Ok(Some(event)) = stream.next().await
                {
                    return anyhow::Ok((event, None));
                }
                let id = task_id.as_deref().context("the stream ended early")?;
                if events.is_some() {
                    answer.end_line();
                    eprintln!("[lost sight of the task, and looking for it]");
                }
                let found =
                    tokio::time::timeout(ABSENCE_MAX, find(id, self.agent, self.cluster, self.account)).await;
                let (task, stream, connection) = found
                    .ok()
                    .with_context(|| format!("lost sight of task {id}; follow it with --task {id}"))?;
                events = stream;
                Ok((Event::Task(task), Some(connection)))
            };
            let (event, connection) = tokio::select! {
                // Leaving alone would not stop the task, or its spending.
                () = self.signals.next() => return self.cancel(task_id.context("interrupted")?).await,
                next = next => next?,
            };
            if let Some(connection) = connection {
                self.connection = connection;
            }
            match event {
                Event::Task(task) => {
                    let is_over = task.status.state.is_terminal() || events.is_none();
                    let texts: Vec<_> = task
                        .artifacts
                        .iter()
                        .map(|artifact| a2a::text_of(&artifact.parts, ""))
                        .collect();
                    let said = texts.join("\n");
                    if std::mem::take(&mut is_first) && !is_over {
                        answer.skip(&said);
                    } else if self.output.is_none() {
                        answer.catch_up(&said)?;
                    }
                    if is_over {
                        return Ok(task.status_update());
                    }
                    (task_id, self.context_id) = (Some(task.id), task.context_id);
                }
                Event::ArtifactUpdate(_) if self.output.is_some() => {}
                Event::ArtifactUpdate(update) => answer.add(&update)?,
                Event::StatusUpdate(update) if update.status.state.is_ending() => return Ok(update),
                Event::StatusUpdate(update) => {
                    for line in update
                        .status
                        .message
                        .iter()
                        .flat_map(|message| &message.parts)
                        .filter_map(transcript::activity)
                    {
                        answer.end_line();
                        eprintln!("{}", printable(&line));
                    }
                }
                Event::Message(_) => {}
            }
        }
    }

    async fn cancel(&mut self, task_id: String) -> anyhow::Result<StatusUpdate> {
        let cancel = async { anyhow::Ok(self.connection.client().await?.cancel(&task_id).await?) };
        tokio::select! {
            () = self.signals.next() => bail!("interrupted; task {task_id} may still be running"),
            task = cancel => Ok(task?.status_update()),
        }
    }
}

/// Tries until a pod has the task. Gives it as it stands, with its events if it is working.
async fn find(
    id: &str,
    agent: &str,
    cluster: &ClusterArgs,
    account: Option<&str>,
) -> (Task, Option<EventStream>, Connection) {
    let look = async || {
        let (connection, _) = Connection::reach(agent, cluster, account).await?;
        let client = connection.client().await?;
        let task = client.get(id).await?;
        if task.status.state.is_ending() {
            return Ok((task, None, connection));
        }
        let mut events = client.subscribe(id).await?;
        match events.next().await? {
            Some(Event::Task(task)) if !task.status.state.is_ending() => Ok((task, Some(events), connection)),
            _ => bail!("the task has moved on"),
        }
    };
    loop {
        match look().await {
            Ok(found) => return found,
            Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
        }
    }
}
