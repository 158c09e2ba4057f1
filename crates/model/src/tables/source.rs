//! The tensor source of a model whose tables have changed. Every other tensor comes straight from the base.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};
use tightfit_quant_core::{PackedTensor, Part};
use tightfit_store::internal::{TensorFile, TensorInfo};

use super::SavedTable;
use crate::source::float_format;
use crate::{Architecture, ByteLayout, Checkpoint, Error, Slot, StoredTensor, TensorSource, TensorSpec};

#[derive(Debug)]
pub(super) struct ChangedTables {
    base: Arc<dyn TensorSource>,
    tables: Vec<Table>,
}

#[derive(Debug)]
struct Table {
    slot: Slot,
    /// The tensor that its first rows are, in the base unless it is `saved`.
    origin: TensorSpec,
    saved: Option<SavedTable>,
    /// What each further row is.
    new_row: Option<PackedTensor<'static>>,
}

impl ChangedTables {
    /// It also gives `changed` the formats of any saved tables.
    pub fn new(base: &Checkpoint, changed: &mut Architecture) -> Result<Self, Error> {
        let mut source = Self { base: base.source.clone(), tables: Vec::new() };
        let all_saved = changed.outline.tables.saved.clone();
        let find_saved = |slot| all_saved.iter().find(|saved| saved.slot == slot).cloned();
        for spec in changed.outline.tensors.iter_mut().filter(|spec| matches!(spec.slot, Slot::Embedding | Slot::Head))
        {
            let in_base = if spec.slot == Slot::Head { base.architecture().head_slot() } else { spec.slot };
            let origin =
                base.architecture().tensors().iter().find(|own| own.slot == in_base).expect("it has both tables");
            let saved = find_saved(spec.slot).or(find_saved(in_base));
            let mut table = Table { slot: spec.slot, origin: origin.clone(), saved, new_row: None };
            if let Some(SavedTable { file, key, .. }) = &table.saved {
                let info = file.tensor(key)?;
                let format = float_format(info.dtype()).filter(|_| info.shape() == spec.shape);
                let format = format
                    .ok_or_else(|| file.tensor_error(key, format!("must be floats of shape {:?}", spec.shape)))?;
                spec.set_stored(format.into());
                table.origin = spec.clone();
            }
            if table.origin.shape != spec.shape {
                table.new_row = Some(PackedTensor::pack(&source.mean_row(&table.origin)?, spec.stored)?);
            }
            source.tables.push(table);
        }
        Ok(source)
    }

    fn mean_row(&self, table: &TensorSpec) -> Result<Vec<f32>, Error> {
        let (rows, columns) = table.matrix_shape();
        let mut sums = vec![0.0; columns];
        let mut row = vec![0.0; columns];
        for index in 0..rows {
            self.base.read_floats(table, index * columns, &mut row)?;
            sums.iter_mut().zip(&row).for_each(|(sum, &value)| *sum += f64::from(value));
        }
        Ok(sums.into_iter().map(|sum| (sum / rows as f64) as f32).collect())
    }

    fn table(&self, spec: &TensorSpec) -> Option<&Table> {
        self.tables.iter().find(|table| table.slot == spec.slot)
    }
}

/// Cuts `out`, which starts at `start`, into what lies among a table's first `old` units, and the rest.
fn split<T>(start: usize, out: &mut [T], old: usize) -> (&mut [T], &mut [T]) {
    out.split_at_mut(old.saturating_sub(start).min(out.len()))
}

impl TensorSource for ChangedTables {
    fn path(&self) -> &Path {
        self.base.path()
    }

    fn config(&self) -> Result<Map<String, Value>, Error> {
        self.base.config()
    }

    fn describe(&self, spec: &TensorSpec) -> Result<Option<StoredTensor>, Error> {
        self.table(spec).map_or_else(|| self.base.describe(spec), |table| Ok(Some(table.origin.stored.into())))
    }

    fn byte_layout(&self, spec: &TensorSpec) -> ByteLayout {
        self.base.byte_layout(spec)
    }

    fn read_bytes(&self, spec: &TensorSpec, start: usize, out: &mut [u8]) -> Result<(), Error> {
        let Some(table) = self.table(spec) else { return self.base.read_bytes(spec, start, out) };
        if let Some(SavedTable { file, key, .. }) = &table.saved {
            return Ok(file.read_bytes(file.tensor(key)?, start, out)?);
        }
        let Some(row) = table.new_row.as_ref().map(|row| row.part(Part::Codes)) else {
            return self.base.read_bytes(&table.origin, start, out);
        };
        let old_bytes = row.len() * table.origin.shape[0];
        let (old, new) = split(start, out, old_bytes);
        (start + old.len()..).zip(new).for_each(|(position, byte)| *byte = row[position % row.len()]);
        self.base.read_bytes(&table.origin, start.min(old_bytes), old)
    }

    fn read_floats(&self, spec: &TensorSpec, start: usize, out: &mut [f32]) -> Result<(), Error> {
        let Some(table) = self.table(spec) else { return self.base.read_floats(spec, start, out) };
        if let Some(SavedTable { file, key, .. }) = &table.saved {
            return Ok(file.read_floats(file.tensor(key)?, start, out)?);
        }
        let Some(row) = &table.new_row else { return self.base.read_floats(&table.origin, start, out) };
        let (old, mut new) = split(start, out, table.origin.parameters());
        let mut column = (start + old.len()) % row.len();
        while !new.is_empty() {
            row.decode_into(column, new.split_off_mut(..new.len().min(row.len() - column)).expect("it has that many"))?;
            column = 0;
        }
        self.base.read_floats(&table.origin, start.min(table.origin.parameters()), old)
    }

    fn read_quantized(&self, spec: &TensorSpec) -> Result<PackedTensor<'static>, Error> {
        match self.table(spec) {
            None => self.base.read_quantized(spec),
            Some(Table { origin, new_row: None, .. }) => self.base.read_quantized(origin),
            // It is in blocks, whose old rows were checked when their mean was taken.
            Some(_) => {
                let mut tensor = PackedTensor::blank(&spec.shape, spec.stored, 0)?;
                self.read_bytes(spec, 0, tensor.parts_mut().next().expect("the blocks come first"))?;
                Ok(tensor)
            }
        }
    }

    fn refuse_unknown_tensors(&self, _architecture: &Architecture) -> Result<(), Error> {
        // Opening the base has done so.
        Ok(())
    }

    fn published_name(&self, spec: &TensorSpec) -> String {
        self.base.published_name(spec)
    }

    fn left_out(&self) -> Vec<(&TensorFile, &TensorInfo)> {
        self.base.left_out()
    }

    fn metadata(&self, key: &str) -> Option<&str> {
        self.base.metadata(key)
    }

    fn tensor_error(&self, spec: &TensorSpec, problem: String) -> Error {
        self.base.tensor_error(self.table(spec).map_or(spec, |table| &table.origin), problem)
    }
}
