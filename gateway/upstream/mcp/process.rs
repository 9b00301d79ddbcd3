//! The life of one stdio server's process, and of all that it starts.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::queue;
use super::stdio::Process;
use super::{Endpoint, Server};
use crate::base::heavy;
use crate::base::rates::Rates;
use crate::base::text;
use crate::net::mcp::envelope::{Message, Response, salvage_id};
use crate::net::mcp::protocol::{self, INTERNAL_ERROR};
use crate::pipeline::ServerOutput;

/// How long a server has to act on a closed input, and then SIGTERM.
const GRACE: Duration = Duration::from_secs(1);
const LINES_AT_START: usize = 64;
const LONGEST_LOGGED_LINE: u64 = 64 << 10;

pub struct Running {
    child: Child,
    group: Pid,
    stdin: ChildStdin,
    stdout: ChildStdout,
    stderr: ChildStderr,
}

/// Keeps what a server prints, but not a flood of it.
struct OutputLogger<'a> {
    server: &'a Server,
    rates: Rates,
    output: Option<ServerOutput>,
    /// What it printed until its first message, which no agent's words can have steered.
    at_start: Mutex<Option<Vec<String>>>,
    stderr_closed: CancellationToken,
}

impl Running {
    pub fn start(mut command: Command) -> std::io::Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.process_group(0).kill_on_drop(true).spawn()?;
        let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        match (group, child.stdin.take(), child.stdout.take(), child.stderr.take()) {
            (Some(group), Some(stdin), Some(stdout), Some(stderr)) => {
                Ok(Self { child, group, stdin, stdout, stderr })
            }
            _ => Err(std::io::Error::other("it has no pipes")),
        }
    }

    /// Carries lines both ways until the process ends or is stopped, and leaves none of it behind.
    pub async fn supervise(
        self,
        server: Arc<Server>,
        process: Arc<Process>,
        input: queue::Receiver<String>,
        output: Option<ServerOutput>,
    ) {
        let Self { mut child, group, stdin, stdout, stderr } = self;
        let rates = Rates::new(Duration::from_millis(100), 100);
        let logger = OutputLogger {
            server: &server,
            rates,
            output,
            at_start: Mutex::new(Some(Vec::new())),
            stderr_closed: CancellationToken::new(),
        };
        let life = async {
            let ended = async {
                let _ = child.wait().await;
                // Its last words may still be in the pipe, which a descendant may keep open.
                tokio::time::sleep(GRACE).await;
            };
            let crash = tokio::select! {
                () = process.stop.cancelled() => None,
                reason = read(stdout, &process, &logger) => Some(reason),
                () = write(stdin, input) => None,
                () = ended => Some("exited".to_owned()),
            };
            let crash = match crash {
                Some(reason) => Some(logger.explain(reason).await),
                None => None,
            };
            if let Some(reason) = &crash {
                let hint = "`tollhouse audit show --kind admin --full` has what it printed";
                let hint = logger.output.as_ref().map(|_| hint);
                tracing::warn!(server = server.name, hint, "the MCP server {reason}");
            }
            process.close(crash);
            let _ = timeout(GRACE, child.wait()).await;
            if kill_process_group(group, Signal::TERM).is_ok() {
                let _ = timeout(GRACE, gone(&mut child, group)).await;
                let _ = kill_process_group(group, Signal::KILL);
            }
            let _ = child.kill().await;
        };
        tokio::select! {
            biased;
            () = logger.drain(stderr) => {}
            () = life => {}
        }
    }
}

async fn gone(child: &mut Child, group: Pid) {
    let _ = child.wait().await;
    while test_kill_process_group(group).is_ok() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// A failed write is left for the reader to find, since answers may still be on their way.
async fn write(mut stdin: ChildStdin, mut input: queue::Receiver<String>) {
    while let Some(mut line) = input.recv().await {
        line.push('\n');
        let _ = stdin.write_all(line.as_bytes()).await;
    }
}

/// Returns what the server did to end the conversation.
async fn read(stdout: ChildStdout, process: &Process, logger: &OutputLogger<'_>) -> String {
    let limits = logger.server.limits();
    let secrets = &logger.server.runtime.upstreams.secrets;
    let mut stdout = BufReader::with_capacity(64 << 10, stdout);
    loop {
        let mut line = Vec::new();
        let most = limits.body.0 as u64 + 1;
        match (&mut stdout).take(most).read_until(b'\n', &mut line).await {
            Ok(0) | Err(_) => return "exited".into(),
            Ok(length) if length > limits.body.0 => {
                return format!("wrote a line of over {} (limits.body)", limits.body);
            }
            Ok(_) => {}
        }
        let bytes = line.len();
        let mut memory = process.reserve();
        let parse = || {
            let line = secrets.mask(line.into());
            let room = memory.grow(bytes).map_err(|refusal| refusal.reason.clone());
            let depth = limits.json_depth.get();
            let message =
                room.and_then(|()| Message::from_server(&line, depth).map_err(|bad| bad.reason));
            message.map_or_else(|reason| in_place_of(&line, &reason, logger), Some)
        };
        if let Some(message) = heavy::off_worker(bytes, parse) {
            logger.at_start.lock().take();
            process.route(message, bytes, memory).await;
        }
    }
}

/// If a line that cannot be passed on was meant as a response, its caller must not wait for another.
fn in_place_of(line: &[u8], reason: &str, logger: &OutputLogger<'_>) -> Option<Message> {
    logger.log("stdout", line);
    let reason = format!("Tollhouse cannot read the server's reply. {reason}");
    let error = protocol::error(INTERNAL_ERROR, &reason, None);
    Some(Message::Response(Response::new(&salvage_id(line)?, Err(error))))
}

impl OutputLogger<'_> {
    fn log(&self, stream: &str, line: &[u8]) {
        if !line.trim_ascii().is_empty() && self.rates.take(stream) {
            let line = String::from_utf8_lossy(line.trim_ascii());
            let line = text::shorten(&line, 1000);
            if let Some(lines) = self.at_start.lock().as_mut() {
                lines.push(line.to_string());
                lines.drain(..lines.len().saturating_sub(LINES_AT_START));
            }
            match &self.output {
                Some(output) => output.record(&self.server.name, stream, &line),
                None => tracing::info!(server = self.server.name, stream, "{}", text::line(&line)),
            }
        }
    }

    /// Adds the grants that it lacks to the reason why it failed to start.
    async fn explain(&self, reason: String) -> String {
        let Server { endpoint: Endpoint::Stdio(launch), runtime, .. } = self.server else {
            return reason;
        };
        if self.at_start.lock().is_none() {
            return reason;
        }
        // Its last words come by another pipe.
        let _ = timeout(GRACE, self.stderr_closed.cancelled()).await;
        let printed = self.at_start.lock().take().unwrap_or_default();
        let lacking = launch.lacks(&runtime.sandbox, printed.iter().map(String::as_str));
        if self.output.is_none() {
            runtime.attempts.lock().extend(lacking.iter().cloned());
        }
        match Vec::from_iter(lacking.iter().map(ToString::to_string)).join(", ") {
            grants if grants.is_empty() => reason,
            grants => format!("{reason} (it may lack the grant {grants})"),
        }
    }

    /// Never returns.
    async fn drain(&self, stderr: ChildStderr) {
        let mut stderr = BufReader::new(stderr);
        let mut starts_line = true;
        loop {
            let mut piece = Vec::new();
            let read = (&mut stderr).take(LONGEST_LOGGED_LINE).read_until(b'\n', &mut piece).await;
            if !matches!(read, Ok(1..)) {
                self.stderr_closed.cancel();
                return std::future::pending().await;
            }
            // A later piece of a line could begin in the middle of a secret.
            if std::mem::replace(&mut starts_line, piece.ends_with(b"\n")) {
                self.log("stderr", &self.server.runtime.upstreams.secrets.mask(piece.into()));
            }
            tokio::task::yield_now().await;
        }
    }
}
