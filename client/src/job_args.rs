//! A job from the command line: a file, flags that win over it, or both.

use crate::{Usage, foreign::ForeignArgs, job_flags::Flags, slurm, terminal::warn};
use anyhow::Result;
use ranq_spec::{
    Command, Document, FileError, Job, Pool, did_you_mean,
    foreign::{Notes, SizedPool, Translated, slurm::is_script},
    in_order, job_schema, pool_schema,
};
use serde::de::{DeserializeOwned, IgnoredAny};
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

#[derive(clap::Args)]
pub struct JobArgs {
    /// A job file, YAML or JSON, a Slurm script with its arguments, a Batch AI job.json, or a Shipyard folder
    #[arg(value_name = "FILE")]
    file: Vec<PathBuf>,
    /// The command to run, as it is, with no shell
    #[arg(last = true, value_name = "COMMAND", conflicts_with = "command")]
    argv: Vec<String>,
    #[command(flatten)]
    foreign: ForeignArgs,
    #[command(flatten)]
    flags: Flags,
}

pub struct LoadedJobs {
    /// Each comes after those that it needs.
    pub specs: Vec<Job>,
    /// What the paths in `send` are relative to.
    pub base: PathBuf,
    pub names_nodes: bool,
    /// Set if they came from another tool's files.
    pub notes: Option<Notes>,
}

impl JobArgs {
    fn only_file(&self) -> Option<&Path> {
        self.file.first().filter(|_| self.file.len() == 1).map(PathBuf::as_path)
    }

    /// Set if the file is a Batch AI cluster's.
    pub fn cluster(&self) -> Result<Option<Translated<SizedPool>>> {
        self.only_file().map_or(Ok(None), |path| self.foreign.read_cluster(path, None))
    }

    /// Set if the file is a pool's. It has no command, and its fields are more like a pool's than a job's.
    pub fn pool(&self) -> Result<Option<Pool>> {
        let has_command = !self.argv.is_empty() || self.flags.command.is_some();
        // A pipe can be read only once.
        let path = self.only_file().filter(|path| path.is_file() && !has_command);
        let Some(document) = path.and_then(|path| Document::open(path).ok()) else {
            return Ok(None);
        };
        let given = match document.parse::<BTreeMap<String, IgnoredAny>>() {
            Ok(given) => given,
            // As a job it would fail earlier, at a pool's field, which hides the real mistake.
            Err(error) => {
                let is_same = |other: FileError| other.to_string() == error.to_string();
                let is_pool = document.parse::<Pool>().is_err_and(is_same)
                    && !document.parse::<Job>().is_err_and(is_same);
                return if is_pool { Err(error.into()) } else { Ok(None) };
            }
        };
        if given.is_empty() || given.contains_key("command") || given.contains_key("roles") {
            return Ok(None);
        }
        let (of_pool, of_job) = (pool_schema(), job_schema());
        let (of_pool, of_job) = (fields_in(&of_pool), fields_in(&of_job));
        // A field that is misspelt counts as the one that it is nearest to.
        let count = |fields: &[&str]| {
            let is_among = |key: &&String| {
                let nearest = did_you_mean(key, of_pool.iter().chain(&of_job).copied());
                !nearest.is_empty() && nearest == did_you_mean(key, fields.iter().copied())
            };
            given.keys().take(100).filter(is_among).count()
        };
        let is_pool = count(&of_pool) > count(&of_job) || document.parse::<Pool>().is_ok();
        Ok(is_pool.then(|| document.parse_checked(Pool::check)).transpose()?)
    }

    pub fn load(self) -> Result<LoadedJobs> {
        // It may be a pipe, which can be read only once.
        let opened = self.file.first().map(|path| Document::open(path));
        if let Some(Ok(document)) = &opened
            && is_script(document)
        {
            let mut arguments = self.file[1..]
                .iter()
                .map(|it| slurm::text(it.as_os_str()))
                .collect::<Result<Vec<_>>>()?;
            arguments.extend(self.argv);
            return slurm::load_script(document, &self.file[0], &arguments, self.flags);
        }
        let foreign = self.only_file().map_or(Ok(None), |path| self.foreign.read_jobs(path));
        let within = self.only_file().map(|folder| folder.join("job.yaml"));
        if let Some(own) = within.filter(|file| foreign.is_err() && reads_as::<Job>(file)) {
            Err(Usage(format!(
                "only Shipyard's jobs are given as a folder; give {}",
                own.display()
            )))?;
        }
        if let Some(Translated { spec, notes }) = foreign? {
            notes.warnings.iter().for_each(|warning| warn(warning));
            if !self.argv.is_empty()
                || self.flags.command.is_some()
                || self.flags.prep.is_some()
                || self.flags.nodes.is_some()
            {
                Err(Usage("another tool's job keeps its commands and nodes; edit its file, or what `ranq check` prints".into()))?;
            }
            let specs = self.flags.apply_to_each(spec)?;
            return Ok(LoadedJobs {
                specs,
                base: ".".into(),
                names_nodes: true,
                notes: Some(notes),
            });
        }
        let Self { file, argv, mut flags, .. } = self;
        let folder = file.first().and_then(|path| path.parent()).filter(|_| flags.send.is_empty());
        let base = Path::new(".").join(folder.unwrap_or(Path::new("")));
        let is_program = |path: &Path| {
            !path.extension().is_some_and(|end| {
                ["yaml", "yml", "json"].map(Into::into).contains(&end.to_owned())
            })
        };
        let as_command = || {
            let words: Vec<_> = file.iter().map(|word| word.to_string_lossy()).collect();
            format!("to run a command, put `--` before it: `-- {}`", words.join(" "))
        };
        let (document, mut spec): (_, Job) = match (&file[..], opened) {
            ([], _) if argv.is_empty() && flags.command.is_none() => {
                Err(Usage("give a job file, or `--` and a command".into()))?
            }
            ([], _) => (None, Job::default()),
            ([path], Some(opened)) => match opened {
                Ok(list) if list.is_list() && argv.is_empty() && flags.command.is_none() => {
                    let specs = flags.apply_to_each(list.parse()?)?;
                    return Ok(LoadedJobs { specs, base, names_nodes: true, notes: None });
                }
                opened => match opened.and_then(|document| Ok((document.parse()?, document))) {
                    Ok((spec, document)) => (Some(document), spec),
                    Err(error) if is_program(path) => {
                        Err(Usage(format!("{error}\n{}", as_command())))?
                    }
                    Err(error) if reads_as::<Pool>(path) => Err(Usage(format!(
                        "{error}\nif this is a pool's file, give it to `ranq pool apply`"
                    )))?,
                    Err(error) => Err(error)?,
                },
            },
            _ => Err(Usage(format!("give one job file; {}", as_command())))?,
        };
        let in_file = document
            .as_ref()
            .and_then(|document| document.parse::<BTreeMap<String, IgnoredAny>>().ok());
        let names_nodes =
            flags.nodes.is_some() || in_file.is_some_and(|fields| fields.contains_key("nodes"));
        let from_file = serde_json::json!(spec);
        if let Some(command) = flags
            .command
            .take()
            .map(Command::Script)
            .or((!argv.is_empty()).then_some(Command::Argv(argv)))
        {
            spec.command = command;
        }
        flags.apply(&mut spec);
        match (spec.check(), document) {
            (Ok(()), _) => {
                if let Some(file) = unsent_file(&spec, &base) {
                    warn(&format!(
                        "{file} is here, but nodes get only what is sent; add `--send {file}`"
                    ));
                }
                Ok(LoadedJobs { specs: in_order(vec![spec])?, base, names_nodes, notes: None })
            }
            (Err(invalid), Some(document))
                if from_file[invalid.field] == serde_json::json!(spec)[invalid.field] =>
            {
                Err(document.blame(&invalid).into())
            }
            (Err(invalid), _) => Err(invalid.into()),
        }
    }
}

fn fields_in(schema: &serde_json::Value) -> Vec<&str> {
    schema["properties"].as_object().into_iter().flatten().map(|(name, _)| &**name).collect()
}

fn reads_as<T: DeserializeOwned>(path: &Path) -> bool {
    Document::open(path).is_ok_and(|document| document.parse::<T>().is_ok())
}

/// One of ours that the command names, in a job whose working folder will be empty.
fn unsent_file<'a>(spec: &'a Job, base: &Path) -> Option<&'a String> {
    let Command::Argv(argv) = &spec.command else { return None };
    let is_bare = spec.send.is_empty() && spec.fetch.is_empty() && spec.prep.is_none();
    let is_ours =
        |word: &&String| word.contains('.') && !word.starts_with('/') && base.join(word).is_file();
    argv.iter().find(is_ours).filter(|_| is_bare)
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::{Args, FromArgMatches};
    use ranq_spec::RanksPerNode;

    fn load(args: &[&str]) -> Result<Job> {
        let matches = JobArgs::augment_args(clap::Command::new("x").no_binary_name(true))
            .try_get_matches_from(args)?;
        Ok(JobArgs::from_arg_matches(&matches)?.load()?.specs.remove(0))
    }

    #[test]
    fn every_field_is_a_flag_that_sets_it() {
        let unknown =
            Document::from_bytes("f", b"zzz: 1").unwrap().parse::<Job>().unwrap_err().to_string();
        let fields = unknown.lines().next().unwrap().split_once("the fields are ").unwrap().1;
        for field in fields.split(", ").filter(|field| !["roles", "needs", "slurm"].contains(field))
        {
            let flag = format!("--{}", field.replace('_', "-"));
            let mut base = vec!["--launch=mpi", "--command=base", "--gpus=1", "--image=base"];
            base.extend(match field {
                "sweep_mode" | "parallel" => &["--sweep=v=1"][..],
                "continuations" => &["--time-limit=1h"],
                "early_by" | "early_to" => &["--early-signal=USR1"],
                "after_each" => &["--array=0-1"],
                "after_mode" => &["--after=1"],
                "on_drained" => &["--on-nodes=n0"],
                "sweep_samples" | "sweep_seed" => {
                    &["--sweep=v=1", "--sweep-mode=random", "--sweep-samples=1"]
                }
                _ => &[],
            });
            base.retain(|other| field != "interactive" || *other != "--launch=mpi");
            base.retain(|other| !other.starts_with(&format!("{flag}=")));
            let values = [
                if field == "requeue" { "false" } else { "7" },
                "7G",
                "7m",
                "true",
                "leader",
                "keep",
                "ib",
                "INT",
                "A=b",
                "always",
                "zip",
                "outputs",
                "a=http://b",
                "a=7",
                "steps",
                "any",
            ]
            .into_iter();
            let mut jobs = values.filter_map(|value| {
                load(&[&base[..], &[&*format!("{flag}={value}")]].concat()).ok()
            });
            let job = jobs.next().unwrap_or_else(|| panic!("there is no {flag}"));
            assert_ne!(
                serde_json::json!(job)[field],
                serde_json::json!(Job::default())[field],
                "{flag} does nothing"
            );
        }
    }

    #[test]
    fn flags_win_and_variables_merge() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            "command: a\nexclusive: true\nranks_per_socket: 2\nenv: {A: 1, B: 1}",
        )
        .unwrap();
        let path = file.path().to_str().unwrap();
        let job =
            load(&[path, "--exclusive=false", "--ranks-per-node", "3", "-e", "B=2", "--", "b"])
                .unwrap();
        assert_eq!(
            (job.exclusive, job.ranks_per_socket, job.ranks_per_node),
            (false, None, Some(RanksPerNode::Exactly(3)))
        );
        assert_eq!(serde_json::json!(job.env), serde_json::json!({"A": "1", "B": "2"}));
        assert_eq!(job.command, Command::Argv(vec!["b".into()]));
    }
}
