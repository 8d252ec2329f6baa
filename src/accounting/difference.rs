//! What one reading of a store has that another lacks.

use super::{ModelSpend, PeriodCharge, PeriodCharges, PeriodSpend, Spend, TaskCounts, Tokens, Totals};

impl Totals {
    pub fn beyond(&self, other: &Self) -> Self {
        let period = |ours: &Option<PeriodSpend>, theirs: &Option<PeriodSpend>| {
            let ours = ours.as_ref()?;
            let theirs = theirs.as_ref();
            Some(match theirs.filter(|theirs| theirs.date == ours.date) {
                Some(theirs) => PeriodSpend {
                    date: ours.date,
                    spend: ours.spend.beyond(&theirs.spend),
                },
                None => ours.clone(),
            })
        };
        let count = |of: fn(&TaskCounts) -> u64| of(&self.tasks).saturating_sub(of(&other.tasks));
        let mut rest = Self {
            today: period(&self.today, &other.today),
            this_month: period(&self.this_month, &other.this_month),
            tasks: TaskCounts {
                completed: count(|tasks| tasks.completed),
                failed: count(|tasks| tasks.failed),
                canceled: count(|tasks| tasks.canceled),
                rejected: count(|tasks| tasks.rejected),
            },
            ..Self::default()
        };
        for ModelSpend { model, spend } in &self.usage.models {
            let theirs = other.usage.models.iter().find(|row| row.model == *model);
            let spend = theirs.map_or_else(|| spend.clone(), |theirs| spend.beyond(&theirs.spend));
            rest.usage.record(&ModelSpend {
                model: model.clone(),
                spend,
            });
        }
        rest
    }
}

impl Spend {
    pub fn beyond(&self, other: &Self) -> Self {
        let count = |of: fn(&Tokens) -> u64| of(&self.tokens).saturating_sub(of(&other.tokens));
        let mut rest = self.clone();
        rest.tokens = Tokens {
            input_tokens: count(|tokens| tokens.input_tokens),
            output_tokens: count(|tokens| tokens.output_tokens),
            reasoning_tokens: count(|tokens| tokens.reasoning_tokens),
            cached_input_tokens: count(|tokens| tokens.cached_input_tokens),
            cache_write_tokens: count(|tokens| tokens.cache_write_tokens),
            total_tokens: count(|tokens| tokens.total_tokens),
        };
        rest.unreported_calls = self.unreported_calls.saturating_sub(other.unreported_calls);
        rest.long_cache_write_tokens = self
            .long_cache_write_tokens
            .saturating_sub(other.long_cache_write_tokens);
        rest.surcharge = self.surcharge.minus(other.surcharge);
        for cost in rest.cost.iter_mut().chain(&mut rest.other_costs) {
            cost.amount = cost.amount.minus(other.cost_in(&cost.currency));
        }
        rest
    }
}

impl PeriodCharges {
    /// Whether `other` has less of the same period, or none of it.
    pub fn exceeds(&self, other: &Self) -> bool {
        let Self { day, month } = self.beyond(other);
        let has_more = |ours: Option<PeriodCharge>, theirs: Option<PeriodCharge>| {
            ours.is_some_and(|ours| ours.spent.tokens > 0 && theirs.is_none_or(|it| it.date <= ours.date))
        };
        has_more(day, other.day) || has_more(month, other.month)
    }

    /// What `other` holds for running calls counts as spent.
    pub fn beyond(&self, other: &Self) -> Self {
        let period_charge = |ours: Option<PeriodCharge>, theirs: Option<PeriodCharge>| {
            let ours = ours?;
            let theirs = theirs.filter(|theirs| theirs.date == ours.date);
            let known = theirs
                .map(|theirs| theirs.spent.plus(theirs.held))
                .unwrap_or_default();
            Some(PeriodCharge {
                spent: ours.spent.minus(known),
                ..ours
            })
        };
        Self {
            day: period_charge(self.day, other.day),
            month: period_charge(self.month, other.month),
        }
    }
}
