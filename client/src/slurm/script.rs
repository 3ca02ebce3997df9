//! A script as a job that is ready to be submitted.

use super::{environment, usage};
use crate::{job_args::LoadedJobs, job_flags::Flags, terminal::warn};
use anyhow::Result;
use ranq_spec::{
    Document, Job,
    foreign::{
        Translated,
        slurm::{Script, find_container, getopt::Options, read_script},
    },
};
use std::path::Path;

/// For `ranq run`, `submit` and `check`.
pub fn load_script(
    document: &Document,
    path: &Path,
    arguments: &[String],
    mut flags: Flags,
) -> Result<LoadedJobs> {
    if flags.command.is_some() {
        return Err(usage("a script is the job's command; leave out --command".into()));
    }
    // The script's other numbers depend on this one.
    let mut options = Options::default();
    flags.nodes.take().into_iter().for_each(|nodes| options.set("nodes", nodes.to_string()));
    let variables = &environment::own();
    let (mut job, _) = read_script(Script { document, arguments, options, variables })?;
    let written = job.spec.clone();
    flags.apply(&mut job.spec);
    job.spec.check()?;
    let size = |job: &Job| (job.gpus, job.cpus, job.memory, job.ranks, job.ranks_per_node);
    let is_resized = size(&job.spec) != size(&written);
    let counts_tasks =
        (job.spec.ranks, job.spec.ranks_per_node) != (written.ranks, written.ranks_per_node);
    if counts_tasks {
        return Err(usage("a script counts its tasks itself; give --ntasks or --ntasks-per-node in it, or to `ranq slurm sbatch`".into()));
    }
    if let Some(slurm) = &mut job.spec.slurm {
        slurm.request.take_if(|_| is_resized);
        slurm.other_pools.retain(|_| job.spec.pool == written.pool);
    }
    Ok(finish(job, Some(path), warn))
}

/// Looks for its container, and tells of what was passed over.
pub(super) fn finish(job: Translated<Job>, path: Option<&Path>, warn: impl Fn(&str)) -> LoadedJobs {
    let Translated { mut spec, mut notes } = job;
    find_container(&mut spec, &environment::own(), &mut notes);
    if let Some((slurm, path)) = spec.slurm.as_mut().zip(path) {
        slurm.path = std::path::absolute(path).ok().map(|path| path.to_string_lossy().into());
    }
    notes.warnings.iter().for_each(|warning| warn(warning));
    LoadedJobs { specs: vec![spec], base: ".".into(), names_nodes: true, notes: Some(notes) }
}
