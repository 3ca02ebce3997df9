//! `top`, and what `show` tells of phases and use.

use crate::{grpc::*, support::*};
use nix::sys::signal::{SIGKILL, SIGTERM};
use ranq_proto::v1;
use serde_json::{Value, json};

const BALLAST: u64 = 40 << 20;

/// Holds `BALLAST` bytes, and keeps a CPU busy in short-lived children, until `file` exists.
fn work_until(file: &str) -> String {
    format!(
        "head -c {BALLAST} /dev/zero | {{ dd bs={BALLAST} iflag=fullblock status=none | \
         until [ -e {file} ]; do head -c 9000000 /dev/zero | cksum >/dev/null; done; }}"
    )
}

fn top(cluster: &Cluster, job: &str) -> Value {
    cluster.ranq(&["top", job, "--json"]).json()
}

fn wait_for_work(cluster: &Cluster, job: &str, nodes: usize) -> Value {
    let is_busy = |node: &&Value| {
        node["readings"]["cpus"].as_f64() > Some(0.05)
            && node["readings"]["memory_bytes"].as_u64() > Some(BALLAST)
    };
    wait_for("each node to show the job's work", || {
        let now = top(cluster, job);
        (now["nodes"].as_array()?.iter().filter(is_busy).count() == nodes).then_some(now)
    })
}

fn phases(job: &Value) -> Vec<&str> {
    let phases = job["attempts"][0]["phases"].as_array().into_iter().flatten();
    phases.map(|phase| phase["phase"].as_str().unwrap()).collect()
}

#[test]
fn top_shows_each_node_and_show_points_out_the_idle_gpu() {
    let devices = [0, 1].map(|_| Devices::new(2).with_fabric("4: ACTIVE", "0x800b"));
    devices[1].set("first", 3);
    devices[1].set("busy.4", 0);
    let cluster = Builder::default().devices(&devices).start(2);
    let job = cluster.submit("-N2 --gpus 2", &work_until(&cluster.at("end")));
    let now = wait_for_work(&cluster, &job, 2);
    let second = &now["nodes"][1];
    assert_eq!((&second["node"], &second["gpus"][1]["uuid"]), (&json!("n1"), &json!("GPU-4")));
    assert_eq!(second["readings"]["gpu_utilization_ratio"], 0.25);
    assert_eq!(second["readings"]["gpu_memory_bytes"], 2u64 << 30);
    let table = cluster.ranq(&["top", &job]).ok();
    ["job 1: running\nNODE", "50% 50%", "50% 0%", "\nall "]
        .into_iter()
        .for_each(|part| assert_has(&table, part));
    assert!(!table.contains('\x1b'));

    let mut words = 25u64;
    wait_until("the fabric's rate", || {
        words += 1 << 20;
        devices[0].set_port("mlx5_1", "counters/port_xmit_data", &words.to_string());
        let rates = [0, 1].map(|at| {
            top(&cluster, &job)["nodes"][at]["readings"]["fabric_sent_bytes_per_second"].as_f64()
        });
        rates[0] > Some(0.0) && rates[1] == Some(0.0)
    });
    wait_until("the idle GPU", || cluster.ranq(&["show", &job]).ok().contains("1 GPU idle so far"));
    cluster.add_user("bob");
    cluster.ranq_as("bob", &["top", &job]).fails(125, "job 1");
    cluster.ranq(&["top", "9"]).fails(2, "there is no job 9");

    cluster.write("end", "");
    cluster.ranq(&["wait", &job]).ok();
    let used = &cluster.show(&job)["attempts"][0]["resources"];
    assert!(used["peak_memory_bytes"].as_u64() > Some(BALLAST), "{used}");
    assert!((0.25..0.5).contains(&used["mean_gpu_utilization_ratio"].as_f64().unwrap()), "{used}");
    let shown = cluster.ranq(&["show", &job]).ok();
    ["peak memory", "mean gpu use", "1 GPU sat idle: GPU-4 on n1"]
        .into_iter()
        .for_each(|it| assert_has(&shown, it));
    assert_has(cluster.ranq(&["top", &job]).ok(), "succeeded; `ranq show 1` tells");
}

#[test]
fn the_series_and_the_phases_outlive_restarts_and_the_job() {
    let mut cluster = Cluster::new(1);
    let job = cluster.submit("", &work_until(&cluster.at("end")));
    let before = wait_for("three points", || {
        top(&cluster, &job)["series"].as_array().filter(|series| series.len() >= 3).cloned()
    });
    let began = cluster.show(&job)["attempts"][0]["phases"].clone();
    cluster.stop_scheduler(SIGTERM);
    cluster.kill_agent(0);
    cluster.start_scheduler();
    cluster.start_agent(0);
    wait_for_work(&cluster, &job, 1);
    assert_eq!(cluster.show(&job)["attempts"][0]["phases"], began);
    cluster.write("end", "");
    cluster.ranq(&["wait", &job]).ok();
    cluster.stop_scheduler(SIGKILL);
    cluster.start_scheduler();

    assert_eq!(top(&cluster, &job)["series"].as_array().unwrap()[..2], before[..2]);
    assert_eq!(phases(&cluster.show(&job)), ["queue", "setup", "run", "collect"]);
    block_on(async {
        let mut jobs = Caller::admin(&cluster).connection.jobs();
        let of = |attempt| v1::GetResourceUseRequest { job: 1, task: None, attempt };
        let used = jobs.get_resource_use(of(1)).await.unwrap().into_inner();
        assert!(used.series.len() >= 3 && used.summary.unwrap().peak_memory_bytes() > BALLAST);
        assert_has(jobs.get_resource_use(of(2)).await.unwrap_err().message(), "no attempt 2");
    });
}

/// The runtime is a script that starts the container's entry point as it is.
#[test]
fn a_job_in_a_container_goes_through_every_phase_and_is_measured() {
    let cluster = Cluster::new(1);
    let [pulled, prepared] = ["pulled", "prepared"].map(|file| cluster.at(file));
    let runtime = format!(
        r#"case $1 in
           image) [ -e {pulled} ] && {DESCRIBE_IMAGE} ;;
           pull) until [ -e {pulled} ]; do sleep .02; done ;;
           run) until [ "${{1%%=*}}" = --entrypoint ]; do shift; done; entry=${{1#*=}}; shift 2; exec $entry "$@" ;;
           container) echo No such container; exit 1 ;;
           esac"#
    );
    cluster.add_program("docker", &runtime);
    cluster.write("share/input", "");
    cluster.ranq(&["storage", "add", "share", &cluster.at("share")]).ok();
    let prep = format!("--prep=until [ -e {prepared} ]; do sleep .02; done");
    let command = format!("--command={}", work_until(&cluster.at("end")));
    cluster.ranq(&["submit", "--image=a", "--mount=data=share", &prep, &command]).ok();
    for (phase, file) in [("pull", "pulled"), ("prep", "prepared"), ("run", "end")] {
        wait_until(phase, || phases(&cluster.show("1")).last() == Some(&phase));
        assert_has(cluster.ranq(&["show", "1"]).ok(), "s so far");
        if phase == "run" {
            wait_for_work(&cluster, "1", 1);
        }
        cluster.write(file, "");
    }
    cluster.ranq(&["wait", "1"]).ok();
    let job = cluster.show("1");
    assert_eq!(phases(&job), ["queue", "setup", "mounts", "pull", "prep", "run", "collect"]);
    let phases = job["attempts"][0]["phases"].as_array().unwrap();
    let millis: i64 = phases.iter().map(|phase| phase["duration_ms"].as_i64().unwrap()).sum();
    let at = |field: &str| job[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    assert_eq!(millis, at("ended_at").as_millisecond() - at("submitted_at").as_millisecond());
}

#[test]
fn on_a_terminal_top_redraws_an_arrays_tasks_until_the_end() {
    let cluster = Cluster::new(1);
    let script = format!("until [ -e {} ]; do sleep .1; done", cluster.at("end"));
    let job = cluster.submit("--array 0-5", &script);
    let mut live = terminal::Terminal::of_size(9, 50, cluster.client(ADMIN, &["top", &job]));
    for words in ["n0 (task 3)", "2 more rows", "MiB"] {
        wait_until(words, || live.screen().contains(words));
    }
    let one = cluster.ranq(&["top", &job, "--task", "5", "--json"]).json();
    assert_eq!((&one["nodes"][0]["task"], &one["nodes"][1]), (&json!(5), &Value::Null));
    cluster.ranq(&["top", &job, "--task", "6"]).fails(2, "has no task 6");
    cluster.write("end", "");
    live.shows("job 1: succeeded");
    assert_eq!(live.finish(), 0);
    let drawn = live.screen();
    assert!(drawn.matches("\x1b[H").count() >= 2 && !drawn.contains("FABRIC-IN"), "{drawn}");
}
