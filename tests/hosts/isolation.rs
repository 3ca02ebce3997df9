//! What a job sees of its node, and of other users' jobs.

use crate::support::*;

fn with_ada_and_bob(builder: Builder) -> Cluster {
    let cluster = builder.start(1);
    cluster.add_user("ada");
    cluster.add_user("bob");
    cluster
}

fn run_as(cluster: &Cluster, user: &str, flags: &str, script: &str) -> Ran {
    let flags = Vec::from_iter(flags.split_whitespace());
    cluster.ranq_as(user, &[&["run", "--command", script], &flags[..]].concat())
}

const PLANT: &str = "for it in /tmp /var/tmp /dev/shm; do echo $it >$it/planted-by-ada; done; ipcmk -M 4096 >/dev/null";
const LOOK: &str =
    "cat {/tmp,/var/tmp,/dev/shm}/planted-by-ada 2>/dev/null; ipcs -m | grep -c ranq-ada || true";

#[test]
#[ignore = "needs root; tests/run runs it"]
fn temporary_files_and_processes_are_a_jobs_own_and_go_with_it() {
    let cluster = with_ada_and_bob(Builder::on_hosts());
    let script =
        format!("[ $RANK = 1 ] || {{ {PLANT}; echo up; }}; sh -c 'sleep 600; :' --api-key=planted");
    cluster.ranq_as("ada", &["submit", "--ranks-per-node=2", "--command", &script]).ok();
    cluster.wait_lines("1", 1);
    let whole = "/tmp\n/var/tmp\n/dev/shm\n1\n";
    assert_eq!(cluster.ranq(&["exec", "1", "--rank=1", "bash", "-c", LOOK]).ok(), whole);

    assert_eq!(run_as(&cluster, "bob", "", LOOK).ok(), "0\n");
    let keys = "cat /proc/[0-9]*/cmdline 2>/dev/null | grep -ac 'api-key=plante[d]' || true";
    wait_until("her process", || cluster.on_host(0, keys) != "0\n");
    assert_eq!(run_as(&cluster, "bob", "", keys).ok(), "0\n");

    cluster.ranq(&["cancel", "1"]).ok();
    wait_until("her folder to go", || {
        cluster.on_host(0, "find /srv -name planted-by-ada || true").is_empty()
    });
    assert_eq!(cluster.on_host(0, &format!("bash -c '{LOOK}'")), "0\n");
    assert_eq!(run_as(&cluster, "ada", "", LOOK).ok(), "0\n");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn no_task_finds_what_the_last_has_left_and_the_ssh_stand_in_sees_the_same() {
    let cluster = Builder::on_hosts().start(2);
    let script = "echo $RANQ_NODE >/tmp/mine; [ $RANQ_NODE = n1 ] || { ssh n1 'echo far >/tmp/x'; ssh n1 cat /tmp/x; ssh n0 cat /tmp/mine; }";
    assert_has(cluster.run("-N2 --launch=leader", script).ok(), "far\n");
    for leave in
        ["touch /tmp/left", "touch /var/tmp/left", "touch /dev/shm/left", "ipcmk -S 1 >/dev/null"]
    {
        let check = "! ls /tmp /var/tmp /dev/shm | grep -x left && ! ipcs -s | grep ranq";
        cluster.run("--array=1-6 --cpus=8", &format!("{check} && {leave}")).exits(0);
    }
    let supervisors = cluster.run("--array=1-12 --cpus=8", "echo $PPID").exits(0).stdout;
    let supervisors =
        std::collections::BTreeSet::from_iter(supervisors.lines().map(|it| it.rsplit(' ').next()));
    assert!(supervisors.len() < 12, "clean tasks should hand their supervisor on");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_pool_can_ask_for_the_nodes_own_folders() {
    let cluster = Builder::on_hosts().start(1);
    cluster.on_host(0, "echo node >/dev/shm/mark; mount -o remount,size=123M /dev/shm");
    let script = "df --output=size -m /dev/shm | xargs; cat /dev/shm/mark 2>/dev/null || true";
    assert_eq!(cluster.run("", script).ok(), "1M-blocks 123\n");
    cluster
        .ranq(&["pool", "apply", &cluster.write("pool.yaml", "name: default\nprivate_tmp: false")])
        .ok();
    assert_eq!(cluster.run("", script).ok(), "1M-blocks 123\nnode\n");
}

#[test]
#[ignore = "needs root and Open MPI; tests/run runs it"]
fn open_mpi_runs_on_shared_memory_alone() {
    let cluster = Builder::on_hosts().start(1);
    cluster.on_host(0, "chmod 700 /dev/shm");
    cluster
        .on_hub(&format!("mpicc.openmpi -o allreduce {}", in_project("examples/mpi/allreduce.c")));
    let flags = "--launch=mpi --mpirun=mpirun.openmpi --ranks-per-node=3 --send=allreduce \
                 -e OMPI_MCA_pml=ob1 -e OMPI_MCA_btl=vader,self";
    assert_eq!(cluster.run(flags, "./allreduce").ok().matches("sum 6").count(), 3);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_process_that_proc_hides_is_still_ended_with_its_job() {
    let host_setup = "mount -t tmpfs tmpfs /sys/fs/cgroup; install -m 711 /bin/sleep /srv/sealed";
    let cluster = Builder { host_setup, ..Builder::on_hosts() }.start(1);
    // A program that cannot be read is closed to its own account, as ssh-agent makes itself.
    let script = "setsid /srv/sealed 600 >/dev/null 2>&1 & while [ -e /proc/$!/stat ]; do sleep .02; done; echo $!";
    let pid = cluster.run("", script).ok();
    assert_eq!(process_state(&pid), None);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn the_gangs_names_resolve_to_what_its_nodes_can_reach() {
    let host_setup = r#"printf '127.0.0.1 localhost\n127.0.1.1 %s\n198.51.100.77 files\n' $(hostname) >/etc/hosts"#;
    let cluster = Builder { host_setup, ..Builder::on_hosts() }.start(2);
    let script = "echo $(hostname --ip-address) $(getent hosts ${RANQ_HOSTS//,/ } files)";
    let all = "198.51.100.10 n0 198.51.100.11 n1 198.51.100.77 files";
    assert_eq!(
        sorted_lines(&cluster.run("-N2", script).ok()),
        [format!("[0] 198.51.100.10 {all}"), format!("[1] 198.51.100.11 {all}")]
    );
    assert_eq!(cluster.on_host(0, "hostname --ip-address"), "127.0.1.1\n");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_folder_of_the_node_obeys_its_users_and_read_only_at_its_real_path() {
    let host_setup = "umask 0; mkdir -p /srv/disk/lab/deep/open /srv/sets /srv/share/in /srv/share/out /dev/shm/fast
                      ln -s disk/lab /srv/lab; echo secret >/srv/lab/file; echo set >/srv/sets/file";
    let cluster = with_ada_and_bob(Builder { host_setup, ..Builder::on_hosts() });
    for storage in [
        "lab /srv/lab --users ada",
        "open /srv/lab/deep/open",
        "sets /srv/sets --read-only",
        "sets-upkeep /srv/sets --users ada",
        "share /srv/share",
        "fast /dev/shm/fast",
        "elsewhere /srv/absent --users ada",
    ] {
        cluster
            .ranq(&Vec::from_iter(["storage", "add"].into_iter().chain(storage.split(' '))))
            .ok();
    }
    let script = "touch /srv/lab/hers /srv/sets/hers /dev/shm/fast/hers && cat /srv/lab/file";
    run_as(&cluster, "ada", "", script).ok();
    cluster.on_host(0, "ls /srv/lab/hers /srv/sets/hers /dev/shm/fast/hers");
    for (flags, script, refusal) in [
        ("", "cat /srv/lab/file", "No such file"),
        ("", "cat /srv/disk/lab/file", "No such file"),
        ("", "touch /srv/lab/his", "Read-only"),
        ("", "cat /srv/sets/file && touch /srv/sets/his", "Read-only"),
        ("--mount share:ro", "touch /srv/share/his", "Read-only"),
        (
            "--mount in=share/in:ro",
            "touch /srv/share/his && touch /srv/share/in/his",
            "in/his': Read-only",
        ),
    ] {
        run_as(&cluster, "bob", flags, script).fails(1, refusal);
    }
    let flags = "--mount open --mount all=share:ro --mount fast --output-to share/out";
    let script = "touch $RANQ_MOUNT_OPEN/kept $RANQ_OUTPUT/kept $RANQ_MOUNT_FAST/kept";
    run_as(&cluster, "bob", flags, script).ok();
    cluster.on_host(0, "ls /srv/lab/deep/open/kept /srv/share/out/*/kept /dev/shm/fast/kept");

    // A link in a folder that he may write to leads him nowhere else.
    let script = "ln -s /srv/lab /srv/share/link && ! cat /srv/share/link/file";
    run_as(&cluster, "bob", "", script).exits(0);
    run_as(&cluster, "bob", "--mount in=share/link", "cat $RANQ_MOUNT_IN/file").exits(125);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn the_kernel_would_kill_a_job_with_no_reservation_first() {
    let cluster = Builder::on_hosts().start(1);
    let score = |flags| {
        let script = "cat /proc/self/oom_score";
        cluster.run(flags, script).exits(0).stdout.trim().parse::<u32>().unwrap()
    };
    // All of the node's memory is worth 667 on this scale.
    assert!(score("") >= score("--memory 1G") + 600);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_sites_settings_for_nccl_and_for_the_stack_hold() {
    let devices = [Devices::new(1).with_fabric("4: ACTIVE", "0x800b")];
    let host_setup = "printf '#NCCL_IB_PKEY=0\\nNCCL_IB_HCA==mlx5_7\\nNCCL_IB_DISABLE=0\\n' >/etc/nccl.conf
                      printf '* soft stack 9000\\n' >>/etc/security/limits.conf
                      printf '* - stack 77000 # HPC\\nroot soft stack 1\\n' >/etc/security/limits.d/hpc.conf";
    let cluster = Builder { host_setup, ..Builder::on_hosts() }.devices(&devices).start(1);
    let script = "echo $(ulimit -s) [$NCCL_IB_HCA] [$NCCL_IB_PKEY] [$NCCL_IB_DISABLE]";
    assert_eq!(cluster.run("--fabric ib", script).ok(), "77000 [] [1] []\n");
    assert_eq!(cluster.run("--fabric tcp", script).ok(), "77000 [] [] [1]\n");

    // No runtime here could give it a GPU, so this one only tells what it was asked.
    cluster.on_host(0, "touch /srv/topo.xml; echo NCCL_TOPO_FILE=/srv/topo.xml >>/etc/nccl.conf");
    let tell = format!(
        r#"case $1 in image) {DESCRIBE_IMAGE} ;; run) echo "$@" >/srv/drop/asked; exit 125 ;; container) echo No such container; exit 1 ;; esac"#
    );
    cluster.add_program("docker", &tell);
    cluster.run("--image a --gpus 1", "true").exits(125);
    for file in ["/etc/nccl.conf", "/srv/topo.xml"] {
        assert_has(
            cluster.on_host(0, "cat /srv/drop/asked"),
            &format!(" --volume={file}:{file}:ro "),
        );
    }
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn an_agent_that_may_not_mount_says_so_and_runs_jobs() {
    let cluster = Builder::on_hosts().start(1);
    assert!(!cluster.wait_node(0, "ready")["warnings"].to_string().contains("not kept apart"));
    cluster.ranq(&["node", "drain", "n0"]).ok();
    let mut agent = cluster.host_command(0, "setpriv");
    agent.args(["--bounding-set=-sys_admin", RANQ, "agent", "run", "--state=/srv/n1", "--name=n1"]);
    let _agent = Started::new(agent.args(["--token-file=join-token", "--http=off"]));
    assert_has(
        cluster.wait_node(1, "ready")["warnings"].to_string(),
        "jobs are not kept apart: they share /tmp",
    );
    assert_eq!(cluster.run("", "echo $RANQ_NODE").ok(), "n1\n");
    wait_until("it to tidy up", || cluster.on_host(0, "ls /srv/n1/records").is_empty());
}
