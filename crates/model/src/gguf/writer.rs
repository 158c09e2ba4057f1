//! Writing a model for llama.cpp.

use std::path::Path;

use tightfit_quant_core::Format;

use super::container::{Container, TensorEntry};
use super::conversion::Conversion;
use super::tensors::Order;
use super::{GgufMetadata, GgufType};
use crate::writer::chunk_len;
use crate::{Architecture, Error, TensorSpec};

/// Writes a model as GGUF, a few rows of a tensor at a time. Nothing appears until [`finish`](Self::finish).
#[derive(Debug)]
pub struct GgufWriter<'a> {
    conversion: Conversion<'a>,
    dtype: GgufType,
    container: Container,
    remaining: &'a [TensorSpec],
}

impl<'a> GgufWriter<'a> {
    /// Checks that a model can be written. If llama.cpp ignores its sliding window, this returns the number of tokens
    /// that its context is limited to.
    ///
    /// # Errors
    /// If llama.cpp would run the model differently from transformers.
    pub fn check(architecture: &Architecture) -> Result<Option<usize>, Error> {
        let conversion = Conversion::new(architecture)?;
        conversion.settings()?;
        Ok(conversion.ignored_window())
    }

    /// Starts a file with its matrices in `dtype`. `extra` holds the model's name and its tokenizer.
    ///
    /// # Errors
    /// If [`check`](Self::check) refuses the model, or the file cannot be written.
    pub fn create(
        architecture: &'a Architecture,
        path: &Path,
        dtype: GgufType,
        extra: &GgufMetadata,
    ) -> Result<Self, Error> {
        let conversion = Conversion::new(architecture)?;
        let mut general = GgufMetadata::default();
        general.add("general.architecture", conversion.family);
        general.add("general.type", "model");
        general.add("general.file_type", dtype.file_type_id());
        general.add("general.quantization_version", 2u32);

        let rope_factors = conversion.rope_factors();
        let mut entries = Vec::new();
        for (name, factors) in &rope_factors {
            entries.push(TensorEntry { name: name.to_string(), shape: vec![factors.len()], format: Format::F32 });
        }
        for spec in architecture
            .tensors()
            .iter()
            .filter(|spec| conversion.place_in_stack(spec).is_none_or(|(expert, _)| expert == 0))
        {
            let format = dtype.format_of(architecture, spec);
            entries.push(TensorEntry { name: conversion.tensor_name(spec), shape: conversion.shape(spec), format });
        }

        let mut container = Container::create(path, &[&general, &conversion.settings()?, extra], &entries)?;
        for (name, factors) in &rope_factors {
            container.append_tensor(name, Format::F32, factors)?;
        }
        Ok(Self { conversion, dtype, container, remaining: architecture.tensors() })
    }

    /// The tensor that [`write`](Self::write) will write, or `None` once all are written.
    pub fn next_tensor(&self) -> Option<&'a TensorSpec> {
        self.remaining.first()
    }

    /// Writes the next tensor. `read(start, out)` must fill `out` from row-major position `start`, and is asked for
    /// whole rows of a matrix.
    ///
    /// # Errors
    /// If `read` fails, a value does not fit the file's type, or the file cannot be written.
    pub fn write<E: From<Error>>(&mut self, mut read: impl FnMut(usize, &mut [f32]) -> Result<(), E>) -> Result<(), E> {
        let Some(spec) = self.remaining.split_off_first() else { return Ok(()) };
        let row_len: usize = spec.shape[1..].iter().product();
        let chunk_len = chunk_len(spec);
        let mut buffer = vec![0.0; chunk_len];
        let mut original_row = vec![0.0; row_len];
        let [rows, columns] = self.conversion.orders(spec);
        let format = self.dtype.format_of(self.conversion.architecture, spec);
        for start in (0..spec.parameters()).step_by(chunk_len) {
            let chunk = &mut buffer[..chunk_len.min(spec.parameters() - start)];
            if [rows, columns] == [Order::Same; 2] {
                read(start, chunk)?;
            } else {
                for (row, index) in chunk.chunks_mut(row_len).zip(start / row_len..) {
                    read(rows.original(index) * row_len, &mut original_row)?;
                    for (column, value) in row.iter_mut().enumerate() {
                        *value = original_row[columns.original(column)];
                    }
                }
            }
            self.conversion.adjustment(spec).apply(chunk);
            self.container.append_rows(&spec.name, format, chunk)?;
        }
        let ends_tensor = self.conversion.place_in_stack(spec).is_none_or(|(expert, count)| expert + 1 == count);
        if ends_tensor { Ok(self.container.align()?) } else { Ok(()) }
    }

    /// Puts the file in place.
    ///
    /// # Errors
    /// If a tensor has not been written, or the file cannot be.
    pub fn finish(self) -> Result<(), Error> {
        match self.next_tensor() {
            Some(spec) => Err(Error::NotLoaded(spec.name.clone())),
            None => self.container.finish(),
        }
    }
}
