use crate::support::*;
use nix::sys::signal::SIGTERM;

#[test]
fn a_cloned_state_folder_joins_as_itself_and_leaves_the_original_alone() {
    let mut cluster = Cluster::new(1);
    let job = cluster.submit("", "echo $$; exec sleep 600");
    let pid = cluster.wait_lines(&job, 1);
    for copy in ["n1", "twin"] {
        Started::new(cluster.command("cp").args(["-a", "n0", copy])).finish().ok();
    }
    cluster.ranq(&["agent", "run", "--state=n1", "--name=n1"]).fails(125, "give --token-file");
    cluster.start_agent(1);
    cluster.wait_node(1, "ready");

    // A clone of the same name must not slip in while the original restarts.
    cluster.kill_agent(0);
    cluster.wait_node(0, "lost");
    let twin = Started::new(cluster.agent_command(0, "twin").arg("--name=n0"));
    wait_until("the refusal", || twin.stderr().contains("was its state folder copied?"));
    cluster.start_agent(0);
    cluster.wait_node(0, "ready");
    assert!(process_state(&pid).is_some());
    assert_eq!(cluster.show(&job)["attempts"].as_array().unwrap().len(), 1);
}

#[test]
fn a_node_returns_with_other_hardware_and_no_token() {
    let devices = [Devices::new(4)];
    let mut cluster = Builder::default().devices(&devices).start(1);
    cluster.take_agent(0).signal(SIGTERM);
    cluster.wait_node(0, "lost");
    cluster.ranq(&["token", "revoke", cluster.read("join-token").trim()]).ok();
    std::fs::remove_file(cluster.path("join-token")).unwrap();
    devices[0].set("first", 11);
    devices[0].set("count", 2);
    let _agent = Started::new(
        cluster
            .agent_command(0, "n0")
            .args(["--address=127.0.0.99", &format!("--run-as={}", nix::unistd::geteuid())])
            .args(devices[0].flags()),
    );
    let node = cluster.wait_node(0, "ready");
    assert_eq!(
        serde_json::json!([node["address"], node["gpus"][1]["uuid"], node["gpus"][2]]),
        serde_json::json!(["127.0.0.99", "GPU-12", null])
    );
}

#[test]
fn the_agent_keeps_its_join_token_from_other_accounts() {
    use std::os::unix::fs::PermissionsExt;
    let mut cluster = Cluster::new(1);
    cluster.kill_agent(0);
    let token = cluster.path("join-token");
    std::fs::set_permissions(&token, PermissionsExt::from_mode(0o644)).unwrap();
    cluster.start_agent(0);
    wait_until("a private token", || {
        token.metadata().unwrap().permissions().mode() & 0o777 == 0o640
    });
}

#[test]
fn generalize_removes_the_identity_but_no_jobs_files_unasked() {
    let mut cluster = Builder::default().scheduler(&["--work-limit=1K"]).start(1);
    cluster.run("", "seq 5000 >big").ok();
    cluster.write("n0/not-ours", "");
    let generalize =
        ["agent", "generalize", "--state=n0", "--token-file=join-token", "--discard-jobs"];
    cluster.ranq(&generalize).fails(125, "stop the agent first");
    cluster.kill_agent(0);
    cluster.ranq(&generalize[..4]).fails(125, "give --discard-jobs");
    assert!(cluster.path("n0/identity/key.pem").exists());
    cluster.ranq(&generalize).ok();
    assert_eq!(std::fs::read_dir(cluster.path("n0")).unwrap().count(), 1);
    assert!(!cluster.path("join-token").exists());
}

#[test]
fn doctor_names_each_finding_and_its_remedy() {
    let (mut cluster, devices) =
        (Cluster::new(0), Devices::new(1).with_fabric("2: INIT", "0x800b"));
    let doctor = |cluster: &Cluster| {
        cluster.ranq(
            &[
                &["agent", "doctor", "--state=/nonexistent/ranq", "--token-file=join-token"],
                &strs(&devices.flags())[..],
            ]
            .concat(),
        )
    };
    let report = doctor(&cluster).ok();
    for line in [
        "ok: 1 GPU, driver 550.1",
        "warning: port mlx5_1:1 has a link",
        "to mend: start a subnet manager",
        "ok: answers at",
    ] {
        assert_has(&report, line);
    }
    cluster.stop_scheduler(SIGTERM).ok();
    devices.set("init", 9);
    devices.set("sys/bus/pci/devices/0001:00:00.0/vendor", "0x10de");
    devices.set("sys/bus/pci/devices/0001:00:00.0/class", "0x030200");
    let report = doctor(&cluster).exits(1).stdout;
    for line in [
        "error: PCI shows 1 NVIDIA GPU, and the driver 0",
        "to mend: install and load",
        "error: cannot reach the scheduler",
    ] {
        assert_has(&report, line);
    }
}
