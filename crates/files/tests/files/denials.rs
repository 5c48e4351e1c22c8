//! Mounts and denials hold however a path is reached.

use std::{fs, sync::Arc};

use belay_files::*;

use crate::support::*;

fn with_rules(world: &mut World, deny: &[&str], allow: &[&str]) {
    let list = |patterns: &[&str]| patterns.iter().map(|&pattern| pattern.into()).collect();
    world.mount(
        &[MountSpec { deny: list(deny), allow: list(allow), ..spec(&world.work, "/work") }],
        &[],
    );
}

/// Tries every way to change an existing file, or to put something in its place. `spare` is any other file.
#[track_caller]
fn assert_unwritable(call: &mut Call, path: &str) {
    let attempts = [
        call.write(path, "x"),
        call.append(path, "x"),
        call.open(path, OpenOptions { truncate: true, ..READ }).map(drop),
        call.open(path, OpenOptions { create: true, ..READ }).map(drop),
        call.touch(path),
        call.unlink(path),
        call.rename(path, "elsewhere"),
        call.rename("spare", path),
        call.link(path, "elsewhere"),
        call.link("spare", path),
        call.symlink("spare", path),
        call.mkdir(path),
        call.rmdir(path),
    ];
    assert_eq!(attempts.map(errno), [Errno::PERM; 13], "{path}");
    if let Ok(file) = call.open(path, READ)
        && call.stage.kind(file).unwrap() == FileKind::File
    {
        let stage = &mut call.stage;
        let attempts = [
            stage.write(file, 0, b"x"),
            stage.append(file, b"x"),
            stage.set_size(file, 0),
            stage.set_times(file, NewTime::Now, NewTime::Now),
        ];
        assert_eq!(attempts.map(errno), [Errno::PERM; 4], "{path}");
    }
}

fn world_with(paths: &[&str]) -> World {
    let world = World::new();
    paths.iter().chain(&["spare"]).for_each(|path| world.put(path, "old"));
    world
}

#[test]
fn every_change_is_refused_on_a_read_mount_and_in_a_read_only_call() {
    let mut world = world_with(&["a"]);
    let read_only_call = world.call_with(LIMITS, true, Arc::new(Unobserved));
    world.mount(&[MountSpec { writable: false, ..spec(&world.work, "/work") }], &[]);
    for mut call in [read_only_call, world.call()] {
        assert_eq!(call.read("a").unwrap(), "old");
        assert_unwritable(&mut call, "a");
        assert_unwritable(&mut call, "new");
        assert_eq!(errno(call.stage.set_times(call.root, NewTime::Now, NewTime::Now)), Errno::PERM);
        assert!(
            call.stage
                .denials()
                .iter()
                .all(|denial| denial.write && denial.reason == DenialReason::ReadOnly)
        );
        assert!(call.stage.finish().unwrap().is_empty());
    }
}

#[test]
fn nothing_is_linked_or_renamed_out_of_a_read_mount() {
    let mut world = world_with(&["../docs/a"]);
    world.mount(
        &[
            spec(&world.work, "/work"),
            MountSpec { writable: false, ..spec(&world.base.join("docs"), "/docs") },
        ],
        &[],
    );
    let Call { mut stage, root } = world.call();
    let docs = stage.preopens()[1].0;
    assert_eq!(errno(stage.link_at(docs, "a", false, root, "a")), Errno::PERM);
    assert_eq!(errno(stage.rename_at(docs, "a", root, "a")), Errno::PERM);
    assert_eq!(errno(stage.rename_at(root, "spare", docs, "b")), Errno::PERM);
}

#[test]
fn a_sibling_with_the_same_prefix_is_outside() {
    let world = world_with(&["../work-old/x", "d/y"]);
    world.symlink("../work-old", "relative");
    world.symlink("../work-old/", "slashed");
    world.symlink(world.base.join("work-old"), "absolute");
    world.symlink("../../work-old/x", "d/file");
    let mut call = world.call();
    let absolute = world.base.join("work-old/x");
    for path in [
        "../work-old/x",
        "d/../../work-old/x",
        "relative/x",
        "slashed/x",
        "absolute/x",
        "d/file",
        "relative/",
        "relative/.",
        absolute.to_str().unwrap(),
    ] {
        assert_eq!(
            [
                call.read(path).map(drop),
                call.stat(path).map(drop),
                call.list(path).map(drop),
                call.append(path, "x")
            ]
            .map(errno),
            [Errno::PERM; 4],
            "{path}"
        );
        assert_eq!(call.last_denial(), &DenialReason::Outside);
    }
    assert_eq!(errno(call.symlink("/etc", "made")), Errno::PERM);
    assert_eq!(errno(call.stage.read_link_at(call.root, "absolute")), Errno::PERM);
}

#[test]
fn attempts_outside_the_mounts_are_refused_and_recorded() {
    let mut stage = World::new().call().stage;
    let (outside, name) = stage.preopens().pop().unwrap();
    assert_eq!(name, "/");
    for attempt in 0..1000 {
        assert_eq!(
            errno(stage.open_at(outside, &format!("notes/{}", attempt / 2), READ)),
            Errno::PERM
        );
    }
    assert_eq!(
        stage.denials()[1],
        Denial {
            path: "/notes/1".into(),
            write: false,
            reason: DenialReason::Outside,
            mount: None
        }
    );
    assert_eq!(stage.denials().len(), 64);
}

#[test]
fn a_mount_may_be_a_link_to_a_folder_with_an_accent_and_a_space() {
    let mut world = world_with(&["é dir/a"]);
    world.symlink("é dir", "link");
    world.mount(&[spec(&world.work.join("link"), "/é dir/")], &[]);
    world.act("r", |call| call.append("a", " and new"));
    assert_eq!(world.get("é dir/a"), "old and new");
    assert_eq!(world.call().stage.preopens()[0].1, "/é dir");
}

#[test]
fn a_link_swapped_in_by_another_program_is_never_followed() {
    let world = world_with(&["d/a", "d/b", "d/c", "../outside/a", "../outside/b", "../outside/c"]);
    let outside = snapshot(&world.base.join("outside"));
    let [mut reader, mut writer] = [world.call(), world.call()];
    reader.stat("d/b").and_then(|_| reader.stat("spare")).unwrap();
    writer.write("d/a", "new").and_then(|()| writer.write("d/made", "new")).unwrap();
    let changes = writer.stage.finish().unwrap();
    let mut lock = world.lock();
    let checked = lock.check(&changes).unwrap();
    fs::rename(world.work.join("d"), world.work.join("e")).unwrap();
    world.symlink("../outside", "d");
    assert!(
        reader.read("d/b").is_err() && reader.read("d/c").is_err() && reader.list("d").is_err()
    );
    assert!(matches!(lock.commit(checked, &origin("r")), Err(CommitError::Conflict { .. })));
    assert_eq!(snapshot(&world.base.join("outside")), outside);
}

#[test]
fn a_replaced_mount_folder_is_used_if_it_is_a_folder_and_refused_if_it_is_a_link() {
    let world = world_with(&["../outside/a"]);
    fs::remove_dir_all(&world.work).unwrap();
    assert_eq!(errno(world.call().write("a", "x")), Errno::NOENT);
    std::os::unix::fs::symlink("outside", &world.work).unwrap();
    assert!(
        world.call().read("a").is_err()
            && world.call().write("b", "x").is_err()
            && world.call().list(".").is_err()
    );
    fs::remove_file(&world.work).unwrap();
    world.put("a", "fresh");
    assert_eq!(world.call().read("a").unwrap(), "fresh");
}

#[test]
fn what_the_host_would_run_is_readable_and_not_writable() {
    let paths = [
        ".git/hooks/pre-commit",
        "sub/.git/config",
        ".GIT/x",
        ".g\u{200c}it/x",
        ".github/workflows/ci.yml",
        ".vſcode/tasks.json",
        ".bashrc",
        ".mcp.json",
        "sub/Belay.TOML",
    ];
    let world = world_with(&paths);
    world.symlink(".git/hooks", "hooks");
    let mut call = world.call();
    for path in paths.into_iter().chain(["hooks/pre-commit", "sub/../.git/hooks/pre-commit"]) {
        assert_eq!(call.read(path).unwrap(), "old");
        assert_unwritable(&mut call, path);
    }
    for path in [".git", "belay.toml", ".cursor", "hooks/post-commit"] {
        assert_unwritable(&mut call, path);
    }
    assert!(call.stage.finish().unwrap().is_empty());
    world.act("r", |call| call.write(".gitignore", "target\n"));
}

#[test]
fn secrets_are_listed_but_neither_read_nor_replaced() {
    let paths = [".env", "sub/.ENV.local", "tls/server.key", "id_ed25519", ".ssh/config"];
    let world = world_with(&paths);
    let mut call = world.call();
    call.symlink(".env", "innocent").unwrap();
    for path in paths {
        assert_unwritable(&mut call, path);
    }
    for path in
        paths.into_iter().chain(["innocent", ".ssh/absent", ".ssh/absent/x", ".ssh/config/x"])
    {
        assert_eq!(errno(call.read(path)), Errno::PERM, "{path}");
    }
    assert_eq!(
        [call.list(".ssh").map(drop), call.stat(".ssh/config").map(drop)].map(errno),
        [Errno::PERM; 2]
    );
    assert!(call.list(".").unwrap().contains(&".env".into()));
    assert_eq!(call.stat(".env").unwrap().size, 3);
    assert_eq!(
        call.stage.denials()[0].reason,
        DenialReason::Denied { pattern: ".env*".into(), by_default: true }
    );
}

#[test]
fn a_denied_name_that_is_a_link_is_still_denied() {
    let world = world_with(&["settings/dev", "repository/config"]);
    world.symlink("settings/dev", ".env");
    world.symlink("repository", ".git");
    let mut call = world.call();
    assert_eq!(errno(call.read(".env")), Errno::PERM);
    assert_unwritable(&mut call, ".git/config");
    let folder = call.open(".git", READ).unwrap();
    assert_eq!(errno(call.stage.open_at(folder, "config", EDIT)), Errno::PERM);
}

#[test]
fn denials_hold_through_hard_links() {
    let mut world = world_with(&[".env", ".git/config", "../own/secrets.toml", "plain"]);
    world.mount(&[spec(&world.work, "/work")], &[world.base.join("own")]);
    world.hard_link("plain", "twin");
    assert_eq!(world.call().read("twin").unwrap(), "old");
    world.hard_link(".env", "env-twin");
    world.hard_link(".git/config", "config-twin");
    world.hard_link("../own/secrets.toml", "own-twin");
    let mut call = world.call();
    let attempts = [
        call.read("env-twin").map(drop),
        call.read("own-twin").map(drop),
        call.append("config-twin", "x"),
        call.touch("config-twin"),
        call.link("env-twin", "third"),
    ];
    assert_eq!(attempts.map(errno), [Errno::PERM; 5]);
    assert_eq!(call.last_denial(), &DenialReason::HardLink);
    assert_eq!(call.read("config-twin").unwrap(), "old");
    call.append("twin", "x").unwrap();
}

#[test]
fn a_mount_s_own_denials_hold_through_renamed_ancestors_and_other_spellings() {
    let mut world = world_with(&[
        "docs/drafts/plan",
        "DOCS/Drafts/plan",
        "docs/public",
        "other/drafts/bait",
        "other/deep/x.secret",
        "free/file",
        "cafe\u{301}/menu",
    ]);
    with_rules(&mut world, &["docs/drafts/**", "*.secret", "CAFÉ/", "later/drafts"], &["**"]);
    let mut call = world.call();
    for path in ["docs/drafts/plan", "DOCS/Drafts/plan", "other/deep/x.secret", "cafe\u{301}/menu"]
    {
        assert_eq!(errno(call.read(path)), Errno::PERM, "{path}");
    }
    assert_unwritable(&mut call, "docs/drafts/plan");
    assert_eq!(errno(call.read("docs/drafts/absent/../../public")), Errno::PERM);
    assert_eq!(errno(call.rename("docs/drafts", "out")), Errno::PERM);
    assert_eq!(errno(call.rename("docs", "out")), Errno::PERM);
    assert_eq!(errno(call.rename("other", "later")), Errno::PERM);
    assert_eq!(
        call.last_denial(),
        &DenialReason::Denied { pattern: "later/drafts".into(), by_default: false }
    );
    call.mkdir("made").and_then(|()| call.mkdir("made/drafts")).unwrap();
    assert_eq!(errno(call.rename("made", "later")), Errno::PERM);

    call.rename("free", "later").and_then(|()| call.rename("other", "moved")).unwrap();
    assert_eq!(errno(call.read("moved/deep/x.secret")), Errno::PERM);
}

#[test]
fn an_open_folder_is_judged_by_where_it_is_now() {
    let mut world = world_with(&["free/file"]);
    with_rules(&mut world, &["docs/drafts"], &[]);
    let mut call = world.call();
    let folder = call.open("free", READ).unwrap();
    call.rename("free", "docs").unwrap();
    assert_eq!(errno(call.stage.create_dir_at(folder, "drafts")), Errno::PERM);
}

#[test]
fn allow_lifts_only_the_default_denials_that_it_names() {
    let mut world = world_with(&["app/.env", "vault/.env", ".github/x", ".git/x"]);
    with_rules(&mut world, &[], &["app/.env", ".github", "belay.toml"]);
    let mut call = world.call();
    call.append("app/.env", "x").and_then(|()| call.append(".github/x", "x")).unwrap();
    assert_unwritable(&mut call, ".git/x");
    assert_unwritable(&mut call, "belay.toml");
    call.unlink("app/.env").and_then(|()| call.rmdir("app")).unwrap();
    assert_eq!(errno(call.rename("vault", "app")), Errno::PERM);
}

#[test]
fn a_mount_inside_a_denied_place_is_denied_until_allowed() {
    let mut world = world_with(&[".git/hooks/pre-commit", ".git/hooks/spare", ".ssh/config"]);
    let hooks = spec(&world.work.join(".git/hooks"), "/hooks");
    world.mount(std::slice::from_ref(&hooks), &[]);
    assert_unwritable(&mut world.call(), "pre-commit");
    world.mount(&[MountSpec { allow: vec![".git".into()], ..hooks }], &[]);
    world.call().write("pre-commit", "x").unwrap();
    world.mount(&[spec(&world.work.join(".ssh"), "/keys")], &[]);
    assert_eq!(errno(world.call().read("config")), Errno::PERM);
}

#[test]
fn masked_paths_are_invisible_and_so_is_the_way_to_them_fixed() {
    let mut world = world_with(&["own/state/ledger", "own/notes", "real/profile.toml"]);
    world.symlink("real", "profiles");
    let masked = ["own/state", "profiles/profile.toml", "future/plugin.wasm"]
        .map(|path| world.work.join(path));
    world.mount(&[MountSpec { allow: vec!["**".into()], ..spec(&world.work, "/work") }], &masked);
    let mut call = world.call();
    assert_eq!(call.list("own").unwrap(), ["notes"]);
    for path in [
        "own/state",
        "own/STATE/ledger",
        "own/state/../notes",
        "real/profile.toml",
        "profiles/profile.toml",
    ] {
        assert_eq!(
            [call.stat(path).map(drop), call.read(path).map(drop)].map(errno),
            [Errno::NOENT; 2],
            "{path}"
        );
    }
    assert_unwritable(&mut call, "own/state/ledger");
    assert_unwritable(&mut call, "real/profile.toml");
    let attempts = [
        call.rename("own", "mine"),
        call.rmdir("real"),
        call.unlink("profiles"),
        call.symlink("own", "future"),
        call.rename("spare", "future"),
    ];
    assert_eq!(attempts.map(errno), [Errno::PERM; 5]);
    call.mkdir("future").unwrap();
    assert_unwritable(&mut call, "future/plugin.wasm");

    let inside = Mounts::open(&[spec(&world.work.join("own/state"), "/state")], &masked);
    assert!(matches!(inside, Err(MountError::Masked { .. })));
}

#[test]
fn overlapping_mounts_share_one_view_and_each_other_s_denials() {
    let mut world = world_with(&["up/out/a", "up/out/x.secret", "vendor/lib"]);
    let outer = MountSpec { deny: vec!["*.secret".into()], ..spec(&world.work, "/work") };
    let vendor = MountSpec { writable: false, ..spec(&world.work.join("vendor"), "/vendor") };
    world.mount(&[outer, spec(&world.work.join("up/out"), "/out"), vendor], &[]);
    let mut call = world.call();
    let outer_root = call.root;
    assert_unwritable(&mut call, "vendor/lib");
    assert_eq!(errno(call.rename("up", "down")), Errno::BUSY);
    assert_eq!(errno(call.rename("up/out/a", "a")), Errno::XDEV);
    assert_eq!(errno(call.link("up/out/a", "a")), Errno::XDEV);
    call.append("up/out/a", " outer").unwrap();
    call.root = call.stage.preopens()[1].0;
    call.append("a", " inner").unwrap();
    assert_eq!(errno(call.read("x.secret")), Errno::PERM);
    assert_eq!(errno(call.stage.rename_at(call.root, "a", outer_root, "a")), Errno::XDEV);
    world.commit(call, "r").unwrap();
    assert_eq!(world.get("up/out/a"), "old outer inner");
}

#[test]
fn a_bad_mount_is_refused_with_its_cause() {
    let world = world_with(&[]);
    let good = spec(&world.work, "/work");
    let cases = [
        (vec![spec(&world.work.join("absent"), "/x")], "No such file"),
        (vec![spec(&world.work.join("spare"), "/x")], "not a directory"),
        (vec![spec(&world.work, "work")], "starts with `/`"),
        (vec![good.clone(), good.clone()], "already there"),
        (vec![MountSpec { deny: vec!["[a".into()], ..good.clone() }], "unclosed"),
        (vec![MountSpec { allow: vec!["../x".into()], ..good }], "nothing inside"),
    ];
    for (specs, cause) in cases {
        let error = Mounts::open(&specs, &[]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_folders_above_a_mount_are_bare_and_looking_at_them_is_no_denial() {
    let mut world = world_with(&["a", ".env", "../secret"]);
    let (base, work) = (world.base.to_str().unwrap().to_owned(), world.work.clone());
    world.mount(&[spec(&work, &format!("{base}/work"))], &[]);
    let mut call = world.call();
    call.root = call.stage.preopens()[1].0;
    for above in world.base.ancestors().map(|above| format!(".{}", above.display())) {
        let stat = call.stat(&above).unwrap();
        assert_eq!((stat.kind, stat.modified), (FileKind::Directory, std::time::UNIX_EPOCH));
        assert_eq!(errno(call.mkdir(&above)), Errno::EXIST);
        assert_eq!(errno(call.stage.read_link_at(call.root, &above)), Errno::INVAL);
        assert_eq!(call.list(&above).unwrap().len(), 1);
    }
    call.root = call.open(&base[1..], READ).unwrap();
    assert_eq!(call.list(".").unwrap(), ["work"]);
    assert_eq!(call.read("work/a").unwrap(), "old");
    assert_eq!(call.stage.denials(), []);

    for path in ["secret", "absent", "work/../secret", "work/.env"] {
        assert_eq!(errno(call.read(path)), Errno::PERM, "{path}");
    }
    for refused in [call.mkdir("new"), call.rmdir("."), call.touch("."), call.rename("work", "x")] {
        assert_eq!(errno(refused), Errno::PERM);
    }
}

#[test]
fn what_a_denied_link_at_the_top_of_a_mount_leads_to_is_denied_too() {
    let mut world = world_with(&["settings/dev", "settings/other", "dotfiles/bashrc"]);
    world.symlink("settings/dev", ".env");
    world.symlink(world.work.join("dotfiles/bashrc"), ".bashrc");
    world.symlink(".", ".config");
    world.mount(&[spec(&world.work, "/work")], &[]);
    let mut call = world.call();
    assert_eq!(errno(call.read("settings/dev")), Errno::PERM);
    assert_eq!(errno(call.rename("settings", "moved")), Errno::PERM);
    assert_eq!(errno(call.append("dotfiles/bashrc", "x")), Errno::PERM);
    call.read("dotfiles/bashrc").and_then(|_| call.append("settings/other", "x")).unwrap();

    world.mount(&[MountSpec { allow: vec![".env".into()], ..spec(&world.work, "/work") }], &[]);
    assert_eq!(world.call().read("settings/dev").unwrap(), "old");
}
