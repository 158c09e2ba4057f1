use std::path::PathBuf;

/// Why an adapter could not be made, run, read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    Tensor(#[from] tightfit_quant_core::Error),
    #[error(transparent)]
    File(#[from] tightfit_store::Error),
    #[error("{name} is {value}, but must be {needed}")]
    Setting { name: &'static str, value: String, needed: &'static str },
    #[error("{}: `{field}` {problem}", path.display())]
    Config { path: PathBuf, field: String, problem: String },
    #[error(
        "{} is a pickle file, which can run code and is never loaded. Load it with PEFT and call `save_pretrained` \
         to convert it",
        path.display()
    )]
    Pickle { path: PathBuf },
    #[error("the adapter for `{module}` holds NaN or infinity, so nothing was written")]
    NotFinite { module: String },
    #[error("`{module}` is listed twice, so nothing was written")]
    Duplicate { module: String },
    #[error(
        "`{first}` and `{other}` differ in {setting}, which PEFT sets once for all adapters, so nothing was written"
    )]
    Mixed { setting: String, first: String, other: String },
    #[error("`saved` {problem}")]
    Saved { problem: &'static str },
    #[error("the adapter has no dropout rate. Give it one with `Adapter::with_dropout` or `AdapterView::with_dropout`")]
    NoDropoutRate,
    #[error(
        "the adapter has a dropout of {rate}, which this backward pass would leave out. Run both passes through \
         `LoraLinear::with_dropout`, or turn it off with `LoraLinear::without_dropout`"
    )]
    DropoutNotApplied { rate: f64 },
    #[error("the number of dropout keys is {keys}, but must be {rows}: one for each row")]
    DropoutKeys { keys: usize, rows: usize },
    #[error("dropout's `work` has length {len}, but needs {keys} × {inputs}: a row of inputs for each of the keys")]
    DropoutWork { len: usize, keys: usize, inputs: usize },
    #[error("this merge was already undone")]
    AlreadyUnmerged,
}
