//! Who may use what.

use serde_json::{Value, json};

use crate::served::{Answer, Served};

const ROLES: [&str; 5] = ["view", "approve", "stop", "issue", "administer"];

/// Written apart from the server's own list, so that a new route fails here until it is thought about.
fn allowed(route: &str) -> &'static [&'static str] {
    match route {
        "GET /" | "GET /healthz" | "GET /api/openapi.json" => &["anyone"],
        _ if route.starts_with("GET /console/") => &["anyone"],
        "POST /mcp" | "GET /mcp" | "GET /api/tools" | "POST /api/call" | "POST /api/charge" => {
            &["agent"]
        }
        "POST /api/login" | "POST /api/logout" | "GET /api/me" => &ROLES,
        "GET /metrics"
        | "GET /api/status"
        | "GET /api/runs"
        | "GET /api/log"
        | "GET /api/show"
        | "POST /api/diff"
        | "GET /api/unmerged"
        | "GET /api/console/unmerged"
        | "GET /api/approvals"
        | "GET /api/approval"
        | "GET /api/stops"
        | "GET /api/tokens"
        | "GET /api/console/pulse"
        | "GET /api/console/activity"
        | "GET /api/console/screen"
        | "GET /api/console/changes" => &["view", "approve", "stop", "administer"],
        "POST /api/approve" | "POST /api/deny" | "POST /api/edit" => &["approve"],
        "POST /api/merge" | "POST /api/discard" => &["approve"],
        "POST /api/kill" | "POST /api/resume" | "POST /api/rollback" => &["stop", "administer"],
        "POST /api/tokens" => &["issue", "administer"],
        "POST /api/tokens/revoke" => &["stop", "issue", "administer"],
        "GET /api/operators" | "POST /api/operators" | "POST /api/operators/remove" => {
            &["administer"]
        }
        _ => panic!("say here who may use {route}"),
    }
}

fn routes(document: &Value) -> Vec<(String, &Value)> {
    let mut routes = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            routes.push((format!("{} {path}", method.to_uppercase()), operation));
        }
    }
    routes
}

#[test]
fn every_route_is_tried_with_no_token_an_agent_token_and_each_role() {
    let served = crate::served::standard();
    let mut holders = vec![("agent", served.token("bot"))];
    holders.extend(ROLES.map(|role| (role, served.operator(role, role).key)));
    let document = served.send("GET /api/openapi.json", &[], "").is(200);
    assert!(routes(&document).len() > 30);
    for (route, operation) in routes(&document) {
        let allowed = allowed(&route);
        let is_public = allowed == ["anyone"];
        assert_eq!(operation["security"] == json!([]), is_public, "{route}");
        // A body that no route accepts shows who gets past the guard, and changes nothing.
        let body = if route.starts_with("POST") { "[" } else { "" };
        let status = |secret: &str| {
            // Under this revision, GET /mcp is answered at once, and not with an endless stream.
            let headers = [("authorization", secret), ("mcp-protocol-version", "2026-07-28")];
            served.send(&route, &headers, body).status
        };
        assert_eq!(status(""), if is_public { 200 } else { 401 }, "{route} with no token");
        for (holder, secret) in &holders {
            let status = status(&format!("Bearer {secret}"));
            match is_public || allowed.contains(holder) {
                true => {
                    assert!([200, 400, 405, 415].contains(&status), "{route}, {holder}: {status}")
                }
                false => assert_eq!(status, 403, "{route}, {holder}"),
            }
        }
    }
    assert_eq!(served.world.json(["status"])["stops"], json!([]));
}

#[test]
fn the_openapi_document_describes_each_route_and_resolves_each_reference() {
    let served = crate::served::standard();
    let answer = served.send("GET /api/openapi.json", &[], "");
    let targets: Vec<_> = answer.text.split("\"$ref\":\"#").skip(1).map(str::to_owned).collect();
    let document = answer.is(200);
    for target in targets.iter().map(|rest| rest.split('"').next().unwrap()) {
        assert!(document.pointer(target).is_some(), "{target}");
    }
    for (route, operation) in routes(&document) {
        assert_ne!(operation["summary"], "", "{route}");
    }
    let body = &document["paths"]["/api/call"]["post"]["requestBody"]["content"];
    assert_eq!(body["application/json"]["schema"]["required"], json!(["tool"]));
}

#[test]
fn a_server_shows_and_stops_only_its_own_deployment() {
    let served = crate::served::standard();
    let (world, key) = (&served.world, served.operator("ops", "administer").key);
    let config = world.read("belay.toml").unwrap().replace("\"acme\"", "\"second\"");
    world.write("second.toml", config);
    let issued = world.json(["token", "issue", "bot", "--config", "second.toml"]);
    served.echo(issued["token"].as_str().unwrap()).is(401);
    served.get(&key, &format!("/api/show?id={}", issued["run"].as_str().unwrap())).is(400);
    assert_eq!(served.get(&key, "/api/status").is(200)["deployments"].as_array().unwrap().len(), 1);
    served.post(&key, "/api/kill", json!({ "deployment": "second" })).is(400);
    served.post(&key, "/api/kill", json!({})).is(200);
    world.run(["call", "bot", "probe_echo", r#"{"text":""}"#, "--config", "second.toml"]).ok();
}

#[test]
fn the_answer_to_an_unknown_id_names_no_command_and_no_folder() {
    let served = crate::served::standard();
    let key = served.operator("ops", "administer,approve").key;
    let answers = [
        served.get(&key, "/api/show?id=nobody"),
        served.get(&key, "/api/approval?id=nobody"),
        served.get(&key, "/api/console/screen?id=nobody"),
        served.get(&key, "/api/console/changes?id=nobody"),
        served.post(&key, "/api/deny", json!({ "id": "nobody" })),
        served.post(&key, "/api/rollback", json!({ "work": { "runs": ["nobody"] } })),
        served.post(&key, "/api/operators/remove", json!({ "name": "nobody" })),
    ];
    for answer in answers {
        let fault = answer.is(400);
        let message = fault["message"].as_str().unwrap();
        assert!(message.contains("nobody") && !message.contains('/'), "{fault}");
        assert_eq!(fault["hint"], Value::Null, "{fault}");
    }
    let here = served.world.run(["show", "nobody"]).exits(2);
    here.says(served.world.state.to_str().unwrap()).says("`belay log`");
}

#[test]
fn the_status_does_not_say_where_the_state_folder_is() {
    let served = crate::served::standard();
    let (key, state) = (served.operator("ops", "view").key, served.world.state.to_str().unwrap());
    let status = served.get(&key, "/api/status").is(200);
    assert_eq!(status["deployments"][0]["name"], "acme");
    assert!(!status.to_string().contains(state), "{status}");
    assert_eq!(served.world.json(["status"])["state"], state);
}

#[test]
fn a_removed_operator_loses_their_key_login_and_tokens_on_every_server_at_once() {
    let first = crate::served::standard();
    let second = Served::start(first.world.clone(), &[]);
    let (admin, key) =
        (first.operator("admin", "administer").key, first.operator("ci", "issue").key);
    let token = first.post(&key, "/api/tokens", json!({ "agent": "bot" })).is(200)["token"].take();
    let (cookie, csrf) = crate::guards::log_in(&first, &key);
    let with_login = || -> Answer {
        second.send("GET /api/me", &[("cookie", &cookie), ("x-belay-csrf", &csrf)], "")
    };
    with_login().is(200);
    second.echo(token.as_str().unwrap()).is(200);

    first.post(&admin, "/api/operators/remove", json!({ "name": "ci" })).is(200);
    second.get(&key, "/api/me").is(401);
    with_login().is(401);
    second.echo(token.as_str().unwrap()).is(401);
}
