//! A checkpoint of a run, in one file, so that one rename replaces it whole.
//!
//! It is two safetensors files end to end: the trained tensors, with the run's state as metadata, and the optimizer.
//! The order of the rows and the schedule follow from the step.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tightfit_optim4bit::Adam;
use tightfit_planner::Job;
use tightfit_store::{AtomicFile, Dtype, Error as FileError, Header, TensorInfo, TensorWriter};

use crate::parameters::Parameters;
use crate::{Error, Peers, Settings};

const VERSION: &str = "1";
const VERSION_KEY: &str = "tightfit.checkpoint.format_version";
const STATE_KEY: &str = "tightfit.checkpoint";
/// What may differ when a run goes on: how it is carried out, and its rate and length.
const MAY_CHANGE: [&str; 8] =
    ["micro_batch", "checkpointing", "streaming", "threads", "length", "learning_rate", "schedule", "warmup_steps"];
/// The first of those, which may also differ among a run's processes.
const MEANS: &[&str] = MAY_CHANGE.split_at(4).0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct State {
    pub steps_done: usize,
    pub skips: usize,
    /// Fingerprints.
    pub base: u64,
    pub data: u64,
    pub job: Job,
    pub settings: Settings,
    pub notes: Value,
}

/// A checkpoint whose state has been read. [`Trainer::resume`](crate::Trainer::resume) reads the rest.
#[derive(Clone, Debug)]
pub struct SavedRun {
    path: PathBuf,
    pub(crate) state: State,
}

fn damaged(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::content(path, format!("it is damaged: {problem}. Remove it to start afresh"))
}

/// The first setting that differs and may not, as its option with the old and the new value.
fn difference(old: &Value, new: &Value, free: &[&str]) -> Option<String> {
    let mut fields = new.as_object()?.iter().filter(|(name, _)| !free.contains(&name.as_str()));
    fields.find_map(|(name, value)| match &old[name] {
        before if before == value => None,
        before if before.is_object() && value.is_object() => difference(before, value, free),
        _ if name == "shuffle" => Some("--no-shuffle has changed".into()),
        before => Some(format!("--{} was {before}, and is now {value}", name.replace('_', "-"))),
    })
}

impl State {
    /// The first thing that makes these arguments another run. Options that are `free` do not.
    fn change(&self, (job, settings): (&Job, &Settings), [base, data]: [u64; 2], free: &[&str]) -> Option<String> {
        let change = (base != self.base).then(|| "the base model has changed".into());
        change
            .or_else(|| difference(&json!(self.job), &json!(job), free))
            .or_else(|| difference(&json!(self.settings), &json!(settings), free))
            .or_else(|| (data != self.data).then(|| "the data file, or how it is read, has changed".into()))
    }

    /// Refuses a run that is not that of rank 0.
    pub fn agree(&self, peers: &dyn Peers) -> Result<(), Error> {
        let first = Self::deserialize(peers.first(&json!(self))?).map_err(|error| Error::Peers(error.into()))?;
        let difference = first.change((&self.job, &self.settings), [self.base, self.data], MEANS);
        difference.map_or(Ok(()), |difference| Err(Error::Disagreement { rank: peers.rank(), difference }))
    }
}

impl SavedRun {
    /// Its name in a run's folder.
    pub const FILE: &str = "checkpoint.tightfit";

    /// The checkpoint in `folder`, if there is one.
    pub fn open(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(Self::FILE);
        if !path.exists() {
            return Ok(None);
        }
        let header = Header::read(File::open(&path).map_err(FileError::reading(&path))?, &path)?;
        match header.metadata(VERSION_KEY) {
            Some(VERSION) => {}
            Some(other) => {
                return Err(Error::content(
                    &path,
                    format!("its format version is {other}, not {VERSION}. Use a newer tightfit"),
                ));
            }
            None => return Err(damaged(&path, "it has no format version")),
        }
        let state = serde_json::from_str(header.metadata(STATE_KEY).unwrap_or_default())
            .map_err(|error| damaged(&path, error))?;
        Ok(Some(Self { path, state }))
    }

    /// The updates that it has made.
    pub fn steps_done(&self) -> usize {
        self.state.steps_done
    }

    /// Its job, with every choice made.
    pub fn job(&self) -> &Job {
        &self.state.job
    }

    /// Its other settings.
    pub fn settings(&self) -> &Settings {
        &self.state.settings
    }

    /// What the caller saved with it.
    pub fn notes(&self) -> &Value {
        &self.state.notes
    }

    /// Refuses, by name, any change that would make this another run. `base` and `data` are fingerprints.
    #[doc(hidden)]
    pub fn check(&self, job: &Job, settings: &Settings, base: u64, data: u64) -> Result<(), Error> {
        self.state.change((job, settings), [base, data], &MAY_CHANGE).map_or(Ok(()), |change| {
            Err(Error::content(
                &self.path,
                format!("the run cannot go on, as {change}. Undo that, or start afresh with another --out"),
            ))
        })
    }

    pub(crate) fn write(folder: &Path, state: &State, parameters: &mut Parameters) -> Result<(), Error> {
        let (path, mut tensors) = (folder.join(Self::FILE), Vec::new());
        for (number, (dtype, bytes)) in parameters.trained_bytes().enumerate() {
            if !is_finite(dtype, bytes) {
                return Err(Error::content(
                    &path,
                    "a weight is NaN or infinite, so it was not replaced. Try a lower --lr",
                ));
            }
            tensors.push(TensorInfo::new(number.to_string(), dtype, &[bytes.len() / dtype.size()]));
        }
        let (file, state) = (AtomicFile::create(&path)?, json!(state).to_string());
        let written =
            TensorWriter::new(file, tensors, &[(VERSION_KEY, VERSION), (STATE_KEY, &state)]).and_then(|mut writer| {
                parameters.trained_bytes().try_for_each(|(_, bytes)| writer.write_all(bytes))?;
                let mut file = writer.finish()?;
                parameters.optimizer.write_to(&mut file).map(|()| file)
            });
        Ok(written.map_err(FileError::writing(&path))?.commit()?)
    }

    pub(crate) fn read_into(&self, parameters: &mut Parameters) -> Result<(), Error> {
        let path = &self.path;
        let mut file = BufReader::new(File::open(path).map_err(FileError::reading(path))?);
        let header = Header::read(&mut file, path)?;
        let stored = header.tensors().iter().map(|tensor| (tensor.dtype(), tensor.bytes()));
        if !stored.eq(parameters.trained_bytes().map(|(dtype, bytes)| (dtype, bytes.len()))) {
            return Err(damaged(path, "its tensors are not this job's"));
        }
        for (dtype, bytes) in parameters.trained_bytes() {
            file.read_exact(bytes).map_err(|error| damaged(path, error))?;
            if !is_finite(dtype, bytes) {
                return Err(damaged(path, "a weight is NaN or infinite"));
            }
        }
        // The empty moments go first, so that two sets are never held.
        parameters.optimizer = Adam::new(Default::default())?;
        parameters.optimizer = Adam::read_from(file).map_err(|error| damaged(path, error))?;
        Ok(())
    }
}

/// The last two bytes of an f32 are its bf16, whose exponent is all ones unless it is finite.
fn is_finite(dtype: Dtype, bytes: &[u8]) -> bool {
    bytes
        .chunks_exact(dtype.size())
        .all(|value| value.last_chunk().is_some_and(|&top| u16::from_le_bytes(top) & 0x7F80 != 0x7F80))
}
