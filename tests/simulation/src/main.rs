//! The program behind `scripts/simulate`.

use std::process::ExitCode;
use std::time::Instant;

use once_simulation::{History, simulate};

const USAGE: &str = "usage: scripts/simulate [COUNT [FIRST_SEED]] | --seed SEED";

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1).peekable();
    let is_replay = arguments.next_if_eq("--seed").is_some();
    let numbers: Result<Vec<u64>, _> = arguments.map(|argument| argument.parse()).collect();
    match (is_replay, numbers.as_deref()) {
        (true, Ok(&[seed])) => print(&History::of(seed)),
        (false, Ok([])) => run(1_000_000, 0),
        (false, Ok(&[count])) => run(count, 0),
        (false, Ok(&[count, first_seed])) => run(count, first_seed),
        _ => {
            eprintln!("{USAGE}");
            ExitCode::from(2)
        }
    }
}

fn run(count: u64, first_seed: u64) -> ExitCode {
    let started = Instant::now();
    match simulate(first_seed..first_seed.saturating_add(count)) {
        Ok(tally) => println!("{tally}{count} histories passed in {:.1?}", started.elapsed()),
        Err(history) => {
            print(&history);
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn print(history: &History) -> ExitCode {
    println!("{history}");
    if history.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
