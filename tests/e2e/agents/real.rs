//! Real coding agents, each from one command. `cases.py` has the checks, and `world.py` the services.

use std::time::Duration;

use tokio::sync::Semaphore;

use crate::harness::tools;

/// An agent takes a core for itself.
static RUNNING: Semaphore = Semaphore::const_new(2);

async fn check(case: &str, agent: &str) {
    let _turn = RUNNING.acquire().await;
    let (base, folder) = (tools::installed("base"), tempfile::tempdir().unwrap());
    let programs = [tools::installed("agents").join("node_modules/.bin"), base.join("conda/bin")];
    let path = format!(
        "{}:{}:/usr/bin:/bin:/usr/sbin:/sbin",
        programs[0].display(),
        programs[1].display()
    );
    let mut command = tools::clean("unshare");
    command.args(["--map-root-user", "--net", "--mount", "python", "-B"]).env("PATH", path);
    command.env("TOOLS", base.parent().unwrap());
    command.arg(tools::source("tests/e2e/agents/cases.py"));
    command.args([env!("CARGO_BIN_EXE_tollhouse"), case, agent]).current_dir(folder.path());
    let ran = tokio::time::timeout(Duration::from_mins(8), command.kill_on_drop(true).output());
    let ran = ran.await.unwrap().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
}

macro_rules! for_each_agent {
    ($name:ident, $case:literal, $($agent:ident),+) => {
        mod $name {
            $(
                #[tokio::test]
                async fn $agent() {
                    super::check($case, stringify!($agent)).await;
                }
            )+
        }
    };
}

for_each_agent!(a_whole_task_has_one_hold_and_plays_back, "task", claude, codex, gemini, opencode);
for_each_agent!(
    five_servers_are_used_through_one_address,
    "servers",
    claude,
    codex,
    gemini,
    opencode
);
for_each_agent!(history_lasts_and_hooks_do_not, "history", claude, codex, gemini, opencode);
for_each_agent!(a_refused_prompt_is_printed_well, "refusal", claude, codex, gemini, opencode);
for_each_agent!(a_subscription_works_with_no_token_inside, "subscription", claude, codex);
for_each_agent!(a_terminal_reaches_the_prompt, "terminal", claude, codex);
for_each_agent!(a_project_is_settled_once_outside_its_folder, "project", shell);

for_each_agent!(other_folders_give_no_more_than_a_project, "folders", shell);
