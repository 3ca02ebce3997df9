//! A drain stands beside a node's state, wherever that shows.

use crate::{
    dashboard::Visitor,
    monitoring::{get, monitored_with},
    support::*,
    webhook::Mock,
};
use serde_json::json;

#[test]
fn a_drained_nodes_faults_show_beside_the_drain_and_page_nobody() {
    let (mock, devices) = (Mock::start(None), [(); 4].map(|()| Devices::new(1)));
    let (mut cluster, scheduler, agents) = monitored_with(&devices, &["--webhook", &mock.url], &[]);
    let prep = format!("test ! -e {}/broken-$RANQ_NODE", cluster.at(""));
    let pool = json!({"name": "default", "prep": prep, "prep_retries": 0});
    cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", pool.to_string()), "--wait"]).ok();
    assert_has(get(&agents[0], "/metrics").1, "ranq_agent_drained 0\n");
    for (index, node) in ["n0", "n1", "n2", "n3"].into_iter().enumerate() {
        cluster.wait_node(index, "ready");
        cluster.ranq(&["node", "drain", node, "--reason", "new rack"]).ok();
    }
    cluster.write("broken-n0", "");
    cluster.ranq(&["node", "reprep", "n0"]).ok();
    devices[1].set("xids.1", 79);
    cluster.kill_agent(2);

    let (drain, page) = ("drained by admin: new rack", Visitor::new(&cluster, ADMIN));
    for (index, state, words, why, in_slurm) in [
        (0, "unhealthy", "unhealthy,drained", "prep", "drain"),
        (1, "unhealthy", "unhealthy,drained", "Xid 79", "drain"),
        (2, "lost", "lost,drained", "connection", "drain*"),
        (3, "drained", "ready,drained", drain, "drain"),
    ] {
        let (name, node) = (format!("n{index}"), cluster.wait_node(index, state));
        assert_eq!((&node["drained"], &node["drain_reason"]), (&json!(true), &json!(drain)));
        let table = cluster.ranq(&["nodes"]).ok();
        let row = table.lines().find(|line| line.starts_with(&name)).unwrap().to_owned();
        let shown = cluster.ranq(&["node", "show", &name]).ok();
        for text in [row, shown] {
            [words, why, drain].into_iter().for_each(|part| assert_has(&text, part));
        }
        let events = cluster.ranq(&["events", "--node", &name]).ok();
        assert_eq!(events.matches(&format!("{name} is empty, and {drain}")).count(), 1, "{events}");
        assert!(state == "drained" || events.contains(&format!("{name} is {words}: ")), "{events}");
        let sinfo = cluster.ranq(&["slurm", "sinfo", "-h", "-n", &name, "-o", "%t|%E"]).ok();
        assert!(sinfo.starts_with(&format!("{in_slurm}|")), "{sinfo}");
        let tile = page.get(&format!("api/node?name={name}")).json()["tile"].take();
        assert_eq!((&tile["state"], &tile["drained"]), (&json!(state), &json!(true)));
        for text in [&sinfo, tile["reason"].as_str().unwrap()] {
            [why, drain].into_iter().for_each(|part| assert_has(text, part));
        }
        let (metrics, labels) =
            (get(&scheduler, "/metrics").1, format!("node=\"{name}\",pool=\"default\""));
        assert_has(&metrics, &format!("ranq_node_drained{{{labels}}} 1\n"));
        assert_has(&metrics, &format!("ranq_node_state{{{labels},state=\"{state}\"}} 1\n"));
    }
    wait_until("the agent to hear of its drain", || {
        let metrics = get(&agents[1], "/metrics").1;
        metrics.contains("ranq_agent_drained 1\n") && metrics.contains("{check=\"gpu_xid\"} 1\n")
    });
    let why = cluster.ranq(&["why", &cluster.submit("", "true")]).ok();
    assert_has(why, "1 drained, 1 lost and drained, 2 unhealthy and drained");

    // Posts come in order, so the first shows that there was none for the planned work.
    cluster.ranq(&["node", "resume", "n1"]).ok();
    let post = mock.answer(200);
    assert_eq!((&post["kind"], &post["node"]), (&json!("node_unhealthy"), &json!("n1")));
    assert!(!post.to_string().contains("drained"), "{post}");
}
