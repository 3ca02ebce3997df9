use crate::support::*;

#[test]
#[ignore = "needs root; tests/run runs it"]
fn two_users_on_one_node_cannot_read_each_others_files_or_use_each_others_socket() {
    let cluster = Builder::on_hosts().start(2);
    cluster.add_user("ada");
    cluster.add_user("bob");
    let script = "echo private | tee secret $RANQ_OUTPUT/secret $TMPDIR/secret ~/secret >/dev/null
                  for node in n0 n1; do ssh $node 'echo $(id -un) $(id -u) $(id -G)'; done; exec sleep 600";
    cluster.ranq_as("ada", &["submit", "-N2", "--launch=leader", "--command", script]).ok();
    let log = cluster.wait_lines("1", 2);
    let uid = log.split(' ').nth(1).unwrap();
    assert_eq!(log, format!("ranq-ada {uid} {uid}\n").repeat(2));

    // An admin, too, is there as the job's account.
    assert_eq!(cluster.ranq(&["exec", "1", "--rank", "1", "id", "-un"]).ok(), "ranq-ada\n");

    let theirs = "/srv/ranq/jobs/1.0";
    let as_bob =
        |script: &str| cluster.ranq_as("bob", &["run", "--launch=leader", "--command", script]);
    let files = ["work/secret", "output/secret", "tmp/secret", "logs/rank-0.stdout.0"]
        .map(|file| format!("{theirs}/{file}"));
    for file in files
        .iter()
        .map(String::as_str)
        .chain(["/srv/home/ranq-ada/secret", "/srv/ranq/identity/key.pem"])
    {
        cluster.on_host(0, &format!("test -s {file}"));
        as_bob(&format!("cat {file}")).fails(1, "Permission denied");
    }
    as_bob(&format!("ln -s {theirs}/work/secret $RANQ_OUTPUT/link"))
        .fails(0, "a link that leads out");

    let borrow = format!("RANQ_JOB_DIR={theirs} ssh n1 id");
    as_bob(&borrow).fails(255, "Permission denied");
    // Even if the owner opens up her folder and her socket.
    cluster.on_host(0, &format!("chmod 777 {theirs} {theirs}/run {theirs}/run/launch.sock"));
    as_bob(&borrow).fails(255, "this socket is another account's");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_named_account_is_used_and_a_missing_one_fails_only_that_job() {
    let cluster = Builder::on_hosts().start(1);
    for (user, account) in [("ada", "nobody"), ("bob", "absent")] {
        cluster
            .ranq_as(
                user,
                &["login", &cluster.ranq(&["user", "add", user, "--account", account]).ok()],
            )
            .ok();
    }
    cluster
        .ranq_as("bob", &["run", "--", "true"])
        .fails(125, "could not be set up on n0: there is no account absent");
    assert_eq!(cluster.ranq_as("ada", &["run", "--", "id", "-un"]).ok(), "nobody\n");
    assert_eq!(cluster.run("", "id -un").ok(), "ranq-admin\n");
    cluster.ranq(&["run", "--", "no-such-program"]).fails(127, "there is no such program");

    let ran = cluster
        .run("--to out", "cd $RANQ_OUTPUT; echo 1 >open; echo 2 >sealed; chmod 0 sealed")
        .exits(125);
    assert_has(
        ran.stderr,
        "unreadable on n0, and kept in /srv/ranq/jobs/5.0.1 until they are fetched or removed: output/sealed",
    );
    assert_eq!(cluster.read("out/open"), "1\n");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_client_or_an_agent_without_a_valid_credential_is_refused() {
    let cluster = Builder::on_hosts().start(1);
    let forge = |token: ranq_proto::Token| {
        ranq_proto::Token { secret: "00".repeat(24), ..token }.to_string()
    };
    cluster.write("forged", format!("token: {}", forge(cluster.admin_token())));
    cluster.ranq_as("forged", &["submit", "--", "true"]).fails(125, "the token is not known here");

    let join_token = cluster.read("join-token");
    cluster.ranq(&["token", "revoke", join_token.trim()]).ok();
    for (token, words) in [
        (
            forge(join_token.parse().unwrap()),
            "refused to let this node join: the token is not known here",
        ),
        (join_token, "or was revoked"),
        (cluster.admin_token().to_string(), "this is a login token"),
    ] {
        let flags = ["--name", "intruder", "--token-file", &cluster.write("bad-token", token)];
        Started::new(cluster.agent_command(0, "/srv/other").args(flags)).finish().fails(125, words);
    }
    assert_eq!(cluster.ranq(&["nodes", "--json"]).json().as_array().unwrap().len(), 1);
    assert_eq!(cluster.run("", "hostname").ok(), "n0\n");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_retry_runs_with_the_account_that_its_user_has_now() {
    let cluster = Builder::on_hosts().start(1);
    let add = |account| {
        let token = cluster.ranq(&["user", "add", "ada", "--returning", "--account", account]).ok();
        cluster.ranq_as("ada", &["login", &token]).ok();
    };
    add("root");
    assert_eq!(
        cluster.ranq_as("ada", &["run", "--command", "id -un; false"]).exits(1).stdout,
        "root\n"
    );
    cluster.ranq(&["user", "remove", "ada"]).ok();
    add("nobody");
    cluster.ranq_as("ada", &["retry", "1"]).ok();
    cluster.ranq_as("ada", &["wait", "1"]).exits(1);
    assert_eq!(cluster.ranq_as("ada", &["logs", "1"]).ok(), "nobody\n");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn what_root_restores_goes_to_the_owner_of_the_state_folder() {
    use std::os::unix::fs::{MetadataExt, chown, symlink};
    let mut cluster = Cluster::new(1);
    cluster.run("", "echo kept >$RANQ_OUTPUT/f").ok();
    cluster.ranq(&["scheduler", "backup", "backup", "--state=scheduler"]).ok();
    cluster.stop_scheduler(nix::sys::signal::SIGKILL);
    // As systemd lays it out for a dynamic user.
    std::fs::create_dir(cluster.path("private")).unwrap();
    chown(cluster.path("private"), Some(61234), Some(61235)).unwrap();
    symlink("private", cluster.path("state")).unwrap();
    symlink("../backup", cluster.path("private/planted")).unwrap();
    cluster.ranq(&["scheduler", "restore", "backup", "--state=state", "--files=files"]).ok();
    let mut owners = cluster.bash("find private files -printf '%U:%G\\n' | uniq");
    assert_eq!(Started::new(&mut owners).finish().ok(), "61234:61235\n");
    assert!(cluster.path("files/data/blobs").exists());
    assert_eq!(cluster.path("backup/ranq.db").metadata().unwrap().uid(), 0);
}
