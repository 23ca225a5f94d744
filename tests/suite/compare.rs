//! `compare = "content"`, and the cookies that do not identify a caller.

use std::collections::{HashMap, HashSet};

use axum::extract::State;
use axum::{Extension, Json, Router, routing};
use once::store::MemoryStore;
use once::{Compare, Error, Once, OnceBuilder, idempotent};
use once_tests::{Call, Fault, Faulty, Front, Work, on_both_fronts, post, seeded};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use serde::{Deserialize, Serialize};

on_both_fronts! {
    respelled_json_matches_and_changed_json_does_not,
    respelled_forms_and_queries_match_and_changed_ones_do_not,
    json_that_does_not_parse_or_nests_too_deep_is_compared_as_bytes,
    the_default_says_that_it_compares_byte_for_byte,
    a_load_balancers_cookies_do_not_count_and_any_other_does,
    credential_cookies_names_the_only_ones_that_count,
    records_made_under_earlier_rules_still_replay,
    a_store_failure_after_a_mismatch_does_not_fail_open,
}

fn content() -> OnceBuilder {
    Once::builder().compare(Compare::Content)
}

/// Whether `retry` gets the answer to `first`. Otherwise it must be a 422.
async fn matches(front: Front, builder: OnceBuilder, first: Call, retry: Call) -> bool {
    let app = front.app(builder);
    first.key("k").to(&app).await.assert_ran("run 1");
    let answer = retry.key("k").to(&app).await;
    assert!((answer.replayed() || answer.status == 422) && app.work.runs() == 1, "{answer:?}");
    answer.replayed()
}

async fn respelled_json_matches_and_changed_json_does_not(front: Front) {
    for (first, retry, is_same) in [
        (r#"{"a":1,"b":2}"#, "\t{\"b\": 2,\r\n \"a\": 1} ", true),
        (r#"[{"é":"/\"","x":{}},[]]"#, r#"[ {"x":{ },"\u00e9":"\/\u0022"} , [ ] ]"#, true),
        (r#"{"a":1e999,"b":1,"a":2}"#, r#"{"b":1,"a":1e999,"a":2}"#, true),
        ("[1,2]", "[2,1]", false),
        ("[[1],2]", "[[1,2]]", false),
        ("1.0", "1.00", false),
        ("1", r#""1""#, false),
        ("0.10000000000000000001", "0.10000000000000000002", false),
        ("100000000000000000000001", "100000000000000000000002", false),
        (r#"{"a":1,"a":2}"#, r#"{"a":2}"#, false),
        (r#"{"a":1,"a":2}"#, r#"{"a":2,"a":1}"#, false),
        (r#"{"a":null}"#, "{}", false),
        (r#""a b""#, r#""ab""#, false),
    ] {
        assert_eq!(matches(front, content(), post("/").json(first), post("/").json(retry)).await, is_same, "{retry}");
    }
    for (media_type, is_json) in
        [("Application/JSON; charset=utf-8", true), ("application/vnd.api+json", true), ("text/plain", false)]
    {
        let call = |body| post("/").header("content-type", media_type).body(body);
        assert_eq!(matches(front, content(), call("[1]"), call("[ 1 ]")).await, is_json);
    }
}

async fn respelled_forms_and_queries_match_and_changed_ones_do_not(front: Front) {
    let form = |text: &str| post("/").header("content-type", "application/x-www-form-urlencoded").body(text.to_owned());
    let query = |text: &str| post(&format!("/?{text}"));
    for (first, retry, is_same) in [
        ("a=1&b=2&a=3", "b=2&a=1&a=3", true),
        ("a=x%20y%2f", "%61=x+y%2F", true),
        ("a=1&a=2", "a=2&a=1", false),
        ("a=1", "a=1&a=1", false),
        ("a=x%2By", "a=x+y", false),
        ("a=1%26b%3D2", "a=1&b=2", false),
        ("a=%FF", "a=%FE", false),
    ] {
        assert_eq!(matches(front, content(), form(first), form(retry)).await, is_same, "{retry}");
        assert_eq!(matches(front, content(), query(first), query(retry)).await, is_same, "{retry}");
    }
    assert!(!matches(front, content(), post("/a?x=1"), post("/b?x=1")).await);
}

async fn json_that_does_not_parse_or_nests_too_deep_is_compared_as_bytes(front: Front) {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    let broken = ["[1,]", "[1] 2", "]", r#""\ud800""#, ""].map(|text| (text.to_owned(), false));
    for (text, is_read) in
        broken.into_iter().chain([(nested(128), true), (nested(129), false), (nested(100_000), false)])
    {
        assert!(matches(front, content(), post("/").json(&text), post("/").json(&text)).await);
        assert_eq!(matches(front, content(), post("/").json(&text), post("/").json(text + " ")).await, is_read);
    }
}

async fn the_default_says_that_it_compares_byte_for_byte(front: Front) {
    for (builder, says_so) in [(Once::builder(), true), (content(), false)] {
        let app = front.app(builder);
        post("/").key("k").json("[1]").to(&app).await;
        assert_eq!(post("/").key("k").json("[2]").to(&app).await.text().contains("byte for byte"), says_so);
    }
    assert!(!matches(front, Once::builder(), post("/").json("[1]"), post("/").json("[ 1 ]")).await);
}

fn with_cookies(cookies: &str) -> Call {
    let call = post("/").header("authorization", "shared");
    if cookies.is_empty() { call } else { call.header("cookie", cookies) }
}

async fn a_load_balancers_cookies_do_not_count_and_any_other_does(front: Front) {
    for (first, retry, is_same) in [
        ("AWSALB=1", "AWSALB=2", true),
        ("", "AWSALBCORS=1; AWSALBTG=1;AWSALBTGCORS=1; __cf_bm=1; _cfuvid=1", true),
        ("AWSALB=1; session=a", "session=a; AWSALB=2", true),
        ("AWSALB=1; session=a", "AWSALB=1; session=b", false),
        ("AWSALB=1, session=a", "AWSALB=1, session=b", false),
        ("AWSALBX=1", "AWSALBX=2", false),
    ] {
        assert_eq!(matches(front, Once::builder(), with_cookies(first), with_cookies(retry)).await, is_same, "{retry}");
    }
}

async fn credential_cookies_names_the_only_ones_that_count(front: Front) {
    for (first, retry, is_same) in [
        ("session=a; theme=dark", "_ga=1; session=a", true),
        ("session=a", "session=b", false),
        ("session=a", "", false),
        ("theme=dark, session=a", "theme=dark, session=b", false),
    ] {
        let builder = Once::builder().credential_cookies(["session"]).credential_headers(["authorization"]);
        assert_eq!(matches(front, builder, with_cookies(first), with_cookies(retry)).await, is_same, "{retry}");
    }
}

async fn records_made_under_earlier_rules_still_replay(front: Front) {
    let call = |cookie| post("/?b=1&a=2").key("k").header("cookie", cookie).json(r#"{"b": 1}"#);
    // Naming the load balancer's cookie makes it count, as every cookie did in version 1.
    for earlier in [Once::builder().credential_cookies(["AWSALB"]), Once::builder()] {
        let store = MemoryStore::new();
        call("AWSALB=1").to(&front.app(earlier.store(store.clone()))).await.assert_ran("run 1");
        for today in [Once::builder(), content()] {
            let app = front.app(today.store(store.clone()));
            call("AWSALB=1").to(&app).await.assert_replay("run 1");
            assert_eq!((call("AWSALB=1; session=b").to(&app).await.status, app.work.runs()), (422, 0));
        }
    }
}

async fn a_store_failure_after_a_mismatch_does_not_fail_open(front: Front) {
    let store = Faulty::default();
    let suspends = async |_, _| {
        once::step("charge", async |_| Ok::<_, once::Error>(())).await.unwrap();
        axum::http::StatusCode::BAD_GATEWAY
    };
    post("/").key("k").json("[1]").to(&front.scripted(Once::builder().store(store.clone()), suspends)).await;
    let (app, mut faults) =
        (front.app(content().store(store.clone()).fail_open(true)), [None, Some(Fault::Refuse)].into_iter());
    store.plan(move |_| faults.next().flatten());
    assert_eq!((post("/").key("k").json("[1]").to(&app).await.status, app.work.runs()), (503, 0));
}

#[derive(Serialize)]
struct Before {
    id: u8,
    items: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct After {
    note: Option<u8>,
    items: Vec<u8>,
    id: u8,
}

#[tokio::test]
async fn a_struct_may_reorder_its_fields_and_gain_a_none_but_not_a_value() {
    #[idempotent(key = 1, name = "compared", compare = "content", skip(work))]
    async fn annotated(work: &Work, _order: impl Serialize) -> Result<usize, Error> {
        Ok(work.run().await)
    }
    let (once, work) = (Once::builder().build().unwrap(), Work::default());
    let before = || [Some(Before { id: 1, items: vec![1, 2] })];
    let after = |note, items: [u8; 2]| [Some(After { note, items: items.into(), id: 1 })];
    let executor = once.operation("compared").compare(Compare::Content);
    let call = async |order| executor.execute(&1, &order, async || Ok::<_, Error>(work.run().await)).await;

    assert_eq!(once.task_scope(annotated(&work, before())).await.unwrap(), 1);
    assert_eq!(once.task_scope(annotated(&work, after(None, [1, 2]))).await.unwrap(), 1);
    assert_eq!(call(after(None, [1, 2])).await.unwrap(), 1);
    for changed in [after(Some(0), [1, 2]), after(None, [2, 1])] {
        assert!(matches!(call(changed).await, Err(Error::Mismatch)));
    }

    let by_bytes = once.operation("compared");
    assert_eq!(by_bytes.execute(&2, &before(), async || Ok::<_, Error>(2)).await.unwrap(), 2);
    assert_eq!(executor.execute(&2, &before(), async || Ok::<_, Error>(3)).await.unwrap(), 2);
    assert!(matches!(by_bytes.execute(&2, &after(None, [1, 2]), async || Ok(4)).await, Err(Error::Mismatch)));
}

#[tokio::test]
async fn an_equal_set_is_the_same_input_at_any_depth_and_a_reordered_list_is_not() {
    #[derive(Serialize)]
    struct Basket {
        by_shelf: HashMap<u8, HashSet<u32>>,
        #[serde(flatten)]
        flattened: Tags,
    }
    #[derive(Serialize)]
    struct Tags {
        tags: Option<HashSet<u32>>,
    }
    // Each new set has an order of its own.
    let set = |from| (from..from + 50).collect::<HashSet<u32>>();
    let input = |from, list: [u8; 2]| {
        let basket = Basket { by_shelf: [(1, set(0))].into(), flattened: Tags { tags: Some(set(0)) } };
        (set(from), basket, Tags { tags: Some(set(0)) }, list.to_vec())
    };
    for builder in [Once::builder(), content()] {
        let (operation, work) = (builder.build().unwrap().operation("op"), Work::default());
        let call = async |input| operation.execute("k", &input, async || Ok::<_, Error>(work.run().await)).await;
        for _ in 0..5 {
            assert_eq!(call(input(0, [1, 2])).await.unwrap(), 1);
        }
        for other in [input(1, [1, 2]), input(0, [2, 1])] {
            assert!(matches!(call(other).await, Err(Error::Mismatch)));
        }
    }
}

#[tokio::test]
async fn a_handlers_option_overrides_the_builder_and_applies_to_its_own_fingerprint() {
    #[idempotent(compare = "content", fingerprint = order)]
    async fn by_content(State(work): State<Work>, Json(order): Json<After>) -> String {
        work.answer().await
    }
    #[idempotent(compare = "bytes", fingerprint = order)]
    async fn by_bytes(State(work): State<Work>, Json(order): Json<After>) -> String {
        work.answer().await
    }
    let (once, work) = (content().build().unwrap(), Work::default());
    let [by_content, by_bytes] = [routing::post(by_content), routing::post(by_bytes)]
        .map(|handler| Router::new().route("/", handler).layer(Extension(once.clone())).with_state(work.clone()));
    let call = |uri, key| post(uri).key(key).json(r#"{"id":1,"items":[]}"#);
    call("/?a&b", "new").to(&by_content).await.assert_ran("run 1");
    call("/?b&a", "new").to(&by_content).await.assert_replay("run 1");
    for (run, uri) in [("run 2", "/"), ("run 3", "/?a&b")] {
        call(uri, run).to(&by_bytes).await.assert_ran(run);
        call(uri, run).to(&by_content).await.assert_replay(run);
    }
    assert_eq!(call("/?b&a", "run 3").to(&by_bytes).await.status, 422);
}

#[derive(Debug, Clone, PartialEq)]
enum Document {
    Literal(&'static str),
    Text(String),
    Array(Vec<Document>),
    Object(std::collections::BTreeMap<String, Document>),
}

fn documents() -> impl Strategy<Value = Document> {
    let literals = prop::sample::select(&["1", "1.0", "-0", "null", "true"]);
    let leaf = prop_oneof![literals.prop_map(Document::Literal), r#"[1\]{",\\é]?"#.prop_map(Document::Text)];
    leaf.prop_recursive(3, 8, 3, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Document::Array),
            btree_map(r#"[a:}"]?"#, inner, 0..3).prop_map(Document::Object),
        ]
    })
}

fn spell_json(document: &Document, random: &mut fastrand::Rng) -> String {
    let text = match document {
        Document::Literal(literal) => (*literal).to_owned(),
        Document::Text(text) if random.bool() => serde_json::to_string(text).unwrap(),
        Document::Text(text) => {
            format!("\"{}\"", text.chars().map(|c| format!("\\u{:04x}", c as u32)).collect::<String>())
        }
        Document::Array(elements) => {
            format!("[{}]", elements.iter().map(|element| spell_json(element, random)).collect::<Vec<_>>().join(","))
        }
        Document::Object(members) => {
            let spell = |(name, value): (&String, _)| {
                spell_json(&Document::Text(name.clone()), random) + ":" + &spell_json(value, random)
            };
            let mut members: Vec<_> = members.iter().map(spell).collect();
            random.shuffle(&mut members);
            format!("{{{}}}", members.join(","))
        }
    };
    let [before, after] = [(); 2].map(|()| ["", " ", "\n\t"][random.usize(..3)]);
    format!("{before}{text}{after}")
}

type Fields = std::collections::BTreeMap<String, Vec<String>>;

fn spell_query(fields: &Fields, random: &mut fastrand::Rng) -> String {
    let mut names: Vec<_> = fields.iter().flat_map(|(name, values)| values.iter().map(move |_| name)).collect();
    random.shuffle(&mut names);
    let mut values = fields.clone();
    let mut escape = |text: &str| -> String {
        let spell = |byte: u8| match (byte, random.u8(..3)) {
            (b' ', 0) => "+".to_owned(),
            (b'a'..=b'z', 0) => char::from(byte).into(),
            (_, 1) => format!("%{byte:02x}"),
            _ => format!("%{byte:02X}"),
        };
        text.bytes().map(spell).collect()
    };
    let pairs = names.into_iter().map(|name| escape(name) + "=" + &escape(&values.get_mut(name).unwrap().remove(0)));
    format!("/?{}", pairs.collect::<Vec<_>>().join("&"))
}

fn matches_now(first: Call, retry: Call) -> bool {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(matches(Front::Layer, content(), first, retry))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn documents_match_in_any_spelling_and_only_when_equal(one in documents(), other in documents(), seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut call = |document| post("/").json(spell_json(document, &mut random));
        prop_assert!(matches_now(call(&one), call(&one)));
        prop_assert_eq!(matches_now(call(&one), call(&other)), one == other);
    }

    #[test]
    fn queries_match_in_any_spelling_and_only_when_equal(
        [one, other] in prop::array::uniform2(btree_map("[ab=]", vec("[ +&é]?", 1..3), 1..3)),
        seed: u64,
    ) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut call = |fields| post(&spell_query(fields, &mut random));
        prop_assert!(matches_now(call(&one), call(&one)));
        prop_assert_eq!(matches_now(call(&one), call(&other)), one == other);
    }
}
