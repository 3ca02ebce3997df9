//! The table of events, which keeps only the newest.

use super::{
    Database,
    database::Value,
    rows::{collect, json, parse, values},
};
use crate::core::model::{JobId, Time};
use anyhow::Result;
use ranq_proto::v1::Event;

const KEPT: u64 = 100_000;
const TRIM_EVERY: u64 = 1_000;

#[derive(Clone, Default)]
pub struct EventFilter {
    pub after: u64,
    pub since: Option<Time>,
    pub job: Option<JobId>,
    pub node: Option<String>,
    /// Of jobs, only this user's.
    pub user: Option<String>,
    pub limit: u32,
    pub newest_first: bool,
}

pub(super) fn add(database: &dyn Database, at: Time, event: &Event) -> Result<()> {
    database.execute(
        "INSERT INTO events VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
        values![event.id, at, event.job, event.user.clone(), event.node.clone(), json(event)?],
    )?;
    if event.id.is_multiple_of(TRIM_EVERY) {
        let trim = "DELETE FROM events \
                    WHERE id <= (SELECT id FROM events ORDER BY id DESC LIMIT 1 OFFSET ?1)";
        database.execute(trim, values![KEPT])?;
    }
    Ok(())
}

/// So that someone else who is given the name does not see them.
pub(super) fn disown(database: &dyn Database, user: &str) -> Result<()> {
    database.execute(r#"UPDATE events SET "user" = NULL WHERE "user" = ?1"#, values![user])
}

pub(super) fn last_id(database: &dyn Database) -> Result<u64> {
    let last = "SELECT id FROM events ORDER BY id DESC LIMIT 1";
    let ids: Vec<_> = collect(database, last, Vec::new(), |row| row[0].number())?;
    Ok(ids.first().map_or(0, |&id| id as u64))
}

pub(super) fn list(database: &dyn Database, filter: &EventFilter) -> Result<Vec<Event>> {
    let mut sql = "SELECT happened_at, body FROM events WHERE id > ?1".to_owned();
    let mut values = values![filter.after, filter.limit];
    for (condition, value) in [
        ("happened_at >= ?", filter.since.map(Value::from)),
        ("job = ?", filter.job.map(Value::from)),
        ("node = ?", filter.node.clone().map(Value::from)),
        (r#"job IS NULL OR "user" = ?"#, filter.user.clone().map(Value::from)),
    ] {
        if let Some(value) = value {
            values.push(value);
            sql += &format!(" AND ({condition}{})", values.len());
        }
    }
    sql += if filter.newest_first { " ORDER BY id DESC LIMIT ?2" } else { " ORDER BY id LIMIT ?2" };
    collect(database, &sql, values, |row| {
        let happened_at = Some(Time(row[0].number()?).timestamp());
        Ok(Event { happened_at, ..parse(&row[1], || "an event".into())? })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Sqlite;

    #[test]
    fn only_the_newest_are_kept() {
        let store = Sqlite::open(":memory:".as_ref()).unwrap();
        let fill = "WITH RECURSIVE n (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n LIMIT ?1) \
                    INSERT INTO events SELECT id, id, NULL, NULL, NULL, json_object('id', id) FROM n";
        store.execute(fill, values![KEPT + TRIM_EVERY - 1]).unwrap();
        add(&store, Time(0), &Event { id: KEPT + TRIM_EVERY, ..Event::default() }).unwrap();
        let oldest = list(&store, &EventFilter { limit: 1, ..EventFilter::default() }).unwrap();
        assert_eq!((oldest[0].id, last_id(&store).unwrap()), (TRIM_EVERY + 1, KEPT + TRIM_EVERY));
    }
}
