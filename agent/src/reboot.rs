//! Reboots the machine at the scheduler's word, with the command that the admin has given the agent.

use crate::{shell::shell, tool};
use ranq_proto::v1::from_agent::Body;
use std::time::Duration;
use tokio::sync::mpsc;

/// Such a command only asks for the reboot. How long that may take is the scheduler's to say.
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Tells the scheduler only of a failure. Success is a connection with a new boot id.
pub async fn run(text: Option<String>, outbox: mpsc::Sender<Body>) {
    let failure = match text {
        None => "its agent has no `--reboot-command`".to_owned(),
        Some(text) => {
            tracing::warn!("rebooting, as an admin has asked");
            let mut command = tool::command(shell());
            command.args(["-c", &text]);
            match tool::run(command, TIME_LIMIT).await {
                Ok(_) => return,
                // The shutdown itself may end it, or its shell's child.
                Err(failed) if failed.exit.as_ref().is_some_and(is_by_signal) => return,
                Err(failed) => failed.describe("its `--reboot-command`".as_ref()),
            }
        }
    };
    tracing::warn!("cannot reboot: {failure}");
    let _ = outbox.send(Body::RebootFailure(failure)).await;
}

fn is_by_signal(exit: &ranq_proto::v1::Exit) -> bool {
    exit.code > 128
}
