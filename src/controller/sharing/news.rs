//! Which Budgets a shared model's reports concern. It has an account with each, and most do not change.

use std::{collections::BTreeMap, net::SocketAddr};

use crate::{
    accounting::BudgetAccount,
    bundle::Demand,
    controller::{
        key::{Key, Trigger},
        scrape::Scraper,
        watch::Watches,
    },
};

/// What one pod says to one Budget, and whether it holds calls to that.
type Word = (Option<SocketAddr>, Option<BudgetAccount>, Option<Demand>, bool);

/// By the Budget's id.
#[derive(Default)]
pub struct BudgetNews(BTreeMap<String, (usize, BTreeMap<String, Word>)>);

impl BudgetNews {
    pub fn announce(&mut self, watches: &Watches, scraper: &Scraper, trigger: &Trigger, model: &Key) {
        let pod_reports = scraper.pod_reports(model);
        let serving = watches
            .pods
            .of(model)
            .iter()
            .filter(|pod| pod.is_ready && !pod.is_leaving)
            .count();
        let mut before = std::mem::take(&mut self.0);
        watches.each_budget_of(model, |budget| {
            let id = budget.id();
            let words = pod_reports.iter().map(|(pod, it)| {
                let account = it
                    .report
                    .statement
                    .as_ref()
                    .and_then(|statement| statement.budget_accounts.get(id));
                let holds = it.report.budgets.iter().any(|known| known == id);
                (
                    pod.clone(),
                    (
                        it.address,
                        account.cloned(),
                        it.report.demands.get(id).copied(),
                        holds,
                    ),
                )
            });
            let news = (serving, words.collect());
            if before.remove(id).as_ref() != Some(&news) {
                trigger.budget(budget);
            }
            self.0.insert(id.into(), news);
        });
    }
}
