use crate::support::*;
use nix::sys::signal::{SIGKILL, SIGTERM};
use std::fs;

/// `ranq scheduler VERB` with the flags that say where the state is.
pub fn state_args(cluster: &mut Cluster, words: &[&str]) -> Vec<String> {
    let (state, flags) = (cluster.at("scheduler"), cluster.scheduler_flags().clone());
    let places = flags.windows(2).filter(|pair| ["--database", "--files"].contains(&&*pair[0]));
    let places: Vec<_> = places.flatten().map(String::as_str).collect();
    [&["scheduler"], words, &["--state", &state], &places]
        .concat()
        .into_iter()
        .map(String::from)
        .collect()
}

pub fn on_state(cluster: &mut Cluster, words: &[&str]) -> Ran {
    let args = state_args(cluster, words);
    cluster.ranq(&strs(&args))
}

/// Kills the scheduler, and takes its database away.
fn lose_database(cluster: &mut Cluster) {
    cluster.stop_scheduler(SIGKILL);
    for file in ["ranq.db", "ranq.db-wal", "ranq.db-shm"] {
        let _ = fs::remove_file(cluster.path("scheduler").join(file));
    }
    let flags = cluster.scheduler_flags();
    if let Some(at) = flags.iter().position(|flag| flag == "--database") {
        flags[at + 1] = postgres::new_database();
    }
}

pub fn lose_everything_and_restore(cluster: &mut Cluster) {
    lose_database(cluster);
    fs::remove_dir_all(cluster.path("scheduler")).unwrap();
    on_state(cluster, &["restore", "backup"]).ok();
    cluster.start_scheduler();
}

#[test]
fn a_backup_brings_back_jobs_users_and_keys_and_no_id_is_used_twice() {
    let mut cluster = Cluster::new(1);
    cluster.add_user("ada");
    cluster.set_secret("ada", "KEY", "sesame").ok();
    cluster.run("", "echo said; echo kept >$RANQ_OUTPUT/f").ok();
    cluster.ranq(&["node", "drain", "n0"]).ok();
    cluster.write("sent", "along\n");
    let submit =
        ["submit", "--send", "sent", "--secret", "KEY", "--command", "cat sent; echo $KEY"];
    let queued = cluster.ranq_as("ada", &submit).ok();
    on_state(&mut cluster, &["backup", "backup"]).ok();
    on_state(&mut cluster, &["backup", "backup"]).fails(125, "backup is not empty");
    on_state(&mut cluster, &["restore", "backup"]).fails(125, "another ranq daemon is using");

    let mut last_id: u64 = cluster.submit("", "true").parse().unwrap();
    for _ in 0..2 {
        lose_everything_and_restore(&mut cluster);
        let id = cluster.submit("", "true").parse().unwrap();
        assert!(id > last_id, "{id} follows {last_id}");
        last_id = id;
    }
    assert_eq!(cluster.ranq(&["logs", "1"]).ok(), "said\n");
    cluster.ranq(&["get", "1", "--to", "again"]).ok();
    assert_eq!(cluster.read("again/f"), "kept\n");
    cluster.ranq(&["node", "resume", "n0"]).ok();
    cluster.ranq_as("ada", &["wait", queued.trim()]).ok();
    assert_eq!(cluster.ranq_as("ada", &["logs", queued.trim()]).ok(), "along\nsesame\n");

    cluster.stop_scheduler(SIGTERM).ok();
    let refusal = on_state(&mut cluster, &["restore", "backup"]).exits(125).stderr;
    assert!(refusal.contains("is in the way") || refusal.contains("holds a cluster"), "{refusal}");
    fs::remove_file(cluster.path("backup/backup.json")).unwrap();
    on_state(&mut cluster, &["restore", "backup"]).fails(125, "is not a whole backup");
}

#[test]
fn a_restore_kills_no_job_that_it_has_not_heard_of_and_runs_none_beside_itself() {
    let mut cluster = Cluster::new(1);
    let (ledger, gate) = (cluster.write("ledger", ""), cluster.at("gate-"));
    let script = |name: &str| {
        format!(
            "echo {name} begins >>{ledger}; echo $RANQ_ATTEMPT $$; \
             until [ -e {gate}{name} ]; do sleep .02; done; echo {name} ends >>{ledger}"
        )
    };
    let [adopted, ended] = ["adopted", "ended"].map(|name| cluster.submit("", &script(name)));
    let queued = cluster.submit(&format!("--after {ended}"), &script("queued"));
    let adopted_log = cluster.wait_lines(&adopted, 1);
    on_state(&mut cluster, &["backup", "backup", "--without-files"]).ok();

    cluster.start_agent(1);
    cluster.write("gate-ended", "");
    let stray_log = cluster.wait_lines(&queued, 1);
    let unknown =
        ["-N2", "-N2 --launch leader"].map(|flags| cluster.submit(flags, &script("unknown")));
    cluster.wait_lines(&unknown[0], 2);
    cluster.wait_lines(&unknown[1], 1);
    lose_database(&mut cluster);
    cluster.kill_agent(1);
    on_state(&mut cluster, &["restore", "backup"]).ok();
    cluster.start_scheduler();
    cluster.start_agent(1);

    let jobs_on = |node| cluster.wait_node(node, "ready")["jobs"].as_array().unwrap().len();
    wait_until("the strays to show", || jobs_on(0) + jobs_on(1) == 6);
    cluster.ranq(&["show", &unknown[0]]).fails(2, "there is no job");
    cluster.write("gate-unknown", "");
    cluster.write("gate-adopted", "");
    cluster.ranq(&["wait", &adopted, &ended]).ok();
    assert_eq!(cluster.ranq(&["logs", &adopted]).ok(), adopted_log);
    assert_has(cluster.show(&ended)["attempts"][0]["reason"].to_string(), "since the backup");
    assert_has(cluster.show(&queued)["reason"].to_string(), "waits for that run to end");
    cluster.write("gate-queued", "");
    cluster.ranq(&["wait", &queued]).ok();
    wait_until("the nodes to be free", || jobs_on(0) + jobs_on(1) == 0);

    let ledger = cluster.read("ledger");
    let story = |name| Vec::from_iter(ledger.lines().filter_map(|line| line.strip_prefix(name)));
    assert_eq!(story("adopted "), ["begins", "ends"]);
    assert_eq!(story("unknown "), ["begins", "begins", "begins", "ends", "ends", "ends"]);
    assert!(story("queued ").chunks(2).all(|run| run == ["begins", "ends"]), "{ledger}");
    assert_eq!(stray_log.lines().count(), cluster.ranq(&["logs", &queued]).ok().lines().count());
}

#[test]
fn a_torn_last_commit_is_survived_and_other_damage_is_named() {
    let mut cluster = Builder::on_sqlite().start(0);
    (0..20).for_each(|_| drop(cluster.submit("", "true")));
    cluster.stop_scheduler(SIGKILL);
    let read = |cluster: &Cluster, file| fs::read(cluster.path("scheduler").join(file)).unwrap();
    let refuses_zeros_at = |cluster: &Cluster, file, at: usize| {
        let (whole, path) = (read(cluster, file), format!("scheduler/{file}"));
        let mut damaged = whole.clone();
        damaged[at..at + 4096].fill(0);
        cluster.write(&path, &damaged);
        let run = ["scheduler", "run", "--state", "scheduler", "--listen", "127.0.0.1:0"];
        let refusal = cluster.ranq(&run).exits(125).stderr;
        assert!(refusal.contains("damaged") || refusal.contains("malformed"), "{refusal}");
        assert_has(refusal, "`ranq scheduler restore`");
        assert!(read(cluster, file) == damaged);
        cluster.write(&path, whole);
    };
    let log = read(&cluster, "ranq.db-wal");
    refuses_zeros_at(&cluster, "ranq.db-wal", 0);
    refuses_zeros_at(&cluster, "ranq.db-wal", log.len() / 2);

    cluster.write("scheduler/ranq.db-wal", &log[..log.len() - 100]);
    cluster.start_scheduler();
    assert_eq!(cluster.ranq(&["jobs", "--json"]).json().as_array().unwrap().len(), 19);
    cluster.stop_scheduler(SIGTERM).ok();
    let pages = read(&cluster, "ranq.db").len() / 4096;
    refuses_zeros_at(&cluster, "ranq.db", (pages - 1) * 4096);
}
