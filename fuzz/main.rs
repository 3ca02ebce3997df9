//! One fuzz target for each reader, chosen by the variable READER. Without it, lists them.
#![no_main]

#[path = "../tests/readers/checks/mod.rs"]
mod checks;

use checks::{Reader, foreign, machine, peers, slurm, spec};
use std::{env, fs, path::PathBuf, sync::LazyLock};

static READER: LazyLock<&Reader> = LazyLock::new(|| {
    let all = [spec::READERS, foreign::READERS, slurm::READERS, peers::READERS, machine::READERS];
    let mut readers = all.into_iter().flatten();
    let Ok(name) = env::var("READER") else {
        readers.for_each(|reader| println!("{}", reader.name));
        std::process::exit(0)
    };
    readers.find(|reader| reader.name == name).expect("READER names no reader")
});

/// The corpus is the first argument, unless that is one input to run again.
fn sow_corpus(reader: &Reader) {
    let Some(corpus) = env::args_os().nth(1).map(PathBuf::from).filter(|path| !path.is_file())
    else {
        return;
    };
    fs::create_dir_all(&corpus).expect("cannot make the corpus");
    for (at, sample) in reader.samples.iter().enumerate() {
        fs::write(corpus.join(format!("sample-{at}")), sample).expect("cannot write a sample");
    }
}

libfuzzer_sys::fuzz_target!(init: sow_corpus(&READER), |bytes: &[u8]| {
    (READER.check)(bytes);
});
