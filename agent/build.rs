//! Compiles `helper/` into a static program, which the agent embeds.

use std::{env, error::Error, path::PathBuf, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=helper");
    let (rustc, target) = (env::var("RUSTC")?, env::var("TARGET")?);
    let output = PathBuf::from(env::var("OUT_DIR")?).join("ranq-helper");
    // Optimising it would add nine seconds to every first build.
    let optimise: &[_] =
        if env::var("OPT_LEVEL")? == "0" { &[] } else { &["-Copt-level=s", "-Clto"] };
    let compile = |linking: &str, linker: Option<&String>| {
        Command::new(&rustc)
            .args([
                "helper/main.rs",
                "--edition=2024",
                "--crate-name=ranq_helper",
                "--target",
                &target,
            ])
            .args(optimise)
            .args(["-Cpanic=abort", "-Cstrip=symbols", linking])
            .args(linker.map(|linker| format!("-Clinker={linker}")))
            .arg("-o")
            .arg(&output)
            .output()
    };
    // The machine's own linker first: Zig, which links the portable build, has no static glibc,
    // and links dynamically without a word.
    let chosen = env::var("RUSTC_LINKER").ok();
    for linker in [None, chosen.as_ref()] {
        if compile("-Ctarget-feature=+crt-static", linker)?.status.success() {
            return Ok(());
        }
    }
    let dynamic = compile("-Ctarget-feature=-crt-static", chosen.as_ref())?;
    if !dynamic.status.success() {
        return Err(String::from_utf8_lossy(&dynamic.stderr).into());
    }
    println!(
        "cargo::warning=no static C library (glibc-static) was found, so the launch helper is linked dynamically"
    );
    Ok(())
}
