//! AdamW with its moments on the GPU, in the bytes that the CPU has them in.

use std::io::{self, Read, Write};

use tightfit_model::Architecture;
use tightfit_model::internal::Slots;
use tightfit_optim4bit::internal::{RemoteAdam, RemoteMoments};
use tightfit_optim4bit::{Group, Precision};
use tightfit_quant_core::{Error as TensorError, Format};
use tightfit_transformer::Error;
use tightfit_transformer::internal::{AdapterPart, OptimizerSettings, Update};

use super::adapters::DeviceAdapters;
use super::weights::DeviceWeights;
use crate::context::{Gpu, HeapPlan, Region};
use crate::kernels::AdamPart;
use crate::packed::Packed;

/// The precisions that the kernel has.
const PRECISIONS: [Precision; 3] = [Precision::BITS_4, Precision::BITS_8, Precision::BITS_32];

#[derive(Debug)]
pub(super) struct Optimizer {
    adam: RemoteAdam,
    /// The group of the adapters' `B` matrices, which have a learning rate of their own.
    lora_b: Group,
    /// These are in the order of the optimizer's parameters.
    tensors: Vec<TrainedTensor>,
}

#[derive(Debug)]
struct TrainedTensor {
    /// It gives a part of any length the formats of the whole tensor.
    precision: Precision,
    parts: Vec<AdamPart>,
}

impl Optimizer {
    pub fn place(
        architecture: &Architecture,
        weights: &DeviceWeights,
        adapters: &DeviceAdapters,
        weight_gradients: &Slots<Packed>,
        settings: OptimizerSettings,
        plan: &mut HeapPlan,
    ) -> Result<Self, Error> {
        if !PRECISIONS.contains(&settings.precision) {
            return Err(
                TensorError::Unsupported { reason: "a GPU has only the usual 4-, 8- and 32-bit moments" }.into()
            );
        }
        let (adam, groups) = settings.groups()?;
        let mut optimizer = Self { adam: RemoteAdam::new(adam), lora_b: groups.lora_b, tensors: Vec::new() };
        let shape_of = |slot| Some(adapters.get(slot)?.shape);
        for tensor in groups.tensors(architecture, shape_of, |slot| weight_gradients.get(slot).is_some()) {
            optimizer.adam.add_to(tensor.group, &tensor.name, tensor.len)?;
            let [first, second] = settings.precision.formats(tensor.len);
            let precision = Precision::new(first, second).with_packing_from(0);
            let mut parts = Vec::new();
            let mut add_part = |values, is_bf16, gradient: Region, first_position| {
                let moments = plan.take(precision.footprint(gradient.row().columns)?);
                parts.push(AdamPart { values, is_bf16, gradient, moments, first_position });
                Ok::<_, Error>(())
            };
            if let Some(index) = tensor.index_in_adapter {
                let adapter = adapters.get(tensor.slot).expect("it has a shape");
                let region = |part| adapter.regions(part).nth(index).expect("it has that tensor");
                add_part(region(AdapterPart::Values), false, region(AdapterPart::Gradients), 0)?;
            } else {
                let weight = weights.get(tensor.slot)?;
                if !matches!(weight.format, Format::F32 | Format::Bf16) {
                    return Err(TensorError::Unsupported { reason: "only f32 and bf16 weights can be trained" }.into());
                }
                for (rows, gradient) in weight_gradients.get(tensor.slot).expect("it is trained").pieces() {
                    add_part(
                        weight.codes_of(rows.clone()),
                        weight.format == Format::Bf16,
                        gradient,
                        rows.start * weight.columns,
                    )?;
                }
            }
            optimizer.tensors.push(TrainedTensor { precision, parts });
        }
        Ok(optimizer)
    }

    /// Takes one step with gradients whose `norm` is known, or none if that is not finite.
    pub fn step(&mut self, gpu: &mut Gpu, update: Update, norm: f64) -> Result<(), Error> {
        let rate = |group| if group == self.lora_b { update.lora_b_learning_rate } else { update.learning_rate };
        let steps = self.adam.begin_step(rate, norm, update.gradient_scale)?;
        for (tensor, step) in self.tensors.iter().zip(steps) {
            for &part in &tensor.parts {
                gpu.adam(part, tensor.precision, &step);
            }
        }
        Ok(())
    }

    pub fn write_moments(&self, gpu: &mut Gpu, out: &mut dyn Write) -> io::Result<()> {
        self.adam.write_to(out, &mut OnGpu { gpu, tensors: &self.tensors })
    }

    pub fn read_moments(&mut self, gpu: &mut Gpu, reader: &mut dyn Read) -> Result<(), Error> {
        Ok(self.adam.read_from(reader, &mut OnGpu { gpu, tensors: &self.tensors })?)
    }
}

struct OnGpu<'a> {
    gpu: &'a mut Gpu,
    tensors: &'a [TrainedTensor],
}

impl RemoteMoments for OnGpu<'_> {
    fn download(&mut self, index: usize, mut out: &mut [u8]) -> io::Result<()> {
        for part in &self.tensors[index].parts {
            let bytes = out.split_off_mut(..part.moments.len).expect("the parts make up the tensor");
            self.gpu.read(part.moments, bytes).map_err(io::Error::other)?;
        }
        Ok(())
    }

    fn upload(&mut self, index: usize, mut bytes: &[u8]) {
        for part in &self.tensors[index].parts {
            self.gpu.write(bytes.split_off(..part.moments.len).expect("the parts make up the tensor"), part.moments);
        }
    }
}
