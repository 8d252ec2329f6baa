//! What a Budget counts beside its stores' accounts, by the usage records.

use jiff::civil::Date;

use crate::{
    accounting::{Amount, Charge, Currency, PeriodCharge, PeriodCharges, Spend},
    api::{AnyBudget, BudgetStatus, ClusterUsageRecordSpec},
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

/// Enters what a correction changes of a row that the Budget counts.
pub(super) fn correct(status: &mut BudgetStatus, budget: &dyn AnyBudget, repriced: &Repriced, today: Date) {
    let row = &repriced.row;
    if !repriced.attribution.is_charged_to(budget.id()) && !budget.selects(repriced.spender()) {
        return;
    }
    // The platform's word replaces the chart's price, but no estimate. Amounts are never converted.
    let Some(correction) = row
        .correction
        .as_ref()
        .filter(|it| it.cost.currency == budget.limits().currency)
    else {
        return;
    };
    let estimates = if row.spend.unreported_calls > 0 {
        row.spend.surcharge.cost
    } else {
        Amount::default()
    };
    let before = charge(budget, &row.spend).cost;
    let after = correction.cost.amount.plus(estimates);
    let difference = |cost| on_day(budget, Charge { tokens: 0, cost }, row.day, today);
    status.debited.add(&difference(after.minus(before)));
    status.credited.add(&difference(before.minus(after)));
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
