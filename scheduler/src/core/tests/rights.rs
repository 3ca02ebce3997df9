//! A job runs with the rights that its user has when it starts.

use super::*;
use crate::core::policy::access;

fn readmit(rig: &mut Rig, admin: bool, account: &str) {
    let boss = rig.core.tables.caller(ADMIN).unwrap();
    reactor::on_remove_user(&mut rig.core, "ada", &boss).unwrap();
    reactor::on_add_user(&mut rig.core, "ada", admin, Some(account.into())).unwrap();
    rig.settle();
}

#[test]
fn a_retry_has_the_account_and_the_priority_that_its_user_has_now() {
    let mut rig = Rig::new(1);
    readmit(&mut rig, true, "root");
    let job = rig.submit("priority: 9");
    let rights = |rig: &Rig| {
        let account = rig.held("n0", job).unwrap().0.account.clone().unwrap().name;
        (account, rig.core.tables.jobs.find(job).unwrap().level)
    };
    assert_eq!(rights(&rig), ("root".into(), 9));
    rig.end(rig.attempts_of(job)[0], 1);
    readmit(&mut rig, false, "nobody");

    let (t, ended) = (&rig.core.tables, rig.store.job(job).unwrap().unwrap());
    let reader =
        |user| access::reader_of_outputs(t, &ended, &t.caller(user).unwrap()).unwrap().name;
    assert_eq!([reader("ada"), reader(ADMIN)], ["nobody", "root"]);
    rig.retry(job).unwrap();
    assert_eq!(rights(&rig), ("nobody".into(), 0));
}

#[test]
fn the_queued_jobs_of_a_former_admin_keep_off_drained_nodes() {
    let mut rig = Rig::new(1);
    reactor::on_update_user(&mut rig.core, "ada", Some(true), None).unwrap();
    reactor::on_node_change(&mut rig.core, "n0", v1::NodeChange::Drain, "repair".into()).unwrap();
    let [running, queued] = ["gpus: 4, on_nodes: n0, on_drained: true"; 2].map(|it| rig.submit(it));
    reactor::on_update_user(&mut rig.core, "ada", Some(false), None).unwrap();
    rig.settle();
    assert!(rig.is_running(running));
    rig.finish(running);
    assert!(!rig.is_running(queued));
    reactor::on_node_change(&mut rig.core, "n0", v1::NodeChange::Resume, String::new()).unwrap();
    rig.settle();
    assert!(rig.is_running(queued));
}
