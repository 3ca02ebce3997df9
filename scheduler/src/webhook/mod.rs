//! Announces ended jobs and unfit nodes. It follows the stored events, so the engine never waits
//! for it, and a restart loses nothing.

mod receiver;

pub use receiver::Receiver;

use crate::{
    core::{Core, reactor},
    services::Services,
    store::EventFilter,
};
use ranq_proto::{
    count, printable,
    v1::{Event, EventKind},
};
use receiver::Failure;
use std::time::Duration;
use tokio::time::sleep;

const ANNOUNCED: [EventKind; 8] = [
    EventKind::JobSucceeded,
    EventKind::JobFailed,
    EventKind::JobCancelled,
    EventKind::JobUnsaved,
    EventKind::JobQuiet,
    EventKind::NodeUnhealthy,
    EventKind::NodeGivenUp,
    EventKind::RolloutStopped,
];
/// The pauses between them start at a second, and double.
const TRIES: u32 = 7;
/// What has waited this long is no longer news, and must not hold up what is.
const OLDEST_SECONDS: i64 = 3600;
const REST: Duration = Duration::from_millis(200);

/// A webhook that is new starts with what happens from now on.
pub fn prepare(receiver: Option<&Receiver>, core: &mut Core) {
    let from = core.tables().cluster.last_announced.unwrap_or(core.last_event());
    reactor::on_announced(core, receiver.map(|_| from));
}

/// Never returns.
pub async fn announce(receiver: Option<Receiver>, services: &Services) {
    let Services { engine, watchers, history, .. } = services;
    let start = engine.call(|state| Ok(state.tables().cluster.last_announced)).await.ok().flatten();
    let Some((receiver, mut after)) = receiver.zip(start) else {
        return std::future::pending().await;
    };
    let mut last_event = watchers.last_event();
    loop {
        let _ = last_event.wait_for(|&last| last > after).await;
        let (filter, committed) =
            (EventFilter { after, ..EventFilter::default() }, *last_event.borrow());
        if let Ok(page) = history.events(filter, committed).await {
            announce_all(&receiver, services, &page.events).await;
            after = page.next_after;
        }
        sleep(REST).await;
    }
}

async fn announce_all(receiver: &Receiver, services: &Services, events: &[Event]) {
    let mut stale = 0;
    // What befalls a drained node is planned work.
    for event in events.iter().filter(|event| ANNOUNCED.contains(&event.kind()) && !event.drained) {
        let now = services.clock.now().timestamp().seconds;
        if now - event.happened_at.unwrap_or_default().seconds > OLDEST_SECONDS {
            stale += 1;
            continue;
        }
        deliver(receiver, event).await;
        let id = event.id;
        services.engine.tell(move |state| reactor::on_announced(&mut state.core, Some(id))).await;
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
