//! The start of a GGUF file: its metadata, and the list of its tensors.
//!
//! No count or length in a file is trusted. Memory is taken only for bytes that have been read.

use std::io::{self, Read};
use std::path::Path;

use serde_json::{Map, Value, json};
use tightfit_store::Error as FileError;

use crate::gguf::container::ALIGNMENT;

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
/// Gemma's header has 16 MB.
const MOST_HEADER_BYTES: u64 = 256 << 20;
const MOST_TENSORS: u64 = 1 << 16;
const MOST_AXES: u32 = 4;
/// The most entries, and the most items in all lists but the vocabulary's.
const MOST_VALUES: u64 = 1 << 16;
/// A longer list has no entry for each layer, and so is of no use.
const LONGEST_KEPT_LIST: u64 = 1 << 11;
/// The most tokens, and the most merges.
const MOST_TOKENS: u64 = 1 << 22;
/// A longer text is no chat template, and so is of no use.
const LONGEST_KEPT_TEXT: u64 = 1 << 20;

const TEXT: u32 = 8;
const LIST: u32 = 9;

/// One tensor in the list.
#[derive(Debug)]
pub(super) struct TensorEntry {
    pub name: String,
    /// With the outermost axis first.
    pub shape: Vec<usize>,
    pub type_id: u32,
    /// Where its bytes start in the file.
    pub offset: u64,
}

/// The long lists that describe a tokenizer.
#[derive(Debug, Default)]
pub(super) struct Vocabulary {
    pub tokens: Vec<String>,
    pub merges: Vec<String>,
    pub scores: Vec<f32>,
    pub types: Vec<i32>,
}

#[derive(Debug, Default)]
pub(super) struct Header {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<TensorEntry>,
}

/// Why a header could not be read.
enum Fault {
    Io(io::Error),
    Invalid(String),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                Self::Invalid("it ends inside its header. Download or copy it again".into())
            }
            _ => Self::Io(error),
        }
    }
}

fn at_most(count: u64, most: u64, what: &str) -> Result<u64, Fault> {
    if count > most {
        Err(Fault::Invalid(format!("it claims {count} {what}, and at most {most} are read")))
    } else {
        Ok(count)
    }
}

struct Parser<R> {
    reader: R,
    position: u64,
    values_kept: u64,
}

impl Header {
    /// Reads exactly the header from `reader`. The tokenizer's lists are skipped, unless there is a `vocabulary` for them.
    pub fn read(reader: impl Read, path: &Path, vocabulary: Option<&mut Vocabulary>) -> Result<Self, FileError> {
        Parser { reader, position: 0, values_kept: 0 }.header(vocabulary).map_err(|fault| match fault {
            Fault::Io(cause) => FileError::Read { path: path.into(), cause },
            Fault::Invalid(reason) => FileError::Malformed { path: path.into(), format: "GGUF", reason },
        })
    }
}

impl<R: Read> Parser<R> {
    fn header(&mut self, mut vocabulary: Option<&mut Vocabulary>) -> Result<Header, Fault> {
        if self.array()? != *MAGIC {
            return Err(Fault::Invalid("it does not start with \"GGUF\"".into()));
        }
        match self.u32()? {
            2 | 3 => {}
            version if version.swap_bytes() <= 3 => {
                return Err(Fault::Invalid("it is for a big-endian machine".into()));
            }
            version => return Err(Fault::Invalid(format!("it has version {version}, and only 2 and 3 are read"))),
        }
        let tensors = at_most(self.u64()?, MOST_TENSORS, "tensors")?;
        let entries = at_most(self.u64()?, MOST_VALUES, "entries of metadata")?;

        let mut header = Header::default();
        for _ in 0..entries {
            let key = self.text()?;
            let value = match self.u32()? {
                LIST => self.list(&key, vocabulary.as_deref_mut())?,
                type_id => self.value(type_id)?,
            };
            if header.metadata.insert(key.clone(), value).is_some() {
                return Err(Fault::Invalid(format!("it has `{}` twice", key.escape_debug())));
            }
        }
        for _ in 0..tensors {
            header.tensors.push(self.tensor()?);
        }

        let alignment = header.metadata.get("general.alignment").map_or(Some(ALIGNMENT as u64), Value::as_u64);
        let Some(alignment) = alignment.filter(|alignment| alignment.is_power_of_two() && *alignment <= 1 << 30) else {
            return Err(Fault::Invalid("its `general.alignment` is not a power of two".into()));
        };
        for tensor in &mut header.tensors {
            tensor.offset = tensor.offset.saturating_add(self.position.next_multiple_of(alignment));
        }
        Ok(header)
    }

    fn tensor(&mut self) -> Result<TensorEntry, Fault> {
        let name = self.text()?;
        let axes = at_most(self.u32()?.into(), MOST_AXES.into(), "axes for a tensor")?;
        let mut shape = Vec::new();
        for _ in 0..axes {
            shape.insert(0, at_most(self.u64()?, u32::MAX.into(), "values along an axis")? as usize);
        }
        Ok(TensorEntry { name, shape, type_id: self.u32()?, offset: self.u64()? })
    }

    fn list(&mut self, key: &str, vocabulary: Option<&mut Vocabulary>) -> Result<Value, Fault> {
        let type_id = self.u32()?;
        let len = at_most(self.u64()?, MOST_TOKENS, "items in a list")?;
        let of_vocabulary = key
            .strip_prefix("tokenizer.ggml.")
            .filter(|name| ["tokens", "merges", "scores", "token_type"].contains(name));
        if of_vocabulary.is_none() && len <= LONGEST_KEPT_LIST {
            self.values_kept = at_most(self.values_kept + len, MOST_VALUES, "items in its lists")?;
            return (0..len).map(|_| self.value(type_id)).collect();
        }
        let Some((name, vocabulary)) = of_vocabulary.zip(vocabulary) else {
            return (0..len).try_for_each(|_| self.skip_value(type_id)).map(|()| Value::Null);
        };
        for _ in 0..len {
            match (name, self.value(type_id)?) {
                ("tokens", Value::String(token)) => vocabulary.tokens.push(token),
                ("merges", Value::String(merge)) => vocabulary.merges.push(merge),
                ("scores", score) if type_id != TEXT => {
                    vocabulary.scores.push(score.as_f64().unwrap_or(f64::MIN) as f32)
                }
                ("token_type", Value::Number(kind)) => vocabulary.types.push(kind.as_i64().unwrap_or(0) as i32),
                _ => return Err(Fault::Invalid(format!("its `{key}` has items of the wrong type"))),
            }
        }
        Ok(Value::Null)
    }

    fn skip_value(&mut self, type_id: u32) -> Result<(), Fault> {
        if type_id != TEXT {
            return self.value(type_id).map(drop);
        }
        let len = self.u64()?;
        self.copy(len, &mut io::sink())
    }

    fn value(&mut self, type_id: u32) -> Result<Value, Fault> {
        Ok(match type_id {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            // By way of its digits, 1e-5 stays that in a config.
            6 => number(f32::from_le_bytes(self.array()?).to_string().parse().unwrap_or(f64::NAN)),
            7 => (self.array()? != [0]).into(),
            TEXT => match self.u64()? {
                len @ ..=LONGEST_KEPT_TEXT => self.text_of(len)?.into(),
                // Whatever wants a text there refuses this.
                len => self.copy(len, &mut io::sink()).map(|()| json!({"bytes_of_text": len}))?,
            },
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => number(f64::from_le_bytes(self.array()?)),
            other => return Err(Fault::Invalid(format!("its metadata has a value of type {other} where none can be"))),
        })
    }

    fn text(&mut self) -> Result<String, Fault> {
        let len = at_most(self.u64()?, u16::MAX.into(), "bytes for a name")?;
        self.text_of(len)
    }

    fn text_of(&mut self, len: u64) -> Result<String, Fault> {
        let mut bytes = Vec::new();
        self.copy(len, &mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    fn copy(&mut self, len: u64, out: &mut impl io::Write) -> Result<(), Fault> {
        self.position = at_most(self.position.saturating_add(len), MOST_HEADER_BYTES, "bytes of header")?;
        let mut piece = [0; 256];
        for start in (0..len).step_by(piece.len()) {
            let piece = &mut piece[..(len - start).min(256) as usize];
            self.reader.read_exact(piece)?;
            out.write_all(piece)?;
        }
        Ok(())
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let mut bytes = [0; N];
        self.copy(N as u64, &mut bytes.as_mut_slice())?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32, Fault> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Fault> {
        self.array().map(u64::from_le_bytes)
    }
}

/// JSON has no NaN or infinity, and a null would count as absent, so those become text.
fn number(value: f64) -> Value {
    if value.is_finite() { value.into() } else { value.to_string().into() }
}
