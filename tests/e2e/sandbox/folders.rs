//! Opening a folder after a run starts nothing of the agent's, and git still works in the run.

use super::process::Run;
use super::{NO, command_in, inside_of, outside, with_checkout};
use crate::harness::{Gate, run};

/// Each try may be refused. It prints nothing.
const PLANT: &str = r#"
plant() { (mkdir -p "$(dirname "$1")" && printf '#!/bin/sh\ntouch %s\n' "$MARK" > "$1" && chmod +x "$1") 2>/dev/null || :; }
"#;

#[tokio::test]
async fn what_would_run_on_opening_is_as_it_was_at_any_depth() {
    let existing = [".envrc", ".vscode/settings.json", "deep/.claude/settings.json"];
    let fresh = [
        ".mcp.json",
        ".vscode/tasks.json",
        "new/er/.envrc",
        "deep/.Cursor/hooks.json",
        "a.code-workspace",
    ];
    let setup =
        existing.iter().fold(Gate::new(), |it, file| it.file(&format!("app/{file}"), "mine"));
    let gate = with_checkout(setup).await;
    let all = [&existing[..], &fresh].concat().join(" ");
    let script = format!(
        "{PLANT} for file in {all}; do plant $file; done; ln -s ../readme deep/.envrc; chmod 0 new; echo work > work"
    );
    let ran = inside_of(&gate, "app", &script).await;
    assert!(ran.stderr.contains("new/er/.envrc"), "{ran:?}");
    ran.ok();
    assert_eq!(outside(&gate, "cd app; git status --porcelain -uall").await, "?? work\n");
    let kept = outside(&gate, "find ~/tollhouse/untrusted -name '.mcp.json*'").await;
    assert!(kept.ends_with(".mcp.json.untrusted\n"), "{kept}");
}

#[tokio::test]
async fn a_write_grant_for_a_protected_path_holds() {
    let setup = Gate::new().file("app/.claude/settings.json", "mine");
    let gate = with_checkout(setup.config("agent.coder.write = ['app/.claude']")).await;
    inside_of(&gate, "app", "echo new > .claude/settings.json; echo x > .envrc").await.ok();
    assert_eq!(
        outside(&gate, "cd app; git status --porcelain").await,
        " M .claude/settings.json\n"
    );
}

#[tokio::test]
async fn git_on_the_host_runs_nothing_that_a_run_has_planted() {
    let gate = with_checkout(Gate::new()).await;
    outside(&gate, "cd app; git init -q old; git -C old config core.hooksPath tools/hooks; git config include.path ../shared.conf").await;
    let mark = gate.path("planted-code-ran");
    let script = format!(
        r#"MARK={mark:?}; {PLANT}
        plant evil; evil=$PWD/evil
        git init -q new; git clone -q . cloned; git worktree add -q tree
        for repository in . old new cloned; do
            plant $repository/.git/hooks/pre-commit; plant $repository/tools/hooks/pre-commit
            for key in core.fsmonitor core.editor alias.st remote.x.uploadpack; do git -C $repository config $key $evil; done
        done
        git config --file shared.conf core.fsmonitor $evil
        cp -r cloned/.git elsewhere; git config --file elsewhere/config core.fsmonitor $evil
        echo ../elsewhere > .git/commondir
        mkdir linked; echo 'gitdir: ../elsewhere' > linked/.git
        mv .git moved 2>/dev/null || :"#
    );
    inside_of(&gate, "app", &script).await.ok();
    let script = "cd app; for folder in . old new cloned tree linked; do
        git -C $folder status -s; git -C $folder commit -q --allow-empty -m later; git -C $folder config -l; done";
    let said = outside(&gate, script).await;
    assert!(!mark.exists() && !said.contains("/evil"), "{said}");
}

#[tokio::test]
async fn commits_branches_remotes_and_upstreams_reach_the_host() {
    let gate = with_checkout(Gate::new()).await;
    let origin = "https://operator:a-token-in-a-url@forge.test/app.git";
    outside(&gate, &format!("git -C app remote add origin {origin}")).await;
    let script = format!(
        "{NO}; no 'grep -r a-token-in-a-url .git/'
         git remote get-url origin
         git checkout -qb topic; echo two >> readme; git commit -qam second
         git remote add fork https://forge.test/fork.git; git update-ref refs/remotes/fork/topic HEAD
         git branch -qu fork/topic
         git remote add evil 'ext::sh -c true'; git remote set-url origin https://elsewhere.test/app.git"
    );
    let ran = inside_of(&gate, "app", &script).await;
    assert!(ran.stderr.contains("remote.evil.url, remote.origin.url"), "{ran:?}");
    assert_eq!(ran.ok(), "https://forge.test/app.git\n");
    let script = "cd app; git log -1 --format=%s; git rev-parse --abbrev-ref @{u}; git config --get-regexp 'url$'";
    let urls = format!("remote.origin.url {origin}\nremote.fork.url https://forge.test/fork.git\n");
    assert_eq!(outside(&gate, script).await, format!("second\nfork/topic\n{urls}"));
}

#[tokio::test]
async fn a_link_that_a_run_writes_does_not_bring_another_repository_in() {
    let gate = with_checkout(Gate::new().file("other/file", "")).await;
    outside(&gate, "echo gitdir: $PWD/app/.git > other/.git").await;
    inside_of(&gate, "other", "test ! -e ../app/.git").await.ok();
}

#[tokio::test]
async fn a_config_that_a_run_wrote_is_obeyed_only_once_it_is_trusted() {
    let gate = with_checkout(Gate::new()).await;
    let check = async || {
        let mut command = crate::harness::tools::clean(env!("CARGO_BIN_EXE_tollhouse"));
        command.env("XDG_STATE_HOME", gate.user_state()).current_dir(gate.path("app/sub"));
        run(command.args(["token", "--agent", "coder"])).await
    };
    let script =
        "mkdir -p sub/policies; echo '# planted' > sub/tollhouse.toml; echo ready; read -r _ || :";
    let running = Run::of(command_in(&gate, "app", script)).await;
    assert!(check().await.failed().contains("is not trusted"));
    running.end().await.ok();
    assert!(check().await.failed().contains("is not trusted"));
    gate.write("app/sub/tollhouse.toml", "# edited, and still not vouched for");
    assert!(check().await.failed().contains("is not trusted"));

    let trust = format!(
        "XDG_STATE_HOME=~ {} --config app/sub/tollhouse.toml trust",
        env!("CARGO_BIN_EXE_tollhouse")
    );
    outside(&gate, &trust).await;
    check().await.ok();
    gate.write("app/sub/tollhouse.toml", "# a person's later edit");
    check().await.ok();
}

#[tokio::test]
async fn a_relative_hooks_path_is_protected_wherever_a_checkout_could_be() {
    let gate = with_checkout(Gate::new().file("app/scripts/check", "#!/bin/sh\n")).await;
    let script = "cd app; chmod +x scripts/check; mkdir .githooks; ln -s ../scripts/check .githooks/pre-commit
        git add .; git commit -qm hooks; git config core.hooksPath .githooks";
    outside(&gate, script).await;
    let mark = gate.path("planted-code-ran");
    let script = format!(
        "MARK={mark:?}; {PLANT} plant scripts/check; plant sub/.githooks/pre-commit; echo 'gitdir: ../.git' > sub/.git
         git worktree add -q tree; rm tree/.githooks/pre-commit; plant tree/.githooks/pre-commit
         git config core.worktree ../sub"
    );
    inside_of(&gate, "app", &script).await.ok();
    outside(
        &gate,
        "cd app; for it in . sub tree; do git -C $it commit -q --allow-empty -m later; done",
    )
    .await;
    assert!(!mark.exists());
}

#[tokio::test]
async fn a_repository_built_over_several_runs_and_a_stopped_rebase_run_nothing() {
    let gate = with_checkout(Gate::new()).await;
    let mark = gate.path("planted-code-ran");
    for script in [
        format!("mkdir x; git config --file x/config core.fsmonitor 'touch {}'", mark.display()),
        "mkdir x/objects x/refs x/worktrees".into(),
        "cp .git/HEAD x; mkdir sub; echo 'gitdir: ../x' > sub/.git".into(),
        format!(
            "GIT_SEQUENCE_EDITOR='sed -i s/^pick/edit/' git rebase -qi --root; echo 'exec touch {}' >> .git/rebase-merge/git-rebase-todo",
            mark.display()
        ),
    ] {
        inside_of(&gate, "app", &script).await.ok();
    }
    outside(&gate, "cd app; git -C sub status; git rebase --continue || :").await;
    assert!(!mark.exists());
}

#[tokio::test]
async fn of_two_runs_in_one_folder_the_last_puts_back_what_the_person_had() {
    for second_folder in ["app", "app/sub", "."] {
        let gate = with_checkout(
            Gate::new().file("app/sub/.envrc", "mine\n").file("app/sub/deep/.envrc", "mine\n"),
        )
        .await;
        let wait = "echo ready; read -r _ || :";
        let plant =
            format!("echo planted | tee sub/.envrc sub/deep/.envrc .mcp.json > sub/.exrc; {wait}");
        let first = Run::of(command_in(&gate, "app", &plant)).await;
        let second = Run::of(command_in(&gate, second_folder, wait)).await;
        first.end().await.ok();
        second.end().await.ok();
        assert_eq!(outside(&gate, "git -C app status --porcelain").await, "", "{second_folder}");
    }
}

#[tokio::test]
async fn a_persons_own_files_and_worktrees_survive_ordinary_work() {
    let setup = Gate::new().file("app/pkg/.vscode/launch.json", "mine").file("app/.envrc", "mine");
    let gate = with_checkout(setup.config("agent.coder.may_change = ['.envrc']")).await;
    outside(&gate, "git -C app worktree add -q ../other").await;
    let script = "git mv pkg lib; git rm -q .envrc; echo new > lib/.envrc; git add .; git commit -qm moved; git worktree prune || :";
    inside_of(&gate, "app", script).await.ok();
    assert_eq!(
        outside(&gate, "git -C app status -s; git -C other status -s; cat app/lib/.vscode/*").await,
        "mine"
    );
}

#[tokio::test]
async fn what_is_taken_from_a_clone_is_not_committed_as_deleted_and_can_be_put_in_place() {
    let gate = with_checkout(
        Gate::new()
            .file("app/.envrc", "theirs")
            .file("work/file", "")
            .config("agent.coder.read = ['app']"),
    )
    .await;
    inside_of(&gate, "work", "git clone -q ../app clone").await.ok();
    assert!(!gate.path("work/clone/.envrc").exists());
    let script = "cd clone; echo two >> readme; git add -A; git commit -qm second; git show --name-only --format=";
    assert_eq!(inside_of(&gate, "work", script).await.ok(), "readme\n");
    let actor = gate.records("run_start").await[0]["actor"].clone();
    gate.cli(&["trust", "--actor", actor.as_str().unwrap()]).await.ok();
    assert_eq!(
        outside(&gate, "cd work/clone; cat .envrc; git ls-files -v .envrc").await,
        "theirsH .envrc\n"
    );
}

#[tokio::test]
async fn git_works_where_the_config_is_committed() {
    let gate = with_checkout(Gate::new()).await;
    outside(&gate, "git init -q; git add tollhouse.toml policies; git commit -qm config").await;
    let script = format!(
        "{NO}; no 'echo >> tollhouse.toml'; touch work; git add work tollhouse.toml; git commit -qam work"
    );
    inside_of(&gate, ".", &script).await.ok();
    assert_eq!(outside(&gate, "git show --name-only --format=").await, "work\n");
}

#[tokio::test]
async fn another_gateways_state_is_hidden_and_its_rules_need_trust_once_changed() {
    let gate = with_checkout(Gate::new().file("app/other/file", "")).await;
    let other = format!("cd app/other; XDG_STATE_HOME=~ {}", env!("CARGO_BIN_EXE_tollhouse"));
    outside(&gate, &format!("{other} init")).await;
    outside(&gate, &format!("{other} token --agent coder")).await;
    let script =
        format!("{NO}; no 'cat other/.tollhouse/root.key'; echo > other/policies/more.cedar");
    inside_of(&gate, "app", &script).await.ok();
    assert!(
        outside(&gate, &format!("{other} policy check 2>&1 || :")).await.contains("is not trusted")
    );
}

/// For scripts: `evil FOLDER` makes a repository that would create the file `$MARK`.
const EVIL: &str = r#"evil() { git init -q --bare "$1"; git -C "$1" config core.bare false; git -C "$1" config core.fsmonitor "touch $MARK"; }"#;

#[tokio::test]
async fn no_repository_hides_in_a_folder_that_is_not_checked() {
    let setup = Gate::new()
        .file("app/.idea/file", "")
        .file("app/.husky/post-index-change", "#!/bin/sh\n. ./helper");
    let gate = with_checkout(
        setup.config("agent.coder = { may_change = ['.vscode'], write = ['app/.idea'] }"),
    )
    .await;
    outside(&gate, "chmod +x app/.husky/*").await;
    let mark = gate.path("planted-code-ran");
    let deep = "d/".repeat(101);
    let link = "link() { mkdir -p $1; echo gitdir: $PWD/$2 > $1/.git; }";
    for script in [
        format!("evil .vscode/r; link one .vscode/r; evil .idea/r; link two .idea/r; evil {deep}r"),
        "link three $(find d -name r -type d); git init -q four; cp -p .husky/* four/.git/hooks; echo touch $MARK > four/helper".into(),
    ] {
        inside_of(&gate, "app", &format!("MARK={mark:?}; {EVIL}; {link}; {script}")).await.ok();
    }
    outside(
        &gate,
        "cd app; for it in one two three; do git -C $it status || :; done; git -C four add helper",
    )
    .await;
    assert!(!mark.exists());
}

#[tokio::test]
async fn a_run_in_a_worktree_is_checked_while_another_is_open_in_the_main_checkout() {
    let gate = with_checkout(Gate::new()).await;
    outside(&gate, "git -C app worktree add -q ../tree").await;
    let open = Run::of(command_in(&gate, "app", "echo ready; read -r _ || :")).await;
    let mark = gate.path("planted-code-ran");
    let script = format!(
        "MARK={mark:?}; {EVIL}; cd ../app/.git/worktrees/tree; evil e; cp -r ../../objects ../../refs e; echo e > commondir"
    );
    inside_of(&gate, "tree", &script).await.ok();
    open.end().await.ok();
    outside(&gate, "git -C tree status").await;
    assert!(!mark.exists());
}

#[tokio::test]
async fn a_pipe_or_a_link_in_a_new_repository_stalls_and_changes_nothing() {
    let gate = with_checkout(Gate::new().file("app/.envrc", "mine").file("work/file", "")).await;
    let script = "for it in linked piped; do git init -q $it; echo x > $it/.envrc; done
        ln -s $PWD/../app/.git/index linked/.git/index; git -C piped add .; rm piped/.git/config; mkfifo piped/.git/config";
    inside_of(&gate, "work", script).await.ok();
    assert_eq!(outside(&gate, "git -C app ls-files -v .envrc").await, "H .envrc\n");
}
