//! Runs the first release's programs against today's crates.
//!
//! This binary starts itself once for each program, in a new working folder that holds the files which the programs
//! open. A program passes if it exits with success.

mod command;
mod lora;
mod optim4bit;
mod planner;
mod quant_core;
mod trainer;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use tightfit_testkit::{copy_fixture, fixture};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The environment variable that tells a child process which program it is.
const PROGRAM_VARIABLE: &str = "TIGHTFIT_RELEASED_PROGRAM";
/// The folder that the trainer's README opens. Here it holds a tiny random model.
const MODEL_FOLDER: &str = "SmolLM2-135M-Instruct";

struct Program {
    name: &'static str,
    main: fn() -> Result,
}

/// The program in the file `vendor/NAME.rs`, which has a `main` function.
macro_rules! example {
    ($name:literal) => {{
        #[allow(warnings, clippy::all)]
        mod example {
            include!(concat!("../../vendor/", $name, ".rs"));

            pub fn run() -> crate::Result {
                Ok(main()?)
            }
        }
        Program { name: $name, main: example::run }
    }};
}

/// The program in the file `vendor/NAME.rs`, which is one block.
macro_rules! readme {
    ($name:literal) => {{
        #[allow(warnings, clippy::all)]
        fn run() -> Result {
            let program = || include!(concat!("../../vendor/", $name, ".rs"));
            Ok(program()?)
        }
        Program { name: $name, main: run }
    }};
}

/// A function of these tests that uses what a README names in its prose.
macro_rules! prose {
    ($function:path) => {
        Program { name: stringify!($function), main: $function }
    };
}

const PROGRAMS: &[Program] = &[
    example!("count_layers"),
    example!("formats"),
    example!("own_network"),
    example!("regression"),
    example!("will_it_fit"),
    readme!("lora_readme"),
    readme!("optim4bit_readme"),
    readme!("planner_readme"),
    readme!("quant_core_readme"),
    readme!("trainer_readme"),
    prose!(command::runs_a_command_line),
    prose!(lora::starts_variants),
    prose!(lora::drops_inputs),
    prose!(lora::merges),
    prose!(lora::borrows_matrices_and_gradients),
    prose!(lora::writes_and_reads_peft_folders),
    prose!(optim4bit::steps_one_tensor_in_any_precision),
    prose!(optim4bit::changes_settings_and_keeps_statistics),
    prose!(planner::reads_a_model),
    prose!(planner::counts_the_callers_memory),
    prose!(planner::stores_jobs_and_plans),
    prose!(quant_core::measures_a_tensor),
    prose!(quant_core::packs_in_other_ways),
    prose!(quant_core::calibrates),
    prose!(quant_core::borrows_and_stores_a_tensor),
    prose!(quant_core::converts_floats),
    prose!(trainer::changes_gradients),
    prose!(trainer::stops_and_resumes),
    prose!(trainer::shares_a_run),
];

// The names that the READMEs mention only as re-exported, or as passed on by another crate.
#[allow(unused_imports)]
use {
    tightfit_bench::{half as _, ndarray as _},
    tightfit_lora::{half as _, ndarray as _, quant as _},
    tightfit_optim4bit::{half as _, ndarray as _},
    tightfit_planner::{half as _, ndarray as _},
    tightfit_store::Error as _,
    tightfit_transformer::Error as _,
};

fn main() -> Result {
    if let Ok(name) = env::var(PROGRAM_VARIABLE) {
        let program = PROGRAMS.iter().find(|program| program.name == name).ok_or("there is no such program")?;
        return (program.main)();
    }
    let mut failed = Vec::new();
    for program in PROGRAMS {
        if !passes(program)? {
            failed.push(program.name);
        }
    }
    assert!(failed.is_empty(), "these programs of the first release failed: {failed:?}");
    Ok(())
}

/// Runs a program in a child process, and prints its output if it fails.
fn passes(program: &Program) -> Result<bool> {
    let folder = tempfile::tempdir()?;
    add_inputs(folder.path())?;
    let mut child = Command::new(env::current_exe()?);
    let output = child.env(PROGRAM_VARIABLE, program.name).current_dir(folder.path()).output()?;
    if output.status.success() {
        println!("program {} ... ok", program.name);
    } else {
        println!("program {} ... FAILED", program.name);
        println!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    }
    Ok(output.status.success())
}

fn add_inputs(folder: &Path) -> Result {
    copy_fixture("llama", &folder.join(MODEL_FOLDER));
    fs::copy(fixture("chats.jsonl"), folder.join("rows.jsonl"))?;
    Ok(())
}
