//! Where steps may be called, and what they tell observers.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json, Router, routing};
use once::{IdempotencyLayer, Once, idempotent, step, step_at_most_once};
use once_tests::{Fault, Faulty, Front, Logs, on_both_fronts, post};

use super::{Effects, Failure, Key, Outcome, assert_misuse};

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        match self {
            Self::Own => StatusCode::BAD_GATEWAY.into_response(),
            Self::Once(error) => error.into_response(),
        }
    }
}

on_both_fronts! {
    a_retry_resumes_and_a_final_answer_completes_the_key,
    without_a_key_steps_just_run_each_time_with_new_keys,
    a_step_in_a_spawned_task_or_a_stream_is_refused,
    a_failure_that_follows_a_refused_step_is_not_final,
}

async fn a_retry_resumes_and_a_final_answer_completes_the_key(front: Front) {
    let effects = Arc::new(Effects::default());
    let counted = effects.clone();
    let app = front.scripted(Once::builder(), move |run, _| {
        let effects = counted.clone();
        async move {
            let order = effects.step("order").await?;
            if run == 1 { Err(Failure::Own) } else { Ok((StatusCode::PAYMENT_REQUIRED, order.to_string())) }
        }
    });
    assert_eq!(post("/").key("k").to(&app).await.status, 502);
    post("/").key("k").body("other").to(&app).await.assert_problem(422, "idempotency_key_conflict");
    for replayed in [false, true] {
        let answer = post("/").key("k").to(&app).await;
        assert_eq!((answer.status, answer.text(), answer.replayed()), (402, "1", replayed));
    }
    assert_eq!((effects.all().len(), app.work.runs()), (1, 2));
}

async fn without_a_key_steps_just_run_each_time_with_new_keys(front: Front) {
    let app = front.scripted(Once::builder(), async |_, _| {
        let key = |name| step_at_most_once(name, async |step| Outcome::Ok(step.key().to_owned()));
        let keys = [key("a").await?, key("b").await?];
        assert_misuse(key("a").await, &["\"a\"", "its own name"]);
        Outcome::Ok(Json(keys))
    });
    let mut keys = std::collections::HashSet::new();
    for method in ["POST", "POST", "GET"] {
        let answer = post("/").method(method).to(&app).await.json();
        keys.extend([0, 1].map(|at| uuid::Uuid::parse_str(answer[at].as_str().unwrap()).unwrap()));
    }
    assert_eq!(keys.len(), 6);
}

async fn a_step_in_a_spawned_task_or_a_stream_is_refused(front: Front) {
    async fn refused() -> Result<&'static str, once::Error> {
        assert_misuse(Effects::default().step("late").await, &["\"late\"", "spawned task"]);
        Ok("refused")
    }
    let app = front.scripted(Once::builder(), async |_, request| {
        tokio::spawn(refused()).await.unwrap().unwrap();
        let length = request.headers().get("x-length").map(|length| [("content-length", length.clone())]);
        (length, Body::from_stream(futures_util::stream::once(refused())))
    });
    for call in [post("/"), post("/").key("k"), post("/").key("sized").header("x-length", "7")] {
        call.to(&app).await.assert_ran("refused");
    }
}

async fn a_failure_that_follows_a_refused_step_is_not_final(front: Front) {
    let store = Faulty::default();
    let app = front.scripted(Once::builder().store(store.clone()), async |run, _| {
        let beside = step("one that succeeds", async |_| {
            tokio::task::yield_now().await;
            Outcome::Ok(())
        });
        let (beside, refused) = tokio::join!(biased; beside, step("a", async |_| Outcome::Ok(run.to_string())));
        beside.unwrap();
        refused.map_err(|_| StatusCode::BAD_REQUEST)
    });
    let mut faults = [Fault::Refuse].into_iter();
    store.plan(move |call| (call == "append").then(|| faults.next()).flatten());
    assert_eq!(post("/").key("k").to(&app).await.status, 400);
    store.heal();
    app.once.drain().await;
    post("/").key("k").to(&app).await.assert_ran("1");
}

#[tokio::test]
async fn steps_borrow_loop_and_join_in_a_handler_and_in_a_function_that_it_calls() {
    #[idempotent(key = item, name = "steps::reserve", skip(effects))]
    async fn reserve(effects: &Effects, item: &str) -> Outcome {
        effects.step("own step").await
    }
    #[idempotent]
    async fn checkout(State(effects): State<Arc<Effects>>, Json(items): Json<Vec<String>>) -> Outcome<String> {
        let count = items.len();
        for item in &items {
            step(format!("reserve {item}"), async |_| reserve(&effects, item).await).await?;
        }
        let charge = step("charge", async |step| effects.add(step.key().len() + items.len()));
        let (charge, _) = tokio::try_join!(charge, step_at_most_once("mail", async |_| effects.add(&items[0])))?;
        Once::current().unwrap().task_scope(effects.step("in a scope")).await?;
        Ok(format!("{count} items, effect {charge}"))
    }
    let effects = Arc::new(Effects::default());
    let app = Router::new().route("/", routing::post(checkout)).layer(Extension(Once::builder().build().unwrap()));
    post("/")
        .key("k")
        .json(r#"["tea","milk"]"#)
        .to(&app.with_state(effects.clone()))
        .await
        .assert_ran("2 items, effect 3");
    assert_eq!(effects.all(), ["own step", "own step", "38", "tea", "in a scope"]);
}

#[tokio::test]
async fn a_misused_step_is_named_and_does_not_run() {
    let (key, effects) = (Key::new(Once::builder().build()), Effects::default());
    assert_misuse(effects.step("alone").await, &["\"alone\"", "#[idempotent]"]);
    assert_misuse(key.once.task_scope(effects.step("alone")).await, &["outside guarded work"]);
    for _ in 0..2 {
        key.fail_after(async {
            effects.step("a").await?;
            assert_misuse(effects.step("a").await, &["\"a\"", "its own name"]);
            let slow = step("b", async |_| {
                tokio::task::yield_now().await;
                Outcome::Ok(())
            });
            assert_misuse(tokio::join!(slow, effects.step("b")).1, &["\"b\""]);
            assert_misuse(effects.step(&"é".repeat(600)).await, &["1024 bytes"]);
            assert_misuse(step("outer", async |_| effects.step("inner").await).await, &["\"inner\"", "\"outer\""]);
            Ok(0)
        })
        .await;
    }
    assert_eq!(effects.all(), ["a"]);
}

#[tokio::test]
async fn a_step_on_a_route_that_opts_out_is_refused() {
    async fn plain() -> Outcome<()> {
        Effects::default().step("a").await.map(drop)
    }
    #[once::no_idempotency]
    async fn opted_out() -> Outcome<()> {
        plain().await
    }
    let layer = IdempotencyLayer::new(Once::builder().build().unwrap()).except("/excepted");
    let app =
        Router::new().route("/excepted", routing::post(plain)).route("/out", routing::post(opted_out)).layer(layer);
    for path in ["/excepted", "/out"] {
        post(path).key("k").to(&app).await.assert_problem(500, "idempotency_misconfigured");
    }
}

#[tokio::test]
async fn a_step_has_a_span_with_its_name_as_text_and_without_its_value() {
    let (key, logs) = (Key::new(Once::builder().build()), Logs::default());
    let work = step("line\nbreak", async |_| Outcome::Ok("secret".to_owned()).inspect(|_| tracing::info!("inside")));
    logs.capture(key.run(async { work.await.map(|_| 0) })).await.unwrap();
    let counts = [r#"step{name="line\nbreak"}"#, r#"outcome="ran""#, "secret"].map(|text| logs.count(text));
    assert_eq!(counts, [1, 1, 0], "{}", logs.text());
}

#[tokio::test]
async fn a_step_keeps_its_key_across_a_deploy_that_compares_by_content() {
    let (store, effects) = (once::store::MemoryStore::new(), Arc::new(Effects::default()));
    for compare in [once::Compare::Bytes, once::Compare::Content] {
        let effects = effects.clone();
        let app = Front::Attribute.scripted(Once::builder().store(store.clone()).compare(compare), move |_, _| {
            let effects = effects.clone();
            step("charge", async move |step| effects.fail(step.key()).map(drop))
        });
        assert_eq!(post("/").key("k").json("{}").to(&app).await.status, 502);
    }
    assert_eq!(effects.all()[0], effects.all()[1]);
}
