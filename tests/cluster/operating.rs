//! "Operating a cluster", run from its first command to its last.

use crate::support::*;

const NODES: [&str; 4] = ["gpu01", "gpu02", "gpu03", "gpu04"];

fn start_agent(cluster: &Cluster, name: &str) -> Started {
    let mut agent = cluster.agent_command(0, &cluster.at(name));
    agent.args(["--token-file", &cluster.at("join-token"), "--name", name, "--cpus", "1"]);
    agent.args(["--run-as", &nix::unistd::geteuid().to_string()]);
    Started::new(agent.args(cluster.harmless_reboot(name)))
}

#[test]
fn every_chore_works_as_the_page_gives_it() {
    let cluster = Builder { pool: Some("a100"), ..Builder::default() }.start(0);
    cluster.write("a100.yaml", "name: a100\n");
    cluster.add_user("ada");
    let _agents = NODES.map(|name| start_agent(&cluster, name));
    let ready = || cluster.ranq(&["nodes"]).ok().matches(" ready ").count();
    wait_until("the nodes", || ready() == NODES.len());

    let mut printed = String::new();
    for block in pages::blocks("docs/operating.md", "sh") {
        // These nodes share one machine with other tests, so their speeds say nothing.
        let block =
            block.replace("pool verify a100", "pool verify a100 --duration 200ms --tolerance 95");
        let mut bash = cluster.bash(&block);
        printed += &Started::new(bash.env("RANQ_CONFIG", cluster.path(ADMIN))).finish().ok();
    }

    for part in ["gpu[01-04]:", "new fan", "new switch", "admin drained node gpu03"] {
        assert_has(&printed, part);
    }
    assert_eq!(NODES.map(|name| cluster.reboots_of(name)), [1, 2, 1, 1]);
    // The page has shut out the fourth.
    wait_until("three nodes in service", || ready() == 3);
    assert_eq!(
        cluster.run("--pool a100 --nodes 3 --memory 64M", "echo up").ok().lines().count(),
        3
    );
}
