//! Compares what the clients were told with what the database holds.

use std::collections::HashMap;

use once_tests::Answer;

use super::server::{ACCOUNTS, OPENING_BALANCE, Transfer};

/// Each field counts faults.
#[derive(Debug, Default, PartialEq)]
pub struct Findings {
    pub duplicated: usize,
    pub acknowledged_but_missing: usize,
    pub declined_but_booked: usize,
    pub answer_differs_from_row: usize,
    pub retry_differs_from_answer: usize,
    pub wrong_balances: usize,
}

pub async fn audit(url: &str, history: &[(Transfer, [Answer; 2])]) -> anyhow::Result<Findings> {
    let pool = sqlx::PgPool::connect(url).await?;
    let mut rows: HashMap<i64, Vec<[i64; 5]>> = HashMap::new();
    for row in sqlx::query_as::<_, (i64, i64, i64, i64, i64)>("SELECT * FROM transfers").fetch_all(&pool).await? {
        rows.entry(row.1).or_default().push(row.into());
    }
    let (mut findings, mut balances, mut booked) = (Findings::default(), [OPENING_BALANCE; ACCOUNTS as usize], 0);
    for (Transfer { number, source, target, amount }, [answer, retry]) in history {
        let rows = rows.remove(number).unwrap_or_default();
        findings.duplicated += usize::from(rows.len() > 1);
        findings.retry_differs_from_answer += usize::from((answer.status, &answer.body) != (retry.status, &retry.body));
        match answer.status {
            200 => {
                let receipt: [i64; 5] = serde_json::from_slice(&answer.body)?;
                findings.acknowledged_but_missing += usize::from(rows.is_empty());
                findings.answer_differs_from_row +=
                    usize::from(!rows.contains(&receipt) || receipt[1..] != [*number, *source, *target, *amount]);
                balances[*source as usize] -= amount;
                balances[*target as usize] += amount;
                booked += 1;
            }
            402 => findings.declined_but_booked += rows.len(),
            _ => anyhow::bail!("unexpected {answer:?}"),
        }
    }
    anyhow::ensure!(booked > 0 && rows.is_empty(), "no transfer was booked, or one that nobody sent");
    println!("{booked} booked, {} declined", history.len() - booked);
    let found: Vec<i64> = sqlx::query_scalar("SELECT balance FROM accounts ORDER BY id").fetch_all(&pool).await?;
    findings.wrong_balances = balances.iter().zip(&found).filter(|(expected, found)| expected != found).count();
    Ok(findings)
}
