//! The time between two CAs.

use super::*;
use crate::core::{model::TokenGrant, policy::access};
use ranq_proto::{Token, TokenKind};

impl Rig {
    /// From the CA `old` to `new`, up to the end of that turn.
    pub(super) fn rotate_ca(&mut self) {
        self.serve_ca("old");
        reactor::on_rotate_ca(&mut self.core, "pem".into(), "key".into(), "new".into()).unwrap();
        self.settle();
    }

    fn serve_ca(&mut self, fingerprint: &str) {
        let blank = Token {
            kind: TokenKind::Login,
            addresses: Vec::new(),
            ca_fingerprint: fingerprint.into(),
            secret: String::new(),
        };
        reactor::on_addresses(&mut self.core, blank);
    }

    fn attend_under(&mut self, fingerprint: &str, attempts: Vec<AttemptId>) {
        let hello = Hello {
            boot_id: "boot".into(),
            address: "127.0.0.2".into(),
            ca_fingerprint: fingerprint.into(),
            attempts,
            ..Hello::default()
        };
        reactor::on_connect(&mut self.core, "n0", hello).unwrap();
        self.settle();
    }

    fn stragglers(&self) -> usize {
        view::ca::stragglers(&self.core.tables).len()
    }
}

#[test]
fn who_comes_before_the_new_ca_is_served_has_not_moved() {
    let (mut rig, hash) = (Rig::new(1), Token::hash_secret("secret"));
    let grant = TokenGrant::Login { user: "ada".into() };
    reactor::on_add_token(&mut rig.core, hash.clone(), grant, None, None).unwrap();
    rig.rotate_ca();
    // A refresh that began before the rotation ends after it.
    rig.serve_ca("old");
    rig.attend_under("old", Vec::new());
    reactor::on_token_used(&mut rig.core, &hash, "old");
    assert_eq!(rig.stragglers(), 2);

    rig.serve_ca("new");
    reactor::on_renew(&mut rig.core, "n0", "new key".into()).unwrap();
    rig.attend_under("new", Vec::new());
    reactor::on_token_used(&mut rig.core, &hash, "new");
    assert_eq!(rig.stragglers(), 0);
}

#[test]
fn a_node_that_has_renewed_since_the_backup_keeps_its_jobs() {
    let mut rig = Rig::new(1);
    let job = rig.submit("");
    rig.rotate_ca();
    let (mut backup, backup_at) = (rig.store.load().unwrap().unwrap(), Time(rig.now));
    rig.now += 2000;
    backup.cluster = backup.cluster.restored("second".into(), backup_at, Time(rig.now));
    rig.core = reactor::on_start(settings(), backup, Time(rig.now));
    rig.serve_ca("new");

    reactor::on_unknown_node(&mut rig.core, "n0", "default", "new key", backup_at + Millis(1000));
    access::authenticate_node(&rig.core.tables, "n0", "new key").unwrap();
    let running = rig.attempts_of(job);
    rig.attend_under("new", running.clone());
    reactor::on_key_shown(&mut rig.core, "n0", "new key").unwrap();
    assert_eq!(rig.core.tables.node("n0").unwrap().attempts(), running);
    assert_eq!((running.len(), rig.stragglers()), (1, 0));
    assert!(access::authenticate_node(&rig.core.tables, "n0", "n0").is_err());
}
