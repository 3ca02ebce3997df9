#[path = "../../examples/api/main.rs"]
mod example;

use crate::{grpc::block_on, support::*};
use nix::sys::signal::SIGKILL;
use ranq_client::{ErrorKind, JobState};

fn connect(token: impl ToString) -> ranq_client::Cluster {
    ranq_client::Cluster::from_token(&token.to_string()).unwrap()
}

/// The example needs a folder and a profile of its own, so this test starts itself again for it.
#[test]
fn the_example_runs_and_the_client_prints_nothing_of_its_own() {
    if std::env::var_os("RANQ_TEST_IS_EXAMPLE").is_some() {
        example::main().unwrap();
        // The command would say here that the job left no files.
        let client = ranq_client::Cluster::from_profile().unwrap();
        let job = client.wait(client.submit("command: 'true'", ".").unwrap()).unwrap();
        return client.fetch_outputs(job.id, "none").unwrap();
    }
    let cluster = Cluster::new(1);
    let mut again = cluster.command(std::env::current_exe().unwrap());
    again.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    again.env("RANQ_TEST_IS_EXAMPLE", "1").env("RANQ_CONFIG", cluster.path(ADMIN));
    let ran = Started::new(&mut again).finish().exits(0);
    assert_has(&ran.stdout, "hello from n0\n");
    assert_eq!(ran.stderr, "");
    assert_eq!(cluster.read("ranq-out/1/answer.txt"), "42\n");
}

#[test]
fn a_job_is_sent_read_cancelled_and_waited_for_across_a_restart() {
    let mut cluster = Cluster::new(1);
    let client = connect(cluster.admin_token());
    cluster.write("project/say.sh", "echo out $RANK; echo err >&2; exec sleep 600");
    let job_file = "{ranks: 2, send: say.sh, command: sh say.sh}";
    let id = client.submit(job_file, cluster.path("project")).unwrap();
    wait_until("rank 1's log", || {
        let log = client.log(id, 0, 1).unwrap();
        log.stdout == b"out 1\n" && log.stderr == b"err\n"
    });
    wait_until("it to run", || client.job(id).unwrap().state == JobState::Running);
    cluster.stop_scheduler(SIGKILL);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| client.wait(id).unwrap());
        cluster.start_scheduler();
        client.cancel(id).unwrap();
        let job = waiting.join().unwrap();
        assert_eq!((&*job.name, job.state, job.exit_code), ("sh", JobState::Cancelled, Some(130)));
    });
}

#[test]
fn errors_have_a_kind_even_inside_another_runtime() {
    let mut cluster = Cluster::new(0);
    let (admins_job, token) =
        (cluster.submit("", "true").parse().unwrap(), cluster.add_user("ada"));
    block_on(async {
        let ada = connect(&token);
        for (error, kind, words) in [
            (ranq_client::Cluster::from_token("x").err(), ErrorKind::Invalid, "not a ranq token"),
            (ada.submit("comand: x", ".").err(), ErrorKind::Invalid, "did you mean `command`?"),
            (ada.submit("{send: gone, command: x}", ".").err(), ErrorKind::Invalid, "cannot send"),
            (ada.job(99).err(), ErrorKind::NotFound, "99"),
            (ada.cancel(admins_job).err(), ErrorKind::Denied, "job 1"),
        ] {
            assert_eq!(error.as_ref().map(ranq_client::Error::kind), Some(kind), "{error:?}");
            assert_has(error.unwrap().to_string(), words);
        }
    });
    cluster.stop_scheduler(SIGKILL);
    assert_eq!(connect(token).job(1).unwrap_err().kind(), ErrorKind::Unavailable);
}
