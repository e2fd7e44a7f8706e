//! Runs the examples in the manual. `docs/testing.md` says what each kind of block means.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use regex::Regex;

use crate::mounter_fixtures::BINDFS;
use crate::pods::{Host, with_busybox};
use crate::sandbox::{MOUNTLET, Sandbox, eventually, project, sh};

/// Makes a test of each page. Beside busybox, it gets the images that follow its name.
macro_rules! pages {
    ($($test:ident: $page:literal $(, $load:ident $arguments:tt)*;)*) => {
        const FOLLOWED: &[&str] = &[$($page),*];
        $(#[test]
        fn $test() {
            with_busybox(|sandbox| {
                sandbox.load_image("busybox:1.37", &[]);
                $(sandbox.$load $arguments;)*
                follow(sandbox, $page);
            });
        })*
    };
}

pages! {
    readme: "README.md", load_image(BINDFS, &["bindfs"]);
    claims: "docs/claims.md", load_image(BINDFS, &["bindfs"]);
    csi: "docs/csi.md";
    images: "docs/images.md";
    install: "docs/install.md";
    kind: "docs/kind.md";
    manifests: "docs/manifests.md";
    mount: "docs/mount.md";
    mount_pods: "docs/mount-pods.md";
    mounters: "docs/mounters.md", load_image(BINDFS, &["bindfs"]);
    propagation: "docs/propagation.md";
    running: "docs/running.md";
    serve: "docs/serve.md";
    services: "docs/services.md";
    snapshots: "docs/snapshots.md";
    shipped_mounters: "mounters/README.md", load_recipe("squashfs");
}

struct Page {
    /// What lies outside the fenced blocks.
    prose: String,
    /// The language and the text of each fenced block.
    blocks: Vec<(String, String)>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let text = fs::read_to_string(path).unwrap();
        let parts: Vec<&str> = text.split("\n```").collect();
        assert!(parts.len() % 2 == 1, "{} leaves a block open", path.display());
        let block = |part: &&str| {
            let (language, text) = part.split_once('\n').unwrap();
            (language.to_owned(), format!("{text}\n"))
        };
        let prose = parts.iter().step_by(2).copied().collect();
        Self { prose, blocks: parts.iter().skip(1).step_by(2).map(block).collect() }
    }

    /// As GitHub makes them from the headings.
    fn anchors(&self) -> Vec<String> {
        let anchor = |(_, title): (&str, &str)| {
            let is_kept = |each: &char| each.is_alphanumeric() || " -_".contains(*each);
            title.chars().filter(is_kept).collect::<String>().replace(' ', "-").to_lowercase()
        };
        let headings = self.prose.lines().filter(|line| line.starts_with('#'));
        headings.filter_map(|line| line.split_once(' ')).map(anchor).collect()
    }
}

fn all_pages() -> Vec<PathBuf> {
    let folders = ["", "docs", "mounters"].map(|folder| fs::read_dir(project(folder)).unwrap());
    let paths = folders.into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

/// Does what a reader would: saves the page's files, and types its commands into one shell.
fn follow(sandbox: &Sandbox, page: &str) {
    // As in a checkout after a build.
    for folder in ["examples", "mounters", "tests"] {
        symlink(project(folder), folder).unwrap();
    }
    fs::create_dir("target").unwrap();
    symlink(Path::new(MOUNTLET).parent().unwrap(), "target/debug").unwrap();
    sh("mount -t tmpfs -o mode=755 srv /srv");

    let (mut shell, host) = (Shell::start(), Host::now());
    let mut unused = Vec::new();
    for (language, text) in Page::read(&project(page)).blocks {
        if language == "yaml" {
            let name = text.lines().next().and_then(|line| line.strip_prefix("# "));
            let name = name.expect("a yaml block starts with `# FILE`");
            sandbox.write(name, &text);
            unused.push(name.to_owned());
        } else if language == "console" {
            let text = format!("\n{}", text.trim_end());
            let mut steps = text.split("\n$ ").skip(1).peekable();
            assert!(text.starts_with("\n$ "), "a console block starts with a command:{text}");
            while let Some(step) = steps.next() {
                let (command, output) = step.split_once('\n').unwrap_or((step, ""));
                let may_fail = steps.peek().is_some_and(|next| next.starts_with("echo $?"));
                shell.run(command, output, may_fail);
                unused.retain(|name| !command.contains(name));
            }
        }
    }
    assert!(unused.is_empty(), "no command of {page} uses {unused:?}");
    host.assert_unchanged();
}

struct Shell {
    bash: Child,
    /// All that commands print, also from the background, from where the last one was read.
    screen: File,
}

impl Shell {
    fn start() -> Self {
        let programs = Path::new(MOUNTLET).parent().unwrap().display();
        let mut bash = Command::new("bash");
        bash.env("PATH", format!("{programs}:{}", std::env::var("PATH").unwrap()));
        bash.env("HOME", std::env::current_dir().unwrap());
        bash.args(["-o", "pipefail"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        bash.stderr(File::create("screen").unwrap());
        Self { bash: bash.spawn().unwrap(), screen: File::open("screen").unwrap() }
    }

    fn run(&mut self, command: &str, expected: &str, may_fail: bool) {
        println!("$ {command}");
        // The subshell hands the code on to the next command.
        let report = "code=$?; echo $code; (exit $code)";
        let stdin = self.bash.stdin.as_mut().unwrap();
        writeln!(stdin, "{{ {command}\n}} </dev/null >&2; {report}").unwrap();
        let (mut code, mut output) = (String::new(), String::new());
        BufReader::new(self.bash.stdout.as_mut().unwrap()).read_line(&mut code).unwrap();
        eventually("it has printed", || {
            self.screen.read_to_string(&mut output).unwrap();
            !command.ends_with('&') || output.matches('\n').count() >= expected.lines().count()
        });
        assert!(matches(expected, &output), "expected:\n{expected}\ngot:\n{output}");
        assert!(may_fail || code == "0\n", "it exited with {code}");
    }
}

/// `...` is any text within a line or, on a line of its own, any lines. Columns may differ in width.
fn matches(expected: &str, output: &str) -> bool {
    let squeeze = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ") + "\n";
    let pattern = |line: &str| match line.trim() {
        "..." => "(.*\n)*".to_owned(),
        _ => regex::escape(&squeeze(line)).replace(r"\.\.\.", ".*"),
    };
    let pattern = format!(r"\A{}\z", expected.lines().map(pattern).collect::<String>());
    Regex::new(&pattern).unwrap().is_match(&output.lines().map(squeeze).collect::<String>())
}

#[test]
fn only_dots_and_spaces_are_loose() {
    assert!(matches("a  ... c\n...\nz", "a b  b c\n1\n2\nz\n"));
    for (expected, output) in [("", "a\n"), ("a", ""), ("a.", "ab\n"), ("a...c", "a\nc\n")] {
        assert!(!matches(expected, output), "{expected:?} against {output:?}");
    }
}

#[test]
fn no_example_is_overlooked() {
    for path in all_pages() {
        let is_followed = FOLLOWED.iter().any(|page| project(page) == path);
        for (language, _) in Page::read(&path).blocks {
            match language.as_str() {
                "console" | "yaml" => assert!(is_followed, "add {path:?} to `pages!`"),
                "sh" | "text" => {}
                other => panic!("{path:?} has a block of the unknown kind {other:?}"),
            }
        }
    }
}

#[test]
fn links_lead_somewhere() {
    let link = Regex::new(r"\]\(([^)#:]*)(?:#([^)]*))?\)").unwrap();
    let mut broken = Vec::new();
    for path in all_pages() {
        for found in link.captures_iter(&Page::read(&path).prose) {
            let target = if found[1].is_empty() { &path } else { &path.with_file_name(&found[1]) };
            let is_there =
                |anchor: &str| Page::read(target).anchors().iter().any(|it| it == anchor);
            if !target.exists() || found.get(2).is_some_and(|anchor| !is_there(anchor.as_str())) {
                broken.push(format!("{}: {}", path.display(), &found[0]));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
