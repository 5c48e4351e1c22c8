//! Input past the limits of `docs/limits.md` is refused by a process whose memory is capped.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use belay_testkit::{Mock, PATIENCE, Ran, Running, World, world};
use serde_json::{Value, json};

use crate::script;

const MIB: u64 = 1 << 20;
const CAP: u64 = 128 * MIB;
/// The size of a stream that is sent to its end.
const FLOOD: u64 = 4 * CAP;

const TOO_MANY_VALUES: &str = "may hold 1048576 values";

/// `belay` and the words of `line`, in a process that cannot allocate more than [`CAP`].
fn capped(world: &World, line: &str) -> Command {
    let limited = format!("ulimit -c 0 && ulimit -d {} && exec \"$0\" \"$@\"", CAP >> 10);
    let mut command = Command::new("/bin/sh");
    command.args(["-c", &limited]).arg(&world.belay).args(line.split(' '));
    command.current_dir(&world.root).env_clear().env("BELAY_STATE", &world.state);
    // Stacks count too, so the number of threads must not follow the number of cores.
    command.env("TOKIO_WORKER_THREADS", "2");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run(world: &World, line: &str) -> Ran {
    capped(world, line).output().unwrap().into()
}

/// The standard world, with the probe compiled, since the compiler would inherit the cap.
fn ready() -> World {
    let world = world!().standard("");
    world.call("bot", "probe_echo", json!({ "text": "" })).ok();
    world
}

/// Zeros that take no room on the disk.
fn sparse(world: &World, path: &str, size: u64) {
    std::fs::File::create(world.path(path)).unwrap().set_len(size).unwrap();
}

fn nested(levels: usize) -> String {
    "[".repeat(levels) + &"]".repeat(levels)
}

/// 3 MiB of JSON, which would take several times the cap once parsed.
fn many_values() -> String {
    format!("[{}0]", (nested(100) + ",").repeat(15_000))
}

#[test]
fn the_cap_binds() {
    let world = world!();
    // It is within the limit on plugins, so it is read whole.
    sparse(&world, "large.wasm", CAP + MIB);
    world.run(["inspect", "large.wasm"]).exits(2).says("not WebAssembly");
    run(&world, "inspect large.wasm").exits(-1).says("memory allocation");
}

#[test]
fn a_file_that_is_huge_or_endless_is_not_read_whole() {
    let world = ready();
    sparse(&world, "huge.toml", 64 * CAP);
    sparse(&world, "huge.wasm", 64 * CAP);
    world.write("small.pem", "");
    let mock = Mock::answering("");
    let remote = format!("status --server {}", mock.url(""));
    world.write("key", "belay_operator_key");
    let serve = "serve --listen 127.0.0.1:0";
    let review = "review bot --reviewer ann --threat-model";
    for (line, status, words) in [
        ("call bot probe_echo @/dev/zero", 2, "larger than 16 MiB"),
        ("call bot probe_echo -", 2, "larger than 16 MiB"),
        ("check --config huge.toml", 2, "larger than 4 MiB"),
        ("run probe.wasm echo --profile huge.toml", 2, "larger than 4 MiB"),
        ("add probe.wasm --name new --policy /dev/zero", 2, "larger than 256 KiB"),
        ("inspect huge.wasm", 2, "the limit is 268435456"),
        ("inspect /dev/zero", 2, "not a regular file"),
        ("audit verify /dev/zero", 1, "record 1 is not a line of an export"),
        ("audit verify --checkpoint huge.toml", 2, "expected value at line 1"),
        ("audit verify --checkpoint /dev/zero", 2, "expected value at line 1"),
        (&format!("{review} huge.toml"), 2, "larger than 64 MiB"),
        (&format!("{remote} --token-file /dev/zero"), 2, "larger than 4 MiB"),
        (&format!("{remote} --token-file key --ca-file /dev/zero"), 2, "larger than 4 MiB"),
        (&format!("{serve} --tls-cert /dev/zero --tls-key small.pem"), 2, "larger than 4 MiB"),
        (&format!("{serve} --tls-cert small.pem --tls-key /dev/zero"), 2, "larger than 4 MiB"),
    ] {
        let endless = std::fs::File::open("/dev/zero").unwrap();
        let ran = Ran::from(capped(&world, line).stdin(endless).output().unwrap());
        ran.says(words).exits(status);
    }
    assert!(mock.received().is_empty());
}

#[test]
fn arguments_that_are_too_deep_or_too_many_are_refused() {
    let world = world!().standard("");
    let objects = format!("{}0{},", "{\"\":".repeat(100), "}".repeat(100)).repeat(11_000);
    for (steps, words) in [
        (nested(127), "recursion limit"),
        (nested(500_000), "recursion limit"),
        (many_values(), TOO_MANY_VALUES),
        (json!(format!("[{objects}0]")).to_string(), TOO_MANY_VALUES),
    ] {
        world.write("args.json", format!("{{\"steps\":{steps}}}"));
        let ran = run(&world, "call bot probe_script @args.json --json");
        ran.exits(2).says(words).refused("bad-arguments");
    }
}

#[test]
fn what_is_inside_a_string_is_not_counted_as_values() {
    let (world, text) = (ready(), format!("\\\"{}\\", ",".repeat(1 << 20)).repeat(2));
    world.write("args.json", json!({ "text": text }).to_string());
    assert!(run(&world, "call bot probe_echo @args.json").result() == text);
}

#[test]
fn arguments_at_the_limit_on_nesting_leave_the_ledger_readable() {
    let world = world!().standard("");
    for levels in [63, 126] {
        let line = format!("call bot probe_echo {{\"text\":{}}} --json", nested(levels));
        run(&world, &line).says("expected a string").refused("bad-arguments");
    }
    run(&world, "audit verify").ok();
    assert_eq!(world.records("call").len(), 2);
}

#[test]
fn a_key_that_the_parser_reserves_is_refused_however_it_is_spelt() {
    let world = ready();
    let mut client = world.mcp(&["bot"]);
    let arguments = json!({ "$serde_json::private::RawValue": "x" });
    let id = client.begin("probe_echo", arguments.clone());
    assert!(client.response(id)["error"]["message"].to_string().contains("no key may start"));
    let escaped = r#"{ "\u0024serde_json::private::RawValue": "[]" }"#;
    for given in [escaped.to_owned(), json!({ "steps": escaped }).to_string()] {
        world.run(["call", "bot", "probe_script", &given]).exits(2).says("no key may start");
    }
    world.run(["audit", "verify"]).ok();
}

#[test]
fn config_past_a_limit_is_refused_in_a_few_lines() {
    let rule =
        |when: &str| format!("[[rules]]\ntool = 'probe_echo'\naction = 'block'\nwhen = [{when}]\n");
    let regex = "(".repeat(10_000) + &")".repeat(10_000);
    for (file, text, words) in [
        ("belay.toml", format!("a = {}", nested(81)), "recursion depth"),
        ("belay.toml", format!("a = {}", nested(100_000)), "recursion depth"),
        ("belay.toml", "a.".repeat(100_000) + "a = 1", "recursion depth"),
        ("work.toml", format!("a = {}", "{a = ".repeat(50_000)), "recursion depth"),
        ("belay.toml", " ".repeat(100_000) + "far = 1", "unknown key `far`"),
        ("belay.toml", rule(&"{ arg = '/text', glob = '*' },".repeat(65)), "64 conditions"),
        ("belay.toml", rule(&format!("{{ arg = '{}', glob = '*' }}", "/a".repeat(65))), "1 to 64"),
        ("belay.toml", rule(&format!("{{ arg = '/text', regex = '{regex}' }}")), "(250)"),
        ("belay.toml", "[approvals]\nexpiry = '1000 years'".into(), "100 years"),
    ] {
        let world = world!().standard("");
        world.append(file, &text);
        let ran = run(&world, "check").exits(2).says(file).says(words);
        assert!(ran.stderr.len() < 8192, "{words}: {} bytes", ran.stderr.len());
    }
}

#[test]
fn an_endless_secret_or_certificate_lets_no_request_out() {
    let mock = Mock::answering("");
    for (file, text, words) in [
        ("work.toml", "headers = { X-Key = '${file:/dev/zero}' }", "larger than 1 MiB"),
        ("work.toml", "[env]\nKEY = '${file:/dev/zero}'", "larger than 1 MiB"),
        ("belay.toml", "[network]\nextra_ca = '/dev/zero'", "larger than 4 MiB"),
    ] {
        let world = ready();
        world.write("work.toml", format!("[[http]]\nurl = '{}'\n", mock.url("/")));
        world.append(file, text);
        world.write("args.json", script(&[("download", json!(mock.url("/")))]).to_string());
        let ran = run(&world, "call bot probe_script @args.json").says(words);
        assert!(ran.status > 0 && mock.received().is_empty(), "{ran:?}");
    }
}

#[test]
fn a_wassette_policy_cannot_expand_or_nest_without_bound() {
    let world = world!().standard("");
    let level = |n: usize| format!("l{n}: &l{n} [{}]\n", format!("*l{},", n - 1).repeat(10));
    let laughs = format!("l0: &l0 ha\n{}", (1..20).map(level).collect::<String>());
    for (yaml, words) in [
        (laughs, "YAML alias"),
        (nested(33), "nested too deeply"),
        (nested(100_000), "recursion limit"),
        ("- ".repeat(100_000), "nested too deeply"),
        (format!("[{}]", "0,".repeat(1 << 20)), "larger than 256 KiB"),
    ] {
        world.write("policy.yaml", yaml);
        run(&world, "add probe.wasm --name new --policy policy.yaml").exits(2).says(words);
    }
}

const COMPONENT_HEADER: &[u8] = b"\0asm\x0d\0\x01\0";

/// The start of a component whose one section has this id and size.
fn before_section(id: u8, size: usize) -> Vec<u8> {
    let leb128 = (0..5).map(|at| (size >> (7 * at)) as u8 & 0x7f | if at < 4 { 0x80 } else { 0 });
    COMPONENT_HEADER.iter().copied().chain([id]).chain(leb128).collect()
}

/// A component that exports a function under each name. It takes a type that is `levels` deep,
/// with `width` copies of each level in the next.
fn exporting(names: impl IntoIterator<Item = String>, levels: usize, width: usize) -> Vec<u8> {
    let level = |n| format!("(type $t{} (tuple {}))", n + 1, format!("$t{n} ").repeat(width));
    let types: String = (0..levels).map(level).collect();
    let export = |name| format!(r#"(export "{name}" (func $f))"#);
    let exports: String = names.into_iter().map(export).collect();
    let component = format!(
        r#"(component
            (core module $m (memory (export "memory") 1) (func (export "f") (param i32 i32))
                (func (export "realloc") (param i32 i32 i32 i32) (result i32) i32.const 0))
            (core instance $i (instantiate $m))
            (type $t0 u8) {types}
            (func $f (param "value" (list $t{levels})) (canon lift (core func $i "f")
                (memory (core memory $i "memory")) (realloc (core func $i "realloc"))))
            {exports})"#
    );
    wat::parse_str(component).unwrap()
}

#[test]
fn a_plugin_past_a_limit_is_refused_or_its_export_is_skipped() {
    const COMPONENT_SECTION: u8 = 4;
    const TYPE_SECTION: u8 = 7;
    let world = world!();
    let names = |count: usize| (0..count).map(|n| format!("f{n}"));
    let types = |body: Vec<u8>| [before_section(TYPE_SECTION, body.len()), body].concat();
    let instance_types = [b"\x01", &*b"\x42\x01\x01".repeat(500_000), b"\x42\0"].concat();
    let step = before_section(COMPONENT_SECTION, 0).len();
    let wrapper =
        |inside| before_section(COMPONENT_SECTION, inside * step + COMPONENT_HEADER.len());
    let components = (0..100_000).rev().flat_map(wrapper).chain(COMPONENT_HEADER.to_vec());
    for (plugin, status, words) in [
        (types(vec![0; 9 << 20]), 2, "too many to check"),
        (types(instance_types), 2, "nesting is too deep"),
        (components.collect(), 2, "count exceeds limit"),
        (exporting(names(4097), 0, 0), 2, "more than 4096 exports"),
        (exporting(["f".repeat(513)], 0, 0), 0, "at most 512 bytes"),
        (exporting(names(1), 25, 1), 0, "nested more than 24"),
        (exporting(names(1), 16, 2), 0, "too large"),
    ] {
        world.write("plugin.wasm", plugin);
        run(&world, "inspect plugin.wasm").says(words).exits(status);
    }
}

/// Answers `/head` with a header that has no end, and any other path with such a body.
fn endless_server() -> Mock {
    Mock::new(|request, stream| {
        let start = if request.path == "/head" { "x: " } else { "\r\n" };
        let start = format!("HTTP/1.1 200 OK\r\n{start}");
        let _ = io::copy(&mut start.as_bytes().chain(io::repeat(b'x')), stream);
    })
}

#[test]
fn a_server_s_answer_that_is_huge_or_endless_is_not_read_whole() {
    let world = world!();
    world.write("key", "belay_operator_key");
    let status = |mock: &Mock| format!("status --token-file key --server {}", mock.url(""));
    let huge = Mock::new(|_, stream| {
        let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {FLOOD}\r\n\r\n");
        let _ = io::copy(&mut head.as_bytes().chain(io::repeat(b' ').take(FLOOD)), stream);
    });
    run(&world, &status(&huge)).exits(1).says("larger than 256 MiB").says("--limit");
    // With no length to go by it is read up to the limit, which is above the cap.
    world.run(status(&endless_server()).split(' ')).exits(1).says("larger than 256 MiB");
}

#[test]
fn a_request_or_response_past_a_limit_fails_its_call() {
    let (world, mock) = (ready(), endless_server());
    let entry = format!("[[http]]\nurl = '{}'\n", mock.url("/"));
    world.write("work.toml", entry + "[limits]\nresponse_size = '192MiB'");
    let get = |path: &str, headers: Value| {
        ("request", json!({ "method": "GET", "url": mock.url(path), "headers": headers }))
    };
    let long = "a".repeat(64 << 10);
    for (step, code, words) in [
        (get(&format!("/{}", &long[..16 << 10]), json!([])), "blocked", "longer than 16 KiB"),
        (get("/", json!([["x", long]])), "over-limit", "headers"),
        (get("/head", json!([])), "tool-error", "HttpProtocolError"),
        (("download", json!(mock.url("/body"))), "over-limit", "response"),
    ] {
        world.write("args.json", script(&[step]).to_string());
        run(&world, "call bot probe_script @args.json --json").says(words).refused(code);
    }
    let paths: Vec<_> = mock.received().into_iter().map(|request| request.path).collect();
    assert_eq!(paths, ["/head", "/body"]);
}

fn mcp_call(text: &str) -> String {
    let params = format!(r#"{{"name":"probe_echo","arguments":{{"text":{text}}}}}"#);
    format!(r#"{{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{params}}}"#)
}

#[test]
fn mcp_on_stdio_refuses_a_flood_and_serves_the_next_line() {
    let world = world!().standard("");
    let mut child = capped(&world, "mcp bot").stdin(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let mut replies = BufReader::new(child.stdout.take().unwrap()).lines();
    let _server = Running(Some(child));
    let mut ask = |line: &str, padding: u64| -> Value {
        let mut line = line.as_bytes().chain(io::repeat(b' ').take(padding)).chain(&b"\n"[..]);
        io::copy(&mut line, &mut input).unwrap();
        replies.next().unwrap().unwrap().parse().unwrap()
    };
    let ping = |id: &str| format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"ping"}}"#);
    for (line, padding, id, words) in [
        (ping("7"), FLOOD, Value::Null, "at most 16 MiB"),
        (mcp_call(&nested(500_000)), 0, json!(7), "recursion limit"),
        (mcp_call(&many_values()), 0, json!(7), TOO_MANY_VALUES),
        (ping(&many_values()), 0, Value::Null, TOO_MANY_VALUES),
    ] {
        let reply = ask(&line, padding);
        assert!(reply["error"].to_string().contains(words) && reply["id"] == id, "{reply}");
        assert_eq!(ask(&ping("8"), 0)["result"], json!({}));
    }
}

/// Sends `start` and then `padding` spaces, or as many as the server takes, and gives its answer.
fn exchange(host: &str, start: &str, padding: u64) -> String {
    let stream = TcpStream::connect(host).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    let mut answer = Vec::new();
    // A server that refuses a request unread resets the connection after its answer.
    let _ = (&stream).write_all(start.as_bytes());
    let _ = io::copy(&mut io::repeat(b' ').take(padding), &mut &stream);
    let _ = (&stream).read_to_end(&mut answer);
    String::from_utf8(answer).unwrap()
}

#[test]
fn the_server_refuses_a_flood_and_serves_the_next_request() {
    let world = world!().standard("");
    let agent = world.json(["token", "issue", "bot"])["token"].take();
    let operator = world.json(["operator", "add", "ops", "--role", "issue"])["token"].take();
    let mut child = capped(&world, "serve --json --listen 127.0.0.1:0").spawn().unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
    let _server = Running(Some(child));
    let started: Value = output.next().unwrap().unwrap().parse().unwrap();
    let host = started["url"].as_str().unwrap().strip_prefix("http://").unwrap();

    let head = |route: &str, secret: &Value| {
        let bearer = format!("authorization: Bearer {}", secret.as_str().unwrap());
        format!("{route} HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\n{bearer}\r\n")
    };
    let (mcp, call) = (head("POST /mcp", &agent), head("POST /api/call", &agent));
    let (tokens, tools) = (head("POST /api/tokens", &operator), head("GET /api/tools", &agent));
    let sized = |head: &str| format!("{head}content-length: {FLOOD}\r\n\r\n");
    let chunked = |head: &str| format!("{head}transfer-encoding: chunked\r\n\r\n{FLOOD:x}\r\n");
    let with =
        |head: &str, body: &str| format!("{head}content-length: {}\r\n\r\n{body}", body.len());
    let echo = |text: &str| format!(r#"{{"tool":"probe_echo","arguments":{{"text":{text}}}}}"#);
    let context = json!({ "agent": "bot", "context": "c".repeat(17 << 10) }).to_string();
    for (start, padding, status, words) in [
        (format!("{tools}x: "), FLOOD, 431, ""),
        (format!("{tools}{}\r\n", "x: y\r\n".repeat(100)), 0, 431, ""),
        (format!("GET /{}", "a".repeat(1 << 20)), 0, 431, ""),
        (sized(&mcp), FLOOD, 413, "over 16384 KiB"),
        (chunked(&mcp), FLOOD, 413, "over 16384 KiB"),
        (chunked(&call), FLOOD, 413, "over 16384 KiB"),
        (chunked(&tokens), FLOOD, 413, "over 64 KiB"),
        (chunked(&head("POST /mcp", &json!("wrong"))), FLOOD, 401, ""),
        (with(&mcp, &mcp_call(&many_values())), 0, 413, TOO_MANY_VALUES),
        (with(&call, &echo(&many_values())), 0, 413, TOO_MANY_VALUES),
        (with(&call, &echo(&nested(500_000))), 0, 400, "recursion limit"),
        (with(&tokens, &context), 0, 413, "16 KiB"),
        (with(&tokens, r#"{"agent":"bot","ttl":"8d"}"#), 0, 400, ""),
    ] {
        let answer = exchange(host, &start, padding);
        let refused = answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.contains(words);
        assert!(refused, "{start:.300}\n{answer}");
        assert!(exchange(host, &with(&tools, ""), 0).contains("probe_echo"));
    }
}
