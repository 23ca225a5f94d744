//! The contract, one promise to a case.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, try_join};

use super::subject::{Checked, Content, INPUT, Key, LONG, MEDIUM, SHORT, StoreUnderTest, expect};
use crate::format::RecordId;
use crate::store::Condition::{Due, Finished, Unfinished};
use crate::store::{Change, Found, Listed, Listing, Row, Store, Write};

const NOW: Duration = Duration::ZERO;

macro_rules! cases {
    ($($case:ident,)*) => {
        pub(super) fn all<S: Store>(store: &Arc<S>) -> Vec<(&'static str, BoxFuture<'static, Checked>)> {
            vec![$((stringify!($case), $case(StoreUnderTest(store.clone())).boxed())),*]
        }
    };
}

cases! {
    each_write_applies_only_if_its_condition_holds,
    one_of_many_racing_inserts_wins,
    one_of_many_racing_replacements_wins,
    an_entry_that_races_a_new_owner_is_kept_or_refused,
    ids_that_differ_in_one_bit_are_apart,
    any_payload_comes_back_whole,
    keys_that_are_read_together_are_as_they_are_alone,
    times_count_from_the_last_write,
    a_keys_next_use_sees_nothing_of_the_last,
    a_journal_lasts_as_long_as_its_key,
    a_slice_may_hold_one_id_twice,
    slices_in_opposite_orders_do_not_deadlock,
    unfinished_keys_are_listed_by_due_time,
    a_listing_has_every_key_within_max_overdue,
}

/// What a key holds once `change` has been applied to it.
fn after(change: &Change, before: Option<Content>) -> Option<Content> {
    let content = |row: &Row, record: Option<Bytes>, input, journal| {
        let (is_due, status) = (record.is_none() && row.due_in.is_zero(), row.status.clone());
        Content { fingerprint: row.fingerprint, owner: row.owner, status, is_due, record, input, journal }
    };
    match change {
        Change::Insert { row, input } => Some(content(row, None, input.clone(), Vec::new())),
        Change::Replace { row, record: None, .. } => before.map(|old| content(row, None, old.input, old.journal)),
        Change::Replace { row, record, .. } => Some(content(row, record.clone(), Bytes::new(), Vec::new())),
        Change::Renew { due_in, .. } => before.map(|old| Content { is_due: due_in.is_zero(), ..old }),
        Change::Append { number, entry, .. } => before.map(|mut content| {
            content.journal.retain(|(other, _)| other != number);
            content.journal.push((*number, entry.clone()));
            content.journal.sort_unstable_by_key(|(number, _)| *number);
            content
        }),
        Change::Delete { .. } | Change::Remove => None,
    }
}

/// Every kind of write, by the owner and by another, to a key in every state; alone, and all in one slice.
async fn each_write_applies_only_if_its_condition_holds(s: StoreUnderTest<impl Store>) -> Checked {
    type History = fn(&Key) -> Vec<Write>;
    let states: [(&str, History); 6] = [
        ("absent", |_| vec![]),
        ("leased", |key| vec![key.insert()]),
        ("due", |key| vec![key.insert(), key.renew(NOW, LONG)]),
        ("journaled", |key| vec![key.insert(), key.append(5, b"five"), key.renew(NOW, LONG)]),
        ("finished", |key| vec![key.insert(), key.append(5, b"five"), key.complete(b"first", LONG)]),
        ("expired", |key| vec![key.insert(), key.append(5, b"five"), key.renew(NOW, SHORT)]),
    ];
    let writes: [fn(&Key) -> Write; 15] = [
        |key| key.rival().insert(),
        |key| {
            key.replace(Unfinished, &Key { row: Row { status: "left".into(), due_in: NOW, ..key.row }, ..*key }, None)
        },
        |key| key.replace(Unfinished, &key.rival(), None),
        |key| key.replace(Due, &key.rival(), None),
        |key| key.replace(Due, &key.rival(), Some(b"resolved")),
        |key| key.replace(Finished, &key.rival(), Some(b"replaced")),
        |key| key.complete(b"second", LONG),
        |key| key.renew(LONG, LONG),
        |key| key.append(2, b"two"),
        |key| key.append(5, b"five"),
        |key| key.append(5, b"other"),
        |key| key.delete(Unfinished),
        |key| key.delete(Due),
        |key| key.delete(Finished),
        |key| Write::new(key.id, Change::Remove),
    ];
    for slice_len in [1, usize::MAX] {
        let mut trials = Vec::new();
        for (write, (state, history)) in writes.iter().flat_map(|write| states.map(|state| (write, state))) {
            for by in ["its owner", "another"] {
                let key = Key::new(LONG, LONG);
                s.apply(history(&key)).await?;
                let write = if by == "another" { write(&key.rival()) } else { write(&key) };
                trials.push((format!("{} by {by}, of a key that is {state}", write.name()), key, write));
            }
        }
        tokio::time::sleep(SHORT * 2).await;
        for trials in trials.chunks(slice_len) {
            let mut before = Vec::new();
            for (_, key, _) in trials {
                before.push(s.0.read(&key.id).await?);
            }
            let answers = s.send_all(&trials.iter().map(|(.., write)| write.clone()).collect::<Vec<_>>()).await?;
            for (((what, key, write), before), answer) in trials.iter().zip(before).zip(answers) {
                let found = before.as_ref().map(|stored| &stored.found);
                let applies = write.applies_to(found, before.as_ref().map_or(&[], |stored| &stored.journal));
                let seen = |found: &Found| {
                    (found.row.fingerprint, found.row.owner, found.row.status.clone(), found.record.clone())
                };
                let expected = if applies { Ok(()) } else { Err(found.map(seen)) };
                expect(what, answer.map_err(|found| found.as_ref().map(seen)), expected)?;
                let before = before.map(Content::of);
                let expected = if applies { after(&write.change, before) } else { before };
                expect(&format!("after {what}"), s.content(key).await?, expected)?;
            }
        }
    }
    Ok(())
}

async fn one_of_many_racing_inserts_wins(s: StoreUnderTest<impl Store>) -> Checked {
    for _ in 0..4 {
        let expired = s.inserted(NOW, SHORT).await?;
        // No read, which might delete the key and so spare the inserts from replacing it.
        tokio::time::sleep(SHORT * 3).await;
        for key in [Key::new(LONG, LONG), expired] {
            expect("the inserts that won", s.race((0..32).map(|_| key.rival().insert())).await?, 1)?;
        }
    }
    Ok(())
}

async fn one_of_many_racing_replacements_wins(s: StoreUnderTest<impl Store>) -> Checked {
    for record in [None, Some(&b"done"[..])].repeat(2) {
        let key = s.inserted(NOW, LONG).await?;
        expect("the replacements that won", s.race((0..32).map(|_| key.replace(Due, &key.rival(), record))).await?, 1)?;
    }
    Ok(())
}

async fn an_entry_that_races_a_new_owner_is_kept_or_refused(s: StoreUnderTest<impl Store>) -> Checked {
    for _ in 0..8 {
        let key = s.inserted(NOW, LONG).await?;
        let write =
            |number| if number == 8 { key.replace(Due, &key.rival(), None) } else { key.append(number, b"entry") };
        let applied = s.race((0..17).map(write)).await?;
        expect(
            "the new owner's entries",
            s.content(&key).await?.map(|content| content.journal.len() + 1),
            Some(applied),
        )?;
    }
    Ok(())
}

async fn ids_that_differ_in_one_bit_are_apart(s: StoreUnderTest<impl Store>) -> Checked {
    let key = Key::new(LONG, LONG);
    // A text collation would take the first two for one, and ignore the ends of the others.
    let similar = [b'A', b'a', b' ', 0].map(|last| {
        let mut id = *key.id.as_bytes();
        id[31] = last;
        Key { id: RecordId::from_bytes(id), ..key.rival() }.insert()
    });
    s.apply(similar).await
}

async fn any_payload_comes_back_whole(s: StoreUnderTest<impl Store>) -> Checked {
    for len in [0, 1, 256, 1 << 20] {
        let (key, bytes) = (Key::new(LONG, LONG), (0..=u8::MAX).cycle().take(len).collect::<Bytes>());
        let insert = Write::new(key.id, Change::Insert { row: key.row.clone(), input: bytes.clone() });
        s.apply([insert, key.append(u32::MAX - 1, &bytes)]).await?;
        let held = s.content(&key).await?.map(|content| (content.input, content.journal));
        let is_whole = held == Some((bytes.clone(), vec![(u32::MAX - 1, bytes.clone())]));
        expect(&format!("an input and an entry of {len} bytes"), is_whole, true)?;
        s.apply([key.complete(&bytes, LONG)]).await?;
        let replay = s.send_all(&[key.rival().insert(), Key::new(LONG, LONG).insert()]).await?.swap_remove(0);
        let record = replay.err().flatten().and_then(|found| found.record);
        expect(&format!("a record of {len} bytes"), record == Some(bytes), true)?;
    }
    Ok(())
}

async fn times_count_from_the_last_write(s: StoreUnderTest<impl Store>) -> Checked {
    let key = s.inserted(SHORT, MEDIUM).await?;
    s.wait_until("it becomes due", &key, |content| content.is_some_and(|content| content.is_due)).await?;
    s.apply([key.renew(NOW, LONG)]).await?;
    tokio::time::sleep(MEDIUM + SHORT).await;
    let (found, heir) = (s.found(&key).await?, key.rival());
    expect(
        "it is overdue by a second",
        (MEDIUM..LONG).contains(&found.elapsed.saturating_sub(found.row.due_in)),
        true,
    )?;
    expect("it has a second less left", (LONG / 2..LONG - MEDIUM).contains(&found.expires_in()), true)?;
    s.apply([key.replace(Due, &heir, None)]).await?;
    expect("its age outlasts a replacement", (MEDIUM..LONG).contains(&s.found(&key).await?.age), true)?;
    s.apply([heir.complete(b"done", MEDIUM)]).await?;
    // This insert's own expiry is long, and must not become the record's.
    expect("inserts that won", s.count(&[key.insert()]).await?, 0)?;
    s.wait_until("it expires", &key, |content| content.is_none()).await
}

async fn a_keys_next_use_sees_nothing_of_the_last(s: StoreUnderTest<impl Store>) -> Checked {
    let endings: [fn(&Key) -> Write; 3] =
        [|key| key.complete(b"done", SHORT), |key| key.renew(NOW, SHORT), |key| Write::new(key.id, Change::Remove)];
    for end in endings {
        let key = s.inserted(LONG, LONG).await?;
        s.apply([key.append(0, b"old"), end(&key)]).await?;
        s.wait_until("it has gone", &key, |content| content.is_none()).await?;
        let next = Key { id: key.id, ..Key::new(NOW, LONG) };
        let heir = next.rival();
        s.apply([next.insert(), next.replace(Due, &heir, None), heir.append(0, b"new")]).await?;
        let held = s.content(&key).await?.map(|content| (content.fingerprint, content.input, content.journal));
        expect("the next use", held, Some((next.row.fingerprint, INPUT, vec![(0, "new".into())])))?;
    }
    Ok(())
}

async fn a_journal_lasts_as_long_as_its_key(s: StoreUnderTest<impl Store>) -> Checked {
    let (renewed, taken) = (s.inserted(NOW, MEDIUM).await?, s.inserted(NOW, MEDIUM).await?);
    s.apply([renewed.append(0, b"first"), renewed.renew(LONG, LONG)]).await?;
    s.apply([taken.append(0, b"first"), taken.replace(Due, &taken.rival(), None)]).await?;
    let done = s.inserted(NOW, MEDIUM).await?;
    s.apply([done.complete(b"done", LONG)]).await?;
    s.wait_until("a later key expires", &s.inserted(NOW, MEDIUM + SHORT).await?, |content| content.is_none()).await?;
    s.0.sweep().await?;
    for (key, entries) in [(renewed, 1), (taken, 1), (done, 0)] {
        let journal = s.content(&key).await?.map(|content| content.journal.len());
        expect("a journal past its first expiry, and a sweep", journal, Some(entries))?;
    }
    Ok(())
}

async fn a_slice_may_hold_one_id_twice(s: StoreUnderTest<impl Store>) -> Checked {
    let key = Key::new(LONG, LONG);
    let rivals = [key.rival(), key];
    let answers = s.send_all(&rivals.each_ref().map(Key::insert)).await?;
    expect("the inserts that won", answers.iter().flatten().count(), 1)?;
    let (winner, loser) = (&rivals[usize::from(answers[0].is_err())], &rivals[usize::from(answers[0].is_ok())]);
    expect("renewals", s.count(&[loser, winner, winner].map(|key| key.renew(LONG, LONG))).await?, 2)?;
    expect("entries under one number", s.count(&[winner.append(0, b"one"), winner.append(0, b"other")]).await?, 1)?;
    expect("entries under two", s.count(&[winner.append(1, b"one"), winner.append(2, b"one")]).await?, 2)?;
    let answers = s.send_all(&[loser, winner].map(|key| key.complete(key.row.owner.as_bytes(), LONG))).await?;
    expect("completions", [answers[0].is_ok(), answers[1].is_ok()], [false, true])?;
    expect("the record", s.found(winner).await?.record.as_deref(), Some(&winner.row.owner.as_bytes()[..]))
}

async fn slices_in_opposite_orders_do_not_deadlock(s: StoreUnderTest<impl Store>) -> Checked {
    let one: Vec<_> = (0..50).map(|_| Key::new(LONG, LONG)).collect();
    let other: Vec<_> = one.iter().rev().map(Key::rival).collect();
    let writes: [fn(&Key) -> Write; 3] = [Key::insert, |key| key.renew(LONG, LONG), |key| key.delete(Unfinished)];
    for write in writes {
        let [forward, backward] = [&one, &other].map(|keys| keys.iter().map(write).collect::<Vec<_>>());
        let (first, second) = try_join(s.count(&forward), s.count(&backward)).await?;
        expect(&format!("each {} that was applied", forward[0].name()), first + second, one.len())?;
    }
    Ok(())
}

async fn unfinished_keys_are_listed_by_due_time(s: StoreUnderTest<impl Store>) -> Checked {
    let (last, first, second) =
        (s.inserted(LONG / 2, LONG).await?, s.inserted(LONG, LONG).await?, s.inserted(LONG / 4, LONG).await?);
    let heir = Key { row: Row { due_in: NOW, ..first.rival().row }, ..first };
    s.apply([first.replace(Unfinished, &heir, None)]).await?;
    let ids = [first.id, second.id, last.id];
    let listed = s.list(Listing::default(), &ids).await?;
    let seen = |key: &Listed| (key.id, key.found.as_ref().map(|found| (found.row.status.clone(), found.is_due())));
    let expected = [(&heir, true), (&second, false), (&last, false)]
        .map(|(key, is_due)| (key.id, Some((key.row.status.clone(), is_due))));
    expect("the listing", listed.iter().map(seen).collect(), expected.to_vec())?;

    let due = s.list(Listing { only_due: true, ..Listing::default() }, &ids).await?;
    expect("the first key that is due", due.first().map(|key| key.id), Some(first.id))?;
    s.apply([heir.delete(Unfinished)]).await?;
    let rest = s.list(Listing { cursor: listed[0].cursor.clone(), ..Listing::default() }, &ids[1..]).await?;
    expect("the keys after one that has gone", rest.iter().map(|key| key.id).collect(), ids[1..].to_vec())
}

async fn a_listing_has_every_key_within_max_overdue(s: StoreUnderTest<impl Store>) -> Checked {
    let due = s.inserted(NOW, LONG).await?;
    let not_due = s.inserted(LONG / 2, LONG).await?;
    tokio::time::sleep(SHORT).await;
    for (only_due, max_overdue, ids) in [
        (true, LONG, vec![due.id]),
        (false, LONG, vec![due.id, not_due.id]),
        (false, Duration::MAX, vec![due.id, not_due.id]),
        (false, Duration::ZERO, vec![not_due.id]),
    ] {
        let listing = Listing { only_due, max_overdue: Some(max_overdue), ..Listing::default() };
        let listed = s.list(listing.clone(), &ids).await?;
        expect(&format!("the keys of {listing:?}"), listed.iter().map(|key| key.id).collect(), ids)?;
    }
    Ok(())
}

async fn keys_that_are_read_together_are_as_they_are_alone(s: StoreUnderTest<impl Store>) -> Checked {
    let keys @ [plain, with_journal, finished, _absent] = &[(); 4].map(|()| Key::new(NOW, LONG));
    s.apply([plain.insert(), with_journal.insert(), finished.insert()]).await?;
    s.apply([with_journal.append(0, b"entry"), finished.complete(b"record", LONG)]).await?;
    for (id, stored) in s.0.read_many(&keys.each_ref().map(|key| key.id)).await? {
        let is_wanted = keys.iter().any(|key| key.id == id);
        let alone = s.0.read(&id).await?.filter(|_| is_wanted).map(Content::of);
        expect("a key that was read with others", Some(Content::of(stored)), alone)?;
    }
    Ok(())
}
