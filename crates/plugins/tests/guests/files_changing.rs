use std::os::unix::fs::symlink;

use belay_plugins::FILES;
use serde_json::json;

use crate::harness::Bed;

#[test]
fn a_write_makes_its_parents_and_replaces_all_that_was_there() {
    let bed = Bed::new(FILES);
    for content in ["é".repeat(1 << 20), "short\r\n".into(), String::new()] {
        bed.text("write-file", json!({ "path": "a/b c/é.txt", "content": content }));
        assert!(bed.get("a/b c/é.txt") == content.as_bytes());
    }
    bed.fails("write-file", json!({ "path": "a", "content": "" }), "it is a folder");
    bed.fails("write-file", json!({ "path": "new/", "content": "" }), "cannot end in");
}

#[test]
fn a_write_that_is_denied_is_not_permitted() {
    let bed = Bed::new(FILES);
    for path in ["/docs/x", "/docs/new/x", ".git/hooks/pre-commit"] {
        bed.fails("write-file", json!({ "path": path, "content": "x" }), "not permitted");
    }
}

#[test]
fn an_append_reads_nothing_and_stages_only_what_it_adds() {
    let (bed, added) = (Bed::new(FILES), "y".repeat(10_000));
    bed.put("log", "x".repeat(1 << 20));
    bed.text("append-file", json!({ "path": "log", "content": added }));
    assert_eq!((bed.seen().bytes_read, bed.seen().bytes_staged), (0, 10_000));
    assert!(bed.get("log") == ("x".repeat(1 << 20) + &added).as_bytes());
    bed.text("append-file", json!({ "path": "new/log", "content": "first" }));
    assert_eq!(bed.get("new/log"), b"first");
}

#[test]
fn a_move_overwrites_only_when_asked() {
    let bed = Bed::new(FILES);
    bed.put("a", "A");
    bed.put("folder/b", "B");
    symlink("nowhere", bed.path("dangling")).unwrap();
    bed.fails("move", json!({ "from": "a", "to": "folder/b" }), "exists already");
    bed.fails("move", json!({ "from": "a", "to": "dangling" }), "exists already");
    bed.fails(
        "move",
        json!({ "from": "a", "to": "folder", "overwrite": true }),
        "a folder is there",
    );
    bed.fails("move", json!({ "from": "a", "to": "new/" }), "cannot end in");
    bed.fails("move", json!({ "from": "folder", "to": "folder/in" }), "into itself");
    bed.fails("move", json!({ "from": "missing", "to": "x" }), "missing: no such file");
    bed.text("move", json!({ "from": "a", "to": "folder/b", "overwrite": true }));
    bed.text("move", json!({ "from": "folder", "to": "deep/er" }));
    assert_eq!(bed.get("deep/er/b"), b"A");
    assert!(!bed.path("a").exists() && !bed.path("folder").exists());
}

#[test]
fn a_move_between_mounts_carries_all_or_nothing() {
    let (bed, large) = (Bed::new(FILES), "x".repeat(1 << 20));
    bed.put("tree/deep/large", &large);
    bed.put("tree/.env", "secret");
    bed.put("a", "A");
    bed.put("../out/b", "a longer B");
    symlink("deep/large", bed.path("tree/link")).unwrap();
    bed.text("move", json!({ "from": "a", "to": "/out/b", "overwrite": true }));
    assert!(bed.get("../out/b") == b"A" && !bed.path("a").exists());

    let tree = json!({ "from": "tree", "to": "/out/new/tree" });
    bed.fails("move", tree.clone(), ".env: not permitted");
    assert!(!bed.path("../out/new").exists());
    std::fs::remove_file(bed.path("tree/.env")).unwrap();
    bed.text("move", tree);
    assert!(bed.get("../out/new/tree/link") == large.as_bytes() && !bed.path("tree").exists());
    assert!(bed.path("../out/new/tree/link").is_symlink());
}

#[test]
fn a_delete_recurses_only_when_asked_and_follows_no_link() {
    let bed = Bed::new(FILES);
    bed.put("tree/deep/file", "");
    bed.put("kept/file", "kept");
    symlink("../kept", bed.path("tree/link")).unwrap();
    symlink("kept", bed.path("link")).unwrap();
    bed.fails("delete", json!({ "path": "tree" }), "set recursive");
    bed.fails("delete", json!({ "path": ".", "recursive": true }), "granted folder itself");
    let deleted = bed.text("delete", json!({ "path": "tree", "recursive": true }));
    assert_eq!(deleted, "deleted tree and the 2 files in it");
    bed.text("delete", json!({ "path": "link/", "recursive": true }));
    assert_eq!(bed.text("list-directory", json!({})), "kept/\n");
    assert_eq!(bed.get("kept/file"), b"kept");
}

#[test]
fn a_granted_folder_and_one_that_holds_it_must_stay() {
    const STAYS: &str = "it is a granted folder, or holds one, so it must stay where it is";
    let mut bed = Bed::new(FILES);
    bed.put("holder/inner/file", "kept");
    bed.mounts.push(("work/holder/inner", true));
    bed.fails("move", json!({ "from": "/out", "to": "/out/moved" }), STAYS);
    bed.fails("move", json!({ "from": "holder", "to": "moved" }), STAYS);
    bed.fails("move", json!({ "from": "holder", "to": "/out/moved" }), STAYS);
    bed.fails("delete", json!({ "path": "holder", "recursive": true }), STAYS);
    assert_eq!(bed.get("holder/inner/file"), b"kept");
}

#[test]
fn a_folder_can_be_made_twice_but_not_over_a_file() {
    let bed = Bed::new(FILES);
    bed.text("make-folder", json!({ "path": "a/b" }));
    assert!(bed.text("make-folder", json!({ "path": "a/b/" })).contains("exists already"));
    assert!(bed.path("a/b").is_dir());
    bed.put("file", "");
    bed.fails("make-folder", json!({ "path": "file" }), "something else is there");
    bed.fails("make-folder", json!({ "path": "file/x" }), "a file is in the path");
}
