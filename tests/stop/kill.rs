//! The kill switch on a good day.

use belay_testkit::{Mock, until, world};
use serde_json::json;

use crate::support::*;

#[test]
fn kill_stops_spinning_and_sleeping_calls_in_two_servers_and_they_stay_stopped_after_a_restart() {
    let world = two_agents("");
    let mut servers = [world.mcp(&["bot"]), world.mcp(&["other"])];
    let calls = servers.each_mut().map(|server| {
        let sleep = server.begin("probe_sleep", json!({ "milliseconds": 3_600_000 }));
        [sleep, server.begin("probe_spin", json!({}))]
    });
    world.until_running(4);
    let killed = world.json(["kill"]);
    assert_eq!(killed["calls"].as_array().unwrap().len(), 4);
    assert_eq!((&killed["acknowledged"], &killed["ended"]), (&json!(2), &json!([])));
    for (server, calls) in servers.iter_mut().zip(calls) {
        for call in calls {
            assert_eq!(server.answer(call).unwrap_err()["code"], "stopped");
        }
    }
    drop(servers);
    let mut restarted = world.mcp(&["bot"]);
    let hello = json!({ "text": "hello" });
    assert_eq!(restarted.call("probe_echo", hello.clone()).unwrap_err()["code"], "stopped");
    resume(&world, &[]).ok();
    assert_eq!(restarted.call("probe_echo", hello), Ok(json!("hello")));
}

#[test]
fn a_kill_while_idle_binds_later_calls_deployments_and_the_operators_own_runs() {
    let world = two_agents("");
    echo(&world, "bot").ok();
    world.run(["kill"]).ok();
    echo(&world, "bot").refused("stopped");
    world.run(["run", "builtin:rogue", "ping", "--json"]).refused("stopped");
    world.write("later.toml", world.read("belay.toml").unwrap().replace("acme", "later"));
    let call = ["call", "bot", "probe_echo", r#"{"text":""}"#, "--config", "later.toml", "--json"];
    world.run(call).refused("stopped");
}

#[test]
fn deployments_that_share_a_run_name_are_told_apart_in_the_log_and_in_what_kill_suggests() {
    let world = two_agents("").at_tier("bot", "T2");
    world.write("later.toml", world.read("belay.toml").unwrap().replace("acme", "later"));
    world.run(["promote", "bot", "T2", "--reason", "test", "--yes", "--config", "later.toml"]).ok();
    for (config, file) in [("belay.toml", "a"), ("later.toml", "b")] {
        let args = script([write(file, "new")]).to_string();
        world.run(["call", "bot", "probe_script", &args, "--run", "r1", "--config", config]).ok();
    }
    let printed = world.run(["kill"]).ok().stdout.clone();
    let commands = printed.lines().filter_map(|line| line.split_once("belay rollback "));
    for (_, options) in commands {
        world.run(["rollback", "--yes"].into_iter().chain(options.split(' '))).ok();
    }
    assert_eq!([world.read("work/a"), world.read("work/b")], [None, None]);
    let log = world.run(["log", "--effects"]).ok().stdout.clone();
    assert!(log.contains(" acme: c") && log.contains(" later: c"), "{log}");
}

#[test]
fn a_queued_call_never_runs_after_a_kill() {
    let world = two_agents("").at_tier("bot", "T2");
    let mut server = world.mcp(&["bot"]);
    let lock = database(&world);
    lock.execute_batch("BEGIN IMMEDIATE").unwrap();
    let queued = server.begin("probe_script", script([write("a.txt", "a")]));
    world.run(["kill"]).ok();
    drop(lock);
    // On a busy machine it may have given up on the ledger first.
    let code = server.answer(queued).unwrap_err()["code"].take();
    assert!(code == "stopped" || code == "unavailable", "{code}");
    assert_eq!(world.read("work/a.txt"), None);
}

#[test]
fn a_kill_ends_the_wait_of_a_held_call_and_voids_approvals_for_good() {
    let world = two_agents("[agents.patient]\ntools = [\"probe_*\"]\nhold = \"10m\"");
    let args = script([write("a.txt", "a")]);
    let granted = world.call("bot", "probe_script", args.clone()).refused("pending-approval");
    let granted = granted["approval"].as_str().unwrap();
    world.run(["approve", granted, "--yes"]).ok();
    let waiting = world.spawn(["call", "patient", "probe_script", &args.to_string(), "--json"]);
    until("the call is held", || (world.records("held").len() == 2).then_some(()));

    assert_eq!(world.json(["kill"])["approvals_voided"], 2);
    waiting.wait().refused("stopped");
    resume(&world, &[]).ok();
    let again = world.call("bot", "probe_script", args).refused("pending-approval");
    assert_ne!(again["approval"], granted);
    assert_eq!(world.read("work/a.txt"), None);
}

#[test]
fn an_agent_whose_name_is_not_ascii_can_be_killed_and_resumed_by_name() {
    let world = two_agents("[agents.\"zoë\"]\ntools = [\"probe_*\"]");
    echo(&world, "zoë").ok();
    world.run(["kill", "--agent", "zoë"]).ok();
    echo(&world, "zoë").refused("stopped");
    echo(&world, "bot").ok();
    resume(&world, &["--agent", "zoë"]).ok();
    echo(&world, "zoë").ok();
}

#[test]
fn each_scope_stops_what_it_names_and_nothing_else() {
    let world = two_agents("");
    let list = json!({ "path": "." });
    for (scope, stops_others_probe) in
        [(["--agent", "bot"], false), (["--run", "mine"], false), (["--tool", "probe_*"], true)]
    {
        let named = sleeper(&world, "bot", &["--run", "mine"]);
        let bystander = sleeper(&world, "other", &[]);
        world.until_running(2);
        let killed = world.json(["kill"].into_iter().chain(scope));
        assert_eq!(killed["calls"].as_array().unwrap().len(), 1 + usize::from(stops_others_probe));
        named.wait().refused("stopped");
        world.until_running(usize::from(!stops_others_probe));
        sleeper(&world, "bot", &["--run", "mine"]).wait().refused("stopped");
        assert_eq!(echo(&world, "other").status != 0, stops_others_probe);
        assert_eq!(echo(&world, "bot").status == 0, scope[0] == "--run");
        world.call("other", "files_list-directory", list.clone()).ok();
        drop(bystander);
        resume(&world, &scope).ok();
        world.until_running(0);
    }
}

#[test]
fn a_kill_of_one_deployment_leaves_the_others_running() {
    let world = two_agents("");
    echo(&world, "bot").ok();
    world.run(["run", "builtin:rogue", "ping"]).ok();
    world.run(["kill", "--deployment", "acme"]).ok();
    echo(&world, "bot").refused("stopped");
    world.run(["run", "builtin:rogue", "ping"]).ok();
}

#[test]
fn a_mistyped_name_does_not_pass_for_a_stop() {
    let world = two_agents("");
    echo(&world, "bot").ok();
    for scope in [["--agent", "bott"], ["--run", "nope"], ["--tool", "probe"]] {
        world.run(["kill"].into_iter().chain(scope)).exits(1).says("may still be running");
    }
    world.run(["kill", "--tool", "files_*"]).ok();
}

#[test]
fn a_kill_that_finds_no_deployment_fails_and_says_where_it_looked() {
    let world = world!();
    world.run(["kill"]).exits(1).says(world.state.to_str().unwrap()).says("--state");
}

#[test]
fn a_kill_says_what_was_done_and_its_commands_take_it_back() {
    let mock = Mock::answering("done");
    let priced = "[tools.probe_script]\nprice = \"0.25\"\n\
        [[budgets]]\nagent = \"*\"\nper = \"day\"\nspend = \"100\"\n";
    let world = sending_to(&mock.url("/"), priced);
    let work = script([post(&mock.url("/mail"), "hi"), write("a.txt", "a"), write("b.txt", "b")]);
    world.run(["call", "bot", "probe_script", &work.to_string(), "--run", "night"]).ok();
    world.run(["drill"]).ok();

    let runs = world.json(["kill"])["runs"].take();
    assert_eq!(runs.as_array().unwrap().len(), 1, "a drill's run is no news: {runs}");
    let done = ["files_changed", "requests_sent", "spend"].map(|field| runs[0][field].clone());
    assert_eq!(done, [json!(2), json!(1), json!("0.25")]);
    let again = world.run(["kill"]).ok().says("belay log --effects").says("belay diff night");
    again.says("belay rollback --run night").says("belay resume");

    // The request has no undo tool, so the rollback is only partly done.
    world.run(["kill", "--agent", "bot", "--rollback", "--yes"]).exits(5);
    assert_eq!((world.read("work/a.txt"), world.read("work/b.txt")), (None, None));
}

#[test]
fn resume_records_who_and_why_and_says_which_stops_remain() {
    let mut world = two_agents("");
    echo(&world, "bot").ok();
    world.run(["kill"]).ok();
    world.run(["kill", "--agent", "bot"]).ok();
    world.run(["resume"]).exits(2).says("--yes");
    world.env.push(("SUDO_USER".into(), "on-call".into()));
    resume(&world, &["--reason", "a false alarm"]).ok().says("belay resume --agent bot");
    let resumed = &world.records("resume")[0];
    assert_eq!(resumed["reason"], "a false alarm");
    assert!(resumed["by"].as_str().unwrap().starts_with("on-call as "));
    echo(&world, "bot").refused("stopped");
    echo(&world, "other").ok();
    resume(&world, &[]).exits(3);
    resume(&world, &["--agent", "bot"]).ok().says("No stop remains");
    assert_eq!(world.records("stop").len(), 2);
}

#[test]
fn a_stopped_agent_adds_only_a_record_to_the_ledger_whatever_it_calls() {
    let world = two_agents("");
    let mut server = world.mcp(&["bot"]);
    world.run(["kill"]).ok();
    for number in 0..40 {
        let args = json!({ "text": number.to_string().repeat(1000) });
        for tool in ["probe_echo".to_owned(), format!("made-up-{number}")] {
            assert_eq!(server.call(&tool, args.clone()).unwrap_err()["code"], "stopped");
        }
    }
    // A new process stores its snapshot at once.
    echo(&world, "bot").refused("stopped");
    let count = |rows: &str| -> u32 {
        database(&world)
            .query_row(&format!("SELECT count(*) FROM {rows}"), [], |row| row.get(0))
            .unwrap()
    };
    assert_eq!(count("contents"), 0);
    assert_eq!(count("documents WHERE key = 'bot/probe_echo'"), 1);
    assert_eq!(count("documents WHERE key LIKE '%made-up%'"), 0);
}
