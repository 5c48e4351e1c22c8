use std::io::{BufRead, BufReader};

use belay_testkit::{Mock, Postgres, World, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::served::{Answer, Served};
use crate::{Fleet, request};

#[test]
fn tokens_operators_approvals_and_metrics_hold_on_every_server() {
    let mock = Mock::answering("done");
    let Some(Fleet { nodes, server: _server, .. }) =
        Fleet::start("a fleet's servers", "", Some(&mock))
    else {
        return;
    };
    let [first, second, third] = nodes.map(|node| Served::start(node, &[]));
    let (token, operator) = (first.token("bot"), second.operator("ana", "approve,stop,view,issue"));
    let approval = third.held(&token, "probe_script", request("POST", &mock));
    first.remotely(&operator.key, &["approve", &approval, "--yes"]).ok();
    second.call(&token, "probe_script", request("POST", &mock)).is(200);
    assert_ne!(first.held(&token, "probe_script", request("POST", &mock)), approval);
    assert_eq!(mock.received().len(), 1);

    let calls = |node: &Served| {
        let metrics = node.get(&operator.key, "/metrics").text;
        metrics.lines().filter(|line| line.starts_with("belay_calls_total")).collect::<String>()
    };
    assert!(calls(&first).contains("pending-approval") && calls(&first) == calls(&third));

    let sleeping = third.sleeping(&token, 25_000);
    second.remotely(&operator.key, &["kill", "--agent", "bot", "--revoke"]).ok();
    assert!(Answer::read(sleeping).text.contains("stopped"));
    first.echo(&token).is(401);
    third.world.run(["operator", "remove", "ana"]).ok();
    first.get(&operator.key, "/api/me").is(401);
}

#[test]
fn nodes_whose_clocks_are_far_ahead_honour_tokens_and_roll_back_what_they_kill() {
    let Some(server) = Postgres::start("a fleet's time") else { return };
    server.sql(
        "postgres",
        "ALTER FUNCTION pg_catalog.clock_timestamp RENAME TO real_clock_timestamp;
        CREATE FUNCTION pg_catalog.clock_timestamp() RETURNS timestamptz LANGUAGE sql
        AS $$ SELECT real_clock_timestamp() - interval '400 days' $$",
    );
    let Fleet { nodes: [first, second, _], server: _server, .. } = Fleet::on(server, "", None);
    let served = Served::start(first, &[]);
    let file = json!({ "path": "a", "content": "x" });
    served.call(&served.token("bot"), "files_write-file", file).is(200);
    second.run(["kill", "--agent", "bot", "--rollback", "--yes"]).ok();
    assert_eq!(second.read("work/a"), None);
}

#[test]
fn a_call_that_was_written_off_while_its_node_was_frozen_ends_and_is_charged_once() {
    let config = "[tools.probe_sleep]\nprice = \"1\"\n[[budgets]]\nper = \"day\"\nspend = \"9\"\n";
    let Some(Fleet { nodes: [first, second, _], server: _server, .. }) =
        Fleet::start("a frozen node", config, None)
    else {
        return;
    };
    let served = Served::start(first, &[]);
    let sleeping = served.sleeping(&served.token("bot"), 25_000);
    let process = Pid::from_raw(served.process.id().try_into().unwrap()).unwrap();
    kill_process(process, Signal::STOP).unwrap();
    second.until_running(0);
    kill_process(process, Signal::CONT).unwrap();
    assert_ne!(Answer::read(sleeping).status, 200);
    assert_eq!(second.json(["status"])["deployments"][0]["budgets"][0]["used"], "1");
}

#[test]
fn news_is_sent_once_and_an_idle_fleet_then_writes_only_its_leases() {
    let mock = Mock::answering("");
    let config = format!("[[webhooks]]\nurl = \"{}\"\n", mock.url("/hook"));
    let Some(fleet) = Fleet::start("a fleet's webhooks", &config, None) else { return };
    let _clients = fleet.nodes.each_ref().map(|node| node.mcp(&["bot"]));
    fleet.nodes[1].run(["kill", "--agent", "bot", "--reason", "for the webhook"]).ok();
    let ask = |sql| fleet.server.sql("postgres", sql);
    until("only leases are written", || {
        let documents = "SELECT max(xmin::text::bigint) FROM belay_acme.documents";
        let (before, since) = (ask(documents), ask("SELECT now()"));
        let renewed = format!(
            "SELECT min(lease) > '{since}'::timestamptz + interval '4s' FROM belay_acme.members"
        );
        until("leases are renewed", || {
            (fleet.server.sql("postgres", &renewed) == "t").then_some(())
        });
        (ask(documents) == before).then_some(())
    });
    let received = mock.received();
    let is_the_stop = |body: &[u8]| String::from_utf8_lossy(body).contains("for the webhook");
    assert_eq!(received.iter().filter(|it| is_the_stop(it.body.as_ref())).count(), 1);
}

#[test]
fn a_node_on_a_config_without_a_webhook_loses_none_of_its_unsent_news() {
    let webhook = "[[webhooks]]\nurl = \"${HOOK_URL}\"\n";
    let Some(mut fleet) = Fleet::start("a fleet's rollout", webhook, None) else { return };
    let echo = |node: &World| node.call("bot", "probe_echo", json!({ "text": "" })).ok();
    fleet.nodes[1].run(["kill", "--tool", "probe_spin", "--reason", "for the webhook"]).ok();
    let config = fleet.nodes[0].read("belay.toml").unwrap();
    fleet.nodes[0].write("belay.toml", config.replace(webhook, ""));
    echo(&fleet.nodes[0]);

    fleet.nodes[1].write("belay.toml", config);
    let mock = Mock::answering("");
    fleet.nodes[1].env.push(("HOOK_URL".into(), mock.url("/hook")));
    echo(&fleet.nodes[1]);
    let is_the_stop = |body: &[u8]| String::from_utf8_lossy(body).contains("for the webhook");
    assert!(mock.received().iter().any(|it| is_the_stop(it.body.as_ref())));
}

#[test]
fn following_the_log_shows_each_record_once_while_a_transaction_stays_open() {
    let Some(fleet) = Fleet::start("following a fleet's log", "", None) else { return };
    let echo = |node: usize, text| {
        fleet.nodes[node].call("bot", "probe_echo", json!({ "text": text })).ok()
    };
    fleet.server.configure("max_prepared_transactions = 1");
    fleet.server.control(&["restart"]);
    fleet.server.sql("postgres", "BEGIN; CREATE TABLE other (); PREPARE TRANSACTION 'open'");
    echo(0, "first");
    let mut follower = fleet.nodes[1].spawn(["log", "--follow", "--json", "--agent", "bot"]);
    let lines = BufReader::new(follower.0.as_mut().unwrap().stdout.take().unwrap()).lines();
    let records = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let mut calls = records.filter(|record| record["kind"] == "call").map(|it| it.to_string());
    assert!(calls.next().unwrap().contains("first"));
    fleet.server.sql("postgres", "ROLLBACK PREPARED 'open'");
    echo(2, "second");
    assert!(calls.next().unwrap().contains("second"));

    let counted = fleet.nodes[0].json(["status"])["deployments"][0]["records"].clone();
    assert_eq!(fleet.nodes[0].run(["evidence", "bot", "--json"]).json()["records"], counted);
}
