//! The whole state as a safetensors file: a tensor of bytes for each parameter, and the rest as JSON in the metadata.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tightfit_store::{AtomicFile, Dtype, Error as FileError, Header, TensorInfo, TensorWriter};

use crate::identity::Owner;
use crate::parameter::Parameter;
use crate::{Adam, Error, Settings, update};

const VERSION: &str = "2";
/// It has no checksum, and no split blocks.
const FIRST_VERSION: &str = "1";
const VERSION_KEY: &str = "tightfit.optim4bit.format_version";
const CONTENTS_KEY: &str = "tightfit.optim4bit";
const CHECKSUM_KEY: &str = "tightfit.optim4bit.crc32";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Contents<'a> {
    groups: Cow<'a, [Settings]>,
    parameters: Cow<'a, [Parameter]>,
}

fn tensor_name(parameter: &Parameter) -> String {
    format!("{}.moments", parameter.name)
}

/// The CRC-32 of the JSON and then of each parameter's moments, in eight hexadecimal digits.
fn checksum(contents: &str, parameters: &[Parameter]) -> String {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(contents.as_bytes());
    for parameter in parameters {
        hasher.update(&parameter.state);
    }
    format!("{:08x}", hasher.finalize())
}

impl Adam {
    /// Writes the whole state, settings included. The file appears whole or not at all.
    ///
    /// # Errors
    /// If it cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let mut file = AtomicFile::create(path.as_ref())?;
        self.write_to(&mut file).map_err(FileError::writing(path.as_ref()))?;
        Ok(file.commit()?)
    }

    /// Like [`save`](Self::save), to any writer.
    ///
    /// # Errors
    /// Those of the writer.
    pub fn write_to(&self, out: impl Write) -> io::Result<()> {
        let contents =
            serde_json::to_string(&Contents { groups: (&self.groups).into(), parameters: (&self.parameters).into() })?;
        let tensors = self
            .parameters
            .iter()
            .map(|parameter| TensorInfo::new(tensor_name(parameter), Dtype::U8, &[parameter.state.len()]));
        let checksum = checksum(&contents, &self.parameters);
        let metadata = [(VERSION_KEY, VERSION), (CONTENTS_KEY, &contents), (CHECKSUM_KEY, &checksum)];
        let mut writer = TensorWriter::new(out, tensors, &metadata)?;
        self.parameters.iter().try_for_each(|parameter| writer.write_all(&parameter.state))?;
        writer.finish().map(drop)
    }

    /// Reads what [`save`](Self::save) wrote. Its steps then equal those of the saved optimizer, bit for bit.
    ///
    /// # Errors
    /// If the file cannot be read, is of a newer version, or has changed since it was written.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        Self::read(BufReader::new(File::open(path).map_err(FileError::reading(path))?), path)
    }

    /// Like [`load`](Self::load), from any reader, which is left just after the state.
    ///
    /// # Errors
    /// As [`load`](Self::load).
    pub fn read_from(reader: impl Read) -> Result<Self, Error> {
        Self::read(reader, Path::new("the optimizer's state"))
    }

    fn read(mut reader: impl Read, path: &Path) -> Result<Self, Error> {
        let malformed = |reason: String| {
            Error::from(FileError::Malformed { path: path.into(), format: "tightfit's optimizer", reason })
        };
        let header = Header::read(&mut reader, path)?;
        let is_first_version = match header.metadata(VERSION_KEY) {
            Some(VERSION) => false,
            Some(FIRST_VERSION) => true,
            Some(other) => {
                return Err(malformed(format!("its format version is {other}, not {VERSION}. Use a newer tightfit")));
            }
            None => return Err(malformed("it has no format version".into())),
        };
        let json = header.metadata(CONTENTS_KEY).unwrap_or_default();
        let contents: Contents<'_> = serde_json::from_str(json).map_err(|error| malformed(error.to_string()))?;
        let mut adam = Self::described_by(contents, &header).map_err(|error| malformed(error.to_string()))?;

        for tensor in header.tensors() {
            let index = tensor.name().strip_suffix(".moments").and_then(|name| adam.by_name.get(name));
            let index =
                index.ok_or_else(|| malformed(format!("tensor `{}` belongs to no parameter", tensor.name())))?;
            let parameter = &mut adam.parameters[*index];
            // The buffer grows with what really arrives, so a false header cannot claim memory.
            reader
                .by_ref()
                .take(tensor.bytes() as u64)
                .read_to_end(&mut parameter.state)
                .map_err(FileError::reading(path))?;
            parameter.state.shrink_to_fit();
            let (expected, actual) = (tensor.bytes() as u64, parameter.state.len() as u64);
            if actual < expected {
                return Err(FileError::CutOff {
                    path: path.into(),
                    inside: format!("tensor `{}`", tensor.name()),
                    expected,
                    actual,
                }
                .into());
            }
            let state = (&parameter.state[..], parameter.pitch(&adam.groups[parameter.group]));
            // What marks a split block was a negative scale in the first version.
            let is_negative = is_first_version && update::has_split(parameter.formats, state, parameter.len);
            if is_negative || !update::is_sound(parameter.formats, state, parameter.len) {
                return Err(malformed(format!(
                    "the moments of `{}` are not finite, or the second is negative",
                    parameter.name
                )));
            }
        }
        match header.metadata(CHECKSUM_KEY) {
            None if is_first_version => Ok(adam),
            Some(stored) if stored == checksum(json, &adam.parameters) => Ok(adam),
            _ => Err(malformed("it is damaged, as its bytes do not match its checksum. Use another copy".into())),
        }
    }

    /// The optimizer without its moments, once every size is known to agree with the header.
    fn described_by(contents: Contents<'_>, header: &Header) -> Result<Self, Box<dyn std::error::Error>> {
        if contents.groups.is_empty() {
            return Err("it has no group".into());
        }
        let mut adam = Self::without_groups(Owner::UNKNOWN);
        contents.groups.iter().try_for_each(|&settings| adam.add_group(settings).map(drop))?;
        for parameter in contents.parameters.into_owned() {
            let settings = adam
                .groups
                .get(parameter.group)
                .ok_or_else(|| format!("it has no group number {}", parameter.group))?;
            let bytes = settings.precision.footprint(parameter.len)?;
            parameter.formats.iter().try_for_each(|format| format.validate())?;
            if header.get(&tensor_name(&parameter)).map(TensorInfo::bytes) != Some(bytes)
                || !parameter.has_room_for(parameter.formats, settings)
            {
                return Err(format!(
                    "tensor `{}` is missing, or not of the size that its formats need",
                    tensor_name(&parameter)
                )
                .into());
            }
            adam.insert(parameter)?;
        }
        Ok(adam)
    }
}
