//! What the kernel says of a process's threads. It needs no tool, and stops nothing.

use crate::process::Process;
use std::fs;

pub struct Thread {
    pub id: u32,
    /// Its id within its container, if it is in one.
    pub own_id: u32,
    pub name: String,
    /// With what it waits on.
    pub state: String,
    /// No signal reaches it, as while it waits for a disk or a driver.
    pub is_uninterruptible: bool,
}

pub fn threads(process: Process) -> Vec<Thread> {
    let tasks = fs::read_dir(format!("/proc/{}/task", process.pid)).into_iter().flatten().flatten();
    let thread = |task: fs::DirEntry| {
        let read = |file| {
            String::from_utf8_lossy(&fs::read(task.path().join(file)).unwrap_or_default())
                .into_owned()
        };
        let (id, status) = (task.file_name().to_str()?.parse().ok()?, read("status"));
        let field = |key| status.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
        let (letter, words) = field("State:")?.split_once(' ')?;
        let words = words.trim_matches(['(', ')']);
        let state = match &*read("wchan") {
            "" | "0" => words.into(),
            function => format!("{words} in {function}"),
        };
        let own_id =
            field("NSpid:").and_then(|ids| ids.split_whitespace().next_back()?.parse().ok());
        let (name, is_uninterruptible) = (field("Name:")?.into(), letter == "D");
        Some(Thread { id, own_id: own_id.unwrap_or(id), name, state, is_uninterruptible })
    };
    tasks.filter_map(thread).collect()
}

pub fn restricts_ptrace() -> bool {
    fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.trim() != "0")
}

pub fn may_trace(process: Process) -> bool {
    fs::File::open(format!("/proc/{}/mem", process.pid)).is_ok()
}
