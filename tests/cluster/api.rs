//! The commands of docs/api.md, with real grpcurl and grpcio.

use crate::support::*;

/// Adds the user Ada, and returns a way to run shell text as her.
fn with_ada(cluster: &Cluster) -> impl Fn(&str) -> Ran {
    let token = cluster.add_user("ada");
    cluster.write("ca.pem", cluster.read("scheduler/ca.pem"));
    move |script| {
        let tools = format!("PATH={}:{}:$PATH", part("grpcurl/bin"), part("api/bin"));
        let mut bash = cluster.bash(&format!("{tools}\n{script}"));
        bash.env("SCHEDULER", &cluster.admin_token().addresses[0]).env("TOKEN", &token);
        // A proxy would be asked for the scheduler too.
        bash.env("SOURCE", in_project(".")).env("no_proxy", "127.0.0.0/8").env_remove("NO_PROXY");
        Started::new(&mut bash).finish()
    }
}

fn documented() -> [String; 3] {
    pages::blocks("docs/api.md", "sh").try_into().expect("run each block in a test")
}

#[test]
#[ignore = "needs grpcurl: tests/run --full api"]
fn grpcurl_takes_a_job_round_by_reflection() {
    let ([connect, round_trip, _], cluster) = (documented(), Cluster::new(1));
    let printed = with_ada(&cluster)(&format!("{connect}{round_trip}")).ok();
    assert_has(&printed, "// Returns once the job is on disk.\n  rpc SubmitJob");
    assert_has(&printed, "\"name\": \"ada\"");
    assert!(printed.ends_with("JOB_STATE_SUCCEEDED\nhello\n42\n"), "{printed}");
}

#[test]
#[ignore = "needs grpcurl: tests/run --full api"]
fn refusals_have_their_documented_codes() {
    let ([connect, ..], cluster) = (documented(), Cluster::new(0));
    let as_ada = with_ada(&cluster);
    assert_eq!(cluster.submit("", "true"), "1");
    assert_eq!(cluster.ranq_as("ada", &["submit", "--", "true"]).ok(), "2\n");
    for (call, code) in [
        ("TOKEN=ranq-login-cut api Jobs/ListJobs {}", "Unauthenticated"),
        ("api Cluster/ListUsers {}", "PermissionDenied"),
        (r#"api Jobs/GetJob '{"job": 1}'"#, "PermissionDenied"),
        (r#"api Jobs/GetJob '{"job": 3}'"#, "NotFound"),
        (r#"api Jobs/RemoveJob '{"job": 2}'"#, "FailedPrecondition"),
        (
            r#"api Jobs/SubmitJob '{"job_file": "comand: x"}'"#,
            "InvalidArgument\n  Message: job_file:1:1: unknown field",
        ),
    ] {
        assert_has(as_ada(&format!("{connect}{call}")).stderr, &format!("Code: {code}"));
    }
}

#[test]
#[ignore = "needs grpcio: tests/run --full api"]
fn python_takes_a_job_round() {
    let ([.., python], cluster) = (documented(), Cluster::new(1));
    assert_eq!(with_ada(&cluster)(&python).ok(), "hello from n0\nanswer.txt b'42\\n'\n");
}
