//! Native frames, from the node's eu-stack or gdb. Either stops the process for a moment.

use super::{FRAMES_LIMIT, Frames, MOST_FRAMES, kernel::Thread};
use crate::{process::Process, tool};
use anyhow::{Context, Result, ensure};
use ranq_proto::v1::StackFrame;

pub async fn frames(process: Process, threads: &[Thread]) -> Result<Frames> {
    // If the tool were killed while it waits for such a thread, its SIGSTOP would arrive later.
    ensure!(!threads.iter().any(|it| it.is_uninterruptible), "it is waiting inside the kernel");
    let (pid, root) = (process.pid.to_string(), format!("/proc/{}/root", process.pid));
    let identity = |path: &str| nix::sys::stat::stat(path).map(|it| (it.st_dev, it.st_ino)).ok();
    let is_contained = identity(&root) != identity("/");
    let eu_stack = tool::find("eu-stack").map(|program| {
        let mut command = tool::command(program);
        command.args(["--module", "--source", "-n", &MOST_FRAMES.to_string(), "--pid", &pid]);
        command.args(is_contained.then(|| format!("--sysroot={root}")));
        (command, parse_eu_stack as fn(&str) -> Frames)
    });
    let gdb = tool::find("gdb").map(|program| {
        let (mut command, sysroot) = (tool::command(program), format!("sysroot {root}"));
        for setting in ["auto-load off", "width 0", "print frame-arguments none", &sysroot] {
            command.arg("-iex").arg(format!("set {setting}"));
        }
        command.args(["-batch", "-nx", &format!("/proc/{pid}/exe"), "-p", &pid, "-ex"]);
        command.arg(format!("thread apply all bt {MOST_FRAMES}"));
        (command, parse_gdb as fn(&str) -> Frames)
    });
    let mut complaint = None;
    for (command, parse) in eu_stack.into_iter().chain(gdb) {
        // Each exits with an error if any one frame is unclear, so only the output counts.
        let log = tool::scratch()?;
        let _ = tool::run_logged(command, &log, FRAMES_LIMIT).await;
        let output = String::from_utf8_lossy(&tool::read_all(&log)?).into_owned();
        match parse(&output) {
            frames if frames.is_empty() => complaint = Some(tool::words(&output)),
            frames => return Ok(frames),
        }
    }
    Err(anyhow::Error::msg(complaint.context("the node has neither eu-stack (elfutils) nor gdb")?))
}

fn frame(function: &str, path: &str) -> StackFrame {
    let function = function.split('@').next().filter(|name| !name.is_empty()).unwrap_or("??");
    StackFrame { function: function.into(), location: file_name(path) }
}

fn file_name(path: &str) -> String {
    path.rsplit('/').next().unwrap_or_default().into()
}

fn leading_number(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// After `TID 7:` come lines like `#0  0x7f01 poll - /lib/libc.so.6`, some with `    /src/a.c:3:5` below.
fn parse_eu_stack(output: &str) -> Frames {
    let (mut frames, mut thread) = (Frames::new(), 0);
    for line in output.lines() {
        if let Some(id) = line.strip_prefix("TID ").and_then(leading_number) {
            thread = id;
        } else if let Some((_, rest)) = line.strip_prefix('#').and_then(|it| it.split_once(" 0x")) {
            let rest = rest.trim_start_matches(|c: char| c.is_ascii_hexdigit());
            let (function, module) = rest.rsplit_once(" - ").unwrap_or((rest, ""));
            frames.entry(thread).or_default().push(frame(function.trim(), module));
        } else if let Some(source) = line.strip_prefix("    ")
            && let Some(last) = frames.get_mut(&thread).and_then(|frames| frames.last_mut())
        {
            last.location = Vec::from_iter(file_name(source).split(':').take(2)).join(":");
        }
    }
    frames
}

/// After `Thread 1 (LWP 7):` come lines like `#1  0x7f01 in poll () from /lib/libc.so.6`.
fn parse_gdb(output: &str) -> Frames {
    let (mut frames, mut thread) = (Frames::new(), None);
    for line in output.lines() {
        if line.starts_with("Thread ") {
            let id = |mark| leading_number(line.split_once(mark)?.1);
            thread = id("LWP ").or_else(|| id("process "));
        } else if let Some(((_, rest), thread)) =
            line.strip_prefix('#').and_then(|it| it.split_once(' ')).zip(thread)
        {
            let rest = rest.trim_start();
            let rest =
                rest.split_once(" in ").filter(|_| rest.starts_with("0x")).map_or(rest, |it| it.1);
            let place = rest.rsplit_once(") at ").or(rest.rsplit_once(") from "));
            let function = rest.rsplit_once(" (").map_or(rest, |it| it.0);
            frames.entry(thread).or_default().push(frame(function, place.map_or("", |it| it.1)));
        }
    }
    frames
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_tools_give_the_same_frames() {
        let eu_stack = "PID 7 - process\nTID 7:\n#0  0x00007f01 poll@@GLIBC_2.2.5 - /lib/libc.so.6\n\
                        #1  0x00007f02 - /lib/libmpi.so\n#2  0x00005501 main - /w/a.out\n    /w/a.c:3:5\n";
        let gdb = "0x7f01 in poll () from /lib/libc.so.6\n\nThread 1 (Thread 0x7f (LWP 7) \"a.out\"):\n\
                   #0  poll@GLIBC_2.2.5 () from /lib/libc.so.6\n#1  0x00007f02 in ?? () from /lib/libmpi.so\n\
                   #2  0x00005501 in main (argc=..., argv=...) at /w/a.c:3\n";
        for frames in [parse_eu_stack(eu_stack), parse_gdb(gdb)] {
            let frames = Vec::from_iter(frames[&7].iter().map(ToString::to_string));
            assert_eq!(frames, ["poll (libc.so.6)", "?? (libmpi.so)", "main (a.c:3)"]);
        }
    }
}
