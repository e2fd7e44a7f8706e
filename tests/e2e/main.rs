//! Tests of the built binary, with real mounts, runtimes and programs. They need root.

#![allow(clippy::unwrap_used)]

mod blocking;
mod check;
mod completions;
mod conformance;
mod crash;
mod csi;
mod csi_faults;
mod csi_kubelet;
mod docs;
mod doctor;
mod explain;
mod findings;
mod hangs;
mod healing_gaps;
mod image;
mod image_fixtures;
mod image_pull;
mod kind;
mod lifecycle;
mod loads;
mod model;
mod mount_pods;
mod mounter;
mod mounter_cluster;
mod mounter_fixtures;
mod mounter_healing;
mod mounter_hooks;
mod mounts;
mod network;
mod own_mount;
mod pods;
mod programs;
mod records;
mod relay;
mod release;
mod runtimes;
mod sandbox;
mod security;
mod serve;
mod shipped_mounters;
mod teardown;
mod test_driver;
mod text;
mod volumes;
