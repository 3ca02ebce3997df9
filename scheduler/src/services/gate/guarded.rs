//! A call's body in either direction, which ends when its caller's credential does.

use super::PATIENCE;
use futures_util::{FutureExt, future::BoxFuture};
use hyper::{
    HeaderMap,
    body::{Body as HttpBody, Bytes, Frame},
};
use std::{
    pin::Pin,
    task::{Context, Poll},
};
use tokio::{sync::OwnedSemaphorePermit, time::Sleep};
use tonic::{Status, body::Body};

pub struct Guarded {
    /// `None` once it has been cut off.
    body: Option<Body>,
    ended: BoxFuture<'static, Status>,
    direction: Direction,
}

enum Direction {
    /// With a deadline until its first bytes have come.
    Request(Option<Pin<Box<Sleep>>>),
    Response {
        _slot: OwnedSemaphorePermit,
    },
}

impl Guarded {
    pub fn request(body: Body, ended: impl Future<Output = Status> + Send + 'static) -> Body {
        let direction = Direction::Request(Some(Box::pin(tokio::time::sleep(PATIENCE))));
        Body::new(Self { body: Some(body), ended: ended.boxed(), direction })
    }

    /// The call counts against its caller for as long as this lives.
    pub fn response(
        body: Body,
        ended: impl Future<Output = Status> + Send + 'static,
        _slot: OwnedSemaphorePermit,
    ) -> Body {
        let direction = Direction::Response { _slot };
        Body::new(Self { body: Some(body), ended: ended.boxed(), direction })
    }

    fn cut_off(&mut self, why: Status) -> Result<Frame<Bytes>, Status> {
        self.body = None;
        if let Direction::Request(_) = self.direction {
            return Err(why);
        }
        let mut trailers = HeaderMap::new();
        why.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
    }
}

impl HttpBody for Guarded {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let this = self.get_mut();
        let Some(body) = &mut this.body else { return Poll::Ready(None) };
        if let Poll::Ready(why) = this.ended.poll_unpin(cx) {
            return Poll::Ready(Some(this.cut_off(why)));
        }
        let frame = Pin::new(body).poll_frame(cx);
        if let Direction::Request(deadline) = &mut this.direction {
            if frame.is_ready() {
                *deadline = None;
            } else if deadline.as_mut().is_some_and(|sleep| sleep.poll_unpin(cx).is_ready()) {
                let why = format!("the call sent no message within {PATIENCE:?}; make it again");
                return Poll::Ready(Some(this.cut_off(Status::aborted(why))));
            }
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }
}
