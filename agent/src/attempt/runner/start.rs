//! All that comes before an attempt's supervisor has its plan.

use super::Runner;
use crate::{
    attempt::{
        cache,
        contain::{self, Contained},
        limits,
        mounts::{self, Mounts},
        record::Note,
        reuse, setup,
        supply::Supply,
        view,
    },
    cause::Cause,
    container::{Kind, Portable},
    supervisor::protocol::Plan,
};
use ranq_proto::v1::{Assignment, Goal, JobPhase, Mount};
use std::{
    pin::pin,
    time::{Duration, Instant},
};
use tokio::sync::watch;

/// A quicker start is not worth a report.
const NOTICEABLE: Duration = Duration::from_millis(100);

impl Runner {
    pub(super) async fn start(&mut self, killing: &watch::Sender<()>) -> Result<(), Cause> {
        self.log("starts here");
        let started = Instant::now();
        if !self.assignment.refusal.is_empty() {
            return Err(Cause::Setup(self.assignment.refusal.clone()));
        }
        // It listens from now, so that the others do not take a long check for its absence.
        let supply = self.open_supply();
        if supply.is_shared() {
            // Or a node that waits for this one's files would be named as the slow one.
            self.say("checking the node".into()).await;
        }
        if let Some(why) = self.node.health.check_before(&self.assignment).await {
            return Err(Cause::Node(format!("was set aside: {why}")));
        }
        let may_reuse = reuse::can_share(&self.assignment) && killing.is_closed();
        if let Some(idle) = may_reuse.then(|| self.registry.idle.take(&self.record)).flatten() {
            (self.connection, self.run_as) = (Some(idle.connection), Some(idle.run_as));
            return Ok(());
        }
        Box::pin(self.start_afresh(killing, supply)).await?;
        // A supervisor says nothing of a short run until it is over.
        if !self.progress.report.activity.is_empty() || started.elapsed() > NOTICEABLE {
            self.progress.report.set_stage(JobPhase::Prep);
            self.progress.report.activity.clear();
            self.send().await;
        }
        Ok(())
    }

    /// Once the goal has moved on, no node of the gang is fetching any more.
    fn open_supply(&self) -> Supply {
        if !self.has_files() {
            return Supply::default();
        }
        let mut orders = self.orders.clone();
        let moved_on = async move { drop(orders.wait_for(|it| it.goal > Goal::Prepare).await) };
        Supply::open(&self.assignment, moved_on)
    }

    fn has_files(&self) -> bool {
        let Assignment { inputs, restore_outputs, job_inputs, .. } = &self.assignment;
        inputs.is_some() || *restore_outputs || job_inputs.iter().any(|it| !it.is_on_storage)
    }

    async fn start_afresh(
        &mut self,
        killing: &watch::Sender<()>,
        supply: Supply,
    ) -> Result<(), Cause> {
        let run_as = setup::account(&self.node, &self.assignment).await?;
        self.run_as = Some(run_as.clone());
        if self.has_files() {
            self.say("fetching files".into()).await;
        }
        setup::lay_out(
            &self.node,
            &self.record,
            &self.assignment,
            &run_as,
            &self.registry.prefetches,
            supply,
        )
        .await?;
        for (path, url) in self.assignment.fetch.clone() {
            self.say(format!("fetching {path}")).await;
            crate::attempt::fetch::fetch(&self.record, &run_as, &path, &url).await?;
        }
        if !self.assignment.slurm.is_empty() {
            let install = || Portable::install(&self.node.helper);
            self.node
                .portable
                .get_or_try_init(install)
                .await
                .map_err(|error| Cause::cannot_set_up(format!("{error:#}")))?;
        }
        killing.closed().await;
        if !self.assignment.mounts.is_empty() || self.assignment.output.is_some() {
            self.progress.report.set_stage(JobPhase::Mounts);
            self.say("mounting storage".into()).await;
            let (mounts, warnings) =
                Mounts::attach(&self.node, &self.record, &self.assignment, &run_as).await?;
            self.mounts.send_replace(mounts.into());
            self.record.write_json(Note::Warnings, &warnings)?;
        }
        let Some(container) = self.assignment.container.clone() else {
            return setup::start_supervisor(&self.node, &self.record);
        };
        self.progress.report.set_stage(JobPhase::Pull);
        self.say("starting its container".into()).await;
        let (node, record, assignment) =
            (self.node.clone(), self.record.clone(), self.assignment.clone());
        let (progress, mut heard) = watch::channel(String::new());
        let mut starting =
            pin!(contain::start(&node, &record, &assignment, &container, &run_as, &progress));
        loop {
            tokio::select! {
            started = &mut starting => return started,
            Ok(()) = heard.changed() => {}
            }
            let activity = heard.borrow_and_update().clone();
            self.say(activity).await;
        }
    }

    pub(super) fn plan(&self) -> Option<Plan> {
        // The job's account can read its supervisor's memory, and these hold keys that are not the user's.
        let mut assignment = Assignment {
            mounts: self
                .assignment
                .mounts
                .iter()
                .map(|(variable, mount)| {
                    (variable.clone(), Mount { volume: None, ..mount.clone() })
                })
                .collect(),
            output: None,
            folders: Vec::new(),
            container: None,
            tree: None,
            ..self.assignment.clone()
        };
        let run_as = self.run_as.clone().or_else(|| self.record.read_json(Note::RunAs))?;
        let plan = Plan {
            cache_dir: cache::folder(&self.node.state, &self.assignment, &run_as).to_str()?.into(),
            run_as: Some(run_as.clone()),
            job_dir: self.record.job_dir().to_str()?.into(),
            helper: self.node.helper.to_str()?.into(),
            python_hook: self.node.python_hook.to_str()?.into(),
            end_with_agent: self.node.end_jobs_on_exit,
            ..Plan::default()
        };
        // A supervisor that is reused has all the rest.
        if self.connection.is_some() {
            return Some(Plan { assignment: Some(assignment), ..plan });
        }
        if let Some(Contained::EachRank(words)) = self.record.read_json(Note::Container) {
            for role in &mut assignment.roles {
                role.command = role.command.take().map(|command| Contained::wrap(&words, command));
            }
        }
        let places = mounts::recorded(&self.record)
            .into_iter()
            .map(|mount| (mount.variable, mount.seen_at.to_string_lossy().into()));
        // An image has paths of its own.
        let inherited = setup::inherited().filter(|(name, _)| {
            self.is_contained() && !name.ends_with("PATH") && !name.starts_with('L')
        });
        let cgroup = self.record.cgroup().filter(|_| !self.is_contained());
        let has_slurm = !assignment.slurm.is_empty();
        let program = has_slurm.then(|| Portable::of_this_build(&self.node.helper).ok()).flatten();
        Some(Plan {
            program: program.map(|it| it.entry().to_string_lossy().into()).unwrap_or_default(),
            assignment: Some(assignment),
            cgroup: cgroup.and_then(|cgroup| Some(cgroup.0.to_str()?.into())),
            limits: limits::of(&self.node, &self.record, &self.assignment),
            node_gpus: limits::node_gpus(&self.node),
            hides_other_gpus: matches!(
                self.record.read_json(Note::Container),
                Some(Contained::Whole { runtime, .. }) if runtime.kind != Kind::Apptainer
            ),
            places: places.collect(),
            inherited: inherited
                .chain(self.record.read_json::<Vec<_>>(Note::ImageVariables).unwrap_or_default())
                .collect(),
            in_container: self.is_contained(),
            isolation: view::of(&self.node, &self.record, &self.assignment, &run_as)
                .filter(|_| !self.is_contained()),
            stack_bytes: limits::login_stack_bytes(),
            warnings: self.record.read_json(Note::Warnings).unwrap_or_default(),
            ..plan
        })
    }
}
