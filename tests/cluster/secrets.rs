use crate::support::*;
use nix::sys::signal::Signal;

#[test]
fn a_secret_reaches_its_owners_jobs_alone() {
    let cluster = Cluster::new(1);
    cluster.add_user("ada");
    cluster.add_user("bob");
    cluster.set_secret("ada", "TOKEN", "ada's 'own' $value\n").ok();
    let print = |user| cluster.ranq_as(user, &["run", "--secret=TOKEN", "--", "printenv", "TOKEN"]);
    assert_eq!(print("ada").ok(), "ada's 'own' $value\n");
    print("bob").fails(2, "bob has no secret TOKEN; `ranq secret set TOKEN`");
    cluster.ranq_as("ada", &["run", "--", "printenv", "TOKEN"]).exits(1);
    assert_eq!(cluster.ranq_as("bob", &["secret", "list", "--json"]).ok(), "[]\n");

    cluster.set_secret("bob", "TOKEN --shared", "x").fails(125, "only an admin");
    cluster.set_secret("bob", "TOKEN --user=ada", "x").fails(125, "only an admin");
    cluster.set_secret(ADMIN, "TOKEN --shared", "two\nlines\r\n").ok();
    assert_eq!(print("bob").ok(), "two\nlines\n");
    assert_has(print("ada").ok(), "ada's");

    let slip = cluster.set_secret("ada", "TOKEN=hunter2", "x").exits(2);
    assert!(!slip.stderr.contains("hunter2"));
    cluster.set_secret("ada", "EMPTY", "\n").fails(2, "1 byte to 64 KiB");
}

#[test]
fn a_secret_that_is_removed_or_unreadable_fails_only_the_jobs_that_name_it() {
    let mut cluster = Cluster::new(1);
    cluster.set_secret(ADMIN, "A", "a").ok();
    cluster.set_secret(ADMIN, "B", "b").ok();
    cluster.ranq(&["node", "drain", "n0"]).ok();
    let job = cluster.submit("--secret A", "true");
    cluster.ranq(&["secret", "remove", "A"]).ok();
    cluster.ranq(&["node", "resume", "n0"]).ok();
    cluster.ranq(&["wait", &job]).fails(125, "admin has no secret A");

    cluster.stop_scheduler(Signal::SIGKILL);
    cluster.start_scheduler();
    assert_eq!(cluster.run("--secret B", "echo $B").ok(), "b\n");
    cluster.stop_scheduler(Signal::SIGKILL);
    std::fs::remove_file(cluster.path("scheduler/secrets.key")).unwrap();
    cluster.start_scheduler();
    cluster.run("--secret B", "true").fails(125, "secret B cannot be decrypted; set it again");
    cluster.run("", "true").ok();
}
