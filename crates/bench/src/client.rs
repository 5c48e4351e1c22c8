//! A light, blocking MCP client. Requests are written out before the clock starts, and replies
//! are checked after it stops.

pub mod http;

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

/// Long enough for a debug build to compile a Python component on a busy machine.
const PATIENCE: Duration = Duration::from_secs(600);
/// Some servers list a tool only once they have compiled it.
const LISTING_PATIENCE: Duration = Duration::from_secs(120);

const REVISION: &str = "2025-06-18";
const INITIALIZED: &str = r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#;

fn hello() -> String {
    let client = json!({ "name": "belay-bench", "version": env!("CARGO_PKG_VERSION") });
    json!({ "protocolVersion": REVISION, "capabilities": {}, "clientInfo": client }).to_string()
}

fn request(id: u64, method: &str, params: &str) -> String {
    format!("{{\"jsonrpc\":\"2.0\",\"id\":{id},\"method\":\"{method}\",\"params\":{params}}}\n")
}

fn status_bytes(server: &Child, field: &str) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.id()))
        .context("memory is measured through Linux's /proc")?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    Ok(kib.context("the server has ended")?.trim().parse::<f64>()? * 1024.0)
}

/// A call, and the result that it must give.
#[derive(Clone)]
pub struct Exchange {
    params: String,
    expected: Option<Value>,
}

impl Exchange {
    pub fn new(tool: &str, arguments: Value, expected: Option<Value>) -> Self {
        Self { params: json!({ "name": tool, "arguments": arguments }).to_string(), expected }
    }

    pub fn asking_for_progress(&self) -> Self {
        let params = self.params.replacen('{', r#"{"_meta":{"progressToken":1},"#, 1);
        Self { params, ..self.clone() }
    }

    fn check(&self, reply: &Reply) -> Result<Value> {
        let result = reply.result()?;
        if let Some(expected) = &self.expected {
            ensure!(result == *expected, "the result was {result}, and not {expected}");
        }
        Ok(result)
    }
}

/// The server sent nothing for as long as the client would wait.
#[derive(Debug)]
pub struct Silence(pub Duration);

impl fmt::Display for Silence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "no reply in {} s", self.0.as_secs())
    }
}

impl std::error::Error for Silence {}

pub struct Reply {
    id: u64,
    pub line: String,
}

impl Reply {
    fn body(&self) -> Result<Value> {
        let mut message: Value = serde_json::from_str(&self.line)?;
        let body = message.get_mut("result").map(Value::take);
        body.with_context(|| format!("the server answered {}", self.line.trim()))
    }

    /// Whether it is an error, and what it holds.
    fn content(&self) -> Result<(bool, Value)> {
        let body = self.body()?;
        let text = body.pointer("/content/0/text").and_then(Value::as_str).unwrap_or_default();
        let content = body
            .get("structuredContent")
            .cloned()
            .or_else(|| serde_json::from_str(text).ok().filter(|value: &Value| value.is_object()));
        Ok((body.get("isError") == Some(&json!(true)), content.unwrap_or_else(|| text.into())))
    }

    /// The tool's own value, out of the `result` and `ok` that servers wrap it in.
    fn result(&self) -> Result<Value> {
        let (is_error, mut value) = self.content()?;
        for wrapper in ["result", "ok"] {
            if let Some(inner) = value.get_mut(wrapper) {
                value = inner.take();
            }
        }
        ensure!(!is_error && value.get("err").is_none(), "the call failed: {value}");
        Ok(value)
    }

    /// Fails unless belay refused the call with this code.
    pub fn refused_as(&self, code: &str) -> Result<()> {
        let (is_error, content) = self.content()?;
        let matches = is_error && content.get("code").is_some_and(|given| given == code);
        ensure!(matches, "the reply was {content}, and not `{code}`");
        Ok(())
    }
}

/// A server's stdout, which is waited on for a limited time.
struct Output {
    pipe: ChildStdout,
    patience: Duration,
}

impl Read for Output {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let timeout = Timespec::try_from(self.patience).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], Some(&timeout))? {
            0 => Err(io::ErrorKind::TimedOut.into()),
            _ => self.pipe.read(buffer),
        }
    }
}

pub struct Client {
    server: Child,
    input: ChildStdin,
    output: BufReader<Output>,
    log: std::fs::File,
    next_id: u64,
}

impl Client {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut client = Self::spawn(command)?;
        client.greet()?;
        Ok(client)
    }

    pub fn spawn(command: &mut Command) -> Result<Self> {
        let log = tempfile::tempfile()?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.try_clone()?);
        let mut server =
            command.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
        let input = server.stdin.take().context("the server has no stdin")?;
        let pipe = server.stdout.take().context("the server has no stdout")?;
        let output = BufReader::with_capacity(64 << 10, Output { pipe, patience: PATIENCE });
        Ok(Self { server, input, output, log, next_id: 0 })
    }

    pub fn greet(&mut self) -> Result<()> {
        self.ask("initialize", &hello())?.body()?;
        self.write(&format!("{INITIALIZED}\n"))
    }

    pub fn process_id(&self) -> u32 {
        self.server.id()
    }

    pub fn set_patience(&mut self, patience: Duration) {
        self.output.get_mut().patience = patience;
    }

    pub fn await_tools(&mut self, wanted: &[&str]) -> Result<()> {
        let began = Instant::now();
        loop {
            let list = self.ask("tools/list", "{}")?.body()?;
            let tools = list.get("tools").and_then(Value::as_array).into_iter().flatten();
            let names: Vec<_> = tools.filter_map(|tool| tool.get("name")?.as_str()).collect();
            if wanted.iter().all(|tool| names.contains(tool)) {
                return Ok(());
            }
            let patient = began.elapsed() < LISTING_PATIENCE;
            ensure!(patient, "the server lists {names:?}, and not {wanted:?}.{}", self.log_end());
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    pub fn call(&mut self, exchange: &Exchange) -> Result<Value> {
        exchange.check(&self.ask("tools/call", &exchange.params)?)
    }

    /// Starts a call without waiting for its reply.
    pub fn begin(&mut self, exchange: &Exchange) -> Result<()> {
        let request = self.request("tools/call", &exchange.params);
        self.write(&request)
    }

    /// The seconds that each call takes, one at a time.
    pub fn latencies(&mut self, exchanges: &[Exchange]) -> Result<Vec<f64>> {
        let mut latencies = Vec::with_capacity(exchanges.len());
        self.run_checked(exchanges, |client, requests, replies| {
            for request in requests {
                let began = Instant::now();
                client.write(request)?;
                replies.push(client.reply()?);
                latencies.push(began.elapsed().as_secs_f64());
            }
            Ok(())
        })?;
        Ok(latencies)
    }

    /// Calls a second, with a new one sent for each reply.
    pub fn throughput(&mut self, exchanges: &[Exchange], in_flight: usize) -> Result<f64> {
        self.run_checked(exchanges, |client, requests, replies| {
            let began = Instant::now();
            for (sent, request) in requests.iter().enumerate() {
                if sent >= in_flight {
                    replies.push(client.reply()?);
                }
                client.write(request)?;
            }
            while replies.len() < requests.len() {
                replies.push(client.reply()?);
            }
            Ok(requests.len() as f64 / began.elapsed().as_secs_f64())
        })
    }

    /// Lets `run` send the requests and gather the replies, then checks that each got its own.
    fn run_checked<T>(
        &mut self,
        exchanges: &[Exchange],
        run: impl FnOnce(&mut Self, &[String], &mut Vec<Reply>) -> Result<T>,
    ) -> Result<T> {
        let ids = self.next_id..;
        let requests: Vec<_> =
            exchanges.iter().map(|exchange| self.request("tools/call", &exchange.params)).collect();
        let mut replies = Vec::with_capacity(requests.len());
        let measured = run(self, &requests, &mut replies)?;
        replies.sort_by_key(|reply| reply.id);
        for ((id, exchange), reply) in ids.zip(exchanges).zip(&replies) {
            ensure!(reply.id == id, "in place of a reply to call {id}: {}", reply.line.trim());
            exchange.check(reply)?;
        }
        Ok(measured)
    }

    /// The next reply, passing over notifications.
    pub fn reply(&mut self) -> Result<Reply> {
        #[derive(Deserialize)]
        struct Envelope {
            id: Option<u64>,
            method: Option<IgnoredAny>,
        }
        loop {
            let mut line = String::new();
            match self.output.read_line(&mut line) {
                Ok(0) => bail!("the server ended.{}", self.log_end()),
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                    return Err(Silence(self.output.get_ref().patience).into());
                }
                read => read?,
            };
            match serde_json::from_str(&line) {
                Ok(Envelope { method: Some(_), .. }) => {}
                Ok(Envelope { id: Some(id), .. }) => return Ok(Reply { id, line }),
                _ => bail!("the server printed {line:?}, which is not a reply"),
            }
        }
    }

    /// The server's resident bytes now.
    pub fn memory(&self) -> Result<f64> {
        status_bytes(&self.server, "VmRSS:")
    }

    /// The part of it that no other process can share.
    pub fn own_memory(&self) -> Result<f64> {
        status_bytes(&self.server, "RssAnon:")
    }

    pub fn peak_memory(&self) -> Result<f64> {
        status_bytes(&self.server, "VmHWM:")
    }

    fn ask(&mut self, method: &str, params: &str) -> Result<Reply> {
        let request = self.request(method, params);
        self.write(&request)?;
        self.reply()
    }

    fn request(&mut self, method: &str, params: &str) -> String {
        self.next_id += 1;
        request(self.next_id - 1, method, params)
    }

    fn write(&mut self, line: &str) -> Result<()> {
        let written = self.input.write_all(line.as_bytes());
        written.with_context(|| format!("the server stopped reading.{}", self.log_end()))
    }

    fn log_end(&mut self) -> String {
        let length = self.log.metadata().map_or(0, |metadata| metadata.len());
        let mut end = Vec::new();
        let sought = self.log.seek(io::SeekFrom::Start(length.saturating_sub(2000)));
        match sought.and_then(|_| self.log.read_to_end(&mut end)) {
            Ok(1..) => format!(" It logged:\n{}", String::from_utf8_lossy(&end)),
            _ => String::new(),
        }
    }
}

impl Drop for Client {
    /// By force, since a server with a spinning call may never notice that its stdin has closed.
    fn drop(&mut self) {
        drop(self.server.kill());
        drop(self.server.wait());
    }
}
