//! What makes a bare `mpirun` span the job's nodes. Each MPI reads its own variables and
//! ignores the others', so ranq never needs to know which one the job has.

use super::{environment::Variables, job::Job};
use ranq_proto::v1::{Launch, Peer};
use std::{collections::BTreeSet, fs, io};

/// One line for each rank: the only form that every MPI reads.
pub const HOSTFILE: &str = "hostfile";
const SLOTS_FILE: &str = "hostfile.slots";
const COUNTS_FILE: &str = "hostfile.counts";
const ONE_MACHINE_FILE: &str = "hostfile.local";

/// How mpirun is to call each node. Addresses need no name service, but Open MPI takes
/// 127.0.0.1 for itself, and nodes that share an address can be told apart only by name.
fn hosts(job: &Job) -> Vec<(&str, u32)> {
    let addresses: BTreeSet<_> =
        job.members().iter().map(|member| member.address.as_str()).collect();
    let by_address = addresses.len() == job.members().len()
        && !addresses.iter().any(|ip| *ip == "127.0.0.1" || ip.contains(':'));
    let hosts = job.members().iter().map(|member| match () {
        () if job.is_alone() => ("localhost", member.ranks),
        () if by_address => (member.address.as_str(), member.ranks),
        () => (member.name.as_str(), member.ranks),
    });
    hosts.collect()
}

pub fn write_host_files(job: &Job) -> io::Result<()> {
    let write = |name, line: fn(&str, u32) -> String| {
        fs::write(
            job.run_file(name),
            hosts(job).into_iter().map(|(host, ranks)| line(host, ranks)).collect::<String>(),
        )
    };
    write(HOSTFILE, |host, ranks| format!("{host}\n").repeat(ranks as usize))?;
    if job.launch() != Launch::Ranks {
        write(SLOTS_FILE, |host, ranks| format!("{host} slots={ranks}\n"))?;
        write(COUNTS_FILE, |host, ranks| format!("{host}:{ranks}\n"))?;
        fs::write(
            job.run_file(ONE_MACHINE_FILE),
            format!("localhost slots={}\n", job.world_size()),
        )?;
    }
    Ok(())
}

pub fn set_variables(
    all: &mut Variables,
    job: &Job,
    own: &Peer,
    peers: &[Peer],
    exported: &Variables,
) {
    // Open MPI wants an ssh even to run on one node, so every job gets this much.
    all.set_path("OMPI_MCA_plm_rsh_agent", job.run_file("ranq-ssh"));
    all.set_path("PRTE_MCA_plm_ssh_agent", job.run_file("ranq-ssh"));
    if nix::unistd::geteuid().is_root() {
        all.set("OMPI_ALLOW_RUN_AS_ROOT", 1);
        all.set("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", 1);
    }
    if job.launch() != Launch::Ranks {
        set_open_mpi(all, job, peers, exported);
        set_hydra(all, job, own);
    }
}

fn set_open_mpi(all: &mut Variables, job: &Job, peers: &[Peer], exported: &Variables) {
    // Open MPI 5 hangs on nodes that share a host name. On one machine it can start all the
    // ranks itself, and each rank's wrapper then finds its own node's supervisor.
    let one_machine = peers.windows(2).all(|pair| {
        (&pair[0].machine, &pair[0].host_name) == (&pair[1].machine, &pair[1].host_name)
    });
    all.set_path("OMPI_MCA_orte_default_hostfile", job.run_file(SLOTS_FILE));
    all.set_path(
        "PRTE_MCA_prte_default_hostfile",
        job.run_file(if one_machine { ONE_MACHINE_FILE } else { SLOTS_FILE }),
    );
    for (name, value) in [
        // A host that is listed once has one slot, not one for each core.
        ("OMPI_MCA_orte_set_default_slots", "1"),
        ("PRTE_MCA_prte_set_default_slots", "1"),
        ("OMPI_MCA_orte_keep_fqdn_hostnames", "1"),
        ("PRTE_MCA_prte_keep_fqdn_hostnames", "1"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("PRTE_MCA_rmaps_default_mapping_policy", "slot:oversubscribe"),
        // Jobs share nodes, and each mpirun would bind its ranks to the same first cores.
        ("OMPI_MCA_hwloc_base_binding_policy", "none"),
        ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    ] {
        all.set(name, value);
    }
    // Shared memory files are named after the host, so nodes of one name would collide.
    if peers.iter().map(|peer| &peer.host_name).collect::<BTreeSet<_>>().len() < peers.len() {
        all.set("OMPI_MCA_btl", "tcp,self");
    }
    if !job.is_alone() && !chooses_interfaces(job, exported) {
        set_open_mpi_interfaces(all, job, peers);
    }
}

/// Open MPI aborts if it is given both an include list and an exclude list.
fn chooses_interfaces(job: &Job, exported: &Variables) -> bool {
    let names = job
        .assignment
        .env
        .keys()
        .cloned()
        .chain(exported.0.keys().map(|name| name.to_string_lossy().into()));
    let launch_line =
        if job.launch() == Launch::Leader { job.argv_of(0) } else { job.assignment.mpirun.clone() };
    let mut texts = names.chain(launch_line);
    texts.any(|text| text.contains("tcp_if_include") || text.contains("tcp_if_exclude"))
}

/// mpirun copies these to every node, so the lists cover all of them.
fn set_open_mpi_interfaces(all: &mut Variables, job: &Job, peers: &[Peer]) {
    let wanted: BTreeSet<_> = peers.iter().map(|peer| peer.interface.as_str()).collect();
    let others = peers.iter().flat_map(|peer| &peer.other_interfaces).map(String::as_str);
    let unwanted: BTreeSet<_> = others.filter(|name| !wanted.contains(name)).collect();
    // A leader's script may hold a list that we cannot see. That is most often an exclude
    // list, which simply replaces ours; and where Open MPI's default is right, we set none.
    let (kind, names) = match job.launch() {
        Launch::Leader if unwanted == BTreeSet::from(["lo"]) => return,
        Launch::Leader => ("exclude", unwanted.into_iter().chain(["docker0"]).collect()),
        _ => ("include", wanted),
    };
    let names = names.into_iter().collect::<Vec<_>>().join(",");
    all.set(&format!("OMPI_MCA_btl_tcp_if_{kind}"), &names);
    all.set(&format!("OMPI_MCA_oob_tcp_if_{kind}"), &names);
}

/// MPICH and Intel MPI.
fn set_hydra(all: &mut Variables, job: &Job, own: &Peer) {
    for prefix in ["HYDRA", "I_MPI_HYDRA"] {
        all.set_path(&format!("{prefix}_HOST_FILE"), job.run_file(COUNTS_FILE));
        if !own.interface.is_empty() {
            all.set(&format!("{prefix}_IFACE"), &own.interface);
        }
    }
    // MPICH would copy the first node's variables over every other's; `helper/hydra.rs` has more.
    all.set("HYDRA_ENV", "none");
    all.set_path("HYDRA_LAUNCHER_EXEC", job.run_file("ranq-ssh"));
    all.set_path("I_MPI_HYDRA_BOOTSTRAP_EXEC", job.run_file("ranq-ssh"));
    all.set("HYDRA_LAUNCHER", "ssh");
    all.set("I_MPI_HYDRA_BOOTSTRAP", "ssh");
    all.set("I_MPI_PIN", "off");
    all.set("I_MPI_PERHOST", job.me().ranks);
}

/// The command line for `launch: mpi`. Nodes may keep their jobs at different paths, so a
/// shell finds each one's wrapper.
pub fn launcher_argv(job: &Job) -> Vec<String> {
    let mut argv = job.assignment.mpirun.clone();
    // Intel MPI obeys uneven counts only in this form.
    if job.members().iter().any(|member| member.ranks != job.me().ranks) {
        argv.extend(["-machinefile".into(), job.run_file(HOSTFILE).to_string_lossy().into()]);
    }
    argv.extend(["-np".into(), job.world_size().to_string()]);
    argv.extend(
        ["-wdir", "/", "/bin/sh", "-c", r#"exec "$RANQ_JOB_DIR/run/ranq-rank""#].map(String::from),
    );
    argv
}
