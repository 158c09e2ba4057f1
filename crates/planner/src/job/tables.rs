//! What a job does to the embedding and the head.

use std::collections::BTreeSet;

use tightfit_model::Outline;
use tightfit_model::internal::{HEAD_MODULE, Slot, TableAdapter, TableChanges};

use crate::error::refuse;
use crate::model::ends_in_name;
use crate::{Error, Job, Method, Runtime, Setting, message};

impl Job {
    /// The changes that the model needs before this job is planned or run on it, which `with_tables` makes.
    ///
    /// # Errors
    ///
    /// Fails if the job asks for two kinds of training for one table, or names a module to save that is no table.
    #[doc(hidden)]
    pub fn table_changes(&self, model: &impl AsRef<Outline>) -> Result<TableChanges, Error> {
        let outline = model.as_ref();
        let tokens = BTreeSet::from_iter(self.trained_tokens.iter().copied());
        let mut changes =
            TableChanges { vocabulary: tokens.last().map_or(0, |&last| last as usize + 1), ..Default::default() };
        let embedding = outline.tensors().first().filter(|spec| spec.slot == Slot::Embedding && outline.has_head());
        let Some(embedding) = embedding.filter(|_| self.has_adapters()) else { return Ok(changes) };

        let modules = [embedding.module(), HEAD_MODULE];
        if let Some(name) =
            self.modules_to_save.iter().find(|name| !modules.iter().any(|module| ends_in_name(module, name)))
        {
            let names = modules.map(|module| module.rsplit('.').next().unwrap_or(module)).join(" and ");
            return refuse("modules_to_save", format!("has \"{name}\", but only {names} can be trained whole"));
        }
        let named_in = |names: &[String]| modules.map(|module| names.iter().any(|name| ends_in_name(module, name)));
        let (targeted, mut saved) = (named_in(&self.targets), named_in(&self.modules_to_save));
        if saved.contains(&true) && !tokens.is_empty() {
            // New rows that stayed frozen in the other table would not be saved.
            saved = [true; 2];
        }
        let mut adapters = [None, None];
        for (index, adapter) in adapters.iter_mut().enumerate() {
            let is_tied_head = index == 1 && outline.head_slot() != Slot::Head;
            *adapter = match (targeted[index], saved[index]) {
                (true, _) => Some(self.low_rank_table(modules[index], saved[index])?),
                (false, true) => Some(TableAdapter::Whole),
                (false, false) if tokens.is_empty() || is_tied_head => None,
                (false, false) => Some(TableAdapter::Rows(tokens.iter().copied().collect())),
            };
        }
        [changes.embedding, changes.head] = adapters;
        if self.runtime != Runtime::Tightfit && changes.has_adapters() {
            return refuse("runtime", "must be tightfit to plan training of the embedding or the head beside adapters");
        }
        Ok(changes)
    }

    /// LoRA on the table at `module`, unless the job has anything against that.
    fn low_rank_table(&self, module: &str, is_saved: bool) -> Result<TableAdapter, Error> {
        let other = if !self.trained_tokens.is_empty() {
            message!("the tokens of {} or {}", Setting::named("new_tokens"), Setting::named("chat_template"))
        } else if is_saved {
            message!("{}", Setting::named("modules_to_save"))
        } else if self.method == Method::Dora {
            message!("{}", Setting::with_value("method", Method::Dora))
        } else {
            return Ok(TableAdapter::LowRank);
        };
        refuse("targets", message!("has {module}, whose adapter cannot go with {}. Leave out one of them", other))
    }

    /// Refuses a model that has not had the job's changes, as the plan would leave those out.
    pub(crate) fn validate_tables(&self, outline: &Outline) -> Result<(), Error> {
        let (wanted, made) = (self.table_changes(outline)?, outline.table_changes());
        let is_ignored = !wanted.has_adapters() && !self.modules_to_save.is_empty();
        if is_ignored || (&wanted.embedding, &wanted.head) != (&made.embedding, &made.head) {
            let option = if self.modules_to_save.is_empty() { "targets" } else { "modules_to_save" };
            return refuse(option, "needs a model whose embedding and head have been readied for training");
        }
        Ok(())
    }
}
