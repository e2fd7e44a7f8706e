//! `mountlet completions` and `mountlet man`: what is generated from the argument definitions.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use super::output;

const COMPLETIONS_HELP: &str = "\
Examples:
  mountlet completions bash >~/.local/share/bash-completion/completions/mountlet
  mountlet completions zsh >~/.zfunc/_mountlet
  mountlet completions fish >~/.config/fish/completions/mountlet.fish";

#[derive(clap::Args)]
#[command(after_help = COMPLETIONS_HELP)]
pub struct CompletionsArgs {
    /// The shell that will read the script
    shell: Shell,
}

pub fn completions(mut command: Command, args: CompletionsArgs) -> Result<ExitCode> {
    // The generator panics if a write fails, so it gets a buffer.
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(args.shell, &mut command, name, &mut script);
    output::print(|out| out.write_all(&script))?;
    Ok(ExitCode::SUCCESS)
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  mountlet man ~/.local/share/man/man1")]
pub struct ManArgs {
    /// Where the pages go; it is created if it is missing
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn man(command: Command, ManArgs { folder }: ManArgs) -> Result<ExitCode> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    fs::create_dir_all(&folder)
        .and_then(|()| write_pages(&command, &folder))
        .with_context(|| format!("cannot write man pages to {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}

fn write_pages(command: &Command, folder: &Path) -> io::Result<()> {
    // clap_mangen would run the examples together as one paragraph.
    let man = Man::new(command.clone().after_help(None))
        .source(concat!("mountlet ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render(&mut page)?;
    closing_sections(&command.get_after_help().unwrap_or_default().to_string())
        .to_writer(&mut page)?;
    fs::write(folder.join(man.get_filename()), page)?;
    command.get_subcommands().try_for_each(|command| write_pages(command, folder))
}

fn closing_sections(help: &str) -> Roff {
    let (notes, examples) = notes_and_examples(help);
    let mut roff = Roff::new();
    if !notes.is_empty() {
        roff.control("SH", ["NOTES"]).text([roman(notes)]);
    }
    roff.control("SH", ["EXAMPLES"]).control("nf", []);
    for example in examples {
        roff.text([roman(example)]);
    }
    roff.control("fi", []);
    roff
}

/// Splits the end of a `--help` at its `Example:` or `Examples:` line.
pub fn notes_and_examples(help: &str) -> (&str, Vec<&str>) {
    let parts = help.split_once("Example:\n").or_else(|| help.split_once("Examples:\n"));
    let (notes, examples) = parts.unwrap_or((help, ""));
    (notes.trim(), examples.lines().map(str::trim).collect())
}
