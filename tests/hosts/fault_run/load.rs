//! Keeps jobs of every kind in the cluster, each seen through by a real client.

use super::ledger::TaskId;
use crate::support::*;
use std::{
    fs,
    time::{Duration, Instant},
};

const DATA_BYTES: usize = 4 << 20;
const TRY_AGAIN_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Array,
    /// An array whose tasks are so short that they go in ranges, and share supervisors.
    Burst,
    /// A gang whose first attempt writes until a fault ends it.
    Long,
    Gang,
    Mpi,
    /// Sends a large file, and fetches a larger one.
    Files,
    Container,
    /// Has `$RANQ_OUTPUT` on S3.
    Storage,
}

impl Kind {
    fn flags(self, tasks: u32) -> String {
        let steps = if self == Self::Array { 1 } else { 5 };
        let own = match self {
            Self::Array => &format!("--array=0-{}%8", tasks - 1),
            Self::Burst => return format!("--array=0-{}%2", tasks - 1),
            Self::Long => "--nodes=2",
            Self::Gang => "--nodes=3",
            // Open MPI's own files are kept off the disk that fills, since it would fail the job.
            Self::Mpi => {
                "--nodes=2 --launch=mpi --send=steps --env=OMPI_MCA_mpi_yield_when_idle=1 \
                 --env=OMPI_MCA_orte_tmpdir_base=/dev/shm"
            }
            Self::Files => "--send=data",
            Self::Container => "--image=localhost/tiny --mount=ledger",
            Self::Storage => "--output-to=store/runs",
        };
        format!("--send=ledger-task.sh --env=STEPS={steps} {own}")
    }
}

/// One whose id a client has printed.
#[derive(Clone, Copy)]
pub struct Job {
    pub id: u64,
    pub kind: Kind,
    pub tasks: u32,
    /// Of the file that it sent.
    pub data_seed: u64,
}

impl Job {
    pub fn data(&self) -> Vec<u8> {
        let mut block = [0; 4099];
        fastrand::Rng::with_seed(self.data_seed).fill(&mut block);
        block.repeat(DATA_BYTES / block.len())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Submit,
    Wait,
    /// For a job that has used up its free retries, as so many faults can make it.
    Retry,
    Get,
}

/// Has one job at a time. A client that fails is run again, as its user would.
struct Lane {
    job: Job,
    step: Step,
    client: Option<Started>,
    not_before: Instant,
}

pub struct Load {
    lanes: Vec<Lane>,
    pub acknowledged: Vec<Job>,
    pub takes_new_jobs: bool,
    /// What the clients that failed said.
    pub complaints: String,
}

impl Load {
    pub fn new(cluster: &Cluster, array_tasks: u32, has_bursts: bool) -> Self {
        cluster.write("ledger/lines", "");
        cluster.on_hub(&format!(
            "chmod 711 .; chmod 666 ledger/lines; cp {} .; cp ledger-task.sh ledger; mpicc.openmpi -o steps {}",
            in_project("tests/parts/ledger-task.sh"),
            in_project("tests/parts/steps.c")
        ));
        cluster.link_program("/usr/bin/mpirun.openmpi");
        fs::rename(cluster.path("programs/mpirun.openmpi"), cluster.path("programs/mpirun"))
            .unwrap();
        cluster.ranq(&["storage", "add", "ledger", &cluster.at("ledger")]).ok();
        use Kind::*;
        let lane = |kind| Lane {
            job: Job {
                id: 0,
                kind,
                tasks: if matches!(kind, Array | Burst) { array_tasks } else { 1 },
                data_seed: 0,
            },
            step: Step::Submit,
            client: None,
            not_before: Instant::now(),
        };
        let kinds = [Long, Long, Array, Array, Gang, Mpi, Files, Container, Storage];
        Self {
            lanes: kinds.into_iter().chain(has_bursts.then_some(Burst)).map(lane).collect(),
            acknowledged: Vec::new(),
            takes_new_jobs: true,
            complaints: String::new(),
        }
    }

    pub fn advance(&mut self, cluster: &Cluster) {
        for lane in &mut self.lanes {
            if let Some(client) = lane.client.take_if(|client| !client.is_running()) {
                let ran = client.finish();
                if ran.code != 0 {
                    let (step, job) = (lane.step, lane.job.id);
                    self.complaints += &format!("{step:?} {job}: {}: {}\n", ran.code, ran.stderr);
                }
                self.acknowledged.extend(lane.hear(ran));
            }
            let has_work = self.takes_new_jobs || lane.step != Step::Submit;
            if lane.client.is_none() && has_work && lane.not_before <= Instant::now() {
                lane.client = Some(lane.start_client(cluster));
            }
        }
    }

    pub fn is_idle(&self) -> bool {
        self.lanes.iter().all(|lane| lane.client.is_none() && lane.step == Step::Submit)
    }

    pub fn long_tasks(&self) -> impl Iterator<Item = TaskId> {
        let long = self.lanes.iter().filter(|lane| lane.job.kind == Kind::Long);
        long.filter(|lane| lane.step == Step::Wait).map(|lane| (lane.job.id, 0))
    }

    /// The client of the large files, whatever it is doing.
    pub fn transfer_client(&self) -> Option<&Started> {
        self.files_lane().client.as_ref()
    }

    /// Whether that client has moved some of its file, and not most.
    pub fn is_in_mid_transfer(&self) -> bool {
        let lane = self.files_lane();
        let counted = |name: &str| {
            let io =
                fs::read_to_string(format!("/proc/{}/io", lane.client.as_ref()?.pid())).ok()?;
            io.lines().find_map(|line| line.strip_prefix(name)?.parse::<usize>().ok())
        };
        let moved = match lane.step {
            // It reads the file once before, for the checksum.
            Step::Submit => counted("rchar: ").and_then(|read| read.checked_sub(DATA_BYTES)),
            Step::Wait | Step::Retry => None,
            Step::Get => counted("wchar: ").map(|written| written / 2),
        };
        moved.is_some_and(|moved| (DATA_BYTES / 10..DATA_BYTES * 8 / 10).contains(&moved))
    }

    fn files_lane(&self) -> &Lane {
        self.lanes.iter().find(|lane| lane.job.kind == Kind::Files).unwrap()
    }
}

impl Lane {
    fn start_client(&self, cluster: &Cluster) -> Started {
        let Job { id, kind, tasks, .. } = self.job;
        if kind == Kind::Files && self.step == Step::Submit {
            cluster.write("data", self.job.data());
        }
        let line = match self.step {
            Step::Submit => format!(
                "submit --env=LEDGER={} {} -- sh {} {}",
                cluster.at("ledger"),
                kind.flags(tasks),
                match kind {
                    Kind::Burst => cluster.at("ledger/ledger-task.sh"),
                    _ => "ledger-task.sh".into(),
                },
                format!("{kind:?}").to_lowercase()
            ),
            Step::Wait => format!("wait {id}"),
            Step::Retry => format!("retry {id}"),
            Step::Get => format!("get {id}"),
        };
        cluster.start(&line.split_whitespace().collect::<Vec<_>>())
    }

    /// Returns the job if it has just been acknowledged.
    fn hear(&mut self, ran: Ran) -> Option<Job> {
        assert!(self.step != Step::Submit || ran.code != 2, "{}", ran.stderr);
        // How a job failed is for the checks to say.
        let is_over =
            ran.stderr.contains(&format!("ranq: job {} failed", self.job.id)) || ran.code == 2;
        match self.step {
            Step::Wait if ran.stderr.contains("given up after") => self.step = Step::Retry,
            Step::Retry => self.step = Step::Wait,
            _ if ran.code != 0 && !is_over => self.not_before = Instant::now() + TRY_AGAIN_AFTER,
            Step::Submit => {
                (self.job.id, self.step) = (ran.stdout.trim().parse().unwrap(), Step::Wait);
                return Some(self.job);
            }
            Step::Wait if self.job.kind == Kind::Files && !is_over => self.step = Step::Get,
            Step::Wait | Step::Get => {
                (self.job.data_seed, self.step) = (self.job.id, Step::Submit);
            }
        }
        None
    }
}
