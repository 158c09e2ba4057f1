//! The memory that reading Parquet will take. A page is unpacked whole, and may hold a thousand rows of any length.

use std::fs::File;
use std::io::{self, BufReader};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use parquet::basic::Compression;
use parquet::column::page::PageReader;
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{AsBytes, DataType};
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length, RowGroupReader};
use parquet::file::serialized_reader::SerializedPageReader;
use tightfit_store::read_exact_at;

use super::damaged;
use crate::data::allowance::Allowance;
use crate::data::files::invalid;

/// What each byte of the footer becomes.
const FOOTER_GROWTH: usize = 10;
/// A column's decoders and buffers.
const READER_BYTES: usize = 8 << 10;
const ZSTD_CONTEXT_BYTES: usize = 128 << 10;
/// A reference into a page, with its levels.
const VALUE_BYTES: usize = 40;
/// A value in a record, with its name, and again as JSON.
const FIELD_BYTES: usize = 256;
const REMEDY: &str = "Write the file with smaller row groups or fewer columns, or as JSONL";

/// Sets aside the memory for the file's metadata, and returns its amount.
pub(super) fn hold_footer(file: &File, allowance: &Allowance) -> io::Result<usize> {
    let mut tail = [0; 8];
    let start = file.metadata()?.len().checked_sub(8);
    // What is wrong with a file that does not end so is for the library to say.
    let is_whole = start.is_some_and(|start| read_exact_at(file, &mut tail, start).is_ok()) && tail.ends_with(b"PAR1");
    let len = if is_whole { u32::from_le_bytes([tail[0], tail[1], tail[2], tail[3]]) } else { 0 };
    let bytes = FOOTER_GROWTH * len as usize;
    allowance.hold_for_file(bytes, "its metadata", "Write the file with fewer columns or row groups, or as JSONL")?;
    Ok(bytes)
}

/// Sets aside the memory for reading the `leaves` of a row group, one row at a time.
pub(super) fn hold_group(
    file: &File,
    group: &dyn RowGroupReader,
    leaves: &[usize],
    footer_bytes: usize,
    allowance: &Allowance,
) -> io::Result<()> {
    if !allowance.is_bounded() {
        return Ok(());
    }
    let rows = usize::try_from(group.metadata().num_rows()).unwrap_or(0);
    let pages = |&leaf: &usize| Pages::of(file, group.metadata().column(leaf), rows);
    let pages = leaves.iter().map(pages).collect::<io::Result<Vec<_>>>()?;
    let held = footer_bytes + pages.iter().map(|pages| pages.held_bytes).sum::<usize>();
    let passing = pages.iter().map(|pages| pages.passing_bytes).max().unwrap_or(0);
    let largest = leaves.iter().zip(&pages).max_by_key(|(_, pages)| pages.held_bytes);
    let name = largest.map_or("", |(&leaf, _)| &group.metadata().column(leaf).column_path().parts()[0]);
    let what = format!("unpacking a row group, whose largest column is `{:.40}`,", name.escape_debug().to_string());
    allowance.hold_for_file(held + passing, &what, REMEDY)?;

    // Values are only referred to at first, so their sizes can be found without copying them.
    let mut row_bytes = 0;
    for &leaf in leaves {
        row_bytes += largest_record(group.get_column_reader(leaf).map_err(damaged)?).map_err(damaged)?;
    }
    let passing = passing.max(row_bytes);
    allowance.hold_for_file(held + passing, "unpacking its largest row", "Split that row")?;
    allowance.lend_to_rows(passing);
    Ok(())
}

/// What one column's pages take.
struct Pages {
    held_bytes: usize,
    /// Only while a page is unpacked.
    passing_bytes: usize,
}

impl Pages {
    fn of(file: &File, chunk: &ColumnChunkMetaData, rows: usize) -> io::Result<Self> {
        let watched = Arc::new(Watched { file: file.try_clone()?, last_start: Mutex::new(0) });
        let mut reader = SerializedPageReader::new(watched.clone(), chunk, rows, None).map_err(damaged)?;
        let values = usize::try_from(chunk.num_values()).unwrap_or(0);
        let mut dictionary_bytes = 0;
        // A page is still held while the next is unpacked.
        let mut largest_two = [0, 0];
        let mut packed_bytes = 0;
        let mut page_values = 0;
        while let Some(page) = reader.peek_next_page().map_err(damaged)? {
            let (unpacked, packed) = page_sizes(file, watched.last_start())?;
            if page.is_dict {
                // No entry is stored in less than four bytes.
                dictionary_bytes = unpacked + VALUE_BYTES * values.min(unpacked / 4);
            } else {
                largest_two[0] = largest_two[0].max(unpacked);
                largest_two.sort_unstable();
            }
            if chunk.compression() != Compression::UNCOMPRESSED {
                packed_bytes = packed_bytes.max(packed);
            }
            page_values = page_values.max(page.num_levels.unwrap_or(0));
            reader.skip_next_page().map_err(damaged)?;
        }
        // A list may be as long as its page, if the other rows' lists have one value each.
        let list_bytes = VALUE_BYTES * page_values.min(values.saturating_sub(rows) + 1);
        let context_bytes = if matches!(chunk.compression(), Compression::ZSTD(_)) { ZSTD_CONTEXT_BYTES } else { 0 };
        Ok(Self {
            held_bytes: READER_BYTES + context_bytes + dictionary_bytes + largest_two.iter().sum::<usize>(),
            passing_bytes: packed_bytes + list_bytes,
        })
    }
}

/// A file that tells where the library last began to read, which is at a page's header. The library keeps the sizes
/// in a header to itself.
struct Watched {
    file: File,
    last_start: Mutex<u64>,
}

impl Watched {
    fn last_start(&self) -> u64 {
        *self.last_start.lock().expect("no holder of the lock panics")
    }
}

impl Length for Watched {
    fn len(&self) -> u64 {
        self.file.len()
    }
}

impl ChunkReader for Watched {
    type T = BufReader<File>;

    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        *self.last_start.lock().expect("no holder of the lock panics") = start;
        self.file.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        self.file.get_bytes(start, length)
    }
}

/// A page's unpacked and packed bytes. They follow its type, at the start of a header in Thrift's compact protocol.
fn page_sizes(file: &File, start: u64) -> io::Result<(usize, usize)> {
    /// Announces that the next field follows, and is a 32-bit integer.
    const NEXT_INTEGER: u8 = 0x15;
    let mut header = [0; 18];
    read_exact_at(file, &mut header, start)?;
    let mut bytes = header.into_iter();
    let mut integer = || {
        bytes.next().filter(|field| *field == NEXT_INTEGER)?;
        let mut zigzag = 0_u64;
        for shift in (0..35).step_by(7) {
            let byte = bytes.next()?;
            zigzag |= u64::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                break;
            }
        }
        usize::try_from(zigzag / 2).ok()
    };
    match [integer(), integer(), integer()] {
        [Some(_), Some(unpacked), Some(packed)] => Ok((unpacked, packed)),
        _ => Err(invalid("it cannot be read as Parquet: a page's header is damaged")),
    }
}

/// The most that one row's values in a column take, as a record and as a cell.
fn largest_record(reader: ColumnReader) -> ParquetResult<usize> {
    match reader {
        ColumnReader::BoolColumnReader(reader) => largest_record_of(reader),
        ColumnReader::Int32ColumnReader(reader) => largest_record_of(reader),
        ColumnReader::Int64ColumnReader(reader) => largest_record_of(reader),
        ColumnReader::Int96ColumnReader(reader) => largest_record_of(reader),
        ColumnReader::FloatColumnReader(reader) => largest_record_of(reader),
        ColumnReader::DoubleColumnReader(reader) => largest_record_of(reader),
        ColumnReader::ByteArrayColumnReader(reader) => largest_record_of(reader),
        ColumnReader::FixedLenByteArrayColumnReader(reader) => largest_record_of(reader),
    }
}

fn largest_record_of<T: DataType>(mut reader: ColumnReaderImpl<T>) -> ParquetResult<usize> {
    /// In the record, as a JSON string, and in the cell.
    const COPIES: usize = 3;
    let mut definitions = Vec::new();
    let mut repetitions = Vec::new();
    let mut values = Vec::new();
    let mut largest = 0;
    loop {
        let (records, _, levels) =
            reader.read_records(1, Some(&mut definitions), Some(&mut repetitions), &mut values)?;
        if records == 0 && levels == 0 {
            return Ok(largest);
        }
        let bytes: usize = values.iter().map(|value| value.as_bytes().len()).sum();
        largest = largest.max(COPIES * bytes + FIELD_BYTES * levels.max(1));
        definitions.clear();
        repetitions.clear();
        values.clear();
    }
}
