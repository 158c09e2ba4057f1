//! A model's weights on the GPU. Those that are streamed share a few places there.

use std::ops::Range;

use bytemuck::cast_slice;
use tightfit_model::internal::{Base, LayerSlot, Projection, Slot, Slots, TABLE_ROWS, Tensor, WeightSource, Weights};
use tightfit_model::{Architecture, Streamed};
use tightfit_transformer::Error;
use tightfit_transformer::internal::NO_ROW;
use tightfit_transformer::internal::gpu_sizes::TRANSFER_BYTES;

use super::Placement;
use super::streaming::LayerStream;
use crate::context::{Gpu, HeapPlan, Matrix};
use crate::kernels::pieces;
use crate::packed::Packed;

#[derive(Debug)]
pub(super) struct DeviceWeights {
    host: Base,
    streamed: Streamed,
    /// Where each weight lies. A streamed table has room for one chunk of its rows.
    tensors: Slots<Packed>,
    streamed_tables: Vec<Slot>,
    /// The chunk of a streamed head that is on the GPU.
    chunk_held: Option<(Slot, Range<usize>)>,
    layer_stream: Option<LayerStream>,
}

impl DeviceWeights {
    pub fn place(
        architecture: &Architecture,
        host: Base,
        placement: &Placement<'_>,
        plan: &mut HeapPlan,
    ) -> Result<Self, Error> {
        let streamed = placement.streamed;
        let mut tensors = Slots::new(architecture);
        let mut streamed_tables = Vec::new();
        for spec in architecture.tensors() {
            let format = placement.storage.format_of(spec);
            let mut shape = spec.shape.clone();
            if streamed.covers(spec) && spec.layer().is_some() {
                continue;
            } else if streamed.covers(spec) {
                shape[0] = shape[0].min(TABLE_ROWS);
                streamed_tables.push(spec.slot);
            }
            tensors.insert(spec.slot, Packed::new(format, &shape, &mut |len| plan.take(len))?);
        }
        let mut layer_stream = None;
        if streamed == Streamed::Everything {
            layer_stream = Some(LayerStream::place(architecture, &placement.storage, &mut tensors, plan)?);
        }
        Ok(Self { host, streamed, tensors, streamed_tables, chunk_held: None, layer_stream })
    }

    /// Copies the weights that stay on the GPU there.
    pub fn upload(&mut self, gpu: &mut Gpu, architecture: &Architecture) -> Result<(), Error> {
        let layers = architecture.layers().len();
        for spec in architecture.tensors().iter().filter(|spec| !self.streamed.covers(spec)) {
            let packed = self.tensors.get(spec.slot).expect("every weight has a place");
            if let Some(layer) = spec.layer() {
                self.host.layer(layer, Some(layer + 1).filter(|&next| next < layers))?;
            }
            match self.host.tensor(spec.slot)? {
                Some(tensor) => upload_tensor(gpu, tensor, packed),
                // It is a table that the host reads from disk.
                None => {
                    for (rows, _) in packed.pieces() {
                        upload_rows(gpu, &mut self.host, spec.slot, rows.clone(), packed, rows)?;
                    }
                }
            }
        }
        Ok(gpu.check()?)
    }

    pub fn free_host_copies(&mut self, architecture: &Architecture) {
        self.host.keep_only(architecture, self.streamed);
    }

    /// Brings the host's copy of the trained weights up to date.
    pub fn download(&mut self, gpu: &mut Gpu) -> Result<(), Error> {
        for (packed, tensor) in self.tensors.values().zip(self.host.resident_mut().values_mut()) {
            let bytes = match tensor {
                Tensor::Packed(tensor) => tensor.parts_mut().next().expect("the codes come first"),
                other => bytemuck::cast_slice_mut(other.floats_mut::<f32>().expect("it is dense")),
            };
            packed.download_codes(gpu, bytes)?;
        }
        Ok(())
    }

    pub fn host_mut(&mut self) -> &mut Weights {
        self.host.resident_mut()
    }

    pub fn get(&self, slot: Slot) -> Result<&Packed, Error> {
        self.tensors.get(slot).ok_or(Error::Missing { what: "weight", slot })
    }

    /// A norm's weight or a bias, as one row.
    pub fn vector(&self, slot: Slot) -> Result<Matrix, Error> {
        Ok(self.get(slot)?.matrix()?)
    }

    pub fn fetch_layer(&mut self, gpu: &mut Gpu, index: usize, next: Option<usize>) -> Result<(), Error> {
        let Some(stream) = &mut self.layer_stream else { return Ok(()) };
        stream.fetch(gpu, &mut self.host, &self.tensors, index, next)
    }

    /// Sends an expert to the one place that all of them share, if they are streamed.
    pub fn fetch_expert(
        &mut self,
        gpu: &mut Gpu,
        layer: usize,
        expert: usize,
        next: Option<usize>,
    ) -> Result<(), Error> {
        if self.layer_stream.is_none() {
            return Ok(());
        }
        self.host.fetch_expert(layer, expert, next)?;
        for projection in Projection::OF_EXPERT {
            let slot = Slot::Layer(layer, LayerSlot::Expert(expert, projection));
            let tensor = self.host.tensor(slot)?.ok_or(Error::Missing { what: "weight", slot })?;
            upload_tensor(gpu, tensor, self.tensors.get(slot).expect("every weight has a place"));
        }
        Ok(())
    }

    /// Sends a part of the next layer, while the GPU has work queued.
    pub fn send_ahead(&mut self, gpu: &mut Gpu) -> Result<(), Error> {
        let Some(stream) = &mut self.layer_stream else { return Ok(()) };
        stream.advance(gpu, &mut self.host, &self.tensors)
    }

    /// A tensor that has one `chunk` of the head, and the chunk's rows in it.
    pub fn chunk(&mut self, gpu: &mut Gpu, head: Slot, chunk: Range<usize>) -> Result<(&Packed, Range<usize>), Error> {
        if !self.streamed_tables.contains(&head) {
            return Ok((self.get(head)?, chunk));
        }
        let wanted = Some((head, chunk.clone()));
        if self.chunk_held.take() != wanted {
            let room = self.get(head)?.codes_of(0..chunk.len());
            gpu.write(self.host.table_bytes(head, chunk.clone())?, room);
        }
        self.chunk_held = wanted;
        Ok((self.get(head)?, 0..chunk.len()))
    }

    /// Adds `scale` times the row of `table` at each of `indices` to the row of `out` in the same place.
    pub fn add_rows(
        &mut self,
        gpu: &mut Gpu,
        table: Slot,
        indices: &[u32],
        scale: f32,
        out: Matrix,
    ) -> Result<(), Error> {
        let packed = self.tensors.get(table).ok_or(Error::Missing { what: "weight", slot: table })?;
        if !self.streamed_tables.contains(&table) {
            gpu.add_table_rows(packed, indices, scale, out);
            return Ok(());
        }
        self.chunk_held = None;
        for tokens in pieces(indices.len(), packed.rows) {
            let wanted = indices[tokens.clone()].iter().filter(|&&index| index != NO_ROW).map(|&index| index as usize);
            upload_rows(gpu, &mut self.host, table, wanted, packed, 0..tokens.len())?;
            let mut places = 0..;
            let place = |&index| if index == NO_ROW { NO_ROW } else { places.next().expect("it has no end") };
            let in_order: Vec<u32> = indices[tokens.clone()].iter().map(place).collect();
            gpu.add_table_rows(packed, &in_order, scale, out.slice_rows(tokens));
        }
        Ok(())
    }
}

pub(super) fn upload_tensor(gpu: &mut Gpu, tensor: &Tensor, to: &Packed) {
    match tensor {
        Tensor::Packed(tensor) => to.upload(gpu, tensor),
        dense => to.upload_codes(gpu, cast_slice(dense.floats().expect("it is dense"))),
    }
}

/// Copies the host's rows of a table in floats at `indices`, one after another, to some `rows` of one piece of `to`.
fn upload_rows(
    gpu: &mut Gpu,
    host: &mut Base,
    table: Slot,
    indices: impl Iterator<Item = usize>,
    to: &Packed,
    rows: Range<usize>,
) -> Result<(), Error> {
    let mut room = to.codes_of(rows);
    let mut gathered = Vec::with_capacity(TRANSFER_BYTES);
    for index in indices {
        let mut bytes = host.table_bytes(table, index..index + 1)?;
        while !bytes.is_empty() {
            let free = TRANSFER_BYTES - gathered.len();
            gathered.extend(bytes.split_off(..free.min(bytes.len())).expect("it has that many"));
            if gathered.len() == TRANSFER_BYTES {
                gpu.write(&gathered, room);
                room = room.slice(TRANSFER_BYTES..room.len);
                gathered.clear();
            }
        }
    }
    gpu.write(&gathered, room);
    Ok(())
}
