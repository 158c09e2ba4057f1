//! The parts into which a plan divides memory.

use std::fmt;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

/// A part of a run's memory. It displays as its key in a plan's JSON, such as `kv_cache`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::AsRefStr, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Component {
    /// The model's weights, apart from the embeddings and the head.
    Weights,
    /// The table of token embeddings.
    Embeddings,
    /// The output matrix, unless it is tied to the embeddings.
    Head,
    /// The names, shapes and containers of the tensors.
    Bookkeeping,
    /// The adapters' weights.
    Adapters,
    /// The gradients of the trained weights.
    Gradients,
    /// The optimizer's moments.
    Optimizer,
    /// What the layers compute in a pass, and what they keep for the backward pass.
    Activations,
    /// The logits and, in training, their gradient.
    Logits,
    /// The cached keys and values of attention.
    KvCache,
    /// Buffers that a single operation needs while it runs.
    Scratch,
    /// The buffers through which several GPUs exchange weights and gradients.
    Communication,
    /// An allowance for PyTorch's small allocations, which the plan does not count one by one.
    Margin,
    /// The run's temporary files, if their folder is [in RAM](crate::Planner::with_temporary_files_in_ram).
    TemporaryFiles,
    /// All that the job holds on a GPU that [shares the machine's memory](crate::GpuMemory::shared).
    Gpu,
    /// A GPU's driver, with the kernels that it has compiled. Only the caller adds it.
    Driver,
    /// The tokenized data. Only the caller adds it, with [`Planner::with_component`](crate::Planner::with_component).
    Data,
    /// The tokenizer. Only the caller adds it.
    Tokenizer,
    /// The program's code, its stacks and the allocator's overhead. Only the caller adds it.
    Process,
}

/// The name of an entry in [`Components`]: a [`Component`], or any other name that the caller chose.
///
/// A string that spells a `Component` converts to that component, so `"process"` and [`Component::Process`] are the
/// same entry.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum ComponentName {
    /// One of the components that the planner knows.
    BuiltIn(Component),
    /// Memory that the caller added under a name of its own. Make it from a string, with `into`.
    #[non_exhaustive]
    Custom {
        /// The name, which no built-in component has.
        name: String,
    },
}

impl From<Component> for ComponentName {
    fn from(component: Component) -> Self {
        Self::BuiltIn(component)
    }
}

impl From<&str> for ComponentName {
    fn from(name: &str) -> Self {
        match name.parse() {
            Ok(component) => Self::BuiltIn(component),
            Err(_) => Self::Custom { name: name.into() },
        }
    }
}

impl From<&String> for ComponentName {
    fn from(name: &String) -> Self {
        name.as_str().into()
    }
}

impl From<String> for ComponentName {
    fn from(name: String) -> Self {
        name.as_str().into()
    }
}

impl From<ComponentName> for String {
    fn from(name: ComponentName) -> Self {
        name.to_string()
    }
}

impl AsRef<str> for ComponentName {
    fn as_ref(&self) -> &str {
        match self {
            Self::BuiltIn(component) => component.as_ref(),
            Self::Custom { name } => name,
        }
    }
}

impl fmt::Display for ComponentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_ref())
    }
}

/// The bytes of each component that a phase holds. It serializes as a map from names to bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Components(IndexMap<ComponentName, usize>);

impl Components {
    /// The bytes of `component`, which are 0 if the phase does not hold it.
    pub fn get(&self, component: Component) -> usize {
        self.0.get(&ComponentName::BuiltIn(component)).copied().unwrap_or(0)
    }

    /// The bytes of the component called `name`, which may be one that the caller added.
    ///
    /// Returns `None` if that is neither the name of a [`Component`] nor that of anything in this phase.
    pub fn by_name(&self, name: &str) -> Option<usize> {
        match ComponentName::from(name) {
            ComponentName::BuiltIn(component) => Some(self.get(component)),
            custom => self.0.get(&custom).copied(),
        }
    }

    /// Each component that takes any memory, with its bytes.
    pub fn iter(&self) -> impl Iterator<Item = (&ComponentName, usize)> {
        self.0.iter().map(|(name, &bytes)| (name, bytes))
    }

    /// Adds `bytes` to a component. A new component goes to the end.
    pub(crate) fn add(&mut self, name: ComponentName, bytes: usize) {
        if bytes > 0 {
            let sum = self.0.entry(name).or_default();
            *sum = sum.saturating_add(bytes);
        }
    }
}
