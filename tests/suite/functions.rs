//! Plain functions, methods and the executor.

use std::collections::{BTreeMap, HashMap};

use futures_util::FutureExt;
use once::{Error, Fingerprint, Namespace, OnInterrupt, Once, RecordId, codec, derived_key, idempotent};
use once_tests::{Events, Work, seeded};
use proptest::prelude::*;
use serde::{Deserialize, Serialize};

use crate::HOUR;

async fn apart<T>(test: impl Future<Output = T>) -> T {
    Once::builder().build().unwrap().task_scope(test).await
}

#[idempotent(key = id, skip(work))]
async fn ship(work: &Work, id: &str, mut items: Vec<u8>) -> Result<usize, Error> {
    items.clear();
    Ok(work.run().await)
}

#[tokio::test]
async fn a_scope_keeps_the_instances_of_a_generic_function_apart() {
    #[idempotent(key = id, scope = std::any::type_name::<G>(), skip(work))]
    async fn by_gateway<G>(work: &Work, id: u8) -> Result<usize, Error> {
        Ok(work.run().await)
    }
    let work = Work::default();
    let calls = async {
        [by_gateway::<u8>(&work, 17).await, by_gateway::<i8>(&work, 17).await, by_gateway::<u8>(&work, 17).await]
    };
    assert_eq!(apart(calls).await.map(Result::unwrap), [1, 2, 1]);
}

#[tokio::test]
async fn a_retry_replays_the_original_input_and_other_input_is_refused() {
    let work = Work::default();
    apart(async {
        assert_eq!(ship(&work, "a", vec![1]).await.unwrap(), 1);
        assert_eq!(ship(&work, "a", vec![1]).await.unwrap(), 1);
        assert!(matches!(ship(&work, "a", vec![]).await, Err(Error::Mismatch)));
        assert_eq!(ship(&work, "A", vec![1]).await.unwrap(), 2);
        for key in ["", "", &"x".repeat(256)] {
            assert!(matches!(ship(&work, key, vec![]).await, Err(Error::InvalidKey(_))));
        }
    })
    .await;
    assert_eq!(work.runs(), 2);
}

#[tokio::test]
async fn functions_have_their_own_keys_and_cannot_share_a_name() {
    macro_rules! create_in {
        ($($module:ident $(named $name:literal)?),*) => {$(
            mod $module {
                #[once::idempotent(key = 1 $(, name = $name)?)]
                pub(super) async fn create() -> Result<String, once::Error> {
                    Ok(stringify!($module).to_owned())
                }
            }
        )*};
    }
    create_in!(a, b, c named "twin", d named "twin");
    apart(async {
        assert_eq!(
            [a::create().await.unwrap(), b::create().await.unwrap(), c::create().await.unwrap()],
            ["a", "b", "c"]
        );
        assert!(matches!(d::create().await, Err(Error::Config(error)) if error.setting() == "name"));
    })
    .await;
}

#[tokio::test]
async fn self_is_part_of_the_input_and_a_scope_separates_keys() {
    #[derive(Serialize)]
    struct Tenant(&'static str);
    impl Tenant {
        #[idempotent(key = id, name = "Tenant::unscoped")]
        async fn unscoped(&self, id: u8) -> Result<String, Error> {
            Ok(format!("{} {id}", self.0))
        }

        #[idempotent(key = id, scope = self.0, name = "Tenant::scoped", fingerprint = ())]
        async fn scoped(self, id: u8, note: &str) -> Result<String, Error> {
            Ok(format!("{} {id} {note}", self.0))
        }
    }
    apart(async {
        Tenant("a").unscoped(1).await.unwrap();
        assert!(matches!(Tenant("b").unscoped(1).await, Err(Error::Mismatch)));
        assert_eq!(Tenant("a").scoped(1, "x").await.unwrap(), "a 1 x");
        assert_eq!(Tenant("b").scoped(1, "y").await.unwrap(), "b 1 y");
        assert_eq!(Tenant("a").scoped(1, "z").await.unwrap(), "a 1 x");
        assert!(matches!(Tenant("").scoped(1, "").await, Err(Error::InvalidScope)));
    })
    .await;
}

#[test]
fn marker_types_are_told_apart() {
    #[derive(Serialize)]
    struct Card;
    #[derive(Serialize)]
    struct Invoice;
    assert_ne!(Fingerprint::of_value(&Card).unwrap(), Fingerprint::of_value(&Invoice).unwrap());
}

#[tokio::test]
async fn an_error_frees_the_key_and_comes_back_unchanged_also_under_async_trait() {
    #[async_trait::async_trait]
    trait Job {
        async fn attempt(&self, id: u8) -> anyhow::Result<usize>;
    }
    #[async_trait::async_trait]
    impl Job for Work {
        #[idempotent(key = id, name = "attempt", skip(self), on_interrupt = "hold")]
        async fn attempt(&self, id: u8) -> anyhow::Result<usize> {
            let run = self.run().await;
            anyhow::ensure!(run > 1, std::fmt::Error);
            Ok(run)
        }
    }
    let work = Work::default();
    apart(async {
        assert!(work.attempt(1).await.unwrap_err().is::<std::fmt::Error>());
        assert_eq!([work.attempt(1).await.unwrap(), work.attempt(1).await.unwrap()], [2, 2]);
    })
    .await;
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum PayError {
    Declined,
    Other(String),
}

impl From<Error> for PayError {
    fn from(error: Error) -> Self {
        Self::Other(error.to_string())
    }
}

#[tokio::test]
async fn only_the_errors_that_store_err_accepts_are_replayed() {
    #[idempotent(key = 1, skip(work), store_err = |error| *error == PayError::Declined)]
    async fn pay(work: &Work) -> Result<(), PayError> {
        Err(if work.run().await == 1 { PayError::Other("timeout".into()) } else { PayError::Declined })
    }
    let work = Work::default();
    let errors = apart(async { [pay(&work).await, pay(&work).await, pay(&work).await] }).await.map(Result::unwrap_err);
    assert_eq!((errors, work.runs()), ([PayError::Other("timeout".into()), PayError::Declined, PayError::Declined], 2));
}

#[tokio::test]
async fn a_dropped_call_is_an_interruption() {
    let (once, work) = (Once::builder().build().unwrap(), Work::default());
    for (name, on_interrupt) in [("retry", OnInterrupt::Retry), ("hold", OnInterrupt::Hold)] {
        let operation = once.operation(name).on_interrupt(on_interrupt);
        let call = || operation.execute("k", &(), async || Ok::<_, Error>(work.run().await));
        work.hold();
        let mut first = Box::pin(call());
        assert!((&mut first).now_or_never().is_none());
        assert!(matches!(call().await, Err(error @ Error::InProgress) if error.is_retryable()));
        drop(first);
        work.open();
        assert!(matches!((name, call().await), ("retry", Ok(2)) | ("hold", Err(Error::OutcomeUnknown))));
    }
    assert_eq!(work.runs(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_is_woken_by_the_result_and_not_by_a_timer() {
    let (work, events) = (Work::held(), Events::default());
    let operation = Once::builder().observer(events.clone()).build().unwrap().operation("slow").wait(HOUR);
    let call = || operation.attempt("k", &(), async || Ok::<_, Error>(work.run().await));
    let started = tokio::time::Instant::now();
    let (first, waiter, ()) = tokio::join!(call(), call(), events.seen("claim", 3).map(|()| work.open()));
    assert_eq!((first.replayed, waiter.replayed, waiter.result.unwrap()), (false, true, 1));
    assert!(started.elapsed().is_zero());
}

#[tokio::test]
async fn a_result_that_cannot_be_encoded_or_decoded_is_never_run_again() {
    let (once, work) = (Once::builder().build().unwrap(), Work::default());
    let pairs = async || Ok::<_, Error>(BTreeMap::from([((1, 2), work.run().await)]));
    let json = once.operation("json").codec(codec::Json);
    assert_eq!(json.execute("k", &(), pairs).await.unwrap()[&(1, 2)], 1);
    assert!(matches!(json.execute("k", &(), pairs).await, Err(Error::Codec(_))));

    let changed = once.operation("changed");
    changed.execute("k", &(), pairs).await.unwrap();
    assert!(matches!(changed.execute("k", &(), async || Ok(work.answer().await)).await, Err(Error::Codec(_))));
    assert_eq!(work.runs(), 2);
}

#[tokio::test]
async fn the_default_codec_keeps_what_json_loses() {
    #[derive(Debug, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Either {
        Number(u8),
        Text(String),
    }
    #[derive(Debug, Serialize, Deserialize)]
    struct Awkward {
        ratio: f64,
        pairs: BTreeMap<(u8, u8), Either>,
        #[serde(flatten)]
        rest: BTreeMap<String, u8>,
    }
    let operation = Once::builder().build().unwrap().operation("awkward");
    let make = async || {
        let (pairs, rest) =
            ([((1, 2), Either::Text("t".into())), ((3, 4), Either::Number(5))].into(), [("more".into(), 6)].into());
        Ok::<_, Error>(Awkward { ratio: f64::NAN, pairs, rest })
    };
    let (first, retry) = (operation.attempt("k", &(), make).await, operation.attempt("k", &(), make).await);
    assert!(retry.replayed);
    assert_eq!(format!("{:?}", retry.result), format!("{:?}", first.result));
}

#[tokio::test]
async fn the_executor_shares_keys_with_a_function_of_its_name() {
    #[idempotent(key = id, name = "bill", once = once, skip(once), codec = codec::from_fns(|n: &u8| Ok(vec![*n]), |bytes| Ok(bytes[0])))]
    async fn bill(once: &Once, id: u8) -> Result<u8, Box<dyn std::error::Error>> {
        Ok(id + 1)
    }
    let once = Once::builder().build().unwrap();
    assert_eq!(bill(&once, 7).await.unwrap(), 8);
    assert_eq!(once.operation("bill").execute(&7, &7, async || Ok::<u8, Error>(0)).await.unwrap(), 8);
}

#[tokio::test]
async fn derived_keys_hold_across_attempts_and_differ_across_scopes_keys_and_labels() {
    let once = Once::builder().build().unwrap();
    let derive = async |scope: &str, key: &str, label: &str| {
        let failing = async || Err::<(), _>(PayError::Other(derived_key(label).unwrap()));
        once.operation("pay").scope(scope).execute(key, &(), failing).await.unwrap_err()
    };
    let key = RecordId::new(Namespace::Function("pay"), Some("u1"), "k").derived_key("bank");
    for _attempt in 0..2 {
        assert_eq!(derive("u1", "k", "bank").await, PayError::Other(key.clone()));
    }
    for (scope, other_key, label) in [("u2", "k", "bank"), ("u1", "l", "bank"), ("u1", "k", "mail")] {
        assert_ne!(derive(scope, other_key, label).await, PayError::Other(key.clone()));
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
enum Tree {
    Number(Option<i8>),
    Text(String, String),
    List(Vec<Tree>),
    Map(HashMap<String, Tree>),
}

fn trees() -> impl Strategy<Value = Tree> {
    let leaf = prop_oneof![
        prop::option::of(-1..2_i8).prop_map(Tree::Number),
        ("a?", "a?").prop_map(|(a, b)| Tree::Text(a, b))
    ];
    leaf.prop_recursive(2, 4, 2, |tree| {
        prop_oneof![
            prop::collection::vec(tree.clone(), 0..3).prop_map(Tree::List),
            prop::collection::hash_map("a?", tree, 0..3).prop_map(Tree::Map),
        ]
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn value_fingerprints_are_equal_only_for_equal_values(values in prop::collection::vec(trees(), 20)) {
        let printed: Vec<_> = values.iter().map(|value| (value, Fingerprint::of_value(value).unwrap())).collect();
        for (one, other) in printed.iter().flat_map(|one| printed.iter().map(move |other| (one, other))) {
            prop_assert_eq!(one.0 == other.0, one.1 == other.1);
        }
    }

    #[test]
    fn a_maps_order_does_not_count(map: BTreeMap<u16, String>) {
        let shuffled: HashMap<_, _> = map.iter().rev().collect();
        prop_assert_eq!(Fingerprint::of_value(&map).unwrap(), Fingerprint::of_value(&shuffled).unwrap());
    }
}

#[tokio::test]
async fn a_call_around_the_async_block_is_kept() {
    async fn counted<T>(future: impl Future<Output = T>, calls: &Work) -> T {
        calls.run().await;
        future.await
    }
    #[idempotent(key = id, name = "wrapped", skip(work, calls))]
    fn wrapped(id: u8, work: &Work, calls: &Work) -> impl Future<Output = Result<usize, Error>> {
        counted(async move { Ok(work.run().await) }, calls)
    }
    let (work, calls) = (Work::default(), Work::default());
    let results = apart(async { [wrapped(1, &work, &calls).await, wrapped(1, &work, &calls).await] }).await;
    assert_eq!((results.map(Result::unwrap), calls.runs()), ([1, 1], 2));
}

#[tokio::test]
async fn an_argument_may_be_conditional() {
    #[idempotent(key = id, name = "conditional", skip(work, mailer))]
    async fn ship(
        #[cfg(test)] work: &Work,
        #[cfg(not(test))] mailer: NoSuchType,
        id: u8,
        #[cfg(not(test))] amount: NoSuchType,
        #[cfg(test)] amount: u8,
    ) -> Result<usize, Error> {
        Ok(work.run().await + usize::from(amount))
    }
    let work = Work::default();
    let results = apart(async { [ship(&work, 1, 0).await, ship(&work, 1, 0).await, ship(&work, 1, 5).await] }).await;
    assert!(matches!(results, [Ok(1), Ok(1), Err(Error::Mismatch)]));
}

#[tokio::test]
async fn store_err_takes_an_enum_that_wraps_the_librarys_error() {
    #[derive(Debug, thiserror::Error, Serialize, Deserialize)]
    enum Failure {
        #[error("declined")]
        Declined,
        #[error(transparent)]
        Once(#[from] Error),
    }
    #[idempotent(key = case, name = "wraps", skip(work), store_err = |_| true)]
    async fn pay(work: &Work, case: u8) -> Result<(), Failure> {
        work.run().await;
        Err(match case {
            0 => Failure::Declined,
            1 => Error::Mismatch.into(),
            _ => Error::InvalidKey("is empty").into(),
        })
    }
    let work = Work::default();
    let retry = async |case| (pay(&work, case).await, pay(&work, case).await).1.unwrap_err();
    let retries = apart(async { [retry(0).await, retry(1).await, retry(2).await] }).await;
    assert!(matches!(retries, [Failure::Declined, Failure::Once(Error::Mismatch), Failure::Once(Error::Codec(_))]));
    assert_eq!(work.runs(), 3);
}
