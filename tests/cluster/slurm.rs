//! Slurm scripts and commands. What real Slurm can judge is in tests/slurm instead.

use crate::support::*;
use ranq_spec::foreign::slurm::{getopt, options::Program};
use serde_json::{Value, json};
use std::fs;

fn check(sandbox: &Sandbox, header: &str) -> Ran {
    let script = sandbox.write("job.sbatch", format!("#!/bin/bash\n#SBATCH {header}\ntrue\n"));
    sandbox.ranq(&["check", "--json", &script])
}

/// Runs shell text in a folder of the sandbox, with Slurm's commands on PATH.
#[track_caller]
fn shell(cluster: &Cluster, folder: &str, script: &str) -> Ran {
    cluster.ranq(&["slurm", "link", &cluster.at("programs")]).ok();
    let mut bash = cluster.bash(&format!("mkdir -p {folder}; cd {folder}\n{script}"));
    Started::new(bash.env("RANQ_CONFIG", cluster.path(ADMIN))).finish()
}

/// Its pool mounts the folder `shared`.
fn sharing(cluster: Cluster) -> Cluster {
    fs::create_dir(cluster.path("shared")).unwrap();
    cluster.ranq(&["storage", "add", "shared", &cluster.at("shared")]).ok();
    let pool = cluster.write("pool.yaml", "{name: default, mounts: {home: shared}}");
    cluster.ranq(&["pool", "apply", &pool, "--wait"]).ok();
    cluster
}

#[test]
#[ignore = "needs the corpus; tests/run runs it"]
fn every_script_of_the_corpus_reads_as_slurm_read_it_or_is_refused_by_name() {
    let (sandbox, corpus) = (Sandbox::new(), in_project("../shared/sbatch"));
    let Ok(index) = fs::read_to_string(format!("{corpus}/index.tsv")) else {
        return skip("../shared/sbatch is not there");
    };
    assert!(index.lines().count() > 50);
    for row in index.lines().skip(1) {
        let cells = Vec::from_iter(row.split('\t'));
        let (path, values, verdict, note) = (cells[0], &cells[5..11], cells[11], cells[13]);
        println!("{path}");
        let file = format!("{corpus}/{path}");
        let checked = sandbox.ranq(&["check", "--json", &file]);
        let causes = [
            ("packjob", "`packjob`"),
            ("name>", "`name>`"),
            ("{{", "{{"),
            ("<partition>", "<partition>"),
        ];
        if let Some((_, words)) = causes.iter().find(|cause| note.contains(cause.0)) {
            checked.fails(2, words);
            continue;
        }
        assert_eq!(verdict, "ok");
        let job = &checked.json()[0];
        let spec: ranq_spec::Job = serde_json::from_value(job.clone()).unwrap();
        let variable = |name: &str| job["slurm"]["variables"][name].as_str().map(String::from);
        let read = [
            spec.nodes.to_string(),
            variable("SLURM_NTASKS").unwrap_or(spec.nodes.to_string()),
            variable("SLURM_CPUS_PER_TASK").unwrap_or("1".into()),
            job["gpus"]
                .as_u64()
                .filter(|&gpus| gpus > 0)
                .map(|it| it.to_string())
                .unwrap_or_default(),
            spec.time_limit.map(|limit| (limit.millis() / 1000).to_string()).unwrap_or_default(),
            spec.array.map(|array| array.to_string()).unwrap_or_default(),
        ];
        assert_eq!(read, values);
        assert_eq!(job["gpus"] == "all", note.contains("is given every GPU"));
        let again = sandbox.write("again.yaml", sandbox.ranq(&["check", &file]).ok());
        assert_eq!(&sandbox.ranq(&["check", "--json", &again]).json()[0], job);
    }
}

#[test]
fn a_header_becomes_the_fields_of_a_job() {
    let sandbox = Sandbox::new();
    for (header, fields) in [
        (
            "",
            json!({"name": "job.sbatch", "nodes": 1, "cpus": 1, "grace": "30s", "launch": "leader"}),
        ),
        ("-N2 -n5 -c2 --mem-per-cpu=1G", json!({"ranks": 5, "cpus": 6, "memory": "6GiB"})),
        ("-n5 --ntasks-per-node=2 --mem=0", json!({"nodes": 3, "ranks": 5, "memory": null})),
        (
            "--gres=gpu:a100:2 --mem-per-gpu=8G",
            json!({"gpus": 2, "gpu_model": "a100", "cpus": null, "memory": "16GiB"}),
        ),
        ("--gres=gpu", json!({"gpus": 1})),
        ("-N2 --gpus=8 --cpus-per-gpu=3", json!({"gpus": 4, "cpus": 12})),
        ("--gpus=8 --gpus-per-node=4 --ntasks-per-gpu=2", json!({"nodes": 2, "ranks": 16})),
        ("--exclusive -c4", json!({"exclusive": true, "gpus": "all", "cpus": null})),
        ("--exclusive --gres=none", json!({"gpus": 0})),
        (
            "-t 10 --signal=B:SIGUSR2@90",
            json!({"early_signal": "USR2", "early_by": "1m30s", "early_to": "command"}),
        ),
        (
            "-t 10 --signal=10",
            json!({"early_signal": "USR1", "early_by": "1m", "early_to": "steps"}),
        ),
        (
            "-d afterok:1:2,aftercorr:3,4,singleton",
            json!({"after": [1, 2], "after_each": [3], "after_any": [4], "singleton": true}),
        ),
        (
            "--requeue --no-requeue --nice -H -p a,b",
            json!({"requeue": false, "priority": -100, "hold": true, "pool": "a"}),
        ),
        ("-w n[1-2] -x n3", json!({"nodes": 2, "on_nodes": ["n1", "n2"], "not_on_nodes": ["n3"]})),
        (r"--container-image=r.io\#a:1", json!({"image": "r.io/a:1"})),
    ] {
        let job = check(&sandbox, header).json();
        for (field, value) in fields.as_object().unwrap() {
            assert_eq!(&job[0][field], value, "{field} of {header}");
        }
    }
    let job = sandbox
        .ranq(&["check", "--json", "job.sbatch", "a b", "-N3", "--pool=x", "--", "--lr"])
        .json();
    assert_eq!(job[0]["command"], json!(["ranq-slurm", "batch", "a b", "--lr"]));
    assert_eq!((&job[0]["nodes"], &job[0]["pool"]), (&json!(3), &json!("x")));
}

#[test]
fn what_would_change_the_result_is_refused_by_name_and_the_rest_gets_one_notice() {
    let sandbox = Sandbox::new();
    for (header, words) in [
        ("hetjob", "job.sbatch:2: `hetjob` starts a heterogeneous job"),
        ("--bb=x", "--bb is not supported"),
        ("--begin=16:00", "--begin=16:00: a later start is not supported"),
        ("--nods=2", "'--nods'; did you mean `nodes`?"),
        ("-N2 -n8 --ntasks-per-node=2", "need 4 nodes, but --nodes allows 2"),
        ("-d afterok:7_1", "name its whole array, 7"),
        ("--gres=shard:1", "a part of a GPU is not supported"),
        ("--container-image=./a.sqsh", "a squashfs file is not supported"),
        ("-J 'open", "a ' is not closed"),
        ("-N1\r", "job.sbatch:2: the script has DOS line breaks"),
    ] {
        check(&sandbox, header).fails(2, words);
    }
    let noticed =
        check(&sandbox, "--mail-type=ALL -A lab --qos=high --hint=nomultithread").exits(0).stderr;
    assert_eq!(
        noticed,
        "ranq: warning: these have no effect in ranq: --hint, --mail-type, --account, --qos\n"
    );
    let two_images = r"--container-image=r.io\#a".to_owned()
        + "\nsrun --container-image=r.io/a true\nsrun --container-image=b";
    check(&sandbox, &two_images)
        .fails(0, "would be refused: --container-image is both r.io#a and b");
    check(&sandbox, "\ntrue\n#SBATCH -N2").fails(0, "the #SBATCH on line 4 is ignored");
    for command in ["sbatch", "srun", "squeue", "scancel", "sacct", "sinfo", "scontrol"] {
        sandbox
            .ranq(&["slurm", command, "--bogus"])
            .fails(1, &format!("{command}: error: unrecognized option '--bogus'"));
        assert_has(sandbox.ranq(&["slurm", command, "--help"]).ok(), &format!("Usage: {command} "));
    }
}

#[test]
fn a_job_file_may_still_start_with_an_interpreter() {
    let sandbox = Sandbox::new();
    for text in [
        "#!/usr/bin/env -S ranq run\ncommand: a",
        "#!/bin/wrapper\ncommand: a",
        "#!/bin/wrapper\n- command: a",
    ] {
        let job = sandbox.ranq(&["check", "--json", &sandbox.write("job", text)]).json();
        assert_eq!((&job[0]["command"], &job[0]["slurm"]), (&json!("a"), &Value::Null));
    }
    let mistaken = sandbox.write("job", "#!/usr/bin/env -S ranq run\ncomand: a");
    sandbox.ranq(&["check", &mistaken]).fails(2, "did you mean `command`?");
}

#[test]
fn the_example_runs_in_place_on_a_local_cluster() {
    let sandbox = Sandbox::new();
    let ran =
        sandbox.ranq(&["run", "--local", "2", &in_project("examples/slurm/hello.sbatch")]).exits(0);
    assert_has(ran.stderr, "the script runs in place");
    let expected = [0, 1].map(|it| format!("{it}: task {it} of 2 on node{it}; the head is node0"));
    assert_eq!(sorted_lines(&sandbox.read("hello-1.out")), expected);
    assert_eq!(sorted_lines(&ran.stdout), expected);
}

#[test]
fn a_folder_that_the_pool_lacks_is_sent_without_the_environment() {
    let cluster = Cluster::new(2);
    cluster.write("project/sub/input", "data");
    let script = "#!/bin/bash\n#SBATCH -N2 -o /absent/log -D sub --export=ALL,NAMED\n\
                  echo ${TOKEN-unset} $NAMED $1 $(srun cat input) $(ls $SLURM_SUBMIT_DIR); echo result >made";
    cluster.write("project/job.sbatch", script);
    let ran = shell(
        &cluster,
        "project",
        "TOKEN=secret NAMED=named ranq run --to ../back job.sbatch argument",
    )
    .exits(0);
    assert_eq!(ran.stdout, "unset named argument datadata job.sbatch sub\n");
    assert_has(
        &ran.stderr,
        "so the script runs in a copy, with only the variables that --export names",
    );
    assert_has(&ran.stderr, "--export=ALL exports nothing");
    assert_eq!(cluster.read("back/work/sub/made"), "result\n");

    cluster.write("home/.netrc", "a password");
    let ran = shell(&cluster, "home", "sbatch -W --wrap 'ls -A | wc -l' >/dev/null; ranq logs 2")
        .exits(0);
    assert_has(ran.stderr, "home is not sent, since it may hold keys");
    assert_eq!(ran.stdout, "0\n");
    shell(&cluster, "large", "truncate -s 2G data; sbatch --wrap true")
        .fails(1, "list what the job does not need in .ranqignore");
    assert_eq!(
        cluster.run("", "env | grep -c ^SLURM; ls $RANQ_JOB_DIR/bin | grep -c srun; true").ok(),
        "0\n0\n"
    );
}

#[test]
fn an_exported_environment_is_shown_by_nothing_and_a_childs_is_not_its_parents() {
    let cluster = sharing(Builder::on_sqlite().start(1));
    let child = "#!/bin/bash\necho $TOKEN $GIVEN ${#LARGE}; env | grep -v ^PARENT= | grep -c -e $PARENT -e ^RANQ_JOB_TOKEN -e ^__ranq; true";
    cluster.write("shared/child.sbatch", child);
    let script = r#"export TOKEN=hunter2-secret LARGE=$(printf 'é%.0s' {1..60000}) LC_ALL=C
        sbatch -W --export=ALL,GIVEN=hunter2-given --wrap 'PARENT=${RANQ_JOB_DIR##*/jobs} sbatch -W -o out child.sbatch'"#;
    assert_has(shell(&cluster, "shared", script).exits(0).stderr, "the script runs in place, in ");
    assert_eq!(cluster.read("shared/out"), "hunter2-secret hunter2-given 120000\n0\n");
    let shown = shell(&cluster, ".", "ranq show 1 --json; ranq show 2 --json; scontrol show job; grep -rl hunter2 scheduler || true").ok();
    assert!(
        shown.contains("JobId=2 ") && !shown.contains("hunter2") && !shown.contains("\nscheduler/"),
        "{shown}"
    );

    let missing =
        shell(&cluster, "shared", "sbatch -W -D absent --wrap true || ranq logs 3 2>&1").ok();
    assert_has(missing, "/shared/absent on this node");
}

#[test]
fn the_commands_answer_as_the_libraries_that_drive_slurm_expect() {
    let cluster = sharing(Cluster::new(1));
    let ask = |line: &str| shell(&cluster, "shared", line).ok();
    assert_eq!(
        ask("sbatch -J uuid -A lab --wrap 'exit 3' -W || echo $?"),
        "Submitted batch job 1\n3\n"
    );
    assert_eq!(
        ask(
            "sbatch --parsable -t 90 -a 0-9%1 --wrap 'echo $SLURM_JOB_ID >.id; mv .id id; sleep 600'"
        ),
        "2\n"
    );
    assert_eq!(ask("sbatch --parsable -d afterok:1 --wrap true 2>&1 || true").lines().count(), 1);
    wait_until("the first task", || cluster.path("shared/id").exists());
    let id = cluster.read("shared/id");
    for (line, answer) in [
        (
            "sacct -o JobID,State,NodeList --parsable2 -j 1 -j 2",
            "JobID|State|NodeList\n1|FAILED|n0\n2_0|RUNNING|n0\n2_[1-9%1]|PENDING|None assigned\n",
        ),
        (
            "sacct -X --noheader --format=jobid,state%20 --job 1,2_4,99",
            "1                          FAILED \n2_4                       PENDING \n",
        ),
        (
            "sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State --starttime 2020-01-01T10:00 --endtime now --name uuid",
            "1|FAILED\n",
        ),
        (
            "sacct --parsable2 -j 1",
            "JobID|JobName|Partition|Account|AllocCPUS|State|ExitCode\n1|uuid|default|lab|1|FAILED|3:0\n",
        ),
        ("sacct -nu $(id -un) -o Account%256 | xargs", "lab\n"),
        ("sacct -j 1 -o jobname%3,exit", "Jo+ ExitCode \n--- -------- \nuu+      3:0 \n"),
        ("squeue '--format=%i|%T' --states=all --noheader --name uuid", "1|FAILED\n"),
        ("squeue --noheader --format='%i %t' --job 1,2", "2_[1-9%1] PD\n2_0 R\n"),
        (
            "squeue --noheader -o '%i %t %l' -t R -u $(id -un) -p default --only-job-state",
            "2_0 R 1:30:00\n",
        ),
        ("squeue --start --noheader -j 2_1 -o '%i|%T'", "2_1|PENDING\n"),
        ("squeue -h -u someone-else", ""),
        ("squeue -h -j $(cat id) -o %A", &id),
        ("scontrol show job 2_0 | grep -o 'ArrayTaskThrottle=[0-9]*'", "ArrayTaskThrottle=1\n"),
        (
            "scontrol show config | grep -E 'MinJobAge|MaxArraySize' | xargs",
            "MaxArraySize = 4000001 MinJobAge = 3600 sec\n",
        ),
        ("sinfo -o %P", "PARTITION\ndefault*\n"),
        (
            "sinfo",
            "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST\ndefault*     up   infinite      1    mix n0\n",
        ),
    ] {
        assert_eq!(ask(line), answer, "{line}");
    }
    let listed: Value = serde_json::from_str(&ask("sacct --json -j 1")).unwrap();
    assert_eq!(listed["jobs"][0]["state"]["current"], json!(["FAILED"]));

    ask("mv id first; scontrol requeue $(cat first)");
    wait_until("a task to start again", || cluster.path("shared/id").exists());
    shell(&cluster, "shared", "scancel -u ''").fails(1, "--user is empty");
    ask("scancel '2_[8-9]'");
    assert_eq!(ask("sacct -nP -j 2 -s CA -o jobid"), "2_8\n2_9\n");
    ask("scancel --me");
    wait_until("the array to go", || ask("squeue -h").is_empty());
    shell(&cluster, "shared", "sbatch -d afterok:99 --wrap true").fails(1, "99");
}

#[test]
fn gpus_are_dealt_to_jobs_and_tasks_as_slurm_deals_them() {
    let devices = [Devices::new(4), Devices::new(4)];
    let cluster = sharing(Builder::default().devices(&devices).start(2));
    let run = |flags: &str, script: &str| {
        shell(
            &cluster,
            "shared",
            &format!("sbatch -Q -W -o out {flags} --wrap '{script}' || true; cat out"),
        )
        .ok()
    };
    let seen = |flags: &str| format!("srun {flags} printenv CUDA_VISIBLE_DEVICES | sort | xargs");
    assert_eq!(run("--exclusive", "echo $SLURM_GPUS_ON_NODE $SLURM_JOB_GPUS"), "4 0,1,2,3\n");
    assert_eq!(run("--gpus=6", "echo $SLURM_NNODES $SLURM_GPUS_ON_NODE"), "2 3\n");
    assert_eq!(run("--gres=gpu:2 --ntasks-per-node=2", &seen("")), "0,1 0,1\n");
    assert_eq!(
        run("-n2 --gpus-per-task=2", &[seen(""), seen("--gpu-bind=none")].join(";")),
        "0,1 2,3\n0,1,2,3 0,1,2,3\n"
    );
    assert_eq!(run("--gpus-per-node=4", &seen("--gres=gpu:1")), "0\n");
    assert_has(
        run("--gpus=1", "srun --gpus=2 true"),
        "the step needs 2 GPUs on a node, but the job has 1",
    );
}

#[test]
fn features_are_labels_and_the_first_partition_that_could_hold_the_job_is_taken() {
    let each_agent = [(1, vec!["--label=gpu=h100".into()])].into();
    let cluster = Builder { each_agent, pool: Some("work"), ..Builder::default() }.start(2);
    let script = "sbatch -W -p default,work -C 'a100|h100&fast' --wrap 'echo $SLURM_JOB_PARTITION $SLURM_NODELIST' >/dev/null; ranq logs 1";
    let ran = shell(&cluster, "project", script).exits(0);
    assert_eq!(ran.stdout, "work n1\n");
    assert_has(ran.stderr, "--constraint=fast is ignored: no node of pool work has such a label");
    shell(&cluster, "project", "sbatch -p wrok --wrap true")
        .fails(1, "invalid partition specified: wrok");
}

#[test]
fn srun_with_a_terminal_gives_a_shell_that_can_start_steps() {
    let cluster = sharing(Cluster::new(2));
    let mut srun = cluster.client(ADMIN, &["slurm", "srun", "-N2", "--pty", "sh"]);
    srun.current_dir(cluster.path("shared"));
    let mut terminal = terminal::Terminal::start(srun);
    wait_until("the shell", || terminal.is_raw());
    terminal.types("test -t 0 && echo $SLURM_JOB_NAME on $(srun printenv SLURMD_NODENAME </dev/null | sort); exit 5\r");
    terminal.shows("sh on n0 n1");
    assert_eq!(terminal.finish(), 5);
}

#[test]
fn a_user_who_is_no_admin_runs_in_place_too() {
    let cluster = sharing(Cluster::new(1));
    cluster.add_user("ada");
    shell(&cluster, "shared", "RANQ_CONFIG=../ada sbatch -W -o out --wrap 'squeue -h -o %u'").ok();
    assert_eq!(cluster.read("shared/out"), "ada\n");
}

#[test]
fn a_changed_job_has_its_new_variables_and_a_login_shell_finds_srun() {
    let cluster = sharing(Cluster::new(1));
    let script = "#!/bin/bash -l\n#SBATCH -J old -H -a 1-2\nshopt -q login_shell && \
                  env srun echo $1 $SLURM_JOB_NAME $SLURM_ARRAY_TASK_MAX";
    cluster.write("shared/job.sbatch", script);
    let changed = "sbatch job.sbatch word >&2; ranq update 1 --name new >&2; ranq release 1 >&2; \
                   ranq wait 1 $(ranq rerun 1 --array 5-7 --hold=false) >&2; cat slurm-1_1.out slurm-2_5.out";
    assert_eq!(shell(&cluster, "shared", changed).ok(), "word new 2\nword new 7\n");
}

#[test]
fn the_last_words_of_a_script_that_fails_in_place_are_in_its_log() {
    let cluster = sharing(Cluster::new(1));
    cluster.write(
        "shared/job.sbatch",
        "#!/bin/sh\n#SBATCH -e errors\necho out; echo oops >&2; exit 3",
    );
    let ran = shell(&cluster, "shared", "ranq run job.sbatch").exits(3);
    assert_eq!((&*ran.stdout, &*cluster.read("shared/errors")), ("out\n", "oops\n"));
    assert_eq!(cluster.show("1")["cause"]["last_lines"][0], "oops");
}

#[test]
fn link_replaces_nothing_that_is_not_ranqs() {
    let sandbox = Sandbox::new();
    sandbox.write("bin/srun", "the real one");
    sandbox.ranq(&["slurm", "link", "bin"]).fails(1, "bin/srun is there already");
    assert_eq!(fs::read_dir(sandbox.path("bin")).unwrap().count(), 1);
}

#[test]
fn the_manual_has_every_option() {
    let (sandbox, page) = (Sandbox::new(), pages::read("docs/slurm.md"));
    let words = Vec::from_iter(page.split(|c: char| !c.is_ascii_alphanumeric() && c != '-'));
    let tables = [Program::Sbatch, Program::Srun].map(Program::tables).concat();
    let mut flags =
        Vec::from_iter(tables.into_iter().flat_map(getopt::names).map(|name| format!("--{name}")));
    for command in ["squeue", "scancel", "sacct", "sinfo", "scontrol"] {
        let help = sandbox.ranq(&["slurm", command, "--help"]).ok();
        flags.extend(
            help.split_whitespace().filter(|word| word.starts_with("--")).map(String::from),
        );
    }
    flags.retain(|flag| !words.contains(&flag.as_str()));
    assert_eq!(flags, [""; 0]);
}
