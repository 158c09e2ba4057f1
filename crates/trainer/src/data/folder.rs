//! Finds the data files that the user's paths stand for, and the split that each belongs to.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use tightfit_store::Error as FileError;

use super::files::{Format, is_plain_text};
use crate::{Error, Record, SavedRun};

/// Files whose names start like this describe a data set, and hold none of its rows.
const NOT_DATA: [&str; 8] = [
    "readme.",
    "license.",
    "licence.",
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "dataset-metadata.json",
    "state.json",
];
/// A folder that is deeper than this probably links to itself.
const MOST_DEPTH: usize = 8;

/// The files to train on and to evaluate on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataFiles {
    /// The files to train on, in the order in which they are read.
    pub training: Vec<PathBuf>,
    /// The files that a folder sets aside for evaluation during training.
    pub evaluation: Vec<PathBuf>,
    to_evaluate: Vec<PathBuf>,
    /// Every data file in the folders, whatever its split.
    in_folders: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Split {
    Training,
    Validation,
    Test,
}

impl Split {
    pub fn name(self) -> &'static str {
        match self {
            Self::Training => "train",
            Self::Validation => "validation",
            Self::Test => "test",
        }
    }

    /// The split that a word in the path names. Training is tried last, so that a file which is named for two splits
    /// is not trained on.
    pub fn named_in(relative: &Path) -> Option<Self> {
        let path = relative.to_string_lossy().to_lowercase();
        let has_word =
            |words: &[&str]| path.split(|letter: char| !letter.is_alphabetic()).any(|word| words.contains(&word));
        if has_word(&["test", "testing", "testset"]) {
            Some(Self::Test)
        } else if has_word(&["valid", "validation", "val", "dev", "eval", "evaluation"]) {
            Some(Self::Validation)
        } else if has_word(&["train", "training", "trainset"]) {
            Some(Self::Training)
        } else {
            None
        }
    }
}

impl DataFiles {
    /// Finds the files that `paths` name. A file stands for itself. In a folder, a file belongs to the split that its
    /// name or its subfolder's says, such as `train`, `valid` or `test`, and to the training split if none says so.
    ///
    /// # Errors
    /// If a folder cannot be read or has no data, or if it is unclear which of its files are meant.
    pub fn find(paths: &[PathBuf]) -> Result<Self, Error> {
        let mut files = Self::default();
        paths.iter().try_for_each(|path| files.add(path))?;
        Ok(files)
    }

    /// Adds a file, or those of a folder.
    pub(crate) fn add(&mut self, path: &Path) -> Result<(), Error> {
        if path.is_dir() {
            return self.add_folder(path);
        }
        self.training.push(path.into());
        self.to_evaluate.push(path.into());
        Ok(())
    }

    /// The files for a command that only evaluates or answers. For a folder, these are its validation split, or else
    /// its test split, or else its training split.
    pub fn to_evaluate(&self) -> &[PathBuf] {
        &self.to_evaluate
    }

    /// The folders' data files that are in none of the `used` lists.
    pub fn passed_over(&self, used: &[&[PathBuf]]) -> Vec<PathBuf> {
        let used: HashSet<&PathBuf> = used.iter().copied().flatten().collect();
        self.in_folders.iter().filter(|file| !used.contains(file)).cloned().collect()
    }

    fn add_folder(&mut self, folder: &Path) -> Result<(), Error> {
        let mut found = Vec::new();
        list_data_files(folder, Path::new(""), &mut found)?;
        if found.is_empty() {
            let problem = "the folder has no data file, such as JSONL, JSON, CSV, TSV, Parquet, .xlsx or .txt";
            return Err(Error::content(folder, problem));
        }
        found.sort();

        let named_for = |split: Option<Split>| -> Vec<&Path> {
            found.iter().map(PathBuf::as_path).filter(|file| Split::named_in(file) == split).collect()
        };
        let unclear =
            |problem| Error::content(folder, format!("{problem}. Name the files or the folder that you mean"));
        let training = training_split(named_for(Some(Split::Training)), named_for(None)).map_err(unclear)?;
        let validation = named_for(Some(Split::Validation));
        let test = named_for(Some(Split::Test));
        let to_evaluate = if !validation.is_empty() {
            &validation
        } else if !test.is_empty() {
            &test
        } else {
            &training
        };
        require_no_copies(&training).map_err(unclear)?;
        require_no_copies(to_evaluate).map_err(unclear)?;

        self.in_folders.extend(found.iter().map(|file| folder.join(file)));
        self.training.extend(training.iter().map(|file| folder.join(file)));
        self.evaluation.extend(validation.iter().map(|file| folder.join(file)));
        self.to_evaluate.extend(to_evaluate.iter().map(|file| folder.join(file)));
        Ok(())
    }
}

/// Adds to `found` the data files in and below the subfolder `relative`, as paths from `folder`.
fn list_data_files(folder: &Path, relative: &Path, found: &mut Vec<PathBuf>) -> Result<(), Error> {
    let path = folder.join(relative);
    if relative.components().count() > MOST_DEPTH {
        return Err(Error::content(&path, format!("it is more than {MOST_DEPTH} folders deep")));
    }
    for entry in std::fs::read_dir(&path).map_err(FileError::reading(&path))? {
        let entry = entry.map_err(FileError::reading(&path))?;
        if is_passed_over(&entry.file_name().to_string_lossy()) {
            continue;
        }
        let file = relative.join(entry.file_name());
        if entry.path().is_dir() {
            if !is_output_of_a_run(&entry.path()) {
                list_data_files(folder, &file, found)?;
            }
        } else if Format::of(&file) != Format::Unknown {
            found.push(file);
        }
    }
    Ok(())
}

/// Whether a file or a folder of this name holds no rows.
pub(super) fn is_passed_over(name: &str) -> bool {
    // These are hidden files, a spreadsheet's lock, and what macOS and Spark leave behind.
    let is_hidden = name.starts_with(['.', '~', '_']);
    is_hidden || NOT_DATA.iter().any(|start| name.to_lowercase().starts_with(start))
}

/// A run's settings and metrics are JSON too. They are passed over so that a run which is written inside its data's
/// folder finds the same data again.
fn is_output_of_a_run(folder: &Path) -> bool {
    let has = |name| folder.join(name).exists();
    has(Record::FILE) || has(SavedRun::FILE) || (has("train.toml") && has("metrics.jsonl"))
}

/// The files that are `named` for training if there are any, and otherwise those that are named for no split. It
/// refuses a folder that has both.
fn training_split<'a>(named: Vec<&'a Path>, unnamed: Vec<&'a Path>) -> Result<Vec<&'a Path>, String> {
    let Some(first) = named.first() else { return Ok(unnamed) };
    // Beside files of rows, plain text is taken for someone's notes.
    let is_notes = |file: &Path| is_plain_text(file) && !is_plain_text(first);
    match unnamed.iter().find(|other| !is_notes(other)) {
        Some(other) => Err(format!("{} is named for training, but {} for no split", first.display(), other.display())),
        None => Ok(named),
    }
}

/// Refuses a split that is there twice: in two formats, or in each of a data set's configurations.
pub(crate) fn require_no_copies(files: &[&Path]) -> Result<(), String> {
    let mut by_identity: Vec<(String, &Path)> = files.iter().map(|&file| (identity(file), file)).collect();
    by_identity.sort();
    for pair in by_identity.windows(2) {
        if let [(first_identity, first), (second_identity, second)] = pair
            && first_identity == second_identity
        {
            return Err(format!("{} and {} may have the same rows", first.display(), second.display()));
        }
    }
    Ok(())
}

/// What two files have in common if they are probably copies: their path without its extension. If the name is a
/// split's, such as `train.csv`, the folder does not count.
fn identity(file: &Path) -> String {
    let name = Path::new(file.file_name().unwrap_or_default());
    let unpacked = name.to_string_lossy().trim_end_matches(".gz").to_owned();
    let stem = Path::new(&unpacked).with_extension("");
    let identity = if Split::named_in(name).is_some() { stem } else { file.with_file_name(stem) };
    identity.to_string_lossy().into()
}
