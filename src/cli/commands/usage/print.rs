//! A report as a table, JSON or CSV. What is unknown is said in each.

use std::io::Write;

use serde_json::{Value, json};

use super::report::{By, Report, Sum};
use crate::{
    accounting::Spend,
    cli::ui::{printable, table},
};

const BAR_WIDTH: f64 = 20.0;

pub fn table(out: &mut impl Write, report: &Report) -> std::io::Result<()> {
    let Report {
        by, from, to, total, ..
    } = report;
    // Bars show cost where it tells the whole story, and otherwise tokens.
    let is_priced_alike =
        total.spend.cost.is_some() && total.spend.other_costs.is_empty() && total.unpriced_tokens == 0;
    let size = |sum: &Sum| match &sum.spend.cost {
        Some(cost) if is_priced_alike => cost.amount.to_f64(),
        _ if is_priced_alike => 0.0,
        _ => sum.spend.tokens.total_tokens as f64,
    };
    let mut sums: Vec<_> = report.rows.iter().collect();
    if !by.iter().any(|by| matches!(by, By::Day | By::Month)) {
        sums.sort_by(|(_, a), (_, b)| size(b).total_cmp(&size(a)));
    }
    let largest = sums
        .iter()
        .map(|(_, sum)| size(sum))
        .fold(f64::MIN_POSITIVE, f64::max);
    let is_corrected = !total.corrections.is_empty();
    let figures = |Sum { spend, original, .. }: &Sum| {
        let tokens = &spend.tokens;
        let counts = [
            tokens.input_tokens,
            tokens.generated(),
            tokens.total_tokens,
            spend.unreported_calls,
        ];
        let cost = |spend: &Spend| spend.cost_text().unwrap_or("unknown".into());
        counts
            .map(|count| count.to_string())
            .into_iter()
            .chain([cost(spend)])
            .chain(is_corrected.then(|| cost(original)))
    };
    let mut titles = ["INPUT", "OUTPUT", "TOKENS", "UNREPORTED", "COST"]
        .map(String::from)
        .to_vec();
    titles.extend(is_corrected.then(|| "ORIGINAL".into()));
    let numbers = by.len()..by.len() + titles.len();
    let mut rows: Vec<Vec<String>> = vec![
        by.iter()
            .map(|by| by.to_string().to_uppercase())
            .chain(titles)
            .collect(),
    ];
    for (key, sum) in &sums {
        let names = key.iter().map(|name| {
            if name.is_empty() {
                "<none>".into()
            } else {
                name.clone()
            }
        });
        let bar = "█".repeat((size(sum) / largest * BAR_WIDTH).ceil() as usize)
            + if sum.stale { " (stale)" } else { "" };
        rows.push(names.chain(figures(sum)).chain([bar]).collect());
    }
    if sums.is_empty() {
        writeln!(out, "Nothing is on record from {from} to {to}.")?;
    } else {
        let blanks = std::iter::repeat_n(String::new(), by.len() - 1);
        rows.push(
            ["TOTAL".into()]
                .into_iter()
                .chain(blanks)
                .chain(figures(total))
                .collect(),
        );
        table::write(out, &rows, numbers)?;
        writeln!(out, "\nFrom {from} to {to}, UTC.")?;
    }
    notes(report).iter().try_for_each(|note| writeln!(out, "{note}"))
}

pub fn notes(Report { total, stale, .. }: &Report) -> Vec<String> {
    let unreported = total.spend.unreported_calls;
    let unpriced = total.unpriced_tokens;
    let corrections = Vec::from_iter(total.corrections.iter().map(String::as_str)).join(", ");
    let general = [
        (
            !corrections.is_empty(),
            format!("The cost has these PriceCorrections, and the original is without them: {corrections}."),
        ),
        (
            unreported > 0,
            format!("{unreported} calls ended without their usage, so the bill may be higher."),
        ),
        (
            unpriced > 0,
            format!("{unpriced} tokens had no price, and are not in the cost."),
        ),
        (
            !total.spend.other_costs.is_empty(),
            "There are several currencies, which are not added together.".into(),
        ),
        (
            total.spend.cost_text().is_some_and(|text| text.contains('~')),
            "~ marks an amount that is not the whole cost.".into(),
        ),
    ];
    let stale = stale.iter().map(|it| {
        printable(&format!(
            "Agent {}/{} is stale: {}.",
            it.namespace, it.agent, it.why
        ))
    });
    general
        .into_iter()
        .filter_map(|(holds, note)| holds.then_some(note))
        .chain(stale)
        .collect()
}

fn sum_json(sum: &Sum) -> Value {
    let mut fields = json!(sum);
    if !sum.corrections.is_empty() {
        fields["originalCost"] = json!(sum.original.cost);
        if !sum.original.other_costs.is_empty() {
            fields["otherOriginalCosts"] = json!(sum.original.other_costs);
        }
    }
    fields
}

pub fn json(
    Report {
        by,
        from,
        to,
        rows,
        total,
        stale,
        ..
    }: &Report,
) -> Value {
    let row = |(key, sum): (&Vec<String>, &Sum)| {
        let mut row = sum_json(sum);
        by.iter()
            .zip(key)
            .for_each(|(by, value)| row[by.to_string()] = value.as_str().into());
        row
    };
    json!({"from": from, "to": to, "rows": rows.iter().map(row).collect::<Value>(), "total": sum_json(total), "stale": stale})
}

pub fn csv(out: &mut impl Write, report: &Report) -> anyhow::Result<()> {
    let titles = "inputTokens outputTokens reasoningTokens cachedInputTokens cacheWriteTokens totalTokens \
                  unreportedCalls cost currency costSource unpricedTokens stale otherCosts originalCost originalCurrency";
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(
        report
            .by
            .iter()
            .map(By::to_string)
            .chain(titles.split_whitespace().map(String::from)),
    )?;
    for (key, sum) in &report.rows {
        let fields = json!(sum);
        let field = |title| match title {
            "cost" => fields["cost"]["amount"].clone(),
            "currency" => fields["cost"]["currency"].clone(),
            "originalCost" => json!(sum.original.cost)["amount"].clone(),
            "originalCurrency" => json!(sum.original.cost)["currency"].clone(),
            "costSource" => fields["cost"]["source"].clone(),
            "otherCosts" => sum
                .spend
                .other_costs
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(" + ")
                .into(),
            _ => fields[title].clone(),
        };
        let figures = titles.split_whitespace().map(field).map(|value| match value {
            Value::Null => String::new(),
            Value::String(text) => text,
            other => other.to_string(),
        });
        writer.write_record(key[..report.by.len()].iter().cloned().chain(figures).map(inert))?;
    }
    notes(report).iter().for_each(|note| eprintln!("note: {note}"));
    Ok(out.write_all(&writer.into_inner()?)?)
}

/// Providers and callers choose some of the names, and a spreadsheet would run one that looks like a formula.
pub fn inert(cell: String) -> String {
    let cell = printable(&cell);
    if cell.trim_start().starts_with(['=', '+', '-', '@']) || cell.starts_with('\t') {
        format!("'{cell}")
    } else {
        cell
    }
}

#[cfg(test)]
mod tests {
    use super::{super::report::Fact, *};

    #[test]
    fn what_is_unknown_is_shown_and_no_name_is_a_formula() {
        let day = jiff::civil::date(2027, 1, 2);
        let cost = |currency| json!({"amount": "1.5", "currency": currency, "source": "provider"});
        let spends = [
            ("=1+1", json!({"totalTokens": 10, "cost": cost("USD")})),
            ("=1+1", json!({"totalTokens": 20, "cost": cost("EUR")})),
            ("a,\"b\"\u{1b}", json!({"totalTokens": 40, "unreportedCalls": 2})),
        ];
        let print = |is_csv| {
            let mut report = Report::new(vec![By::Model], day, day, is_csv);
            let mut out = Vec::new();
            for (model, spend) in &spends {
                let spend = &serde_json::from_value(spend.clone()).unwrap();
                let labels = &Default::default();
                report.add(Fact {
                    spender: crate::api::Spender {
                        namespace: "",
                        namespace_labels: labels,
                        labels,
                    },
                    agent: "",
                    sku: Default::default(),
                    day,
                    model,
                    caller: "",
                    original: spend,
                    correction: None,
                    is_stale: model.starts_with('a'),
                });
            }
            if is_csv {
                csv(&mut out, &report).unwrap()
            } else {
                table(&mut out, &report).unwrap()
            }
            String::from_utf8(out).unwrap()
        };
        let lines = [
            "'=1+1,0,0,0,0,0,20,0,1.5,EUR,provider,0,false,,1.5,EUR",
            "'=1+1,0,0,0,0,0,10,0,1.5,USD,provider,0,false,,1.5,USD",
            "\"a,\"\"b\"\"\u{fffd}\",0,0,0,0,0,40,2,,,,40,true,,,",
        ];
        assert!(print(true).lines().skip(1).eq(lines), "{}", print(true));
        for said in [
            "unknown",
            "(stale)",
            "~1.5 EUR + ~1.5 USD",
            "2 calls ended without",
            "40 tokens had no price",
        ] {
            assert!(print(false).contains(said), "{}", print(false));
        }
    }
}
