//! Hosts, origins, forged requests, limits, draining and TLS.

use std::io::Write;
use std::net::TcpStream;
use std::sync::{Arc, Barrier};

use belay_testkit::{Mock, respond, until, world};
use serde_json::json;

use crate::served::{Answer, Served, standard, text};

/// The cookie and the other half of a new login.
pub fn log_in(served: &Served, key: &str) -> (String, String) {
    let mut raw = String::new();
    std::io::Read::read_to_string(&mut served.begin_as(key, "POST /api/login", ""), &mut raw)
        .unwrap();
    let cookie = raw.lines().find_map(|line| line.strip_prefix("set-cookie: ")).unwrap();
    assert!(cookie.contains("HttpOnly") && cookie.contains("SameSite=Strict"), "{cookie}");
    let body: serde_json::Value = raw.split_once("\r\n\r\n").unwrap().1.parse().unwrap();
    (cookie.split(';').next().unwrap().to_owned(), text(&body["csrf"]))
}

#[test]
fn a_foreign_host_or_origin_gets_403_whatever_it_shows() {
    let served = Served::start(world!().standard(""), &["--url", "http://belay.test"]);
    let bearer = format!("Bearer {}", served.token("bot"));
    let with = |route, header| served.send(route, &[("authorization", &bearer), header], "").status;
    for route in ["GET /", "GET /healthz", "GET /api/tools", "POST /mcp"] {
        for host in [
            "evil.test",
            "localhost.evil.test",
            "belay.test.evil.test:80",
            "evil.test@localhost",
            "",
        ] {
            assert_eq!(with(route, ("host", host)), 403, "{route} at {host}");
        }
        for origin in ["http://evil.test", "null", "http://127.0.0.1:1", "http://belay.test:81"] {
            assert_eq!(with(route, ("origin", origin)), 403, "{route} from {origin}");
        }
    }
    let own = [("host", "belay.test"), ("host", "localhost:9"), ("host", "[::1]")];
    for header in own.into_iter().chain([("origin", &*served.url), ("origin", "http://belay.test")])
    {
        assert_eq!(with("GET /api/tools", header), 200, "{header:?}");
    }
}

#[test]
fn a_login_needs_both_its_halves_and_ends_with_logging_out() {
    let served = standard();
    let key = served.operator("ops", "stop").key;
    let ((cookie, csrf), (_, another)) = (log_in(&served, &key), log_in(&served, &key));
    let send =
        |route, cookie, csrf| served.send(route, &[("cookie", cookie), ("x-belay-csrf", csrf)], "");
    send("POST /api/kill", &cookie, "").is(403);
    send("POST /api/kill", &cookie, &another).is(401);
    send("POST /api/kill", "", &csrf).is(401);
    send("GET /api/kill", &cookie, &csrf).is(405);
    assert_eq!(send("GET /api/status", &cookie, &csrf).is(200)["stops"], json!([]));
    send("POST /api/login", &cookie, &csrf).is(403);
    send("POST /api/logout", &cookie, &csrf).is(200);
    send("GET /api/status", &cookie, &csrf).is(401);
    served.get(&key, "/api/status").is(200);
}

#[test]
fn every_answer_forbids_outside_and_inline_code_and_framing() {
    let served = standard();
    for route in ["GET /", "GET /api/status", "GET /nothing"] {
        let head = served.send(route, &[], "").head;
        for part in
            ["default-src 'none'", "script-src 'self';", "frame-ancestors 'none'", "nosniff"]
        {
            assert!(head.contains(part) && !head.contains("unsafe"), "{head}");
        }
    }
}

#[test]
fn a_body_past_the_limit_is_refused_whether_or_not_it_says_its_length() {
    let served = standard();
    let (token, key) = (served.token("bot"), served.operator("ops", "stop").key);
    let (agent, operator) = (format!("Bearer {token}"), format!("Bearer {key}"));
    served
        .send("POST /mcp", &[("authorization", &agent), ("content-length", "16777217")], "")
        .is(413);
    let chunked =
        [("authorization", &*operator), ("content-length", ""), ("transfer-encoding", "chunked")];
    served.send("POST /api/kill", &chunked, &format!("10001\r\n{}", " ".repeat(0x10001))).is(413);
    served.call(&token, "probe_echo", json!({ "text": "a".repeat(200_000) })).is(200);
}

#[test]
fn large_bodies_share_a_bounded_room_that_a_kill_does_not_need() {
    let served = standard();
    let (token, key) = (served.token("bot"), served.operator("ops", "stop").key);
    let bearer = format!("Bearer {token}");
    let large =
        [("authorization", &*bearer), ("content-length", "16777216"), ("expect", "100-continue")];
    let given_room = |stream: &std::net::TcpStream| assert_eq!(stream.peek(&mut [0]).unwrap(), 1);
    let _slow: Vec<_> =
        (0..16).map(|_| served.begin("POST /mcp", &large, "")).inspect(given_room).collect();
    served.send("POST /mcp", &large, "").is(503);
    served.echo(&token).is(200);
    served.post(&key, "/api/kill", json!({})).is(200);
}

#[test]
fn a_credential_past_its_rate_gets_429_but_can_still_kill() {
    let served = Served::start(world!().standard(""), &["--rate", "1"]);
    let (token, other, key) =
        (served.token("bot"), served.token("bot"), served.operator("ops", "stop").key);
    for (secret, path) in [(&token, "/api/tools"), (&key, "/api/status")] {
        let limited =
            until("it is limited", || Some(served.get(secret, path)).filter(|it| it.status != 200));
        assert!(limited.status == 429 && limited.head.contains("retry-after"), "{limited:?}");
    }
    (0..3).for_each(|_| drop(served.post(&key, "/api/kill", json!({})).is(200)));
    served.get(&other, "/api/tools").is(200);
}

#[test]
fn failed_logins_are_limited_by_address_and_lock_nobody_out() {
    let served =
        Served::start(world!().standard(""), &["--behind-proxy", "--url", "https://belay.test"]);
    let from = |address: &str, key: &str| {
        let headers = [("x-forwarded-for", address), ("authorization", &format!("Bearer {key}"))];
        served.send("POST /api/login", &headers, "")
    };
    let claimed = |number| format!("198.51.100.{number}, 192.0.2.1");
    let limited = (0..200).position(|number| from(&claimed(number), "guess").status == 429);
    assert!(limited.is_some_and(|tries| tries >= 20), "{limited:?}");
    from("192.0.2.2", "guess").is(401);
    let head = from("192.0.2.1", &served.operator("ops", "view").key).head;
    assert!(head.contains("set-cookie: __host-belay=") && head.contains("; secure"), "{head}");
}

#[test]
fn a_full_server_answers_503_and_still_takes_a_kill() {
    let served = Served::start(world!().standard(""), &["--max-connections", "2"]);
    let (token, key) = (served.token("bot"), served.operator("ops", "stop").key);
    let sleeping = served.sleeping(&token, 25_000);
    let _idle: Vec<_> = (0..200).map(|_| served.connect()).collect();
    assert_eq!(served.echo(&token).is(503)["code"], "overloaded");
    served.remotely(&key, &["kill"]).ok().says("Cut off 1 call");
    assert_eq!(Answer::read(sleeping).is(409)["code"], "stopped");
}

#[test]
fn a_kill_is_answered_while_the_ledger_is_locked() {
    let served = standard();
    let (token, key) = (served.token("bot"), served.operator("ops", "stop").key);
    served.echo(&token).is(200);
    let ledger =
        belay_supervisor::State::at(&served.world.state).unwrap().deployment("acme").unwrap();
    let while_locked = |_: &mut belay_supervisor::ledger::Book<'_>| {
        let call = r#"{"tool": "probe_echo", "arguments": {"text": ""}}"#;
        let _waiting: Vec<_> =
            (0..40).map(|_| served.begin_as(&token, "POST /api/call", call)).collect();
        Ok(served.post(&key, "/api/kill", json!({})).is(200))
    };
    assert_eq!(ledger.ledger.write(while_locked).unwrap()["failures"], json!([]));
    assert_eq!(served.echo(&token).is(409)["code"], "stopped");
}

const LATE_CALL: &str = r#"{"tool":"probe_echo","arguments":{"text":"late"}}"#;

/// A request that the server has taken, and that waits for `LATE_CALL` as its body.
fn awaiting_body(served: &Served, token: &str) -> TcpStream {
    let (bearer, length) = (format!("Bearer {token}"), LATE_CALL.len().to_string());
    let headers =
        [("authorization", &*bearer), ("content-length", &length), ("expect", "100-continue")];
    let mut stream = served.begin("POST /api/call", &headers, "");
    std::io::Read::read_exact(&mut stream, &mut [0; b"HTTP/1.1 100 Continue\r\n\r\n".len()])
        .unwrap();
    stream
}

#[test]
fn sigterm_lets_a_request_finish_takes_no_new_one_and_waits_for_no_stream() {
    let served = Served::start(world!().standard(""), &["--drain", "1h"]);
    let token = served.token("bot");
    let (stream, _idle) = (served.begin_as(&token, "GET /mcp", ""), served.connect());
    stream.peek(&mut [0]).unwrap();
    let mut under_way = awaiting_body(&served, &token);

    served.terminate();
    until("it drains", || served.world.read("serve.log")?.contains("draining").then_some(()));
    served.send("GET /healthz", &[], "").is(503);
    served.echo(&token).is(503);
    under_way.write_all(LATE_CALL.as_bytes()).unwrap();
    assert_eq!(Answer::read(under_way).is(200)["result"], "late");
    served.process.wait().ok();
}

#[test]
fn a_call_that_outlasts_the_drain_is_cancelled_and_settled() {
    let served = Served::start(world!().standard(""), &["--drain", "50ms"]);
    let sleeping = served.sleeping(&served.token("bot"), 25_000);
    served.terminate();
    assert_eq!(Answer::read(sleeping).is(409)["code"], "stopped");
    served.process.wait().ok();
    assert_eq!(served.world.records("call")[0]["code"], "stopped");
}

#[test]
fn a_kill_during_the_drain_cuts_off_a_call_before_its_commit() {
    let killed = Arc::new(Barrier::new(2));
    let awaited = killed.clone();
    let mock = Mock::new(move |_, stream| {
        awaited.wait();
        respond(stream, 200, "");
    });
    let (world, url) = (world!().standard(""), mock.url("/"));
    world.append("work.toml", &format!("private = false\n[[http]]\nurl = '{url}'\n"));
    let served = Served::start(world.at_tier("bot", "T2"), &["--drain", "1h"]);
    let call = json!({ "tool": "probe_script", "arguments": { "steps": [
        { "tag": "write", "val": { "path": "a", "text": "x" } },
        { "tag": "request", "val": { "method": "GET", "url": url } },
    ] } });
    let token = served.token("bot");
    let mut late = awaiting_body(&served, &token);
    let under_way = served.begin_as(&token, "POST /api/call", &call.to_string());
    until("its request arrives", || mock.received().pop());
    served.terminate();
    until("it drains", || served.world.read("serve.log")?.contains("draining").then_some(()));

    let report = served.world.json(["kill"]);
    killed.wait();
    assert_eq!(report["calls"][0]["tool"], "probe_script", "{report}");
    late.write_all(LATE_CALL.as_bytes()).unwrap();
    for request in [under_way, late] {
        assert_eq!(Answer::read(request).is(409)["code"], "stopped");
    }
    served.process.wait().ok();
    assert_eq!(served.world.read("work/a"), None);
}

#[test]
fn an_address_off_loopback_needs_tls_or_a_proxy() {
    let world = world!().standard("");
    world.run(["serve", "--listen", "0.0.0.0:0"]).exits(2).says("--behind-proxy");
    world
        .run(["serve", "--listen", "127.0.0.1:0", "--tls-cert", "no.pem", "--tls-key", "no.key"])
        .exits(2)
        .says("no.pem");
}

#[test]
fn over_tls_a_command_reaches_only_a_server_that_it_trusts() {
    let (world, made) =
        (world!().standard(""), rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    world.write("cert.pem", made.cert.pem());
    world.write("key.pem", made.signing_key.serialize_pem());
    world.write(
        "stranger.pem",
        rcgen::generate_simple_self_signed(["a.test".into()]).unwrap().cert.pem(),
    );
    let served = Served::start(world, &["--tls-cert", "cert.pem", "--tls-key", "key.pem"]);
    let key = served.operator("ops", "view").key;
    assert!(served.url.starts_with("https://"));
    served.remotely(&key, &["status", "--ca-file", "cert.pem"]).ok().says("acme");
    served.remotely(&key, &["status", "--ca-file", "stranger.pem"]).exits(1).says("certificate");
}
