//! Compares what the clients were told with the orders, charges and mails.

use std::collections::HashMap;

use super::bank::{Books, is_declined};
use super::server::Cart;
use crate::kills::History;

/// Each field counts faults.
#[derive(Debug, Default, PartialEq)]
pub struct Findings {
    pub wrong_order_count: usize,
    pub wrong_charge_count: usize,
    pub charge_for_another_order: usize,
    pub mailed_twice: usize,
    pub retry_differs_from_answer: usize,
    pub unfinished_keys: usize,
    pub finished_only_by_a_retry: usize,
    /// Counted only where no process was killed.
    pub never_mailed: usize,
}

fn by_cart<T>(items: impl Iterator<Item = (i64, T)>) -> HashMap<i64, Vec<T>> {
    let mut carts = HashMap::<_, Vec<_>>::new();
    items.for_each(|(cart, item)| carts.entry(cart).or_default().push(item));
    carts
}

pub fn audit(books: &Books, history: &History<Cart>, must_mail: bool) -> anyhow::Result<Findings> {
    let mut orders = by_cart(books.orders.iter().map(|(id, cart)| (*cart, *id)));
    let mut charges = by_cart((0..).zip(&books.charges).map(|(id, charge)| (charge.cart, [charge.order, id])));
    let mut mails = by_cart(books.mails.iter().map(|cart| (*cart, ())));
    let (mut findings, mut paid, mut unmailed) = (Findings::default(), 0, 0);
    for (Cart { number, amount }, [answer, retry]) in history {
        let (orders, charges) = (orders.remove(number).unwrap_or_default(), charges.remove(number).unwrap_or_default());
        let (mails, is_paid) = (mails.remove(number).unwrap_or_default().len(), !is_declined(*amount));
        anyhow::ensure!(answer.status == if is_paid { 200 } else { 402 }, "unexpected {answer:?}");
        findings.wrong_order_count += usize::from(orders.len() != 1);
        findings.wrong_charge_count += usize::from(charges.len() != usize::from(is_paid));
        findings.mailed_twice += usize::from(mails > 1);
        findings.retry_differs_from_answer += usize::from((answer.status, &answer.body) != (retry.status, &retry.body));
        if is_paid {
            let receipt: [i64; 2] = serde_json::from_slice(&answer.body)?;
            findings.charge_for_another_order += usize::from(charges != [receipt] || !orders.contains(&receipt[0]));
            (paid, unmailed) = (paid + 1, unmailed + usize::from(mails == 0));
        }
    }
    let is_all_sent = orders.is_empty() && charges.is_empty() && mails.is_empty();
    anyhow::ensure!(paid > unmailed && is_all_sent, "no checkout was whole, or there is one that nobody sent");
    println!("{paid} paid, of which {unmailed} got no mail; {} declined", history.len() - paid);
    Ok(Findings { never_mailed: if must_mail { unmailed } else { 0 }, ..findings })
}
