//! What the benchmarks share: timing, statistics, test matrices, and the headings of their Markdown tables.

use std::hint::black_box;
use std::time::Instant;

use tightfit_quant_core::Random;
use tightfit_quant_core::ndarray::Array2;

/// Runs `work`, and returns its result and the seconds that it took.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let started = Instant::now();
    let result = black_box(work());
    (result, started.elapsed().as_secs_f64())
}

/// The median of `values`, of which there must be at least one.
pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2].midpoint(sorted[(sorted.len() - 1) / 2])
}

/// Writes a ratio such as `1.25×`. From 10 on it has no decimals.
pub fn ratio(value: f64) -> String {
    let decimals = if value < 10.0 { 2 } else { 0 };
    format!("{value:.decimals$}×")
}

/// Says how much higher our rates are than theirs, given one of each for every round.
///
/// It gives the median of the rounds' ratios, their range, and the ratio of each side's best round, which the rest of
/// the machine disturbed least.
pub fn compare_rates(ours: &[f64], theirs: &[f64]) -> String {
    let highest = |values: &[f64]| values.iter().copied().fold(0.0, f64::max);
    let ratios: Vec<f64> = ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect();
    let low = ratios.iter().copied().fold(f64::MAX, f64::min);
    let high = highest(&ratios);
    let best = highest(ours) / highest(theirs);
    format!("{} ({low:.2} to {high:.2}; best {best:.2})", ratio(median(&ratios)))
}

/// A matrix of [rows, columns] values from the standard normal distribution.
pub fn normal_matrix(rows: usize, columns: usize, seed: u64) -> Array2<f32> {
    let random = Random::new(seed);
    Array2::from_shape_fn((rows, columns), |(row, column)| random.normal((row * columns + column) as u64))
}

/// Prints the first two lines of a Markdown table.
pub fn print_headings(headings: &[&str]) {
    println!("| {} |", headings.join(" | "));
    println!("|{}", "---|".repeat(headings.len()));
}

#[test]
fn rates_are_compared_round_by_round() {
    assert_eq!(compare_rates(&[10.0, 30.0, 8.0, 12.0], &[5.0, 10.0, 8.0, 3.0]), "2.50× (1.00 to 4.00; best 3.00)");
}
