//! Nodes that fail jobs, and jobs that break nodes.

use crate::support::*;

fn unhealthy(cluster: &Cluster) -> Vec<String> {
    let nodes = cluster.ranq(&["nodes", "--json"]).json();
    let nodes = nodes.as_array().unwrap().iter().filter(|node| node["state"] != "ready");
    nodes.map(|node| node["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn fixing_a_job_and_retrying_it_takes_no_node_out() {
    let cluster = Cluster::new(6);
    for round in 0..5 {
        let input = format!("input-{round}");
        let job = cluster.submit("--array 0-2", &format!("cat {}", cluster.at(&input)));
        cluster.ranq(&["wait", &job]).exits(1);
        cluster.write(&input, "");
        cluster.ranq(&["retry", &job]).ok();
        cluster.ranq(&["wait", &job]).ok();
    }
    assert_eq!(unhealthy(&cluster), [""; 0]);
}

#[test]
fn a_node_that_fails_what_its_peer_passes_is_set_aside() {
    let cluster = Cluster::new(2);
    cluster.run("--array 0-7 --cpus 2 --retries 1", "[ $RANQ_NODE = n1 ]").ok();
    assert_eq!(unhealthy(&cluster), ["n0"]);
    cluster.ranq(&["node", "resume", "n0"]).ok();
    cluster.wait_node(0, "ready");
}

#[test]
fn a_job_that_raises_an_xid_wherever_it_goes_is_stopped_after_the_second_node() {
    let devices = [(); 3].map(|()| Devices::new(1));
    let cluster = Builder::default().devices(&devices).start(3);
    let job = cluster.submit("--gpus 1", "echo $RANQ_NODE; exec sleep 600");
    for (index, gpus) in devices.iter().enumerate().take(2) {
        wait_until("the job", || cluster.ranq(&["logs", &job]).stdout == format!("n{index}\n"));
        gpus.set("xids.1", "119");
    }
    let ended = cluster.ranq(&["wait", &job]).exits(125).stderr;
    assert_has(&ended, "it seems to break its nodes: n0 and then n1 failed the check gpu_xid");
    assert_has(&ended, "Xid 119");
    assert_eq!(unhealthy(&cluster), ["n0", "n1"]);
}
