//! Assertions that cannot pass by accident, as a comparison with NaN would.

/// The largest absolute difference between two sequences. It is infinite if any is NaN, or if their lengths differ.
pub fn max_difference<'a>(a: impl IntoIterator<Item = &'a f32>, b: impl IntoIterator<Item = &'a f32>) -> f32 {
    let mut a = a.into_iter();
    let mut b = b.into_iter();
    let mut largest = 0.0f32;
    loop {
        match (a.next(), b.next()) {
            (None, None) => return largest,
            (Some(a), Some(b)) if !(a - b).is_nan() => largest = largest.max((a - b).abs()),
            _ => return f32::INFINITY,
        }
    }
}

/// Panics unless every value is within `tolerance` of the expected one.
#[track_caller]
pub fn assert_close<'a>(
    what: &str,
    actual: impl IntoIterator<Item = &'a f32>,
    expected: impl IntoIterator<Item = &'a f32>,
    tolerance: f32,
) {
    let difference = max_difference(actual, expected);
    assert!(difference.is_finite() && difference <= tolerance, "{what}: off by {difference}, allowed {tolerance}");
}

/// Like [`assert_close`], with `tolerance` relative to the largest expected value, which must not be zero.
#[track_caller]
pub fn assert_relative<'a>(
    what: &str,
    actual: impl IntoIterator<Item = &'a f32>,
    expected: impl IntoIterator<Item = &'a f32> + Clone,
    tolerance: f32,
) {
    let largest = expected.clone().into_iter().map(|value| value.abs()).fold(0.0, f32::max);
    assert!(largest > 0.0, "{what}: the expected values are all zero");
    assert_close(what, actual, expected, tolerance * largest);
}

/// Panics unless `result` is an error whose message has all of `words`.
#[track_caller]
pub fn assert_error<T, E: std::fmt::Display>(result: Result<T, E>, words: &[&str]) {
    let Err(error) = result else { panic!("expected an error that mentions {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comparisons_fail_on_nan_infinity_and_length() {
        for bad in [&[f32::NAN, 1.0][..], &[0.0, f32::NAN], &[0.0, f32::INFINITY], &[0.0]] {
            assert!(std::panic::catch_unwind(|| assert_close("", bad, &[0.0, 1.0], f32::INFINITY)).is_err());
            assert!(std::panic::catch_unwind(|| assert_relative("", &[0.0, 1.0], bad, 1e9)).is_err());
        }
        assert_close("", &[1.0], &[1.5], 0.5);
    }
}
