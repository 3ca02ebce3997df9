//! Load for `benches/run`, over the real protocol.
//!
//! `crowd agents COUNT TOKEN_FILE` plays agents, each on a TLS connection of its own, whose jobs end
//! at once. It prints a tally twice a second. `crowd jobs COUNT` queues separate jobs.
//!
//! These agents do only what the scheduler can see. They start no process, and do not read a gang's
//! names or peers. Real ones pass those lists down a tree over TLS, on their own machines; here a
//! node that is not sent a list waits until the first node has it, and takes it from memory.
#![allow(clippy::unwrap_used)]

use futures_util::{StreamExt, stream};
use ranq_proto::{
    Backoff, Connection, NodeCredential, Token,
    v1::{self, Goal, Phase, from_agent::Body, to_agent},
};
use std::{
    collections::HashMap,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;

static DROPS: AtomicU64 = AtomicU64::new(0);
static LAST_START_UNIX_MS: AtomicU64 = AtomicU64::new(0);
/// What the first node of the latest gang has been sent.
static FIRST_NODE: LazyLock<watch::Sender<(v1::Assignment, Goal)>> =
    LazyLock::new(Default::default);

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let words: Vec<_> = std::env::args().collect();
    let token_in = |path: &str| -> Token {
        std::fs::read_to_string(path).unwrap().split_whitespace().last().unwrap().parse().unwrap()
    };
    let count = words[2].parse().unwrap();
    match words[1].as_str() {
        "jobs" => queue(token_in(&std::env::var("RANQ_CONFIG").unwrap()), count).await,
        _ => play_agents(token_in(&words[3]), count).await,
    }
}

fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

async fn queue(token: Token, count: u32) {
    let connection = Connection::with_token(&token).unwrap();
    let submit = async |index: u32| {
        let job = serde_json::json!({
            "name": format!("run-{index}"),
            "command": ["python", "train.py", format!("--seed={index}")],
            "exclusive": true,
            "time_limit": format!("{}m", 10 + index % 1000),
        });
        let idempotency_key = ranq_proto::random_hex(16).unwrap();
        let request = v1::SubmitJobRequest {
            job_file: job.to_string(),
            idempotency_key,
            ..Default::default()
        };
        connection.jobs().submit_job(request).await.unwrap();
    };
    stream::iter(0..count).for_each_concurrent(50, submit).await;
}

async fn play_agents(token: Token, count: u32) {
    let connection = Connection::with_token(&token).unwrap();
    let join = async |index: u32| {
        let (name, key) = (
            format!("gpu-{index:05}"),
            rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap(),
        );
        let request = rcgen::CertificateParams::default().serialize_request(&key).unwrap();
        let request = v1::JoinRequest { name, signing_request_pem: request.pem().unwrap() };
        let joined = connection.agents().join(request).await.unwrap().into_inner();
        let credential = NodeCredential {
            certificate_pem: joined.certificate_pem,
            key_pem: key.serialize_pem(),
        };
        tokio::spawn(stay_connected(token.clone(), credential, index));
    };
    // With fewer, joins crawl once the heartbeats keep this thread busy.
    stream::iter(0..count).for_each_concurrent(250, join).await;
    loop {
        let (drops, last_start) = (DROPS.load(Relaxed), LAST_START_UNIX_MS.load(Relaxed));
        println!("{}", serde_json::json!({"drops": drops, "last_start_unix_ms": last_start}));
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

async fn stay_connected(token: Token, credential: NodeCredential, index: u32) {
    let mut backoff = Backoff::default();
    loop {
        let connection = Connection::as_node(&token.addresses, &token.ca_fingerprint, &credential);
        if attend(connection.unwrap(), index).await.is_some() {
            DROPS.fetch_add(1, Relaxed);
            backoff = Backoff::default();
        }
        backoff.wait().await;
    }
}

/// `None` if it never got through.
async fn attend(connection: Connection, index: u32) -> Option<()> {
    let (sender, outbound) = mpsc::channel(64);
    let say = |body| drop(sender.try_send(v1::FromAgent { body: Some(body) }));
    let address = std::net::Ipv4Addr::from_bits(0x0a00_0001 + index).to_string();
    // These agents keep no queue of tasks.
    let features = v1::Feature::all().filter(|it| *it != v1::Feature::Ranges as i32).collect();
    let hello = v1::Hello { boot_id: "boot".into(), address, features, ..Default::default() };
    say(Body::Hello(hello.into()));
    let mut inbound =
        connection.agents().attend(ReceiverStream::new(outbound)).await.ok()?.into_inner();
    let every = |seconds| {
        let gap = Duration::from_secs(seconds);
        tokio::time::interval_at(tokio::time::Instant::now() + gap, gap)
    };
    let (mut beats, mut readings) = (every(2), every(60));
    beats.reset_immediately();
    let (mut held, mut rules_revision) = (HashMap::new(), String::new());
    let say_status = |rules_revision: &String| {
        let (hardware, rules_revision) = (Some(hardware(index)), rules_revision.clone());
        say(Body::Status(v1::NodeStatus { hardware, rules_revision, ..Default::default() }.into()));
    };
    loop {
        let message = tokio::select! {
            message = inbound.message() => message,
            _ = beats.tick() => {
                say(Body::Heartbeat(v1::Heartbeat { sent_at_ms: unix_ms(), lease_left_ms: None }));
                continue;
            }
            _ = readings.tick() => {
                say_status(&rules_revision);
                continue;
            }
        };
        let Ok(Some(v1::ToAgent { body: Some(body), .. })) = message else { return Some(()) };
        let (id, goal) = match body {
            to_agent::Body::Prep(prep) => {
                let (revision, state) = (prep.revision, v1::PrepState::Passed.into());
                say(Body::Prep(v1::PrepStatus { revision, state, detail: String::new() }));
                continue;
            }
            to_agent::Body::Rules(rules) => {
                rules_revision = rules.revision;
                say_status(&rules_revision);
                continue;
            }
            to_agent::Body::Assign(assign) => {
                let (goal, assignment) = (assign.goal(), assign.assignment.unwrap());
                let (id, node_rank) = (assignment.id, assignment.node_rank as usize);
                let is_first = node_rank == 0 && assignment.node_count() > 1;
                let ranks = match assignment.gang {
                    Some(_) => assignment.ranks_of(node_rank),
                    None => first_node_at(id, goal).await.0.ranks_of(node_rank),
                };
                held.insert(id, (ranks, is_first));
                if is_first {
                    FIRST_NODE.send_replace((assignment, goal));
                }
                (id, goal)
            }
            to_agent::Body::Advance(advance) => {
                let (id, goal) = (advance.id, advance.goal());
                if held[&id].1 {
                    FIRST_NODE.send_modify(|(_, known)| *known = goal);
                } else if goal == Goal::Run && advance.peers.is_empty() {
                    drop(first_node_at(id, goal).await);
                }
                (id, goal)
            }
            to_agent::Body::Release(id) => {
                held.remove(&Some(id));
                continue;
            }
            _ => continue,
        };
        say(Body::Report(report(id, goal, held[&id].0.clone(), index).into()));
    }
}

/// Waits until the first node of this attempt has that goal, and so its lists.
async fn first_node_at(
    id: Option<v1::AttemptId>,
    goal: Goal,
) -> watch::Ref<'static, (v1::Assignment, Goal)> {
    let mut news = FIRST_NODE.subscribe();
    drop(news.wait_for(|(assignment, known)| assignment.id == id && *known >= goal).await);
    FIRST_NODE.borrow()
}

/// A usual training node.
fn hardware(node: u32) -> v1::Hardware {
    let gpu = |index| v1::Gpu {
        uuid: format!("GPU-{node:08x}-0000-0000-0000-{index:012x}"),
        name: Some("NVIDIA H100 80GB HBM3".into()),
        ..Default::default()
    };
    let gpus = (0..8).map(gpu).collect();
    v1::Hardware { cpus: 96, sockets: 2, memory_bytes: 1 << 40, gpus, ..Default::default() }
}

fn report(
    id: Option<v1::AttemptId>,
    goal: Goal,
    ranks: std::ops::Range<u32>,
    node: u32,
) -> v1::Report {
    let phase = match goal {
        Goal::Prepare => Phase::Prepared,
        Goal::Run => {
            LAST_START_UNIX_MS.fetch_max(unix_ms(), Relaxed);
            Phase::Exited
        }
        _ => Phase::Done,
    };
    let exit = |rank| v1::RankExit { rank, exit: Some(v1::Exit::with_code(0)), stopped: false };
    let peer = v1::Peer {
        job_dir: format!("/var/lib/ranq/jobs/{}", id.unwrap()),
        host_name: format!("gpu-{node:05}"),
        machine: format!("{node:036x} net:[4026531840]"),
        interface: "eth0".into(),
        other_interfaces: vec!["docker0".into(), "ib0".into()],
        ..Default::default()
    };
    let exits = ranks.filter(|_| phase >= Phase::Exited).map(exit).collect();
    let collected = (phase == Phase::Done).then(Default::default);
    v1::Report { id, phase: phase.into(), peer: Some(peer), exits, collected, ..Default::default() }
}
