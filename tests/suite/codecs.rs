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
async fn sets_and_maps_round_trip() {
    round_trips((0..100).collect::<HashSet<u32>>()).await;
    round_trips((0..100).map(|key| (key, HashSet::from([key, key + 1]))).collect::<HashMap<u32, _>>()).await;
    round_trips(serde_json::json!({ "a": [1, -1, 1.5, null, "text"], "b": {} })).await;
    let floats = BTreeMap::from([(1, (0.1_f32, -0.0_f64)), (2, (f32::MAX, f64::MIN_POSITIVE))]);
    assert_eq!(replay(Json, floats.clone()).await, Some(floats));
}

#[tokio::test]
async fn a_some_around_a_null_replays_as_itself_at_any_depth() {
    #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
    struct Marker;
    #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
    struct Wrapped(Option<u8>);
    #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
    enum Shape {
        Unit,
        Newtype(Option<()>),
        Tuple(i128, char),
        Struct { note: Option<Option<String>> },
    }
    #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Patch {
        Set { name: Option<Option<String>>, host: Host },
    }
    async fn in_both<T: Clone + Debug + PartialEq + Serialize + DeserializeOwned>(value: T) {
        assert_eq!(replay(Json, value.clone()).await.as_ref(), Some(&value));
        round_trips(value).await;
    }
    in_both(Some(())).await;
    in_both(Some(serde_json::Value::Null)).await;
    in_both([None, Some(None), Some(Some(None)), Some(Some(Some(7_u8)))]).await;
    in_both((Some(Marker), Some(Wrapped(None)), 0.1_f32, u64::MAX, c"bytes".to_owned())).await;
    in_both(vec![
        Shape::Unit,
        Shape::Newtype(Some(())),
        Shape::Tuple(i128::MIN, 'é'),
        Shape::Struct { note: Some(None) },
    ])
    .await;
    in_both(BTreeMap::from([(1, Holder { held: Some(()) }), (2, Holder { held: None })])).await;
    in_both(Flattened { inner: Some(Holder { held: Some(None::<u8>) }) }).await;
    in_both(Patch::Set { name: Some(None), host: READY }).await;
}

#[test]
fn no_damage_to_a_value_with_marked_somes_makes_decoding_panic() {
    type Value = Vec<(Option<Option<u8>>, BTreeMap<String, Host>)>;
    let stored = MessagePack.encode(&vec![(Some(None::<u8>), BTreeMap::from([("a".to_owned(), READY)]))]).unwrap();
    for at in 0..stored.len() {
        assert!(Codec::<Value>::decode(&MessagePack, &stored[..at]).is_err());
        for byte in 0..=u8::MAX {
            let _ = Codec::<Value>::decode(&MessagePack, &[&stored[..at], &[byte], &stored[at + 1..]].concat());
        }
    }
    assert!(Codec::<serde_json::Value>::decode(&MessagePack, &[0xc1; 100_000]).is_err());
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

async fn nests_to_1000_and_is_refused_at_20000<T: Serialize + DeserializeOwned>(nested: impl Fn(usize) -> T) {
    // Never dropped, since that recurses too.
    let (shallow, deep) = (nested(1000), std::mem::ManuallyDrop::new(nested(20_000)));
    for compare in [once::Compare::Bytes, once::Compare::Content] {
        let (operation, work) = (Once::builder().compare(compare).build().unwrap().operation("op"), Work::default());
        let call = async |key, input: &T, depth| {
            let result = operation.execute(key, input, async || Ok::<_, Error>((work.run().await, nested(depth)).1));
            result.await.map(std::mem::forget)
        };
        assert!(matches!(call("argument", &deep, 0).await, Err(Error::Fingerprint(_))));
        for _ in 0..2 {
            call("both", &shallow, 1000).await.unwrap();
        }
        let results = [call("result", &shallow, 20_000).await, call("result", &shallow, 20_000).await];
        assert!(matches!(results, [Ok(()), Err(Error::Codec(_))]));
        assert_eq!(work.runs(), 2);
    }
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Tagged {
    Leaf { mark: Option<()> },
    Branch { next: Box<Tagged> },
}

async fn deep_values() {
    nests_to_1000_and_is_refused_at_20000(|depth| (0..depth).fold(None, |next, _| Some(Box::new(Node { next })))).await;
    nests_to_1000_and_is_refused_at_20000(|depth| (0..depth).fold(Tree::Leaf, |tree, _| Tree::Branch(vec![tree])))
        .await;
    let json = |depth| (0..depth).fold(serde_json::Value::Null, |value, _| serde_json::Value::Array(vec![value]));
    nests_to_1000_and_is_refused_at_20000(json).await;
    for mark in [None, Some(())] {
        let tagged = |depth| (0..depth).fold(Tagged::Leaf { mark }, |next, _| Tagged::Branch { next: Box::new(next) });
        nests_to_1000_and_is_refused_at_20000(tagged).await;
    }
}

#[test]
fn a_deep_value_replays_on_a_workers_stack_and_a_deeper_one_is_an_error() {
    let run = || tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(deep_values());
    std::thread::Builder::new().stack_size(2 << 20).spawn(run).unwrap().join().unwrap();
}
