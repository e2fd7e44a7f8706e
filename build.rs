//! Compiles `embedded/` into a static program, which `src/embedded.rs` carries in the binary.

use std::env;
use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

const PROTOCOL: &str = "src/protocol.rs";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=embedded");
    println!("cargo::rerun-if-changed={PROTOCOL}");
    println!("cargo::rustc-check-cfg=cfg(standalone)");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let (protocol, program) = (out.join("libprotocol.rlib"), out.join("embedded"));
    compile(&[PROTOCOL, "--crate-type=rlib"], &protocol)?;
    let protocol = format!("--extern=protocol={}", protocol.display());
    let main = ["embedded/main.rs", "--crate-name=mountlet_shim", "--cfg=standalone", &protocol];
    compile(&main, &program)?;
    let mut hash = DefaultHasher::new();
    hash.write(&std::fs::read(&program)?);
    println!("cargo::rustc-env=EMBEDDED_HASH={:016x}", hash.finish());
    Ok(())
}

fn compile(arguments: &[&str], output: &Path) -> Result<(), Box<dyn Error>> {
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(arguments).args(["--edition=2024", "--target", &env::var("TARGET")?]);
    rustc.args([
        "-Ctarget-feature=+crt-static",
        "-Copt-level=s",
        "-Cpanic=abort",
        "-Cstrip=symbols",
    ]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    if !rustc.arg("-o").arg(output).status()?.success() {
        return Err(
            "cannot build embedded/; it needs a static libc (libc6-dev, glibc-static)".into()
        );
    }
    Ok(())
}
