//! The share of the simulation that `cargo test` runs.

use once_simulation::{History, simulate};

#[test]
fn histories_keep_every_guarantee_and_reach_every_kind_of_event() {
    let tally = simulate(0..5000).unwrap_or_else(|history| panic!("\n{history}"));
    assert!(tally.missing().is_empty(), "some kinds of event never happened:\n{tally}");
}

#[test]
fn a_seed_gives_the_same_history_twice() {
    for seed in 0..100 {
        let (first, second) = (History::of(seed), History::of(seed));
        assert!(first == second, "\n{first}\n\ndiffers from\n\n{second}");
    }
}
