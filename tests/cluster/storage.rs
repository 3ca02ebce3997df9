//! Storage that is a folder of the machine, which needs no mount and no root.

use crate::support::*;
use serde_json::json;
use std::fs;

fn with_share(nodes: usize) -> Cluster {
    let cluster = Builder::default().agents(&["--check-interval=100ms"]).start(nodes);
    cluster.write("share/data/input", "3\n");
    cluster.ranq(&["storage", "add", "share", &cluster.at("share")]).ok();
    cluster
}

#[test]
fn a_retry_finds_its_checkpoint_and_get_works_while_the_job_runs() {
    let cluster = with_share(2);
    let go = cluster.at("go");
    let script = format!(
        "echo $RANQ_OUTPUT; cd $RANQ_OUTPUT; cat $RANQ_MOUNT_MY_DATA/input >>steps-$RANK
         if [ $RANQ_ATTEMPT = 1 ]; then until [ -s steps-0 -a -s steps-1 ]; do sleep .02; done; exit 1; fi
         ln -s /etc/passwd out-$RANK; echo w >$RANQ_JOB_DIR/work/stray; echo ready
         until [ -e {go} ]; do sleep .02; done"
    );
    let job = cluster
        .submit("-N2 --retries=1 --mount my-data=share/data --output-to share/runs", &script);
    let log = cluster.wait_lines(&job, 4);
    let folder = cluster.show(&job)["output_folder"].as_str().unwrap().to_owned();
    assert_eq!(log.matches(&cluster.at(&folder)).count(), 2);
    cluster.ranq(&["get", &job, "--to", "early"]).ok();
    assert_eq!(cluster.read("early/steps-1"), "3\n3\n");

    cluster.write("go", "");
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.files(&job), ["steps-0", "steps-1", "work/stray"]);
    cluster.ranq(&["get", &job, "out-0"]).fails(2, "has no output `out-0`");
    cluster.ranq(&["rm", &job]).fails(0, &format!("stay in {folder}"));
    assert_eq!(cluster.read(&format!("{folder}/steps-0")), "3\n3\n");
    wait_until("the node to tidy up", || {
        fs::read_dir(cluster.path("n0/mounts")).unwrap().count() == 0
    });
    assert_eq!(cluster.read("share/data/input"), "3\n");
}

#[test]
fn a_user_names_no_host_path_option_or_flag_and_follows_no_link_out() {
    let cluster = with_share(1);
    cluster.add_user("ada");
    cluster.add_user("bob");
    cluster.ranq(&["storage", "add", "bobs", &cluster.at("share"), "--users", "bob"]).ok();
    cluster.ranq(&["storage", "add", "frozen", &cluster.at("share"), "--read-only"]).ok();
    cluster.write("private/secret", "secret");
    std::os::unix::fs::symlink(cluster.path("private"), cluster.path("share/out")).unwrap();
    for (line, code, words) in [
        ("run --mount a=/etc -- true", 2, "is not on a named storage"),
        ("run --mount a=share/../private -- true", 2, "with no `..`"),
        ("run --mount a=share:suid -- true", 2, "the one option that a job can give"),
        ("run --mount a=share/x,src=y -- true", 2, "has ',' in a path"),
        ("run --mount a=shre -- true", 2, "did you mean `share`?"),
        ("run --mount a=bobs -- true", 125, "ada may not use storage bobs"),
        ("run --mount a=share/out -- true", 125, "cannot open its folder \"out\""),
        ("run --mount a=share/absent -- true", 125, "it has no folder absent"),
        ("run --output-to share/out -- true", 125, "cannot write to out/"),
        ("run --output-to frozen -- true", 125, "storage frozen is read-only"),
        ("run --image=--privileged -- true", 2, "is not an image"),
        ("run --image /opt/a.sif -- true", 125, "only an admin can name a path of the node"),
        ("run --image a --as-root -- true", 125, "does not allow `as_root`"),
        ("storage add mine /etc", 125, "only an admin"),
        ("storage remove share", 125, "only an admin"),
        ("storage ls bobs", 125, "ada may not use"),
        ("storage ls share/out", 125, "cannot use \"out\""),
        ("storage download share/out/secret", 125, "cannot use \"out/secret\""),
        ("storage upload private share/out", 125, "cannot use \"out\""),
        ("storage upload private frozen", 125, "is read-only"),
    ] {
        cluster.ranq_as("ada", &line.split(' ').collect::<Vec<_>>()).fails(code, words);
    }
    assert_eq!(fs::read_dir(cluster.path("private")).unwrap().count(), 1);
    cluster.ranq_as("ada", &["storage", "download", "share", "got"]).fails(0, "out is left out");
    assert_eq!(
        cluster.ranq_as("ada", &["storage", "list", "--json"]).json()[1],
        json!({"name": "share", "read_only": false, "has_key": false, "spec": null, "folder": cluster.at("share")})
    );
    cluster
        .run("--output-to share", "rmdir $RANQ_OUTPUT; ln -s data $RANQ_OUTPUT; echo w >kept")
        .ok();
    let job = cluster.ranq(&["jobs", "--json", "--last=1"]).json()[0]["id"].to_string();
    cluster
        .ranq(&["get", &job, "--to=swapped"])
        .fails(125, "has put a link or a file in its folder's place");
    assert!(cluster.path("swapped/work/kept").exists() && !cluster.path("swapped/input").exists());
    cluster.ranq_as("bob", &["run", "--mount=bobs", "--command=ls $RANQ_MOUNT_BOBS/data"]).ok();
}

#[test]
fn files_go_up_and_come_down_by_name_and_by_pattern() {
    let cluster = with_share(1);
    let big = "0123456789".repeat(300_000);
    for (path, text) in
        [("raw/a.csv", "a"), ("raw/deep/b.csv", &*big), ("raw/c.txt", ""), ("d.bin", "d")]
    {
        cluster.write(path, text);
    }
    let listed = |args: &[&str]| {
        paths_in(cluster.ranq(&[&["storage", "ls", "--json"], args].concat()).json())
    };
    cluster.ranq(&["storage", "upload", "raw/**/*.csv", "share/tables"]).ok();
    assert_eq!(listed(&["share/tables", "-r"]), ["a.csv", "deep/b.csv"]);
    assert_eq!(listed(&["share/tables"]), ["a.csv", "deep"]);
    cluster.ranq(&["storage", "upload", "raw", "d.bin", "share/all"]).ok();
    assert_eq!(listed(&["share/all/raw/*.txt"]), ["c.txt"]);

    cluster.ranq(&["storage", "download", "share/all", "back"]).ok();
    assert!(cluster.read("back/raw/deep/b.csv") == big);
    cluster.ranq(&["storage", "download", "share/all/d.bin", "--to", "one"]).ok();
    assert_eq!(cluster.read("one/d.bin"), "d");
    cluster.ranq(&["storage", "download", "share/none"]).fails(2, "has no \"none\"");
    cluster.ranq(&["storage", "upload", "*.none", "share"]).fails(2, "none matches");

    cluster.write("raw/a.csv", "changed");
    let inode = || {
        std::os::unix::fs::MetadataExt::ino(
            &fs::metadata(cluster.path("share/tables/deep/b.csv")).unwrap(),
        )
    };
    let before = inode();
    cluster.ranq(&["storage", "upload", "raw", "share/tables"]).ok();
    assert_eq!((cluster.read("share/tables/a.csv"), inode()), ("changed".into(), before));
}

#[test]
fn a_folder_that_goes_missing_keeps_jobs_away_until_it_is_back() {
    let cluster = with_share(1);
    let away = |from, to| fs::rename(cluster.path(from), cluster.path(to)).unwrap();
    cluster.run("--mount share", "true").ok();
    away("share", "elsewhere");
    wait_until("the fault", || {
        cluster.wait_node(0, "ready")["storage_faults"][0]["storage"] == "share"
    });
    let job = cluster.submit("--output-to share", "touch $RANQ_OUTPUT/made");
    assert_has(cluster.show(&job)["reason"].as_str().unwrap(), "1 where storage share (");
    cluster.run("", "true").ok();
    assert!(!cluster.path("share").exists());
    away("elsewhere", "share");
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.files(&job), ["made"]);
}

#[test]
fn the_scheduler_hears_of_a_fault_and_its_end_without_waiting_for_a_health_check() {
    let cluster = Builder::default().agents(&["--check-interval=1h"]).start(1);
    let (share, elsewhere) = (cluster.at("share"), cluster.at("elsewhere"));
    cluster.write("share/input", "3\n");
    cluster.ranq(&["storage", "add", "share", &share]).ok();
    let script = format!("[ $RANQ_ATTEMPT = 2 ] || {{ mv {share} {elsewhere}; exit 1; }}");
    let job = cluster.submit("--mount share", &script);
    wait_until("the job to wait", || {
        cluster.show(&job)["reason"].as_str().unwrap().contains("1 where storage share (")
    });
    fs::rename(elsewhere, share).unwrap();
    // This is the only look that the node takes at it.
    cluster.ranq(&["storage", "ls", "share"]).ok();
    cluster.ranq(&["wait", &job]).ok();
}

#[test]
fn a_pools_mount_is_every_jobs_and_a_node_without_it_is_unhealthy() {
    let cluster = with_share(1);
    let apply = |text: &str| cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", text)]);
    apply("{name: default, mounts: {in: absent}}").fails(2, "there is no storage absent");
    apply("{name: default, mounts: {in: share/data}}").ok();
    assert_eq!(cluster.run("", "cat $RANQ_MOUNT_IN/input").ok(), "3\n");
    cluster.ranq(&["storage", "remove", "share"]).fails(125, "pool default mounts share");

    cluster.ranq(&["storage", "add", "share", &cluster.at("later")]).ok();
    assert_has(cluster.wait_node(0, "unhealthy")["reason"].as_str().unwrap(), "cannot be mounted");
    cluster.write("later/data/input", "4\n");
    assert_eq!(cluster.run("", "cat $RANQ_MOUNT_IN/input").ok(), "4\n");
}

#[test]
fn a_helper_that_fails_or_hangs_fails_the_job_in_its_own_words() {
    let cluster =
        Builder::default().agents(&["--check-interval=100ms", "--mount-timeout=1s"]).start(1);
    let (key, calls) = (cluster.write("key", "madeUpPassword\n"), cluster.at("calls"));
    let fail = format!(
        r#"echo "$@" >>{calls}; file=${{4#*credentials=}}; echo "mount error(13): $(cat ${{file%%,*}})"; exit 32"#
    );
    cluster.add_program("mount.cifs", &fail);
    cluster
        .ranq(&[
            "storage",
            "add",
            "files",
            "azfiles://acct",
            "--key-file",
            &key,
            "-o",
            "vers=3.1.1",
        ])
        .ok();
    cluster.run("--mount files", "true").fails(2, "is a whole account; name a share");

    let ran =
        cluster.run("--mount files/models/a", &format!("touch {}", cluster.at("ran"))).exits(125);
    assert_has(
        ran.stderr,
        "could not be set up on n0: storage files (azfiles://acct/models) cannot be mounted: \
         mount.cifs exited with code 32: mount error(13): username=acct; password=[hidden]",
    );
    assert!(!cluster.path("ran").exists());
    let calls = cluster.read("calls");
    assert_eq!(calls.matches("//acct.file.core.windows.net/models ").count(), 3);
    assert!(calls.ends_with(",vers=3.1.1\n") && !calls.contains("madeUp"), "{calls}");

    for (command, words) in [("sleep 600; :", "gave no answer in 1s"), ("true", "mounted nothing")]
    {
        cluster.ranq(&["storage", "add", "odd", &format!("command:{command}")]).ok();
        cluster.run("--mount odd", "true").fails(125, words);
    }
    wait_until("the helpers to be killed", || cluster.is_quiet());
}

#[test]
fn blobfuse2_gets_its_key_in_a_file() {
    let cluster = Builder::default().agents(&["--check-interval=100ms"]).start(1);
    cluster.add_program(
        "blobfuse2",
        &format!(r#"cp "$5" {}; echo "no: $1 $3"; exit 1"#, cluster.at("config.json")),
    );
    let add = ["storage", "add", "blob", "azblob://acct/data/sub", "--with=blobfuse2"];
    cluster.ranq(&add).ok();
    cluster.run("--mount blob", "true").fails(125, "blobfuse2 needs --key-file");
    cluster.ranq(&[&add[..], &["--key-file", &cluster.write("key", "c2VrcmV0")]].concat()).ok();
    cluster.run("--mount blob", "true").fails(125, "no: mount --foreground=true");
    let config: serde_json::Value = serde_json::from_str(&cluster.read("config.json")).unwrap();
    assert_eq!(
        config["azstorage"],
        json!({"type": "block", "account-name": "acct", "container": "data", "subdirectory": "sub", "mode": "key", "account-key": "c2VrcmV0"})
    );
}

#[test]
fn doctor_names_a_missing_helper_and_an_old_rclone() {
    let sandbox = Sandbox::new();
    let doctor = |source: &str| {
        let mut command = sandbox.command(RANQ);
        command.args([
            "agent",
            "doctor",
            "--state=state",
            "--token-file=none",
            "--storage",
            source,
        ]);
        Started::new(command.env("PATH", sandbox.at("programs"))).finish().exits(1).stdout
    };
    assert_has(doctor("s3://bucket"), "rclone is missing");
    sandbox.add_program("rclone", "echo rclone v1.60.1-DEV");
    assert_has(
        doctor("azblob://acct"),
        "rclone is version 1.60.1-DEV, and ranq needs 1.69 or later",
    );
}

#[test]
fn a_pools_output_to_is_for_jobs_that_name_none() {
    let cluster = with_share(1);
    let pool = cluster.write("pool.yaml", "{name: default, output_to: share/all}");
    cluster.ranq(&["pool", "apply", &pool]).ok();
    assert_has(cluster.run("", "echo $RANQ_OUTPUT").ok(), &cluster.at("share/all/1-"));
    assert_has(
        cluster.run("--output-to share/own", "echo $RANQ_OUTPUT").ok(),
        &cluster.at("share/own/2-"),
    );
    assert_has(cluster.ranq(&["storage", "remove", "share"]).stderr, "pool default");
}
