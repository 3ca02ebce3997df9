use crate::support::*;

#[test]
fn check_needs_no_cluster_and_its_output_is_a_job_file() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "job.yaml",
        "\u{feff}nodes: 2\r\nmemory: 16G\r\ntime_limit: 1:30:00\r\ncommand: echo hi\r\n",
    );
    let jobs = sandbox.ranq(&["check", "job.yaml", "--gpus", "4", "--json"]).json();
    let fields = ["nodes", "gpus", "memory", "time_limit", "command"]
        .map(|field| jobs[0][field].to_string());
    assert_eq!(fields, ["2", "4", "\"16GiB\"", "\"1h30m\"", "\"echo hi\""]);
    sandbox.write("again.yaml", sandbox.ranq(&["check", "job.yaml", "--gpus", "4"]).ok());
    assert_eq!(sandbox.ranq(&["check", "again.yaml", "--json"]).json(), jobs);
}

#[test]
fn mistakes_exit_2_and_name_the_way_out() {
    let sandbox = Sandbox::new();
    sandbox.write("typo.yaml", "command: x\n  # two GPUs\ngpu: 2\n");
    sandbox.write("daemon.yaml", "lisen: 127.0.0.1:0\n");
    for (line, words) in [
        (
            "check typo.yaml",
            "typo.yaml:3:1: unknown field `gpu`; did you mean `gpus`?\n  gpu: 2\n  ^\n",
        ),
        ("run python train.py", "put `--` before it: `-- python train.py`"),
        ("run hostname", "put `--` before it: `-- hostname`"),
        ("submit", "give a job file, or `--` and a command"),
        ("check --time-limit 90 -- x", "write 90s, 90m or 90h"),
        ("check --send missing -- x", "cannot send missing"),
        ("check --ranks-per-node gpus -- x", "set `gpus` too"),
        ("login nonsense", "this is not a ranq token"),
        ("scheduler run --config daemon.yaml", "did you mean `listen`?"),
    ] {
        sandbox.ranq(&line.split(' ').collect::<Vec<_>>()).fails(2, words);
    }
}

#[test]
fn a_daemon_reads_its_flags_from_a_file_and_the_command_line_wins() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "daemon.yaml",
        "state: unused\nlisten: 127.0.0.1:0\nadvertise: [a.test, 'b.test:1']\nlog_limit: 1M\n",
    );
    let scheduler = sandbox.start(&["scheduler", "run", "--config", "daemon.yaml", "--state=used"]);
    wait_until("the start", || scheduler.stderr().contains(", b.test:1"));
    assert!(sandbox.path("used/admin.yaml").exists() && !sandbox.path("unused").exists());
}

#[test]
fn listings_are_plain_text_in_a_pipe() {
    let cluster = Cluster::new(1);
    cluster.ranq(&["run", "--name", "first", "--", "printf", "\x1b[2J"]).ok();
    let table = cluster.ranq(&["jobs"]).ok();
    assert!(table.starts_with("ID  NAME   USER   STATE      NODES  GPUS  SUBMITTED"), "{table}");
    assert_has(table, "\n1   first  admin  succeeded  1  ");
    assert_has(cluster.ranq(&["nodes"]).ok(), "\nn0    default  ready  0/8  ");
    assert!(!cluster.ranq(&["show", "1"]).ok().contains('\x1b'));
}
