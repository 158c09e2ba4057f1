//! Tests of the public interface, in one program so that they link once.

mod data;
mod files;
mod peers;
mod preference;
mod ranked_rows;
mod record;
mod runner;
mod split;
mod streaming;
mod text;
mod training;
