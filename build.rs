//! Compiles `embedded/` into a static program, which `src/embedded.rs` carries in the binary.

use std::env;
use std::error::Error;
use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

/// The modules that the program shares with the library: each one's name, root and sources.
const SHARED: [(&str, &str, &str); 3] = [
    ("protocol", "src/protocol.rs", "src/protocol.rs"),
    ("thread_status", "src/thread_status.rs", "src/thread_status.rs"),
    ("fuse", "src/fuse/mod.rs", "src/fuse"),
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=embedded");
    println!("cargo::rustc-check-cfg=cfg(standalone)");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut main = ["embedded/main.rs", "--crate-name=mountlet_shim", "--cfg=standalone"]
        .map(String::from)
        .to_vec();
    for (name, root, sources) in SHARED {
        println!("cargo::rerun-if-changed={sources}");
        let library = out.join(format!("lib{name}.rlib"));
        compile(&[root, "--crate-type=rlib", "--crate-name", name], &library)?;
        main.push(format!("--extern={name}={}", library.display()));
    }
    let program = out.join("embedded");
    compile(&main, &program)?;
    let mut hash = DefaultHasher::new();
    hash.write(&std::fs::read(&program)?);
    println!("cargo::rustc-env=EMBEDDED_HASH={:016x}", hash.finish());
    Ok(())
}

fn compile(arguments: &[impl AsRef<OsStr>], output: &Path) -> Result<(), Box<dyn Error>> {
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(arguments).args(["--edition=2024", "--target", &env::var("TARGET")?]);
    rustc.args([
        "-Ctarget-feature=+crt-static",
        "-Copt-level=2",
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
