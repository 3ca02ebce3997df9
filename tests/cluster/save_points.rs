//! A running job's files are copied off its nodes, and a retry starts from one whole state.

use crate::support::*;
use nix::sys::signal::SIGKILL;
use std::fs;

fn cluster_of(nodes: usize) -> Cluster {
    Builder::default().scheduler(&["--lease", "4s"]).start(nodes)
}

/// Waits for a save point of this attempt that has at least so many files.
fn wait_for_save_point(cluster: &Cluster, job: &str, attempt: u32, files: u64) {
    wait_until("a save point", || {
        let point = &cluster.show(job)["save_point"];
        point["attempt"] == attempt && point["files"].as_u64() >= Some(files)
    });
}

/// Its files stay where they are, and it is back once the job has given it up.
fn lose_node(cluster: &mut Cluster, index: usize, job: &str) {
    cluster.kill_agent(index);
    wait_until("the attempt to end", || cluster.show(job)["state"] == "queued");
    cluster.start_agent(index);
}

fn stored_bytes(cluster: &Cluster) -> u64 {
    let blobs = fs::read_dir(cluster.path("scheduler/data/blobs/admin")).unwrap();
    blobs.filter_map(|blob| Some(blob.ok()?.metadata().ok()?.len())).sum()
}

#[test]
fn a_gang_that_saves_all_the_time_resumes_from_one_step_after_losing_each_node() {
    let mut cluster = cluster_of(2);
    // Each rank overwrites its shard once the other has reached the step. The first also keeps a
    // folder for each step, as Hugging Face's Trainer does, and both keep a log.
    let script = format!(
        r#"step=$(cat $RANQ_OUTPUT/shard-$RANK 2>/dev/null || echo 0)
           echo from $(cat $RANQ_OUTPUT/shard-* checkpoints/*/step 2>/dev/null) in $PWD
           while [ $RANQ_ATTEMPT != 3 ]; do
               step=$((step + 1)) met={}-$RANQ_ATTEMPT-$step
               touch $met-$RANK; until [ -e $met-0 -a -e $met-1 ]; do sleep .02; done
               echo $step >$RANQ_OUTPUT/shard-$RANK
               [ $RANK = 1 ] || {{ mkdir -p checkpoints/$step; echo $step >checkpoints/$step/step; rm -rf checkpoints/$((step - 1)); }}
               for n in $(seq 10); do echo $step >>$RANQ_OUTPUT/events-$RANK; sleep .1; done
           done"#,
        cluster.at("met")
    );
    let job = cluster.submit("-N 2", &script);
    for (attempt, node) in [(1, 0), (2, 1)] {
        wait_for_save_point(&cluster, &job, attempt, 5);
        lose_node(&mut cluster, node, &job);
    }
    cluster.ranq(&["wait", &job]).ok();
    let mut last_step = 0;
    for attempt in ["2", "3"] {
        let log = cluster.ranq(&["logs", &job, "--attempt", attempt]).ok();
        let step: u32 = log.split(' ').nth(2).unwrap().parse().unwrap();
        let line = |rank| {
            format!(
                "[{rank}] from {step} {step} {step} in {}",
                cluster.at(&format!("n{rank}/jobs/1.0/work"))
            )
        };
        assert_eq!(sorted_lines(&log), [0, 1].map(line));
        assert!(step > last_step);
        last_step = step;
    }
    let all = format!("events-0 events-1 shard-0 shard-1 work/checkpoints/{last_step}/step");
    assert_eq!(cluster.files(&job).join(" "), all);
}

#[test]
fn files_can_be_had_while_the_job_runs_and_deleted_ones_are_freed() {
    let mut cluster = Cluster::new(1);
    let script = format!(
        "cd $RANQ_OUTPUT; seq 500000 >step-1.pt; echo 1 >notes.txt; until [ -e {next} ]; do sleep .05; done
         rm step-1.pt; seq 2000 >step-2.pt; echo 2 >>notes.txt; touch more; until [ -e {end} ]; do sleep .05; done; rm step-2.pt",
        next = cluster.at("next"),
        end = cluster.at("end"),
    );
    let job = cluster.submit("", &script);
    wait_for_save_point(&cluster, &job, 1, 2);
    assert_has(cluster.ranq(&["show", &job]).ok(), "ago, in attempt 1: 2 files, 3.2 MiB");
    assert_eq!(paths_in(cluster.ranq(&["files", &job, "*.pt", "--json"]).json()), ["step-1.pt"]);
    cluster.ranq(&["files", &job, "*.bin"]).fails(2, "job 1 has no output `*.bin`");

    cluster.stop_scheduler(SIGKILL);
    cluster.kill_agent(0);
    cluster.start_scheduler();
    assert_eq!(cluster.files(&job), ["notes.txt", "step-1.pt"]);
    cluster.start_agent(0);
    cluster.write("next", "");
    wait_for_save_point(&cluster, &job, 1, 3);
    wait_until("the first checkpoint to be freed", || stored_bytes(&cluster) < 10_000);
    cluster.ranq(&["get", &job, "{notes,step-?}.*"]).ok();
    assert_eq!(cluster.read("ranq-out/1/notes.txt"), "1\n2\n");
    assert_eq!(cluster.read("ranq-out/1/step-2.pt").lines().count(), 2000);

    cluster.write("end", "");
    cluster.ranq(&["wait", &job]).ok();
    assert!(cluster.show(&job)["save_point"].is_null());
    wait_until("the second checkpoint to be freed", || stored_bytes(&cluster) < 1000);
    cluster.ranq(&["rm", &job]).ok();
    assert_eq!(stored_bytes(&cluster), 0);
}

#[test]
fn what_keeps_files_from_being_saved_is_told_and_the_job_runs_on() {
    let cluster = Builder::default().scheduler(&["--work-limit=1M"]).start(1);
    let blocker = cluster.write("scheduler/data/blobs", "a file in the folder's place");
    let script = format!(
        "mkdir data; seq 500000 >data/big; echo 1 >data/small; echo 1 >model; until [ -e {} ]; do sleep .05; done",
        cluster.at("end")
    );
    let run = cluster.start(&["run", "--command", &script]);
    let why = "no save point can be made, so a lost node would cost its work: node n0: the scheduler's disk failed";
    wait_until("the warning", || run.stderr().contains(why));
    assert_has(cluster.ranq(&["show", "1"]).ok(), why);
    assert_has(cluster.ranq(&["events"]).ok(), why);

    fs::remove_file(blocker).unwrap();
    let why = "save points leave out work/data (past the limit of 1MiB or 10000 files) on n0";
    wait_until("the next warning", || run.stderr().contains(why));
    assert_eq!(cluster.files("1"), ["work/model"]);
    cluster.write("end", "");
    run.finish().ok();
}

#[test]
fn what_survivors_wrote_after_the_save_point_is_kept_apart() {
    let mut cluster = cluster_of(2);
    let script = "[ $RANQ_ATTEMPT = 1 ] || exec cat $RANQ_OUTPUT/*
        trap 'echo late >$RANQ_OUTPUT/$RANK; exit' TERM; echo saved >$RANQ_OUTPUT/$RANK; sleep 600 & wait";
    let job = cluster.submit("-N 2", script);
    wait_for_save_point(&cluster, &job, 1, 2);
    lose_node(&mut cluster, 0, &job);
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.ranq(&["logs", &job, "--rank=1"]).ok(), "saved\nsaved\n");
    wait_until("n0 to hand its files over", || {
        cluster.ranq(&["get", &job, "--attempt=1"]).code == 0
    });
    assert_eq!(cluster.read("ranq-out/1/1"), "late\n");
}

#[test]
fn a_spare_has_the_files_before_the_retry_and_a_survivor_keeps_its_own() {
    let mut cluster = Builder::default().scheduler(&["--lease", "12s"]).start(3);
    let script = "cd $RANQ_OUTPUT; [ $RANQ_ATTEMPT = 2 ] || seq $RANK 999999 >shard-$RANK
        echo $RANQ_NODE $(stat -c '%i %w' shard-$RANK); [ $RANQ_ATTEMPT = 2 ] || exec sleep 600; cat * | wc -l";
    let job = cluster.submit("-N 2", script);
    wait_for_save_point(&cluster, &job, 1, 2);
    let survivor = cluster.ranq(&["logs", &job, "--rank=1"]).ok();
    cluster.kill_agent(0);
    let size = |entry: std::io::Result<fs::DirEntry>| {
        let entry = entry.ok().filter(|it| it.path().extension().is_none())?;
        Some(entry.metadata().ok()?.len())
    };
    let whole = |node: &str| {
        let entries = fs::read_dir(cluster.path(&format!("{node}/jobs/1.0.prefetched")));
        entries.into_iter().flatten().filter_map(size).count()
    };
    wait_until("the files to be fetched ahead", || (whole("n1"), whole("n2")) == (1, 2));
    // With the lost node's shard gone from the scheduler, only what was fetched ahead can serve.
    let blobs = fs::read_dir(cluster.path("scheduler/data/blobs/admin")).unwrap().flatten();
    let largest = blobs.max_by_key(|blob| blob.metadata().unwrap().len()).unwrap();
    fs::remove_file(largest.path()).unwrap();
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.ranq(&["logs", &job, "--rank=1"]).ok(), survivor + "1999999\n");
    let spare = cluster.ranq(&["logs", &job, "--rank=0"]).ok();
    assert!(spare.starts_with("n2 ") && spare.ends_with("\n1999999\n"), "{spare}");
}

#[test]
fn a_survivors_newer_files_are_sent_while_the_lease_runs_out() {
    let mut cluster = Cluster::new(2);
    let script = format!(
        "cd $RANQ_OUTPUT; echo 1 >$RANK; until [ -e {} ]; do sleep .05; done; head -c 77777 /dev/zero >$RANK; sleep 600",
        cluster.at("go")
    );
    let job = cluster.submit("-N 2", &script);
    wait_for_save_point(&cluster, &job, 1, 2);
    cluster.kill_agent(0);
    cluster.wait_node(0, "lost");
    cluster.write("go", "");
    wait_until("the newer file", || {
        let mut blobs = fs::read_dir(cluster.path("scheduler/data/blobs/admin")).unwrap().flatten();
        blobs.any(|blob| blob.metadata().is_ok_and(|it| it.len() == 77777))
    });
    let shown = cluster.show(&job);
    assert_eq!(shown["attempts"][0]["state"], "running");
    assert_eq!(shown["save_point"]["bytes"], 4);
    cluster.start_agent(0);
    wait_until("the next save point", || cluster.show(&job)["save_point"]["bytes"] == 2 * 77777);
}

#[test]
fn a_lost_nodes_files_stay_until_they_are_fetched_or_given_up() {
    let mut cluster = cluster_of(1);
    let script =
        "[ $RANQ_ATTEMPT = 2 ] || { echo only >$RANQ_OUTPUT/copy; echo up; exec sleep 600; }";
    let jobs = [(); 3].map(|()| cluster.submit("", script));
    jobs.iter().for_each(|job| drop(cluster.wait_lines(job, 1)));
    // As if the node had sent the first job's files, and had been cut off before it could say so.
    for note in ["output-collected", "work-collected"] {
        cluster.write(&format!("n0/records/1.0.1/{note}"), "");
    }
    lose_node(&mut cluster, 0, &jobs[2]);
    cluster.ranq(&["wait", "1", "2", "3"]).ok();
    let kept = |cluster: &Cluster| {
        [1, 2, 3].map(|job| cluster.path(&format!("n0/jobs/{job}.0.1/output/copy")).exists())
    };
    assert_eq!(kept(&cluster), [true; 3]);
    assert_has(cluster.ranq(&["node", "remove", "n0"]).stderr, "never collected");
    assert_has(cluster.ranq(&["rm", "2"]).stderr, "--force");

    cluster.ranq(&["get", "1", "--attempt=1"]).ok();
    assert_eq!(cluster.read("ranq-out/1/copy"), "only\n");
    wait_until("the fetched files to go", || kept(&cluster) == [false, true, true]);
    cluster.kill_agent(0);
    cluster.wait_node(0, "lost");
    cluster.ranq(&["rm", "2", "--force"]).ok();
    cluster.start_agent(0);
    wait_until("the removed job's files to go", || kept(&cluster) == [false, false, true]);
    cluster.ranq(&["node", "discard", "n0"]).ok();
    wait_until("the rest to go", || kept(&cluster) == [false; 3]);
    cluster.ranq(&["node", "remove", "n0"]).ok();
}

#[test]
fn a_retry_gets_no_part_of_a_folder_that_one_node_could_not_save() {
    let mut cluster = Builder::default().scheduler(&["--lease=4s", "--work-limit=1M"]).start(2);
    let script = "[ $RANQ_ATTEMPT = 1 ] || exec ls
        mkdir checkpoints; [ $RANK = 1 ] || seq 500000 >checkpoints/model; echo $RANK | tee checkpoints/rng-$RANK >notes-$RANK; exec sleep 600";
    let job = cluster.submit("-N 2", script);
    wait_for_save_point(&cluster, &job, 1, 3);
    lose_node(&mut cluster, 0, &job);
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.ranq(&["logs", &job, "--rank=1"]).ok(), "notes-0\nnotes-1\n");
}
