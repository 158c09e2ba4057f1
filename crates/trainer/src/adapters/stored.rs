//! A PEFT folder, matched with the slots of a model.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use tightfit_lora::internal::{PeftTable, PeftTableKind};
use tightfit_lora::{Adapter, PeftAdapter, PeftModule};
use tightfit_model::Architecture;
use tightfit_model::internal::{HEAD_MODULE, SavedTable, Slot, Slots, TableAdapter, TableChanges, TensorSpec};
use tightfit_transformer::internal::Adapters;

use crate::Error;

/// Reads the adapters in a PEFT folder.
///
/// # Errors
/// If the folder cannot be read, or does not have matrices for exactly the layers that its settings name, in this
/// model's shapes.
pub fn load_adapters(folder: &Path, architecture: &Architecture) -> Result<Adapters, Error> {
    StoredAdapters::open(folder, architecture)?.read_each(|adapter| adapter)
}

/// What the adapter in `folder` does to the embedding and the head of `base`. They must be changed so before it is loaded.
///
/// # Errors
/// If the folder cannot be read, or has the whole of any other module.
pub fn stored_table_changes(folder: &Path, base: &Architecture) -> Result<TableChanges, Error> {
    let peft = PeftAdapter::open_whole(folder)?;
    let mut changes = TableChanges::default();
    let mut adapters = HashMap::new();
    for module in peft.modules() {
        if let Some(slot) = table_slot(base, &module.name) {
            adapters.insert(slot, TableAdapter::LowRank);
            changes.vocabulary = changes.vocabulary.max(module.outputs);
        }
    }
    for table in peft.tables() {
        let name = &table.module;
        let Some(slot) = table_slot(base, name) else {
            let problem =
                format!("the adapter has all of `{name}`, and tightfit takes only the embedding and the head whole");
            return Err(Error::content(folder, problem + ". Use this adapter with PEFT"));
        };
        let mut rows = table.shape.first().copied().unwrap_or(0);
        match &table.kind {
            PeftTableKind::Frozen => {
                changes.saved.push(SavedTable { slot, file: peft.file().clone(), key: table.key.clone() })
            }
            PeftTableKind::Whole => drop(adapters.insert(slot, TableAdapter::Whole)),
            PeftTableKind::Rows(tokens) => {
                let ascending = BTreeSet::from_iter(tokens.iter().copied());
                rows = ascending.last().map_or(0, |&last| last as usize + 1);
                adapters.insert(slot, TableAdapter::Rows(ascending.into_iter().collect()));
            }
        }
        changes.vocabulary = changes.vocabulary.max(rows);
    }
    if changes.vocabulary > 2 * base.dimensions().vocabulary {
        return Err(mismatch(
            folder,
            &peft,
            format!("the adapter is for a vocabulary of {} tokens", changes.vocabulary),
        ));
    }
    (changes.embedding, changes.head) = (adapters.remove(&Slot::Embedding), adapters.remove(&Slot::Head));
    // PEFT may save the rows of a tied table twice.
    if base.head_slot() != Slot::Head
        && matches!(changes.head, Some(TableAdapter::Rows(_)))
        && changes.head == changes.embedding
    {
        changes.head = None;
    }
    Ok(changes)
}

/// The slot of the table at `module`, if that is the embedding or the head.
fn table_slot(architecture: &Architecture, module: &str) -> Option<Slot> {
    let tables = [(architecture.tensors()[0].module(), Slot::Embedding), (HEAD_MODULE, Slot::Head)];
    let own_name = architecture.own_module_name(module);
    tables.into_iter().find(|(name, _)| *name == own_name).map(|(_, slot)| slot)
}

fn mismatch(folder: &Path, peft: &PeftAdapter, problem: String) -> Error {
    let advice = match peft.base_model() {
        Some(base) => format!("It was trained on {base}"),
        None => "Check which model it was trained on".into(),
    };
    Error::content(folder, format!("{problem}. {advice}"))
}

/// What a folder has for one slot.
enum Entry {
    Module(String),
    Table(PeftTable),
}

/// A folder whose names and shapes have been checked against a model.
pub(super) struct StoredAdapters<'a> {
    architecture: &'a Architecture,
    peft: PeftAdapter,
    entries: Slots<Entry>,
}

impl<'a> StoredAdapters<'a> {
    pub fn open(folder: &Path, architecture: &'a Architecture) -> Result<Self, Error> {
        let mut stored =
            Self { architecture, peft: PeftAdapter::open_whole(folder)?, entries: Slots::new(architecture) };
        let entries = stored.match_entries()?;
        stored.entries = entries.map_err(|problem| mismatch(folder, &stored.peft, problem))?;
        Ok(stored)
    }

    /// The inner error says how the folder does not fit the model.
    fn match_entries(&self) -> Result<Result<Slots<Entry>, String>, Error> {
        let Self { architecture, peft, .. } = self;
        let adaptable = architecture.adaptable();
        let mut specs = HashMap::new();
        for &spec in &adaptable {
            specs.extend([spec.module().to_owned()].into_iter().chain(spec.routed_module()).map(|name| (name, spec)));
        }
        let find = |name: &str| specs.get(&architecture.own_module_name(name)).copied();

        let mut entries = Slots::new(architecture);
        for PeftModule { name, inputs, outputs, .. } in peft.modules() {
            // PEFT puts a bare name such as `q_proj` on an image encoder too. Training on text leaves those adapters at zero.
            if architecture.leaves_out(name) && peft.read(name)?.b().iter().all(|&value| value == 0.0) {
                continue;
            }
            let Some(spec) = find(name) else {
                return Ok(Err(format!("the adapter has `{name}`, which is not a projection in this model's layers")));
            };
            let (shape, ours) = ([*outputs, *inputs], &spec.shape);
            if *ours != shape {
                return Ok(Err(format!(
                    "the adapter's `{name}` is for a weight of {shape:?}, but this model's is {ours:?}"
                )));
            }
            entries.insert(spec.slot, Entry::Module(name.clone()));
        }
        let mut tables = Vec::from_iter(peft.tables().iter().filter(|table| table.kind != PeftTableKind::Frozen));
        tables.sort_by_key(|table| table.module == HEAD_MODULE);
        for table in tables {
            let (name, shape) = (&table.module, &table.shape);
            let is_copy_of_tied =
                name == HEAD_MODULE && architecture.head_slot() != Slot::Head && entries.get(Slot::Embedding).is_some();
            let expected =
                |spec: &TensorSpec| Some(vec![architecture.as_ref().replaced_rows(spec.slot)?, spec.shape[1]]);
            match find(name) {
                Some(spec) if expected(spec).as_ref() == Some(shape) => {
                    entries.insert(spec.slot, Entry::Table(table.clone()))
                }
                None if is_copy_of_tied => {}
                _ => {
                    return Ok(Err(format!(
                        "the adapter has rows of `{name}` in the shape {shape:?}, which this model has no place for"
                    )));
                }
            }
        }
        // PEFT's `all-linear` may have left out a router.
        let is_missing = |spec: &&TensorSpec| {
            spec.is_projection() && entries.get(spec.slot).is_none() && peft.targets(spec.module())
        };
        if let Some(spec) = adaptable.iter().copied().find(is_missing) {
            return Ok(Err(format!("the adapter targets `{}`, but has no matrices for it", spec.module())));
        }
        Ok(Ok(entries))
    }

    /// Reads the adapter in `slot`, if there is one.
    pub fn read(&self, slot: Slot) -> Result<Option<Adapter>, Error> {
        let adapter = match self.entries.get(slot) {
            None => return Ok(None),
            Some(Entry::Module(name)) => self.peft.read(name)?,
            Some(Entry::Table(table)) => self.peft.read_table(table)?,
        };
        if slot.is_table() && adapter.magnitudes().is_some() {
            return Err(Error::content(
                self.peft.file().path(),
                "tightfit has no DoRA for the embedding and the head. Use this adapter with PEFT",
            ));
        }
        Ok(Some(adapter))
    }

    /// Reads one adapter after another, and holds only what `keep` makes of each.
    pub fn read_each<T>(&self, keep: fn(Adapter) -> T) -> Result<Slots<T>, Error> {
        let mut kept = Slots::new(self.architecture);
        for spec in self.architecture.adaptable() {
            if let Some(adapter) = self.read(spec.slot)? {
                kept.insert(spec.slot, keep(adapter));
            }
        }
        Ok(kept)
    }
}
