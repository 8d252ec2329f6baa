//! `cardinal tasks`: lists, shows and cancels tasks, as their agents' administrator.

mod describe;
mod tree;

use anyhow::ensure;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    a2a::{Task, TaskState},
    bundle::TASK_CALLER_PATH,
    cli::{
        kube::{
            cluster::{ClusterArgs, Selection},
            connect::Connection,
        },
        ui::printable,
        ui::{
            output::{self, Format},
            progress, table,
        },
    },
};

const PAGE_SIZE_MAX: usize = 100;

#[derive(clap::Args)]
#[command(subcommand_precedence_over_arg = true)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    list: List,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the newest tasks; the default
    List(List),
    /// Show a task: its question, what it did, its answer and its cost
    #[command(visible_alias = "get")]
    Show(One),
    /// Draw a task's delegations, with what each branch cost
    Tree(One),
    /// Stop a task, and all that it has delegated
    Cancel(One),
}

#[derive(clap::Args)]
struct List {
    /// An Agent's name, or a URL; by default every Agent in the namespace
    agent: Option<String>,
    #[arg(long, value_parser = ["working", "input-required", "completed", "failed", "canceled", "rejected"])]
    state: Option<String>,
    /// Only the tasks of this conversation
    #[arg(long, value_name = "ID")]
    conversation: Option<String>,
    /// How many to list
    #[arg(long, default_value_t = 20)]
    limit: usize,
    #[command(flatten)]
    selection: Selection,
    #[arg(short, long, value_enum)]
    output: Option<Format>,
}

#[derive(clap::Args)]
struct One {
    /// An Agent's name, or a URL
    agent: String,
    /// The task's id
    id: String,
    #[arg(short, long, value_enum)]
    output: Option<Format>,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> anyhow::Result<()> {
    let action = args.action.unwrap_or(Action::List(args.list));
    let one = match &action {
        Action::List(args) => return list(args, cluster).await,
        Action::Show(one) | Action::Tree(one) | Action::Cancel(one) => one,
    };
    let connection = Connection::open(&one.agent, cluster, None).await?;
    let client = connection.client().await?;
    let mut task = if let Action::Cancel(_) = action {
        client.cancel(&one.id).await?
    } else {
        client.whole_task(&one.id).await?
    };
    let (data, text) = match action {
        Action::Tree(_) => {
            let cluster = if one.agent.contains("://") {
                None
            } else {
                Some(cluster.connect().await?)
            };
            let tree = tree::grow(
                crate::cli::kube::cluster::bare_name(&one.agent),
                task,
                cluster.as_ref(),
            )
            .await;
            (json!(tree), tree.drawing())
        }
        Action::Cancel(_) => (json!(task), format!("task {} canceled\n", task.id)),
        _ => {
            let query = url::form_urlencoded::Serializer::new(String::new())
                .append_pair("task", &task.id)
                .finish();
            // An agent of another make has no such path.
            if let Ok(caller) = connection
                .get::<String>(&format!("{TASK_CALLER_PATH}?{query}"))
                .await
            {
                task.metadata.insert(describe::CALLER.into(), caller.into());
            }
            (json!(task), describe::in_full(&task))
        }
    };
    match one.output {
        Some(format) => output::documents([&data], format),
        None => Ok(std::io::Write::write_all(
            &mut std::io::stdout(),
            printable(&text).as_bytes(),
        )?),
    }
}

async fn list(args: &List, cluster: &ClusterArgs) -> anyhow::Result<()> {
    let mut answers = Vec::new();
    if let Some(url) = args.agent.as_ref().filter(|agent| agent.contains("://")) {
        answers.push((
            String::new(),
            url.clone(),
            Ok(newest(&Connection::open(url, cluster, None).await?, args).await?),
        ));
    } else {
        let cluster = cluster.connect().await?;
        let mut agents = cluster.agents(args.agent.as_deref(), &args.selection).await?;
        if args.agent.is_none() {
            let stopped: Vec<_> = agents
                .extract_if(.., |agent| agent.replicas() == 0)
                .map(|agent| agent.name_any())
                .collect();
            if !stopped.is_empty() {
                eprintln!(
                    "note: these are scaled to zero, so their tasks are left out: {}",
                    stopped.join(", ")
                );
            }
        }
        let ask = async |agent: &_| newest(&Connection::to(&cluster, agent, None).await?, args).await;
        let found = agents.iter().zip(progress::ask_each(&agents, ask).await);
        answers.extend(found.map(|(agent, tasks)| (agent.namespace_name().into(), agent.name_any(), tasks)));
    }
    let mut tasks = Vec::new();
    let mut failures = 0;
    for (namespace, agent, answer) in &answers {
        match answer {
            Ok(found) => tasks.extend(found.iter().map(|task| (namespace, agent, task))),
            Err(error) => {
                eprintln!("{}", printable(&format!("error: {namespace}/{agent}: {error:#}")));
                failures += 1;
            }
        }
    }
    tasks.sort_by_key(|(.., task)| std::cmp::Reverse(task.status.timestamp));
    tasks.truncate(args.limit);
    if let Some(format) = args.output {
        let items: Value = tasks
            .iter()
            .map(|(namespace, agent, task)| json!({"namespace": namespace, "agent": agent, "task": task}))
            .collect();
        output::documents([&json!({"items": items})], format)?;
    } else if tasks.is_empty() {
        eprintln!("No tasks found.");
    } else {
        let titles = ["NAMESPACE", "AGENT"]
            .into_iter()
            .chain(describe::TITLES)
            .map(String::from)
            .collect();
        let row = |(namespace, agent, task): &(&String, &String, &Task)| {
            [namespace, agent]
                .map(|it| it.to_string())
                .into_iter()
                .chain(describe::in_brief(task))
                .collect()
        };
        let hidden = if args.selection.all_namespaces {
            0
        } else {
            1 + usize::from(args.agent.is_some())
        };
        let rows: Vec<Vec<String>> = [titles]
            .into_iter()
            .chain(tasks.iter().map(row))
            .map(|row: Vec<String>| row[hidden..].to_vec())
            .collect();
        table::write(&mut std::io::stdout().lock(), &rows, 0..0)?;
    }
    ensure!(
        failures == 0,
        "{failures} of {} agents could not be asked",
        answers.len()
    );
    Ok(())
}

async fn newest(connection: &Connection, args: &List) -> anyhow::Result<Vec<Task>> {
    let state = args
        .state
        .as_ref()
        .map(|word| format!("TASK_STATE_{}", word.to_uppercase().replace('-', "_")));
    let state = state.as_deref().unwrap_or(TaskState::Unspecified.as_str());
    let client = connection.client().await?;
    let mut tasks = Vec::new();
    let mut token = String::new();
    while tasks.len() < args.limit {
        let size = (args.limit - tasks.len()).min(PAGE_SIZE_MAX);
        let page = client.list(&json!({"status": state, "contextId": args.conversation, "pageSize": size, "pageToken": token})).await?;
        tasks.extend(page.tasks);
        token = page.next_page_token;
        if token.is_empty() {
            break;
        }
    }
    Ok(tasks)
}
