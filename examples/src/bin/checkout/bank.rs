//! A stand-in for a payment provider. Like a real one, it acts once for each key.
//!
//! It forgets its keys when the example stops, which a real one would not.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

/// A decline is an answer, not an error: a retry must get the same one.
#[derive(Clone, Serialize, Deserialize)]
pub enum Payment {
    Charged(String),
    Declined,
}

#[derive(Clone, Default)]
pub struct Bank(Arc<Mutex<Books>>);

#[derive(Default)]
struct Books {
    answers: HashMap<String, Payment>,
    statement: Vec<String>,
}

impl Bank {
    pub async fn charge(&self, key: &str, order: i64, amount: u32) -> std::io::Result<Payment> {
        Ok(self.once(key, (amount <= 1000).then(|| format!("charged {amount} for order {order}"))))
    }

    pub async fn refund(&self, key: &str, charge: &str) -> std::io::Result<()> {
        self.once(key, Some(format!("refunded {charge}")));
        Ok(())
    }

    pub fn statement(&self) -> Vec<String> {
        self.0.lock().unwrap().statement.clone()
    }

    fn once(&self, key: &str, entry: Option<String>) -> Payment {
        let Books { answers, statement } = &mut *self.0.lock().unwrap();
        let act = || {
            let Some(entry) = entry else { return Payment::Declined };
            statement.push(entry);
            Payment::Charged(format!("ch_{}", statement.len()))
        };
        answers.entry(key.to_owned()).or_insert_with(act).clone()
    }
}
