//! A text file as UTF-8, and its numbered lines.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// The most bytes in one row.
pub(crate) const MOST_ROW_BYTES: usize = 16 << 20;
pub(crate) const TOO_LONG: &str = "it is longer than 16 MiB. Split it";

/// The encoding of a file with no byte-order mark, unless it is UTF-8. A file with any UTF-8 beyond ASCII is that,
/// so that one damaged row does not garble the others.
fn encoding_of(file: &mut (impl Read + Seek)) -> io::Result<Option<&'static Encoding>> {
    const PIECE: u64 = 1 << 16;
    let (mut bytes, mut is_invalid) = (Vec::new(), false);
    for start in (0..).step_by(PIECE as usize) {
        bytes.clear();
        // Pieces overlap, so that every character is whole in one.
        file.seek(SeekFrom::Start(start))?;
        file.by_ref().take(PIECE + 3).read_to_end(&mut bytes)?;
        match bytes[..] {
            [1..=255, 0, ..] if start == 0 => return Ok(Some(UTF_16LE)),
            [0, 1..=255, ..] if start == 0 => return Ok(Some(UTF_16BE)),
            [] => break,
            _ if bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii()) => return Ok(None),
            _ => is_invalid |= !bytes.is_ascii(),
        }
    }
    Ok(is_invalid.then_some(WINDOWS_1252))
}

/// A file's text, and whether it was taken for Windows-1252. One that cannot seek, such as a pipe, needs a byte-order
/// mark to be anything but UTF-8.
pub(crate) fn decoded<'a>(mut file: impl Read + Seek + 'a) -> io::Result<(impl BufRead + 'a, bool)> {
    let (mut start, mut encoding) = (Vec::new(), None);
    if file.rewind().is_ok() {
        file.by_ref().take(3).read_to_end(&mut start)?;
        encoding = if Encoding::for_bom(&start).is_some() { None } else { encoding_of(&mut file)? };
        file.rewind()?;
    }
    let reader = DecodeReaderBytesBuilder::new().encoding(encoding).utf8_passthru(true).strip_bom(true).build(file);
    Ok((BufReader::new(reader), encoding == Some(WINDOWS_1252)))
}

/// A line with its number. It ends in `\n` if it had any line ending, and is an error if it is not text.
#[derive(Clone, Debug)]
pub(crate) struct Line {
    pub number: usize,
    pub text: Result<String, &'static str>,
}

pub(crate) struct Lines<R> {
    reader: R,
    number: usize,
}

impl<R: BufRead> Lines<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, number: 0 }
    }

    pub fn next(&mut self) -> io::Result<Option<Line>> {
        let mut bytes = Vec::new();
        loop {
            let buffer = self.reader.fill_buf()?;
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let (len, ending) = (end.unwrap_or(buffer.len()), end.map(|end| buffer[end]));
            if bytes.len() + len > MOST_ROW_BYTES {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidData,
                    format!("line {}: {TOO_LONG}", self.number + 1),
                ));
            }
            bytes.extend(&buffer[..len]);
            self.reader.consume(len + usize::from(ending.is_some()));
            if ending == Some(b'\r') && self.reader.fill_buf()?.first() == Some(&b'\n') {
                self.reader.consume(1);
            }
            bytes.extend(ending.map(|_| b'\n'));
            if ending.is_some() || len == 0 {
                break;
            }
        }
        if bytes.is_empty() {
            return Ok(None);
        }
        self.number += 1;
        // Files that were joined have their marks inside.
        let text = match String::from_utf8(bytes) {
            Ok(text) if text.contains('\0') => Err("it has NUL bytes, so it is not text"),
            Ok(text) => Ok(text.strip_prefix('\u{FEFF}').map(String::from).unwrap_or(text)),
            Err(_) => Err("it is not UTF-8, as the rest of the file is. Save the file as UTF-8"),
        };
        Ok(Some(Line { number: self.number, text }))
    }
}
