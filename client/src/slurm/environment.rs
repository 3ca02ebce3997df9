//! The submitter's variables, on their way to the script.
//!
//! They travel as JSON, cut into a few of the job's private variables. So they reach the script
//! alone, and a PATH or an LD_PRELOAD among them cannot upset what starts it.

use super::usage;
use crate::terminal::warn;
use anyhow::{Context, Result};
use ranq_spec::{Job, foreign::slurm::Variables};
use serde::{Deserialize, Serialize};
use std::env;

const PART: &str = "__ranq_export_";
const PART_BYTES: usize = 100 << 10;
const MOST_BYTES: usize = 500 << 10;
/// The job's programs keep their caller's LD_PRELOAD here, out of ranq's way.
pub const PRELOAD: &str = "__ranq_preload";

/// These describe the submitter's shell or job, and would mislead the new job.
const NEVER_EXPORTED: [&str; 9] = [
    "RANQ_",
    "__ranq_",
    "SLURM_",
    "SLURMD_",
    "SRUN_DEBUG",
    "PMI_",
    "PMIX_",
    "PYXIS_",
    "CUDA_VISIBLE_DEVICES",
];
/// Users set these for the steps of the job that they submit.
const STEP_SETTINGS: [&str; 5] =
    ["SLURM_MPI_TYPE", "SLURM_KILL_BAD_EXIT", "SLURM_LABELIO", "SLURM_OVERLAP", "SLURM_EXACT"];
/// What ranq and launchers set in a job, for its own nodes and network.
const OF_A_JOB: [&str; 17] = [
    "OMPI_",
    "PRTE_",
    "HYDRA_",
    "I_MPI_HYDRA_",
    "I_MPI_FABRICS",
    "I_MPI_PERHOST",
    "I_MPI_PIN",
    "I_MPI_OFI_PROVIDER",
    "NCCL_SOCKET_IFNAME",
    "NCCL_IB_HCA",
    "NCCL_IB_PKEY",
    "NCCL_IB_DISABLE",
    "GLOO_SOCKET_IFNAME",
    "FI_TCP_IFACE",
    "UCX_NET_DEVICES",
    "UCX_IB_PKEY",
    "TMPDIR",
];

#[derive(Default, Serialize, Deserialize)]
pub struct Exported {
    /// The whole environment, or none of it.
    pub all: Variables,
    /// Those that `--export` names.
    pub named: Variables,
}

/// This process's variables, but for those that are not UTF-8.
pub fn own() -> Variables {
    let pairs = env::vars_os()
        .flat_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let mut variables = Variables::from_iter(pairs);
    if let Some(preload) = variables.remove(PRELOAD) {
        variables.insert("LD_PRELOAD".into(), preload);
    }
    variables
}

/// The private variables of a job. One whose folder is sent gets only those that it names.
pub fn pack(job: &mut Job) -> Result<Variables> {
    let Some(slurm) = &job.slurm else { return Ok(Variables::new()) };
    let (own, mut exported) = (own(), Exported::default());
    for name in slurm.export.iter().filter(|name| !["ALL", "NONE"].contains(&name.as_str())) {
        let value = job.env.remove(name).or_else(|| own.get(name).cloned());
        exported.named.extend(value.map(|value| (name.clone(), value)));
    }
    if slurm.folder.is_some()
        && (slurm.export.is_empty() || slurm.export.iter().any(|it| it == "ALL"))
    {
        for (name, _) in
            env::vars_os().filter(|it| it.0.to_str().is_none() || it.1.to_str().is_none())
        {
            warn(&format!("{} is not exported, since it is not UTF-8", name.display()));
        }
        exported.all = for_another_job(own);
        exported.all.retain(|name, _| !job.env.contains_key(name) && !job.secrets.contains(name));
    } else if slurm.export.iter().any(|it| it == "ALL") {
        warn("--export=ALL exports nothing to a script that runs in a copy; name each variable");
    }
    if exported.all.is_empty() && exported.named.is_empty() {
        return Ok(Variables::new());
    }
    let json = serde_json::to_string(&exported)?;
    if json.len() > MOST_BYTES {
        return Err(usage(
            "the environment is larger than 500 KiB; name what the script needs in --export".into(),
        ));
    }
    let (mut parts, mut rest) = (Variables::new(), &*json);
    while !rest.is_empty() {
        let part;
        (part, rest) = rest.split_at(rest.floor_char_boundary(PART_BYTES));
        parts.insert(format!("{PART}{}", parts.len()), part.into());
    }
    Ok(parts)
}

fn for_another_job(mut variables: Variables) -> Variables {
    let starts = |name: &str, starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let is_in_job = variables.contains_key("RANQ_JOB_DIR");
    let folders =
        ["RANQ_JOB_DIR", "RANQ_PYTHON_HOOK", "RANQ_CACHE"].map(|name| variables.get(name).cloned());
    let is_of_this_node =
        |text: &str| folders.iter().flatten().any(|it| !it.is_empty() && text.contains(it));
    variables.retain(|name, value| {
        if name.ends_with("PATH") && is_of_this_node(value) {
            *value = Vec::from_iter(value.split(':').filter(|it| !is_of_this_node(it))).join(":");
            return !value.is_empty();
        }
        let is_the_jobs = is_of_this_node(value) || (is_in_job && starts(name, &OF_A_JOB));
        !is_the_jobs && (!starts(name, &NEVER_EXPORTED) || STEP_SETTINGS.contains(&name.as_str()))
    });
    variables
}

/// Returns the names of the variables that carried them, too.
pub fn unpack() -> Result<(Exported, Vec<String>)> {
    let names = (0..).map(|number| format!("{PART}{number}"));
    let (names, json): (Vec<_>, String) =
        names.map_while(|name| env::var(&name).ok().map(|it| (name, it))).unzip();
    if names.is_empty() {
        return Ok(Default::default());
    }
    Ok((serde_json::from_str(&json).context("cannot read the exported variables")?, names))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_exports_nothing_that_is_its_own() {
        let variables = |text: &str| {
            Variables::from_iter(
                text.split(' ')
                    .flat_map(|it| it.split_once('='))
                    .map(|(a, b)| (a.into(), b.into())),
            )
        };
        let in_job = "RANQ_JOB_DIR=/j/1 RANQ_JOB_TOKEN=t PATH=/j/1/bin:/bin HOSTFILE=/j/1/hosts PMI_FD=3 \
                      RANQ_PYTHON_HOOK=/hook PYTHONPATH=/hook \
                      OMPI_MCA_plm=rsh SLURM_NTASKS=2 SLURM_MPI_TYPE=pmix TMPDIR=/tmp/x A=1";
        assert_eq!(
            for_another_job(variables(in_job)),
            variables("PATH=/bin SLURM_MPI_TYPE=pmix A=1")
        );
        let outside = variables("OMPI_MCA_plm=rsh TMPDIR=/tmp/x");
        assert_eq!(for_another_job(outside.clone()), outside);
    }
}
