use crate::support::*;
use serde_json::{Value, json};

fn inspect(devices: &Devices) -> Value {
    Sandbox::new()
        .ranq(&[&["agent", "inspect", "--json"], &strs(&devices.flags())[..]].concat())
        .json()
}

#[test]
fn gpus_are_described_and_what_cannot_be_read_is_unknown() {
    let devices = Devices::new(4);
    devices.set("mig.4", 1);
    for (file, value) in [("vendor", "0x10de"), ("class", "0x030200"), ("numa_node", "1")] {
        devices.set(&format!("sys/bus/pci/devices/0001:00:00.0/{file}"), value);
    }
    let found = inspect(&devices);
    let (first, mig) = (&found["gpus"][0], &found["gpus"][3]);
    let about = ["uuid", "name", "minor", "pci_address", "numa_node", "memory_bytes"]
        .map(|field| &first[field]);
    assert_eq!(
        json!(about),
        json!(["GPU-1", "Stand-in A100-80GB", 2, "0001:00:00.0", 1, 80u64 << 30])
    );
    let readings = ["utilization_ratio", "power_watts", "ecc_corrected", "row_remap_pending"];
    assert_eq!(
        json!(readings.map(|field| &first["readings"][field])),
        json!([0.5, 250.5, 7, false])
    );
    assert_eq!(first["readings"]["throttling"]["power_cap"], true);
    assert_eq!(
        json!([
            mig["memory_bytes"],
            mig["readings"]["utilization_ratio"],
            mig["readings"]["temperature_celsius"]
        ]),
        json!([null, null, 60])
    );
    assert_eq!(mig["mig_instances"][1]["uuid"], "MIG-402");
    assert!(
        ["cpus", "sockets", "memory_bytes"].iter().all(|field| found[field].as_u64() > Some(0)),
        "{found}"
    );
}

#[test]
fn no_driver_means_a_cpu_node_and_a_mismatched_one_a_problem() {
    const DRIVER_NOT_LOADED: u8 = 9;
    const VERSION_MISMATCH: u8 = 18;
    let devices = Devices::new(4);
    devices.set("init", VERSION_MISMATCH);
    assert_has(inspect(&devices)["problems"].to_string(), "version mismatch");
    devices.set("init", DRIVER_NOT_LOADED);
    let unloaded = inspect(&devices);
    std::fs::remove_file(devices.nvml_path()).unwrap();
    for found in [unloaded, inspect(&devices)] {
        assert_eq!(json!([found["gpus"], found["problems"]]), json!([[], []]));
    }
}

#[test]
fn jobs_on_one_node_never_share_a_gpu() {
    let devices = [Devices::new(4)];
    let cluster = Builder::default().devices(&devices).start(1);
    let script = "echo $RANQ_GPUS $PET_NPROC_PER_NODE; exec sleep 600";
    let [first, second, third] =
        ["--gpus 2", "--gpus 2", "--gpus 1"].map(|flags| cluster.submit(flags, script));
    assert_eq!(
        [cluster.wait_lines(&first, 1), cluster.wait_lines(&second, 1)],
        ["GPU-1,GPU-2 2\n", "GPU-3,GPU-4 2\n"]
    );
    assert_eq!(cluster.show(&third)["state"], "queued");
    cluster.ranq(&["cancel", &second]).ok();
    assert_eq!(cluster.wait_lines(&third, 1), "GPU-3 1\n");
}

#[test]
fn jobs_choose_gpus_by_model_and_memory_and_never_get_a_mig_parent() {
    let devices = [Devices::new(4)];
    devices[0].set("mig.1", 1);
    let cluster = Builder::default().devices(&devices).start(1);
    for (flags, gpus) in [
        ("--gpus 1", "MIG-100\n"),
        ("--gpus 3", "GPU-2,GPU-3,GPU-4\n"),
        ("--gpus 1 --gpu-model a10", "GPU-3\n"),
        ("--gpus 2 --gpu-memory 40G", "GPU-2,GPU-4\n"),
    ] {
        // With MIG on any GPU, CUDA's numbers are not to be trusted.
        assert_eq!(cluster.run(flags, "echo $CUDA_VISIBLE_DEVICES").ok(), gpus, "{flags}");
    }
    let reason =
        cluster.show(&cluster.submit("--gpus 1 --gpu-model H100", "true"))["reason"].to_string();
    assert_has(
        reason,
        "needs 1 node with 1 H100 GPU, but pool default has 0 such; its GPUs are: Stand-in A10 of 24GiB",
    );
}

#[test]
fn local_nodes_split_the_machines_gpus() {
    let (sandbox, devices) = (Sandbox::new(), Devices::new(4));
    let mut run = sandbox.command(RANQ);
    run.env("LD_LIBRARY_PATH", devices.path(""));
    run.args(["run", "--local=2", "--gpus=2", "--command", "echo $RANQ_GPUS"]);
    assert_eq!(
        sorted_lines(&Started::new(&mut run).finish().ok()),
        ["[0] GPU-1,GPU-3", "[1] GPU-2,GPU-4"]
    );
}

#[test]
fn a_gang_gets_active_ports_of_one_partition_or_no_fabric_at_all() {
    let ports = [
        ("1: DOWN", "0x800b"),
        ("4: ACTIVE", "0x800b"),
        ("4: ACTIVE", "0x800c"),
        ("4: ACTIVE", "0x800b"),
    ];
    let devices = ports.map(|(state, key)| Devices::new(0).with_fabric(state, key));
    let cluster = Builder::default().devices(&devices).start(4);
    let script = "echo $RANQ_NODE $NCCL_IB_HCA $NCCL_IB_PKEY $UCX_NET_DEVICES $UCX_IB_PKEY $I_MPI_OFI_PROVIDER $NCCL_IB_DISABLE";
    for flags in ["-N 2 --fabric ib", "-N 2"] {
        let expected =
            ["[0] n1 =mlx5_1:1 1 mlx5_1:1 0x000b mlx", "[1] n3 =mlx5_1:1 1 mlx5_1:1 0x000b mlx"];
        assert_eq!(sorted_lines(&cluster.run(flags, script).ok()), expected);
    }
    assert_eq!(cluster.run("--fabric ib -e NCCL_IB_HCA=mine", "echo $NCCL_IB_HCA").ok(), "mine\n");
    for (flags, is_warned) in [("-N 3", true), ("-N 3 --fabric tcp", false)] {
        let ran = cluster.run(flags, script).exits(0);
        assert_eq!(
            sorted_lines(&ran.stdout),
            ["[0] n0 lo tcp 1", "[1] n1 lo tcp 1", "[2] n2 lo tcp 1"]
        );
        assert_eq!(ran.stderr.contains("its nodes share no fabric"), is_warned);
    }
    let job = cluster.submit("-N 3 --fabric ib", "true");
    let reason = "needs 3 nodes with active fabric ports in one partition, but pool default has at most 2 in any one";
    assert_eq!(cluster.show(&job)["reason"], reason);
    devices[0].set_port("mlx5_1", "state", "4: ACTIVE");
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.show(&job)["attempts"][0]["nodes"], json!(["n0", "n1", "n3"]));
}

#[test]
fn ranks_get_the_highest_memlock_and_a_low_one_is_warned_of() {
    let devices = [Devices::new(0).with_fabric("4: ACTIVE", "0x800b")];
    let cluster = Cluster::new(0);
    let mut agent = cluster.command("sh");
    agent.args([
        "-c",
        r#"ulimit -Sl 16 && ulimit -Hl 64 && exec "$@""#,
        "sh",
        RANQ,
        "agent",
        "run",
        "--state=n0",
        "--name=n0",
    ]);
    agent
        .args([
            "--token-file=join-token",
            "--http=off",
            "--run-as",
            &nix::unistd::geteuid().to_string(),
        ])
        .args(devices[0].flags());
    let _agent = Started::new(&mut agent);
    assert_has(
        cluster.wait_node(0, "ready")["warnings"].to_string(),
        "(memlock) is limited to 64.0 KiB",
    );
    assert_eq!(cluster.run("", "ulimit -l").ok(), "64\n");
    wait_until("the node to tidy up", || !cluster.path("n0/records/1.0.1").exists());
}

#[test]
#[ignore = "needs ../shared; tests/run runs it"]
fn captured_infiniband_trees_read_as_their_sources_say_and_damage_costs_one_value() {
    for (tree, ports, active_fabric, top_rate) in [
        ("leptonai-gpud-h100", 9, 8, 400.0),
        ("prometheus-procfs", 4, 4, 100.0),
        ("prometheus-node_exporter", 3, 3, 40.0),
        ("soft-roce-up", 1, 0, 2.5),
        ("soft-roce-down", 1, 0, 2.5),
    ] {
        let (sandbox, source) =
            (Sandbox::new(), in_project(&format!("../shared/fixtures/infiniband/{tree}/sys")));
        Started::new(sandbox.command("cp").args(["-r", "--no-preserve=mode", &source, "sys"]))
            .finish()
            .ok();
        let read = || {
            sandbox.ranq(&["agent", "inspect", "--json", "--sysfs=sys"]).json()["infiniband"]
                .as_array()
                .unwrap()
                .clone()
        };
        let mut found = read();
        let active = found
            .iter()
            .filter(|port| port["state"] == "active" && port["is_fabric"] == true)
            .count();
        let rate = found.iter().filter_map(|port| port["rate_gbps"].as_f64()).fold(0.0, f64::max);
        assert_eq!((found.len(), active, rate), (ports, active_fabric, top_rate), "{tree}");
        assert_eq!(found[0]["state"], if tree == "soft-roce-down" { "down" } else { "active" });
        assert_eq!(found[0]["counters"] == json!({}), found[0]["device"] == "i40iw0", "{tree}");

        let port = format!("sys/class/infiniband/{}/ports/1", found[0]["device"].as_str().unwrap());
        for (file, field, unknown) in
            [("rate", "rate_gbps", json!(null)), ("state", "state", json!("unknown"))]
        {
            sandbox.write(&format!("{port}/{file}"), b"\xff\0");
            found[0][field] = unknown;
            assert_eq!(read(), found, "{tree}");
        }
    }
}
