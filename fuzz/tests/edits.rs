//! Every target, on seeded edits of its samples.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tightfit_fuzz::{NAMES, Target};

const NUMBERS: [&str; 8] = ["0", "1", "-1", "0.5", "65536", "4294967296", "18446744073709551615", "1e400"];
const PIECES: [&[u8]; 12] = [b"", b"\"", b"\n", b"\r", b",", b"{", b"}", b"[", b"\\", b"\0", b"\xE9", b"null"];

/// Replaces the next number, which keeps the syntax, or else a few bytes.
fn edit(input: &mut Vec<u8>, (place, number, piece, len): (Index, Option<&str>, &[u8], usize)) {
    let at = 1 + place.index(input.len());
    match number.zip(input[at..].iter().position(u8::is_ascii_digit)) {
        Some((number, gap)) => {
            let digits = input[at + gap..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            input.splice(at + gap..at + gap + digits, number.bytes());
        }
        None => drop(input.splice(at..input.len().min(at + len), piece.iter().copied())),
    }
}

// One test, as allocations are counted for the whole process.
#[test]
fn samples_are_accepted_and_their_edits_neither_panic_nor_take_much_memory() {
    for name in NAMES {
        let target = Target::named(name).unwrap();
        let seeds = target.seeds();
        seeds.iter().for_each(|seed| target.run(seed).unwrap_or_else(|error| panic!("{name} {}: {error}", seed[0])));
        let one = (any::<Index>(), prop::option::of(select(&NUMBERS[..])), select(&PIECES[..]), 0..4usize);
        let config = Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        let result =
            TestRunner::new(config).run(&(any::<Index>(), prop::collection::vec(one, 1..4)), |(seed, edits)| {
                let mut input = seed.get(&seeds).clone();
                edits.into_iter().for_each(|one| edit(&mut input, one));
                let _ = target.run(&input);
                Ok(())
            });
        assert!(result.is_ok(), "{name}: {result:?}");
    }
}
