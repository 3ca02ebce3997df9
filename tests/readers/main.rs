//! Gives each reader its samples, and then seeded mutations of them. `fuzz/run` drives the same
//! checks with libFuzzer. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` try other cases, or more.
#![cfg(feature = "daemons")]
#![allow(clippy::unwrap_used)]

mod checks;

use checks::Reader;
use proptest::{
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed, TestError, TestRunner},
};

/// What readers trip over, with spaces between.
const HAZARDS: &str = "0 -1 255 65536 4294967295 18446744073709551615 1e308 NaN .. / * ** { } [ ] \
    , : - % $ ${ $( ` ' \" \\ \\040 \n \r \t \0 \x1b é \u{feff} null *a &a !!binary";

fn mutations(samples: &'static [&'static str]) -> impl Strategy<Value = Vec<u8>> {
    let words = |text: &str| Vec::from_iter(text.split(' ').map(Vec::from));
    let insertion = prop_oneof![
        3 => select(words(HAZARDS)),
        2 => select(words(&samples.join(" "))),
        1 => prop::collection::vec(any::<u8>(), 0..4),
    ];
    let edits = prop::collection::vec((any::<Index>(), 0..4usize, insertion), 1..4);
    (select(samples), edits).prop_map(|(sample, edits)| {
        let mut bytes = Vec::from(sample);
        for (at, removed, insertion) in edits {
            let at = at.index(bytes.len() + 1);
            bytes.splice(at..bytes.len().min(at + removed), insertion);
        }
        bytes
    })
}

fn exercise(readers: &[Reader]) {
    for Reader { name, samples, check } in readers {
        assert!(check(samples[0].as_bytes()), "{name} refuses its first sample");
        samples.iter().for_each(|sample| _ = check(sample.as_bytes()));
        let mut config = Config { failure_persistence: None, ..Config::default() };
        if config.rng_seed == RngSeed::Random {
            config.rng_seed = RngSeed::Fixed(1);
        }
        let result = TestRunner::new(config).run(&mutations(samples), |bytes| {
            check(&bytes);
            Ok(())
        });
        if let Err(TestError::Fail(why, input)) = &result {
            panic!("{name} fails on \"{}\": {why}", input.escape_ascii());
        }
        result.unwrap();
    }
}

#[test]
fn of_our_own_files() {
    exercise(checks::spec::READERS);
}

#[test]
fn of_other_tools_files() {
    exercise(checks::foreign::READERS);
}

#[test]
fn of_slurms_scripts_and_words() {
    exercise(checks::slurm::READERS);
}

#[test]
fn of_what_peers_send() {
    exercise(checks::peers::READERS);
}

#[test]
fn of_what_a_machine_says() {
    exercise(checks::machine::READERS);
}
