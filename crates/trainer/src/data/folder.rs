//! The files that the user's paths stand for.

use std::path::PathBuf;

use crate::Error;

/// The files to train on and to evaluate on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataFiles {
    /// In the order in which they are read.
    pub training: Vec<PathBuf>,
    /// Those that a folder sets aside for evaluation.
    pub evaluation: Vec<PathBuf>,
}

impl DataFiles {
    /// Finds the files that `paths` name.
    pub fn find(paths: &[PathBuf]) -> Result<Self, Error> {
        Ok(Self { training: paths.into(), evaluation: Vec::new() })
    }

    /// The files for a command that only evaluates or answers.
    pub fn to_evaluate(&self) -> &[PathBuf] {
        if self.evaluation.is_empty() { &self.training } else { &self.evaluation }
    }
}
