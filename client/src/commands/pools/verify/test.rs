//! The tests: what each needs of a node, its command, and how its output reads.

use super::{
    Verify,
    jobs::Ended,
    judge::{Outcome, Rates},
    subject::Subject,
    tools,
};
use ranq_proto::v1::Pool;
use ranq_spec::{Command, Count, Duration, Job, Launch};

const DCGM: &str = "dcgmi";
const NCCL: &str = "all_reduce_perf";
const PERFTEST: &str = "ib_write_bw";
/// What a shell exits with for a program that it cannot find.
const EXIT_NOT_FOUND: i32 = 127;

/// What `--skip` takes.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kind {
    Versions,
    Cpu,
    Memory,
    Disk,
    Mounts,
    Dcgm,
    Nccl,
    Tcp,
    Rdma,
}

#[derive(Clone, PartialEq)]
pub enum Test {
    /// It comes first, and shows that the node can run jobs at all.
    Inventory,
    Cpu,
    Memory,
    Disk,
    Mount {
        name: String,
        is_writable: bool,
    },
    Dcgm,
    Nccl,
    Tcp,
    /// Between the ports that have this place among each node's.
    Rdma(usize),
    NcclPair,
}

/// All but the inventory.
pub fn list(pool: &Pool, subjects: &[Subject]) -> Vec<Test> {
    let mounts = pool.mounts.iter().map(|(name, place)| Test::Mount {
        name: name.clone(),
        is_writable: !place.ends_with(":ro"),
    });
    let ports = subjects.iter().map(|it| it.hardware.active_fabric_ports().count()).max();
    let mut tests = vec![Test::Cpu, Test::Memory, Test::Disk];
    tests.extend(mounts.chain([Test::Dcgm, Test::Nccl, Test::Tcp]));
    tests.extend((0..ports.unwrap_or(0).max(1)).map(Test::Rdma).chain([Test::NcclPair]));
    tests
}

/// Of each node. NCCL needs the same number on both.
fn gpus(nodes: &[&Subject]) -> usize {
    nodes.iter().map(|node| node.hardware.gpus.len()).min().unwrap_or(0)
}

impl Test {
    pub fn name(&self) -> String {
        match self {
            Self::Inventory => "inventory".into(),
            Self::Cpu => "cpu".into(),
            Self::Memory => "memory".into(),
            Self::Disk => "disk".into(),
            Self::Mount { name, .. } => format!("mount {name}"),
            Self::Dcgm => "dcgm".into(),
            Self::Nccl => "nccl".into(),
            Self::Tcp => "tcp".into(),
            Self::Rdma(index) => format!("rdma port {}", index + 1),
            Self::NcclPair => "nccl-pair".into(),
        }
    }

    pub fn kind(&self) -> Option<Kind> {
        Some(match self {
            Self::Inventory => return None,
            Self::Cpu => Kind::Cpu,
            Self::Memory => Kind::Memory,
            Self::Disk => Kind::Disk,
            Self::Mount { .. } => Kind::Mounts,
            Self::Dcgm => Kind::Dcgm,
            Self::Nccl | Self::NcclPair => Kind::Nccl,
            Self::Tcp => Kind::Tcp,
            Self::Rdma(_) => Kind::Rdma,
        })
    }

    /// How many nodes one job of it has.
    pub fn size(&self) -> usize {
        if matches!(self, Self::Tcp | Self::Rdma(_) | Self::NcclPair) { 2 } else { 1 }
    }

    pub fn unit(&self) -> &'static str {
        match self {
            Self::Inventory | Self::Dcgm => "",
            Self::Cpu => "Mop/s",
            Self::Disk | Self::Mount { .. } => "MB/s",
            Self::Memory | Self::Nccl | Self::NcclPair => "GB/s",
            Self::Tcp | Self::Rdma(_) => "Gb/s",
        }
    }

    /// Disks and Ethernet are shared with other tenants, and so vary more.
    pub fn tolerance_percent(&self) -> u8 {
        if matches!(self, Self::Disk | Self::Mount { .. } | Self::Tcp) { 50 } else { 25 }
    }

    /// Why it cannot run on this node.
    pub fn lack(&self, node: &Subject) -> Option<String> {
        let gpus = &node.hardware.gpus;
        let tool = match self {
            Self::Dcgm | Self::Nccl | Self::NcclPair if gpus.is_empty() => Err("no GPUs"),
            Self::Nccl | Self::NcclPair if gpus.iter().any(|it| it.mig_enabled) => Err("MIG is on"),
            Self::Nccl if gpus.len() == 1 => Err("only one GPU"),
            Self::Dcgm => Ok(DCGM),
            Self::Nccl | Self::NcclPair => Ok(NCCL),
            Self::Rdma(index) => match node.fabric_port(*index) {
                None => Err("no such fabric port"),
                Some(port) if port.is_efa() => Err("only NCCL can test EFA"),
                Some(_) => Ok(PERFTEST),
            },
            _ => return None,
        };
        match tool {
            Ok(tool) => (!node.tools.contains(tool)).then(|| format!("{tool} is not on PATH")),
            Err(why) => Some(why.into()),
        }
    }

    /// `jobs` is how many run side by side.
    fn command(&self, flags: &Verify, nodes: &[&Subject], jobs: usize) -> String {
        const STEP: &str = "ranq-step --kill-on-failure --stdin=none";
        let millis = flags.settings.duration().millis();
        let nccl = format!("{NCCL} -b 256M -e 256M -n 100 -c 1 -g {}", gpus(nodes));
        let port = |node: &&Subject, index| {
            let port = node.fabric_port(index)?;
            let key = port.partition_key().filter(|_| port.link_layer == "infiniband");
            let key = key.map_or(0, |slot| slot.index);
            Some(format!("{},{},{},{key}", node.name(), port.device, port.port))
        };
        match self {
            Self::Inventory => format!("ranq-probe inventory {DCGM} {NCCL} {PERFTEST}"),
            Self::Cpu | Self::Memory | Self::Disk | Self::Tcp => {
                format!("ranq-probe {} {millis}", self.name())
            }
            Self::Mount { name, is_writable } => {
                let access = if *is_writable { "rw" } else { "ro" };
                format!("ranq-probe mount {millis} {name} {jobs} {access}")
            }
            Self::Dcgm => format!("{DCGM} diag --run {} --json", flags.settings.dcgm_level()),
            Self::Nccl => nccl,
            Self::NcclPair => format!("{STEP} {nccl}"),
            Self::Rdma(index) => {
                // A device's name is the node's word, so it is quoted.
                let ports = Command::Argv(nodes.iter().filter_map(|it| port(it, *index)).collect());
                format!("{STEP} --mpi=none ranq-probe rdma-task {millis} {ports}")
            }
        }
    }

    pub fn job(&self, flags: &Verify, nodes: &[&Subject], jobs: usize) -> Job {
        let time_limit = match self {
            Self::Dcgm if flags.settings.dcgm_level() > 2 => Duration::from_secs(4 * 3600),
            Self::Dcgm => Duration::from_secs(30 * 60),
            _ => Duration::from_millis(120_000 + 4 * flags.settings.duration().millis()),
        };
        let needs_gpus = matches!(self, Self::Dcgm | Self::Nccl | Self::NcclPair);
        let name = self.name();
        let kind = name.split(' ').next().unwrap_or_default();
        Job {
            name: Some(format!("{}-{kind}", flags.job_prefix)),
            pool: flags.pool.clone(),
            nodes: Count::Exactly(nodes.len() as u32),
            on_nodes: nodes.iter().map(|node| node.name().into()).collect(),
            on_drained: true,
            exclusive: true,
            gpus: if needs_gpus { Count::All } else { Count::Exactly(0) },
            launch: Launch::Leader,
            image: flags.settings.image.clone(),
            prep: flags.settings.prep.clone().map(Command::Script),
            // As text it gets the PATH of a login, where images put their tools.
            command: Command::Script(self.command(flags, nodes, jobs)),
            time_limit: Some(time_limit),
            grace: Duration::from_secs(2),
            requeue: false,
            ..Job::default()
        }
    }

    pub fn read(&self, ended: &Ended, nodes: &[&Subject]) -> Reading {
        let mut reading = Reading::default();
        let (name, output) = (self.name(), &ended.stdout);
        let outcome = match self {
            Self::Dcgm => tools::dcgm(output).map(|(outcome, skipped)| {
                let skipped =
                    skipped.iter().map(|it| (format!("dcgm {it}"), "dcgmi skipped it".into()));
                reading.untested.extend(skipped);
                outcome
            }),
            Self::Nccl | Self::NcclPair => tools::nccl(output, &name, gpus(nodes) * nodes.len()),
            Self::Rdma(_) => tools::perftest(output, &name),
            _ => reading.take_probe_lines(self, output),
        };
        let with_job = |why: &str| format!("{why} (job {})", ended.id);
        reading.outcome = match (outcome, &ended.error) {
            (Some(Outcome::Failed(why)), _) => Outcome::Failed(with_job(&why)),
            (Some(Outcome::Error(why)), _) => Outcome::Error(with_job(&why)),
            (Some(untested @ Outcome::Untested(_)), _) => untested,
            (_, Some(error))
                if ended.exit_code == Some(EXIT_NOT_FOUND) && error.contains("ranq-probe") =>
            {
                Outcome::Untested("its agent is too old; upgrade it".into())
            }
            (_, Some(error)) => Outcome::Error(with_job(error)),
            (Some(Outcome::Passed(rates)), _) if rates.values().any(|&rate| rate == 0.0) => {
                Outcome::Error(with_job("it made no progress"))
            }
            (Some(passed), _) => passed,
            (None, _) => Outcome::Error(with_job("its output holds no result")),
        };
        reading
    }
}

pub struct Reading {
    pub outcome: Outcome,
    pub versions: Vec<(String, String)>,
    pub tools: Vec<String>,
    /// The parts of the test that did not run, and why.
    pub untested: Vec<(String, String)>,
}

impl Default for Reading {
    fn default() -> Self {
        let outcome = Outcome::Error("it was not read".into());
        Self { outcome, versions: Vec::new(), tools: Vec::new(), untested: Vec::new() }
    }
}

impl Reading {
    /// See `agent/helper/probe` for the form of the lines.
    fn take_probe_lines(&mut self, test: &Test, output: &str) -> Option<Outcome> {
        let (mut rates, mut rate_lines) = (Rates::new(), 0);
        for line in output.lines() {
            let ["ranq-probe", kind, name, text] = Vec::from_iter(line.split('\t'))[..] else {
                continue;
            };
            match kind {
                "rate" => {
                    // A link is as good as its slower direction.
                    let rate = tools::rate(text)?;
                    rates.entry(name.into()).and_modify(|it| *it = it.min(rate)).or_insert(rate);
                    rate_lines += 1;
                }
                "failed" => return Some(Outcome::Failed(text.into())),
                "version" => self.versions.push((name.into(), text.into())),
                "tool" => self.tools.push(name.into()),
                "untested" => self.untested.push((name.into(), text.into())),
                _ => {}
            }
        }
        let is_whole = match test {
            Test::Inventory | Test::Mount { .. } => self.versions.len() + self.untested.len() > 0,
            _ => rate_lines >= test.size(),
        };
        is_whole.then_some(Outcome::Passed(rates))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(test: Test, lines: &[&str], error: Option<(i32, &str)>) -> Outcome {
        let line = |line: &&str| format!("ranq-probe\t{}\n", line.replace('|', "\t"));
        let ended = Ended {
            id: 7,
            stdout: lines.iter().map(line).collect(),
            exit_code: error.map(|(code, _)| code),
            error: error.map(|(_, text)| text.into()),
        };
        test.read(&ended, &[]).outcome
    }

    #[test]
    fn a_link_passes_only_with_both_directions_and_a_job_that_succeeded() {
        let both = ["rate|tcp|9.5", "later|kind|x", "rate|tcp|2"];
        assert_eq!(read(Test::Tcp, &both, None), Outcome::Passed([("tcp".into(), 2.0)].into()));
        for (lines, error) in [
            (&both[..], Some((1, "it crashed"))),
            (&both[..1], None),
            (&["rate|tcp|9.5", "rate|tcp|0"], None),
            (&["rate|tcp|9.5", "rate|tcp|NaN"], None),
            (&[], None),
        ] {
            assert!(matches!(read(Test::Tcp, lines, error), Outcome::Error(_)), "{lines:?}");
        }
    }

    #[test]
    fn wrong_data_is_a_fault_whatever_the_rate() {
        let lines = ["rate|disk write|100", "failed|disk|it differs"];
        assert_eq!(read(Test::Disk, &lines, None), Outcome::Failed("it differs (job 7)".into()));
    }
}
