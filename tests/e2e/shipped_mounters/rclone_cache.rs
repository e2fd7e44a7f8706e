//! rclone uploads a file only after its last `close`. What it has not uploaded by the time that it
//! ends is either uploaded later, or reported.

use std::fs::{self, File};
use std::io::Write;

use rustix::process::Signal;
use serde_json::json;

use super::shipped::{Shipped, with_each};
use super::stores::in_s3;
use crate::loads::close;
use crate::mounter_fixtures::Process;
use crate::sandbox::eventually;
use crate::serve::ctl;

#[test]
fn it_is_uploaded() {
    with_each(&["rclone"], |shipped| {
        files_that_are_written_whole_outlast_kills(shipped);
        a_planned_restart_waits_for_uploads(shipped);
        without_a_cache_close_stores_a_file(shipped);
    });
}

#[test]
fn it_is_reported() {
    with_each(&["rclone"], |shipped| {
        the_loss_of_its_pod_is_reported(shipped);
        a_kill_during_a_change_in_place_is_reported(shipped);
        an_upload_that_the_store_refuses_fails_the_run(shipped);
    });
}

/// Calls `body` while the S3 server is stopped, so that no upload can end.
fn with_server_stopped(body: impl FnOnce()) {
    let is_server = |words: &[&str]| words.first().is_some_and(|it| it.ends_with("/weed"));
    let server = Process::wait_for("the S3 server", is_server);
    server.signal(Signal::STOP);
    body();
    server.signal(Signal::CONT);
}

/// Writes a new file that holds its name, and calls `trouble` after the `close` and before the upload.
fn close_and(app: Process, name: &str, trouble: impl FnOnce()) {
    let mut file = File::create(app.path(&format!("/data/{name}"))).unwrap();
    file.write_all(name.as_bytes()).unwrap();
    with_server_stopped(|| {
        close(file).unwrap();
        eventually("the close has reached rclone", || {
            let note = format!("/private/notes/store/example-bucket/docs/{name}");
            fs::read_to_string(Process::supervisor().path(&note)).is_ok_and(|it| it.contains("Pos"))
        });
        trouble();
    });
}

fn files_that_are_written_whole_outlast_kills(shipped: &Shipped) {
    let events = shipped.with_app(json!({}), |app| {
        close_and(app, "closed", || shipped.utility().kill());
        assert_eq!(app.read("/data/closed"), "closed");
        fs::write(app.path("/data/draft"), "renamed").unwrap();
        fs::rename(app.path("/data/draft"), app.path("/data/renamed")).unwrap();
        shipped.utility().kill();
        assert_eq!(app.read("/data/renamed"), "renamed");
        // A new file, and stored ones that become shorter and longer.
        for (name, half) in [("new", "1"), ("unread", "longer than hello"), ("unread", "2")] {
            let mut file = File::create(app.path(&format!("/data/{name}"))).unwrap();
            file.write_all(half.as_bytes()).unwrap();
            // After these two calls the relay has no copy.
            file.sync_all().unwrap();
            close(file.try_clone().unwrap()).unwrap();
            shipped.utility().kill();
            file.write_all(half.as_bytes()).unwrap();
            close(file).unwrap();
            let path = format!(":s3:example-bucket/docs/{name}");
            eventually("it is uploaded", || in_s3(&["cat", &path]).stdout == half.repeat(2));
        }
    });
    assert!(!events.contains("FlushCutShort") && !events.contains("FileLost"), "{events}");
    assert_eq!(shipped.stored_file("closed") + &shipped.stored_file("renamed"), "closedrenamed");
    assert!(!shipped.stored().join("draft").exists());
}

fn a_kill_during_a_change_in_place_is_reported(shipped: &Shipped) {
    let events = shipped.with_app(json!({}), |app| {
        let mut file = File::options().append(true).open(app.path("/data/unread")).unwrap();
        file.write_all(b"before\n").unwrap();
        shipped.utility().kill();
        file.write_all(b"after\n").unwrap();
        close(file).unwrap();
    });
    assert!(events.contains("unread was being changed"), "{events}");
    assert_eq!(shipped.stored_file("unread"), "hello\nbefore\nafter\n");
}

fn a_planned_restart_waits_for_uploads(shipped: &Shipped) {
    let events = shipped.with_app(json!({}), |app| {
        let (utility, pod) = (shipped.utility(), ctl("get pods -n mountlet-system -o name"));
        close_and(app, "drained", || {
            drop(ctl(&format!("delete -n mountlet-system {} --wait=false", pod.trim())))
        });
        utility.wait_for_end();
        assert_eq!(app.read("/data/drained"), "drained");
    });
    assert!(!events.contains("FlushCutShort"), "{events}");
    assert_eq!(shipped.stored_file("drained"), "drained");
}

fn the_loss_of_its_pod_is_reported(shipped: &Shipped) {
    let events = shipped.with_app(json!({}), |app| {
        close_and(app, "lost", || Process::supervisor().kill());
        assert_eq!(app.read("/data/unread"), "hello\n");
    });
    assert!(events.contains("FlushCutShort"), "{events}");
}

fn an_upload_that_the_store_refuses_fails_the_run(shipped: &Shipped) {
    let config = shipped.secret("rclone.conf").replace("ACCESS-KEY", "READER-KEY");
    let reader = shipped.with_secret("rclone.conf", Some(&config));
    reader.run_script(json!({}), "cat /data/greeting").success();
    let output = reader.run_script(json!({}), "echo x >/data/report");
    output.exits(125).says("not uploaded: report");
}

fn without_a_cache_close_stores_a_file(shipped: &Shipped) {
    shipped.with_app(json!({"cache": "off"}), |app| {
        let mut file = File::create(app.path("/data/whole")).unwrap();
        file.write_all(b"before\n").unwrap();
        shipped.utility().kill();
        file.write_all(b"after\n").unwrap();
        close(file).unwrap();
        in_s3(&["cat", ":s3:example-bucket/docs/whole"]).prints("before\nafter\n");
    });
}
