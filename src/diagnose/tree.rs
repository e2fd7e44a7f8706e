//! One mount table, drawn as a tree, as JSON or for Graphviz.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;

use super::KeptMount;
use super::machine::{Tables, directions, import};
use super::model::{Group, Id, Sharing, lies_in};
use super::text::{as_json, count, safe};
use crate::linux::DeviceId;
use crate::linux::mountinfo;

/// How many siblings have to be alike to be folded. Fewer are easier to read one by one.
const FEWEST_TO_FOLD: usize = 4;
/// The widest that a column gets. Longer names do not push the columns further right.
const WIDEST_COLUMN: usize = 48;

pub struct Tree {
    model: Tables,
    top: Id,
    /// The mounts below `top` that lie outside the path in question.
    left_out: HashSet<Id>,
    visible: HashSet<Id>,
    kept: Vec<KeptMount>,
}

/// A line of the drawing: one mount, and those folded into it.
#[derive(Clone, Copy)]
struct Line {
    id: Id,
    stacked: usize,
    /// Mounts inside the covered layers of the stack.
    buried: usize,
    alike: usize,
    /// Whether the mount on top of this one has the next line.
    is_covered: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry<'a> {
    id: u64,
    parent: u64,
    #[serde(serialize_with = "as_json")]
    path: &'a Path,
    #[serde(serialize_with = "as_json")]
    root: &'a Path,
    #[serde(serialize_with = "as_json")]
    source: &'a OsStr,
    fs_type: &'a str,
    device: String,
    read_only: bool,
    shared: Option<Group>,
    master: Option<Group>,
    unbindable: bool,
    hidden: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    mountlet: Option<&'a KeptMount>,
}

impl Tree {
    /// The mount that `path` lies on, with what that covers there, and all mounts below `path`.
    pub fn new(table: Vec<mountinfo::Mount>, path: &Path) -> Self {
        let mut model = Tables::default();
        import(&mut model, table);
        let mut top = model.lookup(0, path);
        while let Some(lower) = model.parent(top).filter(|&it| model[it].point == model[top].point)
        {
            top = lower;
        }
        let is_wanted = |id: Id| lies_in(&model[id].point, path) || lies_in(path, &model[id].point);
        let left_out = model.subtree(top).into_iter().filter(|&id| !is_wanted(id)).collect();
        Self { visible: model.visible(), model, top, left_out, kept: Vec::new() }
    }

    pub fn with_kept(self, kept: Vec<KeptMount>) -> Self {
        Self { kept, ..self }
    }

    /// Returns the mount of `mountlet mount` that this is, or is a bind of. Its anchor is neither.
    fn kept(&self, id: Id) -> Option<&KeptMount> {
        let row = &self.model[id].fs;
        self.kept
            .iter()
            .find(|it| it.device == Some(row.device) && !row.point.starts_with(&it.state_dir))
    }

    fn mounts(&self) -> impl Iterator<Item = Id> {
        self.model.subtree(self.top).into_iter().filter(|id| !self.left_out.contains(id))
    }

    pub fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        let entry = |id| {
            let row = &*self.model[id].fs;
            Entry {
                id: row.id,
                parent: row.parent,
                path: &row.point,
                root: &row.root,
                source: &row.source,
                fs_type: &row.fs_type,
                device: row.device.to_string(),
                read_only: row.is_read_only(),
                shared: row.shared,
                master: row.master,
                unbindable: row.unbindable,
                hidden: !self.visible.contains(&id),
                mountlet: self.kept(id),
            }
        };
        serde_json::to_writer_pretty(&mut *out, &Vec::from_iter(self.mounts().map(entry)))?;
        writeln!(out)
    }

    pub fn write_text(&self, fold: bool, out: &mut impl Write) -> io::Result<()> {
        let mut rows = Vec::new();
        self.walk(fold, |line, above, is_last| {
            let indent = above.iter().skip(1).map(|&(_, last)| if last { "  " } else { "│ " });
            let branch = if is_last { "└─" } else { "├─" };
            let mut name: String = indent.chain((!above.is_empty()).then_some(branch)).collect();
            name += &safe(&self.model[line.id].point);
            rows.push([name, self.content(line.id), self.remarks(line)]);
        });
        let [names, contents] = [0, 1].map(|column| {
            let widths = rows.iter().map(|row| row[column].chars().count());
            widths.filter(|&width| width <= WIDEST_COLUMN).max().unwrap_or(0)
        });
        rows.iter().try_for_each(|[name, content, remarks]| {
            writeln!(out, "{name:names$}  {content:contents$}  {remarks}")
        })
    }

    /// Writes the tree for Graphviz. Grey lines lead to what is mounted inside. Arrows show which
    /// way events travel.
    pub fn write_dot(&self, fold: bool, out: &mut impl Write) -> io::Result<()> {
        let (mut lines, mut groups) = (Vec::new(), BTreeSet::new());
        self.walk(fold, |line, above, _| lines.push((line, above.last().map(|&(id, _)| id))));
        writeln!(out, "digraph mounts {{\n  rankdir=LR;\n  node [shape=box];")?;
        for (line, parent) in lines {
            let (mount, number) = (&self.model[line.id], self.model[line.id].fs.id);
            let label = [safe(&mount.point), self.content(line.id), self.remarks(line)];
            let label = label.map(|text| text.replace('\\', "\\\\").replace('"', "\\\""));
            writeln!(out, "  m{number} [label=\"{}\"];", label.join("\\n").replace('&', "&amp;"))?;
            if let Some(parent) = parent.map(|id| self.model[id].fs.id) {
                writeln!(out, "  m{parent} -> m{number} [color=grey, arrowhead=none];")?;
            }
            let Sharing { shared, master, .. } = mount.sharing;
            for (group, direction) in [(shared, "both"), (master, "back")] {
                let Some(group) = group else { continue };
                if groups.insert(group) {
                    writeln!(out, "  g{group} [label=\"group {group}\", shape=ellipse];")?;
                }
                writeln!(out, "  m{number} -> g{group} [color=blue, dir={direction}];")?;
            }
        }
        writeln!(out, "}}")
    }

    /// Visits the lines in order, each with those above it, and whether they end their lists.
    fn walk(&self, fold: bool, mut visit: impl FnMut(Line, &[(Id, bool)], bool)) {
        let (mut levels, mut above) = (vec![self.stack(self.top, fold).into_iter()], Vec::new());
        while let Some(level) = levels.last_mut() {
            let Some(line) = level.next() else {
                levels.pop();
                above.pop();
                continue;
            };
            let is_last = level.len() == 0;
            visit(line, &above, is_last);
            above.push((line.id, is_last));
            let lines = self.inside(line.id).flat_map(|child| self.stack(child, fold)).collect();
            levels.push(if fold { self.fold_siblings(lines) } else { lines }.into_iter());
        }
    }

    fn inside(&self, id: Id) -> impl Iterator<Item = Id> {
        let is_inside = move |child: &Id| self.model.cover(id) != Some(*child);
        self.model.children(id).filter(is_inside).filter(|child| !self.left_out.contains(child))
    }

    /// The mounts at one point, lowest first. They stand side by side, as a stack can be very deep.
    fn stack(&self, bottom: Id, fold: bool) -> Vec<Line> {
        let model = &self.model;
        let cover = |&id: &Id| model.cover(id);
        let mut lines: Vec<Line> = Vec::new();
        for id in std::iter::successors(Some(bottom), cover) {
            let mut line =
                Line { id, stacked: 1, buried: 0, alike: 0, is_covered: cover(&id).is_some() };
            if let Some(lower) = lines.pop_if(|it| fold && self.shows(it.id) == self.shows(id)) {
                let buried: usize = self.inside(lower.id).map(|it| model.subtree(it).len()).sum();
                line.stacked = lower.stacked + 1;
                line.buried = lower.buried + buried;
            }
            lines.push(line);
        }
        lines
    }

    /// Folds childless mounts that differ in nothing but their place into the first of them.
    fn fold_siblings(&self, lines: Vec<Line>) -> Vec<Line> {
        let kind = |line: &Line| {
            let mount = &self.model[line.id];
            let is_plain = line.stacked == 1 && self.model.children(line.id).next().is_none();
            let is_visible = self.visible.contains(&line.id);
            is_plain
                .then(|| (self.shows(line.id), mount.sharing, mount.fs.is_read_only(), is_visible))
        };
        let mut counts = HashMap::new();
        lines.iter().filter_map(kind).for_each(|kind| *counts.entry(kind).or_insert(0) += 1);
        let fold = |line: Line| match kind(&line).and_then(|kind| counts.get_mut(&kind)) {
            Some(0) => None,
            Some(count @ FEWEST_TO_FOLD..) => {
                Some(Line { alike: std::mem::take(count) - 1, ..line })
            }
            _ => Some(line),
        };
        lines.into_iter().filter_map(fold).collect()
    }

    fn shows(&self, id: Id) -> (DeviceId, &OsStr) {
        (self.model[id].fs.device, self.model[id].root.as_os_str())
    }

    fn content(&self, id: Id) -> String {
        let row = &self.model[id].fs;
        let mut content = safe(&row.fs_type);
        if *row.source != *row.fs_type {
            content += &format!(" {}", safe(&row.source));
        }
        if row.root.as_os_str() != "/" {
            content += &format!("[{}]", safe(&row.root));
        }
        if row.is_read_only() { content + " ro" } else { content }
    }

    fn remarks(&self, line: Line) -> String {
        let remarks = [
            Some(directions(self.model[line.id].sharing)),
            self.kept(line.id)
                .map(|it| format!("kept by mountlet: {}", it.state.with_healings(it.healings))),
            (line.stacked > 1).then(|| format!("stacked {} times", line.stacked)),
            (line.buried > 0)
                .then(|| format!("{} buried in the stack", count(line.buried, "mount"))),
            (line.alike > 0).then(|| format!("and {} more like it", line.alike)),
            line.is_covered.then(|| "covered by the next".to_owned()),
            (!line.is_covered && !self.visible.contains(&line.id)).then(|| "hidden".to_owned()),
        ];
        Vec::from_iter(remarks.into_iter().flatten()).join("; ")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn draw(table: &str, path: &str) -> String {
        let mut text = Vec::new();
        let tree = Tree::new(mountinfo::parse(table.as_bytes()).unwrap(), Path::new(path));
        tree.write_text(true, &mut text).unwrap();
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn folds_stacks_and_siblings() {
        let mut table = "1 0 8:1 / / rw shared:1 - ext4 sda rw\n\
            2 1 0:2 / /a/low rw - tmpfs tmpfs rw\n\
            3 1 0:3 /x /a ro master:1 - nfs n rw\n\
            4 3 0:4 / /a/in rw - tmpfs tmpfs rw\n\
            5 3 0:3 /x /a ro master:1 - nfs n rw\n"
            .to_owned();
        table.extend((6..10).map(|id| format!("{id} 1 0:5 / /b/{id} rw - tmpfs tmpfs rw\n")));
        let expected = "
/         ext4 sda     shared: sends and receives in group 1
├─/a      nfs n[/x] ro  slave: only receives from group 1; stacked 2 times;
                       1 mount buried in the stack
├─/a/low  tmpfs  private; hidden
└─/b/6    tmpfs  private; and 3 more like it";
        let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
        assert_eq!(words(&draw(&table, "/")), words(expected));
        assert_eq!(draw(&table, "/b/7/x").lines().count(), 1);
        assert_eq!(draw(&table, "/b").lines().count(), 2);
    }

    #[test]
    fn a_deep_stack_is_one_line() {
        let layer = |id| format!("{id} {} 0:2 / /a rw - tmpfs t rw\n", id - 1);
        let table: String = (2..50_002).map(layer).collect();
        assert_eq!(draw(&table, "/a"), "/a  tmpfs t  private; stacked 50000 times\n");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Draws random tables. A table that changes while it is read can have any shape.
        #[test]
        fn draws_a_torn_table(rows in prop::collection::vec((0..6, 0..6, "/|(/[ab]){1,2}"), 0..8)) {
            let line = |(id, up, point): &(_, _, _)| {
                format!("{id} {up} 0:1 / {point} rw - t t rw\n")
            };
            let lines = draw(&rows.iter().map(line).collect::<String>(), "/").lines().count();
            prop_assert!((1..=rows.len() + 1).contains(&lines));
        }
    }
}
