//! Starts an agent.

use crate::{
    account,
    attempt::{self, Registry},
    cgroup::{Cgroup, Parent},
    clock,
    container::Images,
    hardware::{self, InspectOptions},
    health::{self, Health},
    http,
    identity::{self, Identity},
    isolation::Abilities,
    main_loop,
    member::Member,
    network,
    node::{Node, Shared},
    node_prep, own_log, session,
    state_dir::StateDir,
    storage::{self, Volumes},
};
use anyhow::{Result, bail, ensure};
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use ranq_monitor::Http;
use ranq_proto::{
    random_hex,
    v1::{Feature, Hardware, Hello},
};
use std::{net::IpAddr, path::PathBuf, sync::Arc, time::Duration};
use tokio::sync::mpsc;

const HOUSEKEEPING: Duration = Duration::from_secs(30);

#[derive(clap::Parser, Debug)]
pub struct Options {
    /// Folder for this node's identity and its jobs
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// File with a token from `ranq token create`; needed until the node has joined
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The node's name [default: the host name]
    #[arg(long)]
    name: Option<String>,
    /// Where other nodes reach this one [default: the address that leads to the scheduler]
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// Address for /metrics, /healthz and /readyz, or `off` [default: 127.0.0.1:7402]
    #[arg(long, value_name = "ADDR")]
    http: Option<String>,
    /// A cgroup delegated for jobs, in which limits can be enforced, such as /system.slice/ranq-jobs.service
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// The time between looks at the GPUs, the fabric and the disk
    #[arg(long, value_name = "TIME", default_value = "5s")]
    check_interval: ranq_spec::Duration,
    /// How long each try to mount a storage may take
    #[arg(long, value_name = "TIME", default_value = "60s")]
    mount_timeout: ranq_spec::Duration,
    /// A label that jobs can ask for; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_delimiter = ',', value_parser = label)]
    label: Vec<(String, String)>,
    /// Offer this many CPUs [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    cpus: Option<u32>,
    /// Run every job under this account [default: each user's own]
    #[arg(long, value_name = "ACCOUNT")]
    run_as: Option<String>,
    /// Shell text that reboots this machine, for `ranq node reboot` [default: none, which refuses that]
    #[arg(long, value_name = "COMMAND", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    reboot_command: Option<String>,
    /// For tests: tell the scheduler this file's text as the boot id
    #[arg(long, hide = true, value_name = "FILE")]
    boot_id_file: Option<PathBuf>,
    #[command(flatten)]
    inspect: InspectOptions,
    /// For local clusters: of the machine's GPUs dealt out to COUNT nodes, offer those of node INDEX
    #[arg(long, hide = true, num_args = 2, value_names = ["INDEX", "COUNT"])]
    gpu_share: Vec<usize>,
    /// For `ranq run --local`: jobs do not outlive this process
    #[arg(long, hide = true)]
    end_jobs_on_exit: bool,
}

fn label(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    ranq_spec::check_labels(&[(name.into(), value.into())].into())
        .map(|()| (name.into(), value.into()))
}

/// Runs until `stop` resolves, or the scheduler disowns the node. Jobs outlive a stop, unless the
/// whole machine is going down.
pub async fn run(options: Options, stop: impl Future<Output = ()>) -> Result<()> {
    let (state, _lock) = StateDir::open(&options.state)?;
    own_log::begin(&state);
    let result = run_in(state, options, stop).await;
    own_log::end(&result);
    result
}

async fn run_in(state: StateDir, options: Options, stop: impl Future<Output = ()>) -> Result<()> {
    let mut stop = std::pin::pin!(stop);
    let run_as = account::fixed(options.run_as.as_deref())?;
    if let Some(address) = options.address {
        ensure!(
            network::interfaces(address).0.is_some(),
            "--address {address} is on none of this machine's interfaces"
        );
    }
    let cgroup = options
        .cgroup
        .as_deref()
        .map(Parent::delegated)
        .transpose()?
        .flatten()
        .or_else(Parent::own);
    cgroup.iter().for_each(Parent::remove_abandoned);
    let http = Http::bind(options.http.as_deref(), "127.0.0.1:7402").await?;
    let (token_file, name) = (options.token_file.as_deref(), options.name.as_deref());
    let identity = tokio::select! {
        identity = Identity::load_or_join(&state, token_file, name, attempt::end_all(&state)) => identity?,
        () = &mut stop => return Ok(()),
    };
    let boot_id =
        options.boot_id_file.as_ref().map_or_else(clock::boot_id, std::fs::read_to_string)?;
    let hello = Hello {
        version: env!("CARGO_PKG_VERSION").into(),
        instance: random_hex(8)?,
        boot_id: boot_id.clone(),
        can_reboot: options.reboot_command.is_some(),
        labels: options.label.iter().cloned().collect(),
        // A feature is added to the API together with the agent's support for it.
        features: Feature::all().collect(),
        machine: identity.machine.clone(),
        join_token: identity.join_token.clone(),
        http_address: http.address().map(|address| address.to_string()).unwrap_or_default(),
        ..Hello::default()
    };
    let has_accounts = run_as.as_ref().is_none_or(|it| it.uid != nix::unistd::geteuid().as_raw());
    // `--run-as` with the agent's own account, as under `ranq up`, asks for that account's view.
    let isolation = (has_accounts || options.run_as.is_none()).then(Abilities::find);
    if has_accounts {
        crate::oom::spare_agent();
    }
    let (health, legacy_unit) = (
        health_settings(&options, &state, &identity, has_accounts),
        options.cgroup.as_deref().and_then(Cgroup::of_legacy_unit),
    );
    let volumes = storage::Settings {
        interval: health.interval,
        probe_timeout: Duration::from_millis(options.inspect.probe.probe_timeout.millis()),
        mount_timeout: Duration::from_millis(options.mount_timeout.millis()),
        boot_id: boot_id.clone(),
        home: cgroup.as_ref().and_then(|parent| parent.holder.clone()).or(legacy_unit.clone()),
        fault_changed: Default::default(),
    };
    let helper = state.install_helper()?;
    let member = Member::new(&identity)?;
    let node = Arc::new(Node {
        health: Arc::new(Health::new(health, &boot_id)),
        volumes: Volumes::restore(state.clone(), volumes).await,
        images: Images::new(&state),
        fetched: Arc::new(attempt::Fetched::new(&state)),
        warm: Default::default(),
        portable: Default::default(),
        transfers: Default::default(),
        legacy_unit,
        isolation,
        python_hook: crate::python_hook::install(&helper)?,
        helper,
        data: member.connect(),
        end_jobs_on_exit: options.end_jobs_on_exit,
        reboot_command: options.reboot_command.clone(),
        boot_id,
        cgroup,
        run_as,
        state,
        identity: member,
    });

    let ((events, heard), shared) = (mpsc::channel(64), Shared::default());
    let registry = Arc::new(Registry::new(&node.state)?);
    let sources = http::Sources {
        health: node.health.clone(),
        connected: shared.connected.subscribe(),
        is_drained: shared.is_drained.subscribe(),
        attempts: shared.attempts.subscribe(),
    };
    // Unlike `join!`, this polls only the task that was woken, and the first is woken for every report.
    let work = FuturesUnordered::from_iter([
        main_loop::serve(node.clone(), registry.clone(), &shared, heard).boxed_local(),
        node_prep::keep_prepared(&node, &node.identity.name, &shared).boxed_local(),
        node.volumes.keep_watch(&node.health).boxed_local(),
        node.images.pull_ahead(&node.health).boxed_local(),
        node.health.keep_watch().boxed_local(),
        node.identity.keep_up(identity, &node.state).boxed_local(),
        http.serve(http::routes(sources)).boxed_local(),
        keep_house(&node.state, &registry).boxed_local(),
        attempt::keep_room(&node).boxed_local(),
        node.warm.keep_one(node.end_jobs_on_exit).boxed_local(),
    ]);
    let refusal = tokio::select! {
        refusal = session::keep_open(&node, hello, options.address, events) => refusal?,
        _ = work.count() => bail!("the agent has stopped"),
        () = async { stop.await; hand_jobs_back(&node, &shared).await } => return Ok(()),
    };
    attempt::end_all(&node.state).await;
    bail!("{}; {}", refusal.message(), identity::way_out(&node.state))
}

/// At a shutdown, stays until the jobs have saved and been collected, or systemd's patience ends.
async fn hand_jobs_back(node: &Node, shared: &Shared) {
    let mut attempts = shared.attempts.subscribe();
    if *attempts.borrow() == 0 {
        return;
    }
    let mut ask = crate::tool::command("systemctl");
    ask.arg("is-system-running");
    if crate::tool::run(ask, Duration::from_secs(5))
        .await
        .is_err_and(|failed| failed.output.trim() == "stopping")
    {
        tracing::warn!("the machine is shutting down, so its jobs are stopped and handed back");
        node.health.note_shutdown();
        let _ = attempts.wait_for(|&attempts| attempts == 0).await;
    }
}

fn health_settings(
    options: &Options,
    state: &StateDir,
    identity: &Identity,
    has_accounts: bool,
) -> health::Settings {
    let fixed = hardware::fixed_parts();
    health::Settings {
        inspect: options.inspect.clone(),
        fixed: Hardware { cpus: options.cpus.unwrap_or(fixed.cpus), ..fixed },
        interval: Duration::from_millis(options.check_interval.millis().max(50)),
        gpu_share: options.gpu_share.first().copied().zip(options.gpu_share.get(1).copied()),
        node_name: identity.name.clone(),
        state: state.clone(),
        passage: has_accounts.then(|| state.jobs()),
    }
}

async fn keep_house(state: &StateDir, registry: &Registry) {
    loop {
        registry.prefetches.remove_expired();
        attempt::tidy_retired(state).await;
        tokio::time::sleep(HOUSEKEEPING).await;
    }
}
