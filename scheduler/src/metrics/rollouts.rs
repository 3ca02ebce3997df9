//! Whether each pool's rollout or reboot has stopped.

use crate::{
    core::{
        model::{Pool, Work},
        view::rollout::noun,
    },
    engine::Engine,
};
use ranq_monitor::Sheet;
use tonic::Status;

pub async fn describe(engine: &Engine, sheet: &mut Sheet) -> Result<(), Status> {
    let of_pool = |pool: &Pool| {
        let is_stopped = |work| pool.rollouts.get(&work).is_some_and(|it| it.is_stopped());
        [Work::Settings, Work::Reboot].map(|work| (pool.spec.name.clone(), work, is_stopped(work)))
    };
    let all = engine
        .call(move |state| Ok(Vec::from_iter(state.tables().pools.values().flat_map(of_pool))));
    for (pool, work, is_stopped) in all.await? {
        let help = "1 while the pool's rollout or reboot has stopped at a node's failure.";
        sheet.flag(
            "ranq_rollout_stopped",
            help,
            &[("pool", &pool), ("kind", noun(work))],
            is_stopped,
        );
    }
    Ok(())
}
