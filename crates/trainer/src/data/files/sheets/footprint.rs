//! Estimates the memory that the library will take for a spreadsheet, before it opens one.
//!
//! The file is a ZIP archive of XML parts, so its own size says nothing. The parts are streamed and measured instead.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use quick_xml::events::{BytesStart, Event};
use zip::ZipArchive;

use super::damaged;
use crate::data::memory_limit::MemoryLimit;

/// How often the XML of a row or of a shared string is held: by the parser, unescaped, and copied into cells.
const XML_COPIES: usize = 5;
/// A shared string has four tags. This is a quarter of what it takes in the list of strings and on the heap.
const STRING_TAG_BYTES: usize = 16;
/// What a style, a sheet or a defined name takes. Each is one tag.
const SETTING_TAG_BYTES: usize = 512;
/// What a cell of an OpenDocument sheet takes, with its formula. It is held as it is parsed, in the sheet's rectangle,
/// and in a copy of that.
const ODS_CELL_BYTES: usize = 144;
/// A cell's text is in each of those three places.
const ODS_TEXT_COPIES: usize = 3;
/// What each row of such a sheet takes, even an empty one.
const ODS_ROW_BYTES: usize = 4 * size_of::<usize>();
/// What the allocator adds to each text.
const ALLOCATION_BYTES: usize = 24;
const ACTIVITY: &str = "opening the spreadsheet";
const REMEDY: &str = "Save it as CSV, which is read a row at a time";

/// The size of one XML part.
#[derive(Default)]
struct XmlSize {
    bytes: usize,
    tags: usize,
    /// The most bytes in a row or in a shared string.
    longest_item: usize,
}

/// The `cost` of an XML part, which is measured without being held. It stops once that is more than `most_bytes`.
fn cost_of(part: impl Read, most_bytes: usize, cost: impl Fn(&XmlSize) -> usize) -> io::Result<usize> {
    /// The last bytes of the tags that end a row or a shared string, with or without a namespace.
    const ITEM_ENDS: [&[u8; 4]; 3] = [b"row>", b"/si>", b":si>"];
    let mut part = BufReader::new(part);
    let mut size = XmlSize::default();
    let mut last_four = 0_u32;
    let mut item_bytes = 0;
    loop {
        let buffer = part.fill_buf().map_err(damaged)?;
        if buffer.is_empty() || cost(&size) > most_bytes {
            return Ok(cost(&size));
        }
        for &byte in buffer {
            last_four = (last_four << 8) | u32::from(byte);
            if byte == b'<' {
                size.tags += 1;
            }
            let ends_item = byte == b'>' && ITEM_ENDS.contains(&&last_four.to_be_bytes());
            item_bytes = if ends_item { 0 } else { item_bytes + 1 };
            size.longest_item = size.longest_item.max(item_bytes);
        }
        let len = buffer.len();
        size.bytes += len;
        part.consume(len);
    }
}

/// Measuring goes on for a gigabyte beyond the memory that is left, so that a refusal can say how much is needed.
fn most_worth_measuring(memory: &MemoryLimit) -> usize {
    memory.bytes_left().saturating_add(1 << 30)
}

/// The file as an archive, unless there is no limit to measure it against.
fn archive_to_measure<'a>(file: &'a File, memory: &MemoryLimit) -> Option<ZipArchive<BufReader<&'a File>>> {
    // A file that is no archive, such as a workbook with a password, is left for the library to report.
    if memory.is_bounded() { ZipArchive::new(BufReader::new(file)).ok() } else { None }
}

/// Sets aside the memory for an `.xlsx` file. Its shared strings and styles are held whole, and a sheet a row
/// at a time.
pub fn reserve_for_xlsx(file: &File, memory: &MemoryLimit) -> io::Result<()> {
    let Some(mut archive) = archive_to_measure(file, memory) else { return Ok(()) };
    let most_bytes = most_worth_measuring(memory);
    let mut held_bytes = 0;
    let mut row_bytes = 0;
    for index in 0..archive.len() {
        let part = archive.by_index(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(part.name_raw()).to_lowercase();
        if name.ends_with("sharedstrings.xml") {
            let cost = |size: &XmlSize| size.bytes + STRING_TAG_BYTES * size.tags + XML_COPIES * size.longest_item;
            held_bytes += cost_of(part, most_bytes, cost)?;
        } else if ["styles.xml", "workbook.xml", "theme1.xml", ".rels"].iter().any(|end| name.ends_with(end)) {
            held_bytes += cost_of(part, most_bytes, |size| size.bytes + SETTING_TAG_BYTES * size.tags)?;
        } else if name.contains("worksheets") {
            row_bytes = row_bytes.max(cost_of(part, most_bytes, |size| XML_COPIES * size.longest_item)?);
        }
    }
    Ok(memory.reserve_for_reader(held_bytes + row_bytes, ACTIVITY, REMEDY)?)
}

/// Sets aside the memory for an `.ods` file. Each sheet is held whole, with every repeated row and cell written out.
pub fn reserve_for_ods(file: &File, memory: &MemoryLimit) -> io::Result<()> {
    const CONTENT: &str = "content.xml";
    let Some(mut archive) = archive_to_measure(file, memory) else { return Ok(()) };
    let content = archive.by_name(CONTENT).map_err(damaged)?;
    let row_bytes = cost_of(content, most_worth_measuring(memory), |size| XML_COPIES * size.longest_item)?;
    // Measuring the sheets parses the XML, which itself needs room for the longest row.
    memory.reserve_for_reader(row_bytes, ACTIVITY, REMEDY)?;
    let sheet_bytes = ods_sheet_bytes(archive.by_name(CONTENT).map_err(damaged)?).map_err(damaged)?;
    Ok(memory.reserve_for_reader(row_bytes.saturating_add(sheet_bytes), ACTIVITY, REMEDY)?)
}

/// The number in an attribute that says how often something is repeated.
fn repeats(tag: &BytesStart<'_>, attribute: &str) -> usize {
    let attribute = tag.try_get_attribute(attribute).ok().flatten();
    attribute.and_then(|attribute| attribute.value.parse::<u32>().ok()).unwrap_or(1) as usize
}

/// The position along a sheet's rows or along its columns, as its XML is read.
#[derive(Default)]
struct Axis {
    /// Where the current row or cell ends.
    end: usize,
    /// How many times the current row or cell is repeated.
    repeats: usize,
    /// How far the cells with values reach.
    last_filled: usize,
}

impl Axis {
    fn advance(&mut self, repeats: usize) {
        self.end = self.end.saturating_add(repeats);
        self.repeats = repeats;
    }

    fn mark_filled(&mut self) {
        self.last_filled = self.last_filled.max(self.end);
    }
}

/// Adds up the memory for an OpenDocument file's sheets, a tag at a time. A few bytes of XML may repeat a cell billions
/// of times, so all sums saturate.
#[derive(Default)]
struct OdsSize {
    rows: Axis,
    columns: Axis,
    bytes: usize,
}

impl OdsSize {
    fn open_tag(&mut self, tag: &BytesStart<'_>) {
        match tag.name().0 {
            "table:table-row" => {
                self.rows.advance(repeats(tag, "table:number-rows-repeated"));
                self.columns.end = 0;
                self.columns.repeats = 0;
                self.bytes = self.bytes.saturating_add(ODS_ROW_BYTES);
            }
            "table:table-cell" | "table:covered-table-cell" => self.open_cell(tag),
            // This is a run of spaces.
            "text:s" => self.add_text(repeats(tag, "text:c")),
            // Any other tag may stand for one character, such as a line break.
            _ => self.add_text(1),
        }
    }

    fn open_cell(&mut self, tag: &BytesStart<'_>) {
        self.columns.advance(repeats(tag, "table:number-columns-repeated"));
        let attributes = tag.attributes_raw();
        if !attributes.contains("value") && !attributes.contains("formula") {
            return;
        }
        self.rows.mark_filled();
        self.columns.mark_filled();
        let mut text_bytes = ALLOCATION_BYTES;
        for attribute in tag.attributes().flatten() {
            if attribute.key.0.ends_with("-value") || attribute.key.0.ends_with("formula") {
                text_bytes += attribute.value.len();
            }
        }
        self.add_text(text_bytes);
    }

    /// Adds text of the current cell, which every repeat of that cell holds too.
    fn add_text(&mut self, bytes: usize) {
        let copies = self.rows.repeats.saturating_mul(self.columns.repeats).saturating_mul(ODS_TEXT_COPIES);
        self.bytes = self.bytes.saturating_add(bytes.saturating_mul(copies));
    }

    fn end_sheet(&mut self) {
        let cells = self.rows.last_filled.saturating_mul(self.columns.last_filled);
        self.bytes = self.bytes.saturating_add(cells.saturating_mul(ODS_CELL_BYTES));
        self.rows = Axis::default();
        self.columns = Axis::default();
    }
}

/// The memory that all the sheets in an OpenDocument file's `content` take.
fn ods_sheet_bytes(content: impl Read) -> quick_xml::Result<usize> {
    let mut reader = quick_xml::Reader::from_reader(BufReader::new(content));
    reader.config_mut().check_end_names = false;
    let mut buffer = Vec::new();
    let mut size = OdsSize::default();
    loop {
        buffer.clear();
        match reader.read_event_into(&mut buffer)? {
            Event::Start(tag) | Event::Empty(tag) => size.open_tag(&tag),
            Event::End(tag) if tag.name().0 == "table:table" => size.end_sheet(),
            Event::Text(text) => size.add_text(text.len()),
            // A reference such as `&amp;` is one character, of at most four bytes.
            Event::GeneralRef(_) => size.add_text(4),
            Event::Eof => return Ok(size.bytes),
            _ => {}
        }
    }
}
