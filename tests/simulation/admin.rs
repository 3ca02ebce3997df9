//! An admin's orders: those that write the other kinds of row, and those of a pool's policy.

use ranq_proto::v1::{AddWindowRequest, SecretName};
use ranq_scheduler::core::{
    Core,
    model::{Caller, Millis, Refusal, Storage, TokenGrant},
    reactor,
};
use ranq_spec::Document;

const GUEST: &str = "guest";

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

    /// It may be given twice, and may then be refused.
    pub fn give(self, core: &mut Core) {
        let refusal = self.try_to_give(core).err();
        assert!(!matches!(refusal, Some(Refusal::Impossible(_))), "{refusal:?}");
    }

    fn try_to_give(self, core: &mut Core) -> Result<(), Refusal> {
        let admin = Caller::new("admin", true);
        let read = |text: &str| Document::from_bytes("file", text.as_bytes()).unwrap();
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
                reactor::on_apply_pool(core, spec.unwrap(), &admin)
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
                let spec = read(&format!("{{name: default, labels: {{rack: r{rack}}}}}")).parse();
                reactor::on_apply_pool(core, spec.unwrap(), &admin)
            }
        }
    }
}
