//! The stage's limits, its observer, and what the differential test cannot reach.

use std::{
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use belay_files::*;
use parking_lot::Mutex;

use crate::support::*;

#[derive(Default)]
struct Log {
    events: Mutex<Vec<String>>,
    halt_at: Option<&'static str>,
}

impl Log {
    fn note(&self, event: String) -> Result<(), Halt> {
        let halts = self.halt_at == Some(&event);
        self.events.lock().push(event);
        if halts { Err(Halt) } else { Ok(()) }
    }
}

impl Observer for Log {
    fn reads(&self, mount: usize, path: &str, content: bool) -> Result<(), Halt> {
        self.note(format!("{} {mount}:{path}", if content { "content" } else { "metadata" }))
    }

    fn watches_names(&self) -> bool {
        true
    }

    fn renames(&self, mount: usize, from: &str, to: &str) -> Result<(), Halt> {
        self.note(format!("rename {mount}:{from} {to}"))
    }

    fn bytes_read(&self, count: u64) -> Result<(), Halt> {
        self.note(format!("read {count}"))
    }
}

#[test]
fn the_observer_hears_of_reads_by_their_real_path_and_of_new_names_but_not_of_what_is_only_written()
{
    let world = World::new();
    world.put("d/a", "alpha");
    world.put("b", "beta");
    world.symlink("e/a", "link");
    let log = Arc::new(Log::default());
    let mut call = world.call_with(LIMITS, false, log.clone());
    call.write("b", "12").and_then(|()| call.rename("d", "e")).unwrap();
    call.read("b").and_then(|_| call.read("link")).unwrap();
    call.stat("absent").unwrap_err();
    call.list("e").unwrap();
    call.link("e/a", "twin").unwrap();
    call.write("draft", "new").and_then(|()| call.rename("draft", "saved")).unwrap();
    let expected = [
        "rename 0:/work/d/a /work/e/a",
        "rename 0:/work/d /work/e",
        "read 2",
        "metadata 0:/work/d/a",
        "content 0:/work/d/a",
        "read 5",
        "metadata 0:/work/absent",
        "metadata 0:/work/d",
        "content 0:/work/d",
        "rename 0:/work/e/a /work/twin",
    ];
    assert_eq!(*log.events.lock(), expected);
}

#[test]
fn the_observer_can_stop_a_read_or_a_write_before_it_happens() {
    let world = World::new();
    world.put("a", "alpha");
    for halt_at in ["metadata 0:/work/a", "content 0:/work/a", "read 5"] {
        let mut call = world.call_with(
            LIMITS,
            false,
            Arc::new(Log { halt_at: Some(halt_at), ..Log::default() }),
        );
        assert!(matches!(call.read("a").and_then(|_| call.append("a", "!")), Err(FsError::Halt)));
        assert!(call.stage.finish().unwrap().is_empty());
    }
}

#[test]
fn each_limit_ends_the_call_just_past_its_value() {
    let world = World::new();
    let limited = || {
        world.call_with(
            StageLimits { bytes: 10, files: 2, handles: 3 },
            false,
            Arc::new(Unobserved),
        )
    };
    let mut call = limited();
    call.write("a", "0123456789").unwrap();
    assert!(matches!(call.append("a", "!"), Err(FsError::Limit(Limit::Bytes(10)))));
    for _ in 0..3 {
        call.open("a", READ).unwrap();
    }
    assert!(matches!(call.open("a", READ), Err(FsError::Limit(Limit::Handles(3)))));

    let mut call = limited();
    for _ in 0..10 {
        call.write("temporary", "").and_then(|()| call.unlink("temporary")).unwrap();
    }
    call.mkdir("a").and_then(|()| call.write("a/b", "")).unwrap();
    assert!(matches!(call.symlink("a", "c"), Err(FsError::Limit(Limit::Files(2)))));
    assert!(matches!(call.stage.finish(), Err(CommitError::Limit(_))));
}

#[test]
fn absurd_offsets_sizes_and_paths_get_an_error() {
    let world = World::new();
    let mut call = world.call();
    let file = call.open("a", OpenOptions { read: true, ..REPLACE }).unwrap();
    assert_eq!(
        [call.stage.write(file, u64::MAX, b"xy"), call.stage.set_size(file, u64::MAX)].map(errno),
        [Errno::FBIG; 2]
    );
    assert!(call.stage.read(file, u64::MAX, u64::MAX).unwrap().is_empty());
    call.stage.set_size(file, 1 << 40).unwrap();
    assert_eq!(call.stage.read(file, 5, u64::MAX).unwrap().len(), 1 << 20);
    call.symlink("loop", "loop").unwrap();
    let attempts = ["", "a\0b", &"x".repeat(256), &"./".repeat(3000), "loop"]
        .map(|path| errno(call.read(path)));
    assert_eq!(
        attempts,
        [Errno::NOENT, Errno::INVAL, Errno::NAMETOOLONG, Errno::NAMETOOLONG, Errno::LOOP]
    );
    call.stage.close(file);
    assert_eq!(errno(call.stage.read(file, 0, 1)), Errno::BADF);
}

#[test]
fn a_final_slash_asks_for_a_folder_in_renames_links_and_removals() {
    let world = World::new();
    world.put("file", "");
    let mut call = world.call();
    call.mkdir("d/").and_then(|()| call.symlink("d", "link")).unwrap();
    let attempts = [
        call.rename("file/", "x"),
        call.rename("file", "x/"),
        call.rename("link/", "x"),
        call.rmdir("link/"),
        call.link("file/", "x"),
    ];
    assert_eq!(attempts.map(errno), [Errno::NOTDIR; 5]);
    assert_eq!(errno(call.link("file", "x/")), Errno::NOENT);
    call.rename("d/", "e")
        .and_then(|()| call.rename("e", "f/"))
        .and_then(|()| call.rmdir("f/"))
        .unwrap();
}

#[test]
fn a_fifo_is_refused_without_blocking() {
    let world = World::new();
    assert!(
        std::process::Command::new("mkfifo")
            .arg(world.work.join("pipe"))
            .status()
            .unwrap()
            .success()
    );
    let mut call = world.call();
    assert_eq!(call.stat("pipe").unwrap().kind, FileKind::Fifo);
    assert_eq!(
        [call.read("pipe").map(drop), call.write("pipe", "x"), call.unlink("pipe")].map(errno),
        [Errno::PERM; 3]
    );
    assert_eq!(call.last_denial(), &DenialReason::Special);

    world.put("file", "text");
    call.stat("file").unwrap();
    fs::rename(world.work.join("pipe"), world.work.join("file")).unwrap();
    assert!(call.read("file").is_err());
    assert!(matches!(call.stage.finish(), Err(CommitError::Conflict { .. })));
}

#[cfg(target_os = "linux")]
#[test]
fn the_host_s_permissions_reach_the_guest_and_not_the_commit() {
    let as_plain_user = || {
        if rustix::process::geteuid().is_root() {
            let nobody = rustix::process::Uid::from_raw(65534);
            rustix::thread::set_thread_res_uid(nobody, nobody, nobody).unwrap();
        }
        let world = World::new();
        ["fixed", "closed", "locked/a"].iter().for_each(|name| world.put(name, "old"));
        world.chmod("fixed", 0o444);
        world.chmod("closed", 0o200);
        world.chmod("locked", 0o555);
        let mut call = world.call();
        let attempts = [
            call.write("fixed", "x"),
            call.read("closed").map(drop),
            call.write("closed", "x"),
            call.unlink("closed"),
            call.unlink("locked/a"),
            call.mkdir("locked/b"),
        ];
        assert_eq!(attempts.map(errno), [Errno::ACCESS; 6]);
        call.unlink("fixed")
            .and_then(|()| call.rename("closed", "moved"))
            .and_then(|()| call.write("locked/a", "new"))
            .unwrap();
        world.commit(call, "r").unwrap();
        assert_eq!(world.roll_back(&run("r"), "undo").restored(), 4);
        assert!(world.metadata("fixed").permissions().readonly());
        world.chmod("locked", 0o755);
    };
    std::thread::spawn(as_plain_user).join().unwrap();
}

#[test]
fn a_set_user_id_program_is_not_edited() {
    let world = World::new();
    world.put("program", "old");
    world.chmod("program", 0o4755);
    assert_eq!(errno(world.call().write("program", "new")), Errno::PERM);
    world.act("r", |call| call.write("new", "new").and_then(|()| call.rename("new", "program")));
    assert_eq!(world.tree()["program"].mode & 0o7777, 0o755);
}

#[test]
fn times_that_are_set_show_land_and_roll_back() {
    let world = World::new();
    world.put("a", "alpha");
    let before = world.metadata("a").modified().unwrap();
    let time = UNIX_EPOCH + Duration::new(1_000_000, 5);
    world.act("r", |call| {
        call.write("new", "x")?;
        for path in ["a", "new"] {
            call.stage.set_times_at(call.root, path, true, NewTime::Keep, NewTime::At(time))?;
            assert_eq!(call.stat(path)?.modified, time);
        }
        Ok(())
    });
    assert_eq!(["a", "new"].map(|path| world.metadata(path).modified().unwrap()), [time; 2]);
    assert!(world.roll_back(&run("r"), "undo").is_complete());
    assert_eq!(world.metadata("a").modified().unwrap(), before);
}

#[test]
fn a_listing_gives_each_name_once_while_the_folder_is_rewritten() {
    let world = World::quick();
    (0..1300).for_each(|number| world.put(&number.to_string(), ""));
    fs::write(world.work.join(OsStr::from_bytes(b"caf\xe9")), "").unwrap();
    let mut call = world.call();
    let listing = call.stage.read_dir(call.root).unwrap();
    let (mut seen, mut unreadable) = (Vec::new(), 0);
    while let Some(entry) = call.stage.next_entry(listing).transpose() {
        match entry {
            Ok(DirEntry { name, .. }) => {
                call.write("temporary", "new")
                    .and_then(|()| call.rename("temporary", &name))
                    .unwrap();
                seen.push(name.parse::<usize>().unwrap());
            }
            error => unreadable += usize::from(errno(error) == Errno::ILSEQ),
        }
    }
    seen.sort_unstable();
    assert_eq!((seen, unreadable), (Vec::from_iter(0..1300), 1));
}

#[test]
fn thousands_of_open_files_need_few_descriptors() {
    if child_task().is_none() {
        return assert!(child("few descriptors").status().unwrap().success());
    }
    let few = rustix::process::Rlimit { current: Some(40), maximum: Some(40) };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, few).unwrap();
    let world = World::quick();
    (0..2000)
        .for_each(|number| world.put(&format!("{}/{number}", number % 100), number.to_string()));
    let mut call = world.call();
    let files: Vec<_> = (0..2000)
        .map(|number| call.open(&format!("{}/{number}", number % 100), EDIT).unwrap())
        .collect();
    for (number, file) in files.into_iter().enumerate() {
        let folder = call.open(&(number % 100).to_string(), READ).unwrap();
        call.stage.read_dir(folder).unwrap();
        call.stage.close(folder);
        assert_eq!(call.stage.read(file, 0, 10).unwrap(), number.to_string().as_bytes());
        call.stage.append(file, b"!").unwrap();
    }
    world.commit(call, "r").unwrap();
    assert_eq!(world.roll_back(&run("r"), "undo").restored(), 2000);
}

#[cfg(target_os = "linux")]
#[test]
fn staging_a_large_file_takes_little_memory() {
    if child_task().is_none() {
        return assert!(child("peak memory").status().unwrap().success());
    }
    let world = World::quick();
    let mut call = world.call();
    let file = call.open("large", OpenOptions { read: true, ..REPLACE }).unwrap();
    let chunk = pattern(50_000, 0);
    (0..2000).for_each(|_| call.stage.append(file, &chunk).unwrap());
    assert!(call.stage.read(file, 1999 * 50_000, 50_000).unwrap() == chunk);
    world.commit(call, "r").unwrap();
    assert_eq!(world.metadata("large").len(), 100_000_000);
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
    assert!(peak.parse::<u64>().unwrap() < 30_000, "{peak} KiB");
}

#[test]
fn what_is_shared_between_calls_is_send_and_sync() {
    fn shared<T: Send + Sync + 'static>(value: T) -> T {
        value
    }
    let world = World::new();
    let call = world.call();
    let changes = std::thread::spawn(move || call.stage.finish().unwrap()).join().unwrap();
    assert!(shared((changes, world.lock(), world.journal, world.mounts)).0.is_empty());
}

#[test]
fn changing_a_new_file_leaves_its_access_time() {
    let world = World::new();
    let mut call = world.call();
    let first = call.write("a", "a").and_then(|()| call.stat("a")).unwrap();
    let second = call.append("a", "b").and_then(|()| call.stat("a")).unwrap();
    assert_eq!(first.accessed, second.accessed);
}
