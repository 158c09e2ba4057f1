//! Generation: it picks what a whole pass would, and no answer depends on those beside it.

use std::ops::ControlFlow;

use tightfit_quant_core::{Isa, Precision};
use tightfit_testbed::checks::{SHARED, logits_of_first, whole_and_in_pieces};
use tightfit_testbed::model::{FAMILIES, Model, VOCABULARY, continuation, forward_capacity, logits};
use tightfit_testkit::{assert_close, assert_error};
use tightfit_transformer::internal::{Capacity, Generator, NO_TARGET, NextToken, Ops, Purpose, Request, Requests};
use tightfit_transformer::{Error, Sampling};

const CONTEXT: usize = 100;

#[test]
fn generation_from_the_cache_picks_what_a_whole_pass_would() {
    // The second prompt starts like the first, and the third is a part of the second.
    let prompts = [Vec::from_iter(1..21), Vec::from_iter((1..12).chain(50..55)), vec![1]];
    for name in FAMILIES {
        let model = Model::new(name).with_dora();
        let mut whole = model.on_cpu(forward_capacity(2));
        let mut cached = model.on_cpu(forward_capacity(2));
        cached.device_mut().cache_dora_lengths(model.architecture()).unwrap();
        let capacity = Capacity::new(9, 9, 2).with_adapters(model.adapter_room()).with_context(40);
        let mut generator = Generator::new(&mut cached, capacity).unwrap();
        for prompt in &prompts {
            let text = continuation(&mut generator, &mut cached, prompt);
            assert_eq!(text.len(), 41);
            let logits = logits(&mut whole, &[text.iter().map(|&id| (id, NO_TARGET)).collect()]);
            for (logits, &next) in logits.chunks(VOCABULARY).zip(&text[1..]).skip(prompt.len() - 1) {
                assert!(logits.iter().all(|&logit| logit <= logits[next as usize] + 1e-4), "{name}");
            }
        }
    }
}

#[test]
fn a_tokens_logits_have_the_same_bits_however_its_row_is_cut_and_whatever_is_beside_it() {
    let [whole, in_pieces] = whole_and_in_pieces();
    for name in ["llama", "mistral", "gemma3", "gpt2"] {
        let model = Model::new(name).in_nf4().with_lora();
        let capacity = Capacity::new(70, 70, 2).with_adapters(model.adapter_room()).with_context(CONTEXT);
        for precision in Isa::current().precisions() {
            for purpose in [Purpose::Prompts, Purpose::Answers] {
                let capacity = capacity.with_precision(precision);
                let alone = logits_of_first(&mut model.on_cpu(capacity.with_sequences(1, 0)), purpose, &whole);
                let among = logits_of_first(&mut model.on_cpu(capacity.with_sequences(3, SHARED)), purpose, &in_pieces);
                assert_close(&format!("{name}, {purpose:?} in {precision}"), &among, &alone, 0.0);
                if precision == Precision::F32 {
                    let naive = &mut model.on_naive(capacity.with_sequences(3, SHARED));
                    assert_close(name, &among, &logits_of_first(naive, purpose, &in_pieces), 1e-4);
                }
            }
        }
    }
}

/// Prompts of many lengths. Some go on alike for long enough to wait for each other, and one nearly fills the context.
fn prompts() -> Vec<Vec<u32>> {
    let prompt = |alike: u32, own: std::ops::Range<u32>| Vec::from_iter((1..=alike).chain(own));
    vec![
        prompt(3, 100..101),
        prompt(50, 100..104),
        prompt(50, 110..112),
        prompt(6, 120..122),
        prompt(6, 130..150),
        prompt(50, 100..104),
        prompt(3, 140..235),
        prompt(4, 150..151),
        prompt(45, 160..170),
    ]
}

/// Draws answers of different lengths at random, so that any change in the logits may show.
struct Answers {
    prompts: Vec<(usize, Vec<u32>)>,
    tokens: Vec<Vec<u32>>,
    most_at_once: usize,
    open: usize,
}

impl Answers {
    /// Answers those of [`prompts`] that have these numbers.
    fn to(numbers: impl Iterator<Item = usize>) -> Self {
        let prompts = numbers.map(|number| (number, prompts().swap_remove(number))).collect();
        Self { prompts, tokens: Vec::new(), most_at_once: 0, open: 0 }
    }
}

impl Requests<Error> for Answers {
    fn next_request(&mut self) -> Result<Option<Request<'_>>, Error> {
        let Some((number, prompt)) = self.prompts.get(self.tokens.len()) else { return Ok(None) };
        self.tokens.push(Vec::new());
        self.open += 1;
        self.most_at_once = self.most_at_once.max(self.open);
        let mut sampling = Sampling::default();
        sampling.temperature = 1.0;
        sampling.seed = *number as u64;
        Ok(Some(Request { prompt, sampling }))
    }

    fn on_token(&mut self, token: NextToken) -> Result<ControlFlow<()>, Error> {
        let (number, _) = self.prompts[token.request];
        let tokens = &mut self.tokens[token.request];
        tokens.push(token.id);
        if tokens.len() <= 5 * number % 11 && !token.is_last {
            return Ok(ControlFlow::Continue(()));
        }
        self.open -= 1;
        Ok(ControlFlow::Break(()))
    }
}

fn answer(model: &Model, capacity: Capacity, mut answers: Answers) -> Answers {
    let mut decoder = model.on_cpu(forward_capacity(2));
    let capacity = capacity.with_adapters(model.adapter_room()).with_context(CONTEXT);
    Generator::new(&mut decoder, capacity).unwrap().generate(&mut decoder, &mut answers).unwrap();
    answers
}

#[test]
fn an_answer_is_the_same_alone_as_among_others() {
    for (name, precision) in [("llama", Precision::Int8), ("mistral", Precision::F32), ("gemma3", Precision::Int8)] {
        let model = Model::new(name).in_nf4().with_lora();
        let alone = |number| {
            let capacity = Capacity::new(CONTEXT, CONTEXT, 1).with_precision(precision);
            answer(&model, capacity, Answers::to(number..number + 1)).tokens.remove(0)
        };
        let expected: Vec<_> = (0..prompts().len()).map(alone).collect();
        assert_eq!(expected[6].len(), 3, "the context ends it");
        for (count, shared, batch_tokens) in [(1, 0, 100), (2, SHARED, 7), (4, 0, 200), (4, SHARED, 64)] {
            let capacity = Capacity::new(batch_tokens, batch_tokens, 2).with_sequences(count, shared);
            let together = answer(&model, capacity.with_precision(precision), Answers::to(0..prompts().len()));
            assert_eq!(together.tokens, expected, "{name}, {count} at once");
            assert_eq!(together.most_at_once, count);
        }
    }
}

#[test]
fn a_prompt_that_lacks_the_shared_prefix_is_refused_and_the_generator_goes_on() {
    let model = Model::new("llama");
    let mut decoder = model.on_cpu(forward_capacity(1));
    let capacity = Capacity::new(50, 50, 1).with_context(CONTEXT).with_sequences(2, 5);
    let mut generator = Generator::new(&mut decoder, capacity).unwrap();
    for too_short_or_other in [0, 6] {
        let mut answers = Answers::to([1, too_short_or_other].into_iter());
        assert_error(generator.generate(&mut decoder, &mut answers), &["5 tokens"]);
    }
    let mut answers = Answers::to(1..5);
    generator.generate(&mut decoder, &mut answers).unwrap();
    assert_eq!(answers.tokens, answer(&model, Capacity::new(50, 50, 1), Answers::to(1..5)).tokens);
}
