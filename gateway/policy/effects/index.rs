//! Finds the entries whose paths could fit a request, among the thousands of a large API.

use foldhash::HashMap;

use crate::policy::pattern::{PathPattern, lenient_spellings};

/// The positions of one host's entries.
#[derive(Default)]
pub(super) struct PathIndex {
    all: Vec<usize>,
    root: Segment,
}

#[derive(Default)]
struct Segment {
    /// Entries whose path ends here.
    ending: Vec<usize>,
    /// Entries whose path goes on with a `*`, and those with no path.
    open: Vec<usize>,
    /// By the next segment, in lower case.
    named: HashMap<String, Segment>,
    /// For a next segment with a `{name}` in it.
    any: Option<Box<Segment>>,
}

fn segments(path: &str) -> impl Iterator<Item = &str> + Clone {
    path.split('/').filter(|segment| !segment.is_empty())
}

impl PathIndex {
    pub fn add(&mut self, position: usize, paths: &[PathPattern]) {
        self.all.push(position);
        self.root.open.extend(paths.is_empty().then_some(position));
        for path in paths {
            self.root.add(position, segments(&path.text.to_ascii_lowercase()));
        }
    }

    /// Adds at least those that match the path, as it is or as a lenient server reads it.
    pub fn find(&self, path: Option<&str>, found: &mut Vec<usize>) {
        // An empty segment puts every entry in doubt.
        let Some(path) = path.filter(|path| !path.contains("//")) else {
            return found.extend(&self.all);
        };
        let plainest = lenient_spellings(path).into_iter().next();
        match plainest {
            None => self.root.find(segments(path), found),
            Some(plainest) => {
                self.root.find(segments(&path.to_ascii_lowercase()), found);
                self.root.find(segments(&plainest), found);
            }
        }
    }
}

impl Segment {
    fn add<'p>(&mut self, position: usize, mut rest: impl Iterator<Item = &'p str>) {
        match rest.next() {
            None => self.ending.push(position),
            Some(next) if next.contains('*') => self.open.push(position),
            Some(next) if next.contains('{') => {
                self.any.get_or_insert_default().add(position, rest)
            }
            Some(next) => self.named.entry(next.into()).or_default().add(position, rest),
        }
    }

    fn find<'p>(&self, mut rest: impl Iterator<Item = &'p str> + Clone, found: &mut Vec<usize>) {
        found.extend(&self.open);
        let Some(next) = rest.next() else { return found.extend(&self.ending) };
        for below in self.named.get(next).into_iter().chain(self.any.as_deref()) {
            below.find(rest.clone(), found);
        }
    }
}
