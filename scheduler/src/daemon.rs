//! Starts and stops a scheduler.

use crate::{
    Location,
    clock::Clock,
    core::{
        model::{Millis, PowerCommand, Settings, TaskId},
        reactor,
    },
    data::Data,
    engine::{Engine, Outlets},
    history::History,
    links::Links,
    services::{self, Gate, Retention, Services},
    signpost::Signpost,
    state::State,
    state_dir::StateDir,
    store::{Store, index_old_jobs},
    watchers::Watchers,
    webhook,
};
use anyhow::{Context, Result, anyhow};
use nix::net::if_::InterfaceFlags;
use ranq_monitor::Http;
use ranq_proto::Token;
use ranq_spec::{Duration, Size};
use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time,
};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
    task::spawn_blocking,
};

/// The commands of a whole pool fit, so that the engine need not wait.
const SAVE_QUEUE_LENGTH: usize = 16_384;
const POWER_QUEUE_LENGTH: usize = 16_384;
const TICK: time::Duration = time::Duration::from_millis(250);
/// For the extended leases to reach the agents. Followers' streams would never close by themselves.
const LAST_WORDS: time::Duration = time::Duration::from_millis(500);

#[derive(clap::Parser, Clone)]
pub struct Options {
    #[command(flatten)]
    pub location: Location,
    /// Address for gRPC
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7400")]
    pub(crate) listen: String,
    /// HOST[:PORT] that tokens send nodes and users to; may be repeated [default: from --listen]
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    advertise: Vec<String>,
    /// Address for /metrics, /healthz, /readyz and /targets, or `off` [default: 127.0.0.1:7401]
    #[arg(long, value_name = "ADDR")]
    pub(crate) http: Option<String>,
    /// How long a node's ranks run on after it loses the scheduler
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = lease)]
    lease: Duration,
    /// Most that is kept of each rank's stdout, and of its stderr
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = log_limit)]
    log_limit: Size,
    /// Most that is collected from a job's working folder on each node
    #[arg(long, value_name = "SIZE", default_value = "32GiB")]
    work_limit: Size,
    /// How long nodes keep the files that were not collected [default: until they are fetched or removed]
    #[arg(long, value_name = "TIME")]
    keep_on_node: Option<Duration>,
    /// Remove each job, with its logs and files, this long after its end [default: only `ranq rm` does]
    #[arg(long, value_name = "TIME")]
    keep_jobs: Option<Duration>,
    /// Refuse new jobs from a user whose files here take more than this [default: no limit]
    #[arg(long, value_name = "SIZE")]
    quota: Option<Size>,
    /// Post ended jobs and unhealthy nodes here as JSON; give it in --config, out of sight of `ps` [default: none]
    #[arg(long, value_name = "URL")]
    webhook: Option<String>,
}

fn lease(text: &str) -> Result<Duration, String> {
    let lease: Duration = text.parse()?;
    if lease < Duration::from_secs(1) {
        Err("a lease must be at least 1s".into())
    } else {
        Ok(lease)
    }
}

fn log_limit(text: &str) -> Result<Size, String> {
    let limit: Size = text.parse()?;
    if limit < Size(64 << 10) { Err("the limit must be at least 64KiB".into()) } else { Ok(limit) }
}

impl Options {
    /// Whether the flags that clap must not quote can be understood.
    pub fn check(&self) -> Result<()> {
        self.location.check().and_then(|()| self.webhook().map(drop))
    }

    fn webhook(&self) -> Result<Option<webhook::Receiver>> {
        self.webhook.as_deref().map(webhook::Receiver::from_url).transpose()
    }

    pub(crate) async fn bind_http(&self) -> Result<Http> {
        Http::bind(self.http.as_deref(), "127.0.0.1:7401").await
    }
}

/// The gRPC port, and the addresses that lead to it.
pub(crate) async fn bind(options: &Options) -> Result<(TcpListener, Vec<String>)> {
    let cannot_listen =
        || format!("cannot listen on {}; give another --listen HOST:PORT", options.listen);
    let listener = TcpListener::bind(&options.listen).await.with_context(cannot_listen)?;
    let addresses = advertised(&options.advertise, listener.local_addr()?)?;
    Ok((listener, addresses))
}

/// Runs until `stop` resolves. `ready` is called once it serves or stands by.
pub async fn run(
    options: Options,
    ready: impl FnOnce(),
    stop: impl Future<Output = ()>,
) -> Result<()> {
    if let Some(server) = options.location.server()? {
        return crate::failover::run(options, server, ready, stop).await;
    }
    let scheduler = Scheduler::open(options).await?;
    ready();
    scheduler.serve(stop).await
}

/// A scheduler that has opened its state and its port.
pub struct Scheduler {
    services: Services,
    listener: TcpListener,
    http: Http,
    engine_ended: oneshot::Receiver<Result<()>>,
    tasks_to_save: mpsc::Receiver<TaskId>,
    stacks_to_take: mpsc::Receiver<ranq_proto::v1::AttemptId>,
    power_commands: mpsc::Receiver<PowerCommand>,
    webhook: Option<webhook::Receiver>,
    admin_token: Token,
    state_dir: Arc<StateDir>,
}

impl Scheduler {
    /// On SQLite.
    pub async fn open(options: Options) -> Result<Self> {
        let state_dir = StateDir::lock(&options.location)?;
        let store = state_dir.open_sqlite()?;
        Self::lead(options, state_dir.into(), Box::new(store)).await
    }

    pub(crate) async fn lead(
        options: Options,
        state_dir: Arc<StateDir>,
        store: Box<dyn Store>,
    ) -> Result<Self> {
        let folder = state_dir.clone();
        let load = spawn_blocking(move || {
            let snapshot = folder.load(&*store)?;
            index_old_jobs(&*store).context("cannot index the jobs of an earlier release")?;
            anyhow::Ok((store, snapshot))
        });
        let (store, snapshot) = load.await??;
        let ((listener, own_addresses), http) = (bind(&options).await?, options.bind_http().await?);
        let vault = state_dir.open_vault(&snapshot)?;
        let settings = Settings {
            vault,
            lease: options.lease.into(),
            log_limit_bytes: options.log_limit.0,
            work_limit_bytes: options.work_limit.0,
            range_time: Settings::RANGE_TIME,
            keep_on_node: options.keep_on_node.map_or(Millis::MAX, Millis::from),
        };
        let clock = Clock::start();
        let mut core = reactor::on_start(settings.clone(), snapshot, clock.now());
        let admin_secret = state_dir.admin_secret(&mut core)?;
        let webhook = options.webhook()?;
        webhook::prepare(webhook.as_ref(), &mut core);

        let watchers = Arc::new(Watchers::default());
        let (power, power_commands) = mpsc::channel(POWER_QUEUE_LENGTH);
        let location = options.location.clone();
        let history = spawn_blocking(|| History::open(move || location.open_to_read())).await??;
        let (links, missed) = (Links::default(), Default::default());
        let state = State { core, store, history: history.clone(), links, stopped: false, missed };
        let (changed_files, tasks_to_save) = mpsc::channel(SAVE_QUEUE_LENGTH);
        let (wanted_stacks, stacks_to_take) = mpsc::channel(SAVE_QUEUE_LENGTH);
        let timings = crate::metrics::Timings::new()?;
        let outlets =
            Outlets { watchers: watchers.clone(), power, changed_files, wanted_stacks, timings };
        let (engine, engine_ended) = Engine::start(state, clock, outlets)?;
        // The CA and the admin's token are durable before any file speaks of them.
        if engine.call(|_| Ok(())).await.is_err() {
            return Err(why_ended(engine_ended.await));
        }
        let data = Data::open(&options.location.data(), options.quota.is_some())
            .with_context(|| format!("cannot use {}", options.location.data().display()))?;
        let signpost =
            Signpost::new(engine.clone(), state_dir.clone(), own_addresses, admin_secret).await?;
        let admin_token = signpost.admin_token();
        let services = Services {
            history,
            clock,
            removals: Default::default(),
            input_manifests: Default::default(),
            retention: Retention { keep_jobs: options.keep_jobs, quota: options.quota },
            tickets: Arc::default(),
            save_points: Arc::default(),
            settings: settings.into(),
            gate: Gate::new(engine.clone()),
            engine,
            watchers,
            data,
            signpost,
        };
        tracing::info!(
            "listening on {}; tokens lead to {}",
            listener.local_addr()?,
            admin_token.addresses.join(", ")
        );
        Ok(Self {
            services,
            listener,
            http,
            engine_ended,
            power_commands,
            tasks_to_save,
            stacks_to_take,
            webhook,
            admin_token,
            state_dir,
        })
    }

    pub fn admin_token(&self) -> &Token {
        &self.admin_token
    }

    /// Serves until `stop` resolves, or the state can no longer be saved.
    pub async fn serve(mut self, stop: impl Future<Output = ()>) -> Result<()> {
        let (stop_accepting, stopped) = oneshot::channel();
        let own = self.listener.local_addr()?;
        let serving = services::serve(self.services.clone(), self.listener, async {
            let _ = stopped.await;
        });
        let mut serving = tokio::spawn(serving);
        tokio::select! {
            () = stop => {}
            () = tick(&self.services) => {}
            () = self.services.signpost.keep_fresh() => {}
            () = self.services.keep_house() => {}
            () = self.state_dir.ballast.keep_filled() => {}
            () = self.services.resume_removals() => {}
            () = self.services.make_save_points(self.tasks_to_save) => {}
            () = self.services.take_last_stacks(self.stacks_to_take) => {}
            () = self.services.history.keep_cache_small() => {}
            () = crate::power::run_commands(&self.services.engine, self.power_commands) => {}
            () = crate::verifier::keep_verifying(&self.services, own) => {}
            () = webhook::announce(self.webhook, &self.services) => {}
            () = self.http.serve(crate::http::routes(self.services.engine.clone(), self.services.data.room.clone())) => {}
            ended = &mut self.engine_ended => return Err(why_ended(ended)),
            served = &mut serving => return served?.context("the gRPC server failed"),
        }
        let last = |state: &mut State| {
            reactor::on_stop(&mut state.core);
            state.stopped = true;
        };
        self.services.engine.tell(last).await;
        self.engine_ended.await.context("the scheduler's core failed")??;
        let _ = stop_accepting.send(());
        let _ = tokio::time::timeout(LAST_WORDS, serving).await;
        Ok(())
    }
}

fn why_ended(ended: Result<Result<()>, oneshot::error::RecvError>) -> anyhow::Error {
    ended.ok().and_then(Result::err).unwrap_or_else(|| anyhow!("the scheduler's core failed"))
}

async fn tick(services: &Services) {
    loop {
        tokio::time::sleep(TICK).await;
        services.engine.tell(|state| reactor::on_tick(&mut state.core)).await;
        services.watchers.forget_unwatched();
    }
}

fn advertised(given: &[String], bound: SocketAddr) -> Result<Vec<String>> {
    if given.is_empty() {
        let ip = if bound.ip().is_unspecified() {
            first_own_address(bound.is_ipv6())?
        } else {
            bound.ip()
        };
        return Ok(vec![SocketAddr::new(ip, bound.port()).to_string()]);
    }
    let with_port = |address: &String| {
        let (host, port) = address.rsplit_once(':').unwrap_or((address, ""));
        let is_host = ranq_spec::check_name("host", host.split('.').next().unwrap_or(host)).is_ok()
            && host.is_ascii();
        match address.parse::<IpAddr>() {
            Ok(ip) => Ok(SocketAddr::new(ip, bound.port()).to_string()),
            _ if address.parse::<SocketAddr>().is_ok()
                || (is_host && port.parse::<u16>().is_ok()) =>
            {
                Ok(address.clone())
            }
            _ if is_host && port.is_empty() => Ok(format!("{host}:{}", bound.port())),
            _ => Err(anyhow!("--advertise {address} is not HOST or HOST:PORT")),
        }
    };
    given.iter().map(with_port).collect()
}

fn first_own_address(ipv6_too: bool) -> Result<IpAddr> {
    let usable = nix::ifaddrs::getifaddrs()?
        .filter(|interface| interface.flags.contains(InterfaceFlags::IFF_RUNNING));
    let addresses = usable.filter_map(|interface| {
        let address = interface.address?;
        let v6 = address
            .as_sockaddr_in6()
            .map(|v6| v6.ip())
            .filter(|ip| ipv6_too && !ip.is_unicast_link_local());
        address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip())).or(v6.map(IpAddr::from))
    });
    addresses
        .min_by_key(IpAddr::is_loopback)
        .context("this machine has no address; give --advertise")
}
