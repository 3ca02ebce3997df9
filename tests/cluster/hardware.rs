use crate::support::*;
use serde_json::json;

fn nvml(sandbox: &Sandbox, init_error: u8) -> String {
    let library = sandbox.at(&format!("nvml-{init_error}.so"));
    let flags = [
        "-shared",
        "-fPIC",
        &format!("-DINIT={init_error}"),
        "-o",
        &library,
        &in_project("tests/parts/nvml.c"),
    ];
    Started::new(sandbox.command("cc").args(flags)).finish().ok();
    library
}

#[test]
fn gpus_are_listed_and_no_driver_means_a_cpu_node() {
    let sandbox = Sandbox::new();
    let inspect = |library: &str| {
        sandbox.ranq(&["agent", "inspect", "--json", "--nvml-library", library]).json()
    };
    let found = inspect(&nvml(&sandbox, 0));
    assert_eq!(
        found["gpus"][0],
        json!({"uuid": "GPU-1", "name": "Stand-in GPU", "memory_bytes": 80u64 << 30})
    );
    assert_eq!(found["gpus"][3]["memory_bytes"], json!(null));
    assert!(
        ["cpus", "sockets", "memory_bytes"].iter().all(|field| found[field].as_u64() > Some(0)),
        "{found}"
    );

    const DRIVER_NOT_LOADED: u8 = 9;
    const VERSION_MISMATCH: u8 = 18;
    for library in [sandbox.at("missing.so"), nvml(&sandbox, DRIVER_NOT_LOADED)] {
        let found = inspect(&library);
        assert_eq!((&found["gpus"], &found["problems"]), (&json!([]), &json!([])));
    }
    assert_has(
        inspect(&nvml(&sandbox, VERSION_MISMATCH))["problems"].to_string(),
        "version mismatch",
    );
}

#[test]
fn jobs_on_one_node_never_share_a_gpu() {
    let tools = Sandbox::new();
    let cluster = Builder::default().agents(&["--nvml-library", &nvml(&tools, 0)]).start(1);
    let script = "echo $CUDA_VISIBLE_DEVICES $PET_NPROC_PER_NODE; exec sleep 600";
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
fn local_nodes_split_the_machines_gpus() {
    let sandbox = Sandbox::new();
    std::fs::rename(nvml(&sandbox, 0), sandbox.path("libnvidia-ml.so.1")).unwrap();
    let mut run = sandbox.command(RANQ);
    run.env("LD_LIBRARY_PATH", sandbox.path("")).args([
        "run",
        "--local=2",
        "--gpus=2",
        "--command",
        "echo $CUDA_VISIBLE_DEVICES",
    ]);
    assert_eq!(
        sorted_lines(&Started::new(&mut run).finish().ok()),
        ["[0] GPU-1,GPU-3", "[1] GPU-2,GPU-4"]
    );
}

#[test]
#[ignore = "needs ../shared; tests/run runs it"]
fn captured_infiniband_trees_read_as_their_sources_say() {
    for (tree, ports, active_infiniband, top_rate) in [
        ("leptonai-gpud-h100", 9, 8, 400.0),
        ("prometheus-procfs", 4, 4, 100.0),
        ("prometheus-node_exporter", 3, 3, 40.0),
        ("soft-roce-down", 1, 0, 2.5),
    ] {
        let sysfs = in_project(&format!("../shared/fixtures/infiniband/{tree}/sys"));
        let found = Sandbox::new().ranq(&["agent", "inspect", "--json", "--sysfs", &sysfs]).json();
        let found = found["infiniband"].as_array().unwrap();
        let active = found
            .iter()
            .filter(|port| port["state"] == "active" && port["link_layer"] == "infiniband")
            .count();
        let rate = found.iter().filter_map(|port| port["rate_gbps"].as_f64()).fold(0.0, f64::max);
        assert_eq!((found.len(), active, rate), (ports, active_infiniband, top_rate), "{tree}");
    }
}
