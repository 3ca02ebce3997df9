//! A function for each thing that happens. This is the only code that changes the tables.
//!
//! What a node says may be late or repeated, and is then ignored. A change that the state rules
//! out is `Impossible`: it is refused and reported, and the scheduler carries on.

mod attempts;
mod audit;
mod blame;
mod cancel;
mod certificates;
mod control;
mod dependencies;
mod events;
mod hangs;
mod health;
mod jobs;
mod leases;
mod lifecycle;
mod maintenance;
mod membership;
mod nodes;
mod placement;
mod pools;
mod power;
mod ranges;
mod reboot;
mod removal;
mod reports;
mod restore;
mod rollout;
mod save_points;
mod spares;
mod storage;
mod submit;
mod update;
mod users;
mod verification;

pub use audit::{Own, on_act, on_certified, on_own_events, on_repeated_act};
pub use cancel::{on_cancel, on_cancel_task};
pub use certificates::{on_key_shown, on_renew, on_retire_ca, on_revoke_node, on_rotate_ca};
pub use control::{on_requeue, on_set_hold, on_signal};
pub use events::on_announced;
pub use hangs::on_stacks;
pub use health::{on_prep_status, on_status};
pub use jobs::on_set_priority;
pub use leases::on_heartbeat;
pub use lifecycle::{on_addresses, on_room, on_start, on_stop, on_tick, on_turn_end};
pub use maintenance::{on_add_window, on_remove_window};
pub use membership::on_move_node;
pub use nodes::{on_connect, on_discard, on_disconnect, on_join, on_node_change};
pub use pools::{check_pool, on_apply_pool, on_remove_pool, on_resize_pool};
pub use power::{on_power_result, on_transfer_wanted};
pub use ranges::on_given_back;
pub use reboot::{on_cancel_reboot, on_reboot, on_reboot_failed};
pub use removal::{on_purge_tasks, on_remove, on_removed};
pub use reports::{on_report, on_sample};
pub use restore::{is_unheard_since_restore, on_unknown_node};
pub use rollout::{on_resume_rollouts, on_roll_out_at_once};
pub use save_points::{on_all_saved, on_save_point, on_save_trouble, on_unsaved};
pub use storage::{on_add_storage, on_remove_secret, on_remove_storage, on_set_secret};
pub use submit::{Submission, on_requeue_ended, on_retry, on_submit, on_tasks_loaded};
pub use update::on_update;
pub use users::{
    on_add_token, on_add_user, on_newcomer, on_remove_user, on_revoke_token, on_token_used,
    on_update_user, on_usage_wanted, on_user_leaving,
};
pub use verification::on_inconclusive;

pub use super::model::Ended;

use super::{Core, model::Checked};

/// For work that has no caller to tell of an impossible change.
fn reporting(core: &mut Core, work: impl FnOnce(&mut Core) -> Checked) {
    let result = work(core);
    core.outbox.report(result);
}

/// An impossible change to one item must not keep the others waiting.
fn for_each<T>(
    core: &mut Core,
    items: impl IntoIterator<Item = T>,
    mut work: impl FnMut(&mut Core, T) -> Checked,
) {
    items.into_iter().for_each(|item| reporting(core, |core| work(core, item)));
}
