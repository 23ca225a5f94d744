//! A replay is the first value, or an error. It is never another value.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::CString;
use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};

use once::codec::{Codec, Json, MessagePack};
use once::{Error, Once};
use once_tests::{Logs, Work};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 7));
pub(crate) const READY: Host = Host::Ready { id: 1, ip: ADDRESS };

/// What a retry gets after a call that returned `value`. `None` is `Error::Codec`.
async fn replay<T: Clone + Debug>(codec: impl Codec<T>, value: T) -> Option<T> {
    let (operation, work, logs) =
        (Once::builder().build().unwrap().operation("op").codec(codec), Work::default(), Logs::default());
    let call = || operation.execute("k", &(), async || Ok::<_, Error>((work.run().await, value.clone()).1));
    assert_eq!(format!("{:?}", logs.capture(call()).await.unwrap()), format!("{value:?}"));
    let retry = call().await;
    assert!(matches!(retry, Ok(_) | Err(Error::Codec(_))));
    assert_eq!((work.runs(), logs.count("ERROR")), (1, usize::from(retry.is_err())));
    retry.ok()
}

async fn round_trips<T: Clone + Debug + PartialEq + Serialize + DeserializeOwned>(value: T) {
    assert_eq!(replay(MessagePack, value.clone()).await, Some(value));
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Host {
    Ready { id: u32, ip: IpAddr },
    Pending { id: u32 },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Holder<T> {
    held: T,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Flattened<T> {
    #[serde(flatten)]
    inner: Option<Holder<T>>,
}

#[tokio::test]
async fn addresses_round_trip_in_any_enum() {
    #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Internal {
        Bound { to: SocketAddr },
    }
    #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind", content = "value")]
    enum Adjacent {
        Bound(IpAddr),
    }
    round_trips(READY).await;
    round_trips(Host::Pending { id: 1 }).await;
    round_trips((ADDRESS, vec![Host::Ready { id: 1, ip: "::1".parse().unwrap() }])).await;
    round_trips(Internal::Bound { to: (ADDRESS, 80).into() }).await;
    round_trips(Adjacent::Bound(ADDRESS)).await;
    round_trips(Flattened { inner: Some(Holder { held: ADDRESS }) }).await;
}

#[tokio::test]
async fn a_value_that_would_come_back_changed_is_an_error_and_is_logged_at_the_first_call() {
    #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Either<A, B> {
        First(A),
        Second(B),
    }
    assert_eq!(replay(MessagePack, Flattened { inner: Some(Holder { held: 1_u128 }) }).await, None);
    assert_eq!(replay(MessagePack, vec![Either::<String, CString>::Second(c"text".into())]).await, None);
    assert_eq!(replay(MessagePack, vec![Either::<u8, u64>::Second(1)]).await, None);
    assert_eq!(replay(MessagePack, Either::<u8, u8>::Second(1)).await, None);
    assert_eq!(replay(MessagePack, Either::<(), ()>::Second(())).await, None);
    for float in [f64::INFINITY, f64::NAN] {
        assert_eq!(replay(Json, Some(float)).await, None);
        assert_eq!(replay(Json, Holder { held: Some(float) }).await, None);
    }
}

#[tokio::test]
async fn sets_maps_and_nested_options_keep_working() {
    round_trips((0..100).collect::<HashSet<u32>>()).await;
    round_trips((0..100).map(|key| (key, HashSet::from([key, key + 1]))).collect::<HashMap<u32, _>>()).await;
    round_trips(serde_json::json!({ "a": [1, -1, 1.5, null, "text"], "b": {} })).await;
    let floats = BTreeMap::from([(1, (0.1_f32, -0.0_f64)), (2, (f32::MAX, f64::MIN_POSITIVE))]);
    assert_eq!(replay(Json, floats.clone()).await, Some(floats));
    assert_eq!(replay(MessagePack, Some(None::<u8>)).await, Some(None));
    assert_eq!(replay(Json, Some(())).await, Some(None));
    assert_eq!(replay(MessagePack, Holder { held: Some(None::<u8>) }).await, Some(Holder { held: None }));
}

#[test]
fn a_value_that_survives_the_compact_form_is_stored_in_it() {
    let compact = b"\x81\xa2V4\x94\xcc\xc0\x00\x02\x07";
    assert_eq!(MessagePack.encode(&ADDRESS).unwrap(), compact);
    assert_eq!(Codec::<IpAddr>::decode(&MessagePack, compact).unwrap(), ADDRESS);
}

#[derive(Serialize, Deserialize)]
struct Node {
    next: Option<Box<Node>>,
}

#[derive(Serialize, Deserialize)]
enum Tree {
    Leaf,
    Branch(Vec<Tree>),
}

async fn nests_to_1000_and_is_refused_at_20000<T: Serialize + DeserializeOwned>(
    calls: usize,
    nested: impl Fn(usize) -> T,
) {
    // Never dropped, since that recurses too.
    let (shallow, deep) = (nested(1000), std::mem::ManuallyDrop::new(nested(20_000)));
    for compare in [once::Compare::Bytes, once::Compare::Content] {
        let (operation, work) = (Once::builder().compare(compare).build().unwrap().operation("op"), Work::default());
        let call = async |key, input: &T, depth| {
            let result = operation.execute(key, input, async || Ok::<_, Error>((work.run().await, nested(depth)).1));
            result.await.map(std::mem::forget)
        };
        assert!(matches!(call("argument", &deep, 0).await, Err(Error::Fingerprint(_))));
        for _ in 0..calls {
            call("both", &shallow, 1000).await.unwrap();
        }
        let results = [call("result", &shallow, 20_000).await, call("result", &shallow, 20_000).await];
        assert!(matches!(results, [Ok(()), Err(Error::Codec(_))]));
        assert_eq!(work.runs(), 2);
    }
}

async fn deep_values(calls: usize) {
    nests_to_1000_and_is_refused_at_20000(calls, |depth| {
        (0..depth).fold(None, |next, _| Some(Box::new(Node { next })))
    })
    .await;
    nests_to_1000_and_is_refused_at_20000(calls, |depth| {
        (0..depth).fold(Tree::Leaf, |tree, _| Tree::Branch(vec![tree]))
    })
    .await;
    let json = |depth| (0..depth).fold(serde_json::Value::Null, |value, _| serde_json::Value::Array(vec![value]));
    nests_to_1000_and_is_refused_at_20000(calls, json).await;
}

#[test]
fn a_value_that_nests_too_deep_is_an_error_and_is_not_run_again() {
    // A first call fits in a Tokio worker's stack. In an unoptimised build its replay needs more.
    for (calls, stack) in [(1, 2 << 20), (2, 8 << 20)] {
        let run = move || tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(deep_values(calls));
        std::thread::Builder::new().stack_size(stack).spawn(run).unwrap().join().unwrap();
    }
}
