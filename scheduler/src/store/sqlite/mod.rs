//! The default database: one file in the state folder.

#[cfg(test)]
mod search_cost;
mod wal;

use super::database::{Database, EachRow, Value};
use crate::{core::model::StoreRoom, data::Ballast};
use anyhow::{Result, ensure};
use rusqlite::{
    Connection, OpenFlags, ToSql,
    config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE,
    ffi, params_from_iter,
    types::{ToSqlOutput, ValueRef},
};
use rusqlite_migration::{M, Migrations};
use std::path::Path;

/// The schema version is the number of these that have run. Add to the end; never edit one.
const MIGRATIONS: &[M<'_>] = &[
    M::up(include_str!("001.sql")),
    M::up(include_str!("002.sql")),
    M::up(include_str!("003.sql")),
    M::up(include_str!("004.sql")),
    M::up(include_str!("005.sql")),
    M::up(include_str!("006.sql")),
    M::up(include_str!("007.sql")),
    M::up(include_str!("008.sql")),
];
/// A check of more would hold up a restart. Damage there is named when it is read.
const MOST_BYTES_CHECKED: u64 = 256 << 20;

pub struct Sqlite(Connection, Option<Ballast>);

impl Sqlite {
    /// For a file that no one else writes to. One that it refuses is left as it was.
    pub fn open(path: &Path) -> Result<Self> {
        wal::check(path)?;
        let mut sqlite = Self(Connection::open(path)?, None);
        sqlite.0.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        sqlite.version()?;
        if path.metadata().is_ok_and(|file| file.len() <= MOST_BYTES_CHECKED) {
            sqlite.check()?;
        }
        sqlite.0.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
        if sqlite.version()? == 0 {
            // Only a new file can be given this.
            sqlite.0.pragma_update(None, "auto_vacuum", "INCREMENTAL")?;
        }
        sqlite.0.pragma_update(None, "journal_mode", "WAL")?;
        sqlite.0.pragma_update(None, "synchronous", "FULL")?;
        Migrations::from_slice(MIGRATIONS).to_latest(&mut sqlite.0)?;
        sqlite.0.set_prepared_statement_cache_capacity(64);
        Ok(sqlite)
    }

    /// One more connection to a file that `open` has opened. It cannot write.
    pub fn open_to_read(path: &Path) -> Result<Self> {
        let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection.pragma_update(None, "query_only", true)?;
        // SQLite opens its log only with the first query.
        Ok(Self(connection, None)).and_then(|sqlite| sqlite.version().map(|_| sqlite))
    }

    /// Like `open`, but this and each commit draw on the ballast when the disk is full.
    pub fn open_with_ballast(path: &Path, ballast: Ballast) -> Result<Self> {
        loop {
            match Self::open(path) {
                Err(error) if Self::is_full(&error) && ballast.release_some() => {}
                opened => return opened.map(|sqlite| Self(sqlite.0, Some(ballast))),
            }
        }
    }

    /// SQLite has other names for a full disk when that stops a new file or its shared memory,
    /// and for a quota.
    pub fn is_full(error: &anyhow::Error) -> bool {
        use ffi::{SQLITE_CANTOPEN, SQLITE_FULL, SQLITE_IOERR_SHMSIZE, SQLITE_IOERR_WRITE};
        let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<rusqlite::Error>());
        causes.any(|cause| {
            matches!(
                cause.sqlite_error().map(|error| error.extended_code),
                Some(SQLITE_FULL | SQLITE_CANTOPEN | SQLITE_IOERR_SHMSIZE | SQLITE_IOERR_WRITE)
            )
        })
    }

    /// Copies a file of any version up to ours, which a scheduler may be writing to.
    pub fn copy(from: &Path, to: &Path) -> Result<Self> {
        let source =
            Self(Connection::open_with_flags(from, OpenFlags::SQLITE_OPEN_READ_ONLY)?, None);
        source.version()?;
        source.0.execute("VACUUM INTO CAST(? AS TEXT)", [to.as_os_str().as_encoded_bytes()])?;
        Self::open(to)
    }

    /// Leaves one file, which can be read where nothing can be written.
    pub fn close_for_good(self) -> Result<()> {
        Ok(self.0.pragma_update(None, "journal_mode", "DELETE")?)
    }

    fn version(&self) -> Result<usize> {
        let version: usize = self.0.pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(
            version <= MIGRATIONS.len(),
            super::TooNew { found: version, known: MIGRATIONS.len() }
        );
        Ok(version)
    }

    fn check(&self) -> Result<()> {
        let verdict: String = self.0.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        ensure!(verdict == "ok", "it is damaged: {}", verdict.lines().last().unwrap_or_default());
        Ok(())
    }

    fn run(&self, sql: &str) -> Result<()> {
        self.execute(sql, Vec::new())
    }
}

impl ToSql for Value {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        Ok(ToSqlOutput::Borrowed(match self {
            Self::Null => ValueRef::Null,
            Self::Number(number) => ValueRef::Integer(*number),
            Self::Text(text) => ValueRef::Text(text.as_bytes()),
        }))
    }
}

impl Database for Sqlite {
    fn query(&self, sql: &str, values: Vec<Value>, each: EachRow<'_>) -> Result<()> {
        let mut select = self.0.prepare_cached(sql)?;
        let columns = select.column_count();
        let mut rows = select.query(params_from_iter(values))?;
        while let Some(row) = rows.next()? {
            let value = |column| {
                Ok(match row.get_ref(column)? {
                    ValueRef::Null => Value::Null,
                    ValueRef::Integer(number) => Value::Number(number),
                    text => text.as_str()?.into(),
                })
            };
            each((0..columns).map(value).collect::<Result<_>>()?)?;
        }
        Ok(())
    }

    fn hold_still(&self) -> Result<()> {
        self.run("BEGIN")
    }

    fn begin(&self) -> Result<()> {
        self.run("BEGIN")
    }

    fn execute(&self, sql: &str, values: Vec<Value>) -> Result<()> {
        Ok(self.0.prepare_cached(sql)?.execute(params_from_iter(values)).map(drop)?)
    }

    fn finish(&self) -> Result<()> {
        self.run("COMMIT")
    }

    fn room(&self) -> StoreRoom {
        let pragma = |name| self.0.pragma_query_value(None, name, |row| row.get::<_, u32>(0));
        let number = |name| u64::from(pragma(name).unwrap_or(0));
        let reusable = || number("freelist_count") * number("page_size");
        self.1.as_ref().map(|ballast| ballast.room(reusable)).unwrap_or_default()
    }

    fn shrink(&self) -> Result<()> {
        // It frees a page with each row that it returns. The limit keeps the commit short.
        self.query("PRAGMA incremental_vacuum(1024)", Vec::new(), &mut |_| Ok(()))
    }

    fn make_room(&self, failure: &anyhow::Error, is_first_try: bool) -> bool {
        // SQLite undoes some failed transactions by itself.
        if !Self::is_full(failure) || !(self.0.is_autocommit() || self.run("ROLLBACK").is_ok()) {
            return false;
        }
        let tries_again = is_first_try || self.1.as_ref().is_some_and(Ballast::release_some);
        // After a checkpoint the log starts over in the space that it has, which often suffices.
        let _ = self.0.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |_| Ok(()));
        tries_again
    }
}
