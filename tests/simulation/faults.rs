//! What goes wrong, and when. Every fault heals by itself.

use crate::Time;
use crate::{
    network::Way,
    scheduler::Ending,
    world::{Scene, World},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Scheduler(Ending),
    SchedulerFreeze,
    Takeover,
    /// These two show at the scheduler's next start.
    SchedulerClockJump,
    LeaseChange,
    AgentCrash,
    AgentFreeze,
    SupervisorDeath,
    Reboot,
    Wipe,
    Suspend,
    NodeClockJump,
    Partition,
    OneWayPartition,
    WidePartition,
    Delay,
    HalfOpenStream,
    LostMessage,
    RepeatedMessage,
}

const FAULTS: [Fault; 21] = {
    use Fault::*;
    [
        Scheduler(Ending::BeforeCommit),
        Scheduler(Ending::AfterCommit),
        Scheduler(Ending::Clean),
        SchedulerFreeze,
        Takeover,
        SchedulerClockJump,
        LeaseChange,
        AgentCrash,
        AgentFreeze,
        SupervisorDeath,
        Reboot,
        Wipe,
        Suspend,
        NodeClockJump,
        Partition,
        OneWayPartition,
        WidePartition,
        Delay,
        HalfOpenStream,
        LostMessage,
        RepeatedMessage,
    ]
};

/// It takes several of these in a row for a scheduler to lose track of a lease.
const LEASE_FAULTS: [Fault; 7] = [
    Fault::Scheduler(Ending::Clean),
    Fault::Scheduler(Ending::AfterCommit),
    Fault::Takeover,
    Fault::SchedulerClockJump,
    Fault::LeaseChange,
    Fault::AgentCrash,
    Fault::OneWayPartition,
];

/// Each history has only some kinds of fault, so that rare runs of a few kinds come up.
pub struct Weather {
    kinds: Vec<Fault>,
    steps_between: u32,
}

impl Weather {
    pub fn new(random: &mut fastrand::Rng, wanted: &[Fault]) -> Self {
        let mut kinds = wanted.to_vec();
        if kinds.is_empty() && random.u8(..8) == 0 {
            kinds.extend(LEASE_FAULTS);
        } else if kinds.is_empty() {
            let rarity = random.u32(1..=4);
            kinds.extend(FAULTS.into_iter().filter(|_| random.u32(..rarity) == 0));
        }
        Self { kinds, steps_between: random.u32(5..30) }
    }

    pub fn next_fault(&self, scene: &mut Scene) -> Option<Fault> {
        scene.one_in(self.steps_between).then(|| scene.random.choice(&self.kinds).copied())?
    }
}

fn clock_error(scene: &mut Scene) -> Time {
    let most_ms = scene.random.choice([5_000, 3_600_000, 86_400_000]).unwrap();
    scene.random.i64(-most_ms..most_ms)
}

impl World {
    pub fn inject(&mut self, fault: Fault) {
        let Self { scene, schedulers, machines, .. } = self;
        let (now, lease_ms) = (scene.now, schedulers.lease_ms);
        let longest_ms = scene.random.choice([2_000, lease_ms, 5 * lease_ms]).unwrap();
        let until = scene.after(1..longest_ms);
        let cut = |way: &Way| way.cut_until.set(until);
        let index = scene.random.usize(..machines.len());
        let machine = &mut machines[index];
        let stream = machine.agent.as_ref().and_then(|agent| agent.stream.clone());
        trace!(scene, "FAULT {fault:?} ({}, for {} ms)", machine.name, until - now);
        match (fault, &mut schedulers.leader, stream) {
            (Fault::Scheduler(ending), Some(leader), _) => {
                (leader.ending, schedulers.start_at) = (Some(ending), until)
            }
            (Fault::SchedulerFreeze, Some(leader), _) => leader.frozen_until = until,
            (Fault::Takeover, ..) => schedulers.depose(now),
            (Fault::SchedulerClockJump, ..) => {
                (schedulers.wall_offset, scene.witness.clocks_disagree) = (clock_error(scene), true)
            }
            (Fault::LeaseChange, ..) => {
                schedulers.lease_ms = scene.random.choice([4_000, 10_000, 60_000]).unwrap()
            }
            (Fault::AgentCrash, ..) => machine.kill_agent(now, until),
            (Fault::AgentFreeze, ..) => {
                machine.agent.iter_mut().for_each(|agent| agent.frozen_until = until)
            }
            (Fault::SupervisorDeath, ..) => {
                let victim = scene.random.choice(machine.records.values_mut());
                victim.into_iter().for_each(|supervisor| supervisor.die(scene));
            }
            (Fault::Reboot, ..) => machine.reboot(scene, until),
            (Fault::Wipe, ..) => machine.wipe(scene, until),
            (Fault::Suspend, ..) => machine.suspended_until = until,
            (Fault::NodeClockJump, ..) => {
                (machine.wall_offset, scene.witness.clocks_disagree) = (clock_error(scene), true)
            }
            (Fault::Partition, ..) => {
                cut(&machine.route.up);
                cut(&machine.route.down);
            }
            (Fault::OneWayPartition, ..) => {
                cut(if scene.random.bool() { &machine.route.up } else { &machine.route.down })
            }
            (Fault::WidePartition, ..) => {
                let spared = scene.random.bool().then_some(index);
                for (_, machine) in
                    machines.iter().enumerate().filter(|(at, _)| Some(*at) != spared)
                {
                    cut(&machine.route.up);
                    cut(&machine.route.down);
                }
            }
            (Fault::Delay, ..) => {
                let way = if scene.random.bool() { &machine.route.up } else { &machine.route.down };
                way.slow_until.set(until);
                way.delay_ms.set(scene.random.i64(0..12_000));
            }
            (Fault::HalfOpenStream, _, Some(stream)) => {
                let dead_ways = scene.random.u8(1..=3);
                (dead_ways & 1 > 0).then(|| stream.up.die());
                (dead_ways & 2 > 0).then(|| stream.down.die());
            }
            // The agent's messages have no numbers: they are lost only with their stream.
            (Fault::LostMessage, _, Some(stream)) => stream.down.next_copies.set(0),
            (Fault::RepeatedMessage, _, Some(stream)) => match scene.random.bool() {
                true => stream.up.next_copies.set(2),
                false => stream.down.next_copies.set(2),
            },
            _ => {}
        }
    }
}
