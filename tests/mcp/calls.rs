//! What passes between a client and the pipeline.

use belay_testkit::{Mcp, guests, until, world};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn each_revision_is_agreed_and_any_other_gets_the_newest_with_a_handshake() {
    let world = world!().standard("");
    for (asked, agreed) in
        [("2025-06-18", "2025-06-18"), ("2025-11-25", "2025-11-25"), ("2024-11-05", "2025-11-25")]
    {
        let mut client = Mcp::start(world.command(["mcp", "bot"]));
        assert_eq!(
            client.request("initialize", hello(asked, json!({})))["protocolVersion"],
            agreed
        );
        let result = client
            .request("tools/call", json!({ "name": "probe_echo", "arguments": { "text": "é" } }));
        let content = json!([{ "type": "text", "text": "{\"result\":\"é\"}" }]);
        assert_eq!(
            result,
            json!({ "content": content, "structuredContent": { "result": "é" }, "isError": false })
        );
    }
    let mut client = Mcp::start(world.command(["mcp", "bot"]));
    let found = client.request("server/discover", stateless(json!({}), json!({})));
    assert_eq!(found["supportedVersions"], json!(REVISIONS));
    let params =
        stateless(json!({ "name": "probe_echo", "arguments": { "text": "é" } }), json!({}));
    let result = client.request("tools/call", params);
    assert_eq!(
        (&result["resultType"], &result["structuredContent"]["result"]),
        (&json!("complete"), &json!("é"))
    );
}

#[test]
fn a_refusal_is_a_result_that_the_model_can_read() {
    let world = world!().standard("");
    let mut client = world.mcp(&["bot"]);
    let unknown = refused(client.call("probe_ecko", json!({})), "unknown-tool");
    assert!(unknown["message"].as_str().unwrap().contains("Did you mean probe_echo?"));
    refused(client.call("probe_echo", json!({ "text": 1 })), "bad-arguments");
    let trapped = client.request("tools/call", json!({ "name": "probe_trap" }));
    assert_eq!((&trapped["isError"], trapped.get("structuredContent")), (&json!(true), None));
}

#[test]
fn integers_survive_exactly_both_ways_and_loose_arguments_are_decoded() {
    let world = world!().standard("");
    add_plugin(&world, "types", guests::TYPES);
    let mut client = world.mcp(&["bot"]);
    let mut echo = |kind: &str, value: Value| {
        let id = client.begin(&format!("types_echo-{kind}"), json!({ "value": value }));
        answer(&client.response(id)).unwrap()
    };
    for value in [json!(9_007_199_254_740_993_u64), json!(u64::MAX)] {
        assert_eq!(echo("u64", value.clone()), value);
    }
    assert_eq!(echo("s64", json!(i64::MIN)), json!(i64::MIN));
    assert_eq!(echo("u32", json!("890")), json!(890));
    assert_eq!(echo("string", json!("890")), json!("890"));
    assert_eq!(echo("record", json!(r#"{"name":"a","age":1}"#))["age"], json!(1));
}

#[test]
fn the_run_the_trace_and_the_reason_reach_the_record() {
    let world = world!().standard("");
    let mut client =
        world.mcp(&["bot", "--run", "job-7", "--context", "chat", "--set", "order=12"]);
    let trace = "4bf92f3577b34da6a3ce929d0e0e4736";
    let meta = json!({ "traceparent": format!("00-{trace}-00f067aa0ba902b7-01"), "belay/reason": "to keep notes" });
    let args = json!({ "path": "a.txt", "content": "a" });
    let id = client.send(
        "tools/call",
        json!({ "name": "files_write-file", "arguments": args, "_meta": meta }),
    );
    refused(client.answer(id), "pending-approval");
    let held = &world.records("held")[0];
    for (field, value) in
        [("run", "job-7"), ("context", "chat"), ("trace", trace), ("claim", "to keep notes")]
    {
        assert_eq!(held[field], value, "{held}");
    }
}

#[test]
fn progress_rises_stays_text_and_comes_before_the_result() {
    let world = world!().standard("");
    let mut client = world.mcp(&["bot"]);
    let report = |done: u64| {
        [
            step("progress", json!({ "done": done, "total": 3, "message": "\u{1b}[2J" })),
            step("sleep", json!(150)),
        ]
    };
    let args = json!({ "steps": ([1, 2, 1, 3].map(report).concat()) });
    client.call("probe_script", args.clone()).unwrap();
    assert_eq!(client.others, Vec::<Value>::new());
    client.request(
        "tools/call",
        json!({ "name": "probe_script", "arguments": args, "_meta": { "progressToken": "p" } }),
    );
    let reports: Vec<&Value> = client.others.iter().map(|message| &message["params"]).collect();
    assert_eq!(
        reports.iter().map(|it| it["progress"].as_f64().unwrap()).collect::<Vec<_>>(),
        [1.0, 2.0, 3.0]
    );
    assert_eq!(
        (&reports[0]["progressToken"], reports[0]["total"].as_f64()),
        (&json!("p"), Some(3.0))
    );
    assert!(!reports[0]["message"].as_str().unwrap().contains('\u{1b}'));
}

#[test]
fn after_a_hundred_cancelled_calls_nothing_stays_reserved_and_all_stay_charged() {
    let budget = "[tools.probe_script]\nprice = \"1\"\n\
        [[budgets]]\nagent = \"bot\"\nper = \"total\"\nspend = \"101\"\n";
    let world = world!().standard(budget).at_tier("bot", "T2");
    let mut client = world.mcp(&["bot"]);
    let mut steps = endless_write();
    steps["steps"].as_array_mut().unwrap().insert(1, step("progress", json!({ "done": 1 })));
    // In tens, since a call that waits for an instance has not begun.
    for _ in 0..10 {
        let start = |token| {
            client.send("tools/call", json!({ "name": "probe_script", "arguments": steps, "_meta": { "progressToken": token } }))
        };
        let ids: Vec<u64> = (0..10).map(start).collect();
        ids.iter().for_each(|_| drop(hear(&mut client, "notifications/progress")));
        ids.into_iter().for_each(|id| client.cancel(id));
        world.until_running(0);
    }
    let stopped = world.records("call").into_iter().filter(|record| record["code"] == "stopped");
    assert_eq!(stopped.count(), 100);
    assert_eq!(world.read("work/late.txt"), None);
    assert_eq!(client.call("probe_script", json!({ "steps": [] })), Ok(json!([])));
    refused(client.call("probe_script", json!({ "steps": [] })), "over-budget");
    assert_eq!(client.others, Vec::<Value>::new());
}

#[test]
fn a_plain_call_that_is_cancelled_ends_unanswered_with_or_without_a_handshake() {
    let world = world!().standard("").at_tier("bot", "T2");
    for greets in [true, false] {
        let mut wire = Wire::piped(world.command(["mcp", "bot"]));
        wire = if greets { wire.greeted() } else { wire };
        let call = |id, tool: &str, args| {
            let params = json!({ "name": tool, "arguments": args });
            request(id, "tools/call", if greets { params } else { stateless(params, json!({})) })
        };
        wire.send(call(1, "probe_echo", json!({ "text": "" })));
        assert_eq!(wire.read()["id"], 1);
        wire.send(call(2, "probe_script", endless_write()));
        world.until_running(1);
        wire.send(json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": 2 } }));
        world.until_running(0);
        wire.send(call(3, "probe_echo", json!({ "text": "" })));
        assert_eq!(wire.read()["id"], 3);
    }
    assert_eq!(world.read("work/late.txt"), None);
}

#[test]
fn others_are_served_while_guests_spin_on_every_core() {
    let world = world!().standard("");
    let mut client = world.mcp(&["bot"]);
    let count = 2 * std::thread::available_parallelism().unwrap().get().min(16);
    let spinning: Vec<u64> = (0..count).map(|_| client.begin("probe_spin", json!({}))).collect();
    world.until_running(count);
    assert_eq!(client.call("probe_echo", json!({ "text": "served" })), Ok(json!("served")));
    spinning.into_iter().for_each(|id| client.cancel(id));
    world.until_running(0);
    assert!(world.records("call").iter().all(|record| record["code"] != "timeout"));
}

#[test]
fn guests_that_spin_or_sleep_all_time_out() {
    let world = world!().standard("");
    world.append("work.toml", "[limits]\ntime = \"300ms\"\n");
    let mut client = world.mcp(&["bot"]);
    let mut ids: Vec<u64> = (0..6).map(|_| client.begin("probe_spin", json!({}))).collect();
    ids.push(client.begin("probe_sleep", json!({ "milliseconds": 3_600_000 })));
    ids.into_iter().for_each(|id| drop(refused(client.answer(id), "timeout")));
}

#[test]
fn arguments_in_flight_are_bounded_and_their_room_comes_back() {
    let world = world!().standard("");
    let mut wire = Wire::piped(world.command(["mcp", "bot"])).greeted();
    let padding = " ".repeat(15 << 20);
    let send_large = |wire: &mut Wire, id: u64, milliseconds: u64| {
        let call = call(id, "probe_sleep", json!({ "milliseconds": milliseconds })).to_string();
        wire.write(["{", &padding, &call[1..], "\n"].concat());
    };
    (1..=17).for_each(|id| send_large(&mut wire, id, 3_600_000));
    let reply = wire.read();
    assert_eq!(reply["id"], 17);
    refused(answer(&reply), "rate-limited");
    wire.send(json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": 1 } }));
    until("the cancelled call has settled", || world.records("call").pop());
    send_large(&mut wire, 18, 0);
    assert_eq!(answer(&wire.read()), Ok(Value::Null));
}
