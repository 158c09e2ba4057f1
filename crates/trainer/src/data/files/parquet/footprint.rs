//! Estimates the memory that reading Parquet will take, before any of it is taken.
//!
//! A column is stored in pages. A page is unpacked whole, and may hold a thousand rows of any length.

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
use tightfit_store::internal::read_exact_at;

use super::damaged;
use crate::data::files::invalid_content;
use crate::data::memory_limit::MemoryLimit;

/// How many bytes each byte of the footer takes once it is parsed.
const FOOTER_GROWTH: usize = 10;
/// What a column's decoders and buffers take.
const READER_BYTES: usize = 8 << 10;
const ZSTD_CONTEXT_BYTES: usize = 128 << 10;
/// What a reference to a value in a page takes, with its levels.
const VALUE_BYTES: usize = 40;
/// What a value takes in a record, with its name, and again as JSON.
const FIELD_BYTES: usize = 256;
const REMEDY: &str = "Write the file with smaller row groups or fewer columns, or as JSONL";

/// Sets aside the memory for the file's metadata, and returns its amount.
pub fn reserve_for_footer(file: &File, memory: &MemoryLimit) -> io::Result<usize> {
    // What is wrong with a file that has no footer is left for the library to say.
    let bytes = FOOTER_GROWTH * footer_len(file)?.unwrap_or(0);
    memory.reserve_for_reader(bytes, "its metadata", "Write the file with fewer columns or row groups, or as JSONL")?;
    Ok(bytes)
}

/// A Parquet file ends with the length of its footer, and then with `PAR1`.
fn footer_len(file: &File) -> io::Result<Option<usize>> {
    let mut tail = [0; 8];
    let Some(start) = file.metadata()?.len().checked_sub(8) else { return Ok(None) };
    if read_exact_at(file, &mut tail, start).is_err() || !tail.ends_with(b"PAR1") {
        return Ok(None);
    }
    Ok(Some(u32::from_le_bytes([tail[0], tail[1], tail[2], tail[3]]) as usize))
}

/// Sets aside the memory for reading a row group one row at a time. `leaves` are the stored columns that are read.
pub fn reserve_for_group(
    file: &File,
    group: &dyn RowGroupReader,
    leaves: &[usize],
    footer_bytes: usize,
    memory: &MemoryLimit,
) -> io::Result<()> {
    if !memory.is_bounded() {
        return Ok(());
    }
    let rows = usize::try_from(group.metadata().num_rows()).unwrap_or(0);
    let mut columns = Vec::new();
    for &leaf in leaves {
        columns.push(ColumnFootprint::of(file, group.metadata().column(leaf), rows)?);
    }
    let held_bytes = footer_bytes + columns.iter().map(|column| column.held_bytes).sum::<usize>();
    // Only one page is unpacked at a time.
    let page_bytes = columns.iter().map(|column| column.transient_bytes).max().unwrap_or(0);
    let largest = leaves.iter().zip(&columns).max_by_key(|(_, column)| column.held_bytes);
    let name = largest.map_or("", |(&leaf, _)| &group.metadata().column(leaf).column_path().parts()[0]);
    let activity = format!("unpacking a row group, whose largest column is `{:.40}`,", name.escape_debug().to_string());
    memory.reserve_for_reader(held_bytes + page_bytes, &activity, REMEDY)?;

    // Now that the pages fit, they can be read. Values only refer into them, so their sizes are found with no copy.
    let mut row_bytes = 0;
    for &leaf in leaves {
        row_bytes += largest_record(group.get_column_reader(leaf).map_err(damaged)?).map_err(damaged)?;
    }
    let transient_bytes = page_bytes.max(row_bytes);
    memory.reserve_for_reader(held_bytes + transient_bytes, "unpacking its largest row", "Split that row")?;
    memory.mark_transient(transient_bytes);
    Ok(())
}

/// The memory that one column's pages take.
struct ColumnFootprint {
    /// What is held for as long as the row group is read.
    held_bytes: usize,
    /// What is taken only while a page is unpacked.
    transient_bytes: usize,
}

impl ColumnFootprint {
    fn of(file: &File, chunk: &ColumnChunkMetaData, rows: usize) -> io::Result<Self> {
        let tracked = Arc::new(TrackedFile { file: file.try_clone()?, last_start: Mutex::new(0) });
        let mut reader = SerializedPageReader::new(tracked.clone(), chunk, rows, None).map_err(damaged)?;
        let values = usize::try_from(chunk.num_values()).unwrap_or(0);
        let mut dictionary_bytes = 0;
        // A page is still held while the next is unpacked, so the two largest count. The smaller comes first.
        let mut largest_two = [0, 0];
        let mut packed_bytes = 0;
        let mut page_values = 0;
        while let Some(page) = reader.peek_next_page().map_err(damaged)? {
            let PageSize { unpacked, packed } = page_size(file, tracked.last_start())?;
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
            transient_bytes: packed_bytes + list_bytes,
        })
    }
}

/// A file that remembers where the library last began to read, which is at a page's header. The library does not
/// expose the sizes in a header, so they are read from there.
struct TrackedFile {
    file: File,
    last_start: Mutex<u64>,
}

impl TrackedFile {
    fn last_start(&self) -> u64 {
        *self.last_start.lock().expect("no holder of the lock panics")
    }
}

impl Length for TrackedFile {
    fn len(&self) -> u64 {
        self.file.len()
    }
}

impl ChunkReader for TrackedFile {
    type T = BufReader<File>;

    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        *self.last_start.lock().expect("no holder of the lock panics") = start;
        self.file.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        self.file.get_bytes(start, length)
    }
}

/// A page's bytes, as it is stored and once it is decompressed.
struct PageSize {
    unpacked: usize,
    packed: usize,
}

/// Reads the page header at `start`. It begins with three integers: the page's type, and its two sizes.
fn page_size(file: &File, start: u64) -> io::Result<PageSize> {
    let mut header = [0; 18];
    read_exact_at(file, &mut header, start)?;
    let mut bytes = header.into_iter();
    let page_type = thrift_integer(&mut bytes);
    let unpacked = thrift_integer(&mut bytes);
    let packed = thrift_integer(&mut bytes);
    match (page_type, unpacked, packed) {
        (Some(_), Some(unpacked), Some(packed)) => Ok(PageSize { unpacked, packed }),
        _ => Err(invalid_content("it cannot be read as Parquet: a page's header is damaged")),
    }
}

/// Reads a field that is a 32-bit integer and not negative, in Thrift's compact protocol.
fn thrift_integer(bytes: &mut impl Iterator<Item = u8>) -> Option<usize> {
    /// Announces that the field with the next number follows, and that it is a 32-bit integer.
    const NEXT_INTEGER: u8 = 0x15;
    if bytes.next()? != NEXT_INTEGER {
        return None;
    }
    // Each byte has seven bits of the value, the lowest first. Its top bit says that more follow.
    let mut zigzag = 0_u64;
    for shift in (0..35).step_by(7) {
        let byte = bytes.next()?;
        zigzag |= u64::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            break;
        }
    }
    // The lowest bit is the sign.
    usize::try_from(zigzag / 2).ok()
}

/// The most memory that one row's values in a column take, as a record and as a cell.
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
    /// A value is held in the record, as a JSON string, and in the cell.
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
