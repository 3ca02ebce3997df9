//! `ranq node exec` and `ranq node logs --agent`.

use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::json;

fn exec<'a>(flags: &'a str, script: &'a str) -> Vec<&'a str> {
    ["node", "exec"].into_iter().chain(flags.split(' ')).chain(["--", script]).collect()
}

#[test]
fn identical_outputs_fold_and_every_odd_node_is_named() {
    let mut cluster = Cluster::new(5);
    cluster.ranq(&["node", "drain", "n1"]).ok();
    let check =
        "{name: default, checks: [{name: odd, every: 1s, command: '[ $RANQ_NODE != n2 ]'}]}";
    cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", check)]).ok();
    cluster.wait_node(2, "unhealthy");
    assert_eq!(cluster.ranq(&exec("--pool default", "true")).ok(), "n[0-4]: no output\n");
    cluster.kill_agent(4);
    cluster.wait_node(4, "lost");

    let script = "echo same; [ $RANQ_NODE != n0 ] || { echo odd >&2; exit 3; }";
    let ran = cluster.ranq(&exec("--pool default", script)).exits(1);
    let folded = "n[1-3]:\n  same\nn0: exited with code 3\n  same\nn4: not run: it is lost\n";
    assert_eq!([ran.stdout, ran.stderr], [folded, "  odd\n"]);
    let ran = cluster.ranq(&exec("n[0-2] --json", script)).exits(1);
    let groups: serde_json::Value = ran.stdout.parse().unwrap();
    assert_eq!([&groups[0]["nodes"], &groups[0]["passed"]], [&json!(["n1", "n2"]), &json!(true)]);
    assert_eq!([&groups[1]["exit_code"], &groups[1]["stderr"]], [&json!(3), &json!("odd\n")]);

    assert_eq!(cluster.ranq(&["node", "exec", "n1", "--", "echo", "a  $b"]).ok(), "a  $b\n");
    cluster.ranq(&["node", "exec", "n1", "--", "absent", "x"]).fails(1, "n1: cannot run absent");
    let touch = format!("touch {}", cluster.at("ran"));
    cluster.ranq(&exec("n1 n9", &touch)).fails(2, "no node \"n9\"");
    cluster.ranq(&exec("n1 --time-limit 2d", &touch)).fails(2, "at most 24h");
    cluster.add_user("ada");
    cluster.ranq_as("ada", &exec("n1", &touch)).fails(125, "only an admin");
    assert!(!cluster.path("ran").exists());

    let audit = cluster.ranq(&["events", "--audit"]).ok();
    assert_has(&audit, "admin ran a command on 5 nodes (n[0-4]): echo same; [ $RANQ_NODE");
    assert!(!audit.contains("touch"), "{audit}");
    assert!(!cluster.ranq_as("ada", &["events"]).ok().contains("ran a command"));
}

#[test]
fn the_time_limit_and_ctrl_c_end_all_that_the_command_has_started() {
    let mut cluster = Cluster::new(2);
    let stubborn = "trap '' TERM; sleep 600 & yes";
    let flood = cluster.ranq(&exec("n0 --time-limit 1s", stubborn)).exits(1);
    assert_has(&flood.stderr, "n0: timed out at 1s");
    assert!(flood.stdout.starts_with("[ranq: ") && flood.stdout.len() < (1 << 20) + 100);
    wait_until("the commands to be gone", || cluster.is_quiet());

    let script = format!("trap '' TERM; sleep 600 & touch {}$RANQ_NODE; wait", cluster.at("up-"));
    let started = cluster.start(&exec("n[0-1]", &script));
    wait_until("both to start", || ["up-n0", "up-n1"].iter().all(|it| cluster.path(it).exists()));
    started.signal(Signal::SIGINT);
    assert_eq!(started.finish().exits(130).stdout, "n[0-1]: stopped before its end\n");
    wait_until("the commands to be gone", || cluster.is_quiet());

    let started = cluster.start(&exec("n1", &script.replace("up-", "again-")));
    wait_until("it to start", || cluster.path("again-n1").exists());
    let agent = cluster.take_agent(1);
    agent.signal(Signal::SIGTERM);
    agent.finish().ok();
    started.finish().fails(1, "n1: it");
    wait_until("the command to be gone", || cluster.is_quiet());
}

#[test]
fn output_cannot_drive_the_terminal_and_a_daemon_holds_nothing_up() {
    let cluster = Cluster::new(1);
    let script = r"sleep 600 & printf '\033[31ma\tb\033]0;x\007\rn7:\b\302\233\377\n'";
    let shown = cluster.ranq(&exec("--pool default", script)).ok();
    assert_eq!(shown, "n0:\n  a\tb\\rn7:\\u{8}\\u{9b}\u{fffd}\n");
    assert!(!cluster.is_quiet(), "what a command leaves running is left alone");
}

#[test]
fn the_agents_log_outlives_a_crash_and_holds_no_secret() {
    let mut cluster = Cluster::new(2);
    cluster.set_secret(ADMIN, "KEY", "hunter2").ok();
    cluster.run("--on-nodes n0 --secret KEY", "echo $KEY; exit 1").exits(1);
    cluster.ranq(&exec("n0", "echo hunter2")).ok();
    cluster.kill_agent(0);
    cluster.wait_node(0, "lost");
    let others = cluster.ranq(&["node", "logs", "n[0-1]", "--agent", "--tail", "1"]).exits(125);
    assert_has(others.stderr, "node n0 is out of reach");
    assert!(others.stdout.starts_with("n1: ") && others.stdout.lines().count() == 1);

    cluster.start_agent_with(0, &[("RANQ_LOG", "trace".into())]);
    cluster.wait_node(0, "ready");
    let log = cluster.ranq(&["node", "logs", "n0", "--agent"]).ok();
    assert_eq!(log.matches("the agent of ranq ").count(), 2, "{log}");
    for line in ["joined as node n0", "attempt 1.0.1 ", "running a command for admin"] {
        assert_has(&log, line);
    }
    for secret in ["hunter2", cluster.read("join-token").trim(), "TRACE"] {
        assert!(!log.contains(secret), "{log}");
    }
}
