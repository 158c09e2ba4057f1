//! Chooses the encoding of each text file.
//!
//! The user names one encoding for all of a command's files, and some of those may be UTF-8 nevertheless. Most
//! encodings give every byte a meaning, so reading such a file in them would garble it without an error. A file that is
//! valid UTF-8 from start to end is therefore read as that. Text in another encoding is almost never valid UTF-8,
//! though a single word of it can be, which is why the whole file decides and not each row.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufRead, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

use super::decoding::{MALFORMED, Utf8Reader};
use super::unpacked;
use crate::{Error, Reading};

/// A file is plainly not UTF-8 once it has this many malformed sequences, and more of them than valid ones.
const ENOUGH_MALFORMED: usize = 1000;

/// The encoding that the user has named, and what has come of it.
pub struct EncodingSetting {
    named: &'static Encoding,
    /// Where a pipe is copied to, so that it can be read twice.
    temporary_folder: PathBuf,
    warnings: RefCell<Vec<Message>>,
}

/// How a file looks if it is taken for UTF-8.
#[derive(Default)]
struct Utf8Counts {
    /// Valid characters beyond ASCII.
    non_ascii: usize,
    malformed: usize,
    /// Whether it has control bytes below a tab, which text does not have unless it is UTF-16.
    has_low_bytes: bool,
}

impl EncodingSetting {
    pub fn new(reading: &Reading) -> Result<Self, Error> {
        Ok(Self {
            named: reading.encoding.as_deref().map_or(Ok(UTF_8), encoding_named)?,
            temporary_folder: reading.folder.clone(),
            warnings: RefCell::default(),
        })
    }

    /// The encoding that the user has named, or else UTF-8.
    pub fn named(&self) -> &'static Encoding {
        self.named
    }

    /// What the user should know about the files so far.
    pub fn take_warnings(&self) -> Vec<Message> {
        self.warnings.take()
    }

    /// The encoding to read `file` in, unless it has a byte-order mark. A pipe is replaced with a copy of its bytes.
    pub fn for_file(&self, path: &Path, file: &mut File) -> io::Result<&'static Encoding> {
        if self.named == UTF_8 {
            return Ok(UTF_8);
        }
        if !file.metadata()?.is_file() {
            *file = self.copy_of_pipe(file)?;
        }
        let start = file.stream_position()?;
        let counts = Utf8Counts::of(unpacked(path, &*file));
        file.seek(SeekFrom::Start(start))?;
        let Some(counts) = counts else { return Ok(self.named) };

        let path = path.display();
        let setting = Setting::with_value("encoding", self.named.name().to_lowercase());
        let mut warnings = self.warnings.borrow_mut();
        if counts.is_garbled_by(self.named) {
            warnings.push(message!("{path} is valid UTF-8, so it is read as that in spite of {}", setting));
            return Ok(UTF_8);
        }
        if counts.malformed > 0 && counts.non_ascii > counts.malformed {
            warnings.push(message!(
                "much of {path} is UTF-8, and {} garbles that part. Save the whole file in one encoding",
                setting
            ));
        }
        Ok(self.named)
    }

    fn copy_of_pipe(&self, pipe: &mut File) -> io::Result<File> {
        let mut copy_all = || -> io::Result<File> {
            let mut copy = tempfile::tempfile_in(&self.temporary_folder)?;
            io::copy(pipe, &mut copy)?;
            copy.rewind()?;
            Ok(copy)
        };
        copy_all().map_err(|cause| {
            let folder = self.temporary_folder.display();
            io::Error::other(format!("it cannot be copied into {folder} to check its encoding: {cause}"))
        })
    }
}

impl Utf8Counts {
    /// It is `None` if a byte-order mark settles the encoding. An error only ends the count, as reading the rows will
    /// meet it again and report it in its place.
    fn of(mut bytes: impl BufRead) -> Option<Self> {
        if Encoding::for_bom(bytes.fill_buf().ok()?).is_some() {
            return None;
        }
        let mut text = Utf8Reader::new(bytes, UTF_8);
        let mut counts = Self::default();
        while let Ok(buffer) = text.fill_buf()
            && !buffer.is_empty()
        {
            for &byte in buffer {
                match byte {
                    MALFORMED => counts.malformed += 1,
                    // Only the first byte of a character starts with two set bits.
                    0xC0.. => counts.non_ascii += 1,
                    ..b'\t' => counts.has_low_bytes = true,
                    _ => {}
                }
            }
            let len = buffer.len();
            text.consume(len);
            if counts.malformed >= ENOUGH_MALFORMED && counts.malformed > counts.non_ascii {
                break;
            }
        }
        Some(counts)
    }

    /// Whether the file is UTF-8, and would give another text in `encoding`.
    fn is_garbled_by(&self, encoding: &'static Encoding) -> bool {
        if self.malformed > 0 {
            return false;
        }
        // UTF-16 garbles even plain ASCII.
        if encoding == UTF_16LE || encoding == UTF_16BE { !self.has_low_bytes } else { self.non_ascii > 0 }
    }
}

fn encoding_named(name: &str) -> Result<&'static Encoding, Error> {
    // Python's names for these differ from the web's.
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
