//! Commands with `--server`.

use std::io::{BufRead, BufReader};

use belay_testkit::{Mock, Running, world};
use serde_json::json;

use crate::served::{Served, shop, standard, text};

#[test]
fn the_watch_commands_print_the_same_from_a_server_as_from_the_state_folder() {
    let served = standard();
    let (world, key) = (&served.world, served.operator("ops", "view").key);
    let issued = world.json(["token", "issue", "bot"]);
    let (token, run) = (text(&issued["token"]), text(&issued["run"]));
    let write = |content| {
        served.held(&token, "files_write-file", json!({ "path": "é.txt", "content": content }))
    };
    world.run(["approve", &write("one\r\n"), "--execute", "--yes"]).ok();
    let (held, call) = (write("two\n"), text(&world.records("effect")[0]["call"]));
    let commands: [&[&str]; 10] = [
        &["status"],
        &["runs"],
        &["log", "--all"],
        &["log", "--run", &run, "-n", "2", "--since", "1h"],
        &["alerts"],
        &["approvals"],
        &["show", &run],
        &["show", &held],
        &["show", &call],
        &["diff", &run],
    ];
    for command in commands {
        for args in [command, &[command, &["--json"]].concat()] {
            let remote = served.remotely(&key, args).ok().stdout;
            let here = world.run(args).ok().stdout;
            assert!(!here.is_empty());
            // A server does not say where its state folder is.
            let here = here
                .replace(&format!("state in {}", world.state.display()), "state on the server")
                .replace(&format!("\"state\":{},", json!(world.state)), "");
            assert_eq!(remote.replace(&format!(" --server {}", served.url), ""), here, "{args:?}");
        }
    }
    served.remotely(&key, &["show", "nothing"]).exits(2).says("found no call");
    served.remotely(&key, &["kill"]).exits(3).says("needs the role stop");
    assert!(!world.path("no state").exists());
}

#[test]
fn an_operator_approves_kills_rolls_back_and_resumes_from_afar() {
    let mock = Mock::answering(r#"{"id":"re_1"}"#);
    let served = Served::start(shop(&mock), &[]);
    let ops = served.operator("ops", "approve,stop,issue");
    let run = |args: &[&str]| served.remotely(&ops.key, args);
    let token = run(&["token", "issue", "support"]).ok().stdout.trim().to_owned();
    let write =
        |path| served.held(&token, "files_write-file", json!({ "path": path, "content": "a" }));
    run(&["approve", &write("a.txt"), "--execute", "--yes"]).ok();
    run(&["deny", &write("b.txt"), "--reason", "not that"]).ok();
    let paid = served.held(&token, "shop_refund", json!({ "order": "7", "amount": "5" }));
    run(&["approve", &paid, "--execute", "--yes"]).exits(3).says("--code");
    run(&["approve", &paid, "--execute", "--yes", "--code", &ops.code(0)]).ok().says("re_1");
    assert_eq!(served.world.read("work/a.txt").as_deref(), Some("a"));

    let killed =
        run(&["kill", "--agent", "support", "--rollback", "--compensate", "--revoke", "--yes"]);
    killed
        .ok()
        .says("Removed 1 path, 1 compensated")
        .says(&format!("resume --agent support --server {}", served.url));
    assert_eq!((served.world.read("work/a.txt"), mock.received().len()), (None, 2));
    run(&["resume", "--agent", "support", "--yes"]).ok().says("No stop remains");
    for kind in ["denied", "stop", "rollback", "resume"] {
        assert_eq!(served.world.records(kind)[0]["by"], "ops", "{kind}");
    }
}

#[test]
fn a_rollback_does_no_more_than_its_preview_showed() {
    let served = Served::start(world!().standard("").at_tier("bot", "T2"), &[]);
    let (token, key) = (served.token("bot"), served.operator("ops", "stop").key);
    let write = |path| {
        served.call(&token, "files_write-file", json!({ "path": path, "content": "a" })).is(200)
    };
    let roll_back = |dry_run, plan: serde_json::Value| {
        let body = json!({ "work": { "agent": "bot" }, "dry_run": dry_run, "plan": plan });
        served.post(&key, "/api/rollback", body)
    };
    write("a.txt");
    let plan = roll_back(true, json!(null)).is(200)["plan"].take();
    write("b.txt");
    roll_back(false, plan).is(409);
    assert!(served.world.read("work/a.txt").is_some());
    roll_back(false, roll_back(true, json!(null)).is(200)["plan"].take()).is(200);
    assert_eq!(served.world.read("work/b.txt"), None);
}

#[test]
fn the_log_can_be_followed_with_a_key_from_a_file() {
    let served = standard();
    served.world.write("key", format!("\u{feff}{}\r\n", served.operator("ops", "view").key));
    let args = ["log", "--follow", "--json", "--token-file", "key", "--server", &served.url];
    let mut follower = served.world.command(args).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    let _follower = Running(Some(follower));
    assert!(lines.any(|line| line.contains("operator_added")));
    served.token("bot");
    assert!(lines.next().unwrap().contains(r#""kind":"run""#));
}

#[test]
fn a_key_goes_nowhere_but_to_the_server_named_and_never_in_the_clear() {
    let (mut world, elsewhere) = (world!().standard(""), Mock::answering("{}"));
    let location = elsewhere.url("/api/status");
    let redirecting = Mock::new(move |_, stream| {
        let answer =
            format!("HTTP/1.1 307 Moved\r\nlocation: {location}\r\ncontent-length: 0\r\n\r\n");
        std::io::Write::write_all(stream, answer.as_bytes()).unwrap();
    });
    world.run(["status", "--server", &elsewhere.url("")]).exits(2).says("BELAY_TOKEN");
    // With the mock as the proxy, even a broken check would reach nothing else.
    world.env.extend(
        [("BELAY_TOKEN", "key".to_owned()), ("ALL_PROXY", elsewhere.url(""))]
            .map(|(name, value)| (name.to_owned(), value)),
    );
    world.run(["status", "--server", "http://belay.test"]).exits(2).says("not encrypted");
    world.run(["status", "--server", &redirecting.url("")]).exits(1).says("307");
    assert!(elsewhere.received().is_empty());
}

#[test]
fn a_command_that_cannot_use_a_server_says_so_and_does_nothing_here() {
    let world = world!().standard("");
    let mock = Mock::answering("{}");
    for command in [
        &["promote", "bot", "T2", "--reason", "r", "--yes"][..],
        &["call", "bot", "probe_spin"],
        &["demote", "bot"],
        &["gc"],
        &["init"],
        &["demo"],
    ] {
        world
            .run(command.iter().chain(&["--server", &mock.url("")]))
            .exits(2)
            .says("does not take --server");
    }
    assert!(!world.state.join("deployments").exists());
}
