//! The `%` patterns in the names of output files.

/// What Slurm writes for the index of a job that is no array.
const NO_INDEX: u32 = u32::MAX - 1;
const WIDEST: usize = 10;

/// The process that a file is named for.
#[derive(Clone, Debug, Default)]
pub struct Subject {
    pub job: u64,
    /// The array's id and the task's index.
    pub array: Option<(u64, u32)>,
    /// `None` for the script.
    pub step: Option<u32>,
    pub name: String,
    pub user: String,
    pub host: String,
    pub node: u32,
    pub task: u32,
}

pub fn expand(pattern: &str, subject: &Subject) -> String {
    // A backslash anywhere turns all patterns off.
    if pattern.contains('\\') {
        return pattern.replace('\\', "");
    }
    let (mut name, mut rest) = (String::new(), pattern);
    while let Some((fixed, after)) = rest.split_once('%') {
        let letters = after.trim_start_matches(|c: char| c.is_ascii_digit());
        let width = after[..after.len() - letters.len()].parse().unwrap_or(0).min(WIDEST);
        let padded = |number: u64| format!("{number:0width$}");
        let (array, index) = subject.array.unwrap_or((subject.job, NO_INDEX));
        let value = match (letters.chars().next(), subject.step) {
            (Some('%'), _) => "%".into(),
            (Some('A'), _) => padded(array),
            (Some('a'), _) => padded(index.into()),
            (Some('J'), Some(step)) => format!("{}.{step}", padded(subject.job)),
            (Some('j' | 'J'), _) => padded(subject.job),
            (Some('s'), step) => step.map_or("batch".into(), |step| padded(step.into())),
            (Some('N'), _) => subject.host.clone(),
            (Some('n'), _) => padded(subject.node.into()),
            (Some('t'), _) => padded(subject.task.into()),
            (Some('u'), _) => subject.user.clone(),
            (Some('x'), _) => subject.name.clone(),
            _ => {
                name.extend([fixed, "%"]);
                rest = after;
                continue;
            }
        };
        name.extend([fixed, &value]);
        rest = &letters[1..];
    }
    name + rest
}

/// Whether the tasks of a step each get a file of their own.
pub fn is_for_each_task(pattern: &str) -> bool {
    expand(pattern, &Subject::default())
        != expand(pattern, &Subject { task: 1, ..Subject::default() })
}

/// Whether the name differs between the nodes of a step.
pub fn is_for_each_node(pattern: &str) -> bool {
    let other = Subject { node: 1, host: "other".into(), ..Subject::default() };
    expand(pattern, &Subject::default()) != expand(pattern, &other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_are_slurms() {
        let script = Subject { job: 17, name: "a".into(), task: 3, ..Subject::default() };
        assert_eq!(
            expand("%x-%J.%s.%4t.%A_%a.%%.%é%", &script),
            "a-17.batch.0003.17_4294967294.%.%é%"
        );
        assert_eq!(expand("%J", &Subject { step: Some(2), ..script.clone() }), "17.2");
        assert_eq!(expand(r"\%j-%x", &script), "%j-%x");
    }
}
