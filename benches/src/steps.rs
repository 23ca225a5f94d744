//! Work in steps, through the executor on PostgreSQL.

use std::time::Instant;

use once::{BoxError, Operation};

use crate::executor::{ROUNDS, arm, counted, dbos_on, empty, instance_on, rounds, start};
use crate::{median, spread, table};

/// Checks that each step runs, by the sum of their values.
pub async fn steps(count: u64) -> Result<(), BoxError> {
    let mut sum = 0;
    for at in 0..count {
        sum += once::step(at, async |_| Ok::<_, BoxError>(1)).await?;
    }
    assert_eq!(sum, count);
    Ok(())
}

pub async fn counted_steps(_amount: u64) -> Result<(), BoxError> {
    steps(3).await.and(empty().await)
}

pub async fn beside_dbos() {
    let (server, pool) = start().await;
    let (once, dbos) = (instance_on(&pool, "once_records").await, dbos_on(&server));
    let (operation, recoverable) =
        (once.operation("charge"), once.operation("recover").recover(counted_steps).unwrap());
    once.recovery().only(["recover"]).start().unwrap();
    let three_steps = async |_: u64| {
        for name in ["0", "1", "2"] {
            dbos::step(name, || async { dbos::Result::<u64>::Ok(1) }).await?;
        }
        counted()
    };
    let workflow = dbos.register_workflow("steps", three_steps).unwrap();
    dbos.launch().await.unwrap();
    let arms = [
        arm(workflow, |workflow, key| async move {
            workflow.run_with(100, dbos::RunOptions { workflow_id: Some(&key), ..Default::default() }).await.unwrap();
            Ok(())
        }),
        arm(
            operation.clone(),
            |operation, key| async move { operation.execute(&key, &100, || counted_steps(100)).await },
        ),
        arm(recoverable, |recoverable, key| async move { recoverable.execute(&key, 100).await }),
    ];
    table(
        &format!("Three steps: medians of {ROUNDS} rounds"),
        &[
            "Callers",
            "`dbos`, a second",
            "`once`, a second",
            "× `dbos`",
            "With `recover`, × without",
            "With `recover`, × `dbos`",
        ],
    );
    for callers in [1, 16, 64] {
        let rounds = rounds(&arms, callers).await;
        let [dbos, once] = [0, 1].map(|at| median(rounds.map(|rates| rates[at])));
        let ratios = [(1, 0), (2, 1), (2, 0)].map(|(at, base)| spread(rounds.map(|rates| rates[at] / rates[base])));
        println!("| {callers} | {dbos:.0} | {once:.0} | {} |", ratios.join(" | "));
    }
    dbos.shutdown().await;
    growth(&operation).await;
}

async fn growth(operation: &Operation) {
    const COUNTS: [u64; 3] = [10, 100, 1000];
    let mut rounds = [[0.0; 3]; ROUNDS];
    for micros in &mut rounds {
        for (count, micros) in COUNTS.into_iter().zip(micros) {
            let started = Instant::now();
            for _ in 0..1000 / count {
                operation.execute(&uuid::Uuid::new_v4(), &100, || steps(count)).await.unwrap();
            }
            *micros = started.elapsed().as_secs_f64() * 1e3;
        }
    }
    table("One caller", &["Steps for a key", "µs for a step, with its share of the claim and completion"]);
    for (at, count) in COUNTS.iter().enumerate() {
        println!("| {count} | {:.0} |", median(rounds.map(|micros| micros[at])));
    }
}
