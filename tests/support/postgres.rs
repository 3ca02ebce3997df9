//! The server that `tests/parts/with-postgres` has started. While it is there, clusters use it.

use super::Started;
use std::{env, process::Command};

const URL: &str = "RANQ_TEST_POSTGRES";

pub fn is_there() -> bool {
    env::var(URL).is_ok()
}

pub fn url_of(database: &str) -> String {
    env::var(URL).expect("run this through tests/run").replace("NAME", database)
}

/// Returns its URL.
pub fn new_database() -> String {
    let name = format!("ranq_{}", ranq_proto::random_hex(8).unwrap());
    sql(&url_of("postgres"), &format!("CREATE DATABASE {name}"));
    url_of(&name)
}

#[track_caller]
pub fn sql(url: &str, statement: &str) -> String {
    start_sql(url, statement).finish().ok()
}

pub fn start_sql(url: &str, statement: &str) -> Started {
    let mut psql = Command::new(env::var("RANQ_TEST_PSQL").unwrap());
    psql.args(["--no-psqlrc", "--tuples-only", "--no-align", "--command", statement, url]);
    Started::new(&mut psql)
}
