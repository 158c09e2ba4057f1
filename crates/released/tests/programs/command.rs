//! What the first release's README of `tightfit` names.

use std::path::Path;

use crate::{MODEL_FOLDER, Result};

pub fn runs_a_command_line() -> Result {
    let exit_code: u8 = tightfit::run(["tightfit", "quantize", MODEL_FOLDER, "--out", "small"]);
    assert_eq!(exit_code, 0);
    assert!(Path::new("small/model.safetensors").exists());
    Ok(())
}
