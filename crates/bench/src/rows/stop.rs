//! How promptly calls end, when they are killed and when their time is up.

use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};

use crate::Bench;
use crate::belay::{Deployment, script};
use crate::client::Client;
use crate::measure::{Unit, median, p99};
use crate::mock::Mock;
use crate::report::Line;

const PROCESSES: usize = 4;
const CALLS_IN_EACH: usize = 16;

type Step = (&'static str, Value);

fn get(mock: &Mock, path: &str) -> Step {
    ("request", json!({ "method": "GET", "url": mock.url(path) }))
}

/// The three ways never to end: spinning, sleeping and waiting on a server.
fn endless_steps(mock: &Mock) -> impl Iterator<Item = Step> {
    [("spin", Value::Null), ("sleep", json!(3_600_000)), get(mock, "/stall")].into_iter().cycle()
}

pub fn kill(bench: &Bench, title: &str) -> Result<Vec<Line>> {
    let mock = Mock::start()?;
    let deployment = Deployment::with_probe(bench, &mock.grant())?;
    let mut clients = (0..PROCESSES).map(|_| deployment.serve()).collect::<Result<Vec<_>>>()?;
    let (mut until_return, mut until_stopped) = (Vec::new(), Vec::new());
    for _ in 0..bench.size(100, 3) {
        // Each call makes one request, by which the mock knows that it is running.
        let running = mock.requests() + PROCESSES * CALLS_IN_EACH;
        for client in &mut clients {
            for step in endless_steps(&mock).take(CALLS_IN_EACH) {
                let announcement = (step.0 != "request").then(|| get(&mock, "/running"));
                client.begin(&script(announcement.into_iter().chain([step]).collect(), None))?;
            }
        }
        let began = Instant::now();
        while mock.requests() < running {
            if began.elapsed() > Duration::from_secs(20) {
                let missing = running - mock.requests();
                bail!("{missing} calls did not start. {}", early_reply(&mut clients));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        // For the last replies to reach their calls, which then spin or sleep.
        std::thread::sleep(Duration::from_millis(100));

        let (seconds, killed) = deployment.json(&["kill", "--reason", "benchmark"])?;
        let microseconds = killed.get("microseconds").and_then(Value::as_f64);
        until_return.push(seconds);
        until_stopped.push(microseconds.context("the kill gave no time")? / 1e6);
        for client in &mut clients {
            (0..CALLS_IN_EACH).try_for_each(|_| client.reply()?.refused_as("stopped"))?;
        }
        deployment.run(&["resume", "--reason", "benchmark", "--yes"])?;
    }
    let line = |(what, seconds): (&str, Vec<f64>)| {
        let title = format!("{title}, 64 calls in 4 processes, {what}, p99 of {}", seconds.len());
        Line::against(title, Unit::Seconds, p99(&seconds), ("at the median", median(&seconds)))
    };
    Ok([("until it returns", until_return), ("until all is still", until_stopped)].map(line).into())
}

pub fn kill_on_busy_disk(bench: &Bench) -> Result<Vec<Line>> {
    let (file, block, done) = (tempfile::tempfile()?, vec![1; 64 << 20], AtomicBool::new(false));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            while !done.load(Relaxed) {
                file.write_all_at(&block, 0).and_then(|()| file.sync_data())?;
            }
            Ok(())
        });
        let lines = kill(bench, "`belay kill` on a busy disk");
        done.store(true, Relaxed);
        writer.join().unwrap_or_else(|_| Err(anyhow!("the writer failed"))).and(lines)
    })
}

/// What a server has said of a call that should still be running.
fn early_reply(clients: &mut [Client]) -> String {
    let mut replies = clients.iter_mut().filter_map(|client| {
        client.set_patience(Duration::ZERO);
        Some(format!("One was answered {}", client.reply().ok()?.line.trim()))
    });
    replies.next().unwrap_or_default()
}

/// As the client sees it, so the way there and back counts as overshoot too.
pub fn deadline(bench: &Bench) -> Result<Line> {
    const LIMIT: Duration = Duration::from_millis(100);
    let mock = Mock::start()?;
    let profile = format!("{}[limits]\ntime = \"{}ms\"\n", mock.grant(), LIMIT.as_millis());
    let deployment = Deployment::with_probe(bench, &profile)?;
    let mut client = deployment.serve()?;
    client.call(&script(vec![], Some(json!([]))))?;
    let mut overshoots = Vec::new();
    for step in endless_steps(&mock).take(bench.size(300, 6)) {
        let exchange = script(vec![step], None);
        let began = Instant::now();
        client.begin(&exchange)?;
        let reply = client.reply()?;
        overshoots.push(began.elapsed().as_secs_f64() - LIMIT.as_secs_f64());
        reply.refused_as("timeout")?;
    }
    let title = format!("a deadline is overshot by, p99 of {}", overshoots.len());
    Ok(Line::against(
        title,
        Unit::Seconds,
        p99(&overshoots),
        ("at the median", median(&overshoots)),
    ))
}
