use super::*;

/// The writes of the path since the last call, without their numbers.
fn path_writes(rig: &mut Rig) -> Vec<String> {
    rig.actions().iter().filter_map(|action| Some(action.split_once(" path ")?.1.to_owned())).collect()
}

#[test]
fn a_failure_that_the_work_goes_on_from_is_saved_and_happens_again() {
    let mut first = Rig::new(plain());
    first.step("a");
    first.failing_step("b");
    first.failing_step("b");
    assert_eq!(path_writes(&mut first), NOTHING);
    first.step("undo");
    first.step("more");
    assert_eq!(path_writes(&mut first), ["from 0 a:Value b:Failure b:Failure"]);
    first.failing_step("c");
    first.step("d");
    assert_eq!(path_writes(&mut first), ["from 3 undo:Value more:Value c:Failure"]);

    let mut retry = first.retry();
    let results = ["a", "b", "b", "undo", "more", "c", "d", "b"].map(|name| retry.step(name));
    let [value, failure] = ["replayed", "saved failure"];
    assert_eq!(results, [value, failure, failure, value, value, failure, value, "ran"]);
    let waits = ["wait 0 first", "wait 1 first", "wait 2 first", "wait 3 first", "wait 4 first", "wait 5 first"];
    assert_eq!(retry.actions(), [&waits[..], &["#8 b Saved"]].concat());
    retry.failing_step("e");
    retry.step("f");
    assert_eq!(path_writes(&mut retry), ["from 6 d:Value b:Value e:Failure"]);
}

#[test]
fn going_back_to_an_earlier_step_is_going_on_too() {
    let mut rig = Rig::new(plain());
    rig.failing_step("a");
    rig.failing_step("b");
    rig.step("a");
    assert_eq!(path_writes(&mut rig), ["from 0 a:Failure", "from 1 b:Failure"]);
}

#[test]
fn a_failure_is_not_saved_if_its_step_then_succeeds_always_retries_or_is_misused() {
    let mut rig = Rig::new(plain());
    rig.step("a");
    rig.failing_step("b");
    rig.step("b");
    let step = rig.begin("c");
    rig.run.end_step(step, StepResult::Failure, true, rig.now.time);
    let step = rig.begin("d");
    rig.end_step(step, StepResult::Misuse);
    let step = rig.begin("e");
    assert_eq!(path_writes(&mut rig), NOTHING);
    rig.end_step(step, StepResult::Unsettled);
    rig.step("f");
    assert_eq!(path_writes(&mut rig), ["from 0 a:Value b:Value e:Failure"]);
}

#[test]
fn steps_that_began_side_by_side_do_not_go_on_from_each_other() {
    let mut rig = Rig::new(plain());
    let [a, b] = ["a", "b"].map(|name| rig.begin(name));
    rig.fail(b);
    rig.fail(a);
    assert_eq!([rig.step("a"), rig.step("b")], ["ran"; 2]);
    assert_eq!(path_writes(&mut rig), NOTHING);
}

#[test]
fn a_step_that_was_cancelled_stays_pending_for_twice_as_long_and_a_second() {
    let mut first = Rig::new(plain());
    let step = first.begin("slow");
    first.pass(SECOND * 3).end_step(step, StepResult::Nothing);
    first.step("undo");
    assert_eq!(
        first.entries[0].1,
        EntryToWrite::Path { start: 0, items: vec![("slow".into(), StepEnd::Cancelled(SECOND * 3))] }
    );
    let mut retry = first.retry();
    assert_eq!([retry.step("slow"), retry.step("undo"), retry.step("next")], ["saved failure", "replayed", "ran"]);
    assert_eq!(retry.actions(), ["sleep 7s", "#2 next Saved"]);
}

#[test]
fn values_are_replayed_in_the_order_of_their_entries_after_the_path() {
    let mut first = Rig::new(plain());
    first.failing_step("a");
    first.step("b");
    first.step("c");
    let mut retry = first.retry();
    ["new", "c", "b"].into_iter().for_each(|name| _ = retry.begin(name));
    assert_eq!(retry.actions(), ["wait -1", "wait 4", "wait 3"]);
}

#[test]
fn the_path_is_saved_only_if_values_reach_the_work_in_another_order_than_their_entries() {
    let value = StepResult::Value;
    for (ends, writes) in [
        (&[(0, value), (1, value)][..], &[][..]),
        (&[(1, value)], &["from 0 b:Value"]),
        (&[(1, value), (0, value)], &["from 0 b:Value a:Value"]),
        (&[(0, StepResult::Misuse), (1, value)], &["from 0 b:Value"]),
        (&[(0, StepResult::Misuse), (1, StepResult::Misuse), (2, value)], &["from 0 c:Value"]),
    ] {
        let mut rig = Rig::new(plain());
        let steps = ["a", "b", "c"].map(|name| rig.begin(name));
        steps.iter().for_each(|step| rig.save(*step, saved("value")).unwrap());
        ends.iter().for_each(|(at, result)| rig.end_step(steps[*at], *result));
        rig.begin("next");
        rig.begin("later");
        assert_eq!(path_writes(&mut rig), writes);
    }
}

#[test]
fn a_retry_that_gets_its_values_in_another_order_saves_that() {
    let mut first = Rig::new(plain());
    first.step("a");
    first.step("b");
    let mut retry = first.retry();
    ["b", "a", "c"].into_iter().for_each(|name| _ = retry.step(name));
    assert_eq!(path_writes(&mut retry), ["from 0 b:Value a:Value"]);

    let mut side_by_side = first.retry();
    let [_, b] = ["a", "b"].map(|name| side_by_side.begin(name));
    side_by_side.end_step(b, StepResult::Value);
    side_by_side.begin("c");
    assert_eq!(path_writes(&mut side_by_side), ["from 0 b:Value"]);
}

#[test]
fn a_value_that_is_written_twice_counts_by_its_second_entry() {
    let mut rig = Rig::new(plain());
    assert_eq!(rig.script([OWN]).step("a"), "ran");
    rig.step("b");
    rig.step("c");
    assert_eq!(path_writes(&mut rig), NOTHING);
}

#[test]
fn a_write_of_the_path_from_before_the_store_lost_it_confirms_nothing() {
    let mut rig = Rig::new(plain());
    rig.failing_step("a");
    rig.failing_step("b");
    rig.call("c", StepKind::Plain);
    let mut writing = Task::save_path();
    let start_of =
        |action| if let Action::Append(_, EntryToWrite::Path { start, .. }) = action { Some(start) } else { None };
    assert_eq!(start_of(rig.run.advance(&mut writing, Reply::None, rig.now)), Some(1));
    rig.script([ABSENT]).perform(Task::renew()).unwrap();
    assert_eq!(start_of(rig.run.advance(&mut writing, Reply::Applied, rig.now)), Some(0));
}

#[test]
fn a_path_that_is_required_and_not_confirmed_is_written_when_the_attempt_ends() {
    let mut rig = Rig::new(plain());
    rig.failing_step("a");
    assert_eq!(rig.script([Script::Fail]).step("undo"), "store_unavailable");
    assert_eq!(rig.end(Err(Cause::Failure))[0], "#2 path from 0 a:Failure");
}

#[test]
fn an_answer_without_a_step_that_an_earlier_attempt_took_is_reported() {
    let mut first = Rig::new(plain());
    first.failing_step("failed");
    first.step("second");
    first.step("also");
    first.failing_step("passed up");
    for (called, missed) in [
        (&[][..], "diverged!second"),
        (&["second", "also"], "diverged!failed"),
        (&["failed", "second", "also"], "complete done"),
    ] {
        let mut retry = first.retry();
        called.iter().for_each(|name| _ = retry.step(name));
        assert_eq!(retry.end(Ok("done"))[0], missed);
    }
}

#[test]
fn a_saved_failure_stays_on_the_path_when_its_step_succeeds_later() {
    let mut first = Rig::new(plain());
    first.failing_step("a");
    first.step("undo");
    let mut retry = first.retry();
    ["a", "undo"].into_iter().for_each(|name| _ = retry.step(name));
    retry.failing_step("a");
    retry.step("a");
    retry.failing_step("b");
    retry.step("c");
    assert_eq!(path_writes(&mut retry), ["from 1 undo:Value a:Value b:Failure"]);
}
