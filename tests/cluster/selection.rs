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
    let drain = cluster.ranq(&["node", "drain", "--pool", "default"]).exits(0);
    assert_has(drain.stderr, "skipped n[0,2], drained already (drained by admin)");
    let resume = || cluster.ranq(&["node", "resume", "--pool", "default"]);
    resume().fails(2, "'n[0,2]' (drained by admin), 'n1' (drained by admin: all of pool default)");
    assert_eq!(states(&cluster), "ddd");
    cluster.ranq(&["node", "resume", "n1"]).ok();
    resume().ok();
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

#[test]
fn the_list_of_nodes_filters_and_shows_versions() {
    let devices = [Devices::new(1).with_fabric("4: ACTIVE", "0x800b"), Devices::new(0)];
    devices[0].set("sys/class/infiniband/mlx5_1/fw_ver", "20.39.1002");
    let mut builder = Builder::default().devices(&devices);
    builder.each_agent.insert(2, vec!["--label=rack=b".into()]);
    let mut cluster = builder.start(3);
    cluster.ranq(&["node", "drain", "n[1-2]"]).ok();
    cluster.kill_agent(1);
    cluster.wait_node(1, "lost");
    let rows = |flags: &str| {
        let table = cluster.ranq(&Vec::from_iter(flags.split(' '))).ok();
        Vec::from_iter(
            table.lines().skip(1).map(|it| Vec::from_iter(it.split_whitespace()).join(" ")),
        )
    };
    for (flags, names) in [
        ("--state drained", "n1n2"),
        ("--state ready,lost --pool default", "n0n1"),
        ("--label rack=b", "n2"),
        ("n[0-1] --state drained", "n1"),
        ("--label rack=b --state off", ""),
    ] {
        let listed = rows(&format!("nodes {flags}"));
        assert_eq!(String::from_iter(listed.iter().map(|row| &row[..2])), names, "{flags}");
    }
    cluster.ranq(&["nodes", "--state", "drain"]).fails(2, "did you mean `drained`?");

    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let driver = cluster.wait_node(0, "ready")["gpu_driver"].as_str().unwrap().to_owned();
    let common = format!("{} {}", env!("CARGO_PKG_VERSION"), kernel.trim());
    let expected = [
        format!("n0 default ready {common} {driver} 20.39.1002"),
        format!("n2 default ready,drained {common} - -"),
    ];
    assert_eq!(rows("nodes n0 n2 --versions"), expected);
}
