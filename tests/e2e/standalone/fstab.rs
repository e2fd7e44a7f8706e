//! A line of `/etc/fstab`, through the real `mount` and `umount`.

use rustix::process::Signal;

use super::*;
use crate::sandbox::MOUNTLET;

/// Runs `body` with the helpers installed, and with a line for `mnt` in the file `fstab`.
fn with_line(command: &str, options: &str, body: impl FnOnce()) {
    sandbox(|sandbox| {
        sh(&format!(
            "mkdir upper work; ln -s {MOUNTLET} upper/mount.mountlet; ln -s {MOUNTLET} upper/umount.fuse.mountlet
            mount -t overlay sbin -o lowerdir=/sbin/,upperdir=upper,workdir=work /sbin/"
        ));
        let here = sandbox.dir.to_str().unwrap();
        let source = command.replace("HERE", here).replace(' ', "\\040");
        sandbox.write("fstab", format!("{source} {here}/mnt mountlet {options} 0 0\n"));
        leaving_nothing(body);
    });
}

fn run(script: &str) -> Output {
    Output::of(Command::new("sh").args(["-c", script]).env("MOUNTLET_FLUSH_WAIT", "3s"))
}

#[test]
fn a_line_is_mounted_once_and_umount_waits_for_the_flush() {
    let command = "sh -c 'mkdir -p HERE/cache; bindfs -f HERE/cache $0; sleep 1; cp HERE/cache/* HERE/store' {}";
    with_line(command, "_netdev,nofail,noexec,writes-stored-by=write,x-systemd.after=a", || {
        run("mount -a -T fstab && mount -a -T fstab").success().prints("");
        assert_eq!(mounts_on_folder(), 1);
        assert!(sh("findmnt -no OPTIONS mnt").contains("noexec"));
        let mut log = Log::open();
        utility("bindfs").kill();
        log.append("after a crash");
        run("umount mnt").exits(32).says("has open").says("/mnt/log");
        log.assert_stored_in("cache");
        run("umount $PWD/mnt && cat store/log /run/mount/utab").success().prints("after a crash\n");
    });
}

#[test]
fn umount_reports_a_failed_flush_and_finishes_for_a_killed_command() {
    with_line("bindfs -f HERE/store {}", "defaults", || {
        run("mount -T fstab $PWD/mnt").success();
        utility("bindfs").signal(Signal::STOP);
        run("umount $PWD/mnt").exits(32).says("is unmounted, but writes may be lost");

        run("mount -T fstab $PWD/mnt").success();
        utility("mountlet").kill();
        run("umount $PWD/mnt").success();

        let command = mount(BINDFS);
        run("umount -c $PWD/mnt && test ! -e /run/mountlet").success();
        command.finish().success();
    });
}

#[test]
fn a_line_that_cannot_be_mounted_gets_its_cause() {
    with_line("bindfs HERE/absent {}", "defaults", || {
        run("mount -T fstab $PWD/mnt").exits(32).says("Failed to resolve");
        run("mount -T fstab -o allow_other $PWD/mnt").exits(32).says("no option \"allow_other\"");
    });
}
