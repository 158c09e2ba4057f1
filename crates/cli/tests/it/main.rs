//! The command as a user runs it, on the tiny fixture models and with no network.

mod bases;
#[cfg(target_os = "linux")]
mod budget;
mod chat;
#[cfg(unix)]
mod completions;
mod data;
#[cfg(target_os = "linux")]
mod disk;
mod export;
mod families;
mod first_release;
#[cfg(unix)]
mod forecast;
mod gguf;
#[cfg(feature = "gpu")]
mod gpu;
mod held_out;
mod hub;
mod judging;
#[cfg(target_os = "linux")]
mod ladder;
mod messages;
mod outputs;
mod plan;
mod precision;
mod preference;
mod prompts;
mod quantize;
#[cfg(target_os = "linux")]
mod reading_budget;
mod refusals;
mod released_manual;
mod runs;
mod sandbox;
mod tokens;
mod train;
mod using;

use serde_json::Value;

use sandbox::Sandbox;

#[track_caller]
fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

#[track_caller]
fn assert_near(what: &str, ours: &Value, expected: &Value, tolerance: f64) {
    assert!((number(ours) - number(expected)).abs() <= tolerance, "{what}: {ours} against {expected}");
}

#[track_caller]
fn array(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is not an array"))
}

#[track_caller]
fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in: {text}");
}

#[track_caller]
fn assert_lacks(text: &str, unwanted: &str) {
    assert!(!text.contains(unwanted), "did not expect {unwanted:?} in: {text}");
}
