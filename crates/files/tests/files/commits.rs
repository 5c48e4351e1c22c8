//! What a commit keeps, and how it meets races, a full disk and a full quota.

use std::{fs, os::unix::fs::MetadataExt, path::Path, process::Command, sync::Arc};

use belay_files::*;
use rustix::fs::{XattrFlags, getxattr, setxattr};

use crate::support::*;

#[track_caller]
fn conflict<T: std::fmt::Debug>(result: Result<T, CommitError>) -> String {
    match result {
        Err(CommitError::Conflict { path }) => path,
        other => panic!("expected a conflict, got {other:?}"),
    }
}

#[test]
fn an_edit_leaves_every_other_byte_alone() {
    let world = World::new();
    world.put("text", b"\xef\xbb\xbfcaf\xe9\r\nold\r\nend");
    world.act("r", |call| call.write_at("text", 9, "new"));
    assert_eq!(world.tree()["text"].bytes, b"\xef\xbb\xbfcaf\xe9\r\nnew\r\nend");
}

#[test]
fn mode_owner_and_extended_attributes_outlast_edits_replacements_and_rollback() {
    let world = World::new();
    let names = ["edited", "replaced", "deleted"];
    for (name, mode) in names.into_iter().zip([0o755, 0o600, 0o751]) {
        world.put(name, "old");
        world.chmod(name, mode);
        // Each holds only where the user and the filesystem allow it.
        let _ = std::os::unix::fs::chown(world.work.join(name), Some(1234), Some(4321));
        let _ = setxattr(world.work.join(name), "user.note", b"kept", XattrFlags::empty());
    }
    let attributes = |name: &str| {
        let (metadata, mut note) = (world.metadata(name), [0; 4]);
        let _ = getxattr(world.work.join(name), "user.note", &mut note);
        (metadata.mode(), metadata.uid(), metadata.gid(), note)
    };
    let before = names.map(attributes);
    world.act("r", |call| {
        call.write("edited", "new")?;
        call.write("temporary", "new")?;
        call.rename("temporary", "replaced")?;
        call.unlink("deleted")
    });
    assert_eq!(["edited", "replaced"].map(attributes), before[..2]);
    assert!(world.roll_back(&run("r"), "undo").is_complete());
    assert_eq!(names.map(attributes), before);
    assert_eq!(names.map(|name| world.get(name)), ["old"; 3]);
}

#[test]
fn an_edit_shows_through_every_hard_link() {
    let world = World::new();
    world.put("one", "old");
    world.hard_link("one", "two");
    world.act("r", |call| call.write("one", "new"));
    assert_eq!((world.get("two"), world.metadata("two").nlink()), ("new".into(), 2));
}

#[test]
fn the_loser_of_a_race_on_a_file_gets_a_conflict() {
    type Work = fn(&mut Call) -> Result<(), FsError>;
    let races: [(Work, Work, &str); 6] = [
        (|call| call.append("a", "1"), |call| call.append("a", "2"), "/work/a"),
        (|call| call.write("new", "1"), |call| call.write("new", "2"), "/work/new"),
        (|call| call.write("a", "1"), |call| call.unlink("a"), "/work/a"),
        (|call| call.rename("a", "b"), |call| call.write("a", "2"), "/work/a"),
        (|call| call.write("d/new", "1"), |call| call.rmdir("d"), "/work/d"),
        (|call| call.rename("d", "e"), |call| call.write("d/new", "2"), "/work/d"),
    ];
    for (winner, loser, path) in races {
        let world = World::quick();
        world.put("a", "0");
        fs::create_dir(world.work.join("d")).unwrap();
        let mut call = world.call();
        loser(&mut call).unwrap();
        let changes = call.stage.finish().unwrap();
        world.act("winner", winner);
        let won = world.tree();
        assert_eq!(conflict(world.land(&changes, &origin("loser"))), path);
        assert_eq!(world.tree(), won);
    }
}

#[test]
fn a_check_does_not_outlast_another_commit_under_the_same_lock() {
    let world = World::new();
    world.put("a", "old");
    let changes = ["first", "second"].map(|text| {
        let mut call = world.call();
        call.write("a", text).unwrap();
        call.stage.finish().unwrap()
    });
    let mut lock = world.lock();
    let [first, second] = changes.each_ref().map(|changes| lock.check(changes).unwrap());
    assert!(!first.is_unmerged());
    lock.commit(first, &origin("r")).unwrap();
    assert_eq!(conflict(lock.commit(second, &origin("r"))), "/work/a");
    assert_eq!(world.get("a"), "first");
}

#[test]
fn a_person_s_edit_during_a_call_is_not_overwritten() {
    let world = World::new();
    world.put("a", "old");
    let mut call = world.call();
    call.append("a", "!").unwrap();
    let changes = call.stage.finish().unwrap();
    world.put("a", "new");
    conflict(world.land(&changes, &origin("r")));
    assert_eq!(world.get("a"), "new");
}

#[test]
#[expect(unsafe_code, reason = "only a mapping can change a file and leave its timestamps")]
fn a_change_that_no_timestamp_shows_is_still_a_conflict() {
    use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
    let world = World::new();
    world.put("a", "000");
    let file = fs::File::options().read(true).write(true).open(world.work.join("a")).unwrap();
    // SAFETY: a new mapping of this test's own file, written within its length.
    let page = unsafe {
        mmap(
            std::ptr::null_mut(),
            3,
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::SHARED,
            &file,
            0,
        )
    }
    .unwrap();
    let poke = |byte: u8| unsafe { page.cast::<u8>().write_volatile(byte) };
    poke(b'1');
    let mut call = world.call();
    let read = call.read("a").unwrap();
    call.write("a", read + "!").unwrap();
    let changes = call.stage.finish().unwrap();
    poke(b'2');
    conflict(world.land(&changes, &origin("r")));
    // SAFETY: it is not used again.
    unsafe { munmap(page, 3) }.unwrap();
}

#[test]
fn unrelated_files_in_one_folder_do_not_conflict() {
    let world = World::new();
    world.put("d/a", "a");
    world.put("d/b", "b");
    let [mut first, mut second] = [world.call(), world.call()];
    for (call, name) in [(&mut first, "d/a"), (&mut second, "d/b")] {
        call.stat("d").unwrap();
        call.read(name).unwrap();
        call.write(&format!("{name}.new"), "new").unwrap();
        call.unlink(name).unwrap();
    }
    world.commit(first, "r").unwrap();
    world.commit(second, "r").unwrap();
    assert_eq!(Vec::from_iter(world.tree().into_keys()), ["d", "d/a.new", "d/b.new"]);
}

#[test]
fn a_read_only_call_never_ends_with_half_of_a_commit() {
    let first_reads: [fn(&mut Call); 3] = [
        |call| assert_eq!(call.read("a").unwrap(), "0"),
        |call| assert_eq!(call.list(".").unwrap(), ["a", "b"]),
        |call| assert_eq!(errno(call.stat("c")), Errno::NOENT),
    ];
    for first_read in first_reads {
        let world = World::quick();
        world.put("a", "0");
        world.put("b", "0");
        let mut reader = world.call();
        first_read(&mut reader);
        assert!(reader.stage.is_clean());
        world.act("r", |call| ["a", "b", "c"].iter().try_for_each(|name| call.write(name, "1")));
        assert_eq!(reader.read("b").unwrap(), "1");
        assert!(!reader.stage.is_clean());
        conflict(reader.stage.finish());
    }
}

#[test]
fn a_file_replaced_between_its_lookup_and_its_read_is_a_conflict() {
    let world = World::quick();
    world.put("a", "old");
    let mut reader = world.call();
    reader.stat("a").unwrap();
    world.put("next", "new");
    fs::rename(world.work.join("next"), world.work.join("a")).unwrap();
    assert!(reader.stage.is_clean());
    reader.read("a").unwrap_err();
    assert!(!reader.stage.is_clean());
    assert_eq!(conflict(reader.stage.finish()), "/work/a");
}

#[test]
fn racing_processes_lose_no_update_and_see_no_half_commit() {
    const ROUNDS: usize = 60;
    /// `None` when the call must run again.
    fn attempt(world: &World, write: bool) -> Option<()> {
        let mut call = world.call();
        let read = ["one", "two"].map(|name| call.read(name).ok());
        if let [Some(one), Some(_)] = &read
            && write
        {
            let next = format!("{:04}", one.parse::<usize>().ok()? + 1);
            call.write("one", &next).and_then(|()| call.write("two.tmp", &next)).ok()?;
            call.rename("two.tmp", "two").ok()?;
        }
        let finished = call.stage.finish();
        if finished.is_ok() {
            assert!(read[0].is_some() && read[0] == read[1], "{read:?}");
        }
        let landed = finished.and_then(|changes| world.land(&changes, &origin("r")));
        landed.map_err(|error| conflict::<()>(Err(error))).ok().map(drop)
    }
    if let Some(base) = child_task() {
        let world = World::at(Path::new(&base));
        return std::thread::scope(|scope| {
            for write in [true, true, false] {
                let world = &world;
                scope.spawn(move || {
                    (0..ROUNDS).for_each(|_| while attempt(world, write).is_none() {})
                });
            }
        });
    }
    let world = World::new();
    world.put("one", "0000");
    world.put("two", "0000");
    for mut racer in [(); 3].map(|()| child(world.base.to_str().unwrap()).spawn().unwrap()) {
        assert!(racer.wait().unwrap().success());
    }
    assert_eq!(world.get("two"), format!("{:04}", 6 * ROUNDS));
    assert!(world.roll_back(&run("r"), "undo").is_complete());
    assert_eq!([world.get("one"), world.get("two")], ["0000"; 2]);
}

#[test]
fn the_lock_has_one_holder_at_a_time() {
    let world = World::new();
    let other = World::at(&world.base);
    let lock = world.lock();
    assert!(world.journal.try_lock().unwrap().is_none());
    assert!(other.journal.try_lock().unwrap().is_none());
    drop(lock);
    assert!(other.journal.try_lock().unwrap().is_some());
}

#[test]
fn the_journal_may_be_on_another_filesystem() {
    let (mut world, elsewhere) = (World::new(), World::quick());
    world.journal = Arc::clone(&elsewhere.journal);
    world.put("large", pattern(3 << 20, 1));
    let start = world.tree();
    world.act("r", |call| call.write("large", pattern(2 << 20, 2)));
    assert!(world.tree()["large"].bytes == pattern(2 << 20, 2));
    assert!(world.roll_back(&run("r"), "undo").is_complete());
    assert_eq!(world.tree(), start);
}

#[test]
fn a_full_quota_refuses_the_write_but_never_a_rollback() {
    let mut world = World::new();
    world.journal = Arc::new(
        Journal::open(&world.base.join("journal"), JournalOptions { quota: 10_000 }).unwrap(),
    );
    world.put("a", "old");
    world.act("r", |call| call.write("a", pattern(8_000, 0)));
    let before = world.tree();
    let mut call = world.call();
    call.unlink("a").unwrap();
    assert!(matches!(world.commit(call, "r"), Err(CommitError::Quota { .. })));
    assert_eq!(world.tree(), before);
    assert!(world.roll_back(&run("r"), "undo").is_complete());
    assert_eq!(world.get("a"), "old");
}

#[test]
fn a_full_disk_refuses_the_write_and_damages_nothing() {
    if let Some(base) = child_task() {
        for small in ["work", "journal"] {
            let base = Path::new(&base).join(small);
            fs::create_dir_all(base.join(small)).unwrap();
            let mounted = Command::new("mount")
                .args(["-t", "tmpfs", "-o", "size=512k", "tmpfs"])
                .arg(base.join(small))
                .status();
            assert!(mounted.unwrap().success());
            let world = World::at(&base);
            world.put("a", "old");
            world.put("b", pattern(100_000, 0));
            world.act("first", |call| call.write("c", "c"));
            let start = world.tree();
            fs::write(base.join(small).join("ballast"), vec![1; 1 << 20]).unwrap_err();
            for size in [60_000, 900_000] {
                let mut call = world.call();
                call.write("a", "new").and_then(|()| call.append("b", pattern(size, 1))).unwrap();
                let error = world.commit(call, "r").unwrap_err().to_string();
                assert!(
                    error.contains("No space left") || error.contains("disk is full"),
                    "{error}"
                );
                assert_eq!(world.call().read("a").unwrap(), "old");
            }
            fs::remove_file(base.join(small).join("ballast")).unwrap();
            assert_eq!(world.tree(), start);
            world.act("r", |call| call.write("a", "new"));
            assert_eq!(world.journal.commits(&run("r")).unwrap().len(), 1);
        }
        return;
    }
    // The small filesystems are mounted in a namespace that ends with the child.
    let folder = tempfile::tempdir().unwrap();
    let private = || {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount"]);
        unshare
    };
    let trial = private().args(["mount", "-t", "tmpfs", "tmpfs"]).arg(folder.path()).output();
    if !trial.is_ok_and(|trial| trial.status.success()) {
        return eprintln!("skipped: this user cannot mount a small tmpfs");
    }
    let test = child(folder.path().to_str().unwrap());
    let environment = test.get_envs().map(|(name, value)| (name, value.unwrap()));
    let output =
        private().arg(test.get_program()).args(test.get_args()).envs(environment).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn appending_to_a_huge_file_journals_only_the_change() {
    let world = World::new();
    fs::File::create(world.work.join("log")).unwrap().set_len(1 << 30).unwrap();
    world.act("r", |call| call.append("log", "one line\n"));
    assert!(world.journal.size().unwrap() < 500);
    assert!(world.roll_back(&run("r"), "undo").is_complete());
    assert_eq!(world.metadata("log").len(), 1 << 30);
}

#[test]
fn holes_stay_holes_through_commit_and_rollback() {
    let world = World::new();
    world.act("first", |call| {
        call.write("sparse", "start")?;
        call.write_at("sparse", 1 << 36, "end")
    });
    world.act("r", |call| call.unlink("sparse"));
    assert!(world.roll_back(&run("r"), "undo").is_complete());
    assert_eq!(world.metadata("sparse").len(), (1 << 36) + 3);
    assert!(world.metadata("sparse").blocks() < 1000 && world.journal.size().unwrap() < 1 << 20);
}

#[test]
fn changes_count_the_net_effect_and_an_equal_rerun_has_an_equal_digest() {
    let world = World::new();
    ["a", "b", "c"].iter().for_each(|name| world.put(name, "old"));
    let changes = |text: &str, temporary: &str| {
        let mut call = world.call();
        call.write(temporary, text).and_then(|()| call.rename(temporary, "a")).unwrap();
        call.unlink("b").and_then(|()| call.rename("c", "d")).unwrap();
        call.write("e", "").and_then(|()| call.touch("e")).unwrap();
        call.stage.finish().unwrap()
    };
    let first = changes("new", "tmp1");
    let kinds: Vec<_> = first.paths().map(|path| (path.guest.as_str(), path.kind)).collect();
    use ChangeKind::*;
    assert_eq!(
        kinds,
        [
            ("/work/a", Modified),
            ("/work/b", Deleted),
            ("/work/c", MovedFrom),
            ("/work/d", MovedTo),
            ("/work/e", Created)
        ]
    );
    assert_eq!(
        [first.files_changed(), first.deleted(), first.overwritten(), first.bytes_written()],
        [4, 1, 1, 3]
    );
    let digest = first.digest().unwrap();
    assert_eq!(changes("new", "tmp2").digest().unwrap(), digest);
    assert_ne!(changes("neW", "tmp1").digest().unwrap(), digest);
    world.put("b", "olD");
    assert_ne!(changes("new", "tmp1").digest().unwrap(), digest);
}

#[test]
fn a_journal_of_a_newer_format_is_refused() {
    let world = World::new();
    world.act("r", |call| call.write("a", "a"));
    let database = rusqlite::Connection::open(world.base.join("journal/journal.sqlite")).unwrap();
    database.pragma_update(None, "user_version", 2).unwrap();
    let refused = World::at(&world.base).journal.commits(&run("r"));
    assert!(matches!(refused, Err(JournalError::Newer { found: 2, known: 1 })));

    fs::write(world.base.join("journal/control"), 2u64.to_le_bytes()).unwrap();
    let refused = Journal::open(&world.base.join("journal"), JournalOptions::default());
    assert!(refused.unwrap_err().to_string().contains("upgrade belay"));
}

#[test]
fn nothing_is_committed_once_the_journal_has_been_deleted() {
    let world = World::new();
    world.act("r", |call| call.write("a", "first"));
    fs::remove_dir_all(world.base.join("journal")).unwrap();
    let mut call = world.call();
    call.write("a", "second").unwrap();
    assert!(matches!(world.commit(call, "r"), Err(CommitError::Journal(_))));
    assert_eq!(world.get("a"), "first");
}

#[test]
fn saved_copies_are_private_to_the_owner() {
    let world = World::new();
    world.act("r", |call| call.write("large", pattern(200_000, 0)));
    let journal = snapshot(&world.base.join("journal"));
    assert!(journal.contains_key("saved/1"));
    assert!(journal.values().all(|entry| entry.mode & 0o077 == 0), "{journal:?}");
    assert_eq!(world.metadata("../journal").mode() & 0o077, 0);
}

#[test]
fn a_large_new_file_is_saved_privately_with_or_without_a_copy() {
    for rewrites in [false, true] {
        let (world, bytes) = (World::new(), pattern(3 << 20, 0));
        let id = world.act("r", |call| {
            call.write("large", &bytes).and_then(|()| call.append("large", "tail"))?;
            if rewrites { call.write_at("large", 0, &bytes[..9]) } else { Ok(()) }
        });
        let saved = &snapshot(&world.base.join("journal/saved"))[&id.to_string()];
        assert!(saved.mode == 0o100_600 && saved.bytes == [&bytes[..], b"tail"].concat());
        assert!(world.tree()["large"].bytes == saved.bytes);
        assert!(world.roll_back(&run("r"), "undo").is_complete() && world.tree().is_empty());
    }
}
