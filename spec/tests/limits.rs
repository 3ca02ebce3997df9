//! Each limit on a file, from just below and from just above.
#![allow(clippy::unwrap_used)]

use ranq_spec::{Document, Job, in_order};
use serde::de::DeserializeOwned;
use serde_json::Value;

fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let document = Document::from_bytes("f", text.as_bytes());
    document.and_then(|document| document.parse()).map_err(|error| error.to_string())
}

fn job(text: &str) -> Result<(), String> {
    parse::<Job>(text)?.check().map_err(|invalid| invalid.to_string())
}

#[track_caller]
fn assert_limit(most: usize, refusal: &str, read: impl Fn(usize) -> Result<(), String>) {
    assert_eq!(read(most), Ok(()));
    let error = read(most + 1).unwrap_err();
    assert!(error.contains(refusal), "{error:.500}");
}

#[test]
fn of_size() {
    assert_limit(1 << 20, "larger than 1 MiB; put data", |bytes| {
        job(&format!("command: x\n#{}", " ".repeat(bytes - 12)))
    });
    assert_limit(10, "`command` makes the job larger than 1 MiB", |copies| {
        job(&format!("command: [&a {}{}]", "x".repeat(100_000), ", *a".repeat(copies - 1)))
    });
}

#[test]
fn of_nesting() {
    assert_limit(64, "nested more than 64 levels", |levels| {
        parse::<Value>(&format!("{}x", "- ".repeat(levels))).map(drop)
    });
    assert!(parse::<Value>(&"[".repeat(1 << 20)).is_err());
}

#[test]
fn of_aliases() {
    let copies = |of: &str, copies: usize| {
        parse::<Value>(&format!("[&a {of}{}]", ", *a".repeat(copies - 1))).map(drop)
    };
    let refusal = "with them written out 250000 values and 16 MiB of text; split it";
    assert_limit(50_000, refusal, |aliases| copies("x", aliases + 1));
    assert_limit(32, refusal, |count| copies(&"x".repeat(512 << 10), count));
    assert_limit(249, refusal, |count| copies(&format!("[{}]", "x,".repeat(999)), count));
    let level = |at: u32| format!("- &a{} [{}]\n", at + 1, format!("*a{at},").repeat(9));
    let bomb = format!("- &a0 x\n{}", String::from_iter((0..20).map(level)));
    assert!(parse::<Value>(&bomb).unwrap_err().contains(refusal));
    assert!(Document::from_bytes("f", bomb.as_bytes()).unwrap().is_list());
}

#[test]
fn of_tasks() {
    assert_limit(10_000_000, "split the job", |tasks| {
        job(&format!("command: x\narray: 1-{tasks}"))
    });
    assert_limit(10_000, "in 10000 ranges", |ranges| {
        let indices = Vec::from_iter((0..ranges).map(|index| index.to_string()));
        job(&format!("command: x\narray: {}", indices.join(",")))
    });
    assert_limit(7, "more than 10000000 tasks; try `sweep_mode: random`", |variables| {
        let line = |at| format!("  v{at}: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]\n");
        job(&format!("command: x\nsweep:\n{}", String::from_iter((0..variables).map(line))))
    });
}

#[test]
fn of_the_environment() {
    let env = |values: &[usize]| {
        let line = |(name, bytes): (char, &usize)| format!("  {name}: {}\n", "x".repeat(bytes - 1));
        job(&format!("command: x\nenv:\n{}", String::from_iter(('A'..).zip(values).map(line))))
    };
    assert_limit(127 << 10, "127 KiB in A; `send` a file", |bytes| env(&[bytes]));
    assert_limit(512 << 10, "larger than 512 KiB; `send` a file", |bytes| {
        env(&[100_000, 100_000, 100_000, 100_000, bytes - 400_000])
    });
}

#[test]
fn of_patterns() {
    let each_file = |pattern: String| job(&format!("command: x\neach_file: 's/{pattern}'"));
    assert_limit(1024, "up to 1024 bytes", |bytes| each_file("?".repeat(bytes)));
    assert!(each_file("{a,".repeat(255) + &"}".repeat(255)).is_err());
}

#[test]
fn jobs_follow_what_they_need_and_otherwise_keep_their_order() {
    let order = |text| {
        let jobs = in_order(parse(text).unwrap()).map_err(|invalid| invalid.to_string())?;
        Ok::<_, String>(String::from_iter(jobs.iter().map(Job::display_name)))
    };
    assert_eq!(order("[{name: a, needs: [c, c]}, {name: b}, {name: c}]").unwrap(), "bca");
    assert!(order("[{name: a, needs: b}, {name: b, needs: a}]").unwrap_err().contains("circle"));
    assert!(order("[{name: a}, {name: a}, {needs: a}]").unwrap_err().contains("just one job"));
}
