//! From what the user names as data to files on this machine.

use std::path::{Path, PathBuf};

use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

use super::DataRepository;
use super::context::Context;
use crate::data::{DataSetId, Split, Splits, require_no_copies};
use crate::options::ReadingOptions;
use crate::{DataFiles, Error};

/// What a job wants of its data. Only those splits of a data set are downloaded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    /// The training split.
    Training,
    /// That, and any validation split.
    TrainingAndValidation,
    /// The split for a job that only evaluates or answers.
    Evaluation,
    /// The same, where any split in the options is the one that is trained on.
    EvaluationOfTraining,
}

/// Finds the files that `names` stand for, each a file, a folder or the id of a data set on the hub.
pub fn find(
    names: &[PathBuf],
    options: &ReadingOptions,
    wanted: Wanted,
    context: &Context<'_>,
) -> Result<DataFiles, Error> {
    let mut files = DataFiles::default();
    for name in names {
        let Some((hub, id)) = context.hub.zip(data_set_id(name)).filter(|(hub, id)| hub.is_id(id.id)) else {
            files.add(name)?;
            continue;
        };
        let DataRepository { repository, files: listed, card } = hub.open_data(id.id, id.revision)?;
        let refuse = |problem: Message| Error::in_file(name, problem);
        let splits = Splits::of(&listed, &card, options.subset.as_deref()).map_err(refuse)?;
        let split = options.split.as_deref();
        let to_evaluate = [Split::Validation, Split::Test, Split::Training];
        let chosen = match wanted {
            Wanted::Training | Wanted::TrainingAndValidation => splits.files(split, &[Split::Training]),
            Wanted::Evaluation => splits.files(split, &to_evaluate),
            Wanted::EvaluationOfTraining => {
                splits.files(split.and_then(|split| splits.held_out_from(split)), &to_evaluate)
            }
        };
        let chosen = chosen.map_err(refuse)?;
        if card["configs"].is_null() {
            let unclear = |problem| refuse(message!("{problem}. Name one folder with {}", Setting::named("subset")));
            require_no_copies(&Vec::from_iter(chosen.iter().map(Path::new))).map_err(unclear)?;
        }

        let fetch = |file: &str| repository.fetch(file).map(|()| repository.folder().join(file));
        for file in chosen {
            files.add(&fetch(file)?)?;
        }
        let validation = splits.files(None, &[Split::Validation]).unwrap_or_default();
        if wanted == Wanted::TrainingAndValidation && validation != chosen {
            for file in validation {
                files.evaluation.push(fetch(file)?);
            }
        }
    }
    Ok(files)
}

fn data_set_id(name: &Path) -> Option<DataSetId<'_>> {
    DataSetId::of(name, Path::new(""))
}

/// Refuses the options for a data set on the hub if `names` have none. `split` applies to those, and `subset` to `others` too.
pub fn require_used(options: &ReadingOptions, names: &[PathBuf], others: &[PathBuf]) -> Result<(), Error> {
    let has_id = |names: &[PathBuf]| names.iter().any(|name| data_set_id(name).is_some());
    let unused = match (&options.split, &options.subset) {
        (Some(_), _) if !has_id(names) => "split",
        (_, Some(_)) if !has_id(names) && !has_id(others) => "subset",
        _ => return Ok(()),
    };
    Err(Error::Usage(message!(
        "{} is for a data set on the hub, such as openai/gsm8k. Of your own files, name those that you mean",
        Setting::named(unused)
    )))
}
