//! The CPU's stash: some memory, and a temporary file.

use std::path::Path;

use bytemuck::{cast_slice, cast_slice_mut};
use tightfit_quant_core::internal::parallel::AlignedFloats;
use tightfit_quant_core::internal::simd::{LANES, Simd};
use tightfit_quant_core::internal::{dispatch, parallel, recorder};
use tightfit_store::internal::TemporaryFile;

use crate::{Error, Place, StashBytes, StashFormat, Store};

const PHASE: &str = "Keeping activations";
/// On their way to or from the disk, a task's bf16 values pass through the stack.
const MOST_VALUES_IN_A_TASK: usize = 1 << 14;

/// How many of `len` values go into a task.
fn task_len(len: usize) -> usize {
    parallel::items_per_task(len, MOST_VALUES_IN_A_TASK / 4, MOST_VALUES_IN_A_TASK).next_multiple_of(LANES)
}

/// A stash on the host. It starts with no room.
#[derive(Debug, Default)]
pub struct Stash {
    memory: Option<AlignedFloats>,
    /// It keeps its length from one allocation to the next, so that the disk cannot fill up in between.
    file: Option<TemporaryFile>,
}

impl Stash {
    /// The bytes of memory that a stash of this size takes.
    pub fn footprint(bytes: StashBytes) -> usize {
        AlignedFloats::footprint(bytes.memory.div_ceil(size_of::<f32>()))
    }

    /// A stash that may have a file in `folder`.
    pub fn with_folder(folder: &Path) -> Self {
        Self { memory: None, file: Some(TemporaryFile::new(folder)) }
    }

    /// Makes room for this many bytes.
    ///
    /// # Errors
    /// If the disk has no room.
    pub fn allocate(&mut self, bytes: StashBytes) -> Result<(), Error> {
        if bytes.disk > 0 {
            let file = self.file.as_mut().ok_or(Error::NotAllocated { what: "a folder for temporary files" })?;
            file.reserve(bytes.disk as u64)?;
        }
        self.memory = Some(AlignedFloats::new(bytes.memory.div_ceil(size_of::<f32>())));
        Ok(())
    }

    /// Frees its memory.
    pub fn release(&mut self) {
        self.memory = None;
    }

    /// Copies `values` to a place, and rounds them as that holds them.
    pub fn write(&mut self, values: &mut [f32], to: Place) -> Result<(), Error> {
        let _phase = recorder::phase(PHASE);
        let len = values.len();
        let tasks = values.chunks_mut(task_len(len));
        if to.store == Store::Memory {
            let tasks = tasks.zip(self.memory_tasks(to, len));
            parallel::for_each(tasks, |(values, bytes)| match to.format {
                StashFormat::F32 => bytes.copy_from_slice(cast_slice(values)),
                StashFormat::Bf16 => dispatch!(narrow(values, cast_slice_mut(bytes))),
            });
            return Ok(());
        }
        let file = self.file();
        Ok(parallel::try_for_each(tasks.zip(file_offsets(to, len)), |(values, offset)| match to.format {
            StashFormat::F32 => file.write(offset, cast_slice(values)),
            StashFormat::Bf16 => {
                let halves = &mut [0; MOST_VALUES_IN_A_TASK][..values.len()];
                dispatch!(narrow(values, halves));
                file.write(offset, cast_slice(halves))
            }
        })?)
    }

    /// Fills `values` from a place.
    pub fn read(&mut self, from: Place, values: &mut [f32]) -> Result<(), Error> {
        let _phase = recorder::phase(PHASE);
        let len = values.len();
        let tasks = values.chunks_mut(task_len(len));
        if from.store == Store::Memory {
            let tasks = tasks.zip(self.memory_tasks(from, len));
            parallel::for_each(tasks, |(values, bytes)| match from.format {
                StashFormat::F32 => values.copy_from_slice(cast_slice(bytes)),
                StashFormat::Bf16 => dispatch!(widen(cast_slice(bytes), values)),
            });
            return Ok(());
        }
        let file = self.file();
        Ok(parallel::try_for_each(tasks.zip(file_offsets(from, len)), |(values, offset)| match from.format {
            StashFormat::F32 => file.read(offset, cast_slice_mut(values)),
            StashFormat::Bf16 => {
                let halves = &mut [0; MOST_VALUES_IN_A_TASK][..values.len()];
                file.read(offset, cast_slice_mut(halves)).map(|()| dispatch!(widen(halves, values)))
            }
        })?)
    }

    /// Has the disk fetch this many values in the background.
    pub fn read_ahead(&self, from: Place, values: usize) {
        if from.store == Store::Disk {
            self.file().read_ahead(from.offset as u64..from.after(values).offset as u64);
        }
    }

    /// The bytes of each task's values, for `len` values from a place in memory.
    fn memory_tasks(&mut self, place: Place, len: usize) -> std::slice::ChunksMut<'_, u8> {
        let memory = self.memory.as_mut().expect("places exist only while their stash does");
        let bytes: &mut [u8] = cast_slice_mut(memory.as_mut_slice());
        bytes[place.offset..place.after(len).offset].chunks_mut(task_len(len) * place.format.bytes())
    }

    fn file(&self) -> &TemporaryFile {
        self.file.as_ref().expect("a stash with places on disk has a file")
    }
}

/// Where each task's values start, for `len` values from a place on disk.
fn file_offsets(place: Place, len: usize) -> impl Iterator<Item = u64> {
    (place.offset as u64..).step_by(task_len(len) * place.format.bytes())
}

/// Rounds each value to bf16.
pub(super) fn round(values: &mut [f32]) {
    let _phase = recorder::phase(PHASE);
    parallel::for_each(values.chunks_mut(task_len(values.len())), |values| dispatch!(round_in_place(values)));
}

/// The bits of the nearest f32 whose lower half is zero, which makes its upper half a bf16. It has no branch, so the
/// compiler turns the loops below into vector instructions.
#[inline(always)]
fn rounded_bits(value: f32) -> u32 {
    let bits = value.to_bits();
    let tie_breaker = (bits >> 16) & 1;
    let nearest = bits.wrapping_add(0x7FFF + tie_breaker) & 0xFFFF_0000;
    // The carry could turn a NaN into a number.
    if value.is_nan() { f32::NAN.to_bits() } else { nearest }
}

#[inline(always)]
fn round_in_place<S: Simd>(_: S, values: &mut [f32]) {
    for value in values {
        *value = f32::from_bits(rounded_bits(*value));
    }
}

/// Rounds `values`, and writes their bf16 bits to `halves`.
#[inline(always)]
fn narrow<S: Simd>(_: S, values: &mut [f32], halves: &mut [u16]) {
    for (value, half) in values.iter_mut().zip(halves) {
        let bits = rounded_bits(*value);
        *value = f32::from_bits(bits);
        *half = (bits >> 16) as u16;
    }
}

#[inline(always)]
fn widen<S: Simd>(_: S, halves: &[u16], values: &mut [f32]) {
    for (&half, value) in halves.iter().zip(values) {
        *value = f32::from_bits(u32::from(half) << 16);
    }
}

#[cfg(test)]
mod tests {
    use tightfit_quant_core::Random;
    use tightfit_quant_core::half::bf16;

    use super::*;

    #[test]
    fn values_come_back_as_the_half_crate_rounds_them() {
        let random = Random::new(1);
        let ties_and_nans = [0x3F80_8000, 0x3F81_8000, 0x7F7F_FFFF, 0x7F80_0001, 0x7FFF_FFFF, 0xFFFF_FFFF];
        let any_bits = (0..MOST_VALUES_IN_A_TASK as u64).map(|position| random.bits(position) as u32);
        let original: Vec<f32> = any_bits.chain(ties_and_nans).map(f32::from_bits).collect();
        let in_bf16: Vec<f32> = original.iter().map(|&value| bf16::from_f32(value).to_f32()).collect();
        let is_same = |ours: &[f32], theirs: &[f32]| {
            let mut pairs = ours.iter().zip(theirs);
            pairs.all(|(ours, theirs)| ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan())
        };

        let mut stash = Stash::with_folder(&std::env::temp_dir());
        stash.allocate(StashBytes { memory: 1 << 17, disk: 1 << 17 }).unwrap();
        for store in [Store::Memory, Store::Disk] {
            for (format, expected) in [(StashFormat::F32, &original), (StashFormat::Bf16, &in_bf16)] {
                let place = Place { store, format, offset: 64 }.after(3);
                let mut written = original.clone();
                let mut read = vec![0.0; original.len()];
                stash.write(&mut written, place).unwrap();
                stash.read(place, &mut read).unwrap();
                assert!(is_same(&written, expected) && is_same(&read, expected), "{place:?}");
            }
        }
        let mut rounded = original;
        round(&mut rounded);
        assert!(is_same(&rounded, &in_bf16));
    }
}
