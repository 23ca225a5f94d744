//! What a client sends, and what it is told.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Order {
    pub number: u64,
    pub carrier: Carrier,
}

/// What the carrier does when it is asked to ship an order.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Carrier {
    Ships,
    Refuses,
    /// Fails this many calls without an effect, and then ships.
    IsBusy(usize),
    /// Ships at the first call, but answers this many calls with a failure.
    LosesAnswers(usize),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Shipped { parcel: u64 },
    Refunded,
}

impl Order {
    pub fn draw(number: u64, random: &mut Rng) -> Self {
        let carrier = match random.u8(..20) {
            0 | 1 => Carrier::Refuses,
            2 => Carrier::IsBusy(random.usize(1..=2)),
            3 => Carrier::LosesAnswers(random.usize(1..=2)),
            _ => Carrier::Ships,
        };
        Self { number, carrier }
    }

    /// Without `recover` on `ship`, a failure is refunded at once. That is right only if the failure had no effect.
    pub fn draw_without_lost_answers(number: u64, random: &mut Rng) -> Self {
        let order = Self::draw(number, random);
        match order.carrier {
            Carrier::LosesAnswers(calls) => Self { carrier: Carrier::IsBusy(calls), ..order },
            _ => order,
        }
    }
}
