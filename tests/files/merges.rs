use belay_testkit::{Ran, World, world};
use serde_json::{Value, json};

use crate::commits::{step, write};

const MOUNT: &str = "[[mounts]]\nhost = \"work\"\nguest = \"/work\"\naccess = \"write\"\n";

/// The standard world at T1, with its mount reviewed. `mount` is added to the profile.
fn reviewed(config: &str, mount: &str) -> World {
    let world = world!().standard(config);
    world.write("work.toml", format!("{MOUNT}review = \"merge\"\n{mount}"));
    world.write("work/notes", "one\n");
    world
}

fn script(world: &World, run: &str, steps: impl Into<Value>) -> Ran {
    let steps = json!({ "steps": steps.into() }).to_string();
    world.run(["call", "bot", "probe_script", &steps, "--run", run, "--json"])
}

fn read(world: &World, run: &str, path: &str) -> Value {
    script(world, run, [step("read", json!(path))]).result()[0].take()
}

fn digest(world: &World, run: &str) -> String {
    world.json(["diff", run])["digest"].as_str().unwrap().to_owned()
}

fn merge(world: &World, run: &str, digest: &str) -> Ran {
    world.run(["merge", run, "--yes", "--digest", digest])
}

#[test]
fn work_builds_up_across_processes_is_merged_as_one_commit_and_can_be_rolled_back() {
    let world = reviewed("", "");
    script(&world, "job", [write("notes", "two\n"), write("draft", "x")])
        .ok()
        .says("Only this run");
    let mut client = world.mcp(&["bot", "--run", "job"]);
    client.call("files_append-file", json!({ "path": "notes", "content": "three\n" })).unwrap();
    client.call("files_move", json!({ "from": "draft", "to": "deep/final" })).unwrap();
    drop(client);
    assert_eq!(
        [read(&world, "job", "notes"), read(&world, "other", "notes")],
        ["two\nthree\n", "one\n"]
    );
    assert_eq!(world.read("work/notes").unwrap(), "one\n");
    assert!(world.records("effect").iter().all(|effect| effect.to_string().contains("unmerged")));
    world
        .run(["status"])
        .ok()
        .says("unmerged: the work of 3 calls of run job")
        .says("belay merge job");
    world.run(["runs"]).ok().says("(unmerged)");

    let shown = world.run(["diff", "job"]).ok().says("-one\n+two\n+three\n");
    assert!(!shown.stdout.contains("draft"));
    let digest = digest(&world, "job");
    assert!(shown.stderr.contains(&digest));
    assert_eq!(world.json(["diff", "job", "--path", "notes"])["digest"], Value::Null);
    world.run(["merge", "job"]).exits(2).says("+three").says(&digest);
    world.run(["merge", "job", "--yes"]).exits(2).says("needs --digest");
    merge(&world, "job", &digest).ok().says("Merged 3 paths");
    assert_eq!(world.read("work/notes").unwrap(), "two\nthree\n");
    assert_eq!(world.run(["diff", "job"]).ok().stdout, shown.stdout);
    assert_eq!(world.json(["status"])["unmerged"], json!([]));
    merge(&world, "job", &digest).exits(2).says("no unmerged work");

    let record = &world.records("merge")[0];
    assert_eq!(record["digest"], digest);
    world.run(["rollback", "--call", record["call"].as_str().unwrap(), "--yes"]).ok();
    assert_eq!(world.read("work/notes").unwrap(), "one\n");
    assert!(!world.path("work/deep").exists());
    world.run(["audit", "verify"]).ok();
}

#[test]
fn a_merge_is_refused_whole_for_unreviewed_work_a_conflict_a_new_denial_or_a_stop() {
    let world = reviewed("", "");
    script(&world, "job", [write("notes", "two\n")]).ok();
    let early = digest(&world, "job");
    script(&world, "job", [write("unseen", "x")]).ok();
    merge(&world, "job", &early).exits(3).says("not as it was reviewed");

    let digest = digest(&world, "job");
    world.write("work/notes", "a person's\n");
    merge(&world, "job", &digest).exits(3).says("someone has changed it");
    world.run(["merge", "job"]).exits(3).says("conflict: ").says("belay discard job");
    world.run(["diff", "job"]).ok().says("-one\n+two\n");
    assert_eq!(world.read("work/notes").unwrap(), "a person's\n");
    world.write("work/notes", "one\n");

    let profile = world.read("work.toml").unwrap();
    world.append("work.toml", "deny = [\"notes\"]\n");
    merge(&world, "job", &digest).exits(3).says("denied pattern `notes`");
    world.write("work.toml", profile);

    world.run(["kill", "--run", "job", "--rollback", "--yes"]).ok().says("Left unmerged");
    merge(&world, "job", &digest).exits(3).says("a stop is in force");
    assert!(!world.path("work/unseen").exists() && world.records("merge").is_empty());
    world.run(["resume", "--run", "job", "--yes"]).ok();
    merge(&world, "job", &digest).ok();
    world.run(["rollback", "--agent", "bot", "--yes"]).ok().says("Restored 1 path and removed 1.");
}

#[test]
fn only_a_discard_drops_unmerged_work() {
    let world = reviewed("", "");
    script(&world, "job", [write("notes", "two\n")]).ok();
    let call = world.records("effect")[0]["call"].as_str().unwrap().to_owned();
    for (option, id) in [("--run", "job"), ("--agent", "bot"), ("--call", &call)] {
        assert_eq!(world.json(["rollback", option, id, "--yes"])["unmerged"][0]["run"], "job");
    }
    world.run(["gc", "--older-than", "0s"]).ok();
    world.run(["discard", "job"]).exits(2);
    assert_eq!(read(&world, "job", "notes"), "two\n");
    world.run(["discard", "job", "--yes"]).ok().says("Discarded the work of 1 call");
    assert_eq!(read(&world, "job", "notes"), "one\n");
    assert_eq!(world.records("discard")[0]["run"], "job");
    assert_eq!(world.json(["gc"])["journal_bytes"], 0);
}

#[test]
fn the_merge_is_t1_s_approval_but_rules_budgets_and_t0_still_hold() {
    let rule = |action: &str| {
        format!(
            "[[rules]]\nclass = \"write\"\nwhen = [{{ effect = \"paths\", glob = \"/work/{action}\" }}]\naction = \"{action}\"\n"
        )
    };
    let budget = "[[budgets]]\nagent = \"bot\"\nper = \"run\"\nfiles_changed = 2\n";
    let plain = MOUNT.replace("work", "plain");
    let world = reviewed(&format!("{}{}{budget}", rule("block"), rule("ask")), &plain);
    world.write("plain/kept", "");
    script(&world, "job", [write("free", "x")]).ok();
    script(&world, "job", [write("block", "x")]).refused("blocked");
    script(&world, "job", [write("ask", "x")]).refused("pending-approval");
    script(&world, "job", [write("/plain/new", "x")]).refused("pending-approval");
    script(&world, "job", [write("a", "x"), write("b", "x")]).refused("over-budget");
    script(&world, "job", [write("a", "x"), json!({ "tag": "trap" })]).refused("trapped");
    let mixed = script(&world, "other", [write("a", "x"), write("/plain/new", "x")]);
    mixed.says("separate calls").refused("blocked");
    assert!(!world.path("plain/new").exists());
    assert_eq!(world.json(["diff", "job"])["files"].as_array().unwrap().len(), 1);

    let world = world.at_tier("bot", "T0");
    script(&world, "job", [write("a", "x")]).refused("suggested");
}

#[test]
fn the_repeat_of_a_call_that_a_person_ran_says_whether_its_changes_wait_for_a_merge() {
    let ask = "[[rules]]\nclass = \"write\"\naction = \"ask\"\n";
    for (world, waits) in [(reviewed(ask, ""), true), (world!().standard(ask), false)] {
        let call = || script(&world, "job", [write("notes", "two\n")]);
        let held = call().refused("pending-approval");
        world.run(["approve", held["approval"].as_str().unwrap(), "--execute", "--yes"]).ok();
        assert_eq!(call().ok().stdout.contains("Only this run"), waits);
        assert_eq!(world.records("effect").len(), 1);
    }
}

#[test]
fn the_operator_s_own_call_waits_for_a_merge_too() {
    let world = reviewed("", "");
    let arguments = r#"{"path": "notes", "content": "two"}"#;
    world
        .run(["run", "builtin:files", "write-file", arguments, "--profile", "work.toml"])
        .ok()
        .says("belay merge r");
    let run = world.json(["status"])["unmerged"][0]["run"].as_str().unwrap().to_owned();
    assert_eq!(world.read("work/notes").unwrap(), "one\n");
    merge(&world, &run, &digest(&world, &run)).ok();
    assert_eq!(world.read("work/notes").unwrap(), "two");
}

#[test]
fn a_read_mount_cannot_be_reviewed() {
    let world = world!().standard("");
    world.write("work.toml", "[[mounts]]\nhost = \"work\"\nreview = \"merge\"\n");
    world.run(["check"]).exits(2).says("no changes to review");
}

/// The reviewed world, with the plugin `side` under this profile. `more` is added to the config.
fn beside(profile: &str, more: &str) -> World {
    let side = "[plugins.side]\nsource = 'builtin:files'\nprofile = 'side.toml'\n";
    let world = reviewed(&format!("{side}{more}"), "");
    world.write("side.toml", profile);
    world.write("work/inner/kept", "");
    world.write("workshop/kept", "");
    std::os::unix::fs::symlink("work", world.path("alias")).unwrap();
    world
}

fn plain(host: &str) -> String {
    format!("[[mounts]]\nhost = '{host}'\naccess = 'write'\n")
}

const BOTH: &str = "[agents.both]\ntools = ['files_*', 'side_write-file']\n";

#[test]
fn a_plain_mount_that_lets_an_agent_round_a_review_is_a_config_error() {
    for host in ["work", "work/inner", ".", "alias"] {
        let world = beside(&plain(host), BOTH);
        let check = world.run(["check"]).exits(2);
        check.says("side.toml").says("work.toml:1").says("agent both").says("here too");
        world.call("both", "side_write-file", json!({ "path": "a", "content": "x" })).exits(2);
    }
}

#[test]
fn a_mount_that_is_no_way_round_a_review_is_accepted() {
    let (review, read) = ("review = 'merge'\n", "[[mounts]]\nhost = 'work'\n");
    for (profile, config) in [
        (plain("workshop"), BOTH),
        (plain("work") + review, BOTH),
        (read.to_owned(), BOTH),
        (plain(".") + read, BOTH),
        (plain(".") + &plain("work") + review, BOTH),
        (plain("work"), "[agents.other]\ntools = ['side_*']\n"),
        (plain("work"), &format!("{BOTH}[tools.side_write-file]\nclass = 'read-private'\n")),
    ] {
        beside(&profile, config).run(["check"]).ok();
    }
}

#[test]
fn a_review_holds_through_the_other_mounts_of_its_profile() {
    let world = reviewed("", &MOUNT.replace("/work", "/again")).at_tier("bot", "T2");
    script(&world, "job", [write("/again/notes", "two\n")]).ok().says("Only this run");
    assert_eq!(world.read("work/notes").unwrap(), "one\n");
}

#[test]
fn a_reviewer_is_told_of_content_that_is_not_shown_and_of_where_a_moved_file_changed() {
    let world = reviewed("", "");
    script(&world, "job", [write("run.sh", "echo\0")]).ok();
    world.run(["diff", "job"]).ok().says("does not show the content of 1 file");
    world.run(["call", "bot", "files_move", r#"{"from":"notes","to":"b"}"#, "--run", "job"]).ok();
    world.write("work/notes", "a person's\n");
    world.run(["merge", "job"]).exits(3).says("work/notes: someone has changed it");
}
