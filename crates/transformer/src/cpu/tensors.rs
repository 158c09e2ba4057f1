//! Finds the weights, adapters and gradients that an operation names by their slots.

use tightfit_lora::AdapterView;
use tightfit_model::internal::{NormSpec, Slot, Tensor, WeightSource};
use tightfit_quant_core::ndarray::Array2;

use super::CpuBuffer;
use super::linear::LinearLayer;
use super::norm::Norm;
use crate::{Error, Gradients, Linear};

/// A norm, a projection or a bias. If it is in a layer, that layer has been fetched, so nothing is read.
pub(super) fn tensor(weights: &mut impl WeightSource, slot: Slot) -> Result<&Tensor, Error> {
    weights.tensor(slot)?.ok_or(Error::Missing { what: "weight", slot })
}

/// A weight and its bias, which lie in the same layer or both outside the layers.
fn weight_and_bias(
    weights: &mut impl WeightSource,
    weight: Slot,
    bias: Option<Slot>,
) -> Result<(&Tensor, Option<&[f32]>), Error> {
    let Some(bias) = bias else { return Ok((tensor(weights, weight)?, None)) };
    let [weight_tensor, bias_tensor] = match (weight, bias) {
        (Slot::Layer(layer, weight), Slot::Layer(_, bias)) => {
            let layer = weights.layer(layer, None)?;
            [layer.get(weight), layer.get(bias)]
        }
        _ => [weights.resident().get(weight), weights.resident().get(bias)],
    };
    let weight_tensor = weight_tensor.ok_or(Error::Missing { what: "weight", slot: weight })?;
    let bias_values = bias_tensor.and_then(Tensor::floats).ok_or(Error::Missing { what: "bias", slot: bias })?;
    Ok((weight_tensor, Some(bias_values)))
}

/// Some vectors of one layer, such as a convolution's taps.
pub(super) fn find_vectors<const N: usize>(
    weights: &mut impl WeightSource,
    slots: [Slot; N],
) -> Result<[&[f32]; N], Error> {
    let Slot::Layer(index, _) = slots[0] else { unreachable!("they are a mixer's") };
    let layer = weights.layer(index, None)?;
    let mut vectors = [&[][..]; N];
    for (vector, slot) in vectors.iter_mut().zip(slots) {
        let Slot::Layer(_, place) = slot else { unreachable!("they are a mixer's") };
        *vector = layer.get(place).and_then(Tensor::floats).ok_or(Error::Missing { what: "weight", slot })?;
    }
    Ok(vectors)
}

pub(super) fn find_norm<'a>(weights: &'a mut impl WeightSource, spec: &NormSpec) -> Result<Norm<'a>, Error> {
    let weightless = Norm::without_weight(spec);
    let Some(slot) = spec.weight else { return Ok(weightless) };
    let (weight, bias) = weight_and_bias(weights, slot, spec.bias)?;
    match weight.floats() {
        Some(weight) if weight.len() == spec.width => Ok(Norm { weight, bias, ..weightless }),
        _ => Err(Error::Missing { what: "norm weight", slot }),
    }
}

pub(super) fn find_linear<'a>(
    weights: &'a mut impl WeightSource,
    adapter: Option<AdapterView<'a>>,
    linear: Linear<'a, CpuBuffer>,
) -> Result<LinearLayer<'a>, Error> {
    let (weight, bias) = weight_and_bias(weights, linear.spec.weight(), linear.spec.bias())?;
    let adapter = adapter.filter(|_| !linear.bypasses_adapter);
    Ok(LinearLayer { weight: weight.matrix(), bias, adapter, dropout: linear.dropout })
}

/// The gradient of the weight in `slot`, if it is trained.
pub(super) fn weight_gradient(gradients: &mut Option<Gradients>, slot: Option<Slot>) -> Option<&mut Array2<f32>> {
    gradients.as_mut()?.weights.get_mut(slot?)
}
