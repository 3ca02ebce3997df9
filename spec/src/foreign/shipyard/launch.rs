//! `multi_instance`, and the line that starts each MPI.

use super::{Fields, Read, container::Container, is_one_command, task::Task};
use crate::{Command, Count, Launch, RanksPerNode, foreign::shell::literal};

struct Mpi {
    /// The launcher, and the task's own options.
    start: String,
    /// A number, or a command that prints one.
    per_node: Option<String>,
    layout: &'static str,
}

impl Mpi {
    fn read(fields: &mut Fields) -> Read<Self> {
        let layout = match &*fields.required("runtime")?.to_lowercase() {
            "openmpi" => {
                "--oversubscribe -host $AZ_BATCH_HOST_LIST -np $((WORLD_SIZE * each)) --map-by ppr:$each:node"
            }
            "mpich" | "mvapich" => {
                "-hosts $AZ_BATCH_HOST_LIST -np $((WORLD_SIZE * each)) -ppn $each"
            }
            "intelmpi" | "intelmpi-ofa" => {
                "-genvnone -hosts $AZ_BATCH_HOST_LIST -np $((WORLD_SIZE * each)) -perhost $each"
            }
            _ => {
                return Err(format!(
                    "{} must be openmpi, mpich, mvapich, intelmpi or intelmpi-ofa",
                    fields.name("runtime")
                ));
            }
        };
        let start = [
            vec![fields.text("executable_path")?.unwrap_or("mpirun".into())],
            fields.texts("options")?,
        ]
        .concat();
        Ok(Self { start: start.join(" "), per_node: fields.text("processes_per_node")?, layout })
    }
}

impl Task<'_> {
    /// Returns the shell text for the first node. `command` is a word whose value is the task's command.
    pub fn multi_instance(
        &mut self,
        multi: &mut Fields,
        container: &Container,
        command: &str,
    ) -> Read<String> {
        self.job.nodes = match &*multi.required("num_instances")? {
            "pool_current_dedicated" | "pool_current_low_priority" => Count::All,
            "pool_specification_vm_count_dedicated" | "pool_specification_vm_count" => {
                Count::Exactly(self.pool.dedicated)
            }
            "pool_specification_vm_count_low_priority" => Count::Exactly(self.pool.low_priority),
            number => Count::Exactly(number.parse().map_err(|_| {
                format!(
                    "{} must be a number, or a count of the pool's",
                    multi.name("num_instances")
                )
            })?),
        };
        self.read_resource_files(multi)?;
        if container.has_own_entrypoint {
            self.notes.warnings.push(
                "`entrypoint` is ignored with `multi_instance`: it only kept the container up"
                    .into(),
            );
        }
        match multi.text("coordination_command")? {
            Some(text)
                if is_one_command(&text)
                    && text
                        .split_whitespace()
                        .next()
                        .is_some_and(|program| program.ends_with("sshd")) =>
            {
                self.notes.warnings.push(format!(
                    "{} is ignored: ranq needs no sshd",
                    multi.name("coordination_command")
                ))
            }
            Some(text) => self.prep.push(format!("eval {} &", literal(&text))),
            None => {}
        }
        let before = multi
            .text("pre_execution_command")?
            .map(|text| format!("eval {} || exit\n", literal(&text)))
            .unwrap_or_default();
        let mpi = multi.child("mpi")?.map(|mut mpi| Mpi::read(&mut mpi)).transpose()?;
        self.job.launch = Launch::Leader;
        let start = match mpi {
            Some(mpi) if container.is_singularity => {
                return self.use_host_mpirun(mpi, &before).map(|()| container.line(command));
            }
            None => "''".into(),
            Some(Mpi { start, per_node: None, .. }) => literal(&start),
            Some(Mpi { start, per_node: Some(each), layout }) => {
                let each = if each.parse::<u32>().is_ok() { each } else { format!("$({each})") };
                literal(&format!("each={each}; {start} {layout}"))
            }
        };
        Ok(format!(
            "{}{before}eval {start} {command}",
            container.change_folder.replace(" && ", " || exit\n")
        ))
    }

    /// The node's own mpirun starts each rank in the image.
    fn use_host_mpirun(&mut self, mpi: Mpi, before: &str) -> Read<()> {
        (self.job.launch, self.job.host_mpirun) = (Launch::Mpi, true);
        self.job.ranks_per_node = Some(match mpi.per_node.as_deref().map(str::trim) {
            None => RanksPerNode::Exactly(1),
            Some("nproc") => RanksPerNode::Cpus,
            Some(text) if text.starts_with("nvidia-smi -L") => RanksPerNode::Gpus,
            Some(text) => text.parse().map_err(|_| "with Singularity, `processes_per_node` must be a number, `nproc` or `nvidia-smi -L | wc -l`")?,
        });
        self.job.mpirun = Some(Command::Argv(vec![
            "bash".into(),
            "-c".into(),
            format!("{before}exec {} \"$@\"", mpi.start),
            "mpirun".into(),
        ]));
        if !self.before.is_empty() || !self.after.is_empty() {
            self.notes.refusals.push("`input_data` and `output_data` cannot be used with Singularity and `mpi`; use a shared volume".into());
        }
        Ok(())
    }
}
