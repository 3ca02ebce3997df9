//! The nine toolkits: which processes each starts, and what their logs are called.

use super::{Fields, Notes, Read, script::logged};
use crate::{Command, Count, Job, Launch, RanksPerNode, Role, spread};

const FIRST_PORT: u32 = 2222;
/// TensorFlow's addresses are written out, and must fit in one command.
const MOST_TENSORFLOW_TASKS: u32 = 1024;
const BLOCKS: [(&str, &str); 9] = [
    ("customToolkitSettings", "custom"),
    ("customMpiSettings", "mpi"),
    ("horovodSettings", "horovod"),
    ("chainerSettings", "chainer"),
    ("cntkSettings", "cntk"),
    ("caffeSettings", "caffe"),
    ("caffe2Settings", "caffe2"),
    ("pyTorchSettings", "pytorch"),
    ("tensorFlowSettings", "tensorflow"),
];

struct Toolkit<'a> {
    block: Fields,
    job: &'a mut Job,
    notes: &'a mut Notes,
    nodes: u32,
    /// Shell text that comes before each command.
    preamble: &'a str,
}

/// Sets the job's ranks and commands, and returns the toolkit's name.
pub fn read(
    fields: &mut Fields,
    job: &mut Job,
    nodes: u32,
    preamble: &str,
    notes: &mut Notes,
) -> Read<&'static str> {
    let mut found = Vec::new();
    for (key, name) in BLOCKS {
        found.extend(fields.child(key)?.map(|block| (block, name)));
    }
    let Ok([(block, name)]) = <[_; 1]>::try_from(found) else {
        return Err(format!(
            "a job needs exactly one of {}",
            BLOCKS.map(|(key, _)| key).join(", ")
        ));
    };
    Toolkit { block, job, notes, nodes, preamble }.read(name).map(|()| name)
}

impl Toolkit<'_> {
    fn read(&mut self, name: &str) -> Read<()> {
        let line = match name {
            "custom" | "mpi" => self.block.required("commandLine")?,
            "tensorflow" => return self.tensorflow(),
            "cntk" => self.configured("cntk configFile=")?,
            "caffe" => self.configured("caffe train --solver=")?,
            _ => self.python().and_then(|program| self.with_arguments(program))?,
        };
        match name {
            "custom" => {
                (self.job.launch, self.job.ranks_per_node) =
                    (Launch::Leader, Some(RanksPerNode::Gpus));
                self.job.command = self.command("", &line, "");
            }
            "caffe2" => {
                self.job.command =
                    self.command("export AZ_BATCHAI_TASK_INDEX=$RANK\n", &line, "-$RANK")
            }
            "pytorch" => self.pytorch(&line)?,
            _ if self.count_processes()? == 1 && ["cntk", "caffe"].contains(&name) => {
                self.job.command = self.command("", &line, "")
            }
            _ => self.under_mpirun(&line),
        }
        Ok(())
    }

    fn command(&self, variables: &str, line: &str, log_suffix: &str) -> Command {
        Command::Script(format!("{}{variables}{}\n", self.preamble, logged(line, log_suffix)))
    }

    fn python(&mut self) -> Read<String> {
        let interpreter = self.block.text("pythonInterpreterPath")?.unwrap_or("python".into());
        Ok(format!("{interpreter} {}", self.block.required("pythonScriptFilePath")?))
    }

    fn with_arguments(&mut self, program: String) -> Read<String> {
        Ok(self
            .block
            .text("commandLineArgs")?
            .map_or(program.clone(), |arguments| format!("{program} {arguments}")))
    }

    /// A config file for the toolkit's own program, or else a Python script.
    fn configured(&mut self, start: &str) -> Read<String> {
        // The field that has the path says as much.
        self.block.take("languageType");
        let program = match self.block.text("configFilePath")? {
            Some(path) => format!("{start}{path}"),
            None => self.python()?,
        };
        self.with_arguments(program)
    }

    fn count_processes(&mut self) -> Read<u32> {
        let ranks = self.block.whole("processCount")?.unwrap_or(self.nodes);
        if ranks == 0 {
            return Err(format!("{} must be at least 1", self.block.name("processCount")));
        } else if ranks < self.nodes {
            self.notes.warnings.push(format!(
                "{} is below `nodeCount`, so the job takes only {ranks} nodes",
                self.block.name("processCount")
            ));
            self.job.nodes = Count::Exactly(ranks);
        }
        self.job.ranks = Some(ranks);
        Ok(ranks)
    }

    /// As a leader, so that all ranks write to one log. Each expands the line on its own node.
    fn under_mpirun(&mut self, line: &str) {
        self.job.launch = Launch::Leader;
        let each = crate::foreign::shell::literal(line);
        self.job.command =
            self.command("", &format!("mpirun -np $WORLD_SIZE $SHELL -c {each}"), "");
    }

    fn pytorch(&mut self, line: &str) -> Read<()> {
        let backend =
            self.block.text("communicationBackend")?.unwrap_or("gloo".into()).trim().to_lowercase();
        if !["tcp", "gloo", "mpi", "nccl"].contains(&&*backend) {
            return Err(format!(
                "{} must be TCP, Gloo, MPI or NCCL",
                self.block.name("communicationBackend")
            ));
        }
        self.job.env.insert("AZ_BATCHAI_PYTORCH_BACKEND".into(), backend.clone());
        self.count_processes()?;
        let meeting = "export AZ_BATCHAI_PYTORCH_INIT_METHOD=tcp://$MASTER_ADDR:$MASTER_PORT";
        if backend == "mpi" {
            self.under_mpirun(&format!(
                "{meeting} AZ_BATCHAI_TASK_INDEX=${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}}; {line}"
            ));
        } else {
            self.job.command =
                self.command(&format!("{meeting} AZ_BATCHAI_TASK_INDEX=$RANK\n"), line, "-$RANK");
        }
        Ok(())
    }

    fn tensorflow(&mut self) -> Read<()> {
        let (program, nodes) = (self.python()?, self.nodes);
        let workers = self.block.whole("workerCount")?.unwrap_or(nodes);
        let servers = self
            .block
            .whole("parameterServerCount")?
            .unwrap_or(u32::from(nodes > 1 || workers > 1));
        if workers == 0 || workers.max(servers).max(nodes) > MOST_TENSORFLOW_TASKS {
            return Err(format!(
                "{} must be from 1 to {MOST_TENSORFLOW_TASKS}, and there may be no more servers or nodes",
                self.block.name("workerCount")
            ));
        }
        let master = self.block.text("masterCommandLineArgs")?.unwrap_or_default();
        let worker = self.block.text("workerCommandLineArgs")?.unwrap_or(master.clone());
        let server = self.block.text("parameterServerCommandLineArgs")?.unwrap_or(master.clone());

        // Ports count up on each node, the servers' first. The shell's arguments are the nodes' addresses.
        let (mut server_hosts, mut worker_hosts) = (Vec::new(), Vec::new());
        for node in 0..nodes {
            let mut addresses = (FIRST_PORT..).map(|port| format!("${{{}}}:{port}", node + 1));
            server_hosts.extend(addresses.by_ref().take(spread(servers, node, nodes).len()));
            worker_hosts.extend(addresses.take(spread(workers, node, nodes).len()));
        }
        let listed =
            |role: &str, variable: &str| format!(r#"\"{role}\":[\"${{{variable}//,/\",\"}}\"]"#);
        let lists =
            [listed("ps", "AZ_BATCHAI_PS_HOSTS"), listed("worker", "AZ_BATCHAI_WORKER_HOSTS")];
        let cluster = lists[usize::from(servers == 0)..].join(",");
        let variables = format!(
            r#"set -- ${{RANQ_ADDRESSES//,/ }}
export AZ_BATCHAI_PS_HOSTS={} AZ_BATCHAI_WORKER_HOSTS={} AZ_BATCHAI_TASK_INDEX=$RANQ_ROLE_RANK
set --
type=${{RANQ_ROLE}}; [ $type$RANQ_ROLE_RANK != worker0 ] || type=master
export TF_CONFIG="{{\"cluster\":{{{cluster}}},\"task\":{{\"type\":\"$type\",\"index\":$RANQ_ROLE_RANK}},\"environment\":\"cloud\"}}"
"#,
            server_hosts.join(","),
            worker_hosts.join(",")
        );
        let work = match master == worker {
            true => format!("{program} {master}"),
            false => format!(
                "if [ $type = master ]; then\n{program} {master}\nelse\n{program} {worker}\nfi"
            ),
        };
        let roles =
            [("ps", servers, format!("{program} {server}"), "ps"), ("worker", workers, work, "wk")];
        for (name, ranks, line, log) in roles.into_iter().filter(|role| role.1 > 0) {
            let command = self.command(&variables, &line, &format!("-{log}-$RANQ_ROLE_RANK"));
            self.job.roles.push(Role { name: name.into(), ranks, service: name == "ps", command });
        }
        Ok(())
    }
}
