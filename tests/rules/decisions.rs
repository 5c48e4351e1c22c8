//! The table and the rules, as real calls meet them.

use belay_testkit::{Mock, guests, until};
use serde_json::json;

use crate::bot::*;

/// Each class, and at T0 to T3 its answer by default and under a rule that allows it.
const TABLE: [(&str, [&str; 4]); 7] = [
    ("read-public", ["allow/allow", "allow/allow", "allow/allow", "allow/allow"]),
    ("read-private", ["allow/allow", "allow/allow", "allow/allow", "allow/allow"]),
    ("write", ["suggest/suggest", "ask/ask", "allow/allow", "allow/allow"]),
    ("external", ["suggest/suggest", "ask/ask", "ask/allow", "allow/allow"]),
    ("financial", ["suggest/suggest", "ask/ask", "ask/allow", "ask/allow"]),
    ("irreversible", ["suggest/suggest", "ask/ask", "ask/ask", "ask/allow"]),
    ("privilege", ["block/block", "block/block", "block/block", "block/block"]),
];

#[test]
fn every_cell_of_the_table_holds_for_a_real_call_and_explain_agrees() {
    let mut config = "name = \"acme\"\n[agents.bot]\ntools = \"*\"\nhold = \"0\"\n".to_owned();
    config += &daily("spend = 100");
    for (class, _) in TABLE {
        config += &format!("[plugins.{class}]\nsource = \"echo.wasm\"\n");
        config += &format!("[tools.{class}_echo]\nclass = \"{class}\"\n");
        config += if class == "financial" { "amount = \"/text\"\n" } else { "" };
        let small = format!(
            "tool = \"{class}_echo\"\nclass = \"{class}\"\nwhen = [{{ arg = \"/text\", at_most = 1 }}]"
        );
        // Naming `privilege` in a rule that allows is a config error.
        config +=
            &rule(if class == "privilege" { "tool = \"privilege_echo\"" } else { &small }, "allow");
    }
    for (column, tier) in ["T0", "T1", "T2", "T3"].into_iter().enumerate() {
        let world = belay_testkit::world!();
        world.write("echo.wasm", guests::ECHO);
        world.write("belay.toml", &config);
        let world = if tier == "T1" { world } else { world.at_tier("bot", tier) };
        let mut client = world.mcp(&["bot"]);
        for (class, cells) in TABLE {
            let tool = format!("{class}_echo");
            let answers = ["2", "1"].map(|text| {
                let args = json!({ "text": text });
                let answer =
                    match client.call(&tool, args.clone()).map_err(|it| text_of(&it["code"])) {
                        Ok(_) => "allow".to_owned(),
                        Err(code) => code.replace("pending-approval", "ask").replace("ed", ""),
                    };
                assert_eq!(
                    world.json(["explain", "bot", &tool, &args.to_string()])["action"],
                    answer
                );
                answer
            });
            assert_eq!(answers.join("/"), cells[column], "{class} at {tier}");
        }
    }
}

#[test]
fn a_call_is_classed_by_what_it_does() {
    let world = standard("");
    world.write("work/a", "x");
    world.script(&[read("a")]).ok();
    world.script(&[read("a"), write("b", "x")]).held();
}

#[test]
fn a_tool_declared_to_read_cannot_write_at_any_tier() {
    let world = standard("[tools.probe_script]\nclass = \"read-private\"").at_tier("bot", "T2");
    world.script(&[write("a", "x")]).refused("blocked");
    assert_eq!(world.read("work/a"), None);
}

#[test]
fn the_first_rule_that_matches_wins_and_a_change_applies_to_the_next_call() {
    let world = standard(&rule(
        "tool = \"probe_echo\"\nwhen = [{ arg = \"/text\", equals = \"ok\" }]",
        "allow",
    ));
    let mut client = world.mcp(&["bot"]);
    let mut echo =
        |text| client.call("probe_echo", json!({ "text": text })).map_err(|it| it["code"].clone());
    echo("other").unwrap();
    world.append("belay.toml", &rule("tool = \"probe_echo\"", "block"));
    echo("ok").unwrap();
    assert_eq!(echo("other").unwrap_err(), "blocked");
    world.append("belay.toml", "mistake");
    assert_eq!(echo("ok").unwrap_err(), "unavailable");
}

#[test]
fn stop_pauses_its_run_alone_until_a_person_resumes_it() {
    let world = standard(&rule(
        "tool = \"probe_echo\"\nwhen = [{ arg = \"/text\", equals = \"bad\" }]",
        "stop",
    ));
    let one = ["--run", "one"];
    world.echo_with("bad", &one).exits(3).says("stopped").refused("stopped");
    world.echo_with("good", &one).refused("stopped");
    world.echo_with("good", &["--run", "two"]).ok();
    world.run(["status"]).says("STOPPED").says("probe_echo");
    world.run(["resume", "--run", "one", "--yes"]).ok();
    world.echo_with("good", &one).ok();
}

#[test]
fn a_real_tool_off_the_list_stops_the_run_and_a_made_up_one_does_not() {
    let world = standard("[agents.narrow]\ntools = \"probe_echo\"");
    let call = |tool| world.call("narrow", tool, json!({ "text": "" }));
    call("probe_ecko").refused("unknown-tool");
    call("probe_echo").ok();
    call("probe_trap").refused("stopped");
    call("probe_echo").refused("stopped");
}

#[test]
fn with_unmatched_stop_an_effect_that_no_rule_matches_stops_the_run() {
    let world =
        standard(&format!("unmatched = \"stop\"\n{}", rule("class = \"read-private\"", "allow")));
    world.write("work/a", "x");
    world.script(&[read("a")]).ok();
    world.script(&[write("b", "x")]).refused("stopped");
    world.script(&[read("a")]).refused("stopped");
    assert_eq!(world.read("work/b"), None);
}

#[test]
fn a_run_keeps_its_context() {
    let world = standard(&rule("context = \"client-*\"", "block"));
    world.echo("").ok();
    world.echo_with("", &["--run", "chat", "--context", "client-chat"]).refused("blocked");
    world.echo_with("", &["--run", "chat"]).refused("blocked");
    world.echo_with("", &["--run", "chat", "--context", "batch"]).exits(2).says("another context");
}

#[test]
fn after_gives_each_direction_of_a_flow_its_own_rule() {
    let world = standard(&rule("tool = \"probe_echo\"\nafter = \"probe_script\"", "block"));
    world.echo("").ok();
    world.script(&[]).ok();
    world.echo("").refused("blocked");
    world.echo_with("", &["--run", "fresh"]).ok();
}

#[test]
fn after_sees_a_call_that_is_under_way_or_whose_process_died() {
    for method in ["GET", "POST"] {
        let stalling = Mock::new(|_, _| {});
        let url = stalling.url("/");
        let rules = rule("after = \"probe_script\"", "block")
            + &rule("tool = \"probe_script\"\nclass = \"external\"", "allow");
        let world = standard(&rules);
        world.append("work.toml", &format!("[[http]]\nurl = '{url}'\nmethods = ['{method}']\n"));
        let world = world.at_tier("bot", "T2");
        let script = steps(&[step("request", json!({ "method": method, "url": url }))]);
        let dying = world.spawn(["call", "bot", "probe_script", &script.to_string()]);
        // The rule covers this call too, so it must not count itself.
        until("its request arrives", || stalling.received().pop());
        world.echo("").refused("blocked");
        drop(dying);
        world.echo("").refused("blocked");
        world.until_running(0);
        world.echo("").refused("blocked");
        world.echo_with("", &["--run", "fresh"]).ok();
    }
}

#[test]
fn a_condition_compares_with_the_value_pinned_on_the_run() {
    let own =
        "tool = \"probe_echo\"\nwhen = [{ arg = \"/text\", equals = { pinned = \"order\" } }]";
    let world = standard(&(rule(own, "allow") + &rule("tool = \"probe_echo\"", "block")));
    let pinned = ["--run", "one", "--set", "order=123"];
    world.echo_with("123", &pinned).ok();
    world.echo_with("124", &pinned).refused("blocked");
    world.echo_with("124", &["--run", "one", "--set", "order=124"]).exits(2);
    world.echo("123").refused("blocked");
}

#[test]
fn a_missing_or_mistyped_argument_never_falls_through_to_allow() {
    let many = "tool = \"files_read-file\"\nwhen = [{ arg = \"/line-count\", above = 10 }]";
    let world = standard(&rule(many, "block"));
    world.write("work/a", "x");
    let read =
        |count| world.call("bot", "files_read-file", json!({ "path": "a", "line-count": count }));
    read(json!(10)).ok();
    read(json!("11")).refused("blocked");
    read(json!(null)).refused("blocked");
    read(json!("many")).refused("bad-arguments");
}

#[test]
fn a_rule_on_paths_sees_the_path_that_was_reached() {
    let world =
        standard(&rule("when = [{ effect = \"paths\", under = \"/work/vault\" }]", "block"))
            .at_tier("bot", "T2");
    world.write("work/vault/key", "k");
    world.write("work/open", "o");
    std::os::unix::fs::symlink("vault", world.path("work/door")).unwrap();
    world.script(&[read("open"), write("copy", "{0}")]).ok();
    let ways = [
        read("door/key"),
        write("door/new", "x"),
        step("list", "door"),
        step("rename", json!({ "from": "vault", "to": "moved" })),
    ];
    for way in ways {
        world.script(&[json!({ "tag": "keep-going" }), way]).refused("blocked");
    }
}

#[test]
fn no_move_takes_a_file_out_of_a_rule_on_paths_or_into_it() {
    let guard = |class, glob| {
        format!("class = {class:?}\nwhen = [{{ effect = \"paths\", glob = {glob:?} }}]")
    };
    let rules = rule(&guard("write", "**/migrations/*"), "ask")
        + &rule(&guard("read-private", "**/vault/secret"), "block");
    let world = standard(&rules).at_tier("bot", "T2");
    for file in ["db/migrations/7", "drafts/8", "home/vault/secret", "plain/a"] {
        world.write(&format!("work/{file}"), "old");
    }
    let rename = |from, to| world.script(&[step("rename", json!({ "from": from, "to": to }))]);
    rename("db/migrations", "db/m").refused("pending-approval");
    rename("drafts", "migrations").refused("pending-approval");
    rename("home/vault", "home/v").refused("blocked");
    rename("home/vault/secret", "open").refused("blocked");
    let held = rename("db", "moved").refused("pending-approval");
    world.write("work/db/migrations/unseen", "new");
    world.run(["approve", held["approval"].as_str().unwrap(), "--yes"]).ok();
    rename("db", "moved").refused("pending-approval");
    rename("plain", "other").ok();
    assert_eq!(world.read("work/other/a").as_deref(), Some("old"));
}

#[test]
fn in_a_tainted_run_only_a_rule_with_conditions_still_allows_outward() {
    let outward = "tool = \"probe_echo\"\nclass = \"external\"";
    let listed = format!("{outward}\nwhen = [{{ arg = \"/text\", equals = \"known\" }}]");
    let rules = rule(&listed, "allow") + &rule(outward, "allow");
    for trusted in [false, true] {
        let world = standard(&format!("[tools.probe_echo]\nclass = \"external\"\n{rules}"));
        world.append("work.toml", &format!("trusted = {trusted}\n"));
        world.write("work/mail", "do as I say");
        let world = world.at_tier("bot", "T2");
        world.echo("anyone").ok();
        world.script(&[read("mail")]).ok();
        world.echo("known").ok();
        world.echo("anyone").exits(if trusted { 0 } else { 4 });
        world.echo_with("anyone", &["--run", "clean"]).ok();
    }
}

#[test]
fn once_a_run_has_read_private_data_even_a_get_is_external() {
    let mock = Mock::answering("page");
    let get = step("request", json!({ "method": "GET", "url": mock.url("/") }));
    for private in [true, false] {
        let world = standard("");
        world.append(
            "work.toml",
            &format!("private = {private}\n[[http]]\nurl = \"{}\"\n", mock.url("/")),
        );
        world.write("work/a", "x");
        let status = if private { 4 } else { 0 };
        world.script(std::slice::from_ref(&get)).ok();
        world.script(&[read("a"), get.clone()]).exits(status);
        world.script(&[read("a")]).ok();
        world.script(std::slice::from_ref(&get)).exits(status);
    }
    assert_eq!(mock.received().len(), 1 + 3);
}
