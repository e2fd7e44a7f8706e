//! Completions, as bash reads them. `scripts/check-install` reads the man pages.

use std::process::Command;

const SCRIPT: &str = r#"
source <("$0" completions bash)
offer() {
  COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
  _mountlet "$1" "${@: -1}" "${@: -2:1}"
  echo "${COMPREPLY[*]}"
}
offer mountlet image lo
offer mountlet run --no-p
offer mountlet mounts -o d"#;

#[test]
fn bash_completes_subcommands_options_and_values() {
    let arguments = ["-c", SCRIPT, env!("CARGO_BIN_EXE_mountlet")];
    let output = Command::new("bash").args(arguments).output().unwrap();
    assert_eq!(output.stdout, b"load\n--no-prefix\ndot\n", "{output:?}");
}
