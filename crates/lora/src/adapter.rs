//! An adapter that owns its matrices, and their gradients.

use tightfit_quant_core::internal::zero_matrix;
use tightfit_quant_core::ndarray::{Array2, ArrayView2};
use tightfit_quant_core::{Error as TensorError, Format, Matrix, Random, Scratch};

use crate::shape::AdapterShape;
use crate::{AdapterView, Error, LoraLinear};

/// The trainable part of a layer: `A` is `[rank, inputs]` and `B` is `[outputs, rank]`. DoRA adds a magnitude for
/// each output.
#[derive(Clone, Debug)]
pub struct Adapter {
    matrices: Matrices,
    alpha: f64,
    is_rank_stabilized: bool,
    /// The dropout rate, which is `None` until it is set.
    pub(crate) dropout: Option<f64>,
    /// The reciprocals of DoRA's row lengths, which `cache_lengths` keeps until the matrices next change.
    pub(crate) inverse_lengths: Option<Vec<f32>>,
}

/// Adapters that compute the same are equal, whether or not they have cached lengths or were given a dropout of zero.
impl PartialEq for Adapter {
    fn eq(&self, other: &Self) -> bool {
        self.matrices == other.matrices
            && self.alpha == other.alpha
            && self.is_rank_stabilized == other.is_rank_stabilized
            && self.dropout() == other.dropout()
    }
}

/// The accumulated gradients of an [`Adapter`].
#[derive(Clone, Debug, PartialEq)]
pub struct Gradients(pub(crate) Matrices);

/// An adapter's tensors, or their gradients. Both matrices are in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Matrices {
    pub a: Array2<f32>,
    pub b: Array2<f32>,
    pub magnitudes: Option<Vec<f32>>,
}

impl Matrices {
    fn slices(&self) -> impl Iterator<Item = &[f32]> + Clone {
        let a = self.a.as_slice().expect("A is row-major");
        let b = self.b.as_slice().expect("B is row-major");
        [a].into_iter().chain(Some(b).filter(|b| !b.is_empty())).chain(self.magnitudes.as_deref())
    }

    fn slices_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let a = self.a.as_slice_mut().expect("A is row-major");
        let b = self.b.as_slice_mut().expect("B is row-major");
        [a].into_iter().chain(Some(b).filter(|b| !b.is_empty())).chain(self.magnitudes.as_deref_mut())
    }
}

fn into_row_major(matrix: Array2<f32>) -> Array2<f32> {
    if matrix.is_standard_layout() { matrix } else { matrix.as_standard_layout().into_owned() }
}

pub(crate) fn check_dropout(rate: f64) -> Result<(), Error> {
    if !(0.0..1.0).contains(&(rate as f32)) {
        return Err(Error::Setting { name: "the dropout", value: rate.to_string(), needed: "from 0 to below 1" });
    }
    Ok(())
}

pub(crate) fn check_rank_and_alpha(rank: usize, alpha: f64) -> Result<(), Error> {
    if rank == 0 {
        return Err(Error::Setting { name: "the rank", value: rank.to_string(), needed: "at least 1" });
    }
    if !(alpha as f32).is_finite() {
        return Err(Error::Setting { name: "alpha", value: alpha.to_string(), needed: "finite" });
    }
    Ok(())
}

impl Adapter {
    /// The bytes that an adapter takes; DoRA adds 4 for each output. Its [`Gradients`] take as many again.
    ///
    /// # Errors
    /// If the size overflows.
    pub fn footprint(inputs: usize, outputs: usize, rank: usize) -> Result<usize, Error> {
        Ok(Format::F32.footprint(&[rank, inputs])? + Format::F32.footprint(&[outputs, rank])?)
    }

    /// An adapter that changes nothing yet, started as PEFT starts one: `A` uniform in ±1/√inputs, and `B` zero.
    ///
    /// # Errors
    /// If the rank is zero, alpha is not finite, or there is not enough memory.
    pub fn new(inputs: usize, outputs: usize, rank: usize, alpha: f64, random: Random) -> Result<Self, Error> {
        check_rank_and_alpha(rank, alpha)?;
        let mut a = zero_matrix(rank, inputs)?;
        let b = zero_matrix(outputs, rank)?;
        let bound = (inputs as f32).sqrt().recip();
        for (position, value) in a.iter_mut().enumerate() {
            *value = (2.0 * random.uniform(position as u64) - 1.0) * bound;
        }
        Self::from_matrices(a, b, alpha)
    }

    /// An adapter with the given matrices: `a` is `[rank, inputs]` and `b` is `[outputs, rank]`.
    ///
    /// # Errors
    /// If their ranks are zero or differ, or alpha is not finite.
    pub fn from_matrices(a: Array2<f32>, b: Array2<f32>, alpha: f64) -> Result<Self, Error> {
        let rank = a.nrows();
        check_rank_and_alpha(rank, alpha)?;
        TensorError::check_shape("B", b.shape(), &[b.nrows(), rank])?;
        let matrices = Matrices { a: into_row_major(a), b: into_row_major(b), magnitudes: None };
        Ok(Self { matrices, alpha, is_rank_stabilized: false, dropout: None, inverse_lengths: None })
    }

    /// An adapter that has no `B`, and whose `A` is `rows` that take the place of a table's.
    #[doc(hidden)]
    pub fn of_rows(rows: Array2<f32>) -> Result<Self, Error> {
        let b = Array2::zeros((0, rows.nrows()));
        Self::from_matrices(rows, b, 1.0)
    }

    pub(crate) fn zeros(shape: &AdapterShape) -> Self {
        let AdapterShape { inputs, outputs, rank, alpha, is_rank_stabilized, dropout, is_dora } = *shape;
        let magnitudes = is_dora.then(|| vec![0.0; outputs]);
        let matrices = Matrices { a: Array2::zeros((rank, inputs)), b: Array2::zeros((outputs, rank)), magnitudes };
        Self { matrices, alpha, is_rank_stabilized, dropout: Some(dropout), inverse_lengths: None }
    }

    /// Turns rsLoRA on or off. With it, alpha is divided by the square root of the rank, not by the rank.
    pub fn with_rank_stabilized(self, is_rank_stabilized: bool) -> Self {
        Self { is_rank_stabilized, inverse_lengths: None, ..self }
    }

    /// Sets the share of its inputs that [`LoraLinear::with_dropout`] drops. A backward pass that would leave
    /// that out is then refused.
    ///
    /// # Errors
    /// Unless `rate` is from 0 to below 1.
    pub fn with_dropout(self, rate: f64) -> Result<Self, Error> {
        check_dropout(rate)?;
        Ok(Self { dropout: Some(rate), ..self })
    }

    /// For DoRA: works out the lengths of the rows over `base` now, and not in every forward pass, which for a few rows
    /// is most of the cost. Until its tensors are next changed, the adapter is then right for that base alone.
    ///
    /// # Errors
    /// If `base` has another shape than the adapter.
    pub fn cache_lengths<'a>(&mut self, base: impl Into<Matrix<'a>>, scratch: &mut Scratch) -> Result<(), Error> {
        let layer = LoraLinear::new(base.into(), &*self)?;
        self.inverse_lengths = layer.inverse_lengths(scratch);
        Ok(())
    }

    /// Makes it a DoRA adapter that computes the same over `base`: each magnitude is its row's length in the merge.
    ///
    /// # Errors
    /// If `base` has another shape than the adapter.
    pub fn into_dora<'a>(self, base: impl Into<Matrix<'a>>, scratch: &mut Scratch) -> Result<Self, Error> {
        let mut lengths = vec![0.0; self.b().nrows()];
        LoraLinear::new(base.into(), &self)?.row_lengths(&mut lengths, scratch)?;
        self.with_magnitudes(lengths)
    }

    /// Makes it a DoRA adapter with the given magnitudes.
    ///
    /// # Errors
    /// Unless there is one magnitude for each output.
    pub fn with_magnitudes(mut self, magnitudes: Vec<f32>) -> Result<Self, Error> {
        TensorError::check_shape("the magnitudes", &[magnitudes.len()], &[self.b().nrows()])?;
        self.matrices.magnitudes = Some(magnitudes);
        Ok(self)
    }

    /// The length that DoRA gives each row of the weight.
    pub fn magnitudes(&self) -> Option<&[f32]> {
        self.matrices.magnitudes.as_deref()
    }

    /// The matrix `A`, which is `[rank, inputs]`.
    pub fn a(&self) -> ArrayView2<'_, f32> {
        self.matrices.a.view()
    }

    /// The matrix `B`, which is `[outputs, rank]`.
    pub fn b(&self) -> ArrayView2<'_, f32> {
        self.matrices.b.view()
    }

    /// The inner dimension of `B·A`.
    pub fn rank(&self) -> usize {
        self.matrices.a.nrows()
    }

    /// LoRA's alpha, which sets the [`scale`](Self::scale).
    pub fn alpha(&self) -> f64 {
        self.alpha
    }

    /// Whether it is an rsLoRA adapter.
    pub fn is_rank_stabilized(&self) -> bool {
        self.is_rank_stabilized
    }

    /// The share of its inputs that is dropped in training.
    pub fn dropout(&self) -> f64 {
        self.dropout.unwrap_or(0.0)
    }

    /// The update is `B·A` times this: alpha over the rank or, for rsLoRA, over its square root.
    pub fn scale(&self) -> f32 {
        AdapterShape::from(self).scale()
    }

    /// Lends the matrices out to be changed, and so forgets any cached lengths.
    pub(crate) fn matrices_mut(&mut self) -> &mut Matrices {
        self.inverse_lengths = None;
        &mut self.matrices
    }

    /// The number of floats that a forward pass over `rows` rows saves for its backward pass.
    pub fn saved_len(&self, rows: usize) -> usize {
        AdapterView::from(self).saved_len(rows)
    }

    /// The trainable tensors: `A`, `B`, and any magnitudes.
    pub fn tensors(&self) -> impl Iterator<Item = &[f32]> + Clone {
        self.matrices.slices()
    }

    /// The same tensors, to change. [`LayerParameters`](crate::LayerParameters) gives them with names and gradients.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.matrices_mut().slices_mut()
    }

    /// Gradients of this adapter's shape, all zero.
    pub fn zero_gradients(&self) -> Gradients {
        let magnitudes = self.magnitudes().map(|magnitudes| vec![0.0; magnitudes.len()]);
        Gradients(Matrices { a: Array2::zeros(self.a().dim()), b: Array2::zeros(self.b().dim()), magnitudes })
    }
}

impl Gradients {
    /// The gradient of `A`.
    pub fn a(&self) -> ArrayView2<'_, f32> {
        self.0.a.view()
    }

    /// The gradient of `B`.
    pub fn b(&self) -> ArrayView2<'_, f32> {
        self.0.b.view()
    }

    /// The gradient of DoRA's magnitudes.
    pub fn magnitudes(&self) -> Option<&[f32]> {
        self.0.magnitudes.as_deref()
    }

    /// The gradients, in the order of [`Adapter::tensors`].
    pub fn tensors(&self) -> impl Iterator<Item = &[f32]> + Clone {
        self.0.slices()
    }

    /// The gradients in that order, to scale, reduce or clear.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.0.slices_mut()
    }
}
