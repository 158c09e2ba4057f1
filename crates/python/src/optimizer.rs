//! AdamW with an optimizer for each tensor, as PyTorch keeps state by parameter.

use numpy::{PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyFloatingPointError;
use pyo3::prelude::*;
use pyo3::types::PyType;
use rayon::prelude::*;
use tightfit_optim4bit::half::bf16;
use tightfit_optim4bit::{Adam, Error, Group, LARGEST_NORM, Precision, Settings, Update, squared_norm};

use crate::invalid;
use crate::threads::detached;

/// More than the header of one tensor's file takes, whatever its settings. The name is in it twice, and may be escaped.
fn header_room(name: &str) -> usize {
    (1280 + 4 * name.len()).next_multiple_of(2048)
}

/// One tensor's state. Its bytes are the optimizer's own file.
#[pyclass(module = "tightfit._native")]
pub struct Moments {
    adam: Adam,
    name: String,
    /// The values that it is for.
    #[pyo3(get)]
    size: usize,
}

#[pymethods]
impl Moments {
    #[new]
    fn from_bytes(bytes: &[u8]) -> PyResult<Self> {
        let adam = Adam::read_from(bytes).map_err(invalid)?;
        match Vec::from_iter(adam.parameters().map(|(name, size)| (name.to_owned(), size))).as_slice() {
            [(name, size)] => Ok(Self { name: name.clone(), size: *size, adam }),
            _ => Err(invalid("the optimizer's state is not that of one tensor")),
        }
    }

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

    /// The file, and then zeros up to a length that does not change as training goes on: `torch.distributed.checkpoint`
    /// reads into the tensors of a new optimizer, and the file's header spells out the rate and the step.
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

    #[getter]
    fn steps(&self) -> PyResult<u64> {
        self.adam.steps(&self.name).map_err(invalid)
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.adam.state_bytes()
    }
}

/// Weights and their gradient. NumPy has no bf16, so those come as their bits.
#[derive(FromPyObject)]
pub enum Arrays<'py> {
    Single(PyReadwriteArray1<'py, f32>, PyReadonlyArray1<'py, f32>),
    Half(PyReadwriteArray1<'py, u16>, PyReadonlyArray1<'py, u16>),
}

enum Slices<'a> {
    Single(&'a mut [f32], &'a [f32]),
    Half(&'a mut [bf16], &'a [bf16]),
}

impl Arrays<'_> {
    fn slices(&mut self) -> PyResult<Slices<'_>> {
        Ok(match self {
            Self::Single(weights, gradient) => Slices::Single(weights.as_slice_mut()?, gradient.as_slice()?),
            Self::Half(weights, gradient) => Slices::Half(
                bytemuck::cast_slice_mut(weights.as_slice_mut()?),
                bytemuck::cast_slice(gradient.as_slice()?),
            ),
        })
    }
}

impl Slices<'_> {
    fn squared_norm(&self) -> f64 {
        match self {
            Self::Single(_, gradient) => squared_norm(gradient),
            Self::Half(_, gradient) => squared_norm(gradient),
        }
    }

    fn step(self, Moments { adam, name, .. }: &mut Moments, norm: f64) -> Result<(), Error> {
        let update = match self {
            Self::Single(weights, gradient) => Update::new(name.as_str(), weights, gradient),
            Self::Half(weights, gradient) => Update::new(name.as_str(), weights, gradient),
        };
        tightfit_optim4bit::step_with_norm(adam, update, norm, 1.0)
    }
}

/// The learning rate, both betas, epsilon and the weight decay.
type Hyperparameters = [f64; 5];

/// Updates every tensor or, on an error, none.
#[pyfunction]
pub fn step<'py>(
    py: Python<'py>,
    mut updates: Vec<(PyRefMut<'py, Moments>, Arrays<'py>, Hyperparameters)>,
    threads: usize,
) -> PyResult<()> {
    let mut work = Vec::with_capacity(updates.len());
    for (moments, arrays, [rate, beta1, beta2, epsilon, decay]) in &mut updates {
        let settings = moments.adam.settings(Group::FIRST).map_err(invalid)?.with_betas(*beta1, *beta2);
        let settings = settings.with_learning_rate(*rate).with_epsilon(*epsilon).with_weight_decay(*decay);
        moments.adam.set_settings(Group::FIRST, settings).map_err(invalid)?;
        work.push((&mut **moments, arrays.slices()?));
    }
    let refused = detached(py, threads, |_| {
        let norms: Vec<f64> = work.par_iter().map(|(_, slices)| slices.squared_norm().sqrt()).collect();
        if let Some(place) = norms.iter().position(|norm| !(..=LARGEST_NORM).contains(norm)) {
            return Ok(Some(work[place].0.name.clone()));
        }
        let steps = work.into_par_iter().zip(norms);
        steps.try_for_each(|((moments, slices), norm)| slices.step(moments, norm)).map(|()| None)
    })?;
    refused.map_or(Ok(()), |name| {
        let problem = "holds NaN or infinity, or its square does. Nothing was changed";
        Err(PyFloatingPointError::new_err(format!("the gradient of {name} {problem}")))
    })
}
