//! Calls that can only be mistakes.

use tightfit_optim4bit::{Adam, Group, Settings, clip_factor};
use tightfit_testkit::assert_error;

use crate::saved_and_loaded;

/// An optimizer with two groups, and one tensor of two values.
fn with_tensor(name: &str) -> Adam {
    let mut adam = Adam::new(Settings::default()).unwrap();
    adam.add_group(Settings::default()).unwrap();
    adam.add(name, 2).unwrap();
    adam
}

#[test]
fn a_handle_works_in_copies_of_its_optimizer_and_in_no_other() {
    let own = with_tensor("w");
    let handle = own.handle("w").unwrap();
    let step = |mut adam: Adam| adam.step_tensor(handle, &mut [0.0f32; 2], &[1.0f32; 2], 1.0);
    step(own.clone()).unwrap();
    step(saved_and_loaded(&own)).unwrap();
    assert_eq!(saved_and_loaded(&own).handle("w"), Some(handle));
    for other in [with_tensor("w"), with_tensor("v"), saved_and_loaded(&with_tensor("v"))] {
        assert_error(other.steps(handle), &["handle", "another optimizer"]);
        assert_error(step(other), &["handle", "another optimizer"]);
    }
}

#[test]
fn a_group_works_in_copies_of_its_optimizer_and_in_no_other() {
    let own = with_tensor("w");
    let group = own.groups().last().unwrap();
    own.clone().set_learning_rate(group, 0.5).unwrap();
    saved_and_loaded(&own).set_learning_rate(group, 0.5).unwrap();
    let mut other = with_tensor("w");
    assert_error(other.set_learning_rate(group, 0.5), &["group", "another optimizer"]);
    assert_error(other.add_to(group, "v", 1), &["group", "another optimizer"]);
    other.set_learning_rate(Group::FIRST, 0.5).unwrap();
}

#[test]
fn a_clipping_limit_must_be_above_zero() {
    let mut adam = with_tensor("w");
    let mut weights = [0.0f32; 2];
    for limit in [-1.0, 0.0, f64::NAN] {
        assert_error(adam.step_tensor("w", &mut weights, &[3.0f32, 4.0], clip_factor(5.0, limit)), &["limit"]);
    }
    assert_eq!(weights, [0.0; 2]);
    assert!(clip_factor(f64::NAN, 1.0).is_nan());
    assert_eq!(clip_factor(5.0, f64::INFINITY), 1.0);
}

#[test]
fn moments_that_no_machine_could_hold_are_an_error() {
    let mut adam = Adam::new(Settings::default()).unwrap();
    assert_error(adam.add("a", 1 << 57), &["`a`", "cannot be allocated"]);
    adam.add("a", 1).unwrap();
}
