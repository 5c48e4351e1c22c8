//! Work on a reviewed mount stays out of sight until it is merged.

use std::fs;

use belay_files::*;
use proptest::collection::vec;

use crate::{
    differential::{OFFSETS, check, on_stage, operation, populate},
    support::*,
};

fn obstacles(world: &World, run: &str) -> Vec<(String, bool)> {
    let (before, merge) = (world.tree(), world.plan_merge(run));
    assert!(merge.digest.is_none() && !merge.diff.is_empty());
    assert!(matches!(world.merge(run), Err(CommitError::Conflict { .. })));
    assert_eq!(world.tree(), before);
    let inside = |path: &str| path[world.work.as_os_str().len() + 1..].to_owned();
    merge.obstacles.iter().map(|obstacle| (inside(&obstacle.path), obstacle.denied)).collect()
}

#[test]
fn a_merged_run_gives_the_same_answers_and_tree_as_the_same_calls_committed_directly() {
    check(300, vec(vec(operation(OFFSETS), 0..20), 1..8), |calls| {
        let (reviewed, direct) = (World::quick().reviewed(), World::quick());
        [&reviewed, &direct].into_iter().for_each(populate);
        let start = reviewed.tree();
        for operations in calls {
            let [got, expected] = [&reviewed, &direct].map(|world| {
                let (mut call, mut files) = (world.call_in("r"), Vec::new());
                let answer = |it| format!("{it:?}: {:?}", on_stage(&mut call, &mut files, it));
                let answers: Vec<_> = operations.iter().map(answer).collect();
                let changes = call.stage.finish().unwrap();
                let mut diff = changes.diff().unwrap();
                diff.files.iter_mut().for_each(|file| file.mount.clear());
                world.land(&changes, &origin("r")).unwrap();
                (answers, diff)
            });
            assert_eq!(got, expected);
        }
        assert_eq!(reviewed.tree(), start, "the host changed before the merge");
        if reviewed.journal.unmerged().unwrap().is_empty() {
            return assert_eq!(direct.tree(), start);
        }
        let merge = reviewed.plan_merge("r");
        assert_eq!(
            (&merge.obstacles[..], merge.digest),
            (&[][..], reviewed.plan_merge("r").digest)
        );
        reviewed.lock().merge(&merge, &origin("r"), &mut |_, _| {}).unwrap();
        assert_eq!(reviewed.tree(), direct.tree());
        assert_eq!(reviewed.journal.unmerged().unwrap(), []);

        assert!(reviewed.journal.commits(&run("r")).unwrap().len() <= 1);
        assert!(reviewed.roll_back(&run("r"), "undo").is_complete());
        assert_eq!(reviewed.tree(), start);
    });
}

#[test]
fn only_its_own_run_sees_unmerged_work_and_still_sees_a_person_s() {
    let mut world = World::new().reviewed();
    world.put("a", "original");
    world.act("r", |call| call.write("a", "mine").and_then(|()| call.write("new", "mine")));
    world.put("person", "later");
    // Whatever its mounts now say.
    world.mount(&[spec(&world.work, "/work")], &[]);
    let (mut own, mut other) = (world.call_in("r"), world.call_in("other"));
    assert_eq!([own.read("a").unwrap(), other.read("a").unwrap()], ["mine", "original"]);
    assert_eq!(own.list(".").unwrap(), ["a", "new", "person"]);
    assert_eq!(other.list(".").unwrap(), ["a", "person"]);
    world.act("r", |call| call.append("a", " still"));
    assert_eq!(world.get("a"), "original");

    world.lock().gc("acme", i64::MAX, &[]).unwrap();
    assert_eq!(world.call_in("r").read("a").unwrap(), "mine still");
    world.lock().discard(&run_name("r")).unwrap();
    assert_eq!(world.call_in("r").read("a").unwrap(), "original");
    assert_eq!(world.journal.size().unwrap(), 0);
}

#[test]
fn calls_of_one_run_that_race_lose_no_update_even_to_a_merge_or_a_discard() {
    let rivals: [fn(&World); 3] = [
        |world| _ = world.act("r", |call| call.write("a", "rival")),
        |world| world.lock().discard(&run_name("r")).unwrap(),
        |world| _ = world.merge("r").unwrap(),
    ];
    for (has_work, rival) in [(false, 0), (true, 0), (true, 1), (true, 2)] {
        let world = World::new().reviewed();
        world.put("a", "first");
        if has_work {
            world.act("r", |call| call.write("a", "later"));
        }
        let mut loser = world.call_in("r");
        loser.read("a").and_then(|text| loser.write("b", text)).unwrap();
        rivals[rival](&world);
        assert!(matches!(world.commit(loser, "r"), Err(CommitError::Conflict { .. })), "{rival}");
    }
}

#[test]
fn a_person_s_change_to_any_changed_path_refuses_the_whole_merge() {
    let world = World::new().reviewed();
    for name in ["edited", "deleted", "moved", "chmod", "d/x", "empty/x", "gone", "fine"] {
        world.put(name, "original");
    }
    world.put("large", pattern(200_000, 0));
    world.act("r", |call| {
        let written = ["edited", "created", "d/new", "gone", "fine"];
        written.iter().try_for_each(|name| call.write(name, "agent"))?;
        ["deleted", "chmod", "empty/x"].iter().try_for_each(|name| call.unlink(name))?;
        call.append("large", "line").and_then(|()| call.rmdir("empty"))?;
        call.rename("moved", "target")
    });
    world.act("r", |call| call.append("edited", " again"));
    std::thread::sleep(std::time::Duration::from_millis(15));
    ["edited", "created", "deleted", "moved", "empty/y"]
        .iter()
        .for_each(|it| world.put(it, "person"));
    world.put("large", pattern(200_000, 1));
    world.chmod("chmod", 0o600);
    fs::remove_file(world.work.join("gone")).unwrap();
    fs::rename(world.work.join("d"), world.work.join("e")).unwrap();
    world.symlink("e", "d");

    let mut found = obstacles(&world, "r");
    found.sort();
    let expected =
        ["chmod", "created", "d/new", "deleted", "edited", "empty", "gone", "large", "moved"];
    assert_eq!(found, expected.map(|path| (path.to_owned(), false)));
    assert_eq!(errno(world.call_in("r").read("large")), Errno::STALE);
}

#[test]
fn denials_hold_at_the_merge_as_they_stand_then() {
    let mut world = World::new().reviewed();
    ["a", "linked", "old", "d/x"].iter().for_each(|name| world.put(name, "original"));
    world.act("r", |call| {
        call.write("a", "agent").and_then(|()| call.write("linked", "agent"))?;
        call.rename("old", "new").and_then(|()| call.rename("d", "e"))
    });
    world.hard_link("linked", ".bashrc");
    world.put("d/secret", "added since");
    let deny = ["a", "old", "d/secret"].map(String::from).into();
    world.mount(&[MountSpec { deny, ..spec(&world.work, "/work") }], &[]);
    assert_eq!(
        obstacles(&world, "r"),
        ["a", "linked", "new", "e"].map(|path| (path.to_owned(), true))
    );
    for moved in ["new", "e/secret"] {
        assert_eq!(errno(world.call_in("r").read(moved)), Errno::PERM);
    }
    world.mount(&[MountSpec { writable: false, ..spec(&world.work, "/work") }], &[]);
    assert_eq!(obstacles(&world, "r").len(), 4);
}

#[test]
fn a_merge_is_refused_once_the_work_or_the_files_differ_from_its_plan() {
    let changes: [fn(&World); 2] = [
        |world| _ = world.act("r", |call| call.write("unseen", "more")),
        |world| world.put("d/a", "person"),
    ];
    for change in changes {
        let world = World::new().reviewed();
        world.put("d/a", "original");
        world.act("r", |call| call.write("d/a", "agent").and_then(|()| call.rename("d", "e")));
        let first = world.plan_merge("r").digest;
        world.put("d/carried", "person");
        let merge = world.plan_merge("r");
        assert_ne!(merge.digest, first);
        change(&world);
        let before = world.tree();
        let merged = world.lock().merge(&merge, &origin("r"), &mut |_, _| {});
        assert!(matches!(merged, Err(CommitError::Conflict { .. })));
        assert_ne!(world.plan_merge("r").digest, merge.digest);
        assert_eq!(world.tree(), before);
    }
}

#[test]
fn a_call_cannot_change_a_reviewed_and_a_plain_folder_together() {
    let mut world = World::new();
    world.put("inner/a", "original");
    let inner = MountSpec { reviewed: true, ..spec(&world.work.join("inner"), "/inner") };
    world.mount(&[spec(&world.work, "/work"), inner], &[]);
    let both: [crate::support::Edit; 2] = [
        |call| call.write("inner/a", "agent").and_then(|()| call.write("plain", "agent")),
        |call| call.unlink("inner/a").and_then(|()| call.write("plain", "original")),
    ];
    for work in both {
        let mut call = world.call_in("r");
        work(&mut call).unwrap();
        assert!(matches!(world.commit(call, "r"), Err(CommitError::Mixed { .. })));
    }
    world.act("r", |call| call.write("inner/a", "agent"));
    world.act("r", |call| call.read("inner/a").and_then(|text| call.write("plain", text)));
    assert_eq!([world.get("inner/a"), world.get("plain")], ["original", "agent"]);
}

#[test]
fn unmerged_work_counts_against_the_quota_which_never_refuses_its_merge() {
    let mut world = World::new().reviewed();
    let journal = Journal::open(&world.base.join("journal"), JournalOptions { quota: 300_000 });
    world.journal = journal.unwrap().into();
    world.act("r", |call| call.write("a", pattern(200_000, 0)));
    let mut call = world.call_in("r");
    call.write("b", pattern(200_000, 0)).unwrap();
    assert!(matches!(world.commit(call, "r"), Err(CommitError::Quota { .. })));
    world.merge("r").unwrap();
    assert_eq!(Vec::from_iter(world.tree().into_keys()), ["a"]);
    assert!((200_000..201_000).contains(&world.journal.size().unwrap()));
}

#[test]
fn damaged_work_is_never_merged() {
    let world = World::new().reviewed();
    world.act("r", |call| call.write("a", "agent"));
    let data = fs::read_dir(world.base.join("journal/unmerged")).unwrap().next().unwrap();
    fs::write(data.unwrap().path(), "other").unwrap();
    let planned = world.journal.plan_merge(&run_name("r"), &|_| Some(world.mounts.clone()));
    assert!(planned.err().unwrap().to_string().contains("damaged"));
}
