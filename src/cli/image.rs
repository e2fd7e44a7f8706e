//! `mountlet image`.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Subcommand, ValueEnum};
use indicatif::HumanBytes;

use super::output;
use crate::image::{Store, Tag};
use crate::{report, state};

#[derive(Subcommand)]
#[command(after_help = "Examples:
  mountlet image pull busybox:1.37
  mountlet image load app.tar.gz
  mountlet image ls")]
pub enum Command {
    /// Download images from their registries
    #[command(after_help = "Example:\n  mountlet image pull busybox:1.37 localhost:5000/app")]
    Pull {
        /// Names, with a tag or a digest
        #[arg(required = true, value_name = "REF")]
        references: Vec<String>,
    },
    /// Add the images in an OCI archive, an OCI layout folder or a `docker save` archive
    #[command(after_help = "Examples:
  mountlet image load app.tar.gz
  docker save app:test | mountlet image load -
  mountlet image load --name localhost/app:test layout/")]
    Load {
        /// The archive or folder, or - for standard input (the default)
        file: Option<PathBuf>,
        /// The same as FILE
        #[arg(short, long, value_name = "FILE", conflicts_with = "file")]
        input: Option<PathBuf>,
        /// The name for an image that has none, or a new name for the only one
        #[arg(long, value_name = "REF")]
        name: Option<String>,
    },
    /// List the images in the store
    #[command(visible_alias = "list", after_help = "Example:\n  mountlet image ls -o json")]
    Ls {
        /// The format of the list
        #[arg(short, long, value_name = "FORMAT", default_value = "table")]
        output: Format,
    },
    /// Remove images; layers that a pod still uses stay until a later `mountlet prune`
    #[command(after_help = "Example:\n  mountlet image rm busybox:1.37")]
    Rm {
        /// Names, or ids as `image ls` shows them
        #[arg(required = true, value_name = "REF")]
        references: Vec<String>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

pub fn run(root: &Path, command: Command) -> Result<ExitCode> {
    let store = Store::new(&state::Root::open(root)?);
    match command {
        Command::Pull { references } => {
            return Ok(for_each(&references, |name| print(&super::block_on(store.pull(name))?)));
        }
        Command::Load { file, input, name } => {
            let path = file.or(input).unwrap_or_else(|| "-".into());
            ensure!(
                path.as_os_str() != "-" || !io::stdin().is_terminal(),
                "name an archive, or pipe one in: mountlet image load FILE"
            );
            for tag in store.load(&path, name.as_deref())? {
                print(&tag.name)?;
            }
        }
        Command::Ls { output: Format::Table } => print(&table(&store.list()?))?,
        Command::Ls { output: Format::Json } => {
            print(&serde_json::to_string_pretty(&store.list()?)?)?
        }
        Command::Rm { references } => {
            let code =
                for_each(&references, |reference| print(&store.untag(reference)?.join("\n")));
            store.prune()?;
            return Ok(code);
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Calls `act` on each reference, and reports the errors. One failure does not stop the others.
fn for_each(references: &[String], act: impl Fn(&str) -> Result<()>) -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    for error in references.iter().filter_map(|reference| act(reference).err()) {
        report::error(error);
        code = ExitCode::FAILURE;
    }
    code
}

fn table(tags: &[Tag]) -> String {
    let row = |Tag { name, id, size, loaded, .. }: &Tag| {
        let source = if *loaded { "loaded" } else { "pulled" };
        vec![
            name.clone(),
            format!("{:.12}", id.hex()),
            HumanBytes(*size).to_string(),
            source.into(),
        ]
    };
    let header = ["NAME", "ID", "SIZE", "SOURCE"].map(String::from).to_vec();
    output::table(std::iter::once(header).chain(tags.iter().map(row)).collect())
}

fn print(text: &str) -> Result<()> {
    output::print(|out| writeln!(out, "{}", text.trim_end()))
}
