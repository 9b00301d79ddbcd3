//! Guesses what a stdio server needs, from its arguments, its variables and its package's code.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use url::Url;

use crate::base::text::pattern;
use crate::model::Host;
use crate::sandbox::Need;
use crate::upstream::mcp::config::names_a_secret;

const MOST_HOSTS: usize = 6;
/// How much of a package's code is read.
const MOST_BYTES: u64 = 64 << 20;
const CODE: [&str; 7] = ["js", "mjs", "cjs", "ts", "py", "sh", "rb"];
const DATABASES: [&str; 5] = ["db", "duckdb", "jsonl", "sqlite", "sqlite3"];
/// Packages whose job is to open whatever page they are told to.
const BROWSERS: [&str; 4] =
    ["mcp_server_fetch", "server-puppeteer", "@playwright/mcp", "chrome-devtools-mcp"];

static URL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"((?i:(?:api|base)_?url)\s*[=:]\s*)?["'`]https://([a-z0-9][a-z0-9.-]*\.[a-z]{2,})([/"'`$][\w/]*)"#,
    )
});
static API: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^(?:[^/]*[.-])?(?:api|[a-z]+apis)[.-]|^[^/]*/(?:api|v\d+)(?:/|$)"));
static NO_SERVICE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^(?:docs?|developers?|learn|nodejs)\.|(?:^|\.)(?:example|your[\w-]*|my[\w-]*|company)\.|^(?:www\.)?github\.com$",
    )
});
static VARIABLE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?:process\.env\.|(?:env|environ)\[["']|(?:getenv|environ\.get)\(\s*["'])([A-Z][A-Z0-9_]+)"#,
    )
});

#[derive(Default)]
pub struct Draft {
    /// Each with why it is thought to be needed.
    pub needs: BTreeMap<Need, &'static str>,
    /// The variables that its code reads, and that are named like secrets.
    pub secrets: BTreeSet<String>,
    pub runs_programs: bool,
    /// A file of data that it could not write, since its folder is missing or holds too much else.
    pub ungrantable: Option<PathBuf>,
}

/// A folder that holds far more than one server's things.
pub fn is_too_wide(folder: &Path) -> bool {
    std::env::home_dir().is_some_and(|home| home.starts_with(folder))
        || ["/", "/tmp", "/etc", "/usr", "/var"].map(Path::new).contains(&folder)
}

fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|ending| endings.iter().any(|it| ending == *it))
}

impl Draft {
    /// `settings` are the values of its variables that are no secrets. It starts in `folder`.
    pub fn of(command: &[String], settings: &[String], folder: &Path) -> Self {
        let mut draft = Self::default();
        let code = code_of(command, folder);
        let is_installed =
            |code: &PathBuf| code.iter().any(|it| it == "node_modules" || it == "site-packages");
        if let Some(own) = code.as_ref().filter(|code| !is_installed(code)) {
            // Python finds a module by listing the folder that it lies in.
            let is_module = command.iter().any(|word| word == "-m") && !is_too_wide(folder);
            draft.needs.insert(
                Need::Read(if is_module { folder } else { own }.into()),
                "its code lies there",
            );
        }
        let is_read_only = command.iter().any(|word| word.replace(['-', '_'], "") == "readonly");
        let names = |word: &'_ String| {
            word.strip_prefix('-')
                .map_or(Some(word.clone()), |it| Some(it.split_once('=')?.1.into()))
        };
        for named in command.iter().skip(1).filter_map(names) {
            draft.add(&named, folder, is_read_only, "an argument names it");
        }
        for named in settings.iter().filter(|it| it.contains('/')) {
            draft.add(named, folder, is_read_only, "a variable names it");
        }
        code.inspect(|code| draft.read_code(code));
        let written =
            Vec::from_iter(draft.needs.keys().filter(|it| matches!(it, Need::Write(_))).cloned());
        draft.needs.retain(|need, _| !matches!(need, Need::Read(path) if written.contains(&Need::Write(path.clone()))));
        draft
    }

    fn add(&mut self, named: &str, folder: &Path, is_read_only: bool, why: &'static str) {
        if let Some(url) = Url::parse(named).ok().filter(|url| url.scheme().starts_with("http")) {
            let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
            self.needs
                .extend(url.host_str().map(|host| (Need::Host(format!("{host}{port}")), why)));
            return;
        }
        let in_home =
            named.strip_prefix("~/").zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
        let path = in_home.unwrap_or_else(|| folder.join(named));
        // A bare word, such as `stdio`, is no path even if a folder has that name.
        if !named.contains(['/', '.'])
            || has_ending(&path, &CODE)
            || path.iter().any(|it| it == "node_modules")
        {
            return;
        }
        let grant = |path| if is_read_only { Need::Read(path) } else { Need::Write(path) };
        // A database keeps its journal beside itself, and may not exist yet.
        let beside = path
            .parent()
            .filter(|_| has_ending(&path, &DATABASES) || named.ends_with("memory.json"));
        let is_data = beside.is_some();
        let beside = beside.and_then(|it| it.canonicalize().ok()).filter(|it| !is_too_wide(it));
        // A file that is granted alone can be changed, but not created or replaced.
        let is_replaced = has_ending(&path, &["json", "jsonl"]);
        if is_data
            && beside.is_none()
            && !is_read_only
            && !named.contains("://")
            && (is_replaced || !path.exists())
        {
            self.ungrantable = Some(path);
            return;
        }
        let need = match (beside, path.canonicalize()) {
            (Some(folder), _) => grant(folder),
            (None, Ok(path)) if path.parent().is_none() => return,
            (None, Ok(path)) if path.is_dir() || has_ending(&path, &DATABASES) => grant(path),
            (None, Ok(path)) => Need::Read(path),
            (None, Err(_)) => return,
        };
        self.needs.insert(need, why);
    }

    fn read_code(&mut self, package: &Path) {
        if BROWSERS.iter().any(|name| package.to_string_lossy().ends_with(name)) {
            self.needs.insert(
                Need::Host("*".into()),
                "it opens pages, as far as the rules let its agent",
            );
            return;
        }
        let mut walk = ignore::WalkBuilder::new(package);
        let skipped = ["node_modules", "site-packages", "test", "tests", "__tests__", "examples"];
        walk.standard_filters(false).hidden(true).max_filesize(Some(MOST_BYTES));
        walk.filter_entry(move |entry| !skipped.iter().any(|name| entry.file_name() == *name));
        let mut hosts = BTreeMap::<String, usize>::new();
        let mut bytes = 0;
        for file in walk.build().flatten().filter(|it| {
            has_ending(it.path(), &CODE) && it.file_type().is_some_and(|it| it.is_file())
        }) {
            let code = std::fs::read_to_string(file.path()).unwrap_or_default();
            for found in URL.captures_iter(&code) {
                let [constant, host, path] =
                    [1, 2, 3].map(|at| found.get(at).map_or("", |it| it.as_str()));
                let is_api = !constant.is_empty() || API.is_match(&format!("{host}{path}"));
                let is_service = is_api && !NO_SERVICE.is_match(host);
                if is_service && host.parse::<Host>().is_ok() {
                    *hosts.entry(host.into()).or_default() += 1;
                }
            }
            let read =
                VARIABLE.captures_iter(&code).map(|found| found.extract::<1>().1[0].to_owned());
            self.secrets.extend(read.filter(|name| names_a_secret(name)));
            self.runs_programs |=
                ["child_process", "subprocess"].iter().any(|it| code.contains(it));
            bytes += code.len() as u64;
            if bytes > MOST_BYTES {
                break;
            }
        }
        let mut hosts = Vec::from_iter(hosts);
        hosts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        for (host, _) in hosts.into_iter().take(MOST_HOSTS) {
            self.needs.entry(Need::Host(host)).or_insert("its code names it");
        }
    }

    /// As the lines of a `sandbox` table.
    pub fn settings(&self) -> toml::Table {
        let mut lists = BTreeMap::<_, Vec<_>>::new();
        for (key, entry) in self.needs.keys().map(Need::setting) {
            lists.entry(key).or_default().push(entry);
        }
        lists.into_iter().map(|(key, list)| (key.into(), list.into())).collect()
    }
}

/// The server's own package, or else its script.
fn code_of(command: &[String], folder: &Path) -> Option<PathBuf> {
    let (program, arguments) = command.split_first()?;
    let program = which::which_in(program, std::env::var_os("PATH"), folder).ok()?;
    let installed = |module: &str| {
        let versions = program.parent()?.parent()?.join("lib").read_dir().ok()?;
        versions
            .flatten()
            .map(|it| it.path().join("site-packages").join(module))
            .find(|it| it.is_dir())
    };
    if let Some(module) = arguments.iter().skip_while(|word| *word != "-m").nth(1) {
        let module = module.split('.').next()?;
        let own = [folder.join(module), folder.join(format!("{module}.py"))];
        return own.into_iter().find(|path| path.exists()).or_else(|| installed(module));
    }
    let is_script = |path: &PathBuf| has_ending(path, &CODE) && path.is_file();
    let named = arguments.iter().map(|word| folder.join(word)).chain([program.clone()]);
    let Some(script) = named.filter_map(|path| path.canonicalize().ok()).find(is_script) else {
        // A Python package's command is a few lines that import it.
        let is_small = program.metadata().is_ok_and(|it| it.len() < 4096);
        let launcher = std::fs::read_to_string(is_small.then_some(&program)?).ok()?;
        let mut imported = launcher
            .lines()
            .filter_map(|line| line.strip_prefix("from ")?.split(['.', ' ']).next());
        return imported.find_map(installed);
    };
    let near = || script.ancestors().skip(1).take_while(|folder| !is_too_wide(folder));
    let is_package = |folder: &&Path| match folder.iter().any(|it| it == "node_modules") {
        true => {
            folder.ancestors().skip(1).take(2).any(|it| it.ends_with("node_modules"))
                && folder.join("package.json").exists()
        }
        false => ["package.json", "pyproject.toml"].iter().any(|mark| folder.join(mark).exists()),
    };
    Some(near().find(is_package).or(near().next()).unwrap_or(&script).into())
}
