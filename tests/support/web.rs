//! Plain HTTP, and `ranq dashboard`.

use super::{Cluster, Started, wait_for};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    sync::Arc,
};

pub struct Reply {
    pub status: u16,
    head: String,
    pub body: BufReader<TcpStream>,
}

/// `head` is the request's line and any headers. The answer must not be chunked.
pub fn try_send(address: &str, head: &str, body: &str) -> io::Result<Reply> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(super::DEADLINE))?;
    let request = format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(request.as_bytes())?;
    let (mut body, mut head) = (BufReader::new(stream), String::new());
    while body.read_line(&mut head)? > 2 {}
    let status = head.get(9..12).ok_or(io::ErrorKind::UnexpectedEof)?.parse().unwrap();
    Ok(Reply { status, head, body })
}

impl Reply {
    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(':'));
        headers.find(|(it, _)| it.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value.trim())
    }

    pub fn bytes(self) -> Vec<u8> {
        let (length, mut bytes) = (self.header("content-length").parse(), Vec::new());
        self.body.take(length.unwrap_or(u64::MAX)).read_to_end(&mut bytes).unwrap();
        bytes
    }

    pub fn text(self) -> String {
        String::from_utf8(self.bytes()).unwrap()
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        let (status, text) = (self.status, self.text());
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    pub fn fails(self, status: u16, saying: &str) {
        let (got, text) = (self.status, self.text());
        assert_eq!(got, status, "{text}");
        super::assert_has(text, saying);
    }
}

pub struct Dashboard {
    pub process: Started,
    pub link: String,
    pub address: String,
}

impl Dashboard {
    pub fn start(cluster: &Cluster, profile: &str, args: &[&str]) -> Self {
        let process = Started::new(cluster.client(profile, &["dashboard", "--no-open"]).args(args));
        let link = wait_for("the link", || Some(process.stdout().strip_suffix('\n')?.to_owned()));
        Self { process, address: link.split('/').nth(2).unwrap().to_owned(), link }
    }
}

/// A server's TLS with a new self-signed certificate for 127.0.0.1, and that as PEM.
pub fn tls_of_its_own() -> (Arc<ServerConfig>, String) {
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(own.signing_key.serialize_der());
    let tls = ServerConfig::builder_with_provider(ranq_proto::crypto_provider());
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    (tls.with_single_cert(vec![own.cert.der().clone()], key.into()).unwrap().into(), own.cert.pem())
}
