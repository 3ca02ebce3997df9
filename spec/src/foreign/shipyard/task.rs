//! One task, as a job.

use super::{Fields, Notes, Read, duration, is_one_command, jobs::Ids, pool::Shape, site::Site};
use crate::{
    Command, Count, Fabric, Job,
    foreign::shell::{BATCH_VARIABLES, literal},
};

const FOLDERS: &str = r#"export AZ_BATCH_NODE_ROOT_DIR="$TMPDIR/batch" AZ_BATCH_TASK_WORKING_DIR="$PWD"
export AZ_BATCH_NODE_SHARED_DIR="$AZ_BATCH_NODE_ROOT_DIR/shared" AZ_BATCH_NODE_STARTUP_DIR="$AZ_BATCH_NODE_ROOT_DIR/startup"
export AZ_BATCH_TASK_DIR="$AZ_BATCH_NODE_ROOT_DIR/task" AZ_BATCH_JOB_PREP_DIR="$AZ_BATCH_NODE_ROOT_DIR/prep"
export AZ_BATCH_TASK_SHARED_DIR="$AZ_BATCH_TASK_DIR" AZ_BATCH_JOB_PREP_WORKING_DIR="$AZ_BATCH_JOB_PREP_DIR/wd"
export AZ_BATCH_TASK_USER="$USER" AZ_BATCH_NODE_IS_DEDICATED=true
set -- $(echo "$RANQ_ADDRESSES" | tr , ' ')
export CCP_NODES="$#$(printf ' %s 1' "$@")"
set --
mkdir -p "$AZ_BATCH_NODE_SHARED_DIR" "$AZ_BATCH_NODE_STARTUP_DIR" "$AZ_BATCH_TASK_DIR" "$AZ_BATCH_JOB_PREP_WORKING_DIR"
ln -s "$PWD" "$AZ_BATCH_TASK_DIR/wd""#;

pub struct Task<'a> {
    pub job: Job,
    pub pool: &'a Shape,
    pub site: &'a Site,
    pub unique: &'a str,
    pub notes: &'a mut Notes,
    /// Lines for every node. The first that fails ends the job.
    pub prep: Vec<String>,
    /// Lines for the first node, before and after the command. `$code` is its exit code.
    pub before: Vec<String>,
    pub after: Vec<String>,
    /// Whether `$AZ_BATCH_TASK_DIR` must have stdout.txt and stderr.txt.
    pub keeps_logs: bool,
}

impl<'a> Task<'a> {
    pub fn new(pool: &'a Shape, site: &'a Site, unique: &'a str, notes: &'a mut Notes) -> Self {
        let job = Job { pool: pool.name.clone(), exclusive: !pool.shares_nodes, ..Job::default() };
        let prep = ["set -e", BATCH_VARIABLES, FOLDERS].map(String::from).into();
        Self {
            job,
            pool,
            site,
            unique,
            notes,
            prep,
            before: Vec::new(),
            after: Vec::new(),
            keeps_logs: false,
        }
    }

    pub fn read(mut self, fields: &mut Fields, job_id: &str, ids: &mut Ids) -> Read<Job> {
        self.read_limits(fields)?;
        self.job.env.extend([
            ("AZ_BATCH_JOB_ID".into(), job_id.into()),
            ("AZ_BATCH_POOL_ID".into(), self.pool.name.clone()),
        ]);
        for key in ["job.environment_variables", "environment_variables"] {
            self.job.env.extend(fields.part(key)?.all_texts()?);
        }
        let command = fields.text("command")?.unwrap_or_default();
        let (id, command) = match (fields.child("task_factory")?, fields.text("id")?) {
            (Some(mut factory), given) => {
                let (id, command) = self.read_factory(&mut factory, &command, ids)?;
                (given.unwrap_or(id), command)
            }
            (None, given) => {
                ids.next += u32::from(given.is_none());
                let id = given
                    .unwrap_or_else(|| format!("{}{:02$}", ids.prefix, ids.next - 1, ids.width));
                self.job.env.insert("AZ_BATCH_TASK_ID".into(), id.clone());
                (id, literal(&command))
            }
        };
        self.job.name = Some(format!("{job_id}/{id}"));
        self.read_data(fields)?;
        self.read_preparation(fields)?;
        let container = self.read_container(fields)?;
        let line = match fields.child("multi_instance")? {
            Some(mut multi) => self.multi_instance(&mut multi, &container, &command)?,
            None => container.line(&command),
        };
        Ok(self.finish(&line))
    }

    fn read_limits(&mut self, fields: &mut Fields) -> Read<()> {
        let by_old_name =
            fields.switch("gpu")?.map(|wanted| if wanted { "all" } else { "disable" }.into());
        self.job.gpus = match fields.text("gpus")?.or(by_old_name).as_deref().unwrap_or("all") {
            "all" if self.job.exclusive => Count::All,
            "all" if self.pool.has_gpus => {
                self.notes.warnings.push(
                    "tasks share nodes in this pool, so each gets one GPU and not all".into(),
                );
                Count::Exactly(1)
            }
            "all" | "disable" => Count::Exactly(0),
            number => Count::Exactly(number.parse().map_err(|_| {
                format!(
                    "{} must be all, disable or a number; ranq chooses the devices",
                    fields.name("gpus")
                )
            })?),
        };
        if fields.switch("infiniband")? == Some(false) {
            self.job.fabric = Fabric::Tcp;
        }
        // -1 was for ever.
        self.job.retries = fields
            .whole::<i64>("max_task_retries")?
            .map_or(0, |retries| u32::try_from(retries).unwrap_or(u32::MAX).min(1000));
        self.job.time_limit = duration(fields, "max_wall_time")?;
        self.job.priority = fields
            .text("job.priority")?
            .unwrap_or("0".into())
            .parse()
            .map_err(|why| format!("`priority`: {why}"))?;
        let mut options = fields.part("exit_conditions")?.part("default")?.part("exit_options")?;
        for (key, usual) in [("job_action", "none"), ("dependency_action", "block")] {
            if options.text(key)?.is_some_and(|action| action != usual) {
                self.notes.refusals.push(format!("{} can only be `{usual}`; a ranq job file has `after_any` for a job that runs whatever happened", options.name(key)));
            }
        }
        fields.ignore(&["retention_time"], "a job is kept until `ranq rm`");
        Ok(())
    }

    fn read_preparation(&mut self, fields: &mut Fields) -> Read<()> {
        match fields.part("job.job_preparation")?.text("command")? {
            Some(text) if text.starts_with("docker pull ") && is_one_command(&text) => {
                self.notes
                    .warnings
                    .push("`job_preparation` is ignored: ranq pulls the image itself".into());
            }
            Some(text) => {
                self.notes.warnings.push(
                    "`job_preparation` runs in each task's container, and not on the host".into(),
                );
                self.prep.push(format!(
                    "(cd \"$AZ_BATCH_JOB_PREP_WORKING_DIR\"; set +e; eval {})",
                    literal(&text)
                ));
            }
            None => {}
        }
        Ok(())
    }

    fn finish(mut self, line: &str) -> Job {
        let logs = if self.keeps_logs {
            // Through pipes, so that the files are whole before they are copied.
            let tee = |name| format!("tee \"$AZ_BATCH_TASK_DIR/{name}.txt\"");
            format!(
                "{{ {{ (\n{line}\n) 3>&-; echo $? >\"$TMPDIR/code\"; }} 2>&1 >&3 | {} >&2; }} 3>&1 | {}\ncode=$(cat \"$TMPDIR/code\")",
                tee("stderr"),
                tee("stdout")
            )
        } else {
            format!("(\n{line}\n)\ncode=$?")
        };
        let mut lines = Vec::from_iter(self.before.iter().map(|line| format!("{line} || exit")));
        match self.after.is_empty() {
            true => lines.push(line.into()),
            false => lines.extend(
                [logs]
                    .into_iter()
                    .chain(self.after)
                    .chain(["[ $code != 0 ] || exit ${lost:-0}\nexit $code".into()]),
            ),
        }
        self.job.prep = Some(Command::Script(self.prep.join("\n") + "\n"));
        self.job.command = Command::Script(lines.join("\n") + "\n");
        self.job
    }
}
