//! Settles what a script leaves to the cluster: its pool, its nodes, its folder and its variables.

use super::{
    environment,
    place::{self, Shared},
    text, usage,
};
use crate::{
    Client,
    terminal::{say, warn},
};
use anyhow::Result;
use ranq_proto::v1;
use ranq_spec::{
    Count, Job, did_you_mean,
    foreign::slurm::{Bind, NodeSize, Variables, units::MAX_ARRAY_INDEX},
};
use std::path::Path;

/// Returns the job's private variables. A job that is no Slurm script is left as it is.
pub async fn admit(client: &Client, job: &mut Job, base: &Path) -> Result<Variables> {
    let Some(slurm) = &job.slurm else { return Ok(Variables::new()) };
    let was_placed = slurm.folder.is_some();
    let shared = settle(client, job, base).await?;
    match job.slurm.as_ref().is_some_and(|slurm| slurm.folder.is_some()) {
        true if was_placed => {}
        true => say(&place::in_place(job)),
        false => place::send_folder(job, base)?,
    }
    bind_mounts(job, &shared)?;
    let private = environment::pack(job)?;
    describe(job, base)?;
    job.check()?;
    Ok(private)
}

/// Chooses the pool and the number of nodes, and has the job run in place if it can. A repeat changes nothing.
pub(super) async fn settle(client: &Client, job: &mut Job, base: &Path) -> Result<Vec<Shared>> {
    let Some(slurm) = &mut job.slurm else { return Ok(Vec::new()) };
    let (others, constraint) = (std::mem::take(&mut slurm.other_pools), slurm.constraint.take());
    let (request, is_placed) = (slurm.request.take(), slurm.folder.is_some());
    let pools = client.retry(async || client.pools().await).await?;
    let names = Vec::from_iter([job.pool.clone()].into_iter().chain(others));
    let find = |name: &String| {
        pools.iter().find(|pool| pool.name == *name).ok_or_else(|| {
            let hint = did_you_mean(name, pools.iter().map(|pool| &*pool.name));
            usage(format!(
                "invalid partition specified: {name}; a partition is one of `ranq pools`{hint}"
            ))
        })
    };
    let mut choices = names.iter().map(find).collect::<Result<Vec<_>>>()?;
    // If all of them refuse the user, the scheduler says so of the first.
    if choices.iter().any(|pool| !pool.refuses_caller) {
        choices.retain(|pool| !pool.refuses_caller);
    }
    let needs_nodes = request.is_some() || constraint.is_some() || choices.len() > 1;
    let nodes = if needs_nodes { client.nodes("").await? } else { Vec::new() };
    let in_pool = |pool: &v1::Pool| {
        let mut job = Job { pool: pool.name.clone(), ..job.clone() };
        let mut nodes = Vec::from_iter(nodes.iter().filter(|node| node.pool == pool.name));
        let unmatched = constrain(constraint.as_deref().unwrap_or_default(), &mut job, &mut nodes);
        let sizes = Vec::from_iter(nodes.iter().flat_map(|node| &node.hardware).map(size_of));
        request.iter().for_each(|request| request.fit(&mut job, &sizes));
        let suitable = sizes.iter().filter(|size| size.holds(&job)).count() as u32;
        (job.nodes <= Count::Exactly(suitable), job, unmatched)
    };
    let mut pool = choices[0];
    let mut chosen = in_pool(pool);
    for other in &choices[1..] {
        if let Some(better) = (!chosen.0).then(|| in_pool(other)).filter(|it| it.0) {
            (pool, chosen) = (other, better);
        }
    }
    *job = chosen.1;
    for features in chosen.2 {
        warn(&format!(
            "--constraint={features} is ignored: no node of pool {} has such a label",
            job.pool
        ));
    }
    let shared = place::shared_folders(client, job, pool).await?;
    if !is_placed {
        place::try_in_place(job, base, &shared)?;
    }
    Ok(shared)
}

fn size_of(hardware: &v1::Hardware) -> NodeSize {
    NodeSize {
        cpus: hardware.cpus,
        gpus: hardware.offered_gpus().count() as u32,
        memory: hardware.memory_bytes,
    }
}

/// The features that a node's label stands for.
pub(super) fn feature<'a>((name, value): (&'a String, &'a String)) -> &'a str {
    if ["true", "yes", "1"].contains(&value.as_str()) { name } else { value }
}

/// Turns features into labels, and returns those that no node has.
fn constrain(constraint: &str, job: &mut Job, nodes: &mut Vec<&v1::Node>) -> Vec<String> {
    let mut unmatched = Vec::new();
    let labels = Vec::from_iter(nodes.iter().flat_map(|node| &node.labels));
    for choices in constraint.split(['&', ',']).filter(|choices| !choices.is_empty()) {
        match choices
            .split('|')
            .find_map(|wanted| labels.iter().find(|label| feature(**label) == wanted))
        {
            Some(&(name, value)) => drop(job.labels.insert(name.clone(), value.clone())),
            None => unmatched.push(choices.to_owned()),
        }
    }
    nodes
        .retain(|node| job.labels.iter().all(|(name, value)| node.labels.get(name) == Some(value)));
    unmatched
}

/// A container has the job's storage already. Any other mount is a flag that the pool must allow.
fn bind_mounts(job: &mut Job, shared: &[Shared]) -> Result<()> {
    let Some(slurm) = job.slurm.as_ref().filter(|_| job.image.is_some()) else { return Ok(()) };
    for bind in Bind::list(&slurm.container_mounts.join(",")).map_err(usage)? {
        let source = match &slurm.folder {
            _ if bind.source.starts_with('/') => bind.source.clone().into(),
            Some(folder) => {
                Path::new(folder).join(&bind.source).components().collect::<std::path::PathBuf>()
            }
            None => {
                return Err(usage(format!(
                    "--container-mounts={}:{} needs the script's folder on a storage that the pool mounts; \
                     the container starts in the copy that is sent, so leave that mount out",
                    bind.source, bind.target
                )));
            }
        };
        if source != Path::new(&bind.target)
            || !shared.iter().any(|it| source.starts_with(&it.path))
        {
            let mode = if bind.read_only { ",ro" } else { "" };
            let flag = format!(
                "--mount=type=bind,source={},destination={}{mode}",
                source.display(),
                bind.target
            );
            if !job.container_options.contains(&flag) {
                job.container_options.push(flag);
            }
        }
    }
    Ok(())
}

/// Notes where the job came from, which only its submitter knows.
fn describe(job: &mut Job, base: &Path) -> Result<()> {
    let last = job.task_count().map(|count| job.task_index_at(count - 1));
    if last.is_none_or(|last| last > MAX_ARRAY_INDEX) {
        return Err(usage(format!(
            "a script's tasks are an array, with indices up to {MAX_ARRAY_INDEX}; use --array"
        )));
    }
    let Some(slurm) = &mut job.slurm else { return Ok(()) };
    let mut set = |name: &str, value: String| slurm.variables.insert(name.into(), value);
    set("SLURM_SUBMIT_HOST", nix::unistd::gethostname()?.to_string_lossy().into());
    if slurm.folder.is_some() {
        set("SLURM_SUBMIT_DIR", text(place::submit_folder(base)?.as_os_str())?);
    }
    Ok(())
}
