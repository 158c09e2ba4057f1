//! AdamW for PyTorch. Each tensor has an optimizer of its own, because PyTorch keeps state by parameter.

use numpy::{PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyFloatingPointError;
use pyo3::prelude::*;
use pyo3::types::PyType;
use rayon::prelude::*;
use tightfit_optim4bit::half::bf16;
use tightfit_optim4bit::internal::{LARGEST_NORM, step_with_norm};
use tightfit_optim4bit::{Adam, Error, Group, Precision, Settings, Update, squared_norm};

use crate::invalid;
use crate::threads::without_gil;

/// An upper bound on the bytes in the header of one tensor's file, whatever its settings. The name is in the header twice,
/// and may be escaped.
fn header_room(name: &str) -> usize {
    (1280 + 4 * name.len()).next_multiple_of(2048)
}

/// One tensor's optimizer state. As bytes, it is a state file of `tightfit-optim4bit`.
#[pyclass(module = "tightfit._native")]
pub struct Moments {
    adam: Adam,
    name: String,
    /// The number of values in the tensor.
    #[pyo3(get)]
    size: usize,
}

#[pymethods]
impl Moments {
    #[new]
    fn from_bytes(bytes: &[u8]) -> PyResult<Self> {
        let adam = Adam::read_from(bytes).map_err(invalid)?;
        let [(name, size)] = Vec::from_iter(adam.parameters())[..] else {
            return Err(invalid("the optimizer's state is not that of one tensor"));
        };
        let name = name.to_owned();
        Ok(Self { adam, name, size })
    }

    /// The state of a tensor that has taken no step.
    #[staticmethod]
    fn zeros(name: String, size: usize, bits: usize, seed: u64) -> PyResult<Self> {
        let precision = match bits {
            4 => Precision::BITS_4,
            8 => Precision::BITS_8,
            32 => Precision::BITS_32,
            _ => return Err(invalid(format!("bits is {bits}, but must be 4, 8 or 32"))),
        };
        let mut adam = Adam::new(Settings::default().with_precision(precision).with_seed(seed)).map_err(invalid)?;
        adam.add(&name, size).map_err(invalid)?;
        Ok(Self { adam, name, size })
    }

    /// The state file, padded with zeros to a length that does not change as training goes on. The file's own length
    /// does, as its header spells out the learning rate and the step. But `torch.distributed.checkpoint` reads a saved
    /// state into the tensors of a new optimizer, so their lengths must agree.
    fn to_bytes(&self) -> PyResult<Vec<u8>> {
        let padded_len = self.nbytes() + header_room(&self.name);
        let mut bytes = Vec::with_capacity(padded_len);
        self.adam.write_to(&mut bytes)?;
        bytes.resize(padded_len.max(bytes.len()), 0);
        Ok(bytes)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyType>, (Vec<u8>,))> {
        Ok((py.get_type::<Self>(), (self.to_bytes()?,)))
    }

    /// The number of steps that the tensor has taken.
    #[getter]
    fn steps(&self) -> PyResult<u64> {
        self.adam.steps(&self.name).map_err(invalid)
    }

    /// The bytes that the moments take.
    #[getter]
    fn nbytes(&self) -> usize {
        self.adam.state_bytes()
    }
}

/// A tensor's weights and their gradient. NumPy has no bf16, so such values come as their bits.
#[derive(FromPyObject)]
enum Arrays<'py> {
    F32(PyReadwriteArray1<'py, f32>, PyReadonlyArray1<'py, f32>),
    Bf16(PyReadwriteArray1<'py, u16>, PyReadonlyArray1<'py, u16>),
}

/// The memory of [`Arrays`], which can be used without the GIL.
enum Slices<'a> {
    F32(&'a mut [f32], &'a [f32]),
    Bf16(&'a mut [bf16], &'a [bf16]),
}

/// The attributes of a `TensorUpdate` in `torch/_optimizer.py`.
#[derive(FromPyObject)]
pub struct TensorUpdate<'py> {
    moments: PyRefMut<'py, Moments>,
    weights_and_gradient: Arrays<'py>,
    learning_rate: f64,
    beta1: f64,
    beta2: f64,
    epsilon: f64,
    weight_decay: f64,
}

impl TensorUpdate<'_> {
    /// Gives the tensor's optimizer this step's settings, and borrows all that the step needs.
    fn prepare(&mut self) -> PyResult<TensorStep<'_>> {
        let adam = &mut self.moments.adam;
        let settings = adam
            .settings(Group::FIRST)
            .map_err(invalid)?
            .with_learning_rate(self.learning_rate)
            .with_betas(self.beta1, self.beta2)
            .with_epsilon(self.epsilon)
            .with_weight_decay(self.weight_decay);
        adam.set_settings(Group::FIRST, settings).map_err(invalid)?;
        let slices = match &mut self.weights_and_gradient {
            Arrays::F32(weights, gradient) => Slices::F32(weights.as_slice_mut()?, gradient.as_slice()?),
            Arrays::Bf16(weights, gradient) => Slices::Bf16(
                bytemuck::cast_slice_mut(weights.as_slice_mut()?),
                bytemuck::cast_slice(gradient.as_slice()?),
            ),
        };
        Ok(TensorStep { moments: &mut self.moments, slices })
    }
}

/// One tensor's step, which can be taken without the GIL.
struct TensorStep<'a> {
    moments: &'a mut Moments,
    slices: Slices<'a>,
}

impl TensorStep<'_> {
    fn gradient_norm(&self) -> f64 {
        match &self.slices {
            Slices::F32(_, gradient) => squared_norm(gradient).sqrt(),
            Slices::Bf16(_, gradient) => squared_norm(gradient).sqrt(),
        }
    }

    fn apply(self, gradient_norm: f64) -> Result<(), Error> {
        let Moments { adam, name, .. } = self.moments;
        let update = match self.slices {
            Slices::F32(weights, gradient) => Update::new(name.as_str(), weights, gradient),
            Slices::Bf16(weights, gradient) => Update::new(name.as_str(), weights, gradient),
        };
        step_with_norm(adam, update, gradient_norm, 1.0)
    }
}

enum Outcome {
    Updated,
    /// Nothing was changed, as this tensor's gradient is not finite or is too large.
    Refused {
        name: String,
    },
}

/// Checks every gradient, and only then takes the steps.
fn check_and_apply(steps: Vec<TensorStep<'_>>) -> Result<Outcome, Error> {
    let norms: Vec<f64> = steps.par_iter().map(TensorStep::gradient_norm).collect();
    for (step, &norm) in steps.iter().zip(&norms) {
        if norm.is_nan() || norm > LARGEST_NORM {
            return Ok(Outcome::Refused { name: step.moments.name.clone() });
        }
    }
    steps.into_par_iter().zip(norms).try_for_each(|(step, norm)| step.apply(norm))?;
    Ok(Outcome::Updated)
}

/// Updates every tensor or, on an error, none.
///
/// # Errors
/// It raises `FloatingPointError` if a gradient or its square is not finite, and `ValueError` if a setting is out of range.
#[pyfunction]
pub fn step<'py>(py: Python<'py>, mut updates: Vec<TensorUpdate<'py>>, threads: usize) -> PyResult<()> {
    let steps = updates.iter_mut().map(TensorUpdate::prepare).collect::<PyResult<_>>()?;
    match without_gil(py, threads, |_| check_and_apply(steps))? {
        Outcome::Updated => Ok(()),
        Outcome::Refused { name } => Err(PyFloatingPointError::new_err(format!(
            "the gradient of {name} holds NaN or infinity, or its square does. Nothing was changed"
        ))),
    }
}
