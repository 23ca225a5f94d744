//! The contract, one promise to a case.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::batches::{
    a_batch_agrees_with_single_calls, a_batch_may_hold_one_id_twice, batches_in_opposite_orders_do_not_deadlock,
};
use super::journal::*;
use super::subject::{
    Checked, LONG, MEDIUM, SHORT, StoreUnderTest, expect, fresh, holding_retry, other_input, replay, retry,
};
use crate::store::ClaimOutcome::{Acquired, InProgress, Interrupted, Mismatch, TakenOver};
use crate::store::{Bytes, Claim, Entry, State, Store};
use crate::{OnInterrupt, RecordId};

const ROUNDS: usize = 4;

macro_rules! cases {
    ($($case:ident,)*) => {
        pub(super) fn all<S: Store>(store: &Arc<S>) -> Vec<(&'static str, BoxFuture<'static, Checked>)> {
            vec![$((stringify!($case), $case(StoreUnderTest(store.clone())).boxed())),*]
        }
    };
}

cases! {
    a_running_key_refuses_others,
    one_of_many_racing_claims_wins,
    one_of_many_racing_takeovers_wins,
    ids_that_differ_in_one_bit_are_apart,
    any_record_comes_back_whole,
    the_fingerprint_survives_completion,
    only_the_owner_can_renew_complete_or_release,
    a_repeated_call_recognises_its_own_token,
    a_released_key_is_free,
    a_completed_entry_does_not_change,
    a_lapsed_lease_is_held_or_taken_over,
    a_replaced_owner_is_refused,
    a_late_owner_that_was_not_replaced_still_counts,
    a_renewal_restarts_lease_and_retention,
    an_expired_entry_is_absent,
    the_ttl_counts_from_completion,
    remove_deletes_an_entry_in_any_state,
    sweep_keeps_live_entries,
    a_batch_agrees_with_single_calls,
    a_batch_may_hold_one_id_twice,
    batches_in_opposite_orders_do_not_deadlock,
    a_journal_is_written_only_by_its_owner,
    a_journal_passes_to_each_new_owner,
    a_journal_ends_with_its_key,
    a_journal_lasts_as_long_as_its_key,
    one_of_many_racing_resumptions_wins,
    a_batch_of_entries_agrees_with_single_calls,
    unfinished_keys_are_listed_and_no_others,
}

async fn a_running_key_refuses_others(s: StoreUnderTest<impl Store>) -> Checked {
    let claim = s.acquired(LONG, LONG).await?;
    s.answers("a retry", &retry(&claim), InProgress).await?;
    s.answers("other input", &other_input(&claim), Mismatch).await?;
    expect("lookup", s.0.lookup(&claim.id).await?, Some(Entry::new(claim.fingerprint, State::Running(claim.owner))))
}

async fn one_of_many_racing_claims_wins(s: StoreUnderTest<impl Store>) -> Checked {
    for _ in 0..ROUNDS {
        s.one_wins(&fresh(LONG, LONG), Acquired).await?;
        let expired = s.completed(SHORT, b"old").await?;
        // No lookup, which might delete the entry and so spare the claims from replacing it.
        tokio::time::sleep(SHORT * 3).await;
        s.one_wins(&expired, Acquired).await?;
    }
    Ok(())
}

async fn one_of_many_racing_takeovers_wins(s: StoreUnderTest<impl Store>) -> Checked {
    for _ in 0..ROUNDS {
        s.one_wins(&s.interrupted().await?, TakenOver).await?;
    }
    Ok(())
}

async fn ids_that_differ_in_one_bit_are_apart(s: StoreUnderTest<impl Store>) -> Checked {
    let claim = fresh(LONG, LONG);
    // A text collation would take the first two for one, and ignore the ends of the others.
    for last in [b'A', b'a', b' ', 0] {
        let mut id = *claim.id.as_bytes();
        id[31] = last;
        s.answers("a claim on a similar id", &Claim { id: RecordId::from_bytes(id), ..retry(&claim) }, Acquired)
            .await?;
    }
    Ok(())
}

async fn any_record_comes_back_whole(s: StoreUnderTest<impl Store>) -> Checked {
    for len in [0, 1, 256, 1 << 20] {
        let record: Vec<u8> = (0..=u8::MAX).cycle().take(len).collect();
        let claim = s.completed(LONG, &record).await?;
        expect(&format!("a claim replays {len} bytes"), s.0.claim(&retry(&claim)).await? == replay(&record), true)?;
        expect("lookup", s.state(&claim).await?, Some(State::Completed(record.into())))?;
    }
    Ok(())
}

async fn the_fingerprint_survives_completion(s: StoreUnderTest<impl Store>) -> Checked {
    let claim = s.completed(LONG, b"done").await?;
    s.answers("other input", &other_input(&claim), Mismatch).await?;
    expect("lookup", s.0.lookup(&claim.id).await?.map(|entry| entry.fingerprint), Some(claim.fingerprint))
}

async fn only_the_owner_can_renew_complete_or_release(s: StoreUnderTest<impl Store>) -> Checked {
    let claim = s.acquired(LONG, LONG).await?;
    changes_nothing(&s, &retry(&claim)).await?;
    expect("the entry", s.state(&claim).await?, Some(State::Running(claim.owner)))?;
    let unclaimed = fresh(LONG, LONG);
    changes_nothing(&s, &unclaimed).await?;
    expect("a key that nobody claimed", s.state(&unclaimed).await?, None)
}

async fn changes_nothing(s: &StoreUnderTest<impl Store>, claim: &Claim) -> Checked {
    expect("renew without the key", s.0.renew(claim).await?, false)?;
    expect("complete without the key", s.0.complete(claim, b"not mine").await?, false)?;
    Ok(s.0.release(claim).await?)
}

async fn a_repeated_call_recognises_its_own_token(s: StoreUnderTest<impl Store>) -> Checked {
    let claim = s.acquired(LONG, LONG).await?;
    s.answers("the same claim again", &claim, Acquired).await?;
    for _ in 0..ROUNDS {
        expect("renew", s.0.renew(&claim).await?, true)?;
    }
    for _ in 0..ROUNDS {
        expect("complete", s.0.complete(&claim, b"done").await?, true)?;
    }
    s.answers("a retry", &retry(&claim), replay(b"done")).await
}

async fn a_released_key_is_free(s: StoreUnderTest<impl Store>) -> Checked {
    let claim = s.acquired(LONG, LONG).await?;
    s.0.release(&claim).await?;
    let next = other_input(&claim);
    s.answers("other input, after the release", &next, Acquired).await?;
    s.0.release(&claim).await?;
    expect("the entry, after the old release is sent again", s.state(&claim).await?, Some(State::Running(next.owner)))
}

async fn a_completed_entry_does_not_change(s: StoreUnderTest<impl Store>) -> Checked {
    let claim = s.completed(LONG, b"first").await?;
    s.0.complete(&claim, b"second").await?;
    expect("renew", s.0.renew(&claim).await?, false)?;
    s.0.release(&claim).await?;
    changes_nothing(&s, &retry(&claim)).await?;
    s.answers("a retry", &retry(&claim), replay(b"first")).await
}

async fn a_lapsed_lease_is_held_or_taken_over(s: StoreUnderTest<impl Store>) -> Checked {
    let claim = s.interrupted().await?;
    s.answers("a retry that holds", &holding_retry(&claim), Interrupted).await?;
    s.answers("other input", &other_input(&claim), Mismatch).await?;
    let new_owner = retry(&claim);
    s.answers("a retry", &new_owner, TakenOver).await?;
    expect("the entry", s.state(&claim).await?, Some(State::Running(new_owner.owner)))?;
    expect("a renewal for no time", s.0.renew(&new_owner.lapsed()).await?, true)?;
    s.answers("a retry that holds, straight after it", &holding_retry(&claim), Interrupted).await
}

async fn a_replaced_owner_is_refused(s: StoreUnderTest<impl Store>) -> Checked {
    let claim = s.interrupted().await?;
    let new_owner = retry(&claim);
    s.answers("a retry", &new_owner, TakenOver).await?;
    changes_nothing(&s, &claim).await?;
    expect("the new owner's complete", s.0.complete(&new_owner, b"new_owner").await?, true)?;
    changes_nothing(&s, &claim).await?;
    s.answers("a later retry", &retry(&claim), replay(b"new_owner")).await
}

async fn a_late_owner_that_was_not_replaced_still_counts(s: StoreUnderTest<impl Store>) -> Checked {
    let claim = s.interrupted().await?;
    expect("complete", s.0.complete(&claim, b"late").await?, true)?;
    s.answers("a retry", &retry(&claim), replay(b"late")).await
}

async fn a_renewal_restarts_lease_and_retention(s: StoreUnderTest<impl Store>) -> Checked {
    let claim = s.acquired(SHORT, MEDIUM).await?;
    s.reaches(&claim, Some(State::Interrupted(claim.owner))).await?;
    expect("renew", s.0.renew(&Claim { lease: LONG, ..claim }).await?, true)?;
    tokio::time::sleep(MEDIUM + SHORT).await;
    s.answers("a retry, past the first retention", &retry(&claim), InProgress).await
}

async fn an_expired_entry_is_absent(s: StoreUnderTest<impl Store>) -> Checked {
    for claim in [s.completed(SHORT, b"old").await?, s.acquired(SHORT, SHORT).await?] {
        s.reaches(&claim, None).await?;
        changes_nothing(&s, &claim).await?;
        let next = Claim { on_interrupt: OnInterrupt::Hold, ..other_input(&claim) };
        s.answers("other input", &next, Acquired).await?;
        expect(
            "the entry",
            s.0.lookup(&claim.id).await?,
            Some(Entry::new(next.fingerprint, State::Running(next.owner))),
        )?;
        expect("complete", s.0.complete(&next, b"new").await?, true)?;
        tokio::time::sleep(SHORT * 2).await;
        s.answers("a retry, past the old TTL", &retry(&next), replay(b"new")).await?;
    }
    Ok(())
}

async fn the_ttl_counts_from_completion(s: StoreUnderTest<impl Store>) -> Checked {
    let claim = s.acquired(LONG, MEDIUM).await?;
    tokio::time::sleep(MEDIUM).await;
    expect("complete", s.0.complete(&claim, b"done").await?, true)?;
    // This retry's own TTL is long, and must not extend the entry's.
    s.answers("a retry, a TTL after the claim", &retry(&claim), replay(b"done")).await?;
    s.reaches(&claim, None).await
}

async fn remove_deletes_an_entry_in_any_state(s: StoreUnderTest<impl Store>) -> Checked {
    for claim in [s.acquired(LONG, LONG).await?, s.interrupted().await?, s.completed(LONG, b"done").await?] {
        expect("remove", s.0.remove(&claim.id).await?, true)?;
        expect("remove, again", s.0.remove(&claim.id).await?, false)?;
        s.answers("other input", &other_input(&claim), Acquired).await?;
    }
    Ok(())
}

async fn sweep_keeps_live_entries(s: StoreUnderTest<impl Store>) -> Checked {
    let (running, held, done) =
        (s.acquired(LONG, SHORT).await?, s.interrupted().await?, s.completed(LONG, b"done").await?);
    s.0.sweep().await?;
    s.answers("a retry of running work", &retry(&running), InProgress).await?;
    s.answers("a retry of held work", &holding_retry(&held), Interrupted).await?;
    s.answers("a retry of completed work", &retry(&done), replay(b"done")).await
}

async fn unfinished_keys_are_listed_and_no_others(s: StoreUnderTest<impl Store>) -> Checked {
    let (running, dead, done) = (s.acquired(LONG, LONG).await?, s.interrupted().await?, s.completed(LONG, b"").await?);
    let expired = s.acquired(SHORT, SHORT).await?;
    s.reaches(&expired, None).await?;
    let (claims, mut found, mut cursor) = ([running, dead, done, expired], [const { None }; 4], Some(Bytes::new()));
    while let Some(next) = cursor {
        let page = match s.0.unfinished(&next).await {
            Err(error) if error.is_unsupported() => return Ok(()),
            page => page?,
        };
        for (id, entry) in page.entries {
            if let Some(at) = claims.iter().position(|claim| claim.id == id) {
                found[at] = Some(entry.state);
            }
        }
        cursor = page.next;
    }
    expect(
        "the listing",
        found,
        [Some(State::Running(running.owner)), Some(State::Interrupted(dead.owner)), None, None],
    )
}
