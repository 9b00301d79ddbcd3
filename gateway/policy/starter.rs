//! The policies that `tollhouse init` writes.

use include_dir::{Dir, include_dir};
use miette::{Result, miette};

static POLICIES: Dir = include_dir!("$CARGO_MANIFEST_DIR/policies");

/// The starter policy and the named packs, as paths within the policies folder and their text.
pub fn starter_files(packs: &[String]) -> Result<Vec<(String, &'static str)>> {
    let mut files = Vec::from_iter(
        ["starter.cedar", "starter.tests.toml"].iter().flat_map(|name| POLICIES.get_file(name)),
    );
    for name in packs {
        let all = POLICIES.get_dir("packs").into_iter().flat_map(Dir::dirs);
        let all = all.filter_map(|pack| Some((pack.path().file_name()?.to_str()?, pack)));
        let all: Vec<_> = all.collect();
        let found = all.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
        let (_, pack) = found.ok_or_else(|| {
            let known: Vec<_> = all.iter().map(|(name, _)| *name).collect();
            miette!(
                help = format!("The packs are {}.", known.join(", ")),
                "there is no pack {name:?}"
            )
        })?;
        files.extend(pack.files());
    }
    let files =
        files.iter().filter_map(|f| Some((f.path().to_str()?.to_owned(), f.contents_utf8()?)));
    Ok(files.collect::<std::collections::BTreeMap<_, _>>().into_iter().collect())
}
