//! The contract of the journal. A store that keeps none passes each case.

use super::batches::send;
use super::subject::{Checked, LONG, MEDIUM, SHORT, StoreUnderTest, expect, fresh, holding_retry, other_input, retry};
use crate::store::ClaimOutcome::{Acquired, Mismatch, Resumed, TakenOver};
use crate::store::batch::{Answer, CallKind};
use crate::store::{Claim, State, Store};

impl<S: Store> StoreUnderTest<S> {
    async fn keeps_no_journals(&self) -> bool {
        self.0.journal(&fresh(LONG, LONG).id).await.is_err_and(|error| error.is_unsupported())
    }

    /// Claims a key, and gives it the entry `first`.
    async fn journaled(&self, claim: Claim) -> Checked<Claim> {
        self.answers("a claim on a free key", &claim, Acquired).await?;
        let claim = claim.with_journal();
        expect("the owner's append", self.0.append(&claim, 0, b"first").await?, true).map(|()| claim)
    }

    async fn has_entries(&self, what: &str, claim: &Claim, expected: &[(u32, &[u8])]) -> Checked {
        let found = self.0.journal(&claim.id).await?;
        expect(what, &found.iter().map(|(number, entry)| (*number, &entry[..])).collect::<Vec<_>>()[..], expected)
    }
}

pub(super) async fn a_journal_is_written_only_by_its_owner(s: StoreUnderTest<impl Store>) -> Checked {
    if s.keeps_no_journals().await {
        return Ok(());
    }
    let (claim, bytes) = (s.journaled(fresh(LONG, LONG)).await?, (0..=255).collect::<Vec<u8>>());
    let done = s.completed(LONG, b"done").await?;
    for (what, by, number, entry, expected) in [
        ("an entry past a gap", claim, 10, &bytes[..], true),
        ("an entry in the gap", claim, 2, b"late", true),
        ("a repeated entry", claim, 0, b"first", true),
        ("other bytes for a number", claim, 0, b"other", false),
        ("another owner's entry", retry(&claim), 3, b"other", false),
        ("an entry for a free key", fresh(LONG, LONG), 0, b"other", false),
        ("an entry for a completed key", done, 0, b"other", false),
    ] {
        expect(what, s.0.append(&by.with_journal(), number, entry).await?, expected)?;
    }
    s.has_entries("the journal", &claim, &[(0, b"first"), (2, b"late"), (10, &bytes)]).await
}

pub(super) async fn a_journal_passes_to_each_new_owner(s: StoreUnderTest<impl Store>) -> Checked {
    if s.keeps_no_journals().await {
        return Ok(());
    }
    let dead = s.journaled(fresh(SHORT, LONG)).await?;
    s.reaches(&dead, Some(State::Interrupted(dead.owner))).await?;
    let second = retry(&dead).with_journal();
    s.answers("a retry after the lease", &second, TakenOver).await?;
    expect("the replaced owner's append", s.0.append(&dead, 1, b"late").await?, false)?;
    s.0.suspend(&dead).await?;
    expect("the new owner's append", s.0.append(&second, 1, b"second").await?, true)?;

    for _ in 0..2 {
        s.0.suspend(&second).await?;
    }
    expect("is suspended", matches!(s.state(&second).await?, Some(State::Suspended(_))), true)?;
    let late = [s.0.append(&second, 2, b"late").await?, s.0.renew(&second).await?, s.0.complete(&second, b"").await?];
    expect("an append, a renewal and a completion after suspending", late, [false; 3])?;
    s.0.release(&second).await?;
    s.answers("other input for a suspended key", &other_input(&dead), Mismatch).await?;
    s.answers("a retry that does not take over", &holding_retry(&dead), Resumed).await?;
    s.has_entries("the third owner's journal", &dead, &[(0, b"first"), (1, b"second")]).await
}

pub(super) async fn a_journal_ends_with_its_key(s: StoreUnderTest<impl Store>) -> Checked {
    if s.keeps_no_journals().await {
        return Ok(());
    }
    let (completed, released) = (s.journaled(fresh(LONG, SHORT)).await?, s.journaled(fresh(LONG, LONG)).await?);
    let (removed, expired) = (s.journaled(fresh(LONG, LONG)).await?, s.journaled(fresh(LONG, SHORT)).await?);
    s.0.complete(&completed, b"done").await?;
    s.has_entries("a completed key's journal", &completed, &[]).await?;
    s.0.release(&released).await?;
    s.0.remove(&removed.id).await?;
    s.0.suspend(&expired).await?;
    for ended in [completed, released, removed, expired] {
        s.reaches(&ended, None).await?;
        // The key's next use dies before it writes. What is taken over must not be the last use's journal.
        let next = Claim { lease: SHORT, ..retry(&ended) };
        s.answers("the key's next use", &next, Acquired).await?;
        s.reaches(&next, Some(State::Interrupted(next.owner))).await?;
        let after = retry(&ended).with_journal();
        s.answers("its retry", &after, TakenOver).await?;
        s.has_entries("the journal of a key that is used anew", &ended, &[]).await?;
        expect("its first entry", s.0.append(&after, 0, b"anew").await?, true)?;
    }
    Ok(())
}

pub(super) async fn a_journal_lasts_as_long_as_its_key(s: StoreUnderTest<impl Store>) -> Checked {
    if s.keeps_no_journals().await {
        return Ok(());
    }
    let (renewed, suspended) = (s.journaled(fresh(SHORT, MEDIUM)).await?, s.journaled(fresh(SHORT, MEDIUM)).await?);
    s.0.renew(&Claim { lease: LONG, ..renewed }).await?;
    s.0.suspend(&Claim { ttl: LONG, ..suspended }).await?;
    let taken = s.journaled(fresh(SHORT, MEDIUM)).await?;
    s.reaches(&taken, Some(State::Interrupted(taken.owner))).await?;
    s.answers("a retry after the lease", &retry(&taken), TakenOver).await?;
    s.reaches(&s.acquired(SHORT * 3, MEDIUM).await?, None).await?;
    s.0.sweep().await?;
    for claim in [renewed, suspended, taken] {
        s.has_entries("a journal past its first retention", &claim, &[(0, b"first")]).await?;
    }
    Ok(())
}

pub(super) async fn one_of_many_racing_resumptions_wins(s: StoreUnderTest<impl Store>) -> Checked {
    if s.keeps_no_journals().await {
        return Ok(());
    }
    let claim = s.journaled(fresh(LONG, LONG)).await?;
    s.0.suspend(&claim).await?;
    s.one_wins(&claim, Resumed).await?;
    s.has_entries("the winner's journal", &claim, &[(0, b"first")]).await
}

pub(super) async fn a_batch_of_entries_agrees_with_single_calls(s: StoreUnderTest<impl Store>) -> Checked {
    if s.keeps_no_journals().await {
        return Ok(());
    }
    let (new, taken) = (s.acquired(LONG, LONG).await?.with_journal(), s.journaled(fresh(LONG, LONG)).await?);
    let answers = send(&s, CallKind::Append, &[new, new, taken, retry(&new), fresh(LONG, LONG)]).await?;
    expect("appends", answers, vec![Some(Answer::Done), Some(Answer::Done), None, None, None])?;
    send(&s, CallKind::Complete, &[retry(&new).with_journal(), taken]).await?;
    s.has_entries("a completed key's journal", &taken, &[]).await?;
    s.has_entries("a running key's journal", &new, &[(0, new.owner.as_bytes())]).await
}
