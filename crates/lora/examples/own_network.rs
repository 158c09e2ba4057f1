//! Trains a network of your own with only ndarray, `lora` and `optim4bit`: two frozen NF4 layers, with adapters and
//! trained biases, learn which arm of a spiral a point lies on.

use std::error::Error;
use std::f32::consts::TAU;

use tightfit_lora::ndarray::{Array2, Axis};
use tightfit_lora::quant::{Code, Output, PackedTensor, Random, Scheme, Scratch};
use tightfit_lora::{Adapter, LayerParameters, NamedTensor};
use tightfit_optim4bit::{Adam, Settings, Update};

const ARMS: usize = 3;
const FEATURES: usize = 256;
const HIDDEN: usize = 512;
const BATCH: usize = 120;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Layer {
    weight: PackedTensor<'static>,
    parameters: LayerParameters,
    /// What the last forward pass left for its backward pass.
    saved: Vec<f32>,
}

impl Layer {
    fn new(name: &str, inputs: usize, outputs: usize, random: Random) -> Result<Self> {
        let draw = |(row, column)| random.normal((row * inputs + column) as u64) / (inputs as f32).sqrt();
        let weight = PackedTensor::pack(&Array2::from_shape_fn((outputs, inputs), draw), Scheme::new(Code::Nf4))?;
        let adapter = Adapter::new(inputs, outputs, 16, 32.0, random.named("adapter"))?;
        let parameters = LayerParameters::new(name, adapter).with_trained_bias(vec![0.0; outputs])?;
        Ok(Self { weight, parameters, saved: Vec::new() })
    }

    fn forward(&mut self, x: &Array2<f32>, scratch: &mut Scratch) -> Result<Array2<f32>> {
        let layer = self.parameters.layer(&self.weight)?;
        let mut y = Array2::zeros((x.nrows(), self.weight.shape()[0]));
        self.saved.resize(layer.saved_len(x.nrows()), 0.0);
        layer.forward(x.view(), Output::Set(y.view_mut()), &mut self.saved, scratch)?;
        Ok(y)
    }

    fn backward(
        &mut self,
        x: &Array2<f32>,
        dy: &Array2<f32>,
        dx: Option<Output<'_>>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        self.parameters.clear_gradients();
        let (layer, gradients) = self.parameters.layer_and_gradients(&self.weight)?;
        layer.backward(x.view(), dy.view(), dx, &mut self.saved, gradients, scratch)?;
        Ok(())
    }
}

struct Network {
    first: Layer,
    second: Layer,
    scratch: Scratch,
}

impl Network {
    fn named_tensors(&mut self) -> impl Iterator<Item = NamedTensor<'_>> {
        self.first.parameters.named_tensors().chain(self.second.parameters.named_tensors())
    }

    /// Computes the gradients of the mean cross-entropy, and returns the probability given to each point's own arm.
    fn forward_and_backward(&mut self, x: &Array2<f32>) -> Result<Vec<f32>> {
        let hidden = self.first.forward(x, &mut self.scratch)?.mapv(|value| value.max(0.0)); // [batch, hidden]
        let odds = self.second.forward(&hidden, &mut self.scratch)?.exp(); // [batch, arms]
        let probabilities = &odds / &odds.sum_axis(Axis(1)).insert_axis(Axis(1));

        let mut d_logits = probabilities.clone();
        for point in 0..BATCH {
            d_logits[(point, arm_of(point))] -= 1.0;
        }
        d_logits /= BATCH as f32;
        let mut d_hidden = Array2::zeros(hidden.dim());
        self.second.backward(&hidden, &d_logits, Some(Output::Set(d_hidden.view_mut())), &mut self.scratch)?;
        d_hidden.zip_mut_with(&hidden, |gradient, &value| *gradient *= f32::from(value > 0.0));
        self.first.backward(x, &d_hidden, None, &mut self.scratch)?;

        Ok((0..BATCH).map(|point| probabilities[(point, arm_of(point))]).collect())
    }
}

fn arm_of(point: usize) -> usize {
    point % ARMS
}

/// Draws a `[batch, features]` matrix of points. A point's features are fixed random waves of its coordinates.
fn points(random: Random) -> Array2<f32> {
    Array2::from_shape_fn((BATCH, FEATURES), |(point, feature)| {
        let radius = 0.1 + random.uniform(point as u64);
        let angle = 5.0 * radius + TAU * arm_of(point) as f32 / ARMS as f32;
        let wave = Random::new(0).fork(feature as u64);
        let along = wave.normal(0) * angle.cos() + wave.normal(1) * angle.sin();
        let phase = wave.normal(2);
        (3.0 * (radius * along + phase)).sin()
    })
}

fn main() -> Result<()> {
    let mut network = Network {
        first: Layer::new("first", FEATURES, HIDDEN, Random::new(1))?,
        second: Layer::new("second", HIDDEN, ARMS, Random::new(2))?,
        scratch: Scratch::default(),
    };
    let mut adam = Adam::new(Settings::default().with_learning_rate(2e-3))?;
    for tensor in network.named_tensors() {
        adam.add(tensor.name, tensor.values.len())?;
    }

    let mut accuracy = 0.0;
    for step in 0..=100 {
        // Every batch is new, so its accuracy is that on unseen points.
        let probabilities = network.forward_and_backward(&points(Random::new(3).fork(step)))?;
        let tensors = network.named_tensors();
        let mut updates: Vec<_> =
            tensors.map(|tensor| Update::new(tensor.name, tensor.values, tensor.gradient)).collect();
        adam.step(&mut updates, Some(1.0))?;

        accuracy = probabilities.iter().filter(|&&probability| probability > 0.5).count() as f32 / BATCH as f32;
        if step % 20 == 0 {
            let loss = -probabilities.iter().map(|probability| probability.ln()).sum::<f32>() / BATCH as f32;
            println!("step {step:>3}  loss {loss:.4}  {:.0}% sure and right", 100.0 * accuracy);
        }
    }
    println!("The moments take {} bytes, {:.0}% less than in f32", adam.state_bytes(), 100.0 * adam.saving());
    if accuracy > 0.95 { Ok(()) } else { Err("it did not learn the spiral".into()) }
}
