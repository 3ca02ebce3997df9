//! Users who reach into the job: their commands, their ports, and an interactive job's console.

use super::{Child, Life};
use crate::{
    cause::Cause,
    process::{self, Family, Process},
    shell,
    supervisor::{
        programs::Unstarted,
        protocol::TunnelRequest,
        streams::resize,
        tunnel::{Tunnel, UserCommand, refuse},
    },
};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use ranq_proto::v1::{Command, Exit, Terminal, TunnelOpened, tunnel_target::To};
use std::{io, rc::Rc};
use tokio::{
    net::UnixStream,
    sync::{Mutex, oneshot, watch},
    task::spawn_local,
};

/// As long as a scheduler may be away for an upgrade.
const DESERTED_MINUTES: u64 = 30;

#[derive(Default)]
pub struct Tunnels {
    /// Held by each tunnel that has a command's output left to pass on.
    talking: Rc<()>,
    console: Option<Console>,
    /// On the job's clock. Set from when an interactive job could start until its command ends.
    last_attached_ms: Option<u64>,
}

struct Console {
    pid: Pid,
    process: Rc<Mutex<UserCommand>>,
    is_terminal: bool,
    exited: watch::Sender<Option<Exit>>,
    /// Dropping it sends the present user away.
    user: Option<oneshot::Sender<()>>,
}

/// Hangs a command up whose user has gone.
struct HangUp(Pid, watch::Receiver<Option<Exit>>);

impl Drop for HangUp {
    fn drop(&mut self) {
        // Once it is reaped, its number may be another's.
        if self.1.borrow().is_none() && self.1.has_changed().is_ok() {
            let _ = killpg(self.0, Signal::SIGHUP);
        }
    }
}

impl Tunnels {
    pub fn are_talking(&self) -> bool {
        Rc::strong_count(&self.talking) > 1
    }

    /// Whether the job's command is still to be started, by its first user.
    pub fn is_awaited(&self) -> bool {
        self.last_attached_ms.is_some() && self.console.is_none()
    }

    pub fn console_exited(&mut self, exit: Exit) {
        self.last_attached_ms = None;
        if let Some(console) = &self.console {
            console.exited.send_replace(Some(exit));
        }
    }
}

impl Life {
    pub(super) fn await_console(&mut self) {
        self.tunnels.last_attached_ms = Some(self.job_ms());
    }

    /// So that a closed laptop does not hold its nodes for ever.
    pub(super) fn watch_console(&mut self) {
        let (now_ms, Tunnels { console, last_attached_ms, .. }) =
            (self.job_ms(), &mut self.tunnels);
        let Some(last_ms) = last_attached_ms else { return };
        let user = console.as_ref().and_then(|console| console.user.as_ref());
        if user.is_some_and(|user| !user.is_closed()) {
            *last_ms = now_ms;
            self.report.activity.clear();
        } else if now_ms - *last_ms < DESERTED_MINUTES * 60_000 {
            let job = self.report.id.unwrap_or_default().job;
            self.report.activity = format!("waiting for `ranq attach {job}`");
        } else {
            let detail = format!("had no one attached for {DESERTED_MINUTES} minutes");
            let hung_up = Some(Exit::by_signal(Signal::SIGHUP as i32));
            self.fail(Cause::Rank { rank: 0, exit: hung_up, detail });
        }
    }

    /// An interactive shell would ignore the stop signal, so what it runs gets that instead.
    pub(super) fn mains_behind_console(&self) -> Option<Vec<Process>> {
        let console = self.tunnels.console.as_ref().filter(|console| console.is_terminal)?;
        // By its name now, since it may have become something else with `exec`.
        let is_shell = process::is_shell(&Process::find(console.pid.as_raw())?.name())
            && self.job().argv_of(0).iter().skip(1).all(|flag| flag.starts_with('-'));
        is_shell.then(|| Family::now().take_children(console.pid.as_raw()))
    }

    pub(super) fn receive(&mut self, request: TunnelRequest, agent: UnixStream) {
        let target = request.target.unwrap_or_default();
        let opened = TunnelOpened {
            node: self.job().me().name,
            attempt: self.report.id.unwrap_or_default().number,
        };
        if request.attempt != self.report.id || self.lifecycle.is_finishing() {
            return refuse(agent, "the job has ended there");
        } else if self.lifecycle.is_paused() {
            return refuse(agent, "the job is paused until its node has a lease; try again");
        } else if !self.job().own_ranks().contains(&target.rank) {
            return refuse(agent, "that rank is on another node");
        }
        match target.to {
            Some(To::Command(command)) => {
                self.run_user_command(agent, opened, target.rank, &command, target.terminal)
            }
            Some(To::Console(_)) => self.attach(agent, opened, target.terminal),
            Some(To::Port(port)) => {
                let own = self.job().address();
                spawn_local(Tunnel::serve(agent, async move |tunnel| {
                    tunnel.forward(own, port as u16, opened).await
                }));
            }
            None => refuse(agent, "the job's supervisor is too old for this"),
        }
    }

    fn run_user_command(
        &mut self,
        agent: UnixStream,
        opened: TunnelOpened,
        rank: u32,
        command: &Command,
        terminal: Option<Terminal>,
    ) {
        let is_shell = *command == Command::default();
        let argv = if is_shell { vec![shell::shell().into()] } else { shell::argv(command) };
        let (pid, streams) = match self.launcher.start_user_command(rank, &argv, terminal.as_ref())
        {
            Ok(started) => started,
            Err(Unstarted { exit, detail }) => {
                let line_end = if terminal.is_some() { "\r\n" } else { "\n" };
                let detail = format!("ranq: the command {detail}{line_end}");
                spawn_local(Tunnel::serve(agent, async move |tunnel| {
                    tunnel.tell_of_failure(opened, detail, exit).await
                }));
                return;
            }
        };
        let ((exited, exit), talking) = (watch::channel(None), self.tunnels.talking.clone());
        self.started(Ok(pid), Child::UserCommand(exited));
        let hang_up = HangUp(pid, exit.clone());
        spawn_local(Tunnel::serve(agent, async move |tunnel| {
            let _held = (talking, hang_up);
            tunnel.talk_to(&mut UserCommand { streams, exit }, opened).await
        }));
    }

    fn attach(&mut self, agent: UnixStream, opened: TunnelOpened, terminal: Option<Terminal>) {
        if self.tunnels.is_awaited() && self.stopping.is_none() {
            self.start_console(terminal.as_ref());
        }
        let Some(console) = &mut self.tunnels.console else {
            return refuse(agent, "the job's command is not running");
        };
        // Bytes that a broken connection has lost would go unnoticed in a pipe.
        if console.user.is_some() && !console.is_terminal {
            return refuse(agent, "the job began with no terminal, so it takes no second user");
        }
        let (user, replaced) = oneshot::channel();
        console.user = Some(user);
        let hang_up =
            (!console.is_terminal).then(|| HangUp(console.pid, console.exited.subscribe()));
        let (process, talking) = (console.process.clone(), self.tunnels.talking.clone());
        spawn_local(Tunnel::serve(agent, async move |tunnel| {
            let _held = (talking, hang_up);
            let talk = async {
                let mut process = process.lock().await;
                terminal.inspect(|terminal| resize(&process.streams.stdout, terminal));
                tunnel.talk_to(&mut process, opened).await
            };
            tokio::select! {
                talked = talk => talked,
                _ = replaced => Err(io::Error::other("the job was attached from elsewhere")),
            }
        }));
    }

    fn start_console(&mut self, terminal: Option<&Terminal>) {
        let started = self.launcher.start_user_command(0, &self.job().argv_of(0), terminal);
        let started = started.map(|(pid, streams)| {
            let ((exited, exit), is_terminal) = (watch::channel(None), streams.is_terminal());
            let process = Rc::new(Mutex::new(UserCommand { streams, exit }));
            self.tunnels.console = Some(Console { pid, process, is_terminal, exited, user: None });
            pid
        });
        self.started(started, Child::Rank(0));
    }
}
