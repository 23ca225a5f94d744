//! A stand-in for a payment provider. Like a real one, it acts once for each key, and outlives a crash of the shop.

use serde::{Deserialize, Serialize};
use sqlx::SqlitePool;

/// A decline is an answer, not an error: a retry must get the same one.
#[derive(Serialize, Deserialize)]
pub enum Payment {
    Charged(String),
    Declined,
}

#[derive(Clone)]
pub struct Bank(SqlitePool);

impl Bank {
    pub async fn open(pool: SqlitePool) -> sqlx::Result<Self> {
        let schema = "CREATE TABLE IF NOT EXISTS bank (id INTEGER PRIMARY KEY, key TEXT UNIQUE, entry TEXT)";
        sqlx::query(schema).execute(&pool).await.map(|_| Self(pool))
    }

    pub async fn charge(&self, key: &str, order: i64, amount: u32) -> sqlx::Result<Payment> {
        if amount > 1000 {
            return Ok(Payment::Declined);
        }
        let id = self.book(key, format!("charged {amount} for order {order}")).await?;
        Ok(Payment::Charged(format!("ch_{id}")))
    }

    pub async fn refund(&self, key: &str, charge: &str) -> sqlx::Result<()> {
        self.book(key, format!("refunded {charge}")).await.map(drop)
    }

    pub async fn statement(&self) -> sqlx::Result<Vec<String>> {
        sqlx::query_scalar("SELECT entry FROM bank ORDER BY id").fetch_all(&self.0).await
    }

    async fn book(&self, key: &str, entry: String) -> sqlx::Result<i64> {
        sqlx::query("INSERT OR IGNORE INTO bank (key, entry) VALUES (?, ?)")
            .bind(key)
            .bind(entry)
            .execute(&self.0)
            .await?;
        sqlx::query_scalar("SELECT id FROM bank WHERE key = ?").bind(key).fetch_one(&self.0).await
    }
}
