//! What generating in int8 costs in perplexity. `tightfit eval` cannot show that, as it takes the products of training.

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use tightfit_model::Checkpoint;
use tightfit_model::internal::Storage;
use tightfit_quant_core::{Code, Precision, Scheme};
use tightfit_trainer::Tokenizer;
use tightfit_transformer::internal::{Adapters, Batch, Capacity, Cpu, Decoder, Purpose};

use crate::measure::print_headings;

/// The tokens of each piece of the text.
const WINDOW: usize = 256;

#[derive(clap::Args)]
pub struct Options {
    /// The model's folder
    model: PathBuf,
    /// A text file, such as WikiText's
    text: PathBuf,
    /// How many pieces of 256 tokens to take from its start
    #[arg(long, default_value_t = 16)]
    windows: usize,
}

pub fn run(options: &Options) -> Result<()> {
    let checkpoint = Checkpoint::open(&options.model)?;
    let text = std::fs::read_to_string(&options.text)?;
    let vocabulary = checkpoint.architecture().dimensions().vocabulary;
    let tokens = Tokenizer::load(&options.model, vocabulary)?.encode_prompt(&text, false, None)?;
    let windows: Vec<&[u32]> = tokens.chunks_exact(WINDOW + 1).take(options.windows).collect();
    ensure!(!windows.is_empty(), "{} has too few tokens", options.text.display());

    print_headings(&["Weights", "Perplexity in f32", "As an answer in int8", "As a prompt in int8"]);
    for (name, scheme) in [("as stored", None), ("NF4", Some(Scheme::new(Code::Nf4).with_double_quant(true)))] {
        let in_floats = Storage::new(scheme, None);
        let in_bytes = in_floats.with_floats_as_bytes(checkpoint.architecture().as_ref());
        let exact = perplexity(&checkpoint, in_floats, Precision::F32, Purpose::Prompts, &windows)?;
        print!("| {name} | {exact:.3} |");
        for purpose in [Purpose::Answers, Purpose::Prompts] {
            let rounded = perplexity(&checkpoint, in_bytes, Precision::Int8, purpose, &windows)?;
            print!(" {rounded:.3} ({:+.2}%) |", 100.0 * (rounded / exact - 1.0));
        }
        println!();
    }
    Ok(())
}

/// A token's results do not depend on the others in its batch, so a whole window gives what one token at a time would.
fn perplexity(
    checkpoint: &Checkpoint,
    storage: Storage,
    precision: Precision,
    purpose: Purpose,
    windows: &[&[u32]],
) -> Result<f64> {
    let architecture = checkpoint.architecture();
    let weights = checkpoint.load(&storage)?;
    let mut decoder = Decoder::new(architecture, Cpu::new(&weights, Adapters::new(architecture)));
    let capacity = Capacity::new(WINDOW, WINDOW, rayon::current_num_threads());
    decoder.allocate(capacity.with_context(WINDOW).with_sequences(1, 0).with_precision(precision))?;
    let mut batch = Batch::default();
    let mut loss = 0.0;
    for window in windows {
        batch.clear_for(purpose);
        batch.push_row_in(0, 0, window.windows(2).map(|pair| (pair[0], pair[1])));
        loss += decoder.cross_entropy(std::slice::from_ref(&batch), &mut |_, _| ControlFlow::Continue(()))?;
    }
    Ok((loss / (WINDOW * windows.len()) as f64).exp())
}
