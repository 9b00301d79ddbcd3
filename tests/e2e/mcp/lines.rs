//! A program that is spoken to in lines of JSON.

use std::process::Stdio;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::harness::PATIENCE;

pub struct Program {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Program {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    pub async fn tell(&mut self, line: impl std::fmt::Display) {
        let input = self.child.stdin.as_mut().unwrap();
        input.write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }

    pub async fn hear(&mut self) -> Value {
        let line = tokio::time::timeout(PATIENCE, self.output.next_line()).await.unwrap();
        let line = line.unwrap().expect("the program ended");
        serde_json::from_str(&line).expect(&line)
    }

    pub async fn ask(&mut self, line: Value) -> Value {
        self.tell(line).await;
        self.hear().await
    }

    /// Sends a JSON-RPC request, and skips to its response.
    pub async fn request(&mut self, method: &str, params: Value) -> Value {
        self.tell(
            serde_json::json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}),
        )
        .await;
        loop {
            let message = self.hear().await;
            if message.get("method").is_none() {
                return message;
            }
        }
    }

    /// Closes its input, after which it must end well.
    pub async fn finish(mut self) {
        let status = tokio::time::timeout(PATIENCE, self.child.wait()).await.unwrap().unwrap();
        assert!(status.success(), "{status}");
    }
}
