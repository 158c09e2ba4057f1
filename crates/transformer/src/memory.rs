//! The memory that a decoder has allocated on its device.

use std::cell::RefCell;

use tightfit_model::Architecture;
use tightfit_model::internal::Rope;

use crate::layout::{LayerSizes, Layout};
use crate::routing::Routing;
use crate::{Buffers, Capacity, Error, Ops, View};

/// The handles of a decoder's buffers, and where everything lies in them.
#[derive(Debug)]
pub(crate) struct Memory<B> {
    pub capacity: Capacity,
    pub buffers: Buffers<B>,
    pub layout: Layout,
    /// The one layer that is running borrows it.
    pub routing: RefCell<Routing>,
    rotary_tables: Vec<RotaryTable>,
}

/// The place of one set of rotary frequencies. Layers with the same frequencies share it.
#[derive(Debug)]
struct RotaryTable {
    rope: Rope,
    offset: usize,
}

impl<B: Copy> Memory<B> {
    /// Allocates the buffers on `device`, and fills the rotary tables.
    pub fn allocate<D: Ops<Buffer = B>>(
        device: &mut D,
        architecture: &Architecture,
        capacity: Capacity,
    ) -> Result<Self, Error> {
        let dimensions = architecture.dimensions();
        capacity.check_limits(dimensions)?;
        let layers = architecture.layers().iter().map(|layer| LayerSizes::of(layer, dimensions.hidden));
        let layout = Layout::new(dimensions, layers, &capacity, D::ALIGNMENT);

        let mut rotary_tables: Vec<RotaryTable> = Vec::new();
        let mut rotary_len: usize = 0;
        let attentions = architecture.layers().iter().filter_map(|layer| layer.mixer.attention());
        for rope in attentions.flat_map(|attention| attention.rope.iter().chain(&attention.query_rope)) {
            if rotary_tables.iter().all(|table| table.rope != *rope) {
                rotary_tables.push(RotaryTable { rope: rope.clone(), offset: rotary_len });
                rotary_len += (capacity.longest_row * rope.size()).next_multiple_of(D::ALIGNMENT);
            }
        }

        let lengths =
            Buffers { activations: layout.activations_len(), caches: layout.caches_len(), rotary_tables: rotary_len };
        let buffers = device.allocate(architecture, &capacity, lengths, layout.stash_bytes())?;
        let routing = RefCell::new(Routing::new(dimensions, &capacity));
        let memory = Self { capacity, buffers, layout, routing, rotary_tables };
        for table in &memory.rotary_tables {
            upload_angles(device, &table.rope, memory.rotary_table(&table.rope));
        }
        Ok(memory)
    }

    /// The `[positions, rotated size]` table of one of the model's sets of frequencies.
    pub fn rotary_table(&self, rope: &Rope) -> View<B> {
        let table = self.rotary_tables.iter().find(|table| table.rope == *rope).expect("every layer's has a table");
        View::new(self.buffers.rotary_tables, table.offset, self.capacity.longest_row, rope.size())
    }
}

/// Fills a rotary table, a position at a time so that the host holds no second copy of it.
fn upload_angles<D: Ops>(device: &mut D, rope: &Rope, table: View<D::Buffer>) {
    let frequencies: Vec<f32> = rope.frequencies().collect();
    let mut angles = vec![0.0; table.columns];
    for position in 0..table.rows {
        write_angles(&frequencies, rope.gain(position), position, &mut angles);
        device.upload(&angles, table.slice_rows(position..position + 1));
    }
}

/// Writes the cosines and then the sines of one position, each times `gain`.
pub(crate) fn write_angles(frequencies: &[f32], gain: f32, position: usize, angles: &mut [f32]) {
    let (cosines, sines) = angles.split_at_mut(angles.len() / 2);
    for (pair, frequency) in frequencies.iter().enumerate() {
        // The angle is rounded to f32, as it was when the model was trained.
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        cosines[pair] = gain * cos;
        sines[pair] = gain * sin;
    }
}
