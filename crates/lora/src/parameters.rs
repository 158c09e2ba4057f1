//! All that one layer trains, by name and with its gradients, in the form that an optimizer takes.

use tightfit_quant_core::{Error as TensorError, Matrix};

use crate::{Adapter, Error, Gradients, GradientsMut, LoraLinear};

/// The names that PEFT gives an adapter's tensors, in the order of [`Adapter::tensors`].
const ADAPTER_TENSORS: [&str; 3] = ["lora_A", "lora_B", "lora_magnitude_vector"];

/// One layer's adapter and, if it is trained, its bias, together with their names and gradients.
///
/// It is for a training loop that has no framework to keep those together. The frozen weight stays with the caller.
#[derive(Clone, Debug)]
pub struct LayerParameters {
    module: String,
    adapter: Adapter,
    adapter_gradients: Gradients,
    /// The full name of each of the adapter's tensors. They are kept so that a step allocates nothing.
    adapter_names: [String; 3],
    bias: Option<TrainedBias>,
}

#[derive(Clone, Debug)]
struct TrainedBias {
    name: String,
    values: Vec<f32>,
    gradient: Vec<f32>,
}

/// A trained tensor of a [`LayerParameters`], in row-major order.
#[derive(Debug)]
#[non_exhaustive]
pub struct NamedTensor<'a> {
    /// The layer's path, a dot, and one of `lora_A`, `lora_B`, `lora_magnitude_vector` and `bias`.
    pub name: &'a str,
    /// The values that an optimizer updates.
    pub values: &'a mut [f32],
    /// The sum of the gradients of all backward passes since it was last cleared.
    pub gradient: &'a mut [f32],
}

impl LayerParameters {
    /// Gives `adapter` gradients of zero, and names that start with `module`, the layer's path in the model.
    pub fn new(module: &str, adapter: Adapter) -> Self {
        Self {
            module: module.into(),
            adapter_gradients: adapter.zero_gradients(),
            adapter_names: ADAPTER_TENSORS.map(|tensor| format!("{module}.{tensor}")),
            adapter,
            bias: None,
        }
    }

    /// Adds a bias that is trained along with the adapter. For a frozen bias, use [`LoraLinear::with_bias`].
    ///
    /// [`save_peft`](crate::save_peft) writes adapters alone, so store the [`bias`](Self::bias) yourself.
    ///
    /// # Errors
    /// Unless `bias` has one value for each output.
    pub fn with_trained_bias(mut self, bias: Vec<f32>) -> Result<Self, Error> {
        let outputs = self.adapter.b().nrows();
        TensorError::check_shape("the bias", &[bias.len()], &[outputs])?;
        let name = format!("{}.bias", self.module);
        self.bias = Some(TrainedBias { name, values: bias, gradient: vec![0.0; outputs] });
        Ok(self)
    }

    /// The layer's path in the model.
    pub fn module(&self) -> &str {
        &self.module
    }

    /// The adapter, to save or to merge.
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// The trained bias, if there is one.
    pub fn bias(&self) -> Option<&[f32]> {
        self.bias.as_ref().map(|bias| bias.values.as_slice())
    }

    /// The layer that these parameters form with the frozen weight `base`, for a forward pass.
    ///
    /// # Errors
    /// If `base` has another shape than the adapter.
    pub fn layer<'a>(&'a self, base: impl Into<Matrix<'a>>) -> Result<LoraLinear<'a>, Error> {
        let layer = LoraLinear::new(base, &self.adapter)?;
        match self.bias() {
            Some(bias) => layer.with_bias(bias),
            None => Ok(layer),
        }
    }

    /// The same layer, and the gradients that its backward pass adds to.
    ///
    /// # Errors
    /// If `base` has another shape than the adapter.
    pub fn layer_and_gradients<'a>(
        &'a mut self,
        base: impl Into<Matrix<'a>>,
    ) -> Result<(LoraLinear<'a>, GradientsMut<'a>), Error> {
        let mut layer = LoraLinear::new(base, &self.adapter)?;
        let mut gradients = GradientsMut::from(&mut self.adapter_gradients);
        if let Some(bias) = &mut self.bias {
            layer = layer.with_bias(&bias.values)?;
            gradients = gradients.with_bias(&mut bias.gradient);
        }
        Ok((layer, gradients))
    }

    /// Every trained tensor with its name and gradient: `A`, `B`, any magnitudes, and any trained bias.
    pub fn named_tensors(&mut self) -> impl Iterator<Item = NamedTensor<'_>> {
        let with_gradients = self.adapter.tensors_mut().zip(self.adapter_gradients.tensors_mut());
        let of_adapter = with_gradients.zip(&self.adapter_names).map(|((values, gradient), name)| NamedTensor {
            name,
            values,
            gradient,
        });
        of_adapter.chain(self.bias.as_mut().map(TrainedBias::named_tensor))
    }

    /// Sets every gradient to zero. Backward passes add to the gradients, so call this after each step.
    pub fn clear_gradients(&mut self) {
        for tensor in self.named_tensors() {
            tensor.gradient.fill(0.0);
        }
    }
}

impl TrainedBias {
    fn named_tensor(&mut self) -> NamedTensor<'_> {
        NamedTensor { name: &self.name, values: &mut self.values, gradient: &mut self.gradient }
    }
}
