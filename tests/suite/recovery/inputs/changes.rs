//! Changes to an input's type, one by one: which let a build take a key, and which make it leave the key.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Input, Key};

#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Whole {
    order: u64,
}

#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Part<P = u32> {
    order: u64,
    part: Option<P>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Share<P = u32> {
    order: u64,
    #[serde(alias = "part")]
    share: Option<P>,
}

async fn read<I: Input>(saved: impl Input) -> Option<I> {
    Key::of(saved).await.unwrap().read_as().await
}

#[tokio::test]
async fn a_field_that_would_be_dropped_leaves_the_key_and_is_named_in_the_log() {
    let key = Key::of(vec![Part { order: 7, part: None }, Part { order: 8, part: Some(424_242) }]).await.unwrap();
    assert_eq!(key.read_as::<Vec<Whole>>().await, None);
    assert_eq!((key.logs.count("would drop the field `part` of its `input`"), key.logs.count("424242")), (1, 0));
    assert_eq!(key.read_as::<Vec<Part>>().await.unwrap()[1].part, Some(424_242));
}

#[tokio::test]
async fn a_dropped_none_loses_nothing_but_a_dropped_zero_or_some_none_does() {
    assert_eq!(read(Part::<u32> { order: 7, part: None }).await, Some(Whole { order: 7 }));
    for part in [json!(0), json!(false), json!(""), json!([]), json!({})] {
        assert_eq!(read::<Whole>(json!({ "order": 7, "part": part })).await, None, "{part}");
    }
    assert_eq!(read::<Whole>(Part { order: 7, part: Some(None::<u32>) }).await, None);
}

#[tokio::test]
async fn an_alias_is_read_and_so_is_all_that_is_under_it() {
    let parts: Vec<_> = (0..1000).map(|order| Part { order, part: Some(25) }).collect();
    assert_eq!(read::<Vec<Share>>(parts).await.unwrap()[999], Share { order: 999, share: Some(25) });
    let nested = |part| Part { order: 7, part: Some(Part::<u32> { order: 8, part }) };
    assert_eq!(read(nested(None)).await, Some(Share { order: 7, share: Some(Whole { order: 8 }) }));
    assert_eq!(read::<Share<Whole>>(nested(Some(25))).await, None);
}

#[tokio::test]
async fn an_alias_is_read_even_where_anything_would_decode() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Optional {
        #[serde(flatten)]
        inner: Option<Share>,
    }
    for part in [json!("text"), json!({}), json!({ "id": [1, 2] })] {
        let share = Some(part.clone());
        assert_eq!(read(json!({ "order": 7, "part": part })).await, Some(Share { order: 7, share }));
    }
    let inner = Some(Share { order: 7, share: Some(25) });
    assert_eq!(read(json!({ "order": 7, "part": 25 })).await, Some(Optional { inner }));
}

#[tokio::test]
async fn a_new_field_with_the_same_value_is_not_taken_for_an_alias() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Fee {
        order: u64,
        #[serde(default)]
        fee: u32,
    }
    assert_eq!(read::<Fee>(Part { order: 7, part: Some(0) }).await, None);
    assert_eq!(read(Whole { order: 7 }).await, Some(Fee { order: 7, fee: 0 }));
}

#[tokio::test]
async fn an_empty_field_that_is_no_longer_written_is_still_read() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Tags {
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        tags: Vec<String>,
    }
    assert_eq!(read(json!({ "tags": [] })).await, Some(Tags { tags: Vec::new() }));
}

#[tokio::test]
async fn a_variant_is_read_by_its_alias_but_not_as_other() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Renamed {
        #[serde(alias = "Partial")]
        InPart,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Lenient {
        #[serde(other)]
        Full,
    }
    assert_eq!(
        (read("Partial".to_owned()).await, read::<Lenient>("Partial".to_owned()).await),
        (Some(Renamed::InPart), None)
    );
}

#[tokio::test]
async fn a_number_may_widen_but_not_round() {
    assert_eq!((read(7_u8).await, read(7_u8).await, read(0.5_f32).await), (Some(7_i64), Some(7.0_f64), Some(0.5_f64)));
    assert_eq!(read(7_u64).await, Some(7_u128));
    assert_eq!(
        (read::<f32>(0.1_f64).await, read::<f64>(u64::MAX - 1).await, read::<u8>(256).await),
        (None, None, None)
    );
}

#[tokio::test]
async fn sets_and_maps_are_read_in_any_order_but_no_item_may_go() {
    let set: HashSet<_> = (0..100).map(|order| Whole { order }).collect();
    assert_eq!(read::<HashSet<Part>>(set).await.unwrap().len(), 100);
    let map: HashMap<_, _> = (0..100).map(|order| (order, Whole { order })).collect();
    assert_eq!(read::<HashMap<u64, Part>>(map).await.unwrap().len(), 100);
    assert_eq!(read::<BTreeSet<u8>>(vec![1, 1]).await, None);
}

#[tokio::test]
async fn a_value_in_readable_form_is_compared_in_that_form() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Flat<T> {
        #[serde(flatten)]
        inner: T,
    }
    let part = Some(IpAddr::from([192, 0, 2, 7]));
    let saved = || Flat { inner: Part { order: 7, part } };
    assert_eq!(read(saved()).await, Some(Flat { inner: Share { order: 7, share: part } }));
    assert_eq!(read::<Flat<Whole>>(saved()).await, None);
}

#[tokio::test]
async fn a_deep_value_is_compared_without_overflow_or_backtracking() {
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Nest {
        Order(Whole),
        List(Vec<Nest>),
    }
    let nest = |depth, leaf: Value| (0..depth).fold(leaf, |inner, _| json!([{ "order": 1 }, inner]));
    assert!(read::<Nest>(nest(200, json!({ "order": 7, "part": null }))).await.is_some());
    assert!(read::<Nest>(nest(200, json!({ "order": 7, "part": 25 }))).await.is_none());
}

#[tokio::test]
async fn the_log_says_why_an_input_does_not_decode_without_quoting_it() {
    let key = Key::of(json!({ "order": "secret" })).await.unwrap();
    assert_eq!(key.read_as::<Whole>().await, None);
    assert_eq!((key.logs.count("does not decode: invalid type"), key.logs.count("secret")), (1, 0));
}
