use crate::{containers::Rig, support::*};
use serde_json::json;

pub struct Mpi {
    /// Shell text that puts its `mpirun` and `mpicc` on PATH.
    load: String,
    ranks_per_host: usize,
    fits_the_image: bool,
}

/// Debian has both of its MPIs in /usr/bin, under longer names.
fn debian(flavour: &str, ranks_per_host: usize) -> Mpi {
    let script = format!(
        r#"printf '#!/bin/sh\nexec %s.{flavour} "$@"\n' $tool >$TMPDIR/$tool; chmod +x $TMPDIR/$tool"#
    );
    Mpi {
        load: format!("for tool in mpirun mpicc; do {script}; done; export PATH=$TMPDIR:$PATH"),
        ranks_per_host,
        fits_the_image: flavour == "openmpi",
    }
}

pub fn open_mpi_4() -> Mpi {
    debian("openmpi", 2)
}

/// UCX is held to TCP, or it would use shared memory between hosts that have one kernel.
fn mpich() -> Mpi {
    let mpi = debian("mpich", 1);
    Mpi { load: format!("{}; export UCX_TLS=tcp,self; more=ucx_close.c", mpi.load), ..mpi }
}

fn mpich_5() -> Mpi {
    let load = format!(
        "export PATH={}/bin:$PATH MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp",
        part("mpich5")
    );
    Mpi { load, ranks_per_host: 2, fits_the_image: true }
}

fn open_mpi_5() -> Mpi {
    Mpi {
        load: format!("export PATH={}/bin:$PATH", part("openmpi5")),
        ranks_per_host: 2,
        fits_the_image: true,
    }
}

fn intel_mpi() -> Mpi {
    Mpi {
        load: format!(
            "export I_MPI_ROOT={0} PATH={0}/bin:$PATH LD_LIBRARY_PATH={0}/lib FI_PROVIDER_PATH={0}/lib",
            part("intelmpi")
        ),
        ranks_per_host: 2,
        fits_the_image: true,
    }
}

impl Mpi {
    /// The arguments of `run` or `submit`, for a job that has `./allreduce` and `./steps`.
    pub fn job(&self, verb: &str, launch: &str, command: &str) -> Vec<String> {
        let flags = [
            verb.to_owned(),
            "--nodes=2".into(),
            "--time-limit=2m".into(),
            format!("--launch={launch}"),
            format!("--ranks-per-node={}", self.ranks_per_host),
            format!("--send={}", in_project("examples/mpi/allreduce.c")),
            format!("--send={}", in_project("tests/parts/steps.c")),
            format!("--send={}", in_project("tests/parts/ucx_close.c")),
            format!(
                "--prep={}; for it in allreduce steps; do mpicc -o $it $it.c $more || exit; done",
                self.load
            ),
            format!("--command={command}"),
        ];
        flags.into()
    }

    #[track_caller]
    fn run(&self, cluster: &Cluster, launch: &str, command: &str, more: &[&str]) -> Ran {
        cluster.ranq(&[&strs(&self.job("run", launch, command))[..], more].concat())
    }

    fn ranks(&self) -> usize {
        2 * self.ranks_per_host
    }

    fn each_rank(&self, line: impl Fn(usize, String) -> String) -> Vec<String> {
        (0..self.ranks())
            .map(|rank| line(rank, format!("n{}", rank / self.ranks_per_host)))
            .collect()
    }

    fn sum_line(&self, rank: usize, node: &str) -> String {
        let ranks = self.ranks();
        format!("rank {rank} of {ranks}, node {node}, host {node}: sum {}", ranks * (ranks + 1) / 2)
    }
}

const ODD: &str = "ODD= a  'b' \"c\" $HOME ;*\\";

fn sums_in_mpi_mode(mpi: &Mpi) {
    let cluster = Builder::on_hosts().start(2);
    let command =
        r#"echo "$RANK $LOCAL_RANK $(basename $PWD) [$ODD]" >$RANQ_OUTPUT/$RANK; cat; ./allreduce"#;
    let log = mpi.run(&cluster, "mpi", command, &["-e", ODD, "--to", "out"]).ok();
    assert_eq!(
        sorted_lines(&log),
        mpi.each_rank(|rank, node| format!("[{rank}] {}", mpi.sum_line(rank, &node)))
    );
    for rank in 0..mpi.ranks() {
        assert_eq!(
            cluster.read(&format!("out/{rank}")),
            format!("{rank} {} work [{}]\n", rank % mpi.ranks_per_host, &ODD[4..])
        );
    }
    assert_eq!(cluster.ranq(&["logs", "1", "--rank", "1"]).ok().lines().count(), 1);
    wait_until("every daemon of MPI to go", || cluster.is_quiet());
}

fn sums_in_leader_mode(mpi: &Mpi) {
    let cluster = Builder::on_hosts().start(2);
    for launcher in
        [format!("mpirun -np {}", mpi.ranks()), "mpirun --hostfile $RANQ_HOSTFILE".into()]
    {
        let log = mpi.run(&cluster, "leader", &format!("{launcher} ./allreduce"), &[]).ok();
        assert_eq!(
            sorted_lines(&log),
            mpi.each_rank(|rank, node| mpi.sum_line(rank, &node)),
            "{launcher}"
        );
    }
    let command = r#"export LATE=set; mpirun -np $WORLD_SIZE sh -c 'echo "$RANQ_NODE $LATE [$ODD]"; exec ./allreduce >/dev/null'"#;
    let log = mpi.run(&cluster, "leader", command, &["-e", ODD]).ok();
    assert_eq!(sorted_lines(&log), mpi.each_rank(|_, node| format!("{node} set [{}]", &ODD[4..])));
}

fn names_the_rank_that_fails(mpi: &Mpi) {
    let cluster = Builder::on_hosts().start(2);
    let last = mpi.ranks() - 1;
    let fail = |how: &str| {
        let job = mpi.job("run", "mpi", &format!("./steps {how}:{last} wait:never"));
        let run = cluster.start(&[&strs(&job)[..], &["--grace=2s"]].concat());
        // A rank that is still in the all-reduce would fail too, and could be seen first.
        wait_until("every rank's first step", || run.stdout().lines().count() == mpi.ranks());
        cluster.on_host(1, "touch /srv/fail");
        let ran = run.finish();
        cluster.on_host(1, "rm /srv/fail");
        ran
    };
    fail("exit").fails(7, &format!("failed: rank {last} on n1 exited with code 7"));
    assert_eq!(cluster.show("1")["cause"]["last_lines"][0], json!("the marker"));
    let aborted = fail("abort").exits(9);
    assert_has(&aborted.stderr, &format!("failed: rank {last} on n1 "));
    wait_until("every rank to go", || cluster.is_quiet());
}

fn sums_in_steps(mpi: &Mpi) {
    let cluster = Builder::on_hosts().start(2);
    let log = mpi.run(&cluster, "leader", "ranq-step ./allreduce", &[]).ok();
    assert_eq!(sorted_lines(&log), mpi.each_rank(|rank, node| mpi.sum_line(rank, &node)));
    let at_once = "ranq-step -w n1,n0 ./allreduce & ranq-step -w n1 ./allreduce && wait $!";
    assert_eq!(
        sorted_lines(&mpi.run(&cluster, "leader", at_once, &[]).ok()),
        [
            "rank 0 of 1, node n1, host n1: sum 1",
            "rank 0 of 2, node n1, host n1: sum 3",
            "rank 1 of 2, node n0, host n0: sum 3"
        ]
    );
    if mpi.ranks_per_host > 1 {
        let log =
            mpi.run(&cluster, "leader", "ranq-step -w n0:1,n1:3 --cyclic ./allreduce", &[]).ok();
        assert_eq!(log.matches("sum 10").count(), 4, "{log}");
    }
    wait_until("every process to go", || cluster.is_quiet());
}

fn sums_under_srun(mpi: &Mpi) {
    // The image has Debian's Open MPI. The others that need only a C library are mounted into it.
    let rig = Rig::new("podman", 2, &["mpi"]);
    let (cluster, sources) =
        (&rig.cluster, [in_project("examples/mpi"), in_project("tests/parts")]);
    cluster.on_hub(&format!(
        "cp {}/allreduce.c {}/ucx_close.c .; TMPDIR=$PWD; {}; mpicc -o allreduce allreduce.c $more",
        sources[0], sources[1], mpi.load
    ));
    cluster.ranq(&["storage", "add", "parts", &part("")]).ok();
    let lines = ["srun ./allreduce", "srun --mpi=pmi2 ./allreduce", "mpirun ./allreduce"];
    for image in [None, Some("--container-image=localhost/mpi").filter(|_| mpi.fits_the_image)] {
        let header =
            format!("-N2 --ntasks-per-node={} {}", mpi.ranks_per_host, image.unwrap_or(""));
        let body = format!("{}\n{}", mpi.load, lines.join("\n"));
        let script =
            cluster.write("sum.sbatch", format!("#!/bin/bash -e\n#SBATCH {header}\n{body}"));
        let log =
            cluster.ranq(&["run", "--mount=parts=parts:ro", "--send=allreduce", &script]).ok();
        // Intel's mpirun gives every rank the first node's variables, here as under Slurm.
        let log = log.replace("node n0, host n1", "node n1, host n1");
        let each = mpi.each_rank(|rank, node| mpi.sum_line(rank, &node));
        let all = Vec::from_iter(each.iter().flat_map(|line| lines.map(|_| line)));
        assert_eq!(sorted_lines(&log), all, "{image:?}");
    }
}

fn names_the_task_that_ends_a_step(mpi: &Mpi) {
    let cluster = Builder::on_hosts().start(2);
    let last = mpi.ranks() - 1;
    let said = [("abort", 9, "called MPI_Abort with code 9"), ("exit", 7, "exited with code 7")];
    for (how, code, what) in said {
        let job = mpi.job("run", "leader", &format!("ranq-step ./steps {how}:{last} wait:never"));
        let run = cluster.start(&strs(&job));
        wait_until("every rank's first step", || run.stdout().lines().count() == mpi.ranks());
        cluster.on_host(1, "touch /srv/fail");
        run.finish().fails(code, &format!("; in step 0 (steps), task {last} on n1 {what}"));
        cluster.on_host(1, "rm /srv/fail");
    }
    let absent = "ranq-step sh -c '[ $RANK = 1 ] || exec ./allreduce'";
    mpi.run(&cluster, "leader", absent, &[]).fails(1, "exited without calling MPI_Init");
}

fn gives_every_rank_its_grace(mpi: &Mpi) {
    let cluster = Builder::on_hosts().start(2);
    let rank = |code| {
        let save = "sleep $((RANQ_NODE_RANK * 3)); touch $RANQ_OUTPUT/$$";
        format!("trap '{save}; exit {code}' TERM; echo up; while :; do sleep .1; done")
    };
    // A leader's own mpirun kills the other ranks as soon as one fails.
    for (launch, launcher, code) in [("mpi", "", 1), ("leader", "mpirun -np $WORLD_SIZE", 0)] {
        let more = ["--grace=1m".to_owned(), format!("--env=SCRIPT={}", rank(code))];
        let args =
            [mpi.job("submit", launch, &format!(r#"{launcher} sh -c "$SCRIPT""#)), more.into()]
                .concat();
        let job = cluster.ranq(&strs(&args)).ok();
        let job = job.trim();
        cluster.wait_lines(job, mpi.ranks());
        cluster.ranq(&["cancel", job]).ok();
        cluster.ranq(&["wait", job]).exits(130);
        let saved = cluster.ranq(&["files", job, "--json"]).json();
        assert_eq!(saved.as_array().unwrap().len(), mpi.ranks(), "{launch}");
    }
}

fn runs_on_local_nodes(mpi: &Mpi) {
    let sandbox = Sandbox::new();
    for (launch, command) in
        [("mpi", "./allreduce"), ("leader", "mpirun -np $WORLD_SIZE ./allreduce")]
    {
        let log = sandbox
            .ranq(&[&strs(&mpi.job("run", launch, command))[..], &["--local=2"]].concat())
            .ok();
        let sum = format!(": sum {}", mpi.ranks() * (mpi.ranks() + 1) / 2);
        assert_eq!(log.matches(&sum).count(), mpi.ranks(), "{log}");
        assert!(launch == "leader" || log.contains("node node1"), "{log}");
    }
    assert_eq!(sandbox.processes(), [0; 0]);
}

fn takes_any_node_name(mpi: &Mpi) {
    let cluster = Builder::on_hosts().start(2);
    let long = format!("a{}", "1".repeat(62));
    // Two nodes on one host share its address, so mpirun must tell them apart by name.
    let rounds = [
        (["a_b.c", "007"], [0, 0]),
        (["GPU_node.01", "7"], [0, 1]),
        ([&long, "localhost"], [0, 1]),
        (["slots", "10.0.0.1"], [0, 1]),
    ];
    for (round, (names, hosts)) in rounds.into_iter().enumerate() {
        let pool = format!("p{round}");
        cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", format!("name: {pool}"))]).ok();
        let token =
            cluster.write("token", cluster.ranq(&["token", "create", "--pool", &pool]).ok());
        let _agents = [0, 1].map(|node| {
            let (host, name) = (hosts[node], names[node]);
            let mut agent = cluster.agent_command(host, &format!("/srv/{pool}-{}", node - host));
            if hosts[0] != hosts[1] {
                cluster.on_host(host, &format!("printf %s {name} >/proc/sys/kernel/hostname"));
            }
            Started::new(agent.args(["--token-file", &token, "--cpus=8", "--name", name]))
        });
        let sum = format!(": sum {}", mpi.ranks() * (mpi.ranks() + 1) / 2);
        let each = "for node in ${RANQ_HOSTS//,/ }; do [ $(ssh -n $node printenv RANQ_NODE) = $node ] || exit; done";
        for (launch, command) in [
            ("mpi", "./allreduce"),
            ("leader", &format!("{each}; mpirun -np $WORLD_SIZE ./allreduce")),
        ] {
            let log = mpi.run(&cluster, launch, command, &["--pool", &pool]).ok();
            assert_eq!(log.matches(&sum).count(), mpi.ranks(), "{log}");
            // On one host, Open MPI 5 starts all of a leader's ranks itself.
            if launch == "mpi" || hosts[0] != hosts[1] {
                names.iter().for_each(|name| assert_has(&log, &format!("node {name},")));
            }
        }
    }
}

macro_rules! for_each_mpi {
    ($($mpi:ident),*) => {$(
        mod $mpi {
            for_each_mpi!(@ $mpi: sums_in_mpi_mode, sums_in_leader_mode, names_the_rank_that_fails,
                          sums_in_steps, sums_under_srun, names_the_task_that_ends_a_step,
                          gives_every_rank_its_grace, runs_on_local_nodes, takes_any_node_name);
        }
    )*};
    (@ $mpi:ident: $($test:ident),*) => {$(
        #[test]
        #[ignore = "needs root and this MPI; tests/run runs it"]
        fn $test() {
            super::$test(&super::$mpi());
        }
    )*};
}
for_each_mpi!(open_mpi_4, mpich, mpich_5, open_mpi_5, intel_mpi);

#[test]
#[ignore = "needs root and hpcc; tests/run runs it"]
fn hpcc_verifies_itself_across_two_hosts() {
    let cluster = Builder::on_hosts().start(2);
    let input = format!("--send={}", in_project("tests/parts/hpccinf.txt"));
    let flags = [
        "run",
        "-N2",
        "--launch=mpi",
        "--mpirun=mpirun.openmpi",
        "-e",
        "OMPI_MCA_mpi_yield_when_idle=1",
    ];
    cluster.ranq(&[&flags[..], &[&input, "--", "hpcc"]].concat()).ok();
    cluster.ranq(&["get", "1"]).ok();
    let report = cluster.read("ranq-out/1/work/hpccoutf.txt");
    assert_has(&report, "\nSuccess=1\n");
    assert_has(&report, "\nCommWorldProcs=2\n");
    assert_has(&report, "\nHPL_N=500\n");
    assert_eq!(cluster.show("1")["attempts"][0]["nodes"], json!(["n0", "n1"]));
}

#[test]
#[ignore = "needs root and Open MPI; tests/run runs it"]
fn an_mpi_program_in_ranks_mode_is_warned_of() {
    let cluster = Builder::on_hosts().start(2);
    let ran = open_mpi_4().run(&cluster, "ranks", "cd . && ./allreduce", &[]).exits(0);
    assert_has(ran.stderr, "warning: ./allreduce uses MPI, but runs here as 4 separate programs");
    assert_eq!(cluster.run("-N 2", "hostname").exits(0).stderr, "");
}

#[test]
#[ignore = "needs root and Open MPI; tests/run runs it"]
fn mpi_ranks_are_pinned_and_kept_off_other_interfaces() {
    let cluster = Builder::on_hosts().start(2);
    let script = "echo $OMP_NUM_THREADS $(grep Cpus_allowed_list /proc/self/status | cut -f2) \
                  $OMPI_MCA_btl_tcp_if_include $NCCL_SOCKET_IFNAME $GLOO_SOCKET_IFNAME";
    let [in_mpi, in_ranks] =
        ["--launch mpi --mpirun mpirun.openmpi", "-e OMPI_MCA_btl_tcp_if_include=eth0"]
            .map(|flags| cluster.run(&format!("-N 2 --ranks-per-socket 2 {flags}"), script).ok());
    assert_eq!(sorted_lines(&in_mpi), sorted_lines(&in_ranks));
    assert!(in_mpi.lines().all(|line| line.ends_with(" eth0 =eth0 eth0")), "{in_mpi}");

    for own_choice in ["-mca btl_tcp_if_exclude docker0,lo", "-mca btl_tcp_if_include eth0"] {
        let log = open_mpi_4()
            .run(&cluster, "leader", &format!("mpirun {own_choice} -np 6 ./allreduce"), &[])
            .ok();
        assert_eq!(log.matches("sum 21").count(), 6);
    }
}

#[test]
#[ignore = "needs root and Open MPI; tests/run runs it"]
fn a_list_of_interfaces_in_open_mpis_own_file_is_left_to_stand() {
    let cluster = Builder::on_hosts().start(2);
    let site = "/etc/openmpi/openmpi-mca-params.conf";
    for setting in ["btl_tcp_if_exclude = lo,docker0", "btl_tcp_if_include=eth0"] {
        (0..2).for_each(|host| {
            drop(cluster.on_host(
                host,
                &format!("sed -i /_if_/d {site}; printf '\\n{setting}\\n' >>{site}"),
            ))
        });
        for (launch, command) in [("mpi", "./allreduce"), ("leader", "mpirun.openmpi ./allreduce")]
        {
            let own: &[_] = if launch == "mpi" { &["--mpirun=mpirun.openmpi"] } else { &[] };
            let log = open_mpi_4().run(&cluster, launch, command, own).ok();
            assert_eq!(log.matches("sum 10").count(), 4, "{setting}");
        }
    }
}

#[test]
#[ignore = "needs root and hpcc; tests/run runs it"]
fn hpcc_verifies_itself_under_srun() {
    let cluster = Builder::on_hosts().start(2);
    let script =
        "#!/bin/sh\n#SBATCH -N2\nOMPI_MCA_mpi_yield_when_idle=1 srun hpcc && cat hpccoutf.txt";
    let input = format!("--send={}", in_project("tests/parts/hpccinf.txt"));
    let report = cluster.ranq(&["run", &input, &cluster.write("hpcc.sbatch", script)]).ok();
    assert_has(&report, "\nSuccess=1\n");
    assert_has(&report, "\nCommWorldProcs=2\n");
}

#[test]
#[ignore = "needs root and Open MPI; tests/run runs it"]
fn open_mpi_starts_without_mpirun_unless_the_job_may_need_it() {
    let cluster = Builder::on_hosts().start(2);
    cluster.on_hub(&format!(
        "mpicc.openmpi -o allreduce {}; mpicc.openmpi -o spawn {1}; mpicc.openmpi -DLEAVE -o leave {1}
        printf '#!/bin/sh\\necho launcher; exec mpirun.openmpi \"$@\"' >mpirun; chmod +x mpirun",
        in_project("examples/mpi/allreduce.c"),
        in_project("tests/parts/spawn.c")
    ));
    let run = |flags: &str, command: &str| {
        let sent = "--send=allreduce --send=spawn --send=leave --send=mpirun";
        cluster.run(&format!("-N2 --launch=mpi {sent} --prep=PATH=$PWD:$PATH {flags}"), command)
    };
    let said = |ran: Ran| ran.stdout + &ran.stderr;
    let direct = said(run("", "./allreduce").exits(0));
    assert_eq!((direct.matches("sum 3").count(), direct.contains("launcher")), (2, false));
    for (flags, command, result) in [
        ("--mpirun=mpirun", "./allreduce", "sum 3"),
        ("-e OMPI_MCA_hwloc_base_binding_policy=none", "./allreduce", "sum 3"),
        ("", "true; ./allreduce", "sum 3"),
        ("", "./spawn $PWD/spawn", "spawned"),
    ] {
        let log = said(run(flags, command).exits(0));
        assert_eq!((log.matches(result).count(), log.contains("launcher")), (2, true), "{log}");
    }
    run("", "./leave").fails(1, "rank 1 on n1 exited without calling MPI_Finalize");
}

#[test]
#[ignore = "needs root and Open MPI 5; tests/run --full runs it"]
fn open_mpi_5_never_runs_as_separate_programs_where_no_libpmix_is_found() {
    let hide = "for it in /usr/lib/*/libpmix.so.2; do mount --bind /dev/null $it; done";
    let cluster = Builder { host_setup: hide, ..Builder::on_hosts() }.start(2);
    let run = |command| open_mpi_5().run(&cluster, "leader", command, &[]);
    assert_eq!(run("ranq-step ./allreduce").ok().matches("sum 10").count(), 4);
    run("PATH=$RANQ_JOB_DIR/bin ranq-step ./allreduce").fails(255, "needs libpmix");
    let unseen = run("P=./allreduce PATH=$RANQ_JOB_DIR/bin ranq-step /bin/sh -c '$P'");
    assert_eq!(unseen.stdout, "");
    assert_has(unseen.stderr, "An error occurred in MPI_Init");
}

#[test]
#[ignore = "needs root, Intel MPI and libpmi2; tests/run --full runs it"]
fn intel_mpi_sums_through_slurms_library_for_pmi_2() {
    let cluster = Builder::on_hosts().start(2);
    let command =
        "I_MPI_DEBUG=6 I_MPI_PMI_LIBRARY=$(echo /usr/lib/*/libpmi2.so.0) ranq-step ./allreduce";
    let log = intel_mpi().run(&cluster, "leader", command, &[]).ok();
    assert_eq!(log.matches("sum 10").count(), 4, "{log}");
    assert_has(log, "pmi2");
}
