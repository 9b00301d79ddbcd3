//! `npx` and `uvx` download a server at each start, which a confined one cannot do. So it is
//! installed once, and none of its code runs meanwhile.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::base::text::{self, pattern};

static ON_NPM: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^((?:@[a-z0-9][\w.-]*/)?[a-z0-9][\w.-]*)(?:@[\w.^~<>=+*-]+)?$"));
static ON_PYPI: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^([A-Za-z0-9][\w.-]*)(\[[\w,-]+\])?((?:@|[=~!<>]=?)[\w.,*=~!<>+-]+)?$")
});

#[derive(Clone, Copy, PartialEq, Eq)]
enum Registry {
    Npm,
    PyPi,
}

/// A command that runs a registry's package.
pub struct Package {
    registry: Registry,
    /// What to install, the server first.
    pub specs: Vec<String>,
    /// Its command, if that is named apart from it.
    program: Option<String>,
    python: Option<String>,
    pub arguments: Vec<String>,
}

impl Package {
    /// `None` if it is no such command.
    pub fn of(command: &[String]) -> Result<Option<Self>, String> {
        let program = command.first().and_then(|it| Path::new(it).file_name()?.to_str());
        let word = |at: usize| command.get(at).map(String::as_str);
        let (registry, skipped) = match (program, word(1), word(2)) {
            (Some("npx" | "bunx" | "pnpx"), ..) => (Registry::Npm, 1),
            (Some("pnpm" | "yarn"), Some("dlx"), _)
            | (Some("npm"), Some("exec"), _)
            | (Some("bun"), Some("x"), _) => (Registry::Npm, 2),
            (Some("uvx"), ..) => (Registry::PyPi, 1),
            (Some("pipx"), Some("run"), _) => (Registry::PyPi, 2),
            (Some("uv"), Some("tool"), Some("run")) => (Registry::PyPi, 3),
            _ => return Ok(None),
        };
        let mut package = Self {
            registry,
            specs: Vec::new(),
            program: None,
            python: None,
            arguments: Vec::new(),
        };
        let mut words = command.iter().skip(skipped).cloned();
        let mut source = None;
        let named = loop {
            let word = words.next().ok_or("its command names no package")?;
            let (flag, value) = word
                .split_once('=')
                .map_or((&*word, None), |(flag, it)| (flag, Some(it.to_owned())));
            let value = || value.or_else(|| words.next());
            match (flag, registry) {
                (
                    "-y" | "--yes" | "-q" | "--quiet" | "--silent" | "--refresh" | "--no-cache"
                    | "--prefer-online" | "--",
                    _,
                ) => {}
                ("--python" | "-p", Registry::PyPi) => package.python = value(),
                ("--from" | "--spec" | "--package" | "-p", _) if source.is_none() => {
                    source = value()
                }
                ("--with" | "--package" | "-p", _) => package.specs.extend(value()),
                _ if flag.starts_with('-') => {
                    return Err(format!(
                        "{flag} cannot be carried over; install the server, and name its program"
                    ));
                }
                _ => break word,
            }
        };
        package.arguments = words.skip_while(|word| word == "--").collect();
        package.program = source.is_some().then(|| named.clone());
        package.specs.insert(0, source.unwrap_or(named));
        // From anywhere else, installing it would run its build.
        let spelling = if registry == Registry::Npm { &ON_NPM } else { &ON_PYPI };
        let is_file = |spec: &str| {
            [".tgz", ".tar.gz", ".whl", ".zip", ".tar"].iter().any(|end| spec.ends_with(end))
        };
        let is_odd = package.specs.iter().any(|spec| !spelling.is_match(spec) || is_file(spec))
            || package
                .program
                .iter()
                .chain(&package.python)
                .any(|it| it.contains('/') || it.starts_with('-'));
        match is_odd {
            true => {
                Err("its package is not one of npm's or PyPI's; install it, and name its program"
                    .into())
            }
            false => Ok(Some(package)),
        }
    }

    pub fn name(&self) -> &str {
        let spelling = if self.registry == Registry::Npm { &ON_NPM } else { &ON_PYPI };
        let found = self.specs.first().and_then(|spec| spelling.captures(spec)?.get(1));
        found.map_or("", |name| name.as_str())
    }

    /// Gives its program.
    pub fn install(&self, folder: &Path) -> Result<PathBuf, String> {
        // Python and npm run what they find there, and a project may have shipped that folder.
        if let Some(link) = folder.ancestors().take(3).find(|it| it.is_symlink()) {
            return Err(format!(
                "{} is a link, and nothing is installed through one",
                link.display()
            ));
        }
        if folder.exists() {
            return Err(format!(
                "{} exists already; remove it to install afresh",
                folder.display()
            ));
        }
        std::fs::create_dir_all(folder)
            .and_then(|()| std::fs::write(folder.join(".gitignore"), "*\n"))
            .map_err(|error| format!("cannot make {}: {error}", folder.display()))?;
        let program = match self.registry {
            Registry::Npm => self.install_from_npm(folder)?,
            Registry::PyPi => self.install_from_pypi(folder)?,
        };
        program
            .exists()
            .then_some(program)
            .ok_or_else(|| format!("{} has no such command", self.name()))
    }

    fn install_from_npm(&self, folder: &Path) -> Result<PathBuf, String> {
        let mut npm = Command::new("npm");
        npm.args([
            "install",
            "--ignore-scripts",
            "--no-audit",
            "--no-fund",
            "--loglevel=error",
            "--prefix",
        ]);
        // npm runs the build of a dependency from git, even without scripts.
        run(npm.arg(folder).arg("--git=/bin/false").args(&self.specs))?;
        let modules = folder.join("node_modules");
        let described =
            std::fs::read(modules.join(self.name()).join("package.json")).unwrap_or_default();
        let described: Value = serde_json::from_slice(&described).unwrap_or_default();
        let own = self.name().rsplit('/').next().unwrap_or_default();
        let programs = described.get("bin").and_then(Value::as_object);
        let first = programs.filter(|all| !all.contains_key(own)).and_then(|all| all.keys().next());
        let program = self.program.as_deref().or(first.map(String::as_str)).unwrap_or(own);
        Ok(modules.join(".bin").join(Path::new(program).file_name().unwrap_or_default()))
    }

    fn install_from_pypi(&self, folder: &Path) -> Result<PathBuf, String> {
        let specs =
            self.specs.iter().map(|spec| spec.trim_end_matches("@latest").replace('@', "=="));
        let python = folder.join("bin/python");
        if which::which("uv").is_ok() {
            let version = self.python.iter().flat_map(|version| ["--python", version]);
            run(Command::new("uv")
                .args(["venv", "--quiet", "--allow-existing"])
                .args(version)
                .arg(folder))?;
            let options =
                ["pip", "install", "--quiet", "--no-build", "--compile-bytecode", "--python"];
            run(Command::new("uv").args(options).arg(&python).args(specs))?;
        } else {
            run(Command::new("python3").args(["-m", "venv"]).arg(folder))?;
            run(Command::new(&python)
                .args(["-m", "pip", "install", "--quiet", "--only-binary", ":all:"])
                .args(specs))?;
        }
        Ok(folder.join("bin").join(self.program.as_deref().unwrap_or(self.name())))
    }
}

/// Away from the project, whose own settings could name another registry.
fn run(command: &mut Command) -> Result<(), String> {
    let program = command.get_program().display().to_string();
    let ran = command.current_dir("/").stdin(Stdio::null()).output();
    let ran = ran.map_err(|error| {
        format!("{program} is needed to install it, and cannot be run: {error}")
    })?;
    let said = String::from_utf8_lossy(&ran.stderr);
    let said = Vec::from_iter(said.split_whitespace()).join(" ");
    ran.status
        .success()
        .then_some(())
        .ok_or_else(|| format!("{program} could not install it: {}", text::shorten(&said, 400)))
}
