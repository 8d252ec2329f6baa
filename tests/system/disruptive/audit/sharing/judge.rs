//! Compares each spender's records with the provider's bill.

use std::{collections::BTreeMap, fmt};

use super::{
    super::model::{Bill, OUTPUT_TOKENS_MAX},
    teams::Team,
};
use crate::support::cluster::Namespace;

/// Input and output.
type Tokens = [u64; 2];

#[derive(Clone, Debug, Default)]
struct Account {
    calls: u64,
    billed: Tokens,
    /// Of the calls whose usage the provider sent, and how many it broke off before that.
    sent: Tokens,
    broken_calls: u64,
    /// Of the calls whose caller had the whole reply.
    seen: Tokens,
    recorded: Tokens,
    unreported_calls: u64,
}

/// By `NAMESPACE/NAME`.
#[derive(Default)]
pub struct Books(BTreeMap<String, Account>);

fn add(sum: &mut Tokens, [input, output]: Tokens) {
    *sum = [sum[0] + input, sum[1] + output];
}

impl Books {
    pub async fn gather(system: &Namespace, bill: &Bill, teams: &[Team]) -> Self {
        let (mut books, records) = (Self::default(), system.get("clusterusagerecords").await);
        let (calls, spenders) = (bill.calls(), bill.spenders());
        for (task, call) in calls
            .iter()
            .flat_map(|(task, calls)| calls.iter().map(move |call| (task, call)))
        {
            let (account, tokens) = (
                books.0.entry(spenders[task].clone()).or_default(),
                [call.input, call.output],
            );
            account.calls += 1;
            add(&mut account.billed, tokens);
            account.broken_calls += u64::from(call.was_broken);
            if !call.was_broken {
                add(&mut account.sent, tokens);
            }
            if teams.iter().any(|team| team.has_seen_whole(task)) {
                add(&mut account.seen, tokens);
            }
        }
        for spec in records["items"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|record| &record["spec"])
        {
            let spender = format!(
                "{}/{}",
                spec["namespace"].as_str().unwrap(),
                spec["agent"].as_str().unwrap()
            );
            let (account, count) = (books.0.entry(spender).or_default(), |name| {
                spec["total"][name].as_u64().unwrap_or(0)
            });
            add(
                &mut account.recorded,
                [count("inputTokens"), count("outputTokens")],
            );
            account.unreported_calls += count("unreportedCalls");
        }
        books
    }

    pub fn is_exact(&self) -> bool {
        self.0
            .values()
            .all(|it| it.recorded == it.billed && it.unreported_calls == 0)
    }

    pub fn billed_to(&self, namespace: &str) -> u64 {
        let accounts = self
            .0
            .iter()
            .filter(|(spender, _)| spender.starts_with(&format!("{namespace}/")));
        accounts.flat_map(|(_, account)| account.billed).sum()
    }

    pub fn findings(&self) -> Vec<String> {
        let mut findings = Vec::new();
        for (spender, account) in &self.0 {
            let exceeds = |a: Tokens, b: Tokens| a[0] > b[0] || a[1] > b[1];
            let fewest_missing = account.sent[1]
                .saturating_sub(account.recorded[1])
                .div_ceil(OUTPUT_TOKENS_MAX);
            for (is_wrong, what) in [
                (
                    exceeds(account.recorded, account.sent),
                    "has a call on record twice",
                ),
                (
                    exceeds(account.seen, account.recorded),
                    "had a whole reply that is not on record",
                ),
                (
                    fewest_missing + account.broken_calls > account.unreported_calls,
                    "has calls that are neither on record nor marked",
                ),
            ] {
                findings.extend(is_wrong.then(|| format!("{spender} {what}: {account:?}")));
            }
        }
        findings
    }
}

impl fmt::Display for Books {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sum = |part: fn(&Account) -> u64| self.0.values().map(part).sum::<u64>();
        let (calls, broken, unreported) = (
            sum(|it| it.calls),
            sum(|it| it.broken_calls),
            sum(|it| it.unreported_calls),
        );
        writeln!(
            out,
            "{calls} calls were billed, the provider broke off {broken}, and {unreported} are unreported"
        )?;
        let (billed, recorded) = (
            sum(|it| it.billed.iter().sum()),
            sum(|it| it.recorded.iter().sum()),
        );
        write!(
            out,
            "{billed} tokens were billed, and the records have {recorded}"
        )
    }
}

#[test]
fn a_call_that_is_doubled_lost_or_unmarked_is_found() {
    let fair = Account {
        calls: 3,
        billed: [600, 9],
        sent: [600, 9],
        seen: [200, 3],
        recorded: [400, 6],
        unreported_calls: 1,
        ..Account::default()
    };
    let found = |account| Books([(String::new(), account)].into()).findings().concat();
    assert_eq!(found(fair.clone()), "");
    assert!(
        found(Account {
            recorded: [800, 12],
            ..fair.clone()
        })
        .contains("twice")
    );
    assert!(
        found(Account {
            recorded: [0, 0],
            ..fair.clone()
        })
        .contains("whole reply")
    );
    assert!(
        found(Account {
            unreported_calls: 0,
            ..fair
        })
        .contains("nor marked")
    );
}
