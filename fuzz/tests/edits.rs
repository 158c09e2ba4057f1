//! Every target, on seeded edits of its samples.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tightfit_fuzz::{NAMES, Target};

const NUMBERS: [&str; 8] = ["0", "1", "-1", "0.5", "65536", "4294967296", "18446744073709551615", "1e400"];
const PIECES: [&[u8]; 12] = [b"", b"\"", b"\n", b"\r", b",", b"{", b"}", b"[", b"\\", b"\0", b"\xE9", b"null"];

/// One change to an input.
#[derive(Clone, Debug)]
struct Edit {
    position: Index,
    /// If there is one, it replaces the next number after the position, which keeps the syntax valid.
    number: Option<&'static str>,
    /// Otherwise this replaces `replaced_len` bytes at the position.
    piece: &'static [u8],
    replaced_len: usize,
}

impl Edit {
    fn strategy() -> impl Strategy<Value = Self> {
        let fields = (any::<Index>(), prop::option::of(select(&NUMBERS[..])), select(&PIECES[..]), 0..4usize);
        fields.prop_map(|(position, number, piece, replaced_len)| Self { position, number, piece, replaced_len })
    }

    fn apply(&self, input: &mut Vec<u8>) {
        // The first byte chooses the sample, and stays.
        let position = 1 + self.position.index(input.len());
        if let Some(number) = self.number
            && let Some(gap) = input[position..].iter().position(u8::is_ascii_digit)
        {
            let start = position + gap;
            let digits = input[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            input.splice(start..start + digits, number.bytes());
        } else {
            let end = input.len().min(position + self.replaced_len);
            input.splice(position..end, self.piece.iter().copied());
        }
    }
}

// This is a single test, as allocations are counted for the whole process.
#[test]
fn samples_are_accepted_and_their_edits_neither_panic_nor_take_much_memory() {
    for name in NAMES {
        let target = Target::named(name).unwrap();
        let seeds = target.seeds();
        for (index, seed) in seeds.iter().enumerate() {
            target.run(seed).unwrap_or_else(|error| panic!("{name} refuses its sample {index}: {error}"));
        }

        let config = Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        let cases = (any::<Index>(), prop::collection::vec(Edit::strategy(), 1..4));
        let result = TestRunner::new(config).run(&cases, |(seed, edits)| {
            let mut input = seed.get(&seeds).clone();
            for edit in edits {
                edit.apply(&mut input);
            }
            // A refusal is fine. The target panics on a finding.
            let _ = target.run(&input);
            Ok(())
        });
        assert!(result.is_ok(), "{name}: {result:?}");
    }
}
