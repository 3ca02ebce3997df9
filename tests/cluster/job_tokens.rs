//! What a Slurm script's job is given: a token of its own, and its submitter's variables.

use crate::{grpc::*, support::*};
use ranq_proto::v1;
use serde_json::json;
use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
};
use tonic::{Code, Status};

pub async fn submit(
    caller: &Caller,
    job: serde_json::Value,
    env: &[(&str, &str)],
) -> Result<v1::Job, Status> {
    let request = v1::SubmitJobRequest {
        job_file: job.to_string(),
        private_env: env.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
        ..Default::default()
    };
    Ok(caller.connection.jobs().submit_job(request).await?.into_inner())
}

/// Starts a job of the admin's, and asks its supervisor for its token as Slurm's commands do.
pub fn token_of_new_job(cluster: &Cluster) -> (String, String) {
    let script = "#!/bin/sh\nexec sleep 600";
    let job = json!({"command": "exec sleep 600", "launch": "leader", "slurm": {"script": script}});
    let id = block_on(async { submit(&Caller::admin(cluster), job, &[]).await }).unwrap().id;
    (id.to_string(), token_of(cluster, &id.to_string()))
}

pub fn token_of(cluster: &Cluster, id: &str) -> String {
    const TOKEN: u8 = 24;
    let socket = cluster.path(&format!("n0/jobs/{id}.0/run/launch.sock"));
    let mut stream = wait_for("the supervisor", || UnixStream::connect(&socket).ok());
    stream.write_all(&[TOKEN, 0, 0, 0, 0]).unwrap();
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).unwrap();
    assert_eq!(answer[0], TOKEN);
    String::from_utf8(answer.split_off(5)).unwrap()
}

#[test]
fn a_jobs_token_is_no_admins_and_ends_with_its_attempt() {
    let cluster = Cluster::new(1);
    cluster.add_user("ada");
    cluster.ranq_as("ada", &["submit", "--hold", "--", "true"]).ok();
    cluster.set_secret(ADMIN, "KEY", "hush").ok();
    let (job, token) = token_of_new_job(&cluster);
    cluster.ranq_as("job", &["login", &token]).ok();
    let ranq = |args: &[&str]| cluster.ranq_as("job", args);

    assert_eq!(ranq(&["run", "--", "echo", "nested"]).ok(), "nested\n");
    assert_eq!(ranq(&["jobs", "--json"]).json().as_array().unwrap().len(), 2);
    ranq(&["cancel", "1"]).fails(125, "belongs to another user");
    ranq(&["user", "token", "admin"]).fails(125, "a job's token is only for");
    ranq(&["submit", "--secret", "KEY", "--", "env"]).fails(125, "cannot pass on the secret KEY");
    ranq(&["submit", "--image", "/etc/x.sif", "--", "env"])
        .fails(125, "only an admin can name a path");
    ranq(&["submit", "--image=localhost/x", "--image-login=KEY", "--", "env"])
        .fails(125, "cannot pass on the secret KEY");
    ranq(&["update", &job, "--time-limit", "1h"]).ok();
    let other = cluster.submit("--hold --secret KEY", "true");
    ranq(&["update", &other, "--", "env"]).fails(125, "a job's token cannot change `command`");
    ranq(&["rerun", &other]).fails(125, "only admin's own login can rerun");
    let mut forged: ranq_proto::Token = token.parse().unwrap();
    forged.secret.replace_range(32.., &"0".repeat(64));
    cluster.ranq_as("forged", &["login", &forged.to_string()]).fails(125, "ends with its attempt");

    ranq(&["requeue", &job]).ok();
    wait_until("the next attempt", || cluster.show(&job)["attempt_count"] == 2);
    ranq(&["jobs"]).fails(125, "a job's token ends with its attempt");
}

#[test]
fn private_variables_reach_the_job_and_are_shown_and_stored_nowhere() {
    let cluster = Builder::on_sqlite().start(1);
    cluster.set_secret(ADMIN, "C", "secret").ok();
    let env = [("A", "private-value"), ("B", "loses"), ("C", "loses"), ("RANK", "9")];
    let command = r#"[ "$A" = private-"value" ] && echo $B $C $RANK"#;
    let job = json!({"command": command, "env": {"B": "env"}, "secrets": "C"});
    block_on(async {
        let admin = Caller::admin(&cluster);
        submit(&admin, job.clone(), &env).await.unwrap();
        let refusal = submit(&admin, job, &[("A=B", "")]).await.unwrap_err();
        assert_eq!(refusal.code(), Code::InvalidArgument);
    });
    assert_eq!(cluster.ranq(&["logs", "-f", "1"]).ok(), "env secret 0\n");
    cluster.ranq(&["rerun", "1"]).ok();
    assert_eq!(cluster.ranq(&["logs", "-f", "2"]).ok(), "env secret 0\n");
    assert!(!cluster.show("1").to_string().contains("private-value"));
    let stored = cluster.bash("grep -rl private-value scheduler").output().unwrap();
    assert_eq!((stored.status.code(), stored.stdout), (Some(1), Vec::new()));
}
