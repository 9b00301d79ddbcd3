//! psql and ssh through `egress.tcp`.

use std::net::SocketAddr;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};

use super::*;
use crate::harness::{HOLD_IRREVERSIBLE, PERMIT_ALL, Upstream};

/// A server on loopback, by the port that ends its first line of output.
async fn started(command: &mut Command) -> (Child, SocketAddr) {
    let mut server = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let line =
        BufReader::new(server.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    let port = line.trim_end_matches("/postgres").rsplit(':').next().unwrap().parse().unwrap();
    (server, ([127, 0, 0, 1], port).into())
}

#[tokio::test]
async fn psql_and_ssh_work_through_listed_ports_and_nothing_else_does() {
    // It is removed when its input ends.
    let script = r#"source "$0"; start_postgres; echo "$postgres_url"; cat"#;
    let (_postgres, database) =
        started(Command::new("bash").args(["-c", script]).arg(tools::source("tests/setup.sh")))
            .await;
    let (_ssh, shell) =
        started(tools::python("cloud").arg(tools::source("tests/e2e/cloud/scripts/ssh_server.py")))
            .await;
    let other = Upstream::plain("other.test").await;
    let setup = with_clients()
        .host("db.test", database)
        .host("git.test", shell)
        .upstream(&other)
        .host("denied.test", other.address);
    let gate = setup
        .config("egress.tcp = ['db.test:5432', 'git.test:22', 'denied.test:5432']")
        .config("[[effect]]\nhost = 'git.test'\nmethod = 'tcp'\nis = 'write'")
        .policy(r#"permit (principal, action == Action::"tcp", resource) unless { resource == Host::"denied.test" };"#)
        .policy(HOLD_IRREVERSIBLE)
        .start()
        .await;
    let mut shell = Shell::start(&gate);
    let ssh = "ssh -F none -o StrictHostKeyChecking=no -o BatchMode=yes";
    assert_says(&shell.ok(&format!("{ssh} me@git.test hello")).await, &["ran hello"]);

    let psql = |at: &str| {
        format!(
            "psql -At 'postgres://tollhouse@{at}/postgres?connect_timeout=20' -c 'select 6 * 7'"
        )
    };
    shell.failed(&psql("db.test")).await;
    let hold = only_hold(&gate).await;
    assert_says(
        &gate.cli(&["approvals", "show", &hold]).await.ok(),
        &["tcp db.test:5432", "cannot see"],
    );
    gate.approve(&hold).await;
    assert_eq!(shell.ok(&psql("db.test")).await, "42\n");

    for at in ["other.test", "denied.test", "db.test:5433", "git.test", &database.to_string()] {
        shell.failed(&psql(at)).await;
    }
    shell.failed(&format!("{ssh} me@other.test hello")).await;
    assert!(gate.pending().await.is_empty());
    other.assert_untouched();
}

async fn connect(gate: &Gate, actor: &str, to: SocketAddr) -> (TcpStream, String) {
    let token = gate.token("coder", actor).await;
    let mut stream = TcpStream::connect(gate.agents()).await.unwrap();
    let request = format!(
        "CONNECT {to} HTTP/1.1\r\nHost: {to}\r\nProxy-Authorization: Bearer {token}\r\n\r\n"
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await.unwrap());
    }
    (stream, String::from_utf8(head).unwrap())
}

#[tokio::test]
async fn its_bytes_meet_a_budget_both_ways_and_a_freeze_cuts_it() {
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = server.local_addr().unwrap();
    let budget = r#"@id("bytes") @budget("10 kB") @sum("response_bytes") @window("1h") @per("actor")
        forbid (principal, action == Action::"tcp", resource);"#;
    let gate = Gate::new()
        .config(&format!("egress.tcp = ['{address}']"))
        .policy(PERMIT_ALL)
        .policy(budget)
        .start()
        .await;
    // The listing opens nothing for HTTP.
    assert_eq!(
        gate.agent("coder").await.get(format!("http://{address}/")).send().await.unwrap().status(),
        403
    );

    let (mut agent, head) = connect(&gate, "first", address).await;
    assert_says(&head, &["200"]);
    let (mut upstream, _) = server.accept().await.unwrap();
    upstream.write_all(&[1; 6000]).await.unwrap();
    agent.read_exact(&mut [0; 6000]).await.unwrap();
    agent.write_all(&[2; 6000]).await.unwrap();
    let mut arrived = Vec::new();
    let _ = upstream.read_to_end(&mut arrived).await;
    assert!(arrived.len() <= 4000, "{}", arrived.len());
    assert_says(&connect(&gate, "first", address).await.1, &["403"]);

    let (mut agent, _) = connect(&gate, "second", address).await;
    let (mut upstream, _) = server.accept().await.unwrap();
    agent.write_all(b"hello").await.unwrap();
    upstream.read_exact(&mut [0; 5]).await.unwrap();
    gate.cli(&["freeze", "second"]).await.ok();
    assert!(upstream.read_u8().await.is_err() && agent.read_u8().await.is_err());
    gate.outcomes(2).await;
}
