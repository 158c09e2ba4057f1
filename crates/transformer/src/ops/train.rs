//! What a device must do between backward passes.

use std::io::{self, Read, Write};

use tightfit_model::internal::Weights;

use crate::{Adapters, Error, Gradients, Ops};

/// The numbers that change from one step of the optimizer to the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Update {
    /// The learning rate of everything but the adapters' `B` matrices.
    pub learning_rate: f64,
    /// The learning rate of the adapters' `B` matrices, which LoRA+ makes higher.
    pub lora_b_learning_rate: f64,
    /// What every gradient is multiplied by, to clip their norm.
    pub gradient_scale: f32,
}

/// What training changes, in the host's memory.
#[derive(Debug)]
pub struct HostParameters<'a> {
    /// The adapters.
    pub adapters: &'a mut Adapters,
    /// All of the weights, if they are trained themselves.
    pub trained_weights: Option<&'a mut Weights>,
}

/// One of the two things that there are for each of the adapters' tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdapterPart {
    /// The tensor itself.
    Values,
    /// Its gradient.
    Gradients,
}

/// A device that can clip its gradients and update its model with AdamW.
///
/// Gradients and parameters reach the host by explicit copies. The CPU lends its own memory, unless its adapters
/// are streamed. A plan then has room for one layer's at a time, and not for a copy of them all.
pub trait Train: Ops {
    /// Sets every gradient to zero.
    fn clear_gradients(&mut self);

    /// The norm of all gradients together.
    ///
    /// # Errors
    /// If the device failed, or has no gradients.
    fn gradient_norm(&mut self) -> Result<f64, Error>;

    /// Takes one step of the optimizer.
    ///
    /// # Errors
    /// If a gradient is not finite, or a trained weight is in a format that cannot be updated.
    fn update(&mut self, update: Update) -> Result<(), Error>;

    /// Copies the gradients to the host. Changes to the copy count once it has been uploaded.
    ///
    /// # Errors
    /// If the device failed, or has no gradients.
    fn download_gradients(&mut self) -> Result<&mut Gradients, Error>;

    /// Copies the downloaded gradients back to the device.
    ///
    /// # Errors
    /// If streamed adapters cannot be written.
    fn upload_gradients(&mut self) -> Result<(), Error>;

    /// Copies the trained parameters to the host. Changes to the copy count once it has been uploaded.
    ///
    /// # Errors
    /// If the device failed.
    fn download_parameters(&mut self) -> Result<HostParameters<'_>, Error>;

    /// Copies the downloaded parameters back to the device.
    ///
    /// # Errors
    /// If streamed adapters cannot be written.
    fn upload_parameters(&mut self) -> Result<(), Error>;

    /// Copies the tensors of one layer's adapters to the host, or their gradients. `None` stands for those outside the layers. Changes to the copy count once it has
    /// been uploaded, which must be before the device does anything else.
    ///
    /// # Errors
    /// If the device failed, or has no gradients.
    fn download_adapters(&mut self, layer: Option<usize>, part: AdapterPart) -> Result<Vec<&mut [f32]>, Error>;

    /// Copies what [`download_adapters`](Self::download_adapters) gave back to the device.
    fn upload_adapters(&mut self, layer: Option<usize>, part: AdapterPart);
}

/// A device whose optimizer can be saved and resumed, in the file format of [`tightfit_optim4bit::Adam`].
pub trait StoreMoments {
    /// Writes the optimizer's state.
    ///
    /// # Errors
    /// If writing fails, or the device has no optimizer.
    fn write_moments(&mut self, out: &mut dyn Write) -> io::Result<()>;

    /// Replaces the optimizer's state with one that was written. After an error, the device cannot train.
    ///
    /// # Errors
    /// If reading fails, or the state is damaged.
    fn read_moments(&mut self, reader: &mut dyn Read) -> Result<(), Error>;
}
