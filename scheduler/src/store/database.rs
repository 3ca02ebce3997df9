//! What the store needs of a database.

use crate::core::model::{JobId, StoreRoom, Time};
use anyhow::{Result, anyhow};

/// Every table of state, with its columns in their order.
const TABLES: [(&str, &str); 15] = [
    ("cluster", "name, body"),
    ("users", "name, body"),
    ("tokens", "name, body"),
    ("pools", "name, body"),
    ("nodes", "name, body"),
    ("storage", "name, body"),
    ("secrets", "name, body"),
    ("progress", "name, body"),
    ("usage", "name, body"),
    ("removals", "name, body"),
    ("jobs", r#"id, "user", idempotency_key, active, body, ended_at"#),
    ("job_keys", "job, kind, value"),
    ("tasks", "job, task, body, state, has_files, left_files"),
    ("meters", "job, task, attempt, active, body"),
    ("events", r#"id, happened_at, job, "user", node, body, class, caller"#),
];

/// A flag is the number 0 or 1.
#[derive(Clone, Debug)]
pub enum Value {
    Null,
    Number(i64),
    Text(String),
}

pub type EachRow<'a> = &'a mut dyn FnMut(Vec<Value>) -> Result<()>;

/// Statements name their values `?1`, `?2` and so on. After an error it is fit only to be dropped.
pub trait Database: Send {
    fn query(&self, sql: &str, values: Vec<Value>, each: EachRow<'_>) -> Result<()>;

    /// It may lack one that came with a later version, if it is read before its migration.
    fn has_table(&self, _name: &str) -> Result<bool> {
        Ok(true)
    }

    /// Queries then see the state of one moment, whatever others commit.
    fn hold_still(&self) -> Result<()>;

    fn begin(&self) -> Result<()>;
    /// Its error may come with a later call.
    fn execute(&self, sql: &str, values: Vec<Value>) -> Result<()>;
    /// Returns once all since `begin` is durable.
    fn finish(&self) -> Result<()>;

    /// PostgreSQL's disk cannot be seen from here.
    fn room(&self) -> StoreRoom {
        StoreRoom::Plenty
    }

    /// Within a commit that deletes many rows, gives their space back to the file system.
    fn shrink(&self) -> Result<()> {
        Ok(())
    }

    /// Undoes a commit that failed for want of space, and frees some. True if it may be repeated.
    fn make_room(&self, _failure: &anyhow::Error, _is_first_try: bool) -> bool {
        false
    }

    /// Fails unless this scheduler still led a moment ago.
    fn confirm_lead(&self) -> Result<()> {
        Ok(())
    }

    /// Notes that these addresses are a scheduler's, and returns those of all its fellows.
    fn meet(&self, _own: &[String]) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

/// Copies the state of one moment into a database that has none, whole or not at all.
pub fn copy(
    from: &dyn Database,
    to: &dyn Database,
    lastly: impl FnOnce() -> Result<()>,
) -> Result<()> {
    from.hold_still()?;
    to.begin()?;
    for (table, columns) in TABLES {
        if !from.has_table(table)? {
            continue;
        }
        let mut insert = None;
        from.query(&format!("SELECT * FROM {table}"), Vec::new(), &mut |row| {
            // Before its migration a table may lack its last columns.
            let insert = insert.get_or_insert_with(|| {
                let columns = Vec::from_iter(columns.split(',').take(row.len())).join(",");
                let places = Vec::from_iter((1..=row.len()).map(|at| format!("?{at}"))).join(", ");
                format!("INSERT INTO {table} ({columns}) VALUES ({places})")
            });
            to.execute(insert, row)
        })?;
    }
    lastly()?;
    to.finish()
}

impl Value {
    pub fn number(&self) -> Result<i64> {
        if let Self::Number(number) = self { Ok(*number) } else { Err(damaged()) }
    }

    pub fn job(&self) -> Result<JobId> {
        self.number().map(|id| JobId(id as u64))
    }

    pub fn text(&self) -> Result<&str> {
        if let Self::Text(text) = self { Ok(text) } else { Err(damaged()) }
    }
}

fn damaged() -> anyhow::Error {
    anyhow!("a row is damaged")
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        Self::Number(number.try_into().unwrap_or(i64::MAX))
    }
}

impl From<JobId> for Value {
    fn from(id: JobId) -> Self {
        id.0.into()
    }
}

impl From<Time> for Value {
    fn from(time: Time) -> Self {
        time.0.into()
    }
}

impl From<u32> for Value {
    fn from(number: u32) -> Self {
        Self::Number(number.into())
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Number(flag.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl<T: Into<Self>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}
