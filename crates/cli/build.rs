//! Has the linker put the code of a call together. Spread over the binary, that code overflows the
//! processor's TLB, and keeps most of the file in memory.

fn main() {
    println!("cargo::rerun-if-changed=layout.ld");
    let variable = |name| std::env::var(name).unwrap_or_default();
    // mold and gold cannot read the script.
    let has_usual_linker = variable("RUSTC_LINKER").is_empty()
        && !variable("CARGO_ENCODED_RUSTFLAGS").contains("link");
    if variable("TARGET") == "x86_64-unknown-linux-gnu"
        && variable("PROFILE") == "release"
        && has_usual_linker
    {
        println!("cargo::rustc-link-arg-bins=-T{}/layout.ld", variable("CARGO_MANIFEST_DIR"));
    }
}
