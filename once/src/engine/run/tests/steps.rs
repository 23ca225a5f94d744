use super::*;

#[test]
fn a_name_is_taken_while_its_step_runs_and_once_it_has_succeeded() {
    for mut rig in [Rig::new(plain()), Rig::keyless(Mode::Steps)] {
        let step = rig.begin("a");
        let is_free = |rig: &mut Rig| rig.run.call_step("a", StepKind::Plain, rig.now.time).is_ok();
        assert!(!is_free(&mut rig) && &*rig.run.step_name(step) == "a");
        rig.fail(step);
        assert!(rig.step("a") == "ran" && !is_free(&mut rig));
    }
}

#[test]
fn a_transaction_and_work_that_is_done_have_no_steps() {
    let now = Instant::now();
    assert!(
        Rig::keyless(Mode::Transaction).run.call_step("a", StepKind::Plain, now).unwrap_err().contains("transaction")
    );
    let mut rig = Rig::new(plain());
    rig.run.note_work_done();
    assert_eq!(rig.run.call_step("a", StepKind::Plain, now), Err(Run::OUTSIDE_WORK));
}

#[test]
fn work_without_a_key_writes_nothing_and_keeps_no_path() {
    let mut rig = Rig::keyless(Mode::Steps);
    rig.failing_step("a");
    assert_eq!(rig.step("b"), "ran");
    assert_eq!((rig.end(Err(Cause::Failure)), rig.run.may_deliver()), (Vec::new(), true));
    assert_eq!(rig.run.steps_mut().path.len(), 0);
}

#[test]
fn a_retry_gets_what_was_saved_and_runs_the_rest() {
    let mut first = Rig::new(plain());
    first.step("a");
    first.failing_step("b");
    first.failing_step("b");
    assert_eq!(first.actions(), ["#0 a Saved", "#1 b Failed"]);
    let mut retry = first.retry();
    retry.run.note_wait();
    let step = retry.begin("a");
    assert_eq!(retry.actions(), NOTHING);
    assert_eq!(retry.run.replay_of(step), Some(Replay { progress: saved("value"), fails: false }));
    retry.end_step(step, StepResult::Value);
    assert_eq!((retry.step("b"), retry.actions()), ("ran", vec!["renew".to_owned(), "#2 b Saved".to_owned()]));
}

#[test]
fn an_at_most_once_step_is_on_record_before_it_runs_and_runs_again_only_with_leave() {
    for (allows_retry, again) in [(true, None), (false, Some(Replay { progress: Progress::Begun, fails: false }))] {
        let mut rig = Rig::new(plain());
        let step = rig.start("a", StepKind::AtMostOnce).unwrap();
        assert_eq!(rig.actions(), ["#0 a Begun"]);
        rig.run.note_failure(step, allows_retry);
        rig.perform(Task::save_step(step)).unwrap();
        rig.end_step(step, StepResult::Failure);
        for mut rig in [rig.retry(), rig] {
            let step = rig.start("a", StepKind::AtMostOnce).unwrap();
            assert_eq!(rig.run.replay_of(step), again);
        }
    }
}

#[test]
fn an_at_most_once_step_whose_beginning_was_not_confirmed_may_run_later() {
    let mut rig = Rig::new(plain());
    assert!(rig.script([Script::Fail]).start("a", StepKind::AtMostOnce).is_err());
    assert_eq!(rig.end(Err(Cause::Failure)), ["#1 a Failed", "stop", "Suspended counted:0"]);
}

#[test]
fn a_value_that_was_not_saved_is_saved_before_the_work_gets_it_and_blocks_other_steps_until_then() {
    let mut rig = Rig::new(plain());
    assert_eq!([rig.script([Script::Fail]).step("a"), rig.step("a")], ["store_unavailable", "replayed"]);
    assert_eq!((rig.actions(), rig.step("b")), (vec!["#0 a Saved".to_owned(), "#1 a Saved".to_owned()], "ran"));
    assert!(rig.run.may_store_error());
    for mut rig in [Rig::new(plain()), Rig::keyless(Mode::Steps)] {
        let step = rig.begin("a");
        rig.end_step(step, StepResult::Refusal);
        assert!(rig.step("b") == "store_unavailable" && !rig.run.may_store_error());
    }
}

#[test]
fn a_step_does_not_repeat_a_write_that_another_step_has_in_flight() {
    let mut rig = Rig::new(plain());
    let saving = rig.begin("a");
    rig.run.note_progress(saving, saved("value"));
    let beginning = rig.call("b", StepKind::AtMostOnce);
    assert!(rig.script([Script::Fail]).perform(Task::start_step(beginning)).is_err());
    rig.begin("c");
    assert_eq!(rig.actions(), ["#0 b Begun"]);
    rig.end_step(saving, StepResult::Nothing);
    rig.begin("d");
    assert_eq!(rig.actions()[0], "#1 a Saved");
}

#[test]
fn each_try_at_a_commit_has_one_number_and_first_reads_whether_the_last_one_happened() {
    for has_committed in [false, true] {
        let mut rig = Rig::new(plain());
        rig.step("earlier");
        let step = rig.start("a", StepKind::Transactional).unwrap();
        let entry = rig.run.entry_to_commit(step, saved("value")).unwrap();
        assert_eq!(entry, (1, EntryToWrite::Step("a".into(), saved("value"))));
        rig.entries.extend(has_committed.then_some(entry));
        rig.end_step(step, StepResult::Refusal);
        rig.actions();
        rig.start("a", StepKind::Transactional).unwrap();
        assert_eq!((rig.actions().remove(0), rig.run.replay_of(step).is_some()), ("read".into(), has_committed));
        assert_eq!(rig.run.entry_to_commit(step, saved("value")).unwrap().0, 1);
        assert!(rig.run.call_step("earlier", StepKind::Plain, rig.now.time).is_err());
    }
}

#[test]
fn a_key_has_a_thousand_steps() {
    for mut rig in [Rig::new(plain()), Rig::keyless(Mode::Steps)] {
        (0..999).for_each(|number| _ = rig.step(&number.to_string()));
        rig.failing_step("last");
        for kind in [StepKind::Plain, StepKind::AtMostOnce] {
            assert!(
                rig.start("more", kind).unwrap_err().to_string().contains(r#""more" is past the limit of 1000 steps"#)
            );
        }
        assert!(rig.start("last", StepKind::AtMostOnce).is_ok());
    }
}

#[test]
fn a_key_has_a_mebibyte_of_results_and_twice_that_side_by_side() {
    const MIB: usize = 1024 * 1024;
    let value = |len| Progress::Saved(vec![0; len].into());
    let mut rig = Rig::new(plain());
    let [a, b] = ["a", "b"].map(|name| rig.begin(name));
    rig.save(a, value(7)).unwrap();
    rig.save(a, value(MIB - 1)).unwrap();
    assert_eq!((rig.run.room_for_value(), rig.start("c", StepKind::Plain).is_ok()), (MIB, true));
    rig.save(b, value(1)).unwrap();
    assert_eq!(rig.step("d"), "misconfigured");
    rig.save(b, value(11)).unwrap();
    assert_eq!(rig.run.room_for_value(), MIB - 10);
}

#[test]
fn a_key_has_ten_thousand_results_and_failures() {
    let mut rig = Rig::new(plain());
    (0..10_000).for_each(|_| rig.failing_step("a"));
    assert_eq!(rig.step("a"), "misconfigured");
}

#[test]
fn a_shutdown_hands_work_over_only_if_another_process_can_finish_it() {
    let inside_other_work = Origin { may_stop_at_shutdown: false, ..Origin::CALLER };
    for (claim, origin, is_shared, result) in [
        (recovering(), Origin::CALLER, true, "store_unavailable"),
        (recovering(), Origin::CALLER, false, "ran"),
        (recovering(), inside_other_work, true, "ran"),
        (plain(), Origin::CALLER, true, "ran"),
    ] {
        let mut rig = Rig::claimed(claim, origin, is_shared).prepared();
        rig.now.is_shutting_down = true;
        assert_eq!(rig.step("a"), result);
    }
    let mut first = Rig::new(recovering());
    first.step("a");
    let mut rig = first.retry();
    rig.now.is_shutting_down = true;
    assert_eq!([rig.step("a"), rig.step("b")], ["replayed", "store_unavailable"]);
    assert_eq!(
        (rig.end(Ok("early")), rig.run.may_deliver()),
        (vec!["stop".into(), "Suspended counted:1".into()], false)
    );
    assert!(matches!(rig.run.final_write(), Some(FinalWrite::Leave(_, Duration::ZERO))));
}
