//! Which fields of a job can still change, and how much more time a running one may have.

use crate::core::{
    model::{Attempt, Job, Millis, Refusal, Time},
    tables::Tables,
};
use ranq_spec::Duration;
use serde_json::{Map, Value};
use std::collections::BTreeSet;

/// The scheduler alone acts on these, but for the time limit, which it passes on.
const WHILE_RUNNING: [&str; 7] =
    ["time_limit", "retries", "continuations", "parallel", "name", "priority", "hold"];
/// Its files, its tasks and what other jobs know of it were settled at its submission.
const NEVER: [&str; 11] = [
    "send",
    "inputs",
    "array",
    "sweep",
    "sweep_mode",
    "sweep_samples",
    "sweep_seed",
    "each_file",
    "after_each",
    "needs",
    "output_to",
];
const ORDER: [&str; 7] =
    ["after", "after_any", "after_start", "after_failure", "after_mode", "singleton", "name"];

/// A job's file with some fields replaced.
pub struct Update {
    pub spec: ranq_spec::Job,
    /// Those whose values differ. A new `%N` of an array counts as `parallel`.
    changed: BTreeSet<String>,
}

fn fields_of(spec: &ranq_spec::Job) -> Map<String, Value> {
    if let Value::Object(fields) = serde_json::json!(spec) { fields } else { Map::new() }
}

impl Update {
    /// Null sets a field to its default.
    pub fn of(old: &ranq_spec::Job, changes: &Map<String, Value>) -> Result<Self, Refusal> {
        let read = |fields| serde_json::from_value::<ranq_spec::Job>(Value::Object(fields));
        let (before, usual) = (fields_of(old), fields_of(&ranq_spec::Job::default()));
        let mut fields = before.clone();
        for (name, value) in changes {
            fields.remove(name);
            let value = Some(value).filter(|value| !value.is_null()).or(usual.get(name));
            if let Some(value) = value {
                read(Map::from_iter([(name.clone(), value.clone())])).map_err(|why| {
                    Refusal::Invalid(format!("`{name:.60}` is wrong: {:.300}", why.to_string()))
                })?;
                fields.insert(name.clone(), value.clone());
            }
        }
        let mut spec = read(fields).map_err(|why| Refusal::Invalid(why.to_string()))?;
        if changes.get("parallel").is_some_and(|it| !it.is_null()) && !changes.contains_key("array")
        {
            spec.array.iter_mut().for_each(|array| array.parallel = None);
        }
        spec.check().map_err(|why| Refusal::Invalid(why.to_string()))?;
        let after = fields_of(&spec);
        let differs = |name: &&String| before.get(*name) != after.get(*name);
        let mut changed =
            BTreeSet::from_iter(before.keys().chain(after.keys()).filter(differs).cloned());
        let indices = |spec: &ranq_spec::Job| {
            spec.array.clone().map(|mut array| {
                array.parallel = None;
                array
            })
        };
        if indices(old) == indices(&spec) && changed.remove("array") {
            changed.insert("parallel".into());
        }
        Ok(Self { spec, changed })
    }

    /// The names of the fields that it changes, if there are any.
    pub fn fields(&self) -> Option<String> {
        let names = Vec::from_iter(self.changed.iter().map(|name| format!("`{name}`")));
        (!names.is_empty()).then(|| names.join(", "))
    }

    pub fn changes(&self, field: &str) -> bool {
        self.changed.contains(field)
    }

    pub fn changes_order(&self) -> bool {
        ORDER.iter().any(|field| self.changes(field) && (*field != "name" || self.spec.singleton))
    }

    /// The first field that bears on what the job runs, or where.
    pub fn deep_change(&self) -> Option<&str> {
        self.changed.iter().map(String::as_str).find(|field| !WHILE_RUNNING.contains(field))
    }

    pub fn check_fields(&self, job: &Job) -> Result<(), Refusal> {
        let id = job.id;
        let again = format!("`ranq rerun {id}` submits it again with other flags");
        if let Some(field) = NEVER.iter().find(|field| self.changes(field)) {
            Err(Refusal::Invalid(format!("`{field}` cannot be changed; {again}")))
        } else if self.changes_order() && !job.spec.after_each.is_empty() {
            Err(Refusal::Invalid(format!(
                "a job with `after_each` keeps its dependencies; {again}"
            )))
        } else if job.live.running == 0 {
            Ok(())
        } else if let Some(field) = self.deep_change().or(self.changes_order().then_some("name")) {
            Err(Refusal::NotNow(format!(
                "job {id} is running, so `{field}` cannot be changed; `ranq hold {id}` and \
                 `ranq requeue {id}` put it back in the queue"
            )))
        } else if self.changes("time_limit") && self.spec.time_limit.is_none() {
            Err(Refusal::NotNow(format!(
                "job {id} is running, and so must keep a `time_limit`; give a long one"
            )))
        } else {
            Ok(())
        }
    }
}

/// When an attempt with this file must have left its nodes.
pub fn end_of(attempt: &Attempt, spec: &ranq_spec::Job) -> Option<Time> {
    Some(attempt.started_at + Millis::from(spec.time_limit?) + spec.grace.into())
}

/// Refuses a longer time limit that would hold a node which is kept for the pool's next job.
pub fn check_reservation(
    t: &Tables,
    (job, attempt): (&Job, &Attempt),
    spec: &ranq_spec::Job,
) -> Result<(), Refusal> {
    let kept = t.jobs.queue().reservation(&spec.pool).filter(|kept| kept.job != job.id);
    let kept = kept.filter(|kept| attempt.held_shares().any(|it| kept.nodes.contains(&it.node)));
    let Some((kept, old_end)) = kept.zip(end_of(attempt, &job.spec)) else { return Ok(()) };
    let latest = kept.not_before.max(old_end);
    if end_of(attempt, spec).is_some_and(|end| end <= latest) {
        return Ok(());
    }
    let most = (latest - attempt.started_at).to_wire().saturating_sub(spec.grace.millis());
    Err(Refusal::NotNow(format!(
        "a `time_limit` above {} would delay job {}, which is next on its nodes; \
         an admin can allow that, and `--continuations` lets it go on later",
        Duration::from_secs(most / 1000),
        kept.job
    )))
}
