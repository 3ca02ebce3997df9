use crate::support::*;
use std::{fs, process::Stdio, thread::sleep, time::Duration};

const MIB: u64 = 1 << 20;
/// That the scheduler must have been sent, however slow the machine.
const LEAST_BYTES: u64 = 512 * MIB;

fn counted(pid: u32, file: &str, name: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs root, and is slow; tests/run --full runs it"]
fn a_minute_of_flood_with_a_follower_that_never_reads_costs_no_memory_or_heartbeat() {
    let cluster = Builder::on_hosts().scheduler(&["--lease=5s"]).start(1);
    // A pause ends with SIGCONT.
    let script = "trap 'exit 9' CONT; echo $PPID >/srv/drop/pids; yes & echo $! >>/srv/drop/pids
                  until [ -e /srv/go ]; do sleep .2; done";
    let job = cluster.submit("", script);
    let mut follower =
        cluster.client(ADMIN, &["logs", "-f", &job]).stdout(Stdio::piped()).spawn().unwrap();
    let [supervisor, printer] = wait_for("the job", || {
        let pids = cluster.on_host(0, "cat /srv/drop/pids || true");
        pids.lines().map(|pid| pid.parse().unwrap()).collect::<Vec<u32>>().try_into().ok()
    });

    sleep(Duration::from_secs(60));
    let (scheduler, written) = (cluster.scheduler().pid(), |pid| counted(pid, "io", "wchar:"));
    wait_until("enough log", || written(scheduler) > LEAST_BYTES);
    println!(
        "printed {} MiB, of which the scheduler wrote {}",
        written(printer) / MIB,
        written(scheduler) / MIB
    );
    for (name, pid) in [
        ("scheduler", scheduler),
        ("agent", cluster.agent(0).pid()),
        ("supervisor", supervisor),
        ("follower", follower.id()),
    ] {
        let peak = counted(pid, "status", "VmHWM:") << 10;
        println!("peak RSS of the {name}: {} MiB", peak / MIB);
        assert!(peak < LEAST_BYTES / 3);
    }

    cluster.on_host(0, "touch /srv/go");
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.show(&job)["attempts"].as_array().unwrap().len(), 1);
    assert!(!cluster.scheduler().stderr().contains("is lost"));
    drop(follower.stdout.take());
    assert_eq!(follower.wait().unwrap().code(), Some(141));
}
