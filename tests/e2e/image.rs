//! `image load`, `ls` and `rm`, and what layers unpack to.

use std::fs;

use serde_json::json;

use crate::image_fixtures::*;
use crate::sandbox::{MOUNTLET, Output, mountlet, mountlet_with_input, sandbox, sh};

const NAME: &str = "localhost/app:test";

fn load(layers: &[Vec<u8>]) -> Output {
    let mut blobs = Blobs::default();
    let image = blobs.image(layers);
    blobs.write_layout("layout", &[(NAME, image)]);
    mountlet(&["image", "load", "layout"])
}

/// Runs `body` with a store that stacks layers, and with one on overlayfs, which flattens them.
fn in_both_stores(body: impl Fn()) {
    body();
    sh(
        "mkdir lower upper work; mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work o root",
    );
    body();
    assert_eq!(count("layers"), 1);
}

#[test]
fn upper_layers_hide_and_replace() {
    let lower = layer(
        "dir tmp
        file gone 1
        file tree/gone/deep 1
        file early/old 1
        file late/old 1
        file late/sub/old 1
        file again/old 1
        file was-folder/old 1
        file was-file 1
        file original 1
        file usr/lib/old 1
        symlink lib usr/lib
        symlink dangling /made/here",
    );
    let upper = layer(
        "file tmp/new 2
        file .wh.gone
        file .wh.never-there
        file tree/.wh.gone
        file early/.wh..wh..opq
        file early/new 2
        file late/sub/new 2
        file late/.wh..wh..opq
        file again/new 2
        file .wh.again
        file was-folder 2
        dir was-file
        file was-file/new 2
        link alias original
        file lib/new 2
        file lib/.wh.old
        file dangling/new 2",
    );
    let layers = [lower, upper, layer(""), layer("")];
    sandbox(|_| {
        in_both_stores(|| {
            load(&layers).success().prints("localhost/app:test\n");
            assert_eq!(
                files(NAME),
                "again/new=2 alias=1 dangling@/made/here early/new=2 late/sub/new=2 lib@usr/lib \
                 made/here/new=2 original=1 tmp/new=2 usr/lib/new=2 was-file/new=2 was-folder=2"
            );
            let modes = inside(NAME, "test alias -ef original; stat -c %a . tmp made");
            assert_eq!(modes, "755\n1777\n755\n");
        });
    });
}

#[test]
fn what_gnu_tar_packs_arrives_unchanged() {
    let describe = "find . -mindepth 1 -printf '%P %M %U:%G %T@ %l\\n' | sort
        stat -c '%t:%T' null disk; stat -c '%h' setuid; getfattr -d -m - capable folder
        cksum sparse; test $(stat -c %b sparse) -lt 1000";
    sandbox(|_| {
        // The capabilities' bytes hold a newline.
        let expected = sh(&format!(
            "mkdir tree; cd tree; mkdir -m 2750 folder; touch setuid capable folder/{long}
            chown 3000000:7 setuid folder; chmod 4755 setuid; ln setuid hard
            ln -s folder/{long} soft; chown -h 5:6 soft
            mkfifo fifo; mknod null c 1 3; mknod disk b 240 300
            setcap cap_dac_override,cap_fowner+ep capable; setfattr -n user.note -v hello folder
            for m in 1 2 3 4 5 6; do truncate -s ${{m}}M sparse; echo $m >>sparse; done
            truncate -s 8M sparse; find . -exec touch -h -d @1000000000.25 {{}} +; {describe}",
            long = "n".repeat(200),
        ));
        for version in ["0.0", "0.1", "1.0"] {
            sh(&format!(
                "tar -cf layer.tar -C tree --format=posix --xattrs --sparse-version={version} ."
            ));
            let packed = fs::read("layer.tar").unwrap();
            for layers in [vec![packed.clone()], vec![layer("file setuid old"), packed]] {
                load(&layers).success();
                assert_eq!(inside(NAME, describe), expected, "sparse format {version}");
            }
        }
        sh("tar -cf layer.tar -C tree --format=gnu --sparse .");
        load(&[fs::read("layer.tar").unwrap()]).success();
        let script = "cksum sparse; readlink soft; stat -c %u hard; ls folder";
        assert_eq!(inside(NAME, script), sh(&format!("cd tree; {script}")));
    });
}

#[test]
fn a_layer_cannot_steer_overlayfs() {
    sandbox(|_| {
        sh("mkdir -p tree/d; setfattr -n trusted.overlay.opaque -v y tree/d
            tar -cf layer.tar -C tree --xattrs --xattrs-include='*' d; grep -q opaque layer.tar");
        let packed = fs::read("layer.tar").unwrap();
        load(&[packed.clone(), layer("file d/kept 1"), packed]).success();
        assert_eq!(files(NAME), "d/kept=1");
        assert!(!sh("getfattr -R -m - root/images/layers").contains("opaque"));
    });
}

#[test]
fn a_layer_cannot_reach_outside() {
    sandbox(|sandbox| {
        let outside = sandbox.dir.join("outside").display().to_string();
        write("outside/file", "safe");
        let snapshot = || sh("find outside -printf '%p %M %n %T@ %C@\\n'; cat outside/file");
        let before = snapshot();
        let up = "../../../../../outside";
        let links = format!("symlink a {outside}\nsymlink r {up}\nsymlink f {outside}/file\n");
        for (entry, code) in [
            (format!("file {up}/file x"), 0),
            (format!("file {outside}/file x"), 0),
            ("file a/file x\nfile r/file x\nfile f x".into(), 0),
            ("dir a\nlink hard f".into(), 0),
            ("file a/.wh.file\nfile r/.wh..wh..opq".into(), 0),
            ("link hard a/file".into(), 1),
            (format!("link hard {up}/file"), 1),
            ("file .wh...".into(), 1),
            ("symlink loop loop\nfile loop/x".into(), 1),
        ] {
            load(&[layer(&format!("{links}{entry}"))]).exits(code);
            load(&[layer(&links), layer(&entry)]).exits(code);
            assert_eq!(snapshot(), before, "{entry}");
        }
        assert_eq!(count("scratch"), 0);
    });
}

#[test]
fn archives_load_in_every_wrapping() {
    sandbox(|_| {
        let mut blobs = Blobs::default();
        let images = [("one", blobs.image(&[])), ("two", blobs.index(&["mips", ARCHITECTURE]))];
        blobs.write_layout("layout", &images);
        mountlet(&["image", "load", "layout"]).exits(1).says("--name localhost/app:one");
        mountlet(&["image", "load", "layout", "--name", "a:three"]).exits(1).says("several");
        mountlet(&["image", "load", "layout", "--name", "a.io/b:one"]).success();
        assert_eq!(files("a.io/b:one"), "");

        let [(_, one), (_, two)] = images;
        blobs.write_layout("layout", &[("a.io/b:one", one), (NAME, two)]);
        sh("tar -cf i.tar -C layout .; gzip -k i.tar; zstd -q i.tar");
        for form in ["i.tar", "-i i.tar.gz", "i.tar.zst", "- <i.tar", "<i.tar.gz"] {
            assert_eq!(
                sh(&format!("{MOUNTLET} image load {form}")),
                format!("a.io/b:one\n{NAME}\n")
            );
            assert_eq!(files(NAME), format!("built-for={ARCHITECTURE}"));
            mountlet(&["image", "rm", NAME]).success();
        }
        sh(&format!("cat i.tar | {MOUNTLET} image load -; head -c 3000 i.tar >short.tar"));
        mountlet(&["image", "load", "short.tar"]).exits(1).says("cannot load short.tar");
        mountlet_with_input(&["image", "load", "-"], "junk").exits(1).says("not a tar archive");
    });
}

#[test]
fn docker_archives_load_and_share_layers() {
    sandbox(|_| {
        let layers = [layer("file a 1"), layer("file b 2"), layer("file a 1")];
        write("saved/0/layer.tar", &layers[0]);
        write("saved/1/layer.tar", &layers[1]);
        write("saved/big.json", configuration(&layers));
        write("saved/small.json", configuration(&layers[..1]));
        let manifest = json!([
            {"Config": "big.json", "RepoTags": ["big:1", "big:2"],
             "Layers": ["0/layer.tar", "1/layer.tar", "2/layer.tar"]},
            {"Config": "small.json", "RepoTags": null, "Layers": ["0/layer.tar"]},
        ]);
        write("saved/manifest.json", manifest.to_string());
        sh("mkdir saved/2; ln -s ../0/layer.tar saved/2; tar -cf saved.tar -C saved .");
        mountlet(&["image", "load", "saved.tar", "--name", NAME]).success();
        assert_eq!(files("docker.io/library/big:2"), "a=1 b=2");
        assert_eq!((listed().len(), count("layers")), (3, 3));

        let id = &digest(&configuration(&layers))[7..19];
        assert!(mountlet(&["image", "ls"]).success().stdout.contains(id));
        let removed = mountlet(&["image", "rm", "absent", id]).exits(1).says("absent is not in");
        removed.prints("docker.io/library/big:1\ndocker.io/library/big:2\n");
        assert_eq!((files(NAME).as_str(), count("layers")), ("a=1", 1));
    });
}

#[test]
fn corrupt_content_is_refused() {
    sandbox(|_| {
        let (good, bad) = (layer("file a good"), layer("file a evil"));
        let mut blobs = Blobs::default();
        let image = blobs.image(std::slice::from_ref(&good));
        blobs.0.insert(digest(&gzip(&good)), gzip(&bad));
        blobs.write_layout("layout", &[(NAME, image)]);
        mountlet(&["image", "load", "layout"]).exits(1).says("corrupt");

        write("saved/layer.tar", bad);
        write("saved/config", configuration(std::slice::from_ref(&good)));
        let manifest = json!([{"Config": "config", "RepoTags": [NAME], "Layers": ["layer.tar"]}]);
        write("saved/manifest.json", manifest.to_string());
        mountlet(&["image", "load", "saved"]).exits(1).says("corrupt").says(&digest(&good));
        load(&[good[..514].to_vec()]).exits(1).says("ends too early");
        assert_eq!((listed().len(), count("layers"), count("scratch")), (0, 0, 0));
    });
}

#[test]
fn an_image_too_deep_to_stack_is_flattened() {
    sandbox(|_| {
        // In memory, as each of the many layers is written through to disk.
        sh("mkdir root; mount -t tmpfs root root");
        let layers: Vec<_> = (1..=129).map(|n| layer(&format!("file top {n}"))).collect();
        for (depth, folders) in [(128, 128), (129, 1)] {
            load(&layers[..depth]).success();
            assert_eq!((files(NAME), count("layers")), (format!("top={depth}"), folders));
        }
    });
}

#[test]
fn loading_without_root_names_the_cure() {
    sandbox(|_| {
        let output = sh(&format!(
            "cd /run; mkdir -m 777 own; cp {MOUNTLET} own/mountlet
            ! setpriv --reuid 65534 own/mountlet --root own/root image load any.tar 2>&1"
        ));
        assert!(output.contains("sudo"), "{output}");
    });
}
