//! The source keeps to the layers that `docs/architecture.md` shows.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

type Imports = BTreeMap<String, BTreeSet<String>>;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Each top-level module's layer, counted from the top.
fn layers() -> BTreeMap<String, usize> {
    let page = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let section = page.split("## Layers").nth(1).unwrap();
    let diagram = section.split("```").nth(1).unwrap().trim();
    let rows = diagram.lines().enumerate();
    rows.flat_map(|(layer, row)| row.split_whitespace().map(move |name| (name.into(), layer)))
        .collect()
}

/// Rust files and templates, by their path within `gateway/`.
fn sources() -> Vec<(PathBuf, String)> {
    let top = root().join("gateway");
    let mut folders = vec![top.clone()];
    let mut sources = Vec::new();
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|kind| kind == "rs" || kind == "html") {
                let text = fs::read_to_string(&path).unwrap();
                sources.push((path.strip_prefix(&top).unwrap().into(), text));
            }
        }
    }
    sources
}

/// The top-level modules that a file names, through `crate::` or by climbing with `super::`.
fn named_modules(file: &Path, text: &str) -> BTreeSet<String> {
    let depth = file.components().count() - usize::from(file.ends_with("mod.rs"));
    let start =
        Regex::new(&format!(r"\b(?:crate::|(?:super::){{{depth},}})(\w+|\{{[^;]*)")).unwrap();
    let first_names = Regex::new(r"[{,]\s*(\w+)").unwrap();
    let nested = Regex::new(r"::\{[^{}]*\}").unwrap();
    // In an inline test module, `super` is the file itself.
    let (code, tests) = text.split_once("\nmod tests {").unwrap_or((text, ""));
    let text = format!("{code}{}", tests.replace("super::", ""));
    let code: Vec<_> = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let mut named = BTreeSet::new();
    for found in start.captures_iter(&code.join("\n")) {
        if found[1].starts_with('{') {
            let group = nested.replace_all(&found[1], "");
            named.extend(first_names.captures_iter(&group).map(|name| name[1].to_owned()));
        } else {
            named.insert(found[1].to_owned());
        }
    }
    named
}

fn imports() -> Imports {
    let mut imports = Imports::new();
    for (file, text) in sources() {
        let module = file.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        if !["lib", "main"].contains(&module) {
            let others = named_modules(&file, &text).into_iter().filter(|other| other != module);
            imports.entry(module.into()).or_default().extend(others);
        }
    }
    imports
}

/// The modules in a cycle, and those that import one.
fn in_cycles(mut imports: Imports) -> Vec<String> {
    let is_leaf =
        |used: &BTreeSet<String>, all: &Imports| used.iter().all(|name| !all.contains_key(name));
    while let Some((leaf, _)) = imports.iter().find(|(_, used)| is_leaf(used, &imports)) {
        imports.remove(&leaf.clone());
    }
    imports.into_keys().collect()
}

#[test]
fn no_import_points_up() {
    let layers = layers();
    let imports = imports();
    assert_eq!(
        Vec::from_iter(imports.keys()),
        Vec::from_iter(layers.keys()),
        "the page lists every module"
    );
    let all =
        imports.iter().flat_map(|(module, used)| used.iter().map(move |other| (module, other)));
    let upward: Vec<_> = all.filter(|(module, other)| layers[*other] < layers[*module]).collect();
    assert!(upward.is_empty(), "these import from a higher layer: {upward:?}");
}

#[test]
fn no_modules_import_each_other() {
    assert_eq!(in_cycles(imports()), [""; 0]);
}

#[test]
fn pingora_and_sql_each_stay_in_one_place() {
    for (file, text) in sources() {
        for (library, home) in [("pingora_", "net/pingora"), ("sqlx::query", "store")] {
            assert!(!text.contains(library) || file.starts_with(home), "{library} in {file:?}");
        }
    }
}

#[test]
fn the_check_sees_each_way_to_import_and_any_cycle() {
    let text = "use crate::{app::{A, B}, cli};\nuse super::super::doors;\nuse super::own;\n\
                fn f() { crate::console::g() }\n// crate::comment";
    let named = named_modules(Path::new("store/log.rs"), text);
    assert_eq!(Vec::from_iter(named), ["app", "cli", "console", "doors"]);

    let edges = [("a", "b"), ("b", "c"), ("c", "a"), ("d", "e")];
    let imports = edges.map(|(from, to)| (from.to_owned(), [to.to_owned()].into()));
    assert_eq!(in_cycles(imports.into()), ["a", "b", "c"]);
}
