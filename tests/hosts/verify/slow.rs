//! Every built-in test at its usual tolerance, and the tests that use outside tools.

use super::*;

fn ten_runs(cluster: &Cluster, expected: &str) {
    for run in 1..=10 {
        let (started, report) = (std::time::Instant::now(), verify(cluster, ""));
        let rates = report.nodes().map(|node| node["rates"]["tcp"]["value"].as_f64());
        println!(
            "run {run} took {:.1?}; Gb/s: {:.2?}",
            started.elapsed(),
            Vec::from_iter(rates.flatten())
        );
        report.assert_results(expected);
        for node in report.nodes() {
            assert_eq!(node["rates"].as_object().unwrap().len(), 5, "{node}");
            let failures = node["failures"].as_array().unwrap();
            assert!(failures.iter().all(|it| it.as_str().unwrap().starts_with("tcp: ")), "{node}");
        }
    }
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn none_of_eight_like_hosts_is_named() {
    ten_runs(&Builder::on_hosts().start(8), "pppppppp");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn of_eight_hosts_only_the_throttled_one_is_named() {
    let cluster = Builder::on_hosts().start(8);
    throttle(&cluster, 5, "200mbit");
    ten_runs(&cluster, "pppppfpp");
}

/// The ports are made up, so the tool gets only as far as looking for its device.
#[test]
#[ignore = "needs root and perftest; tests/run runs it"]
fn perftest_takes_our_flags_and_its_failure_everywhere_drains_nobody() {
    let devices = [(); 2].map(|()| Devices::new(0).with_fabric("4: ACTIVE", "0x8003"));
    let cluster = Builder::on_hosts().devices(&devices).start(2);
    cluster.on_hub("chmod 755 .");
    let usr = part("perftest/usr");
    let libraries = format!("LD_LIBRARY_PATH={usr}/lib/$(uname -m)-linux-gnu");
    cluster.add_program("ib_write_bw", &format!("{libraries} exec {usr}/bin/ib_write_bw \"$@\""));
    let report = verify(&cluster, &format!("--drain {}", only(&["rdma"])));
    report.assert_results("ii");
    report.assert_says("n0", "inconclusive", "Unable to find the Infiniband/RoCE device");
    assert!(report.nodes().all(|node| node["drained"] == false));
}

/// The tools are scripts that print the samples, with a fault on one node each.
#[test]
#[ignore = "needs root; tests/run runs it"]
fn gpus_fabric_and_firmware_are_compared_through_the_images_tools() {
    let devices = [(); 5].map(|()| Devices::new(2).with_fabric("4: ACTIVE", "0x8003"));
    let cluster = Builder::on_hosts().devices(&devices).start(5);
    cluster.on_hub("chmod 755 .");
    let sample = |name| format!("<{}", in_project(&format!("tests/parts/verify/{name}")));
    let (old, new) = (sample("dcgmi-3.json"), sample("dcgmi-4.json"));
    cluster.add_program(
        "dcgmi",
        &format!("[ $RANQ_NODE != n0 ] || {{ cat {old}; exit 226; }}; cat {new}"),
    );
    let nccl = sample("all_reduce_perf.txt");
    cluster.add_program(
        "all_reduce_perf",
        &format!("[ $RANQ_NODE = n1 ] && rate=90 || rate=180; sed s/181.437/$rate/ {nccl}"),
    );
    let perftest = sample("ib_write_bw.txt");
    cluster.add_program(
        "ib_write_bw",
        &format!(
            r#"case "$*" in "-d mlx5_1 -i 1 "*"--pkey_index 1"*) ;; *) exit 3 ;; esac
            case $RANQ_HOSTS in *n2*) rate=95 ;; *) rate=390 ;; esac; sed s/388.61/$rate/ {perftest}"#
        ),
    );
    for host in 0..5 {
        let version = if host == 3 { "20.31.1014" } else { "20.39.2048" };
        let own_classes = "mkdir /srv/net; mount --bind /sys/class/net /srv/net; mount -t tmpfs tmpfs /sys/class
            mkdir -p /sys/class/net /sys/class/infiniband/mlx5_1; mount --move /srv/net /sys/class/net";
        cluster.on_host(
            host,
            &format!("{own_classes}; echo {version} >/sys/class/infiniband/mlx5_1/fw_ver"),
        );
    }

    let report = verify(&cluster, &only(&["dcgm", "nccl", "rdma"]));
    report.assert_results("ffffp");
    for (node, failure) in [
        ("n0", "GPU Memory failed on GPU 1"),
        ("n1", "nccl: 90.0 GB/s, and its peers reach 180 GB/s"),
        ("n2", "rdma port 1: 95.0 Gb/s, and its peers reach 390 Gb/s"),
        ("n3", "RDMA firmware: 20.31.1014, and its peers have 20.39.2048"),
    ] {
        report.assert_says(node, "failures", failure);
        assert_eq!(report.node(node)["failures"].as_array().unwrap().len(), 1);
    }
    report.assert_says("n4", "untested", r#""dcgm pcie":"dcgmi skipped it""#);
    report.assert_says("n4", "untested", r#""nccl-pair":"all_reduce_perf was built without MPI""#);
}
