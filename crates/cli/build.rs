//! Has the linker put the code of a call together. Spread over the binary, that code overflows the
//! processor's TLB, and keeps most of the file in memory.

use std::process::Command;

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

/// mold and gold cannot read the script, and there are many ways to choose a linker.
fn linker_takes(option: &str) -> bool {
    let (folder, linker) = (variable("OUT_DIR"), variable("RUSTC_LINKER"));
    let source = format!("{folder}/probe.rs");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args([&source, "--out-dir", &folder, "--target", &variable("TARGET")]);
    rustc.arg(format!("-Clink-arg={option}"));
    rustc.args((!linker.is_empty()).then(|| format!("-Clinker={linker}")));
    rustc.args(variable("CARGO_ENCODED_RUSTFLAGS").split_terminator('\x1f'));
    std::fs::write(&source, "fn main() {}").is_ok()
        && rustc.output().is_ok_and(|output| output.status.success())
}

fn main() {
    println!("cargo::rerun-if-changed=layout.ld");
    let option = format!("-T{}/layout.ld", variable("CARGO_MANIFEST_DIR"));
    if variable("TARGET") == "x86_64-unknown-linux-gnu"
        && variable("PROFILE") == "release"
        && linker_takes(&option)
    {
        println!("cargo::rustc-link-arg-bins={option}");
    }
}
