//! The memory that the library will take for a spreadsheet. The file is packed XML, so its own size says nothing.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use quick_xml::events::{BytesStart, Event};
use zip::ZipArchive;

use super::damaged;
use crate::data::allowance::Allowance;

/// The XML of a row or of a shared string is held by the parser, unescaped, and copied into cells.
const XML_COPIES: usize = 5;
/// A shared string's place in their list and in the heap, for each of its four tags.
const STRING_TAG_BYTES: usize = 16;
/// A style, a sheet or a name is one tag.
const SETTING_TAG_BYTES: usize = 512;
/// A cell of an OpenDocument sheet is held as it is parsed, in the sheet's rectangle and in a copy of that, and so is
/// its formula.
const ODS_CELL_BYTES: usize = 144;
const ODS_TEXT_COPIES: usize = 3;
/// What the allocator adds to each text.
const ALLOCATION_BYTES: usize = 24;
const WHAT: &str = "opening the spreadsheet";
const REMEDY: &str = "Save it as CSV, which is read a row at a time";

#[derive(Default)]
struct XmlSize {
    bytes: usize,
    tags: usize,
    /// The most bytes in a row or in a shared string.
    longest_item: usize,
}

/// Measures a part without holding it, and stops once `cost` of it is more than `most`.
fn cost_of(part: impl Read, most: usize, cost: impl Fn(&XmlSize) -> usize) -> io::Result<usize> {
    const ITEM_ENDS: [&[u8; 4]; 3] = [b"row>", b"/si>", b":si>"];
    let mut part = BufReader::new(part);
    let mut size = XmlSize::default();
    let mut last_four = 0_u32;
    let mut item_bytes = 0;
    loop {
        let buffer = part.fill_buf().map_err(damaged)?;
        if buffer.is_empty() || cost(&size) > most {
            return Ok(cost(&size));
        }
        for &byte in buffer {
            last_four = last_four << 8 | u32::from(byte);
            size.tags += usize::from(byte == b'<');
            item_bytes = if byte == b'>' && ITEM_ENDS.contains(&&last_four.to_be_bytes()) { 0 } else { item_bytes + 1 };
            size.longest_item = size.longest_item.max(item_bytes);
        }
        let len = buffer.len();
        size.bytes += len;
        part.consume(len);
    }
}

/// Measuring goes on beyond what is left, so that the refusal can say what is needed, but not without end.
fn worth_measuring(allowance: &Allowance) -> usize {
    allowance.left().saturating_add(1 << 30)
}

fn archive_to_measure<'a>(file: &'a File, allowance: &Allowance) -> Option<ZipArchive<BufReader<&'a File>>> {
    // The library has the better words for what is no archive, such as a workbook with a password.
    if allowance.is_bounded() { ZipArchive::new(BufReader::new(file)).ok() } else { None }
}

/// Shared strings and styles are held whole, and sheets a row at a time.
pub(super) fn hold_xlsx(file: &File, allowance: &Allowance) -> io::Result<()> {
    let Some(mut archive) = archive_to_measure(file, allowance) else { return Ok(()) };
    let most = worth_measuring(allowance);
    let mut held_bytes = 0;
    let mut row_bytes = 0;
    for index in 0..archive.len() {
        let part = archive.by_index(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(part.name_raw()).to_lowercase();
        if name.ends_with("sharedstrings.xml") {
            let cost = |size: &XmlSize| size.bytes + STRING_TAG_BYTES * size.tags + XML_COPIES * size.longest_item;
            held_bytes += cost_of(part, most, cost)?;
        } else if ["styles.xml", "workbook.xml", "theme1.xml", ".rels"].iter().any(|end| name.ends_with(end)) {
            held_bytes += cost_of(part, most, |size| size.bytes + SETTING_TAG_BYTES * size.tags)?;
        } else if name.contains("worksheets") {
            row_bytes = row_bytes.max(cost_of(part, most, |size| XML_COPIES * size.longest_item)?);
        }
    }
    Ok(allowance.hold_for_file(held_bytes + row_bytes, WHAT, REMEDY)?)
}

/// Every sheet is held whole, as a rectangle, with each repeated row and cell written out.
pub(super) fn hold_ods(file: &File, allowance: &Allowance) -> io::Result<()> {
    const CONTENT: &str = "content.xml";
    let Some(mut archive) = archive_to_measure(file, allowance) else { return Ok(()) };
    let content = archive.by_name(CONTENT).map_err(damaged)?;
    let row_bytes = cost_of(content, worth_measuring(allowance), |size| XML_COPIES * size.longest_item)?;
    allowance.hold_for_file(row_bytes, WHAT, REMEDY)?;
    let sheet_bytes = ods_sheet_bytes(archive.by_name(CONTENT).map_err(damaged)?).map_err(damaged)?;
    Ok(allowance.hold_for_file(row_bytes.saturating_add(sheet_bytes), WHAT, REMEDY)?)
}

/// The number in an attribute that says how often something is repeated.
fn repeats(tag: &BytesStart<'_>, attribute: &str) -> usize {
    let attribute = tag.try_get_attribute(attribute).ok().flatten();
    attribute.and_then(|attribute| attribute.value.parse::<u32>().ok()).unwrap_or(1) as usize
}

/// How far the cells with values reach along the rows or the columns.
#[derive(Default)]
struct Reach {
    /// Where the present row or cell ends.
    end: usize,
    repeats: usize,
    last_filled: usize,
}

impl Reach {
    fn advance(&mut self, repeats: usize) {
        self.end = self.end.saturating_add(repeats);
        self.repeats = repeats;
    }

    fn fill(&mut self) {
        self.last_filled = self.last_filled.max(self.end);
    }
}

fn ods_sheet_bytes(content: impl Read) -> quick_xml::Result<usize> {
    let mut reader = quick_xml::Reader::from_reader(BufReader::new(content));
    reader.config_mut().check_end_names = false;
    let mut buffer = Vec::new();
    let mut rows = Reach::default();
    let mut columns = Reach::default();
    let mut total = 0_usize;
    loop {
        buffer.clear();
        let mut text_bytes = 0;
        match reader.read_event_into(&mut buffer)? {
            Event::Start(tag) | Event::Empty(tag) => match tag.name().0 {
                "table:table-row" => {
                    rows.advance(repeats(&tag, "table:number-rows-repeated"));
                    columns.end = 0;
                    columns.repeats = 0;
                    total = total.saturating_add(4 * size_of::<usize>());
                }
                "table:table-cell" | "table:covered-table-cell" => {
                    columns.advance(repeats(&tag, "table:number-columns-repeated"));
                    let attributes = tag.attributes_raw();
                    if attributes.contains("value") || attributes.contains("formula") {
                        rows.fill();
                        columns.fill();
                        let texts = tag.attributes().flatten().filter(|attribute| {
                            attribute.key.0.ends_with("-value") || attribute.key.0.ends_with("formula")
                        });
                        text_bytes = ALLOCATION_BYTES + texts.map(|attribute| attribute.value.len()).sum::<usize>();
                    }
                }
                "text:s" => text_bytes = repeats(&tag, "text:c"),
                _ => text_bytes = 1,
            },
            Event::End(tag) if tag.name().0 == "table:table" => {
                let area = rows.last_filled.saturating_mul(columns.last_filled);
                total = total.saturating_add(area.saturating_mul(ODS_CELL_BYTES));
                rows = Reach::default();
                columns = Reach::default();
            }
            Event::Text(text) => text_bytes = text.len(),
            Event::GeneralRef(_) => text_bytes = 4,
            Event::Eof => return Ok(total),
            _ => {}
        }
        let copies = rows.repeats.saturating_mul(columns.repeats).saturating_mul(ODS_TEXT_COPIES);
        total = total.saturating_add(text_bytes.saturating_mul(copies));
    }
}
