//! What newcomers get wrong, and the way out that each is shown.

use crate::support::*;

#[test]
fn a_slip_on_the_command_line_names_the_way_out() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", "");
    sandbox.write("slurm.yaml", "{command: a, partition: a100}");
    sandbox.write("bare.sh", "#SBATCH -N2\nsrun hostname\n");
    sandbox.write("project/job.yaml", "command: a");
    sandbox.write("pool.yaml", "{name: a, expect: {gpus: 8}}");
    for (line, code, words) in [
        ("status", 2, "that is `ranq show` here"),
        ("squeue", 2, "`ranq slurm squeue` takes Slurm's flags"),
        ("logs 11_3", 2, "as `11 --task 3`"),
        ("run --gpus-per-node 4 -- true", 2, "that is --gpus here"),
        ("submit -p a100 -- true", 2, "that is --pool here"),
        ("cancel --state PENDING", 2, "did you mean `queued`?"),
        ("check slurm.yaml", 2, "did you mean `pool`?"),
        ("check bare.sh", 2, "a script must start with #!"),
        ("check -- srun hostname", 0, "srun starts steps only in a Slurm script"),
        ("check -- ranq-step hostname", 0, "needs `launch: leader`"),
        ("slurm sacct --format=Zzz", 1, "the fields are JobID, "),
        ("slurm scontrol update NodeName=n0 State=DRAIN", 1, "`ranq node drain`"),
        ("show train", 2, "which `ranq jobs` lists"),
        ("cancel 1 train", 2, "which `ranq jobs` lists"),
        ("forward 1 9003:8888", 2, "yours as --local-port"),
        ("exec 1 --node n2 -- id", 2, "--rank N picks the node"),
        ("login train.py", 2, "`ranq login - < train.py`"),
        ("check project", 2, "give project/job.yaml"),
        ("submit pool.yaml", 2, "give it to `ranq pool apply`"),
        ("check pool.yaml", 0, "read as a pool's file"),
        ("check -- python train.py", 0, "add `--send train.py`"),
        ("check -- 'echo hi; echo x'", 0, "give shell text as --command"),
        ("check --sweep LR=1,2 -- train '--lr=$LR'", 0, "$LR is passed as it stands"),
        ("agent run --state s --token-file none", 125, "what `ranq token create` prints"),
    ] {
        sandbox.ranq(&strs(&shlex::split(line).unwrap())).fails(code, words);
    }
    for line in ["check --send . -- python train.py", "check --sweep LR=1 -- sh -c 'echo $LR'"] {
        assert_eq!(sandbox.ranq(&strs(&shlex::split(line).unwrap())).exits(0).stderr, "");
    }
}

#[test]
fn a_job_in_an_empty_pool_is_told_of_one_with_nodes() {
    let cluster = Builder { pool: Some("a100"), ..Builder::default() }.start(1);
    cluster.ranq(&["submit", "--", "true"]).fails(0, "has 0 nodes (`--pool a100` has some)");
}

#[test]
fn the_doctor_notices_a_removed_node_and_a_revoked_token() {
    let mut cluster = Cluster::new(1);
    let doctor = |cluster: &Cluster, state| {
        cluster.ranq(&["agent", "doctor", "--state", state, "--token-file", "join-token"]).stdout
    };
    assert_has(doctor(&cluster, "n0"), "answers at");
    assert_has(doctor(&cluster, "new"), "answers at");
    cluster.kill_agent(0);
    cluster.ranq(&["node", "remove", "n0"]).ok();
    cluster.ranq(&["token", "revoke", cluster.read("join-token").trim()]).ok();
    wait_until("the removal", || doctor(&cluster, "n0").contains("was removed"));
    wait_until("the revocation", || doctor(&cluster, "new").contains("revoked"));
}

#[test]
fn input_with_no_end_is_refused() {
    let cluster = Cluster::new(0);
    for link in ["joined/identity/node.json", "a/.ranqignore", "b/inner/.gitignore"] {
        std::fs::create_dir_all(cluster.path(link).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink("/dev/zero", cluster.path(link)).unwrap();
    }
    let profile = cluster.at("scheduler/admin.yaml");
    for (line, code, words) in [
        ("ranq login - </dev/zero", 2, "the token from stdin: it is larger than 1 MiB"),
        ("ranq secret set A </dev/zero", 2, "the value from stdin: it is larger than 1 MiB"),
        ("ranq storage add a s3://b --key-file /dev/zero", 2, "/dev/zero: it is larger than 1 MiB"),
        ("ranq agent run --state new --token-file /dev/zero", 125, "/dev/zero: it is larger than"),
        ("ranq agent doctor --state new --token-file /dev/zero >&2", 1, "it is larger than 1 MiB"),
        ("ranq agent run --state joined", 125, "it is larger than 1 MiB"),
        ("ranq agent run --config /dev/zero", 2, "/dev/zero is larger than 1 MiB"),
        ("ranq check /dev/zero", 2, "/dev/zero is larger than 1 MiB"),
        ("ranq pool apply /dev/zero", 2, "/dev/zero is larger than 1 MiB"),
        ("ranq submit --send a -- true", 2, "a/.ranqignore: it is larger than 1 MiB"),
        ("ranq submit --send b -- true", 2, "inner/.gitignore: it is larger than 1 MiB"),
        ("RANQ_CONFIG=/dev/zero ranq jobs", 2, "/dev/zero is larger than 1 MiB"),
    ] {
        // Without the limit, a read that has no bound would take all of the machine's memory.
        let mut bash = cluster.bash(&format!("ulimit -d 1000000; {line}"));
        Started::new(bash.env("RANQ_CONFIG", &profile)).finish().fails(code, words);
    }
}
