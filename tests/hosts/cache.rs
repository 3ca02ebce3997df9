//! Each user's `$RANQ_CACHE`.

use crate::support::*;

#[test]
#[ignore = "needs root; tests/run runs it"]
fn what_was_used_longest_ago_gives_way_but_never_a_running_jobs() {
    let host_setup = "mkdir /srv/ranq; mount -t tmpfs -o size=100M,mode=755 tmpfs /srv/ranq";
    let cluster =
        Builder { host_setup, ..Builder::on_hosts() }.agents(&["--check-interval=200ms"]).start(1);
    let fill = |name: &str| {
        format!("mkdir $RANQ_CACHE/{name}; head -c 20M /dev/zero >$RANQ_CACHE/{name}/file")
    };
    cluster.add_user("ada");
    cluster
        .ranq_as(
            "ada",
            &["submit", "--command", &format!("{}; echo $RANQ_CACHE; sleep 600", fill("oldest"))],
        )
        .ok();
    let hers = cluster.wait_lines("1", 1);
    cluster.run("", &format!("ls {}", hers.trim())).fails(2, "Permission denied");
    for script in [
        fill("read"),
        fill("unread"),
        fill("newest"),
        "cat $RANQ_CACHE/read/file >/dev/null".into(),
    ] {
        cluster.run("", &script).ok();
    }
    cluster.on_host(0, "head -c 15M /dev/zero >/srv/ranq/other");
    let left = || {
        cluster.on_host(
            0,
            "cd /srv/ranq/user-caches; for it in */*; do echo ${it#*/}; done | sort | xargs",
        )
    };
    wait_until("the eviction", || left() == "newest oldest read\n");
    assert_eq!(cluster.run("", "ls $RANQ_CACHE | xargs").ok(), "newest read\n");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn tools_cache_there_only_if_the_home_folder_would_not_last() {
    let cluster = Builder::on_hosts().start(1);
    let script =
        "for it in $PIP_CACHE_DIR $UV_CACHE_DIR $HF_HOME; do echo ${it#$RANQ_CACHE/}; done | xargs";
    assert_eq!(cluster.run("", script).ok(), "\n");
    let token = cluster.ranq(&["user", "add", "ada", "--account=nobody"]).ok();
    cluster.ranq_as("ada", &["login", &token]).ok();
    let as_ada = |flag| cluster.ranq_as("ada", &["run", flag, "--command", script]).ok();
    assert_eq!(as_ada("-N1"), "pip uv huggingface\n");
    assert_eq!(as_ada("--env=HF_HOME=/data"), "pip uv /data\n");
    assert_eq!(as_ada("--env=XDG_CACHE_HOME=/data"), "\n");
}

#[test]
#[ignore = "needs root and Python's venv; tests/run runs it"]
fn the_docs_environment_is_built_once_for_all_tasks() {
    let cluster = Builder::on_hosts().start(1);
    let job = cluster.write("job.yaml", &pages::blocks("docs/isolation.md", "yaml")[0]);
    cluster.write("requirements.txt", "pip\n");
    cluster.write(
        "score.py",
        "import os, sys\nprint(sys.prefix, os.stat(sys.prefix + '/pyvenv.cfg').st_mtime_ns)",
    );
    let log = cluster.ranq(&["run", &job, "--array=1-4"]).exits(0).stdout;
    let seen = Vec::from_iter(
        log.lines().filter_map(|line| Some(line.split_once("/srv/ranq/user-caches/")?.1)),
    );
    assert_eq!(seen, [seen[0]; 4]);
}
