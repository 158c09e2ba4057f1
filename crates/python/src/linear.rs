//! The passes of a QLoRA layer, over arrays that PyTorch owns.

use numpy::{PyArray1, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray1, PyReadwriteArray2};
use pyo3::prelude::*;
use tightfit_lora::{AdapterView, DropoutLinear, Error, GradientsMut, LoraLinear};
use tightfit_quant_core::ndarray::ArrayView2;
use tightfit_quant_core::{Output, PackedTensor, Random};

use crate::invalid;
use crate::packed::{borrow_packed, parse_precision};
use crate::threads::without_gil;

/// The attributes of an `Operands` in `torch/_autograd.py`: a layer's tensors, and the settings of one pass.
#[derive(FromPyObject)]
pub struct Operands<'py> {
    weight: PyReadonlyArray1<'py, u8>,
    a: PyReadonlyArray2<'py, f32>,
    b: PyReadonlyArray2<'py, f32>,
    magnitudes: Option<PyReadonlyArray1<'py, f32>>,
    scale: f32,
    dropout: f64,
    seed: u64,
    precision: String,
    threads: usize,
}

impl Operands<'_> {
    /// Pairs the adapter with `weight`, which the caller has borrowed from these operands.
    fn linear<'a>(&'a self, weight: &'a PackedTensor<'a>) -> PyResult<LoraLinear<'a>> {
        let mut adapter = AdapterView::new(self.a.as_array(), self.b.as_array(), self.scale).map_err(invalid)?;
        if let Some(magnitudes) = &self.magnitudes {
            adapter = adapter.with_magnitudes(magnitudes.as_slice()?).map_err(invalid)?;
        }
        let adapter = adapter.with_dropout(self.dropout).map_err(invalid)?;
        Ok(LoraLinear::new(weight, adapter).map_err(invalid)?.with_precision(parse_precision(&self.precision)?))
    }

    /// The dropout of a pass over `x`, if the pass has any.
    fn dropout_for(&self, x: ArrayView2<'_, f32>) -> Option<Dropout> {
        if self.dropout == 0.0 {
            return None;
        }
        let keys = (0..x.nrows() as u64).collect();
        Some(Dropout { random: Random::new(self.seed), keys, work: vec![0.0; x.len()] })
    }
}

/// What [`LoraLinear::with_dropout`] borrows.
struct Dropout {
    random: Random,
    /// A row's key is its number.
    keys: Vec<u64>,
    /// This is room for the masked input.
    work: Vec<f32>,
}

impl Dropout {
    fn apply_to<'a>(&'a mut self, linear: LoraLinear<'a>) -> Result<DropoutLinear<'a>, Error> {
        linear.with_dropout(self.random, &self.keys, &mut self.work)
    }
}

/// Writes the `[rows, outputs]` matrix `y` for an `x` of `[rows, inputs]`, and returns what the backward pass needs.
///
/// # Errors
/// It raises `ValueError` if the weight is damaged, or a shape or setting is wrong.
#[pyfunction]
pub fn forward<'py>(
    py: Python<'py>,
    layer: Operands<'py>,
    x: PyReadonlyArray2<'py, f32>,
    mut y: PyReadwriteArray2<'py, f32>,
) -> PyResult<Bound<'py, PyArray1<f32>>> {
    let weight = borrow_packed(&layer.weight)?;
    let linear = layer.linear(&weight)?;
    let x = x.as_array();
    let y = Output::Set(y.as_array_mut());
    let dropout = layer.dropout_for(x);
    let mut saved = vec![0.0; linear.saved_len(x.nrows())];
    without_gil(py, layer.threads, |scratch| match dropout {
        Some(mut dropout) => dropout.apply_to(linear)?.forward(x, y, &mut saved, scratch),
        None => linear.forward(x, y, &mut saved, scratch),
    })?;
    Ok(PyArray1::from_vec(py, saved))
}

/// The attributes of a `Gradients` in `torch/_autograd.py`. Each array is for the gradient of the tensor that it is named
/// after.
#[derive(FromPyObject)]
pub struct Gradients<'py> {
    x: Option<PyReadwriteArray2<'py, f32>>,
    a: PyReadwriteArray2<'py, f32>,
    b: PyReadwriteArray2<'py, f32>,
    magnitudes: Option<PyReadwriteArray1<'py, f32>>,
}

/// Writes the gradient of `x` if there is an array for it, and adds those of `A`, `B` and any magnitudes.
///
/// # Errors
/// It raises `ValueError` if [`forward`] would, or if `saved` is from another pass.
#[pyfunction]
pub fn backward<'py>(
    py: Python<'py>,
    layer: Operands<'py>,
    x: PyReadonlyArray2<'py, f32>,
    saved: PyReadonlyArray1<'py, f32>,
    dy: PyReadonlyArray2<'py, f32>,
    mut gradients: Gradients<'py>,
) -> PyResult<()> {
    let weight = borrow_packed(&layer.weight)?;
    let linear = layer.linear(&weight)?;
    let x = x.as_array();
    let dy = dy.as_array();
    let dropout = layer.dropout_for(x);
    // The pass uses up what was saved, and a retained graph may run it again, so it gets a copy.
    let mut saved = saved.as_slice()?.to_vec();

    let dx = gradients.x.as_mut().map(|dx| Output::Set(dx.as_array_mut()));
    let d_magnitudes = match &mut gradients.magnitudes {
        Some(array) => Some(array.as_slice_mut()?),
        None => None,
    };
    let d_adapter = GradientsMut::new(gradients.a.as_array_mut(), gradients.b.as_array_mut(), d_magnitudes);
    without_gil(py, layer.threads, |scratch| match dropout {
        Some(mut dropout) => dropout.apply_to(linear)?.backward(x, dy, dx, &mut saved, d_adapter, scratch),
        None => linear.backward(x, dy, dx, &mut saved, d_adapter, scratch),
    })
}

/// Writes the length of each row of `W + scale·B·A`.
///
/// # Errors
/// It raises `ValueError` if the weight is damaged, or a shape or setting is wrong.
#[pyfunction]
pub fn row_lengths<'py>(py: Python<'py>, layer: Operands<'py>, mut out: PyReadwriteArray1<'py, f32>) -> PyResult<()> {
    let weight = borrow_packed(&layer.weight)?;
    let linear = layer.linear(&weight)?;
    let lengths = out.as_slice_mut()?;
    without_gil(py, layer.threads, |scratch| linear.row_lengths(lengths, scratch))
}
