//! The cluster's own CA, and the certificates that it signs.

use crate::core::model::Time;
use anyhow::{Context, Result};
use ranq_proto::{SERVER_NAME, crypto_provider, random_hex, server_name_under, sha256_hex};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier},
    sign::CertifiedKey,
};
use std::sync::Arc;
use x509_parser::parse_x509_certificate;

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    der: CertificateDer<'static>,
    pub certificate_pem: String,
    pub fingerprint: String,
}

/// Who a node's certificate says it is. The core decides whether that still holds.
#[derive(PartialEq, Eq, Hash)]
pub struct NodeIdentity {
    pub name: String,
    pub key_hash: String,
    /// These two are all that a restored scheduler knows of a node that joined after its backup.
    pub pool: String,
    pub joined_at: Time,
}

/// These never expire: access ends when the scheduler forgets a node's key.
fn parameters(name: &str, host_names: Vec<String>) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(host_names)?;
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.use_authority_key_identifier_extension = true;
    Ok(parameters)
}

impl Authority {
    /// Returns the certificate and the key, as PEM.
    pub fn generate() -> Result<(String, String)> {
        // Each command makes a handshake, and keys on P-384 make that 3 ms longer.
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let mut parameters =
            parameters(&format!("ranq cluster CA {}", random_hex(4)?), Vec::new())?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok((parameters.self_signed(&key)?.pem(), key.serialize_pem()))
    }

    pub fn load(certificate_pem: &str, key_pem: &str) -> Result<Self> {
        let der = CertificateDer::from_pem_slice(certificate_pem.as_bytes())
            .context("the CA certificate is damaged")?;
        Ok(Self {
            issuer: Issuer::from_ca_cert_pem(certificate_pem, KeyPair::from_pem(key_pem)?)?,
            certificate_pem: certificate_pem.to_owned(),
            fingerprint: sha256_hex(&der),
            der,
        })
    }

    /// A fresh server certificate, good also for the host names that other gRPC clients check.
    fn certify_server(&self, addresses: &[String]) -> Result<Arc<CertifiedKey>> {
        let own_name = server_name_under(&self.fingerprint);
        let hosts = addresses
            .iter()
            .filter_map(|address| Some(address.rsplit_once(':')?.0.trim_matches(['[', ']'])));
        let hosts = hosts.chain([SERVER_NAME, &own_name, "localhost", "127.0.0.1", "::1"]);
        let mut parameters = parameters(SERVER_NAME, hosts.map(String::from).collect())?;
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        // The CA is sent too, since a token has only its fingerprint.
        let chain = vec![parameters.signed_by(&key, &self.issuer)?.into(), self.der.clone()];
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        Ok(CertifiedKey::from_der(chain, key, &crypto_provider())?.into())
    }

    /// It takes the nodes' certificates from this CA and from `old`.
    pub fn server_tls(&self, old: Option<&Self>, addresses: &[String]) -> Result<ServerConfig> {
        let mut roots = RootCertStore::empty();
        old.into_iter().chain([self]).try_for_each(|ca| roots.add(ca.der.clone()))?;
        let nodes = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto_provider());
        let certificates = ServerCertificates {
            name_of_new: server_name_under(&self.fingerprint),
            new: self.certify_server(addresses)?,
            old: old.map(|old| old.certify_server(addresses)).transpose()?,
        };
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(nodes.allow_unauthenticated().build()?)
            .with_cert_resolver(Arc::new(certificates));
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(config)
    }

    /// Takes only the key from the request. Returns the certificate as PEM, and the key's hash.
    pub fn sign_node(
        &self,
        name: &str,
        pool: &str,
        now: Time,
        signing_request_pem: &str,
    ) -> Result<(String, String)> {
        let key = CertificateSigningRequestParams::from_pem(signing_request_pem)?.public_key;
        let mut parameters = parameters(name, Vec::new())?;
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        parameters
            .distinguished_name
            .push(DnType::OrganizationalUnitName, format!("{pool} {}", now.0));
        Ok((
            parameters.signed_by(&key, &self.issuer)?.pem(),
            sha256_hex(&key.subject_public_key_info()),
        ))
    }
}

/// Only a caller who asks for the new CA's certificate is known to trust it.
#[derive(Debug)]
struct ServerCertificates {
    name_of_new: String,
    new: Arc<CertifiedKey>,
    old: Option<Arc<CertifiedKey>>,
}

impl ResolvesServerCert for ServerCertificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let old = self.old.as_ref().filter(|_| hello.server_name() != Some(&self.name_of_new));
        Some(old.unwrap_or(&self.new).clone())
    }
}

impl NodeIdentity {
    /// From a certificate that TLS has verified.
    pub fn of(certificate: &[u8]) -> Option<Self> {
        let (_, certificate) = parse_x509_certificate(certificate).ok()?;
        let name = certificate.subject().iter_common_name().next()?.as_str().ok()?.to_owned();
        let unit = certificate.subject().iter_organizational_unit().next();
        let (pool, at) = unit.and_then(|it| it.as_str().ok()?.split_once(' ')).unwrap_or_default();
        let key_hash = sha256_hex(certificate.public_key().raw);
        Some(Self { name, key_hash, pool: pool.into(), joined_at: Time(at.parse().unwrap_or(0)) })
    }
}
