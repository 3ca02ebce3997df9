//! Real frameworks, launched as their own docs say, on hosts that have no route out.

use crate::{containers::Rig, support::*};

const ACCELERATE_CONFIG: &str = "{compute_environment: LOCAL_MACHINE, distributed_type: MULTI_GPU, \
    num_machines: 1, machine_rank: 0, num_processes: 8, gpu_ids: '0,1,2,3,4,5,6,7', \
    main_process_ip: 192.0.2.1, main_process_port: 29500, mixed_precision: 'no', use_cpu: false}";

/// Two hosts with four stand-in GPUs each, and no cgroups, so a job must keep to its own GPUs.
struct Site {
    cluster: Cluster,
    _devices: [Devices; 2],
}

impl Site {
    fn new() -> Self {
        Self::with_gpus([4, 4], "")
    }

    fn with_gpus(gpus: [u32; 2], more_of_pool: &str) -> Self {
        let _devices = gpus.map(Devices::new);
        let cluster = Rig::hosts().scheduler(&["--lease=15s"]).devices(&_devices).start(2);
        let pool = format!(
            "{{name: default, {more_of_pool} env: {{PATH: '{}:/usr/bin:/bin', HF_HOME: {}, \
             HF_HUB_OFFLINE: 1, HF_HUB_DISABLE_TELEMETRY: 1, DS_ACCELERATOR: cpu, OMP_NUM_THREADS: 1}}}}",
            part("frameworks/bin"),
            part("models"),
        );
        cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", pool)]).ok();
        cluster.write("accelerate.yaml", ACCELERATE_CONFIG);
        Self { cluster, _devices }
    }

    /// Leaves GPUs 2 and 3 of each host.
    fn half_taken() -> Self {
        let site = Self::new();
        site.cluster.wait_lines(&site.cluster.submit("-N 2 --gpus 2", "echo; exec sleep 3600"), 2);
        site
    }

    fn flags(flags: &str) -> String {
        let program = in_project("tests/parts/frameworks/add_up.py");
        format!("{flags} --send {program} --send accelerate.yaml")
    }

    fn run(&self, flags: &str, command: &str) -> Ran {
        self.cluster.run(&Self::flags(flags), command)
    }

    /// `gpus` has what each worker should see, in the order of their ranks.
    #[track_caller]
    fn sums(&self, flags: &str, command: &str, gpus: &[&str]) {
        let ran = self.run(flags, command).exits(0);
        assert_eq!(results(&ran.stdout), expected(gpus), "{flags} {command}\n{}", ran.stderr);
        assert!(!ran.stderr.contains("separate copies"), "{flags} {command}\n{}", ran.stderr);
    }
}

pub fn results(log: &str) -> Vec<&str> {
    let mut found: Vec<_> =
        log.lines().filter_map(|it| Some(it.split_once("RESULT ")?.1)).collect();
    found.sort_unstable();
    found
}

pub fn expected(gpus: &[&str]) -> Vec<String> {
    let sum = gpus.len() * (gpus.len() + 1) / 2;
    gpus.iter()
        .enumerate()
        .map(|(rank, gpus)| format!("rank={rank} sum={sum} gpus={gpus}"))
        .collect()
}

const GANG: &str = "-N 2 --gpus 2";
const RANK_A_GPU: &str = "-N 2 --gpus 2 --ranks-per-node gpus";
const FOUR: [&str; 4] = ["2,3"; 4];

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn lightning_spans_the_job_with_ranqs_ranks_or_its_own() {
    let site = Site::half_taken();
    site.sums("-N 2 --ranks-per-node 2", "python add_up.py lightning 2 2", &[""; 4]);
    // One rank needs no hook.
    site.sums("--gpus 2", "PYTHONPATH=. python add_up.py lightning 1 2", &["2,3"; 2]);
    site.sums(GANG, "python add_up.py lightning 2 2", &FOUR);
    site.sums(GANG, "python add_up.py fabric 2 2", &FOUR);
    site.sums(RANK_A_GPU, "python add_up.py fabric 2 2", &FOUR);
    site.run(GANG, "python add_up.py fabric 1 2").fails(2, "num_nodes=2, devices=2");
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn lightning_under_a_leader_starts_its_workers_or_is_refused() {
    let (site, leader) = (Site::half_taken(), "-N 2 --gpus 2 --launch leader");
    site.sums(leader, "python add_up.py lightning 1 2", &["2,3"; 2]);
    let by_hand = "for node in n0 n1; do ssh -n $node python add_up.py fabric 2 2 & done; wait";
    site.sums(leader, by_hand, &FOUR);
    site.sums(leader, "mpirun -np 2 python add_up.py fabric 2 2", &FOUR);
    site.run(leader, "python add_up.py lightning 2 2").fails(2, "Remove `launch: leader`");
    site.run(leader, "ssh -n n1 python add_up.py fabric 1 2").fails(2, "num_nodes=2");
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn accelerate_spans_the_job_bare_with_flags_and_with_a_config_file() {
    let site = Site::half_taken();
    let launch = |flags| format!("accelerate launch {flags} add_up.py accelerate");
    site.sums("-N 2", &launch(""), &[""; 2]);
    site.sums(GANG, &launch(""), &FOUR);
    site.sums(GANG, &launch("--multi-gpu --num_processes=2 --gpu_ids 1"), &["3"; 2]);
    site.sums(GANG, &launch("--config_file accelerate.yaml"), &FOUR);
    site.sums("-N 2", &launch("--cpu"), &[""; 2]);
    site.sums(RANK_A_GPU, &launch(""), &["2", "3", "2", "3"]);
    site.sums("-N 2 --gpus 1", "accelerate launch --use_deepspeed add_up.py deepspeed", &["2"; 2]);
    site.sums("-N 2 --gpus 1 --launch leader", &launch(""), &["2"; 2]);
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn deepspeed_spans_the_job_on_its_own_gpus() {
    let site = Site::half_taken();
    site.sums("--gpus 2", "deepspeed add_up.py gloo", &["2,3"; 2]);
    site.sums("--gpus 2", "deepspeed --include localhost:1 add_up.py gloo", &["3"]);
    site.sums("--gpus 2", "RANQ_GRANT= deepspeed --num_gpus 1 add_up.py gloo", &["2"]);
    site.sums(GANG, "deepspeed add_up.py deepspeed", &FOUR);
    site.sums(GANG, "torchrun add_up.py deepspeed", &FOUR);
    site.sums("-N 2", "deepspeed add_up.py gloo", &["-1"; 2]);
    let with_hosts = "deepspeed --hostfile $RANQ_HOSTFILE --num_gpus 1 add_up.py gloo";
    site.sums(GANG, with_hosts, &["2"; 2]);
    site.sums("-N 2 --gpus 2 --launch leader", with_hosts, &["2"; 2]);
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn launchers_span_nodes_with_different_counts_of_gpus() {
    let site = Site::with_gpus([2, 1], "");
    for launcher in ["deepspeed", "accelerate launch"] {
        let command = format!("{launcher} add_up.py gloo");
        site.sums("-N 2 --gpus all --exclusive", &command, &["0,1", "0,1", "0"]);
    }
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn hugging_faces_trainer_spans_the_job_under_each_launcher() {
    let site = Site::half_taken();
    site.sums(GANG, "torchrun add_up.py trainer", &FOUR);
    site.sums(GANG, "accelerate launch add_up.py trainer", &FOUR);
    site.sums(RANK_A_GPU, "python add_up.py trainer", &FOUR);
    // One rank with several GPUs on each node is still one run.
    site.sums(GANG, "python add_up.py trainer", &["2,3"; 2]);
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn launchers_meet_by_c10d_where_host_names_lead_to_loopback() {
    let site = Site::half_taken();
    (0..2).for_each(|host| {
        drop(site.cluster.on_host(host, "echo 127.0.1.1 $(hostname) >>/etc/hosts"))
    });
    for launcher in ["torchrun", "torchrun --rdzv-endpoint $MASTER_ADDR", "accelerate launch"] {
        let command = format!("{launcher} --rdzv_backend c10d add_up.py gloo");
        site.sums("-N 2 --gpus 1", &command, &["2"; 2]);
    }
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn a_leaders_script_may_run_a_step_alone_or_start_each_node_itself() {
    let (site, leader) = (Site::half_taken(), "-N 2 --gpus 1 --launch leader");
    site.sums(leader, "accelerate launch --num_machines 1 add_up.py gloo", &["2"]);
    let by_hand =
        "for node in n0 n1; do ssh -n $node accelerate launch add_up.py gloo & done; wait";
    site.sums(leader, by_hand, &["2"; 2]);
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn jax_initializes_with_no_arguments() {
    let site = Site::half_taken();
    site.sums("", "python add_up.py jax", &[""]);
    site.sums(GANG, "python add_up.py jax", &["2,3"; 2]);
    site.sums(RANK_A_GPU, "python add_up.py jax", &["0", "1", "0", "1"]);
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn launchers_work_from_a_script_however_it_finds_them() {
    let (site, bin) = (Site::half_taken(), part("frameworks/bin"));
    for script in [
        format!("export PATH={bin}:$PATH; accelerate launch"),
        "export PYTHONPATH=$PWD; accelerate launch".into(),
        "PYTHONPATH=. deepspeed".into(),
        "python -u -m accelerate.commands.launch".into(),
        "python -u $(command -v deepspeed)".into(),
        format!("cd / && {bin}/deepspeed"),
    ] {
        site.cluster.write("run.sh", format!("work=$PWD; {script} $work/add_up.py gloo"));
        site.sums("-N 2 --gpus 1 --send run.sh", "sh run.sh", &["2"; 2]);
    }
}

#[test]
#[ignore = "needs root, Podman and the frameworks; tests/run --full runs it"]
fn launchers_work_in_a_container() {
    let folder = part("frameworks");
    let pool =
        format!("containers: {{runtime: podman, options: ['--volume={folder}:{folder}:ro']}},");
    let site = Site::with_gpus([0, 0], &pool);
    for host in 0..2 {
        site.cluster
            .on_host(host, &format!("podman import {} localhost/os", part("images/mpi.tar")));
    }
    for (command, gpus) in [
        ("accelerate launch add_up.py accelerate", &[""; 2][..]),
        ("PYTHONPATH=. deepspeed add_up.py gloo", &["-1"; 2]),
        ("python add_up.py fabric 2 2", &[""; 4]),
        ("python add_up.py jax", &[""; 2]),
    ] {
        site.sums("-N 2 --image localhost/os", command, gpus);
    }
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn two_jobs_run_at_once_on_the_same_nodes() {
    let site = Site::new();
    for command in [
        "accelerate launch --multi_gpu --num_processes 2 add_up.py accelerate",
        "deepspeed add_up.py gloo",
        "torchrun add_up.py trainer",
        "python add_up.py lightning 2 1",
        "python add_up.py jax",
    ] {
        let flags = Site::flags("-N 2 --gpus 1 -e MEET=/srv/meet");
        let jobs = [(); 2].map(|()| site.cluster.submit(&flags, command));
        for (job, gpu) in jobs.iter().zip(["0", "1"]) {
            let is_summed = |log: &String| results(log).len() == 2;
            let log = wait_for(command, || {
                Some(site.cluster.ranq(&["logs", job]).ok()).filter(is_summed)
            });
            assert_eq!(results(&log), expected(&[gpu; 2]), "{command}");
        }
        (0..2).for_each(|host| drop(site.cluster.on_host(host, "touch /srv/meet")));
        jobs.iter().for_each(|job| drop(site.cluster.ranq(&["wait", job]).ok()));
        (0..2).for_each(|host| drop(site.cluster.on_host(host, "rm /srv/meet")));
    }
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn workers_have_the_whole_grace_time_under_each_launcher() {
    let site = Site::with_gpus([16, 16], "");
    let old_torchrun = format!("{} add_up.py gloo", part("pytorch/bin/torchrun"));
    let cases = [
        (GANG, "torchrun add_up.py gloo", 4),
        ("--gpus 2", &old_torchrun, 2),
        (GANG, "deepspeed add_up.py gloo", 4),
        ("--gpus 2", "accelerate launch add_up.py gloo", 2),
        ("-N 2", "accelerate launch --cpu add_up.py gloo", 2),
        ("--gpus 2", "python add_up.py fabric 1 2", 2),
    ];
    // Each launcher's own patience is at most 30 s.
    let jobs = cases.map(|(flags, command, workers)| {
        let flags = Site::flags(&format!("{flags} --cpus 1 --grace 120s -e SAVE_SECONDS=45"));
        let job = site.cluster.submit(&flags, command);
        wait_until(command, || results(&site.cluster.ranq(&["logs", &job]).ok()).len() == workers);
        site.cluster.ranq(&["cancel", &job]).ok();
        (job, command)
    });
    let has_saved = |(job, _): &&(String, &str)| {
        site.cluster.ranq(&["wait", job]).exits(130);
        site.cluster.files(job) == ["saved"]
    };
    assert_eq!(Vec::from_iter(jobs.iter().filter(|job| !has_saved(job))), [&jobs[0]; 0]);
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn flags_that_contradict_the_grant_are_refused_with_the_line_to_type() {
    let site = Site::new();
    for (launcher, flags, why) in [
        ("torchrun --max-restarts 0", "--standalone", "the job has 2 nodes"),
        (
            "torchrun",
            "--nproc-per-node 8 --master-addr=localhost",
            "it starts 8 workers where the job has 2 GPUs",
        ),
        ("torchrun", "--node_rank 0", "this is node 1"),
        ("accelerate launch", "--num-machines 1", "the job has 2 nodes"),
        ("accelerate launch --multi_gpu", "--num_processes 3", "the workers of all 2 nodes"),
        ("deepspeed", "--num_nodes=4 -i a@b", "the job has 2 nodes"),
        ("deepspeed", "-H accelerate.yaml", "ranq starts the command on each node"),
    ] {
        let ran =
            site.run(GANG, &format!("{launcher} {flags} add_up.py -- --token secret")).exits(2);
        assert_has(&ran.stderr, why);
        assert_has(&ran.stderr, &format!("    {launcher} add_up.py ...\n"));
        let is_about_gpus = flags.contains("--nproc-per-node") || flags.contains("-i a@b");
        assert_eq!(ran.stderr.contains("put `RANQ_GRANT=`"), !is_about_gpus, "{}", ran.stderr);
    }
    let alone = "RANQ_GRANT= torchrun --standalone --nnodes 1 --no-python echo alone";
    assert_eq!(sorted_lines(&site.run("-N 2", alone).ok()), ["[0] alone", "[1] alone"]);
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn ranks_that_ignore_each_other_are_pointed_out() {
    let (site, warning) = (Site::new(), "have not connected to each other");
    let ended = site.run("-N 2", "python add_up.py lightning 1 1").exits(0);
    assert_has(&ended.stderr, warning);
    assert_has(&ended.stderr, "num_nodes=2");
    assert_has(
        site.run("--ranks-per-node 2", "python -c 'import jax, time; time.sleep(2)'").stderr,
        warning,
    );

    // While it runs, and only until they do connect.
    let late = "python -c \"import os, time, torch\nwhile not os.path.exists('/srv/go'): time.sleep(.1)\n\
                torch.distributed.init_process_group('gloo'); time.sleep(600)\"";
    let job = site.cluster.submit("-N 2", late);
    let is_warned = || site.cluster.ranq(&["show", &job]).ok().contains("separate");
    wait_until("the warning", is_warned);
    (0..2).for_each(|host| drop(site.cluster.on_host(host, "touch /srv/go")));
    wait_until("the warning to go", || !is_warned());
}

fn example_sums_on_both_hosts_in_two_jobs_at_once(name: &str) {
    let (site, job) = (Site::new(), in_project(&format!("examples/{name}/job.yaml")));
    let sum: u64 = (0..100_000).map(|n| n * n).sum();
    for run in [(); 2].map(|()| site.cluster.start(&["run", &job])) {
        assert_has(run.finish().ok(), &format!("sum {sum} from n0 n1\n"));
    }
    wait_until("the clusters to go", || site.cluster.is_quiet());
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn the_dask_example_runs() {
    example_sums_on_both_hosts_in_two_jobs_at_once("dask");
}

/// The example switches Ray's probes of cloud metadata off.
#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn the_ray_example_runs() {
    example_sums_on_both_hosts_in_two_jobs_at_once("ray");
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn the_hugging_face_example_lowers_its_loss_and_its_model_loads() {
    let site = Site::new();
    let cluster = &site.cluster;
    let job = in_project("examples/huggingface/job.yaml");
    let log = cluster.ranq(&["run", &job, "--to", "out"]).ok();
    let numbers_after = |marker| {
        let rests = log.lines().filter_map(|line| Some(line.split_once(marker)?.1));
        let numbers = rests.map(|rest| rest.trim_start_matches('\'').split(['\'', ',']).next());
        numbers.map(|number| number.unwrap().parse().unwrap()).collect::<Vec<f64>>()
    };
    let (losses, weights) = (numbers_after("{'loss': "), numbers_after(" of 2: weights sum to "));
    assert!(losses.len() >= 4 && losses[losses.len() - 1] < losses[0] / 2.0, "{log}");
    assert!(weights.len() == 2 && weights[0] == weights[1], "{log}");

    let load = "import transformers; model = transformers.pipeline('text-generation', 'out/model').model\n\
                print(sum(p.sum().item() for p in model.parameters()))";
    let mut python = cluster.hub_command(&part("frameworks/bin/python"));
    let loaded = Started::new(python.env("HF_HUB_OFFLINE", "1").args(["-c", load])).finish().ok();
    assert!((loaded.trim().parse::<f64>().unwrap() - weights[0]).abs() < 0.1, "{loaded}");
}

/// Cuts off each host in turn, once the attempt has a save point with a checkpoint in it.
fn resumes_to_the_same_weights(arguments: &str, checkpoint: &str) {
    let Site { cluster, _devices } = Site::with_gpus([0, 0], "");
    let flags = format!("-N 2 --send {}", in_project("tests/parts/frameworks/resume.py"));
    let command = format!("python resume.py {arguments}");
    let undisturbed = cluster.run(&flags, &command).ok();
    let on_both = |script| (0..2).for_each(|host| drop(cluster.on_host(host, script)));

    on_both("touch /srv/slow");
    let job = cluster.submit(&flags, &command);
    for (attempt, host) in [(1, 0), (2, 1)] {
        wait_until("the attempt", || cluster.show(&job)["state"] == "running");
        wait_until("a saved checkpoint", || {
            cluster.show(&job)["save_point"]["attempt"] == attempt
                && cluster.files(&job).iter().any(|path| path.ends_with(checkpoint))
        });
        cluster.on_hub(&format!("ip link set n{host} down"));
        wait_until("the attempt to end", || cluster.show(&job)["state"] == "queued");
        cluster.on_hub(&format!("ip link set n{host} up"));
    }
    on_both("rm /srv/slow");
    cluster.ranq(&["wait", &job]).ok();
    let log = cluster.ranq(&["logs", &job]).ok();
    assert_eq!((results(&log).len(), results(&log)), (2, results(&undisturbed)));
    assert!(undisturbed.contains("FROM 0") && !log.contains("FROM 0"), "{log}");
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn hugging_faces_trainer_loses_each_node_and_ends_with_the_same_weights() {
    for folder in ["$RANQ_OUTPUT", "checkpoints"] {
        resumes_to_the_same_weights(&format!("trainer {folder}"), "trainer_state.json");
    }
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn lightning_loses_each_node_and_ends_with_the_same_weights() {
    resumes_to_the_same_weights("lightning $RANQ_OUTPUT", "last.ckpt");
}
