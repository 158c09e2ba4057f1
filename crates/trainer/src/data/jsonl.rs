//! One JSON object a line.

use std::path::Path;

use rayon::prelude::*;

use super::Builder;
use super::lines::Lines;
use super::mapping::{Example, Mapping, Row};
use crate::{Error, Tokenizer};

/// Text that is read and then tokenized in parallel. Tokenizing takes about a hundred times as much memory.
const GROUP_BYTES: usize = 64 << 10;

pub(super) fn read(path: &Path, tokenizer: &Tokenizer, builder: &mut Builder) -> Result<(), Error> {
    let (mut lines, mut mapping) = (Lines::open(path)?, None);
    loop {
        let (mut group, mut bytes) = (Vec::new(), 0);
        while group.len() < builder.rows_wanted() && bytes < GROUP_BYTES {
            let Some(line) = lines.next()? else { break };
            if !line.trim().is_empty() {
                bytes += line.len();
                let example = Row::parse(&line).and_then(|row| match &mut mapping {
                    Some(mapping) => Mapping::example(mapping, row),
                    None => mapping.insert(Mapping::detect(&row)?).example(row),
                });
                group.push((lines.number(), example.map_err(|problem| lines.error(lines.number(), problem))?));
            }
        }
        if group.is_empty() {
            builder.dataset.kind = mapping.as_ref().map(Mapping::kind).unwrap_or_default();
            builder.report.mapping = mapping.map(|mapping| mapping.to_string()).unwrap_or_default();
            return Ok(());
        }
        let encode = |(_, example): &(usize, Example)| match example {
            Example::Chat(messages) => tokenizer.encode_chat(messages),
            Example::Document(text) => tokenizer.encode_document(text),
        };
        for (row, (line, _)) in group.par_iter().map(encode).collect::<Vec<_>>().into_iter().zip(&group) {
            builder.add(&row.map_err(|problem| lines.error(*line, problem))?);
        }
    }
}
