//! Power commands that start and stop real agents.

use crate::support::{Builder, Cluster, RANQ, sorted_lines, wait_until};

fn switched_pool(power: &str) -> Cluster {
    let cluster = Builder::default().scheduler(&["--work-limit=1KiB"]).start(0);
    let (folder, account) = (cluster.at(""), nix::unistd::geteuid());
    cluster.add_program(
        "vm",
        &format!(
            "cd {folder}; [ ! -e refuse ] || {{ echo out of quota >&2; exit 3; }}
            echo $1 $2 >> orders
            case $1 in
            start | create)
                {RANQ} agent run --state {folder}/$2 --name $2 --token-file join-token --http off --run-as {account} --cpus 2 > $2.log 2>&1 &
                echo $! > $2.pid;;
            *) [ ! -e $2.pid ] || kill -9 $(cat $2.pid); rm -f $2.pid;;
            esac"
        ),
    );
    let pool = format!(
        "{{name: default, power: {{nodes: ['n[0-4]'], idle: 1s, start: [vm, start, '{{node}}'], stop: [vm, stop, '{{node}}'], {power}}}}}"
    );
    cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", pool)]).ok();
    cluster
}

fn wait_until_all_off(cluster: &Cluster) {
    wait_until("all to be off", || {
        let nodes = cluster.ranq(&["nodes", "--json"]).json();
        nodes.as_array().unwrap().iter().all(|node| node["state"] == "off")
    });
}

#[test]
fn a_pool_goes_from_none_to_three_for_a_gang_and_back() {
    let cluster = switched_pool("");
    wait_until_all_off(&cluster);
    cluster.run("-N 3", "echo $RANQ_NODE > $RANQ_OUTPUT/$RANK").ok();
    wait_until_all_off(&cluster);
    assert_eq!(
        sorted_lines(&cluster.read("orders")),
        ["start n0", "start n1", "start n2", "stop n0", "stop n1", "stop n2"]
    );
    wait_until("the agents to have gone", || cluster.is_quiet());
    assert_eq!(cluster.files("1"), ["0", "1", "2"]);
}

#[test]
fn a_failing_command_is_shown_and_tried_again() {
    let cluster = switched_pool("");
    cluster.write("refuse", "");
    cluster.ranq(&["pool", "resize", "default", "6"]).fails(2, "names only 5");
    cluster.ranq(&["pool", "resize", "default", "1"]).ok();
    wait_until("the failure", || {
        cluster.ranq(&["nodes"]).ok().contains("its start command exited with code 3: out of quota")
    });
    std::fs::remove_file(cluster.path("refuse")).unwrap();
    cluster.run("", "true").ok();
    cluster.ranq(&["pool", "resize", "default", "auto"]).ok();
    wait_until_all_off(&cluster);
}

#[test]
fn a_vm_with_files_to_fetch_is_stopped_and_not_deleted() {
    let cluster = switched_pool("create: [vm, create, '{node}'], delete: [vm, delete, '{node}']");
    cluster.run("", "head -c 9000 /dev/zero > model").ok();
    wait_until_all_off(&cluster);
    assert_eq!(cluster.read("orders"), "create n0\nstop n0\n");

    let get = || cluster.ranq(&["get", "1", "--to", "got"]);
    get().fails(125, "n0 is being switched on");
    wait_until("the file", || get().code == 0);
    assert_eq!(cluster.read("got/work/model").len(), 9000);
}
