//! Which PriceCorrection covers a row, and what each has changed.

use jiff::Timestamp;

use super::repricings::Repriced;
use crate::{
    accounting::{Sku, Spend},
    api::{
        Correction, PriceCorrection, PriceCorrectionStatus, ReadyReason, SHARED_PREFIX, UsageRecordSpec,
        UsageRow, month_of,
    },
    controller::conditions::{Conditions, Health},
};

pub(super) fn may_cover(correction: &PriceCorrection, namespace: &str, month: &str) -> bool {
    let spec = &correction.spec;
    spec.namespace.as_deref().is_none_or(|only| only == namespace)
        && (month_of(spec.from.0).as_str()..=month_of(spec.to.0).as_str()).contains(&month)
}

/// Gives each row the correction that covers it now, or none. One for the namespace goes before one for all,
/// then one for the shared model, and then the newer before the older.
pub(super) fn apply(record: &mut UsageRecordSpec, namespace: &str, corrections: &[PriceCorrection]) {
    let is_for_shared = |correction: &PriceCorrection| correction.spec.model.starts_with(SHARED_PREFIX);
    let correct = |row: &UsageRow, sku: Sku| {
        let covering = corrections.iter().filter(|correction| {
            let spec = &correction.spec;
            may_cover(correction, namespace, &record.month)
                && (spec.from.0..=spec.to.0).contains(&row.day)
                && ([&*row.model, sku.model].contains(&&*spec.model)
                    || (is_for_shared(correction) && *spec.model == *sku.model_config))
        });
        let PriceCorrection { metadata, spec, .. } = covering.max_by_key(|it| {
            (
                it.spec.namespace.is_some(),
                is_for_shared(it),
                &it.metadata.creation_timestamp,
                &it.metadata.name,
            )
        })?;
        // Pricing no tokens would show an unknown cost as zero.
        (row.spend.tokens.total_tokens > 0).then(|| Correction {
            name: metadata.name.clone().unwrap_or_default(),
            cost: spec.pricing.reprice(&row.spend, sku),
        })
    };
    let found: Vec<_> = record
        .attributed_rows()
        .map(|(row, attribution)| correct(row, Sku::of(attribution)))
        .collect();
    for (row, correction) in record.rows.iter_mut().zip(found) {
        row.correction = correction;
    }
    record.tally();
}

/// `rows` are those that it covers.
pub(super) fn status(
    correction: &PriceCorrection,
    rows: &[Repriced],
    now: Timestamp,
) -> PriceCorrectionStatus {
    let mut original = Spend::default();
    let mut corrected = Spend::default();
    for repriced in rows {
        original.add(&repriced.row.original());
        corrected.add(&repriced.row.billed());
    }
    let health = match original.tokens.total_tokens {
        0 => Health::ready(
            ReadyReason::SelectsNothing,
            "no spend of that model is on record for those days, or another PriceCorrection covers it",
        ),
        tokens => Health::ready(ReadyReason::Applied, format!("{tokens} tokens are priced again")),
    };
    let generation = correction.metadata.generation;
    let previous = correction
        .status
        .as_ref()
        .map_or(&[][..], |status| &status.conditions);
    PriceCorrectionStatus {
        observed_generation: generation,
        conditions: Conditions::new(&health, previous, generation, now).into_list(),
        original: original
            .cost_text()
            .or((!rows.is_empty()).then(|| "unknown".into())),
        corrected: corrected.cost_text(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn correction(name: &str, price: u64, mut spec: Value) -> PriceCorrection {
        spec["pricing"] = json!({"inputPerMillion": price, "outputPerMillion": price});
        spec["reason"] = "Wrong.".into();
        PriceCorrection::new(name, from_value(spec).unwrap())
    }

    #[test]
    fn a_row_takes_the_narrowest_correction_of_its_day_and_model_and_loses_it_again() {
        let cost = json!({"amount": "1", "currency": "USD", "source": "pricing_table"});
        let spend = json!({"inputTokens": 1_000_000, "totalTokens": 1_000_000, "cost": cost});
        let row = |day: &str, model: &str, attribution: u64| json!({"day": day, "model": model, "attribution": attribution, "store": "s", "revision": 1, "spend": spend});
        let rows = [
            row("2027-01-02", "m", 0),
            row("2027-01-03", "m-0101", 1),
            row("2027-01-03", "other", 0),
            row("2027-01-04", "m", 0),
        ];
        let attributions = json!([{}, {"labels": {"sku.cardinal.dev/model": "m"}}]);
        let mut record: UsageRecordSpec = from_value(json!({"agent": "a", "month": "2027-01", "total": {}, "attributions": attributions, "rows": rows})).unwrap();
        let corrections = [
            correction(
                "a-narrow",
                100,
                json!({"model": "m", "namespace": "sre", "from": "2027-01-04", "to": "2027-01-04"}),
            ),
            correction(
                "b-wide",
                10,
                json!({"model": "m", "from": "2027-01-03T00:00:00Z", "to": "2027-02-01"}),
            ),
        ];
        let mut total = |namespace, corrections| {
            apply(&mut record, namespace, corrections);
            record.total.cost_text().unwrap()
        };
        assert_eq!(
            [
                total("sre", &corrections),
                total("web", &corrections),
                total("sre", &[])
            ],
            ["112 USD", "22 USD", "4 USD"]
        );
    }
}
