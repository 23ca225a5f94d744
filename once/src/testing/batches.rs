//! The contract of [`Store::batch`]. A store that takes no batches passes it with single calls.

use super::subject::{Checked, LONG, StoreUnderTest, expect, fresh, holding_retry, other_input, replay, retry};
use crate::store::ClaimOutcome::{self, Acquired, InProgress, Interrupted, Mismatch, TakenOver};
use crate::store::batch::{Answer, Batch, Call, CallKind};
use crate::store::{Claim, State, Store};

/// Makes the calls as the engine does: together, and then alone where the batch has no answer.
/// Each call's record is its owner's token.
pub(super) async fn send(
    s: &StoreUnderTest<impl Store>,
    kind: CallKind,
    claims: &[Claim],
) -> Checked<Vec<Option<Answer>>> {
    let record = |claim: &Claim| {
        if matches!(kind, CallKind::Complete | CallKind::Append) { claim.owner.as_bytes().to_vec() } else { Vec::new() }
    };
    let mut batch = Batch { kind, calls: claims.iter().map(|claim| Call::new(*claim, &record(claim))).collect() };
    s.0.batch(&mut batch).await?;
    let mut answers = Vec::new();
    for Call { claim, record, answer, .. } in batch.calls {
        answers.push(match kind {
            _ if answer.is_some() => answer,
            CallKind::Claim => Some(Answer::Claimed(s.0.claim(&claim).await?)),
            CallKind::Renew => s.0.renew(&claim).await?.then_some(Answer::Done),
            CallKind::Complete => s.0.complete(&claim, &record).await?.then_some(Answer::Done),
            CallKind::Append => s.0.append(&claim, 0, &record).await?.then_some(Answer::Done),
            CallKind::Release => Some(s.0.release(&claim).await.map(|()| Answer::Done)?),
        });
    }
    Ok(answers)
}

fn claimed<const N: usize>(outcomes: [ClaimOutcome; N]) -> Vec<Option<Answer>> {
    outcomes.map(|outcome| Some(Answer::Claimed(outcome))).into()
}

pub(super) async fn a_batch_agrees_with_single_calls(s: StoreUnderTest<impl Store>) -> Checked {
    let (running, done) = (s.acquired(LONG, LONG).await?, s.completed(LONG, b"done").await?);
    let (held, dead, new) = (s.interrupted().await?, s.interrupted().await?, fresh(LONG, LONG));
    let claims = [new, retry(&running), retry(&done), other_input(&done), holding_retry(&held), retry(&dead)];
    let outcomes = claimed([Acquired, InProgress, replay(b"done"), Mismatch, Interrupted, TakenOver]);
    expect("claims", send(&s, CallKind::Claim, &claims).await?, outcomes)?;

    let (yes, not_mine) = (Some(Answer::Done), retry(&running));
    let renewals = [Claim { lease: LONG, ..held }, new.lapsed(), not_mine, done, dead];
    expect("renewals", send(&s, CallKind::Renew, &renewals).await?, vec![yes.clone(), yes.clone(), None, None, None])?;
    expect("a renewed entry", s.state(&held).await?, Some(State::Running(held.owner)))?;
    expect("an entry renewed for no time", s.state(&new).await?, Some(State::Interrupted(new.owner)))?;

    let completions = send(&s, CallKind::Complete, &[new, not_mine, dead, done]).await?;
    expect("completions", completions, vec![yes.clone(), None, None, yes])?;
    send(&s, CallKind::Release, &[held, not_mine, new, done, fresh(LONG, LONG)]).await?;
    let retries = [retry(&held), retry(&running), retry(&new), retry(&done)];
    let outcomes = claimed([Acquired, InProgress, replay(new.owner.as_bytes()), replay(b"done")]);
    expect("retries after the releases", send(&s, CallKind::Claim, &retries).await?, outcomes)
}

pub(super) async fn a_batch_may_hold_one_id_twice(s: StoreUnderTest<impl Store>) -> Checked {
    let first = fresh(LONG, LONG);
    let claims = [first, retry(&first)];
    let answers = send(&s, CallKind::Claim, &claims).await?;
    let winner = usize::from(answers != claimed([Acquired, InProgress]));
    expect("the claims", winner == 0 || answers == claimed([InProgress, Acquired]), true)?;
    let (winner, loser) = (claims[winner], claims[1 - winner]);
    for kind in [CallKind::Renew, CallKind::Complete] {
        let answers = send(&s, kind, &[loser, winner, winner]).await?;
        expect("the loser's write and the winner's", answers, vec![None, Some(Answer::Done), Some(Answer::Done)])?;
    }
    s.answers("a retry", &retry(&first), replay(winner.owner.as_bytes())).await
}

pub(super) async fn batches_in_opposite_orders_do_not_deadlock(s: StoreUnderTest<impl Store>) -> Checked {
    let one: Vec<_> = (0..50).map(|_| fresh(LONG, LONG)).collect();
    let other: Vec<_> = one.iter().rev().map(retry).collect();
    let both = async |kind, one: &[Claim], other: &[Claim]| {
        futures_util::future::try_join(send(&s, kind, one), send(&s, kind, other)).await
    };
    let (first, second) = both(CallKind::Claim, &one, &other).await?;
    let is_won = |(_, answer): &(&Claim, Option<Answer>)| *answer == Some(Answer::Claimed(Acquired));
    let won: Vec<_> =
        one.iter().chain(&other).zip(first.into_iter().chain(second)).filter(is_won).map(|(claim, _)| *claim).collect();
    expect("the claims that won", won.len(), one.len())?;

    let reversed: Vec<_> = won.iter().rev().copied().collect();
    let renewed = vec![Some(Answer::Done); won.len()];
    expect("renewals", both(CallKind::Renew, &won, &reversed).await?, (renewed.clone(), renewed))?;
    both(CallKind::Release, &won, &reversed).await?;
    for claim in &won {
        expect("a released entry", s.state(claim).await?, None)?;
    }
    Ok(())
}
