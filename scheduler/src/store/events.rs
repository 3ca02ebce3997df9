//! The table of events, which keeps only the newest of each class.

use super::{
    Database,
    database::Value,
    rows::{collect, json, parse, values},
};
use crate::core::model::{JobId, Time};
use anyhow::Result;
use ranq_proto::v1::{Event, EventKind};

const KEPT: u64 = 100_000;
/// One class is trimmed each time, in turn.
const TRIM_EVERY: u64 = 250;

/// A flood of one class cannot push out another. The numbers are stored.
#[derive(Clone, Copy)]
enum Class {
    /// What has happened without a call.
    News = 0,
    /// Calls about one's own jobs and files.
    Work = 1,
    /// The other calls that need no admin: into one's own jobs, on one's own secrets, and by nodes.
    Access = 2,
    Admin = 3,
    /// An admin's calls about others' jobs, of which one command can make thousands.
    Oversight = 4,
}

impl Class {
    const COUNT: u64 = 5;

    fn of(event: &Event) -> Self {
        use EventKind::{JobEntered, NodeCertified, SecretRemoved, SecretSet, StorageWritten};
        match event.kind() {
            NodeCertified => Self::Access,
            _ if event.by.is_none() => Self::News,
            JobEntered | SecretSet | SecretRemoved if event.by == event.user => Self::Access,
            JobEntered => Self::Admin,
            _ if event.job.is_some() && event.by != event.user => Self::Oversight,
            kind if kind == StorageWritten || event.job.is_some() => Self::Work,
            _ => Self::Admin,
        }
    }
}

#[derive(Clone, Default)]
pub struct EventFilter {
    pub after: u64,
    pub since: Option<Time>,
    pub job: Option<JobId>,
    pub node: Option<String>,
    /// Only what this user may see.
    pub user: Option<String>,
    pub only_calls: bool,
    pub by: Option<String>,
    pub limit: u32,
    pub newest_first: bool,
}

pub(super) fn add(database: &dyn Database, at: Time, event: &Event) -> Result<()> {
    let Event { id, job, user, node, by, .. } = event;
    let class = Class::of(event) as u32;
    database.execute(
        "INSERT INTO events VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)",
        values![
            *id,
            at,
            *job,
            user.as_deref(),
            node.as_deref(),
            json(event)?,
            class,
            by.as_deref()
        ],
    )?;
    if id.is_multiple_of(TRIM_EVERY) {
        let trim = "DELETE FROM events WHERE class = ?1 AND id <= \
                    (SELECT id FROM events WHERE class = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)";
        database.execute(trim, values![id / TRIM_EVERY % Class::COUNT, KEPT])?;
    }
    Ok(())
}

/// So that someone who is given the name of a removed user does not see theirs.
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
        ("class > ?", filter.only_calls.then_some(Value::from(Class::News as u32))),
        ("caller = ?", filter.by.clone().map(Value::from)),
        (r#"(job IS NULL AND class = 0) OR "user" = ?"#, filter.user.clone().map(Value::from)),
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
    fn a_flood_pushes_out_only_its_own_class() {
        let store = Sqlite::open(":memory:".as_ref()).unwrap();
        let call = |id, kind: EventKind, job, user: &str, by: &str| Event {
            id,
            kind: kind.into(),
            job,
            user: Some(user.into()),
            by: Some(by.into()),
            ..Event::default()
        };
        let by_admin = [
            call(1, EventKind::UserAdded, None, "", "root"),
            call(2, EventKind::JobEntered, Some(1), "ada", "root"),
            call(3, EventKind::SecretSet, None, "ada", "root"),
            call(4, EventKind::JobCancelled, Some(1), "ada", "root"),
        ];
        by_admin.iter().for_each(|event| add(&store, Time(0), event).unwrap());
        let floods = [
            Event { kind: EventKind::JobStarted.into(), job: Some(1), ..Event::default() },
            call(0, EventKind::JobSubmitted, Some(1), "ada", "ada"),
            call(0, EventKind::SecretSet, None, "ada", "ada"),
        ];
        let fill = "WITH RECURSIVE n (id) AS (SELECT ?1 + 1 UNION ALL SELECT id + 1 FROM n LIMIT ?2) \
                    INSERT INTO events SELECT id, id, 1, NULL, NULL, '{}', ?3, NULL FROM n";
        for flood in &floods {
            let (last, class) = (last_id(&store).unwrap(), Class::of(flood) as u32);
            store.execute(fill, values![last, KEPT + 1, class]).unwrap();
        }
        for id in (last_id(&store).unwrap() + 1..).take((TRIM_EVERY * Class::COUNT) as usize) {
            add(&store, Time(0), &Event { id, ..floods[1].clone() }).unwrap();
        }
        let sizes = "SELECT count(*) FROM events GROUP BY class ORDER BY class";
        let sizes: Vec<_> = collect(&store, sizes, Vec::new(), |row| row[0].number()).unwrap();
        assert_eq!([sizes[0], sizes[2], sizes[3], sizes[4]], [KEPT as i64, KEPT as i64, 3, 1]);
        assert!((KEPT..KEPT + TRIM_EVERY * Class::COUNT).contains(&(sizes[1] as u64)));
        let filter = EventFilter { by: Some("root".into()), limit: 9, ..EventFilter::default() };
        assert_eq!(list(&store, &filter).unwrap().len(), 4);
    }
}
