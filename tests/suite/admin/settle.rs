//! Listing and settling keys, on every store.

use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use futures_util::TryStreamExt;
use once::admin::StepState;
use once::store::State;
use once::{Error, Fingerprint, OnInterrupt, Once, RecordId, Resolution, step, step_at_most_once};
use once_tests::{
    AnyStore, Events, Front, Kind, Logs, Opened, Planted, Server, Sql, Work, on_every_store, on_stores, post,
    with_store,
};

use super::listed;
use crate::HOUR;
use crate::steps::{Effects, Key, Outcome, refusal};

on_every_store! {
    a_held_request_is_listed_and_its_retries_get_the_resolution,
    a_step_is_resolved_or_forgotten_and_the_retry_resumes,
    a_key_in_another_state_is_named_and_left_alone,
    of_racing_resolutions_and_retries_one_gives_every_answer,
    an_owner_that_ends_after_a_resolution_delivers_nothing_of_its_own,
    a_resolved_key_lasts_at_least_as_long_as_it_would_have,
    an_operators_answer_can_be_replaced_and_the_works_own_cannot,
}

/// Cancels the work once `gate` has begun a run.
pub(super) async fn interrupt(key: &Key, gate: &Work, work: impl Future<Output = Outcome>) {
    let runs = gate.runs();
    tokio::select! {
        result = key.run(work) => panic!("{result:?}"),
        () = gate.started(runs + 1) => {}
    }
    key.once.drain().await;
}

async fn held(store: &AnyStore) -> Key {
    let (key, gate) = (Key::new(store.builder().on_interrupt(OnInterrupt::Hold).build()), Work::held());
    interrupt(&key, &gate, async { Ok(gate.run().await) }).await;
    key
}

async fn a_held_request_is_listed_and_its_retries_get_the_resolution(store: &AnyStore) {
    for front in [Front::Attribute, Front::Layer] {
        let app = front.scripted(store.builder().on_interrupt(OnInterrupt::Hold), async |run, _| assert_ne!(run, 1));
        let (id, pay, before) = (front.id("held"), || post("/pay/secret").key("held"), SystemTime::now());
        pay().spawn(&app).await.unwrap_err();
        app.once.drain().await;

        let events = Events::default();
        let operator = store.builder().observer(events.clone()).build().unwrap();
        let key = listed(&operator, id).await.unwrap();
        assert!(matches!(key.state, State::Interrupted(_)) && key.steps.is_empty(), "{key:?}");
        assert_eq!((key.operation.as_deref(), key.attempts), (Some("POST /{*path}"), Some(1)));
        assert!((before - Duration::from_millis(1)..SystemTime::now()).contains(&key.first_started.unwrap()));

        assert!(matches!(operator.resolve(id, Resolution::value(&1)).await, Err(Error::Config(_))));
        let (response, logs) =
            ((StatusCode::CREATED, [("location", "/7"), ("content-length", "1")], "settled"), Logs::default());
        logs.capture(operator.resolve(id, Resolution::response(response))).await.unwrap();
        let answer = pay().to(&app).await;
        assert_eq!((answer.status, answer.text(), answer.replayed()), (201, "settled", true));
        assert_eq!(
            (&answer.headers["location"], &answer.headers["content-length"]),
            (&"/7".parse::<axum::http::HeaderValue>().unwrap(), &7.into())
        );
        pay().body("other").to(&app).await.assert_problem(422, "idempotency_key_conflict");
        assert_eq!(
            (app.work.runs(), events.count("resolve"), logs.count(&format!("action=\"resolve\" id={id}"))),
            (1, 1, 1)
        );
        assert!(listed(&operator, id).await.is_none());
    }
}

async fn a_step_is_resolved_or_forgotten_and_the_retry_resumes(store: &AnyStore) {
    for on_interrupt in [OnInterrupt::Retry, OnInterrupt::Hold] {
        let (key, effects, gate) =
            (Key::new(store.builder().on_interrupt(on_interrupt).build()), Effects::default(), Work::held());
        key.fail_after(step("order", async |step| effects.add(step.key()))).await;
        let uncertain = |name| step_at_most_once(name, async |_| Outcome::Ok(gate.run().await));
        interrupt(&key, &gate, async { uncertain("mail").await }).await;

        let report = listed(&key.once, key.id).await.unwrap();
        let steps: Vec<_> = report.steps.iter().map(|step| (step.name.as_str(), step.state)).collect();
        assert_eq!(steps, [("order", StepState::Saved), ("mail", StepState::OutcomeUnknown)]);
        assert_eq!(
            (report.operation.as_deref(), report.attempts, &report.steps[0].key),
            (Some("checkout"), Some(2), &effects.all()[0])
        );

        assert!(matches!(key.once.forget_step(key.id, "typo").await, Err(Error::NotFound("step"))));
        assert!(matches!(key.once.resolve_step(key.id, "mail", Resolution::response(())).await, Err(Error::Config(_))));
        assert!(matches!(key.once.resolve(key.id, Resolution::response(())).await, Err(Error::Config(_))));
        assert_eq!(key.once.inspect(key.id).await.unwrap().unwrap().state, report.state);

        key.once.forget_step(key.id, "mail").await.unwrap();
        interrupt(&key, &gate, async { uncertain("mail").await }).await;
        key.once.resolve_step(key.id, "mail", Resolution::value(&40)).await.unwrap();
        assert_eq!(key.run(async { Ok(effects.step("order").await? + uncertain("mail").await?) }).await.unwrap(), 41);
        assert_eq!((effects.all().len(), gate.runs()), (1, 2));
    }
}

async fn a_key_in_another_state_is_named_and_left_alone(store: &AnyStore) {
    let (key, effects) = (Key::new(store.builder().build()), Effects::default());
    let operator = store.builder().build().unwrap();
    let refusals = async || {
        let refusals = [
            operator.resolve(key.id, Resolution::value(&9)).await,
            operator.resolve_step(key.id, "a", Resolution::value(&9)).await,
            operator.forget_step(key.id, "a").await,
        ];
        refusals.map(|refusal| format!("{:?}", refusal.unwrap_err()))
    };
    assert_eq!(refusals().await, [r#"NotFound("key")"#; 3]);
    let work = async {
        let value = effects.step("a").await;
        assert_eq!(refusals().await, ["InProgress"; 3]);
        assert!(matches!(listed(&operator, key.id).await.unwrap().state, State::Running(_)));
        value
    };
    assert_eq!(key.run(work).await.unwrap(), 1);
    assert_eq!(refusals().await, ["AlreadyComplete"; 3]);
    assert_eq!(key.run(effects.step("a")).await.unwrap(), 1);
}

async fn of_racing_resolutions_and_retries_one_gives_every_answer(store: &AnyStore) {
    let racers: Vec<_> = (0..4).map(|_| store.builder().build()).collect();
    for round in 0..10 {
        let key = held(store).await;
        let races = racers.iter().enumerate().map(|(racer, once)| {
            let key = key.on(once.clone());
            tokio::spawn(async move {
                if (racer + round) % 2 == 0 {
                    return key.once.resolve(key.id, Resolution::value(&racer)).await.ok().map(|()| racer);
                }
                key.run(async { Ok(racer) }).await.ok()
            })
        });
        let answers: Vec<_> = futures_util::future::try_join_all(races).await.unwrap().into_iter().flatten().collect();
        let settled = key.run(async { Ok(100) }).await.unwrap();
        assert!(!answers.is_empty() && answers.iter().all(|answer| *answer == settled), "{answers:?}, then {settled}");
    }
}

async fn an_owner_that_ends_after_a_resolution_delivers_nothing_of_its_own(store: &AnyStore) {
    let (key, gate) = (Key::new(store.builder().build()), Work::held());
    let resolve = async {
        gate.started(1).await;
        store.lapse(key.id).await;
        store.builder().build().unwrap().resolve(key.id, Resolution::value(&7)).await.unwrap();
        gate.open();
    };
    let work = || key.run(async { Ok(gate.run().await) });
    assert!(matches!(refusal(tokio::join!(work(), resolve).0), Error::InProgress));
    assert_eq!((work().await.unwrap(), gate.runs()), (7, 1));
}

async fn a_resolved_key_lasts_at_least_as_long_as_it_would_have(store: &AnyStore) {
    let key = held(store).await;
    let hours_left =
        async || key.once.inspect(key.id).await.unwrap().unwrap().expires_in.unwrap().as_secs().div_ceil(3600);
    assert_eq!(hours_left().await, 30 * 24);
    store.builder().ttl(HOUR).build().unwrap().resolve(key.id, Resolution::value(&7)).await.unwrap();
    assert_eq!(hours_left().await, 30 * 24);
}

async fn an_operators_answer_can_be_replaced_and_the_works_own_cannot(store: &AnyStore) {
    let (key, effects) = (held(store).await, Effects::default());
    let replace = async |key: &Key, value: u8| key.once.replace_resolution(key.id, Resolution::value(&value)).await;
    assert!(matches!(replace(&key, 1).await, Err(Error::NotFound(_))));
    key.once.resolve(key.id, Resolution::value("the wrong shape")).await.unwrap();
    assert!(matches!(refusal(key.run(effects.step("a")).await), Error::Codec(_)));
    for value in [7, 8] {
        replace(&key, value).await.unwrap();
        assert_eq!(key.run(effects.step("a")).await.unwrap(), usize::from(value));
    }
    assert!(matches!(refusal(key.run_with(1, effects.step("a")).await), Error::Mismatch));

    let done = Key::new(store.builder().build());
    done.run(effects.step("own")).await.unwrap();
    assert!(matches!(replace(&done, 7).await, Err(Error::AlreadyComplete)));
    assert_eq!((done.run(effects.step("own")).await.unwrap(), effects.all().len()), (1, 1));
}

on_stores! {
    a_listing_of_many_pages_has_each_unfinished_key_once: redis, cluster, postgres, pgbouncer, mysql, sqlite;
}

async fn a_listing_of_many_pages_has_each_unfinished_key_once(kind: Kind) {
    let server = Server::start(kind).await;
    let mut store = Opened::new(&server.url(), 4).await;
    let ids = |count: u32| (0..count).map(|at| RecordId::new(once::Namespace::Layer, None, &at.to_string()));
    if let Opened::Redis(redis) = &mut store {
        // Another application's keys, which this prefix would match as a pattern.
        Planted::new(RecordId::from_bytes([1; 32]), Fingerprint::from_bytes([0; 32]))
            .renewed(&redis.clone().prefix("ab:"))
            .await;
        *redis = redis.clone().prefix("a*:");
    }
    if server.url().contains("redis://") {
        for (at, id) in ids(6000).enumerate() {
            let key = Planted::new(id, Fingerprint::from_bytes([0; 32]));
            with_store!(store, |store| match at % 5 {
                0 => key.renewed(&store).await,
                _ => key.completed(&store, b"done").await,
            });
        }
    } else {
        let bytes =
            |hex: &str| if server.url().starts_with("postgres") { format!(r"'\x{hex}'") } else { format!("X'{hex}'") };
        let row = |(at, id): (usize, RecordId)| {
            let (id, record) = (id.to_string(), if at % 5 == 0 { "NULL".into() } else { bytes("00") });
            format!("({}, {0}, {}, 0, 9000000000000, {record})", bytes(&id), bytes(&id[..32]))
        };
        let rows: Vec<_> = ids(6000).enumerate().map(row).collect();
        Sql::connect(&server.url())
            .await
            .run(&format!(
                "INSERT INTO once_records (id, fingerprint, owner, lease_until, expires_at, record) VALUES {}",
                rows.join(",")
            ))
            .await;
    }
    let mut found: Vec<_> =
        store.builder().build().unwrap().unfinished().map_ok(|key| key.id).try_collect().await.unwrap();
    let mut expected: Vec<_> = ids(6000).step_by(5).collect();
    found.sort();
    expected.sort();
    assert_eq!(found, expected);
}

#[tokio::test]
async fn a_value_written_as_json_resolves_a_step_of_any_type() {
    let (key, address) = (Key::new(Once::builder().build()), std::net::IpAddr::from([192, 0, 2, 7]));
    let allocate =
        || step_at_most_once("allocate", async |_| Effects::default().fail("").map(|_| (address, None::<u8>)));
    key.fail_after(async { allocate().await.map(|_| 0) }).await;
    key.once.resolve_step(key.id, "allocate", Resolution::value(&serde_json::json!(["192.0.2.7", 3]))).await.unwrap();
    assert_eq!(key.run(async { Ok(usize::from(allocate().await? == (address, Some(3)))) }).await.unwrap(), 1);
}

#[tokio::test]
async fn a_stream_that_ends_after_a_resolution_breaks_off() {
    let (store, front) = (AnyStore::start(None).await, Front::Attribute);
    let stream = async |_, _| axum::body::Body::from_stream(futures_util::stream::iter([Ok::<_, Error>("own")]));
    let app = front.scripted(store.builder(), stream);
    let unread = post("/").key("k").open(&app).await.unwrap();
    store.lapse(front.id("k")).await;
    app.once.resolve(front.id("k"), Resolution::response("settled")).await.unwrap();
    axum::body::to_bytes(unread.into_body(), usize::MAX).await.unwrap_err();
    post("/").key("k").to(&app).await.assert_replay("settled");
}
