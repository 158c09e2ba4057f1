//! The first release's programs for candle still work. `crates/released/README.md` says where they come from.

use candle_core::{DType, Device, Module, Result};
use candle_nn::{VarBuilder, VarMap};
use tightfit_candle::optim4bit::{Precision, Settings};
use tightfit_candle::quant::{Code, Scheme};
use tightfit_candle::{AdamW4bit, LoraConfig, PackedLinear, QloraLinear, pack};
use tightfit_lora::PeftAdapter;
use tightfit_testkit::fixture;

use crate::{flat, random};

#[allow(warnings, clippy::all)]
mod llama {
    include!("../../../released/vendor/llama/main.rs");

    /// Stands in for the standard library, so that the example reads the test's arguments and not the test runner's.
    mod std {
        pub use ::std::{fs, path};

        pub mod env {
            pub static ARGUMENTS: ::std::sync::OnceLock<Vec<String>> = ::std::sync::OnceLock::new();

            pub fn args() -> impl Iterator<Item = String> {
                ARGUMENTS.wait().iter().cloned()
            }
        }
    }

    pub fn run(arguments: Vec<String>) -> Result<()> {
        std::env::ARGUMENTS.get_or_init(|| arguments);
        main()
    }
}

#[test]
#[allow(warnings, clippy::all)]
fn the_readmes_program_runs() -> Result<()> {
    include!("../../../released/vendor/candle_readme.rs")
}

#[test]
fn the_example_writes_an_adapter() -> anyhow::Result<()> {
    let out = tempfile::tempdir()?;
    let data = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/tickets-train.jsonl");
    let model = fixture("llama");
    let arguments = ["llama", model.to_str().unwrap(), data, out.path().to_str().unwrap(), "2"];
    llama::run(arguments.map(String::from).to_vec())?;
    // The model has two layers, each with seven projections.
    assert_eq!(PeftAdapter::open(out.path())?.modules().len(), 14);
    Ok(())
}

/// The example already uses the other items that the README names.
#[test]
fn dropout_works_and_the_optimizer_is_saved_and_loaded() -> Result<()> {
    let base = PackedLinear::new(pack(&random((32, 64), 1), Scheme::new(Code::Nf4))?, None)?;
    let adapters = VarMap::new();
    let variables = VarBuilder::from_varmap(&adapters, DType::F32, &Device::Cpu);
    let layer = QloraLinear::new(base, LoraConfig::new(4, 8.0), variables.pp("layer"))?;
    let settings = Settings::default().with_learning_rate(0.1).with_precision(Precision::BITS_8);
    let mut optimizer = AdamW4bit::from_var_map(&adapters, settings)?;

    let x = random((2, 64), 2);
    let loss = layer.forward_with_dropout(&x, 0.5)?.sqr()?.mean_all()?;
    optimizer.step_clipped(&loss.backward()?, 1.0)?;
    assert_ne!(flat(&layer.forward_with_dropout(&x, 0.5)?), flat(&layer.forward(&x)?));

    let folder = tempfile::tempdir()?;
    optimizer.save(folder.path().join("first"))?;
    let mut resumed = AdamW4bit::from_var_map(&adapters, settings)?;
    resumed.load(folder.path().join("first"))?;
    resumed.save(folder.path().join("second"))?;
    assert_eq!(std::fs::read(folder.path().join("first"))?, std::fs::read(folder.path().join("second"))?);
    Ok(())
}
