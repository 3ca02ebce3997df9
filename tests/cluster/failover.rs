use crate::{
    backup::on_state,
    support::{postgres::sql, *},
};
use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM, Signal};
use std::{collections::BTreeSet, time::Instant};

/// Two schedulers, of which the cluster's own leads, and two nodes.
struct Pair {
    standby: Started,
    url: String,
    cluster: Cluster,
}

fn start_fellow(cluster: &Cluster, state: &str, url: &str, files: &str) -> Started {
    let address = &cluster.admin_token().addresses[0];
    let listen = format!("{}:0", address.rsplit_once(':').unwrap().0);
    let place = ["--state", state, "--database", url, "--files", files];
    cluster.start(&[&["scheduler", "run", "--http=off", "--listen", &listen], &place[..]].concat())
}

impl Pair {
    fn new() -> Self {
        let url = postgres::new_database();
        let mut cluster =
            Builder::default().scheduler(&["--database", &url, "--files", "shared"]).start(0);
        let standby = start_fellow(&cluster, "standby", &url, "shared");
        wait_until("tokens to lead to both", || cluster.admin_token().addresses.len() == 2);
        cluster.write("join-token", cluster.ranq(&["token", "create"]).ok());
        (0..2).for_each(|index| cluster.start_agent(index));
        (0..2).for_each(|index| drop(cluster.wait_node(index, "ready")));
        Self { standby, url, cluster }
    }
}

fn terms_of(scheduler: &Started) -> usize {
    scheduler.stderr().matches("this scheduler leads").count()
}

/// Sends the leader this signal under load, and checks that nothing is lost or run twice.
fn fail_over(signal: Signal) -> Pair {
    let pair = Pair::new();
    let cluster = &pair.cluster;
    let (ledger, gate) = (cluster.write("ledger", ""), cluster.at("gate"));
    cluster.set_secret(ADMIN, "KEY", "sesame").ok();
    let wait = format!(
        "echo $$; until [ -e {gate} ]; do sleep .05; done; echo $$ | tee $RANQ_OUTPUT/pid$RANK"
    );
    let follower = cluster.start(&["run", "-N2", "--to", "out", "--command", &wait]);
    wait_until("the long job", || follower.stdout().lines().count() == 2);
    let record = format!("echo $RANQ_JOB_ID.$RANQ_TASK_INDEX >>{ledger}; echo $KEY");
    let array = cluster.submit("--array 0-99%4", &record);
    wait_until("the load", || cluster.read("ledger").lines().count() >= 10);

    let began = Instant::now();
    cluster.scheduler().signal(signal);
    let meanwhile = cluster.start(&["submit", "--secret", "KEY", "--command", &record]);
    wait_until("a new leader", || terms_of(&pair.standby) == 1);
    let (led, job) = (began.elapsed(), meanwhile.finish().ok());
    println!("{signal}: led after {led:.1?}, and took a job after {:.1?}", began.elapsed());
    cluster.ranq(&["wait", &array, job.trim()]).ok();
    assert_eq!(cluster.ranq(&["logs", job.trim()]).ok(), "sesame\n");

    cluster.write("gate", "");
    let log = follower.finish().ok();
    let lines = sorted_lines(&log);
    assert!(lines.len() == 4 && lines[0] == lines[1] && lines[2] == lines[3], "{log}");
    assert_eq!(format!("[1] {}", cluster.read("out/pid1").trim()), lines[2]);
    let ledger = cluster.read("ledger");
    assert_eq!([ledger.lines().count(), BTreeSet::from_iter(ledger.lines()).len()], [101; 2]);
    pair
}

#[test]
#[ignore = "needs PostgreSQL; tests/run runs it"]
fn a_killed_leader_is_replaced() {
    fail_over(SIGKILL);
}

#[test]
#[ignore = "needs PostgreSQL; tests/run runs it"]
fn a_frozen_leader_is_replaced_changes_nothing_on_thawing_and_can_lead_again() {
    let Pair { standby, url, cluster } = fail_over(SIGSTOP);
    standby.signal(SIGSTOP);
    let tables = ["cluster", "nodes", "jobs", "tasks", "progress", "usage", "ranq"];
    let rows = tables.map(|table| format!("SELECT t::text FROM {table} t")).join(" UNION ");
    let contents = || sql(&url, &format!("{rows} ORDER BY 1"));
    // The pulse goes on, or the thawed one would rightly take the lead back.
    let pulse = || drop(sql(&url, "SELECT nextval('pulse')"));
    pulse();
    let before = contents();
    cluster.scheduler().signal(SIGCONT);
    wait_until("it to stand by", || {
        pulse();
        cluster.scheduler().stderr().contains("standing by")
    });
    assert!(contents() == before);
    assert_has(cluster.scheduler().stderr(), "no longer leads");

    standby.signal(SIGKILL);
    assert_eq!(cluster.run("-N2", "true").code, 0);
    assert_eq!(terms_of(cluster.scheduler()), 2);
}

#[test]
#[ignore = "needs PostgreSQL; tests/run runs it"]
fn a_leader_whose_epoch_has_passed_commits_nothing_though_its_connection_lives() {
    let url = postgres::new_database();
    let cluster = Builder::default().scheduler(&["--database", &url]).start(0);
    let submit = cluster.start(&["submit", "--", "true"]);
    sql(&url, "UPDATE ranq SET epoch = epoch + 1");
    wait_until("its second term", || terms_of(cluster.scheduler()) == 2);
    assert_has(cluster.scheduler().stderr(), "another scheduler has taken the lead");
    assert_eq!(submit.finish().ok(), "1\n");
    assert_eq!(sql(&url, "SELECT count(*) FROM jobs"), "1\n");
}

#[test]
#[ignore = "needs PostgreSQL; tests/run runs it"]
fn reads_and_commits_that_hang_hold_up_nothing_else_and_are_tried_again() {
    let url = postgres::new_database();
    let cluster = Builder::default().scheduler(&["--database", &url]).start(1);
    let script =
        format!("echo 1; until [ -e {} ]; do sleep .05; done; echo 2; sleep 600", cluster.at("go"));
    let logs = cluster.start(&["logs", "--follow", &cluster.submit("--name first", &script)]);
    wait_until("the first line", || logs.stdout() == "1\n");
    let locks = "FROM pg_locks WHERE relation = 'events'::regclass \
                 AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    let is_there = |which| !sql(&url, &format!("SELECT pid {locks} AND {which}")).is_empty();
    let end = |which| sql(&url, &format!("SELECT pg_terminate_backend(pid) {locks} AND {which}"));
    let (holder, blocked) =
        ("mode LIKE '%ExclusiveLock' AND granted AND mode NOT LIKE 'Row%'", "NOT granted");

    // A reader that hangs, and then dies, is no concern of the engine's.
    let _holder = postgres::start_sql(&url, "LOCK events; SELECT pg_sleep(600)");
    wait_until("the lock", || is_there(holder));
    let follower = cluster.start(&["events"]);
    wait_until("the read", || is_there(blocked));
    cluster.ranq(&["nodes"]).ok();
    end(blocked);
    end(holder);
    assert_has(follower.finish().ok(), "job 1 (first) was submitted");

    // A commit that hangs holds up no log.
    let _holder = postgres::start_sql(&url, "LOCK events IN EXCLUSIVE MODE; SELECT pg_sleep(600)");
    wait_until("the lock", || is_there(holder));
    let submit = cluster.start(&["submit", "--", "true"]);
    wait_until("the commit", || is_there(blocked));
    cluster.write("go", "");
    wait_until("the second line", || logs.stdout() == "1\n2\n");
    assert!(!cluster.scheduler().stderr().contains("no longer leads"));
    end(blocked);
    wait_until("the term's end", || cluster.scheduler().stderr().contains("no longer leads"));
    end(holder);
    assert_eq!(submit.finish().ok(), "2\n");
    let log = cluster.scheduler().stderr();
    let ending = log.lines().find(|line| line.contains("no longer leads")).unwrap();
    assert_has(ending, "terminating connection");
}

#[test]
#[ignore = "needs PostgreSQL; tests/run runs it"]
fn jobs_outlast_an_outage_of_the_database() {
    let Pair { standby, url, cluster } = Pair::new();
    let gate = cluster.at("gate");
    let job = cluster.submit("", &format!("echo $$; until [ -e {gate} ]; do sleep .05; done"));
    let log = cluster.wait_lines(&job, 1);
    let (name, server) = (sql(&url, "SELECT current_database()"), postgres::url_of("postgres"));
    sql(&server, &format!("ALTER DATABASE {name} ALLOW_CONNECTIONS false"));
    let sessions = format!("FROM pg_stat_activity WHERE datname = '{}'", name.trim());
    sql(&server, &format!("SELECT pg_terminate_backend(pid) {sessions}"));
    for scheduler in [&standby, cluster.scheduler()] {
        wait_until("a complaint", || scheduler.stderr().contains("not currently accepting"));
    }
    cluster.write("gate", "");
    sql(&server, &format!("ALTER DATABASE {name} ALLOW_CONNECTIONS true"));
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.ranq(&["logs", &job]).ok(), log);
}

#[test]
#[ignore = "needs PostgreSQL; tests/run runs it"]
fn a_scheduler_that_could_not_take_over_says_so_at_its_start() {
    let url = postgres::new_database();
    let mut cluster =
        Builder::default().scheduler(&["--database", &url, "--files", "shared"]).start(0);
    let refuses = |cluster: &Cluster, url: &str, files, words| {
        let refusal = start_fellow(cluster, "other", url, files).finish().exits(125).stderr;
        assert_has(&refusal, words);
        assert!(!refusal.contains(url.split([':', '@']).nth(2).unwrap()), "{refusal}");
    };
    refuses(&cluster, &url, "unmounted", "does not hold this cluster's files");
    refuses(&cluster, &url.replace("ranq:", "ranq:wrong"), "shared", "password authentication");
    refuses(&cluster, &postgres::url_of("absent"), "shared", "does not exist");
    refuses(&cluster, &postgres::new_database(), "shared", "a cluster has lived here");
    let (server, _) = url.split_once('?').unwrap();
    refuses(&cluster, &format!("{server}?sslrootcert=scheduler/ca.pem"), "shared", "certificate");
    refuses(&cluster, &format!("{server}?sslmode=disable"), "shared", "no encryption");
    start_fellow(&cluster, "other", "mysql://x", "shared").finish().fails(2, "postgres://USER@");

    cluster.stop_scheduler(SIGTERM).ok();
    let before = sql(&url, "UPDATE ranq SET version = 99 RETURNING epoch");
    refuses(&cluster, &url, "shared", "schema version 99");
    assert_eq!(sql(&url, "SELECT epoch FROM ranq").lines().next(), before.lines().next());
}

#[test]
#[ignore = "needs PostgreSQL; tests/run runs it"]
fn a_cluster_moves_from_sqlite_under_a_running_job() {
    let mut cluster = Builder::on_sqlite().start(1);
    cluster.set_secret(ADMIN, "KEY", "sesame").ok();
    cluster.run("--array 0-2", "echo $RANQ_TASK_INDEX | tee $RANQ_OUTPUT/f").ok();
    let gate = cluster.at("gate");
    let job =
        cluster.submit("", &format!("echo $$; until [ -e {gate} ]; do sleep .05; done; echo $$"));
    let (line, shown) = (cluster.wait_lines(&job, 1), cluster.show("1"));
    let flags = ["--database".into(), postgres::new_database(), "--files".into(), "shared".into()];
    cluster.scheduler_flags().extend(flags);
    on_state(&mut cluster, &["migrate"]).fails(125, "another ranq daemon is using");
    cluster.stop_scheduler(SIGTERM).ok();
    on_state(&mut cluster, &["migrate"]).ok();
    on_state(&mut cluster, &["migrate"]).fails(125, "there is no");
    let old_way = ["scheduler", "run", "--state", "scheduler", "--listen", "127.0.0.1:0"];
    cluster.ranq(&old_way).fails(125, "give its --database");
    std::fs::remove_dir_all(cluster.path("scheduler/data")).unwrap();

    cluster.start_scheduler();
    cluster.write("gate", "");
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.ranq(&["logs", &job]).ok(), line.repeat(2));
    assert_eq!(cluster.show("1"), shown);
    cluster.ranq(&["get", "1", "--to", "again"]).ok();
    assert_eq!(cluster.read("again/task-2/f"), "2\n");
    assert_eq!(cluster.run("--secret KEY", "echo $KEY $RANQ_JOB_ID").ok(), "sesame 3\n");
}

#[test]
#[ignore = "needs PostgreSQL; tests/run runs it"]
fn a_new_ca_is_begun_under_one_leader_and_finished_under_the_next() {
    let Pair { standby, mut cluster, .. } = Pair::new();
    let gate = cluster.at("gate");
    let job = cluster.submit("-N2", &format!("echo up; until [ -e {gate} ]; do sleep .05; done"));
    cluster.wait_lines(&job, 2);
    cluster.ranq(&["ca", "rotate"]).ok();
    cluster.stop_scheduler(SIGKILL);
    wait_until("a new leader", || terms_of(&standby) == 1);
    cluster.ranq(&["ca", "retire"]).ok();
    // Its ca.pem is out of date, and it must still know the cluster for its own.
    cluster.spawn_scheduler();
    wait_until("it to stand by", || cluster.scheduler().stderr().contains("standing by"));
    standby.signal(SIGKILL);
    cluster.write("gate", "");
    wait_until("it to lead", || terms_of(cluster.scheduler()) == 1);
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.show(&job)["attempt_count"], 1);
    assert_eq!(cluster.read("scheduler/ca.pem"), cluster.read("standby/ca.pem"));
}
