//! The passes of a QLoRA layer, over arrays that PyTorch owns.

use numpy::{PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray1, PyReadwriteArray2};
use pyo3::prelude::*;
use tightfit_lora::{AdapterView, GradientsMut, LoraLinear};
use tightfit_quant_core::{Output, PackedTensor, Random};

use crate::invalid;
use crate::packed::borrow;
use crate::threads::detached;

#[derive(FromPyObject)]
pub struct Layer<'py> {
    weight: PyReadonlyArray1<'py, u8>,
    a: PyReadonlyArray2<'py, f32>,
    b: PyReadonlyArray2<'py, f32>,
    magnitudes: Option<PyReadonlyArray1<'py, f32>>,
    scale: f32,
    dropout: f64,
    seed: u64,
    threads: usize,
}

impl Layer<'_> {
    fn over<'a>(&'a self, weight: &'a PackedTensor<'a>) -> PyResult<LoraLinear<'a>> {
        let mut adapter = AdapterView::new(self.a.as_array(), self.b.as_array(), self.scale).map_err(invalid)?;
        if let Some(magnitudes) = &self.magnitudes {
            adapter = adapter.with_magnitudes(magnitudes.as_slice()?).map_err(invalid)?;
        }
        LoraLinear::new(weight, adapter.with_dropout(self.dropout).map_err(invalid)?).map_err(invalid)
    }

    /// With dropout: its stream, each row's key, and room for the masked input.
    fn masks(&self, (rows, inputs): (usize, usize)) -> Option<(Random, Vec<u64>, Vec<f32>)> {
        (self.dropout > 0.0).then(|| (Random::new(self.seed), (0..rows as u64).collect(), vec![0.0; rows * inputs]))
    }
}

/// Writes `y`, and returns what the backward pass needs.
#[pyfunction]
pub fn forward<'py>(
    py: Python<'py>,
    layer: Layer<'py>,
    x: PyReadonlyArray2<'py, f32>,
    mut y: PyReadwriteArray2<'py, f32>,
) -> PyResult<Bound<'py, numpy::PyArray1<f32>>> {
    let (weight, x, y) = (borrow(&layer.weight)?, x.as_array(), Output::Set(y.as_array_mut()));
    let (linear, masks) = (layer.over(&weight)?, layer.masks(x.dim()));
    let mut saved = vec![0.0; linear.saved_len(x.nrows())];
    detached(py, layer.threads, |scratch| match masks {
        Some((random, keys, mut work)) => {
            linear.with_dropout(random, &keys, &mut work)?.forward(x, y, &mut saved, scratch)
        }
        None => linear.forward(x, y, &mut saved, scratch),
    })?;
    Ok(numpy::PyArray1::from_vec(py, saved))
}

#[derive(FromPyObject)]
pub struct Gradients<'py>(
    Option<PyReadwriteArray2<'py, f32>>,
    PyReadwriteArray2<'py, f32>,
    PyReadwriteArray2<'py, f32>,
    Option<PyReadwriteArray1<'py, f32>>,
);

/// Writes the gradient of `x` if there is room for it, and adds those of `A`, `B` and any magnitudes.
#[pyfunction]
pub fn backward<'py>(
    py: Python<'py>,
    layer: Layer<'py>,
    x: PyReadonlyArray2<'py, f32>,
    saved: PyReadonlyArray1<'py, f32>,
    dy: PyReadonlyArray2<'py, f32>,
    mut gradients: Gradients<'py>,
) -> PyResult<()> {
    let Gradients(dx, da, db, d_magnitudes) = &mut gradients;
    let (weight, x, dy) = (borrow(&layer.weight)?, x.as_array(), dy.as_array());
    // The pass uses up what was saved, and a retained graph may run it again.
    let (linear, masks, mut saved) = (layer.over(&weight)?, layer.masks(x.dim()), saved.as_slice()?.to_vec());
    let d_magnitudes = d_magnitudes.as_mut().map(|values| values.as_slice_mut()).transpose()?;
    let gradients = GradientsMut::new(da.as_array_mut(), db.as_array_mut(), d_magnitudes);
    let dx = dx.as_mut().map(|dx| Output::Set(dx.as_array_mut()));
    detached(py, layer.threads, |scratch| match masks {
        Some((random, keys, mut work)) => {
            linear.with_dropout(random, &keys, &mut work)?.backward(x, dy, dx, &mut saved, gradients, scratch)
        }
        None => linear.backward(x, dy, dx, &mut saved, gradients, scratch),
    })
}

/// Writes the length of each row of `W + scale·B·A`.
#[pyfunction]
pub fn row_lengths<'py>(py: Python<'py>, layer: Layer<'py>, mut out: PyReadwriteArray1<'py, f32>) -> PyResult<()> {
    let weight = borrow(&layer.weight)?;
    let (linear, out) = (layer.over(&weight)?, out.as_slice_mut()?);
    detached(py, layer.threads, |scratch| linear.row_lengths(out, scratch))
}
