//! The database that several schedulers can share. Its calls block, so they are for threads of
//! their own.

mod lead;
mod server;

pub use lead::LeaderWatch;
pub use server::Server;

use super::database::{Database, EachRow, Value};
use anyhow::{Context, Result, bail, ensure};
use bytes::BytesMut;
use futures_util::{TryStreamExt, future::try_join_all};
use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::HashMap,
    error::Error,
    io,
    pin::pin,
    time::{Duration, Instant},
};
use tokio::runtime::Runtime;
use tokio_postgres::{
    Client, Statement,
    types::{FromSql, IsNull, ToSql, Type, to_sql_checked},
};

/// The schema version is the number of these that have run. Add to the end; never edit one.
const MIGRATIONS: &[&str] = &[
    include_str!("001.sql"),
    include_str!("002.sql"),
    include_str!("003.sql"),
    include_str!("004.sql"),
    include_str!("005.sql"),
];
/// For each answer. The others would have replaced a leader that waited longer.
const PATIENCE: Duration = Duration::from_secs(10);
/// Statements that are sent without waiting for the answers between.
const PIPELINE: usize = 500;

pub struct Postgres {
    client: Client,
    server: Server,
    /// Present until it is dropped.
    runtime: Option<Runtime>,
    prepared: RefCell<HashMap<String, Statement>>,
    unsent: RefCell<Vec<(Statement, Vec<Value>)>>,
    /// Set once it leads: its epoch, and when that was last seen to be the latest.
    lead: Cell<Option<(i64, Instant)>>,
    /// Why it is of no more use. Every later call says so, since the first may have had no listener.
    failure: OnceCell<String>,
}

impl Postgres {
    /// Changes nothing.
    pub fn connect(server: &Server) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let connect = server.config.connect(server.tls.clone());
        let connected = runtime.block_on(async { tokio::time::timeout(PATIENCE, connect).await });
        let (client, connection) = connected.map_err(|_| silence())??;
        runtime.spawn(connection);
        let postgres = Self {
            client,
            server: server.clone(),
            runtime: Some(runtime),
            prepared: RefCell::default(),
            unsent: RefCell::default(),
            lead: Cell::new(None),
            failure: OnceCell::new(),
        };
        postgres.run(
            "SELECT set_config('synchronous_commit', 'on', false) \
             WHERE current_setting('synchronous_commit') = 'off'",
        )?;
        postgres.version()?;
        Ok(postgres)
    }

    pub fn connect_to_read(server: &Server) -> Result<Self> {
        let postgres = Self::connect(server)?;
        postgres.run("SET default_transaction_read_only = on").map(|()| postgres)
    }

    /// Whether waiting may mend it, as opposed to the server having refused.
    pub fn is_outage(error: &anyhow::Error) -> bool {
        let Some(failure) = error.downcast_ref::<tokio_postgres::Error>() else {
            return error.is::<Outage>();
        };
        let cause = failure.source().and_then(|cause| cause.downcast_ref::<io::Error>());
        match failure.code() {
            // A password, rights, a missing database or schema, and tables that are not ours.
            Some(state) => !["28", "3D", "3F", "42"].iter().any(|it| state.code().starts_with(it)),
            // rustls refuses a certificate with `InvalidData`.
            None => {
                failure.is_closed()
                    || cause.is_some_and(|it| it.kind() != io::ErrorKind::InvalidData)
            }
        }
    }

    /// 0 for an empty database.
    pub fn version(&self) -> Result<usize> {
        let version = match self.number("SELECT to_regclass('ranq') IS NOT NULL")? {
            0 => 0,
            _ => self.number("SELECT version FROM ranq")? as usize,
        };
        ensure!(
            version <= MIGRATIONS.len(),
            super::TooNew { found: version, known: MIGRATIONS.len() }
        );
        Ok(version)
    }

    fn migrate(&self) -> Result<()> {
        for (index, sql) in MIGRATIONS.iter().enumerate().skip(self.version()?) {
            let sql = format!("BEGIN; {sql}; UPDATE ranq SET version = {}; COMMIT", index + 1);
            if index == 0 { self.run(&sql) } else { self.run_for_long(&sql) }?;
        }
        Ok(())
    }

    fn wait<T>(&self, work: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
        if let Some(why) = self.failure.get() {
            bail!(Outage(why.clone()));
        }
        let runtime = self.runtime.as_ref().context("the connection is closed")?;
        let result = runtime.block_on(async { tokio::time::timeout(PATIENCE, work).await });
        let result = result.map_err(|_| silence()).and_then(|result| Ok(result?));
        result.map_err(|error| self.break_off(error))
    }

    fn break_off(&self, error: anyhow::Error) -> anyhow::Error {
        self.failure.get_or_init(|| format!("{error:#}"));
        error
    }

    fn run(&self, sql: &str) -> Result<()> {
        self.wait(self.client.batch_execute(sql))
    }

    fn number(&self, sql: &str) -> Result<i64> {
        let row = self.wait(self.client.query_one(&self.prepare(sql)?, &[]))?;
        row.try_get::<_, Value>(0)?.number()
    }

    fn prepare(&self, sql: &str) -> Result<Statement> {
        if let Some(statement) = self.prepared.borrow().get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.wait(self.client.prepare(&sql.replace('?', "$")))?;
        self.prepared.borrow_mut().insert(sql.to_owned(), statement.clone());
        Ok(statement)
    }

    /// Returns how many rows each statement touched.
    fn send(&self) -> Result<Vec<u64>> {
        let unsent = self.unsent.take();
        let each = unsent.iter().map(|(sql, values)| self.client.execute_raw(sql, values));
        self.wait(try_join_all(each))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Outage(String);

fn silence() -> anyhow::Error {
    Outage("the database did not answer for 10s".into()).into()
}

impl Drop for Postgres {
    /// A runtime that waited for its threads could not be dropped within another.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Database for Postgres {
    fn query(&self, sql: &str, values: Vec<Value>, each: EachRow<'_>) -> Result<()> {
        self.confirm_lead()?;
        let mut rows = pin!(self.wait(self.client.query_raw(&self.prepare(sql)?, &values))?);
        while let Some(row) = self.wait(rows.try_next())? {
            each((0..row.len()).map(|column| row.try_get(column)).collect::<Result<_, _>>()?)?;
        }
        Ok(())
    }

    fn has_table(&self, name: &str) -> Result<bool> {
        Ok(self.number(&format!("SELECT to_regclass('{name}') IS NOT NULL"))? == 1)
    }

    fn hold_still(&self) -> Result<()> {
        self.run("BEGIN ISOLATION LEVEL REPEATABLE READ")
    }

    fn begin(&self) -> Result<()> {
        self.execute("BEGIN", Vec::new())
    }

    fn execute(&self, sql: &str, values: Vec<Value>) -> Result<()> {
        let statement = self.prepare(sql)?;
        self.unsent.borrow_mut().push((statement, values));
        if self.unsent.borrow().len() >= PIPELINE { self.send_as_leader() } else { Ok(()) }
    }

    fn finish(&self) -> Result<()> {
        self.send_as_leader()?;
        self.run("COMMIT")
    }

    fn confirm_lead(&self) -> Result<()> {
        if self.is_unconfirmed() { self.send_as_leader() } else { Ok(()) }
    }

    fn meet(&self, own: &[String]) -> Result<Vec<String>> {
        let note = "INSERT INTO schedulers VALUES (?1, now()) ON CONFLICT (address) \
                    DO UPDATE SET seen_at = now() WHERE schedulers.seen_at < now() - interval '1h'";
        for address in own {
            self.query(note, vec![address.as_str().into()], &mut |_| Ok(()))?;
        }
        let mut all = Vec::new();
        let recent =
            "SELECT address FROM schedulers WHERE seen_at > now() - interval '7 days' ORDER BY 1";
        self.query(recent, Vec::new(), &mut |row| row[0].text().map(|it| all.push(it.into())))?;
        Ok(all)
    }
}

type Converted<T> = Result<T, Box<dyn Error + Sync + Send>>;

impl ToSql for Value {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Converted<IsNull> {
        match self {
            Self::Null => Ok(IsNull::Yes),
            Self::Number(flag) if *kind == Type::BOOL => (*flag != 0).to_sql_checked(kind, out),
            Self::Number(number) => number.to_sql_checked(kind, out),
            // PostgreSQL refuses a NUL, which an idempotency key may hold. JSON never does.
            Self::Text(text) if text.contains('\0') => {
                text.replace('\0', "\u{2400}").to_sql_checked(kind, out)
            }
            Self::Text(text) => text.to_sql_checked(kind, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl FromSql<'_> for Value {
    fn from_sql(kind: &Type, raw: &[u8]) -> Converted<Self> {
        match *kind {
            Type::BOOL => bool::from_sql(kind, raw).map(Self::from),
            Type::INT8 => i64::from_sql(kind, raw).map(Self::from),
            _ => String::from_sql(kind, raw).map(Self::from),
        }
    }

    fn from_sql_null(_: &Type) -> Converted<Self> {
        Ok(Self::Null)
    }

    fn accepts(kind: &Type) -> bool {
        [Type::BOOL, Type::INT8, Type::TEXT].contains(kind)
    }
}
