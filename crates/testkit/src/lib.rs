//! Comparisons and fixtures for tightfit's tests. It uses none of tightfit's code, so it can judge all of it.

use std::path::{Path, PathBuf};

use ndarray::{Array2, ArrayD, ArrayView2};
use safetensors::{Dtype, SafeTensors};

/// The largest absolute difference: infinite if any is NaN or the lengths differ.
pub fn max_difference<'a>(a: impl IntoIterator<Item = &'a f32>, b: impl IntoIterator<Item = &'a f32>) -> f32 {
    let (mut a, mut b, mut worst) = (a.into_iter(), b.into_iter(), 0.0f32);
    loop {
        match (a.next(), b.next()) {
            (None, None) => return worst,
            (Some(a), Some(b)) if !(a - b).is_nan() => worst = worst.max((a - b).abs()),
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
    let size = expected.clone().into_iter().fold(0.0f32, |size, value| size.max(value.abs()));
    assert!(size > 0.0, "{what}: the expected values are all zero");
    assert_close(what, actual, expected, tolerance * size);
}

/// `len` repeatable values between -1 and 1.
pub fn values(len: usize, seed: u64) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0xD134_2543_DE82_EF95) ^ 0x5DEE_CE66;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(next).collect()
}

/// A matrix of [`values`].
pub fn matrix(rows: usize, columns: usize, seed: u64) -> Array2<f32> {
    Array2::from_shape_vec((rows, columns), values(rows * columns, seed)).unwrap()
}

/// The product by its definition, summed in f64.
pub fn naive_product(a: ArrayView2<'_, f32>, b: ArrayView2<'_, f32>) -> Array2<f32> {
    assert_eq!(a.ncols(), b.nrows());
    let term = |row, column, k| f64::from(a[[row, k]]) * f64::from(b[[k, column]]);
    Array2::from_shape_fn((a.nrows(), b.ncols()), |(row, column)| {
        (0..a.ncols()).map(|k| term(row, column, k)).sum::<f64>() as f32
    })
}

/// A path under the repository's `fixtures/`.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name)
}

/// A JSON file.
pub fn read_json(path: impl AsRef<Path>) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Copies the files of a fixture folder into `to`, for a test to damage.
pub fn copy_fixture(name: &str, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
    }
}

/// Rewrites a JSON file.
pub fn edit_json(path: impl AsRef<Path>, edit: impl FnOnce(&mut serde_json::Value)) {
    let mut value = read_json(&path);
    edit(&mut value);
    std::fs::write(path, value.to_string()).unwrap();
}

/// Panics unless `result` is an error whose message has all of `words`.
#[track_caller]
pub fn assert_error<T, E: std::fmt::Display>(result: Result<T, E>, words: &[&str]) {
    let Err(error) = result else { panic!("expected an error that mentions {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

/// A safetensors file, read by Hugging Face's own crate.
pub struct Tensors(Vec<u8>);

impl Tensors {
    /// Reads the whole file.
    pub fn open(path: impl AsRef<Path>) -> Self {
        Self(std::fs::read(path).unwrap())
    }

    fn view(&self, name: &str) -> safetensors::tensor::TensorView<'_> {
        SafeTensors::deserialize(&self.0).unwrap().tensor(name).unwrap()
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> =
            SafeTensors::deserialize(&self.0).unwrap().iter().map(|(name, _)| name.into()).collect();
        names.sort();
        names
    }

    /// A tensor's bytes.
    pub fn bytes(&self, name: &str) -> &[u8] {
        self.view(name).data()
    }

    /// A tensor's type and shape, as in `F32 [2, 3]`.
    pub fn describe(&self, name: &str) -> String {
        let view = self.view(name);
        format!("{:?} {:?}", view.dtype(), view.shape())
    }

    /// An F32 or BF16 tensor.
    pub fn floats(&self, name: &str) -> ArrayD<f32> {
        let view = self.view(name);
        let values = match view.dtype() {
            Dtype::F32 => view.data().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect(),
            Dtype::BF16 => view.data().chunks(2).map(|bytes| f32::from_le_bytes([0, 0, bytes[0], bytes[1]])).collect(),
            other => panic!("{name} is {other:?}"),
        };
        ArrayD::from_shape_vec(view.shape(), values).unwrap()
    }

    /// Writes a copy to `path` with one tensor's bytes replaced by a vector of `dtype`, such as `"U8"`.
    pub fn save_replaced(&self, path: impl AsRef<Path>, name: &str, dtype: &str, bytes: &[u8]) {
        let dtype: Dtype = serde_json::from_value(dtype.into()).unwrap();
        let new = safetensors::tensor::TensorView::new(dtype, vec![8 * bytes.len() / dtype.bitsize()], bytes).unwrap();
        let names = self.names();
        let views = names.iter().map(|other| (other, if other == name { new.clone() } else { self.view(other) }));
        std::fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
    }

    /// Writes a copy to `path`. `edit` gives each tensor's new names: none to drop it, two to duplicate it.
    pub fn save_renamed(&self, path: impl AsRef<Path>, edit: impl Fn(&str) -> Vec<String>) {
        let names = self.names();
        let views = names.iter().flat_map(|name| edit(name).into_iter().map(|new| (new, self.view(name))));
        std::fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
    }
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
