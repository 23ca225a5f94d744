//! Work that calls other work: nothing is undone for a call that may still succeed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Router, routing};
use once::admin::KeyReport;
use once::recovery::{ManualRecovery, Recoverable};
use once::store::{ManualClock, State as KeyState};
use once::{
    Error, Fingerprint, IdempotencyLayer, Namespace, Once, OnceBuilder, ParkReason, RecordId, Status, idempotent, step,
    step_at_most_once,
};
use once_tests::{Fault, Planted, Work, post};

use super::on_a_manual_clock;
use crate::HOUR;
use crate::steps::Effects;

const SECOND: Duration = Duration::from_secs(1);
/// Two errors that stand for the carrier's own.
const CARRIER_IS_DOWN: Error = Error::InvalidScope;
const NO_SUCH_ADDRESS: Error = Error::Mismatch;

type Outcome = Result<usize, Error>;

#[derive(Clone, Default)]
pub(super) struct Shop {
    effects: Arc<Effects>,
    gate: Work,
    /// How many more shipments fail.
    failures: Arc<AtomicU32>,
}

impl Shop {
    fn failing(times: u32) -> Self {
        Self { failures: Arc::new(times.into()), ..Self::default() }
    }

    fn add(&self, effect: impl ToString) -> Outcome {
        Ok(self.effects.add(effect).unwrap())
    }

    async fn step(&self, name: &str) -> Outcome {
        step(name, async |_| self.add(name)).await
    }

    /// Parcel 0 has no address.
    async fn send(&self, parcel: u32) -> Outcome {
        let send = async |_| {
            self.gate.run().await;
            match self.failures.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)) {
                _ if parcel == 0 => Err(NO_SUCH_ADDRESS),
                Ok(_) => Err(CARRIER_IS_DOWN),
                Err(_) => self.add(format!("ship {parcel}")),
            }
        };
        step("send", send).await
    }

    /// The manual's undo.
    async fn refund_unless(&self, shipment: impl Future<Output = Outcome>) -> Outcome {
        match step("parcel", |_| shipment).await {
            Err(_) => self.step("refund").await,
            shipped => shipped,
        }
    }
}

#[idempotent(name = "nested::ship", key = parcel, skip(shop), recover, lease = "3h", store_err = |error| matches!(error, Error::Mismatch))]
async fn ship(shop: &Shop, parcel: u32) -> Outcome {
    shop.send(parcel).await
}

#[idempotent(name = "nested::ship_without_recover", key = parcel, skip(shop), lease = "3h")]
async fn ship_without_recover(shop: &Shop, parcel: u32) -> Outcome {
    shop.send(parcel).await
}

#[idempotent(name = "nested::ship_once", key = parcel, skip(shop), recover, max_attempts = 1)]
async fn ship_in_one_attempt(shop: &Shop, parcel: u32) -> Outcome {
    shop.send(parcel).await
}

#[idempotent(name = "nested::ship_detached", key = parcel, skip(shop), detach)]
async fn ship_detached(shop: Shop, parcel: u32) -> Outcome {
    shop.send(parcel).await
}

/// It has no `recover`, and stores any error.
#[idempotent(name = "nested::dispatch", key = parcel, skip(shop), store_err = |_| true)]
async fn dispatch(shop: &Shop, parcel: u32) -> Outcome {
    ship(shop, parcel).await
}

#[idempotent(name = "nested::checkout", recover)]
async fn checkout(State(shop): State<Shop>) -> Result<String, StatusCode> {
    ship(&shop, 1).await.map_err(|_| StatusCode::BAD_GATEWAY)?;
    shop.step("mail").await.map(|place| place.to_string()).map_err(|_| StatusCode::BAD_GATEWAY)
}

/// The work of an order.
trait Order: Fn(Shop) -> Self::Running + Copy + Send + Sync + 'static {
    type Running: Future<Output = Outcome> + Send + 'static;
}

impl<W: Fn(Shop) -> F + Copy + Send + Sync + 'static, F: Future<Output = Outcome> + Send + 'static> Order for W {
    type Running = F;
}

/// An instance whose order has `recover`.
struct Site {
    once: Once,
    order: Recoverable<(), usize, Error>,
    recovery: ManualRecovery,
}

impl Site {
    fn new(builder: OnceBuilder, shop: &Shop, order: impl Order) -> Self {
        let once = builder.lease(HOUR).build().unwrap();
        let shared = shop.clone();
        let order = once.operation("order").recover(move |()| order(shared.clone())).unwrap();
        let names = ["order", "nested::ship", "nested::ship_once", "nested::checkout"];
        let recovery = once.recovery().only(names).provide(shop.clone()).manual().unwrap();
        Self { once, order, recovery }
    }

    async fn call(&self) -> Outcome {
        self.order.execute("k", ()).await
    }

    async fn run_after(&self, clock: &ManualClock, time: Duration) -> usize {
        self.once.drain().await;
        clock.advance(time);
        self.recovery.run_due().await.unwrap()
    }

    /// Lets recovery go on until nothing is due.
    async fn finish(&self, clock: &ManualClock) {
        while self.run_after(clock, HOUR / 12).await > 0 {}
        assert!(matches!(self.status().await, Status::Complete(_)));
    }

    async fn status(&self) -> Status<usize> {
        self.order.operation().status::<_, Error>("k").await.unwrap()
    }

    async fn report(&self) -> KeyReport {
        self.once.drain().await;
        self.once.describe(RecordId::new(Namespace::Function("order"), None, "k")).await.unwrap().unwrap()
    }
}

/// The effects of an order that is called once and left to recovery: those of the call, and all of them.
async fn effects_of(shop: Shop, order: impl Order) -> [Vec<String>; 2] {
    let (builder, clock, _) = on_a_manual_clock();
    let site = Site::new(builder(), &shop, order);
    let _ = site.call().await;
    let first = shop.effects.all();
    shop.gate.open();
    site.finish(&clock).await;
    [first, shop.effects.all()]
}

async fn undoing_order(shop: Shop) -> Outcome {
    shop.refund_unless(ship(&shop, 1)).await
}

async fn dies_while_shipping(order: impl Order) {
    let (builder, clock, _) = on_a_manual_clock();
    let shop = Shop::default();
    let stuck = Shop { gate: Work::held(), ..shop.clone() };
    let dying = Site::new(builder(), &stuck, order);
    let mut call = Box::pin(dying.call());
    tokio::select! { _ = &mut call => unreachable!(), () = stuck.gate.started(1) => {} }
    std::mem::forget(call);

    // The order's lease lapses first, so its shipment is still in progress.
    let heir = Site::new(builder(), &shop, order);
    assert_eq!(heir.run_after(&clock, HOUR).await, 1);
    assert_eq!((heir.status().await, shop.effects.all().len()), (Status::Unfinished, 0));
    clock.advance(HOUR * 2);
    heir.finish(&clock).await;
    assert_eq!(shop.effects.all(), ["ship 1"]);
}

#[tokio::test]
async fn an_order_whose_process_dies_while_it_ships_is_not_refunded() {
    dies_while_shipping(undoing_order).await;
    dies_while_shipping(async |shop: Shop| shop.refund_unless(ship_without_recover(&shop, 1)).await).await;
}

#[tokio::test]
async fn a_shipment_that_recovery_will_try_again_is_not_refunded() {
    assert_eq!(effects_of(Shop::failing(1), undoing_order).await, [vec![], vec!["ship 1"]]);
}

#[tokio::test]
async fn nor_is_one_two_levels_down_whose_error_the_level_between_would_store() {
    let order = async |shop: Shop| shop.refund_unless(dispatch(&shop, 1)).await;
    assert_eq!(effects_of(Shop::failing(3), order).await, [vec![], vec!["ship 1"]]);
}

#[tokio::test]
async fn nor_is_one_that_is_called_between_steps_or_in_a_task_scope() {
    let between = async |shop: Shop| if ship(&shop, 1).await.is_ok() { Ok(0) } else { shop.step("refund").await };
    assert_eq!(effects_of(Shop::failing(1), between).await, [vec![], vec!["ship 1"]]);
    let scoped = async |shop: Shop| shop.refund_unless(Once::current()?.task_scope(ship(&shop, 1))).await;
    assert_eq!(effects_of(Shop::failing(1), scoped).await, [vec![], vec!["ship 1"]]);
}

#[tokio::test]
async fn nor_is_one_whose_error_the_step_returns_as_its_value() {
    let order = async |shop: Shop| {
        let is_shipped = step("parcel", async |_| Ok::<_, Error>(ship(&shop, 1).await.is_ok())).await?;
        if is_shipped { Ok(0) } else { shop.step("refund").await }
    };
    assert_eq!(effects_of(Shop::failing(1), order).await, [vec![], vec!["ship 1"]]);
}

/// Gives up on `shipment` once it is at the gate, as a timeout would.
async fn cancelled(shop: &Shop, shipment: impl Future<Output = Outcome>) -> Outcome {
    if shop.gate.runs() > 0 {
        return shipment.await;
    }
    tokio::select! { shipped = shipment => shipped, () = shop.gate.started(1) => Err(CARRIER_IS_DOWN) }
}

#[tokio::test]
async fn a_call_that_is_cancelled_is_refunded_only_if_nothing_will_finish_it() {
    let held = || Shop { gate: Work::held(), ..Shop::default() };
    let recovers = async |shop: Shop| shop.refund_unless(cancelled(&shop, ship(&shop, 1))).await;
    assert_eq!(effects_of(held(), recovers).await, [vec![], vec!["ship 1"]]);
    let detaches = async |shop: Shop| shop.refund_unless(cancelled(&shop, ship_detached(shop.clone(), 1))).await;
    assert_eq!(effects_of(held(), detaches).await, [vec![], vec!["ship 1"]]);
    let ends = async |shop: Shop| shop.refund_unless(cancelled(&shop, ship_without_recover(&shop, 1))).await;
    assert_eq!(effects_of(held(), ends).await, [["refund"]; 2]);
}

#[tokio::test]
async fn a_callee_that_failed_for_good_or_is_parked_is_an_ordinary_failure() {
    let declined = async |shop: Shop| shop.refund_unless(ship(&shop, 0)).await;
    assert_eq!(effects_of(Shop::default(), declined).await, [["refund"]; 2]);
    let parked = async |shop: Shop| shop.refund_unless(ship_in_one_attempt(&shop, 1)).await;
    assert_eq!(effects_of(Shop::failing(1), parked).await, [["refund"]; 2]);
    let not_recovered = async |shop: Shop| shop.refund_unless(ship_without_recover(&shop, 1)).await;
    assert_eq!(effects_of(Shop::failing(1), not_recovered).await, [["refund"]; 2]);
}

#[tokio::test]
async fn a_callees_final_error_counts_only_once_the_store_has_it() {
    let (builder, clock, store) = on_a_manual_clock();
    let shop = Shop::default();
    let site = Site::new(builder(), &shop, async |shop: Shop| shop.refund_unless(ship(&shop, 0)).await);
    store.fail("complete", Fault::Refuse);
    assert!(matches!(site.call().await, Err(Error::InProgress)) && shop.effects.all().is_empty());
    store.heal();
    site.finish(&clock).await;
    assert_eq!((shop.effects.all(), shop.gate.runs()), (vec!["refund".to_owned()], 1));
}

#[tokio::test]
async fn a_call_that_is_made_again_until_it_finishes_blocks_nothing() {
    let order = async |shop: Shop| {
        while step("parcel", async |_| ship(&shop, 1).await).await.is_err() {}
        shop.step("mail").await
    };
    assert_eq!(effects_of(Shop::failing(2), order).await, [["ship 1", "mail"]; 2]);
}

#[tokio::test]
async fn work_that_ignores_a_step_which_was_refused_does_not_complete() {
    let order = async |shop: Shop| {
        let _ = ship(&shop, 1).await;
        let _ = step_at_most_once("mail", async |_| shop.add("mail")).await;
        Ok(0)
    };
    assert_eq!(effects_of(Shop::failing(1), order).await, [vec![], vec!["ship 1", "mail"]]);
}

#[tokio::test]
async fn one_call_of_a_fan_out_holds_up_no_other_call_and_with_always_retry_no_step() {
    let calls = async |shop: Shop| ship(&shop, 1).await.and(ship(&shop, 2).await);
    assert_eq!(effects_of(Shop::failing(1), calls).await, [vec!["ship 2"], vec!["ship 2", "ship 1"]]);
    let steps = async |shop: Shop| {
        let parcel = async |step: once::Step| {
            step.always_retry();
            ship(&shop, 1).await
        };
        step("parcel", parcel).await.and(shop.step("mail").await)
    };
    assert_eq!(effects_of(Shop::failing(1), steps).await, [vec!["mail"], vec!["mail", "ship 1"]]);
}

#[tokio::test]
async fn work_that_fails_after_a_call_has_run_is_recovered_though_it_began_no_step() {
    let order = async |shop: Shop| {
        ship(&shop, 1).await?;
        if once::attempt().number() == 1 { Err(CARRIER_IS_DOWN) } else { shop.step("mail").await }
    };
    assert_eq!(effects_of(Shop::default(), order).await, [vec!["ship 1"], vec!["ship 1", "mail"]]);
}

#[tokio::test]
async fn a_handler_whose_callee_fails_once_is_finished_with_it() {
    let (builder, clock, _) = on_a_manual_clock();
    let shop = Shop::failing(1);
    let site = Site::new(builder(), &shop, undoing_order);
    let app =
        Router::new().route("/", routing::post(checkout)).layer(Extension(site.once.clone())).with_state(shop.clone());
    assert_eq!(post("/").key("k").to(&app).await.status, 502);
    while site.run_after(&clock, HOUR).await > 0 {}
    assert_eq!(shop.effects.all(), ["ship 1", "mail"]);
    post("/").key("k").to(&app).await.assert_replay("2");
}

#[tokio::test]
async fn a_request_without_a_key_neither_undoes_an_unfinished_call_nor_succeeds_without_its_steps() {
    async fn order(State(shop): State<Shop>) {
        let _ = undoing_order(shop).await;
    }
    #[idempotent]
    async fn annotated(shop: State<Shop>) {
        order(shop).await;
    }
    let shop = Shop::failing(2);
    let once = Site::new(on_a_manual_clock().0(), &shop, undoing_order).once;
    let layered = Router::new().route("/layered", routing::post(order)).layer(IdempotencyLayer::new(once.clone()));
    let app = layered.route("/annotated", routing::post(annotated)).layer(Extension(once)).with_state(shop.clone());
    for path in ["/layered", "/annotated"] {
        post(path).to(&app).await.assert_problem(409, "idempotency_in_progress");
    }
    assert!(shop.effects.all().is_empty());
}

#[tokio::test]
async fn a_callee_whose_record_is_unreadable_is_not_refunded() {
    let (builder, _, store) = on_a_manual_clock();
    let shop = Shop::default();
    let id = RecordId::new(Namespace::Function("nested::ship"), None, "1");
    Planted::new(id, Fingerprint::of_value(&1).unwrap()).completed(&store.inner, b"sealed with a newer key").await;
    assert!(matches!(Site::new(builder(), &shop, undoing_order).call().await, Err(Error::InProgress)));
    assert!(shop.effects.all().is_empty());
}

async fn ships_five(shop: Shop) -> Outcome {
    for parcel in 1..=5 {
        let _ = ship_without_recover(&shop, parcel).await;
    }
    Ok(0)
}

/// The effects that an order has had when a shutdown, which comes during its first shipment, returns.
async fn effects_until_shutdown(order: impl Order) -> usize {
    let (builder, clock, _) = on_a_manual_clock();
    let shop = Shop { gate: Work::held(), ..Shop::default() };
    let old = Site::new(builder().max_attempts(1), &shop, order);
    let stop = async {
        shop.gate.started(1).await;
        tokio::join!(biased; old.once.shutdown(), async { shop.gate.open() });
    };
    assert!(tokio::join!(old.call(), stop).0.is_err_and(|error| error.is_retryable()));
    let effects = shop.effects.all().len();
    let new = Site::new(builder().max_attempts(1), &shop, order);
    assert!(new.run_after(&clock, Duration::ZERO).await > 0);
    assert!(matches!(new.status().await, Status::Complete(_)));
    assert_eq!(shop.gate.runs(), 5);
    effects
}

#[tokio::test]
async fn a_shutdown_hands_work_over_at_its_next_call_unless_that_is_in_an_at_most_once_step() {
    assert_eq!(effects_until_shutdown(ships_five).await, 1);
    assert_eq!(effects_until_shutdown(async |shop: Shop| step("all", |_| ships_five(shop)).await).await, 1);
    let at_most_once = async |shop: Shop| {
        step_at_most_once("all", |_| ships_five(shop.clone())).await?;
        shop.step("mail").await
    };
    assert_eq!(effects_until_shutdown(at_most_once).await, 5);
}

#[tokio::test]
async fn a_shutdown_lets_a_callee_without_recover_run_to_its_end() {
    let order = async |shop: Shop| {
        Once::current()?.operation("all").execute("k", &(), || ships_five(shop.clone())).await?;
        shop.step("mail").await
    };
    assert_eq!(effects_until_shutdown(order).await, 5);
}

#[tokio::test]
async fn an_unfinished_call_uses_no_attempt_but_the_wait_grows_and_resume_within_ends_it() {
    let (builder, clock, _) = on_a_manual_clock();
    let shop = Shop::failing(u32::MAX);
    let order = async |shop: Shop| {
        let is_down = Once::builder().store(down()).build()?;
        shop.refund_unless(is_down.task_scope(ship_without_recover(&shop, 1))).await
    };
    let site = Site::new(builder().max_attempts(1).resume_within(SECOND * 100), &shop, order);
    site.call().await.unwrap_err();
    let mut waits = Vec::new();
    while let Some(wait) = site.report().await.due_in {
        waits.push(wait);
        site.run_after(&clock, wait).await;
        assert!(waits.len() < 12, "{waits:?}");
    }
    assert!(waits.len() > 5 && waits[..5].is_sorted_by(|one, next| *one * 3 / 2 < *next), "{waits:?}");
    let report = site.report().await;
    assert!(matches!(report.state, KeyState::Parked(_)) && shop.effects.all().is_empty());
    assert_eq!(report.park_reason, Some(ParkReason::ResumeWithin));
}

fn down() -> once_tests::Faulty {
    let store = once_tests::Faulty::default();
    store.fail("claim", Fault::Refuse);
    store
}
