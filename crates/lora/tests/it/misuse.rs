//! Calls that would give wrong numbers are errors, and change nothing.

use tightfit_lora::ndarray::Array2;
use tightfit_lora::quant::{Output, Random, Scratch};
use tightfit_lora::{Adapter, Error, Gradients, LoraLinear};
use tightfit_testkit::{assert_close, assert_error, matrix};

use crate::adapter;

const ROWS: usize = 5;
const INPUTS: usize = 8;
const OUTPUTS: usize = 6;
const KEYS: &[u64] = &[0, 1, 2, 3, 4];

/// How a pass is run.
#[derive(Clone, Copy)]
enum Mode {
    Plain,
    WithoutDropout,
    /// The pass has dropout, with this seed and these keys.
    Dropout(u64, &'static [u64]),
}

/// One layer and the buffers of its passes.
struct Setup {
    adapter: Adapter,
    x: Array2<f32>,
    saved: Vec<f32>,
    gradients: Gradients,
}

impl Setup {
    fn new(is_dora: bool, rate: Option<f64>) -> Self {
        let mut adapter = adapter(INPUTS, OUTPUTS, is_dora);
        if let Some(rate) = rate {
            adapter = adapter.with_dropout(rate).unwrap();
        }
        let saved = vec![0.0; adapter.saved_len(ROWS)];
        Self { gradients: adapter.zero_gradients(), adapter, x: matrix(ROWS, INPUTS, 5), saved }
    }

    fn forward(&mut self, mode: Mode) -> Result<(), Error> {
        let base = matrix(OUTPUTS, INPUTS, 1);
        let layer = LoraLinear::new(base.view(), &self.adapter)?;
        let mut y = Array2::zeros((ROWS, OUTPUTS));
        let y = Output::Set(y.view_mut());
        let scratch = &mut Scratch::new(1);
        match mode {
            Mode::Plain => layer.forward(self.x.view(), y, &mut self.saved, scratch),
            Mode::WithoutDropout => layer.without_dropout().forward(self.x.view(), y, &mut self.saved, scratch),
            Mode::Dropout(seed, keys) => layer
                .with_dropout(Random::new(seed), keys, &mut [0.0; ROWS * INPUTS])?
                .forward(self.x.view(), y, &mut self.saved, scratch),
        }
    }

    fn backward(&mut self, mode: Mode) -> Result<(), Error> {
        let Self { adapter, x, saved, gradients } = self;
        let base = matrix(OUTPUTS, INPUTS, 1);
        let layer = LoraLinear::new(base.view(), &*adapter)?;
        let dy = matrix(ROWS, OUTPUTS, 6);
        let scratch = &mut Scratch::new(1);
        match mode {
            Mode::Plain => layer.backward(x.view(), dy.view(), None, saved, gradients, scratch),
            Mode::WithoutDropout => {
                layer.without_dropout().backward(x.view(), dy.view(), None, saved, gradients, scratch)
            }
            Mode::Dropout(seed, keys) => layer
                .with_dropout(Random::new(seed), keys, &mut [0.0; ROWS * INPUTS])?
                .backward(x.view(), dy.view(), None, saved, gradients, scratch),
        }
    }

    #[track_caller]
    fn assert_backward_is_refused(&mut self, mode: Mode, words: &[&str]) {
        let saved_before = self.saved.clone();
        let gradients_before = self.gradients.clone();
        assert_error(self.backward(mode), words);
        assert_eq!(self.saved, saved_before);
        assert_eq!(self.gradients, gradients_before);
    }
}

#[test]
fn saved_serves_one_backward_pass() {
    for is_dora in [false, true] {
        for (rate, mode) in [(None, Mode::Plain), (Some(0.3), Mode::Dropout(1, KEYS))] {
            let mut setup = Setup::new(is_dora, rate);
            setup.assert_backward_is_refused(mode, &["`saved`", "not filled"]);
            for _ in 0..2 {
                setup.forward(mode).unwrap();
                setup.backward(mode).unwrap();
                setup.assert_backward_is_refused(mode, &["`saved`", "used up"]);
            }
        }
    }
}

#[test]
fn saved_is_for_its_own_input_and_adapter() {
    let changes: [fn(&mut Setup); 2] = [
        |setup| setup.x = matrix(ROWS, INPUTS, 7),
        |setup| setup.adapter.tensors_mut().flatten().for_each(|value| *value += 0.01),
    ];
    for change in changes {
        let mut setup = Setup::new(false, None);
        setup.forward(Mode::Plain).unwrap();
        change(&mut setup);
        setup.assert_backward_is_refused(Mode::Plain, &["`saved`", "this adapter", "this `x`"]);
    }
}

#[test]
fn both_passes_need_the_same_dropout() {
    for is_dora in [false, true] {
        let mut setup = Setup::new(is_dora, Some(0.3));
        setup.forward(Mode::Dropout(1, KEYS)).unwrap();
        setup.assert_backward_is_refused(Mode::Plain, &["dropout"]);
        for mode in [Mode::WithoutDropout, Mode::Dropout(2, KEYS), Mode::Dropout(1, &[1, 0, 2, 3, 4])] {
            setup.assert_backward_is_refused(mode, &["other dropout"]);
        }
        setup.adapter = setup.adapter.with_dropout(0.2).unwrap();
        setup.assert_backward_is_refused(Mode::Dropout(1, KEYS), &["other dropout"]);
        setup.forward(Mode::Plain).unwrap();
        setup.assert_backward_is_refused(Mode::Dropout(1, KEYS), &["other dropout"]);
    }
}

#[test]
fn dropout_that_is_set_in_only_one_place_is_refused() {
    assert_error(Setup::new(false, None).forward(Mode::Dropout(1, KEYS)), &["no dropout rate"]);
    let mut setup = Setup::new(false, Some(0.3));
    setup.forward(Mode::Plain).unwrap();
    setup.assert_backward_is_refused(Mode::Plain, &["dropout of 0.3", "with_dropout"]);
}

#[test]
fn dropout_can_be_turned_off_on_purpose() {
    let gradients = |rate, mode| {
        let mut setup = Setup::new(false, rate);
        setup.forward(mode).unwrap();
        setup.backward(mode).unwrap();
        setup.gradients
    };
    let plain = gradients(None, Mode::Plain);
    assert_eq!(gradients(Some(0.3), Mode::WithoutDropout), plain);
    assert_eq!(gradients(Some(0.0), Mode::Dropout(1, KEYS)), plain);
}

#[test]
fn wrong_keys_and_work_are_named() {
    let mut setup = Setup::new(false, Some(0.3));
    assert_error(setup.forward(Mode::Dropout(1, &[0, 1])), &["keys is 2", "must be 5"]);
    assert_error(setup.forward(Mode::Dropout(1, &[0; 6])), &["`work`", "keys"]);
    setup.x = matrix(ROWS, 3, 1);
    assert_error(setup.forward(Mode::Dropout(1, KEYS)), &["x has shape [5, 3]"]);
}

#[test]
fn a_merge_is_undone_once() {
    for is_dora in [false, true] {
        let adapter = adapter(INPUTS, OUTPUTS, is_dora);
        let scratch = &mut Scratch::new(1);
        let mut weight = matrix(OUTPUTS, INPUTS, 1);
        let merged = adapter.merge_into(weight.view_mut(), scratch).unwrap();
        let clone = merged.clone();
        assert_error(merged.unmerge(weight.view_mut().reversed_axes(), scratch), &["shape"]);
        merged.unmerge(weight.view_mut(), scratch).unwrap();
        assert_error(merged.unmerge(weight.view_mut(), scratch), &["already undone"]);
        assert_error(clone.unmerge(weight.view_mut(), scratch), &["already undone"]);
        assert_close("the weight", &weight, &matrix(OUTPUTS, INPUTS, 1), 1e-5);
    }
}

#[test]
fn an_adapter_that_no_machine_could_hold_is_an_error() {
    assert_error(Adapter::new(1 << 56, 1, 1, 1.0, Random::new(0)), &["cannot be allocated"]);
    assert_error(Adapter::new(1, 1 << 56, 1, 1.0, Random::new(0)), &["cannot be allocated"]);
}
