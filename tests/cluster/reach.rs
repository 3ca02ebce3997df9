//! `exec`, `run -it`, `attach` and `forward`.

use crate::support::{terminal::Terminal, *};
use nix::sys::signal::Signal;
use std::{
    fs::File,
    io::{Read, Seek, Write},
    net::{Shutdown, TcpListener, TcpStream},
};

const STAYS: &str = "echo up; exec sleep 600";

fn running(cluster: &Cluster, flags: &str, ranks: usize) -> String {
    let job = cluster.submit(flags, STAYS);
    cluster.wait_lines(&job, ranks);
    job
}

fn noise(bytes: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..bytes).map(|_| random.u8(..)).collect()
}

#[test]
fn exec_runs_as_a_rank_would_and_passes_every_byte() {
    let cluster = Cluster::new(2);
    let job = running(&cluster, "-N2 --ranks-per-node 2 -e A=b", 4);
    let script = "echo $RANK $RANQ_NODE $A ${PWD##*/}; [ -t 0 ] || echo plain >&2; exit 7";
    let ran = cluster.ranq(&["exec", &job, "--rank", "3", "--", "sh", "-c", script]).exits(7);
    assert_eq!((&*ran.stdout, &*ran.stderr), ("3 n1 b work\n", "plain\n"));

    let sent = noise(20 << 20);
    let input = File::open(cluster.write("noise", &sent)).unwrap();
    let cat = Started::with_stdin(&mut cluster.client(ADMIN, &["exec", &job, "cat"]), input.into());
    assert!(cat.finish().exits(0).bytes == sent);

    // What stays in the background does not hold it up.
    assert_eq!(cluster.ranq(&["exec", &job, "sh", "-c", "sleep 600 & echo a"]).ok(), "a\n");
    cluster.ranq(&["exec", &job, "sh", "-c", "kill -9 $$"]).exits(137);
    cluster.ranq(&["exec", &job, "no-such"]).fails(127, "there is no such program");
    cluster.ranq(&["exec", &job, "--rank", "4", "true"]).fails(2, "its last is 3");
    assert_eq!(cluster.show(&job)["state"], "running");
    assert_eq!(cluster.ranq(&["logs", &job, "--rank", "3"]).ok(), "up\n");
}

#[test]
fn exec_has_a_real_terminal_when_there_is_one() {
    let cluster = Cluster::new(1);
    let job = running(&cluster, "", 1);
    let mut terminal = Terminal::start(cluster.client(ADMIN, &["exec", "-it", &job]));
    terminal.types("echo $TERM $(stty size) $(tty | cut -c-9)\r");
    terminal.shows("vt220 24 200 /dev/pts/");
    terminal
        .types("until [ \"$(stty size)\" = '50 132' ]; do sleep .05; done; echo now $((1+1))\r");
    terminal.resize(50, 132);
    terminal.shows("now 2");
    terminal.types("sh -c 'echo asleep $((1+2)); exec sleep 600'\r");
    terminal.shows("asleep 3");
    terminal.types("\x03");
    terminal.types("exit $((${?:-0} - 100))\r");
    assert_eq!(terminal.finish(), 30);
    assert!(!terminal.is_raw());
}

#[test]
fn a_command_ends_with_its_user_or_its_job() {
    let cluster = Cluster::new(1);
    let job = running(&cluster, "--grace 1h", 1);
    let start = || {
        // It reads none of its input, so that nothing behind that can arrive.
        let mut input = tempfile::tempfile().unwrap();
        input.set_len(1 << 30).unwrap();
        let mut command =
            cluster.client(ADMIN, &["exec", &job, "sh", "-c", "echo $$; exec sleep 600"]);
        let exec = Started::with_stdin(&mut command, input.try_clone().unwrap().into());
        let mut positions = Vec::new();
        wait_until("every buffer on the way to fill", || {
            positions.push(input.stream_position().unwrap());
            matches!(positions[..], [.., then, _, _, _, _, _, _, _, _, now] if now > 1 << 20 && now == then)
        });
        (wait_for("its pid", || exec.stdout().strip_suffix('\n').map(String::from)), exec)
    };
    let (pid, exec) = start();
    exec.signal(Signal::SIGKILL);
    wait_until("the hang-up", || process_state(&pid).is_none());

    let (pid, exec) = start();
    cluster.ranq(&["cancel", &job]).ok();
    exec.finish().fails(125, "the job has ended");
    assert_eq!(process_state(&pid), None);
    cluster.ranq(&["wait", &job]).exits(130);
    cluster.ranq(&["exec", &job, "true"]).fails(125, "has ended; `ranq logs");
}

#[test]
fn exec_says_what_it_cannot_reach() {
    let cluster = Cluster::new(1);
    let queued = cluster.submit("-N2", "true");
    cluster.ranq(&["exec", &queued, "true"]).fails(125, "is not running yet; `ranq why");
    let array = cluster.submit("--array 5-6", STAYS);
    cluster.wait_lines(&array, 2);
    cluster.ranq(&["exec", &array, "true"]).fails(2, "give --task N");
    cluster
        .ranq(&["exec", &array, "--task", "7", "true"])
        .fails(2, "its first is 5, and its last is 6");
    assert_eq!(
        cluster.ranq(&["exec", &array, "--task", "6", "printenv", "RANQ_TASK_INDEX"]).ok(),
        "6\n"
    );
    cluster.ranq(&["attach", &array]).fails(2, "is not interactive");

    let preparing = cluster.ranq(&["submit", "--prep", STAYS, "--", "true"]).ok();
    wait_until("its prep", || cluster.ranq(&["logs", preparing.trim()]).stderr.contains("up\n"));
    cluster.ranq(&["exec", preparing.trim(), "true"]).ok();
}

#[test]
fn only_the_owner_and_admins_get_in() {
    let cluster = Cluster::new(1);
    for user in ["ada", "bob"] {
        cluster.add_user(user);
    }
    cluster.ranq_as("ada", &["submit", "-i", "--", "cat"]).ok();
    wait_until("the job", || cluster.show("1")["state"] == "running");
    for args in [&["exec", "1", "true"][..], &["forward", "1", "6006"], &["attach", "1"]] {
        cluster.ranq_as("bob", args).fails(125, "belongs to another user");
    }
    cluster.ranq_as("ada", &["exec", "1", "true"]).ok();
    cluster.ranq(&["exec", "1", "true"]).ok();
}

#[test]
fn an_interactive_job_outlives_both_daemons_and_ends_as_its_shell_does() {
    let mut cluster = Cluster::new(2);
    let args = ["run", "-it", "-N2", "--prep", "echo readied; export P=q", "--", "bash"];
    let mut terminal = Terminal::start(cluster.client(ADMIN, &args));
    terminal.shows("readied");
    terminal.types("mine=$P$P; echo far=$(ssh n1 printenv RANQ_NODE)\r");
    terminal.shows("far=n1");

    cluster.stop_scheduler(Signal::SIGKILL);
    wait_until("the terminal to be given back", || !terminal.is_raw());
    cluster.kill_agent(0);
    cluster.start_scheduler();
    cluster.start_agent(0);
    terminal.types("echo still=$mine\r");
    terminal.shows("still=qq");

    let mut second = Terminal::start(cluster.client(ADMIN, &["attach", "1"]));
    terminal.shows("attached from elsewhere");
    assert_eq!(terminal.finish(), 125);
    second.types("echo $mine >$RANQ_OUTPUT/kept; echo bye=$mine; exit 3\r");
    second.shows("bye=qq");
    assert_eq!(second.finish(), 3);
    let job = cluster.show("1");
    assert_eq!((&job["exit_code"], job["attempts"].as_array().unwrap().len()), (&3.into(), 1));
    assert_eq!(cluster.files("1"), ["kept"]);
}

#[test]
fn a_cancel_reaches_what_an_interactive_shell_runs() {
    let cluster = Cluster::new(1);
    let args = ["run", "-it", "--grace", "1h", "--", "bash"];
    let mut terminal = Terminal::start(cluster.client(ADMIN, &args));
    terminal.types(
        "sh -c 'trap \"touch saved; exit\" TERM; echo at $((1+1)); while sleep .05; do :; done'\r",
    );
    terminal.shows("at 2");
    cluster.ranq(&["cancel", "1"]).ok();
    assert_eq!(terminal.finish(), 130);
    assert_eq!(cluster.files("1"), ["work/saved"]);

    cluster.write(
        "trainer.sh",
        "trap 'touch saved; exit' TERM; echo at 3; while :; do read line; done",
    );
    let mut terminal = Terminal::start(cluster.client(ADMIN, &args));
    // Under another name, as a program that is no shell has.
    terminal.types(&format!(
        "ln -s /bin/sh $TMPDIR/train; exec $TMPDIR/train {}\r",
        cluster.at("trainer.sh")
    ));
    terminal.shows("at 3");
    cluster.ranq(&["cancel", "2"]).ok();
    assert_eq!(terminal.finish(), 130);
    assert_eq!(cluster.files("2"), ["work/saved"]);
}

#[test]
fn a_user_with_no_input_does_not_end_the_shell() {
    let cluster = Cluster::new(1);
    let mut first = Terminal::start(cluster.client(ADMIN, &["run", "-it", "--", "bash"]));
    first.types("while sleep .05; do echo tick $((1+1)); done &\r");
    first.shows("tick 2");
    let watcher = cluster.start(&["attach", "1"]);
    wait_until("it to have watched", || watcher.stdout().matches("tick 2").count() > 10);
    let mut last = Terminal::start(cluster.client(ADMIN, &["attach", "1"]));
    last.types("exit 7\r");
    assert_eq!(last.finish(), 7);
}

#[test]
fn input_that_is_used_up_or_unreadable_is_no_success() {
    let cluster = Cluster::new(1);
    let once = "cat; [ $RANQ_ATTEMPT = 2 ]";
    cluster.run("-i --retries 1", once).fails(125, "its input has been used");
    cluster.ranq(&["wait", "1"]).exits(130);

    let job = running(&cluster, "", 1);
    let folder = File::open(cluster.path("")).unwrap();
    let cat =
        Started::with_stdin(&mut cluster.client(ADMIN, &["exec", &job, "cat"]), folder.into());
    cat.finish().fails(125, "cannot read the input: Is a directory");
    cluster.ranq(&["check", "-i", "--stall-limit", "1m", "--", "a"]).fails(2, "use `time_limit`");
}

#[test]
fn an_interactive_job_can_be_part_of_a_pipe() {
    let (sandbox, sent) = (Sandbox::new(), noise(3 << 20));
    let input = File::open(sandbox.write("noise", &sent)).unwrap();
    let mut command = sandbox.command(RANQ);
    let run =
        Started::with_stdin(command.args(["run", "--local", "1", "-i", "--", "cat"]), input.into());
    assert!(run.finish().exits(0).bytes == sent);
    sandbox.ranq(&["run", "--local", "1", "-i", "--", "no-such"]).fails(127, "no such program");
    sandbox.ranq(&["check", "-i", "--array", "1-2", "--", "a"]).fails(2, "is for one command");
}

#[test]
fn forward_fetches_a_page_and_ends_with_the_job() {
    let cluster = Cluster::new(1);
    let job = running(&cluster, "", 1);
    // Local nodes share our loopback, so this is on the job's node.
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port().to_string();
    let forward = cluster.start(&["forward", &job, &port]);
    let url = wait_for("its address", || forward.stdout().strip_suffix('\n').map(String::from));
    let curl = || Started::new(cluster.command("curl").args(["-sS", "--noproxy", "*", &url]));

    // Readers that have stalled hold up no other.
    let stall = |()| {
        let reader = TcpStream::connect(url.strip_prefix("http://").unwrap()).unwrap();
        let mut flooded = server.accept().unwrap().0;
        flooded.set_write_timeout(Some(std::time::Duration::from_millis(300))).unwrap();
        (0..1024).find(|_| flooded.write_all(&[0; 64 << 10]).is_err());
        (reader, flooded)
    };
    let _stalled = [(); 6].map(stall);
    let (fetching, page) = (curl(), noise(10 << 20));
    let mut visitor = server.accept().unwrap().0;
    let mut request = [0; 5];
    visitor.read_exact(&mut request).unwrap();
    assert_eq!(&request, b"GET /");
    visitor.write_all(&[b"HTTP/1.0 200 OK\r\n\r\n", &page[..]].concat()).unwrap();
    visitor.shutdown(Shutdown::Write).unwrap();
    assert!(fetching.finish().exits(0).bytes == page);

    drop(server);
    assert_ne!(curl().finish().code, 0);
    wait_until("the reason", || {
        forward.stderr().contains(&format!("nothing listens on port {port}"))
    });
    cluster.ranq(&["forward", &job, &port, "--local-port", &port]).fails(2, "is its own");
    cluster.ranq(&["cancel", &job]).ok();
    assert_has(forward.finish().exits(0).stderr, "has ended");
}
