//! Evaluating several models on the same rows.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::predictions::ROWS_SHOWN;
use super::rows::RowSource;
use super::{EvalOutcome, PredictionFile, evaluate};
use crate::accuracy::Answers;
use crate::options::{EvalOptions, ModelOptions};
use crate::runner::context::Context;
use crate::runner::destination::check_file_named;
use crate::runner::model::ResolvedModel;
use crate::runner::row_file::RowFormat;
use crate::{Error, HeldOutRows, Prediction};

/// The name that stands for the base of the runs beside it, unless a folder has it.
const BASE: &str = "base";

/// What [`Runner::compare`](crate::Runner::compare) measured.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Each model, in the order in which they were named.
    pub models: Vec<Compared>,
}

/// One model of a [`Comparison`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Compared {
    /// Its name.
    pub model: String,
    /// Its own figures.
    #[serde(flatten)]
    pub outcome: EvalOutcome,
    /// The numbers of the rows that it got right and the first model wrong.
    pub won: Vec<usize>,
    /// The numbers of the rows that it got wrong and the first model right.
    pub lost: Vec<usize>,
    /// The first model's wrong answers to the first few rows that it won.
    pub won_rows: Vec<Prediction>,
    /// Its own wrong answers to the first few rows that it lost.
    pub lost_rows: Vec<Prediction>,
}

pub fn compare(options: &EvalOptions, context: &Context<'_>) -> Result<Comparison, Error> {
    options.answers.judging(false)?;
    let models = resolve_all(options, context)?;
    let is_run = |model: &&ResolvedModel| model.record.is_some() && !model.is_bare_base;
    // A later run may have had more data, so its held-out rows are the ones that can still be found.
    let with_split = models.iter().filter(is_run).rfind(|run| run.run_folder().join(HeldOutRows::FILE).exists());
    let lead = with_split.or(models.iter().find(is_run)).unwrap_or(&models[0]);
    let source = RowSource::find(options, lead, context)?;
    check_outputs(options, &models, &source)?;
    for run in models.iter().filter(is_run) {
        source.warn_if_trained_on(options, run, context)?;
    }

    let mut file = options.out.as_deref().map(|path| PredictionFile::create(path, context)).transpose()?;
    // For each row that the first model answered, its answer if that was wrong.
    let mut first_mistakes = BTreeMap::new();
    let mut compared = Vec::new();
    for model in &models {
        let name = (models.len() > 1).then_some(model.name.as_str());
        if let Some(name) = name {
            context.note(format!("Evaluating {name}"));
        }
        let source = source.for_model(options, model);
        let (mut won, mut lost, mut won_rows, mut lost_rows) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut on_answers = |answers: &Answers<'_>| {
            for answer in answers.predictions().filter(|_| name.is_some()) {
                let answer = answer?;
                if compared.is_empty() {
                    // The prompt may be long, and comes again with each model's answer.
                    let mistake = Prediction { prompt: String::new(), ..answer };
                    first_mistakes.insert(mistake.row, (!mistake.correct).then(|| Box::new(mistake)));
                    continue;
                }
                match (first_mistakes.get(&answer.row), answer.correct) {
                    (Some(Some(mistake)), true) => {
                        won.push(answer.row);
                        if won.len() <= ROWS_SHOWN {
                            won_rows.push(Prediction { prompt: answer.prompt, ..Prediction::clone(mistake) });
                        }
                    }
                    (Some(None), false) => {
                        lost.push(answer.row);
                        lost_rows.extend((lost.len() <= ROWS_SHOWN).then_some(answer));
                    }
                    _ => {}
                }
            }
            file.iter_mut().try_for_each(|file| file.add(answers, &source.files, &source.reading, name))
        };
        let outcome = evaluate(model, &source, options, &mut on_answers, context)?;
        compared.push(Compared { model: model.name.clone(), outcome, won, lost, won_rows, lost_rows });
    }
    file.map_or(Ok(()), PredictionFile::commit)?;
    Ok(Comparison { models: compared })
}

/// The models that the options name. Any adapter or revision there belongs to the first.
fn resolve_all(options: &EvalOptions, context: &Context<'_>) -> Result<Vec<ResolvedModel>, Error> {
    let allow_other_base = options.model.allow_other_base;
    let others = options
        .others
        .iter()
        .map(|name| ModelOptions { allow_other_base, ..ModelOptions::new(name.to_string_lossy()) });
    let named: Vec<_> = std::iter::once(options.model.clone()).chain(others).collect();
    let is_base = |model: &ModelOptions| model.model == BASE && named.len() > 1 && !Path::new(BASE).exists();

    let mut models: Vec<_> = named
        .iter()
        .filter(|model| !is_base(model))
        .map(|model| ResolvedModel::resolve(model, context))
        .collect::<Result<_, _>>()?;
    for (place, _) in named.iter().enumerate().filter(|(_, model)| is_base(model)) {
        let run = models.iter().find(|model| model.adapter.is_some() || model.record.is_some());
        let mut base = run
            .ok_or(Error::Usage(format!("`{BASE}` stands for the base of a run. Name one beside it").into()))?
            .base_with(None, context)?;
        base.name = BASE.into();
        models.insert(place, base);
    }
    Ok(models)
}

fn check_outputs(options: &EvalOptions, models: &[ResolvedModel], source: &RowSource) -> Result<(), Error> {
    for (setting, path, other) in [("out", &options.out, &options.save_rows), ("save_rows", &options.save_rows, &None)]
    {
        let Some(path) = path else { continue };
        RowFormat::of(path)?;
        for model in models {
            check_file_named(
                setting,
                path,
                options.overwrite,
                &model.inputs()?.with_files(&source.files).with_files(other),
            )?;
        }
    }
    if models.len() > 1 && !source.files.iter().all(|file| file.is_file() || !file.exists()) {
        return Err(Error::Usage(
            "each model reads the data again, which a pipe does not allow. Save it as a file".into(),
        ));
    }
    Ok(())
}
