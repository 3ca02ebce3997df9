//! What a job's shell text has of a login on its node.

use crate::support::*;

/// Real Lmod, laid over the host's own /usr and /etc, and a profile that prints, fails and moves.
fn host_with_modules() -> Cluster {
    let cluster = Builder::on_hosts().start(1);
    let lmod = part("lmod");
    cluster.on_host(
        0,
        &format!(
            r#"mount -t overlay -o lowerdir={lmod}/usr:/usr overlay /usr
            cp -r {lmod}/etc/. /etc
            mkdir -p /etc/lmod/modules /srv/mpi/bin /srv/cuda/bin
            install /bin/echo /srv/mpi/bin/solve; install /bin/echo /srv/cuda/bin/nvcc
            echo 'prepend_path("PATH", "/srv/mpi/bin")' >/etc/lmod/modules/mpi.lua
            echo 'setenv("SITE_DEFAULT", "on")' >/etc/lmod/modules/site.lua
            cat >/etc/profile.d/zz-site.sh <<'END'
echo Welcome; echo to the node >&2; echo read >>/srv/drop/logins-$RANQ_JOB_ID
export PATH=/srv/cuda/bin:$PATH CHOICE=profile FROM_PROFILE=yes TMPDIR=/none
greet() {{ echo hello $1; }}
module load site
cd /; set -e; false
END"#
        ),
    );
    cluster
}

#[test]
#[ignore = "needs root and Lmod; tests/run runs it"]
fn shell_text_has_module_and_what_the_profile_sets() {
    let cluster = host_with_modules();
    let ran = cluster.ranq(&["run", "--prep", "module load mpi", "--", "solve", "it"]).exits(0);
    assert_eq!((&*ran.stdout, &*ran.stderr), ("it\n", ""));
    assert_eq!(cluster.ranq(&["logs", "1", "--prep"]).ok(), "");

    let script = "false; module load mpi; solve $(nvcc $(greet $CHOICE $FROM_PROFILE)) $FROM_PROFILE \
                  $SITE_DEFAULT ${PWD##*/} ${TMPDIR##*/}";
    let ran = cluster.run("-e CHOICE=job", script).exits(0);
    assert_eq!((&*ran.stdout, &*ran.stderr), ("hello job yes on work tmp\n", ""));

    let purged = cluster.ranq(&["run", "--prep=module purge", "--command=echo [$SITE_DEFAULT]"]);
    assert_eq!(purged.ok(), "[]\n");
}

#[test]
#[ignore = "needs root and Lmod; tests/run runs it"]
fn the_jobs_own_path_stays_in_front_and_a_list_reads_no_profile() {
    let cluster = host_with_modules();
    let own = cluster.ranq(&["run", "--", "printenv", "PATH"]).ok();
    assert_eq!(cluster.on_host(0, "ls /srv/drop"), "");
    let with_login = cluster.run("--ranks-per-node 3", "[ $RANK != 0 ] || echo $PATH").ok();
    assert!(with_login.starts_with(&format!("[0] {}:/srv/cuda/bin", own.trim())), "{with_login}");
    assert_eq!(cluster.on_host(0, "cat /srv/drop/logins-2"), "read\n");
    assert_eq!(cluster.run("-e PATH=/bin", "echo $PATH").ok(), "/bin\n");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_profile_that_hangs_or_replaces_its_shell_is_named() {
    let cluster = Builder::on_hosts().start(1);
    cluster.on_host(0, "echo 'exec sh' >/etc/profile.d/odd.sh");
    let ran = cluster.run("", "echo runs").exits(0);
    assert_eq!(ran.stdout, "runs\n");
    assert_has(ran.stderr, "/etc/profile on n0 did not run to its end");

    cluster.on_host(0, "echo 'sleep 600' >/etc/profile.d/odd.sh");
    let job = cluster.submit("", "true");
    wait_until("the reason", || cluster.show(&job)["reason"] == "reading /etc/profile on n0");
    cluster.ranq(&["cancel", &job]).ok();
    cluster.ranq(&["wait", &job]).exits(130);
}
