//! The files that the user's paths stand for.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use tightfit_store::Error as FileError;

use super::files::{Format, is_plain_text};
use crate::{Error, Record, SavedRun};

/// What a data set's folder says about itself, by the start of the file's name.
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
/// Deeper than this, a folder probably links to itself.
const MOST_DEPTH: usize = 8;

/// The files to train on and to evaluate on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataFiles {
    /// In the order in which they are read.
    pub training: Vec<PathBuf>,
    /// Those that a folder sets aside for evaluation.
    pub evaluation: Vec<PathBuf>,
    to_evaluate: Vec<PathBuf>,
    in_folders: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Split {
    Training,
    Validation,
    Test,
}

impl Split {
    /// What a word in the path says. A file that is named for two splits is not trained on.
    fn of(relative: &Path) -> Option<Self> {
        let path = relative.to_string_lossy().to_lowercase();
        let has_word =
            |words: &[&str]| path.split(|letter: char| !letter.is_alphabetic()).any(|word| words.contains(&word));
        if has_word(&["test", "testing", "testset"]) {
            Some(Self::Test)
        } else if has_word(&["valid", "validation", "val", "dev", "eval", "evaluation"]) {
            Some(Self::Validation)
        } else {
            has_word(&["train", "training", "trainset"]).then_some(Self::Training)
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
        for path in paths {
            if path.is_dir() {
                files.add_folder(path)?;
            } else {
                files.training.push(path.clone());
                files.to_evaluate.push(path.clone());
            }
        }
        Ok(files)
    }

    /// The files for a command that only evaluates or answers. Of a folder, that is its validation split, or else its
    /// test split, or else all it has.
    pub fn to_evaluate(&self) -> &[PathBuf] {
        &self.to_evaluate
    }

    /// The folders' data files that are not among those `used`.
    pub fn passed_over(&self, used: &[&[PathBuf]]) -> Vec<PathBuf> {
        let used: HashSet<&PathBuf> = used.iter().copied().flatten().collect();
        self.in_folders.iter().filter(|file| !used.contains(file)).cloned().collect()
    }

    fn add_folder(&mut self, folder: &Path) -> Result<(), Error> {
        let mut found = Vec::new();
        list(folder, Path::new(""), &mut found)?;
        if found.is_empty() {
            let problem = "the folder has no data file, such as JSONL, JSON, CSV, TSV, Parquet, .xlsx or .txt";
            return Err(Error::content(folder, problem));
        }
        found.sort();
        let of_split = |split| -> Vec<&Path> {
            found.iter().map(PathBuf::as_path).filter(|file| Split::of(file) == split).collect()
        };
        let unclear =
            |problem| Error::content(folder, format!("{problem}. Name the files or the folder that you mean"));
        let training = training_split(of_split(Some(Split::Training)), of_split(None)).map_err(unclear)?;
        let validation = of_split(Some(Split::Validation));
        let test = of_split(Some(Split::Test));
        let to_evaluate = [&validation, &test].into_iter().find(|files| !files.is_empty()).unwrap_or(&training);
        for files in [&training, to_evaluate] {
            require_no_copies(files).map_err(unclear)?;
        }
        self.in_folders.extend(found.iter().map(|file| folder.join(file)));
        self.training.extend(training.iter().map(|file| folder.join(file)));
        self.evaluation.extend(validation.iter().map(|file| folder.join(file)));
        self.to_evaluate.extend(to_evaluate.iter().map(|file| folder.join(file)));
        Ok(())
    }
}

/// Adds the data files under `relative`, as paths from `folder`.
fn list(folder: &Path, relative: &Path, found: &mut Vec<PathBuf>) -> Result<(), Error> {
    let path = folder.join(relative);
    if relative.components().count() > MOST_DEPTH {
        return Err(Error::content(&path, format!("it is more than {MOST_DEPTH} folders deep")));
    }
    for entry in std::fs::read_dir(&path).map_err(FileError::reading(&path))? {
        let entry = entry.map_err(FileError::reading(&path))?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        // Hidden files, a spreadsheet's lock, and what macOS and Spark leave behind.
        if name.starts_with(['.', '~', '_']) || NOT_DATA.iter().any(|start| name.starts_with(start)) {
            continue;
        }
        let file = relative.join(entry.file_name());
        if entry.path().is_dir() {
            if !is_a_runs_output(&entry.path()) {
                list(folder, &file, found)?;
            }
        } else if Format::of(&file) != Format::Unknown {
            found.push(file);
        }
    }
    Ok(())
}

/// Its settings and metrics are JSON too, and a run that is written beside its data must find the same data again.
fn is_a_runs_output(folder: &Path) -> bool {
    let has = |name| folder.join(name).exists();
    has(Record::FILE) || has(SavedRun::FILE) || has("train.toml") && has("metrics.jsonl")
}

/// The files that are `named` for training if there are any, and otherwise the `others`.
fn training_split<'a>(named: Vec<&'a Path>, others: Vec<&'a Path>) -> Result<Vec<&'a Path>, String> {
    let Some(first) = named.first() else { return Ok(others) };
    // Beside files of rows, plain text is someone's notes.
    match others.iter().find(|other| is_plain_text(first) || !is_plain_text(other)) {
        Some(other) => Err(format!("{} is named for training, but {} for no split", first.display(), other.display())),
        None => Ok(named),
    }
}

/// Refuses a split that is there twice: in two formats, or in each of a data set's configurations.
fn require_no_copies(files: &[&Path]) -> Result<(), String> {
    let mut named: Vec<(String, &Path)> = Vec::new();
    for file in files {
        let name = Path::new(file.file_name().unwrap_or_default());
        let unpacked = name.to_string_lossy().trim_end_matches(".gz").to_owned();
        let stem = Path::new(&unpacked).with_extension("");
        // Files of one name in several folders are only copies if that name is a split's.
        let key = if Split::of(name).is_some() { stem } else { file.with_file_name(stem) };
        named.push((key.to_string_lossy().into(), file));
    }
    named.sort();
    match named.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        Some(pair) => Err(format!("{} and {} may have the same rows", pair[0].1.display(), pair[1].1.display())),
        None => Ok(()),
    }
}
