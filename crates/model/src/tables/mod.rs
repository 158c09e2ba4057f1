//! What training does to the embedding and the head: it may give them adapters, untie them, and add rows for new tokens.

mod source;

use std::sync::Arc;

use tightfit_store::internal::TensorFile;

use crate::outline::HEAD_NAME;
use crate::{Architecture, Checkpoint, Error, Outline, Slot, TensorSpec};
use source::ChangedTables;

/// The path of the head's module, which a tied head has too.
pub const HEAD_MODULE: &str = "lm_head";

/// How an adapter changes a table. The last two have no `B`: their `A` holds rows that take the place of the table's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TableAdapter {
    /// LoRA, as on any `[vocabulary, hidden]` weight.
    LowRank,
    /// The rows of these tokens, whose ids ascend.
    Rows(Arc<[u32]>),
    /// Every row.
    Whole,
}

/// A table that an adapter's file has, and that PEFT loads in place of the base's.
#[derive(Clone, Debug)]
pub struct SavedTable {
    /// The embedding's slot, or the head's.
    pub slot: Slot,
    /// The adapter's file.
    pub file: Arc<TensorFile>,
    /// The table's name there.
    pub key: String,
}

/// All changes to the two tables. By default there are none.
#[derive(Clone, Debug, Default)]
pub struct TableChanges {
    /// The least number of rows. New ones start as the mean of the old.
    pub vocabulary: usize,
    /// The embedding's adapter. As in PEFT, it is a tied head's too only if it is [`TableAdapter::Rows`].
    pub embedding: Option<TableAdapter>,
    /// The head's adapter.
    pub head: Option<TableAdapter>,
    /// The tables that are not the base's.
    pub saved: Vec<SavedTable>,
}

impl TableChanges {
    /// Whether either table has an adapter.
    pub fn has_adapters(&self) -> bool {
        self.embedding.is_some() || self.head.is_some()
    }

    /// Whether they leave a model with this many tokens as it is.
    pub fn are_none_for(&self, vocabulary: usize) -> bool {
        self.vocabulary <= vocabulary && !self.has_adapters() && self.saved.is_empty()
    }
}

impl Outline {
    /// The model with these changes, which replace any earlier ones' adapters.
    ///
    /// # Errors
    /// If it has no such tables, or they cannot have more rows.
    #[doc(hidden)]
    pub fn with_tables(mut self, changes: &TableChanges) -> Result<Self, Error> {
        let vocabulary = self.dimensions.map_or(0, |sizes| sizes.vocabulary);
        let adapters = [&changes.embedding, &changes.head];
        if changes.are_none_for(vocabulary) {
            return Ok(self);
        }
        let refuse = |problem: &str| Err(Error::Description(problem.into()));
        if !self.has_head() || self.tensors.first().is_none_or(|first| first.slot != Slot::Embedding) {
            return refuse("the model has no embedding and head to train");
        }
        let is_fixed =
            |spec: &TensorSpec| spec.slot == Slot::LayerInputs || spec.slot.is_table() && spec.is_quantized();
        if changes.vocabulary > vocabulary && self.tensors.iter().any(is_fixed) {
            return refuse(
                "the new tokens, or those of the chat template, need more rows than this model's tables can take. Use tokens that its vocabulary has but leaves unused",
            );
        }

        let unties =
            changes.head.is_some() || matches!(changes.embedding, Some(TableAdapter::LowRank | TableAdapter::Whole));
        if unties && self.head_slot() != Slot::Head {
            self.tensors.push(TensorSpec { slot: Slot::Head, name: HEAD_NAME.into(), ..self.tensors[0].clone() });
        }
        let vocabulary = vocabulary.max(changes.vocabulary);
        self.dimensions.iter_mut().for_each(|sizes| sizes.vocabulary = vocabulary);
        self.tables = TableChanges { vocabulary, ..changes.clone() };
        for spec in self.tensors.iter_mut().filter(|spec| matches!(spec.slot, Slot::Embedding | Slot::Head)) {
            spec.shape[0] = vocabulary;
            let rows_of_b = |adapter: &TableAdapter| if *adapter == TableAdapter::LowRank { vocabulary } else { 0 };
            spec.adapter_sides =
                adapters[usize::from(spec.slot == Slot::Head)].as_ref().map(|own| [rows_of_b(own), spec.shape[1]]);
        }
        Ok(self)
    }

    /// What has been done to its embedding and its head.
    #[doc(hidden)]
    pub fn table_changes(&self) -> &TableChanges {
        &self.tables
    }

    /// The kind of adapter that the tensor in `slot` takes, if that is a table which takes one.
    #[doc(hidden)]
    pub fn table_adapter(&self, slot: Slot) -> Option<&TableAdapter> {
        match slot {
            Slot::Embedding => self.tables.embedding.as_ref(),
            Slot::Head => self.tables.head.as_ref(),
            _ => None,
        }
    }

    /// The number of rows that the adapter in `slot` has in place of a table's. They count as its rank.
    #[doc(hidden)]
    pub fn replaced_rows(&self, slot: Slot) -> Option<usize> {
        match self.table_adapter(slot)? {
            TableAdapter::LowRank => None,
            TableAdapter::Rows(tokens) => Some(tokens.len()),
            TableAdapter::Whole => Some(self.tables.vocabulary),
        }
    }
}

impl Architecture {
    /// As [`Outline::with_tables`].
    ///
    /// # Errors
    /// As there.
    #[doc(hidden)]
    pub fn with_tables(mut self, changes: &TableChanges) -> Result<Self, Error> {
        self.outline = self.outline.with_tables(changes)?;
        self.dimensions = *self.outline.dimensions().expect("it is a decoder");
        Ok(self)
    }
}

impl Checkpoint {
    /// As [`Outline::with_tables`], for a model that has had no changes yet. Its fingerprints stay those of its files.
    ///
    /// # Errors
    /// As there, and if a table cannot be read.
    #[doc(hidden)]
    pub fn with_tables(self, changes: &TableChanges) -> Result<Self, Error> {
        let mut architecture = self.architecture().clone().with_tables(changes)?;
        if architecture.outline.tables.vocabulary == 0 {
            return Ok(self);
        }
        let source = Arc::new(ChangedTables::new(&self, &mut architecture)?);
        Ok(Self::changed_from(self, architecture, source))
    }
}
