//! The CPU time and memory of an attempt: from its cgroup where that counts them, and otherwise
//! from its supervisor's descendants. Either is read from outside any container.

use crate::{
    attempt::{
        contain::Contained,
        record::{Note, Record},
    },
    cgroup::{self, Cgroup},
    container::Kind,
    process::{Family, Process, keyed_number},
};
use std::{
    fs,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

/// Listing the machine's processes is the dear part, so the node's attempts share a list.
const FAMILY_LIFE: Duration = Duration::from_millis(900);
static FAMILY: Mutex<Option<(Instant, Arc<Family>)>> = Mutex::new(None);
const CONTAINER_ID_LENGTH: usize = 64;

pub struct Used {
    pub cpu_micros: u64,
    pub memory_bytes: u64,
    /// The most that any of its processes has had, if that is more than all have now.
    pub peak_memory_bytes: u64,
}

/// Blocks. `None` if its supervisor has gone.
pub fn measure(record: &Record) -> Option<Used> {
    let supervisor = record.supervisor()?;
    let cgroup = match record.read_json(Note::Container) {
        Some(Contained::Whole { runtime, .. }) if runtime.kind != Kind::Apptainer => {
            cgroup_of_container(supervisor)
        }
        _ => record.cgroup(),
    };
    let members = cgroup.as_ref().map(Cgroup::members).unwrap_or_default();
    let cgroup = cgroup.filter(|_| members.contains(&supervisor));
    let read = |file| fs::read_to_string(cgroup.as_ref()?.0.join(file)).ok();
    let mut job = if cgroup.is_some() { members } else { family().descendants(supervisor.pid) };
    job.retain(|&process| process != supervisor);

    let cpu_micros = read("cpu.stat").and_then(|stat| keyed_number(&stat, "usage_usec"));
    let cpu_micros = cpu_micros.unwrap_or_else(|| {
        [supervisor].iter().chain(&job).map(|process| process.cpu_micros()).sum()
    });
    let (resident, largest) = job
        .iter()
        .map(resident_and_peak)
        .fold((0, 0), |(sum, largest): (u64, u64), (now, peak)| (sum + now, largest.max(peak)));
    let memory_bytes = read("memory.stat").and_then(|stat| in_use(&stat)).unwrap_or(resident);
    Some(Used { cpu_micros, memory_bytes, peak_memory_bytes: largest.max(memory_bytes) })
}

pub fn family() -> Arc<Family> {
    let mut shared = FAMILY.lock().unwrap_or_else(PoisonError::into_inner);
    shared.take_if(|(at, _)| at.elapsed() > FAMILY_LIFE);
    shared.get_or_insert_with(|| (Instant::now(), Family::now().into())).1.clone()
}

fn cgroup_of_container(supervisor: Process) -> Option<Cgroup> {
    let listing = |pid: &str| fs::read_to_string(format!("/proc/{pid}/cgroup")).ok();
    let (theirs, ours) = (listing(&supervisor.pid.to_string())?, listing("self")?);
    Some(Cgroup(cgroup::mount_point()?.join(container_path(&theirs, &ours)?)))
}

/// Docker and Podman name a container's cgroup by its id. One that they were told not to make is
/// shared with others, and so is that of a container in which the agent itself runs.
fn container_path<'a>(theirs: &'a str, ours: &str) -> Option<&'a str> {
    let path = theirs.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let mut words = path.split(|c: char| !c.is_ascii_hexdigit());
    words.any(|word| word.len() == CONTAINER_ID_LENGTH && !ours.contains(word)).then_some(path)
}

/// Without the page cache, which fills whatever is free. Shared memory counts as mapped too.
fn in_use(memory_stat: &str) -> Option<u64> {
    let shared = keyed_number(memory_stat, "shmem").max(keyed_number(memory_stat, "file_mapped"));
    Some(keyed_number(memory_stat, "anon")?.saturating_add(shared.unwrap_or(0)))
}

fn resident_and_peak(process: &Process) -> (u64, u64) {
    let status = fs::read(format!("/proc/{}/status", process.pid)).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let bytes = |key| keyed_number(&status, key).unwrap_or(0).saturating_mul(1024);
    (bytes("VmRSS:"), bytes("VmHWM:"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_cgroup_the_descendants_count_and_so_do_those_that_have_ended() {
        use std::process::{Command, Stdio};
        let folder = tempfile::tempdir().unwrap();
        let (state, _lock) = crate::state_dir::StateDir::open(folder.path()).unwrap();
        let record = Record::new(&state, Default::default());
        fs::create_dir_all(&record.dir).unwrap();
        // The first line's processes are gone before the last line's holds its 30 MB.
        let script = "sh -c 'until [ $(cut -d\" \" -f14 /proc/$$/stat) -ge 10 ]; do \
                      i=0; while [ $((i += 1)) -lt 9999 ]; do :; done; done'
                      dd if=/dev/zero bs=30M count=1 iflag=fullblock status=none | (read line <&3)";
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec 3<&0; {script}")]).stdin(Stdio::piped());
        let mut stand_in = shell.spawn().unwrap();
        Process::remember(stand_in.id(), &record.path(Note::Supervisor)).unwrap();
        let started = Instant::now();
        while measure(&record).unwrap().memory_bytes < 30 << 20 {
            assert!(started.elapsed() < Duration::from_secs(120));
            std::thread::sleep(Duration::from_millis(50));
        }
        assert!(measure(&record).unwrap().cpu_micros >= 100_000);
        stand_in.wait().unwrap();
        assert!(measure(&record).is_none());
    }

    #[test]
    fn the_page_cache_is_not_memory_in_use() {
        let stat = "anon 100\nfile 9000\nshmem 20\nfile_mapped 30\nanon_thp 50\ninactive_anon 7\n";
        assert_eq!(in_use(stat), Some(130));
    }

    #[test]
    fn only_a_cgroup_that_is_the_containers_alone_is_read() {
        let own = format!("system.slice/docker-{}.scope", "0f".repeat(32));
        let (theirs, agent) = (format!("1:cpu:/\n0::/{own}\n"), "0::/system.slice/ranq.service\n");
        assert_eq!(container_path(&theirs, agent), Some(&*own));
        assert_eq!(container_path(&theirs, &theirs), None);
        assert_eq!(container_path("0::/system.slice/docker.service\n", agent), None);
    }
}
