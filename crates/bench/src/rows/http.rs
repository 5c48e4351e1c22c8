//! `belay serve`: calls beside Wassette's HTTP transport, and many clients at once.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use belay_plugins::ECHO;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};

use super::pair;
use crate::Bench;
use crate::belay::{AGENT, Deployment, echoes};
use crate::client::Exchange;
use crate::client::http::{Listening, Session, run};
use crate::measure::{Unit, alternate, median};
use crate::peers::{Job, Server};
use crate::report::Line;

const CONNECTIONS: usize = 32;

/// The limit on a token's rate is still checked, but is set above what can be reached. Logging is
/// as quiet as the peer's.
pub fn serve(deployment: &Deployment) -> Result<Listening> {
    let mut command = deployment.command(&["serve", "--rate", "10000000"]);
    Listening::start(command.env("BELAY_LOG", "error"), "--listen")
}

/// Runs a command that prints a token or a key.
pub fn credential(deployment: &Deployment, arguments: &[&str]) -> Result<String> {
    let issued = deployment.json(arguments)?.1;
    Ok(issued.get("token").and_then(Value::as_str).context("no token was printed")?.to_owned())
}

fn token(deployment: &Deployment) -> Result<String> {
    credential(deployment, &["token", "issue", AGENT])
}

struct Contestant {
    sessions: Vec<Session>,
    tool: &'static str,
    _server: Listening,
}

impl Contestant {
    fn new(server: Listening, token: Option<&str>, tool: &'static str) -> Result<Self> {
        server.connect(token)?.await_tool(tool)?;
        let sessions = (0..CONNECTIONS).map(|_| server.connect(token)).collect::<Result<_>>()?;
        Ok(Self { sessions, tool, _server: server })
    }
}

/// Many clients ask for progress with every call.
pub fn progress(bench: &Bench) -> Result<Vec<Line>> {
    let deployment = Deployment::with_echo(bench, "")?;
    let (mut client, server) = (deployment.serve()?, serve(&deployment)?);
    let mut session = [server.connect(Some(&token(&deployment)?))?];
    let plain = echoes("echo_echo", bench.size(2000, 100));
    let asking = plain.iter().map(Exchange::asking_for_progress).collect();
    let mut calls: [Vec<_>; 2] = [asking, plain];
    let on_stdio = alternate(bench.rounds(), &mut calls, |it| Ok(median(&client.latencies(it)?)))?;
    let over_http =
        alternate(bench.rounds(), &mut calls, |it| Ok(median(&run(&mut session, it)?.0)))?;
    let line = |(way, figures)| {
        let ([asking, plain], title) =
            (pair(figures)?, format!("echo that asks for progress, {way}"));
        Ok(Line::against(title, Unit::Seconds, asking, ("without", plain)))
    };
    [("on stdio", on_stdio), ("over HTTP", over_http)].into_iter().map(line).collect()
}

pub fn echo(bench: &Bench) -> Result<Vec<Line>> {
    let (deployment, home) = (Deployment::with_echo(bench, "")?, tempfile::tempdir()?);
    let token = token(&deployment)?;
    let mut contestants = vec![Contestant::new(serve(&deployment)?, Some(&token), "echo_echo")?];
    if let Some(binary) = &bench.wassette {
        let job =
            Job { components: &[ECHO], functions: &["echo"], needs_files: false, suits_act: false };
        let mut command = job.wassette(binary, &home, "serve")?;
        let server = Listening::start(command.arg("--streamable-http"), "--bind-address")?;
        contestants.push(Contestant::new(server, None, "echo")?);
    }
    let latencies =
        alternate(bench.rounds(), &mut contestants, |Contestant { sessions, tool, .. }| {
            let first = sessions.get_mut(..1).unwrap_or_default();
            Ok(median(&run(first, &echoes(tool, bench.size(2000, 100)))?.0))
        })?;
    let rates =
        alternate(bench.rounds(), &mut contestants, |Contestant { sessions, tool, .. }| {
            let calls = bench.size(10_000, 500);
            Ok(calls as f64 / run(sessions, &echoes(tool, calls))?.1)
        })?;
    let line = |title: &str, unit, figures: Vec<f64>| {
        let figures =
            [Server::Belay, Server::Wassette].into_iter().zip(figures.into_iter().map(Ok));
        Line::Beside { title: title.into(), unit, figures: figures.collect() }
    };
    Ok(vec![
        line("echo over HTTP, one at a time, median", Unit::Seconds, latencies),
        line("echo over HTTP, 32 connections", Unit::PerSecond, rates),
    ])
}

fn await_running(deployment: &Deployment, count: usize) -> Result<()> {
    let began = Instant::now();
    loop {
        let status = deployment.json(&["status"])?.1;
        let running =
            status.pointer("/deployments/0/running").and_then(Value::as_array).map(Vec::len);
        if running == Some(count) {
            return Ok(());
        }
        ensure!(began.elapsed() < Duration::from_secs(20), "{running:?} of {count} calls run");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Each client has a token, a session, a stream of notifications and a connection for its calls.
pub fn clients(bench: &Bench) -> Result<Vec<Line>> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let count = bench.size(1000, 50);
    let deployment = Deployment::with_probe(bench, "")?;
    let tokens = (0..count).map(|_| token(&deployment)).collect::<Result<Vec<_>>>()?;
    let server = serve(&deployment)?;
    let mut sessions =
        tokens.iter().map(|token| server.connect(Some(token))).collect::<Result<Vec<_>>>()?;
    let _streams = sessions.iter().map(Session::listen).collect::<Result<Vec<_>>>()?;
    let idle = server.memory()?;

    let sleep = Exchange::new("probe_sleep", json!({ "milliseconds": 3_600_000 }), None);
    let (mut kills, mut busy) = (Vec::new(), 0.0_f64);
    for _ in 0..bench.size(20, 2) {
        sessions.iter_mut().try_for_each(|session| session.begin(&sleep))?;
        await_running(&deployment, count)?;
        busy = busy.max(server.memory()?);
        kills.push(deployment.run(&["kill", "--reason", "benchmark"])?.0);
        sessions.iter_mut().try_for_each(|session| session.reply()?.refused_as("stopped"))?;
        deployment.run(&["resume", "--reason", "benchmark", "--yes"])?;
    }
    let (slowest, typical) = (kills.iter().copied().fold(0.0, f64::max), median(&kills));
    let title = format!("`belay kill`, {count} clients each in a call, slowest of {}", kills.len());
    Ok(vec![
        Line::against(
            format!("memory, {count} clients over HTTP each in a call"),
            Unit::Bytes,
            busy,
            ("when they are idle", idle),
        ),
        Line::against(title, Unit::Seconds, slowest, ("at the median", typical)),
    ])
}
