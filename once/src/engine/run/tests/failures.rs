use super::*;

fn error(message: &str) -> WorkError {
    WorkError { message: message.into(), body: String::new(), has_caller: true }
}

#[test]
fn a_failure_is_kept_with_its_key_and_names_the_step_that_the_work_did_not_go_on_from() {
    for (goes_on, step) in [(false, Some("b")), (true, None)] {
        let mut rig = Rig::new(recovering());
        rig.step("a");
        rig.failing_step("b");
        if goes_on {
            rig.step("c");
        }
        rig.run.note_error(error("no"));
        rig.end(Err(Cause::Failure));
        let report = rig.failure.unwrap();
        assert_eq!((report.error, report.attempt, report.step.as_deref()), (error("no"), 1, step));
        assert!(report.keep_for > Some(CallSettings::default().keep_unfinished));
    }
}

#[test]
fn nothing_is_kept_for_a_key_that_is_freed_handed_over_or_has_no_recover() {
    let mut freed = Rig::new(recovering());
    freed.end(Err(Cause::Failure));
    assert_eq!(freed.failure.unwrap().keep_for, None);
    let mut handed_over = Rig::new(recovering());
    handed_over.now.is_shutting_down = true;
    for mut rig in [handed_over, Rig::new(plain())] {
        rig.step("a");
        rig.end(Err(Cause::Failure));
        assert_eq!(rig.failure, None);
    }
}

#[test]
fn only_a_later_attempts_stored_record_deletes_the_failure() {
    assert_eq!(Rig::new(recovering()).end(Ok("done")), ["complete done", "stop"]);
    assert_eq!(Rig::new(plain()).retry().end(Ok("done")), ["complete done", "stop"]);
    assert_eq!(Rig::new(recovering()).retry().end(Ok("done")), ["complete done", "stop", "delete failure"]);
    assert!(!Rig::new(recovering()).retry().script([TAKEN]).end(Ok("done")).contains(&"delete failure".into()));
}
