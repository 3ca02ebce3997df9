//! Where PostgreSQL is and how to trust it, from a `postgres://` URL.

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use std::{fmt, net::IpAddr, sync::Arc, time::Duration};
use tokio_postgres::{
    Config,
    config::{Host, SslMode, TargetSessionAttrs},
};
use tokio_postgres_rustls::MakeRustlsConnect;

#[derive(Clone)]
pub struct Server {
    pub(super) config: Config,
    pub(super) tls: MakeRustlsConnect,
}

impl Server {
    /// Its errors leave the URL out, since that may hold a password.
    pub fn from_url(url: &str) -> Result<Self> {
        ensure!(
            ["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme)),
            "--database must look like postgres://USER@HOST/NAME; without it, the state is in SQLite"
        );
        // The driver knows only some of libpq's modes, and no root certificate.
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let (mut mode, mut roots, mut rest) = (None, None, Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("sslmode", value)) => mode = Some(value),
                Some(("sslrootcert", value)) => {
                    roots = Some(percent_decode_str(value).decode_utf8_lossy())
                }
                _ => rest.push(pair),
            }
        }
        let parsed = format!("{base}?{}", rest.join("&")).parse::<Config>();
        let mut config = parsed.context("--database is not a PostgreSQL URL that ranq can use")?;
        ensure!(!config.get_hosts().is_empty(), "--database names no host");
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        let stays_here = roots.is_none() && config.get_hosts().iter().all(is_local);
        let (ssl_mode, checks_chain, checks_name) =
            match mode.unwrap_or(if stays_here { "prefer" } else { "verify-full" }) {
                "disable" => (SslMode::Disable, false, false),
                "prefer" => (SslMode::Prefer, false, false),
                "require" => (SslMode::Require, roots.is_some(), false),
                "verify-ca" => (SslMode::Require, true, false),
                "verify-full" => (SslMode::Require, true, true),
                _ => bail!("sslmode must be verify-full, verify-ca, require, prefer or disable"),
            };
        config
            .ssl_mode(ssl_mode)
            .application_name("ranq")
            .connect_timeout(Duration::from_secs(3))
            .target_session_attrs(TargetSessionAttrs::ReadWrite);
        let provider = ranq_proto::crypto_provider();
        let roots = if checks_chain { read_roots(roots.as_deref())? } else { Vec::new() };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let chain = WebPkiServerVerifier::builder_with_provider(store.into(), provider.clone());
        let verifier = Verifier {
            chain: checks_chain.then(|| chain.build()).transpose().map_err(|_| {
                anyhow!(
                    "there is no CA to check the database's certificate by; give sslrootcert=FILE"
                )
            })?,
            algorithms: provider.signature_verification_algorithms,
            checks_name,
            roots,
        };
        let tls = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        Ok(Self { config, tls: MakeRustlsConnect::new(tls) })
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = |host: &Host| match host {
            Host::Tcp(name) => name.clone(),
            Host::Unix(path) => path.display().to_string(),
        };
        let hosts: Vec<_> = self.config.get_hosts().iter().map(host).collect();
        let name = self.config.get_dbname().or(self.config.get_user()).unwrap_or_default();
        write!(f, "database {name} on {}", hosts.join(", "))
    }
}

fn is_local(host: &Host) -> bool {
    let Host::Tcp(name) = host else { return true };
    name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn read_roots(file: Option<&str>) -> Result<Vec<CertificateDer<'static>>> {
    let Some(file) = file.filter(|file| *file != "system") else {
        return Ok(rustls_native_certs::load_native_certs().certs);
    };
    let read = || {
        let pem = ranq_spec::input::read_file(file.as_ref())?;
        anyhow::Ok(CertificateDer::pem_slice_iter(&pem).collect::<Result<_, _>>()?)
    };
    read().with_context(|| format!("cannot read the sslrootcert {file}"))
}

/// Checks as much as libpq does in the same `sslmode`.
#[derive(Debug)]
struct Verifier {
    chain: Option<Arc<WebPkiServerVerifier>>,
    checks_name: bool,
    roots: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        // A self-signed certificate that the admin has given is the server's own.
        let Some(chain) = self.chain.as_ref().filter(|_| !self.roots.contains(leaf)) else {
            return Ok(ServerCertVerified::assertion());
        };
        match chain.verify_server_cert(leaf, others, name, ocsp, now) {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) if !self.checks_name => Ok(ServerCertVerified::assertion()),
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_server_on_this_machine_goes_without_tls_unasked() {
        for (url, mode) in [
            ("postgres://u@db.example/ranq", SslMode::Require),
            ("postgres://u@127.0.0.1,db.example/ranq", SslMode::Require),
            ("postgres://u@db.example/ranq?sslmode=disable&port=1", SslMode::Disable),
            ("postgres://u@127.0.0.1/ranq", SslMode::Prefer),
            ("postgresql:///ranq?host=/run/postgresql", SslMode::Prefer),
        ] {
            assert_eq!(Server::from_url(url).unwrap().config.get_ssl_mode(), mode, "{url}");
        }
    }

    #[test]
    fn no_message_holds_the_password() {
        let server = Server::from_url("postgres://u:sesame@localhost/ranq").unwrap();
        assert_eq!(server.to_string(), "database ranq on localhost");
        for rest in ["h:port/d", "h/d?sslmode=x", "h/d?x=y", "h/d?sslrootcert=/none", "/d"] {
            let refusal = Server::from_url(&format!("postgres://u:sesame@{rest}")).err().unwrap();
            assert!(!format!("{refusal:#}").contains("sesame"), "{refusal:#}");
        }
    }
}
