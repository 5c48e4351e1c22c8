//! Rollback restores what it can, spares later work, and says which is which.

use std::fs;

use belay_files::*;

use crate::support::*;

fn statuses(world: &World, report: &Report) -> Vec<String> {
    let describe = |path: &PathOutcome| {
        let status = serde_json::to_value(path).unwrap()["status"].as_str().unwrap().to_owned();
        format!("{} {status}", path.path.strip_prefix(&world.work).unwrap().display())
    };
    report.paths.iter().map(describe).collect()
}

fn saved_copy(world: &World, path: &PathOutcome) -> Vec<u8> {
    let Outcome::Conflict { saved: Some(saved), .. } = path.outcome else { panic!("{path:?}") };
    let mut bytes = Vec::new();
    world.journal.export(saved, &mut bytes).unwrap();
    bytes
}

#[test]
fn a_person_s_later_work_is_kept_and_the_saved_copy_offered() {
    let world = World::new();
    ["a", "c", "deleted", "moved"].iter().for_each(|name| world.put(name, "original"));
    world.act("r", |call| {
        ["a", "c", "created"].iter().try_for_each(|name| call.write(name, "first"))?;
        call.unlink("deleted")?;
        call.rename("moved", "target")?;
        call.mkdir("folder")
    });
    world.act("r", |call| call.write("a", "second"));
    let touched = ["a", "b", "created", "deleted", "folder/mine", "target"];
    touched.iter().for_each(|name| world.put(name, "person"));
    for as_run in ["undo", "again"] {
        let report = world.roll_back(&run("r"), as_run);
        let c = if as_run == "undo" { "c restored" } else { "c already-restored" };
        assert_eq!(
            statuses(&world, &report),
            [
                "a conflict",
                c,
                "created conflict",
                "deleted conflict",
                "folder conflict",
                "moved conflict",
                "target conflict"
            ]
        );
        assert!(!report.is_complete());
        assert_eq!([0, 3].map(|index| saved_copy(&world, &report.paths[index])), [b"original"; 2]);
        assert_eq!(touched.map(|name| world.get(name)), ["person"; 6]);
        assert_eq!(world.get("c"), "original");
    }
}

#[test]
fn another_run_s_later_work_is_kept_until_it_too_is_rolled_back() {
    let world = World::new();
    world.put("a", "0");
    for (run, text) in [("r", "1"), ("other", "2"), ("r", "3")] {
        world.act(run, |call| call.write("a", text));
    }
    assert_eq!(statuses(&world, &world.roll_back(&run("r"), "undo")), ["a conflict"]);
    assert_eq!(world.get("a"), "2");
    assert!(world.roll_back(&run("other"), "undo").is_complete());
    assert!(world.roll_back(&run("r"), "undo").is_complete());
    assert_eq!(world.get("a"), "0");
}

fn roll_back_path(world: &World, path: &str) -> Vec<String> {
    statuses(world, &world.roll_back(&Selection { paths: vec![path.into()], ..run("r") }, "undo"))
}

#[test]
fn an_edit_under_a_folder_s_passing_name_is_reported_and_chosen_by_its_own() {
    for path in ["/", "db", "db/sql", "/work/db/sql/7", "db/m/7"] {
        let world = World::quick();
        world.put("db/sql/7", "old");
        world.act("r", |call| call.rename("db/sql", "db/m"));
        world.act("r", |call| call.write("db/m/7", "new"));
        world.act("r", |call| call.rename("db/m", "db/sql"));
        assert_eq!(
            roll_back_path(&world, path),
            ["db/m already-restored", "db/sql already-restored", "db/sql/7 restored"],
            "{path}"
        );
        assert_eq!(world.get("db/sql/7"), "old");
    }
}

#[test]
fn a_path_is_followed_through_moves_and_links_and_the_rest_can_still_be_rolled_back() {
    for path in ["lib/a", "src/a"] {
        let world = World::quick();
        ["src/a", "src/b", "c"].iter().for_each(|name| world.put(name, "0"));
        let before = world.tree();
        world
            .act("r", |call| ["src/a", "src/b", "c"].iter().try_for_each(|it| call.write(it, "1")));
        world.act("r", |call| call.rename("src", "lib"));
        world.act("r", |call| call.link("lib/a", "twin"));
        world.act("r", |call| call.write("twin", "2").and_then(|()| call.write("lib/new", "2")));
        roll_back_path(&world, path);
        assert_eq!(["src/a", "src/b", "c"].map(|name| world.get(name)), ["0", "1", "1"], "{path}");
        assert!(world.roll_back(&run("r"), "rest").is_complete());
        assert_eq!(world.tree(), before);
    }
}

#[test]
fn a_conflict_in_a_folder_that_was_moved_back_is_found_again_under_its_old_path() {
    let world = World::quick();
    world.put("src/a", "0");
    world.act("r", |call| call.rename("src", "lib"));
    world.act("r", |call| call.write("lib/new", "agent"));
    world.put("lib/new", "person");
    for as_run in ["undo", "again"] {
        let report = world.roll_back(&run("r"), as_run);
        assert!(statuses(&world, &report).contains(&"src/new conflict".to_owned()), "{report:?}");
    }
    assert_eq!(world.get("src/new"), "person");
}

#[test]
fn what_the_work_made_is_a_conflict_where_a_later_move_has_taken_it() {
    let world = World::quick();
    world.put("d/old", "0");
    world.act("r", |call| ["d/new", "f", "gone"].iter().try_for_each(|it| call.write(it, "1")));
    for (from, to) in [("d", "e"), ("f", "g"), ("gone", "deleted")] {
        world.act("other", |call| call.rename(from, to));
    }
    fs::remove_file(world.work.join("deleted")).unwrap();
    let mut conflicts = statuses(&world, &world.roll_back(&run("r"), "undo"));
    conflicts.retain(|status| status.ends_with("conflict"));
    assert_eq!(conflicts, ["e/new conflict", "g conflict"]);
    world.roll_back(&run("other"), "theirs");
    assert!(world.roll_back(&run("r"), "again").is_complete());
    assert_eq!(Vec::from_iter(world.tree().into_keys()), ["d", "d/old"]);
}

#[test]
fn a_removed_link_does_not_come_back_with_an_edit_made_through_another_name() {
    let world = World::quick();
    world.put("one", "old");
    world.hard_link("one", "two");
    world.act("r", |call| call.write("one", "agent"));
    world.act("r", |call| call.unlink("two"));
    world.act("other", |call| call.append("one", " and more"));
    let report = world.roll_back(&run("r"), "undo");
    assert_eq!(statuses(&world, &report), ["one conflict", "two conflict"]);
}

#[test]
fn what_needed_nothing_is_rolled_back_once_another_run_s_rollback_has_brought_it_back() {
    let world = World::quick();
    world.act("r", |call| call.write("a", "1").and_then(|()| call.write("b", "1")));
    world.act("other", |call| call.unlink("a"));
    for name in ["r", "other", "r"] {
        assert!(world.roll_back(&run(name), "undo").is_complete());
    }
    assert!(world.tree().is_empty());
}

#[test]
fn a_repeated_rollback_spares_an_original_that_has_the_bytes_of_a_deleted_copy() {
    for by_person in [true, false] {
        let world = World::quick();
        world.put("d/x", "same");
        let before = world.tree();
        world.act("r", |call| call.rename("d", "backup"));
        world.act("r", |call| call.mkdir("d").and_then(|()| call.write("d/x", "same")));
        if by_person {
            fs::remove_dir_all(world.work.join("d")).unwrap();
        } else {
            world.act("other", |call| call.unlink("d/x").and_then(|()| call.rmdir("d")));
        }
        for as_run in ["undo", "again"] {
            assert!(world.roll_back(&run("r"), as_run).is_complete());
            assert_eq!(world.tree(), before);
        }
    }
}

#[test]
fn what_a_person_had_already_put_back_is_not_undone_again_later() {
    let world = World::quick();
    world.put("f", "old");
    world.act("r", |call| call.unlink("f").and_then(|()| call.write("other", "new")));
    world.put("f", "old");
    world.roll_back(&run("r"), "undo");
    fs::remove_file(world.work.join("f")).unwrap();
    world.roll_back(&run("r"), "again");
    assert!(world.tree().is_empty());
}

#[test]
fn a_path_leaves_work_beside_it_in_a_remade_folder_or_under_a_name_that_it_once_had() {
    let world = World::quick();
    world.put("d/x", "old");
    world.act("r", |call| call.rename("d/x", "b"));
    world.roll_back(&run("r"), "first");
    world.act("r", |call| call.unlink("d/x").and_then(|()| call.rmdir("d")));
    world.act("r", |call| call.mkdir("d").and_then(|()| call.write("d/z", "kept")));
    world.act("r", |call| call.write("b", "kept"));
    roll_back_path(&world, "d/x");
    assert_eq!(["d/x", "d/z", "b"].map(|name| world.get(name)), ["old", "kept", "kept"]);
}

#[test]
fn work_under_a_name_that_a_rollback_has_freed_is_rolled_back_under_that_name() {
    let world = World::quick();
    world.put("a/x", "same");
    let before = world.tree();
    world.act("r", |call| call.rename("a", "b"));
    world.roll_back(&run("r"), "undo");
    world.act("r", |call| call.mkdir("b").and_then(|()| call.write("b/x", "same")));
    let report = world.roll_back(&run("r"), "again");
    assert_eq!(statuses(&world, &report), ["a already-restored", "b removed", "b/x removed"]);
    assert_eq!(world.tree(), before);
}

#[test]
fn a_path_takes_back_what_its_move_replaced_and_what_stands_in_its_way() {
    let cases: [(&str, [Edit; 2]); 4] = [
        ("d/../d/x", [|call| call.rename("d/x", "b"), |_| Ok(())]),
        ("b.1", [|call| call.rename("b", "b.1"), |call| call.write("b", "new")]),
        ("x", [|call| call.rename("d/x", "x"), |call| call.rmdir("d")]),
        (
            "d/x",
            [
                |call| call.rename("d", "old"),
                |call| {
                    call.mkdir("d")
                        .and_then(|()| call.write("d/x", "new"))
                        .and_then(|()| call.write("d/n", "new"))
                },
            ],
        ),
    ];
    for (path, calls) in cases {
        let world = World::quick();
        world.put("d/x", "x");
        world.put("b", "b");
        let before = world.tree();
        for work in calls {
            world.act("r", work);
        }
        roll_back_path(&world, path);
        assert_eq!(world.tree(), before, "{path}");
    }
}

#[test]
fn files_that_were_saved_through_one_temporary_name_go_back_apart() {
    let world = World::quick();
    for name in ["a", "b", "c"] {
        world.put(name, "old");
        world.act("r", |call| call.write("draft", "new"));
        world.act("r", |call| call.rename("draft", name));
    }
    roll_back_path(&world, "b");
    assert_eq!(["a", "b", "c"].map(|name| world.get(name)), ["new", "old", "new"]);
}

#[test]
fn a_large_file_changed_in_part_conflicts_and_offers_its_earlier_bytes() {
    let world = World::new();
    let original = pattern(200_000, 0);
    world.put("large", &original);
    world.act("r", |call| call.write_at("large", 70_000, "edit"));
    world.act("r", |call| call.resize("large", 150_000));
    let mut changed = fs::read(world.work.join("large")).unwrap();
    changed.extend(b"a person's line");
    world.put("large", &changed);
    let report = world.roll_back(&run("r"), "undo");
    assert!(saved_copy(&world, &report.paths[0]) == original);
    assert!(world.tree()["large"].bytes == changed);
}

/// Writes in place, late enough for the file's time to differ.
fn scribble(world: &World, path: &str, offset: u64) {
    std::thread::sleep(std::time::Duration::from_millis(15));
    let file = fs::File::options().write(true).open(world.work.join(path)).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, b"person", offset).unwrap();
}

#[test]
fn saved_ranges_are_never_written_over_a_large_file_that_has_changed_elsewhere() {
    let edits: [crate::support::Edit; 4] = [
        |call| call.write_at("large", 70_000, "edit"),
        |call| call.append("large", "line"),
        |call| call.resize("large", 100_000),
        |call| call.resize("large", 100),
    ];
    let later: [fn(&World); 2] = [
        |world| scribble(world, "large", 10),
        |world| _ = world.act("other", |call| call.write_at("large", 10, "other")),
    ];
    for (edit, later) in edits.into_iter().flat_map(|edit| later.map(|later| (edit, later))) {
        let world = World::new();
        world.put("large", pattern(200_000, 0));
        world.act("r", edit);
        later(&world);
        let before = world.tree();
        assert_eq!(statuses(&world, &world.roll_back(&run("r"), "undo")), ["large conflict"]);
        assert_eq!(world.tree(), before);
    }
}

#[test]
fn a_rollback_of_a_large_file_stops_at_a_person_s_edit_between_two_calls() {
    let world = World::new();
    world.put("large", pattern(200_000, 0));
    world.act("r", |call| call.write_at("large", 70_000, "first"));
    scribble(&world, "large", 10);
    let edited = world.tree();
    world.act("r", |call| call.append("large", "second"));
    world.act("r", |call| call.unlink("large"));
    assert_eq!(statuses(&world, &world.roll_back(&run("r"), "undo")), ["large conflict"]);
    assert_eq!(world.tree(), edited);
}

#[test]
fn a_large_file_is_rolled_back_a_run_at_a_time_through_moves_times_and_removal() {
    let world = World::new();
    world.put("large", pattern(200_000, 0));
    let start = world.tree();
    world.act("1", |call| call.write_at("large", 70_000, "first"));
    world.act("2", |call| call.append("large", "second").and_then(|()| call.rename("large", "b")));
    world.act("3", |call| call.touch("b"));
    world.act("4", |call| call.unlink("b"));
    for name in ["4", "3", "2", "1"] {
        assert!(world.roll_back(&run(name), "undo").is_complete(), "{name}");
    }
    assert_eq!(world.tree(), start);
}

#[test]
fn a_repeated_rollback_does_not_undo_the_same_work_done_again_by_a_person() {
    let world = World::new();
    world.act("r", |call| call.write("a", "wanted after all"));
    // Whatever origin the rollback has, the same selection does not take it back.
    assert_eq!(world.roll_back(&run("r"), "r").restored(), 1);
    assert_eq!(world.roll_back(&Selection::default(), "undo").commit, None);
    world.put("a", "wanted after all");
    assert_eq!(world.roll_back(&run("r"), "undo").commit, None);
    assert_eq!(world.get("a"), "wanted after all");
}

#[test]
fn a_file_that_a_person_has_already_put_back_is_no_conflict() {
    let world = World::new();
    world.put("a", "0");
    world.act("r", |call| call.write("a", "1"));
    world.act("r", |call| call.write("a", "2"));
    world.put("a", "0");
    assert_eq!(statuses(&world, &world.roll_back(&run("r"), "undo")), ["a already-restored"]);
}

#[test]
fn a_plan_changes_nothing_and_is_made_again_if_files_change_before_it_is_applied() {
    let world = World::new();
    world.act("r", |call| call.write("a", "agent").and_then(|()| call.write("b", "agent")));
    let before = world.tree();
    let plan = world.journal.plan_rollback(&run("r")).unwrap();
    assert_eq!((plan.report().restored(), world.tree()), (2, before));
    world.put("a", "person");
    let mut progress = Vec::new();
    let report = world
        .lock()
        .rollback(plan, &origin("undo"), &mut |done, total| progress.push((done, total)))
        .unwrap();
    assert_eq!(statuses(&world, &report), ["a conflict", "b removed"]);
    assert_eq!((world.get("a"), progress), ("person".into(), vec![(1, 1)]));
}

#[test]
fn a_missing_or_damaged_saved_copy_is_an_error_and_the_file_is_untouched() {
    let damages: [fn(&std::path::Path); 2] = [
        |saved| fs::remove_file(saved).unwrap(),
        |saved| fs::write(saved, pattern(400_000, 2)).unwrap(),
    ];
    for damage in damages {
        let world = World::new();
        world.put("large", pattern(200_000, 1));
        let id = world.act("r", |call| call.write("large", pattern(200_000, 2)));
        damage(&world.base.join(format!("journal/saved/{id}")));
        let before = world.tree();
        let report = world.roll_back(&run("r"), "undo");
        assert!(
            matches!(&report.paths[0].outcome, Outcome::Impossible { reason } if reason.contains("saved copy"))
        );
        assert_eq!(world.tree(), before);
    }
}

#[test]
fn rollback_follows_no_link_out_of_the_mount() {
    let world = World::new();
    ["d/edited", "d/deleted", "file"].iter().for_each(|name| world.put(name, "original"));
    world.act("r", |call| {
        ["d/edited", "d/created", "file"].iter().try_for_each(|name| call.write(name, "agent"))?;
        call.unlink("d/deleted")
    });
    fs::rename(world.work.join("d"), world.base.join("work-old")).unwrap();
    fs::rename(world.work.join("file"), world.base.join("work-old/file")).unwrap();
    world.symlink("../work-old/", "d");
    world.symlink("../work-old/file", "file");
    let outside = snapshot(&world.base.join("work-old"));
    let report = world.roll_back(&run("r"), "undo");
    assert_eq!(
        statuses(&world, &report),
        ["d/created impossible", "d/deleted impossible", "d/edited impossible", "file conflict"]
    );
    assert_eq!(snapshot(&world.base.join("work-old")), outside);
}

#[test]
fn a_selection_narrows_by_origin_time_and_path() {
    let world = World::new();
    world.put("gone/one", "1");
    world.put("gone/two", "2");
    let commit = |origin: Origin, path: &str| {
        let mut call = world.call();
        call.write(path, "x").unwrap();
        world.land(&call.stage.finish().unwrap(), &origin).unwrap();
    };
    commit(Origin { deployment: "other".into(), ..origin("r") }, "deployment");
    commit(Origin { agent: "other".into(), ..origin("r") }, "agent");
    commit(Origin { call: "other".into(), ..origin("r") }, "call");
    commit(Origin { at: 200, ..origin("r") }, "call-later");
    world.act("r", |call| {
        call.unlink("gone/one")
            .and_then(|()| call.unlink("gone/two"))
            .and_then(|()| call.rmdir("gone"))
    });
    let all = Selection::default;
    let cases = [
        (Selection { deployment: Some("other".into()), ..all() }, "deployment"),
        (Selection { agent: Some("other".into()), ..all() }, "agent"),
        (Selection { call: Some("other".into()), ..all() }, "call"),
        (Selection { since: Some(200), ..run("r") }, "call-later"),
        (Selection { paths: vec!["./call".into()], ..all() }, "call"),
        (Selection { paths: vec!["/work/agent".into()], ..all() }, "agent"),
        (Selection { paths: vec![world.work.join("agent")], ..all() }, "agent"),
    ];
    for (selection, path) in cases {
        let plan = world.journal.plan_rollback(&selection).unwrap();
        assert_eq!(statuses(&world, plan.report()), [format!("{path} removed")]);
    }
    let report = world.roll_back(&Selection { paths: vec!["gone/two".into()], ..run("r") }, "undo");
    assert_eq!(statuses(&world, &report), ["gone restored", "gone/two restored"]);
    assert!(world.roll_back(&run("r"), "undo").is_complete());
    assert_eq!(Vec::from_iter(world.tree().into_keys()), ["gone", "gone/one", "gone/two"]);
}

#[test]
fn a_moved_folder_goes_back_with_all_that_is_in_it_unless_its_name_is_taken() {
    let world = World::new();
    world.put("d/a", "original");
    world.act("r", |call| call.unlink("d/a").and_then(|()| call.rename("d", "e")));
    world.put("e/mine", "person");
    world.put("d/new", "person");
    let before = world.tree();
    assert_eq!(
        statuses(&world, &world.roll_back(&run("r"), "undo")),
        ["d conflict", "d/a conflict", "e conflict"]
    );
    assert_eq!(world.tree(), before);
    fs::remove_dir_all(world.work.join("d")).unwrap();
    assert!(world.roll_back(&run("r"), "undo").is_complete());
    assert_eq!([world.get("d/a"), world.get("d/mine")], ["original", "person"]);
}

#[test]
fn gc_forgets_old_commits_but_for_open_runs_and_their_rollbacks() {
    let world = World::new();
    world.act("old", |call| call.write("large", pattern(200_000, 0)));
    world.act("open", |call| call.write("a", "a"));
    world.act("open", |call| call.write("b", "b"));
    world.roll_back(&Selection { paths: vec!["b".into()], ..run("open") }, "undo");
    assert_eq!(world.lock().gc("acme", 100, &[]).unwrap(), Collected::default());

    let size = world.journal.size().unwrap();
    let collected = world.lock().gc("acme", 101, &["open".into()]).unwrap();
    assert_eq!((collected.commits, world.journal.size().unwrap()), (1, size - collected.bytes));
    assert!(collected.bytes > 200_000 && snapshot(&world.base.join("journal/saved")).is_empty());
    assert!(world.roll_back(&run("old"), "undo").paths.is_empty());
    assert_eq!(
        statuses(&world, &world.roll_back(&run("open"), "undo")),
        ["a removed", "b already-restored"]
    );

    assert_eq!(world.lock().gc("other", i64::MAX, &[]).unwrap(), Collected::default());
    world.lock().gc("acme", i64::MAX, &[]).unwrap();
    assert_eq!(world.journal.size().unwrap(), 0);
    assert_eq!(world.act("new", |call| call.write("c", "c")), CommitId(6));
}
