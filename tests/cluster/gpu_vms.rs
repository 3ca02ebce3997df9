//! The machines that clouds rent out, with sysfs and NVML as their vendors' sources describe them.

use crate::support::*;
use serde_json::{Value, json};

const GPU: &str = "0x030200";
const NVSWITCH: &str = "0x068000";

fn wait_reason(cluster: &Cluster, state: &str, words: &str) {
    wait_until(words, || cluster.wait_node(0, state)["reason"].as_str().unwrap().contains(words));
}

/// Its one node has started, and need not be ready.
fn starting(devices: &[Devices; 1]) -> Cluster {
    let mut cluster = Builder::default().devices(devices).start(0);
    cluster.start_agent(0);
    cluster
}

fn agent(devices: &Devices, args: &[&str]) -> Ran {
    Sandbox::new().ranq(&[&["agent"], args, &strs(&devices.flags())].concat())
}

#[test]
fn efa_is_a_fabric_of_its_own_kind() {
    let efa = || Devices::new(0).with_efa();
    let devices = [efa(), Devices::new(0).with_fabric("4: ACTIVE", "0xffff"), efa()];
    let cluster = Builder::default().devices(&devices).start(3);
    let script = "echo $RANQ_NODE $I_MPI_OFI_PROVIDER $FI_PROVIDER $NCCL_IB_HCA $NCCL_IB_DISABLE $OMPI_MCA_pml";
    for flags in ["-N2", "-N2 --fabric ib", "-N2 --fabric efa"] {
        assert_eq!(sorted_lines(&cluster.run(flags, script).ok()), ["[0] n0 efa", "[1] n2 efa"]);
    }
    assert_has(cluster.run("-N3", "true").exits(0).stderr, "its nodes share no fabric");

    let port = &agent(&devices[0], &["inspect", "--json"]).json()["infiniband"][0];
    assert_eq!(
        json!([port["link_layer"], port["counters"]]),
        json!(["efa", {"port_xmit_data": 700}])
    );
    devices[0].set_port("rdmap16s27", "state", "1: DOWN");
    wait_reason(&cluster, "unhealthy", "port rdmap16s27:1 is down");
}

#[test]
fn ports_that_only_manage_switches_are_left_out_and_a_pool_can_list_its_own() {
    let devices = [Devices::new(0).with_fabric("4: ACTIVE", "0x800b")];
    for device in ["mlx5_2", "mlx5_3"] {
        devices[0].set_port(device, "state", "4: ACTIVE");
        devices[0].set_port(device, "link_layer", "InfiniBand");
        devices[0].set_port(device, "pkeys/0", "0x800b");
    }
    devices[0]
        .set("sys/class/infiniband/mlx5_3/device/vpd", "PN\u{7}VA:MLX:SMDL=SW_MNG:MODL=C7010Z");
    let cluster = Builder::default().devices(&devices).start(1);
    let given = || cluster.run("--fabric ib", "echo $NCCL_IB_HCA").ok();
    assert_eq!(given(), "=mlx5_1:1,mlx5_2:1\n");

    let apply = |ports: &str| {
        cluster.ranq(&[
            "pool",
            "apply",
            &cluster.write("pool.yaml", format!("name: default\nports: {ports}")),
        ])
    };
    apply("['mlx5_2:1']").ok();
    assert_eq!(given(), "=mlx5_2:1\n");
    apply("mlx5_0").ok();
    assert_eq!(given(), "=mlx5_0:1\n");
    apply("[mlx5_0, mlx5_9]").ok();
    wait_reason(&cluster, "unhealthy", "it has 1 active fabric port, and its pool expects 2");
    apply("mlx5_0,mlx5_2").fails(2, "write a list");
}

#[test]
fn a_node_waits_for_its_ports_and_its_switches() {
    let devices = [Devices::new(2).with_fabric("2: INIT", "0x800b")];
    devices[0].set("switches.1", 3);
    devices[0].set("switches.2", 2);
    let cluster = starting(&devices);
    let job = cluster.submit("--gpus 1", "echo $NCCL_IB_HCA $NCCL_IB_DISABLE");
    wait_reason(&cluster, "starting", "waiting for Fabric Manager");
    assert_has(agent(&devices[0], &["doctor"]).exits(1).stdout, "start nvidia-fabricmanager");
    devices[0].set("switches.2", 3);
    wait_reason(&cluster, "starting", "waiting for a subnet manager to set port mlx5_1:1 up");
    devices[0].set_port("mlx5_1", "state", "4: ACTIVE");
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.ranq(&["logs", &job]).ok(), "=mlx5_1:1\n");
    assert!(!cluster.scheduler().stderr().contains("n0 fails"));

    devices[0].set("switches.2", 4);
    wait_reason(&cluster, "unhealthy", "a GPU could not be joined to the NVSwitches");
}

#[test]
fn an_a100_goes_by_fabric_managers_unit() {
    let devices = [Devices::new(1)];
    devices[0].add_pci_device(9, NVSWITCH);
    let mut cluster = Builder::default().devices(&devices).start(0);
    let unit = cluster.write("unit", "activating\n");
    cluster.add_program("systemctl", &format!("[ $2 = nvidia-fabricmanager ] && cat {unit}"));
    cluster.start_agent(0);
    wait_reason(&cluster, "starting", "waiting for Fabric Manager");
    cluster.write("unit", "active\n");
    cluster.wait_node(0, "ready");
    cluster.write("unit", "failed\n");
    wait_reason(&cluster, "unhealthy", "Fabric Manager has not set the NVSwitches up");
}

#[test]
fn a_cold_driver_gets_longer_and_doctor_asks_for_persistence_mode() {
    let devices = Devices::new(2);
    devices.set("cold", 3);
    devices.set("persistent", 0);
    let report = agent(&devices, &["doctor", "--probe-timeout=2s"]).stdout;
    assert_has(report, "warning: persistence mode is off");
    let devices = [devices];
    let mut builder = Builder::default().agents(&["--probe-timeout=2s"]);
    builder.each_agent.insert(0, devices[0].flags());
    let cluster = builder.start(1);
    assert_eq!(cluster.wait_node(0, "ready")["gpus"][1]["uuid"], "GPU-2");
    assert!(!cluster.scheduler().stderr().contains("n0 fails"));
}

#[test]
fn an_old_driver_still_tells_its_memory() {
    let found = agent(&Devices::with_old_driver(1), &["inspect", "--json"]).json();
    let gpu = &found["gpus"][0];
    assert_eq!(
        json!([gpu["memory_bytes"], gpu["readings"]["memory_used_bytes"]]),
        json!([16u64 << 30, 1 << 30])
    );
}

#[test]
fn the_drivers_recovery_action_is_the_verdict_on_an_xid() {
    let devices = [Devices::new(1), Devices::new(1)];
    devices[0].set("recovery.1", 0);
    let cluster = Builder::default().devices(&devices).start(2);
    let job =
        cluster.submit("--gpus 1", "echo $RANQ_NODE; [ $RANQ_ATTEMPT != 1 ] || exec sleep 600");
    assert_eq!(cluster.wait_lines(&job, 1), "n0\n");
    devices[0].set("xids.1", "74\n145\n154");
    wait_until("the note", || cluster.show(&job)["warnings"].to_string().contains("Xid 154"));
    cluster.wait_node(0, "ready");

    devices[0].set("recovery.1", 4);
    wait_reason(&cluster, "unhealthy", "asks for a reset once its jobs have ended after Xid 145");
    assert_eq!(cluster.show(&job)["attempts"][0]["state"], "running");
    devices[0].set("recovery.1", 1);
    cluster
        .ranq(&["wait", &job])
        .fails(0, "node n0 broke: GPU-1: the driver asks for a reset after");
    devices[0].set("recovery.1", 0);
    cluster.wait_node(0, "ready");
}

#[test]
fn a_gpu_that_is_lost_just_after_the_first_join_is_missed() {
    let devices = [Devices::new(8)];
    let mut builder = Builder::default().agents(&["--check-interval=1h"]);
    builder.each_agent.insert(0, devices[0].flags());
    let mut cluster = builder.start(1);
    cluster.kill_agent(0);
    devices[0].set("count", 7);
    cluster.start_agent(0);
    wait_reason(&cluster, "unhealthy", "GPU-8 went missing");
}

#[test]
fn a_new_node_whose_driver_lacks_a_gpu_is_unhealthy_until_an_admin_accepts_that() {
    let devices = [Devices::new(1)];
    (1..=3).for_each(|number| devices[0].add_pci_device(number, GPU));
    devices[0].set("sys/bus/pci/devices/0003:00:00.0/uevent", "DRIVER=vfio-pci");
    let cluster = starting(&devices);
    let found = "PCI shows 2 NVIDIA GPUs, and the driver 1";
    wait_reason(&cluster, "unhealthy", found);
    assert_has(agent(&devices[0], &["doctor"]).exits(1).stdout, found);
    cluster.ranq(&["node", "reset", "n0"]).ok();
    cluster.wait_node(0, "ready");
}

#[test]
fn a_bundle_replays_as_its_machine_and_holds_only_what_is_read() {
    let (sandbox, devices) =
        (Sandbox::new(), Devices::new(2).with_efa().with_fabric("4: ACTIVE", "0x800b"));
    devices.add_pci_device(1, GPU);
    devices.set("sys/bus/pci/devices/0001:00:00.0/numa_node", 1);
    devices.set("sys/class/infiniband/mlx5_1/device/vpd", "SN planted SMDL=SW_MNG");
    devices.set("sys/class/infiniband/mlx5_1/node_guid", "planted");
    let seen: Value =
        agent(&devices, &["inspect", "--json", "--bundle", &sandbox.at("vm.json")]).json();
    assert_eq!(
        json!([seen["gpus"][0]["numa_node"], seen["infiniband"][1]["manages_switches"]]),
        json!([1, true])
    );
    assert!(!sandbox.read("vm.json").contains("planted"));
    let replay = |edit: &dyn Fn(&mut Value)| {
        let mut bundle = serde_json::from_str(&sandbox.read("vm.json")).unwrap();
        edit(&mut bundle);
        sandbox.ranq(&[
            "agent",
            "inspect",
            "--json",
            "--replay",
            &sandbox.write("edited", bundle.to_string()),
        ])
    };
    // The old conclusions play no part.
    let forget = |bundle: &mut Value| {
        ["gpus", "infiniband"].iter().for_each(|it| bundle["hardware"][it] = json!([]))
    };
    assert_eq!(replay(&forget).json(), seen);
    replay(&|bundle| bundle["sysfs"]["../escaped"] = json!("")).fails(125, "cannot read");
    replay(&|bundle| *bundle = json!([])).fails(125, "as a bundle");
}
