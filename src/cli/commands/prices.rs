//! `cardinal prices`: prints `pricing` from a table that the user brings.

use std::{io::Write, path::PathBuf};

use anyhow::{Context, anyhow, ensure};
use jiff::{Timestamp, civil::Date};
use serde_json::{Map, Value, json};

use crate::{
    accounting::utc_day,
    cli::{
        files::read_text,
        ui::{
            output::{self, Format},
            printable,
        },
    },
    compile::{self, PriceQuery, Quote},
};

#[derive(clap::Args)]
pub struct Args {
    /// The models, as ModelConfigs name them
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<String>,
    /// genai-prices' data.json or LiteLLM's model_prices_and_context_window.json; - is standard input
    #[arg(short = 'f', long = "filename", value_name = "TABLE")]
    table: PathBuf,
    /// Whose prices, as the table names the provider
    #[arg(long)]
    provider: Option<String>,
    /// The prices of this day, where genai-prices' table has others; by default today's
    #[arg(long, value_name = "DAY")]
    on: Option<Date>,
    #[arg(short, long, value_enum, default_value = "pricing")]
    output: Output,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    /// For each model, the field of a ModelConfig or a PriceCorrection
    Pricing,
    /// The chart's value `prices`
    Values,
    /// What `--prices` takes
    Json,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let read = || {
        anyhow::Ok(serde_json::from_str(
            read_text(&args.table)?.trim_start_matches('\u{feff}'),
        )?)
    };
    let table: Value = read().with_context(|| format!("cannot read {}", args.table.display()))?;
    ensure!(
        args.on.is_none() || !table.is_object(),
        "only genai-prices' table keeps earlier prices, so leave --on out"
    );
    let day = args.on.unwrap_or_else(|| utc_day(Timestamp::now()));
    let mut quotes = Vec::new();
    for model in &args.models {
        let query = PriceQuery {
            model,
            provider: args.provider.as_deref(),
            day,
        };
        let quote = compile::quote(&table, &query).map_err(|why| anyhow!(why))?;
        for caveat in &quote.caveats {
            eprintln!("warning: {}", printable(&format!("{model}: {caveat}")));
        }
        quotes.push((model, quote));
    }
    let by_model = || {
        Map::from_iter(
            quotes
                .iter()
                .map(|(model, quote)| ((*model).clone(), json!(quote.pricing))),
        )
    };
    match args.output {
        Output::Pricing => print_each(&quotes),
        Output::Values => output::documents([&json!({"prices": by_model()})], Format::Yaml),
        Output::Json => output::documents([&by_model().into()], Format::Json),
    }
}

fn print_each(quotes: &[(&String, Quote)]) -> anyhow::Result<()> {
    let mut documents = Vec::new();
    for (model, quote) in quotes {
        let comment = format!(
            "{}, listed as {}",
            model.escape_debug(),
            quote.entry.escape_debug()
        );
        documents.push(format!(
            "# {comment}\n{}",
            serde_saphyr::to_string(&json!({"pricing": quote.pricing}))?
        ));
    }
    Ok(std::io::stdout().write_all(documents.join("---\n").as_bytes())?)
}
