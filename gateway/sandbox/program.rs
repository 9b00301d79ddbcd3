//! The files that a command needs in order to start, when it is not installed system-wide.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};

const ENVIRONMENT_MARKS: [&str; 4] =
    ["pyvenv.cfg", "conda-meta", "include/node", "bin/python3-config"];

/// The installations of the program, of its interpreter, and of a script given as its first
/// argument.
///
/// A path for which `untrusted` holds is listed but never followed: an agent may have turned it
/// into a link to something private.
pub(super) fn installations(
    command: &[OsString],
    folder: &Path,
    untrusted: impl Fn(&Path) -> bool,
) -> Vec<PathBuf> {
    let find = |name: &OsStr| which::which_in(name, std::env::var_os("PATH"), folder).ok();
    let program = command.first().and_then(|name| find(name));
    let interpreter = program.as_deref().filter(|path| !untrusted(path)).and_then(interpreter);
    let interpreter = interpreter.and_then(|name| find(name.as_ref()));
    // A link with a script's name may lead to any file.
    let leads_to_script = |path: &PathBuf| path.canonicalize().is_ok_and(|real| is_script(&real));
    let script = command.get(1).map(|name| folder.join(name)).filter(leads_to_script);
    let mut found = Vec::new();
    for file in [program, interpreter, script].into_iter().flatten() {
        // Each link on the way, since a virtual environment leads to its Python by several.
        let follow = |file: &PathBuf| {
            let target = file.read_link().ok().filter(|_| !untrusted(file))?;
            Some(file.parent()?.join(target))
        };
        found.extend(
            std::iter::successors(Some(file), follow).take(16).map(|file| installation(&file)),
        );
    }
    found
}

/// The folders from which a command that runs in `folder` may load code, beyond the
/// [`installations`] that can be made read-only.
pub(super) fn code_folders(command: &[OsString], folder: &Path) -> Vec<PathBuf> {
    let Some((name, arguments)) = command.split_first() else { return Vec::new() };
    let program = which::which_in(name, std::env::var_os("PATH"), folder)
        .unwrap_or_else(|_| folder.join(name));
    let scripts = arguments.iter().map(|word| folder.join(word)).filter(|path| is_script(path));
    let mut scripts: Vec<_> = scripts.collect();
    // Given no script, these look for modules, packages or projects in their working folder.
    let stem = Path::new(name).file_name().unwrap_or_default().to_string_lossy();
    let stem = stem.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let is_one_of = |names: &str| names.split(' ').any(|name| name == stem);
    let searches =
        is_one_of("npx npm pnpm yarn bun bunx deno uv uvx pipx poetry cargo go make env")
            || scripts.is_empty() && is_one_of("python node ruby sh bash");
    // Such as those in what a shell is given to run.
    let inner = arguments.iter().filter_map(|line| shlex::split(line.to_str()?)).flatten();
    scripts.extend(inner.map(|word| folder.join(word)).filter(|path| is_script(path)));
    let mut folders = editable_projects(&installation(&program));
    scripts.extend(interpreter(&program).map(|_| program));
    // A script imports its neighbours, unless it lies in a package, which is locked whole.
    let scripts = scripts.into_iter().map(|script| script.canonicalize().unwrap_or(script));
    let loose = scripts.filter(|script| installation(script) == *script);
    folders.extend(loose.filter_map(|script| Some(script.parent()?.to_owned())));
    folders.extend(searches.then(|| folder.to_owned()));
    folders
}

/// The projects that a Python environment runs where they lie, as after `uv sync` or `pip install -e`.
fn editable_projects(environment: &Path) -> Vec<PathBuf> {
    let entries =
        |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|it| it.path());
    let installed =
        entries(environment.join("lib")).flat_map(|it| entries(it.join("site-packages")));
    let mut projects = Vec::new();
    for path in installed {
        if path.extension() == Some("pth".as_ref()) {
            let text = std::fs::read_to_string(&path).unwrap_or_default();
            projects.extend(text.lines().filter(|line| line.starts_with('/')).map(PathBuf::from));
        } else if let Ok(origin) = std::fs::read(path.join("direct_url.json")) {
            let origin: serde_json::Value = serde_json::from_slice(&origin).unwrap_or_default();
            let is_editable = origin.pointer("/dir_info/editable").is_some_and(|it| it == true);
            let url = origin.get("url").and_then(|it| it.as_str()).filter(|_| is_editable);
            projects.extend(url.and_then(|url| url::Url::parse(url).ok()?.to_file_path().ok()));
        }
    }
    projects
}

/// Whether there are scripts in this very folder.
pub(super) fn has_scripts(folder: &Path) -> bool {
    folder.read_dir().into_iter().flatten().flatten().any(|entry| is_script(&entry.path()))
}

/// By its name alone, so that `cat secrets.txt` does not bring the file in.
fn is_script(path: &Path) -> bool {
    let endings = ["js", "mjs", "cjs", "ts", "py", "sh", "rb", "jar"].map(OsStr::new);
    let in_package = path.components().any(|part| part.as_os_str() == "node_modules");
    path.is_file()
        && (in_package || path.extension().is_some_and(|ending| endings.contains(&ending)))
}

fn interpreter(program: &Path) -> Option<String> {
    let mut start = Vec::new();
    std::fs::File::open(program).ok()?.take(256).read_to_end(&mut start).ok()?;
    let line = String::from_utf8_lossy(start.strip_prefix(b"#!")?);
    let mut words = line.lines().next()?.split_whitespace();
    words.find(|word| !word.ends_with("/env") && !word.starts_with('-')).map(str::to_owned)
}

/// The packages or environment that a file is part of, or else the file alone.
fn installation(file: &Path) -> PathBuf {
    let packages = file.ancestors().filter(|folder| folder.ends_with("node_modules")).last();
    // The system's own programs are mounted anyway, and `/bin` would make `/` a prefix.
    let is_environment = |prefix: &&Path| {
        !["/", "/usr"].map(Path::new).contains(prefix)
            && ENVIRONMENT_MARKS.iter().any(|mark| prefix.join(mark).exists())
    };
    let prefix = file.parent().filter(|folder| folder.ends_with("bin")).and_then(Path::parent);
    packages.or(prefix.filter(is_environment)).unwrap_or(file).to_owned()
}

/// What of an installation a program needs. A prefix such as `~/.local` holds much else.
pub(super) fn needed_parts(installation: PathBuf) -> Vec<PathBuf> {
    if installation.ends_with("node_modules") || !installation.is_dir() {
        return vec![installation];
    }
    let is_in_home =
        |home: PathBuf| home.starts_with(&installation) || home.join(".local") == installation;
    let is_dedicated = !std::env::home_dir().is_some_and(is_in_home)
        && ["pyvenv.cfg", "conda-meta"].iter().any(|mark| installation.join(mark).exists());
    let data =
        ["share", "ssl", "opt", "go", "fonts", "etc/fonts"].into_iter().filter(|_| is_dedicated);
    let code = ["bin", "sbin", "lib", "lib64", "libexec", "include", "pyvenv.cfg"];
    code.into_iter().chain(data).map(|part| installation.join(part)).collect()
}
