use crate::support::*;
use std::{collections::BTreeSet, os::unix::fs::PermissionsExt};

#[test]
fn each_rank_knows_its_place() {
    let cluster = Cluster::new(2);
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $RANQ_NODE $RANQ_NODE_RANK $RANQ_HOSTS \
                  $RANQ_JOB_ID.$RANQ_TASK_INDEX.$RANQ_ATTEMPT $GLOO_SOCKET_IFNAME [${CUDA_VISIBLE_DEVICES-unset}] \
                  $(wc -l <$RANQ_HOSTFILE) ${RUST_BACKTRACE-private}";
    let ran = cluster.run("-N 2 --ranks-per-node 2 --env RANK=9", script).exits(0);
    let expected = [
        "[0] 0/4 0/2 n0 0 n0,n1 1.0.1 lo [] 4 private",
        "[1] 1/4 1/2 n0 0 n0,n1 1.0.1 lo [] 4 private",
        "[2] 2/4 0/2 n1 1 n0,n1 1.0.1 lo [] 4 private",
        "[3] 3/4 1/2 n1 1 n0,n1 1.0.1 lo [] 4 private",
    ];
    assert_eq!(sorted_lines(&ran.stdout), expected);
    assert_eq!(ran.stderr, "ranq: warning: RANK in `env` is ignored: ranq sets it for each rank\n");
}

#[test]
fn arguments_and_variables_arrive_byte_for_byte() {
    let cluster = Cluster::new(1);
    let odd = " a  'b' \"c\" $HOME `d` \\n\n\té\u{7f}= ";
    let variable = format!("ODD={odd}");
    let ran = cluster.ranq(&[
        "run",
        "-e",
        &variable,
        "--prep",
        "true",
        "--",
        "sh",
        "-c",
        r#"printf '%s|%s' "$ODD" "$1""#,
        "sh",
        odd,
    ]);
    assert_eq!(ran.ok(), format!("{odd}|{odd}"));
}

#[test]
fn ranks_wait_for_prep_on_every_node_and_get_what_it_exported() {
    let cluster = Cluster::new(2);
    let (done, go) = (cluster.at("done-"), cluster.at("go"));
    let prep = format!(
        "export TOOL=$RANQ_NODE; until [ $TOOL = n0 -o -e {go} ]; do sleep .02; done; touch {done}$TOOL; echo ok; exit"
    );
    let run = cluster.start(&[
        "run",
        "-N2",
        "--prep",
        &prep,
        "--command",
        &format!("test -e {done}n1 && echo $TOOL"),
    ]);
    wait_until("prep on n0 alone", || {
        cluster.path("done-n0").exists() && cluster.show("1")["reason"] == "running prep on n1"
    });
    assert_eq!(cluster.show("1")["state"], "preparing");
    cluster.write("go", "");
    assert_eq!(sorted_lines(&run.finish().ok()), ["[0] n0", "[1] n1"]);
    assert_eq!(cluster.ranq(&["logs", "1", "--prep"]).ok(), "[prep n0] ok\n[prep n1] ok\n");
}

#[test]
fn ranks_know_their_node_and_one_with_several_gpus_has_no_local_rank() {
    let devices = [Devices::new(2), Devices::new(2)];
    let cluster = Builder::default().devices(&devices).start(2);
    let script =
        "echo $NODE_RANK $GROUP_RANK ${LOCAL_RANK-unset} $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER";
    assert_eq!(cluster.run("--gpus 2", script).ok(), "0 0 unset 0,1 PCI_BUS_ID\n");
    assert_eq!(
        sorted_lines(&cluster.run("-N 2 --gpus 2", script).ok()),
        ["[0] 0 0 0 0,1 PCI_BUS_ID", "[1] 1 1 0 0,1 PCI_BUS_ID"]
    );
}

#[test]
fn a_pools_variables_reach_its_jobs_unless_they_have_their_own() {
    let cluster = Cluster::new(1);
    let apply = |env| {
        let pool = cluster.write("pool.yaml", format!("{{name: default, env: {env}}}"));
        cluster.ranq(&["pool", "apply", &pool])
    };
    apply("{A: pool, B: pool, PYTHONUNBUFFERED: 0}").ok();
    assert_eq!(cluster.run("-e B=job", "echo $A $B $PYTHONUNBUFFERED").ok(), "pool job 0\n");
    apply("{RANK: 1}").fails(2, "has RANK, which ranq sets");
    apply("{PATH: '/opt/bin:$PATH'}").fails(2, "is not expanded");
    apply("{A: null}").fails(2, "gives A no value");
}

#[test]
fn the_python_hook_leaves_a_programs_own_path_and_customization_alone() {
    let cluster = Cluster::new(1);
    let own = cluster.write("own/sitecustomize.py", "print('customized')");
    let own = own.strip_suffix("/sitecustomize.py").unwrap();
    let script = "python3 -c 'import sys; print(sys.path[1], \"ranq_hook\" in sys.modules)'";
    let with = |flags| cluster.run(&format!("-e PYTHONPATH={own} {flags}"), script).exits(0);
    let ran = with("");
    assert_eq!((ran.stdout, ran.stderr), (format!("customized\n{own} True\n"), String::new()));
    assert_eq!(with("-e RANQ_PYTHON_HOOK=").stdout, format!("customized\n{own} False\n"));
}

#[test]
fn a_socket_can_be_bound_deep_in_tmpdir_and_the_link_to_it_goes_with_the_job() {
    let sandbox = Sandbox::new();
    let up = |args: &[&str]| {
        let state = sandbox.path("a-home-folder-with-a-long-name/.local/state");
        Started::new(sandbox.command(RANQ).env("XDG_STATE_HOME", state).args(args)).finish().ok()
    };
    up(&["up"]);
    let bind = "import os, socket; tmp = os.environ['TMPDIR']; print(tmp, os.path.realpath(tmp))\n\
                socket.socket(socket.AF_UNIX).bind(tmp + '/' + 's' * 68)";
    let said = up(&["run", "--", "python3", "-c", bind]);
    let (short, real) = said.split_once(' ').unwrap();
    assert_has(real, "a-home-folder-with-a-long-name");
    wait_until("the link to go", || !std::path::Path::new(short).parent().unwrap().is_symlink());
    up(&["down"]);
}

#[test]
fn gangs_that_share_nodes_have_ports_of_their_own() {
    let cluster = Cluster::new(2);
    let jobs = [(); 3].map(|()| {
        cluster.submit(
            "-N 2",
            "echo $MASTER_ADDR:$MASTER_PORT $PET_MASTER_ADDR:$PET_MASTER_PORT; exec sleep 600",
        )
    });
    let places = |job: &String| {
        cluster
            .wait_lines(job, 2)
            .split_whitespace()
            .filter(|word| word.contains(':'))
            .map(String::from)
            .collect()
    };
    let places: Vec<BTreeSet<_>> = jobs.iter().map(places).collect();
    assert!(places.iter().all(|of_one_job| of_one_job.len() == 1), "{places:?}");
    assert_eq!(places.iter().collect::<BTreeSet<_>>().len(), 3);
}

#[test]
fn a_leaders_ssh_runs_commands_on_the_jobs_nodes() {
    let cluster = Cluster::new(2);
    let script = r#"
        for host in $(cat $RANQ_HOSTFILE); do ssh -o StrictHostKeyChecking=no me@$host 'echo $RANQ_NODE $WORD'; done
        head -c 3000000 /dev/urandom >data; ssh n1 'tee copy' <data | cmp - data && echo same
        ssh n1 'echo oops >&2; exit 7'; echo code $?
        echo 'echo from stdin' | ssh n1
        ssh n1 "test \$PWD = $PWD" && echo in its own folder
        ssh n1 'setsid sleep 600 >/dev/null 2>&1 </dev/null &'"#;
    let ran = cluster.run("-N 2 --launch leader -e WORD=hi", script).exits(0);
    assert_eq!(ran.stdout, "n0 hi\nn1 hi\nsame\ncode 7\nfrom stdin\nin its own folder\n");
    assert_eq!(ran.stderr, "oops\n");
    wait_until("the detached command to be ended", || cluster.is_quiet());
}

#[test]
fn other_hosts_are_left_to_the_real_ssh() {
    let cluster = Cluster::new(3);
    let real = cluster.write("tools/ssh", "#!/bin/sh\necho real ssh: \"$@\"\n");
    std::fs::set_permissions(real, std::fs::Permissions::from_mode(0o755)).unwrap();
    let with_path = |folder| {
        cluster.run(
            &format!("-N 2 --launch leader -e PATH={}", cluster.at(folder)),
            "ssh -p 22 n2 hostname",
        )
    };
    assert_eq!(with_path("tools").ok(), "real ssh: -p 22 n2 hostname\n");
    with_path("nothing")
        .fails(255, "n2 is not one of this job's nodes, and no ssh client is installed");
}

#[test]
fn pinned_ranks_get_cores_and_threads_to_match() {
    let cluster = Cluster::new(1);
    let hardware = cluster.ranq(&["agent", "inspect", "--json"]).json();
    let (cpus, sockets) =
        (hardware["cpus"].as_u64().unwrap(), hardware["sockets"].as_u64().unwrap());
    let script = "echo $OMP_NUM_THREADS $(env -u OMP_NUM_THREADS nproc)";
    let log = cluster.run(&format!("--ranks-per-socket {}", cpus.max(2)), script).ok();
    assert_eq!(log.lines().count() as u64, cpus.max(2) * sockets);
    // One core each, which has one or two threads.
    assert!(
        log.lines().all(|line| line.ends_with("] 1 1") || (cpus > 2 && line.ends_with("] 1 2"))),
        "{log}"
    );
    assert_has(
        cluster.run("--ranks-per-socket 1 -e OMP_NUM_THREADS=77", "echo $OMP_NUM_THREADS").ok(),
        "77",
    );
}

#[test]
fn roles_have_their_own_commands_and_a_service_that_fails_fails_the_job() {
    let cluster = Cluster::new(2);
    let roles = |server: &str, worker: &str| {
        let text = format!(
            "nodes: 2\nroles:\n- {{name: db, ranks: 1, service: true, command: '{server}'}}\n- {{name: w, ranks: 3, command: '{worker}'}}"
        );
        cluster.ranq(&["run", &cluster.write("roles.yaml", text)])
    };
    let said = roles("sleep 600", "echo $RANQ_NODE $RANQ_ROLE $RANQ_ROLE_RANK").ok();
    assert_eq!(sorted_lines(&said), ["[1] n0 w 0", "[2] n0 w 1", "[3] n1 w 2"]);
    roles("sleep 1; exit 9", "[ $RANQ_NODE = n0 ] || sleep 600").fails(9, "rank 0 on n0");
}

#[test]
fn a_launcher_that_hangs_after_killing_a_rank_fails_the_job() {
    let cluster = Cluster::new(1);
    cluster.add_program("mpirun", "shift 4; PMI_RANK=0 \"$@\" &\nsleep 600");
    cluster
        .run("--launch mpi", "kill -9 $PPID")
        .fails(125, "ended rank 0, and then did not return");
}

/// The scheduler sends the lists of nodes to only the first of them.
#[test]
fn the_last_nodes_of_a_large_gang_learn_of_the_others_from_agents_or_after_a_restart() {
    let nodes = ranq_proto::NODES_SENT_ROSTER + 2;
    let mut cluster = Cluster::new(nodes);
    let (go, flags) = (cluster.at("go"), format!("-N {nodes} --launch leader"));
    let prep = format!("echo $RANQ_HOSTS >{go}-$RANQ_NODE; [ $RANQ_NODE != n0 ] || cat {go}");
    nix::unistd::mkfifo(&*go, nix::sys::stat::Mode::S_IRWXU).unwrap();
    // Nodes are in the order of their names, so n8 and n9 are the last.
    let script = "ssh n9 ssh n8 ssh n1 'printenv RANQ_NODE'";
    let mut words = Vec::from_iter(["run"].into_iter().chain(flags.split(' ')));
    words.extend(["--prep", &prep, "--command", script]);
    let run = cluster.start(&words);
    let hosts_on = |node| std::fs::read_to_string(format!("{go}-n{node}")).unwrap_or_default();
    wait_until("every node's prep", || (0..nodes).all(|node| hosts_on(node).ends_with(",n8,n9\n")));
    assert!((0..nodes).all(|node| hosts_on(node) == hosts_on(0)));
    assert_eq!(hosts_on(0).split(',').count(), nodes);

    // An agent that adopts an attempt asks the scheduler.
    cluster.kill_agent(8);
    cluster.start_agent(8);
    std::fs::write(&go, "").unwrap();
    assert_eq!(run.finish().ok(), "n1\n");
    let has_asked = |node| {
        cluster.ranq(&["node", "logs", node, "--agent"]).ok().contains("asks the scheduler for")
    };
    assert_eq!(["n8", "n9"].map(has_asked), [true, false]);
}
