//! Calls to the scheduler that the `ranq` command would not make.

use crate::support::Cluster;
use bytes::{Buf, BufMut, Bytes};
use ranq_proto::{Connection, NodeCredential};
use tokio_stream::{Stream, StreamExt};
use tonic::{
    Request, Status, Streaming,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

/// Only a test that is failing waits this long.
const DEADLINE: std::time::Duration = std::time::Duration::from_secs(180);

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let work = async { tokio::time::timeout(DEADLINE, work).await.unwrap() };
    tokio::runtime::Runtime::new().unwrap().block_on(work)
}

/// One connection, and a credential or none.
#[derive(Clone)]
pub struct Caller {
    pub connection: Connection,
    pub token: Option<String>,
}

impl Caller {
    pub fn with_token(token: &str) -> Self {
        let connection = Connection::with_token(&token.parse().unwrap()).unwrap();
        Self { connection, token: Some(token.trim().into()) }
    }

    pub fn admin(cluster: &Cluster) -> Self {
        Self::with_token(&cluster.admin_token().to_string())
    }

    pub fn stranger(cluster: &Cluster) -> Self {
        Self { token: None, ..Self::admin(cluster) }
    }

    pub fn node(cluster: &Cluster, name: &str) -> Self {
        let read = |file| cluster.read(&format!("{name}/identity/{file}"));
        let identity: serde_json::Value = serde_json::from_str(&read("node.json")).unwrap();
        let certificate_pem = identity["certificate_pem"].as_str().unwrap().to_owned();
        let (admin, key_pem) = (cluster.admin_token(), read("key.pem"));
        let credential = NodeCredential { certificate_pem, key_pem };
        let connection = Connection::as_node(&admin.addresses, &admin.ca_fingerprint, &credential);
        Self { connection: connection.unwrap(), token: None }
    }

    /// On the wire, every kind of call is a stream each way.
    pub async fn stream(
        &self,
        method: &str,
        messages: impl Stream<Item = Vec<u8>> + Send + 'static,
    ) -> Result<Streaming<Bytes>, Status> {
        let mut request = Request::new(messages);
        if let Some(token) = &self.token {
            request
                .metadata_mut()
                .insert("authorization", format!("Bearer {token}").parse().unwrap());
        }
        let package = if method.contains('.') { "" } else { "ranq.v1." };
        let mut client = tonic::client::Grpc::new(self.connection.channel());
        client.ready().await.unwrap();
        let path = format!("/{package}{method}").parse().unwrap();
        Ok(client.streaming(request, path, Verbatim).await?.into_inner())
    }

    /// Returns the replies after the first.
    pub async fn call(&self, method: &str, message: Vec<u8>) -> Result<Streaming<Bytes>, Status> {
        let mut replies = self.stream(method, tokio_stream::once(message)).await?;
        replies.message().await.map(|_| replies)
    }

    /// Sends these messages, and then nothing for ever. Returns why the call failed.
    pub async fn hold(&self, method: &str, messages: Vec<Vec<u8>>) -> Status {
        match self.stream(method, tokio_stream::iter(messages).chain(tokio_stream::pending())).await
        {
            Ok(replies) => failure(replies).await,
            Err(status) => status,
        }
    }

    /// A stream that needs no credential, and so ends only with its connection.
    pub async fn watch_health(&self) -> Result<Streaming<Bytes>, Status> {
        self.call("grpc.health.v1.Health/Watch", Vec::new()).await
    }
}

pub async fn failure(mut replies: Streaming<Bytes>) -> Status {
    loop {
        match replies.message().await {
            Ok(reply) => assert!(reply.is_some(), "the stream ended well"),
            Err(status) => return status,
        }
    }
}

struct Verbatim;

impl Codec for Verbatim {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Verbatim {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Verbatim {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}

/// A message of `ranq.v1`, encoded, with defaults for the fields not given.
macro_rules! message {
    ($kind:ident { $($field:ident $(: $value:expr)?),* }) => {{
        #[allow(clippy::needless_update)]
        let message = ranq_proto::v1::$kind { $($field $(: $value)?,)* ..Default::default() };
        prost::Message::encode_to_vec(&message)
    }};
}
pub(crate) use message;
