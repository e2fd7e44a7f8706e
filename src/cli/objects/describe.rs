//! `mountlet describe`

use std::io::Write;

use anyhow::Result;
use serde_json::Value;

use super::columns::{self, MESSAGE, items};
use super::json_path::text;
use super::listing::{self, Part};
use super::select;
use crate::cli::output;
use crate::manifest::{Kind, Object};
use crate::node::api::{Client, Details, Request};
use crate::node::skipped;
use crate::volume::containers;
use crate::{printable, report};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  mountlet describe pod web\n  mountlet describe pvc")]
pub struct Args {
    #[command(flatten)]
    selection: select::Args,
}

pub fn run(client: &Client, mut args: Args) -> Result<()> {
    let describe =
        |object: &Object| Ok(page(object, &client.call(&Request::Describe(object.key()))?));
    let (mut pages, mut found) = (Vec::new(), Ok(()));
    for part in listing::parts(&mut args.selection)? {
        match part {
            Part::Objects(selection) => {
                let objects = selection.fetch(client)?;
                found = found.and(selection.ensure_found(&objects));
                pages.extend(objects.iter().map(describe).collect::<Result<Vec<_>>>()?);
            }
            Part::Unstored(unstored) => {
                let items = unstored.items(client, true)?;
                found = found.and(unstored.ensure_found(&items));
                pages.extend(items.into_iter().map(|item| Page::of_row(item.row).0));
            }
        }
    }
    if pages.is_empty() && found.is_ok() {
        report::notice("no objects found");
    }
    output::print(|out| write!(out, "{}", pages.join("\n")))?;
    found
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn of_row(row: columns::Row) -> Self {
        let mut page = Self::default();
        page.add_row(row);
        page
    }

    fn add_row(&mut self, row: columns::Row) {
        for (name, value) in row {
            let label = if name == "IP" {
                name.to_owned()
            } else {
                name[..1].to_owned() + &name[1..].to_lowercase()
            };
            self.field(0, &label, value);
        }
    }

    /// Writes a label and its value, unless the value is empty.
    fn field(&mut self, depth: usize, label: &str, value: impl AsRef<str>) {
        for (index, line) in value.as_ref().lines().enumerate() {
            let label = if index == 0 { format!("{label}:") } else { String::new() };
            let line = printable::line(line);
            self.0 += &format!("{:indent$}{label:<15} {line}\n", "", indent = 2 * depth);
        }
    }

    fn heading(&mut self, depth: usize, title: &str) {
        self.0 += &format!("{:indent$}{title}:\n", "", indent = 2 * depth);
    }
}

fn page(object: &Object, details: &Details) -> String {
    let (key, json) = (object.key(), serde_json::to_value(object).unwrap_or_default());
    let mut page = Page::default();
    page.field(0, "Name", &key.name);
    page.field(0, "Namespace", &key.namespace);
    page.field(0, "Labels", pairs(&json["metadata"]["labels"]).join("\n"));
    let owners = object
        .metadata()
        .owner_references
        .iter()
        .flatten()
        .map(|owner| format!("{}/{}", owner.kind, owner.name));
    page.field(0, "Controlled by", owners.collect::<String>());
    let mut row = columns::row(key.kind, &json, true);
    row.retain(|(name, _)| *name != MESSAGE);
    page.add_row(row);
    let waits = details.waits.iter().map(|wait| printable::paragraph(wait));
    page.field(0, "Waiting for", Vec::from_iter(waits).join("\n"));
    let spec = object.pod_spec().map(|(spec, _)| spec);
    let skipped_names = spec.into_iter().flat_map(containers).filter(|it| skipped::is_skipped(it));
    let skipped_names = Vec::from_iter(skipped_names.map(|it| it.name.as_str()));
    match key.kind {
        Kind::Pod => add_pod(&mut page, &json, details, &skipped_names),
        Kind::ConfigMap | Kind::Secret => {
            let keys = ["data", "binaryData"]
                .iter()
                .filter_map(|field| json[field].as_object())
                .flat_map(|map| map.keys().cloned());
            page.field(0, "Keys", keys.collect::<Vec<_>>().join("\n"));
        }
        _ => page.field(0, "Message", spec.and_then(skipped::summary).unwrap_or_default()),
    }
    page.heading(0, "Events");
    let rows = details.events.iter().map(|event| {
        let times = if event.count > 1 { format!(" (x{})", event.count) } else { String::new() };
        vec![
            format!("  {}", event.severity()),
            event.reason.clone(),
            columns::age(event.last_seen) + &times,
            event.message.replace('\n', " "),
        ]
    });
    page.0
        + &if details.events.is_empty() {
            "  <none>\n".to_owned()
        } else {
            output::table(rows.collect())
        }
}

fn add_pod(page: &mut Page, pod: &Value, details: &Details, skipped_names: &[&str]) {
    let (spec, status) = (&pod["spec"], &pod["status"]);
    page.field(0, "Phase", text(&status["phase"]));
    if details.waits.is_empty() {
        page.field(0, "Message", text(&status["message"]));
    }
    for (title, specs, statuses) in [
        ("Init containers", "initContainers", "initContainerStatuses"),
        ("Containers", "containers", "containerStatuses"),
    ] {
        for (index, container) in items(&spec[specs]).enumerate() {
            if index == 0 {
                page.heading(0, title);
            }
            let status = items(&status[statuses])
                .find(|status| status["name"] == container["name"])
                .unwrap_or(&Value::Null);
            page.heading(1, &text(&container["name"]));
            page.field(2, "Image", text(&container["image"]));
            if skipped_names.iter().any(|name| container["name"] == *name) {
                page.field(2, "State", format!("{}, {}", skipped::REASON, skipped::WHY));
            }
            page.field(2, "State", state(&status["state"]));
            page.field(2, "Last state", state(&status["lastState"]));
            page.field(2, "Ready", text(&status["ready"]));
            page.field(2, "Restarts", text(&status["restartCount"]));
            page.field(
                2,
                "Mounts",
                items(&container["volumeMounts"])
                    .map(|each| {
                        format!(
                            "{} from {} ({})\n",
                            printable::line(&text(&each["mountPath"])),
                            text(&each["name"]),
                            mount_options(each)
                        )
                    })
                    .collect::<String>(),
            );
        }
    }
    for (index, (volume, (name, state))) in
        items(&spec["volumes"]).zip(&details.volumes).enumerate()
    {
        if index == 0 {
            page.heading(0, "Volumes");
        }
        page.heading(1, name);
        for (kind, source) in
            volume.as_object().into_iter().flatten().filter(|(field, _)| *field != "name")
        {
            page.field(2, "Source", format!("{kind} {}", pairs(source).join(" ")).trim_end());
        }
        page.field(2, "State", state);
        let containers = items(&spec["initContainers"]).chain(items(&spec["containers"]));
        let uses = containers.flat_map(|container| {
            let mounts = items(&container["volumeMounts"]).filter(|mount| mount["name"] == *name);
            mounts.map(|mount| {
                format!(
                    "{} at {}:{}\n",
                    propagation(mount),
                    text(&container["name"]),
                    printable::line(&text(&mount["mountPath"]))
                )
            })
        });
        page.field(2, "Propagation", uses.collect::<String>());
    }
}

fn pairs(map: &Value) -> Vec<String> {
    let entries = map.as_object().into_iter().flatten().map(|(key, value)| (key, text(value)));
    entries
        .filter(|(_, value)| !value.is_empty())
        .map(|(key, value)| printable::line(&format!("{key}={value}")))
        .collect()
}

fn state(state: &Value) -> String {
    let Some((name, detail)) = state.as_object().and_then(|state| state.iter().next()) else {
        return String::new();
    };
    let code =
        detail["exitCode"].as_i64().map(|code| format!("exit code {code}")).unwrap_or_default();
    let since = detail["startedAt"]
        .as_str()
        .filter(|_| name == "running")
        .map(|time| format!("since {time}"))
        .unwrap_or_default();
    let mut parts = vec![
        name[..1].to_uppercase() + &name[1..],
        text(&detail["reason"]),
        code,
        since,
        printable::paragraph(&text(&detail["message"])),
    ];
    parts.retain(|part| !part.is_empty());
    parts.join(", ")
}

fn propagation(mount: &Value) -> &str {
    mount["mountPropagation"].as_str().unwrap_or("None")
}

fn mount_options(mount: &Value) -> String {
    let sub_path = mount["subPath"]
        .as_str()
        .or(mount["subPathExpr"].as_str())
        .map(|path| format!(", subPath {}", printable::line(path)));
    format!(
        "{}{}",
        if mount["readOnly"] == true { "ro" } else { "rw" },
        sub_path.unwrap_or_default()
    )
}
