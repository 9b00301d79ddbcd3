//! What a run did, on its actor's timeline.

use rustix::process::Signal;
use serde_json::Value;

use super::process::Run;
use super::{command_in, inside_of, outside, with_checkout};
use crate::harness::{Gate, HOLD_IRREVERSIBLE, Upstream, eventually};

const WORK: &str =
    "echo two >> readme; rm doomed; mv old.txt new.txt; mkdir d; printf '\\0' > d/binary
    touch same; ln -s /etc/passwd link; mkfifo pipe; echo private-build-output > build/out";
const CHANGES: [&str; 6] = [
    "created d/binary",
    "deleted doomed",
    "created link",
    "renamed new.txt",
    "changed readme",
    "created build/out",
];

async fn project() -> Gate {
    let files = [
        ("doomed", "a year of work\n"),
        ("old.txt", "moves\n"),
        ("same", "same\n"),
        (".gitignore", "build/\r\n"),
        ("build/keep", ""),
    ];
    with_checkout(
        files.iter().fold(Gate::new(), |it, (file, text)| it.file(&format!("app/{file}"), text)),
    )
    .await
}

async fn files(gate: &Gate) -> Vec<Value> {
    let records = gate.records("files").await;
    records
        .iter()
        .flat_map(|record| {
            record["content"]["files"].as_array().unwrap_or_else(|| panic!("{record}")).clone()
        })
        .collect()
}

fn names(files: &[Value]) -> Vec<String> {
    let name = |file: &Value| ["change", "path"].map(|key| file[key].as_str().unwrap()).join(" ");
    files.iter().map(name).collect()
}

#[tokio::test]
async fn exactly_its_changes_are_recorded_with_hashes_and_diffs() {
    let gate = project().await;
    assert_eq!(inside_of(&gate, "app", &format!("{WORK}; exit 3")).await.code, Some(3));
    let files = files(&gate).await;
    assert_eq!(names(&files), CHANGES);
    let [binary, deleted, link, renamed, changed, ignored] = &files[..] else { unreachable!() };
    assert!(ignored["ignored"] == true && ignored["after"].is_null() && ignored["diff"].is_null());
    assert!(binary["diff"].is_null() && binary["after"] == *blake3::hash(b"\0").to_hex());
    assert_eq!(deleted["diff"], "@@ -1 +0,0 @@\n-a year of work\n");
    assert_eq!(link["diff"], "@@ -0,0 +1 @@\n+link to /etc/passwd\n");
    assert_eq!(renamed["from"], "old.txt");
    assert_eq!(changed["before"], *blake3::hash(b"one\n").to_hex());
    assert_eq!(changed["diff"], "@@ -1 +1,2 @@\n one\n+two\n");

    let [start, end] = [&gate.records("run_start").await[0], &gate.records("run_end").await[0]];
    assert!(start["actor"] == end["actor"] && end["status"] == 3, "{end}");
    assert_eq!(start["content"]["run"]["folder"], gate.path("app").to_str().unwrap(), "{start}");
    let actor = start["actor"].as_str().unwrap();
    let shown = gate.cli(&["audit", "show", "--actor", actor]).await.ok();
    assert!(shown.contains("exited with 3") && shown.contains("deleted doomed"), "{shown}");

    gate.cli(&["audit", "erase", "--actor", actor, "--yes"]).await.ok();
    let shown = gate.cli(&["audit", "show", "--json"]).await.ok();
    assert!(
        shown.contains("run_end") && !shown.contains("year of work") && !shown.contains("doomed"),
        "{shown}"
    );
}

#[tokio::test]
async fn a_killed_run_is_recorded_and_its_folder_made_safe() {
    let gate = project().await;
    let script = format!("{WORK}; echo x > d/.envrc; echo ready; sleep 600");
    Run::of(command_in(&gate, "app", &script)).await.signal(Signal::KILL);
    let end = eventually("the end", async || gate.records("run_end").await.pop()).await;
    assert_eq!(end["ending"], "killed");
    let mut changes = names(&files(&gate).await);
    assert_eq!(changes.remove(0), "created d/.envrc");
    assert_eq!(changes, CHANGES);
    assert!(!gate.path("app/d/.envrc").exists());
}

#[tokio::test]
async fn a_run_that_ends_while_its_gateway_is_down_is_recorded_later() {
    let mut gate = project().await;
    let run =
        Run::of(command_in(&gate, "app", &format!("echo ready; read -r _ || :; {WORK}"))).await;
    gate.kill();
    run.end().await.ok();
    gate.start_again().await;
    inside_of(&gate, "app", "true").await.ok();
    eventually("both ends", async || (gate.records("run_end").await.len() == 2).then_some(()))
        .await;
    assert_eq!(names(&files(&gate).await), CHANGES);
}

#[tokio::test]
async fn nothing_that_a_run_writes_hides_a_change() {
    let gate = project().await;
    inside_of(&gate, "app", "true").await.ok();
    outside(&gate, "echo 'by a person' > app/between-runs").await;
    let script = "cp -p readme /tmp/was; echo eno > readme; touch -r /tmp/was readme
        git update-index --assume-unchanged readme
        echo '*' | tee .gitignore > .git/info/exclude; mkdir closed; echo x > closed/file; chmod 0 closed/file closed";
    inside_of(&gate, "app", script).await.ok();
    let mut files = files(&gate).await;
    files.retain(|file| file["diff"].is_string());
    assert_eq!(names(&files), ["changed .gitignore", "created closed/file", "changed readme"]);
}

#[tokio::test]
async fn secrets_in_a_diff_are_masked_and_names_stay_text() {
    let credential = "[[credential]]\nhost = 'a.test'\nheader = 'x-key'\nvalue = '${KEY}'";
    let token = format!("ghp_{}", "a1B2c3".repeat(6));
    let setup = Gate::new().config(credential).env("KEY", "a-credential-of-the-gateway");
    let gate =
        with_checkout(setup.file("app/keys", format!("a-credential-of-the-gateway\n{token}\n")))
            .await;
    let ran =
        inside_of(&gate, "app", r#"echo more >> keys; touch "$(printf 'a\033[2J\nb\377')""#).await;
    assert!(!ran.stderr.contains('\x1b') && ran.stderr.contains("2 files changed"), "{ran:?}");
    let shown = gate.cli(&["audit", "show", "--json"]).await.ok();
    assert!(
        shown.contains("+more") && !shown.contains(&token) && !shown.contains("of-the-gateway"),
        "{shown}"
    );
}

#[tokio::test]
async fn its_account_gives_a_command_that_permits_what_was_denied() {
    let (api, docs) = (Upstream::tls("api.test").await, Upstream::tls("docs.test").await);
    let permit = r#"permit (principal, action, resource == Host::"api.test");"#;
    let gate = Gate::new().policy(permit).policy(HOLD_IRREVERSIBLE).upstream(&api).upstream(&docs);
    let gate = with_checkout(gate).await;
    let script = "curl -s https://api.test/ https://docs.test/a https://docs.test/b; curl -s -X DELETE https://api.test/; rm readme";
    let said = inside_of(&gate, "app", script).await.stderr;
    docs.assert_untouched();
    let hold = gate.pending().await[0]["id"].as_str().unwrap().to_owned();
    let totals = "4 calls, 2 denied, 1 hold open, 1 file changed";
    assert!([totals, &hold, "deleted readme"].iter().all(|it| said.contains(it)), "{said}");
    assert!(gate.cli(&["audit", "show"]).await.ok().contains(totals));

    let command =
        said.lines().find_map(|line| line.trim().strip_prefix("To permit it: tollhouse ")).unwrap();
    gate.cli(&Vec::from_iter(command.split(' ').chain(["--yes"]))).await.ok();
    gate.reload("policies/more.cedar", "").await;
    assert_eq!(inside_of(&gate, "app", "curl -s https://docs.test/a").await.ok(), "ok GET /a");
}

#[tokio::test]
async fn long_names_and_deep_folders_keep_nothing_off_the_record() {
    let gate = project().await;
    let script = "import os\nos.remove('doomed')\nfor depth in range(50):\n  os.mkdir('\\1' * 250); os.chdir('\\1' * 250)\n  \
        for n in range(1000 * (depth in (12, 49))): open(str(n), 'w')";
    gate.write("app/deep.py", script);
    let ran = inside_of(&gate, "app", "/usr/bin/python3 deep.py").await;
    assert!(ran.stderr.contains("lies too deep"), "{}", ran.stderr);
    assert!(names(&files(&gate).await).contains(&"deleted doomed".into()));
    assert_eq!(gate.records("run_end").await.len(), 1);
}
