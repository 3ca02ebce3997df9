//! Signs the nodes' certificates, and replaces the CA.

use super::{Reply, Services, credential::Credential};
use crate::{
    authority::Authority,
    core::{
        model::{Act, Time},
        reactor, view,
    },
};
use ranq_proto::{
    count,
    v1::{Ca, EventKind},
};
use tonic::Status;

fn internal(error: anyhow::Error) -> Status {
    Status::internal(format!("{error:#}"))
}

impl Services {
    /// Returns the certificate, and its key's hash.
    pub(super) fn sign(
        &self,
        name: &str,
        pool: &str,
        now: Time,
        signing_request_pem: &str,
    ) -> Result<(String, String), Status> {
        let signed =
            self.signpost.posted().authority.sign_node(name, pool, now, signing_request_pem);
        signed.map_err(|why| {
            Status::invalid_argument(format!("the signing request is unusable: {why}"))
        })
    }

    pub(super) async fn renew(
        &self,
        credential: Credential,
        signing_request_pem: &str,
    ) -> Result<String, Status> {
        let caller = credential.clone();
        let look = self.engine.call(move |state| {
            let node = state.tables().node(caller.node(state)?)?;
            Ok((node.name.clone(), node.pool.clone(), state.tables().now))
        });
        let (name, pool, now) = look.await?;
        let (certificate_pem, key_hash) = self.sign(&name, &pool, now, signing_request_pem)?;
        let renew = self.engine.call(move |state| {
            credential.node(state)?;
            reactor::on_renew(&mut state.core, &name, key_hash)?;
            reactor::on_certified(&mut state.core, &name, None);
            Ok(())
        });
        renew.await.map(|()| certificate_pem)
    }

    pub(super) async fn ca(&self, credential: Credential) -> Reply<Ca> {
        self.gate.review().await;
        let posted = self.signpost.posted();
        let look = self.as_admin(credential.sign(()), move |core, _, ()| {
            Ok(Ca {
                fingerprint: posted.authority.fingerprint.clone(),
                old_fingerprint: posted.old_authority.as_ref().map(|it| it.fingerprint.clone()),
                stragglers: view::ca::stragglers(core.tables()),
            })
        });
        look.await
    }

    pub(super) async fn rotate(&self, credential: Credential) -> Reply<Ca> {
        let (certificate, key) = Authority::generate().map_err(internal)?;
        let fingerprint = Authority::load(&certificate, &key).map_err(internal)?.fingerprint;
        let rotate = self.as_admin(credential.sign(()), move |core, by, ()| {
            reactor::on_rotate_ca(core, certificate, key, fingerprint.clone())?;
            let what = format!("made a new CA, {fingerprint:.16}");
            reactor::on_act(core, &by, Act::new(EventKind::CaChanged, what));
            Ok(())
        });
        rotate.await?;
        self.signpost.refresh().await.map_err(internal)?;
        self.ca(credential).await
    }

    pub(super) async fn retire(&self, credential: Credential, force: bool) -> Reply<Ca> {
        let retire = self.as_admin(credential.sign(()), move |core, by, ()| {
            let what = match reactor::on_retire_ca(core, force)? {
                0 => "retired the old CA".into(),
                nodes => format!("retired the old CA, and so shut out {}", count(nodes, "node")),
            };
            reactor::on_act(core, &by, Act::new(EventKind::CaChanged, what));
            Ok(())
        });
        retire.await?;
        self.signpost.refresh().await.map_err(internal)?;
        self.ca(credential).await
    }
}
