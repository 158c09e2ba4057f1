use std::path::PathBuf;

/// Why an adapter could not be made, run, read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A tensor has the wrong shape, or there is not enough memory for it.
    #[error(transparent)]
    Tensor(#[from] tightfit_quant_core::Error),
    /// A file could not be read or written, or is damaged.
    #[error(transparent)]
    File(#[from] tightfit_store::Error),
    /// A setting is out of its range.
    #[error("{name} is {value}, but must be {needed}")]
    Setting {
        /// The setting, in words.
        name: &'static str,
        /// The value that was given.
        value: String,
        /// The values that are allowed, in words.
        needed: &'static str,
    },
    /// A field of PEFT's config is missing, or asks for something that is not implemented.
    #[error("{}: `{field}` {problem}", path.display())]
    Config {
        /// The config file.
        path: PathBuf,
        /// The field's key.
        field: String,
        /// What is wrong with the field.
        problem: String,
    },
    /// The folder holds its matrices only as a pickle.
    #[error(
        "{} is a pickle file, which can run code and is never loaded. Load it with PEFT and call `save_pretrained` \
         to convert it",
        path.display()
    )]
    Pickle {
        /// The pickle file.
        path: PathBuf,
    },
    /// An adapter that was to be saved holds NaN or infinity.
    #[error("the adapter for `{module}` holds NaN or infinity, so nothing was written")]
    NotFinite {
        /// The path of the adapter's layer.
        module: String,
    },
    /// Two adapters that were to be saved are for the same layer.
    #[error("`{module}` is listed twice, so nothing was written")]
    Duplicate {
        /// The path of that layer.
        module: String,
    },
    /// Adapters that were to be saved differ in a setting that PEFT's config holds only once.
    #[error(
        "`{first}` and `{other}` differ in {setting}, which PEFT sets once for all adapters, so nothing was written"
    )]
    Mixed {
        /// The setting, in words.
        setting: String,
        /// The path of the first layer in the list.
        first: String,
        /// The path of a layer that differs from the first.
        other: String,
    },
    /// The `saved` of a backward pass is not from the matching forward pass.
    #[error("`saved` {problem}")]
    Saved {
        /// How it fails to match.
        problem: &'static str,
    },
    /// A pass with dropout was asked of an adapter that has no dropout rate.
    #[error("the adapter has no dropout rate. Give it one with `Adapter::with_dropout` or `AdapterView::with_dropout`")]
    NoDropoutRate,
    /// A plain backward pass was asked of an adapter that has a dropout rate.
    #[error(
        "the adapter has a dropout of {rate}, which this backward pass would leave out. Run both passes through \
         `LoraLinear::with_dropout`, or turn it off with `LoraLinear::without_dropout`"
    )]
    DropoutNotApplied {
        /// The adapter's dropout rate.
        rate: f64,
    },
    /// Dropout was not given one key for each row of the input.
    #[error("the number of dropout keys is {keys}, but must be {rows}: one for each row")]
    DropoutKeys {
        /// The number of keys.
        keys: usize,
        /// The number of rows in the input.
        rows: usize,
    },
    /// Dropout's work buffer is too short for the input.
    #[error("dropout's `work` has length {len}, but needs {keys} × {inputs}: a row of inputs for each of the keys")]
    DropoutWork {
        /// The buffer's length.
        len: usize,
        /// The number of keys.
        keys: usize,
        /// The number of the layer's inputs.
        inputs: usize,
    },
    /// A backward pass was given room for the gradient of a bias that its layer does not have.
    #[error("the gradients include a bias's, but the layer has no bias. Give it one with `LoraLinear::with_bias`")]
    NoBias,
    /// A merge was undone for a second time.
    #[error("this merge was already undone")]
    AlreadyUnmerged,
}
