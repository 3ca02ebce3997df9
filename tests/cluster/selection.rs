//! Node commands on several nodes at once.

use crate::support::*;

fn states(cluster: &Cluster) -> String {
    let nodes = cluster.ranq(&["nodes", "--json"]).json();
    nodes.as_array().unwrap().iter().map(|node| &node["state"].as_str().unwrap()[..1]).collect()
}

#[test]
fn node_commands_take_ranges_and_pools_and_a_slip_changes_nothing() {
    let cluster = Cluster::new(3);
    cluster.ranq(&["pool", "apply", &cluster.write("empty.yaml", "name: empty")]).ok();
    for (slip, error) in [
        (&["n0", "n7"][..], "the cluster has no node \"n7\""),
        (&["n[0-5]"], "has no nodes n[3-5]"),
        (&["n[0-"], "write it like n[1-4,7]"),
        (&["", "--pool=default"], "names no node"),
        (&["n0", "--pool=empty"], "pool empty has no node \"n0\""),
        (&["--pool=empty"], "pool empty has no nodes"),
        (&["--pool=defualt"], "did you mean `default`?"),
        (&[], "required"),
    ] {
        cluster.ranq(&[&["node", "drain"], slip].concat()).fails(2, error);
    }
    assert_eq!(states(&cluster), "rrr");
    cluster.ranq(&["node", "drain", "n[0,2]", "n0"]).ok();
    assert_eq!(states(&cluster), "drd");
    cluster.ranq(&["node", "resume", "--pool", "default"]).ok();
    assert_eq!(states(&cluster), "rrr");

    assert_eq!(cluster.ranq(&["node", "show", "n1", "--json"]).json()["name"], "n1");
    assert_eq!(cluster.ranq(&["node", "show", "n[1]", "--json"]).json()[0]["name"], "n1");
    cluster.add_user("ada");
    let refused = cluster.ranq_as("ada", &["node", "drain", "n[0-2]"]).exits(125).stderr;
    assert_eq!(refused.matches("only an admin").count(), 1, "{refused}");

    let job = cluster.submit("--on-nodes n0", "echo up; exec sleep 600");
    cluster.wait_lines(&job, 1);
    cluster.ranq(&["node", "remove", "n0,n1"]).fails(125, "n0 may still be running job 1");
    assert_eq!(states(&cluster), "rr");
}
