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
    assert_eq!(Rig::new(recovering()).retry().end(Ok("done")), ["complete done", "stop"], "a death leaves none");
    assert_eq!(Rig::new(recovering()).retry().retry().end(Ok("done")), ["complete done", "stop", "delete failure"]);
    assert!(!Rig::new(recovering()).retry().retry().script([TAKEN]).end(Ok("done")).contains(&"delete failure".into()));
}

#[test]
fn the_next_attempt_waits_as_long_as_asked_unless_the_last_would_come_too_late() {
    // `resume_within` is 100 s, so the last attempt must begin by 50 s.
    for (elapsed, waits, due_in) in [(0, [0, 0], 1), (0, [30, 5], 30), (0, [u64::MAX, 0], 50), (8, [60, 0], 42)] {
        for cause in [Cause::Failure, Cause::Panic, Cause::Stopped] {
            let mut rig = Rig::new(recovering());
            rig.step("a");
            rig.pass(SECOND * elapsed);
            waits.into_iter().for_each(|wait| rig.run.retry_after(Duration::from_secs(wait), rig.now.time));
            rig.end(Err(cause));
            assert!(matches!(rig.run.final_write(), Some(FinalWrite::Leave(_, wait)) if *wait == SECOND * due_in));
        }
    }
}
