//! `Prost::fingerprint`: equal messages match, and no others do.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use once::codec::{Codec, Prost, ProstResponse};
use once::store::State;
use once::{Error, Namespace, Once, RecordId};
use once_stacks::shop::Receipt;
use prost::Message;
use tonic::Response;

use crate::grpc_attribute::with_metadata;

#[derive(Clone, PartialEq, Message)]
struct Node {
    #[prost(map = "string, string", tag = "1")]
    labels: HashMap<String, String>,
    #[prost(map = "int32, message", tag = "2")]
    by_number: HashMap<i32, Node>,
    /// On the wire it is just like `labels`.
    #[prost(message, repeated, tag = "3")]
    pairs: Vec<Pair>,
    #[prost(message, repeated, tag = "4")]
    children: Vec<Node>,
    /// Holds what looks like a `Node`.
    #[prost(bytes = "vec", tag = "5")]
    blob: Vec<u8>,
    #[prost(string, repeated, tag = "6")]
    names: Vec<String>,
    #[prost(uint32, repeated, tag = "7")]
    packed: Vec<u32>,
    #[prost(double, tag = "8")]
    weight: f64,
    #[prost(fixed32, tag = "9")]
    flags: u32,
    #[prost(group, optional, tag = "10")]
    group: Option<Group>,
    #[prost(oneof = "Choice", tags = "11, 300")]
    choice: Option<Choice>,
}

#[derive(Clone, PartialEq, Message)]
struct Pair {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Clone, PartialEq, Message)]
struct Group {
    #[prost(map = "string, string", tag = "1")]
    labels: HashMap<String, String>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
enum Choice {
    #[prost(string, tag = "11")]
    Text(String),
    #[prost(message, tag = "300")]
    Node(Box<Node>),
}

fn pairs(rng: &mut Rng) -> Vec<(String, String)> {
    let mut word = || ["", "a", "b", "cc", "\n\0"][rng.usize(..5)].to_owned();
    (0..4).map(|_| (word(), word())).collect()
}

/// The same seed gives an equal message, whose maps are in another order.
fn node(rng: &mut Rng, depth: u32) -> Node {
    let width = if depth == 0 { 1 } else { 4 };
    // Entries of `labels`, as ASCII, so that they fit in bytes, a string and packed numbers.
    let lookalike = |rng: &mut Rng| (0..3).flat_map(|_| [10, 3, 10, 1, rng.u8(b'a'..=b'c')]).collect::<Vec<u8>>();
    Node {
        labels: pairs(rng).into_iter().collect(),
        by_number: (0..rng.usize(..width)).map(|_| (rng.i32(-1..3), node(rng, depth - 1))).collect(),
        pairs: pairs(rng).into_iter().map(|(key, value)| Pair { key, value }).collect(),
        children: (0..rng.usize(..width)).map(|_| node(rng, depth - 1)).collect(),
        blob: if rng.bool() { lookalike(rng) } else { (0..15).map(|_| rng.u8(..)).collect() },
        names: (0..3).map(|_| String::from_utf8(lookalike(rng)).unwrap()).collect(),
        packed: lookalike(rng).into_iter().map(u32::from).collect(),
        weight: f64::from(rng.u8(..2)),
        flags: rng.u32(..2),
        group: rng.bool().then(|| Group { labels: pairs(rng).into_iter().collect() }),
        choice: match rng.u8(..3) {
            0 if depth > 0 => Some(Choice::Node(Box::new(node(rng, depth - 1)))),
            1 => Some(Choice::Text(String::from_utf8(lookalike(rng)).unwrap())),
            _ => None,
        },
    }
}

/// Makes one small change, at any depth. It may leave the message equal.
fn change(node: &mut Node, rng: &mut Rng) {
    match (rng.u8(..16), &mut node.choice) {
        (0..3, _) if !node.children.is_empty() => change(&mut node.children[0], rng),
        (3..6, _) if !node.by_number.is_empty() => {
            change(node.by_number.iter_mut().min_by_key(|(number, _)| **number).unwrap().1, rng);
        }
        (6..8, Some(Choice::Node(inner))) => change(inner, rng),
        (8, _) => node.children.reverse(),
        (9, _) => node.blob.rotate_left(5),
        (10, _) => node.names.reverse(),
        (11, _) => node.packed.rotate_left(5),
        (12, _) => node.names[0] = format!("{}{}", &node.names[0][5..], &node.names[0][..5]),
        (13, _) => node.labels.extend(pairs(rng).pop()),
        _ => rng.shuffle(&mut node.pairs),
    }
}

async fn is_replayed(first: &Node, retry: &Node) -> bool {
    let operation = Once::builder().build().unwrap().operation("compare");
    let work = || async { Ok::<_, Error>(()) };
    operation.execute("k", &Prost::fingerprint(first), work).await.unwrap();
    match operation.execute("k", &Prost::fingerprint(retry), work).await {
        Ok(()) => true,
        Err(Error::Mismatch) => false,
        Err(error) => panic!("{error}"),
    }
}

#[tokio::test]
async fn messages_match_if_and_only_if_they_are_equal() {
    let (mut reordered, mut differing) = (0, 0);
    for seed in 0..400 {
        let make = || node(&mut Rng::with_seed(seed), seed as u32 % 4);
        let (first, mut retry) = (make(), make());
        assert!(first == retry && is_replayed(&first, &retry).await, "seed {seed}");
        reordered += u32::from(first.encode_to_vec() != retry.encode_to_vec());

        change(&mut retry, &mut Rng::with_seed(!seed));
        assert_eq!(is_replayed(&first, &retry).await, first == retry, "seed {seed}");
        differing += u32::from(first != retry);
    }
    assert!(reordered > 200 && differing > 200, "{reordered} were reordered, and {differing} differed");
}

fn labels(count: u32) -> HashMap<String, String> {
    (0..count).map(|label| (label.to_string(), "x".to_owned())).collect()
}

#[tokio::test]
async fn a_message_that_is_not_equal_to_itself_still_matches() {
    let make = || Node { labels: labels(20), weight: f64::NAN, ..Node::default() };
    assert!(is_replayed(&make(), &make()).await);
}

#[tokio::test]
async fn maps_are_sorted_as_deep_as_prost_decodes() {
    let make = |depth| {
        let leaf = Node { labels: labels(20), ..Node::default() };
        (0..depth).fold(leaf, |child, _| Node { children: vec![child], ..Node::default() })
    };
    let deepest = (0..200).take_while(|depth| Node::decode(&*make(*depth).encode_to_vec()).is_ok()).last().unwrap();
    assert!(is_replayed(&make(deepest), &make(deepest)).await);
}

#[tokio::test]
async fn a_large_message_takes_no_quadratic_time() {
    let child = || Node { labels: labels(3), ..Node::default() };
    // Nested far deeper than a stack could follow.
    let mut blob = Vec::new();
    for _ in 0..100_000 {
        let mut head = vec![0x22];
        prost::encode_length_delimiter(blob.len(), &mut head).unwrap();
        blob.extend(head.into_iter().rev());
    }
    blob.reverse();
    let make = || Node {
        labels: labels(50_000),
        children: (0..20_000).map(|_| child()).collect(),
        blob: blob.clone(),
        ..Node::default()
    };
    let start = Instant::now();
    assert!(is_replayed(&make(), &make()).await);
    assert!(start.elapsed() < Duration::from_secs(30));
}

#[test]
fn bytes_with_a_new_path_in_every_field_take_bounded_time() {
    let field = |number: usize, content: &[u8]| {
        let mut out = Vec::new();
        for varint in [number << 3 | 2, content.len()] {
            prost::encode_length_delimiter(varint, &mut out).unwrap();
        }
        [&out, content].concat()
    };
    let unsorted_pairs = (1..400_000).flat_map(|number| [field(number, &[0]), field(number, &[])].concat()).collect();
    let blob = (0..95).fold(unsorted_pairs, |inner: Vec<u8>, _| field(1, &inner));
    let start = Instant::now();
    Prost::fingerprint(&Node { blob, ..Node::default() });
    assert!(start.elapsed() < Duration::from_secs(30));
}

/// Each line is a fingerprint and its record: the first for `Prost`, the second for `ProstResponse`.
const GOLDEN: &str = include_str!("../../../../tests/golden/v2/prost.txt");

#[tokio::test]
async fn the_stored_form_is_the_golden_one() {
    let leaf = |count| Node { labels: labels(count), ..Node::default() };
    let input = Prost::fingerprint(&Node {
        by_number: [(-1, leaf(3)), (0, leaf(0)), (7, leaf(2))].into(),
        children: vec![leaf(4), leaf(1)],
        names: vec!["b".into(), "a".into()],
        packed: vec![300, 1],
        weight: 0.5,
        group: Some(Group { labels: labels(3) }),
        choice: Some(Choice::Node(Box::new(leaf(5)))),
        ..leaf(12)
    });
    let once = Once::builder().build().unwrap();
    let (messages, responses) = (once.operation("pay").codec(Prost), once.operation("pay").codec(ProstResponse));
    messages.execute("message", &input, || async { Ok::<_, Error>(with_metadata(1).into_inner()) }).await.unwrap();
    let empty = Prost::fingerprint(&Node::default());
    responses.execute("response", &empty, || async { Ok::<_, Error>(with_metadata(1)) }).await.unwrap();

    let mut found = String::new();
    for key in ["message", "response"] {
        let entry = once.inspect(RecordId::new(Namespace::Function("pay"), None, key)).await.unwrap().unwrap();
        let State::Completed(record) = entry.state else { panic!("{key} has no record") };
        found += &format!("{} {}\n", entry.fingerprint, hex::encode(record));
    }
    assert!(found == GOLDEN, "prost.txt differs; this build gives:\n{found}");
}

#[test]
fn the_golden_response_decodes() {
    let record = hex::decode(GOLDEN.split_whitespace().last().unwrap()).unwrap();
    // A record is a version and a kind, the codec's bytes, and a checksum.
    let response: Response<Receipt> = ProstResponse.decode(&record[2..record.len() - 4]).unwrap();
    let ((metadata, message, _), expected) = (response.into_parts(), with_metadata(1));
    assert_eq!((metadata.into_headers(), &message), (expected.metadata().clone().into_headers(), expected.get_ref()));
}
