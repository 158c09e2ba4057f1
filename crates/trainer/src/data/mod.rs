//! Training and evaluation data: from the user's files to rows of tokens.
//!
//! A row goes through these stages, and each stage knows only the type that the one before it gives.
//!
//! | Stage | Takes | Gives |
//! |---|---|---|
//! | [`folder`] | the paths that the user names | the files of each split |
//! | [`published`] | the files and the card of a data set on the hub | the same |
//! | [`files`] | a file of JSON, CSV, Parquet or a spreadsheet | a [`Row`](row::Row) of named cells at a time |
//! | [`shapes`] | a row | an [`Example`](shapes::Example): a conversation or a document |
//! | [`tokenizing`] | an example | token ids, each marked as a target or not |
//! | [`dataset`] | rows of tokens | batches, and splits for evaluation |
//!
//! [`builder`] drives the stages for [`Dataset::read_all`], and writes the [`DataReport`]. [`prompts`] does the same
//! for rows that are to be answered. Every stage asks [`memory_limit`] before it allocates anything large.
//!
//! # Where a new kind of data goes
//!
//! - **Another name for a field**, such as `query` for the prompt, is one more entry in `shapes/names.rs`.
//! - **Another shape of row**, that is, another way in which fields make a conversation, is a variant of
//!   `PromptSource` in `shapes/mod.rs`. `shapes/detect.rs` recognises it, `shapes/example.rs` builds its conversation
//!   and `shapes/describe.rs` puts it in words. If its answer is computed from several fields, `find_answer` and
//!   `add_answer` change too. It then works in every file format.
//! - **Another spelling of a turn**, such as a role or a flag, belongs in `shapes/turns.rs`.
//! - **Another file format** is a variant of `Format` in `files/format.rs`, and a reader in `files/` that gives rows.
//!   Every shape then works in it.

mod builder;
mod cell;
mod dataset;
mod files;
mod folder;
mod json_text;
mod memory_limit;
mod prompts;
mod published;
mod reading;
mod report;
mod row;
mod shapes;
mod tokenizing;

pub use dataset::Dataset;
pub(crate) use dataset::{Part, Ranking, RowKind};
pub use folder::DataFiles;
pub(crate) use folder::{Split, require_no_copies};
pub use prompts::Prompt;
pub(crate) use published::{DataSetId, Splits};
pub use reading::Reading;
pub(crate) use reading::for_each_numbered_row;
pub use report::{BadRow, DataReport};
pub use shapes::Fields;
pub(crate) use tokenizing::TextSize;
