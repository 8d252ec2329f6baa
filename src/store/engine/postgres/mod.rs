//! PostgreSQL: one connection, and a schema for each agent.

mod connect;
mod tls;
mod url;

use std::{borrow::Cow, cell::Cell, pin::pin, time::Duration};

use futures::{FutureExt, TryStreamExt, future::join_all};
use tokio::time::{Instant, timeout_at};
use tokio_postgres::{
    Client,
    error::{Severity, SqlState},
    types::{ToSql, Type},
};
use tokio_util::task::AbortOnDropHandle;

pub use self::connect::connect;
use super::values::{self, Param, Row};
use crate::{
    http::root_cause,
    store::{Result, StoreError, failed},
};

/// A server that answers nothing for this long is taken to be gone.
const SILENCE_MAX: Duration = Duration::from_secs(8);

/// No statement is prepared by name, as a pooler may run each transaction on another connection.
pub struct Postgres {
    client: Client,
    settings: String,
    /// What goes with the commit.
    deferred: Cell<Vec<(&'static str, Vec<Param<'static>>)>>,

    answered_at: Cell<Instant>,
    has_lapsed: Cell<bool>,
    _connection: AbortOnDropHandle<()>,
}

impl Postgres {
    /// `schema` is a quoted name.
    fn new(client: Client, connection: AbortOnDropHandle<()>, schema: &str) -> Self {
        // Each setting is the transaction's own, so that no pooler can hand it to another client. The
        // timeouts free the lock of a replica that is cut off, and a commit waits for its fsync.
        let settings = format!(
"SELECT set_config('search_path', '{schema}, pg_temp', true),
                 set_config('idle_in_transaction_session_timeout', '5s', true),
                 set_config('tcp_keepalives_idle', '2', true),
                 set_config('tcp_user_timeout', '5000', true),
                 CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"
        );
        let answered_at = Cell::new(Instant::now());
        let has_lapsed = Cell::new(false);
        Self {
            client,
            settings,
            deferred: Cell::default(),

            answered_at,
            has_lapsed,
            _connection: connection,
        }
    }

    pub fn is_broken(&self) -> bool {
        self.has_lapsed.get() || self.client.is_closed()
    }

    /// Statements go out in the order in which they are first polled, so none need wait for this.
    pub async fn begin(&self, isolation: &str, first_statement: &str) -> Result<()> {
        let settings = &self.settings;
        self.script(&format!(
            "BEGIN ISOLATION LEVEL {isolation}; {settings}; {first_statement}"
        ))
        .await
    }

    pub fn defer(&self, sql: &'static str, params: Vec<Param<'static>>) {
        let mut deferred = self.deferred.take();
        deferred.push((sql, params));
        self.deferred.set(deferred);
    }

    /// One round trip. After a statement that fails, the server takes `COMMIT` as a rollback.
    pub async fn commit(&self) -> Result<()> {
        self.defer("COMMIT", Vec::new());
        let deferred = self.deferred.take();
        let statements = deferred.iter().map(|(sql, params)| self.execute(sql, params));
        join_all(statements)
            .await
            .into_iter()
            .try_for_each(|outcome| outcome.map(drop))
    }

    pub async fn roll_back(&self) -> Result<()> {
        self.deferred.take();
        self.script("ROLLBACK").await
    }

    pub async fn script(&self, sql: &str) -> Result<()> {
        self.answer(self.client.batch_execute(sql)).await
    }

    pub async fn execute(&self, sql: &str, params: &[Param<'_>]) -> Result<u64> {
        let sql = sql.replace('?', "$");
        let values: Vec<_> = params.iter().map(value).collect();
        let typed: Vec<_> = values
            .iter()
            .map(|(value, kind)| (&**value as _, kind.clone()))
            .collect();
        self.answer(self.client.execute_typed(&sql, &typed)).await
    }

    /// Goes on while `take` says so.
    pub async fn query(
        &self,
        sql: &str,
        params: &[Param<'_>],
        mut take: impl FnMut(Row) -> bool,
    ) -> Result<()> {
        let sql = sql.replace('?', "$");
        let mut rows = pin!(
            self.answer(self.client.query_typed_raw(&sql, params.iter().map(value)))
                .await?
        );
        while let Some(row) = self.answer(rows.try_next()).await?
            && take(row_of(&row).map_err(failed)?)
        {}
        Ok(())
    }

    /// A request may wait behind many others, so it is the silence that is limited.
    async fn answer<T>(
        &self,
        request: impl Future<Output = std::result::Result<T, tokio_postgres::Error>>,
    ) -> Result<T> {
        let asked_at = Instant::now();
        let mut request = pin!(request.fuse());
        let deadline = || asked_at.max(self.answered_at.get()) + SILENCE_MAX;
        while !self.has_lapsed.get() {
            match timeout_at(deadline(), &mut request).await {
                Ok(answer) => {
                    self.answered_at.set(Instant::now());
                    return answer.map_err(|error| self.note(&error));
                }
                Err(_) => self
                    .has_lapsed
                    .set(self.has_lapsed.get() || deadline() <= Instant::now()),
            }
        }
        Err(failed("the database does not answer"))
    }

    fn note(&self, error: &tokio_postgres::Error) -> StoreError {
        // After a failover the connection may lead to a standby, and a restore may replace the tables.
        let is_sound = error.as_db_error().is_some_and(|refusal| {
            refusal.parsed_severity() == Some(Severity::Error)
                && ![
                    SqlState::READ_ONLY_SQL_TRANSACTION,
                    SqlState::UNDEFINED_TABLE,
                    SqlState::INVALID_SQL_STATEMENT_NAME,
                ]
                .contains(refusal.code())
        });
        self.has_lapsed.set(self.has_lapsed.get() || !is_sound);
        failed(describe(error))
    }
}

/// Without the details, which may quote a row.
fn describe(error: &tokio_postgres::Error) -> String {
    error
        .as_db_error()
        .map_or_else(|| root_cause(error), |refusal| refusal.message().into())
}

/// PostgreSQL's text cannot hold NUL. JSON escapes it, so this touches only ids.
fn value<'a>(param: &'a Param) -> (Box<dyn ToSql + Sync + Send + 'a>, Type) {
    let kind = match param {
        Param::Integer(_) => Type::INT8,
        Param::Text(_) => Type::TEXT,
        Param::Bytes(_) => Type::BYTEA,
    };
    let value: Box<dyn ToSql + Sync + Send> = match param {
        Param::Integer(number) => Box::new(*number),
        Param::Bytes(bytes) => Box::new(bytes.as_slice()),
        Param::Text(Some(text)) if text.contains('\0') => {
            Box::new(Cow::<str>::from(text.replace('\0', "\u{fffd}")))
        }
        Param::Text(text) => Box::new(text.as_deref()),
    };
    (value, kind)
}

fn row_of(row: &tokio_postgres::Row) -> std::result::Result<Row, tokio_postgres::Error> {
    let cell = |(index, column): (usize, &tokio_postgres::Column)| {
        let cell = match *column.type_() {
            Type::INT8 => row.try_get::<_, Option<_>>(index)?.map(values::Cell::Integer),
            Type::BYTEA => row.try_get::<_, Option<_>>(index)?.map(values::Cell::Bytes),
            _ => row.try_get::<_, Option<_>>(index)?.map(values::Cell::Text),
        };
        Ok(cell.unwrap_or(values::Cell::Null))
    };
    row.columns()
        .iter()
        .enumerate()
        .map(cell)
        .collect::<std::result::Result<_, _>>()
        .map(Row)
}
