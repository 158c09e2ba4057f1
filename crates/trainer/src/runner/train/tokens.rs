//! What a run trains of the embedding and the head.

use tightfit_model::Checkpoint;
use tightfit_model::internal::{SavedTable, Slot};
use tightfit_planner::internal::message;
use tightfit_planner::{Job, Method, Setting};

use super::setup::Setup;
use crate::Error;
use crate::runner::model::ResolvedModel;
use crate::stopping::is_untrained;

/// Gives the model's tables what `job` trains of them, and checks the job against the result.
pub fn ready_tables(model: &mut ResolvedModel, job: &Job) -> Result<(), Error> {
    model.change_tables(&job.table_changes(model.base_architecture())?)?;
    Ok(job.validate(&model.architecture)?)
}

impl Setup<'_> {
    /// Has the job train the rows of these tokens too.
    pub fn train_tokens(&mut self, ids: Vec<u32>) -> Result<(), Error> {
        let trained = &mut self.job.trained_tokens;
        let before = trained.len();
        trained.extend(ids);
        trained.sort_unstable();
        trained.dedup();
        if trained.len() == before {
            return Ok(());
        }
        if let Some(adapter) = &self.model.adapter {
            return Err(Error::Usage(message!(
                "{} has no rows for some of this run's tokens. Merge it with tightfit export, and train the result",
                adapter.display().to_string()
            )));
        }
        ready_tables(&mut self.model, &self.job)
    }

    /// The base with the tables that the job trains. The job first takes on any special tokens that the base never learnt.
    pub fn with_trained_tables(&mut self, base: Checkpoint) -> Result<Checkpoint, Error> {
        self.refuse_other_tables(&base)?;
        let unlearnt = self.unlearnt_tokens(&base)?;
        if !unlearnt.is_empty() {
            let texts = Vec::from_iter(unlearnt.iter().map(|(_, text)| text.as_str())).join(", ");
            self.context.note(format!(
                "The base never learnt {texts}, so those rows of its embedding and head are trained too"
            ));
            self.train_tokens(unlearnt.into_iter().map(|(id, _)| id).collect())?;
        }
        let changes = self.job.table_changes(base.architecture())?;
        let checkpoint = base.with_tables(&changes)?;
        self.require_trained_stop(&checkpoint)?;
        Ok(checkpoint)
    }

    /// The tokens of the template and the stop token, as far as the base never learnt them and nothing else trains them.
    ///
    /// A model that has learnt to stop is left alone under its own template. Some of that template's tokens are never
    /// predicted, and so would look untrained.
    fn unlearnt_tokens(&self, base: &Checkpoint) -> Result<Vec<(u32, String)>, Error> {
        let trains_tables =
            self.job.trained_tokens.is_empty() && self.model.architecture.as_ref().table_changes().has_adapters();
        let is_settled = self.inherited.has_begun || self.model.adapter.is_some() || self.options.allow_no_stop;
        if is_settled || trains_tables || self.job.method == Method::Full || !self.job.modules_to_save.is_empty() {
            return Ok(Vec::new());
        }
        let vocabulary = base.architecture().dimensions().vocabulary;
        let is_unlearnt = |id: u32| {
            Ok::<_, Error>(
                id as usize >= vocabulary || self.prepared.new_tokens.contains(&id) || is_untrained(base, id)?,
            )
        };
        let mut candidates = self.prepared.template_tokens.clone();
        match self.usual_stop() {
            Some((id, text)) if is_unlearnt(id)? => candidates.push((id, text.into())),
            _ if self.prepared.prompting.chat_template.is_some() => {}
            _ => return Ok(Vec::new()),
        }
        candidates.sort();
        candidates.dedup();
        let mut unlearnt = Vec::new();
        for (id, text) in candidates {
            if is_unlearnt(id)? {
                unlearnt.push((id, text));
            }
        }
        Ok(unlearnt)
    }

    /// PEFT may save a frozen table with an adapter. A run's output has none, so that must be the base's own.
    fn refuse_other_tables(&self, base: &Checkpoint) -> Result<(), Error> {
        for saved in self.model.tables_of_adapter(base.architecture())?.saved {
            if !is_bases_own(&saved, base)? {
                return Err(Error::Usage(message!(
                    "the starting adapter has an embedding or a head of its own. Merge it with tightfit export, and train the result without {}",
                    Setting::named("adapter")
                )));
            }
        }
        Ok(())
    }
}

fn is_bases_own(saved: &SavedTable, base: &Checkpoint) -> Result<bool, Error> {
    let architecture = base.architecture();
    let slot = if saved.slot == Slot::Head { architecture.head_slot() } else { saved.slot };
    let spec = architecture.tensors().iter().find(|spec| spec.slot == slot).expect("the base has both tables");
    let info = saved.file.tensor(&saved.key)?;
    if info.shape() != spec.shape {
        return Ok(false);
    }
    let values = base.values(spec)?;
    let (rows, width) = spec.matrix_shape();
    let (mut own, mut other) = (vec![0.0; width], vec![0.0; width]);
    for row in 0..rows {
        values.read(row * width, &mut own)?;
        saved.file.read_floats(info, row * width, &mut other)?;
        if own != other {
            return Ok(false);
        }
    }
    Ok(true)
}
