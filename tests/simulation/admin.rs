//! An admin's orders: those that write the other kinds of row, those of a pool's policy, and rollouts.

use crate::world::{Flaw, Scene};
use ranq_proto::v1::{AddWindowRequest, SecretName};
use ranq_scheduler::core::{
    Core,
    model::{Caller, Millis, Refusal, Storage, TokenGrant},
    reactor,
};
use ranq_spec::{Command, Document, Pool};

const GUEST: &str = "guest";
/// A prep that starts with this fails on every node.
pub const BAD: &str = "bad";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    AddGuest,
    /// With their token and their secret.
    RemoveGuest,
    AddStorage,
    RemoveStorage,
    LabelPool(u8),
    SetTopology,
    /// For the pool, or for the node of this number. The times are seconds.
    PlanWindow {
        node: Option<usize>,
        ahead: i64,
        length: u64,
    },
    RemoveWindow(u64),
    /// One of a few, so that some are undone.
    GoodPrep(u8),
    /// Each has a script of its own.
    BadPrep,
    RebootAll,
    CancelReboot,
    ResumeRollout,
}

impl Order {
    pub fn any(random: &mut fastrand::Rng) -> Self {
        use Order::*;
        let label = LabelPool(random.u8(..));
        random.choice([AddGuest, RemoveGuest, AddStorage, RemoveStorage, label]).unwrap()
    }

    pub fn of_policy(random: &mut fastrand::Rng, nodes: usize) -> Self {
        let node = random.bool().then(|| random.usize(..nodes));
        let plan = Self::PlanWindow { node, ahead: random.i64(0..25), length: random.u64(1..15) };
        let remove = Self::RemoveWindow(random.u64(1..4));
        random.choice([Self::SetTopology, Self::SetTopology, plan, plan, remove]).unwrap()
    }

    pub fn any_rollout(random: &mut fastrand::Rng) -> Self {
        use Order::*;
        let good = GoodPrep(random.u8(..3));
        random.choice([good, good, BadPrep, BadPrep, RebootAll, CancelReboot]).unwrap()
    }

    /// It may be given twice, and may then be refused.
    pub fn give(self, core: &mut Core, scene: &mut Scene) {
        let refusal = self.try_to_give(core, scene).err();
        assert!(!matches!(refusal, Some(Refusal::Impossible(_))), "{refusal:?}");
    }

    fn try_to_give(self, core: &mut Core, scene: &mut Scene) -> Result<(), Refusal> {
        let admin = Caller::new("admin", true);
        let read = |text: &str| Document::from_bytes("file", text.as_bytes()).unwrap();
        let file = core.tables().pools["default"].spec.clone();
        let with_prep = |script| Pool { prep: Some(Command::Script(script)), ..file.clone() };
        let nodes = core.tables().nodes.names_where(|node| !node.boot_id.is_empty());
        match self {
            Self::AddGuest => {
                reactor::on_add_user(core, GUEST, false, None)?;
                let grant = TokenGrant::Login { user: GUEST.into() };
                reactor::on_add_token(core, "hash".into(), grant, Some(Millis::minutes(1)), None)?;
                let (t, name) = (core.tables(), SecretName { name: "KEY".into(), owner: None });
                let (value, guest) = (t.settings.vault.seal("value").unwrap(), t.caller(GUEST)?);
                reactor::on_set_secret(core, &name, value, &guest)
            }
            Self::RemoveGuest => reactor::on_remove_user(core, GUEST, &admin),
            Self::AddStorage => {
                let spec = read("{name: data, source: /data}").parse().unwrap();
                reactor::on_add_storage(core, Storage { spec, key: None, revision: "1".into() })
            }
            Self::RemoveStorage => reactor::on_remove_storage(core, "data", &admin),
            Self::SetTopology => {
                let spec = read("{name: default, topology: [rack], default_memory: 6G}").parse();
                reactor::on_apply_pool(core, Pool { prep: file.prep, ..spec.unwrap() }, &admin)
            }
            Self::PlanWindow { node, ahead, length } => {
                let request = AddWindowRequest {
                    pool: node.is_none().then(|| "default".into()),
                    nodes: node.iter().map(|number| format!("n{number}")).collect(),
                    starts_at: Some((core.tables().now + Millis::seconds(ahead)).timestamp()),
                    length_ms: 1000 * length,
                    reason: String::new(),
                };
                reactor::on_add_window(core, &request).map(drop)
            }
            Self::RemoveWindow(id) => reactor::on_remove_window(core, id),
            Self::LabelPool(rack) => {
                let labels = [("rack".into(), format!("r{rack}"))].into();
                reactor::on_apply_pool(core, Pool { labels, ..file }, &admin)
            }
            Self::GoodPrep(number) => {
                let spec = with_prep(format!("good {number}"));
                let rollout_batch = Some(u32::from(number) + 1);
                reactor::on_apply_pool(core, Pool { rollout_batch, ..spec }, &admin)
            }
            // A pool that no node has joined has none to try it on.
            Self::BadPrep if nodes.len() < 2 => Ok(()),
            Self::BadPrep => {
                let spec = with_prep(format!("{BAD} {}", scene.random.u64(..)));
                reactor::on_apply_pool(core, spec, &admin)?;
                if scene.has(Flaw::ChangesGoToAllNodesAtOnce) {
                    reactor::on_roll_out_at_once(core, "default")?;
                }
                Ok(())
            }
            Self::ResumeRollout => reactor::on_resume_rollouts(core, "default"),
            Self::RebootAll => reactor::on_reboot(core, &nodes).map(drop),
            Self::CancelReboot => reactor::on_cancel_reboot(core, &nodes).map(drop),
        }
    }
}
