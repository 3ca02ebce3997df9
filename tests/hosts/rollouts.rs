//! A new driver goes through a pool that is never idle.

use crate::support::*;
use serde_json::{Value, json};

const VERSION_MISMATCH: u8 = 18;

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_driver_upgrade_rolls_through_a_busy_pool_and_a_bad_one_costs_one_node() {
    let devices = [(); 4].map(|()| Devices::new(2));
    let cluster = Builder::on_hosts().devices(&devices).start(4);
    for (node, devices) in devices.iter().enumerate() {
        cluster.on_host(node, &format!("ln -s {} /srv/driver", devices.path("").display()));
    }
    // Each task fails if the driver changes under it, and no retry hides that.
    let task = "before=$(cat /srv/drop/installs); sleep 1; test \"$before\" = \"$(cat /srv/drop/installs)\"";
    (0..4).for_each(|node| drop(cluster.on_host(node, "echo >/srv/drop/installs")));
    let job = cluster.submit("--gpus 1 --array 0-9999 --retries 0", task);
    let nodes = || cluster.ranq(&["nodes", "--json"]).json().as_array().unwrap().clone();
    wait_until("a full pool", || nodes().iter().all(|node| node["gpus_used"] == 2));
    let install = |version: u32, init: u8| {
        let prep = format!(
            "echo {version} | tee -a /srv/drop/installs >/srv/driver/version; echo {init} >/srv/driver/init"
        );
        let file = cluster.write("pool.yaml", format!("name: default\nprep: {prep}"));
        cluster.ranq(&["pool", "apply", &file, "--wait"])
    };
    let with = |field: &str, value: &str| nodes().iter().filter(|it| it[field] == value).count();

    install(570, 0).ok();
    assert_eq!(with("gpu_driver", "570.1"), 4, "{:?}", nodes());
    assert_has(install(580, VERSION_MISMATCH).exits(1).stdout, "version mismatch");
    assert_eq!((with("state", "unhealthy"), with("state", "ready")), (1, 3));
    let installs = (0..4).map(|node| cluster.on_host(node, "cat /srv/drop/installs"));
    assert_eq!(installs.filter(|it| it.contains("580")).count(), 1);
    install(570, 0).ok();
    wait_until("the node's return", || {
        with("state", "ready") == 4 && with("gpu_driver", "570.1") == 4
    });

    let tasks = cluster.ranq(&["tasks", &job, "--json"]).json();
    let tasks = tasks.as_array().unwrap();
    let is_sound = |task: &&Value| task["state"] != "failed" && task["attempt_count"] == json!(1);
    assert_eq!(tasks.iter().find(|task| !is_sound(task)), None);
    assert!(tasks.iter().filter(|task| task["state"] == "succeeded").count() > 8);
}
