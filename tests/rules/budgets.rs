use serde_json::{Value, json};

use crate::bot::*;

fn fill(path: &str, bytes: u64) -> Value {
    step("fill", json!({ "path": path, "bytes": bytes }))
}

#[test]
fn a_refusal_names_the_budget_and_when_it_frees() {
    let world = standard(&daily("calls = 2"));
    world.echo("a").ok();
    world.echo("b").ok();
    let refusal =
        world.echo("c").exits(3).says("calls = 2 per day for agent bot").says("It frees in");
    let wait = refusal.refused("over-budget")["retry_after"].as_u64().unwrap();
    assert!((86_000..=86_400).contains(&wait), "{wait}");
    assert_eq!(world.meter("calls = 2"), ["2", "0"]);
    world.run(["status"]).ok().says("2     0     calls = 2 per day");
}

#[test]
fn status_lists_the_budgets_that_add_nothing_up() {
    let limits =
        "rate = \"10/s\"\nrun_length = \"2h\"\nhours = \"00:00-24:00\"\ntime_zone = \"UTC\"";
    let world = standard(&budget(limits));
    world.echo("a").ok();
    world
        .run(["status"])
        .ok()
        .says("-     -     rate = 10/1s for agent bot")
        .says("run_length = 2h for agent bot")
        .says("hours = 00:00-24:00 UTC for agent bot");
    let status = world.json(["status"]);
    assert_eq!(status["deployments"][0]["unmetered"].as_array().unwrap().len(), 3);
}

#[test]
fn zero_means_zero() {
    let cases = [
        ("calls = 0", read("a"), "over-budget"),
        ("time = \"0\"", read("a"), "over-budget"),
        ("bytes_read = 0", read("a"), "over-budget"),
        ("distinct_files = 0", read("a"), "over-budget"),
        ("bytes_written = 0", write("b", "x"), "over-budget"),
        ("files_changed = 0", step("delete", "a"), "over-budget"),
        ("spend = 0", step("cost", "0.000000000000001"), "over-budget"),
        ("run_length = \"0\"", read("a"), "over-budget"),
        ("calls_at_once = 0", read("a"), "rate-limited"),
        ("rate = \"0/s\"", read("a"), "rate-limited"),
    ];
    for (limit, step, code) in cases {
        let summed = code == "over-budget" && !limit.starts_with("run_length");
        let world = standard(&if summed { daily(limit) } else { budget(limit) });
        world.write("work/a", "text");
        let refusal = world.script(&[step]).refused(code);
        assert_eq!(refusal.get("retry_after"), None, "{limit}");
        assert!(world.open().is_empty(), "{limit}: nobody is asked about what cannot run");
    }
}

#[test]
fn a_spend_budget_of_zero_leaves_free_calls_alone() {
    let world = standard(&(PRICED.to_owned() + &daily("spend = 0")));
    world.echo("paid").refused("over-budget");
    world.script(&[step("log", "free")]).ok();
}

#[test]
fn the_amount_and_the_price_both_count_and_a_preview_spends_neither() {
    let world = standard(&format!("{PAYS}price = \"0.02\"\n{}", daily("spend = \"20\"")));
    let id = world.echo("12.50").held();
    assert_eq!(world.meter("spend"), ["0", "20"]);
    world.execute(&id).ok();
    assert_eq!(world.meter("spend"), ["12.52", "7.48"]);
    world.echo("7.47").refused("over-budget");
    world.echo("7.46").held();
    for amount in ["-5", "", "1e2", "5 USD"] {
        world.echo(amount).refused("bad-arguments");
    }
}

#[test]
fn reported_costs_only_add_and_stay_charged_when_the_call_fails() {
    let world = standard(&daily("spend = \"1\""));
    let cost = |amount| step("cost", amount);
    let left =
        world.script(&[cost("0.25"), cost("0.25"), json!({ "tag": "budget-left" })]).result();
    assert!(text_of(&left[2]).starts_with("spend=0.5 "), "{left}");
    world.script(&[cost("-0.5")]).refused("tool-error");
    world.script(&[cost("0.3"), json!({ "tag": "trap" })]).refused("trapped");
    assert_eq!(world.meter("spend"), ["0.8", "0.2"]);
    world.script(&[json!({ "tag": "keep-going" }), cost("0.21")]).refused("over-budget");
    assert_eq!(world.meter("spend"), ["0.8", "0.2"]);
}

#[test]
fn bytes_read_are_cut_off_as_they_flow() {
    let world = standard(&daily("bytes_read = 1000"));
    world.write("work/a", "x".repeat(600));
    world.script(&[read("a")]).ok();
    world.script(&[json!({ "tag": "keep-going" }), read("a")]).refused("over-budget");
    assert!(world.meter("bytes_read")[0].parse::<u64>().unwrap() <= 1000);
}

#[test]
fn a_write_past_a_volume_budget_changes_nothing() {
    let world = standard(&daily("bytes_written = 1000\nfiles_changed = 3")).at_tier("bot", "T2");
    world.script(&[fill("a", 600)]).ok();
    world.script(&[fill("b", 300), fill("c", 101)]).says("bytes_written").refused("over-budget");
    world
        .script(&["b", "c", "d"].map(|it| fill(it, 1)))
        .says("files_changed")
        .refused("over-budget");
    assert_eq!(world.read("work/b"), None);
    world.script(&[fill("b", 300), fill("c", 100)]).ok();
    assert_eq!(world.meter("bytes_written = 1000"), ["1000", "0"]);
}

#[test]
fn a_scope_of_files_counts_each_once_whether_read_or_written() {
    let world = standard(&daily("distinct_files = 2")).at_tier("bot", "T2");
    world.write("work/a", "");
    world.write("work/c", "");
    world.script(&[read("a"), write("b", "x")]).ok();
    world.script(&[read("./b"), write("a", "x")]).ok();
    world.script(&[step("make-folder", "folder")]).ok();
    world.script(&[read("c")]).refused("over-budget");
    world.script(&[write("d", "x")]).refused("over-budget");
}

#[test]
fn a_scope_of_values_lets_known_ones_through() {
    let world = standard(
        "[[budgets]]\ntool = \"probe_echo\"\nper = \"day\"\ndistinct_values = { arg = \"/text\", at_most = 2 }",
    );
    for known in ["ann", "bo", "ann"] {
        world.echo(known).ok();
    }
    world.echo("cy").refused("over-budget");
    world.echo("bo").ok();
}

#[test]
fn a_denied_call_widens_no_scope() {
    let world = standard(
        "[tools.probe_echo]\nclass = \"external\"\n\
         [[budgets]]\ntool = \"probe_echo\"\nper = \"day\"\ndistinct_values = { arg = \"/text\", at_most = 1 }",
    );
    world.run(["deny", &world.echo("ann").held()]).ok();
    let (bo, cy) = (world.echo("bo").held(), world.echo("cy").held());
    world.execute(&bo).ok();
    world.execute(&cy).refused("over-budget");
}

#[test]
fn summed_time_ends_a_call_that_spins_or_sleeps() {
    for endless in [json!({ "tag": "spin" }), step("sleep", 20_000)] {
        let world = standard(&daily("time = \"200ms\""));
        world.script(&[endless]).says("time = 200ms").refused("over-budget");
        assert!(world.meter("time")[0].parse::<f64>().unwrap() <= 0.2);
    }
}

#[test]
fn a_run_ends_at_its_length_in_the_middle_of_a_call() {
    let world = standard(&budget("run_length = \"1s\""));
    world.script(&[step("sleep", 20_000)]).says("run_length").refused("over-budget");
    world.echo("late").refused("over-budget");
}

#[test]
fn a_budget_covers_the_deployment_an_agent_a_tool_or_a_run() {
    let world = standard(
        "[agents.other]\ntools = [\"probe_*\"]\n\
         [[budgets]]\nper = \"total\"\ncalls = 9\n\
         [[budgets]]\nagent = \"bot\"\nper = \"run\"\ncalls = 1\n\
         [[budgets]]\ntool = \"probe_sleep\"\nper = \"hour\"\ncalls = 1\n\
         [[budgets]]\nagent = \"other\"\nper = \"month\"\ncalls = 3\n",
    );
    world.echo_with("", &["--run", "one"]).ok();
    world.echo_with("", &["--run", "one"]).says("per run").refused("over-budget");
    let nap = |agent| world.call(agent, "probe_sleep", json!({ "milliseconds": 0 }));
    nap("bot").ok();
    nap("other").says("for tool probe_sleep").refused("over-budget");
    let other = || world.call("other", "probe_echo", json!({ "text": "" }));
    (0..3).for_each(|_| drop(other().ok()));
    other().says("for agent other").refused("over-budget");
    (0..4).for_each(|run| drop(world.echo_with("", &["--run", &format!("more{run}")]).ok()));
    world.echo_with("", &["--run", "last"]).says("in total").refused("over-budget");
}

#[test]
fn previews_and_refusals_count_as_calls() {
    let world = standard(&daily("calls = 3"));
    world.script(&[write("a", "x")]).held();
    world.call("bot", "probe_echo", json!({})).refused("bad-arguments");
    world.call("bot", "nothing", json!({})).refused("unknown-tool");
    world.echo("").refused("over-budget");
}

#[test]
fn editing_the_config_forgets_nothing_that_was_used() {
    let world = standard("");
    world.echo("").ok();
    world.append("belay.toml", &daily("calls = 1"));
    world.echo("").refused("over-budget");
}

#[test]
fn a_priced_tool_with_no_spend_budget_is_a_config_error() {
    standard(PRICED).run(["check"]).exits(2).says("spend");
}

#[test]
fn a_charge_with_a_key_counts_once() {
    let world = standard(&(PRICED.to_owned() + &daily("spend = \"2\"")));
    let charge = |amount, key| world.run(["charge", "bot", amount, "--key", key, "--json"]);
    assert_eq!(charge("0.75", "one").ok().json()["left"], "1.25");
    assert_eq!(charge("0.750", "one").ok().json()["repeated"], true);
    charge("0.5", "one").refused("bad-arguments");
    charge("-1", "two").exits(2);
    charge("1000000000000001", "two").says("at most").refused("bad-arguments");
    charge("0.5", "two").ok();
    assert_eq!(world.meter("spend"), ["1.25", "0.75"]);
    world.echo("").refused("over-budget");
    world.run(["charge", "nobody", "1"]).exits(2).says("no agent named nobody");
}

#[test]
fn a_charge_that_one_budget_cannot_cover_still_counts_in_full_against_the_others() {
    let world = standard(&(budget("per = \"run\"\nspend = 1") + &daily("spend = 100")));
    for _ in 0..2 {
        world
            .run(["charge", "bot", "60", "--key", "big", "--json"])
            .exits(3)
            .refused("over-budget");
    }
    assert_eq!(world.meter("spend = 100"), ["60", "40"]);
}
