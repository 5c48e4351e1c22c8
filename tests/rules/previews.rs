//! The agent gets nothing from a preview, and no message names an operator's command.

use serde_json::{Value, json};

use crate::bot::*;

const SENDS: &str = "[tools.probe_script]\nclass = \"external\"\n";
const SECRET: &str = "hunter2";

fn progress() -> Value {
    step("progress", json!({ "done": 1, "message": "{0}" }))
}

/// Makes a call with a progress token, and gives all that the server wrote.
fn all_told(world: &belay_testkit::World, script: &[Value]) -> String {
    let mut client = world.mcp(&["bot"]);
    let call = json!({ "name": "probe_script", "arguments": steps(script), "_meta": { "progressToken": 1 } });
    let result = client.request("tools/call", call);
    client.request("ping", json!({}));
    json!([result, client.others]).to_string()
}

#[test]
fn nothing_that_a_preview_read_reaches_the_agent() {
    let world = standard(SENDS);
    world.write("work/secret", SECRET);
    let ways_out = [
        step("log", "{0}"),
        progress(),
        step("fail", "{0}"),
        step("cost", "{0}"),
        read("/{0}"),
        write("{0}", "{0}"),
    ];
    for way_out in ways_out {
        let told = all_told(&world, &[read("secret"), way_out, step("sleep", 30)]);
        assert!(told.contains("approval") && !told.contains(SECRET), "{told}");
    }
}

#[test]
fn a_preview_leaves_no_history_however_it_ends() {
    let world = standard(
        &(SENDS.to_owned() + &rule("tool = \"probe_echo\"\nafter = \"probe_script\"", "block")),
    );
    world.append("work.toml", "[limits]\ntime = \"1s\"\n");
    world.write("work/a", "");
    world.script(&[read("a")]).held();
    world.script(&[read("a"), step("fail", "no")]).refused("tool-error");
    world.script(&[read("a"), step("sleep", 5000)]).refused("timeout");
    world.echo("").ok();
    assert_eq!(world.json(["explain", "bot", "probe_echo"])["tainted"], false);
}

#[test]
fn progress_from_a_call_that_is_then_held_enters_the_runs_history() {
    let world = standard(&rule("tool = \"probe_echo\"\nafter = \"probe_script\"", "block"));
    world.write("work/note", SECRET);
    let told = all_told(&world, &[read("note"), progress(), step("sleep", 100), write("a", "x")]);
    assert!(told.contains("pending-approval"), "{told}");
    let explained = world.json(["explain", "bot", "probe_echo"]);
    assert_eq!([&explained["tainted"], &explained["private"]], [true, true]);
    world.echo("").refused("blocked");
}

#[test]
fn an_approved_call_that_fails_says_why() {
    let world = standard(SENDS);
    world.write("work/a", "");
    let script = [read("a"), write("b", "x")];
    world.approve(&world.script(&script).held()).ok();
    std::fs::remove_file(world.path("work/a")).unwrap();
    world.script(&script).says("step 0").refused("tool-error");
}

#[test]
fn a_read_that_needs_approval_is_not_previewed() {
    let world = standard(&rule("tool = \"probe_script\"", "ask"));
    world.write("work/secret", SECRET);
    let id = world.script(&[read("secret")]).held();
    assert!(world.records("start").is_empty());
    world.approve(&id).ok();
    assert_eq!(world.script(&[read("secret")]).result(), json!([SECRET]));
}

#[test]
fn no_refusal_names_an_operators_command() {
    let rules = rule("tool = \"probe_trap\"", "block") + &rule("tool = \"probe_spin\"", "stop");
    let world =
        standard(&format!("{PRICED}{rules}{}[approvals]\nmax_pending = 1", daily("spend = 0")));
    let mut refusals = vec![
        world.script(&[write("a", "x")]),
        world.script(&[write("b", "x")]),
        world.script(&[read("/etc/hostname")]),
        world.echo(""),
        world.call("bot", "probe_echo", json!({})),
        world.call("bot", "probe_trap", json!({})),
        world.call("bot", "nothing", json!({})),
    ];
    world.run(["deny", &world.open()[0]]).ok();
    refusals.push(world.script(&[write("a", "x")]));
    world.run(["demote", "bot", "T0"]).ok();
    refusals.push(world.script(&[write("a", "x")]));
    refusals.extend([world.call("bot", "probe_spin", json!({})), world.echo("")]);
    for refusal in refusals {
        let message = text_of(&refusal.json()["message"]);
        assert!(!["belay ", "`", "--"].iter().any(|sign| message.contains(sign)), "{message}");
    }
}
