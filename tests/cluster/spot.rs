//! Eviction notices from a loopback mock of each cloud, and a shutdown.

use crate::support::{Builder, Cluster, Devices, assert_has, sorted_lines, wait_until};
use nix::sys::signal::Signal;
use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
};

/// Each rank saves on USR1, and ends at once if it finds what both have saved.
const TRAINER: &str = "cd $RANQ_OUTPUT; [ ! -e $RANK ] || exec echo $RANQ_NODE has $(cat 0 1)
    trap 'echo step-$RANK > $RANK; exit 1' USR1; echo up; sleep 600 & wait";
const FLAGS: &str = "-N 2 --stop-signal USR1 --grace 1m";

#[derive(Default)]
struct Metadata {
    notice: Option<String>,
    /// The VM's name on Azure.
    name: Option<&'static str>,
    /// Since the notice was set.
    polls: u32,
    has_maintenance: bool,
    /// The bodies of Azure's approvals.
    approvals: Vec<String>,
}

impl Metadata {
    /// `request` is in lower case.
    fn answer(&mut self, request: &str) -> Result<String, u16> {
        let asks = |line: &str, header: &str| request.starts_with(line) && request.contains(header);
        if asks("get /metadata/instance/compute/name?", "\nmetadata: true") {
            return self.name.map(String::from).ok_or(404);
        } else if asks("put /latest/api/token ", "\nx-aws-ec2-metadata-token-ttl-seconds: ") {
            return Ok("t0ken".into());
        } else if asks("post /metadata/scheduledevents?api-version=2020-07-01 ", "\nmetadata: true")
        {
            self.approvals.extend(request.lines().last().map(String::from));
            return Ok(String::new());
        }
        self.polls += 1;
        let (notice, google) = (self.notice.clone(), "\nmetadata-flavor: google");
        if asks("get /metadata/scheduledevents?api-version=2020-07-01 ", "\nmetadata: true") {
            Ok(format!(
                r#"{{"DocumentIncarnation": 1, "Events": [{}]}}"#,
                notice.unwrap_or_default()
            ))
        } else if asks("get /latest/meta-data/spot/instance-action ", "-metadata-token: t0ken") {
            notice.ok_or(404)
        } else if asks("get /computemetadata/v1/instance/preempted ", google) {
            Ok(notice.unwrap_or("FALSE".into()))
        } else if asks("get /computemetadata/v1/instance/maintenance-event ", google) {
            Ok(if self.has_maintenance { "TERMINATE_ON_HOST_MAINTENANCE" } else { "NONE" }.into())
        } else {
            Err(400)
        }
    }
}

struct Cloud(Arc<Mutex<Metadata>>);

impl Cloud {
    fn start(cluster: &Cluster, cloud: &str, name: Option<&'static str>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let metadata = Arc::new(Mutex::new(Metadata { name, ..Metadata::default() }));
        let served = Arc::downgrade(&metadata);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let Some(metadata) = served.upgrade() else { return };
                let mut reader = BufReader::new(&stream);
                let lines = (&mut reader).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                let length =
                    head.iter().find_map(|it| it.strip_prefix("Content-Length: ")?.parse().ok());
                let mut request = head.join("\n") + "\n";
                let _ = reader.take(length.unwrap_or(0)).read_to_string(&mut request);
                let answer = metadata.lock().unwrap().answer(&request.to_lowercase());
                let (status, body) =
                    answer.map_or_else(|status| (status, String::new()), |body| (200, body));
                let _ = write!(
                    stream,
                    "HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{body}",
                    body.len()
                );
            }
        });
        let pool = format!("{{name: default, eviction: {{cloud: {cloud}, url: '{url}'}}}}");
        cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", pool)]).ok();
        Self(metadata)
    }

    fn announce(&self, notice: Option<String>) {
        let mut metadata = self.0.lock().unwrap();
        (metadata.notice, metadata.polls) = (notice, 0);
    }
}

fn azure_event(kind: &str, vm: &str, not_before: &str) -> String {
    format!(r#"{{"EventType": "{kind}", "Resources": ["{vm}"], "NotBefore": "{not_before}"}}"#)
}

fn assert_moved(cluster: &Cluster, job: &str, nodes: [&str; 2], cause: &str) {
    cluster.ranq(&["wait", job]).ok();
    let log = cluster.ranq(&["logs", job]).ok();
    assert_eq!(sorted_lines(&log).len(), 2, "{log}");
    nodes.iter().for_each(|node| assert_has(&log, &format!("{node} has step-0 step-1")));
    assert_has(cluster.ranq(&["show", job]).ok(), cause);
}

#[test]
fn a_notice_for_one_azure_vm_moves_the_whole_gang() {
    let cluster = Cluster::new(3);
    let cloud = Cloud::start(&cluster, "azure", None);
    let job = cluster.submit(FLAGS, TRAINER);
    cluster.wait_lines(&job, 2);
    cloud.announce(Some(azure_event("Preempt", "n1", "")));
    assert_moved(&cluster, &job, ["n0", "n2"], "Azure announced Preempt");
    assert_has(cluster.wait_node(1, "drained")["reason"].to_string(), "Preempt");
    cloud.announce(None);
    cluster.wait_node(1, "ready");
}

/// This mock cannot tell the nodes apart, so both go, and two new ones come.
fn both_vms_are_replaced(cloud: &str, notice: &str, cause: &str) {
    let mut cluster = Cluster::new(2);
    let cloud = Cloud::start(&cluster, cloud, None);
    let job = cluster.submit(FLAGS, TRAINER);
    cluster.wait_lines(&job, 2);
    cloud.announce(Some(notice.into()));
    wait_until("the requeue", || cluster.show(&job)["state"] == "queued");
    [0, 1].into_iter().for_each(|node| cluster.kill_agent(node));
    cloud.announce(None);
    [2, 3].into_iter().for_each(|node| cluster.start_agent(node));
    assert_moved(&cluster, &job, ["n2", "n3"], cause);
}

#[test]
fn a_job_moves_on_an_aws_notice() {
    let notice = r#"{"action": "terminate", "time": "2026-03-03T10:17:00Z"}"#;
    both_vms_are_replaced("aws", notice, "AWS announced terminate");
}

#[test]
fn a_job_moves_on_a_google_notice() {
    both_vms_are_replaced("gcp", "TRUE", "Google Cloud preempted it");
}

#[test]
fn only_an_event_that_soon_ends_this_vm_counts() {
    let cluster = Cluster::new(1);
    let cloud = Cloud::start(&cluster, "azure", Some("pool_1"));
    let job = cluster.submit("", "echo up; sleep 600");
    cluster.wait_lines(&job, 1);
    let harmless = [
        ("Preempt", "pool_10", ""),
        ("Freeze", "pool_1", ""),
        ("Redeploy", "pool_1", "Fri, 01 Jan 2100 00:00:00 GMT"),
    ];
    cloud.announce(Some(harmless.map(|(kind, vm, at)| azure_event(kind, vm, at)).join(",")));
    wait_until("three polls", || cloud.0.lock().unwrap().polls >= 3);
    assert_eq!(cluster.show(&job)["state"], "running");
    cloud.announce(Some(azure_event("Terminate", "pool_1", "Tue, 03 Mar 2026 10:15:30 GMT")));
    wait_until("the requeue", || cluster.show(&job)["state"] == "queued");
}

#[test]
fn an_admins_own_restart_is_approved_once_the_nodes_job_has_left() {
    let cluster = Cluster::new(1);
    let cloud = Cloud::start(&cluster, "azure", None);
    let saved = cluster.at("saved");
    let script = format!(
        "trap 'until [ -e {saved} ]; do sleep .05; done; exit 1' TERM; echo up; sleep 600 & wait"
    );
    cluster.wait_lines(&cluster.submit("--grace 10m", &script), 1);
    let events = [
        ("both", "User", r#""n0", "n1""#),
        ("repair", "Platform", r#""n0""#),
        ("ours", "User", r#""n0""#),
    ];
    let events = events.map(|(id, source, vms)| {
        format!(r#"{{"EventId": "{id}", "EventType": "Reboot", "EventStatus": "Scheduled", "EventSource": "{source}", "Resources": [{vms}]}}"#)
    });
    cloud.announce(Some(events.join(",")));
    wait_until("three polls", || cloud.0.lock().unwrap().polls >= 3);
    assert_eq!(cloud.0.lock().unwrap().approvals, [""; 0]);
    cluster.write("saved", "");
    wait_until("the approval", || !cloud.0.lock().unwrap().approvals.is_empty());
    assert_eq!(cloud.0.lock().unwrap().approvals[0], r#"{"startrequests":[{"eventid":"ours"}]}"#);
}

#[test]
fn googles_hour_of_notice_lets_a_gpu_job_go_on_unless_its_age_is_unknown() {
    let devices = [Devices::new(1)];
    let mut cluster = Builder::default().devices(&devices).start(1);
    let cloud = Cloud::start(&cluster, "gcp", None);
    let job = cluster.submit("--gpus 1", "echo up; sleep 600");
    cluster.wait_lines(&job, 1);
    let wait_polls = || {
        cloud.announce(None);
        wait_until("two rounds of polls", || cloud.0.lock().unwrap().polls >= 4);
    };
    wait_polls();
    cloud.0.lock().unwrap().has_maintenance = true;
    assert_has(cluster.wait_node(0, "drained")["reason"].to_string(), "announced maintenance");
    wait_polls();
    assert_eq!(cluster.show(&job)["state"], "running");
    cluster.kill_agent(0);
    cluster.start_agent(0);
    wait_until("the requeue", || cluster.show(&job)["state"] == "queued");
}

#[test]
fn a_shutdown_hands_the_job_back() {
    let mut cluster = Cluster::new(3);
    let job = cluster.submit(FLAGS, TRAINER);
    cluster.wait_lines(&job, 2);
    cluster.add_program("systemctl", "echo stopping; exit 1");
    let agent = cluster.take_agent(0);
    agent.signal(Signal::SIGTERM);
    agent.finish().ok();
    assert_moved(&cluster, &job, ["n1", "n2"], "shutting down");
}
