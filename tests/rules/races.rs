//! Budgets and approvals under concurrency and crashes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use belay_testkit::{Answer, Mcp, Mock, World, respond};
use serde_json::{Value, json};

use crate::bot::*;

/// Makes the same call `each` times at once in each of `processes` servers.
fn race(world: &World, processes: usize, each: usize, tool: &str, args: &Value) -> Vec<Answer> {
    world.run(["check"]).ok();
    let mut clients: Vec<Mcp> = (0..processes).map(|_| world.mcp(&["bot"])).collect();
    let turns = (0..processes).cycle().take(processes * each);
    let begun: Vec<_> = turns.map(|at| (at, clients[at].begin(tool, args.clone()))).collect();
    begun.into_iter().map(|(at, id)| clients[at].answer(id)).collect()
}

#[track_caller]
fn count_run(answers: &[Answer], otherwise: &str) -> usize {
    for refusal in answers.iter().filter_map(|answer| answer.as_ref().err()) {
        assert_eq!(refusal["code"], otherwise, "{refusal}");
    }
    answers.iter().flatten().count()
}

#[test]
fn four_processes_racing_for_a_budget_of_ten_run_exactly_ten() {
    let world = standard(&daily("calls = 10"));
    let answers = race(&world, 4, 10, "probe_sleep", &json!({ "milliseconds": 50 }));
    assert_eq!(count_run(&answers, "over-budget"), 10);
    assert_eq!(world.records("start").len(), 10);
}

#[test]
fn of_fifty_parallel_calls_that_cost_one_exactly_ten_run() {
    let world = standard(&format!("[tools.probe_sleep]\nprice = 1\n{}", daily("spend = 10")));
    let answers = race(&world, 1, 50, "probe_sleep", &json!({ "milliseconds": 50 }));
    assert_eq!(count_run(&answers, "over-budget"), 10);
    assert_eq!(world.meter("spend"), ["10", "0"]);
}

#[test]
fn racing_commits_change_no_more_than_the_budget() {
    let world = standard(&daily("files_changed = 5")).at_tier("bot", "T2");
    let script = steps(&[json!({ "tag": "random" }), write("{0}", "x")]);
    assert_eq!(count_run(&race(&world, 4, 5, "probe_script", &script), "over-budget"), 5);
    assert_eq!(std::fs::read_dir(world.path("work")).unwrap().count(), 5);
}

#[test]
fn processes_that_race_with_one_key_charge_once() {
    let world = standard(&daily("spend = 10"));
    world.run(["check"]).ok();
    let racing = [(); 8].map(|()| world.spawn(["charge", "bot", "1", "--key", "one", "--json"]));
    let answers = racing.map(|charge| charge.wait().ok().json());
    assert_eq!(answers.iter().filter(|answer| answer["repeated"] == false).count(), 1);
    assert_eq!(world.meter("spend"), ["1", "9"]);
}

#[test]
fn a_rate_holds_across_processes() {
    let world = standard(&budget("rate = \"3/day\""));
    let answers = race(&world, 4, 3, "probe_echo", &json!({ "text": "" }));
    assert_eq!(count_run(&answers, "rate-limited"), 3);
    assert!(world.echo("").refused("rate-limited")["retry_after"].as_u64() > Some(7 * 3600));
}

#[test]
fn a_looser_rate_on_the_same_calls_does_not_lift_the_tighter() {
    let world = standard(&(budget("rate = \"2/day\"") + &budget("rate = \"100/day\"")));
    let answers = race(&world, 1, 6, "probe_echo", &json!({ "text": "" }));
    assert_eq!(count_run(&answers, "rate-limited"), 2);
}

fn long_sleep(world: &World) -> belay_testkit::Running {
    let sleeper = world.spawn(["call", "bot", "probe_sleep", r#"{"milliseconds":25000}"#]);
    world.until_running(1);
    sleeper
}

#[test]
fn calls_at_once_hold_across_processes_and_a_dead_one_frees_its_place() {
    let world = standard(&budget("calls_at_once = 1"));
    world.run(["check"]).ok();
    let sleeper = long_sleep(&world);
    world.echo("").refused("rate-limited");
    drop(sleeper);
    world.echo("").ok();
}

#[test]
fn what_a_killed_process_spent_or_reserved_stays_spent() {
    let world =
        standard(&format!("{PRICED}[tools.probe_sleep]\nprice = 5\n{}", daily("spend = 10")));
    let mut client = world.mcp(&["bot"]);
    for _ in 0..2 {
        client.call("probe_echo", json!({ "text": "" })).unwrap();
    }
    client.begin("probe_sleep", json!({ "milliseconds": 25_000 }));
    world.until_running(1);
    drop(client);
    let answers = race(&world, 1, 10, "probe_echo", &json!({ "text": "" }));
    assert_eq!(count_run(&answers, "over-budget"), 3);
    world.until_running(0);
}

#[test]
fn approving_twice_and_repeating_at_once_runs_the_call_once() {
    let world = standard("");
    let script = [step("sleep", 100), append("log", "x")];
    let id = world.script(&script).held();
    world.approve(&id).ok();
    world.approve(&id).ok();
    let executing = world.spawn(["approve", &id, "--execute", "--yes"]);
    race(&world, 3, 3, "probe_script", &steps(&script));
    executing.wait();
    assert_eq!(world.read("work/log").unwrap(), "x");
    assert_eq!(world.records("effect").len(), 1);
}

#[test]
fn an_approved_call_that_loses_a_race_at_its_commit_lands_only_what_was_shown() {
    for (theirs, is_as_shown) in [("old", true), ("a person's work", false)] {
        let world = standard("");
        let (log, runs) = (world.path("work/log"), AtomicUsize::new(0));
        // Run 0 is the preview. The approved run has staged its change when its request comes.
        let mock = Mock::new(move |_, stream| {
            if runs.fetch_add(1, Relaxed) == 1 {
                std::fs::remove_file(&log).and_then(|()| std::fs::write(&log, theirs)).unwrap();
            }
            respond(stream, 200, "");
        });
        let url = mock.url("/");
        world.append("work.toml", &format!("private = false\n[[http]]\nurl = '{url}'\n"));
        world.write("work/log", "old");
        let get = step("request", json!({ "method": "GET", "url": url }));
        let id = world.script(&[append("log", "+"), get]).held();
        world.execute(&id).exits(if is_as_shown { 0 } else { 4 });
        assert_eq!(mock.received().len(), 3, "it runs again after the conflict");
        world.execute(&id).exits(3);
        let expected = if is_as_shown { ("done", "old+", 1) } else { ("void", theirs, 0) };
        let log = world.read("work/log").unwrap();
        assert_eq!((&*world.state_of(&id), &*log, world.records("effect").len()), expected);
    }
}

#[test]
fn identical_calls_at_once_share_one_approval() {
    let world = standard("");
    let answers = race(&world, 3, 3, "probe_script", &steps(&[write("a", "x")]));
    let [id] = &world.open()[..] else { panic!("{:?}", world.open()) };
    for answer in answers {
        assert_eq!(answer.unwrap_err()["approval"], **id);
    }
}

#[test]
fn an_approved_call_whose_process_dies_is_not_run_again() {
    let world = standard("");
    let id = world.script(&[step("sleep", 1500), append("log", "x")]).held();
    let executing = world.spawn(["approve", &id, "--execute", "--yes"]);
    belay_testkit::until("it has started", || {
        ["running", "done"].contains(&&*world.state_of(&id)).then_some(())
    });
    drop(executing);
    world.execute(&id).exits(3);
    world.script(&[step("sleep", 1500), append("log", "x")]);
    let starts = world.records("start");
    assert_eq!(starts.iter().filter(|start| start["approval"] == *id).count(), 1);
    assert!(world.read("work/log").unwrap_or_default().len() <= 1);
}
