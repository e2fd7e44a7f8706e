//! VolumeSnapshots, their contents and their classes, by the rules of their CRDs.

use crate::manifest::field::Field;
use crate::manifest::snapshot::{ContentSpec, SnapshotSpec, VolumeSnapshotClass};
use crate::manifest::text_of;

const POLICIES: &[&str] = &["Delete", "Retain"];

pub fn class(class: &VolumeSnapshotClass, at: &Field) {
    at.child("driver").required(&class.driver);
    at.child("deletionPolicy").one_of(&class.deletion_policy, POLICIES);
}

pub fn snapshot(spec: &SnapshotSpec, at: &Field) {
    one_source(
        [
            ("persistentVolumeClaimName", &spec.source.persistent_volume_claim_name),
            ("volumeSnapshotContentName", &spec.source.volume_snapshot_content_name),
        ],
        at,
    );
    if spec.volume_snapshot_class_name.as_deref() == Some("") {
        let cure = "leave it out for the default class";
        at.child("volumeSnapshotClassName").refuse_with("must not be empty", cure);
    }
}

pub fn content(spec: &ContentSpec, at: &Field) {
    at.child("driver").required(&spec.driver);
    at.child("deletionPolicy").one_of(&spec.deletion_policy, POLICIES);
    let source = &spec.source;
    one_source(
        [("volumeHandle", &source.volume_handle), ("snapshotHandle", &source.snapshot_handle)],
        at,
    );
    let (reference, at) = (&spec.volume_snapshot_ref, at.child("volumeSnapshotRef"));
    at.child("name").required(text_of(&reference.name));
    at.child("namespace").required(text_of(&reference.namespace));
}

fn one_source(fields: [(&str, &Option<String>); 2], at: &Field) {
    at.child("source").exactly_one(&fields.map(|(name, it)| (name, !text_of(it).is_empty())));
}
