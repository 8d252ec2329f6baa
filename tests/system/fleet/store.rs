//! One suite for both databases.

use std::{sync::Arc, time::Duration};

use cardinal::{
    a2a::{PushConfig, Task, TaskState, TaskStatus},
    accounting::{
        Bill, Call, Cap, Outcome, PeriodCaps, PeriodCharge, RecentTask, Reported, ReservationRequest, Tokens,
        utc_day,
    },
    conversation::Message,
    store::*,
};
use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};

use crate::support::{eventually, postgres::database, process::scratch_dir, proxy::Distance};

/// Opens another handle on the same data.
type Open<'a> = &'a dyn Fn() -> Store;

macro_rules! suite {
    ($($test:ident),* $(,)?) => {
        mod on_sqlite {
            use super::*;
            $(#[tokio::test]
            async fn $test() {
                let dir = scratch_dir();
                super::$test(&|| Store::sqlite(dir.path(), WhenLocked::Fail).unwrap()).await;
            })*
        }
        mod on_postgres {
            use super::*;
            $(#[tokio::test]
            #[ignore = "needs PostgreSQL; `make test` runs it"]
            async fn $test() {
                let (database, _server) = database().await;
                super::$test(&|| postgres(database.url("team"))).await;
            })*
        }
    };
}

suite![
    concurrent_tasks_are_booked_once_and_keep_their_cap,
    a_claim_is_refused_whole_if_it_repeats_or_intrudes,
    a_pause_is_taken_up_once_with_its_checkpoint,
    an_orphan_is_adopted_with_its_open_call,
    tasks_are_listed_in_order_and_any_text_is_kept,
    expiry_spares_the_books_and_what_is_owed,
];

fn postgres(url: String) -> Store {
    let secrets = Box::new(move || {
        Ok(PostgresSecrets {
            url: url.clone().into(),
            authorities: None,
        })
    });
    Store::postgres(PostgresSettings {
        secrets,
        schema: "suite".into(),
        agent: "default/helper".into(),
        adopted: None,
    })
    .unwrap()
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

fn stored(id: &str, context: &str, caller: &str, state: TaskState, second: i64) -> StoredTask {
    let status = TaskStatus {
        state,
        message: None,
        timestamp: at(second),
    };
    StoredTask {
        caller: caller.into(),
        task: Task {
            id: id.into(),
            context_id: context.into(),
            status,
            ..Task::default()
        },
    }
}

fn working(id: &str) -> StoredTask {
    stored(id, id, "ann", TaskState::Working, 0)
}

fn step(id: &str) -> Step {
    Step {
        task_id: id.into(),
        ..Step::default()
    }
}

fn acquisition(task: StoredTask, request: Option<&str>) -> Step {
    Step {
        acquisition: Some(Acquisition::New(task.clone(), request.map(String::from))),
        ..step(&task.task.id)
    }
}

/// A call of 100 tokens in and 20 out, under a day's cap.
fn reservation_request(cap: u64) -> Option<ReservationRequest> {
    Some(ReservationRequest {
        number: 0,
        model: "m".into(),
        input_tokens: 100,
        max_tokens: 20,
        periods: PeriodCaps {
            per_day: Cap {
                tokens: Some(cap),
                cost: None,
            },
            ..PeriodCaps::default()
        },
        now: Timestamp::now(),
        ..ReservationRequest::default()
    })
}

fn said(text: &str) -> Vec<Message> {
    vec![Message::User {
        text: text.into(),
        files: Vec::new(),
    }]
}

fn over(mut stored: StoredTask, calls: Vec<Call>, text: &str) -> Arc<Ending> {
    stored.task.status.state = TaskState::Completed;
    let (id, ended_at) = (stored.task.id.clone(), stored.task.status.timestamp);
    let summary = RecentTask {
        id,
        state: Outcome::Completed,
        total_tokens: 0,
        unreported_calls: None,
        reason: None,
        provider_status: None,
        ended_at,
    };
    Arc::new(Ending {
        stored,
        calls,
        has_open_call: false,
        end_state: EndState::Over {
            transcript: Transcript::of(said(text)),
            results: LargeResults::default(),
            has_checkpoint: true,
            summary,
        },
    })
}

async fn today(store: &Store) -> PeriodCharge {
    store
        .charges()
        .await
        .unwrap()
        .own
        .as_of(utc_day(Timestamp::now()), None)
        .day
        .unwrap()
}

async fn complete(store: &Store, task: StoredTask, text: &str) {
    store
        .advance(acquisition(task.clone(), None).into())
        .await
        .unwrap();
    store.end(over(task, Vec::new(), text)).await.unwrap();
}

async fn concurrent_tasks_are_booked_once_and_keep_their_cap(open: Open<'_>) {
    let store = open();
    let begin = async |id: String| {
        let reserved = store
            .advance(
                Step {
                    reservation_request: reservation_request(30 * 120),
                    ..acquisition(working(&id), None)
                }
                .into(),
            )
            .await;
        (id, reserved.unwrap().unwrap().ok())
    };
    let begun = join_all((0..100).map(|number| begin(number.to_string()))).await;
    let end = async |(id, reservation): (String, Option<cardinal::accounting::Reservation>)| {
        let mut calls: Vec<_> = reservation.into_iter().map(|it| it.call).collect();
        calls
            .iter_mut()
            .for_each(|call| call.settle(Bill::Due(Reported::of(Tokens::of(100, 10, 0), true)), None, None));
        let ending = over(working(&id), calls, "");
        let (first, second) = tokio::join!(store.end(ending.clone()), store.end(ending));
        assert!(first.is_ok() && matches!(second, Err(StoreError::NotOwner)));
    };
    join_all(begun.into_iter().map(end)).await;
    let id = store.id();
    drop(store);

    let store = open();
    let books = store.statement(Some(Default::default())).await.unwrap();
    assert_eq!((&*books.store_id, books.totals.tasks.completed), (&*id, 100));
    let day = books.daily[0].day;
    let by_caller = store.spend_by_caller(day, day).await.unwrap();
    let spends = [
        &books.totals.usage.spend,
        &books.opening.totals.usage.spend,
        &books.daily[0].spend,
        &by_caller[0].spend,
    ];
    assert_eq!(spends.map(|spend| spend.tokens.total_tokens), [30 * 110; 4]);
    let period_charge = today(&store).await;
    assert_eq!(
        (period_charge.spent.tokens, period_charge.held.tokens),
        (30 * 110, 0)
    );
    let heard = [(books.store_id, books.daily[0].revision)].into();
    assert_eq!(store.statement(Some(heard)).await.unwrap().daily, []);
}

async fn a_claim_is_refused_whole_if_it_repeats_or_intrudes(open: Open<'_>) {
    let store = open();
    let send = |id, context, caller, request| {
        store.advance(
            Step {
                reservation_request: reservation_request(1000),
                ..acquisition(stored(id, context, caller, TaskState::Working, 0), request)
            }
            .into(),
        )
    };
    store.renew_lease().await.unwrap();
    send("warm", "other", "ann", None).await.unwrap();
    let (first, repeat, intruder) = tokio::join!(
        send("1", "talk", "ann", Some("key")),
        send("2", "talk", "ann", Some("key")),
        send("3", "talk", "bob", None)
    );
    assert!(first.is_ok() && matches!(repeat, Err(StoreError::Repeated(id)) if id == "1"));
    assert!(matches!(intruder, Err(StoreError::ForeignConversation)));
    assert!(matches!(
        store.conversation("bob", "talk", u64::MAX).await,
        Err(StoreError::ForeignConversation)
    ));
    assert_eq!(
        store.tasks(TaskFilter::default(), None, 10).await.unwrap().total,
        2
    );
    assert_eq!(today(&store).await.held.tokens, 240);
}

async fn a_pause_is_taken_up_once_with_its_checkpoint(open: Open<'_>) {
    let store = open();
    let checkpoint = |work: &str| Checkpoint {
        work: work.into(),
        messages: said(work),
        results: LargeResults::default(),
    };
    store
        .advance(
            Step {
                checkpoint: Some(checkpoint("one")),
                ..acquisition(working("1"), None)
            }
            .into(),
        )
        .await
        .unwrap();
    let paused = stored("1", "1", "ann", TaskState::InputRequired, 5);
    let end_state = EndState::Paused(checkpoint("two"));
    store
        .end(
            Ending {
                stored: paused,
                calls: Vec::new(),
                has_open_call: false,
                end_state,
            }
            .into(),
        )
        .await
        .unwrap();
    assert!(matches!(
        store.advance(step("1").into()).await,
        Err(StoreError::NotOwner)
    ));

    let saved = store.saved("1").await.unwrap().unwrap();
    assert_eq!(
        (saved.work.as_deref(), saved.messages),
        (Some("two"), [said("one"), said("two")].concat())
    );
    let resume = |second| {
        store.advance(
            Step {
                acquisition: Some(Acquisition::Paused(working("1"), at(second))),
                ..step("1")
            }
            .into(),
        )
    };
    assert!(matches!(resume(4).await, Err(StoreError::NotOwner)));
    assert_eq!(
        join_all((0..5).map(|_| resume(5))).await.iter().flatten().count(),
        1
    );
    store.end(over(working("1"), Vec::new(), "done")).await.unwrap();
    assert!(store.saved("1").await.unwrap().unwrap().work.is_none());
}

async fn an_orphan_is_adopted_with_its_open_call(open: Open<'_>) {
    let first = open();
    first
        .advance(
            Step {
                reservation_request: reservation_request(1000),
                ..acquisition(working("1"), None)
            }
            .into(),
        )
        .await
        .unwrap();
    assert!(first.adopt_orphans(|_| true).await.unwrap().task_ids.is_empty());
    drop(first);
    let second = open();
    assert!(matches!(
        second.end(over(working("1"), Vec::new(), "")).await,
        Err(StoreError::NotOwner)
    ));
    let orphan = eventually("the orphan", async || {
        second.adopt_orphans(|_| true).await.unwrap().task_ids.pop()
    })
    .await;
    let orphan = second.orphan(&orphan, Results::Whole).await.unwrap().unwrap();
    assert_eq!(orphan.crashes, Some(1));
    second.end(over(orphan.stored, orphan.calls, "")).await.unwrap();
    let books = second.statement(None).await.unwrap();
    assert_eq!(
        (
            books.totals.usage.spend.unreported_calls,
            books.charged.day.unwrap().spent.tokens
        ),
        (1, 120)
    );
}

async fn tasks_are_listed_in_order_and_any_text_is_kept(open: Open<'_>) {
    let (store, odd) = (open(), "'; DROP TABLE tasks; -- ?1 $1 \0 \u{1f426}");
    for (number, id) in ["b", "B", "a", "_", "c"].into_iter().enumerate() {
        let (context, caller) = if id == "c" { ("other", "bob") } else { (odd, "ann") };
        complete(
            &store,
            stored(id, context, caller, TaskState::Working, number as i64 / 4),
            &format!("{id}{odd}"),
        )
        .await;
    }
    let turns: Vec<_> = ["b", "B", "a", "_"]
        .iter()
        .flat_map(|id| said(&format!("{id}{odd}")))
        .collect();
    assert_eq!(
        store.conversation("ann", odd, u64::MAX).await.unwrap().messages,
        turns
    );
    assert!(store.task(odd, None).await.unwrap().is_none());

    let ids = async |filter: TaskFilter, cursor, limit| {
        let page = store.tasks(filter, cursor, limit).await.unwrap();
        (
            page.tasks.iter().map(|task| &*task.id).collect::<String>(),
            page.has_more,
            page.total,
        )
    };
    let all = TaskFilter::default;
    assert_eq!(ids(all(), None, 3).await, ("cba".into(), true, 5));
    assert_eq!(
        ids(all(), Some((at(0), "a".into())), 2).await,
        ("_B".into(), false, 5)
    );
    let hers = TaskFilter {
        caller: Some("ann".into()),
        context_id: Some(odd.into()),
        ..all()
    };
    assert_eq!(ids(hers, None, 9).await, ("ba_B".into(), false, 4));
    let late = TaskFilter {
        state: Some(TaskState::Completed),
        changed_since: Some(at(1)),
        ..all()
    };
    assert_eq!(ids(late, None, 9).await, ("c".into(), false, 1));
}

async fn expiry_spares_the_books_and_what_is_owed(open: Open<'_>) {
    let store = open();
    let target = |id: usize| PushTarget {
        config: PushConfig {
            task_id: "owing".into(),
            id: id.to_string(),
            ..PushConfig::default()
        },
        is_v03: false,
    };
    complete(&store, working("old"), "").await;
    complete(&store, working("owing"), "").await;
    store
        .advance(acquisition(working("running"), None).into())
        .await
        .unwrap();
    for id in 0..PUSH_TARGETS_MAX {
        store.put_push(target(id)).await.unwrap();
    }
    assert!(matches!(
        store.put_push(target(99)).await,
        Err(StoreError::TooManyPushTargets)
    ));
    assert_eq!(store.expire(at(9), 10).await.unwrap(), 1);

    let until = at(0) + SignedDuration::from_secs(20);
    let due = store.take_due_pushes(at(0), until, 99).await.unwrap();
    assert_eq!(
        (
            due.len(),
            store.take_due_pushes(at(0), until, 99).await.unwrap().len()
        ),
        (PUSH_TARGETS_MAX, 0)
    );
    let a_day_back = at(-86_400);
    assert_eq!(
        store.take_due_pushes(a_day_back, until, 99).await.unwrap().len(),
        PUSH_TARGETS_MAX
    );
    for due in due {
        store.finish_push(due, None).await.unwrap();
    }
    assert_eq!(store.expire(at(9), 10).await.unwrap(), 1);
    assert!(
        store.pushes("owing").await.unwrap().is_empty()
            && store.task("running", None).await.unwrap().is_some()
    );
    assert_eq!(store.statement(None).await.unwrap().totals.tasks.completed, 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn a_plain_task_takes_four_round_trips_with_or_without_a_cap() {
    let (database, _server) = database().await;
    let distance = Distance::to(&database.address, Duration::from_millis(40));
    let store = postgres(database.url("team").replace(&database.address, &distance.address));
    store.renew_lease().await.unwrap();
    let uncapped = ReservationRequest {
        periods: PeriodCaps::default(),
        ..reservation_request(0).unwrap()
    };
    for (id, request) in [("free", Some(uncapped)), ("capped", reservation_request(1000))] {
        let before = distance.round_trips();
        let step = Step {
            reservation_request: request,
            ..acquisition(working(id), Some(id))
        };
        let mut call = store.advance(step.into()).await.unwrap().unwrap().unwrap().call;
        call.settle(Bill::Due(Reported::of(Tokens::of(100, 10, 0), true)), None, None);
        store.end(over(working(id), vec![call], "Hi")).await.unwrap();
        assert_eq!(distance.round_trips() - before, 4);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn ten_replicas_that_race_for_a_cap_fill_it_exactly() {
    let (database, _server) = database().await;
    let distance = Distance::to(&database.address, Duration::from_millis(4));
    let url = database.url("team").replace(&database.address, &distance.address);
    let stores: Vec<_> = (0..10).map(|_| postgres(url.clone())).collect();
    join_all(
        stores
            .iter()
            .map(async |store| store.renew_lease().await.unwrap()),
    )
    .await;
    // Each higher cap has room for seven more calls, and all ten ask at the same moment.
    for round in 1..=15 {
        let run = async |(replica, store): (usize, &Store)| {
            let id = format!("{round}-{replica}");
            let step = Step {
                reservation_request: reservation_request(round * 7 * 120),
                ..acquisition(working(&id), None)
            };
            let reservation = store.advance(step.into()).await.unwrap().unwrap();
            let mut calls: Vec<_> = reservation.into_iter().map(|it| it.call).collect();
            for call in &mut calls {
                call.settle(Bill::Due(Reported::of(Tokens::of(100, 20, 0), true)), None, None);
            }
            let reserved = calls.len();
            store.end(over(working(&id), calls, "")).await.unwrap();
            reserved
        };
        assert_eq!(
            join_all(stores.iter().enumerate().map(run))
                .await
                .iter()
                .sum::<usize>(),
            7,
            "round {round}"
        );
    }
    assert_eq!(
        stores[0]
            .tasks(TaskFilter::default(), None, 1)
            .await
            .unwrap()
            .total,
        150
    );
    let books = stores[1].statement(None).await.unwrap();
    assert_eq!(
        (
            books.totals.usage.spend.tokens.total_tokens,
            books.totals.tasks.completed
        ),
        (15 * 7 * 120, 150)
    );
    assert_eq!(today(&stores[2]).await.held.tokens, 0);
}
