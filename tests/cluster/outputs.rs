use crate::support::*;
use std::{
    ffi::OsStr,
    fs,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, MetadataExt},
    },
};

#[test]
fn outputs_and_new_working_files_come_back_from_every_node_of_a_failed_job() {
    let cluster = Cluster::new(2);
    cluster.write("sent", "");
    cluster.write("edited", "");
    let done = cluster.at("done");
    let script = format!(
        "echo $RANK >$RANQ_OUTPUT/disputed; echo same >$RANQ_OUTPUT/agreed; mkdir $RANQ_OUTPUT/d; echo x >$RANQ_OUTPUT/d/$RANK
         [ $RANK = 0 ] || exec touch {done}
         echo model >checkpoint.h5; echo more >>edited; until [ -e {done} ]; do sleep .02; done; exit 3"
    );
    cluster
        .ranq(&[
            "run",
            "-N2",
            "--send=sent",
            "--send=edited",
            "--prep=touch built",
            "--command",
            &script,
        ])
        .exits(3);
    let all = [
        ".nodes/1/disputed",
        "agreed",
        "d/0",
        "d/1",
        "disputed",
        "work/checkpoint.h5",
        "work/edited",
    ];
    assert_eq!(cluster.files("1"), all);
    assert_eq!(cluster.ranq(&["get", "1"]).exits(0).stderr, "");
    let contents = all.map(|path| cluster.read(&format!("ranq-out/1/{path}")));
    assert_eq!(contents, ["1\n", "same\n", "x\n", "x\n", "0\n", "model\n", "more\n"]);

    cluster.ranq(&["get", "1", "./d/", "--to", "part"]).ok();
    assert_eq!(fs::read_dir(cluster.path("part")).unwrap().count(), 1);
    cluster.ranq(&["get", "1", "nothing"]).fails(2, "job 1 has no output `nothing`");
    wait_until("the nodes to tidy up", || {
        fs::read_dir(cluster.path("n0/jobs")).unwrap().count() == 0
    });
}

#[test]
fn odd_files_block_nothing_and_links_never_lead_out() {
    let cluster = Cluster::new(1);
    let secret = cluster.write("private/secret", "secret");
    let script = format!(
        r#"cd $RANQ_OUTPUT; mkfifo fifo; ln -s {secret} out; ln -s ../../../../private up; mkdir empty sealed
           echo 1 >$'caf\xe9\n'; : >zero; echo 2 >sealed/kept; chmod 500 sealed; ln -s $RANQ_OUTPUT/sealed/kept latest"#
    );
    let ran = cluster.run("--to got", &script).exits(0);
    assert_has(
        &ran.stderr,
        "not collected from n0: output/fifo (a socket, pipe or device), output/out (a link that leads out",
    );
    assert_eq!(cluster.files("1"), ["caf\u{fffd}\n", "empty", "latest", "sealed/kept", "zero"]);
    assert_eq!(
        fs::read(cluster.path("got").join(OsStr::from_bytes(b"caf\xe9\n"))).unwrap(),
        b"1\n"
    );
    assert_eq!(cluster.read("got/latest"), "2\n");
    assert!(cluster.path("got/empty").is_dir());
    wait_until("the read-only folder to go", || !cluster.path("n0/records/1.0.1").exists());
    assert_eq!(cluster.read("private/secret"), "secret");

    let swapped =
        format!("rmdir $RANQ_OUTPUT; ln -s {} $RANQ_OUTPUT; echo 3 >mine", cluster.at("private"));
    cluster.run("", &swapped).ok();
    assert_eq!(cluster.files("2"), ["work/mine"]);
}

#[test]
fn working_files_past_the_limit_stay_on_the_node_for_get() {
    let mut cluster = Builder::default().scheduler(&["--work-limit", "1M"]).start(1);
    let ran =
        cluster.run("", "seq 500000 >big; echo 1 >small; seq 600000 >$RANQ_OUTPUT/bigger").exits(0);
    let warning = "1 working file (3.2 MiB, such as work/big) went past the limit of 1MiB";
    assert_has(ran.stderr, warning);
    assert_has(cluster.ranq(&["show", "1"]).ok(), warning);

    cluster.kill_agent(0);
    cluster.wait_node(0, "lost");
    cluster.ranq(&["get", "1"]).fails(125, "node n0 is out of reach");
    assert_eq!(cluster.read("ranq-out/1/work/small"), "1\n");
    assert_eq!(cluster.read("ranq-out/1/bigger").lines().count(), 600_000);
    cluster.start_agent(0);
    cluster.wait_node(0, "ready");
    cluster.ranq(&["get", "1"]).ok();
    assert_eq!(cluster.read("ranq-out/1/work/big").lines().count(), 500_000);
    cluster.kill_agent(0);
    cluster.ranq(&["get", "1", "work/big", "--to", "again"]).ok();
}

#[test]
fn kept_files_go_when_their_time_is_up() {
    let mut cluster =
        Builder::default().scheduler(&["--work-limit", "1K", "--keep-on-node", "0"]).start(1);
    cluster.run("", "seq 5000 >big").ok();
    wait_until("the job to be put away", || cluster.path("n0/records/1.0.1/kept-until").exists());
    cluster.kill_agent(0);
    cluster.start_agent(0);
    wait_until("the folder to go", || !cluster.path("n0/jobs/1.0.1").exists());
    cluster.wait_node(0, "ready");
    cluster.ranq(&["get", "1"]).fails(125, "no longer has the files");
}

#[test]
fn a_download_resumes_and_damage_is_caught() {
    let cluster = Cluster::new(1);
    cluster.run("", "seq 500000 >$RANQ_OUTPUT/model").ok();
    let digest =
        cluster.ranq(&["files", "1", "--json"]).json()[0]["sha256"].as_str().unwrap().to_owned();
    let stored = format!("scheduler/data/blobs/admin/{digest}");
    let whole = cluster.read(&stored);
    cluster.write(&format!("bad-start/.ranq-partial/{digest}.part"), "not the start");
    cluster.ranq(&["get", "1", "--to", "bad-start"]).ok();
    assert!(cluster.read("bad-start/model") == whole);

    // With the scheduler's copy damaged at its start, only a resumed download can pass.
    cluster.write(&stored, whole.replacen("1\n", "X\n", 1));
    cluster.ranq(&["get", "1", "--to", "afresh"]).fails(125, "does not match its checksum");
    assert!(!cluster.path("afresh/model").exists());
    cluster.write(&format!("resumed/.ranq-partial/{digest}.part"), &whole[..1_000_000]);
    cluster.ranq(&["get", "1", "--to", "resumed"]).ok();
    assert!(cluster.read("resumed/model") == whole);
    assert!(!cluster.path("resumed/.ranq-partial").exists());
}

#[test]
fn a_good_copy_replaces_a_damaged_blob() {
    let cluster = Cluster::new(1);
    // The check of the larger one is remembered for a while.
    for (name, bytes) in [("small", 1000), ("large", 9 << 20)] {
        let contents = vec![b'x'; bytes];
        cluster.write(name, &contents);
        let stored = format!("scheduler/data/blobs/admin/{}", ranq_proto::sha256_hex(&contents));
        let damage = || cluster.write(&stored, [b"y", &contents[1..]].concat());
        let send = || {
            cluster.run(&format!("--send {name}"), &format!("cmp {name} {}", cluster.at(name))).ok()
        };
        send();
        send();
        damage();
        send();

        damage();
        let job = cluster.submit("", &format!("cp {} $RANQ_OUTPUT", cluster.at(name)));
        cluster.ranq(&["wait", &job]).ok();
        cluster.ranq(&["get", &job]).ok();
        assert!(cluster.read(&format!("ranq-out/{job}/{name}")).as_bytes() == contents);
    }
}

fn job_whose_upload_fails() -> (Cluster, String) {
    let cluster = Cluster::new(1);
    cluster.write("scheduler/data/blobs", "a file in the folder's place");
    let job = cluster.submit("", "echo model >$RANQ_OUTPUT/model");
    wait_until("the upload to fail", || {
        cluster.show(&job)["reason"].as_str().unwrap().contains("retrying the upload")
    });
    (cluster, job)
}

#[test]
fn a_job_has_not_succeeded_until_its_outputs_are_stored() {
    let (cluster, job) = job_whose_upload_fails();
    assert_eq!(cluster.show(&job)["state"], "finishing");
    fs::remove_file(cluster.path("scheduler/data/blobs")).unwrap();
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.files(&job), ["model"]);
}

#[test]
fn a_cancel_ends_an_upload_that_cannot_pass_and_the_files_can_be_had_later() {
    let (cluster, job) = job_whose_upload_fails();
    cluster.ranq(&["cancel", &job]).ok();
    cluster.ranq(&["wait", &job]).fails(125, "its files could not be stored, and are still on n0");
    fs::remove_file(cluster.path("scheduler/data/blobs")).unwrap();
    wait_until("the node to hand them over", || cluster.ranq(&["get", &job]).code == 0);
    assert_eq!(cluster.read("ranq-out/1/model"), "model\n");
}

#[test]
fn an_earlier_attempts_working_files_are_not_lost() {
    let script = "[ $RANQ_ATTEMPT = 2 ] || { echo model >checkpoint.h5; exit 1; }";
    let sandbox = Sandbox::new();
    sandbox
        .ranq(&["run", "--local=1", "--retries=1", "--restore=outputs", "--command", script])
        .ok();
    assert_eq!(sandbox.read("ranq-out/.attempts/1/work/checkpoint.h5"), "model\n");
    Cluster::new(1)
        .run("--retries 1 --restore outputs", script)
        .fails(0, "attempt 1 left 1 working file; see `ranq get 1 --attempt 1`");
}

#[test]
fn a_sparse_file_stays_sparse() {
    let cluster = Cluster::new(1);
    let script = "cd $RANQ_OUTPUT; [ $RANQ_ATTEMPT = 1 ] || exec stat -c %s disk holes
        truncate -s 1T disk holes; echo middle | dd of=disk bs=1G seek=512 conv=notrunc status=none; exit 1";
    assert_eq!(
        cluster.run("--retries 1 --to got", script).ok(),
        format!("{}\n", 1u64 << 40).repeat(2)
    );
    let (file, mut middle) = (fs::File::open(cluster.path("got/disk")).unwrap(), [1; 8]);
    file.read_exact_at(&mut middle, (512 << 30) - 1).unwrap();
    let found = file.metadata().unwrap();
    assert_eq!((&middle, found.len()), (b"\0middle\n", 1 << 40));
    assert!(found.blocks() < 1 << 12);
}

/// The node cannot read a file named `flaky` while `failing` exists.
fn with_failing_reads() -> Cluster {
    let mut cluster = Cluster::new(1);
    let source = in_project("tests/parts/failing_reads.c");
    Started::new(cluster.command("cc").args([
        "-shared",
        "-fPIC",
        "-o",
        "failing.so",
        &source,
        "-ldl",
    ]))
    .finish()
    .ok();
    cluster.kill_agent(0);
    let variables =
        [("LD_PRELOAD", cluster.at("failing.so")), ("FAIL_READS", cluster.write("failing", ""))];
    cluster.start_agent_with(0, &variables);
    cluster
}

#[test]
fn an_output_that_cannot_be_read_for_a_moment_is_tried_again() {
    let cluster = with_failing_reads();
    let job = cluster.submit("", "echo model >$RANQ_OUTPUT/flaky");
    wait_until("a read to fail", || !cluster.read("failing").is_empty());
    fs::remove_file(cluster.path("failing")).unwrap();
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.files(&job), ["flaky"]);
}

#[test]
fn an_output_that_cannot_be_read_fails_its_job_and_is_kept() {
    let cluster = with_failing_reads();
    let ran = cluster.run("", "cd $RANQ_OUTPUT; echo model >flaky; echo 1 >other");
    ran.fails(125, "are still on n0: cannot read output/flaky (Input/output error");
    cluster.ranq(&["get", "1"]).fails(125, "1 file could not be fetched");
    assert_eq!(cluster.read("ranq-out/1/other"), "1\n");
    cluster.ranq(&["rm", "1"]).fails(125, "has files on n0 that were never collected");
    fs::remove_file(cluster.path("failing")).unwrap();
    cluster.ranq(&["get", "1"]).ok();
    assert_eq!(cluster.read("ranq-out/1/flaky"), "model\n");
}

#[test]
fn a_cancel_ends_the_collecting_and_the_files_stay() {
    let cluster = with_failing_reads();
    let job = cluster.submit("", "echo model >$RANQ_OUTPUT/flaky");
    wait_until("a read to fail", || !cluster.read("failing").is_empty());
    cluster.ranq(&["cancel", &job]).ok();
    cluster.ranq(&["wait", &job]).fails(125, "cancelled while they were being collected");
    fs::remove_file(cluster.path("failing")).unwrap();
    wait_until("the node to hand them over", || cluster.ranq(&["get", &job]).code == 0);
    assert_eq!(cluster.read("ranq-out/1/flaky"), "model\n");
}
