//! From bytes to UTF-8. Nothing is guessed: the encoding is what a byte-order mark or the user says.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use tightfit_planner::{Message, Setting, message};

use crate::Error;

const BUFFER_BYTES: usize = 16 << 10;
/// Stands for bytes that mean nothing in the encoding. UTF-8 never has it, so their row is found and refused.
const MALFORMED: u8 = 0xFF;

pub(super) fn encoding_named(name: Option<&str>) -> Result<&'static Encoding, Error> {
    let Some(name) = name else { return Ok(UTF_8) };
    // Python's names for these are not the web's.
    let label = match name.to_lowercase().replace('_', "-").as_str() {
        "utf-8-sig" => "utf-8",
        "latin-1" => "latin1",
        "cp932" => "shift_jis",
        "cp936" => "gbk",
        "cp949" => "euc-kr",
        "cp950" => "big5",
        _ => name,
    };
    Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| Error::Setting {
        option: "encoding",
        value: format!("{name:?}"),
        needed: "an encoding such as utf-8, windows-1252, windows-1251, gbk, big5, shift_jis, euc-kr or utf-16le",
    })
}

/// A row of what [`Decoded`] gave, if it is text.
pub(super) fn text_of(bytes: Vec<u8>, encoding: &'static Encoding) -> Result<String, Message> {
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

/// A file's text, without its byte-order mark. Its buffer always ends with a whole character.
pub(super) struct Decoded<R> {
    bytes: R,
    decoder: Decoder,
    buffer: Vec<u8>,
    unread: Range<usize>,
    is_over: bool,
}

impl<R: BufRead> Decoded<R> {
    pub fn new(bytes: R, encoding: &'static Encoding) -> Self {
        Self { bytes, decoder: encoding.new_decoder(), buffer: vec![0; BUFFER_BYTES + 1], unread: 0..0, is_over: false }
    }
}

impl<R: BufRead> BufRead for Decoded<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() && !self.is_over {
            let bytes = self.bytes.fill_buf()?;
            let is_last = bytes.is_empty();
            let (result, read, written) =
                self.decoder.decode_to_utf8_without_replacement(bytes, &mut self.buffer[..BUFFER_BYTES], is_last);
            self.bytes.consume(read);
            self.unread = 0..written;
            self.is_over = is_last && result == DecoderResult::InputEmpty;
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

impl<R: BufRead> Read for Decoded<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}
