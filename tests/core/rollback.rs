use std::fs::{FileTimes, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::{Duration, SystemTime};

use belay_testkit::{Ran, World, world};
use serde_json::{Value, json};

use crate::{script, write};

fn at_t2() -> World {
    world!().standard("").at_tier("bot", "T2")
}

fn put(world: &World, run: &str, path: &str, content: &str) {
    world
        .run([
            "call",
            "bot",
            "files_write-file",
            &json!({ "path": path, "content": content }).to_string(),
            "--run",
            run,
        ])
        .ok();
}

fn roll_back(world: &World, words: &[&str]) -> Ran {
    world.run(["rollback", "--yes", "--json"].iter().chain(words))
}

fn outcome_of<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["paths"]
        .as_array()
        .unwrap()
        .iter()
        .find(|path| path["path"].as_str().unwrap().ends_with(name))
        .unwrap()
}

#[test]
fn an_edit_and_its_rollback_keep_every_other_byte_and_the_mode() {
    let world = at_t2();
    let original = b"\xef\xbb\xbfone\r\ncaf\xe9\r\nthree\r\n";
    for (name, mode) in [("script", 0o755), ("private", 0o600)] {
        let path = world.path(&format!("work/{name}"));
        std::fs::write(&path, original).unwrap();
        std::fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        let found = || {
            (std::fs::read(&path).unwrap(), path.metadata().unwrap().permissions().mode() & 0o777)
        };
        world
            .call("bot", "files_edit-file", json!({ "path": name, "old": "three", "new": "3" }))
            .ok();
        assert_eq!(found(), (b"\xef\xbb\xbfone\r\ncaf\xe9\r\n3\r\n".to_vec(), mode));
        world.call("bot", "files_delete", json!({ "path": name })).ok();
        roll_back(&world, &["--agent", "bot"]).ok();
        assert_eq!(found(), (original.to_vec(), mode));
    }
}

#[test]
fn a_persons_later_work_is_kept_and_the_saved_copy_is_offered() {
    let world = at_t2();
    world.write("work/a", "original");
    put(&world, "job", "a", "agent");
    put(&world, "job", "new/c", "agent");
    world.write("work/a", "person");
    world.write("work/new/b", "person");
    let report = roll_back(&world, &["--run", "job"]).exits(5).json();
    assert_eq!(outcome_of(&report, "/a")["outcome"], "conflict");
    assert_eq!(
        std::fs::read_to_string(outcome_of(&report, "/a")["saved"].as_str().unwrap()).unwrap(),
        "original"
    );
    assert_eq!(
        ["a", "new/b", "new/c"].map(|name| world.read(&format!("work/{name}"))),
        [Some("person".into()), Some("person".into()), None]
    );
}

#[test]
fn another_runs_later_work_is_kept_until_it_is_rolled_back_itself() {
    let world = at_t2();
    put(&world, "first", "a", "one");
    put(&world, "second", "a", "two");
    roll_back(&world, &["--run", "first"]).exits(5);
    assert_eq!(world.read("work/a").unwrap(), "two");
    roll_back(&world, &["--run", "second"]).ok();
    roll_back(&world, &["--run", "first"]).ok();
    assert_eq!(world.read("work/a"), None);
}

#[test]
fn a_rollback_is_shown_confirmed_repeatable_and_can_be_taken_back() {
    let world = at_t2();
    world.write("work/a", "original");
    put(&world, "job", "a", "agent");
    world.run(["rollback", "--run", "job", "--dry-run"]).ok().says("to restore");
    world.run(["rollback", "--run", "job"]).exits(2).says("to restore").says("--yes");
    assert_eq!(world.read("work/a").unwrap(), "agent");
    let first = roll_back(&world, &["--run", "job"]).ok().json();
    assert_eq!(roll_back(&world, &["--run", "job"]).ok().json()["id"], Value::Null);
    assert_eq!(world.read("work/a").unwrap(), "original");
    roll_back(&world, &["--call", first["id"].as_str().unwrap()]).ok();
    assert_eq!(world.read("work/a").unwrap(), "agent");
    roll_back(&world, &["--run", "job"]).ok();
    assert_eq!(world.read("work/a").unwrap(), "original");
}

#[test]
fn a_rollback_says_which_paths_it_removes_and_asks_before_it_does() {
    let world = at_t2();
    world.write("work/edited", "original");
    world.write("work/old", "original");
    put(&world, "first", "made", "agent");
    world.run(["rollback", "--run", "first"]).exits(2).says("to remove").says("--yes");
    let done = world.run(["rollback", "--run", "first", "--yes"]).ok().says("Removed 1 path.");
    assert!(!done.stdout.to_lowercase().contains("restored"), "{done:?}");

    ["edited", "made", "made"]
        .iter()
        .zip(["a", "b", "c"])
        .for_each(|(name, content)| put(&world, "job", name, content));
    world.run(["call", "bot", "files_move", r#"{"from":"old","to":"new"}"#, "--run", "job"]).ok();
    let dry = world.run(["rollback", "--run", "job", "--dry-run"]);
    dry.ok().says("would restore 2 paths and remove 2.");
    let report = roll_back(&world, &["--run", "job"]).ok().json();
    assert_eq!(
        ["/edited", "/made", "/old", "/new"]
            .map(|name| outcome_of(&report, name)["outcome"].clone()),
        ["restored", "removed", "restored", "removed"]
    );
}

#[test]
fn a_path_that_returns_with_its_folder_is_not_said_to_be_removed() {
    let world = at_t2();
    world.write("work/old/kept", "original");
    world.run(["call", "bot", "files_move", r#"{"from":"old","to":"new"}"#, "--run", "job"]).ok();
    put(&world, "job", "old/kept", "agent");
    let report = roll_back(&world, &["--run", "job"]).ok().json();
    assert_eq!(world.read("work/old/kept").unwrap(), "original");
    assert_eq!(outcome_of(&report, "/old/kept")["outcome"], "restored");
}

#[test]
fn a_rollback_is_narrowed_by_call_path_and_time() {
    let world = at_t2();
    ["a", "b", "sub/c", "d", "e"].iter().for_each(|name| put(&world, "job", name, "x"));
    let calls: Vec<_> =
        world.records("call").into_iter().filter(|call| call["run"] == "job").collect();
    let left = || {
        ["a", "b", "sub/c", "d", "e"]
            .into_iter()
            .filter(|name| world.path("work").join(name).exists())
            .collect::<Vec<_>>()
            .join(" ")
    };
    roll_back(&world, &["--call", calls[1]["call"].as_str().unwrap()]).ok();
    assert_eq!(left(), "a sub/c d e");
    roll_back(&world, &["--run", "job", "--since", calls[3]["at"].as_str().unwrap()]).ok();
    assert_eq!(left(), "a sub/c d");
    roll_back(&world, &["--run", "job", "--path", "work/sub"]).ok();
    assert_eq!(left(), "a d");
    roll_back(&world, &["--agent", "bot", "--path", "d"]).ok();
    assert_eq!(left(), "a");
}

#[test]
fn git_applies_a_dry_runs_diff_and_a_runs_diff_in_reverse() {
    let world = at_t2();
    world.write("work/a é.txt", "one\r\ntwo\r\n");
    world.write("work/gone", "no newline");
    let steps = |mount: &str| {
        script(&[
            write(&format!("{mount}/a é.txt"), "one\r\n2\r\n"),
            ("delete", json!(format!("{mount}/gone"))),
            write(&format!("{mount}/new"), "x\n"),
        ])
        .to_string()
    };
    let git_apply = |patch: String, more: &[&str]| {
        world.write("change.patch", patch);
        assert!(
            Command::new("git")
                .args(["apply", "../change.patch"])
                .args(more)
                .current_dir(world.path("work"))
                .status()
                .unwrap()
                .success()
        );
        ["a é.txt", "gone", "new"].map(|name| world.read(&format!("work/{name}")))
    };
    world.run(["call", "bot", "probe_script", &steps("/work"), "--run", "job"]).ok();
    assert_eq!(
        git_apply(world.run(["diff", "job"]).ok().stdout, &["--reverse"]),
        [Some("one\r\ntwo\r\n".into()), Some("no newline".into()), None]
    );
    let dry = world
        .run([
            "run",
            "probe.wasm",
            "script",
            &steps(world.path("work").to_str().unwrap()),
            "--write",
            "work",
            "--dry-run",
        ])
        .ok();
    assert_eq!(world.read("work/new"), None);
    assert_eq!(git_apply(dry.stdout, &[]), [Some("one\r\n2\r\n".into()), None, Some("x\n".into())]);
}

#[test]
fn racing_processes_and_deployments_lose_no_update() {
    let world = at_t2();
    world.write("work/list", "");
    let add = |mount: &str| {
        script(&[("read", json!(format!("{mount}/list"))), write(&format!("{mount}/list"), "{0}x")])
    };
    let mut clients = [world.mcp(&["bot"]), world.mcp(&["bot"])];
    let own = add(world.path("work").to_str().unwrap()).to_string();
    let runs: Vec<_> = (0..6)
        .map(|_| world.spawn(["run", "probe.wasm", "script", &own, "--write", "work", "--json"]))
        .collect();
    let begun: Vec<_> =
        (0..40).map(|n| (n % 2, clients[n % 2].begin("probe_script", add("/work")))).collect();
    let over_mcp = begun.into_iter().map(|(client, id)| clients[client].answer(id).err());
    let refusals: Vec<_> = over_mcp
        .chain(
            runs.into_iter()
                .map(|run| Some(run.wait().json()).filter(|it| it.get("code").is_some())),
        )
        .flatten()
        .collect();
    assert!(refusals.iter().all(|refusal| refusal["code"] == "conflict"), "{refusals:?}");
    assert!(refusals.len() < 23, "most losers of a race must run again");
    assert_eq!(world.read("work/list").unwrap().len(), 46 - refusals.len());
}

#[test]
fn a_full_journal_refuses_the_write() {
    let world = world!().standard("");
    world.write(
        "belay.toml",
        format!("journal_quota = \"1MiB\"\n{}", world.read("belay.toml").unwrap()),
    );
    let world = world.at_tier("bot", "T2");
    world.write("work/big", "x".repeat(2 << 20));
    world
        .call("bot", "files_delete", json!({ "path": "big" }))
        .exits(3)
        .says("journal is full")
        .refused("over-limit");
    assert_eq!(world.read("work/big").unwrap().len(), 2 << 20);
}

#[test]
fn gc_drops_the_compiled_code_that_nothing_has_loaded_for_a_month() {
    let world = at_t2();
    world.unshare_cache();
    let cache = world.state.join("cache/compiled");
    std::fs::create_dir_all(&cache).unwrap();
    let days_ago = |days: u64| SystemTime::now() - Duration::from_hours(24 * days);
    for (name, made, loaded) in [("stale", 90, 31), ("in-use", 90, 29), ("new", 0, 90)] {
        std::fs::write(cache.join(name), "code").unwrap();
        let times = FileTimes::new().set_modified(days_ago(made)).set_accessed(days_ago(loaded));
        std::fs::set_times(cache.join(name), times).unwrap();
    }
    assert_eq!(world.json(["gc", "--older-than", "0"])["compiled_bytes"], 4);
    let kept = ["stale", "in-use", "new"].map(|name| cache.join(name).exists());
    assert_eq!(kept, [false, true, true]);
}

#[test]
fn gc_keeps_what_an_open_run_needs() {
    let world = at_t2();
    put(&world, "job", "a", &"x".repeat(2000));
    world.json(["gc", "--older-than", "0"]);
    let call = world.records("call").pop().unwrap();
    assert_eq!(
        world.json(["show", call["call"].as_str().unwrap()])["args"]["content"]
            .as_str()
            .unwrap()
            .len(),
        2000
    );
    roll_back(&world, &["--run", "job"]).ok();
    assert_eq!(world.read("work/a"), None);
}

#[test]
fn a_plugin_keeps_a_sqlite_database_in_its_mount() {
    let world = world!();
    world.write("sqlite.wasm", belay_testkit::guests::SQLITE);
    let query = |sql: &str| {
        world
            .run([
                "run",
                "sqlite.wasm",
                "query",
                &json!({ "path": world.path("work/db"), "sql": sql }).to_string(),
                "--write",
                "work",
                "--json",
            ])
            .result()
    };
    query("CREATE TABLE t (n); INSERT INTO t VALUES (1)");
    query("INSERT INTO t VALUES (2), (3)");
    assert_eq!(query("SELECT sum(n) FROM t"), json!([["6"]]));
    roll_back(&world, &["--run", world.json(["runs"])[0]["id"].as_str().unwrap()]).ok();
    roll_back(&world, &["--run", world.json(["runs"])[1]["id"].as_str().unwrap()]).ok();
    assert_eq!(query("SELECT sum(n) FROM t"), json!([["1"]]));
}
