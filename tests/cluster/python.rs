//! The Python package, as tests/suites/python.sh has installed it. It is run away from the checkout.

use crate::support::*;
use nix::sys::signal::Signal;

/// A shell whose `python` has the package, and whose profile is the admin's.
fn start(cluster: &Cluster, script: &str) -> Started {
    let mut bash = cluster.bash(&format!("PATH={}:$PATH\n{script}", part("package/bin")));
    Started::new(bash.env("RANQ_CONFIG", cluster.path(ADMIN)).env("PYTHONUNBUFFERED", "1"))
}

fn start_program(cluster: &Cluster, program: &str) -> Started {
    start(cluster, &format!("exec python {}", cluster.write("program.py", program)))
}

#[test]
#[ignore = "needs the package: tests/run --full python"]
fn its_own_tests_pass() {
    let cluster = Cluster::new(1);
    let tests = in_project("python/tests");
    let pytest = format!("cp -r {tests} .; python -m pytest --quiet --basetemp=scratch tests");
    assert_has(start(&cluster, &pytest).finish().ok(), " passed");
}

#[test]
#[ignore = "needs the package: tests/run --full python"]
fn its_version_is_the_programs() {
    let program = "from importlib.metadata import version; print(version('ranq'))";
    let printed = start_program(&Cluster::new(0), program).finish().ok();
    assert_eq!(printed.trim(), env!("CARGO_PKG_VERSION"));
}

#[test]
#[ignore = "needs the package: tests/run --full python"]
fn the_documented_programs_run() {
    let cluster = Cluster::new(1);
    let train = "import os; print('epoch 1')\n\
        open(os.environ['RANQ_OUTPUT'] + '/model.txt', 'w').write(os.environ['SEED'])";
    cluster.write("train.py", train);
    let run = |program: &String| start_program(&cluster, program).finish().ok();
    let printed = Vec::from_iter(pages::blocks("docs/python.md", "python").iter().map(run));
    assert_eq!(printed, ["epoch 1\n1\n", "['n0']\n"]);

    // The package takes the place of the stubs that docs/api.md has people generate.
    let (token, example) = (cluster.admin_token(), in_project("examples/api/round_trip.py"));
    let settings = format!("no_proxy=127.0.0.0/8 SCHEDULER={} TOKEN={token}", token.addresses[0]);
    let round_trip = format!("cp scheduler/ca.pem .; {settings} python {example}");
    assert_has(start(&cluster, &round_trip).finish().ok(), "answer.txt b'42\\n'");
}

#[test]
#[ignore = "needs the package: tests/run --full python"]
fn calls_ride_out_a_restart_of_the_scheduler() {
    let mut cluster = Cluster::new(1);
    for (job, signal) in [(1, Signal::SIGKILL), (3, Signal::SIGTERM)] {
        let down = cluster.at(&format!("down-{job}"));
        let script = format!("printf 'one\\ntw'; until [ -e {down} ]; do sleep .02; done; echo o");
        cluster.submit("", &script);
        let program = format!(
            r#"
import os, time, ranq
from concurrent.futures import ThreadPoolExecutor

cluster, impatient = ranq.Cluster(), ranq.Cluster(patience=0)
assert cluster.job({job}).id == impatient.job({job}).id
with ThreadPoolExecutor() as pool:
    waiting = pool.submit(impatient.wait, {job})
    following = pool.submit(lambda: [print(it) for it in impatient.logs({job}, follow=True)])
    while not os.path.exists("{down}"):
        time.sleep(0.02)
    submitting = pool.submit(cluster.submit, dict(command="true", send=__file__))
    try:
        impatient.job({job})
    except ranq.Unavailable:
        print("away")
following.result()
print(waiting.result().state, cluster.wait(submitting.result(), check=True).id)
"#
        );
        let mut python = start_program(&cluster, &program);
        wait_until("a line", || python.stdout() == "one\n" || !python.is_running());
        cluster.stop_scheduler(signal);
        std::fs::write(down, "").unwrap();
        wait_until("a refusal", || python.stdout().contains("away") || !python.is_running());
        cluster.start_scheduler();
        assert_eq!(python.finish().ok(), format!("one\naway\ntwo\nsucceeded {}\n", job + 1));
    }
}

#[test]
#[ignore = "needs the package: tests/run --full python"]
fn a_profile_follows_the_scheduler_to_a_new_address_and_a_new_ca() {
    let mut cluster = Cluster::new(0);
    cluster.add_user("ada");
    let list = |cluster: &Cluster| {
        let program = "import ranq; print(list(ranq.Cluster(profile='ada').jobs()))";
        assert_eq!(start_program(cluster, program).finish().ok(), "[]\n");
    };
    let [_, new] = crate::membership::advertise_another(&mut cluster);
    assert_has(cluster.ranq(&["ca", "rotate"]).ok(), "a login of ada");
    list(&cluster);
    assert!(!cluster.ranq(&["ca", "status"]).ok().contains("a login of ada"));
    cluster.ranq(&["ca", "retire"]).ok();
    crate::membership::drop_the_old_address(&mut cluster, &new);
    list(&cluster);
    cluster.ranq_as("ada", &["jobs"]).ok();
}

#[test]
#[ignore = "needs the package: tests/run --full python"]
fn a_wait_takes_the_new_ca_from_its_profile_when_it_dials_again() {
    let mut cluster = Cluster::new(0);
    let job = cluster.submit("", "true");
    let program = format!(
        "import ranq; cluster = ranq.Cluster(); print(cluster.job({job}).id); print(cluster.wait({job}).state)"
    );
    let mut python = start_program(&cluster, &program);
    wait_until("its first call", || !python.stdout().is_empty() || !python.is_running());
    cluster.ranq(&["ca", "rotate"]).ok();
    cluster.ranq(&["ca", "retire"]).ok();
    cluster.stop_scheduler(Signal::SIGKILL);
    cluster.start_scheduler();
    cluster.ranq(&["cancel", &job]).ok();
    assert_eq!(python.finish().ok(), format!("{job}\ncancelled\n"));
}
