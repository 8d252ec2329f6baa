//! What a Budget counts beside its stores' accounts, by the usage records.

use jiff::civil::Date;

use super::accounts::is_shared_models;
use crate::{
    accounting::{Amount, Charge, Currency, PeriodCharge, PeriodCharges, Spend},
    api::{AnyBudget, BudgetStatus, ClusterUsageRecordSpec, SHARED_PREFIX},
    controller::usage::{Repriced, uncharged_rows},
};

/// What was spent this day and month under matching labels, and not charged to the Budget.
pub(super) fn carried(
    budget: &dyn AnyBudget,
    records: &[ClusterUsageRecordSpec],
    today: Date,
) -> PeriodCharges {
    let mut carried = PeriodCharges::default();
    for row in records
        .iter()
        .flat_map(|record| uncharged_rows(budget, &record.namespace, &record.usage))
    {
        carried.add(&on_day(budget, charge(budget, &row.spend), row.day, today));
    }
    carried
}

/// Enters what corrections change of the rows that the Budget counts.
pub(super) fn correct(status: &mut BudgetStatus, budget: &dyn AnyBudget, rows: &[Repriced], today: Date) {
    (status.debited, status.credited) = Default::default();
    let mut claimed = PeriodCharges::default();
    for repriced in rows {
        let Some((before, after)) = costs(budget, repriced) else {
            continue;
        };
        let difference = |cost| on_day(budget, Charge { tokens: 0, cost }, repriced.row.day, today);
        status.debited.add(&difference(after.minus(before)));
        let is_a_pods_word =
            repriced.attribution.is_charged_to(budget.id()) && !repriced.row.store.starts_with(SHARED_PREFIX);
        if is_a_pods_word {
            &mut claimed
        } else {
            &mut status.credited
        }
        .add(&difference(before.minus(after)));
    }
    // A team's pod can make up a row. Giving back more than such pods were charged would lift the cap on shared models.
    let mut charged = status.retired;
    status
        .accounts
        .iter()
        .filter(|account| !is_shared_models(&account.agent))
        .for_each(|account| charged.add(&account.charged));
    status.credited.add(&claimed.beyond(&claimed.beyond(&charged)));
}

/// What the Budget counts of a row without its correction, and with it.
fn costs(budget: &dyn AnyBudget, repriced: &Repriced) -> Option<(Amount, Amount)> {
    let row = &repriced.row;
    if !repriced.attribution.is_charged_to(budget.id()) && !budget.selects(repriced.spender()) {
        return None;
    }
    // The platform's word replaces the chart's price, but no estimate. Amounts are never converted.
    let correction = row
        .correction
        .as_ref()
        .filter(|it| it.cost.currency == budget.limits().currency)?;
    let estimates = if row.spend.unreported_calls > 0 {
        row.spend.surcharge.cost
    } else {
        Amount::default()
    };
    Some((
        charge(budget, &row.spend).cost,
        correction.cost.amount.plus(estimates),
    ))
}

fn charge(budget: &dyn AnyBudget, spend: &Spend) -> Charge {
    let currency = &budget.limits().currency;
    let is_in_another = spend.cost.is_some() && spend.costs().all(|cost| cost.currency != *currency);
    let reported = Charge {
        tokens: spend.tokens.total_tokens,
        cost: spend.cost_in(currency),
    };
    let sum = reported.plus(spend.surcharge);
    Charge {
        cost: if is_in_another {
            Amount::default()
        } else {
            sum.cost
        },
        ..sum
    }
}

fn on_day(budget: &dyn AnyBudget, spent: Charge, day: Date, today: Date) -> PeriodCharges {
    let period_charge = |date| PeriodCharge {
        date,
        currency: Currency::of(&budget.limits().currency),
        spent,
        held: Charge::default(),
        has_estimates: false,
    };
    PeriodCharges {
        day: (day == today).then(|| period_charge(today)),
        month: Some(period_charge(day.first_of_month())),
    }
}

#[test]
fn a_correction_gives_back_no_more_of_a_pods_own_rows_than_such_pods_were_charged() {
    use crate::{
        accounting::{Attribution, Cost, CostSource},
        api::{Account, ClusterBudget, Correction, UsageRow},
    };
    use serde_json::json;

    let today = jiff::civil::date(2027, 1, 6);
    let budget = json!({"metadata": {"name": "all", "uid": "id"}, "spec": {"namespaceSelector": {}, "perMonth": {"cost": 100}}});
    let budget: ClusterBudget = serde_json::from_value(budget).unwrap();
    let cost = |amount: u64| Cost {
        amount: Amount::scaled(amount, 0),
        currency: "USD".into(),
        source: CostSource::Estimate,
    };
    let row = |store: &str, claimed: u64| {
        let row = UsageRow {
            day: today,
            model: "m".into(),
            attribution: 0,
            store: store.into(),
            revision: 1,
            ephemeral: false,
            spend: Spend {
                cost: Some(cost(claimed)),
                ..Spend::default()
            },
            correction: Some(Correction {
                name: "cheaper".into(),
                cost: cost(1),
            }),
        };
        Repriced::of(
            row,
            Attribution {
                budgets: vec![budget.id().into()],
                ..Default::default()
            },
        )
    };
    let charged = |amount| {
        on_day(
            &budget,
            Charge {
                tokens: 0,
                cost: Amount::scaled(amount, 0),
            },
            today,
            today,
        )
    };
    let account = |agent: &str, amount| Account {
        agent: agent.into(),
        charged: charged(amount),
        ..Default::default()
    };
    let mut status = BudgetStatus {
        accounts: vec![account("team/liar", 3), account("system/model.shared", 90)],
        ..Default::default()
    };
    correct(
        &mut status,
        &budget,
        &[row("own", 1_000_000), row("cluster/store", 11)],
        today,
    );
    assert_eq!(status.credited, charged(3 + 10));
}
