use super::*;

impl Rig {
    fn call_ends(&mut self, step: Option<StepId>, byte: u8, is_unfinished: bool) {
        self.run.end_call(step, callee(byte), CallEnd { has_run: false, is_unfinished }, self.now.is_shutting_down);
    }

    /// A step that passes up the error of its call.
    fn step_around_call(&mut self, name: &str, is_unfinished: bool) {
        let step = self.begin(name);
        self.call_ends(Some(step), 1, is_unfinished);
        self.fail(step);
    }
}

#[test]
fn no_step_starts_after_an_unfinished_call_until_that_call_has_finished() {
    for mut rig in [Rig::new(plain()), Rig::keyless(Mode::Steps)] {
        let running = rig.begin("running");
        rig.call_ends(None, 1, true);
        rig.call_ends(None, 2, true);
        rig.call_ends(None, 2, false);
        assert!(rig.step("undo") == "in_progress" && !rig.run.may_store_error() && rig.run.is_unfinished());
        rig.call_ends(Some(running), 1, false);
        assert_eq!(rig.step("undo"), "ran");
        assert!(rig.run.may_store_error());
    }
}

#[test]
fn the_step_around_an_unfinished_call_saves_no_failure_and_blocks_all_but_itself() {
    let mut rig = Rig::new(plain());
    rig.step_around_call("parcel", true);
    rig.step_around_call("parcel", true);
    assert_eq!(rig.step("undo"), "in_progress");
    rig.end(Err(Cause::Failure));
    assert_eq!(rig.retry().step("parcel"), "ran");

    let mut rig = Rig::new(plain());
    rig.step_around_call("parcel", true);
    rig.step_around_call("parcel", false);
    assert_eq!(rig.step("undo"), "ran");
    assert_eq!(rig.actions(), ["#0 parcel Failed", "#1 path from 0 parcel:Failure", "#2 undo Saved"]);
}

#[test]
fn the_step_around_an_unfinished_call_can_be_tried_again_after_it_held_another_back() {
    let mut rig = Rig::new(plain());
    rig.step_around_call("parcel", true);
    assert_eq!(rig.step("log"), "in_progress");
    rig.step_around_call("parcel", false);
    assert_eq!(rig.step("later"), "in_progress");

    let mut rig = Rig::new(plain());
    let [parcel, other] = ["parcel", "other"].map(|name| rig.begin(name));
    rig.call_ends(Some(parcel), 1, true);
    rig.run.end_step(parcel, StepResult::Failure, true, rig.now.time);
    rig.end_step(other, StepResult::Value);
    assert_eq!([rig.script([Script::Fail]).step("unsaved"), rig.step("parcel")], ["store_unavailable"; 2]);
}

#[test]
fn a_step_that_is_blocked_saves_no_earlier_failure_either() {
    let mut rig = Rig::new(plain());
    rig.failing_step("a");
    rig.call_ends(None, 1, true);
    rig.step("undo");
    assert_eq!(rig.end(Err(Cause::Failure)), ["stop", "Suspended counted:0"]);
}

#[test]
fn later_steps_run_after_one_that_always_retries_or_beside_one_that_has_not_ended() {
    let mut rig = Rig::new(plain());
    let [other, step] = ["other", "parcel"].map(|name| rig.begin(name));
    rig.call_ends(Some(step), 1, true);
    rig.fail(other);
    assert_eq!(rig.step("beside"), "ran");
    rig.run.end_step(step, StepResult::Failure, true, rig.now.time);
    assert!(rig.step("mail") == "ran" && !rig.run.may_store_error());
}

#[test]
fn a_value_is_not_saved_with_an_unfinished_call_in_its_step_unless_that_always_retries() {
    for (kind, always_retries, is_unfinished, is_kept) in [
        (StepKind::Plain, false, true, false),
        (StepKind::Transactional, false, true, false),
        (StepKind::Plain, false, false, true),
        (StepKind::Plain, true, true, true),
        (StepKind::AtMostOnce, false, true, false),
    ] {
        let mut rig = Rig::new(plain());
        let step = rig.start("parcel", kind).unwrap();
        rig.call_ends(Some(step), 1, is_unfinished);
        assert_eq!(rig.run.check_value(step, always_retries).is_ok(), is_kept);
        rig.run.end_step(
            step,
            if is_kept { StepResult::Value } else { StepResult::Refusal },
            always_retries,
            rig.now.time,
        );
        assert_eq!(rig.end(Ok("done")).contains(&"complete done".to_owned()), is_kept);
    }
}

#[test]
fn work_completes_after_an_unfinished_call_only_if_that_held_no_step_back() {
    let mut rig = Rig::new(last());
    rig.call_ends(None, 1, true);
    rig.step("mail");
    rig.call_ends(None, 1, false);
    assert_eq!(rig.step("later"), "in_progress");
    assert_eq!(
        (rig.end(Ok("done")), rig.run.may_deliver()),
        (vec!["stop".into(), "Suspended counted:0".into()], false)
    );

    let mut first = Rig::new(plain());
    first.step("saved");
    let mut rig = first.retry();
    rig.call_ends(None, 1, true);
    assert_eq!((rig.step("saved"), rig.end(Ok("done"))), ("replayed", vec!["complete done".into(), "stop".into()]));
}

#[test]
fn a_call_that_ran_or_is_unfinished_keeps_the_key_of_work_that_recovers() {
    for (claim, has_run, is_unfinished, write) in [
        (recovering(), true, false, "Suspended counted:1"),
        (last(), false, true, "Suspended counted:0"),
        (recovering(), false, false, "release"),
        (plain(), true, true, "release"),
    ] {
        let mut rig = Rig::new(claim);
        rig.run.end_call(None, callee(1), CallEnd { has_run, is_unfinished }, false);
        rig.run.end_call(None, callee(2), CallEnd { has_run, is_unfinished: false }, false);
        rig.call_ends(None, 3, false);
        assert_eq!(rig.end(Err(Cause::Failure)), ["stop", write]);
    }
}

#[test]
fn a_call_is_a_boundary_for_a_shutdown_unless_it_is_in_an_at_most_once_step() {
    for (kind, is_boundary) in [(None, true), (Some(StepKind::Plain), true), (Some(StepKind::AtMostOnce), false)] {
        let mut rig = Rig::new(recovering());
        let step = kind.map(|kind| rig.start("a", kind).unwrap());
        let origin = Origin { is_part_of_running_work: true, may_stop_at_shutdown: is_boundary, is_unattended: false };
        assert_eq!(rig.run.begin_call(step, false).unwrap(), origin);
        assert_eq!(rig.run.begin_call(step, true).is_err(), is_boundary);
        assert_eq!(rig.end(Ok("done")).contains(&"Suspended counted:0".to_owned()), is_boundary);
    }
    assert!(!Rig::new(plain()).run.begin_call(None, true).unwrap().may_stop_at_shutdown);

    let mut rig = Rig::new(recovering());
    rig.now.is_shutting_down = true;
    rig.call_ends(None, 1, true);
    rig.end(Err(Cause::Failure));
    assert!(matches!(rig.run.final_write(), Some(FinalWrite::Leave(_, Duration::ZERO))));
    assert!(rig.run.begin_call(None, true).is_ok());
}

#[test]
fn a_call_is_unattended_like_its_caller_unless_that_holds_a_connection() {
    let unattended = Origin { is_unattended: true, ..Origin::CALLER };
    let mut rig = Rig::claimed(plain(), unattended, true).prepared();
    let steps = [None, Some(rig.begin("a")), rig.start("b", StepKind::Transactional).ok()];
    assert_eq!(steps.map(|step| rig.run.begin_call(step, false).unwrap().is_unattended), [true, true, false]);
    assert!(rig.run.is_unattended() && !Rig::new(plain()).run.is_unattended());
    assert!(!Run::unclaimed(Mode::Transaction, unattended).begin_call(None, false).unwrap().is_unattended);
}
