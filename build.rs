//! Compiles `embedded/` into a static program, which `src/embedded.rs` carries in the binary.

use std::env;
use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::Path;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=embedded");
    let program = Path::new(&env::var("OUT_DIR")?).join("embedded");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(["embedded/main.rs", "--edition=2024", "--crate-name=mountlet_shim"]);
    rustc.args(["--target", &env::var("TARGET")?, "-o"]).arg(&program);
    rustc.args([
        "-Ctarget-feature=+crt-static",
        "-Copt-level=s",
        "-Cpanic=abort",
        "-Cstrip=symbols",
    ]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    if !rustc.status()?.success() {
        return Err(
            "cannot build embedded/; it needs a static libc (libc6-dev, glibc-static)".into()
        );
    }
    let mut hash = DefaultHasher::new();
    hash.write(&std::fs::read(&program)?);
    println!("cargo::rustc-env=EMBEDDED_HASH={:016x}", hash.finish());
    Ok(())
}
