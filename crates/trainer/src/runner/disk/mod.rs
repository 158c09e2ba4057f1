//! The disk that a job writes to and streams from: its room, its kind and its speed.

mod speed;
mod system;

use std::path::{Path, PathBuf};

use tightfit_planner::Message;
use tightfit_planner::internal::message;

use crate::Error;
use crate::units::bytes;

pub use speed::measure_reading;

/// The file system that a folder is on.
pub struct Volume {
    /// The folder, which may not have been made yet.
    pub folder: PathBuf,
    /// The nearest folder that exists, counting from that one upwards.
    pub existing_folder: PathBuf,
    /// The room that this user may take, if the system tells.
    pub free_bytes: Option<usize>,
    /// Whether its files are kept in memory, as those of tmpfs and ramfs are.
    pub is_ram: bool,
}

impl Volume {
    pub fn of(folder: &Path) -> Self {
        let existing = folder.ancestors().find(|ancestor| ancestor.is_dir()).unwrap_or(Path::new("."));
        Self {
            folder: folder.into(),
            existing_folder: existing.into(),
            free_bytes: system::free_bytes(existing).map(|bytes| bytes.try_into().unwrap_or(usize::MAX)),
            is_ram: system::is_ram(existing),
        }
    }

    /// Refuses a job whose files will not fit here. `files` says what each kind is for and how many bytes it takes, and
    /// `remedies` continues the sentence "Make room there, …".
    pub fn require_room(&self, files: &[(&str, usize)], remedies: Message) -> Result<(), Error> {
        let needed: usize = files.iter().map(|(_, size)| size).sum();
        let Some(free) = self.free_bytes.filter(|&free| free < needed) else { return Ok(()) };
        let mut parts = Vec::new();
        for &(purpose, size) in files.iter().filter(|(_, size)| *size > 0) {
            parts.push(format!("{} for {purpose}", bytes(size)));
        }
        let folder = self.folder.display();
        let problem = message!(
            "the run needs {} of disk space in {folder} ({}), but {} is free. Make room there, {}",
            bytes(needed),
            parts.join(", "),
            bytes(free),
            remedies
        );
        Err(Error::WillNotFit { problem, plan: None })
    }

    /// If this is RAM, says so in the refusal of a job that does not fit in memory. `way_out` is a sentence on how to
    /// move the job's temporary files.
    pub fn explain_refusal(&self, mut error: Error, way_out: Message) -> Error {
        if self.is_ram
            && let Error::WillNotFit { problem, .. } = &mut error
        {
            let folder = self.folder.display();
            let cause = message!("{folder} is in RAM, so any temporary files there count as memory");
            *problem = message!("{}. {}. As it is, {}", cause, way_out, problem.clone());
        }
        error
    }
}
