//! A node is shut out or changes pool, and the scheduler changes address.

use crate::{grpc::*, job_tokens, support::*};
use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use ranq_proto::{Token, v1};
use serde_json::{Value, json};
use tonic::Code;

fn node(cluster: &Cluster, name: &str) -> Value {
    cluster.ranq(&["node", "show", name, "--json"]).json()
}

#[test]
fn a_busy_node_is_shut_out_at_once_and_its_job_moves_on_for_free() {
    let mut cluster = Builder::default().scheduler(&["--lease=3s"]).start(2);
    let script = "echo $RANQ_NODE; [ $RANQ_ATTEMPT = 2 ] || exec sleep 600";
    let job = cluster.submit("", script);
    let kept = cluster.submit("--on-lost=keep --on-nodes=n0", script);
    cluster.wait_lines(&kept, 1);
    assert_eq!(cluster.wait_lines(&job, 1), "n0\n");
    // It must not depend on the agent's good will.
    cluster.agent(0).signal(SIGSTOP);
    block_on(async {
        let (thief, id) =
            (Caller::node(&cluster, "n0"), v1::AttemptId { job: 1, task: 0, number: 1 });
        let append =
            || thief.call("Agents/AppendLogs", message!(AppendLogsRequest { id: Some(id) }));
        append().await.unwrap();
        let connection = thief.watch_health().await.unwrap();
        let said = cluster.ranq(&["node", "revoke", "n0"]).exits(0).stderr;
        assert_has(&said, "delete `identity`");
        assert_has(&said, "`ranq token revoke`");
        assert_eq!(append().await.unwrap_err().code(), Code::Unauthenticated);
        failure(connection).await;
    });
    cluster.stop_scheduler(SIGKILL);
    cluster.start_scheduler();
    assert_eq!(cluster.wait_node(0, "lost")["reason"], "shut out: admin revoked its certificate");
    cluster.ranq(&["wait", &job]).ok();
    cluster.ranq(&["wait", &kept]).fails(125, "it may still be running there");
    let shown = cluster.show(&job);
    assert_eq!(
        shown["attempts"][0]["reason"],
        "node n0 was shut out: admin revoked its certificate"
    );
    assert_eq!(shown["nodes"], json!(["n1"]));

    cluster.agent(0).signal(SIGCONT);
    cluster.take_agent(0).finish().fails(125, "to join afresh, delete");
    std::fs::remove_dir_all(cluster.path("n0/identity")).unwrap();
    cluster.start_agent(0);
    cluster.wait_node(0, "ready");
}

#[test]
fn another_pools_token_says_how_to_move_the_node_and_the_move_loses_nothing() {
    let mut cluster = Builder::default().scheduler(&["--work-limit=1KiB"]).start(1);
    let (go, prepared) = (cluster.at("go"), cluster.at("prepared"));
    let pool = format!("{{name: b, prep: echo once >>{prepared}, labels: {{kind: b}}}}");
    cluster.ranq(&["pool", "apply", &cluster.write("b.yaml", pool)]).ok();
    let job = cluster
        .submit("", &format!("seq 999 >big; echo up; until [ -e {go} ]; do sleep .05; done"));
    cluster.wait_lines(&job, 1);
    let first_token = cluster.read("join-token");
    cluster.write("join-token", cluster.ranq(&["token", "create", "--pool", "b"]).ok());
    cluster.kill_agent(0);
    cluster.start_agent(0);
    let advice = "`ranq node move n0 --to b` moves it";
    let is_advised =
        |cluster: &Cluster| node(cluster, "n0")["warnings"].to_string().contains("node move");
    wait_until("the advice", || is_advised(&cluster));
    assert_has(cluster.agent(0).stderr(), advice);

    cluster.ranq(&["node", "move", "n0", "--to", "c"]).fails(2, "there is no pool");
    cluster.ranq(&["node", "move", "n0", "--to", "b"]).fails(0, "when it has finished 1 job");
    cluster.ranq(&["pool", "remove", "b"]).fails(2, "awaits node n0");
    cluster.stop_scheduler(SIGKILL);
    cluster.start_scheduler();
    assert_eq!(cluster.wait_node(0, "drained")["pool"], "default");
    assert!(!cluster.path("prepared").exists());
    cluster.write("go", "");
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.run("--pool b", &format!("cat {prepared}")).ok(), "once\n");
    assert_eq!(node(&cluster, "n0")["labels"]["kind"], "b");
    cluster.ranq(&["get", &job, "--to", "got"]).ok();
    assert_eq!(cluster.read("got/work/big").lines().count(), 999);
    assert!(!is_advised(&cluster));

    // The token that it had when it was moved is no cause for a warning, but a new one is.
    cluster.ranq(&["node", "move", "n0", "--to", "default"]).fails(0, "n0 is in pool default");
    cluster.run("", "true").ok();
    assert!(!is_advised(&cluster));
    cluster.ranq(&["node", "move", "n0", "--to", "b"]).ok();
    cluster.write("join-token", first_token);
    cluster.kill_agent(0);
    cluster.start_agent(0);
    wait_until("the advice", || is_advised(&cluster));
}

/// Has the scheduler advertise a second address, and returns both.
pub fn advertise_another(cluster: &mut Cluster) -> [String; 2] {
    let old = cluster.admin_token().addresses.remove(0);
    let (network, port) = (old.rsplit_once('.').unwrap().0, old.rsplit_once(':').unwrap().1);
    let new = format!("{network}.200:{port}");
    cluster.stop_scheduler(SIGTERM);
    cluster.scheduler_flags().push(format!("--advertise={old},{new}"));
    cluster.start_scheduler();
    [old, new]
}

pub fn drop_the_old_address(cluster: &mut Cluster, new: &str) {
    cluster.stop_scheduler(SIGTERM);
    cluster.scheduler_flags().pop();
    cluster.listen_on(new);
    cluster.start_scheduler();
}

#[test]
fn agents_clients_and_jobs_learn_an_address_that_was_advertised_for_a_time() {
    let mut cluster = Cluster::new(2);
    let token = cluster.add_user("ada");
    let (job, _) = job_tokens::token_of_new_job(&cluster);
    let [old, new] = advertise_another(&mut cluster);
    let tunnel = format!("addresses: ['{old}']  # by hand\n");
    cluster.write("tunnelled", format!("token: {token}\n{tunnel}"));
    cluster.ranq_as("ada", &["jobs"]).ok();
    cluster.ranq_as("tunnelled", &["jobs"]).ok();
    assert_has(cluster.read("tunnelled"), &tunnel);
    for name in ["n0", "n1"] {
        wait_until("the agent", || {
            cluster.read(&format!("{name}/identity/node.json")).contains(&new)
        });
    }

    // Its token file still has only the old address.
    cluster.kill_agent(1);
    drop_the_old_address(&mut cluster, &new);
    cluster.start_agent(1);
    (0..2).for_each(|index| drop(cluster.wait_node(index, "ready")));
    cluster.ranq_as("ada", &["run", "-N2", "--", "true"]).ok();
    let saved: Token = cluster.read("ada").split_whitespace().last().unwrap().parse().unwrap();
    assert_eq!(saved.addresses[0], new);
    cluster
        .ranq_as("tunnelled", &["jobs"])
        .fails(125, &format!("cannot reach the scheduler at {old}"));
    let of_job = job_tokens::token_of(&cluster, &job);
    block_on(async { Caller::with_token(&of_job).call("Cluster/GetCaller", vec![]).await })
        .unwrap();
}
