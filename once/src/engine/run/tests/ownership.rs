use super::*;

#[test]
fn a_claim_that_was_answered_late_is_renewed_before_its_work_begins() {
    for (late_by, script, actions, begins) in [
        (4, Script::Apply, &[][..], true),
        (5, Script::Slow(SECOND * 9), &["renew"], true),
        (5, Script::Slow(LEASE), &["renew"], false),
        (5, TAKEN, &["renew"], false),
        (5, ABSENT, &["renew"], false),
    ] {
        let mut rig = Rig::claimed(plain(), Origin::CALLER, true);
        let prepared = rig.pass(SECOND * late_by).script([script]).perform(Task::prepare());
        assert_eq!(rig.actions(), actions);
        assert_eq!([prepared.is_ok(), rig.run.call_step("a", StepKind::Plain, rig.now.time).is_ok()], [begins; 2]);
    }
}

#[test]
fn only_a_takeover_reads_the_journal_and_one_whose_work_does_not_begin_is_put_back() {
    let mut first = Rig::claimed(plain(), Origin::CALLER, true);
    assert!(!first.run.may_have_journal() && first.run.interrupt(Cause::Cancellation));
    assert_eq!(first.last_writes(), ["stop", "release"]);

    let taking = || Rig::taking(&lapsed(&plain(), true), plain(), Vec::new());
    let mut second = taking();
    assert!(second.run.may_have_journal() && second.run.interrupt(Cause::Cancellation));
    assert_eq!(second.last_writes(), ["stop", "Interrupted counted:1"]);
    let mut second = taking();
    second.perform(Task::prepare()).unwrap();
    assert_eq!(second.actions(), ["read"]);
}

#[test]
fn a_step_confirms_the_key_after_a_wait_or_half_a_lease() {
    let mut rig = Rig::new(plain());
    rig.pass(SECOND * 4).step("a");
    assert!(rig.run.may_have_journal());
    rig.run.note_wait();
    rig.begin("b");
    rig.pass(SECOND * 4).begin("c");
    rig.pass(SECOND).begin("d");
    assert_eq!(rig.actions(), ["#0 a Saved", "renew", "renew"]);
}

#[test]
fn a_saved_entry_or_a_commit_confirms_the_key_and_a_renewal_in_the_background_does_not() {
    let mut rig = Rig::new(plain());
    let [a, b] = ["a", "b"].map(|name| rig.begin(name));
    rig.run.note_wait();
    rig.succeed(a).unwrap();
    rig.begin("c");
    rig.run.note_wait();
    rig.run.note_commit(b, saved("value"));
    rig.begin("d");
    assert_eq!(rig.actions(), ["#0 a Saved"]);
    rig.run.note_wait();
    rig.perform(Task::renew()).unwrap();
    rig.begin("e");
    assert_eq!(rig.actions(), ["renew", "renew"]);
}

#[test]
fn a_lease_that_cannot_lapse_is_never_renewed_for_time_and_is_confirmed_before_every_step() {
    let ownership = Ownership::new(plain(), Bytes::new(), None);
    let mut rig = Rig::with(Instant::now(), Run::leased(ownership, Origin::CALLER, false));
    let takeover = Ownership::new(plain().take_over(&lapsed(&plain(), true)).0, Bytes::new(), None);
    assert!(!rig.run.must_prepare() && Run::leased(takeover, Origin::CALLER, false).must_prepare());
    rig.begin("a");
    rig.pass(LEASE * 2).begin("b");
    rig.begin("c");
    assert_eq!(rig.actions(), ["renew"; 3]);
    assert_eq!(rig.end(Ok("done")), ["complete done"]);
}

#[test]
fn no_step_starts_on_a_confirmation_that_is_older_than_the_lease() {
    for (second, result) in [(Script::Apply, "ran"), (Script::Slow(LEASE), "store_unavailable")] {
        let mut rig = Rig::new(plain());
        rig.run.note_wait();
        assert_eq!(rig.script([Script::Slow(LEASE), second]).step("a"), result);
        assert_eq!(rig.actions()[..2], ["renew", "renew"]);
    }
    let mut rig = Rig::new(plain());
    assert!(rig.script([Script::Slow(LEASE), TAKEN]).start("a", StepKind::AtMostOnce).is_err());
    assert_eq!(rig.actions(), ["#0 a Begun", "renew", "lease_lost!"]);
}

#[test]
fn a_step_that_finds_the_key_taken_ends_every_step_of_the_attempt() {
    let mut first = Rig::new(plain());
    first.step("a");
    let mut rig = first.retry();
    let open = rig.start("open", StepKind::Transactional).unwrap();
    rig.actions();
    assert!(matches!(rig.script([TAKEN]).perform(Task::confirm_ownership()), Err(Error::InProgress)));
    assert_eq!([rig.step("a"), rig.step("b")], ["in_progress"; 2]);
    assert!(matches!(rig.run.entry_to_commit(open, saved("value")), Err(Error::InProgress)));
    assert_eq!(rig.actions(), ["renew", "lease_lost!"]);
    rig.perform(Task::renew()).unwrap();
    assert_eq!(rig.actions(), ["renew"]);
}

#[test]
fn a_renewal_reports_a_loss_once_and_not_for_the_attempts_own_ending() {
    let renew = |rig: &mut Rig, script| {
        rig.script([script]).perform(Task::renew()).unwrap();
        rig.actions()
    };
    let mut rig = Rig::new(plain());
    assert_eq!(renew(&mut rig, OWN), ["renew"]);
    assert_eq!(renew(&mut rig, TAKEN), ["renew", "lease_lost!"]);
    assert_eq!(renew(&mut rig, TAKEN), ["renew"]);
    let mut ended = Rig::new(plain());
    ended.end(Err(Cause::Failure));
    assert_eq!([renew(&mut ended, TAKEN), renew(&mut ended, ABSENT)], [["renew"]; 2]);
}

#[test]
fn a_key_that_the_store_lost_is_taken_back_with_its_steps_and_their_order() {
    for answer in [Script::Apply, OWN] {
        let mut rig = Rig::new(plain());
        rig.step("a");
        let b = rig.begin("b");
        rig.call("never begun", StepKind::Plain);
        rig.actions();
        rig.script([ABSENT, ABSENT, answer]).succeed(b).unwrap();
        assert_eq!(rig.actions(), ["#1 b Saved", "renew", "lease_lost!", "insert input", "#2 b Saved"]);
        rig.begin("c");
        assert_eq!(rig.actions(), ["#3 a Saved", "#4 path from 0 a:Value"]);
    }
}

#[test]
fn a_key_that_another_has_inserted_or_that_refuses_an_entry_twice_is_lost() {
    let mut rig = Rig::new(plain());
    assert_eq!(rig.script([ABSENT, ABSENT, TAKEN]).step("a"), "in_progress");
    let mut rig = Rig::new(plain());
    assert_eq!(rig.script([OWN, Script::Apply, OWN]).step("a"), "in_progress");
    assert_eq!(rig.actions(), ["#0 a Saved", "renew", "#1 a Saved", "lease_lost!"]);
}

#[test]
fn each_entry_that_is_written_again_has_a_second_try_of_its_own() {
    let mut rig = Rig::new(plain());
    rig.step("a");
    rig.step("b");
    rig.script([ABSENT]).perform(Task::renew()).unwrap();
    assert_eq!(
        rig.script([OWN, Script::Apply, Script::Apply, OWN, Script::Apply, Script::Apply, OWN]).step("c"),
        "ran"
    );
}

#[test]
fn a_reply_from_before_the_store_lost_the_journal_confirms_nothing() {
    let mut rig = Rig::new(plain());
    let step = rig.begin("a");
    rig.run.note_progress(step, saved("value"));
    let mut saving = Task::save_step(step);
    assert!(matches!(rig.run.advance(&mut saving, Reply::None, rig.now), Action::Append(0, _)));
    rig.script([ABSENT]).perform(Task::renew()).unwrap();
    assert!(matches!(rig.run.advance(&mut saving, Reply::Applied, rig.now), Action::Append(1, _)));
}

#[test]
fn a_key_that_was_taken_back_while_its_attempt_ended_is_freed_unless_it_is_left() {
    for (was_lost, has_step, actions) in [(true, false, &["release"][..]), (true, true, &[]), (false, false, &[])] {
        let mut rig = Rig::new(plain());
        if has_step {
            rig.step("a");
        }
        rig.script(was_lost.then_some(ABSENT)).perform(Task::renew()).unwrap();
        rig.end(Err(Cause::Failure));
        rig.perform(Task::release_reclaimed_key()).unwrap();
        assert_eq!(rig.actions(), actions);
    }
}

#[test]
fn resume_within_stops_the_steps_of_an_attempt_only_if_it_resumes() {
    let mut earlier = Rig::new(plain());
    earlier.step("a");
    let queued = plain().with_recovery(NameTag::of("work"), true, 0).queued();
    for (key, entries, resumes) in [
        (lapsed(&plain(), true), Vec::new(), true),
        (lapsed(&plain(), false), earlier.entries.clone(), true),
        (lapsed(&plain(), true), earlier.entries.clone(), true),
        (lapsed(&plain(), false), Vec::new(), false),
        (lapsed(&queued, false), Vec::new(), false),
    ] {
        let mut rig = Rig::taking(&key, plain(), entries).prepared();
        assert_eq!(rig.pass(SECOND * 89).step("b"), "ran");
        assert_eq!(rig.pass(SECOND).step("c"), if resumes { "store_unavailable" } else { "ran" });
        assert_eq!(rig.pass(SECOND * 100).start("c2", StepKind::AtMostOnce).is_err(), resumes);
    }
}
