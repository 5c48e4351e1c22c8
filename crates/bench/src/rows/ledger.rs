//! What budgets, a long run and the audit trail cost.

use anyhow::{Context, Result};
use belay_testkit::Postgres;
use serde_json::{Value, json};

use super::pair;
use crate::Bench;
use crate::belay::{AGENT, Deployment, Source, WORK_MOUNT, echoes};
use crate::client::{Client, Exchange};
use crate::measure::{Unit, alternate, median};
use crate::report::Line;

/// Ten budgets that each count every call, and that none can spend.
fn budget_entries() -> impl Iterator<Item = String> {
    ["day", "run", "minute", "hour", "month"].into_iter().flat_map(|window| {
        ["calls = 1000000000", "time = \"1000h\""]
            .map(|limit| format!("[[budgets]]\nagent = \"{AGENT}\"\nper = \"{window}\"\n{limit}\n"))
    })
}

pub fn budgets(bench: &Bench) -> Result<Line> {
    let mut contestants = Vec::new();
    for count in [10, 1] {
        let config: String = budget_entries().take(count).collect();
        let deployment = Deployment::with_echo(bench, &config)?;
        contestants.push((deployment.serve()?, deployment));
    }
    let exchanges = echoes("echo_echo", bench.size(5000, 200));
    let [ten, one] = pair(alternate(bench.rounds(), &mut contestants, |(client, _)| {
        Ok(median(&client.latencies(&exchanges)?))
    })?)?;
    Ok(Line::against("echo with ten budgets", Unit::Seconds, ten, ("with one", one)))
}

/// Makes `thousands` thousand calls.
fn echo_at_length(client: &mut Client, thousands: usize) -> Result<()> {
    let exchanges = echoes("echo_echo", 1000);
    (0..thousands).try_for_each(|_| client.throughput(&exchanges, 32).map(drop))
}

pub fn memory(bench: &Bench) -> Result<Vec<Line>> {
    let builtins = [("files", Source::Builtin), ("fetch", Source::Builtin)];
    let deployment = Deployment::new(bench, &builtins, WORK_MOUNT, "")?;
    let idle = || {
        let mut client = deployment.serve()?;
        client.await_tools(&["files_list-directory", "fetch_page"])?;
        client.call(&Exchange::new("files_list-directory", json!({}), None))?;
        // Not a URL, so fetch is loaded and run, and sends nothing.
        client.begin(&Exchange::new("fetch_page", json!({ "url": "" }), None))?;
        client.reply()?.refused_as("tool-error")?;
        anyhow::Ok((client.memory()?, client.own_memory()?))
    };
    let ((compiling, _), (cached, own)) = (idle()?, idle()?);

    let thousands: usize = bench.size(1000, 2);
    let deployment = Deployment::with_echo(bench, "")?;
    let mut client = deployment.serve()?;
    let first = thousands.div_ceil(10);
    echo_at_length(&mut client, first)?;
    let early = (format!("after {}", first * 1000), client.memory()?);
    echo_at_length(&mut client, thousands - first)?;

    let title = "memory, idle after a call to each built-in plugin";
    Ok(vec![
        Line::against(title, Unit::Bytes, cached, ("with a cold cache", compiling)),
        Line::own("of that, the process's own", Unit::Bytes, own),
        Line::against(
            format!("memory after {} calls", thousands * 1000),
            Unit::Bytes,
            client.memory()?,
            (&early.0, early.1),
        ),
    ])
}

/// The commands whose job is every record.
pub fn audit(bench: &Bench) -> Result<Vec<Line>> {
    let deployment = Deployment::with_echo(bench, "")?;
    echo_at_length(&mut deployment.serve()?, bench.size(500, 2))?;
    let (_, report) = deployment.json(&["audit", "verify"])?;
    let records = count_records(&report)
        .with_context(|| format!("`audit verify` gave no count of records: {report}"))?;
    let line = |name: &str, seconds: f64| {
        Line::own(
            format!("`{name}` of {records} records"),
            Unit::PerSecond,
            records as f64 / seconds,
        )
    };
    let (mut verifying, mut exporting) = (Vec::new(), Vec::new());
    for round in 0..bench.rounds() {
        verifying.push(deployment.run(&["audit", "verify"])?.0);
        exporting
            .push(deployment.run(&["audit", "export", "--output", &format!("{round}.jsonl")])?.0);
    }
    let mut lines =
        vec![line("audit verify", median(&verifying)), line("audit export", median(&exporting))];
    if let Some(server) = Postgres::start("the time of `migrate`") {
        lines.push(line("migrate", deployment.move_to(&server.url("postgres"))?));
    }
    Ok(lines)
}

/// The `records` in a report, however deeply it is wrapped.
fn count_records(report: &Value) -> Option<u64> {
    match report {
        Value::Array(items) => items.iter().find_map(count_records),
        Value::Object(members) => {
            let here = members.get("records").and_then(Value::as_u64);
            here.or_else(|| members.values().find_map(count_records))
        }
        _ => None,
    }
}
