use std::sync::atomic::{AtomicUsize, Ordering};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use belay_testkit::{Mock, Received, World, respond, until};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};

use crate::support::*;

fn webhook(mock: &Mock, more: &str) -> String {
    format!("[[webhooks]]\nurl = \"{}\"\n{more}\n", mock.url("/hook"))
}

fn body(request: &Received) -> Value {
    serde_json::from_str(&request.body).unwrap()
}

fn events(mock: &Mock, count: usize) -> Vec<Value> {
    let received =
        until("the news arrives", || Some(mock.received()).filter(|it| it.len() >= count));
    received.iter().map(|request| body(request)["event"].take()).collect()
}

fn started(config: &str) -> World {
    let world = two_agents(config);
    echo(&world, "bot").ok();
    world
}

#[test]
fn each_kind_of_news_is_sent_once_however_many_processes_run() {
    let (all, stops) = (Mock::answering(""), Mock::answering(""));
    let world = started(&(webhook(&all, "") + &webhook(&stops, "events = [\"stop\"]")));
    let mut servers = [(); 3].map(|()| world.mcp(&["bot"]));
    for call in 0..12 {
        servers[call % 3].call("probe_script", script([json!({ "fail": "again" })])).unwrap_err();
    }
    for server in &mut servers {
        server.call("probe_script", script([write("a.txt", "a")])).unwrap_err();
    }
    world.run(["demote", "bot", "T0"]).ok();
    world.run(["kill"]).ok();
    assert_eq!(events(&all, 4), ["alert", "held", "demotion", "stop"]);
    assert_eq!(events(&stops, 1), ["stop"]);
    assert_eq!(world.run(["alerts", "--json"]).ok().stdout.lines().count(), 4);
}

#[test]
fn a_notification_is_signed_and_is_plain_text_to_slack() {
    let mock = Mock::answering("");
    let mut world = started(&webhook(&mock, "secret = \"${HOOK_SECRET}\""));
    // A shell without the secret sends nothing unsigned, and loses nothing.
    world.run(["kill", "--reason", "<!channel> \u{1b}[2J"]).ok().says("HOOK_SECRET");
    assert_eq!(mock.received().len(), 0);
    world.env.push(("HOOK_SECRET".into(), format!("whsec_{}", STANDARD.encode("the key"))));
    let _server = world.mcp(&["bot"]);
    events(&mock, 1);

    let request = &mock.received()[0];
    let [id, at] = ["webhook-id", "webhook-timestamp"].map(|name| request.header(name).unwrap());
    let mac = Hmac::<sha2::Sha256>::new_from_slice(b"the key").unwrap();
    let mac = mac.chain_update(format!("{id}.{at}.{}", request.body)).finalize().into_bytes();
    assert_eq!(
        request.header("webhook-signature").unwrap(),
        format!("v1,{}", STANDARD.encode(mac))
    );
    let text = body(request)["text"].as_str().unwrap().to_owned();
    assert!(
        text.contains("stopped everything: &lt;!channel&gt;") && !text.contains('\u{1b}'),
        "{text}"
    );
}

#[test]
fn news_that_was_refused_is_retried_from_the_ledger_by_another_process_in_order() {
    let tries = AtomicUsize::new(0);
    let mock = Mock::new(move |_, stream| {
        respond(stream, if tries.fetch_add(1, Ordering::Relaxed) == 0 { 503 } else { 200 }, "");
    });
    let world = started(&webhook(&mock, ""));
    world.run(["kill", "--agent", "other"]).ok().says("will be tried again");
    world.run(["demote", "bot", "T0"]).ok();
    let _server = world.mcp(&["bot"]);
    assert_eq!(events(&mock, 3), ["stop", "stop", "demotion"]);
    let ids: Vec<_> =
        mock.received().iter().map(|it| it.header("webhook-id").unwrap().to_owned()).collect();
    assert!(ids[0] == ids[1] && ids[1] != ids[2], "{ids:?}");
}

#[test]
fn a_webhook_that_stalls_blocks_neither_a_call_nor_a_kill_nor_another_webhook() {
    let (stalled, sound) = (Mock::new(|_, _| ()), Mock::answering(""));
    let world = started(&(webhook(&stalled, "") + &webhook(&sound, "")));
    world.run(["kill", "--agent", "other"]).ok();
    assert_eq!(sound.received().len(), 1);

    let mut server = world.mcp(&["bot"]);
    let stalls = stalled.received().len();
    events(&stalled, stalls + 1);
    let held = server.call("probe_script", script([write("a.txt", "a")])).unwrap_err();
    assert_eq!(held["code"], "pending-approval");
    server.call("probe_echo", json!({ "text": "" })).unwrap();
}

#[test]
fn a_stop_that_found_the_ledger_locked_is_sent_later() {
    let mock = Mock::answering("");
    let world = started(&webhook(&mock, ""));
    let _server = world.mcp(&["bot"]);
    let lock = database(&world);
    lock.execute_batch("BEGIN IMMEDIATE").unwrap();
    world.run(["kill"]).ok();
    drop(lock);
    assert_eq!(events(&mock, 1), ["stop"]);
}

/// A webhook that is sent nothing until `reveal` gives its URL.
const LATE: &str = "[[webhooks]]\nurl = \"${LATE_URL}\"\n";

fn reveal(world: &mut World, mock: &Mock) {
    world.env.push(("LATE_URL".into(), mock.url("/hook")));
}

fn edit(world: &World, old: &str, new: &str) {
    let config = world.read("belay.toml").unwrap();
    assert!(config.contains(old));
    world.write("belay.toml", config.replace(old, new));
}

#[test]
fn reordering_and_inserting_webhooks_neither_skips_nor_repeats_news() {
    let [late, sound, new] = [(); 3].map(|()| Mock::answering(""));
    let listed = format!("{LATE}{}", webhook(&sound, ""));
    let mut world = started(&listed);
    world.run(["kill", "--agent", "other"]).ok();
    edit(&world, &listed, &format!("{}{}{LATE}", webhook(&sound, ""), webhook(&new, "")));
    reveal(&mut world, &late);
    echo(&world, "bot").ok();
    world.run(["demote", "bot", "T0"]).ok();
    assert_eq!(events(&sound, 2), ["stop", "demotion"]);
    assert_eq!(events(&new, 1), ["demotion"]);
    assert_eq!(events(&late, 2), ["stop", "demotion"]);

    for entry in std::fs::read_dir(ledger_file(&world).parent().unwrap()).unwrap() {
        let stored = std::fs::read(entry.unwrap().path()).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&stored).contains("/hook"));
    }
}

#[test]
fn an_edited_webhook_keeps_its_unsent_news() {
    let [late, new] = [(); 2].map(|()| Mock::answering(""));
    let mut world = started(LATE);
    world.run(["kill", "--agent", "other"]).ok();
    let narrowed = format!("{LATE}events = [\"stop\", \"demotion\"]\n");
    edit(&world, LATE, &format!("{}{narrowed}", webhook(&new, "")));
    echo(&world, "bot").ok();
    // No process loads this edit before the command that makes the news.
    edit(&world, "${LATE_URL}", "${LATE_URL}/moved");
    reveal(&mut world, &late);
    world.run(["demote", "bot", "T0"]).ok();
    assert_eq!(events(&new, 1), ["demotion"]);
    assert_eq!(events(&late, 2), ["stop", "demotion"]);
}
