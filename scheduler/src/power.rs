//! Runs the pools' power commands, which the core has decided on and stored.

use crate::{
    child::run_to_end,
    core::{model::PowerCommand, reactor},
    engine::Engine,
};
use std::sync::Arc;
use tokio::{
    process::Command,
    sync::{Semaphore, mpsc},
    task::JoinSet,
};

/// A cloud's command line tool takes a hundred megabytes.
const AT_ONCE: usize = 16;

/// The core has at most one command under way for each node, which bounds the tasks.
pub async fn run_commands(engine: &Engine, mut commands: mpsc::Receiver<PowerCommand>) {
    let (turns, mut running) = (Arc::new(Semaphore::new(AT_ONCE)), JoinSet::new());
    while let Some(command) = commands.recv().await {
        while running.try_join_next().is_some() {}
        let (engine, turns) = (engine.clone(), turns.clone());
        running.spawn(async move {
            let _turn = turns.acquire().await;
            let failure = run(&command)
                .await
                .unwrap_or_else(|error| Some(format!("could not be run: {error}")));
            engine
                .tell(move |state| {
                    reactor::on_power_result(&mut state.core, &command.node, command.verb, failure)
                })
                .await;
        });
    }
    std::future::pending().await
}

/// Returns how it failed, if it did.
async fn run(order: &PowerCommand) -> std::io::Result<Option<String>> {
    let (program, arguments) = order.words.split_first().ok_or(std::io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    command.args(arguments);
    run_to_end(command, order.time_limit).await
}
