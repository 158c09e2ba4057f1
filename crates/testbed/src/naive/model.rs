//! The naive device's parameters, their gradients, and AdamW.

use std::collections::HashMap;

use tightfit_lora::Adapter;
use tightfit_model::Architecture;
use tightfit_model::internal::{Slot, Slots, Weights};
use tightfit_transformer::internal::{AdapterPart, Adapters, HostParameters, Train, Update};
use tightfit_transformer::{Error, Gradients};

use super::{Matrix, Naive};

/// The name of one tensor. A vector is one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Weight(Slot),
    LoraA(Slot),
    LoraB(Slot),
    Magnitudes(Slot),
}

/// What a tensor has because it is trained.
struct Trained {
    key: Key,
    gradient: Matrix,
    first_moment: Matrix,
    second_moment: Matrix,
    weight_decay: f64,
}

pub struct Model {
    values: HashMap<Key, Matrix>,
    /// These are in the order of [`Gradients::tensors_mut`].
    trained: Vec<Trained>,
    steps: i32,
    /// The only layer whose weights may be used.
    pub fetched_layer: Option<usize>,
    /// The only expert whose weights may be used, with its layer.
    pub fetched_expert: Option<(usize, usize)>,
    /// The host's copy of the adapters. Their scales and dropout rates are read from here.
    pub host_adapters: Adapters,
    host_weights: Weights,
    host_gradients: Gradients,
    trains_weights: bool,
}

fn to_device(values: &[f32], shape: (usize, usize)) -> Matrix {
    Matrix::from_shape_vec(shape, values.iter().map(|&value| value.into()).collect()).unwrap()
}

fn to_host(matrix: &Matrix, out: &mut [f32]) {
    assert_eq!(matrix.len(), out.len());
    for (out, &value) in out.iter_mut().zip(matrix) {
        *out = value as f32;
    }
}

impl Model {
    pub fn new(
        architecture: &Architecture,
        weights: Weights,
        adapters: Adapters,
        trains_weights: bool,
        weight_decay: f64,
    ) -> Self {
        let mut specs = Slots::new(architecture);
        for spec in architecture.tensors() {
            specs.insert(spec.slot, spec);
        }
        let mut values = HashMap::new();
        let mut trained = Vec::new();
        let mut add = |key: Key, matrix: Matrix, weight_decay: Option<f64>| {
            if let Some(weight_decay) = weight_decay {
                let zeros = || Matrix::zeros(matrix.dim());
                trained.push(Trained {
                    key,
                    gradient: zeros(),
                    first_moment: zeros(),
                    second_moment: zeros(),
                    weight_decay,
                });
            }
            values.insert(key, matrix);
        };
        for spec in specs.values() {
            let Some(adapter) = adapters.get(spec.slot) else { continue };
            add(Key::LoraA(spec.slot), adapter.a().mapv(f64::from), Some(weight_decay));
            if !adapter.b().is_empty() {
                add(Key::LoraB(spec.slot), adapter.b().mapv(f64::from), Some(weight_decay));
            }
            if let Some(magnitudes) = adapter.magnitudes() {
                add(Key::Magnitudes(spec.slot), to_device(magnitudes, (1, magnitudes.len())), Some(weight_decay));
            }
        }
        for spec in specs.values() {
            let mut decoded = vec![0.0; spec.parameters()];
            weights.get(spec.slot).unwrap().decode_into(0, &mut decoded).unwrap();
            let weight_decay = if spec.shape.len() == 1 { 0.0 } else { weight_decay };
            let weight_decay = if trains_weights { Some(weight_decay) } else { None };
            add(Key::Weight(spec.slot), to_device(&decoded, spec.matrix_shape()), weight_decay);
        }
        Self {
            values,
            trained,
            steps: 0,
            fetched_layer: None,
            fetched_expert: None,
            host_gradients: Gradients::zeros(architecture, &adapters, trains_weights),
            host_adapters: adapters,
            host_weights: weights,
            trains_weights,
        }
    }

    pub fn weight(&self, slot: Slot) -> &Matrix {
        if let Slot::Layer(layer, _) = slot {
            assert_eq!(Some(layer), self.fetched_layer, "a layer is fetched before it is used");
            assert!(
                slot.expert().is_none_or(|(expert, _)| self.fetched_expert == Some((layer, expert))),
                "so is an expert"
            );
        }
        self.tensor(Key::Weight(slot))
    }

    pub fn tensor(&self, key: Key) -> &Matrix {
        &self.values[&key]
    }

    pub fn is_trained(&self, key: Key) -> bool {
        self.trained.iter().any(|trained| trained.key == key)
    }

    /// The gradient of a tensor, if it is trained.
    pub fn gradient_mut(&mut self, key: Key) -> Option<&mut Matrix> {
        let trained = self.trained.iter_mut().find(|trained| trained.key == key)?;
        Some(&mut trained.gradient)
    }

    /// Adds to the gradient of a tensor, if it is trained.
    pub fn add_gradient(&mut self, key: Key, addend: &Matrix) {
        if let Some(gradient) = self.gradient_mut(key) {
            assert_eq!(gradient.dim(), addend.dim());
            *gradient += addend;
        }
    }

    /// Calls `visit` on each trained tensor, with the host's copy of it.
    fn for_each_host_copy(&mut self, mut visit: impl FnMut(&mut Matrix, &mut [f32])) {
        let mut copies: Vec<_> = self.host_adapters.values_mut().flat_map(Adapter::tensors_mut).collect();
        if self.trains_weights {
            copies.extend(self.host_weights.values_mut().map(|weight| weight.floats_mut::<f32>().unwrap()));
        }
        for (trained, copy) in self.trained.iter().zip(copies) {
            visit(self.values.get_mut(&trained.key).unwrap(), copy);
        }
    }
}

impl Train for Naive {
    fn clear_gradients(&mut self) {
        for trained in &mut self.model.trained {
            trained.gradient.fill(0.0);
        }
    }

    fn gradient_norm(&mut self) -> Result<f64, Error> {
        let sum_of_squares: f64 = self.model.trained.iter().map(|trained| trained.gradient.pow2().sum()).sum();
        Ok(sum_of_squares.sqrt())
    }

    fn update(&mut self, update: Update) -> Result<(), Error> {
        const FIRST_BETA: f64 = 0.9;
        const SECOND_BETA: f64 = 0.999;
        const EPSILON: f64 = 1e-8;
        let model = &mut self.model;
        model.steps += 1;
        for trained in &mut model.trained {
            let gradient = &trained.gradient * f64::from(update.gradient_scale);
            trained.first_moment = &trained.first_moment * FIRST_BETA + &gradient * (1.0 - FIRST_BETA);
            trained.second_moment = &trained.second_moment * SECOND_BETA + gradient.pow2() * (1.0 - SECOND_BETA);
            let mean = &trained.first_moment / (1.0 - FIRST_BETA.powi(model.steps));
            let mean_square = &trained.second_moment / (1.0 - SECOND_BETA.powi(model.steps));
            let rate = match trained.key {
                Key::LoraB(_) => update.lora_b_learning_rate,
                _ => update.learning_rate,
            };
            let values = model.values.get_mut(&trained.key).unwrap();
            *values = &*values * (1.0 - rate * trained.weight_decay) - mean / (mean_square.sqrt() + EPSILON) * rate;
        }
        Ok(())
    }

    fn download_gradients(&mut self) -> Result<&mut Gradients, Error> {
        for (trained, copy) in self.model.trained.iter().zip(self.model.host_gradients.tensors_mut()) {
            to_host(&trained.gradient, copy);
        }
        Ok(&mut self.model.host_gradients)
    }

    fn upload_gradients(&mut self) -> Result<(), Error> {
        for (trained, copy) in self.model.trained.iter_mut().zip(self.model.host_gradients.tensors_mut()) {
            trained.gradient = to_device(copy, trained.gradient.dim());
        }
        Ok(())
    }

    fn download_parameters(&mut self) -> Result<HostParameters<'_>, Error> {
        let model = &mut self.model;
        model.for_each_host_copy(|values, copy| to_host(values, copy));
        let trained_weights = if model.trains_weights { Some(&mut model.host_weights) } else { None };
        Ok(HostParameters { adapters: &mut model.host_adapters, trained_weights })
    }

    fn upload_parameters(&mut self) -> Result<(), Error> {
        self.model.for_each_host_copy(|values, copy| *values = to_device(copy, values.dim()));
        Ok(())
    }

    fn download_adapters(&mut self, layer: Option<usize>, part: AdapterPart) -> Result<Vec<&mut [f32]>, Error> {
        let adapters = &self.model.host_adapters;
        let count = |layer| adapters.in_group(layer).flat_map(Adapter::tensors).count();
        let (before, own) = (adapters.groups().take_while(|&group| group != layer).map(count).sum(), count(layer));
        Ok(match part {
            AdapterPart::Values => {
                self.download_parameters()?.adapters.in_group_mut(layer).flat_map(Adapter::tensors_mut).collect()
            }
            AdapterPart::Gradients => self.download_gradients()?.tensors_mut().skip(before).take(own).collect(),
        })
    }

    fn upload_adapters(&mut self, _: Option<usize>, part: AdapterPart) {
        let uploaded = if part == AdapterPart::Values { self.upload_parameters() } else { self.upload_gradients() };
        uploaded.unwrap();
    }
}
