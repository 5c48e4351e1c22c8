//! Random operations on a stage and on a real folder, which cap-std confines as wasmtime would.

use std::{
    fs::File,
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
};

use belay_files::*;
use cap_fs_ext::{FollowSymlinks, OpenOptionsFollowExt, OpenOptionsMaybeDirExt};
use cap_std::fs::Dir;
use proptest::{
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed, TestRunner},
};

use crate::support::*;

#[derive(Clone, Debug)]
pub enum Operation {
    Open(String, OpenOptions),
    Write(usize, u64, usize),
    Append(usize, usize),
    Read(usize, u64, u64),
    Resize(usize, u64),
    StatOpen(usize),
    Stat(String, bool),
    List(String),
    MakeFolder(String),
    RemoveFolder(String),
    Unlink(String),
    Rename(String, String),
    Link(String, String),
    Symlink(String, String),
    ReadLink(String),
}

fn path() -> impl Strategy<Value = String> {
    let name = || select(vec!["a", "b", "c", "d", "e", "l"]);
    let folder = || select(vec!["d", "d", "e", "e", "a", "l", "d/e"]);
    prop_oneof![
        12 => name().prop_map(str::to_owned),
        8 => (folder(), name()).prop_map(|(folder, name)| format!("{folder}/{name}")),
        1 => (folder(), name()).prop_map(|(folder, name)| format!("./{folder}/../{name}")),
        1 => name().prop_map(|name| format!("{name}/")),
    ]
}

/// For the operations in which cap-std departs from POSIX on a final slash.
fn unslashed() -> impl Strategy<Value = String> {
    path().prop_map(|path| path.trim_end_matches('/').to_owned())
}

pub fn operation(offsets: &[u64]) -> impl Strategy<Value = Operation> + use<> {
    use Operation::*;
    let offset = || select(offsets.to_vec());
    let options =
        any::<[bool; 6]>().prop_map(|[follow, create, exclusive, truncate, read, write]| {
            OpenOptions {
                follow,
                create,
                exclusive: create && exclusive && truncate,
                truncate: truncate && write,
                read,
                write: write || create,
                directory: false,
            }
        });
    let target = prop_oneof![4 => path(), 1 => select(vec!["..", "../a", ".", "../../x"]).prop_map(str::to_owned)];
    prop_oneof![
        8 => (path(), options).prop_map(|(path, options)| Open(path, options)),
        5 => (0..8usize, offset(), 0..40usize).prop_map(|(file, offset, len)| Write(file, offset, len)),
        2 => (0..8usize, 1..40usize).prop_map(|(file, len)| Append(file, len)),
        3 => (0..8usize, offset(), 0..200u64).prop_map(|(file, offset, len)| Read(file, offset, len)),
        2 => (0..8usize, offset()).prop_map(|(file, size)| Resize(file, size)),
        1 => (0..8usize).prop_map(StatOpen),
        2 => (path(), any::<bool>()).prop_map(|(path, follow)| Stat(path, follow)),
        2 => prop_oneof![path(), Just(".".to_owned())].prop_map(List),
        3 => path().prop_map(MakeFolder),
        3 => unslashed().prop_map(RemoveFolder),
        4 => path().prop_map(Unlink),
        9 => (unslashed(), unslashed()).prop_map(|(from, to)| Rename(from, to)),
        3 => (unslashed(), unslashed()).prop_map(|(from, to)| Link(from, to)),
        2 => (target, path()).prop_map(|(target, path)| Symlink(target, path)),
        1 => path().prop_map(ReadLink),
    ]
}

fn text(len: usize) -> Vec<u8> {
    format!("line {len}\r\nand {len}\n").bytes().cycle().take(len).collect()
}

fn describe(is_folder: bool, is_link: bool, size: u64, links: u64) -> String {
    if is_folder { "folder".into() } else { format!("{is_link} {size} {links}") }
}

fn pick<T>(files: &[T], index: usize) -> Result<&T, Errno> {
    files.iter().rev().nth(index % files.len().clamp(1, 3)).ok_or(Errno::SRCH)
}

pub fn on_stage(
    call: &mut Call,
    files: &mut Vec<Handle>,
    operation: &Operation,
) -> Result<String, FsError> {
    let done = |()| String::new();
    let shown = |stat: Metadata| {
        describe(
            stat.kind == FileKind::Directory,
            stat.kind == FileKind::Symlink,
            stat.size,
            stat.links,
        )
    };
    match operation {
        Operation::Open(path, options) => {
            let file = call.open(path, *options)?;
            files.extend((call.stage.kind(file)? == FileKind::File).then_some(file));
            call.stage.stat(file).map(shown)
        }
        Operation::Write(file, offset, len) => {
            call.stage.write(*pick(files, *file)?, *offset, &text(*len)).map(done)
        }
        Operation::Append(file, len) => {
            call.stage.append(*pick(files, *file)?, &text(*len)).map(done)
        }
        Operation::Read(file, offset, len) => {
            Ok(format!("{:?}", call.stage.read(*pick(files, *file)?, *offset, *len)?))
        }
        Operation::Resize(file, size) => call.stage.set_size(*pick(files, *file)?, *size).map(done),
        Operation::StatOpen(file) => call.stage.stat(*pick(files, *file)?).map(shown),
        Operation::Stat(path, follow) => call.stage.stat_at(call.root, path, *follow).map(shown),
        Operation::List(path) => Ok(call.list(path)?.join(" ")),
        Operation::MakeFolder(path) => call.mkdir(path).map(done),
        Operation::RemoveFolder(path) => call.rmdir(path).map(done),
        Operation::Unlink(path) => call.unlink(path).map(done),
        Operation::Rename(from, to) => call.rename(from, to).map(done),
        Operation::Link(from, to) => call.link(from, to).map(done),
        Operation::Symlink(target, path) => call.symlink(target, path).map(done),
        Operation::ReadLink(path) => call.stage.read_link_at(call.root, path),
    }
}

fn on_folder(dir: &Dir, files: &mut Vec<File>, operation: &Operation) -> io::Result<String> {
    let done = |()| String::new();
    let shown = |file: &File| {
        file.metadata().map(|stat| describe(stat.is_dir(), false, stat.len(), stat.nlink()))
    };
    match operation {
        Operation::Open(path, options) => {
            let mut real = cap_std::fs::OpenOptions::new();
            real.read(options.read || !options.write)
                .write(options.write)
                .truncate(options.truncate);
            real.create(options.create).create_new(options.exclusive).maybe_dir(true);
            real.follow(if options.follow { FollowSymlinks::Yes } else { FollowSymlinks::No });
            let file = dir.open_with(path, &real)?.into_std();
            let stat = shown(&file);
            files.extend(file.metadata()?.is_file().then_some(file));
            stat
        }
        Operation::Write(file, offset, len) => {
            pick(files, *file)?.write_at(&text(*len), *offset).map(drop).map(done)
        }
        Operation::Append(file, len) => {
            let file = pick(files, *file)?;
            file.write_all_at(&text(*len), file.metadata()?.len()).map(done)
        }
        Operation::Read(file, offset, len) => {
            let mut bytes = vec![0; *len as usize];
            let count = pick(files, *file)?.read_at(&mut bytes, *offset)?;
            Ok(format!("{:?}", &bytes[..count]))
        }
        Operation::Resize(file, size) => pick(files, *file)?.set_len(*size).map(done),
        Operation::StatOpen(file) => shown(pick(files, *file)?),
        // cap-std's own `metadata` overlooks a final slash.
        Operation::Stat(path, _) if path.ends_with('/') => {
            shown(&dir.open_dir(path)?.into_std_file())
        }
        Operation::Stat(path, follow) => {
            let stat = if *follow { dir.metadata(path) } else { dir.symlink_metadata(path) }?;
            Ok(describe(
                stat.is_dir(),
                stat.is_symlink(),
                stat.len(),
                cap_std::fs::MetadataExt::nlink(&stat),
            ))
        }
        Operation::List(path) => {
            let names =
                dir.read_dir(path)?.map(|entry| entry.unwrap().file_name().into_string().unwrap());
            let mut names: Vec<_> = names.collect();
            names.sort();
            Ok(names.join(" "))
        }
        Operation::MakeFolder(path) => dir.create_dir(path).map(done),
        Operation::RemoveFolder(path) => dir.remove_dir(path).map(done),
        Operation::Unlink(path) => dir.remove_file(path).map(done),
        Operation::Rename(from, to) => dir.rename(from, dir, to).map(done),
        Operation::Link(from, to) => dir.hard_link(from, dir, to).map(done),
        Operation::Symlink(target, path) => dir.symlink(target, path).map(done),
        Operation::ReadLink(path) => Ok(dir.read_link(path)?.to_str().unwrap().to_owned()),
    }
}

pub fn populate(world: &World) {
    world.put("a", "alpha\n");
    world.put("b", pattern(70_000, 0));
    world.put("d/a", "inner\nlines\n");
    world.put("d/e/c", "deep\n");
    world.hard_link("d/a", "c");
    world.symlink("d/e", "l");
    world.chmod("a", 0o755);
    world.chmod("d/e/c", 0o600);
    world.chmod("d/e", 0o750);
}

pub fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    let config = Config {
        cases,
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(3),
        max_shrink_iters: 3000,
        ..Config::default()
    };
    let tested = TestRunner::new(config).run(&strategy, |value| {
        test(value);
        Ok(())
    });
    tested.unwrap_or_else(|failure| panic!("{failure}"));
}

/// Offsets on both sides of the size up to which files are journaled whole.
pub const OFFSETS: &[u64] = &[0, 0, 3, 10, 30, 65_530, 69_990, 80_000];

pub fn calls(offsets: &[u64]) -> impl Strategy<Value = Vec<Vec<Operation>>> + use<> {
    prop::collection::vec(prop::collection::vec(operation(offsets), 0..40), 1..4)
}

/// A new file that replaces an old one takes its mode, which is the one difference from a real folder.
fn without_permissions(mut tree: Snapshot) -> Snapshot {
    tree.values_mut().for_each(|entry| entry.mode &= 0o170_000);
    tree
}

#[test]
fn a_stage_behaves_as_a_real_folder_and_rollback_gives_the_starting_tree() {
    check(400, calls(OFFSETS), |calls| {
        let (world, real) = (World::quick(), World::quick());
        populate(&world);
        populate(&real);
        let start = world.tree();
        let dir = Dir::open_ambient_dir(&real.work, cap_std::ambient_authority()).unwrap();
        for operations in calls {
            let before = world.tree();
            let (mut call, mut staged, mut opened) = (world.call(), Vec::new(), Vec::new());
            for operation in &operations {
                let got = on_stage(&mut call, &mut staged, operation)
                    .map_err(|error| errno::<()>(Err(error)));
                // cap-std's own refusal to leave the folder has no number.
                let expected = on_folder(&dir, &mut opened, operation)
                    .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::PERM));
                assert_eq!(got, expected, "{operation:?}");
            }
            assert_eq!(world.tree(), before, "the host changed before the commit");
            world.commit(call, "r").unwrap();
            assert_eq!(without_permissions(world.tree()), without_permissions(real.tree()));
        }
        let end = world.tree();
        let report = world.roll_back(&run("r"), "undo");
        assert!(report.is_complete(), "{report:?}");
        assert_eq!(world.tree(), start);

        let again = world.roll_back(&run("r"), "again");
        assert!(again.is_complete(), "{again:?}");
        assert_eq!(world.tree(), start, "a repeated rollback changed something");

        let taken_back = world.roll_back(&run("undo"), "redo");
        assert!(taken_back.is_complete(), "{taken_back:?}");
        assert_eq!(world.tree(), end, "taking the rollback back");

        let last = world.roll_back(&run("r"), "undo-again");
        assert!(last.is_complete(), "{last:?}");
        assert_eq!(world.tree(), start, "rolling back after taking back");
    });
}

fn short_calls() -> impl Strategy<Value = Vec<Vec<Operation>>> {
    prop::collection::vec(prop::collection::vec(operation(&[0, 3]), 0..12), 1..8)
}

fn work(world: &World, calls: &[Vec<Operation>]) {
    for operations in calls {
        let (mut call, mut files) = (world.call(), Vec::new());
        operations.iter().for_each(|it| drop(on_stage(&mut call, &mut files, it)));
        world.commit(call, "r").unwrap();
    }
}

/// A hard link can come back as a copy, so only bytes and modes are compared.
fn under(path: &str, tree: &Snapshot) -> Vec<(String, u32, Vec<u8>)> {
    let entries = tree.iter().filter(|(name, _)| Path::new(name).starts_with(path));
    entries.map(|(name, entry)| (name.clone(), entry.mode, entry.bytes.clone())).collect()
}

#[test]
fn a_rollback_of_one_path_that_says_it_is_complete_has_restored_that_path() {
    check(400, (short_calls(), select(vec!["a", "b", "e", "d/e", "d/e/c"])), |(calls, path)| {
        let world = World::quick();
        populate(&world);
        let start = world.tree();
        work(&world, &calls);
        let report = world.roll_back(&Selection { paths: vec![path.into()], ..run("r") }, "undo");
        let is_restored = |path| under(path, &world.tree()) == under(path, &start);
        assert!(is_restored(path) || !report.is_complete(), "{report:?}");
        let rest = world.roll_back(&run("r"), "rest");
        assert!(is_restored("") || !rest.is_complete(), "{report:?} {rest:?}");
    });
}

#[test]
fn a_run_that_works_on_after_a_rollback_can_be_rolled_back_again() {
    check(200, [short_calls(), short_calls()], |stretches| {
        let world = World::quick();
        populate(&world);
        let start = world.tree();
        for calls in stretches {
            work(&world, &calls);
            let report = world.roll_back(&run("r"), "undo");
            assert!(report.is_complete(), "{report:?}");
            assert_eq!(world.tree(), start, "{report:?}");
        }
    });
}
