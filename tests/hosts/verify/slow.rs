//! Every built-in test at its usual tolerance, and the real `ib_write_bw`.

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
