//! What applying a pool file would change, field by field.

use ranq_spec::{Pool, did_you_mean};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

/// Lines for a person. `pools` are those that the cluster has.
pub fn describe(pools: &[Pool], new: &Pool) -> Vec<String> {
    let name = &new.name;
    let Some(old) = pools.iter().find(|pool| pool.name == *name) else {
        let hint = did_you_mean(name, pools.iter().map(|pool| &*pool.name));
        let bare = Pool { name: name.clone(), ..Pool::default() };
        return [vec![format!("pool {name} is new{hint}")], differences(&bare, new)].concat();
    };
    let mut lines = differences(old, new);
    if lines.is_empty() && old.checks != new.checks {
        lines.push("  ~ checks: their order".into());
    }
    let title = if lines.is_empty() { ": nothing changes" } else { " changes:" };
    [vec![format!("pool {name}{title}")], lines].concat()
}

fn differences(old: &Pool, new: &Pool) -> Vec<String> {
    let (old, new) = (fields(old), fields(new));
    let mut lines = Vec::new();
    for path in BTreeSet::from_iter(old.keys().chain(new.keys())) {
        let (old, new) = (old.get(path), new.get(path));
        match (old, new) {
            _ if old == new => {}
            _ if old.iter().chain(&new).any(|text| text.contains('\n')) => {
                let mark = if old.is_none() {
                    '+'
                } else if new.is_none() {
                    '-'
                } else {
                    '~'
                };
                lines.push(format!("  {mark} {path}:"));
                lines.extend(changed_lines(old.map_or("", |it| it), new.map_or("", |it| it)));
            }
            (Some(old), Some(new)) => lines.push(format!("  ~ {path}: {old} -> {new}")),
            (Some(old), None) => lines.push(format!("  - {path}: {old}")),
            (None, new) => lines.extend(new.map(|new| format!("  + {path}: {new}"))),
        }
    }
    lines
}

/// Of two scripts, what lies between the start and the end that they share.
fn changed_lines(old: &str, new: &str) -> Vec<String> {
    let (old, new) = (Vec::from_iter(old.lines()), Vec::from_iter(new.lines()));
    let start = old.iter().zip(&new).take_while(|(a, b)| a == b).count();
    let (old, new) = (&old[start..], &new[start..]);
    let end = old.iter().rev().zip(new.iter().rev()).take_while(|(a, b)| a == b).count();
    let marked = |(mark, lines): (char, &[&str])| {
        Vec::from_iter(lines[..lines.len() - end].iter().map(|line| format!("      {mark} {line}")))
    };
    [('-', old), ('+', new)].into_iter().flat_map(marked).collect()
}

/// Each value as text, by a path such as `limits.gpus`.
fn fields(pool: &Pool) -> BTreeMap<String, String> {
    let mut file = json!(pool);
    let mut checks = BTreeMap::new();
    for check in &pool.checks {
        let mut fields = json!(check);
        fields["name"] = Value::Null;
        checks.insert(&check.name, fields);
    }
    file["checks"] = json!(checks);
    let (mut found, mut left) = (BTreeMap::new(), vec![(String::new(), file)]);
    while let Some((path, value)) = left.pop() {
        let dot = if path.is_empty() { "" } else { "." };
        match value {
            Value::Null => {}
            Value::Object(map) => left
                .extend(map.into_iter().map(|(key, value)| (format!("{path}{dot}{key}"), value))),
            Value::String(text) if !text.is_empty() => drop(found.insert(path, text)),
            other => drop(found.insert(path, other.to_string())),
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(text: &str) -> Pool {
        ranq_spec::Document::from_bytes("pool", text.as_bytes()).unwrap().parse().unwrap()
    }

    #[test]
    fn a_script_shows_only_its_changed_lines_and_a_check_goes_by_its_name() {
        let checks = |list: &[&str]| {
            let check = |name| format!("{{name: {name}, command: x, every: 1m}}");
            format!("checks: [{}]", Vec::from_iter(list.iter().map(check)).join(","))
        };
        let old = pool(&format!("name: a\nprep: \"a\\nb\\nc\"\n{}", checks(&["p", "q"])));
        let new = pool(&format!("name: a\nprep: \"a\\nB\\nc\"\n{}", checks(&["q"])));
        assert_eq!(
            describe(std::slice::from_ref(&old), &new),
            [
                "pool a changes:",
                "  - checks.p.command: x",
                "  - checks.p.every: 1m",
                "  - checks.p.time_limit: 1m",
                "  ~ prep:",
                "      - b",
                "      + B",
            ]
        );
        let turned = Pool { checks: old.checks.iter().rev().cloned().collect(), ..old.clone() };
        assert_eq!(describe(&[old], &turned)[1], "  ~ checks: their order");
    }
}
