//! Running several commands in turn, so that a change in the machine's speed reaches them all alike.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::measure::median;
use crate::peers;

/// The JSON that one command printed in each round.
#[derive(Clone, Default)]
pub struct Results(Vec<Value>);

impl Results {
    pub fn push(&mut self, result: Value) {
        self.0.push(result);
    }

    /// The number at a JSON pointer, in each round.
    pub fn numbers(&self, pointer: &str) -> Result<Vec<f64>> {
        let mut numbers = Vec::new();
        for result in &self.0 {
            let number = result.pointer(pointer).and_then(Value::as_f64);
            numbers.push(number.with_context(|| format!("no {pointer} in {result}"))?);
        }
        Ok(numbers)
    }

    /// The speed in each round.
    pub fn tokens_per_second(&self) -> Result<Vec<f64>> {
        self.numbers("/tokens_per_second")
    }

    /// The median of the process's peaks.
    pub fn peak_megabytes(&self) -> Result<f64> {
        Ok(median(&self.numbers("/peak_rss_bytes")?) / 1e6)
    }
}

/// Runs each command once in every round, and returns the results of each command.
pub fn run_in_rounds(rounds: u8, commands: &mut [Command]) -> Result<Vec<Results>> {
    let mut results = vec![Results::default(); commands.len()];
    for round in 1..=rounds {
        eprintln!("Round {round} of {rounds}");
        for (command, results) in commands.iter_mut().zip(&mut results) {
            results.push(peers::json(command)?);
        }
    }
    Ok(results)
}
