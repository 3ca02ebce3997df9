use crate::{
    servers::{self, KEY, Server},
    support::*,
};
use nix::sys::signal::Signal;

type Start = fn(&Cluster) -> Server;

fn reason(cluster: &Cluster, job: &str) -> String {
    cluster.show(job)["reason"].as_str().unwrap().to_owned()
}

/// The path of the job's `$RANQ_OUTPUT` for `Server::rclone`.
fn output_of(cluster: &Cluster, job: &str) -> String {
    cluster.show(job)["output_folder"].as_str().unwrap().replacen("store", "@", 1)
}

/// Of the rclone processes that serve the node's shared mounts.
fn daemons(cluster: &Cluster, node: usize) -> Vec<String> {
    let files = cluster.on_host(
        node,
        "for file in /srv/ranq/volumes/store-*/daemon.pid; do cat $file; echo; done",
    );
    let pid =
        |line: &str| serde_json::from_str::<serde_json::Value>(line).unwrap()[1]["pid"].to_string();
    files.lines().map(pid).collect()
}

fn outputs_are_whole_on_the_server_when_wait_returns(start: Start) {
    let cluster = servers::cluster(&[], 2);
    let server = start(&cluster);
    // This leaves a mount on n0 that has the old, empty listing in its cache.
    assert_eq!(cluster.run("--mount store", "ls $RANQ_MOUNT_STORE").ok(), "");
    let script = "cd $RANQ_OUTPUT; for i in $(seq 100); do seq $i >$RANK-$i; done; : >empty-$RANK
                  [ $RANK = 0 ] || yes 123456789 | head -c 200000000 >big";
    let job = cluster.submit("-N2 --output-to store/runs", script);
    cluster.ranq(&["wait", &job]).ok();
    // What had not arrived by now never will.
    cluster.on_hub("ip link set n0 down; ip link set n1 down");
    server.rclone(&cluster, &format!("copy {} direct", output_of(&cluster, &job))).ok();
    cluster.on_hub("ip link set n0 up; ip link set n1 up");
    let check =
        "for i in $(seq 100); do for r in 0 1; do seq $i | cmp - $r-$i; done; done; ls | wc -l
                 yes 123456789 | head -c 200000000 | cmp - big";
    assert_eq!(cluster.on_hub(&format!("cd direct; {check}")), "203\n");
    assert_eq!(cluster.run("--mount store", "ls $RANQ_MOUNT_STORE/runs/* | wc -l").ok(), "203\n");
    cluster.ranq(&["get", &job, "--to", "got"]).ok();
    assert_eq!(cluster.on_hub(&format!("cd got; {check}")), "203\n");
}

fn a_frozen_server_holds_the_job_in_finishing(start: Start) {
    let cluster = servers::cluster(&[], 1);
    let server = start(&cluster);
    let script = "exec 3>$RANQ_OUTPUT/model 4>$RANQ_MOUNT_STORE/shared; echo weights >&3; echo notes >&4; echo up
                  until [ -e /srv/go ]; do sleep .05; done";
    let job = cluster.submit("--mount store --output-to store", script);
    cluster.wait_lines(&job, 1);
    server.signal(Signal::SIGSTOP);
    cluster.on_host(0, "touch /srv/go");
    wait_until("the node to notice", || reason(&cluster, &job).contains("does not answer"));
    assert_eq!(cluster.wait_node(0, "ready")["storage_faults"][0]["storage"], "store");
    assert_has(reason(&cluster, &job), "waiting for 1 file to reach storage store");
    assert_eq!(cluster.show(&job)["state"], "finishing");
    assert_eq!(cluster.run("", "echo alive").ok(), "alive\n");
    let waiting = cluster.submit("--mount store", "cat $RANQ_MOUNT_STORE/shared");
    assert_has(reason(&cluster, &waiting), "1 where storage store");

    server.signal(Signal::SIGCONT);
    cluster.ranq(&["wait", &job, &waiting]).ok();
    assert_eq!(
        server.rclone(&cluster, &format!("cat {}/model", output_of(&cluster, &job))).ok(),
        "weights\n"
    );
    assert_eq!(server.rclone(&cluster, "cat @/shared").ok(), "notes\n");
    assert_eq!(cluster.show(&job)["attempts"].as_array().unwrap().len(), 1);
    assert!(!cluster.scheduler().stderr().contains("is lost"));
}

fn a_wrong_key_or_container_fails_before_the_job_and_uploads_arrive(start: Start) {
    let cluster = servers::cluster(&[], 1);
    let server = start(&cluster);
    cluster.write("wrong", cluster.read("key").replace(KEY, "d3Jvbmc="));
    server.add_as(&cluster, "locked", &server.source, "wrong").ok();
    server.add_as(&cluster, "absent", &server.source.replace("data", "none"), "key").ok();
    for flags in ["--mount locked", "--output-to locked", "--mount absent", "--output-to absent"] {
        let ran = cluster.run(flags, "echo ran").exits(125);
        assert_has(ran.stderr, "cannot be mounted: rclone exited with code");
        assert_eq!(ran.stdout, "");
    }

    cluster.on_hub(
        "mkdir -p up/sub; seq 1000000 >up/sub/big; for i in $(seq 30); do seq $i >up/$i; done",
    );
    cluster.ranq(&["storage", "upload", "up", "store/in"]).ok();
    server.rclone(&cluster, "check --download up @/in").ok();
    cluster.ranq(&["storage", "download", "store/in", "down"]).ok();
    cluster.on_hub("diff -r up down");
}

macro_rules! for_each_server {
    ($($server:ident),*) => {$(
        mod $server {
            for_each_server!(@ $server: outputs_are_whole_on_the_server_when_wait_returns,
                a_frozen_server_holds_the_job_in_finishing, a_wrong_key_or_container_fails_before_the_job_and_uploads_arrive);
        }
    )*};
    (@ $server:ident: $($test:ident),*) => {$(
        #[test]
        #[ignore = "needs root, rclone and this server; tests/run runs it"]
        fn $test() {
            super::$test(super::Server::$server);
        }
    )*};
}

for_each_server!(blob, smb, s3);

#[test]
#[ignore = "needs root, rclone and Azurite; tests/run runs it"]
fn jobs_share_a_mount_that_outlives_the_agent_and_is_mended_when_it_dies() {
    let mut cluster = servers::cluster(&[], 1);
    let server = Server::blob(&cluster);
    cluster.add_user("ada");
    let script = "cd $RANQ_MOUNT_STORE; exec 3>open; echo held >&3; echo up
                  until [ -e /srv/go ]; do sleep .05; done; ls >/dev/null; echo $RANQ_ATTEMPT >$RANQ_OUTPUT/last";
    let job = cluster.submit("--mount store --output-to store/runs", script);
    cluster.wait_lines(&job, 1);
    let first = daemons(&cluster, 0);
    // Its neighbour's open file does not keep it from finishing.
    cluster
        .ranq_as("ada", &["run", "--mount=store", "--command=echo ada >$RANQ_MOUNT_STORE/hers"])
        .ok();
    assert_eq!(server.rclone(&cluster, "cat @/hers").ok(), "ada\n");
    // Nor does a reader, or a time in the future, let it finish early.
    let reader = cluster.submit(
        "--mount store:ro",
        "echo up; until exec 3<$RANQ_MOUNT_STORE/read; do sleep .01; done 2>/dev/null; sleep 600",
    );
    cluster.wait_lines(&reader, 1);
    cluster
        .run(
            "--mount store",
            "cd $RANQ_MOUNT_STORE; echo 1 >read; echo 2 >later; touch -d tomorrow later; sleep .3",
        )
        .ok();
    cluster.on_hub("ip link set n0 down");
    assert_eq!(
        server.rclone(&cluster, "cat @/read").ok() + &server.rclone(&cluster, "cat @/later").ok(),
        "1\n2\n"
    );
    cluster.on_hub("ip link set n0 up");
    cluster.ranq(&["cancel", &reader]).ok();
    cluster
        .run("--mount a=store:ro", "cat $RANQ_MOUNT_A/hers; touch $RANQ_MOUNT_A/x")
        .fails(1, "Read-only file system");
    for path in ["mounts/1.0/store", "volumes"] {
        cluster
            .ranq_as("ada", &["run", "--", "ls", &format!("/srv/ranq/{path}")])
            .fails(2, "Permission denied");
    }

    cluster.kill_agent(0);
    cluster.start_agent(0);
    cluster.run("--mount store", "cat $RANQ_MOUNT_STORE/hers").ok();
    assert_eq!((daemons(&cluster, 0), first.len()), (first.clone(), 1));
    assert_eq!(cluster.show(&job)["attempts"].as_array().unwrap().len(), 1);

    cluster.on_host(0, &format!("kill -KILL {}", first[0]));
    wait_until("a retry", || cluster.show(&job)["attempts"][1]["state"] == "running");
    assert_has(
        cluster.show(&job)["attempts"][0]["reason"].as_str().unwrap(),
        "node n0 lost a mount: storage store",
    );
    cluster.kill_agent(0);
    cluster.on_host(0, "touch /srv/go");
    cluster.start_agent(0);
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(
        server.rclone(&cluster, &format!("cat {}/last", output_of(&cluster, &job))).ok(),
        "2\n"
    );
    wait_until("the binds to go", || {
        cluster.on_host(0, "ls /srv/ranq/mounts /srv/ranq/jobs | grep -c '^[0-9]' || true") == "0\n"
    });
    assert_eq!(server.rclone(&cluster, "cat @/hers").ok(), "ada\n");

    cluster.kill_agent(0);
    cluster.on_host(
        0,
        &format!("{RANQ} agent generalize --state /srv/ranq --token-file none --discard-jobs"),
    );
    assert_eq!(cluster.on_host(0, "ls /srv/ranq; grep /srv/ranq /proc/self/mountinfo || true"), "");
    assert_eq!(server.rclone(&cluster, "cat @/hers").ok(), "ada\n");
}

#[test]
#[ignore = "needs root, rclone and Azurite; tests/run runs it"]
fn a_superseded_attempts_cached_writes_are_set_aside() {
    let mut cluster = servers::cluster(&["--lease=4s"], 2);
    let server = Server::blob(&cluster);
    let script = "exec 3>$RANQ_OUTPUT/model 4>$RANQ_MOUNT_STORE/shared; for it in 3 4 1; do echo attempt $RANQ_ATTEMPT >&$it; done
                  until [ -e /srv/go ]; do sleep .05; done";
    let job = cluster.submit("--mount store --output-to store", script);
    cluster.wait_lines(&job, 1);
    // The upload begins after the cut, with no agent to stop it, and could go on when that heals.
    cluster.on_hub("ip link set n0 nomaster");
    cluster.kill_agent(0);
    cluster.on_host(0, "touch /srv/go");
    cluster.on_host(1, "touch /srv/go");
    cluster.ranq(&["wait", &job]).ok();
    // The agent may have left a probe of the server behind, which only lists.
    let is_probe = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|it| it.contains("\0lsf\0"))
    };
    let probes: Vec<_> = cluster.processes_on(0).into_iter().filter(is_probe).collect();
    let sockets = cluster.on_host(0, "ss -Htp state established state syn-sent dport = 10000");
    let is_a_probes =
        |socket: &str| probes.iter().any(|pid| socket.contains(&format!("pid={pid},")));
    assert!(sockets.lines().all(is_a_probes), "{sockets}");

    cluster.on_hub("ip link set n0 master hub");
    cluster.start_agent(0);
    wait_until("the files of the first attempt", || {
        cluster.ranq(&["get", &job, "--attempt=1", "--to=first"]).code == 0
    });
    assert_eq!(cluster.read("first/.unsent/model"), "attempt 1\n");
    assert_eq!(cluster.read("first/.unsent-store/shared"), "attempt 1\n");
    // The node's mount works again, and has nothing of the first attempt left to upload.
    cluster.wait_node(0, "ready");
    let seen = cluster
        .run("-N2 --mount store", "cat $RANQ_MOUNT_STORE/shared; echo >$RANQ_MOUNT_STORE/$RANK")
        .ok();
    assert_eq!(sorted_lines(&seen), ["[0] attempt 2", "[1] attempt 2"]);
    assert_eq!(server.rclone(&cluster, "cat @/shared").ok(), "attempt 2\n");
    assert_eq!(
        server.rclone(&cluster, &format!("cat {}/model", output_of(&cluster, &job))).ok(),
        "attempt 2\n"
    );
}

#[test]
#[ignore = "needs root, rclone and Azurite; tests/run runs it"]
fn unsent_writes_of_several_superseded_attempts_go_to_none_of_them() {
    let mut cluster = servers::cluster(&["--lease=4s"], 1);
    let server = Server::blob(&cluster);
    let script = "[ $RANQ_ATTEMPT = 1 ] || exit 0; exec 3>$RANQ_MOUNT_STORE/$RANQ_JOB_ID; echo old >&3; echo up; sleep 600";
    let jobs = [(); 2].map(|()| cluster.submit("--mount store", script));
    jobs.iter().for_each(|job| drop(cluster.wait_lines(job, 1)));
    cluster.kill_agent(0);
    wait_until("the attempts to end", || cluster.show("2")["state"] == "queued");
    cluster.start_agent(0);
    cluster.ranq(&["wait", "1", "2"]).ok();
    assert_eq!(cluster.on_host(0, "cat /srv/ranq/volumes/unsent-store-*/[12]"), "old\nold\n");
    assert_eq!(server.rclone(&cluster, "lsf @").ok(), "");
    assert_has(cluster.ranq(&["node", "show", "n0"]).ok(), "never reached their storage");
}

#[test]
#[ignore = "needs root, rclone and Azurite; tests/run runs it"]
fn a_cancel_ends_the_wait_for_a_dead_server_and_loses_nothing() {
    let cluster = servers::cluster(&[], 1);
    let server = Server::blob(&cluster);
    let job = cluster.submit(
        "--output-to store",
        "exec 3>$RANQ_OUTPUT/model; echo weights >&3; echo up; sleep 600",
    );
    cluster.wait_lines(&job, 1);
    server.signal(Signal::SIGKILL);
    cluster.ranq(&["cancel", &job]).ok();
    cluster.ranq(&["wait", &job]).fails(130, "1 file never reached the storage");
    cluster.ranq(&["get", &job, ".unsent", "--attempt=1"]).ok();
    assert_eq!(cluster.read("ranq-out/1/.unsent/model"), "weights\n");
}

#[test]
#[ignore = "needs root, rclone and Azurite; tests/run runs it"]
fn no_secret_or_key_shows_in_arguments_messages_or_files() {
    const SECRET: &str = "planted-job-secret";
    let mut cluster = servers::cluster(&[], 2);
    let server = Server::blob(&cluster);
    cluster.set_secret(ADMIN, "TOKEN", SECRET).ok();
    let holds_one = |text: &str| text.contains(SECRET) || text.contains(&KEY[..20]);
    let flags = [
        "submit",
        "-N2",
        "--launch=mpi",
        "--mpirun=mpirun.openmpi",
        "--secret=TOKEN",
        "--mount=store",
        "--output-to=store",
    ];
    let script = "--command=echo ${#TOKEN} $LENGTH; exec sleep 600";
    cluster.ranq(&[&flags[..], &["--prep=export LENGTH=${#TOKEN}", script]].concat()).ok();
    assert_eq!(sorted_lines(&cluster.wait_lines("1", 2)), ["[0] 18 18", "[1] 18 18"]);
    for pid in cluster.processes() {
        let arguments = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        assert!(!holds_one(&String::from_utf8_lossy(&arguments)), "in the arguments of {pid}");
    }

    server.add_as(&cluster, "absent", &server.source.replace("data", "none"), "key").ok();
    server.add_as(&cluster, "chatty", "command:cat${IFS}$RANQ_KEY_FILE;false", "key").ok();
    let mut said = String::new();
    for flags in [
        "--mount absent",
        "--output-to absent",
        "--mount chatty",
        "--image-login TOKEN --image a",
        "--prep false",
        "",
    ] {
        let ran = cluster.run(&format!("--secret TOKEN {flags}"), "exit 3");
        assert_ne!(ran.code, 0);
        said += &ran.stderr;
    }
    assert_has(&said, "exited with code 1: [hidden]");
    for listing in ["show 1", "show 4", "jobs", "nodes", "pools", "storage list", "secret list"] {
        said += &cluster.ranq(&listing.split(' ').chain(["--json"]).collect::<Vec<_>>()).ok();
    }
    let scrape = |port| {
        format!(
            "bash -c 'exec 3<>/dev/tcp/127.0.0.1/{port}; printf \"GET /metrics HTTP/1.0\\r\\n\\r\\n\" >&3; cat <&3'"
        )
    };
    said += &(cluster.on_hub(&scrape(7401))
        + &cluster.on_host(0, &scrape(7402))
        + &cluster.scheduler().stderr());

    let search = |folder| {
        format!(
            "find {folder} -xdev -type f -exec grep -l -e {SECRET} -e {} {{}} + || true",
            &KEY[..20]
        )
    };
    assert_eq!(cluster.on_hub(&search("scheduler")), "");
    let holders = cluster.on_host(0, &search("/srv/ranq"));
    assert!(
        !holders.is_empty() && holders.lines().all(|file| file.contains("/credentials.")),
        "{holders}"
    );
    assert_eq!(
        cluster.on_host(0, &format!("stat -c %a {} | uniq", holders.replace('\n', " "))),
        "600\n"
    );
    cluster.ranq(&["cancel", "1"]).ok();
    cluster.ranq(&["wait", "1"]).exits(130);
    said += &cluster.take_agent(0).stderr();
    assert!(!holds_one(&said), "{said}");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn no_job_writes_to_the_bare_folder_beneath_a_mount() {
    let cluster = servers::cluster(&[], 1);
    cluster.on_host(
        0,
        "mkdir -m 777 /srv/share; echo 'tmpfs /srv/share tmpfs mode=777 0 0' >>/etc/fstab",
    );
    cluster.ranq(&["storage", "add", "share", "/srv/share"]).ok();
    cluster
        .run("--output-to share", "true")
        .fails(125, "/srv/share is in /etc/fstab, but is not mounted");
    cluster.on_host(0, "mount /srv/share; sed -i /srv.share/d /etc/fstab");
    let job = cluster.submit(
        "--mount a=share:ro",
        "touch $RANQ_MOUNT_A/x; echo up; [ $RANQ_ATTEMPT = 2 ] || sleep 600",
    );
    cluster.wait_lines(&job, 1);
    assert_eq!(cluster.on_host(0, "ls /srv/share; umount /srv/share"), "");
    wait_until("the job to wait", || {
        reason(&cluster, &job).contains("where storage share (/srv/share)")
    });
    cluster.on_host(0, "mount -t tmpfs tmpfs /srv/share");
    cluster.ranq(&["wait", &job]).ok();

    for source in
        ["fstab:tmpfs - tmpfs mode=777,size=3m", "command:mount -t tmpfs -o mode=777,size=3m tmpfs"]
    {
        cluster.ranq(&["storage", "add", "own", source]).ok();
        assert_has(
            cluster.run("--mount own", "touch $RANQ_MOUNT_OWN/x; df -h $RANQ_MOUNT_OWN").ok(),
            "3.0M",
        );
    }
}

#[test]
#[ignore = "needs root, rclone and Azurite; tests/run runs it"]
fn a_running_job_keeps_its_outputs_when_it_loses_a_right_and_an_outage_only_delays_others() {
    let mut cluster = servers::cluster(&["--lease=4s"], 1);
    let server = Server::blob(&cluster);
    cluster.set_secret(ADMIN, "TOKEN", "x").ok();
    let script = "echo up; until [ -e /srv/go ]; do sleep .05; done; for i in $(seq 6); do sleep 1; echo $i >$RANQ_OUTPUT/step; done";
    let job = cluster.submit("--secret TOKEN --output-to store", script);
    cluster.wait_lines(&job, 1);
    cluster.ranq(&["secret", "remove", "TOKEN"]).ok();
    cluster.kill_agent(0);
    cluster.start_agent(0);
    cluster.on_host(0, "touch /srv/go");
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(
        server.rclone(&cluster, &format!("cat {}/step", output_of(&cluster, &job))).ok(),
        "6\n"
    );

    server.signal(Signal::SIGSTOP);
    wait_until("the fault", || {
        cluster.wait_node(0, "ready")["storage_faults"][0]["storage"] == "store"
    });
    let later = cluster.submit("--output-to store", "true");
    assert_has(reason(&cluster, &later), "1 where storage store");
    server.signal(Signal::SIGCONT);
    cluster.ranq(&["wait", &later]).ok();
}
