//! Sizes that the fixtures lack: widths and ranks that fill no tile, large heads, long rows and several chunks of the
//! vocabulary.

use tightfit_bench::internal::{LlamaSizes, write_model};
use tightfit_model::Streamed;
use tightfit_testbed::model::{Model, Outcome, Row, batch};
use tightfit_testkit::assert_relative;
use tightfit_transformer::internal::{Capacity, NO_TARGET, NextTokenLoss};

use crate::Rig;

/// A model with adapters of this rank on every projection.
fn model(sizes: LlamaSizes, sliding_window: Option<usize>, rank: usize) -> (Model, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let mut config = sizes.untied_config();
    config["model_type"] = "mistral".into();
    config["sliding_window"] = sliding_window.into();
    write_model(folder.path(), &config, 0).unwrap();
    (Model::open("a random model", folder.path()).with_random_adapters(rank), folder)
}

fn row(len: u32, vocabulary: usize) -> Row {
    let token = |position: u32| (position * 7919 + len) % vocabulary as u32;
    (0..len)
        .map(|position| (token(position), if position % 5 == 1 { NO_TARGET } else { token(position + 1) }))
        .collect()
}

#[test]
fn every_gradient_agrees_with_the_naive_device() {
    let Some(rig) = Rig::find() else { return };
    let odd = LlamaSizes { vocabulary: 2500, hidden: 30, intermediate: 51, layers: 3, heads: 3, kv_heads: 1 };
    let one_large_head = LlamaSizes { vocabulary: 257, hidden: 256, intermediate: 9, layers: 1, heads: 1, kv_heads: 1 };
    let many_heads = LlamaSizes { vocabulary: 256, hidden: 14, intermediate: 130, layers: 1, heads: 7, kv_heads: 7 };
    for (sizes, window, rank, longest) in
        [(odd, Some(37), 33, 131), (one_large_head, None, 1, 67), (many_heads, None, 17, 290)]
    {
        let (model, _folder) = model(sizes, window, rank);
        let batches = [batch(&[1, longest, 33].map(|len| row(len, sizes.vocabulary)))];
        let capacity = Capacity::new(400, 300, 1).with_adapters(model.adapter_room()).with_backward(sizes.layers, 1);
        let check = |model: &Model, rig: &Rig| {
            let mut ours =
                Outcome::of(&mut rig.decoder(model, capacity.with_slice(77)), &batches, &mut NextTokenLoss::new(1));
            let mut naive = Outcome::of(&mut model.on_naive(capacity), &batches, &mut NextTokenLoss::new(1));
            let what = format!("{sizes:?}");
            assert_relative(&what, &[ours.loss as f32], &[naive.loss as f32], 1e-5);
            for (ours, naive) in ours.gradients.tensors_mut().zip(naive.gradients.tensors_mut()) {
                assert_relative(&what, &*ours, &*naive, 1e-4);
            }
        };
        let model = model.in_nf4();
        check(&model, &rig.streaming(Streamed::Everything));
        check(&model.in_f32().with_trained_weights(), &rig);
    }
}
