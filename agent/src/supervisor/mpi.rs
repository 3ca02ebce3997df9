//! What makes a bare `mpirun` span the job's nodes. Each MPI reads its own variables and
//! ignores the others', so ranq never needs to know which one the job has.

use super::{environment::Variables, job::Job, open_mpi_conf, programs::find_program};
use ranq_proto::v1::{Launch, Peer};
use std::{collections::BTreeSet, ffi::OsStr, fs, io, path::Path};

/// One line for each rank: the only form that every MPI reads.
pub const HOSTFILE: &str = "hostfile";
const SLOTS_FILE: &str = "hostfile.slots";
const COUNTS_FILE: &str = "hostfile.counts";
const ONE_MACHINE_FILE: &str = "hostfile.local";

/// How mpirun is to call each node. Addresses need no name service, but Open MPI takes
/// 127.0.0.1 for itself, and nodes that share an address can be told apart only by name.
fn hosts(job: &Job) -> Vec<(String, u32)> {
    let addresses: BTreeSet<_> =
        job.members().iter().map(|member| member.address.as_str()).collect();
    let by_address = addresses.len() == job.members().len()
        && !addresses.iter().any(|ip| *ip == "127.0.0.1" || ip.contains(':'));
    let by_name = job.members().iter().all(|member| is_plain(&member.name));
    let hosts = job.members().iter().enumerate().map(|(node, member)| match () {
        () if job.is_alone() => ("localhost".into(), member.ranks),
        () if by_address => (member.address.clone(), member.ranks),
        () if by_name => (member.name.clone(), member.ranks),
        () => (format!("ranq-node{node}"), member.ranks),
    });
    hosts.collect()
}

/// Whether every MPI takes it for another host's name, and passes it on unchanged. They refuse `_`,
/// cut at `.`, and read digits as a number.
fn is_plain(name: &str) -> bool {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let number = &name[stem.len()..];
    name.starts_with(|c: char| c.is_ascii_lowercase())
        && stem.chars().all(|c| c.is_ascii_lowercase() || c == '-')
        && (1..=9).contains(&number.len())
        && (number == "0" || !number.starts_with('0'))
        && name.len() <= 40
}

pub fn node_in_host_files(job: &Job, host: &str) -> Option<usize> {
    hosts(job).iter().position(|(listed, _)| listed == host)
}

pub fn write_host_files(job: &Job) -> io::Result<()> {
    let write = |name, line: fn(&str, u32) -> String| {
        fs::write(
            job.run_file(name),
            hosts(job).into_iter().map(|(host, ranks)| line(&host, ranks)).collect::<String>(),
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
    chosen: &Variables,
) {
    // Open MPI wants an ssh even to run on one node, so every job gets this much.
    all.set_path("OMPI_MCA_plm_rsh_agent", job.run_file("ranq-ssh"));
    all.set_path("PRTE_MCA_plm_ssh_agent", job.run_file("ranq-ssh"));
    if nix::unistd::geteuid().is_root() {
        all.set("OMPI_ALLOW_RUN_AS_ROOT", 1);
        all.set("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", 1);
    }
    if job.launch() != Launch::Ranks {
        set_open_mpi(all, job, peers, chosen);
        set_hydra(all, job, own);
    }
}

fn set_open_mpi(all: &mut Variables, job: &Job, peers: &[Peer], chosen: &Variables) {
    // Open MPI 5 hangs on nodes that share a host name. On one machine it can start all the
    // ranks itself, and each rank's wrapper then finds its own node's supervisor.
    fn kernel_and_name(peer: &Peer) -> (Option<&str>, &str) {
        (peer.machine.split(' ').next(), &peer.host_name)
    }
    let one_machine =
        peers.windows(2).all(|pair| kernel_and_name(&pair[0]) == kernel_and_name(&pair[1]));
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
    if !job.is_alone() {
        let mut settings = all.clone();
        settings.0.extend(chosen.0.clone());
        set_open_mpi_interfaces(all, job, peers, &open_mpi_conf::own_settings(job, &settings));
    }
}

/// mpirun copies these to every node, so the lists cover all of them. Open MPI aborts if it is
/// given both an include list and an exclude list, so none is set where `own_settings` has one.
fn set_open_mpi_interfaces(all: &mut Variables, job: &Job, peers: &[Peer], own_settings: &str) {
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
    for prefix in ["btl_tcp_if", "oob_tcp_if"].into_iter().filter(|it| !own_settings.contains(it)) {
        all.set(&format!("OMPI_MCA_{prefix}_{kind}"), &names);
    }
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

/// For a rank that is offered both PMI and PMIx.
pub fn set_direct_launch(all: &mut Variables, job: &Job) {
    // Open MPI 4 takes a rank that its own mpirun did not start for a lone program, unless it sees Slurm.
    if !job.is_for_slurm() {
        all.set("OMPI_MCA_schizo", "ompi");
    }
    // MPICH 5 refuses to choose.
    all.0.entry("MPIR_CVAR_PMI_VERSION".into()).or_insert("1".into());
}

/// What mpirun would have told one of the job's own ranks.
pub fn set_rank_variables(all: &mut Variables, job: &Job, rank: u32) {
    set_direct_launch(all, job);
    let (size, local) = (job.world_size(), rank - job.own_ranks().start);
    for (name, value) in [
        ("COMM_WORLD_RANK", rank),
        ("COMM_WORLD_SIZE", size),
        ("COMM_WORLD_LOCAL_RANK", local),
        ("COMM_WORLD_NODE_RANK", local),
        ("COMM_WORLD_LOCAL_SIZE", job.me().ranks),
        ("UNIVERSE_SIZE", size),
    ] {
        all.set(&format!("OMPI_{name}"), value);
    }
}

/// Whether the job has chosen something that only mpirun would obey, such as how to bind its ranks.
pub fn has_settings_for_mpirun(job: &Job, exported: &Variables) -> bool {
    const STARTS: [&str; 6] = [
        "PRTE_",
        "OMPI_MCA_orte",
        "OMPI_MCA_hwloc",
        "OMPI_MCA_rmaps",
        "OMPI_MCA_plm",
        "OMPI_MCA_mca_base_env",
    ];
    let exported = exported.0.keys().filter_map(|name| name.to_str());
    let mut names = job.assignment.env.keys().map(String::as_str).chain(exported);
    names.any(|name| STARTS.iter().any(|start| name.starts_with(start)))
}

/// First the one that came with the Open MPI on `path`, and last whichever the loader finds.
pub fn pmix_libraries(folder: &Path, path: &OsStr) -> Vec<String> {
    const NAME: &str = "libpmix.so.2";
    let tool = find_program("ompi_info", folder, path).and_then(|tool| tool.canonicalize().ok());
    let prefix = tool.iter().filter_map(|tool| tool.ancestors().nth(2));
    let files =
        prefix.flat_map(|it| ["lib", "lib64", "lib/openmpi"].map(|lib| it.join(lib).join(NAME)));
    files.map(|file| file.to_string_lossy().into()).chain([NAME.into()]).collect()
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
