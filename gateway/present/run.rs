//! A run in words, the same at its end, in `audit show` and in the console.

use super::sections::ContentSection;
use crate::base::text::{self, count, word};
use crate::model::run::{FileChange, Run, RunAccount, RunEnding};

pub fn command(run: &Run) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./=:@,+".contains(c);
    let quoted = |word: &String| match !word.is_empty() && word.chars().all(is_plain) {
        true => word.clone(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    Vec::from_iter(run.command.iter().map(quoted)).join(" ")
}

pub fn ending(ending: RunEnding) -> String {
    match ending {
        RunEnding::Exited { status } => format!("exited with {status}"),
        RunEnding::OutOfTime => "ran out of time".into(),
        RunEnding::Stopped => "was stopped, since its sandbox no longer held".into(),
        RunEnding::Killed => "was killed".into(),
    }
}

pub fn change(file: &FileChange) -> String {
    let from = file.from.as_ref().map(|from| format!("{from} to ")).unwrap_or_default();
    text::line(&format!("{} {from}{}", word(file.change), file.path)).into_owned()
}

pub fn totals(account: &RunAccount) -> String {
    let RunAccount { calls, denied, open_holds, files, .. } = account;
    let ignored =
        (files.ignored > 0).then(|| format!(" (and {} of git's, or ignored)", files.ignored));
    let notes =
        (!files.notes.is_empty()).then(|| format!(", {}", count(files.notes.len() as u64, "note")));
    format!(
        "{}, {denied} denied, {} open, {} changed{}{}",
        count(*calls, "call"),
        count(open_holds.len() as u64, "hold"),
        count(files.count, "file"),
        ignored.unwrap_or_default(),
        notes.unwrap_or_default()
    )
}

/// The lines below [`totals`].
pub fn details(account: &RunAccount) -> Vec<String> {
    let mut lines = Vec::new();
    for denial in &account.denials {
        lines.push(format!("denied {} ({})", denial.call, count(denial.count, "time")));
        lines.push(format!("  {}", denial.remedy));
    }
    let unlisted = account.denied - account.denials.iter().map(|one| one.count).sum::<u64>();
    lines.extend((unlisted > 0).then(|| format!("denied {unlisted} more")));
    let hold = |id| {
        format!("open {id}: tollhouse approvals show {id}, then approve {id} --run or reject {id}")
    };
    lines.extend(account.open_holds.iter().map(hold));
    lines.extend(account.files.first.iter().map(change));
    let unlisted = account.files.count.saturating_sub(account.files.first.len() as u64);
    lines.extend((unlisted > 0).then(|| format!("and {}", count(unlisted, "more file"))));
    lines.extend(account.files.notes.iter().cloned());
    lines.iter().map(|line| text::line(line).into_owned()).collect()
}

pub(super) fn start_sections(run: &Run) -> Vec<ContentSection> {
    let Run { folder, user, groups, read, write, caps, lent_for, .. } = run;
    let lists = [
        ("groups", groups),
        ("may read", read),
        ("may write", write),
        ("caps", caps),
        ("lends a sign-in for", lent_for),
    ];
    let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
    let texts = [("command", command(run)), ("folder", folder.clone()), ("user", user.clone())];
    let all = texts.into_iter().chain(lists.map(|(label, list)| (label, list.join("\n"))));
    all.map(|(label, text)| ContentSection::new(label, text)).collect()
}

/// First all the names, so that a page which cuts the diffs short still has them.
pub(super) fn file_sections(files: &[FileChange]) -> Vec<ContentSection> {
    let line = |file: &FileChange| {
        let [before, after] =
            [&file.before, &file.after].map(|hash| hash.as_deref().unwrap_or("-"));
        match file.ignored {
            true => format!("{} (git's, or ignored)", change(file)),
            false => format!("{} ({before:.12} to {after:.12})", change(file)),
        }
    };
    let names = ContentSection::new("files", Vec::from_iter(files.iter().map(line)).join("\n"));
    let diff = |file: &FileChange| Some(ContentSection::new(change(file), file.diff.as_ref()?));
    [names].into_iter().chain(files.iter().filter_map(diff)).collect()
}

pub(super) fn account_sections(account: &RunAccount) -> Vec<ContentSection> {
    let lines = [totals(account)].into_iter().chain(details(account));
    vec![ContentSection::new("account", Vec::from_iter(lines).join("\n"))]
}
