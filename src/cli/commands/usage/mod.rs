//! `cardinal usage`: gathers spend from the records, and its callers from live agents.

mod callers;
mod focus;
mod print;
mod report;

use std::{
    io::{BufWriter, Write},
    ops::RangeInclusive,
};

use anyhow::ensure;
use jiff::{Timestamp, ToSpan, civil::Date};
use kube::{Api, ResourceExt, api::ListParams};

use self::{
    callers::Callers,
    focus::Dataset,
    report::{By, Fact, Report, Stale},
};
use crate::{
    accounting::{Sku, utc_day},
    api::{ClusterUsageRecordSpec, MONTH_LABEL, NAMESPACE_LABEL, Selector, Spender, merge_records, month_of},
    bundle::{CALLERS_PATH, CallerSpend, SERVICE_ACCOUNT_PREFIX, service_account_subject},
    cli::{
        kube::{
            cluster::{Cluster, ClusterArgs, Selection, bare_name, plain},
            connect::Connection,
        },
        ui::{printable, progress},
    },
    compile::AGENT_LABEL,
};

/// With more months than this, it is simpler to ask for every record.
const MONTHS_NAMED_MAX: usize = 60;

#[derive(clap::Args)]
pub struct Args {
    /// Only this Agent, which may have been deleted
    agent: Option<String>,
    /// What to group by: agent, namespace, model, modelconfig, provider, day, month, label:KEY,
    /// namespace-label:KEY or caller. Callers are asked of live agents, as their administrator
    #[arg(long, value_delimiter = ',', default_value = "agent")]
    by: Vec<By>,
    /// The first UTC day, as 2027-01-15; by default the first of the last day's month
    #[arg(long, value_name = "DAY", value_parser = utc_date)]
    from: Option<Date>,
    /// The last UTC day; by default today
    #[arg(long, value_name = "DAY", value_parser = utc_date)]
    to: Option<Date>,
    /// A whole month, as 2027-01
    #[arg(long, conflicts_with_all = ["from", "to"], value_parser = |month: &str| format!("{month}-01").parse::<Date>().map_err(|_| "write it as 2027-01"))]
    month: Option<Date>,
    #[arg(short, long, value_enum, default_value = "table")]
    output: Output,
    /// What FOCUS calls this cluster
    #[arg(long, value_name = "NAME", default_value = "cardinal", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    billing_account: String,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Output {
    Table,
    Json,
    Csv,
    /// FOCUS 1.2, as CSV, with a line for each day, Agent and model
    Focus,
}

/// Records are by UTC day, so any other time could only be rounded in silence.
fn utc_date(text: &str) -> Result<Date, &'static str> {
    let day = ["T00:00:00Z", "T00:00:00.000Z", "T00:00:00+00:00"]
        .iter()
        .find_map(|midnight| text.strip_suffix(midnight));
    Date::strptime("%Y-%m-%d", day.unwrap_or(text))
        .map_err(|_| "spend is kept by UTC day; write it as 2027-01-15")
}

pub async fn run(mut args: Args, cluster: &ClusterArgs) -> anyhow::Result<()> {
    let to = args
        .month
        .map(Date::last_of_month)
        .or(args.to)
        .unwrap_or_else(|| utc_day(Timestamp::now()));
    let from = args.from.unwrap_or(to.first_of_month());
    ensure!(from <= to, "--from, {from}, is after the last day, {to}");
    ensure!(
        args.output != Output::Focus || args.by == [By::Agent],
        "FOCUS has columns of its own, so it takes no --by"
    );
    // Agents of two namespaces may share a name.
    if let Some(position) = args.by.iter().position(|by| *by == By::Agent)
        && args.selection.all_namespaces
        && !args.by.contains(&By::Namespace)
    {
        args.by.insert(position, By::Namespace);
    }
    let cluster = cluster.connect().await?;
    // A spreadsheet sums a column, so each of its lines has one currency.
    let mut report = Report::new(args.by.clone(), from, to, args.output == Output::Csv);
    let records = read_records(&cluster, &args, &report).await?;
    let callers = match args.by.contains(&By::Caller) {
        true => Some(ask_agents(&cluster, &args, &report).await?),
        false => None,
    };
    let mut dataset = Dataset::default();
    let selector = args.selection.selector.clone().unwrap_or_default();
    report.stale = records
        .iter()
        .filter_map(|record| staleness(record, &selector, to))
        .collect();
    each_fact(&records, callers, &selector, from..=to, |fact| {
        report.add(fact);
        if args.output == Output::Focus {
            dataset.add(fact);
        }
    });

    let mut out = BufWriter::new(std::io::stdout().lock());
    match args.output {
        Output::Table => print::table(&mut out, &report)?,
        Output::Json => writeln!(out, "{:#}", print::json(&report))?,
        Output::Csv => print::csv(&mut out, &report)?,
        Output::Focus => {
            dataset.write(&mut out, &args.billing_account)?;
            print::notes(&report)
                .iter()
                .for_each(|note| eprintln!("note: {note}"));
        }
    }
    Ok(out.flush()?)
}

/// The teams' records, with the cluster's for whoever may read those.
async fn read_records(
    cluster: &Cluster,
    args: &Args,
    report: &Report,
) -> anyhow::Result<Vec<ClusterUsageRecordSpec>> {
    let firsts = report
        .from
        .first_of_month()
        .series(1.month())
        .take_while(|first| *first <= report.to);
    let months: Vec<_> = firsts.take(MONTHS_NAMED_MAX).map(month_of).collect();
    let mut terms = vec![match months.len() {
        MONTHS_NAMED_MAX => MONTH_LABEL.into(),
        _ => format!("{MONTH_LABEL} in ({})", months.join(",")),
    }];
    terms.extend(
        args.agent
            .as_deref()
            .map(|name| format!("{AGENT_LABEL}={}", bare_name(name))),
    );
    let teams = ListParams::default().labels(&terms.join(","));
    terms
        .extend((!args.selection.all_namespaces).then(|| format!("{NAMESPACE_LABEL}={}", cluster.namespace)));
    let filed = async {
        match Api::all(cluster.client.clone())
            .list(&ListParams::default().labels(&terms.join(",")))
            .await
        {
            Ok(list) => Ok(list.items),
            Err(kube::Error::Api(status)) if status.is_forbidden() || status.is_not_found() => {
                if status.is_forbidden() && args.selection.all_namespaces {
                    eprintln!(
                        "note: you may not list clusterusagerecords, so namespaces that were deleted are missing"
                    );
                }
                Ok(Vec::new())
            }
            Err(error) => Err(plain(error)),
        }
    };
    let (filed, teams) = tokio::try_join!(filed, cluster.list(&args.selection, &teams))?;
    Ok(merge_records(filed, teams))
}

fn each_fact(
    records: &[ClusterUsageRecordSpec],
    mut callers: Option<Callers>,
    selector: &Selector,
    days: RangeInclusive<Date>,
    mut visit: impl FnMut(Fact),
) {
    for ClusterUsageRecordSpec { namespace, usage } in records {
        for (row, attribution) in usage.attributed_rows() {
            let original = &row.original();
            if !days.contains(&row.day) || !selector.matches(&attribution.labels) || original.is_empty() {
                continue;
            }
            let fact = Fact {
                spender: Spender {
                    namespace,
                    namespace_labels: usage.namespace_labels_on(row.day),
                    labels: &attribution.labels,
                },
                agent: &usage.agent,
                sku: Sku::of(attribution),
                day: row.day,
                model: &row.model,
                caller: "",
                original,
                correction: row.correction.as_ref(),
                is_stale: usage
                    .stale_since
                    .is_some_and(|since| utc_day(since) <= *days.end()),
            };
            let Some(callers) = &mut callers else {
                visit(fact);
                continue;
            };
            let parts = match usage.agent.strip_prefix(SERVICE_ACCOUNT_PREFIX) {
                Some(account) => vec![(service_account_subject(namespace, account), original.clone())],
                None => callers.divide(namespace, &usage.agent, row.day, &row.model, original),
            };
            let corrections = fact
                .correction
                .map(|correction| callers::apportion(correction, &parts))
                .unwrap_or_default();
            for (index, (caller, original)) in parts.iter().enumerate() {
                visit(Fact {
                    caller,
                    original,
                    correction: corrections.get(index),
                    ..fact
                });
            }
        }
    }
}

fn staleness(
    ClusterUsageRecordSpec { namespace, usage }: &ClusterUsageRecordSpec,
    selector: &Selector,
    last_day: Date,
) -> Option<Stale> {
    let since = usage.stale_since.filter(|since| utc_day(*since) <= last_day)?;
    let is_selected =
        usage.attributions.is_empty() || usage.attributions.iter().any(|it| selector.matches(&it.labels));
    is_selected.then(|| Stale {
        namespace: namespace.clone(),
        agent: usage.agent.clone(),
        why: format!("what it spent since {since:.0} may be missing"),
    })
}

async fn ask_agents(cluster: &Cluster, args: &Args, report: &Report) -> anyhow::Result<Callers> {
    // One that is named may have been deleted.
    let mut agents = cluster.agents(None, &args.selection).await?;
    agents.retain(|agent| {
        args.agent
            .as_deref()
            .is_none_or(|name| bare_name(name) == agent.name_any())
    });
    let path = format!("{CALLERS_PATH}?from={}&to={}", report.from, report.to);
    let ask = async |agent: &_| {
        Connection::to(cluster, agent, None)
            .await?
            .get::<Vec<CallerSpend>>(&path)
            .await
    };
    let mut callers = Callers::default();
    for (agent, answer) in agents.iter().zip(progress::ask_each(&agents, ask).await) {
        let namespace = agent.namespace_name();
        let name = &agent.name_any();
        match answer {
            Ok(rows) => rows.into_iter().for_each(|row| callers.add(namespace, name, row)),
            Err(error) => {
                eprintln!(
                    "warning: the callers of {namespace}/{name} are unknown: {}",
                    printable(&format!("{error:#}"))
                );
            }
        }
    }
    Ok(callers)
}
