use super::*;

fn with_step(claim: Claim) -> Rig {
    let mut rig = Rig::new(claim);
    rig.step("a");
    rig
}

#[test]
fn a_lease_is_renewed_until_its_record_is_stored_and_not_while_its_key_is_given_up() {
    let mut rig = Rig::new(plain());
    assert_eq!(rig.script([Script::Fail]).end(Ok("done")), ["complete done"]);
    assert!(rig.run.may_deliver() && rig.run.interrupt(Cause::Cancellation));
    assert_eq!(rig.script([OWN]).last_writes(), ["complete done", "stop"]);
    assert!(rig.run.may_deliver() && !rig.run.interrupt(Cause::Cancellation));
    assert_eq!(Rig::new(plain()).end(Err(Cause::Failure)), ["stop", "release"]);
    assert_eq!(with_step(plain()).end(Err(Cause::Failure)), ["stop", "Suspended counted:1"]);
}

#[test]
fn an_entry_is_sent_again_under_its_number_until_the_store_answers() {
    let mut rig = Rig::new(plain());
    rig.script([Script::Fail, Script::Fail]).step("a");
    assert_eq!(rig.end(Err(Cause::Failure)), ["#1 a Saved"]);
    assert_eq!(rig.script([OWN]).last_writes(), ["#1 a Saved", "stop", "Suspended counted:0"]);
}

#[test]
fn a_release_that_meets_a_journal_suspends_the_key_for_the_same_cause() {
    assert_eq!(
        Rig::new(last()).script([OWN]).end(Err(Cause::Failure))[1..],
        ["release", "parked!", "Suspended counted:1 parked:max_attempts"]
    );
    let mut stopped = Rig::new(last());
    stopped.run.note_wait();
    stopped.script([Script::Fail, OWN]).step("a");
    assert_eq!(stopped.end(Err(Cause::Failure))[1..], ["release", "Suspended counted:0"]);
}

#[test]
fn a_record_takes_a_key_back_once() {
    let mut rig = with_step(plain());
    assert_eq!(
        rig.script([ABSENT]).end(Ok("done")),
        ["complete done", "lease_lost!", "insert input", "complete done", "stop"]
    );
    assert!(rig.run.may_deliver());
    for script in [[ABSENT, Script::Apply, ABSENT], [ABSENT, TAKEN, TAKEN]] {
        let mut rig = with_step(plain());
        assert_eq!((rig.script(script).end(Ok("done")).len(), rig.run.may_deliver()), (5, false));
    }
    let mut refusing = Rig::with(Instant::now(), Run::refusing_retries(plain()));
    assert_eq!(refusing.script([ABSENT]).last_writes(), ["complete unreplayable", "insert ", "complete unreplayable"]);
}

#[test]
fn a_result_that_is_not_stored_is_delivered_only_by_work_without_steps_whose_key_no_operator_has() {
    for (has_step, holder, may_deliver) in [(false, TAKEN, true), (true, TAKEN, false), (false, RESOLVED, false)] {
        let rig = || if has_step { with_step(plain()) } else { Rig::new(plain()) };
        let mut refused = rig();
        assert_eq!(refused.script([holder]).end(Ok("done")), ["complete done", "lease_lost!", "stop"]);
        let mut told_by_a_renewal = rig();
        told_by_a_renewal.script([holder, Script::Fail]).perform(Task::renew()).unwrap();
        told_by_a_renewal.end(Ok("done"));
        assert_eq!([refused.run.may_deliver(), told_by_a_renewal.run.may_deliver()], [may_deliver; 2]);
    }
    assert!(!Rig::new(plain()).run.may_deliver());
}

#[test]
fn once_a_step_has_found_the_key_taken_only_an_answered_failure_is_delivered() {
    for (result, script, may_deliver) in [
        (Ok("done"), TAKEN, false),
        (Ok("done"), Script::Apply, true),
        (Err(Cause::Panic), TAKEN, true),
        (Err(Cause::Panic), Script::Fail, false),
    ] {
        let mut rig = Rig::new(last());
        rig.script([TAKEN, script]).perform(Task::confirm_ownership()).unwrap_err();
        assert!(!rig.end(result).contains(&"parked!".to_owned()));
        assert_eq!(rig.run.may_deliver(), may_deliver);
    }
}

#[test]
fn a_record_that_the_store_does_not_take_is_given_up_once() {
    let mut rig = Rig::new(plain());
    rig.script([Script::Fail]).end(Ok("large"));
    assert_eq!([rig.run.give_up_record(), rig.run.give_up_record()], [true, false]);
    assert_eq!(rig.last_writes()[0], "complete unreplayable");
    let mut failed = Rig::new(plain());
    failed.end(Err(Cause::Failure));
    assert!(!failed.run.give_up_record());
}

#[test]
fn dropping_work_frees_its_key_until_the_work_is_done() {
    let mut running = Rig::new(plain());
    assert!(running.run.interrupt(Cause::Panic));
    assert_eq!(running.last_writes(), ["interrupted!", "stop", "release"]);
    let mut done = Rig::new(plain());
    done.run.note_work_done();
    assert!(done.run.interrupt(Cause::Panic));
    assert_eq!(done.last_writes(), ["complete unreplayable", "stop"]);
    assert!(!Rig::keyless(Mode::Steps).run.interrupt(Cause::Panic));
}

#[test]
fn a_failure_after_an_unsettled_step_parks_the_key_unless_the_work_went_on() {
    use StepResult::{Failure, Misuse, SavedFailure, Unsettled};
    let is_parked = |first, then: fn(&mut Rig, StepId)| {
        let mut rig = Rig::new(recovering());
        let [step, beside] = ["a", "beside"].map(|name| rig.begin(name));
        rig.end_step(step, first);
        then(&mut rig, beside);
        rig.end(Err(Cause::Failure)).concat().contains("parked:unsettled_step")
    };
    let results = |first| {
        [
            is_parked(first, |rig, beside| rig.end_step(beside, Failure)),
            is_parked(first, |rig, _| _ = rig.call("called", StepKind::Plain)),
            is_parked(first, |rig, _| _ = rig.begin("begun")),
            is_parked(first, |rig, beside| rig.end_step(beside, Misuse)),
        ]
    };
    assert_eq!(
        [Unsettled, SavedFailure, Failure].map(results),
        [[true, true, false, false], [true, false, false, false], [false; 4]]
    );
}

#[test]
fn a_request_that_is_turned_away_is_no_attempt_unless_its_work_has_begun() {
    let withdrawn = |work: fn(&mut Rig)| {
        let mut rig = with_step(plain()).retry();
        work(&mut rig);
        rig.run.withdraw();
        rig.last_writes().pop().unwrap()
    };
    assert_eq!(withdrawn(|_| ()), "Interrupted counted:1");
    assert_eq!(withdrawn(|rig| _ = rig.step("a")), "Suspended counted:2");
    let has_run =
        |rig: &mut Rig| rig.run.end_call(None, callee(1), CallEnd { has_run: true, is_unfinished: false }, false);
    assert_eq!(withdrawn(has_run), "Suspended counted:2");
}

#[test]
fn a_failure_is_unfinished_while_anything_may_still_run_its_work() {
    for (claim, cause, script, is_unfinished) in [
        (recovering(), Cause::Failure, Script::Apply, true),
        (plain(), Cause::Failure, ABSENT, false),
        (last(), Cause::Failure, Script::Apply, false),
        (last(), Cause::Cancellation, Script::Fail, true),
        (plain(), Cause::Failure, Script::Apply, false),
        (plain(), Cause::Failure, TAKEN, true),
        (plain(), Cause::Failure, Script::Fail, true),
        (plain(), Cause::Cancellation, Script::Fail, false),
    ] {
        let mut rig = with_step(claim);
        rig.script([script]).end(Err(cause));
        assert_eq!(rig.run.is_unfinished(), is_unfinished, "{claim:?} {cause:?}");
    }
    let mut taken = Rig::new(plain());
    taken.script([TAKEN]).perform(Task::renew()).unwrap();
    taken.run.interrupt(Cause::Cancellation);
    let mut declined = Rig::new(recovering());
    declined.end(Ok("a final error"));
    assert!(taken.run.is_unfinished() && !declined.run.is_unfinished());
}

#[test]
fn a_commit_that_fails_blocks_later_steps_and_its_attempt_counts() {
    let mut rig = Rig::new(last());
    let step = rig.start("order", StepKind::Transactional).unwrap();
    rig.end_step(step, StepResult::FailedCommit);
    assert!(rig.step("undo") == "store_unavailable" && !rig.run.may_store_error());
    assert_eq!(rig.end(Err(Cause::Failure)).last().unwrap(), "Suspended counted:1 parked:max_attempts");
}
