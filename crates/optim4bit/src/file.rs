//! The whole state as a safetensors file: a tensor of bytes for each parameter, and the rest as JSON in the metadata.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tightfit_store::Error as FileError;
use tightfit_store::internal::{AtomicFile, Dtype, Header, TensorInfo, TensorWriter};

use crate::identity::Owner;
use crate::parameter::Parameter;
use crate::{Adam, Error, Settings, span};

const VERSION: &str = "2";
/// Files of the first version have no checksum, and no split blocks.
const FIRST_VERSION: &str = "1";
const VERSION_KEY: &str = "tightfit.optim4bit.format_version";
const CONTENTS_KEY: &str = "tightfit.optim4bit";
const CHECKSUM_KEY: &str = "tightfit.optim4bit.crc32";
/// What errors call a state that is read from anything but a file of its own.
pub(crate) const UNNAMED: &str = "the optimizer's state";
const TENSOR_SUFFIX: &str = ".moments";

/// The JSON in the metadata, which holds everything but the moments.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Contents<'a> {
    groups: Cow<'a, [Settings]>,
    parameters: Cow<'a, [Parameter]>,
}

fn tensor_name(parameter: &Parameter) -> String {
    format!("{}{TENSOR_SUFFIX}", parameter.name)
}

/// Where an optimizer's moments are kept, by each parameter's index.
pub(crate) trait MomentStore {
    /// The moments of `parameter`.
    fn get<'a>(&'a mut self, index: usize, parameter: &'a Parameter) -> Result<&'a [u8], Error>;

    /// Takes care of the moments that have just been read into `parameter`.
    fn put(&mut self, index: usize, parameter: &mut Parameter) -> Result<(), Error>;
}

/// Each parameter holds its own moments.
struct InMemory;

impl MomentStore for InMemory {
    fn get<'a>(&'a mut self, _: usize, parameter: &'a Parameter) -> Result<&'a [u8], Error> {
        Ok(&parameter.state)
    }

    fn put(&mut self, _: usize, _: &mut Parameter) -> Result<(), Error> {
        Ok(())
    }
}

/// The CRC-32 of the JSON and then of each parameter's moments, in eight hexadecimal digits.
fn checksum(contents: &str, parameters: &[Parameter], moments: &mut dyn MomentStore) -> Result<String, Error> {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(contents.as_bytes());
    for (index, parameter) in parameters.iter().enumerate() {
        hasher.update(moments.get(index, parameter)?);
    }
    Ok(format!("{:08x}", hasher.finalize()))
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

    /// Writes the same bytes as [`save`](Self::save) to any writer.
    ///
    /// # Errors
    /// If the writer fails.
    pub fn write_to(&self, out: impl Write) -> io::Result<()> {
        self.write(out, &mut InMemory)
    }

    pub(crate) fn write(&self, out: impl Write, moments: &mut dyn MomentStore) -> io::Result<()> {
        let contents = Contents { groups: Cow::Borrowed(&self.groups), parameters: Cow::Borrowed(&self.parameters) };
        let contents = serde_json::to_string(&contents)?;
        let mut tensors = Vec::new();
        for parameter in &self.parameters {
            let bytes = self.groups[parameter.group].precision.footprint(parameter.len).map_err(io::Error::other)?;
            tensors.push(TensorInfo::new(tensor_name(parameter), Dtype::U8, &[bytes]));
        }
        let checksum = checksum(&contents, &self.parameters, moments).map_err(io::Error::other)?;
        let metadata = [(VERSION_KEY, VERSION), (CONTENTS_KEY, &contents), (CHECKSUM_KEY, &checksum)];
        let mut writer = TensorWriter::new(out, tensors, &metadata)?;
        for (index, parameter) in self.parameters.iter().enumerate() {
            writer.write_all(moments.get(index, parameter).map_err(io::Error::other)?)?;
        }
        writer.finish()?;
        Ok(())
    }

    /// Reads what [`save`](Self::save) wrote. Its steps then equal those of the saved optimizer, bit for bit.
    ///
    /// # Errors
    /// If the file cannot be read, is of a newer version, or has changed since it was written.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let file = File::open(path).map_err(FileError::reading(path))?;
        Self::read(BufReader::new(file), path, &mut InMemory)
    }

    /// Does what [`load`](Self::load) does with any reader, which is left just after the state.
    ///
    /// # Errors
    /// If the reader fails, or the state is of a newer version or has changed since it was written.
    pub fn read_from(reader: impl Read) -> Result<Self, Error> {
        Self::read(reader, Path::new(UNNAMED), &mut InMemory)
    }

    pub(crate) fn read(mut reader: impl Read, path: &Path, moments: &mut dyn MomentStore) -> Result<Self, Error> {
        let header = Header::read(&mut reader, path)?;
        let is_first_version = match header.metadata(VERSION_KEY) {
            Some(VERSION) => false,
            Some(FIRST_VERSION) => true,
            Some(other) => {
                return Err(malformed(
                    path,
                    format!("its format version is {other}, not {VERSION}. Use a newer tightfit"),
                ));
            }
            None => return Err(malformed(path, "it has no format version")),
        };
        let json = header.metadata(CONTENTS_KEY).unwrap_or_default();
        let contents: Contents<'_> = serde_json::from_str(json).map_err(|error| malformed(path, error))?;
        let mut adam = Self::without_moments(contents, &header).map_err(|error| malformed(path, error))?;

        for tensor in header.tensors() {
            let index = tensor.name().strip_suffix(TENSOR_SUFFIX).and_then(|name| adam.by_name.get(name));
            let Some(&index) = index else {
                return Err(malformed(path, format!("tensor `{}` belongs to no parameter", tensor.name())));
            };
            let parameter = &mut adam.parameters[index];
            parameter.state = read_tensor(&mut reader, tensor, path)?;
            if !is_usable(parameter, &adam.groups[parameter.group], is_first_version) {
                let name = &parameter.name;
                return Err(malformed(
                    path,
                    format!("the moments of `{name}` are not finite, or the second is negative"),
                ));
            }
            moments.put(index, parameter)?;
        }
        match header.metadata(CHECKSUM_KEY) {
            None if is_first_version => Ok(adam),
            Some(stored) if stored == checksum(json, &adam.parameters, moments)? => Ok(adam),
            _ => Err(malformed(path, "it is damaged, as its bytes do not match its checksum. Use another copy")),
        }
    }

    /// Builds the optimizer with empty moments, and checks that every size agrees with the header.
    fn without_moments(contents: Contents<'_>, header: &Header) -> Result<Self, Box<dyn std::error::Error>> {
        if contents.groups.is_empty() {
            return Err("it has no group".into());
        }
        let mut adam = Self::without_groups(Owner::UNKNOWN);
        for &settings in contents.groups.iter() {
            adam.add_group(settings)?;
        }
        for parameter in contents.parameters.into_owned() {
            let Some(settings) = adam.groups.get(parameter.group) else {
                return Err(format!("it has no group number {}", parameter.group).into());
            };
            let needed_bytes = settings.precision.footprint(parameter.len)?;
            parameter.formats.validate()?;
            let name = tensor_name(&parameter);
            let stored_bytes = header.get(&name).map(TensorInfo::bytes);
            if stored_bytes != Some(needed_bytes) || !parameter.has_room_for(parameter.formats, settings) {
                return Err(format!("tensor `{name}` is missing, or not of the size that its formats need").into());
            }
            adam.insert(parameter)?;
        }
        Ok(adam)
    }
}

pub(crate) fn malformed(path: &Path, reason: impl ToString) -> Error {
    FileError::Malformed { path: path.into(), format: "tightfit's optimizer", reason: reason.to_string() }.into()
}

/// Reads the bytes of the tensor that comes next.
fn read_tensor(reader: &mut impl Read, tensor: &TensorInfo, path: &Path) -> Result<Vec<u8>, FileError> {
    let expected = tensor.bytes() as u64;
    // The buffer grows with what really arrives, so a false header cannot claim memory.
    let mut bytes = Vec::new();
    reader.take(expected).read_to_end(&mut bytes).map_err(FileError::reading(path))?;
    bytes.shrink_to_fit();
    let actual = bytes.len() as u64;
    if actual < expected {
        let inside = format!("tensor `{}`", tensor.name());
        return Err(FileError::CutOff { path: path.into(), inside, expected, actual });
    }
    Ok(bytes)
}

/// Whether the moments that were read for `parameter` are ones that a step can use.
fn is_usable(parameter: &Parameter, settings: &Settings, is_first_version: bool) -> bool {
    let stride = parameter.stride(settings);
    // What now marks a split block was a negative scale in the first version.
    if is_first_version && span::has_split(parameter.formats, &parameter.state, stride, parameter.len) {
        return false;
    }
    span::has_valid_moments(parameter.formats, &parameter.state, stride, parameter.len)
}
