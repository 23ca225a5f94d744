//! Compares the provider's books with the rules, with what the clients were told, and with the keys that are left.

use std::collections::HashSet;

use once::admin::KeyReport;
use once::store::State;
use once_tests::Answer;

use super::order::Outcome;
use super::server::record_of_ship_without_recover;
use super::services::{Account, Books};

/// Each field counts faults.
#[derive(Debug, Default, PartialEq)]
pub struct Findings {
    pub shipped_and_refunded: usize,
    pub neither_shipped_nor_refunded: usize,
    pub wrong_charge_count: usize,
    pub labelled_twice: usize,
    pub shipped_twice: usize,
    pub refunded_twice: usize,
    /// The carrier had not refused the order. Without `recover` on `ship`, it had not failed either.
    pub refunded_without_cause: usize,
    pub unfinished_keys: usize,
    pub parked_keys: usize,
    pub answer_differs_from_books: usize,
    pub late_retry_differs_from_books: usize,
    pub finished_only_by_a_retry: usize,
    pub changed_after_recovery_ended: usize,
}

/// What the client of an order that has begun was told.
pub struct Answers {
    pub number: u64,
    /// `None` unless it was final.
    pub first: Option<Answer>,
    /// `None` if the order's key was left unfinished.
    pub late: Option<Answer>,
}

pub struct Evidence {
    /// As they were when recovery had ended, before any retry.
    pub books: Books,
    pub books_after_retries: Books,
    pub unfinished: Vec<KeyReport>,
    pub answers: Vec<Answers>,
}

impl Account {
    fn is_shipped(&self) -> bool {
        !self.parcels.is_empty()
    }

    fn is_refunded(&self) -> bool {
        !self.refunds.is_empty()
    }

    fn agrees_with(&self, answer: &Answer) -> bool {
        match serde_json::from_slice(&answer.body) {
            _ if answer.status != 200 => false,
            Ok(Outcome::Shipped { parcel }) => !self.is_refunded() && self.parcels.values().any(|id| *id == parcel),
            Ok(Outcome::Refunded) => self.is_refunded() && !self.is_shipped(),
            Err(_) => false,
        }
    }
}

impl Evidence {
    pub fn audit(&self, ship_without_recover: bool) -> Findings {
        let mut findings = Findings::default();
        self.audit_books(&mut findings, ship_without_recover);
        self.audit_keys(&mut findings);
        self.audit_answers(&mut findings);
        findings
    }

    /// Fails if the run proves nothing.
    pub fn check_coverage(&self) -> anyhow::Result<()> {
        anyhow::ensure!(self.count(Account::is_shipped) > 0, "no order was shipped");
        anyhow::ensure!(self.count(Account::is_refunded) > 0, "no order was refunded");
        Ok(())
    }

    pub fn print_totals(&self) {
        let abandoned = self.answers.iter().filter(|answers| answers.first.is_none()).count();
        println!("{} orders begun, of which {abandoned} were abandoned by their client", self.books.len());
        println!(
            "{} shipped, {} refunded; the carrier refused {}, and failed at first for {}",
            self.count(Account::is_shipped),
            self.count(Account::is_refunded),
            self.count(|account| account.was_refused),
            self.count(|account| account.failures > 0),
        );
    }

    fn count(&self, matches: fn(&Account) -> bool) -> usize {
        self.books.values().filter(|account| matches(account)).count()
    }

    fn audit_books(&self, findings: &mut Findings, ship_without_recover: bool) {
        for account in self.books.values() {
            let may_refund = account.was_refused || (ship_without_recover && account.failures > 0);
            findings.shipped_and_refunded += usize::from(account.is_shipped() && account.is_refunded());
            findings.neither_shipped_nor_refunded += usize::from(!account.is_shipped() && !account.is_refunded());
            findings.wrong_charge_count += usize::from(account.charges.len() != 1);
            findings.labelled_twice += usize::from(account.labels.len() > 1);
            findings.shipped_twice += usize::from(account.parcels.len() > 1);
            findings.refunded_twice += usize::from(account.refunds.len() > 1);
            findings.refunded_without_cause += usize::from(account.is_refunded() && !may_refund);
        }
        let changed = self.books_after_retries.iter().filter(|(number, after)| self.books.get(number) != Some(after));
        findings.changed_after_recovery_ended = changed.count();
    }

    fn audit_keys(&self, findings: &mut Findings) {
        // Without `recover`, a `ship` that fails in a step is suspended until its caller retries.
        // An order that was refunded for that failure never does, so that key is no fault.
        let given_up: HashSet<_> = self
            .books
            .iter()
            .filter(|(_, account)| account.failures > 0 && account.is_refunded())
            .map(|(number, _)| record_of_ship_without_recover(*number))
            .collect();
        let mut suspended = 0;
        for key in &self.unfinished {
            match key.state {
                State::Parked(_) => findings.parked_keys += 1,
                _ if given_up.contains(&key.id) => suspended += 1,
                _ => findings.unfinished_keys += 1,
            }
        }
        if suspended > 0 {
            println!("{suspended} keys of `ship` stay suspended, since it failed and their order was refunded");
        }
    }

    fn audit_answers(&self, findings: &mut Findings) {
        for Answers { number, first, late } in &self.answers {
            let differs = |answer| !self.books.get(number).is_some_and(|account| account.agrees_with(answer));
            findings.answer_differs_from_books += usize::from(first.as_ref().is_some_and(differs));
            findings.late_retry_differs_from_books += usize::from(late.as_ref().is_some_and(differs));
            findings.finished_only_by_a_retry += usize::from(late.as_ref().is_some_and(|late| !late.replayed()));
        }
    }
}
