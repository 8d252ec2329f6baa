//! Divides recorded spend among callers. Only an agent's present store knows them, so the records give the
//! total, and what the store does not account for goes under one name.

use std::collections::BTreeMap;

use jiff::civil::Date;

use crate::{
    accounting::{CostSource, Spend},
    api::Correction,
    bundle::CallerSpend,
};

const UNKNOWN: &str = "(unknown)";

/// A namespace, an agent, a day and a model.
type Key = (String, String, Date, String);

/// What each caller spent that no row of a record has taken yet.
#[derive(Default)]
pub struct Callers(BTreeMap<Key, Vec<(String, Spend)>>);

impl Callers {
    pub fn add(
        &mut self,
        namespace: &str,
        agent: &str,
        CallerSpend {
            day,
            model,
            caller,
            spend,
        }: CallerSpend,
    ) {
        self.0
            .entry((namespace.into(), agent.into(), day, model))
            .or_default()
            .push((caller, spend));
    }

    /// The parts sum to `recorded`, even if the store is ahead of the records.
    pub fn divide(
        &mut self,
        namespace: &str,
        agent: &str,
        day: Date,
        model: &str,
        recorded: &Spend,
    ) -> Vec<(String, Spend)> {
        let mut parts = Vec::new();
        let mut rest = recorded.clone();
        for (caller, spend) in self
            .0
            .get_mut(&(namespace.into(), agent.into(), day, model.into()))
            .into_iter()
            .flatten()
        {
            let beyond = rest.beyond(spend);
            let part = rest.beyond(&beyond);
            *spend = spend.beyond(&part);
            rest = beyond;
            parts.push((caller.clone(), part));
        }
        parts.push((UNKNOWN.into(), rest));
        parts.retain(|(_, part)| {
            part.tokens.total_tokens > 0
                || part.unreported_calls > 0
                || part.costs().any(|cost| cost.amount != Default::default())
        });
        parts
    }
}

/// Shares a row's corrected cost among its parts, by their tokens. Stores do not say more of a caller's calls.
pub fn apportion(correction: &Correction, parts: &[(String, Spend)]) -> Vec<Correction> {
    let mut tokens_left: u64 = parts.iter().map(|(_, part)| part.tokens.total_tokens).sum();
    let mut amount_left = correction.cost.amount;
    let share = |(_, part): &(String, Spend)| {
        let tokens = part.tokens.total_tokens;
        let mut share = correction.clone();
        share.cost.amount = if tokens == tokens_left {
            amount_left
        } else {
            amount_left.fraction(tokens, tokens_left)
        };
        if parts.len() > 1 {
            share.cost.source = CostSource::Estimate;
        }
        tokens_left -= tokens;
        amount_left = amount_left.minus(share.cost.amount);
        share
    };
    parts.iter().map(share).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::accounting::Tokens;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_parts_sum_to_the_records_and_no_caller_gets_more_than_it_spent(
            known in prop::collection::vec(0..100u64, 0..5),
            recorded in prop::collection::vec(0..200u64, 0..4),
        ) {
            let spend = |total_tokens| Spend { tokens: Tokens { total_tokens, ..Tokens::default() }, ..Spend::default() };
            let mut callers = Callers::default();
            let mut sums = BTreeMap::<String, u64>::new();
            let day = Date::ZERO;
            for (caller, tokens) in known.iter().enumerate() {
                callers.add("n", "a", CallerSpend { day, model: "m".into(), caller: caller.to_string(), spend: spend(*tokens) });
            }
            for (caller, part) in recorded.iter().flat_map(|row| callers.divide("n", "a", day, "m", &spend(*row))) {
                *sums.entry(caller).or_default() += part.tokens.total_tokens;
            }
            let total = recorded.iter().sum::<u64>();
            prop_assert_eq!(sums.values().sum::<u64>(), total);
            prop_assert_eq!(sums.remove(UNKNOWN).unwrap_or(0), total.saturating_sub(known.iter().sum()));
            prop_assert!(sums.iter().all(|(caller, tokens)| *tokens <= known[caller.parse::<usize>().unwrap()]));
        }
    }
}
