//! The kinds of answer, each with the headers that keep a browser from taking it for another.

use crate::services::Replies;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use ranq_proto::{page_headers, v1::GetPageResponse};
use serde::Serialize;
use std::collections::BTreeMap;
use tonic::Status;

pub type Answer = Result<Replies<GetPageResponse>, Status>;

/// With Trusted Types and no policy, the browser lets no script turn text into markup.
const FOR_THE_PAGE: &str = "script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; require-trusted-types-for 'script'; trusted-types 'none'";
const FOR_DATA: &str = "sandbox allow-downloads";
const MESSAGE_BYTES: usize = 1 << 20;
const UNSAFE_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

pub trait Body: Stream<Item = Result<Bytes, Status>> + Send + 'static {}
impl<T: Stream<Item = Result<Bytes, Status>> + Send + 'static> Body for T {}

pub fn url_encoded(bytes: &[u8]) -> String {
    percent_encode(bytes, UNSAFE_IN_URLS).to_string()
}

pub fn asset(content_type: &str, text: &'static str) -> Answer {
    send(page_headers(content_type, FOR_THE_PAGE), stream::iter([Ok(text.into())]))
}

pub fn json(value: &impl Serialize) -> Answer {
    let text = serde_json::to_vec(value).map_err(|error| Status::internal(error.to_string()))?;
    let text = Bytes::from(text);
    let pieces: Vec<_> = text.chunks(MESSAGE_BYTES).map(|it| Ok(text.slice_ref(it))).collect();
    send(page_headers("application/json", FOR_DATA), stream::iter(pieces))
}

pub fn json_lines(lines: impl Body) -> Answer {
    send(page_headers("application/x-ndjson", FOR_DATA), lines)
}

/// Waits for the body to begin, so that a refusal is not saved as the file.
pub async fn attachment(name: &[u8], size: Option<u64>, body: impl Body) -> Answer {
    let mut body = Box::pin(body.fuse());
    let first = body.try_next().await?;
    let name = url_encoded(String::from_utf8_lossy(name).as_bytes());
    let headers = page_headers("application/octet-stream", FOR_DATA)
        .into_iter()
        .chain([("content-disposition", format!("attachment; filename*=UTF-8''{name}"))])
        .chain(size.map(|size| ("content-length", size.to_string())));
    send(headers, stream::iter(first.map(Ok)).chain(body))
}

fn send(headers: impl IntoIterator<Item = (&'static str, String)>, body: impl Body) -> Answer {
    let headers = headers.into_iter().map(|(name, value)| (name.into(), value)).collect();
    let head = GetPageResponse { headers, data: Bytes::new() };
    let body = body.map_ok(|data| GetPageResponse { headers: BTreeMap::new(), data });
    Ok(Box::pin(stream::iter([Ok(head)]).chain(body)))
}
