//! The memory that a decoder has allocated on its device.

use tightfit_model::Architecture;
use tightfit_model::internal::{Mixer, Rope};

use crate::layout::{LayerSizes, Layout};
use crate::{Buffers, Capacity, Error, Ops, View};

/// The handles of a decoder's buffers, and where everything lies in them.
#[derive(Debug)]
pub(crate) struct Memory<B> {
    pub capacity: Capacity,
    pub buffers: Buffers<B>,
    pub layout: Layout,
    rotary_tables: Vec<RotaryTable>,
}

/// The place of one set of rotary frequencies. Layers with the same frequencies share it.
#[derive(Debug)]
struct RotaryTable {
    rope: Rope,
    head_size: usize,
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
        let layers = architecture.layers().iter().map(LayerSizes::of);
        let layout = Layout::new(dimensions, layers, &capacity, D::ALIGNMENT);

        let mut rotary_tables: Vec<RotaryTable> = Vec::new();
        let mut rotary_len: usize = 0;
        for layer in architecture.layers() {
            let Mixer::Attention(attention) = &layer.mixer;
            let Some(rope) = attention.rope else { continue };
            if rotary_tables.iter().all(|table| table.rope != rope) {
                let offset = rotary_len.next_multiple_of(D::ALIGNMENT);
                rotary_tables.push(RotaryTable { rope, head_size: attention.head_size, offset });
                rotary_len = offset + capacity.longest_row * attention.head_size;
            }
        }

        let lengths =
            Buffers { activations: layout.activations_len(), caches: layout.caches_len(), rotary_tables: rotary_len };
        let buffers = device.allocate(architecture, &capacity, lengths, layout.stash_bytes())?;
        let memory = Self { capacity, buffers, layout, rotary_tables };
        for table in &memory.rotary_tables {
            upload_angles(device, &table.rope, memory.rotary_table(&table.rope));
        }
        Ok(memory)
    }

    /// The `[positions, head_size]` table of one of the model's sets of frequencies.
    pub fn rotary_table(&self, rope: &Rope) -> View<B> {
        let table = self.rotary_tables.iter().find(|table| table.rope == *rope).expect("every layer's has a table");
        View::new(self.buffers.rotary_tables, table.offset, self.capacity.longest_row, table.head_size)
    }
}

/// Fills a rotary table, a position at a time so that the host holds no second copy of it.
fn upload_angles<D: Ops>(device: &mut D, rope: &Rope, table: View<D::Buffer>) {
    let frequencies: Vec<f32> = rope.frequencies().collect();
    let gain = rope.gain();
    let mut angles = vec![0.0; table.columns];
    for position in 0..table.rows {
        write_angles(&frequencies, gain, position, &mut angles);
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
