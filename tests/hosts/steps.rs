//! Steps, on hosts. Those of MPI programs are in `mpi.rs`.

use crate::support::*;
use nix::sys::signal::Signal;

const LEADER: &str = "-N2 --ranks-per-node 2 --launch leader";

#[test]
#[ignore = "needs root; tests/run runs it"]
fn tasks_have_their_callers_surroundings_and_their_own_places() {
    let cluster = Builder::on_hosts().start(2);
    let script = r#"mkdir sub; cd sub; export ODD=$'a \n\xff'; unset GONE
        ranq-step -l sh -c 'echo $(hostname) $RANQ_NODE $RANK/$WORLD_SIZE $LOCAL_RANK ${PWD##*/work} ${GONE-unset} $(printf "$ODD" | wc -c)'
        echo "head=$(ranq-step -w n1 sh -c 'echo $RANK $WORLD_SIZE $RANQ_STEP $RANQ_NODE_RANK $MASTER_ADDR')"
        ssh n1 'NESTED=yes ranq-step -N1 sh -c "echo nested \$NESTED \$RANQ_NODE \$RANQ_STEP"'"#;
    let log = cluster.run(&format!("{LEADER} -e GONE=here"), script).ok();
    let address = cluster.wait_node(1, "ready")["address"].take();
    assert_eq!(
        sorted_lines(&log),
        [
            "0: n0 n0 0/4 0 /sub unset 4",
            "1: n0 n0 1/4 1 /sub unset 4",
            "2: n1 n1 2/4 0 /sub unset 4",
            "3: n1 n1 3/4 1 /sub unset 4",
            &format!("head=0 1 1 1 {}", address.as_str().unwrap()),
            "nested yes n0 2"
        ]
    );
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn input_reaches_every_task_and_lines_stay_whole() {
    let cluster = Builder::on_hosts().start(2);
    let script = r#"seq 200000 | ranq-step cksum | uniq -c | tr -s ' '; seq 200000 | cksum
        seq 3 | ranq-step -l --stdin 2 wc -l | sort | paste -s
        ranq-step sh -c 'seq -f "$RANK-%.0f-end" 50000' | grep -cE '^[0-3]-[0-9]+-end$'
        ranq-step -n1 head -c 3000000 /dev/zero | wc -c
        seq 200000 >input; ranq-step sh -c '[ $RANK = 0 ] && { wc -l; touch read; }; [ $RANK != 1 ] || until [ -e read ]; do sleep .02; done' <input
        ranq-step yes | head -1; yes | ranq-step true; echo done"#;
    let log = cluster.run(LEADER, script).ok();
    let lines = Vec::from_iter(log.lines());
    assert_eq!(lines[0], format!(" 4 {}", lines[1]));
    assert_eq!(lines[2..], ["0: 0\t1: 0\t2: 3\t3: 0", "200000", "3000000", "200000", "y", "done"]);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_step_ends_as_its_flags_say_and_is_named_in_the_verdict() {
    let cluster = Builder::on_hosts().start(2);
    let script = r#"try() { ranq-step "$@"; echo "code $?"; }
        try sh -c '[ $RANK != 0 ] || { sleep .3; echo ran on; }; exit $RANK'
        try -k sh -c '[ $RANK = 2 ] && exit 5; sleep 600'
        try --wait 1 sh -c '[ $RANK = 2 ] || sleep 600'
        try --time-limit 2 sh -c 'trap "" TERM; sleep 600'
        try -n1 --time-limit 2 sh -c 'setsid sh -c "trap \"\" TERM; echo \$\$ >pid; exec sleep 600"; :' >/dev/null
        while kill -0 $(cat pid); do sleep .02; done
        try sh -c 'sleep 600 & setsid sleep 600 &'
        try no-such-program; try --zzz true; try -w n7 true
        mkdir /tmp/mine; (cd /tmp/mine; try true)
        ranq-step --name fit sh -c '[ $RANK != 3 ] || kill -SEGV $$'"#;
    let ran = cluster.run(&format!("{LEADER} --grace 1s"), script).exits(139);
    assert_eq!(
        ran.stdout.replace("code ", "").replace('\n', " "),
        "ran on 3 143 143 137 0 127 2 255 255 "
    );
    for said in [
        "task 2 on n1 exited with code 5",
        "it reached its time limit",
        "there is no such program",
        "n7 is not one of this job's nodes",
        "cannot start on n1: it has no folder /tmp/mine",
        "; in step 8 (fit), task 3 on n1 was killed by signal 11",
    ] {
        assert_has(&ran.stderr, said);
    }
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn steps_wait_for_what_others_hold_and_go_with_their_callers() {
    let cluster = Builder::on_hosts().devices(&[Devices::new(4), Devices::new(4)]).start(2);
    let script = r#"show='echo $0 $CUDA_VISIBLE_DEVICES'; touch first waits told
        ranq-step -w n1:2 --gpus-per-task 2 sh -c "$show" each | sort
        ranq-step -w n1 --share exact --gpus-per-node 3 sh -c "echo \$\$ >pid; $show; exec sleep 600" first >first & held=$!
        until [ -s first ]; do sleep .02; done; cat first
        ranq-step -w n1 --share exact --gpus-per-node 1 sh -c "$show" beside
        ranq-step -w n1 --share whole sh -c "$show" last 2>waits &
        until [ -s waits ]; do sleep .02; done; echo waiting; kill -KILL $held; wait $!
        ssh -n n1 'while kill -0 $(cat pid); do sleep .02; done'
        ranq-step sh -c 'trap "echo told; exit" USR1; echo up; while :; do sleep .05; done' >told &
        until [ $(wc -l <told) = 4 ]; do sleep .02; done; kill -USR1 $!; wait $!; grep -c told told"#;
    let log = cluster.run(&format!("{LEADER} --gpus 4"), script).ok();
    assert_eq!(log, "each 0,1\neach 2,3\nfirst 0,1,2\nbeside 3\nwaiting\nlast 0,1,2,3\n4\n");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_step_outlives_the_daemons_is_measured_and_gets_its_grace() {
    let mut cluster = Builder::on_hosts().start(2);
    let task = "trap \"sleep $RANK && touch $RANQ_OUTPUT/$RANK; exit\" TERM; echo up; \
                until [ -e /srv/go ]; do sleep .05; done; echo on; while :; do sleep .05; done";
    // The shell in between dies at once, and the first task's end must not hasten the others'.
    let script =
        format!(r#"export TASK='{task}'; ranq-step -k sh -c 'sh -c "$TASK"; :'; echo never"#);
    let job = cluster.submit(LEADER, &script);
    cluster.wait_lines(&job, 4);
    cluster.stop_scheduler(Signal::SIGKILL);
    for node in 0..2 {
        cluster.kill_agent(node);
        cluster.on_host(node, "touch /srv/go");
        cluster.start_agent(node);
    }
    cluster.start_scheduler();
    assert_eq!(cluster.wait_lines(&job, 8), "up\nup\nup\nup\non\non\non\non\n");
    wait_until("each task's figures", || {
        let top = cluster.ranq(&["top", &job, "--json"]).json();
        let ranks = top["nodes"].as_array().unwrap().iter().filter_map(|it| it["ranks"].as_array());
        ranks.flatten().map(|rank| rank["rank"].as_u64().unwrap_or(0)).eq(0..4)
    });
    cluster.ranq(&["cancel", &job]).ok();
    cluster.ranq(&["wait", &job]).exits(130);
    assert_eq!(cluster.files(&job), ["0", "1", "2", "3"]);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_users_signal_goes_to_the_steps_and_past_a_shell_with_no_handler() {
    let cluster = Builder::on_hosts().start(2);
    let program = r#"sh -c 'trap "echo told; exit" USR1; echo up; while :; do sleep .05; done'"#;
    for (flags, script) in [
        (LEADER, format!("trap 'echo wrong' USR1; ranq-step {program}; :")),
        ("-N2 --ranks-per-node 2", format!("{program}; :")),
    ] {
        let job = cluster.submit(flags, &script);
        cluster.wait_lines(&job, 4);
        cluster.ranq(&["signal", &job, "USR1"]).ok();
        cluster.ranq(&["wait", &job]).ok();
        let log = cluster.ranq(&["logs", &job]).ok();
        assert_eq!((log.matches("told").count(), log.lines().count()), (4, 8), "{log}");
    }
}
