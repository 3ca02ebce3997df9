//! From tasks, CPUs, GPUs and memory in Slurm's terms to what a job takes of each node.

use super::{Request, getopt::Options, units};
use crate::{Count, Job, RanksPerNode, Size};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeSize {
    pub cpus: u32,
    pub gpus: u32,
    pub memory: u64,
}

impl NodeSize {
    /// Whether its share of the job fits on it.
    pub fn holds(self, job: &Job) -> bool {
        let gpus = if let Count::Exactly(gpus) = job.gpus { gpus } else { 0 };
        job.cpus.unwrap_or(1) <= self.cpus
            && gpus <= self.gpus
            && job.memory.is_none_or(|memory| memory.0 <= self.memory)
    }
}

/// Sets the job's size.
pub fn read(
    options: &Options,
    job: &mut Job,
    warnings: &mut Vec<String>,
) -> Result<Request, String> {
    let count = |name| options.read(name, units::positive);
    let size = |name| options.read(name, units::memory).map(Option::flatten);
    if ["mem", "mem-per-cpu", "mem-per-gpu"].iter().filter(|name| options.has(name)).count() > 1 {
        return Err("--mem, --mem-per-cpu and --mem-per-gpu exclude each other; keep one".into());
    }
    job.memory = size("mem")?;
    let mut request = Request {
        tasks: count("ntasks")?,
        tasks_per_node: count("ntasks-per-node")?,
        cpus_per_task: count("cpus-per-task")?,
        cpus_per_gpu: count("cpus-per-gpu")?,
        least_cpus: count("mincpus")?,
        memory_per_cpu: size("mem-per-cpu")?,
        memory_per_gpu: size("mem-per-gpu")?,
        overcommit: options.has("overcommit"),
        ..Request::default()
    };
    request.read_gpus(options, job, warnings)?;
    let range = options.read("nodes", units::node_range)?;
    if let Some(per_gpu) = count("ntasks-per-gpu")? {
        let on_nodes =
            request.gpus_per_node.map(|gpus| gpus.saturating_mul(range.map_or(1, |it| it.0)));
        match (request.gpus.or(on_nodes), request.tasks) {
            (Some(gpus), None) => request.tasks = Some(gpus.saturating_mul(per_gpu).max(1)),
            (None, Some(tasks)) => request.gpus = Some(tasks.div_ceil(per_gpu)),
            (Some(_), Some(_)) => {}
            (None, None) => {
                return Err("--ntasks-per-gpu needs --ntasks, or a number of GPUs".into());
            }
        }
    }
    if let (None, None, Some(gpus), Some(each @ 1..)) =
        (request.tasks, request.tasks_per_node, request.gpus, request.gpus_per_task)
    {
        request.tasks = Some(gpus.div_ceil(each).max(1));
    }
    request.most_nodes = range.map(|range| range.1);
    let nodes = request.least_nodes(range, job.on_nodes.len() as u32, warnings)?;
    request.apply(nodes, job);
    if request.gpus.is_some_and(|gpus| gpus % nodes != 0) {
        warnings.push(format!("--gpus is rounded up to {} on each of the {nodes} nodes", job.gpus));
    }
    Ok(request)
}

impl Request {
    fn read_gpus(
        &mut self,
        options: &Options,
        job: &mut Job,
        warnings: &mut Vec<String>,
    ) -> Result<(), String> {
        let (in_gres, others) = options.read("gres", units::gres)?.unwrap_or_default();
        if !others.is_empty() {
            warnings.push(format!("of --gres only GPUs count, and not {:.200}", others.join(", ")));
        }
        let asked = [
            options.read("gpus", units::gpus)?,
            options.read("gpus-per-node", units::gpus)?,
            in_gres,
            options.read("gpus-per-task", units::gpus)?,
        ];
        let mut models = asked.iter().flatten().filter(|it| it.count > 0).flat_map(|it| &it.model);
        job.gpu_model = models.next().cloned();
        if let Some(other) = models.find(|model| Some(*model) != job.gpu_model.as_ref()) {
            return Err(format!(
                "a job has one kind of GPU, and {other:.60} is a second; name one"
            ));
        }
        let [in_all, per_node, in_gres, per_task] = asked.map(|gpus| gpus.map(|it| it.count));
        (self.gpus, self.gpus_per_node, self.gpus_per_task) =
            (in_all, per_node.max(in_gres), per_task);
        Ok(())
    }

    fn least_nodes(
        &self,
        range: Option<(u32, u32)>,
        named: u32,
        warnings: &mut Vec<String>,
    ) -> Result<u32, String> {
        let divided =
            |all: Option<u32>, each: Option<u32>| Some(all?.div_ceil(each.filter(|&it| it > 0)?));
        let (least, most) = range.unwrap_or((1, u32::MAX));
        let needs = [
            (divided(self.tasks, self.tasks_per_node), "--ntasks and --ntasks-per-node need"),
            (divided(self.gpus, self.gpus_per_node), "--gpus and the GPUs per node need"),
            (Some(named), "--nodelist names"),
        ];
        let mut nodes = least;
        for (needed, cause) in needs.map(|(needed, cause)| (needed.unwrap_or(0), cause)) {
            if needed > most {
                return Err(format!(
                    "{cause} {needed} nodes, but --nodes allows {most}; make them agree"
                ));
            }
            nodes = nodes.max(needed);
        }
        match self.tasks.filter(|&tasks| tasks < nodes) {
            Some(tasks) if tasks < named => Err(format!(
                "--nodelist names {named} nodes, but --ntasks is {tasks}; make them agree"
            )),
            Some(tasks) => {
                warnings.push(format!(
                    "can't run {tasks} processes on {nodes} nodes, setting nnodes to {tasks}"
                ));
                Ok(tasks)
            }
            None => Ok(nodes),
        }
    }

    /// The most nodes that its totals can be spread over.
    fn spreads_over(&self) -> u32 {
        let parts = self.tasks.or(self.gpus.filter(|_| self.gpus_per_node.is_none()));
        parts.unwrap_or(1).min(self.most_nodes.unwrap_or(u32::MAX))
    }

    pub(super) fn is_open(&self, job: &Job) -> bool {
        job.nodes < Count::Exactly(self.spreads_over())
    }

    /// `SLURM_NTASKS`, which is set only if the script counts its tasks.
    pub fn task_count(&self, nodes: u32) -> Option<u32> {
        self.tasks.or(self.tasks_per_node.map(|each| each.saturating_mul(nodes)))
    }

    /// Returns the CPUs that each node needs, which a job of whole nodes does not name.
    fn apply(&self, nodes: u32, job: &mut Job) -> u32 {
        let tasks = self.task_count(nodes).map_or(1, |tasks| tasks.div_ceil(nodes));
        job.nodes = Count::Exactly(nodes);
        job.ranks = self.tasks;
        job.ranks_per_node =
            self.tasks_per_node.filter(|_| self.tasks.is_none()).map(RanksPerNode::Exactly);
        let gpus = (self.gpus.map(|gpus| gpus.div_ceil(nodes)))
            .max(self.gpus_per_node)
            .max(self.gpus_per_task.map(|each| each.saturating_mul(tasks)));
        job.gpus =
            gpus.map_or(if job.exclusive { Count::All } else { Count::Exactly(0) }, Count::Exactly);
        let gpus = gpus.unwrap_or(0);
        let busy = if self.overcommit { 1 } else { tasks };
        let named = (self.cpus_per_task.map(|each| each.saturating_mul(busy)))
            .max(self.cpus_per_gpu.map(|each| each.saturating_mul(gpus)))
            .max(self.least_cpus);
        let cpus = named.unwrap_or(1).max(busy);
        // With GPUs and no word of CPUs, ranq's default is their share of the node.
        job.cpus = (!job.exclusive && (named.is_some() || gpus == 0)).then_some(cpus);
        let times = |each: Size, count: u32| Size(each.0.saturating_mul(count.into()));
        if let Some(each) = self.memory_per_cpu.filter(|_| !job.exclusive) {
            job.memory = Some(times(each, cpus));
        } else if let Some(each) = self.memory_per_gpu.filter(|_| gpus > 0) {
            job.memory = Some(times(each, gpus));
        }
        cpus
    }

    /// Gives the job the fewest nodes that can hold it, if it does not fit on these as it is.
    pub fn fit(&self, job: &mut Job, sizes: &[NodeSize]) {
        let Count::Exactly(least) = job.nodes else { return };
        let (mut wider, kinds) = (job.clone(), std::collections::BTreeSet::from_iter(sizes));
        // A pool that powers its VMs on may have more than it shows now.
        for nodes in least..=self.spreads_over().min(least.saturating_add(10_000)) {
            let cpus = self.apply(nodes, &mut wider);
            if kinds.iter().any(|size| cpus <= size.cpus && size.holds(&wider)) {
                if nodes > least {
                    *job = wider;
                }
                return;
            }
        }
    }
}
