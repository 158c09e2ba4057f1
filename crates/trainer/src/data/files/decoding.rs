//! Turns a file's bytes into UTF-8, in such a way that a malformed byte spoils only its own row.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use encoding_rs::{Decoder, DecoderResult, Encoding};
use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

const BUFFER_BYTES: usize = 16 << 10;
/// Stands for bytes that mean nothing in the encoding. UTF-8 never has this byte, so [`text_of`] refuses its row.
pub const MALFORMED: u8 = 0xFF;

/// Checks that a row's bytes from a [`Utf8Reader`] are text. `encoding` is named in the error.
pub fn text_of(bytes: Vec<u8>, encoding: &'static Encoding) -> Result<String, Message> {
    if bytes.contains(&0) {
        return Err(message!(
            "it has NUL bytes, so it is not text. If the file is UTF-16, add {}",
            Setting::with_value("encoding", "utf-16le")
        ));
    }
    String::from_utf8(bytes).map_err(|_| {
        message!(
            "it is not {}. Save the file as UTF-8, or name its encoding with {}, such as windows-1252, \
             windows-1251, gbk or shift_jis",
            encoding.name(),
            Setting::named("encoding")
        )
    })
}

/// Reads text as UTF-8, with [`MALFORMED`] for what cannot be decoded. Its buffer always ends with a whole character.
pub struct Utf8Reader<R> {
    bytes: R,
    decoder: Decoder,
    /// It has one byte more than the decoder is given, for a [`MALFORMED`].
    buffer: Vec<u8>,
    unread: Range<usize>,
    is_at_end: bool,
}

impl<R: BufRead> Utf8Reader<R> {
    /// A byte-order mark overrides `encoding`, and is not part of the text.
    pub fn new(bytes: R, encoding: &'static Encoding) -> Self {
        let buffer = vec![0; BUFFER_BYTES + 1];
        Self { bytes, decoder: encoding.new_decoder(), buffer, unread: 0..0, is_at_end: false }
    }
}

impl<R: BufRead> BufRead for Utf8Reader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() && !self.is_at_end {
            let bytes = self.bytes.fill_buf()?;
            let is_last = bytes.is_empty();
            let (result, read, written) =
                self.decoder.decode_to_utf8_without_replacement(bytes, &mut self.buffer[..BUFFER_BYTES], is_last);
            self.bytes.consume(read);
            self.unread = 0..written;
            self.is_at_end = is_last && result == DecoderResult::InputEmpty;
            if matches!(result, DecoderResult::Malformed(..)) {
                self.buffer[written] = MALFORMED;
                self.unread.end += 1;
            }
        }
        Ok(&self.buffer[self.unread.clone()])
    }

    fn consume(&mut self, amount: usize) {
        self.unread.start += amount;
    }
}

impl<R: BufRead> Read for Utf8Reader<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}
