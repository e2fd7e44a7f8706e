//! The `mountlet` command.

fn main() -> std::process::ExitCode {
    mountlet::main()
}
