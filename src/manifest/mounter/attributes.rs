//! The attributes of a Mounter's volume, and how a StorageClass gives them to a claim.
//!
//! A provisioned volume's attributes and its id are a released format. The id holds all the
//! attributes, as it is all that `DeleteVolume` is given.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::MOUNTER_ATTRIBUTE;
use crate::manifest::CSI_PREFIX;

type Map = BTreeMap<String, String>;

/// The folder of the store that the volume is. In a class, it is a template.
pub const SUB_DIR: &str = "mountlet.dev/subDir";
/// The name of a provisioned volume, under which the store notes that it holds its folder.
const HOLDER: &str = "mountlet.dev/holder";
/// Makes a publish delete the volume. Its value is a [`Deletion`].
pub const DELETE: &str = "mountlet.dev/delete";
/// Ends the driver's answer to a deletion that makes progress, and has to be asked for again.
pub const IN_PROGRESS: &str = "is being removed";
/// The folder, at the store's root, that has the notes on who holds which folder.
pub const LEDGER: &str = ".mountlet";
/// Kubernetes and its provisioners add attributes and parameters with these prefixes.
const FOREIGN_PREFIXES: [&str; 2] = [CSI_PREFIX, "storage.kubernetes.io/"];
const MOUNT_OPTIONS: [&str; 5] = ["ro", "rw", "noexec", "nosuid", "nodev"];
const MOST_NAME_BYTES: usize = 255;
const MOST_SUB_DIR_BYTES: usize = 1024;

/// What a volume is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub mounter: String,
    /// Those that the Mounter has to declare.
    #[serde(rename = "attributes")]
    pub parameters: Map,
    /// A relative path without `.`, `..` or empty elements.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sub_dir: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<String>,
}

/// How much of a provisioned volume may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Deletion {
    Folder,
    /// Only its hold on its folder, as another PersistentVolume has that too.
    Hold,
}

/// What a `subDir` template can name. A claim is not known to every caller of `CreateVolume`.
pub struct Names<'a> {
    pub volume: &'a str,
    pub claim: Option<&'a str>,
    pub namespace: Option<&'a str>,
}

impl Attributes {
    /// Reads a volume's attributes.
    pub fn of(all: &Map) -> Result<Self> {
        let mut parameters = all.clone();
        parameters.retain(|key, _| !FOREIGN_PREFIXES.iter().any(|it| key.starts_with(it)));
        let mounter = parameters.remove(MOUNTER_ATTRIBUTE).filter(|name| is_plain_name(name));
        let mounter = mounter.context("set the volume attribute `mounter` to a Mounter's name")?;
        let sub_dir = parameters.remove(SUB_DIR).as_deref().map(clean_sub_dir).transpose()?;
        let holder = parameters.remove(HOLDER);
        ensure!(
            holder.as_ref().is_none_or(|it| is_plain_name(it) && sub_dir.is_some()),
            "{HOLDER} has to be a volume's name, beside {SUB_DIR}"
        );
        Ok(Self { mounter, parameters, sub_dir, holder })
    }

    /// Gives a new volume its attributes, from the parameters of its class.
    pub fn of_class(parameters: &Map, names: &Names) -> Result<Self> {
        ensure!(
            parameters.get(MOUNTER_ATTRIBUTE).is_some_and(|name| is_plain_name(name)),
            "set the parameter `mounter` to a Mounter's name"
        );
        let template = parameters.get(SUB_DIR).filter(|it| !it.is_empty());
        let mut sub_dir = template.map_or("${pv.name}", String::as_str).to_owned();
        let Names { volume, claim, namespace } = *names;
        for (key, name) in
            [("${pv.name}", Some(volume)), ("${pvc.name}", claim), ("${pvc.namespace}", namespace)]
        {
            if let Some(name) = name.filter(|name| is_plain_name(name)) {
                sub_dir = sub_dir.replace(key, name);
            }
        }
        if let Some((_, rest)) = sub_dir.split_once("${") {
            bail!(
                "cannot fill in ${{{}}} in {SUB_DIR}; it takes ${{pvc.namespace}}, ${{pvc.name}} \
                 and ${{pv.name}}",
                rest.split('}').next().unwrap_or_default()
            );
        }
        let mut all = parameters.clone();
        all.extend([(SUB_DIR.to_owned(), sub_dir), (HOLDER.to_owned(), volume.to_owned())]);
        Self::of(&all)
    }

    /// Reads a provisioned volume's id. Returns `None` for any other text.
    pub fn of_id(id: &str) -> Option<Self> {
        let (holder, rest) = id.split_once('?')?;
        let mut all: Map = form_urlencoded::parse(rest.as_bytes()).into_owned().collect();
        all.insert(HOLDER.to_owned(), holder.to_owned());
        Self::of(&all).ok()
    }

    /// Returns a provisioned volume's id.
    pub fn id(&self) -> String {
        let mut all = self.to_map();
        let holder = all.remove(HOLDER).unwrap_or_default();
        let rest = form_urlencoded::Serializer::new(String::new()).extend_pairs(all).finish();
        format!("{holder}?{rest}")
    }

    pub fn to_map(&self) -> Map {
        let mut all = self.parameters.clone();
        all.insert(MOUNTER_ATTRIBUTE.to_owned(), self.mounter.clone());
        for (key, value) in [(SUB_DIR, &self.sub_dir), (HOLDER, &self.holder)] {
            all.extend(value.clone().map(|value| (key.to_owned(), value)));
        }
        all
    }

    /// Tells whether the folder of one may be, or lie in, that of the other. Two sets of parameters
    /// can name one store, so only the Mounter is compared.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (Some(own), Some(others)) = (&self.sub_dir, &other.sub_dir) else { return false };
        let is_nested = Path::new(own).starts_with(others) || Path::new(others).starts_with(own);
        is_nested && self.mounter == other.mounter
    }
}

impl Deletion {
    pub fn name(self) -> &'static str {
        match self {
            Self::Folder => "Folder",
            Self::Hold => "Hold",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Folder, Self::Hold].into_iter().find(|it| it.name() == name)
    }
}

/// Splits a volume's `mountOptions`, and refuses those that a bind cannot have.
pub fn mount_options(given: &[String]) -> Result<Vec<&str>> {
    let options: Vec<&str> = given.iter().flat_map(|it| it.split(',')).collect();
    if let Some(option) = options.iter().find(|option| !MOUNT_OPTIONS.contains(option)) {
        let name = option.split('=').next().unwrap_or_default();
        bail!("the mount option {name:?} is not supported; make it a parameter of the Mounter");
    }
    Ok(options)
}

/// Tells whether a name is safe as one element of a path or a URL.
pub fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.len() <= 253
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

fn clean_sub_dir(given: &str) -> Result<String> {
    let names = Vec::from_iter(given.split('/').filter(|name| !matches!(*name, "" | ".")));
    let fault = if names.is_empty() {
        "is the store's root; name a folder in it"
    } else if names.contains(&"..") {
        "must not hold .. as a path element"
    } else if names.contains(&LEDGER) {
        "must not hold .mountlet, which is mountlet's own"
    } else if given.contains(char::is_control) {
        "must not hold a control character"
    } else if given.len() > MOST_SUB_DIR_BYTES || names.iter().any(|it| it.len() > MOST_NAME_BYTES)
    {
        "must be at most 1024 bytes long, with at most 255 in each name"
    } else {
        return Ok(names.join("/"));
    };
    bail!("{SUB_DIR} {given:?} {fault}")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn of_template(template: &str) -> Result<Attributes> {
        let parameters = [("mounter", "m"), (SUB_DIR, template), ("csi.storage.k8s.io/x", "y")];
        let parameters = parameters.map(|(key, value)| (key.into(), value.into())).into();
        let names = Names { volume: "pvc-1", claim: Some("data"), namespace: Some("team") };
        Attributes::of_class(&parameters, &names)
    }

    #[test]
    fn a_template_names_a_folder_below_the_root() {
        for (template, expected) in [
            ("", Ok("pvc-1")),
            ("/a//${pvc.namespace}/./${pvc.name}-${pv.name}/", Ok("a/team/data-pvc-1")),
            ("/", Err("the store's root")),
            ("./", Err("the store's root")),
            ("a/..", Err("path element")),
            (".mountlet/${pvc.name}", Err("mountlet's own")),
            ("a/${pvc.metadata.name}", Err("cannot fill in ${pvc.metadata.name}")),
            (&"a".repeat(256), Err("at most 255")),
        ] {
            match (of_template(template), expected) {
                (Ok(made), Ok(expected)) => assert_eq!(made.sub_dir.unwrap(), expected),
                (Err(error), Err(words)) => assert!(error.to_string().contains(words), "{error}"),
                (other, _) => panic!("{template}: {other:?}"),
            }
        }
    }

    #[test]
    fn folders_overlap_by_whole_names() {
        let overlap = |a, b| of_template(a).unwrap().overlaps(&of_template(b).unwrap());
        assert!(overlap("a", "a") && overlap("a", "a/b") && overlap("a/b", "a"));
        assert!(!overlap("a", "ab") && !overlap("a/b", "a/c"));
    }

    #[test]
    fn an_id_keeps_its_form() {
        let id = "pvc-1?mounter=m&mountlet.dev%2FsubDir=team%2Fdata";
        assert_eq!(of_template("${pvc.namespace}/${pvc.name}").unwrap().id(), id);
        assert_eq!(Attributes::of_id("handle-of-an-administrator"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_id_gives_the_attributes_back(parameters in prop::collection::btree_map("[a-c]{1,3}", ".{0,8}", 0..3)) {
            let attributes = Attributes { parameters, ..of_template("a b/&=?").unwrap() };
            prop_assert_eq!(Attributes::of_id(&attributes.id()), Some(attributes));
        }
    }
}
