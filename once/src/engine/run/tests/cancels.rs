use super::*;

const CANCELLED: Script = Script::Refuse(Some(Holder::Cancelled));

#[test]
fn the_running_step_is_saved_and_no_other_starts_whatever_the_work_returns() {
    for result in [Ok("done"), Err(Cause::Failure)] {
        let mut rig = Rig::new(last());
        let owner = rig.run.claim().unwrap().owner;
        assert_eq!([rig.script([CANCELLED]).step("a"), rig.step("b")], ["ran", "cancelled"]);
        assert_eq!(rig.actions(), ["#0 a Saved", "#1 a Saved"]);
        assert_eq!(rig.run.claim().unwrap().owner, owner.after_cancel());
        assert_eq!(rig.end(result), ["stop", "Suspended counted:0 cancelled"]);
        assert_eq!((rig.run.may_deliver(), rig.run.is_unfinished(), rig.failure), (result.is_err(), false, None));
    }
}

#[test]
fn a_renewal_learns_of_it_and_keeps_the_lease() {
    let mut rig = Rig::new(recovering());
    let step = rig.begin("a");
    rig.script([CANCELLED]).perform(Task::renew()).unwrap();
    assert_eq!(rig.actions(), ["renew", "renew"]);
    assert!(rig.run.begin_call(Some(step), false).is_ok());
    assert!(matches!(rig.run.begin_call(None, false), Err(Error::Cancelled)));
}

#[test]
fn an_at_most_once_step_that_learns_of_it_as_it_begins_may_run_later() {
    let mut rig = Rig::new(recovering());
    assert!(matches!(rig.script([CANCELLED]).start("a", StepKind::AtMostOnce), Err(Error::Cancelled)));
    assert_eq!(rig.end(Err(Cause::Failure)), ["#2 a Failed", "stop", "Suspended counted:0 cancelled"]);
}

#[test]
fn a_final_write_that_meets_it_stores_a_record_and_otherwise_keeps_the_cancel() {
    assert_eq!(Rig::new(plain()).script([CANCELLED]).end(Ok("done")), ["complete done", "complete done", "stop"]);
    let freed = Rig::new(plain()).script([CANCELLED]).end(Err(Cause::Failure));
    assert_eq!(freed, ["stop", "release", "Suspended counted:1 cancelled"]);
    let mut rig = Rig::new(recovering());
    rig.step("a");
    let left = rig.script([CANCELLED]).end(Err(Cause::Failure));
    assert_eq!(left, ["stop", "Suspended counted:1", "Suspended counted:1 cancelled"]);
}

#[test]
fn a_renewal_that_outlasts_its_attempt_is_not_sent_again() {
    let mut rig = Rig::new(recovering());
    rig.step("a");
    rig.end(Err(Cause::Failure));
    rig.script([CANCELLED]).perform(Task::renew()).unwrap();
    assert_eq!(rig.actions(), ["renew"]);
}
