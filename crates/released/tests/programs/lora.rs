//! What the first release's README of `tightfit-lora` names.

use std::path::Path;

use tightfit_lora::ndarray::Array2;
use tightfit_lora::quant::{Code, Output, PackedTensor, Random, Scheme, Scratch};
use tightfit_lora::{Adapter, AdapterView, GradientsMut, LoraLinear, Merged, PeftAdapter, save_peft};
use tightfit_testkit::{assert_close, matrix, max_difference, naive_product};

use crate::Result;

const ROWS: usize = 5;
const INPUTS: usize = 64;
const OUTPUTS: usize = 32;
const RANK: usize = 4;

/// An adapter with a scale of 2 whose update is not zero.
fn trained_adapter() -> Result<Adapter> {
    Ok(Adapter::from_matrices(matrix(RANK, INPUTS, 1), matrix(OUTPUTS, RANK, 2), 8.0)?)
}

fn send_and_sync<T: Send + Sync>(value: T) -> T {
    value
}

pub fn starts_variants() -> Result {
    let weight = matrix(OUTPUTS, INPUTS, 3);
    let packed = PackedTensor::pack(&weight, Scheme::new(Code::Nf4))?;
    let mut scratch = Scratch::default();
    let new_adapter = || Adapter::new(INPUTS, OUTPUTS, RANK, 8.0, Random::new(0));

    assert_eq!(new_adapter()?.with_rank_stabilized(true).scale(), 4.0);

    let dora = new_adapter()?.into_dora(&packed, &mut scratch)?;
    let merged = send_and_sync(LoraLinear::new(&packed, &dora)?).merge(&mut scratch)?;
    assert_close("DoRA starts as its base", &merged, &packed.to_array(), 1e-5);

    let loftq = new_adapter()?.into_loftq(weight.view().into(), packed.matrix(), &mut scratch)?;
    let corrected = LoraLinear::new(&packed, &loftq)?.merge(&mut scratch)?;
    assert!((corrected - &weight).pow2().sum() < (packed.to_array() - &weight).pow2().sum());
    Ok(())
}

pub fn drops_inputs() -> Result {
    let weight = matrix(OUTPUTS, INPUTS, 3);
    let adapter = trained_adapter()?.with_dropout(0.5)?;
    let x = matrix(ROWS, INPUTS, 4);
    let mut saved = vec![0.0; adapter.saved_len(ROWS)];
    let mut scratch = Scratch::default();

    let layer = LoraLinear::new(weight.view(), &adapter)?;
    let mut in_evaluation = Array2::zeros((ROWS, OUTPUTS));
    layer.forward(x.view(), Output::Set(in_evaluation.view_mut()), &mut saved, &mut scratch)?;

    let row_keys = [0, 1, 2, 3, 4];
    let mut work = vec![0.0; x.len()];
    let mut layer = layer.with_dropout(Random::new(5), &row_keys, &mut work)?;
    let mut in_training = Array2::zeros((ROWS, OUTPUTS));
    layer.forward(x.view(), Output::Set(in_training.view_mut()), &mut saved, &mut scratch)?;
    assert!((0.1..100.0).contains(&max_difference(&in_training, &in_evaluation)));

    let mut gradients = adapter.zero_gradients();
    layer.backward(x.view(), in_training.view(), None, &mut saved, &mut gradients, &mut scratch)?;
    assert!(gradients.a().pow2().sum() > 0.0);
    Ok(())
}

pub fn merges() -> Result {
    let weight = matrix(OUTPUTS, INPUTS, 3);
    let adapter = trained_adapter()?;
    let expected = &weight + 2.0 * naive_product(adapter.b(), adapter.a());
    let mut scratch = Scratch::default();

    let layer = LoraLinear::new(weight.view(), &adapter)?;
    assert_close("merge", &layer.merge(&mut scratch)?, &expected, 1e-5);
    let mut row = [0.0; INPUTS];
    layer.merge_rows(7, &mut row, &mut scratch)?;
    assert_close("merge_rows", &row, expected.row(7), 1e-5);

    let mut in_place = weight.clone();
    let merged: Merged<'_> = adapter.merge_into(in_place.view_mut(), &mut scratch)?;
    assert_close("merge_into", &in_place, &expected, 1e-5);
    merged.unmerge(in_place.view_mut(), &mut scratch)?;
    assert_close("unmerge", &in_place, &weight, 1e-5);
    Ok(())
}

pub fn borrows_matrices_and_gradients() -> Result {
    let weight = matrix(OUTPUTS, INPUTS, 3);
    let a = matrix(RANK, INPUTS, 1);
    let b = matrix(OUTPUTS, RANK, 2);
    let layer = LoraLinear::new(weight.view(), AdapterView::new(a.view(), b.view(), 1.0)?)?;
    let x = matrix(ROWS, INPUTS, 4);
    let dy = matrix(ROWS, OUTPUTS, 5);
    let mut scratch = Scratch::default();

    // Two forward passes are outstanding at once, and their backward passes add to the same gradients.
    let mut passes = vec![vec![0.0; layer.saved_len(ROWS)]; 2];
    let mut y = Array2::zeros((ROWS, OUTPUTS));
    for saved in &mut passes {
        layer.forward(x.view(), Output::Set(y.view_mut()), saved, &mut scratch)?;
    }
    let mut da = Array2::zeros(a.dim());
    let mut db = Array2::zeros(b.dim());
    for saved in &mut passes {
        let gradients = GradientsMut::new(da.view_mut(), db.view_mut(), None);
        layer.backward(x.view(), dy.view(), None, saved, gradients, &mut scratch)?;
    }
    let hidden = naive_product(x.view(), a.t()); // [rows, rank]
    assert_close("the gradient of B", &db, &(2.0 * naive_product(dy.t(), hidden.view())), 1e-4);
    Ok(())
}

pub fn writes_and_reads_peft_folders() -> Result {
    let module = "model.layers.0.self_attn.q_proj";
    let adapter = trained_adapter()?;
    let folder = Path::new("adapter");
    std::fs::create_dir(folder)?;
    save_peft(folder, "base", &[(module, &adapter)])?;

    let opened = PeftAdapter::open(folder)?;
    assert_eq!(opened.base_model(), Some("base"));
    assert_eq!(opened.modules()[0].name, module);
    assert_eq!(opened.read(module)?.b(), adapter.b());
    Ok(())
}
