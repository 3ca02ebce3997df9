//! Announces ended jobs and unfit nodes. It follows the stored events, so the engine never waits
//! for it, and a restart loses nothing.

mod receiver;

pub use receiver::Receiver;

use crate::{core::Core, engine::Engine, events, watchers::Watchers};
use ranq_proto::{
    count, printable,
    v1::{Event, EventKind, ListEventsRequest},
};
use receiver::Failure;
use std::time::Duration;
use tokio::time::sleep;

const ANNOUNCED: [EventKind; 5] = [
    EventKind::JobSucceeded,
    EventKind::JobFailed,
    EventKind::JobCancelled,
    EventKind::NodeUnhealthy,
    EventKind::NodeGivenUp,
];
/// The pauses between them start at a second, and double.
const TRIES: u32 = 7;
/// What has waited this long is no longer news, and must not hold up what is.
const OLDEST_SECONDS: i64 = 3600;
const REST: Duration = Duration::from_millis(200);

/// A webhook that is new starts with what happens from now on.
pub fn prepare(receiver: Option<&Receiver>, core: &mut Core) {
    let from = core.last_announced().unwrap_or(core.last_event());
    core.set_last_announced(receiver.map(|_| from));
}

/// Never returns.
pub async fn announce(receiver: Option<Receiver>, engine: &Engine, watchers: &Watchers) {
    let start = engine.call(|state| Ok(state.core.last_announced())).await.ok().flatten();
    let Some((receiver, mut after)) = receiver.zip(start) else {
        return std::future::pending().await;
    };
    let mut last_event = watchers.last_event();
    loop {
        let _ = last_event.wait_for(|&last| last > after).await;
        let request = ListEventsRequest { after, ..ListEventsRequest::default() };
        let read =
            engine.call_then(|_| Ok(()), move |state, ()| events::page(state, &request, None));
        if let Ok(page) = read.await {
            announce_all(&receiver, engine, &page.events).await;
            after = page.next_after;
        }
        sleep(REST).await;
    }
}

async fn announce_all(receiver: &Receiver, engine: &Engine, events: &[Event]) {
    let mut stale = 0;
    for event in events.iter().filter(|event| ANNOUNCED.contains(&event.kind())) {
        let now = crate::engine::Clock::start().now() / 1000;
        if now - event.happened_at.unwrap_or_default().seconds > OLDEST_SECONDS {
            stale += 1;
            continue;
        }
        deliver(receiver, event).await;
        let id = event.id;
        engine.tell(move |state| state.core.set_last_announced(Some(id))).await;
    }
    if stale > 0 {
        tracing::warn!("the webhook is an hour behind, and skips {}", count(stale, "event"));
    }
}

async fn deliver(receiver: &Receiver, event: &Event) {
    let body = message(event);
    for tries in 1..=TRIES {
        match receiver.post(body.clone()).await {
            Ok(()) => return,
            Err(Failure { why, may_pass: true }) if tries < TRIES => {
                if tries == 1 {
                    tracing::warn!(
                        "the webhook did not take event {}: {why}; trying again",
                        event.id
                    );
                }
                sleep(Duration::from_secs(1 << (tries - 1))).await;
            }
            Err(Failure { why, .. }) => {
                return tracing::warn!("the webhook never got event {}: {why}", event.id);
            }
        }
    }
}

/// Slack takes `<...>` for a link or a mention, and a job's name is any user's to choose.
fn message(event: &Event) -> String {
    let text =
        printable(&event.text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    serde_json::json!(Event { text, ..event.clone() }).to_string()
}
