//! The same client over streamable HTTP, on loopback. Each connection is a client with a session.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::{
    Exchange, INITIALIZED, LISTING_PATIENCE, PATIENCE, REVISION, Reply, hello, request,
    status_bytes,
};

/// A server that listens on loopback, and is ended when dropped.
pub struct Listening {
    server: Child,
    address: SocketAddr,
}

impl Listening {
    /// `option` is how the command is told its address.
    pub fn start(command: &mut Command, option: &str) -> Result<Self> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        command.args([option, &address.to_string()]).stdin(Stdio::null()).stdout(Stdio::null());
        let mut listening = Self { server: command.spawn()?, address };
        let began = Instant::now();
        while TcpStream::connect(address).is_err() {
            let is_alive = listening.server.try_wait()?.is_none();
            ensure!(is_alive && began.elapsed() < LISTING_PATIENCE, "the server did not listen");
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(listening)
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn connect(&self, token: Option<&str>) -> Result<Session> {
        let bearer = token.map(|token| format!("authorization: Bearer {token}\r\n"));
        let headers = format!(
            "host: {}\r\n{}mcp-protocol-version: {REVISION}\r\naccept: application/json, text/event-stream\r\n",
            self.address,
            bearer.unwrap_or_default(),
        );
        let mut session = Session { stream: open(self.address)?, headers, last_id: 0 };
        session.send("initialize", &hello())?;
        let head = Head::read(&mut session.stream)?;
        head.body(&mut session.stream)?;
        session
            .headers
            .extend(head.get("mcp-session-id").map(|id| format!("mcp-session-id: {id}\r\n")));
        session.post(INITIALIZED)?;
        Head::read(&mut session.stream)?.body(&mut session.stream)?;
        Ok(session)
    }

    /// The seconds that an operator's GET takes, on a connection that is already open.
    pub fn time_get(&self, path: &str, key: &str) -> Result<f64> {
        let (mut stream, host) = (open(self.address)?, self.address);
        let request =
            format!("GET {path} HTTP/1.1\r\nhost: {host}\r\nauthorization: Bearer {key}\r\n\r\n");
        let began = Instant::now();
        stream.get_mut().write_all(request.as_bytes())?;
        Head::read(&mut stream)?.body(&mut stream)?;
        Ok(began.elapsed().as_secs_f64())
    }

    pub fn memory(&self) -> Result<f64> {
        status_bytes(&self.server, "VmRSS:")
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        drop(self.server.kill());
        drop(self.server.wait());
    }
}

type Stream = BufReader<TcpStream>;

fn open(address: SocketAddr) -> Result<Stream> {
    let stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(BufReader::new(stream))
}

fn line(stream: &mut Stream) -> Result<String> {
    let mut line = String::new();
    ensure!(stream.read_line(&mut line)? > 0, "the server closed the connection");
    Ok(line)
}

/// The headers of a response that is a success.
struct Head(Vec<String>);

impl Head {
    fn read(stream: &mut Stream) -> Result<Self> {
        let status = line(stream)?;
        ensure!(status.starts_with("HTTP/1.1 2"), "the server answered {}", status.trim());
        let lines = std::iter::repeat_with(|| line(stream));
        let headers = lines.take_while(|line| !line.as_ref().is_ok_and(|line| line == "\r\n"));
        headers.collect::<Result<_>>().map(Self)
    }

    fn get(&self, wanted: &str) -> Option<&str> {
        let mut headers = self.0.iter().filter_map(|header| header.split_once(':'));
        headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value.trim())
    }

    fn body(&self, stream: &mut Stream) -> Result<String> {
        let mut body = Vec::new();
        if let Some(length) = self.get("content-length") {
            stream.take(length.parse()?).read_to_end(&mut body)?;
            return Ok(String::from_utf8(body)?);
        }
        loop {
            // A server that leaves Nagle's algorithm on would else wait 40 ms for each acknowledgement.
            #[cfg(target_os = "linux")]
            if stream.buffer().is_empty() {
                rustix::net::sockopt::set_tcp_quickack(stream.get_ref(), true)?;
            }
            let size = u64::from_str_radix(line(stream)?.trim(), 16)?;
            stream.take(size).read_to_end(&mut body)?;
            line(stream)?;
            if size == 0 {
                return Ok(String::from_utf8(body)?);
            }
        }
    }
}

pub struct Session {
    stream: Stream,
    headers: String,
    last_id: u64,
}

impl Session {
    fn post(&mut self, body: &str) -> Result<()> {
        let (headers, length) = (&self.headers, body.len());
        let request = format!(
            "POST /mcp HTTP/1.1\r\n{headers}content-type: application/json\r\ncontent-length: {length}\r\n\r\n{body}"
        );
        Ok(self.stream.get_mut().write_all(request.as_bytes())?)
    }

    fn send(&mut self, method: &str, params: &str) -> Result<()> {
        self.last_id += 1;
        self.post(&request(self.last_id, method, params))
    }

    pub fn begin(&mut self, exchange: &Exchange) -> Result<()> {
        self.send("tools/call", &exchange.params)
    }

    /// The reply to the last request, whether it comes as JSON or as the last event of a stream.
    pub fn reply(&mut self) -> Result<Reply> {
        let body = Head::read(&mut self.stream)?.body(&mut self.stream)?;
        let event = body.lines().rev().find_map(|line| line.strip_prefix("data:"));
        Ok(Reply { id: self.last_id, line: event.map(str::to_owned).unwrap_or(body) })
    }

    pub fn await_tool(&mut self, tool: &str) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < LISTING_PATIENCE {
            self.send("tools/list", "{}")?;
            if self.reply()?.line.contains(&format!("\"name\":\"{tool}\"")) {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        bail!("the server does not list {tool}")
    }

    /// Opens the second connection, on which a client waits for notifications.
    pub fn listen(&self) -> Result<TcpStream> {
        let mut stream = open(self.stream.get_ref().peer_addr()?)?;
        stream
            .get_mut()
            .write_all(format!("GET /mcp HTTP/1.1\r\n{}\r\n", self.headers).as_bytes())?;
        Head::read(&mut stream).map(|_| stream.into_inner())
    }
}

/// Deals the calls out to the sessions, which each have one in flight. Gives the seconds of each
/// call, and of all together.
pub fn run(sessions: &mut [Session], exchanges: &[Exchange]) -> Result<(Vec<f64>, f64)> {
    let (mut replies, mut latencies) = (Vec::new(), Vec::new());
    let (began, mut waiting) = (Instant::now(), exchanges.iter());
    let mut turns: Vec<_> = sessions.iter_mut().map(|session| (session, None::<Instant>)).collect();
    while replies.len() < exchanges.len() {
        for (session, sent) in &mut turns {
            if let Some(sent) = sent.take() {
                replies.push(session.reply()?);
                latencies.push(sent.elapsed().as_secs_f64());
            }
            if let Some(exchange) = waiting.next() {
                *sent = Some(Instant::now());
                session.begin(exchange)?;
            }
        }
    }
    let seconds = began.elapsed().as_secs_f64();
    for (exchange, reply) in exchanges.iter().zip(&replies) {
        exchange.check(reply).with_context(|| format!("call {}", reply.id))?;
    }
    Ok((latencies, seconds))
}
