//! How a job names the outputs of another as its own inputs.

use crate::{AfterMode, Invalid, Job, check_name, scalar::serde_as_text};
use std::{collections::BTreeMap, fmt, str::FromStr};

const MOST_INPUTS: usize = 64;

/// `JOB[/PATH]`.
#[derive(Clone, Debug, PartialEq)]
pub struct JobInput {
    pub job: JobRef,
    /// Within its `$RANQ_OUTPUT`, with no `.` or `..` in it. Empty for all of that.
    pub path: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobRef {
    Id(u64),
    /// Of a job in the same list. The scheduler puts that one's id in its place.
    Name(String),
}

impl JobInput {
    pub fn id(&self) -> Option<u64> {
        if let JobRef::Id(id) = self.job { Some(id) } else { None }
    }
}

impl FromStr for JobInput {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (job, path) = text.split_once('/').unwrap_or((text, ""));
        let parts = Vec::from_iter(path.split('/').filter(|part| !["", "."].contains(part)));
        if ["", ".", ".."].contains(&job) || job.trim() != job {
            return Err(format!(
                "`{text:.200}` names no job; write JOB or JOB/PATH, with an id or a name from the same list"
            ));
        } else if parts.contains(&"..") || text.contains(char::is_control) || text.len() > 1024 {
            return Err(format!(
                "`{text:.200}` must stay within that job's outputs, with no `..` and at most 1024 bytes"
            ));
        }
        let job = job.parse().map_or_else(|_| JobRef::Name(job.into()), JobRef::Id);
        Ok(Self { job, path: parts.join("/").trim_end().into() })
    }
}

impl fmt::Display for JobInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.job {
            JobRef::Id(id) => id.fmt(f)?,
            JobRef::Name(name) => f.write_str(name)?,
        }
        if self.path.is_empty() { Ok(()) } else { write!(f, "/{}", self.path) }
    }
}

serde_as_text!(JobInput);

fn in_variable(name: &str) -> String {
    name.to_ascii_uppercase().replace(['-', '.'], "_")
}

/// The variable that holds an input's path.
pub fn input_variable(name: &str) -> String {
    format!("RANQ_INPUT_{}", in_variable(name))
}

/// The variable of the mount through which an input on storage is read.
pub fn input_mount_variable(name: &str) -> String {
    format!("RANQ_OUTPUT_OF_{}", in_variable(name))
}

impl Job {
    /// The jobs of the same list that it waits for, each with the field that names it.
    pub fn needed_names(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let read = self.inputs.values().filter_map(|input| match &input.job {
            JobRef::Name(name) => Some(("inputs", name)),
            JobRef::Id(_) => None,
        });
        self.needs.iter().map(|name| ("needs", name)).chain(read)
    }

    pub(crate) fn check_inputs(&self) -> Result<(), Invalid> {
        let refuse = |why: String| Err(Invalid::new("inputs", why));
        if self.inputs.len() > MOST_INPUTS {
            return refuse(format!(
                "has more than {MOST_INPUTS} entries; name a folder above some"
            ));
        } else if !self.inputs.is_empty() && self.after_mode == Some(AfterMode::Any) {
            return refuse("waits for all of its jobs; leave out `after_mode: any`".into());
        }
        let mut names = BTreeMap::new();
        for name in self.inputs.keys() {
            check_name("input", name).or_else(|why| refuse(format!("is wrong: {why}")))?;
            let variable = input_variable(name);
            if let Some(other) = names.insert(variable.clone(), name) {
                return refuse(format!(
                    "has {other} and {name}, which are both ${variable}; rename one"
                ));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_input_is_a_job_and_a_path_within_its_outputs() {
        for (text, tidy) in [("17", "17"), ("17/./a//b/", "17/a/b"), ("prepare/x", "prepare/x")] {
            assert_eq!(text.parse::<JobInput>().unwrap().to_string(), tidy);
        }
        assert_eq!("17/a".parse::<JobInput>().unwrap().id(), Some(17));
        for text in ["", "/data", "./data", "17/../18", "17/a\n"] {
            assert!(text.parse::<JobInput>().is_err(), "{text}");
        }
    }
}
