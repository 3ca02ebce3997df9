//! Looks an image or a node over, and says how to mend what it finds. It changes nothing.

use crate::{
    cgroup, device_filter,
    hardware::{self, InspectOptions},
    health::{self, Check, Health, View},
    identity::{self, Identity},
    isolation::Abilities,
    state_dir::StateDir,
    storage, tool,
};
use nix::{
    sys::resource::{RLIM_INFINITY, Resource, getrlimit},
    unistd::geteuid,
};
use ranq_proto::{
    Connection, count, describe, is_transient,
    v1::{AttemptId, Hardware, JoinRequest},
};
use ranq_spec::{Source, Storage};
use serde::Serialize;
use std::{fs, path::PathBuf, time::Duration};
use tonic::{Code, Status};

#[derive(clap::Args, Debug)]
pub struct NodeFiles {
    /// The agent's state folder
    #[arg(long, value_name = "DIR", default_value = "/var/lib/ranq")]
    pub(crate) state: PathBuf,
    /// The file with its join token
    #[arg(long, value_name = "FILE", default_value = "/etc/ranq/join-token")]
    pub(crate) token_file: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// Some jobs will suffer.
    Warning,
    /// The node cannot work.
    Error,
}

#[derive(Serialize)]
pub struct Diagnosis {
    pub check: &'static str,
    pub verdict: Verdict,
    pub found: String,
    pub remedy: Option<String>,
}

type Outcome = Result<String, (Verdict, String, String)>;

fn warning(found: impl Into<String>, remedy: impl Into<String>) -> Outcome {
    Err((Verdict::Warning, found.into(), remedy.into()))
}

fn error(found: impl Into<String>, remedy: impl Into<String>) -> Outcome {
    Err((Verdict::Error, found.into(), remedy.into()))
}

pub async fn doctor(
    files: &NodeFiles,
    options: &InspectOptions,
    needed: &[Source],
) -> Vec<Diagnosis> {
    let state = std::path::absolute(&files.state).unwrap_or(files.state.clone());
    let settings = health::Settings {
        inspect: options.clone(),
        fixed: hardware::fixed_parts(),
        interval: Duration::ZERO,
        gpu_share: None,
        node_name: String::new(),
        state: StateDir::at(&state),
        // The agent opens its own folder to them when it starts.
        passage: state.parent().filter(|_| geteuid().is_root()).map(PathBuf::from),
    };
    let view = Health::first_look(&settings).await;
    let hardware = view.hardware.clone().unwrap_or_default();
    let outcomes = [
        ("driver", failing(&view, "driver").unwrap_or_else(|| driver(&view, &hardware))),
        ("fabric", failing(&view, "fabric").unwrap_or_else(|| fabric(&hardware))),
        ("memlock", memlock(&hardware)),
        ("limits", limits()),
        ("isolation", isolation()),
        ("folder", failing(&view, "folder").unwrap_or_else(|| Ok(state.display().to_string()))),
        ("helpers", helpers()),
        ("storage", mounters(needed).await),
        (
            "runtimes",
            Ok(format!(
                "found: {}",
                installed(&["mpirun", "docker", "podman", "apptainer", "singularity"])
            )),
        ),
        ("scheduler", scheduler(files).await),
    ];
    let diagnose = |(check, outcome): (_, Outcome)| match outcome {
        Ok(found) => Diagnosis { check, verdict: Verdict::Ok, found, remedy: None },
        Err((verdict, found, remedy)) => Diagnosis { check, verdict, found, remedy: Some(remedy) },
    };
    outcomes.map(diagnose).into()
}

/// The agent's own checks decide what is fatal, so that the two cannot disagree.
fn failing(view: &View, topic: &str) -> Option<Outcome> {
    let topic_of = |check| match check {
        Check::FabricDown | Check::FabricSlow | Check::FabricFlapping => "fabric",
        Check::DiskFull | Check::StateFolder | Check::ScanHung => "folder",
        _ => "driver",
    };
    view.findings.iter().find_map(|finding| {
        let check = Check::of(finding).filter(|check| topic_of(*check) == topic)?;
        Some(error(&finding.detail, check.remedy()))
    })
}

fn driver(view: &View, hardware: &Hardware) -> Outcome {
    let gpus = hardware.gpus.len();
    let mut readings = hardware.gpus.iter().filter_map(|gpu| gpu.readings.as_ref());
    if view.are_switches_awaited {
        error("the NVSwitches are not set up yet", Check::GpuSwitches.remedy())
    } else if let Some(found) = view.warnings.first() {
        warning(found, Check::GpuMissing.remedy())
    } else if readings.any(|it| it.is_persistent == Some(false)) {
        warning(
            "persistence mode is off, so the driver may take a minute to start",
            "systemctl enable --now nvidia-persistenced",
        )
    } else if let Some(gpu) =
        hardware.gpus.iter().find(|gpu| gpu.mig_enabled && gpu.mig_instances.is_empty())
    {
        warning(
            format!("{} has MIG on and no instances, so it offers nothing", gpu.uuid),
            "make instances in the pool's prep, or `nvidia-smi -mig 0`",
        )
    } else {
        Ok(hardware.gpu_driver.as_ref().map_or(count(gpus, "GPU"), |version| {
            format!("{}, driver {version}", count(gpus, "GPU"))
        }))
    }
}

fn fabric(hardware: &Hardware) -> Outcome {
    let (active, roce) = (
        hardware.active_fabric_ports().count(),
        hardware.infiniband.iter().filter(|port| port.link_layer == "ethernet").count(),
    );
    match hardware.infiniband.iter().find(|port| port.is_fabric && !port.is_active()) {
        Some(port) if port.state == "init" => warning(
            format!("port {} has a link, but is not set up", port.name()),
            "start a subnet manager, such as opensm",
        ),
        Some(port) => warning(
            format!("port {} is {}", port.name(), port.state),
            "check its cable and switch, unless it is meant to be unused",
        ),
        None if roce > 0 => Ok(format!(
            "{}; {} only for a pool with `roce: true`",
            count(active, "active port"),
            count(roce, "Ethernet port")
        )),
        None => Ok(count(active, "active port")),
    }
}

/// Set if RDMA would fail for want of locked memory.
pub fn low_memlock(hardware: &Hardware) -> Option<String> {
    let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    let is_low = hard != RLIM_INFINITY && hardware.infiniband.iter().any(|port| port.is_fabric);
    is_low.then(|| {
        format!(
            "locked memory (memlock) is limited to {}, and RDMA needs it unlimited",
            bytesize::ByteSize(hard)
        )
    })
}

fn memlock(hardware: &Hardware) -> Outcome {
    let remedy = "start the agent from ranq-agent.service, which lifts the limit; or `ulimit -l unlimited` as root";
    low_memlock(hardware).map_or(Ok("enough".into()), |found| warning(found, remedy))
}

fn limits() -> Outcome {
    let offered = cgroup::mount_point()
        .and_then(|root| fs::read_to_string(root.join("cgroup.controllers")).ok())
        .unwrap_or_default();
    if !crate::cgroup::CONTROLLERS
        .iter()
        .all(|(name, _)| offered.split_whitespace().any(|offered| offered == *name))
    {
        warning(
            "cgroup v2 lacks controllers, so jobs cannot be confined",
            "boot with systemd.unified_cgroup_hierarchy=1",
        )
    } else if let Err(why) = device_filter::load(&[]) {
        warning(
            format!("jobs cannot be kept from each other's GPUs: {why}"),
            "run as root, on a kernel with CONFIG_CGROUP_BPF",
        )
    } else {
        Ok("cgroup v2 can confine memory, CPUs, processes and GPUs".into())
    }
}

fn isolation() -> Outcome {
    match Abilities::find().shortcomings() {
        Some(found) => warning(found, "run as root, outside a container, on Linux 5.12 or later"),
        None => Ok("each job gets its own view of the node".into()),
    }
}

fn installed(programs: &[&str]) -> String {
    let found: Vec<_> =
        programs.iter().copied().filter(|name| tool::find(name).is_some()).collect();
    if found.is_empty() { "none".into() } else { found.join(" ") }
}

fn helpers() -> Outcome {
    match installed(&["bash", "groupadd", "useradd"]) {
        found if !found.contains("groupadd useradd") => warning(
            "useradd or groupadd is missing, so users' accounts cannot be made",
            "install passwd (Debian) or shadow-utils (RHEL)",
        ),
        found if !found.contains("bash") => {
            warning("bash is missing, so commands run in sh", "install bash")
        }
        found => Ok(found),
    }
}

/// `needed` are the sources that this node must be able to mount.
async fn mounters(needed: &[Source]) -> Outcome {
    let storage = |source: &Source| Storage {
        name: String::new(),
        source: source.clone(),
        with: None,
        options: Vec::new(),
        users: None,
        read_only: false,
    };
    let needed: Vec<_> =
        needed.iter().filter_map(|source| storage::helper_for(&storage(source))).collect();
    if let Some((name, package)) = needed.iter().find(|(name, _)| tool::find(name).is_none()) {
        return error(format!("{name} is missing"), format!("install {package}"));
    }
    let complain = if needed.iter().any(|(name, _)| *name == "rclone") { error } else { warning };
    let mut found = Vec::new();
    if let Some(rclone) = tool::find("rclone") {
        match storage::check_rclone(&rclone).await {
            Err(why) => {
                return complain(
                    format!("{why:#}"),
                    "install a newer one from rclone's own releases",
                );
            }
            Ok(_) if tool::find("fusermount3").is_none() => {
                return complain("rclone cannot mount without fusermount3".into(), "install fuse3");
            }
            Ok(version) => found.push(format!("has rclone {version}")),
        }
    } else {
        found.push("no rclone (for Blob and S3)".into());
    }
    for (name, purpose) in [("mount.nfs", "NFS"), ("mount.cifs", "SMB and Azure Files")] {
        found.push(
            tool::find(name)
                .map_or(format!("no {name} (for {purpose})"), |_| format!("has {name}")),
        );
    }
    Ok(found.join("; "))
}

async fn scheduler(files: &NodeFiles) -> Outcome {
    let identity = Identity::load(&StateDir::at(&files.state));
    let has_joined = matches!(identity, Ok(Some(_)));
    let (connection, addresses) = match identity {
        Ok(Some(identity)) => (identity.connect(), identity.addresses),
        Err(why) => {
            return error(
                format!("{why:#}"),
                "run this as the agent's account; or `ranq agent generalize`, to join afresh",
            );
        }
        Ok(None) if !files.token_file.exists() => {
            return Ok("not tried: there is no identity or token, as is right for an image".into());
        }
        Ok(None) => match identity::read_token(&files.token_file) {
            Ok(token) => (Connection::with_token(&token).map_err(Into::into), token.addresses),
            Err(why) => {
                return error(format!("{why:#}"), "write what `ranq token create` prints into it");
            }
        },
    };
    let remedy =
        "start the scheduler, open its port to this node, and check its --listen and --advertise";
    match connection {
        Err(why) => error(format!("{why:#}"), "`ranq agent generalize`, to join afresh"),
        Ok(connection) => match refusal_of_empty_call(&connection, has_joined).await {
            Some(status) if is_transient(&status) => error(describe(&status), remedy),
            Some(status) if status.code() == Code::Unauthenticated => error(
                describe(&status),
                "join with a new token; if it has joined before, `ranq agent generalize` first",
            ),
            _ => Ok(format!("answers at {}", addresses.join(" or "))),
        },
    }
}

/// It changes nothing, and shows whether the scheduler takes our credential.
async fn refusal_of_empty_call(connection: &Connection, has_joined: bool) -> Option<Status> {
    match has_joined {
        true => connection.agents().get_earlier_outputs(AttemptId::default()).await.err(),
        false => connection.agents().join(JoinRequest::default()).await.err(),
    }
}
