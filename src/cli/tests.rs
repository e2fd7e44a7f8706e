use clap::{Command, CommandFactory};

use super::Cli;
use super::manual::notes_and_examples;

/// Every command at every depth, with the subcommand names that lead to it.
fn commands() -> Vec<(Vec<String>, Command)> {
    let (mut found, mut pending) = (Vec::new(), vec![(Vec::new(), Cli::command())]);
    while let Some((path, command)) = pending.pop() {
        for below in command.get_subcommands() {
            pending.push(([&path[..], &[below.get_name().to_owned()]].concat(), below.clone()));
        }
        found.push((path, command));
    }
    found
}

/// Parses the call of mountlet in a line of shell, and returns the subcommands that it names.
fn subcommands_in(example: &str) -> Vec<String> {
    let words = shlex::split(example).unwrap().into_iter();
    let call = words
        .skip_while(|word| word != "mountlet")
        .take_while(|word| !word.starts_with(['|', '>', '&']));
    let matches = Cli::command().try_get_matches_from(call);
    let matches = matches.unwrap_or_else(|error| panic!("{example}\n{error}"));
    std::iter::successors(matches.subcommand(), |(_, matches)| matches.subcommand())
        .map(|(name, _)| name.to_owned())
        .collect()
}

#[test]
fn every_help_has_an_example_of_its_command_and_all_examples_parse() {
    for (path, command) in commands() {
        let help = command.get_after_help().unwrap_or_default().to_string();
        let calls = Vec::from_iter(notes_and_examples(&help).1.into_iter().map(subcommands_in));
        assert!(calls.iter().any(|call| call.starts_with(&path)), "{path:?} has no example");
    }
}

#[test]
fn every_command_and_argument_is_described() {
    for (path, command) in commands() {
        assert!(command.get_about().is_some(), "{path:?}");
        for argument in command.get_arguments() {
            assert!(argument.get_help().is_some(), "{path:?}: {}", argument.get_id());
        }
    }
}
