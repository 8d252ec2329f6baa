use jiff::{Timestamp, civil::Date, tz::Offset};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Call, ModelSpend, Spend, Usage, tokens::add_count};

const RECENT_TASKS_MAX: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Completed,
    Failed,
    Canceled,
    Rejected,
}

/// How many tasks ended in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TaskCounts {
    /// Tasks that gave a whole answer.
    pub completed: u64,
    /// Tasks that failed, including those whose answer was cut.
    pub failed: u64,
    /// Tasks stopped by their caller or by `suspend`.
    pub canceled: u64,
    /// Tasks refused before anything was spent.
    pub rejected: u64,
}

impl TaskCounts {
    pub fn total(&self) -> u64 {
        let mut total = 0;
        for count in [self.completed, self.failed, self.canceled, self.rejected] {
            add_count(&mut total, count);
        }
        total
    }

    fn add(&mut self, other: &Self) {
        add_count(&mut self.completed, other.completed);
        add_count(&mut self.failed, other.failed);
        add_count(&mut self.canceled, other.canceled);
        add_count(&mut self.rejected, other.rejected);
    }

    fn of(&mut self, outcome: Outcome) -> &mut u64 {
        match outcome {
            Outcome::Completed => &mut self.completed,
            Outcome::Failed => &mut self.failed,
            Outcome::Canceled => &mut self.canceled,
            Outcome::Rejected => &mut self.rejected,
        }
    }
}

/// A task that has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RecentTask {
    /// The A2A task id.
    pub id: String,
    /// How the task ended.
    pub state: Outcome,
    /// The tokens that the provider reported for the task.
    pub total_tokens: u64,
    /// The task's calls that ended without their final usage, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unreported_calls: Option<u64>,
    /// Why it gave no whole answer, as its `cardinal.dev/reason` says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The HTTP status with which the provider refused its last call, if it did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider_status: Option<u16>,
    /// When the task ended.
    #[schemars(with = "String")]
    pub ended_at: Timestamp,
}

/// What was spent in a UTC day or month.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PeriodSpend {
    /// The period's first day, in UTC.
    #[schemars(with = "String")]
    pub date: Date,
    #[serde(flatten)]
    pub spend: Spend,
}

/// The tasks that are working, and what they have spent so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Running {
    /// How many tasks are working.
    pub tasks: u64,
    #[serde(flatten)]
    pub spend: Spend,
}

/// Everything that an agent's calls have spent, and how its tasks have ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    #[serde(flatten)]
    pub usage: Usage,
    /// Spend by calls that began in the current UTC day. Absent while there are none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub today: Option<PeriodSpend>,
    /// Spend by calls that began in the current UTC month. Absent while there are none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub this_month: Option<PeriodSpend>,
    /// How many tasks ended in each state.
    #[serde(default)]
    pub tasks: TaskCounts,
    /// The tasks that are working, and what their ended calls have spent, which is a part of the totals. Absent while
    /// there are none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub running: Option<Running>,
    /// The last ten tasks that ended, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recent_tasks: Vec<RecentTask>,
}

/// The same calls, at the prices of the time and at corrected ones.
pub struct CorrectedSpend<'a> {
    pub day: Date,
    pub model: &'a str,
    pub original: Spend,
    pub billed: Spend,
}

pub fn utc_day(time: Timestamp) -> Date {
    Offset::UTC.to_datetime(time).date()
}

impl Totals {
    /// Adds a call, in the periods in which it was opened.
    pub fn record_call(&mut self, call: &Call) {
        let day = utc_day(call.opened_at);
        self.usage.record(&call.spent);
        add_to_period(&mut self.today, day, &call.spent.spend);
        add_to_period(&mut self.this_month, day.first_of_month(), &call.spent.spend);
    }

    pub fn record_task(&mut self, task: RecentTask) {
        add_count(self.tasks.of(task.state), 1);
        self.recent_tasks.insert(0, task);
        self.recent_tasks.truncate(RECENT_TASKS_MAX);
    }

    /// Adds a call that ended after its task to that task's entry, which counted it as unreported.
    pub fn amend_task(&mut self, id: &str, late: &Spend) {
        if let Some(task) = self.recent_tasks.iter_mut().find(|task| task.id == id) {
            add_count(&mut task.total_tokens, late.tokens.total_tokens);
            let others = task.unreported_calls.unwrap_or(0).saturating_sub(1);
            task.unreported_calls = Some(others + late.unreported_calls).filter(|calls| *calls > 0);
        }
    }

    /// Adds the totals of another store.
    pub fn add(&mut self, other: &Self) {
        self.usage.add(&other.usage);
        self.tasks.add(&other.tasks);
        for (sum, period) in [
            (&mut self.today, &other.today),
            (&mut self.this_month, &other.this_month),
        ] {
            if let Some(period) = period {
                add_to_period(sum, period.date, &period.spend);
            }
        }
        self.add_recent(&other.recent_tasks);
    }

    /// Keeps the newest of both lists, each task once.
    pub fn add_recent(&mut self, tasks: &[RecentTask]) {
        for task in tasks {
            match self.recent_tasks.iter_mut().find(|known| known.id == task.id) {
                Some(known) if known.total_tokens < task.total_tokens => *known = task.clone(),
                Some(_) => {}
                None => self.recent_tasks.push(task.clone()),
            }
        }
        self.recent_tasks
            .sort_by(|a, b| (b.ended_at, &b.id).cmp(&(a.ended_at, &a.id)));
        self.recent_tasks.truncate(RECENT_TASKS_MAX);
    }

    /// Puts other costs in the place of those of some calls, which are in the totals already.
    pub fn correct(&mut self, rows: &[CorrectedSpend]) {
        let correct = |sum: &mut Spend, is_in_it: &dyn Fn(&CorrectedSpend) -> bool| {
            let mut rest = sum.clone();
            let mut corrected = Spend::default();
            for row in rows.iter().filter(|row| is_in_it(row)) {
                rest = rest.beyond(&row.original);
                corrected.add(&row.billed);
            }
            if rest.progress() > (0, 0) {
                corrected.add(&rest);
            }
            sum.cost = corrected.cost;
            sum.other_costs = corrected.other_costs;
        };
        correct(&mut self.usage.spend, &|_| true);
        for ModelSpend { model, spend } in &mut self.usage.models {
            correct(spend, &|row| row.model == model);
        }
        if let Some(PeriodSpend { date, spend }) = &mut self.today {
            correct(spend, &|row| row.day == *date);
        }
        if let Some(PeriodSpend { date, spend }) = &mut self.this_month {
            correct(spend, &|row| row.day.first_of_month() == *date);
        }
    }

    /// Drops the periods that are over.
    pub fn as_of(mut self, now: Timestamp) -> Self {
        let day = utc_day(now);
        self.today.take_if(|period| period.date < day);
        self.this_month
            .take_if(|period| period.date < day.first_of_month());
        self
    }

    /// Whether these totals can be a later reading of the store that gave `earlier`.
    pub fn follows(&self, earlier: &Self) -> bool {
        let progress = |totals: &Self| {
            (
                totals.usage.spend.tokens.total_tokens,
                totals.tasks.total(),
                totals.usage.spend.unreported_calls,
            )
        };
        progress(self) >= progress(earlier)
    }
}

fn add_to_period(latest: &mut Option<PeriodSpend>, date: Date, spend: &Spend) {
    match latest {
        Some(period) if period.date == date => period.spend.add(spend),
        Some(period) if period.date > date => {}
        _ => {
            *latest = Some(PeriodSpend {
                date,
                spend: spend.clone(),
            })
        }
    }
}
