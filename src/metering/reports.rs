//! The stream of reports that the controller reads.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{Stream, stream};
use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{changes::Phase, ledger::Ledger};
use crate::{
    accounting::Charge,
    bundle::{Discovery, Problem, Report},
    store::{self, StoreError},
};

/// Under load, reports are spaced by this much. On a quiet agent one goes out at once.
const INTERVAL: Duration = Duration::from_millis(250);
/// The same while calls wait for a Budget. The controller reads a little faster.
const URGENT_INTERVAL: Duration = Duration::from_millis(60);

/// The last revision that a reader has of each store's daily rows.
pub type ReportCursor = BTreeMap<String, u64>;

/// What a report says beside the books. `Report` describes the fields.
pub struct Serving {
    pub bundle: String,
    pub problem: Option<Problem>,
    pub smallest_call: Charge,
    pub budgets: Vec<String>,
    pub awaits_clearance: bool,
    pub directory: Option<String>,
    pub discovery: Discovery,
    pub has_unattributed_calls: bool,
}

/// The report now, on each change, and a last time when the process has stopped. With no cursor, they have no daily rows.
pub fn reports(
    ledger: Arc<Ledger>,
    cursor: Option<ReportCursor>,
    serving: impl Fn() -> Serving + Send + Sync + 'static,
) -> impl Stream<Item = Report> {
    let reporter = Reporter {
        changes: ledger.changes().subscribe(),
        _open: ledger.track_report_stream(),
        ledger,
        cursor,
        serving: Box::new(serving),
        next: Next::AtOnce,
        revision: None,
        discovery: None,
    };
    stream::unfold(reporter, async |mut reporter| {
        Some((reporter.next_report().await?, reporter))
    })
}

/// When the next report goes out.
#[derive(Clone, Copy)]
enum Next {
    AtOnce,
    /// The last one left rows out.
    Soon,
    /// The last one lacked what replicas had yet to post.
    AfterInterval,
    OnChange,
    Never,
}

struct Reporter {
    ledger: Arc<Ledger>,
    changes: watch::Receiver<Phase>,
    cursor: Option<ReportCursor>,
    serving: Box<dyn Fn() -> Serving + Send + Sync>,
    next: Next,
    /// That of the last report.
    revision: Option<u64>,
    /// As the stream last had it.
    discovery: Option<Arc<Discovery>>,
    _open: TaskTrackerToken,
}

impl Reporter {
    async fn next_report(&mut self) -> Option<Report> {
        match self.next {
            Next::AtOnce => {}
            Next::Soon => sleep(URGENT_INTERVAL).await,
            Next::AfterInterval => self.pace().await,
            Next::OnChange => {
                self.pace().await;
                self.changes.changed().await.ok()?;
            }
            Next::Never => return None,
        }
        let phase = *self.changes.borrow_and_update();
        let is_urgent = phase == Phase::Stopped || !self.ledger.queues().are_empty();
        let posting = self
            .ledger
            .store()
            .post(self.revision.filter(|_| !is_urgent))
            .await;
        self.next = match phase {
            Phase::Stopped => Next::Never,
            Phase::Running if matches!(posting, Ok(false)) => Next::AfterInterval,
            Phase::Running => Next::OnChange,
        };
        let mut report = self.report(posting).await;
        self.revision = report.statement.as_ref().map(|statement| statement.revision);
        if let (Some(cursor), Some(statement)) = (&mut self.cursor, &report.statement) {
            cursor.extend(
                statement
                    .daily
                    .last()
                    .map(|row| (statement.store_id.clone(), row.revision)),
            );
            if statement.has_more_daily {
                self.next = Next::Soon;
            }
        }
        report.is_final = matches!(self.next, Next::Never);
        Some(report)
    }

    async fn pace(&self) {
        let mut changes = self.changes.clone();
        let _ = timeout(
            URGENT_INTERVAL,
            changes.wait_for(|phase| *phase == Phase::Stopped),
        )
        .await;
        let is_urgent = |phase: &Phase| *phase == Phase::Stopped || !self.ledger.queues().are_empty();
        let _ = timeout(INTERVAL - URGENT_INTERVAL, changes.wait_for(is_urgent)).await;
    }

    async fn report(&mut self, posting: store::Result<bool>) -> Report {
        let Serving {
            bundle,
            mut problem,
            smallest_call,
            budgets,
            awaits_clearance,
            directory,
            discovery,
            has_unattributed_calls,
        } = (self.serving)();
        let is_news = self.discovery.as_deref() != Some(&discovery);
        let discovery = is_news.then(|| self.discovery.insert(Arc::new(discovery)).clone());
        // A call that leaves the queue after this is counted twice, rather than not at all.
        let (demand, demands) = self.ledger.queues().demands();
        let read = async {
            posting?;
            self.ledger.store().posted_statement(self.cursor.clone()).await
        };
        let statement = match read.await {
            Ok(mut statement) => {
                statement.totals = statement.totals.as_of(Timestamp::now());
                Some(statement)
            }
            Err(StoreError::Failed(failure)) => {
                problem = Some(failure);
                None
            }
            Err(_) => None,
        };
        Report {
            bundle,
            problem,
            statement,
            smallest_call,
            budgets,
            demand,
            demands,
            directory,
            awaits_clearance,
            discovery,
            has_unattributed_calls,
            is_final: false,
        }
    }
}
