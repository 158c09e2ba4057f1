//! A checkpoint of a run, in one file, so that one rename replaces it whole.
//!
//! It is two safetensors files end to end: the trained tensors, with the run's state as metadata, and the optimizer.
//! The first starts with the reference's scores, if the objective has a reference.
//! Eight bytes follow, the XXH3 hash of all before them, which version 1 lacks.
//! The order of the rows and the schedule follow from the step.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tightfit_model::{Checkpoint, Fingerprint};
use tightfit_optim4bit::Error as OptimizerError;
use tightfit_planner::internal::message;
use tightfit_planner::{Difference, Effect, Job, Message, Precision, Setting};
use tightfit_store::Error as FileError;
use tightfit_store::internal::{AtomicFile, Dtype, Header, TensorInfo, TensorWriter};
use tightfit_transformer::Error as DecoderError;

use crate::checksum::{self, ChecksumWriter};
use crate::engine::{Access, Engine};
use crate::parameters::visit_trained_bytes;
use crate::preference::Score;
use crate::{Curriculum, Dataset, Error, Peers, Prompting, Settings};

const VERSION: &str = "2";
const VERSION_KEY: &str = "tightfit.checkpoint.format_version";
const REFERENCE_TENSOR: &str = "reference";
const STATE_KEY: &str = "tightfit.checkpoint";

/// What a run's base and data are recognised by.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Fingerprints {
    /// Of the base's constants and a sample of its weights.
    base: u64,
    /// Of all its weights. Version 1 has none.
    #[serde(default)]
    weights: Option<Fingerprint>,
    data: u64,
    /// Of the adapter that the run started from, if it ranks answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reference: Option<u64>,
}

impl Fingerprints {
    pub fn of(checkpoint: &Checkpoint, data: &Dataset) -> Result<Self, Error> {
        let weights = Some(checkpoint.weights_fingerprint()?);
        Ok(Self { base: checkpoint.fingerprint()?, weights, data: data.fingerprint(), reference: None })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct State {
    pub steps_done: usize,
    pub skips: usize,
    #[serde(flatten)]
    pub fingerprints: Fingerprints,
    pub job: Job,
    pub settings: Settings,
    #[serde(default)]
    pub prompting: Option<Prompting>,
    pub notes: Value,
}

/// A checkpoint whose state has been read. [`Trainer::resume`](crate::Trainer::resume) reads the rest.
#[derive(Clone, Debug)]
pub struct SavedRun {
    path: PathBuf,
    pub(crate) state: State,
    is_version_1: bool,
}

fn damaged(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::content(path, format!("it is damaged: {problem}. Remove it to start afresh"))
}

impl State {
    /// The first thing that makes these arguments another run. An option that `may_differ` does not.
    fn first_change(
        &self,
        job: &Job,
        settings: &Settings,
        now: Fingerprints,
        may_differ: impl Fn(&Difference) -> bool,
    ) -> Option<Message> {
        let then = self.fingerprints;
        if then.base != now.base || then.weights.is_some() && then.weights != now.weights {
            return Some("the base model has changed".into());
        }
        let mut differences = self.job.differences(job).into_iter().chain(self.settings.differences(settings));
        let option = differences.find(|difference| !may_differ(difference)).map(|difference| {
            let Difference { setting, before, now, .. } = difference;
            message!("{} was {before}, and is now {now}", Setting::named(setting))
        });
        if then.data == now.data {
            return option;
        }
        // The length follows the data unless it is given, so it may be the effect and not the cause.
        let data = "the data file, or how it is read, has changed";
        Some(match option {
            Some(option) => message!("{data} ({})", option),
            None => data.into(),
        })
    }

    /// Refuses a run that is not that of rank 0.
    pub fn agree(&self, peers: &dyn Peers) -> Result<(), Error> {
        let leaders = crate::peers::broadcast(peers, self)?;
        let may_differ = |difference: &Difference| difference.effect == Effect::Resources;
        match leaders.first_change(&self.job, &self.settings, self.fingerprints, may_differ) {
            Some(difference) => Err(Error::Disagreement { rank: peers.rank(), difference }),
            None => Ok(()),
        }
    }
}

impl SavedRun {
    /// Its name in a run's folder.
    pub const FILE: &str = "checkpoint.tightfit";

    /// The checkpoint in `folder`, if there is one.
    ///
    /// # Errors
    /// If it cannot be read, is damaged, or was written by a later version.
    pub fn open(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(Self::FILE);
        if !path.exists() {
            return Ok(None);
        }
        let header = Header::read(File::open(&path).map_err(FileError::reading(&path))?, &path)?;
        let version = header.metadata(VERSION_KEY);
        match version {
            Some("1") => {}
            Some(VERSION) if checksum::is_intact(&path).map_err(FileError::reading(&path))? => {}
            Some(VERSION) => return Err(damaged(&path, "its bytes do not match its checksum")),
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
        Ok(Some(Self { path, state, is_version_1: version == Some("1") }))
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

    /// How its conversations became prompts, if it was told.
    pub fn prompting(&self) -> Option<&Prompting> {
        self.state.prompting.as_ref()
    }

    /// Whether it has the first version of the format. Those runs cut their rows, and let messages spell special tokens.
    pub fn is_version_1(&self) -> bool {
        self.is_version_1
    }

    /// Takes `data` for the run's own, though its tokens differ. Returns whether they do.
    pub(crate) fn adopt_data(&mut self, data: &Dataset) -> bool {
        std::mem::replace(&mut self.state.fingerprints.data, data.fingerprint()) != data.fingerprint()
    }

    /// Refuses, by name, any change that would make this another run.
    pub(crate) fn check(&self, job: &Job, base: &Checkpoint, curriculum: &Curriculum<'_>) -> Result<(), Error> {
        let now = Fingerprints::of(base, curriculum.data)?;
        // If rows stay whole and the training rows are the same, the length only follows the evaluation data.
        let length_is_free = curriculum.keeps_rows_whole && now.data == self.state.fingerprints.data;
        let saved = &self.state.job;
        let may_lack =
            |precision: Precision| if job.on_gpu { precision != Precision::F32 } else { !precision.is_available() };
        let may_differ = |difference: &Difference| match difference.setting {
            "seq_len" => length_is_free,
            // A run could not otherwise go on at all on a device that lacks its precision.
            "precision" => may_lack(saved.precision),
            "eval_precision" => may_lack(saved.eval_precision),
            _ => difference.effect != Effect::Result,
        };
        let Some(change) = self.state.first_change(job, &curriculum.settings, now, may_differ) else { return Ok(()) };
        let out = Setting::named("out");
        let problem = message!("the run cannot go on, as {}. Undo that, or start afresh with another {}", change, out);
        Err(Error::in_file(&self.path, problem))
    }

    /// Writes the engine's trained tensors and its optimizer, with `state` and any scores of the `reference`.
    pub(crate) fn write(
        folder: &Path,
        state: &State,
        reference: &[Score],
        engine: &mut dyn Engine,
    ) -> Result<(), Error> {
        let path = folder.join(Self::FILE);
        let mut tensors = Vec::new();
        if !reference.is_empty() {
            tensors.push(TensorInfo::new(
                REFERENCE_TENSOR,
                Dtype::F32,
                &[reference.len(), size_of::<Score>() / size_of::<f32>()],
            ));
        }
        visit_trained_bytes(engine, Access::Read, |dtype, bytes| {
            if !is_finite(dtype, bytes) {
                let lr = Setting::named("lr");
                let problem = message!("a weight is NaN or infinite, so it was not replaced. Try a lower {}", lr);
                return Err(Error::in_file(&path, problem));
            }
            tensors.push(TensorInfo::new(tensors.len().to_string(), dtype, &[bytes.len() / dtype.size()]));
            Ok(())
        })?;

        let failed = FileError::writing(&path);
        let file = ChecksumWriter::new(AtomicFile::create(&path)?);
        let state = json!(state).to_string();
        let metadata = [(VERSION_KEY, VERSION), (STATE_KEY, &state)];
        let mut writer = TensorWriter::new(file, tensors, &metadata).map_err(failed)?;
        writer.write_all(bytemuck::cast_slice(reference)).map_err(failed)?;
        visit_trained_bytes(engine, Access::Read, |_, bytes| Ok(writer.write_all(bytes).map_err(failed)?))?;
        let mut file = writer.finish().map_err(failed)?;
        engine.write_moments(&mut file).map_err(failed)?;
        Ok(file.finish().map_err(failed)?.commit()?)
    }

    /// Opens the file at its first tensor.
    fn tensors(&self) -> Result<(Header, BufReader<File>), Error> {
        let mut file = BufReader::new(File::open(&self.path).map_err(FileError::reading(&self.path))?);
        Ok((Header::read(&mut file, &self.path)?, file))
    }

    /// Replaces `scores` with the reference's scores for the training rows.
    pub(crate) fn read_reference(&self, scores: &mut [Score]) -> Result<(), Error> {
        let (header, mut file) = self.tensors()?;
        let first = header.tensors().first().map(|tensor| (tensor.name(), tensor.bytes()));
        if first != Some((REFERENCE_TENSOR, size_of_val(scores))) {
            return Err(damaged(&self.path, "it lacks the reference's scores"));
        }
        file.read_exact(bytemuck::cast_slice_mut(scores)).map_err(|error| damaged(&self.path, error))
    }

    /// Replaces the engine's trained tensors and its optimizer with the checkpoint's.
    pub(crate) fn read_into(&self, engine: &mut dyn Engine) -> Result<(), Error> {
        let path = &self.path;
        let (header, mut file) = self.tensors()?;
        let mut trained = header.tensors();
        if let Some((reference, rest)) = trained.split_first().filter(|(first, _)| first.name() == REFERENCE_TENSOR) {
            file.seek_relative(reference.bytes() as i64).map_err(|error| damaged(path, error))?;
            trained = rest;
        }
        let mut expected = Vec::new();
        visit_trained_bytes(engine, Access::Read, |dtype, bytes| {
            expected.push((dtype, bytes.len()));
            Ok(())
        })?;
        if !trained.iter().map(|tensor| (tensor.dtype(), tensor.bytes())).eq(expected) {
            return Err(damaged(path, "its tensors are not this job's"));
        }
        visit_trained_bytes(engine, Access::Write, |dtype, bytes| {
            file.read_exact(bytes).map_err(|error| damaged(path, error))?;
            if is_finite(dtype, bytes) { Ok(()) } else { Err(damaged(path, "a weight is NaN or infinite")) }
        })?;
        engine.read_moments(&mut file).map_err(|error| match error {
            // Streamed moments go into a temporary file, whose failure is not the checkpoint's.
            Error::Decoder(DecoderError::Optimizer(OptimizerError::File(FileError::Temporary { .. }))) => error,
            Error::Decoder(DecoderError::Device(_)) => error,
            _ => damaged(path, error),
        })?;
        // A damaged digit must not pass for the version that has no checksum.
        if self.is_version_1 && !file.fill_buf().map_err(FileError::reading(path))?.is_empty() {
            return Err(damaged(path, "bytes follow its end"));
        }
        Ok(())
    }
}

/// The last two bytes of an f32 are its bf16, whose exponent is all ones unless it is finite.
fn is_finite(dtype: Dtype, bytes: &[u8]) -> bool {
    bytes
        .chunks_exact(dtype.size())
        .all(|value| value.last_chunk().is_some_and(|&top| u16::from_le_bytes(top) & 0x7F80 != 0x7F80))
}
