//! Nodes that share one agent and one budget, on a PostgreSQL of the benchmark's own.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use belay_testkit::Postgres;
use serde_json::{Value, json};

use super::pair;
use crate::Bench;
use crate::belay::{AGENT, Deployment, RUN, Source, echoes};
use crate::client::{Client, Exchange};
use crate::measure::{Unit, alternate, median, p99};
use crate::report::Line;

/// The processor time that the server's connections have used.
fn database_seconds(server: &Postgres) -> f64 {
    let nanoseconds = |pid: &str| {
        let times = std::fs::read_to_string(format!("/proc/{pid}/schedstat")).ok()?;
        times.split(' ').next()?.parse::<f64>().ok()
    };
    server
        .sql("postgres", "SELECT pid FROM pg_stat_activity")
        .lines()
        .filter_map(nanoseconds)
        .sum::<f64>()
        / 1e9
}

/// Calls a second of all the nodes together.
fn together(nodes: &mut [Client], each: &[Exchange]) -> Result<f64> {
    let (start, calls) = (Instant::now(), nodes.len() * each.len());
    std::thread::scope(|scope| {
        let running: Vec<_> =
            nodes.iter_mut().map(|node| scope.spawn(|| node.throughput(each, 32))).collect();
        running
            .into_iter()
            .try_for_each(|node| node.join().map_err(|_| anyhow!("a client failed"))?.map(drop))
    })?;
    Ok(calls as f64 / start.elapsed().as_secs_f64())
}

fn kill_seconds(deployment: &Deployment, nodes: &mut [Client]) -> Result<f64> {
    let sleep = Exchange::new("probe_sleep", json!({ "milliseconds": 20_000 }), None);
    nodes.iter_mut().try_for_each(|node| (0..16).try_for_each(|_| node.begin(&sleep)))?;
    let running = || {
        let (_, status) = deployment.json(&["status"])?;
        status
            .pointer("/deployments/0/running")
            .and_then(Value::as_array)
            .map(Vec::len)
            .context("no status")
    };
    let start = Instant::now();
    while running()? < nodes.len() * 16 {
        ensure!(start.elapsed().as_secs() < 10, "the calls did not start");
    }
    let (seconds, _) = deployment.run(&["kill"])?;
    nodes
        .iter_mut()
        .try_for_each(|node| (0..16).try_for_each(|_| node.reply()?.refused_as("stopped")))?;
    deployment.run(&["resume", "--yes"]).map(|_| seconds)
}

pub fn fleet(bench: &Bench) -> Result<Vec<Line>> {
    let server = Postgres::start("the fleet's rows").context("PostgreSQL is not installed")?;
    let plugins = [
        ("echo", Source::Bytes(belay_plugins::ECHO)),
        ("probe", Source::Bytes(belay_plugins::PROBE)),
    ];
    let (deployment, alone) =
        (Deployment::new(bench, &plugins, "", "")?, Deployment::with_echo(bench, "")?);
    deployment.move_to(&server.url("postgres"))?;
    let node = |number: usize| {
        let mut command = deployment.command(&["mcp", AGENT, "--run", RUN]);
        Client::start(
            command.env("BELAY_STATE", deployment.work().with_file_name(format!("node-{number}"))),
        )
    };

    let one_by_one = echoes("echo_echo", bench.size(1000, 50));
    let latency = |client: &mut Client| Ok(median(&client.latencies(&one_by_one)?));
    let [shared, local] =
        pair(alternate(bench.rounds(), &mut [node(0)?, alone.serve()?], latency)?)?;
    let mut lines = vec![Line::against(
        "fleet: echo, one at a time",
        Unit::Seconds,
        shared,
        ("on SQLite", local),
    )];

    let (mut nodes, each) = (Vec::new(), echoes("echo_echo", bench.size(5000, 100)));
    for count in [1, 2, 4] {
        while nodes.len() < count {
            nodes.push(node(nodes.len())?);
        }
        together(&mut nodes, &one_by_one)?;
        let before = database_seconds(&server);
        let rates =
            (0..bench.rounds()).map(|_| together(&mut nodes, &each)).collect::<Result<Vec<_>>>()?;
        let cost = (database_seconds(&server) - before) / (rates.len() * count * each.len()) as f64;
        lines.push(Line::own(
            format!("fleet of {count}: echo, 32 in flight on each"),
            Unit::PerSecond,
            median(&rates),
        ));
        lines.push(Line::own(
            format!("fleet of {count}: database processor time for a call"),
            Unit::Seconds,
            cost,
        ));
    }
    let kills = (0..bench.size(30, 2))
        .map(|_| kill_seconds(&deployment, &mut nodes))
        .collect::<Result<Vec<_>>>()?;
    lines.push(Line::against(
        "fleet of 4: `belay kill` of 64 calls, p99",
        Unit::Seconds,
        p99(&kills),
        ("median", median(&kills)),
    ));
    Ok(lines)
}
